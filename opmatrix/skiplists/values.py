"""What an expression of a test file can stand for, short of running it."""

import ast
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from opmatrix.model.records import Declaration
from opmatrix.skiplists.source import Placed

Scope = ChainMap[str, object]


@dataclass(frozen=True)
class Opaque:
    """A value that only running the file would give."""

    node: Placed


@dataclass(frozen=True)
class Symbol:
    """Something imported, such as `torch.float32`. A name that the file never binds has no module."""

    path: str

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def module(self) -> str:
        return self.path.rpartition(".")[0]


@dataclass(frozen=True)
class AllOf(Opaque):
    """Each item of an imported collection, such as `op_db`."""

    collection: Symbol


@dataclass(frozen=True)
class Accelerator:
    """The accelerator in use, or its type."""


@dataclass(frozen=True)
class DefinedFunction:
    node: ast.FunctionDef | ast.Lambda
    scope: Scope = field(compare=False)


@dataclass(frozen=True, eq=False)
class DefinedClass:
    members: dict[str, object]


@dataclass(frozen=True)
class Spec:
    """An entry of a skip list, not yet tied to a test."""

    declaration: Declaration
    node: Placed = field(compare=False)


@dataclass(frozen=True)
class Mark:
    """A decorator that skips or fails a test, or does neither."""

    declaration: Declaration


class Element(NamedTuple):
    value: object
    node: Placed
    doubt: Placed | None = None
    """The code that leaves open whether the item is there."""


@dataclass(eq=False)
class CollectionValue:
    """A set, list or tuple. An Opaque item in doubt stands for any number of unknown ones."""

    items: list[Element]
    kind: Literal["set", "list", "tuple"]
    may_be: tuple["CollectionValue", ...] = ()
    """The collections of which it is one, after a branch that could not be decided."""

    @property
    def mutable(self) -> bool:
        return self.kind in ("set", "list")

    def strings(self) -> tuple[str, ...] | None:
        found = tuple(item.value for item in self.items if isinstance(item.value, str) and not item.doubt)
        return found if len(found) == len(self.items) else None


class ImportedCall(NamedTuple):
    """A call of something imported, with its arguments evaluated."""

    function: Symbol
    args: list[object]
    kwargs: dict[str, object]
    node: ast.Call

    def bind(self, *parameters: str) -> dict[str, object] | None:
        """The arguments by name, or None when they do not fit these parameters."""
        bound = dict(zip(parameters, self.args, strict=False))
        fits = len(self.args) <= len(parameters) and all(key in parameters and key not in bound for key in self.kwargs)
        return bound | self.kwargs if fits else None


def items_of(value: object, node: Placed) -> list[Element]:
    """What iterating over a value gives."""
    if isinstance(value, CollectionValue):
        return list(value.items)
    origin = value.node if isinstance(value, Opaque) else node
    return [Element(AllOf(origin, value) if isinstance(value, Symbol) else Opaque(origin), origin, origin)]


def in_doubt(items: list[Element], doubt: Placed | None) -> list[Element]:
    if doubt is None:
        return items
    # A list that may have lost members is no longer all of anything.
    return [
        Element(Opaque(value.node) if isinstance(value, AllOf) else value, node, own or doubt)
        for value, node, own in items
    ]


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def either(one: object, other: object, doubt: Placed) -> object:
    """The value after a branch that could not be decided."""
    if one == other:
        return one
    if isinstance(one, CollectionValue) != isinstance(other, CollectionValue):
        one, other = (
            side if isinstance(side, CollectionValue) else CollectionValue(items_of(side, doubt), "set")
            for side in (one, other)
        )
    if isinstance(one, CollectionValue) and isinstance(other, CollectionValue):
        shared = {id(item) for item in one.items} & {id(item) for item in other.items}
        certain = [item for item in one.items if id(item) in shared]
        rest = [item for item in one.items + other.items if id(item) not in shared]
        return CollectionValue(certain + in_doubt(rest, doubt), other.kind, (one, other, *one.may_be, *other.may_be))
    if Accelerator() in (one, other) and (one in ("cpu", None) or other in ("cpu", None)):
        return Accelerator()
    return Opaque(doubt)
