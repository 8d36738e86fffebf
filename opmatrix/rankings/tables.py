"""Usage counts in text: `name,count` tables as spreadsheets save them, lists of names, and TorchBench's file."""

import math
import re
from collections.abc import Callable, Sequence

from opmatrix.rankings.columns import (
    COUNT_TITLES,
    NAME_TITLES,
    Columns,
    Entry,
    find_title,
    names_no_count,
    title_key,
    titled_columns,
    untitled_columns,
)
from opmatrix.rankings.numerals import decimal_marks, looks_numeric, parse_count
from opmatrix.rankings.rows import REMEDY, TableRow, read_rows
from opmatrix.system.errors import OpmatrixError

_TORCHBENCH_USED = re.compile(r"^[^\w\n=]*=+ *Used APIs *=+", re.IGNORECASE | re.MULTILINE)
_TORCHBENCH_MISSED = re.compile(r"^[^\w\n=]*=+ *Missed APIs *=+", re.IGNORECASE | re.MULTILINE)
_NAME = re.compile(r"[\w.:]+(?:\(\))?")
_TOTALS = ("total", "totals", "grandtotal", "subtotal")
_AGGREGATES = ("Sum", "Mean", "Median", "Max", "Min", "Std")

IsKnown = Callable[[str], bool]


def read_table(text: str, place: str, is_known: IsKnown) -> list[Entry]:
    """`is_known` says whether a word names an operator, which tells a title or a header from data."""
    if used := _TORCHBENCH_USED.search(text):
        return _torchbench(_TORCHBENCH_MISSED.split(text[used.end() :])[0], place)
    header, rows = _header_and_data(list(read_rows(text, place)), is_known)
    rows = [row for row in rows if title_key(next(filter(None, row.cells))) not in _TOTALS]
    if not rows:
        return []
    if not any(looks_numeric(cell) for row in rows for cell in row.cells) and _holds_only_names(header, rows, is_known):
        return [Entry(name) for name in dict.fromkeys(cell for row in rows for cell in row.cells if cell)]
    columns = titled_columns(header, rows, place) if header else untitled_columns(rows, place)
    return _entries([_without_split_thousands(row, columns, place) for row in rows], columns, place)


def _header_and_data(rows: list[TableRow], is_known: IsKnown) -> tuple[TableRow | None, list[TableRow]]:
    """Leave out the titles above them."""
    start = next((index for index, row in enumerate(rows) if _is_data(row, is_known)), len(rows))
    if start + 1 < len(rows) and len(rows[start].cells) == 1 and _names_both_columns(rows[start + 1]):
        start += 2  # a title that happens to be an operator's name
    widest = max((len(row.cells) for row in rows[start:]), default=0)
    for index in reversed(range(start)):
        header = rows[index]
        is_sentence = header.by_spaces and len(header.cells) > widest
        has_title = find_title(header.cells, NAME_TITLES + COUNT_TITLES) is not None
        if not is_sentence and (has_title or _is_other_header(header)):
            titles = list(map(title_key, header.cells))
            # Joining files repeats the header.
            return header, [row for row in rows[index + 1 :] if list(map(title_key, row.cells)) != titles]
    return None, [row for row in rows[:start] if _is_misspelt_data(row, rows[start : start + 1])] + rows[start:]


def _is_other_header(row: TableRow) -> bool:
    """That of a pandas Series, or one in other words that heads a rank or a time."""
    has_no_count = len(row.cells) > 1 and not row.by_spaces and any(map(names_no_count, row.cells))
    return row.cells == ["", "0"] or (has_no_count and not any(map(looks_numeric, row.cells)))


def _names_both_columns(row: TableRow) -> bool:
    return all(find_title(row.cells, titles) is not None for titles in (NAME_TITLES, COUNT_TITLES))


def _torchbench(section: str, place: str) -> list[Entry]:
    names = (".".join(filter(None, row.cells)) for row in read_rows(section, place))
    return [Entry(name) for name in dict.fromkeys(names) if title_key(name) != "modulenamefuncname"]


