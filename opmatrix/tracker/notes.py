"""Reading what people have added to a block, and what each addition belongs to.

Each generated line of a section ends in a hidden mark with the number and the checksum of its words. The first half of
this file writes such a line, and takes it apart again into our words and a person's. The second half reads a block.
"""

import base64
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from msgspec import Struct

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import unix_lines
from opmatrix.tracker.markers import REMEDY, STATE, MarkedBlock, Quoting, escape_markers, find_quoting
from opmatrix.tracker.state import FAULT, Key, State, StateComment, checksum, read_state_comment

_MARK = re.compile(
    r"<!--(?P<transform>[a-z_()]+)(?::(?P<id>[0-9a-f]{8}))? (?P<words>[0-9]{1,3})\.(?P<digest>[A-Za-z0-9+/]{6})-->"
)
_STRUCK_BOX = re.compile(r"^(\s*)(?:~~(- )|(- )~~)(\[[ xX]\] )")
_EMPHASES = [("~~", "~~"), ("~", "~"), ("**", "**"), ("*", "*"), ("__", "__"), ("_", "_")]
_EMPHASES += [(f"<{tag}>", f"</{tag}>") for tag in ("s", "del", "strike", "b")]
_DETAIL = "more"
"""The tag of a line that adds to the item or the heading above it."""
_BEFORE_NOTE = " \N{MIDDLE DOT}"
_START = re.compile(r"\s*(?:(?P<heading>#{1,6})|(?:[-*+]|[0-9]{1,9}[.)])(?:\s+\[(?P<box>[ xX]?)\])?)\s+")
_CODE_SPAN = re.compile(r"(?<!`)(`{1,8})(?!`)(.{1,200}?)(?<!`)\1(?!`)")


class Emphasis(Struct, frozen=True):
    """Markup that a person put around generated words, such as a strike-through."""

    opening: str
    closing: str
    around: Literal["line", "name", "status"]

    def apply(self, name: str, status: str) -> str:
        if self.around == "line":
            return self.opening + name + status + self.closing
        if self.around == "name" or not status:
            return self.opening + name + self.closing + status
        return name + status.removesuffix(words := status.lstrip()) + self.opening + words + self.closing


class Marked(Struct, frozen=True):
    """A line that was generated, and perhaps edited since."""

    key: Key
    """A heading has no operator."""
    ticked: bool
    note: str
    intact: bool
    """Whether all the generated words were found. If not, the whole line counts as the person's note."""
    subject: str = ""
    """The operator that the line names."""
    emphasis: Emphasis | None = None


def _digest(text: str) -> str:
    return base64.b64encode(checksum(text)).decode()[:6]


def marked_line(start: str, key: Key, words: tuple[str, str], note: str, emphasis: Emphasis | None) -> str:
    """A generated line with its mark, and a person's note after that. `words` are its name and its description."""
    name, status = map(escape_markers, words)
    separator = _BEFORE_NOTE if note and key.operator else ""
    plain = name + status + separator
    shown = emphasis.apply(name, status) + separator if emphasis else plain
    tag = f"{key.transform}:{key.operator}" if key.transform == FAULT and key.operator else key.transform
    return f"{start} {shown} <!--{tag} {len(plain.split())}.{_digest(plain)}-->" + (f" {note}" if note else "")


def detail_line(start: str, text: str) -> str:
    text = escape_markers(text)
    return f"{start}{text} <!--{_DETAIL} {len(text.split())}.{_digest(text)}-->"


def _added_to_detail(line: str) -> str | None:
    """What a person has made of a detail's line, which is empty if it is untouched. It is None for any other line."""
    mark = _MARK.search(line)
    if not mark or mark["transform"] != _DETAIL:
        return None
    start = _START.match(line, 0, mark.start())
    bullet = start[0] if start and start["box"] is None else ""
    generated, added = _separate(line[len(bullet) : mark.start()], int(mark["words"]), mark["digest"])
    words = " ".join(filter(None, [added.strip(), without_marks(line[mark.end() :]).strip()]))
    return words and bullet + words if generated else without_marks(line).rstrip()


def without_marks(line: str) -> str:
    while _MARK.search(line):
        line = _MARK.sub("", line)
    return line


