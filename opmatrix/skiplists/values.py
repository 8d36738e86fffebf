"""The values that stand in for a test file's objects, and the changes that its code can make to collections."""

import ast
from collections import ChainMap
from collections.abc import Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.records import Declaration
from opmatrix.skiplists.source import Node

Scope = ChainMap[str, object]

COPYING = {"union": "update", "difference": "difference_update", "copy": "update"}
"""Each method that returns a new collection, with the one that does the same in place."""
OPERATORS = {ast.BitOr: "update", ast.Add: "update", ast.Sub: "difference_update"}
READING = frozenset({"intersection", "symmetric_difference", "issubset", "issuperset", "isdisjoint", "count", "index"})


class Opaque(Struct, frozen=True):
    """A value that only running the file would give."""

    node: Node


class Symbol(Struct, frozen=True):
    """Something imported, such as `torch.float32`. A name that the file never binds has no module."""

    path: str

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def module(self) -> str:
        return self.path.rpartition(".")[0]


class AllOf(Opaque, frozen=True):
    """Each item of an imported collection, such as `op_db`."""

    collection: Symbol


class Accelerator(Struct, frozen=True):
    """The accelerator in use, or its type."""


class DefinedFunction(Struct, frozen=True, eq=False):
    node: ast.FunctionDef | ast.Lambda
    scope: Scope


class DefinedClass(Struct, frozen=True, eq=False):
    members: dict[str, object]


class Spec(Struct, frozen=True):
    """An entry of a skip list, not yet tied to a test."""

    declaration: Declaration
    node: Node


class Mark(Struct, frozen=True):
    """A decorator that skips or fails a test, or does neither."""

    declaration: Declaration


class Element(Struct, frozen=True):
    value: object
    node: Node
    doubt: Node | None = None
    """The code that makes it uncertain whether the item is there. None if it certainly is."""


class CollectionValue(Struct, eq=False):
    """A set, list or tuple. An Opaque item in doubt stands for any number of unknown ones."""

    items: list[Element]
    kind: Literal["set", "list", "tuple"]
    may_be: tuple["CollectionValue", ...] = ()
    """After an undecided branch, the collections that this may really be. A change to it may have changed each."""

    @property
    def mutable(self) -> bool:
        return self.kind in ("set", "list")

    def strings(self) -> tuple[str, ...] | None:
        found = tuple(item.value for item in self.items if isinstance(item.value, str) and not item.doubt)
        return found if len(found) == len(self.items) else None


class ImportedCall(Struct, frozen=True):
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


def items_of(value: object, node: Node) -> list[Element]:
    """The items of a collection. Any other value gives one doubtful item, which stands for all of its own."""
    if isinstance(value, CollectionValue):
        return list(value.items)
    origin = value.node if isinstance(value, Opaque) else node
    return [Element(AllOf(origin, value) if isinstance(value, Symbol) else Opaque(origin), origin, origin)]


def in_doubt(items: list[Element], doubt: Node | None) -> list[Element]:
    """The items, each marked as uncertain because of `doubt`."""
    if doubt is None:
        return items
    # A copy of `op_db` that may have lost members no longer stands for all of it.
    return [
        Element(
            Opaque(item.value.node) if isinstance(item.value, AllOf) else item.value, item.node, item.doubt or doubt
        )
        for item in items
    ]


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def merge_branches(one: object, other: object, doubt: Node) -> object:
    """The value of a name that is `one` or `other`, depending on a condition that could not be decided."""
    if one == other or (isinstance(one, Spec) and _identity(one) == _identity(other)):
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


class ContainerEditor:
    """Applies the methods of sets and lists. Each item that it handles counts towards the limit on work."""

    def __init__(self, count_steps: Callable[[int, Node], None]) -> None:
        self._count_steps = count_steps

    def copy(self, original: object, node: Node) -> CollectionValue:
        items = items_of(original, node)
        self._count_steps(len(items), node)
        return CollectionValue(items, original.kind if isinstance(original, CollectionValue) else "set")

    def change(
        self, target: CollectionValue, method: str, arguments: list[object], node: Node, doubt: Node | None
    ) -> None:
        """Apply a method in place. One that we cannot follow may have added or removed anything."""
        for other in target.may_be:
            self._change(other, method, arguments, node, doubt or node)
        self._change(target, method, arguments, node, doubt)

    def mark_unknown(self, target: object, node: Node) -> None:
        if isinstance(target, CollectionValue) and target.mutable:
            self.change(target, "", [], node, None)

    def _change(
        self, target: CollectionValue, method: str, arguments: list[object], node: Node, doubt: Node | None
    ) -> None:
        if method in ("add", "append", "insert", "discard", "remove"):
            given = [Element(value, node) for value in arguments[-1:]]
        else:
            given = [item for value in arguments for item in items_of(value, node)]
        self._count_steps(len(given) + 1, node)
        if method in ("add", "append", "insert", "update", "extend"):
            target.items += in_doubt(given, doubt)
        elif method not in ("sort", "reverse"):
            self._count_steps(len(target.items), node)
            if method in ("discard", "remove", "difference_update"):
                target.items = _without(target.items, in_doubt(given, doubt), node)
            elif method == "clear":
                target.items = in_doubt(target.items, doubt) if doubt else []
            else:
                target.items = [*in_doubt(target.items, node), Element(Opaque(node), node, node)]


def _identity(value: object) -> object:
    """What decides whether two items of a set are equal. The place where an entry was written does not."""
    if isinstance(value, CollectionValue):
        return tuple(None if isinstance(item.value, CollectionValue) else item.value for item in value.items)
    return value.declaration if isinstance(value, Spec) else value


def _without(items: list[Element], removed: list[Element], node: Node) -> list[Element]:
    """The items less those that are certainly removed. Those that may have been removed stay, in doubt."""
    if any(_may_equal_anything(item.value) for item in removed):
        return in_doubt(items, node)
    same_object = {id(item.value) for item in removed if not item.doubt}
    certain = {_identity(item.value) for item in removed if not item.doubt and _compares_by_value(item.value)}
    possible = {_identity(item.value) for item in removed}
    kept = [item for item in items if id(item.value) not in same_object and _identity(item.value) not in certain]
    return [replace(item, doubt=node) if _identity(item.value) in possible else item for item in kept]


def _may_equal_anything(value: object) -> bool:
    if isinstance(value, CollectionValue):
        return any(isinstance(item.value, Opaque) for item in value.items)
    return value.declaration.kind == "unresolved" if isinstance(value, Spec) else not isinstance(value, str)


def _compares_by_value(value: object) -> bool:
    """Whether an equal-looking entry removes this one. In most releases each `skip(...)` holds a new function."""
    if isinstance(value, Spec):
        entry = value.declaration
        return entry.kind == "xfail" and not (entry.condition or entry.per_sample or entry.dtypes)
    return not isinstance(value, CollectionValue) or not any(
        isinstance(item.value, CollectionValue) for item in value.items
    )
