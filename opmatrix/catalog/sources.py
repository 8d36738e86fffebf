"""The live OpInfos: torch's, opmatrix's own, and those that `--import` and `--opinfos` load from a user's library."""

import contextlib
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opmatrix.catalog.own_samples import Make, SampleArguments, layers, opinfo_for, tensors
from opmatrix.engine.naming import torch_attribute
from opmatrix.internals import opinfos
from opmatrix.model.messages import brief
from opmatrix.model.records import OP_DB, OWN_SAMPLES
from opmatrix.system.errors import OpmatrixError, did_you_mean
from opmatrix.system.files import readable
from opmatrix.system.package import PACKAGE


def live_opinfos(imports: Sequence[str], libraries: Sequence[str]) -> list[tuple[str, Any]]:
    """Each OpInfo with its origin. Our own samples are used only for rows that torch has no OpInfo for."""
    for module in imports:
        import_library(module, "--import")
    found = [(OP_DB, opinfo) for opinfo in opinfos.op_db()]
    covered = {row for _, opinfo in found for row in functions_by_row(opinfo)}
    found += [(OWN_SAMPLES, opinfo) for opinfo in _own_opinfos() if opinfo.name not in covered]
    return found + [(library, opinfo) for library in libraries for opinfo in library_opinfos(library)]


def inplace_functions(opinfo: Any) -> dict[str, Any]:
    variants = {f"{named.name}_": named.inplace_variant for named in (opinfo, *opinfo.aliases)}
    return {row: function for row, function in variants.items() if function and not row.endswith("__")}


def functions_by_row(opinfo: Any) -> dict[str, Any]:
    """Each row that the OpInfo has samples for, with the function that is that row's own."""
    aliases = {alias.name: alias.op for alias in opinfo.aliases}
    return {opinfo.name: opinfo.op, **aliases, **inplace_functions(opinfo)}


