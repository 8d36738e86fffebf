"""Merges a matrix into the Markdown body of an issue. Text goes in and text comes out.

opmatrix owns the text between two marker comments, but people write there too, and nothing of theirs may be lost.
The block is never patched in place. It is taken apart and written again:

1. `markers.py` finds the block. A marker in a code fence or a quote is someone's copy, and does not count.
2. `notes.py` tells generated words from people's. Each generated item ends in a hidden mark with the number and the
   checksum of its words, and the state comment has the checksums of the other generated lines. Whatever
   else is there is a note, and belongs to the item or the heading above it.
3. `changes.py` compares the matrix with the state that the last run stored (`state.py`), and finds what has regressed.
4. `items.py` gives each fault an item, hands it the notes that were on it, and ticks the items whose fault is fixed.
5. `checklist.py` lays them out. If the body would be too long, error messages are left out from the end, and then the
   last items are folded into a count. A wrong value or an item with a note never is.

Merging the same matrix a second time changes nothing.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.matrix import Matrix
from opmatrix.model.verdict import Support
from opmatrix.project.settings import Settings
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import unix_lines
from opmatrix.system.text import one_line, plural
from opmatrix.tracker.changes import Changes, RunComparison, comment_text, with_id
from opmatrix.tracker.checklist import Checklists, summary_lines
from opmatrix.tracker.items import Items, faults_by_key
from opmatrix.tracker.markers import BODY_LIMIT, DEFAULT_NAME, STATE, MarkedBlock, ParsedBody, block_name, find_blocks
from opmatrix.tracker.notes import read_block, state_comment_of
from opmatrix.tracker.state import BlockSelection, State, StateComment, pack, pack_comment
from opmatrix.tracker.upgrade import upgraded, upgraded_selection

_ROOM_FOR_AN_ID = 100
_FILLED = 0.85
"""Generated rows stop here, so that people can still add notes, or another block."""


class Merged(Struct, frozen=True):
    body: str
    """The very text that came in, when nothing but line ends would change."""
    changes: Changes
    folded: int
    warnings: list[str]
    comment: str
    unposted: tuple[str, ...]
    """The packed comments that the body holds, because they are still to be posted."""


class Merger:
    """Writes one matrix into one named block, of as many versions of a body as it is given."""

    def __init__(
        self, matrix: Matrix, name: str = DEFAULT_NAME, limit: int = BODY_LIMIT, selection: BlockSelection | None = None
    ) -> None:
        self.matrix = matrix
        self.name = block_name(name)
        self._limit = limit
        self._selection = selection or BlockSelection()
        self._faults = faults_by_key(matrix)

    @cached_property
    def _summary(self) -> list[str]:
        return summary_lines(self.matrix, self._faults.values())

    def merge(self, body: str, place: str, *, comment: bool = False, queue: bool = True) -> Merged:
        """Return the body with its block up to date.

        `comment` also writes a comment on the changes. `queue` keeps that comment in the body until it is posted, so
        that a failure to post does not lose it.
        """
        parsed = find_blocks(body, place)
        block = live_block(parsed, self.name, place)
        stored, notes = read_block(block, place)
        before, notes = upgraded(stored.state, notes, self.matrix)
        cells = RunComparison(before, self.matrix, self._selection)
        items = Items(before.items, notes, self.matrix, self._faults, cells.regressed)
        changes = Changes.of(before, cells, items)
        state, unposted = changes.after, stored.unposted
        stored = stored if state == stored.state else StateComment(state, pack(state))
        checklists = Checklists(self.name, self.matrix, self._summary, self._faults.values(), items, stored)

        newline = block.newline if block else _first_newline(body)
        head, tail = (body[: block.start], body[block.end :]) if block else (_lead_in(body, parsed, newline), newline)
        outside = head + tail.rstrip()
        length, terse = self._fit(checklists, outside, parsed, place)
        text = checklists.text(length, terse=terse, unposted=unposted)
        room = (self._limit or BODY_LIMIT) - _size(outside + text) - _ROOM_FOR_AN_ID
        comment_body = comment_text(changes, self.name, room) if comment else ""
        if comment_body and queue:
            unposted += (pack_comment(with_id(comment_body)),)
            text = checklists.text(length, terse=terse, unposted=unposted)
        if not (block and text == unix_lines(body[block.start : block.end])):
            body = head + text.replace("\n", newline) + tail
            after = f"{place}, as it would be written"
            live_block(find_blocks(body, after), self.name, after)
        warnings = [f"{place}: {warning}" for warning in self._warnings(before, state, items)]
        return Merged(body, changes, len(checklists.foldable[length:]), warnings, comment_body, unposted)

    def _warnings(self, before: State, after: State, items: Items) -> Iterator[str]:
        if _is_older(after.torch, before.torch):
            yield (
                f"the block {self.name!r} describes torch {one_line(before.torch)}, and this run goes back to the "
                f"older {after.torch}, so later fixes will open again. To track both, give each its own --block."
            )
        if before.device not in ("", after.device):
            yield (
                f"the block {self.name!r} tracked {one_line(before.device)}, and now tracks {after.device}. "
                "To keep both, give each device its own --block."
            )
        if flagged := sum(note.ticked and key in self._faults for key, note in items.notes.items()):
            yield f"{plural(flagged, 'item')} ticked by hand, where the fault is still seen."

    def _fit(self, checklists: Checklists, outside: str, parsed: ParsedBody, place: str) -> tuple[int, bool]:
        """The length of the block that there is room for, and whether the calls and commands must go too."""
        if not self._limit:
            return checklists.longest, False
        room = int(self._limit * _FILLED) - _size(outside)
        # Blocks that want more room share it evenly. Otherwise the first would keep it all.
        other_blocks = [block for block in parsed.blocks.values() if block.name != self.name and _wants_room(block)]
        room = min(room, (room + sum(_size(block.inside) for block in other_blocks)) // (len(other_blocks) + 1))
        if _size(checklists.text(checklists.longest)) <= room:
            return checklists.longest, False
        length = max(bisect_right(range(checklists.longest), room, key=lambda n: _size(checklists.text(n))) - 1, 0)
        terse = _size(outside) + _size(checklists.text(length)) > self._limit
        if (size := len(unix_lines(outside)) + len(checklists.text(length, terse=terse))) > self._limit:
            raise OpmatrixError(
                f"{place}: with every generated item folded but the wrong values, the body would still hold "
                f"{size:,} characters, and the limit is {self._limit:,}. Move some notes or blocks elsewhere, "
                "track fewer operators, or for a file that is no issue, pass --limit 0. Nothing was written."
            )
        return length, terse


def live_block(parsed: ParsedBody, name: str, place: str) -> MarkedBlock | None:
    """The block of this name, if there is one. One that lies only in a code fence is refused, to keep its notes."""
    if name not in parsed.blocks and name in parsed.fenced:
        raise OpmatrixError(
            f"{place}:{parsed.fenced[name]}: a code fence encloses the only block {name!r}. Close the fence above the "
            "block, or if that is a copy, type the two markers where the block belongs. Nothing was written."
        )
    return parsed.blocks.get(name)


def remembered_settings(body: str, place: str, name: str, settings: Settings) -> Settings:
    """The settings, completed with the selection that the block remembers."""
    state = state_comment_of(live_block(find_blocks(body, place), name, place), place).state
    if settings.usage == ("default",):  # Leaving out --usage would keep the block's ranking.
        settings = replace(settings, usage=())
        return replace(upgraded_selection(state, settings), usage=(), weight="calls").complete(settings, place)
    return upgraded_selection(state, settings).complete(settings, place)


def _is_older(version: str, other: str) -> bool:
    if other in ("", version):
        return False
    from packaging.version import InvalidVersion, Version

    try:
        return Version(Version(version).public) < Version(Version(other).public)
    except InvalidVersion:
        return False


def _size(text: str) -> int:
    """The largest size that GitHub might count: in bytes, and with the CRLF line ends that a web edit leaves."""
    text = unix_lines(text)
    return len(text.encode()) + text.count("\n")


def _wants_room(block: MarkedBlock) -> bool:
    lines = [line for index, line in enumerate(unix_lines(block.inside).split("\n")) if index not in block.quoted]
    state = next(filter(None, map(STATE.match, lines)), None)
    return state is None or bool(state["folded"])


def _first_newline(body: str) -> str:
    found = re.search(r"\r\n|\r|\n", body)
    return found[0] if found else "\n"


def _lead_in(body: str, parsed: ParsedBody, newline: str) -> str:
    """The body, and what must follow it for a block to start on its own."""
    if body and not body.endswith(("\n", "\r")):
        body += newline
    if parsed.open_fence:
        body += parsed.open_fence + newline
    return body + newline if body and not unix_lines(body[-4:]).endswith("\n\n") else body


def refusal_to_publish(matrix: Matrix) -> str:
    """Why this matrix would spoil a tracker, or nothing."""
    cells = len(matrix.rows) * len(matrix.transforms)
    unknown = sum(cell.verdict.support is Support.UNKNOWN for row in matrix.rows for cell in row.cells.values())
    if unknown * 2 <= cells:
        return ""
    return (
        f"this matrix is mostly Unknown ({unknown:,} of {cells:,} cells), so it is not published without --force. "
        "Give it evidence: --snapshot, --evidence both, or test files with --pytorch-root."
    )
