"""Usage in text: `name,count` tables as spreadsheets save them, lists of names, and TorchBench's file.

The first lines of a table show its layout: the delimiter, the header, and which columns hold the names and the counts.
All lines are then read by that layout in one pass, so that a file of millions of lines takes seconds. A layout that is
in doubt, or a line that does not fit it, is an error that names the line.
"""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest

from msgspec import Struct

from opmatrix.rankings.counts import (
    CALL_TITLES,
    COUNT_TITLES,
    MODEL_TITLES,
    NAME_TITLES,
    CountError,
    Counts,
    find_title,
    looks_numeric,
    parse_counts,
    title_key,
)
from opmatrix.system.errors import OpmatrixError

_LINES_FOR_LAYOUT = 1000
_DELIMITERS = "\t;,|"
_COMMENT = re.compile(r"\s*(?:sep=|#(?! of calls)(?![\t;,|]))", re.IGNORECASE)
_PADDING = " \t\n\"'`"
_TOTAL = re.compile(r"\W*(?:grand ?|sub-?)?totals?\W*(?:\(.*\))?", re.IGNORECASE)
_AGGREGATES = frozenset({"sum", "mean", "median", "max", "min", "std"})
_TORCHBENCH_TITLE = r"(?im)^[^\w\n=]*=+ *{} APIs *=+"
_REMEDY = "Write `name,count` on each line, or only names."
_HEAD_THE_COUNTS = "Head the column of counts `count`, or give only the names."

IsOperator = Callable[[str], bool]


class _Row(Struct, gc=False):
    line: int
    cells: list[str]
    """The row's cells, without the empty ones at its end."""

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def has_number(self) -> bool:
        return any(map(looks_numeric, self.cells))

    @property
    def names_both_columns(self) -> bool:
        return all(find_title(self.cells, titles) is not None for titles in (NAME_TITLES, COUNT_TITLES))

    def __str__(self) -> str:
        return repr(" | ".join(self.cells)[:80])


class _Columns(Struct, frozen=True):
    name: int
    calls: int | None
    models: int | None
    width: int


class _LineError(Exception):
    """Its arguments are the number of a line, and what is wrong with it."""


def read_table(text: str, place: str, is_operator: IsOperator) -> Counts:
    """`is_operator` says whether a word names an operator, which tells the data from the titles above it."""
    try:
        return _read_table(text.replace("\N{ZERO WIDTH NO-BREAK SPACE}", ""), is_operator)
    except _LineError as error:
        raise OpmatrixError(f"{place}:{error.args[0]}: {error.args[1]}") from None


def _read_table(text: str, is_operator: IsOperator) -> Counts:
    if "===" in text and (used := re.search(_TORCHBENCH_TITLE.format("Used"), text)):
        return _read_torchbench(re.split(_TORCHBENCH_TITLE.format("Missed"), text[used.end() :])[0])
    delimiter = _delimiter(text)
    rows = _rows(text, delimiter)
    header, first_rows = _split_header(list(islice(rows, _LINES_FOR_LAYOUT)), delimiter, is_operator)
    sample = list(_data_rows(first_rows, header))
    data = chain(sample, _data_rows(rows, header))
    if (header is None or len(header.filled) == 1) and _holds_only_names(sample, is_operator):
        return _read_list(data)
    columns = _titled_columns(header, sample) if header else _untitled_columns(sample)
    if columns.calls is None:
        return Counts.of_list(row.cell(columns.name) for row in data)
    return _read_counts(data, columns, columns.calls)


def _read_torchbench(section: str) -> Counts:
    names = (".".join(row.filled) for row in _rows(section, _delimiter(section)))
    return Counts.of_list(name for name in names if title_key(name) != "modulenamefuncname")


