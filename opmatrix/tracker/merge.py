"""Merging a matrix into a Markdown body. Text goes in and text comes out."""

import re
from bisect import bisect_right
from functools import cached_property
from typing import NamedTuple

from opmatrix.model.matrix import Matrix
from opmatrix.model.verdict import Support
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import unix_lines
from opmatrix.tracker.changes import Changes, find_changes
from opmatrix.tracker.checklist import Checklists, summary_lines
from opmatrix.tracker.limits import BODY_LIMIT
from opmatrix.tracker.markers import DEFAULT_NAME, STATE, Block, Layout, block_name, find_blocks
from opmatrix.tracker.notes import is_item, read_block
from opmatrix.tracker.state import FAILING, Key, Memory, advance, pack

_FILLED = 0.85
"""Generated rows stop here, so that people can still add notes, or another block."""


class Merged(NamedTuple):
    body: str
    """The very text that came in, when nothing but line ends would change."""
    changes: Changes
    folded: int
    flagged: int
    """Boxes that are ticked by hand while the evidence says No."""


class Merger:
    """Writes one matrix into one named block, of as many versions of a body as it is given."""

    def __init__(self, matrix: Matrix, name: str = DEFAULT_NAME, limit: int = BODY_LIMIT) -> None:
        self.matrix = matrix
        self.name = block_name(name)
        self._limit = limit
        self._rows = {row.name: row for row in matrix.rows}

    @cached_property
    def _summary(self) -> list[str]:
        return summary_lines(self.matrix)

    def merge(self, body: str, place: str) -> Merged:
        layout = find_blocks(body, place)
        block = layout.blocks.get(self.name)
        memory, notes = read_block(block, place, self._support)
        before = memory.state
        after = advance(before, self.matrix, list(filter(is_item, notes)))
        if before.device not in ("", after.device):
            warn(
                f"{place}: the block {self.name!r} tracked {before.device}, and now tracks {after.device}. "
                "To keep both, give each device its own --block."
            )
        memory = memory if after == before else Memory(after, pack(after), ())
        checklists = Checklists(self.name, self.matrix, self._summary, memory, notes)

        newline = block.newline if block else _first_newline(body)
        head, tail = (body[: block.start], body[block.end :]) if block else (_lead_in(body, layout, newline), newline)
        text, shown = self._fit(checklists, head + tail.rstrip(), layout, place)
        if not (block and text == unix_lines(body[block.start : block.end])):
            body = head + text.replace("\n", newline) + tail
            find_blocks(body, f"{place}, as it would be written")
        flagged = sum(note.ticked_by_hand and after.standing(*key) in FAILING for key, note in notes.items())
        return Merged(body, find_changes(before, after, self.matrix), len(checklists.foldable) - shown, flagged)

    def _support(self, key: Key) -> Support:
        row = self._rows.get(key.operator)
        cell = row.cells.get(key.transform) if row else None
        return cell.verdict.support if cell else Support.UNKNOWN

    def _fit(self, checklists: Checklists, outside: str, layout: Layout, place: str) -> tuple[str, int]:
        """The block with as many rows as there is room for, and how many foldable rows that is."""
        everything = len(checklists.foldable)
        if not self._limit:
            return checklists.text(everything), everything
        room = int(self._limit * _FILLED) - _size(outside)
        # Blocks that want more room share it evenly. Otherwise the first would keep it all.
        rivals = [block for block in layout.blocks.values() if block.name != self.name and _wants_room(block)]
        room = min(room, (room + sum(_size(block.inside) for block in rivals)) // (len(rivals) + 1))
        at_most = checklists.rows_within(room)
        if at_most == everything and _size(text := checklists.text(everything)) <= room:
            return text, everything
        shown = max(bisect_right(range(at_most), room, key=lambda count: _size(checklists.text(count))) - 1, 0)
        text = checklists.text(shown)
        if _size(outside) + _size(text) > self._limit:
            text = checklists.text(shown, terse=True)
        if (length := len(unix_lines(outside)) + len(text)) > self._limit:
            raise OpmatrixError(
                f"{place}: with every generated row folded, the body would still hold {length:,} characters, and the "
                f"limit is {self._limit:,}. Move some notes or blocks elsewhere, track fewer --transforms, or for a "
                "file that is no issue, pass --limit 0. Nothing was written."
            )
        return text, shown


def _size(text: str) -> int:
    """The most that GitHub might count: bytes, after a web edit has doubled the line ends."""
    text = unix_lines(text)
    return len(text.encode()) + text.count("\n")


def _wants_room(block: Block) -> bool:
    state = next(filter(None, map(STATE.match, block.inside.splitlines())), None)
    return state is None or bool(state["folded"])


def _first_newline(body: str) -> str:
    found = re.search(r"\r\n|\r|\n", body)
    return found[0] if found else "\n"


def _lead_in(body: str, layout: Layout, newline: str) -> str:
    """The body, and what must follow it for a block to start on its own."""
    if body and not body.endswith(("\n", "\r")):
        body += newline
    if layout.open_fence:
        body += layout.open_fence + newline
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
