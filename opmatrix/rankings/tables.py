"""Usage counts in text: `name,count` tables as spreadsheets save them, lists of names, and TorchBench's file."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from opmatrix.rankings.numerals import decimal_marks, looks_numeric, parse_count
from opmatrix.system.errors import OpmatrixError

NAME_TITLES = ("name", "operator", "op", "api", "func", "function", "opname", "operatorname", "funcname", "apiname")
COUNT_TITLES = ("count", "call", "usage", "use", "weight", "frequency", "freq", "n", "callcount", "numcall", "total")
LABEL_TITLES = ("label", "model")
_DELIMITERS = "\t;,|"
_LINES_TO_SNIFF = 200
_ENOUGH = 300
"""Characters that tell what a line or a title is, however long it is."""
_TORCHBENCH_USED = re.compile(r"^[^\w\n=]*=+ *Used APIs *=+", re.IGNORECASE | re.MULTILINE)
_TORCHBENCH_MISSED = re.compile(r"^[^\w\n=]*=+ *Missed APIs *=+", re.IGNORECASE | re.MULTILINE)
_NAME = re.compile(r"[\w.:]+(?:\(\))?")
_TOTALS = ("total", "totals", "grandtotal", "subtotal")
_REMEDY = "Write `name,count` on each line, or only names."

IsKnown = Callable[[str], bool]


class Entry(NamedTuple):
    name: str
    calls: float | None = None
    """None in a file without counts."""
    labels: float | None = None
    """How many models use it, where the file says so."""


class _Row(NamedTuple):
    line: int
    cells: list[str]
    by_spaces: bool = False


class _Columns(NamedTuple):
    name: int
    calls: int | None
    labels: int | None
    width: int


def title_key(title: str) -> str:
    """A column's title without its case, spaces, punctuation, remark in brackets and plural."""
    return re.sub(r"\(.*\)|[\W_]", "", title[:_ENOUGH].lower()).removesuffix("s")


def find_title(titles: Sequence[str], wanted: Sequence[str]) -> int | None:
    keys = [title_key(title) for title in titles]
    return next((keys.index(key) for key in wanted if key in keys), None)


def read_table(text: str, place: str, is_known: IsKnown) -> list[Entry]:
    """`is_known` says whether a word names an operator, which tells a title or a header from data."""
    if used := _TORCHBENCH_USED.search(text):
        return _torchbench(_TORCHBENCH_MISSED.split(text[used.end() :])[0], place)
    header, rows = _header_and_data(list(_rows(text, place)), is_known)
    rows = [row for row in rows if title_key(next(filter(None, row.cells))) not in _TOTALS]
    if not rows:
        return []
    if not any(looks_numeric(cell) for row in rows for cell in row.cells) and _holds_only_names(header, rows, is_known):
        return [Entry(name) for name in dict.fromkeys(cell for row in rows for cell in row.cells if cell)]
    columns = _titled_columns(header, rows, place) if header else _untitled_columns(rows, place)
    return _entries([_without_split_thousands(row, columns, place) for row in rows], columns, place)


def _header_and_data(rows: list[_Row], is_known: IsKnown) -> tuple[_Row | None, list[_Row]]:
    """Leave out the titles above them."""
    start = next((index for index, row in enumerate(rows) if _is_data(row, is_known)), len(rows))
    if start + 1 < len(rows) and len(rows[start].cells) == 1 and _names_both_columns(rows[start + 1]):
        start += 2  # a title that happens to be an operator's name
    widest = max((len(row.cells) for row in rows[start:]), default=0)
    for index in reversed(range(start)):
        header = rows[index]
        is_sentence = header.by_spaces and len(header.cells) > widest
        if not is_sentence and find_title(header.cells, NAME_TITLES + COUNT_TITLES) is not None:
            titles = list(map(title_key, header.cells))
            # Joining files repeats the header.
            return header, [row for row in rows[index + 1 :] if list(map(title_key, row.cells)) != titles]
    return None, [row for row in rows[:start] if _is_misspelt_data(row, rows[start : start + 1])] + rows[start:]


def _names_both_columns(row: _Row) -> bool:
    return all(find_title(row.cells, titles) is not None for titles in (NAME_TITLES, COUNT_TITLES))


def _torchbench(section: str, place: str) -> list[Entry]:
    names = (".".join(filter(None, row.cells)) for row in _rows(section, place))
    return [Entry(name) for name in dict.fromkeys(names) if title_key(name) != "modulenamefuncname"]


def _rows(text: str, place: str) -> Iterator[_Row]:
    lines = [
        (number, line)
        for number, line in enumerate(text.replace("\N{ZERO WIDTH NO-BREAK SPACE}", "").split("\n"), 1)
        if line.strip() and not line.lstrip().lower().startswith(("#", "sep="))
    ]
    delimiter = _delimiter(line for _, line in lines[:_LINES_TO_SNIFF])
    for number, line in lines:
        try:
            cells = _split(line, delimiter)
        except csv.Error as error:
            raise OpmatrixError(f"{place}:{number}: cannot read this line: {error}. {_REMEDY}") from None
        while cells and not cells[-1]:
            cells.pop()
        if "".join(cells).strip("-:= "):  # a rule under the header says nothing
            yield _Row(number, cells, delimiter == " ")


