"""Turns the imported torch into a catalog: its APIs, each mapped to a row, and its OpInfos."""

import contextlib
import platform
import unittest
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Literal

import torch

from opmatrix.catalog.sources import functions_by_row, inplace_functions, live_opinfos
from opmatrix.engine.naming import dtype_name, members, torch_attribute
from opmatrix.internals import opinfos
from opmatrix.internals.tensors import tensors_in
from opmatrix.model.names import short_name
from opmatrix.model.records import (
    KNOWN_DEVICES,
    MODULE_DB,
    OP_DB,
    OTHER_DEVICES,
    OWN_SAMPLES,
    Api,
    Build,
    Catalog,
    Declaration,
    OpInfo,
)

_Kind = Literal["xfail", "skip", "only", "tolerance", "other", "unresolved"]
_DEVICES = (*KNOWN_DEVICES, OTHER_DEVICES)
_DEVICES_WITH_OWN_DTYPES = ("cuda", "xpu", "mps", "hpu")
# The dunder methods whose torch function has another name: `__truediv__` is `div`.
_DUNDER_NAMES = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "invert": "bitwise_not",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "pos": "positive",
}


def describe_torch(imports: Sequence[str], libraries: Sequence[str]) -> Catalog:
    warnings.simplefilter("ignore")
    live = live_opinfos(imports, libraries)
    github_torch, github_functional = opinfos.github_counts()
    return Catalog(
        Build(str(torch.__version__), torch.version.git_version, f"{platform.system()} {platform.machine()}"),
        tuple(_describe_apis(live)),
        (*(_describe_opinfo(origin, opinfo) for origin, opinfo in live), *_describe_modules()),
        opinfos.suite_flags(),
        tuple(github_torch),
        tuple(github_functional),
        opinfos.composite_kernels(),
    )


def _describe_opinfo(origin: str, opinfo: Any) -> OpInfo:
    return OpInfo(
        opinfo.name,
        opinfo.variant_test_name,
        origin,
        aliases=tuple(alias.name for alias in opinfo.aliases),
        inplace=tuple(inplace_functions(opinfo)),
        aten_name=opinfo.aten_name or "",
        dtypes=_by_device(opinfo.supported_dtypes),
        backward_dtypes=_by_device(opinfo.supported_backward_dtypes),
        supports_autograd=bool(opinfo.supports_autograd),
        supports_forward_ad=bool(opinfo.supports_forward_ad),
        supports_fwgrad_bwgrad=bool(opinfo.supports_fwgrad_bwgrad),
        is_inplace=opinfo.op is opinfo.inplace_variant
        or (opinfo.name.endswith("_") and not opinfo.name.endswith("__")),
        takes_tensors=_takes_tensors(opinfo),
        decorators=tuple(describe_decorators(opinfo)),
    )


def _describe_modules() -> Iterator[OpInfo]:
    for info in opinfos.module_db():
        dtypes = {"cpu": _dtype_names(info.dtypes)}
        for mode in ("train", "eval"):
            yield OpInfo(info.name, mode, MODULE_DB, dtypes=dtypes, supports_autograd=True)


def _by_device(supported: Callable[[str], Iterable[torch.dtype]]) -> dict[str, tuple[str, ...]]:
    found = {"cpu": _dtype_names(supported("cpu"))}
    for device in _DEVICES_WITH_OWN_DTYPES:
        with contextlib.suppress(RuntimeError, TypeError):  # a device that this torch does not know
            if (dtypes := _dtype_names(supported(device))) != found["cpu"]:
                found[device] = dtypes
    return found


def _takes_tensors(opinfo: Any) -> bool:
    dtypes = sorted(opinfo.supported_dtypes("cpu"), key=lambda dtype: (dtype != torch.float32, str(dtype)))
    if opinfo.method_variant or not dtypes:
        return True
    with contextlib.suppress(Exception):  # samples that need another device
        samples = opinfo.sample_inputs_func(opinfo, "cpu", dtypes[0], False)
        return any(tensors_in([sample.input, sample.args]) for sample in samples)
    return True


def _describe_apis(live: Sequence[tuple[str, Any]]) -> Iterator[Api]:
    """Map each of torch's functions and methods to its row and its OpInfos. `live` has each OpInfo's origin."""
    overridable = torch.overrides.get_testing_overrides()
    testing = _opinfos_by_function([opinfo for origin, opinfo in live if origin == OP_DB])
    # Only torch's and the user's OpInfos decide that two APIs share a row. Our own samples must not change the rows.
    tested = {row for origin, opinfo in live if origin != OWN_SAMPLES for row in functions_by_row(opinfo)}
    rows = {row for _, opinfo in live for row in functions_by_row(opinfo)}
    row_of = {id(function): row for _, opinfo in reversed(live) for row, function in _row_functions(opinfo)}
    for name, member in members():
        short = short_name(name)
        row = short if short in rows else _row_of_operator(short, tested) or row_of.get(id(member), short)
        if name == f"torch.{short}" and torch_attribute(functional := f"nn.functional.{short}") is member:
            row = functional if functional in tested else row  # `torch.conv2d` is the very function `F.conv2d`
        is_overridable = isinstance(member, Hashable) and member in overridable
        if is_overridable or row in rows or _is_public_operator(name, member):
            opinfos = testing.get(member, ()) if isinstance(member, Hashable) else ()
            yield Api(name, row, is_overridable, bool(member.__doc__), tuple(dict.fromkeys(opinfos)))


