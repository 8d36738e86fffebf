"""Reading what people have added to a block, and what each addition belongs to."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from opmatrix.model.verdict import Support
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import unix_lines
from opmatrix.tracker.markers import REMEDY, STATE, MarkedBlock, Quoting, find_quoting
from opmatrix.tracker.marks import Emphasis, Marked, read_hand_written, read_marked, without_marks
from opmatrix.tracker.state import LISTED, TICKED, Key, Memory, State, checksum, read_memory

TOP, AFTER_SUMMARY, BOTTOM = Key("", "top"), Key("", "summary"), Key("", "bottom")
_NO_MEMORY = Memory(State(), b"")


def heading_of(transform: str) -> Key:
    return Key(transform, "")


def end_of(transform: str) -> Key:
    return Key(transform, "\n")  # no operator is read as that


@dataclass
class Note:
    """What people added to one item, heading or part of the block."""

    text: str = ""
    """On the line itself."""
    lines: list[str] = field(default_factory=list)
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


def read_block(block: MarkedBlock | None, place: str, now: Supports) -> tuple[Memory, Notes]:
    """Return the block's memory, and every note in it. `now` gives each cell's support in this run."""
    if block is None:
        return _NO_MEMORY, {}
    lines = unix_lines(block.inside).split("\n")
    marked = [None if index in block.quoted else read_marked(line) for index, line in enumerate(lines)]
    memory = stored_memory(block, place)
    if any(marked) and not memory.packed:
        raise OpmatrixError(
            f"{place}:{block.line}: broken markers: the block {block.name!r} has lost its opmatrix:state comment, "
            f"without which its own ticks cannot be told from people's. {REMEDY}"
        )
    owners = _owners(marked, lines)
    unseen = Counter(memory.fixed_lines)
    notes: Notes = defaultdict(Note)
    anchor, section = TOP, ""
    for index, (line, item) in enumerate(zip(lines, marked, strict=True)):
        if index in block.quoted:
            notes[anchor].lines.append(line)
        elif item and index in owners:
            anchor, section = item.key, item.key.transform
            notes[anchor] = _note_on(item, memory.state, now)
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
    # Adopting a line can leave the item above it without a note, and so free to be claimed in turn.
    while sum(_adopt(key, notes, memory.state, now) for key in list(notes) if key.transform):
        notes = _trimmed(notes)
    return memory, notes


def _note_on(item: Marked, state: State, now: Supports) -> Note:
    """A tick is a person's when the last run did not put it there, and this one would not."""
    ours = state.standing(item.key) in TICKED or now(item.key) is Support.YES
    return Note(item.note, [], item.ticked and not ours, item.emphasis, item.subject)


def stored_memory(block: MarkedBlock | None, place: str) -> Memory:
    if block is None:
        return _NO_MEMORY
    lines = enumerate(unix_lines(block.inside).split("\n"))
    states = [(index, state) for index, line in lines if index not in block.quoted and (state := STATE.match(line))]
    if not states:
        return _NO_MEMORY
    index, state = states[-1]
    if len(states) > 1:
        raise OpmatrixError(
            f"{place}:{block.line + index}: broken markers: the opmatrix:state comment is doubled. {REMEDY}"
        )
    return read_memory(state["data"], state["unposted"], f"{place}:{block.line + index}")


def _owners(marked: list[Marked | None], lines: list[str]) -> set[int]:
    """The line that stands for each item: an intact one at the margin, if any. Copies of it are a person's text."""
    items = [(not item.intact, lines[at][:1].isspace(), at, item.key) for at, item in enumerate(marked) if item]
    return set({key: at for _, _, at, key in sorted(items, reverse=True)}.values())


def _adopt(anchor: Key, notes: Notes, state: State, now: Supports) -> int:
    """Turn the hand-written items under `anchor` into notes on their cells: the way to claim a folded row."""
    lines, others = notes[anchor].lines, list[str]()
    target, quoted, adopted = others, _quoting(anchor, lines).lines, 0
    for index, line in enumerate(lines, 1):
        item = None if index in quoted else read_hand_written(line, anchor.transform)
        listed = item and (now(item.key) is Support.NO or state.standing(item.key) in LISTED)
        if item and listed and item.note and item.key not in notes:
            notes[item.key] = _note_on(item, state, now)
            target, adopted = notes[item.key].lines, adopted + 1
            continue
        if not line[:1].isspace():
            target = others
        target.append(line)
    lines[:] = others
    return adopted


def _quoting(anchor: Key, lines: list[str]) -> Quoting:
    """The lines as they read in their place, where they are numbered from 1."""
    return find_quoting(["- item" if is_item(anchor) else "", *lines])


def _trimmed(notes: Notes) -> Notes:
    """Without the blank lines around each note, which the layout supplies. Under an item, one starts a paragraph."""
    for key, note in notes.items():
        filled = [index for index, line in enumerate(note.lines) if line.strip()]
        note.lines = note.lines[0 if is_item(key) else filled[0] : filled[-1] + 1] if filled else []
    return {key: note for key, note in notes.items() if note}
