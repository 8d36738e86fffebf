"""Counts by name, as usage files give them: the record, the titles of its fields, its numbers, and its JSON forms."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct, field

from opmatrix.system.errors import OpmatrixError

# Titles as `title_key` gives them.
NAME_TITLES = ("name", "operator", "op", "api", "func", "function", "opname", "operatorname", "funcname", "apiname")
CALL_TITLES = ("count", "call", "ofcall", "numberofcall", "callcount", "numcall", "ncall", "totalcall", "invocation")
# These stand for the count only where no title says calls: beside `# of Calls`, `Total` is a time.
_VAGUE_TITLES = ("usage", "use", "weight", "frequency", "freq", "n", "occurrence", "total")
COUNT_TITLES = (*CALL_TITLES, *_VAGUE_TITLES, "share", "percent", "percentage")
MODEL_TITLES = ("label", "model")

_LONGEST_NUMBER = 40
_SPACED_GROUPS = re.compile("[0-9]{1,3}(?:[\\s'_\N{RIGHT SINGLE QUOTATION MARK}][0-9]{3})+(?:[.,][0-9]+)?")
_EXPONENT = r"(?:[eE][+-]?[0-9]+)?"
_WITH_POINT = re.compile(
    rf"(?:[1-9][0-9]{{0,2}}(?:,[0-9]{{2,3}})*,[0-9]{{3}}|[0-9]+|(?=\.[0-9]))(?:\.[0-9]*)?{_EXPONENT}"
)
_WITH_COMMA = re.compile(rf"(?:[1-9][0-9]{{0,2}}(?:\.[0-9]{{3}})+|[0-9]+)(?:,[0-9]+)?{_EXPONENT}")

_REMEDY = 'Write {"name": count, ...}, or a list of {"name": ..., "count": ...}.'
_LIST_TITLES = ("api", "operator", "op", "count", "usage", "call", "data")
_ABSENT = object()


class Counts(Struct):
    """The usage of one file or one traced model, by the names that it gives."""

    calls: dict[str, float] = field(default_factory=dict)
    models: dict[str, float] = field(default_factory=dict)
    """How many models use a name, where the file says so."""
    is_list: bool = False
    """Whether it only lists names. Each operator then weighs 1, however many spellings of it are listed."""

    @classmethod
    def of_list(cls, names: Iterable[str]) -> "Counts":
        return cls(dict.fromkeys(filter(None, names), 1), is_list=True)

    def add(self, name: str, calls: float, models: float | None = None) -> None:
        self.calls[name] = self.calls.get(name, 0) + calls
        if models is not None:
            self.models[name] = max(self.models.get(name, 0), models)


@lru_cache(maxsize=1024)  # each record of a JSON file repeats the titles
def title_key(title: str) -> str:
    """A title without its case, spaces, punctuation and plural: `ofcall` for `# of Calls`.

    A remark in brackets is dropped, except after a vague title, where it may be a unit: `Total (ms)` is no count.
    """
    whole, before_remark = (
        re.sub(r"[\W_]", "", text.lower()).removesuffix("s") for text in (title, title.partition("(")[0])
    )
    return whole if before_remark in _VAGUE_TITLES else before_remark


def find_title(titles: Sequence[str], wanted: Sequence[str]) -> int | None:
    """The position of the first wanted title that is among `titles`."""
    keys = [title_key(title) for title in titles]
    return next((keys.index(key) for key in wanted if key in keys), None)


class CountError(Exception):
    def __init__(self, index: int, problem: str) -> None:
        self.index = index
        self.problem = problem


def parse_counts(texts: Sequence[str]) -> list[float]:
    """Read all the counts of one file, as people write them: `1,234`, `1 234`, `1'234`, `1.234.567`, `0,5`, `60%`.

    They are read together because a text such as `1.234` has one value with a decimal point and another with a decimal
    comma. The texts that can be read in only one way show which the file uses.
    """
    if all(map(str.isdecimal, texts)) and max(map(len, texts), default=0) < _LONGEST_NUMBER:
        return list(map(int, texts))  # nearly every file, and several times as quick
    readings = {text: _readings(text) for text in set(texts)}
    has_points = any(comma is None and point is not None for point, comma in readings.values())
    has_commas = any(point is None and comma is not None for point, comma in readings.values())

    def value(index: int, text: str) -> float:
        point, comma = readings[text]
        if point is None or comma is None or point == comma:
            number = comma if point is None else point
        elif has_points != has_commas:
            number = point if has_points else comma
        elif not has_commas and "," in text:
            number = point  # with no decimal comma in the file, `1,234` is a count above a thousand
        else:
            small, large = sorted((point, comma))
            raise CountError(index, f"is ambiguous. Write {large:.0f}, or {small:.4f} for the fraction")
        if number is None:
            raise CountError(index, "is negative. Counts start at 0" if looks_numeric(text) else "is not a number")
        if not math.isfinite(number):
            raise CountError(index, "is too large")
        return int(number) if number.is_integer() else number

    return [value(index, text) for index, text in enumerate(texts)]


def looks_numeric(text: str) -> bool:
    """Whether it is a number, which may be negative by a sign or by an accountant's brackets."""
    return _readings(text.strip().strip("()-\N{MINUS SIGN}\N{EN DASH}")) != (None, None)


def _readings(text: str) -> tuple[float | None, float | None]:
    """The value with a decimal point, and with a decimal comma. None where the text cannot be read in that way."""
    text = text.strip().lstrip("'+").removesuffix("%").strip()  # a spreadsheet marks a number as text with `'`
    if len(text) > _LONGEST_NUMBER:
        return None, None
    if _SPACED_GROUPS.fullmatch(text):
        text = re.sub("[^0-9.,]", "", text)
    point = float(text.replace(",", "")) if _WITH_POINT.fullmatch(text) else None
    comma = float(text.replace(".", "").replace(",", ".")) if _WITH_COMMA.fullmatch(text) else None
    return point, comma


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
