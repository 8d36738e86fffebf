"""Reading what people have added to a block, and what each addition belongs to."""

from collections import Counter, defaultdict
from collections.abc import Callable

from msgspec import Struct

from opmatrix.model.verdict import Support
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import unix_lines
from opmatrix.tracker.markers import REMEDY, STATE, MarkedBlock, Quoting, find_quoting
from opmatrix.tracker.marks import Emphasis, Marked, read_hand_written, read_marked, without_marks
from opmatrix.tracker.state import LISTED, TICKED, Key, State, StateComment, checksum, read_state_comment

TOP, AFTER_SUMMARY, BOTTOM = Key("", "top"), Key("", "summary"), Key("", "bottom")
_NO_STATE = StateComment(State(), b"")


def heading_of(transform: str) -> Key:
    return Key(transform, "")


def end_of(transform: str) -> Key:
    return Key(transform, "\n")  # No operator can have this name.


class Note(Struct):
    """What people added to one item, heading or part of the block."""

    text: str = ""
    """On the line itself."""
    lines: list[str] = []
    """Under it."""
    ticked_by_hand: bool = False
    emphasis: Emphasis | None = None
    subject: str = ""
    """The operator that the line named. A known issue that has gone is still shown by it."""

    def __bool__(self) -> bool:
        return bool(self.text or self.lines or self.ticked_by_hand or self.emphasis)


Notes = dict[Key, Note]
Supports = Callable[[Key], Support]


def is_item(key: Key) -> bool:
    return bool(key.transform) and key not in (heading_of(key.transform), end_of(key.transform))


def read_block(block: MarkedBlock | None, place: str, now: Supports) -> tuple[StateComment, Notes]:
    """Return the block's state comment, and every note in it. `now` gives each cell's support in this run."""
    if block is None:
        return _NO_STATE, {}
    lines = unix_lines(block.inside).split("\n")
    marked = [None if index in block.quoted else read_marked(line) for index, line in enumerate(lines)]
    stored = state_comment_of(block, place)
    if any(marked) and not stored.packed:
        raise OpmatrixError(
            f"{place}:{block.line}: broken markers: the block {block.name!r} has lost its opmatrix:state comment, "
            f"without which its own ticks cannot be told from people's. {REMEDY}"
        )
    item_lines = _item_lines(marked, lines)
    unseen = Counter(stored.unmarked_lines)
    notes: Notes = defaultdict(Note)
    anchor, section = TOP, ""
    for index, (line, item) in enumerate(zip(lines, marked, strict=True)):
        if index in block.quoted:
            notes[anchor].lines.append(line)
        elif item and index in item_lines:
            anchor, section = item.key, item.key.transform
            notes[anchor] = _note_on(item, stored.state, now)
        elif state := STATE.match(line):
            anchor = BOTTOM
            notes[anchor].lines.append(without_marks(line[state.end() :]).lstrip())
        elif unseen[checksum(line)] > 0:
            unseen[checksum(line)] -= 1
            anchor = end_of(section) if section else AFTER_SUMMARY
        else:
            notes[anchor].lines.append(without_marks(line))
    notes = _trimmed(notes)
    for key, note in notes.items():
        # Left open, a fence would show the rest of the block as code.
        note.lines += filter(None, [_quoting(key, note.lines).missing_close])
    # Taking a line out of a note can leave that note empty, and then its item can be claimed too.
    while sum(_claim_items(key, notes, stored.state, now) for key in list(notes) if key.transform):
        notes = _trimmed(notes)
    return stored, notes


def _note_on(item: Marked, state: State, now: Supports) -> Note:
    """The note on an item's line. A tick is a person's if the last run did not put it there and this one would not."""
    ours = state.item_state(item.key) in TICKED or now(item.key) is Support.YES
    return Note(item.note, [], item.ticked and not ours, item.emphasis, item.subject)


def state_comment_of(block: MarkedBlock | None, place: str) -> StateComment:
    if block is None:
        return _NO_STATE
    lines = enumerate(unix_lines(block.inside).split("\n"))
    states = [(index, state) for index, line in lines if index not in block.quoted and (state := STATE.match(line))]
    if not states:
        return _NO_STATE
    index, state = states[-1]
    if len(states) > 1:
        raise OpmatrixError(
            f"{place}:{block.line + index}: broken markers: the opmatrix:state comment is doubled. {REMEDY}"
        )
    return read_state_comment(state["data"], state["unposted"], f"{place}:{block.line + index}")


def _item_lines(marked: list[Marked | None], lines: list[str]) -> set[int]:
    """The number of each item's own line. Of several copies, that is the first that is intact and not indented."""
    items = [(not item.intact, lines[at][:1].isspace(), at, item.key) for at, item in enumerate(marked) if item]
    return set({key: at for _, _, at, key in sorted(items, reverse=True)}.values())


def _claim_items(anchor: Key, notes: Notes, state: State, now: Supports) -> int:
    """Turn the items that people typed under `anchor` into notes on those cells, which is how to claim a folded row."""
    lines, others = notes[anchor].lines, list[str]()
    target, quoted, claimed = others, _quoting(anchor, lines).lines, 0
    for index, line in enumerate(lines, 1):
        item = None if index in quoted else read_hand_written(line, anchor.transform)
        listed = item and (now(item.key) is Support.NO or state.item_state(item.key) in LISTED)
        if item and listed and item.note and item.key not in notes:
            notes[item.key] = _note_on(item, state, now)
            target, claimed = notes[item.key].lines, claimed + 1
            continue
        if not line[:1].isspace():
            target = others
        target.append(line)
    lines[:] = others
    return claimed


def _quoting(anchor: Key, lines: list[str]) -> Quoting:
    """Which of a note's lines are quoted, when they stand under their anchor. They are numbered from 1."""
    return find_quoting(["- item" if is_item(anchor) else "", *lines])


def _trimmed(notes: Notes) -> Notes:
    """Without the blank lines around each note, which the layout supplies. Under an item, one starts a paragraph."""
    for key, note in notes.items():
        filled = [index for index, line in enumerate(note.lines) if line.strip()]
        note.lines = note.lines[0 if is_item(key) else filled[0] : filled[-1] + 1] if filled else []
    return {key: note for key, note in notes.items() if note}
