"""Which column of a table holds the names, and which the counts. One whose meaning is in doubt is refused."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from opmatrix.rankings.numerals import looks_numeric
from opmatrix.rankings.rows import ENOUGH, TableRow
from opmatrix.system.errors import OpmatrixError

NAME_TITLES = ("name", "operator", "op", "api", "func", "function", "opname", "operatorname", "funcname", "apiname")
_CALL_TITLES = ("count", "call", "ofcall", "numberofcall", "callcount", "numcall", "ncall", "totalcall", "invocation")
_LOOSE_TITLES = (
    "usage",
    "use",
    "weight",
    "frequency",
    "freq",
    "n",
    "occurrence",
    "total",
    "share",
    "percent",
    "percentage",
)
COUNT_TITLES = _CALL_TITLES + _LOOSE_TITLES
LABEL_TITLES = ("label", "model")
_RANK = re.compile(r"\s*(?:#|no\.?|nr\.?|id|index|order|pos(?:ition)?|rank(?:ing)?)\s*", re.IGNORECASE)
_COST = re.compile(
    r"(?<![a-z])(?:[mnuµ]s|secs?|seconds|time|latency|duration|cpu|cuda|[kmg]i?b|bytes)(?![a-z])|\(s\)", re.IGNORECASE
)
_ADVICE = "Head the column of counts `count`, or give only the names."


class Entry(NamedTuple):
    name: str
    calls: float | None = None
    """None in a file without counts."""
    labels: float | None = None
    """How many models use it, where the file says so."""


class Columns(NamedTuple):
    name: int
    calls: int | None
    labels: int | None
    width: int


def title_key(title: str) -> str:
    """A column's title without its case, spaces, punctuation, remark in brackets and plural."""
    return re.sub(r"\(.*\)|[\W_]", "", title[:ENOUGH].lower()).removesuffix("s")


def find_title(titles: Sequence[str], wanted: Sequence[str]) -> int | None:
    keys = [title_key(title) for title in titles]
    return next((keys.index(key) for key in wanted if key in keys), None)


def names_no_count(title: str) -> bool:
    """Whether a title announces a rank, a time or a size."""
    return bool(_RANK.fullmatch(title) or _COST.search(title[:ENOUGH]))


def titled_columns(header: TableRow, rows: Sequence[TableRow], place: str) -> Columns:
    titles = header.cells
    name, labels = find_title(titles, NAME_TITLES), find_title(titles, LABEL_TITLES)
    if name is not None and list(map(title_key, titles)).count(title_key(titles[name])) > 1:
        raise OpmatrixError(f"{place}:{header.line}: two columns are headed {titles[name]!r}. Keep one.")
    calls = _count_column(header, place)
    numeric = {index for row in rows for index, cell in enumerate(row.cells) if looks_numeric(cell)}
    labels = labels if labels in numeric else None  # or it names the model
    others = [title for index, title in enumerate(titles) if index in numeric - {labels} and title not in ("", "0")]
    if calls is None and others and (name is not None or any(map(names_no_count, others))):
        raise OpmatrixError(f"{place}:{header.line}: {_doubt_about(others)} {_ADVICE}")
    if name is None or (calls is None and numeric - {labels}):
        if len(list(filter(None, titles))) > 2:
            problem = "cannot tell which columns to read. Head them `name` and `count`."
            raise OpmatrixError(f"{place}:{header.line}: {problem}")
        return untitled_columns(rows, place, is_titled_count=calls is not None)
    return Columns(name, labels if calls is None else calls, labels, len(titles))


def _doubt_about(titles: list[str]) -> str:
    if len(titles) > 1:
        return f"cannot tell which columns to read: none of {', '.join(map(repr, titles[:8]))} is known as a count."
    if _RANK.fullmatch(titles[0]):
        return f"the column {titles[0]!r} holds ranks, and a rank is no count."
    return f"cannot tell whether the column {titles[0][:60]!r} counts calls."


def _count_column(header: TableRow, place: str) -> int | None:
    titles = {index: title for index, title in enumerate(header.cells) if not names_no_count(title)}
    for wanted in (_CALL_TITLES, _LOOSE_TITLES):
        found = [index for index, title in titles.items() if title_key(title) in wanted]
        if len(found) > 1:
            one, other = (titles[index] for index in found[:2])
            raise OpmatrixError(f"{place}:{header.line}: two columns are headed {one!r} and {other!r}. Keep one.")
        if found:
            return found[0]
    return None


def untitled_columns(rows: Sequence[TableRow], place: str, is_titled_count: bool = False) -> Columns:
    """The narrowest row with a number shows the layout, since commas between thousands widen the others."""
    row = min((row for row in rows if any(map(looks_numeric, row.cells))), key=lambda r: len(r.cells), default=None)
    row = row or max(rows, key=lambda row: len(row.cells))
    filled = [index for index, cell in enumerate(row.cells) if cell]
    if len(filled) != 2:
        raise OpmatrixError(
            f"{place}:{row.line}: cannot tell the name and the count in {row.shown()}. "
            "Add a header with the titles `name` and `count`."
        )
    name, count = reversed(filled) if looks_numeric(row.cells[filled[0]]) else filled
    if not is_titled_count and _are_ranks([row.cell(count) for row in rows], come_first=count < name):
        raise OpmatrixError(
            f"{place}:{rows[0].line}: these numbers only number the lines, and a rank is no count. {_ADVICE}"
        )
    return Columns(name, count, None, len(row.cells))


def _are_ranks(cells: list[str], come_first: bool) -> bool:
    if all(re.fullmatch(r"[0-9]+[.)]", cell) for cell in cells):
        return True
    runs = ([str(number) for number in range(start, start + len(cells))] for start in (0, 1))
    return len(cells) >= (2 if come_first else 4) and cells in runs