def _is_public_operator(name: str, member: Any) -> bool:
    """Whether it is a public builtin or Tensor member. This finds the factories, which cannot be overridden."""
    is_builtin = type(member) is type(torch.zeros)
    return not name.rpartition(".")[2].startswith("_") and (is_builtin or name.startswith("torch.Tensor."))


def _row_functions(opinfo: Any) -> Iterator[tuple[str, Any]]:
    for named in (*opinfo.aliases, opinfo):
        yield named.name, torch_attribute(named.name)
        yield named.name, named.method_variant
    yield from functions_by_row(opinfo).items()


def _opinfos_by_function(opinfos: Sequence[Any]) -> dict[Any, list[str]]:
    found: dict[Any, list[str]] = {}
    for opinfo in opinfos:
        own = (torch_attribute(opinfo.name), opinfo.method_variant, opinfo.inplace_variant)
        for function in (*own, *(alias.op for alias in opinfo.aliases)):
            if function is not None and isinstance(function, Hashable):
                found.setdefault(function, []).append(opinfo.name)
    return found


def _row_of_operator(method: str, rows: set[str]) -> str | None:
    """`add` for `__add__`, `add_` for `__iadd__`, and `floor_divide` for `__rfloordiv__`, which has no OpInfo."""
    if not (method.startswith("__") and method.endswith("__")):
        return None
    word = method[2:-2]
    readings = [(word, ""), (word.removeprefix("i"), "_"), (word.removeprefix("r"), "")]
    if word in ("int", "float", "bool", "complex", "long", "index", "nonzero"):
        return None  # these give Python numbers, unlike the methods of the same names
    return next((row for stem, mark in readings if (row := _DUNDER_NAMES.get(stem, stem) + mark) in rows), None)


class _FailedByDecorator(Exception):
    pass


def _dtype_names(dtypes: Iterable[torch.dtype]) -> tuple[str, ...]:
    return tuple(sorted(map(dtype_name, dtypes)))


def describe_decorators(opinfo: Any) -> Iterator[Declaration]:
    """What an OpInfo's decorators do, found by applying each to a test that does nothing."""
    for entry in opinfo.decorators:
        scoped = hasattr(entry, "is_active")  # a DecorateInfo, rather than a bare decorator
        named = entry.device_type if scoped else None
        scope = (named,) if isinstance(named, str) else tuple(named) if named else None
        condition = entry.active_if if scoped else True
        for decorator in entry.decorators if scoped else [entry]:
            kind, devices, reason = _effect(decorator, scope)
            if callable(condition) and kind in ("skip", "xfail"):
                kind, reason = "unresolved", "its active_if depends on the test's parameters"
            yield Declaration(
                kind,
                opinfo.name,
                opinfo.variant_test_name,
                test_class=entry.cls_name if scoped else None,
                test=entry.test_name if scoped else None,
                devices=devices,
                dtypes=_dtype_names(entry.dtypes) if scoped and entry.dtypes is not None else None,
                active=bool(condition),
                condition="" if condition else "its active_if",
                reason=reason,
            )


def _effect(decorator: Any, scope: tuple[str, ...] | None) -> tuple[_Kind, tuple[str, ...] | None, str]:
    name = getattr(decorator, "__qualname__", type(decorator).__name__).partition(".")[0]
    if name.endswith("Override"):
        return "tolerance", scope, name
    effects = {device: effect for device in scope or _DEVICES if (effect := _effect_on(decorator, device))}
    if not effects:
        return "other", scope, name
    kind, reason = next(iter(effects.values()))
    devices = None if scope is None and len(effects) == len(_DEVICES) else tuple(effects)
    return "only" if name.startswith("only") else kind, devices, reason


def _effect_on(decorator: Any, device: str) -> tuple[_Kind, str] | None:
    """Run an empty test under the decorator as if on this device, and see whether it is skipped or must fail."""

    def test(*args: Any, **kwargs: Any) -> None:
        pass

    def fail(message: str) -> None:
        raise _FailedByDecorator(message)

    def skip(message: str) -> None:
        raise unittest.SkipTest(message)

    # A CPU-only build lacks MAGMA and cuDNN, but a build that runs CUDA tests has them, so assume that they are there.
    is_cuda_build = torch.backends.cuda.is_built()
    case = SimpleNamespace(
        device_type=device,
        device=device,
        fail=fail,
        skipTest=skip,
        precision=0,
        rel_tol=0,
        no_cudnn=is_cuda_build and not torch.backends.cudnn.is_available(),
        no_magma=is_cuda_build and not opinfos.has_magma(),
    )
    try:
        decorated = decorator(test)
        if getattr(decorated, "__unittest_expecting_failure__", False):
            return "xfail", ""
        decorated(case)
    except unittest.SkipTest as skipped:
        return "skip", str(skipped).removeprefix("Skipped!").strip()
    except _FailedByDecorator:
        return "xfail", ""
    except Exception:
        return None  # it sets up a device that this machine lacks, as the decorators for TF32 and cuDNN do
    return None
