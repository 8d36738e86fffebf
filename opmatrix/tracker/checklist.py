"""Laying out a block: the summary, a checklist for each transform, the known issues, and people's notes."""

from itertools import accumulate, takewhile
from pathlib import PurePath

from msgspec.structs import replace

from opmatrix.model.matrix import Matrix, describe_basis
from opmatrix.model.transforms import NAMES, transform_named
from opmatrix.system.text import code_span, markdown_text, plural
from opmatrix.tracker.items import DASH, Items
from opmatrix.tracker.markers import begin_marker, end_marker, escape_markers
from opmatrix.tracker.notes import AFTER_SUMMARY, BOTTOM, TOP, Note, Notes, end_of, heading_of, is_item, marked_line
from opmatrix.tracker.state import FAILING, FIXED, KNOWN_ISSUES, REGRESSED, Key, StateComment, checksum
from opmatrix.views.templating import render
from opmatrix.views.wording import describe_selection, describe_weighing

_NO_NOTE = Note()


def summary_lines(matrix: Matrix) -> list[str]:
    # Local paths would be published, and would differ from one machine to the next.
    basis = replace(
        matrix.basis, measured="", test_files=tuple(PurePath(file).name for file in matrix.basis.test_files)
    )
    context = {
        "rests_on": describe_basis(basis),
        "selection": describe_selection(matrix),
        "weighing": describe_weighing(matrix),
        "transforms": [transform_named(name) for name in matrix.transforms],
        "summary": matrix.summary(),
        "notes": [],
    }
    return escape_markers(render("issue.md.j2", context)).strip().split("\n")


class Checklists:
    """The text of one block, with any number of its generated rows folded away."""

    def __init__(
        self,
        name: str,
        transforms: tuple[str, ...],
        summary: list[str],
        items: Items,
        stored: StateComment,
        notes: Notes,
    ) -> None:
        self._name = name
        self._summary = [*summary, "", escape_markers(warning)] if (warning := items.warning()) else summary
        self._items = items
        self._stored = stored
        self._notes = notes
        self._lines: dict[tuple[Key, bool], list[str]] = {}
        has_issues = any(key.transform == KNOWN_ISSUES for key in (*items.keys, *notes))
        self._tallies = {
            name: items.tally(name) for name in ((*transforms, KNOWN_ISSUES) if has_issues else transforms)
        }
        self._sections = list(dict.fromkeys([*self._tallies, *(key.transform for key in notes if key.transform)]))
        self._pinned = {*filter(items.is_wrong, items.keys), *filter(is_item, notes)}
        self.foldable = sorted((key for key in items.keys if key not in self._pinned), key=items.by_usage)
        """The rows that nobody has touched and that are no wrong result, most used first."""

    def text(self, shown: int, *, terse: bool = False, unposted: tuple[str, ...] = ()) -> str:
        """The block with the first `shown` foldable rows. `terse` leaves out the reasons too."""
        listed = sorted([*self.foldable[:shown], *self._pinned], key=self._items.order)
        unmarked_lines = [line for line in self._summary if line]
        parts = [[begin_marker(self._name)], self._under(TOP), self._summary, self._under(AFTER_SUMMARY)]
        for section in self._sections:
            lines = [line for key in listed if key.transform == section for line in self._item(key, terse)]
            folded = [self._stored.state.item_state(key) for key in self.foldable[shown:] if key.transform == section]
            unmarked_lines.append(escape_markers(self._last_line(section, folded)))
            parts += [[self._heading(section)], self._under(heading_of(section))]
            parts += [lines[:-1] if lines[-1:] == [""] else lines, unmarked_lines[-1:], self._under(end_of(section))]
        stored = replace(self._stored, unmarked_lines=tuple(map(checksum, unmarked_lines)), unposted=unposted)
        parts += [[stored.text(folded=shown < len(self.foldable))], self._under(BOTTOM), [end_marker(self._name)]]
        return "\n\n".join("\n".join(part) for part in parts if part)

    def shorten_issues_beyond(self, room: int) -> None:
        """Drop details from the last known issues until all fit in `room`, since wrong results are never folded."""
        issues = sorted((key for key in self._pinned if key.transform == KNOWN_ISSUES), key=self._items.order)
        excess = sum(len(self._item(key, False)[0]) for key in issues) - room
        while excess > 0 and issues:
            key = issues.pop()
            excess -= len(self._item(key, False)[0]) - len(self._item(key, True)[0])
            self._lines[key, False] = self._item(key, True)

    def rows_within(self, room: int) -> int:
        """At most how many foldable rows fit in `room` characters. The lines of the others are never built."""
        lengths = accumulate(len(self._item(key, False)[0]) for key in self.foldable)
        return sum(1 for _ in takewhile(lambda length: length <= room, lengths))

    def _under(self, key: Key) -> list[str]:
        return self._notes.get(key, _NO_NOTE).lines

    def _heading(self, section: str) -> str:
        title = code_span(section)
        if section == KNOWN_ISSUES:
            title = "Known issues (at edge inputs, or under other transforms)"
        elif section in NAMES:
            title += f" ({markdown_text(transform_named(section).meaning)})"
        note = self._notes.get(heading_of(section), _NO_NOTE)
        return marked_line("###", heading_of(section), (title, ""), note.text, note.emphasis)

    def _item(self, key: Key, terse: bool) -> list[str]:
        if (key, terse) not in self._lines:
            note = self._notes.get(key, _NO_NOTE)
            status = self._items.describe(key, note, terse)
            words = (self._items.name(key, note), DASH + status if status else "")
            line = marked_line(self._items.bullet(key, note), key, words, note.text, note.emphasis)
            # A paragraph or HTML at the margin would swallow the next item.
            gap = [""] if note.lines and not all(line[:1].isspace() for line in note.lines if line) else []
            self._lines[key, terse] = [line, *note.lines, *gap]
        return self._lines[key, terse]

    def _last_line(self, section: str, folded: list[str]) -> str:
        """The totals under a checklist. This line also separates the last item's notes from notes on the whole list."""
        if section not in self._tallies:
            return f"{code_span(section)} is no longer tracked, and stays for its notes."
        if not folded:
            return self._tallies[section]
        counts = {
            "open": sum(item_state in FAILING for item_state in folded),
            "of them regressed": folded.count(REGRESSED),
            "fixed": folded.count(FIXED),
        }
        listed = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        lead = f"**{plural(len(folded), 'less used row')} folded** to fit the size limit"
        return f"{lead}{f' ({listed})' if listed else ''}. {self._tallies[section]}"
