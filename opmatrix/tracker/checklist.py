"""Laying out a block: the summary, then a checklist for each transform, with people's notes in their places."""

import re
from functools import cached_property
from itertools import accumulate, takewhile
from pathlib import PurePath

from msgspec.structs import replace

from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Matrix
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import NAMES, transform_named
from opmatrix.model.verdict import Source, Support
from opmatrix.system.text import code_span, first_few, markdown_text, one_line, plural
from opmatrix.tracker.markers import begin_marker, defuse, end_marker
from opmatrix.tracker.marks import marked_line
from opmatrix.tracker.notes import AFTER_SUMMARY, BOTTOM, TOP, Note, Notes, end_of, heading_of, is_item
from opmatrix.tracker.state import FAILING, FIXED, LISTED, REGRESSED, TICKED, Key, Memory, checksum
from opmatrix.views.templating import render
from opmatrix.views.wording import describe_basis, describe_selection

_REASON_LENGTH = 160
_NAMES_IN_A_LIST = 5
_NO_NOTE = Note()


def summary_lines(matrix: Matrix) -> list[str]:
    # Where the files lay is nobody else's business, and would differ from one machine to the next.
    basis = replace(
        matrix.basis, measured="", test_files=tuple(PurePath(file).name for file in matrix.basis.test_files)
    )
    context = {
        "rests_on": describe_basis(basis),
        "selection": describe_selection(matrix),
        "transforms": [transform_named(name) for name in matrix.transforms],
        "summary": matrix.summary(),
        "notes": [],
    }
    return defuse(render("issue.md.j2", context)).strip().split("\n")


def reason(cell: Cell) -> str:
    """Why a cell is what it is, as one short line of Markdown."""
    verdict = cell.verdict
    if verdict.support is Support.YES:
        return f"exempt: {markdown_text(_shorten(verdict.detail))}" if verdict.exempt else ""
    cause = "**wrong result**" if verdict.cause is Cause.WRONG_RESULT else verdict.cause.value.replace("_", " ")
    head = cause + (" (partial)" if verdict.partial else "")
    kernels = first_few(verdict.kernels, _NAMES_IN_A_LIST, code_span)
    if kernels and verdict.cause is Cause.FALLBACK:
        return f"{head}: {kernels}"
    if verdict.source is Source.MEASURED and cell.measurement and (failure := cell.measurement.failure):
        # An error explains itself; a wrong result means little without its call.
        detail = code_span(_shorten(failure.message if failure.cause is Cause.RAISES else verdict.detail))
    else:
        detail = markdown_text(_shorten(verdict.detail))
    return head + (f": {detail}" if detail else "") + (f" ({kernels})" if kernels else "")


def _shorten(text: str) -> str:
    text = one_line(text)
    return text if len(text) <= _REASON_LENGTH else re.sub(r"\s+\S{0,30}$", "", text[:_REASON_LENGTH]) + "..."


