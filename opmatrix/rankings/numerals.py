"""Counts as people write them: `1,234`, `1 234`, `1'234`, `1.234.567`, `0,5`, `60%`."""

import math
import re
from collections.abc import Iterable

_LONGEST = 40
_PLAIN = re.compile(r"[0-9]+(?:[eE][+-]?[0-9]+)?")
_SPACED = re.compile("[0-9]{1,3}(?:[\\s'_\N{RIGHT SINGLE QUOTATION MARK}][0-9]{3})+(?:[.,][0-9]+)?")
_ONE_GROUP = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_TAIL = r"(?:[eE][+-]?[0-9]+)?"
# By decimal mark. The first also takes India's groups of two.
_SYNTAX = {
    ".": re.compile(rf"(?:[1-9][0-9]{{0,2}}(?:,[0-9]{{2,3}})*,[0-9]{{3}}|[0-9]+|(?=\.[0-9]))(?:\.[0-9]*)?{_TAIL}"),
    ",": re.compile(rf"(?:[1-9][0-9]{{0,2}}(?:\.[0-9]{{3}})+|[0-9]+)(?:,[0-9]+)?{_TAIL}"),
}


def _readings(text: str) -> dict[str, float]:
    """The value under each decimal mark that the text allows."""
    text = (
        text.strip().removeprefix("'").removeprefix("+").removesuffix("%").strip()
    )  # a spreadsheet marks a number as text with `'`
    if len(text) > _LONGEST:
        return {}
    if _PLAIN.fullmatch(text):
        return dict.fromkeys(_SYNTAX, float(text))
    if _SPACED.fullmatch(text):
        text = re.sub("[^0-9.,]", "", text)
    return {
        mark: float(text.replace("," if mark == "." else ".", "").replace(",", "."))
        for mark, syntax in _SYNTAX.items()
        if syntax.fullmatch(text)
    }


def _magnitude(text: str) -> str:
    """The text without the sign, or the accountant's brackets, that make it negative."""
    return text.strip().strip("()-\N{MINUS SIGN}\N{EN DASH}")


def looks_numeric(text: str) -> bool:
    return bool(_readings(_magnitude(text)))


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """The marks that some of a file's counts can only be read with."""
    return {mark for readings in map(_readings, texts) if len(readings) == 1 for mark in readings}


def parse_count(text: str, marks: set[str]) -> float:
    """Read a count, given the file's `decimal_marks`. A ValueError says what is wrong with it."""
    text = text.strip()
    readings = _readings(text)
    if not readings:
        raise ValueError("is negative. Counts start at 0" if looks_numeric(text) else "is not a number")
    values = set(readings.values())
    if len(values) == 1:
        (value,) = values
    elif len(marks) == 1:
        value = readings[next(iter(marks))]
    elif not marks and _ONE_GROUP.fullmatch(text) and "," in text:
        value = readings["."]  # with no decimal comma in the file, `1,234` calls are not one call and a quarter
    else:
        small, large = sorted(values)
        raise ValueError(f"is ambiguous. Write {large:.0f}, or {small:.4f} for the fraction")
    if not math.isfinite(value):
        raise ValueError("is too large")
    return int(value) if value.is_integer() else value
