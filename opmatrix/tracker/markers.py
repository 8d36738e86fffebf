"""Finding the marked blocks of a Markdown body."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from opmatrix.system.errors import OpmatrixError

VERSION = 1
DEFAULT_NAME = "default"
REMEDY = "Mend the markers by hand, or restore them from the edit history. Nothing was written."

_NAME = r"[a-z0-9]+(?:[._-][a-z0-9]+)*"
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_MARKER = re.compile(
    rf" {{0,3}}<!--\s*opmatrix:(?P<kind>begin|end)(?:\s+name=(?P<name>{_NAME}))?"
    r"(?:\s+version=(?P<version>[0-9]{1,9}))?\s*-->",
    re.IGNORECASE,
)
STATE = re.compile(r"\s*<!--\s*opmatrix:state(?P<folded>\s+folded)?\s+(?P<data>[A-Za-z0-9+/=]+)\s*-->", re.IGNORECASE)
_ATTEMPT = re.compile(
    r"(?:^[\s!-]{0,16}|<[\s!/-]{0,16})opmatrix:(?:begin|end|state)\b|<!--\s{0,16}/?opmatrix:", re.IGNORECASE
)
_CODE_SPAN = re.compile(r"`[^`]+`")
_FENCE = re.compile(r" {0,3}(?:`{3,}(?=[^`]*$)|~{3,})")


class Block(NamedTuple):
    """Offsets into the body. `start` and `end` include the markers."""

    name: str
    start: int
    end: int
    inside: str
    line: int
    newline: str


class Layout(NamedTuple):
    blocks: dict[str, Block]
    open_fence: str
    """The line that would close a code fence which the body leaves open, or nothing."""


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


def defuse(generated: str) -> str:
    """Keep a reason that quotes a marker from being read as one. The joiner does not show."""
    joiner = "\N{WORD JOINER}"
    return re.sub("(?i)(opmatrix)(?=:)", rf"\1{joiner}", generated).replace("<!--", f"<{joiner}!--")


def find_blocks(body: str, place: str) -> Layout:
    """Locate every block. Markers in a closed code fence or in a code span are examples, and do not count."""
    lines = _LINE.findall(body)
    blocks: dict[str, Block] = {}
    fences = _Fences(lines)
    opened: Block | None = None
    offset = inside_start = 0
    for number, line in enumerate(lines, 1):
        start, offset = offset, offset + len(line)
        quoted = opened is None and fences.quotes(number - 1)
        if "opmatrix" not in line.lower():
            continue
        if quoted:
            if STATE.match(line):
                raise _broken(place, number, "a code fence encloses a block; close the fence above the block")
            continue
        marker = _MARKER.match(line)
        if marker is None:
            if not (opened and STATE.match(line)) and _ATTEMPT.search(_CODE_SPAN.sub("", line)):
                raise _broken(place, number, "this marker is damaged, outside its block, or not at the line's start")
            continue
        name = (marker["name"] or DEFAULT_NAME).lower()
        rest = line[marker.end() :]
        if _ATTEMPT.search(_CODE_SPAN.sub("", rest)):
            raise _broken(place, number, "two markers share this line")
        if marker["kind"].lower() == "end":
            if opened is None or opened.name != name:
                raise _broken(place, number, f"the block {name!r} ends here, but is not open")
            blocks[name] = opened._replace(end=start + marker.end(), inside=body[inside_start:start])
            opened = None
            continue
        if opened:
            raise _broken(place, number, f"a block begins before {opened.name!r} (line {opened.line}) has ended")
        if name in blocks:
            raise _broken(place, number, f"the block {name!r} is doubled; it began on line {blocks[name].line} too")
        if (version := int(marker["version"] or VERSION)) != VERSION:
            raise OpmatrixError(
                f"{place}:{number}: this block has format version {version}, and this opmatrix reads {VERSION}. "
                "Upgrade opmatrix. Nothing was written."
            )
        opened = Block(name, start + line.index("<"), 0, "", number, line[len(line.rstrip("\r\n")) :])
        inside_start = start + marker.end()
    if opened:
        raise _broken(place, opened.line, f"the block {opened.name!r} has no `{end_marker(opened.name)}`")
    return Layout(blocks, fences.left_open)


def _broken(place: str, line: int, problem: str) -> OpmatrixError:
    return OpmatrixError(f"{place}:{line}: broken markers: {problem}. {REMEDY}")


class _Fences:
    """Code fences, read from the top down. One that never closes quotes nothing, or it would hide our own block."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self._quoted_until = -1
        self.left_open = ""

    def quotes(self, index: int) -> bool:
        if index > self._quoted_until and not self.left_open and (fence := _FENCE.match(self._lines[index])):
            closing = next(self._closings(fence[0].strip(), index + 1), None)
            if closing is None:
                self.left_open = fence[0]
            else:
                self._quoted_until = closing
        return index <= self._quoted_until

    def _closings(self, fence: str, start: int) -> Iterator[int]:
        closing = re.compile(rf" {{0,3}}{fence[0]}{{{len(fence)},}}\s*")
        return (index for index in range(start, len(self._lines)) if closing.fullmatch(self._lines[index]))
