"""The public name of a torch callable or dtype, and the names of a call's arguments.

`model.names` maps a callable's name to a row of the matrix. `torch.overrides.resolve_name` will not do: it looks up
by equality, under which `torch.mm` is `torch.spmm`, and it misses builtins such as the one behind `silu`.
"""

import contextlib
import inspect
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import torch

from opmatrix.internals.opinfos import overload_schemas
from opmatrix.internals.tensors import tensors_in

NAMESPACES: dict[str, Any] = {
    "torch.nn.functional": torch.nn.functional,
    "torch.fft": torch.fft,
    "torch.special": torch.special,
    "torch.linalg": torch.linalg,
    "torch": torch,
    "torch.Tensor": torch.Tensor,
}
_BUILTIN_HOMES = {
    "_nn": "nn.functional",
    "_fft": "fft",
    "_linalg": "linalg",
    "_special": "special",
    "_sparse": "sparse",
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_attribute(dotted: str) -> Any:
    """What `torch.<dotted>` is, or None."""
    found: Any = torch
    for part in dotted.split("."):
        found = getattr(found, part, None)
    return found


def members() -> Iterator[tuple[str, Any]]:
    """Every function, method and property of the six namespaces, by full name."""
    for prefix, namespace in NAMESPACES.items():
        # `vars`, since `dir(torch)` lists lazy attributes whose lookup imports large packages.
        for name in sorted(dir(namespace) if namespace is torch.Tensor else vars(namespace)):
            member = getattr(namespace, name, None)
            is_property = namespace is torch.Tensor and hasattr(member, "__set__")
            if is_property or (callable(member) and not isinstance(member, type)):
                yield f"{prefix}.{name}", member


@cache
def _public_names() -> dict[int, tuple[str, Any]]:
    """By a member's id, its best name: one that ends in its `__name__`, and of those the first in NAMESPACES."""
    found: dict[int, tuple[str, Any]] = {}  # each member is kept alive, so that no other object gets its id
    aliases_first = sorted(members(), key=lambda pair: pair[0].rpartition(".")[2] == getattr(pair[1], "__name__", None))
    for name, member in reversed(aliases_first):
        known = found.get(id(member))
        if known is None or known[0].rpartition(".")[2] == name.rpartition(".")[2]:
            found[id(member)] = (name, member)
    return found


def api_name(function: Any) -> str | None:
    """Such as `torch.mm`, `torch.nn.functional.silu`, `torch.Tensor.add_`, or `torch.Tensor.shape` for a getter."""
    if known := _public_names().get(id(function)):
        return known[0]
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__") and (known := _public_names().get(id(getattr(function, "__self__", None)))):
        return known[0]
    module = getattr(function, "__module__", None) or ""
    if module.startswith(("torch._ops", "torch.ops")):
        return f"torch.ops.{function}"
    if home := _BUILTIN_HOMES.get(module.removeprefix("torch._C.")):
        return f"torch.{home}.{re.sub(f'^_?{home}_', '', name)}"
    if issubclass(torch.Tensor, getattr(function, "__objclass__", type)):
        return f"torch.Tensor.{name}"  # the builtin behind a method that is written in Python
    if name and getattr(function, "__qualname__", "").startswith("_VariableFunctionsClass."):
        return f"torch.{name}"
    return f"{module}.{name}" if name and module.startswith("torch.") else None


REQUIRED = inspect.Parameter.empty
"""The default of an argument that has none."""
LEFT_OUT = object()
"""The default of a keyword that no signature names. Its value is unknown, but the keyword can be left out."""


@dataclass(frozen=True, eq=False)
class Argument:
    """A parameter of a call. One that the call leaves out has its default as its value."""

    name: str
    value: Any
    default: Any = REQUIRED
    position: int | None = None
    """Its index among the positional arguments, if it was passed as one."""

    @property
    def is_set(self) -> bool:
        """Whether it is optional, and differs from its default."""
        return self.default is not REQUIRED and not same_value(self.value, self.default)


def same_value(one: Any, other: Any) -> bool:
    """Whether two options mean the same, as `1`, `(1, 1)` and `[1, 1]` do. A tensor equals only itself."""
    if one is other or tensors_in((one, other)):
        return one is other
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return list(one) == list(other)
    items, single = (one, other) if isinstance(one, list | tuple) else (other, one)
    if isinstance(items, list | tuple):
        return bool(items) and all(item == single for item in items)
    return isinstance(one, int | float | str | torch.dtype) and bool(one == other)


def named_arguments(functions: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Argument]:
    """A call's arguments by the first signature of these functions that fits it, with those that it leaves out."""
    usable = [function for function in functions if callable(function) and isinstance(function, Hashable)]
    signatures = [signature for function in usable for signature in _signatures(function)]
    best = min(signatures, key=lambda signature: signature.misfits(args, kwargs), default=_Signature())
    names = [name for name in best.positional if name not in kwargs]
    names += [f"{best.rest or 'args'}[{index}]" for index in range(len(args) - len(names))]
    given = {
        name: Argument(name, value, best.defaults.get(name, REQUIRED), position)
        for position, (name, value) in enumerate(zip(names, args, strict=False))
    }
    given |= {name: Argument(name, value, best.defaults.get(name, LEFT_OUT)) for name, value in kwargs.items()}
    omitted = (name for name, default in best.defaults.items() if name not in given and default is not REQUIRED)
    return [*given.values(), *(Argument(name, best.defaults[name], best.defaults[name]) for name in omitted)]


@dataclass(frozen=True)
class _Signature:
    positional: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For every parameter."""
    types: Mapping[str, str] = field(default_factory=dict)
    """Known from a schema only, where they tell the overloads apart."""
    rest: str = ""
    """The name of its `*args`."""
    is_open: bool = False
    """Whether it has `*args` or `**kwargs`, as a wrapper does."""

    def misfits(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[int, int, bool]:
        """A sort key: how many arguments are unnamed or missing, how many are of the wrong type, and `is_open`."""
        given = dict(zip(self.positional, args, strict=False)) | dict(kwargs)
        unnamed = len(args) + len(kwargs) - len(given.keys() & self.defaults.keys())
        missing = sum(default is REQUIRED and name not in given for name, default in self.defaults.items())
        mistyped = sum(not _fits(value, self.types[name]) for name, value in given.items() if name in self.types)
        return unnamed + missing, mistyped, self.is_open


def _fits(value: Any, schema_type: str) -> bool:
    if isinstance(value, list | tuple) and "List" not in schema_type:
        return False
    return value is None or ("Tensor" in schema_type) == bool(tensors_in(value))


@lru_cache(maxsize=64)
def _signatures(function: Any) -> list[_Signature]:
    """A function's own signature, or for a builtin its schemas. Last comes the one in `torch.overrides`."""
    stand_in = torch.overrides.get_testing_overrides().get(function)
    return [*_python_signature(function), *_schema_signatures(function), *_python_signature(stand_in)]


def _schema_signatures(function: Any) -> Iterator[_Signature]:
    if not inspect.isfunction(function):
        is_method = hasattr(function, "__objclass__") or (api_name(function) or "").startswith("torch.ops.")
        for schema in overload_schemas(function):
            named = {"input" if one.name == "self" and not is_method else one.name: one for one in schema.arguments}
            yield _Signature(
                tuple(name for name, one in named.items() if not one.kwarg_only),
                {name: one.default_value if one.has_default_value() else REQUIRED for name, one in named.items()},
                {name: str(one.type) for name, one in named.items()},
            )


def _python_signature(function: Any) -> Iterator[_Signature]:
    with contextlib.suppress(TypeError, ValueError):  # it has none
        parameters = inspect.signature(function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        positional = tuple(one.name for one in named if one.kind is not one.KEYWORD_ONLY)
        rest = next((one.name for one in parameters if one.kind is one.VAR_POSITIONAL), "")
        yield _Signature(positional, {one.name: one.default for one in named}, {}, rest, len(named) < len(parameters))


def with_values(
    arguments: Sequence[Argument], args: Sequence[Any], kwargs: Mapping[str, Any], values: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The `args` and `kwargs` that `arguments` name, with other values. A default is left out where it can be."""
    args, kwargs = list(args), dict(kwargs)
    for argument in arguments:
        value = values.get(argument.name, argument.value)
        if argument.position is not None:
            args[argument.position] = value
        elif same_value(value, argument.default):
            kwargs.pop(argument.name, None)
        else:
            kwargs[argument.name] = value
    while args and same_value(args[-1], arguments[len(args) - 1].default):
        args.pop()
    return tuple(args), kwargs
