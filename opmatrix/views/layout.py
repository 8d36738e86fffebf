"""A page laid out as text, Markdown or HTML. `limit` bounds the rows of each table; 0 shows them all."""

import html
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from opmatrix.system.terminal import Terminal
from opmatrix.system.text import code_span, markdown_text, one_line, printable
from opmatrix.views.page import (
    Block,
    Bullets,
    Code,
    Column,
    Facts,
    Listing,
    NestedBullet,
    Page,
    Paragraph,
    Section,
    Styled,
    Table,
    Text,
    parts,
    plain,
    shown,
)

_Row = TypeVar("_Row")
_LABEL_WIDTH = 9
_NARROWEST_PROSE = 40
_HTML_HEAD = """<!doctype html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 75rem; margin: auto; padding: 1rem; }
table { border-collapse: collapse; display: block; overflow-x: auto; }
th, td { border-bottom: 1px solid #ccc; padding: 0.25rem 0.6rem; text-align: left; vertical-align: top; }
</style>
"""
# What would open a heading, a list or a rule at the start of a line of Markdown.
_BLOCK_MARKER = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[#+=-]))")


def _columns(table: Table) -> list[Column]:
    return [Column(column) if isinstance(column, str) else column for column in table.columns]


def _cut(rows: Sequence[_Row], limit: int) -> tuple[Sequence[_Row], str]:
    """The rows to show, and a line on those left out."""
    if not 0 < limit < len(rows):
        return rows, ""
    return rows[:limit], f"({limit} of {len(rows)} rows; --limit 0 lists all)"


def _bullets(block: Bullets, limit: int) -> Iterator[tuple[int, Text]]:
    items, rest = _cut(block.items, limit if block.cut else 0)
    return _outline([*items, rest] if rest else items)


def _outline(items: Sequence[Text | NestedBullet], depth: int = 0) -> Iterator[tuple[int, Text]]:
    for item in items:
        if isinstance(item, NestedBullet):
            yield depth, item.text
            yield from _outline(item.children, depth + 1)
        else:
            yield depth, item


def page_text(page: Page, terminal: Terminal, limit: int = 0) -> str:
    return "\n\n".join(_text(block, terminal, limit, 0).strip("\n") for block in shown(page.blocks)) + "\n"


def _wrap(text: Text, terminal: Terminal, indent: int = 0, label: str = "") -> str:
    wrapped = terminal.wrap(plain(text), indent, label)
    if not terminal.colour:
        return wrapped
    # Wrapping changes only white space, so each part is found again by counting the other characters.
    painted, rest = wrapped[: indent + len(label)], wrapped[indent + len(label) :]
    for part in parts(text):
        length = len("".join(plain(part).split()))
        if found := re.match(rf"(\s*)((?:\s*\S){{{length}}})", rest):
            style = part.style if isinstance(part, Styled) and length else ""
            painted, rest = painted + found[1] + terminal.paint(found[2], style), rest[found.end() :]
    return painted + rest


def _text(block: Block, terminal: Terminal, limit: int, depth: int) -> str:
    """`depth` counts the titled sections around the block."""
    indent = 2 * depth
    match block:
        case Paragraph():
            return _wrap(block.text, terminal, indent + block.indent)
        case Bullets():
            return "\n".join(_wrap(text, terminal, indent + 2 * level, "- ") for level, text in _bullets(block, limit))
        case Facts():
            pairs = [(label, value) for label, value in block.pairs if plain(value)]
            width = max(_LABEL_WIDTH, *(len(label) + 2 for label, _ in block.pairs))
            return "\n".join(_wrap(value, terminal, indent, label.ljust(width)) for label, value in pairs)
        case Listing():
            return f"\n{printable(block.code).strip(chr(10))}\n"
        case Table():
            rows, rest = _cut(block.rows, 0 if block.whole else limit)
            body = _text_table(_columns(block), [list(map(plain, row)) for row in rows], terminal, block.split)
            return "\n".join(filter(None, [terminal.wrap(block.note), body, terminal.wrap(rest)]))
    title = tuple(part if isinstance(part, Styled) else Styled(plain(part), "bold") for part in parts(block.title))
    body_lines = [_text(inner, terminal, limit, depth + bool(plain(title))) for inner in shown(block.blocks)]
    return "\n".join(filter(None, [_wrap(title, terminal, indent), *body_lines]))


def _text_table(columns: list[Column], rows: list[list[str]], terminal: Terminal, split: int = 0) -> str:
    if any(column.kind == "prose" for column in columns):
        return _prose_table(rows, terminal)
    header = [column.name for column in columns]
    align = "".join("r" if column.kind == "number" else "l" for column in columns)
    unbounded = replace(terminal, width=sys.maxsize, colour=False)
    if split and max(map(len, unbounded.table(header, rows, align).split("\n"))) > terminal.width:
        left = _text_table(columns[:split], [row[:split] for row in rows], terminal, split // 2 + 1 if split > 4 else 0)
        right = _text_table([columns[0], *columns[split:]], [[row[0], *row[split:]] for row in rows], terminal)
        return f"{left}\n\n{right}"
    if columns[-1].kind != "detail":
        return terminal.table(header, rows, align)
    head, *lines = unbounded.table(header[:-1], [row[:-1] for row in rows], align[:-1]).split("\n")
    if max(map(len, [head, *lines])) > terminal.width:
        head, lines = "", [terminal.paragraph(header[:-1], row[:-1]) for row in rows]
    blocks = [terminal.paint(head, "bold")] if head else []
    for line, row in zip(lines, rows, strict=True):
        blocks += [line, terminal.paint(terminal.wrap(row[-1], indent=4), "dim")] if row[-1] else [line]
    return "\n".join(blocks)


def _prose_table(rows: list[list[str]], terminal: Terminal) -> str:
    """Each row's remark follows its text: at the right edge of the last line, or in a narrow terminal in brackets."""
    indent = max(len(label) for label, _, _ in rows) + 2
    edge = min(terminal.width, max(indent + len(text) + 2 + len(remark) for _, text, remark in rows))
    lines = []
    for label, text, remark in rows:
        room = terminal.width - len(remark) - 2 if remark else terminal.width
        if remark and room - indent < _NARROWEST_PROSE:
            text, remark, room = f"{text} ({remark})", "", terminal.width
        wrapped = replace(terminal, width=room).wrap(text, label=label.ljust(indent)).split("\n")
        wrapped[-1] = (wrapped[-1].ljust(edge - len(remark)) + one_line(remark)).rstrip()
        lines += [terminal.paint(label, "bold" if label else "") + wrapped[0][len(label) :], *wrapped[1:]]
    return "\n".join(lines)


def page_markdown(page: Page, limit: int = 0, level: int = 1) -> str:
    """The page as Markdown, with its title as a heading of this level."""
    return blocks_markdown([Section(page.title, page.blocks)], limit, level)


def blocks_markdown(blocks: Sequence[Block | None], limit: int = 0, level: int = 2) -> str:
    return "\n".join(_markdown(block, limit, level).rstrip("\n") + "\n" for block in shown(blocks))


def inline_markdown(text: Text | int, *, in_table: bool = False) -> str:
    """One line of text as Markdown, escaped."""
    written = ""
    for part in parts(text):
        words = part if isinstance(part, str) else part.text
        marked = (code_span if isinstance(part, Code) else markdown_text)(words, in_table=in_table)
        if marked and isinstance(part, Styled) and part.style == "bold":
            marked = f"**{marked}**"
        # Escaping strips the spaces at both ends, which have to stay between the parts.
        written += (" " if words[:1].isspace() else "") + marked + (" " if marked and words[-1].isspace() else "")
    return written.strip()


def _line(text: Text) -> str:
    return _BLOCK_MARKER.sub(r"\1\\", inline_markdown(text))


def _markdown(block: Block, limit: int, level: int) -> str:
    match block:
        case Paragraph():
            return _line(block.text)
        case Bullets():
            return "\n".join(f"{'  ' * depth}- {_line(text)}" for depth, text in _bullets(block, limit))
        case Facts():
            pairs = [(label[:1].upper() + label[1:], value) for label, value in block.pairs if plain(value)]
            return "\n".join(f"- {_line(label)}: {inline_markdown(value)}" for label, value in pairs)
        case Listing():
            fence = "`" * max(3, max(map(len, re.findall("`+", block.code)), default=0) + 1)
            return f"{fence}{block.language}\n{printable(block.code).strip(chr(10))}\n{fence}"
        case Table():
            rows, rest = _cut(block.rows, 0 if block.whole else limit)
            table = _markdown_table(_columns(block), rows)
            return "\n\n".join(filter(None, [_line(block.note), table, _line(rest)]))
    body = blocks_markdown(block.blocks, limit, level + bool(plain(block.title)))
    if block.folded:
        return f"<details><summary>{html.escape(one_line(plain(block.title)))}</summary>\n\n{body}\n</details>"
    return f"{'#' * min(level, 6)} {inline_markdown(block.title)}\n\n{body}" if plain(block.title) else body


def _markdown_table(columns: list[Column], rows: Sequence[Sequence[Text | int]]) -> str:
    def cell(column: Column, text: Text | int) -> str:
        return inline_markdown(Code(text) if column.kind == "code" and isinstance(text, str) else text, in_table=True)

    header = [markdown_text(column.name, in_table=True) for column in columns]
    rule = ["---:" if column.kind == "number" else "---" for column in columns]
    lines = [header, rule, *(list(map(cell, columns, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def page_html(page: Page, limit: int = 0, level: int = 3) -> str:
    """A fragment with no styles of its own, as a notebook wants it."""
    from markdown_it import MarkdownIt

    return str(MarkdownIt("commonmark").enable("table").render(page_markdown(page, limit, level)))


def lay_out(page: Page, output_format: str | None, terminal: Terminal, limit: int = 0, level: int = 1) -> str:
    """The page as `markdown`, as a whole `html` document, or else as text."""
    if output_format == "html":
        title = html.escape(one_line(plain(page.title)))
        return f"{_HTML_HEAD}<title>{title}</title>\n{page_html(page, limit, level=1)}"
    return page_markdown(page, limit, level) if output_format == "markdown" else page_text(page, terminal, limit)
