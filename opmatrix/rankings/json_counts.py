"""Usage counts in JSON: an object of counts by name, or a list of names, of pairs or of records."""

import json
import re
from collections.abc import Iterator
from typing import Any

from opmatrix.rankings.columns import COUNT_TITLES, LABEL_TITLES, NAME_TITLES, Entry, find_title
from opmatrix.rankings.numerals import decimal_marks, parse_count
from opmatrix.system.errors import OpmatrixError

_REMEDY = 'Write {"name": count, ...}, or a list of {"name": ..., "count": ...}.'
_LISTS = ("api", "operator", "op", "count", "usage", "call", "data")
_ABSENT = object()


class _Object(list[tuple[str, Any]]):
    """An object's members, kept as pairs since a name may come twice."""

    def member(self, titles: tuple[str, ...]) -> Any:
        index = find_title([key for key, _ in self], titles)
        return _ABSENT if index is None else self[index][1]


def read_json_counts(text: str, place: str) -> list[Entry]:
    try:
        document = json.loads(text, object_pairs_hook=_Object)
    except json.JSONDecodeError as error:
        raise OpmatrixError(f"{place}:{error.lineno}: not valid JSON: {error.msg}. {_REMEDY}") from None
    except (RecursionError, ValueError):
        raise OpmatrixError(f"{place}: this JSON is nested too deeply, or a number is too long. {_REMEDY}") from None
    if not isinstance(document, list):
        raise OpmatrixError(f"{place}:1: this JSON is neither an object nor a list. {_REMEDY}")
    if isinstance(document, _Object) and isinstance(inner := document.member(_LISTS), list):
        document = inner  # such as the output of `opmatrix usage --format json`
    records = list(_records(document, place))
    counted = any(calls is not _ABSENT for _, calls, _ in records)
    if not counted:
        return [Entry(name) for name in dict.fromkeys(name for name, _, _ in records)]
    marks = decimal_marks(calls for _, calls, _ in records if isinstance(calls, str))

    def count(index: int, value: Any) -> float:
        try:
            if value is _ABSENT or isinstance(value, list):
                raise ValueError("is missing" if value is _ABSENT else f"is not a number. {_REMEDY[:-1]}")
            return parse_count(value, marks) if isinstance(value, str) else parse_count(json.dumps(value), {"."})
        except ValueError as error:
            name = records[index][0]
            line = _line(text, name, sum(record[0] == name for record in records[:index]))
            shown = "" if value is _ABSENT or isinstance(value, list) else f" {json.dumps(value)[:60]}"
            raise OpmatrixError(f"{place}:{line}: the count{shown} of {name[:60]!r} {error}.") from None

    return [
        Entry(name, count(index, calls), count(index, labels) if isinstance(labels, int | float) else None)
        for index, (name, calls, labels) in enumerate(records)
    ]


def _records(document: list[Any], place: str) -> Iterator[tuple[str, Any, Any]]:
    for number, item in enumerate(document, 1):
        if isinstance(item, _Object):
            name, calls, labels = map(item.member, (NAME_TITLES, COUNT_TITLES, LABEL_TITLES))
            if calls is _ABSENT and any(isinstance(value, int | float) for _, value in item):
                name = None  # its count has a title that we do not know
        elif isinstance(item, list | tuple) and len(item) == 2:
            name, calls, labels = item[0], item[1], _ABSENT
        else:
            name, calls, labels = item, _ABSENT, _ABSENT
        if not isinstance(name, str):
            raise OpmatrixError(f"{place}: cannot tell the name and the count of item {number}. {_REMEDY}")
        yield name.strip(), calls, labels


def _line(text: str, name: str, earlier_mentions: int) -> int:
    starts = [match.start() for match in re.finditer(rf'"\s*{re.escape(name)}\s*"', text)]
    return text.count("\n", 0, starts[earlier_mentions]) + 1 if earlier_mentions < len(starts) else 1
