"""Finds the marked blocks of a Markdown body.

People quote items and whole blocks, so a marker counts only where CommonMark reads it as neither code nor a quote. But
a fence that someone forgot to close would hide the real markers after it. Such a stray fence is told by the markers
that it would leave without their partners, and the body is then read again without it.
"""

import re
from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.system.errors import OpmatrixError

BODY_LIMIT = 65_536
"""GitHub's limit on the body of an issue, in characters."""
MAX_WAIT = 900
"""The longest wait for a rate limit, in seconds."""
VERSION = 3
DEFAULT_NAME = "default"
REMEDY = "Fix the markers by hand, or restore them from the edit history. Nothing was written."

_NAME = r"[a-z0-9]+(?:[._-][a-z0-9]+)*"
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_MARKER = re.compile(
    rf" {{0,3}}<!--\s*opmatrix:(?P<kind>begin|end)(?:\s+name=(?P<name>{_NAME}))?"
    r"(?:\s+version=(?P<version>[0-9]{1,9}))?\s*-->",
    re.IGNORECASE,
)
STATE = re.compile(
    r"\s*<!--\s*opmatrix:state(?P<folded>\s+folded)?\s+(?P<data>[A-Za-z0-9+/=]+)"
    r"(?P<unposted>(?:\s+unposted=[A-Za-z0-9+/=]+)*)\s*-->",
    re.IGNORECASE,
)
_LOOKS_LIKE_A_MARKER = re.compile(
    r"<[\s!/-]{0,16}opmatrix:(?:begin|end|state)\b|<!--\s{0,16}/?opmatrix:(?!comment)"
    r"|^[\s!-]{0,16}opmatrix:(?:begin|end|state)\b.*>\s*$",
    re.IGNORECASE,
)
_CODE_SPAN = re.compile(r"`[^`]+`")
_STRAY_FENCE_LIMIT = 8


class Fence(Struct, frozen=True):
    """A code fence outside any list or quote. Only such a fence can run on to the end of the body."""

    lines: range
    missing_close: str
    """The line that would close it, or nothing if it is closed."""


class Quoting(Struct, frozen=True):
    lines: set[int]
    fences: list[Fence]

    @property
    def missing_close(self) -> str:
        return self.fences[-1].missing_close if self.fences else ""


class MarkedBlock(Struct, frozen=True):
    """Where a block lies in the body. The offsets `start` and `end` include its markers."""

    name: str
    start: int
    end: int
    inside: str
    line: int
    newline: str
    quoted: frozenset[int] = frozenset()
    """The lines of `inside` that are code or a quote."""


class ParsedBody(Struct, frozen=True):
    blocks: dict[str, MarkedBlock]
    open_fence: str
    """The line that would close a code fence which the body leaves open, or nothing."""
    fenced: dict[str, int]
    """Copies of blocks in code fences: the fence's line, by the block's name."""


def block_name(name: str) -> str:
    if len(name) > 64 or not re.fullmatch(_NAME, name.lower()):
        raise OpmatrixError(
            f"{name!r} cannot name a block. Use up to 64 letters and digits, with single dots, dashes or underscores."
        )
    return name.lower()


def begin_marker(name: str) -> str:
    return f"<!-- opmatrix:begin name={name} version={VERSION} -->"


def end_marker(name: str) -> str:
    return f"<!-- opmatrix:end name={name} -->"


def escape_markers(generated: str) -> str:
    """Put an invisible character into anything that looks like a marker, such as an error message that quotes one."""
    joiner = "\N{WORD JOINER}"
    return re.sub("(?i)(opmatrix)(?=:)", rf"\1{joiner}", generated).replace("<!--", f"<{joiner}!--")


