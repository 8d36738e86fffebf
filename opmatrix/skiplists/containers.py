"""The methods and operators of sets and lists, as far as they can be followed."""

import ast
from collections.abc import Callable

from opmatrix.skiplists.source import Placed
from opmatrix.skiplists.values import CollectionValue, Element, Opaque, Spec, in_doubt, items_of

COPYING = {"union": "update", "difference": "difference_update", "copy": "update"}
"""Each method that returns a new collection, with the one that does the same in place."""
OPERATORS = {ast.BitOr: "update", ast.Add: "update", ast.Sub: "difference_update"}
READING = frozenset({"intersection", "symmetric_difference", "issubset", "issuperset", "isdisjoint", "count", "index"})


class ContainerEditor:
    """Changes collections. `spend` is told how many items each change handles."""

    def __init__(self, spend: Callable[[int, Placed], None]) -> None:
        self._spend = spend

    def copy(self, original: object, node: Placed) -> CollectionValue:
        items = items_of(original, node)
        self._spend(len(items), node)
        return CollectionValue(items, original.kind if isinstance(original, CollectionValue) else "set")

    def change(
        self, target: CollectionValue, method: str, arguments: list[object], node: Placed, doubt: Placed | None
    ) -> None:
        """Apply a method in place. One that we cannot follow may have added or removed anything."""
        for other in target.may_be:
            self._change(other, method, arguments, node, doubt or node)
        self._change(target, method, arguments, node, doubt)

    def lose_track(self, target: object, node: Placed) -> None:
        if isinstance(target, CollectionValue) and target.mutable:
            self.change(target, "", [], node, None)

    def _change(
        self, target: CollectionValue, method: str, arguments: list[object], node: Placed, doubt: Placed | None
    ) -> None:
        if method in ("add", "append", "insert", "discard", "remove"):
            given = [Element(value, node) for value in arguments[-1:]]
        else:
            given = [item for value in arguments for item in items_of(value, node)]
        self._spend(len(given) + 1, node)
        if method in ("add", "append", "insert", "update", "extend"):
            target.items += in_doubt(given, doubt)
        elif method not in ("sort", "reverse"):
            self._spend(len(target.items), node)
            if method in ("discard", "remove", "difference_update"):
                target.items = _without(target.items, in_doubt(given, doubt), node)
            elif method == "clear":
                target.items = in_doubt(target.items, doubt) if doubt else []
            else:
                target.items = [*in_doubt(target.items, node), Element(Opaque(node), node, node)]


def _identity(value: object) -> object:
    if isinstance(value, CollectionValue):
        return tuple(None if isinstance(item.value, CollectionValue) else item.value for item in value.items)
    return value


def _without(items: list[Element], removed: list[Element], node: Placed) -> list[Element]:
    if any(_is_vague(item.value) for item in removed):
        return in_doubt(items, node)
    same_object = {id(item.value) for item in removed if not item.doubt}
    certain = {_identity(item.value) for item in removed if not item.doubt and _compares_by_value(item.value)}
    possible = {_identity(item.value) for item in removed}
    kept = [item for item in items if id(item.value) not in same_object and _identity(item.value) not in certain]
    return [item._replace(doubt=node) if _identity(item.value) in possible else item for item in kept]


def _is_vague(value: object) -> bool:
    if isinstance(value, CollectionValue):
        return any(isinstance(item.value, Opaque) for item in value.items)
    return value.declaration.kind == "unresolved" if isinstance(value, Spec) else not isinstance(value, str)


def _compares_by_value(value: object) -> bool:
    """In most releases each `skip(...)` holds a new function, so that two alike are not equal."""
    if isinstance(value, Spec):
        entry = value.declaration
        return entry.kind == "xfail" and not (entry.condition or entry.per_sample or entry.dtypes)
    return not isinstance(value, CollectionValue) or not any(
        isinstance(item.value, CollectionValue) for item in value.items
    )
