"""The page model: what a command has to say, before it is laid out as text, Markdown or HTML.

Every string is plain text, which the layout escapes.

    Page("Audit", [
        Paragraph("2 findings."),
        Section("Fails when run", [Table([Column("operator", "code"), "cause"], [["cat", "raises"]])]),
        Section(("Fix for ", Code("cat")), [Facts([("line", Code("net.py:3"))]), Listing("x = x.clone()")]),
    ])
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

Style = Literal["", "bold", "dim", "red", "green", "yellow"]


class Code(Struct, frozen=True):
    """A name, a path or an expression within a line."""

    text: str
    quoted: bool = False
    """Whether a terminal shows it in backticks, as code in the middle of a sentence needs."""


class Styled(Struct, frozen=True):
    """Words that a terminal colours. The other layouts keep only bold."""

    text: str
    style: Style


Text: TypeAlias = str | Code | Styled | Sequence[str | Code | Styled]
"""One line. The parts of a sequence are joined with nothing between them."""


class Paragraph(Struct, frozen=True):
    text: Text
    indent: int = 0
    """How many spaces a terminal puts before it."""


class NestedBullet(Struct, frozen=True):
    """A bullet with bullets under it."""

    text: Text
    children: Sequence["Text | NestedBullet"] = ()


class Bullets(Struct, frozen=True):
    items: Sequence[Text | NestedBullet]
    cut: bool = False
    """Whether the limit on a table's rows applies."""


class Facts(Struct, frozen=True):
    """Labelled values. A pair whose value is empty is left out."""

    pairs: Sequence[tuple[str, Text]]


class Column(Struct, frozen=True):
    name: str
    kind: Literal["text", "code", "number", "detail", "prose"] = "text"
    """A `detail` column comes last, and is too long to align: a terminal puts it under its row.

    A `prose` column is the middle one of three. A terminal wraps it between a label and a remark, with no header.
    """


class Table(Struct, frozen=True):
    columns: Sequence[Column | str]
    rows: Sequence[Sequence[Text | int]]
    note: str = ""
    """A sentence that is shown above the rows."""
    whole: bool = False
    """Shown in full whatever the limit."""
    split: int = 0
    """The column from which a terminal that is too narrow starts a second table."""


class Listing(Struct, frozen=True):
    """Source code. It is never wrapped or indented, so that it can be pasted."""

    code: str
    language: str = "python"


class Section(Struct, frozen=True):
    """Blocks that belong together, with or without a title. One whose blocks are all empty is left out."""

    title: Text
    blocks: Sequence["Block | None"]
    folded: bool = False
    """Closed at first, in Markdown and HTML."""


Block: TypeAlias = Paragraph | Bullets | Facts | Table | Listing | Section


class Page(Struct, frozen=True):
    title: Text
    """The first heading in Markdown and HTML. A terminal does not show it."""
    blocks: Sequence[Block | None]


def lines(*texts: Text) -> Section:
    """Paragraphs that a terminal shows with no blank line between them."""
    return Section("", [Paragraph(text) for text in texts])


def parts(text: Text | int) -> tuple[str | Code | Styled, ...]:
    if isinstance(text, str | Code | Styled):
        return (text,)
    return (str(text),) if isinstance(text, int) else tuple(text)


def plain(text: Text | int) -> str:
    """The text as a terminal shows it, without colour."""
    return "".join(
        part if isinstance(part, str) else f"`{part.text}`" if isinstance(part, Code) and part.quoted else part.text
        for part in parts(text)
    )


def shown(blocks: Sequence[Block | None]) -> list[Block]:
    """The blocks that have something to say."""
    return [block for block in blocks if block is not None and _has_content(block)]


def _has_content(block: Block) -> bool:
    match block:
        case Paragraph():
            return bool(plain(block.text))
        case Bullets():
            return bool(block.items)
        case Facts():
            return any(plain(value) for _, value in block.pairs)
        case Table():
            return bool(block.rows)
        case Listing():
            return bool(block.code)
    return bool(shown(block.blocks))


def with_code(sentences: str) -> tuple[str | Code, ...]:
    """Turn the parts of a text that stand in backticks, as they do in the advice table, into code."""
    return tuple(Code(part, quoted=True) if index % 2 else part for index, part in enumerate(sentences.split("`")))
