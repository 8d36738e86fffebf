"""torch's functions and methods, each mapped to its OpInfos and its row."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from opmatrix.catalog.sources import functions_by_row
from opmatrix.engine.naming import members, torch_attribute
from opmatrix.model.names import short_name
from opmatrix.model.records import OP_DB, OWN_SAMPLES, Api

# Python's operators whose methods torch names otherwise.
_PROTOCOL = {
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


def describe_apis(live: Sequence[tuple[str, Any]]) -> Iterator[Api]:
    """`live` holds each OpInfo with its origin."""
    overridable = torch.overrides.get_testing_overrides()
    testing = _opinfos_by_function([opinfo for origin, opinfo in live if origin == OP_DB])
    # opmatrix's own samples serve the rows that exist anyway; they must not merge two of them.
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
    """Factories, `new_` methods and properties, which `__torch_function__` cannot override."""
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
    return next((row for stem, mark in readings if (row := _PROTOCOL.get(stem, stem) + mark) in rows), None)