def _delimiter(text: str) -> str:
    """The separator that most lines have outside quotes and numbers, or a space if they have none."""
    lines = (line.strip()[:300] for line in io.StringIO(text) if line.strip() and not _COMMENT.match(line))
    votes: Counter[str] = Counter()
    for line in re.sub(r'"[^"]*"', "x", "\n".join(islice(lines, _LINES_FOR_LAYOUT))).split("\n"):
        outside_numbers = re.sub(r"(?<![\w.])[0-9][0-9,.]*[0-9](?![\w.])", "0", line)
        votes[next((mark for mark in _DELIMITERS if mark in outside_numbers), " ")] += 1
    return max(_DELIMITERS + " ", key=lambda mark: votes[mark])


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """The rows that hold anything: no comments, empty rows or rules such as `|---|---|`."""
    start = 0  # the line on which the current row began, or 0 between rows
    has_comments = "#" in text or "=" in text

    def lines() -> Iterator[str]:
        nonlocal start
        for number, line in enumerate(io.StringIO(text), 1):
            # Inside a quoted cell, a line that starts with # is no comment.
            if start or not (has_comments and _COMMENT.match(line)):
                start = start or number
                yield line
        if start:
            raise csv.Error("a quote is never closed")

    by_spaces = delimiter == " "
    records = (
        map(_split_at_spaces, lines()) if by_spaces else csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
    )
    try:
        for record in records:
            cells = [cell.strip(_PADDING) for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if "".join(cells).strip("-:= "):
                yield _Row(start, cells)
            start = 0
    except csv.Error as error:
        raise _LineError(start, f"cannot read this line: {error}. {_REMEDY}") from None


def _split_at_spaces(line: str) -> list[str]:
    """In `add 1 234`, only the first space separates cells."""
    cells = line.split()
    has_spaced_count = len(cells) > 2 and not looks_numeric(cells[0]) and looks_numeric(" ".join(cells[1:]))
    return [cells[0], " ".join(cells[1:])] if has_spaced_count else cells


def _split_header(rows: list[_Row], delimiter: str, is_operator: IsOperator) -> tuple[_Row | None, list[_Row]]:
    """Return the header, if there is one, and the data. The document's titles above them are dropped."""

    def is_data(row: _Row) -> bool:
        if row.has_number:
            return any(map(is_operator, row.filled))
        # `name` is also Tensor.name, and a title may begin with a word such as `sum`.
        words = row.filled if len(row.filled) > 2 else row.filled[:1]
        return find_title(words[:1], NAME_TITLES + COUNT_TITLES) is None and all(map(is_operator, words))

    def is_header(row: _Row) -> bool:
        if any(looks_numeric(cell) and cell != "0" for cell in row.cells):  # pandas heads an unnamed Series `0`
            return False
        if delimiter == " " and first and len(row.cells) > len(first.cells):  # a sentence
            return False
        has_known_title = find_title(row.cells, NAME_TITLES + COUNT_TITLES) is not None or row.cells == ["", "0"]
        return has_known_title or bool(first and first.has_number and not row.has_number and len(row.filled) > 1)

    def is_unknown_name(row: _Row) -> bool:
        is_like_data = first is None or [*map(looks_numeric, row.cells)] == [*map(looks_numeric, first.cells)]
        return is_like_data and all(re.fullmatch(r"[\w.:()]+", cell) or looks_numeric(cell) for cell in row.filled)

    start = next((index for index, row in enumerate(rows) if is_data(row)), len(rows))
    if start + 1 < len(rows) and len(rows[start].cells) == 1 and rows[start + 1].names_both_columns:
        start += 2  # a title such as `Sum` above the header
    first = rows[start] if start < len(rows) else None
    for index in reversed(range(start)):
        if is_header(rows[index]):
            return rows[index], rows[index + 1 :]
    return None, [*filter(is_unknown_name, rows[:start]), *rows[start:]]


def _data_rows(rows: Iterable[_Row], header: _Row | None) -> Iterator[_Row]:
    """Drop the `Total` rows, and the copies of the header that joining files leaves."""
    titles = header.cells if header else None
    return (row for row in rows if row.cells != titles and not _TOTAL.fullmatch(row.cells[0] or row.filled[0]))


def _holds_only_names(sample: Sequence[_Row], is_operator: IsOperator) -> bool:
    """Whether it is a list of names. In lines such as `add, cat`, most of the later cells must be operators too."""
    later_cells = [cell for row in sample for cell in row.filled[1:]]
    return not any(row.has_number for row in sample) and 2 * sum(map(is_operator, later_cells)) >= len(later_cells)


def _titled_columns(header: _Row, sample: Sequence[_Row]) -> _Columns:
    numeric = {index for row in sample for index, cell in enumerate(row.cells) if looks_numeric(cell)}
    name = find_title(header.cells, NAME_TITLES)
    if name is not None:
        _only_column(header, [title_key(header.cells[name])])  # `name` may stand beside `op`, but not beside `name`
    calls = _only_column(header, CALL_TITLES)
    if calls is None:
        calls = _only_column(header, COUNT_TITLES)
    models = find_title(header.cells, MODEL_TITLES)
    if models not in numeric:  # then it holds the models' names
        models = None
    unknown = [
        title for index, title in enumerate(header.cells) if index in numeric - {models} and title not in ("", "0")
    ]
    if calls is None and unknown:
        titles = " or ".join(repr(title[:60]) for title in unknown[:8])
        problem = f"cannot tell whether the column {titles} counts calls, and a rank or a time is no count."
        raise _LineError(header.line, f"{problem} {_HEAD_THE_COUNTS}")
    if name is not None and (calls is not None or numeric <= {models}):
        return _Columns(name, models if calls is None else calls, models, len(header.cells))
    if len(header.filled) > 2 or not sample:
        raise _LineError(header.line, "cannot tell which columns to read. Head them `name` and `count`.")
    return _untitled_columns(sample, may_be_ranks=calls is None)


def _only_column(header: _Row, wanted: Sequence[str]) -> int | None:
    found = [index for index, title in enumerate(header.cells) if title_key(title) in wanted]
    if len(found) > 1:
        one, other = (header.cells[index] for index in found[:2])
        raise _LineError(header.line, f"two columns are headed {one!r} and {other!r}. Keep one.")
    return found[0] if found else None


def _untitled_columns(sample: Sequence[_Row], may_be_ranks: bool = True) -> _Columns:
    """Without titles, a row must be one name and one number, in either order."""
    row = max(sample, key=lambda row: (row.has_number, len(row.filled) == 2))
    filled = [index for index, cell in enumerate(row.cells) if cell]
    if len(filled) != 2:
        remedy = "Add a header with the titles `name` and `count`, and put a count that has commas in quotes."
        raise _LineError(row.line, f"cannot tell the name and the count in {row}. {remedy}")
    name, count = reversed(filled) if looks_numeric(row.cells[filled[0]]) else filled
    if may_be_ranks and _are_ranks([row.cell(count) for row in sample], come_first=count < name):
        raise _LineError(row.line, f"these numbers only number the lines, and a rank is no count. {_HEAD_THE_COUNTS}")
    return _Columns(name, count, None, len(row.cells))


def _are_ranks(cells: list[str], come_first: bool) -> bool:
    """Whether they read `1.`, `2.`, or count up from 0 or 1 for longer than real counts are likely to."""
    if all(re.fullmatch(r"[0-9]+[.)]", cell) for cell in cells):
        return True
    runs = ([str(number) for number in range(start, start + len(cells))] for start in (0, 1))
    return len(cells) >= (2 if come_first else 4) and cells in runs


def _read_list(rows: Iterable[_Row]) -> Counts:
    first_lines: dict[str, int] = {}
    for row in rows:
        for cell in row.cells:
            first_lines.setdefault(cell, row.line)
    for name, line in first_lines.items():
        if name[:1].isdigit():
            raise _LineError(line, f"{name[:60]!r} is no name, and the lines above it have no counts. {_REMEDY}")
    return Counts.of_list(first_lines)


def _read_counts(data: Iterable[_Row], columns: _Columns, count_column: int) -> Counts:
    lines, names, calls, models = [], [], [], []
    needed = max(columns.name, count_column) + 1
    for row in data:
        cells = row.cells
        if len(cells) > columns.width:
            remedy = "Put a count that has commas in quotes."
            raise _LineError(row.line, f"{row} has more cells than the table has columns. {remedy}")
        if len(cells) < needed or not (name := cells[columns.name]) or not (count := cells[count_column]):
            raise _LineError(row.line, f"{row} lacks a name or a count. {_REMEDY}")
        if "\n" in name:
            raise _LineError(row.line, "this name runs over several lines. Check its quotes.")
        lines.append(row.line)
        names.append(name)
        calls.append(count)
        if columns.models is not None:
            models.append(row.cell(columns.models))
    numbers, model_numbers = _parse_column(calls, lines), _parse_column(models, lines)
    if (footer := _find_footer(names, numbers, lines)) is not None:
        numbers[footer] = 0  # a name without calls is left out of the ranking
    counts = Counts()
    for name, number, model_number in zip_longest(names, numbers, model_numbers):
        counts.add(name, number, model_number)
    return counts


def _parse_column(cells: list[str], lines: list[int]) -> list[float]:
    try:
        numbers = parse_counts(cells)
        if 0 < "".join(cells).count("%") < len(cells):
            odd = next(index for index, cell in enumerate(cells) if ("%" in cell) != ("%" in cells[0]))
            raise CountError(odd, "mixes percentages with counts. Use one kind")
    except CountError as error:
        raise _LineError(lines[error.index], f"the count {cells[error.index][:60]!r} {error.problem}.") from None
    return numbers


def _find_footer(names: list[str], counts: list[float], lines: list[int]) -> int | None:
    """The position of a spreadsheet's `Sum` row. Words such as `Sum` and `Mean` are operators too.

    A row is dropped if it is capitalised among lower-case names and equals the sum of the others. If only one of those
    holds, it is in doubt.
    """
    if _AGGREGATES.isdisjoint(map(str.lower, set(names))):
        return None
    others_are_lower_case = any(name.islower() and name not in _AGGREGATES for name in names)
    total, footer = sum(counts), None
    for index, name in enumerate(names):
        if name.lower() not in _AGGREGATES:
            continue
        stands_out = others_are_lower_case and not name.islower()
        adds_up = name.lower() == "sum" and total > 0 and math.isclose(2 * counts[index], total, rel_tol=1e-6)
        if stands_out and adds_up:
            footer = index
        elif stands_out or (adds_up and index == len(names) - 1 > 1):
            remedy = f"Delete the line, or write `torch.{name.lower()}`."
            raise _LineError(lines[index], f"{name!r} may be a footer or the operator. {remedy}")
    return footer