def read_marked(line: str) -> Marked | None:
    """Take a line with a mark apart into the generated words and a person's. It is None for any other line."""
    line = _STRUCK_BOX.sub(r"\1\2\3\4~~", line)
    mark = _MARK.search(line)
    start = mark and _START.match(line, 0, mark.start())
    if not (mark and start) or mark["transform"] == _DETAIL:
        return None
    for text, after, emphasis in _readings(line[start.end() : mark.start()], line[mark.end() :].strip()):  # noqa: B007
        generated, added = _separate(text, int(mark["words"]), mark["digest"])
        if generated:
            break
    else:
        text, after, emphasis = line[start.end() : mark.start()], line[mark.end() :].strip(), None
        added = text
    name = _CODE_SPAN.search(generated or text)
    operator = name[2].strip() if name and not start["heading"] else ""
    if not (operator or start["heading"]) or (operator and (mark["transform"] == FAULT) != bool(mark["id"])):
        return None
    if name and operator and not generated and text.startswith(name[0] + " "):
        added = text[name.end() :]
    note = " ".join(filter(None, [added.strip(), after]))
    key = Key(mark["transform"], operator and (mark["id"] or operator))
    return Marked(key, start["box"] in ("x", "X"), note, bool(generated), operator, emphasis)


def _readings(text: str, after: str) -> Iterator[tuple[str, str, Emphasis | None]]:
    """The text before and after the mark: as it is, and then with one pair of emphasis marks taken out."""
    yield text, after, None
    masked = _CODE_SPAN.sub(lambda span: "x" * len(span[0]), text)
    name = _CODE_SPAN.search(text)
    name_end = name.end() if name else 0
    for opening, closing in _EMPHASES:
        if (first := masked.find(opening)) < 0:
            continue
        inner = first + len(opening)
        around: Literal["line", "status"] = "status" if name and first >= name_end else "line"
        for last in dict.fromkeys([masked.rfind(closing, inner), masked.find(closing, inner)]):
            if last >= 0:
                emphasis = Emphasis(opening, closing, "name" if last == name_end else around)
                yield text[:first] + text[inner:last] + text[last + len(closing) :], after, emphasis
        if closing in after:  # it runs on into the note, which keeps its part
            note = after.removeprefix(closing).lstrip() if after.startswith(closing) else opening + after
            yield text[:first] + text[inner:], note, Emphasis(opening, closing, around)


def _separate(text: str, count: int, digest: str) -> tuple[str, str]:
    """Split `text` into the `count` generated words and what a person put among them, or give all of it as theirs."""
    spans = [word.span() for word in re.finditer(r"\S+", text)]
    found = {(" ".join(ours.split()), theirs.strip()) for ours, theirs in _cuts(text, spans, count, digest)}
    # With two readings, the person's words might come back in another order.
    return found.pop() if len(found) == 1 else ("", text)


def _cuts(text: str, spans: list[tuple[int, int]], count: int, digest: str) -> Iterator[tuple[str, str]]:
    """Each way to find `count` words with this checksum in the text, as those words and the rest."""
    extra = len(spans) - count
    if extra < 0 or not count:
        return
    if not extra:
        yield from [(text, "")] if _digest(text) == digest else []
        return
    words = text.split()
    for at in range(count + 1):  # one insertion, anywhere
        ours = " ".join(words[:at] + words[at + extra :])
        if _digest(ours) == digest:
            yield ours, text[spans[at][0] : spans[at + extra - 1][1]]
    for at in range(1, min(extra, 50)):  # words before ours, and more after them
        ours = " ".join(words[at : at + count])
        if _digest(ours) == digest:
            yield ours, f"{text[: spans[at - 1][1]]} {text[spans[at + count][0] :]}"


TOP, AFTER_SUMMARY, BOTTOM = Key("", "top"), Key("", "summary"), Key("", "bottom")
_NO_STATE = StateComment(State(), b"")


def heading_of(transform: str) -> Key:
    return Key(transform, "")


def end_of(transform: str) -> Key:
    return Key(transform, "\n")  # No operator can have this name.


