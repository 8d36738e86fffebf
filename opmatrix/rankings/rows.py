"""From a table's text to its rows of cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from opmatrix.system.errors import OpmatrixError

REMEDY = "Write `name,count` on each line, or only names."
ENOUGH = 300
"""Characters that tell what a line or a title is, however long it is."""
_DELIMITERS = "\t;,|"
_LINES_TO_SNIFF = 200
_COMMENT = re.compile(r"\s*(?:sep=|#(?! of calls)(?![\t;,|]))", re.IGNORECASE)


class TableRow(NamedTuple):
    line: int
    cells: list[str]
    by_spaces: bool = False

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def shown(self) -> str:
        return repr(" | ".join(self.cells)[:80])


def read_rows(text: str, place: str) -> Iterator[TableRow]:
    lines = text.replace("\N{ZERO WIDTH NO-BREAK SPACE}", "").split("\n")
    delimiter = _delimiter([line for line in lines if line.strip() and not _COMMENT.match(line)][:_LINES_TO_SNIFF])
    for number, record in _spaced(lines) if delimiter == " " else _records(lines, delimiter, place):
        cells = [cell.strip().strip("\"'`").strip() for cell in record]
        while cells and not cells[-1]:
            cells.pop()
        if "".join(cells).strip("-:= "):  # a rule under the header says nothing
            yield TableRow(number, cells, delimiter == " ")


def _delimiter(lines: list[str]) -> str:
    """The commonest separator outside quotes, not counting commas inside numbers. A space if there is none."""
    votes: Counter[str] = Counter()
    for line in re.sub(r'"[^"]*"', "x", "\n".join(line.strip()[:ENOUGH] for line in lines)).split("\n"):
        outside_numbers = re.sub(r"(?<![\w.])[0-9][0-9,.]*[0-9](?![\w.])", "0", line)
        votes[next((mark for mark in _DELIMITERS if mark in outside_numbers), " ")] += 1
    return max(_DELIMITERS + " ", key=lambda mark: votes[mark])


def _spaced(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(lines, 1):
        if not _COMMENT.match(line):
            match = re.fullmatch(r"\s*([^\s0-9]\S*)\s+([0-9][0-9\s,.]*%?)\s*", line)
            yield number, list(match.groups()) if match else line.split()  # the spaces in `add 1 234` are of two kinds


def _records(lines: list[str], delimiter: str, place: str) -> Iterator[tuple[int, list[str]]]:
    """A quoted cell may span lines, so a line is a comment only where a record would begin."""
    start = 0

    def feed() -> Iterator[str]:
        nonlocal start
        for number, line in enumerate(lines, 1):
            if start or not _COMMENT.match(line):
                start = start or number
                yield line + "\n"
        if start:
            raise csv.Error("a quote is never closed")

    try:
        for record in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True):
            yield start, record
            start = 0
    except csv.Error as error:
        raise OpmatrixError(f"{place}:{start}: cannot read this line: {error}. {REMEDY}") from None