@lru_cache(maxsize=1)
def find_blocks(body: str, place: str) -> ParsedBody:
    """Locate every block. Markers in code or in a quote are a person's text, and do not count."""
    lines = _LINE.findall(body)
    quoting = _quoting_without_strays(lines)
    blocks: dict[str, MarkedBlock] = {}
    opened: MarkedBlock | None = None
    offset = inside_start = 0
    for number, line in enumerate(lines, 1):
        start, offset = offset, offset + len(line)
        if "opmatrix" not in line.lower() or number - 1 in quoting.lines:
            continue
        marker = _MARKER.match(line)
        if marker is None:
            # Within a block, a damaged marker shows as one that is missing.
            if not opened and _LOOKS_LIKE_A_MARKER.search(_CODE_SPAN.sub("", line)):
                raise _broken(place, number, "this marker is damaged, outside its block, or not at the line's start")
            continue
        name = _name_in(line)
        rest = line[marker.end() :]
        if _LOOKS_LIKE_A_MARKER.search(_CODE_SPAN.sub("", rest)):
            raise _broken(place, number, "two markers share this line")
        if marker["kind"].lower() == "end":
            if opened is None or opened.name != name:
                raise _broken(place, number, f"the block {name!r} ends here, but is not open")
            quoted = frozenset(at - opened.line + 1 for at in range(opened.line, number) if at in quoting.lines)
            blocks[name] = replace(opened, end=start + marker.end(), inside=body[inside_start:start], quoted=quoted)
            opened = None
            continue
        if opened:
            raise _broken(place, number, f"a block begins before {opened.name!r} (line {opened.line}) has ended")
        if name in blocks:
            raise _broken(place, number, f"the block {name!r} is doubled; it began on line {blocks[name].line} too")
        if not 1 <= (version := int(marker["version"] or VERSION)) <= VERSION:
            raise OpmatrixError(
                f"{place}:{number}: this block has format version {version}, and this opmatrix reads up to {VERSION}. "
                "Upgrade opmatrix. Nothing was written."
            )
        opened = MarkedBlock(name, start + line.index("<"), 0, "", number, line[len(line.rstrip("\r\n")) :])
        inside_start = start + marker.end()
    if opened:
        raise _broken(place, opened.line, f"the block {opened.name!r} has no `{end_marker(opened.name)}`")
    return ParsedBody(blocks, quoting.missing_close, _fenced_blocks(lines, quoting))


def _broken(place: str, line: int, problem: str) -> OpmatrixError:
    return OpmatrixError(f"{place}:{line}: broken markers: {problem}. {REMEDY}")


def _kind_of_marker(line: str) -> str:
    marker = _MARKER.match(line)
    return marker["kind"].lower() if marker else "state" if STATE.match(line) else ""


def _name_in(line: str) -> str:
    marker = _MARKER.match(line)
    return ((marker and marker["name"]) or DEFAULT_NAME).lower()


def _quoting_without_strays(lines: list[str]) -> Quoting:
    """The quoted lines of a body, when its stray fences are ignored."""
    markers = {index: kind for index, line in enumerate(lines) if (kind := _kind_of_marker(line))}
    strays: list[int] = []
    while True:
        quoting = find_quoting(lines, strays)
        stray = next((fence for fence in quoting.fences if _is_stray(fence, markers, quoting, lines)), None)
        if stray is None or len(strays) == _STRAY_FENCE_LIMIT:
            return quoting
        strays.append(stray.lines.start)


def _is_stray(fence: Fence, markers: dict[int, str], quoting: Quoting, lines: list[str]) -> bool:
    """Whether a fence hides a marker whose partner lies outside it."""
    hidden = [index for index in fence.lines if index in markers]
    if not hidden:
        return False
    live = [index for index in markers if index not in quoting.lines]
    before = next((markers[index] for index in reversed(live) if index < hidden[0]), "end")
    after = next((markers[index] for index in live if index > hidden[0]), "begin")
    if before == "end":
        following = next((kind for index, kind in markers.items() if index > hidden[-1]), "")
        if (markers[hidden[-1]], following) in (("begin", "state"), ("state", "end")):
            return True  # The fence closes in the middle of a block.
        names = {_name_in(lines[index]) for index in live if markers[index] == "begin"}
        begins = [index for index in hidden if markers[index] == "begin"]
        return bool(fence.missing_close) and any(_name_in(lines[index]) not in names for index in begins)
    return after == "begin" or (before, markers[hidden[0]], after) == ("begin", "state", "end")


def _fenced_blocks(lines: list[str], quoting: Quoting) -> dict[str, int]:
    """The line of the fence around each fenced block that has a state."""
    found = {}
    for fence in quoting.fences:
        name = ""
        for index in fence.lines:
            if (kind := _kind_of_marker(lines[index])) == "begin":
                name = _name_in(lines[index])
            elif kind == "state" and name:
                found[name] = fence.lines.start + 1
    return found


if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_MAY_QUOTE = re.compile(r"```|~~~|    |\t|^[ *+\d.)-]*>", re.MULTILINE)
"""What could start code or a quote. Most bodies have none of it, and then the parser need not be imported."""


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