def _delimiter(lines: Iterable[str]) -> str:
    """The commonest separator, not counting commas inside numbers. A space if there is none."""
    votes: Counter[str] = Counter()
    for line in lines:
        outside_numbers = re.sub(r"(?<![\w.])[0-9][0-9,.]*[0-9](?![\w.])", "0", line.strip()[:_ENOUGH])
        votes[next((mark for mark in _DELIMITERS if mark in outside_numbers), " ")] += 1
    return max(_DELIMITERS + " ", key=lambda mark: votes[mark])


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter != " ":
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    elif match := re.fullmatch(r"\s*([^\s0-9]\S*)\s+([0-9][0-9\s,.]*)", line):
        cells = list(match.groups())  # the spaces in `add 1 234` are of two kinds
    else:
        cells = line.split()
    return [cell.strip().strip("\"'`").strip() for cell in cells]


def _is_data(row: _Row, is_known: IsKnown) -> bool:
    cells = [cell for cell in row.cells if cell]
    if any(map(looks_numeric, cells)):
        return any(map(is_known, cells)) or (len(cells) == 2 and any(map(_is_dotted_name, cells)))
    if find_title(cells[:1], NAME_TITLES + COUNT_TITLES) is not None:
        return False  # `name` is a header before it is Tensor.name
    # A longer title may begin with a word such as `sum`.
    return all(map(is_known, cells if len(cells) > 2 else cells[:1]))


def _is_dotted_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(cell)) and not looks_numeric(cell) and ("." in cell or "::" in cell)


def _is_misspelt_data(row: _Row, data: Sequence[_Row]) -> bool:
    """Whether a row above the first known name has the form of the data, rather than of a title."""
    if not all(_NAME.fullmatch(cell) or looks_numeric(cell) for cell in row.cells if cell):
        return False
    if not data:
        return True
    return [*map(looks_numeric, row.cells)] == [*map(looks_numeric, data[0].cells)]


def _holds_only_names(header: _Row | None, rows: Sequence[_Row], is_known: IsKnown) -> bool:
    if header and len(list(filter(None, header.cells))) > 1:
        return False
    later_cells = [cell for row in rows for cell in list(filter(None, row.cells))[1:]]
    return 2 * sum(map(is_known, later_cells)) >= len(later_cells)


def _titled_columns(header: _Row, rows: Sequence[_Row], place: str) -> _Columns:
    titles = header.cells
    name, calls, labels = (find_title(titles, wanted) for wanted in (NAME_TITLES, COUNT_TITLES, LABEL_TITLES))
    for column in (name, calls):
        if column is not None and list(map(title_key, titles)).count(title_key(titles[column])) > 1:
            raise OpmatrixError(f"{place}:{header.line}: two columns are headed {titles[column]!r}. Keep one.")
    numeric = _numeric_columns(rows)
    if labels not in numeric:
        labels = None  # a column that names the model
    if name is None or (calls is None and numeric - {labels}):
        filled = [index for index, title in enumerate(titles) if title]
        if len(filled) > 2:
            raise OpmatrixError(
                f"{place}:{header.line}: cannot tell which columns to read. Head them `name` and `count`."
            )
        return _untitled_columns(rows, place)
    return _Columns(name, labels if calls is None else calls, labels, len(titles))


def _numeric_columns(rows: Sequence[_Row]) -> set[int]:
    return {index for row in rows for index, cell in enumerate(row.cells) if looks_numeric(cell)}


def _untitled_columns(rows: Sequence[_Row], place: str) -> _Columns:
    """The narrowest row with a number shows the layout, since commas between thousands widen the others."""
    row = min((row for row in rows if any(map(looks_numeric, row.cells))), key=lambda r: len(r.cells), default=None)
    row = row or max(rows, key=lambda row: len(row.cells))
    filled = [index for index, cell in enumerate(row.cells) if cell]
    if len(filled) != 2:
        raise OpmatrixError(
            f"{place}:{row.line}: cannot tell the name and the count in {_shown(row)}. "
            "Add a header with the titles `name` and `count`."
        )
    name, count = reversed(filled) if looks_numeric(row.cells[filled[0]]) else filled
    return _Columns(name, count, None, len(row.cells))


def _without_split_thousands(row: _Row, columns: _Columns, place: str) -> _Row:
    """Mend `add,1,234`, where the count is the last column and its commas were not quoted."""
    if len(row.cells) <= columns.width:
        return row
    last = columns.width - 1
    joined = ",".join(row.cells[last:])
    if columns.calls == last and re.fullmatch(r"-?[0-9]{1,3}(,[0-9]{3})+(\.[0-9]+)?", joined):
        return _Row(row.line, [*row.cells[:last], joined])
    raise OpmatrixError(f"{place}:{row.line}: {_shown(row)} has more cells than the table has columns. {_REMEDY}")


def _entries(rows: Sequence[_Row], columns: _Columns, place: str) -> list[Entry]:
    def cell(row: _Row, column: int) -> str:
        return row.cells[column] if column < len(row.cells) else ""

    if columns.calls is None:
        return [Entry(name) for name in dict.fromkeys(cell(row, columns.name) for row in rows) if name]
    marks = decimal_marks(cell(row, columns.calls) for row in rows)

    def count(row: _Row, column: int) -> float:
        if not cell(row, column) or not cell(row, columns.name):
            raise OpmatrixError(f"{place}:{row.line}: {_shown(row)} lacks a name or a count. {_REMEDY}")
        try:
            return parse_count(cell(row, column), marks)
        except ValueError as error:
            raise OpmatrixError(f"{place}:{row.line}: the count {cell(row, column)[:60]!r} {error}.") from None

    return [
        Entry(
            cell(row, columns.name),
            count(row, columns.calls),
            None if columns.labels is None else count(row, columns.labels),
        )
        for row in rows
    ]


def _shown(row: _Row) -> str:
    return repr(" | ".join(row.cells)[:80])