def _on_symmetric_part(function: Callable[..., Any], matrix: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return function((matrix + matrix.mT) / 2, *args, **kwargs)


def _on_log_probabilities(function: Callable[..., Any], scores: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return function(scores.log_softmax(-1), *args, **kwargs)


# These keep finite differences inside an operator's domain.
_GRADCHECK_WRAPPERS = {"lobpcg": _on_symmetric_part, "ctc_loss": _on_log_probabilities}


def _own_opinfos() -> Iterator[Any]:
    """The tables of `own_samples` as OpInfos, for the functions that this torch has."""
    for path, calls in (tensors.SAMPLES | layers.SAMPLES).items():
        if (function := torch_attribute(path)) is not None:
            wrapper = _GRADCHECK_WRAPPERS.get(path)
            fields = {"gradcheck_wrapper": wrapper} if wrapper else {}
            row = path.removeprefix("Tensor.")
            yield opinfo_for(row, function if callable(function) else attrgetter(row), calls, **fields)


# All tensors of a call get one shape. Square ones suit both elementwise operators and matrix products.
_SHAPES = ((3,), (3, 3), (2, 3, 3))
_SCALARS = {"float": (0.5, 2.0), "number": (0.5, 2.0), "int": (1, 0), "bool": (False, True)}


def import_library(module: str, flag: str) -> ModuleType:
    opinfos.let_opinfos_hold_custom_ops()
    try:
        return import_module(module)
    except (Exception, SystemExit) as error:
        if frame := _users_frame(error):
            place = f"{readable(Path(frame.filename))}:{frame.lineno}" + (f", `{frame.line}`" if frame.line else "")
            raise OpmatrixError(f"{flag} {module}: the import failed at {place}: {brief(error)}") from None
        raise OpmatrixError(
            f"{flag} {module}: the import failed with {brief(error)}. Give a module that Python finds from this folder."
        ) from None


@contextlib.contextmanager
def naming_users_line() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if frame := _users_frame(error):
            raise OpmatrixError(f"{Path(frame.filename).name}:{frame.lineno}: {brief(error)}") from error
        raise


def _users_frame(error: BaseException) -> traceback.FrameSummary | None:
    """The innermost frame behind an error that is not in Python, torch or opmatrix."""
    frames = list(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SyntaxError) and error.filename:
        frames.append(traceback.FrameSummary(error.filename, error.lineno, ""))
    ours = tuple(str(folder) + os.sep for folder in (Path(torch.__file__).parent, PACKAGE))
    for frame in reversed(frames):
        in_python = frame.filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in frame.filename
        if not (in_python or frame.filename.startswith(("<", *ours))):
            return frame
    return None


def _members(library: str) -> tuple[list[Any], bool]:
    """The OpInfos and operators that `module:name` holds, and whether it is a collection rather than one of them."""
    module_name, _, name = library.partition(":")
    kinds = "a custom_op, an OpInfo, or a list of those"
    if not name.isidentifier():
        raise OpmatrixError(f"--opinfos {library}: write it as module:name, where `name` is {kinds}.")
    module = import_library(module_name, "--opinfos")
    if not hasattr(module, name):
        hint = did_you_mean(name, vars(module)) or " Check the name."
        raise OpmatrixError(f"--opinfos {library}: {module_name} has nothing named {name}.{hint}")
    found = getattr(module, name)
    is_collection = isinstance(found, Iterable) and opinfos.operator_schema(found) is None
    members = list(found) if is_collection else [found]
    if not members or not all(_is_opinfo(member) or opinfos.operator_schema(member) for member in members):
        raise OpmatrixError(f"--opinfos {library}: {name} is not {kinds}. Name one that is.")
    return members, is_collection


def library_opinfos(library: str) -> list[Any]:
    return [member if _is_opinfo(member) else _from_schema(member) for member in _members(library)[0]]


def importing_lines(library: str, function: Any) -> tuple[str, ...]:
    """The lines with which a script gets one of the library's functions, as `op`."""
    module, _, name = library.partition(":")
    members, is_collection = _members(library)
    paths = [
        (f"list({name})[{index}]" if is_collection else name) + path
        for index, member in enumerate(members)
        for path, held in _functions(member)
        if held is function
    ]
    held_by_opinfo = any(_is_opinfo(member) and opinfos.is_custom_op(member.op) for member in members)
    setup = [opinfos.HOLD_CUSTOM_OPS] if held_by_opinfo else []
    return (*setup, f"from {module} import {name}", f"op = {paths[0]}")


def _functions(member: Any) -> Iterator[tuple[str, Any]]:
    if not _is_opinfo(member):
        yield "", member
        return
    for path, holder in [
        ("", member),
        *((f".aliases[{number}]", alias) for number, alias in enumerate(member.aliases)),
    ]:
        yield f"{path}.op", holder.op
        yield f"{path}.inplace_variant", holder.inplace_variant


def _is_opinfo(value: Any) -> bool:
    return isinstance(value, opinfos.opinfo_class())


def _from_schema(operator: Any) -> Any:
    """An OpInfo for `mylib::scale`, named `mylib.scale`, whose samples are made from the types of its arguments."""
    schema = opinfos.operator_schema(operator)
    calls = partial(_calls, schema)
    try:
        if not calls(Make("cpu", torch.float32, False))[0].args:
            raise OpmatrixError("it takes no positional argument")
    except OpmatrixError as error:
        raise OpmatrixError(
            f"--opinfos cannot make up samples for {schema.name}: {error}. "
            "Give it an OpInfo, as docs/custom-operators.md shows."
        ) from None
    return opinfo_for(schema.name.replace("::", "."), operator, calls, variant_test_name=schema.overload_name)


def _calls(schema: Any, make: Make) -> list[SampleArguments]:
    calls = []
    for number, shape in enumerate(_SHAPES):
        values = [(argument, _value(argument, number, shape, make)) for argument in schema.arguments]
        args = tuple(value for argument, value in values if not argument.kwarg_only)
        calls.append(SampleArguments(args, {argument.name: value for argument, value in values if argument.kwarg_only}))
    return calls


def _value(argument: Any, number: int, shape: tuple[int, ...], make: Make) -> Any:
    declared = str(argument.real_type)
    is_optional = declared.startswith("Optional[")
    kind = declared.removeprefix("Optional[").removesuffix("]") if is_optional else declared
    # The first call has any sign; the others stay in the domain of roots and logarithms.
    tensor = make.uniform if number else make
    if kind == "Tensor":
        return None if is_optional and not number else tensor(*shape)
    if kind in ("List[Tensor]", "List[Optional[Tensor]]"):
        return [tensor(*shape), tensor(*shape)]
    if argument.has_default_value() and (kind != "bool" or not number):
        return argument.default_value
    if kind in _SCALARS or kind == "SymInt":
        return _SCALARS.get(kind, _SCALARS["int"])[number % 2]
    if is_optional:
        return None
    raise OpmatrixError(f"`{argument.name}` is a {declared} without a default")
