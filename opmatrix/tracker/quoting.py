"""Which lines of a Markdown text are quoted: code fences, indented code and block quotes, as CommonMark reads them."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_MAY_QUOTE = re.compile(r"```|~~~|    |\t|^[ *+\d.)-]*>", re.MULTILINE)
"""Most bodies have none of these, and are spared the parser's import."""


class Fence(NamedTuple):
    """A code fence outside any list or quote. Only these can run on past the margin's next line."""

    lines: range
    missing_close: str
    """The line that would close it, or nothing if it is closed."""


class Quoting(NamedTuple):
    lines: set[int]
    fences: list[Fence]

    @property
    def missing_close(self) -> str:
        return self.fences[-1].missing_close if self.fences else ""


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    return MarkdownIt("commonmark").disable(["inline", "text_join", "reference"])


def find_quoting(lines: Sequence[str], ignored: Collection[int] = ()) -> Quoting:
    """`ignored` are lines to read as if they were empty."""
    text = "".join("\n" if index in ignored else line.rstrip("\r\n") + "\n" for index, line in enumerate(lines))
    quoting = Quoting(set(), [])
    for token in _parser().parse(text) if _MAY_QUOTE.search(text) else ():
        span = range(*token.map) if token.map else range(0)
        if token.type in ("fence", "code_block"):
            quoting.lines.update(span)
        elif token.type == "blockquote_open":
            # A generated line can end up as a quote's lazy continuation, and is still ours.
            quoting.lines.update(index for index in span if lines[index].lstrip(" \t-*+0123456789.)").startswith(">"))
        if token.type == "fence" and token.level == 0:
            closed = token.content.count("\n") < len(span) - 1
            quoting.fences.append(Fence(span, "" if closed else token.markup))
    return quoting