class Note(Struct):
    """What people added to one item, heading or part of the block."""

    text: str = ""
    """The words that people added to the item's own line."""
    lines: list[str] = []
    """The lines that people added under it."""
    ticked: bool = False
    """Whether its box is ticked. `Items` keeps only the ticks that people made."""
    emphasis: Emphasis | None = None
    subject: str = ""
    """The operator that the line named. Format 2 kept it nowhere else for a known issue."""

    def __bool__(self) -> bool:
        return bool(self.text or self.lines or self.ticked or self.emphasis)

    @property
    def reaches_the_margin(self) -> bool:
        return any(line and not line[0].isspace() for line in self.lines)

    def adopt(self, other: "Note", title: tuple[str, str]) -> None:
        """Take in the note on another item, as a sub-item with that item's title, so that it keeps its meaning."""
        shown = other.emphasis.apply(*title) if other.emphasis else "".join(title)
        line = f"  - {'[x] ' if other.ticked else ''}{shown}{f': {other.text}' if other.text else ''}"
        self.lines += [*([""] if self.reaches_the_margin else []), line, *other.lines]


Notes = dict[Key, Note]


def is_item(key: Key) -> bool:
    return bool(key.transform) and key not in (heading_of(key.transform), end_of(key.transform))


def read_block(block: MarkedBlock | None, place: str) -> tuple[StateComment, Notes]:
    """Return the block's state comment, and a note, which may be empty, for each item that has a line."""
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
            anchor, section = item.key, section if is_item(item.key) else item.key.transform
            notes[anchor] = Note(item.note, [], item.ticked, item.emphasis, item.subject)
        elif (added := _added_to_detail(line)) is not None:
            notes[anchor].lines += [added] if added else []
        elif state := STATE.match(line):
            anchor = BOTTOM
            notes[anchor].lines.append(without_marks(line[state.end() :]).lstrip())
        elif unseen[checksum(line)] > 0:
            unseen[checksum(line)] -= 1
            anchor = end_of(section) if section else AFTER_SUMMARY
        else:
            notes[anchor].lines.append(without_marks(line))
    for key, note in trimmed(notes).items():
        # Left open, a fence would show the rest of the block as code.
        note.lines += filter(None, [_quoting(key, note.lines).missing_close])
    return stored, dict(notes)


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


def claim_items(notes: Notes, items_of: Callable[[str], Iterable[Key]]) -> Notes:
    """Make a typed line such as "- [ ] `sort` I will take this" a note on an item of that operator that has none.

    That is how people claim an item that is folded.
    """
    # Taking a line out of a note can leave that note empty, and then its item can be claimed too.
    while sum(_claim_under(key, notes, items_of) for key in list(notes) if key.transform):
        notes = trimmed(notes)
    return notes


def _claim_under(anchor: Key, notes: Notes, items_of: Callable[[str], Iterable[Key]]) -> int:
    lines, others = notes[anchor].lines, list[str]()
    target, quoted, claimed = others, _quoting(anchor, lines).lines, 0
    for index, line in enumerate(lines, 1):
        start = None if index in quoted or line[:1].isspace() else _START.match(line)
        name = _CODE_SPAN.match(line, start.end()) if start and start["box"] is not None else None
        words = line[name.end() :].strip() if name else ""
        if start and name and words and (key := next((k for k in items_of(name[2].strip()) if k not in notes), None)):
            notes[key] = Note(words, [], start["box"] in ("x", "X"))
            target, claimed = notes[key].lines, claimed + 1
            continue
        if not line[:1].isspace():
            target = others
        target.append(line)
    lines[:] = others
    return claimed


def _quoting(anchor: Key, lines: list[str]) -> Quoting:
    """Which of a note's lines are quoted, when they stand under their anchor. They are numbered from 1."""
    return find_quoting(["- item" if is_item(anchor) else "", *lines])


def trimmed(notes: Notes) -> Notes:
    """The notes that are not empty, less the blank lines around them. One under an item starts a paragraph."""
    for key, note in notes.items():
        filled = [index for index, line in enumerate(note.lines) if line.strip()]
        note.lines = note.lines[0 if is_item(key) else filled[0] : filled[-1] + 1] if filled else []
    return {key: note for key, note in notes.items() if note}