class Checklists:
    """The text of one block, with any number of its generated rows folded away."""

    def __init__(self, name: str, matrix: Matrix, summary: list[str], memory: Memory, notes: Notes) -> None:
        self._name = name
        self._matrix = matrix
        self._summary = summary
        self._memory = memory
        self._state = memory.state
        self._notes = notes
        self._rows = {row.name: row for row in matrix.rows}
        self._items: dict[tuple[Key, bool], list[str]] = {}
        dropped = [key.transform for key in notes if key.transform and key.transform not in matrix.transforms]
        self._transforms = list(dict.fromkeys([*matrix.transforms, *dropped]))
        standings = self._state.standings
        self.foldable = [
            key
            for row in matrix.rows
            for transform in matrix.transforms
            if standings[transform][row.name] in LISTED and (key := Key(transform, row.name)) not in notes
        ]
        """The rows that nobody has touched, most used first."""

    def text(self, shown: int, *, terse: bool = False) -> str:
        """The block with the first `shown` foldable rows. `terse` leaves out the reasons too."""
        listed: dict[str, set[str]] = {transform: set() for transform in self._transforms}
        for key in (*self.foldable[:shown], *filter(is_item, self._notes)):
            listed[key.transform].add(key.operator)
        folded: dict[str, list[str]] = {transform: [] for transform in self._transforms}
        for key in self.foldable[shown:]:
            folded[key.transform].append(self._state.standings[key.transform][key.operator])
        fixed_lines = [line for line in self._summary if line]
        parts = [[begin_marker(self._name)], self._under(TOP), self._summary, self._under(AFTER_SUMMARY)]
        for transform in self._transforms:
            names = sorted(listed[transform], key=lambda name: (self._ranks.get(name, len(self._ranks)), name))
            items = [line for name in names for line in self._item(Key(transform, name), terse)]
            fixed_lines.append(defuse(self._last_line(transform, folded[transform])))
            parts += [[self._heading(transform)], self._under(heading_of(transform))]
            parts += [items[:-1] if items[-1:] == [""] else items, fixed_lines[-1:], self._under(end_of(transform))]
        memory = self._memory._replace(fixed_lines=tuple(map(checksum, fixed_lines)))
        parts += [[memory.comment(folded=shown < len(self.foldable))], self._under(BOTTOM), [end_marker(self._name)]]
        return "\n\n".join("\n".join(part) for part in parts if part)

    def rows_within(self, room: int) -> int:
        """How many foldable rows would fill `room` characters by themselves. The rest need never be worded."""
        lengths = accumulate(len(self._item(key, False)[0]) for key in self.foldable)
        return sum(1 for _ in takewhile(lambda length: length <= room, lengths))

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {name: rank for rank, name in enumerate(self._rows)}

    def _under(self, key: Key) -> list[str]:
        return self._notes.get(key, _NO_NOTE).lines

    def _heading(self, transform: str) -> str:
        title = code_span(transform)
        if transform in NAMES:
            title += f" ({markdown_text(transform_named(transform).meaning)})"
        return marked_line("###", transform, title, self._notes.get(heading_of(transform), _NO_NOTE).text)

    def _item(self, key: Key, terse: bool) -> list[str]:
        if (key, terse) not in self._items:
            note = self._notes.get(key, _NO_NOTE)
            standing = self._state.standing(*key)
            box = "- [x]" if note.ticked_by_hand or standing in TICKED else "- [ ]"
            status = self._status(key, standing, note, terse)
            text = code_span(key.operator) + (f" \N{EM DASH} {status}" if status else "")
            text += " \N{MIDDLE DOT}" if note.text else ""
            # A paragraph or HTML at the margin would swallow the next item.
            gap = [""] if note.lines and not all(line[:1].isspace() for line in note.lines if line) else []
            self._items[key, terse] = [marked_line(box, key.transform, text, note.text), *note.lines, *gap]
        return self._items[key, terse]

    def _status(self, key: Key, standing: str, note: Note, terse: bool) -> str:
        row = self._rows.get(key.operator)
        cell = row.cells.get(key.transform) if row else None
        if cell is None:
            return "no longer tracked"
        support, why = cell.verdict.support, "" if terse else reason(cell)
        if support is Support.YES:
            return why or ("exempt" if cell.verdict.exempt else "fixed" if standing == FIXED else "works")
        flags = [
            f"**ticked by hand, but the evidence says {support.label}**" if note.ticked_by_hand else "",
            "**regressed**" if standing == REGRESSED else "",
            "Unknown now" if support is Support.UNKNOWN and not note.ticked_by_hand else "",
        ]
        return "; ".join(filter(None, [*flags, why]))

    def _last_line(self, transform: str, folded: list[str]) -> str:
        """Every checklist has one, since it parts the last item's notes from those on the whole list."""
        if transform not in self._tallies:
            return f"{code_span(transform)} is no longer tracked, and stays for its notes."
        if not folded:
            return self._tallies[transform]
        counts = {
            "open": sum(standing in FAILING for standing in folded),
            "of them regressed": folded.count(REGRESSED),
            "fixed": folded.count(FIXED),
        }
        listed = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        lead = f"**{plural(len(folded), 'less used row')} folded** to fit the size limit"
        return f"{lead}{f' ({listed})' if listed else ''}. {self._tallies[transform]}"

    @cached_property
    def _tallies(self) -> dict[str, str]:
        return {transform: self._tally(transform) for transform in self._matrix.transforms}

    def _tally(self, transform: str) -> str:
        standings = self._state.standings[transform]
        failing = [name for name in self._rows if standings[name] in FAILING]
        named = {
            "Silently wrong": [
                name for name in failing if self._rows[name].cells[transform].verdict.cause is Cause.WRONG_RESULT
            ],
            "Unknown": [name for name in self._rows if standings[name].isupper()],
        }
        tally = f"Open under {code_span(transform)}: {len(failing):,} of {plural(len(self._rows), 'operator')}."
        lists = [
            f"{label}: {first_few(names, _NAMES_IN_A_LIST, code_span)}." for label, names in named.items() if names
        ]
        return " ".join([tally, *lists])
