"""Titled tables, for the terminal and for Markdown. `gaps`, `audit` and `diff` are made of them."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from opmatrix.system.terminal import Terminal
from opmatrix.system.text import code_span, markdown_table, markdown_text


class Column(NamedTuple):
    name: str
    kind: str = "text"
    """`text`, `code` or `number`."""


class Section(NamedTuple):
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[str]]
    note: str = ""


class Page(NamedTuple):
    title: str
    opening: Sequence[str]
    sections: Sequence[Section]
    """Those without rows are left out."""
    closing: Sequence[str] = ()


def page_text(page: Page, terminal: Terminal, limit: int = 0) -> str:
    """`limit` bounds the rows of each section; 0 shows them all."""
    blocks = ["\n".join(map(terminal.wrap, page.opening))]
    for section in page.sections:
        if section.rows:
            lines = [terminal.paint(terminal.wrap(_heading(section, limit)), "bold")]
            lines += [terminal.wrap(section.note)] if section.note else []
            blocks.append("\n".join([*lines, _text_table(section, terminal, limit)]))
    blocks.append("\n".join(map(terminal.wrap, page.closing)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def page_markdown(page: Page, limit: int = 0) -> str:
    blocks = [f"# {markdown_text(page.title)}", *map(markdown_text, page.opening)]
    for section in page.sections:
        if section.rows:
            rows = [list(map(_markdown_cell, section.columns, row)) for row in section.rows[: limit or None]]
            table = markdown_table([column.name for column in section.columns], rows)
            blocks += [f"## {markdown_text(_heading(section, limit))}", markdown_text(section.note), table.rstrip()]
    return "\n\n".join(filter(None, [*blocks, *map(markdown_text, page.closing)])) + "\n"


def _heading(section: Section, limit: int) -> str:
    cut = 0 < limit < len(section.rows)
    return f"{section.title} ({limit} of {len(section.rows)} rows; --limit 0 lists all)" if cut else section.title


def _text_table(section: Section, terminal: Terminal, limit: int) -> str:
    """A last column named `detail` is too long to align, so it goes under its row."""
    rows, header = section.rows[: limit or None], [column.name for column in section.columns]
    align = "".join("r" if column.kind == "number" else "l" for column in section.columns)
    if header[-1] != "detail":
        return terminal.table(header, rows, align)
    unbounded = terminal._replace(width=sys.maxsize, colour=False)
    head, *lines = unbounded.table(header[:-1], [row[:-1] for row in rows], align[:-1]).split("\n")
    if max(map(len, [head, *lines])) > terminal.width:
        head, lines = "", [terminal.paragraph(header[:-1], row[:-1]) for row in rows]
    blocks = [terminal.paint(head, "bold")] if head else []
    for line, row in zip(lines, rows, strict=True):
        blocks += [line, terminal.paint(terminal.wrap(row[-1], indent=4), "dim")] if row[-1] else [line]
    return "\n".join(blocks)


def _markdown_cell(column: Column, text: str) -> str:
    return code_span(text, in_table=True) if column.kind == "code" else markdown_text(text, in_table=True)
