"""Usage in JSON: an object of counts by name, or a list of names, of pairs or of records."""

import json
import re
from collections.abc import Iterator
from typing import Any

from opmatrix.rankings.counts import (
    COUNT_TITLES,
    MODEL_TITLES,
    NAME_TITLES,
    CountError,
    Counts,
    find_title,
    parse_counts,
)
from opmatrix.system.errors import OpmatrixError

_REMEDY = 'Write {"name": count, ...}, or a list of {"name": ..., "count": ...}.'
_LIST_TITLES = ("api", "operator", "op", "count", "usage", "call", "data")
_ABSENT = object()


class _Object(list[tuple[str, Any]]):
    """An object's members, kept as pairs since a name may come twice."""

    def member(self, titles: tuple[str, ...]) -> Any:
        index = find_title([key for key, _ in self], titles)
        return _ABSENT if index is None else self[index][1]


def read_json_counts(text: str, place: str) -> Counts:
    try:
        document = json.loads(text, object_pairs_hook=_Object)
    except json.JSONDecodeError as error:
        raise OpmatrixError(f"{place}:{error.lineno}: not valid JSON: {error.msg}. {_REMEDY}") from None
    except (RecursionError, ValueError):
        raise OpmatrixError(f"{place}: this JSON is nested too deeply, or a number is too long. {_REMEDY}") from None
    if not isinstance(document, list):
        raise OpmatrixError(f"{place}:1: this JSON is neither an object nor a list. {_REMEDY}")
    if isinstance(document, _Object) and isinstance(inner := document.member(_LIST_TITLES), list):
        document = inner  # such as the output of `opmatrix usage --format json`
    records = list(_records(document, place))
    names = [name for name, _, _ in records]
    if all(calls is _ABSENT for _, calls, _ in records):
        return Counts.of_list(names)
    try:
        numbers = parse_counts([_as_text(calls) for _, calls, _ in records])
        model_numbers = parse_counts([_as_text(models if _is_number(models) else 1) for _, _, models in records])
    except CountError as error:
        name = names[error.index]
        line = _line_of(text, name, earlier_mentions=names[: error.index].count(name))
        raise OpmatrixError(f"{place}:{line}: the count of {name[:60]!r} {error.problem}. {_REMEDY}") from None
    counts = Counts()
    for name, calls, models in zip(names, numbers, model_numbers, strict=True):
        counts.add(name, calls, models)
    return counts


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _as_text(count: Any) -> str:
    """The text that `parse_counts` reads as this value. A fraction gets an exponent, since `1.234` is ambiguous."""
    if isinstance(count, float):
        return f"{count:.16e}"
    return str(count) if isinstance(count, str | int) else ""


def _records(document: list[Any], place: str) -> Iterator[tuple[str, Any, Any]]:
    """Yield each item's name, its calls and its number of models."""
    for number, item in enumerate(document, 1):
        if isinstance(item, _Object):
            name, calls, models = map(item.member, (NAME_TITLES, COUNT_TITLES, MODEL_TITLES))
            if calls is _ABSENT and any(_is_number(value) for _, value in item):
                name = None  # its count has a title that we do not know
        elif isinstance(item, list | tuple) and len(item) == 2:
            name, calls, models = item[0], item[1], _ABSENT
        else:
            name, calls, models = item, _ABSENT, _ABSENT
        if not isinstance(name, str):
            raise OpmatrixError(f"{place}: cannot tell the name and the count of item {number}. {_REMEDY}")
        yield name.strip(), calls, models


def _line_of(text: str, name: str, earlier_mentions: int) -> int:
    starts = [match.start() for match in re.finditer(rf'"\s*{re.escape(name)}\s*"', text)]
    return text.count("\n", 0, starts[earlier_mentions]) + 1 if earlier_mentions < len(starts) else 1