def _is_data(row: TableRow, is_known: IsKnown) -> bool:
    cells = [cell for cell in row.cells if cell]
    if any(map(looks_numeric, cells)):
        return any(map(is_known, cells)) or (len(cells) == 2 and any(map(_is_dotted_name, cells)))
    if find_title(cells[:1], NAME_TITLES + COUNT_TITLES) is not None:
        return False  # `name` is a header before it is Tensor.name
    # A longer title may begin with a word such as `sum`.
    return all(map(is_known, cells if len(cells) > 2 else cells[:1]))


def _is_dotted_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(cell)) and not looks_numeric(cell) and ("." in cell or "::" in cell)


def _is_misspelt_data(row: TableRow, data: Sequence[TableRow]) -> bool:
    """Whether a row above the first known name has the form of the data, rather than of a title."""
    if not all(_NAME.fullmatch(cell) or looks_numeric(cell) for cell in row.cells if cell):
        return False
    if not data:
        return True
    return [*map(looks_numeric, row.cells)] == [*map(looks_numeric, data[0].cells)]


def _holds_only_names(header: TableRow | None, rows: Sequence[TableRow], is_known: IsKnown) -> bool:
    if header and len(list(filter(None, header.cells))) > 1:
        return False
    later_cells = [cell for row in rows for cell in list(filter(None, row.cells))[1:]]
    return 2 * sum(map(is_known, later_cells)) >= len(later_cells)


def _without_split_thousands(row: TableRow, columns: Columns, place: str) -> TableRow:
    """Rejoin `add,1,234`, where the count is the last column and its commas were not quoted."""
    if len(row.cells) <= columns.width:
        return row
    last = columns.width - 1
    joined = ",".join(row.cells[last:])
    if columns.calls == last and re.fullmatch(r"-?[0-9]{1,3}(,[0-9]{3})+(\.[0-9]+)?", joined):
        return TableRow(row.line, [*row.cells[:last], joined])
    raise OpmatrixError(f"{place}:{row.line}: {row.shown()} has more cells than the table has columns. {REMEDY}")


def _entries(rows: Sequence[TableRow], columns: Columns, place: str) -> list[Entry]:
    if spanning := next((row for row in rows if "\n" in row.cell(columns.name)), None):
        raise OpmatrixError(f"{place}:{spanning.line}: this name runs over several lines. Check its quotes.")
    if columns.calls is None:
        return [Entry(name) for name in dict.fromkeys(row.cell(columns.name) for row in rows) if name]
    counts = [row.cell(columns.calls) for row in rows]
    marks, are_shares = decimal_marks(counts), counts[0].endswith("%")

    def count(row: TableRow, column: int) -> float:
        cell = row.cell(column)
        if not cell or not row.cell(columns.name):
            raise OpmatrixError(f"{place}:{row.line}: {row.shown()} lacks a name or a count. {REMEDY}")
        try:
            if column == columns.calls and looks_numeric(cell) and cell.endswith("%") != are_shares:
                raise ValueError("mixes percentages with counts. Use one kind")
            return parse_count(cell, marks)
        except ValueError as error:
            raise OpmatrixError(f"{place}:{row.line}: the count {cell[:60]!r} {error}.") from None

    labels = [None if columns.labels is None else count(row, columns.labels) for row in rows]
    entries = [Entry(row.cell(columns.name), count(row, columns.calls), n) for row, n in zip(rows, labels, strict=True)]
    total = sum(entry.calls or 0 for entry in entries)
    return [
        entry for row, entry in zip(rows, entries, strict=True) if not _is_footer(row, entry, entries, total, place)
    ]


def _is_footer(row: TableRow, entry: Entry, entries: Sequence[Entry], total: float, place: str) -> bool:
    """`Sum` and `Mean` are a spreadsheet's footers, and operators too."""
    if entry.name.capitalize() not in _AGGREGATES:
        return False
    is_total = entry.name.lower() == "sum" and total > 0 and math.isclose(2 * (entry.calls or 0), total, rel_tol=1e-6)
    others = [other.name for other in entries if other.name.capitalize() not in _AGGREGATES]
    stands_out = not entry.name.islower() and any(name.islower() for name in others)
    if stands_out and is_total:
        return True
    if stands_out or (is_total and len(entries) > 2 and entry is entries[-1]):
        raise OpmatrixError(
            f"{place}:{row.line}: {entry.name!r} may be a footer or the operator. "
            f"Delete the line, or write `torch.{entry.name.lower()}`."
        )
    return False
