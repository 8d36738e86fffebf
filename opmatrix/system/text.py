"""Figures and tables as text. Whatever a user or a test file wrote stays text in every format."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence

import msgspec

from opmatrix.system.files import unix_lines

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# An underscore inside a word needs no escape.
_MARKDOWN_SPECIAL = re.compile(r"([\\`*\[\]<>|~&$!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9]))")
# What GitHub would turn into a mention, a reference, a link or an emoji.
_LINKABLE = re.compile(
    r"((?<!\S)\S*(?:@[\w.-]|#\d|(?<![A-Za-z])[Gg][Hh]-\d|://|www\.|:\w+:|(?<!\d\.)\b[0-9a-f]{7,40}\b)\S*)"
)


def plural(count: float, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """A share to one decimal, which reads 0% or 100% only when it is exactly that."""
    if share <= 0:
        return "0%"
    if share >= 1:
        return "100%"
    return f"{min(max(share * 100, 0.1), 99.9):.1f}%"


def first_few(names: Sequence[str], most: int, show: Callable[[str], str] = str) -> str:
    """List at most `most` names, as in `add, cat and 3 more`."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(show, names[:most])) + more


def comma_separated(values: Iterable[str]) -> list[str]:
    """Split option values such as `add, cat` into their words."""
    return [word.strip() for value in values for word in value.split(",") if word.strip()]


def printable(text: str) -> str:
    """Text without control characters, which a terminal would obey."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def code_span(text: str, *, in_table: bool = False) -> str:
    text = one_line(text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " if "`" in text else ""
    span = f"{fence}{padding}{text}{padding}{fence}" if text else ""
    return span.replace("|", "\\|") if in_table else span


def markdown_text(text: str, *, in_table: bool = False) -> str:
    """Escape text so that it renders as written, and GitHub makes no mention or link of it."""
    parts = _LINKABLE.split(one_line(text))
    return "".join(
        code_span(part, in_table=in_table) if index % 2 else _MARKDOWN_SPECIAL.sub(r"\\\1", part)
        for index, part in enumerate(parts)
    )


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Write CSV, escaping any text that a spreadsheet would run as a formula."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(_csv_cell, row) for row in rows)
    return buffer.getvalue()


def _csv_cell(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = printable(unix_lines(cell))  # the writer leaves a lone CR unquoted, and readers would start a row there
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text


def json_text(document: object) -> str:
    return msgspec.json.format(msgspec.json.encode(document), indent=1).decode() + "\n"
