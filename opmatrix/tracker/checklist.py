"""The Markdown of a block: the totals, a section of checkboxes for each kind of fault, and people's notes."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import PurePath

from msgspec.structs import replace

from opmatrix.model.faults import Fault, Kind
from opmatrix.model.matrix import Basis, Matrix
from opmatrix.model.rule import Cell
from opmatrix.model.snapshot import shipped_releases
from opmatrix.model.verdict import Support
from opmatrix.system.text import code_span, markdown_text, plural
from opmatrix.tracker.items import FIXED_NOW, GONE, UNKNOWN_NOW, UNTRACKED, Entry, Items, describe_place
from opmatrix.tracker.markers import begin_marker, end_marker, escape_markers
from opmatrix.tracker.notes import AFTER_SUMMARY, BOTTOM, TOP, Note, detail_line, end_of, heading_of, marked_line
from opmatrix.tracker.state import FAULT, FIXED, REGRESSED, Key, StateComment, checksum
from opmatrix.views.layout import inline_markdown
from opmatrix.views.summary import summary_context
from opmatrix.views.templating import render
from opmatrix.views.wording import (
    KIND_HEADINGS,
    KIND_MEANINGS,
    fault_words,
    listed,
    repro_command,
    short_operator,
    simplest_transforms,
    under,
)

DASH = " \N{EM DASH} "
_NAMES_IN_A_LIST = 8
_OF_USUAL_CALLS = (Kind.CRASH, Kind.NAN, Kind.FAILS, Kind.DECLARED, Kind.SLOW)
_NO_NOTE = Note()
_SECTIONS: dict[str, tuple[str, str]] = {
    **{kind: (KIND_HEADINGS[kind], KIND_MEANINGS[kind]) for kind in Kind},
    UNKNOWN_NOW: ("Unknown", "This run could not tell whether these work."),
    FIXED_NOW: ("Fixed", "These were listed here, and now pass or are exempt."),
    UNTRACKED: ("No longer tracked", "This run did not measure these. They stay for their notes."),
}
"""Each section's heading, and the sentence under it."""


def _public(basis: Basis) -> Basis:
    """The basis without local paths, which would be published, and would differ from one machine to the next."""
    is_shipped = set(basis.snapshots) <= set(shipped_releases())
    names = tuple(PurePath(file).name for file in basis.test_files)
    snapshots = basis.snapshots if is_shipped else ()
    return replace(basis, measured="", test_files=names, snapshots=snapshots, shipped=basis.shipped and is_shipped)


def summary_lines(matrix: Matrix, faults: Iterable[Fault]) -> list[str]:
    tasks = [fault for fault in faults if fault.kind is not Kind.BY_DESIGN]
    context = summary_context(replace(matrix, basis=_public(matrix.basis))) | {
        "notes": [],
        "faults": len(tasks),
        "fixed_later": sum(bool(fault.fixed_in) for fault in tasks),
        "polyfilled": sum(bool(fault.example.polyfills) for fault in tasks),
    }
    return escape_markers(render("issue.md.j2", context)).strip().split("\n")


def title_of(entry: Entry) -> tuple[str, str]:
    """An item's first operator, and the rest of its title with the condition."""
    if entry.fault is None:
        name, words = describe_place(entry.item.place)
        return name, words + (f", exempt: {markdown_text(entry.exemption)}" if entry.exemption else "")
    sentence = fault_words(entry.fault).sentence
    name = inline_markdown(sentence[0])
    return name, inline_markdown(sentence).removeprefix(name)


def _names(operators: Sequence[str], most: int = _NAMES_IN_A_LIST) -> str:
    return inline_markdown(listed([short_operator(name) for name in operators], most))


class Checklists:
    """The text of one block, at any length from that of its notes and wrong values to that of everything."""

    def __init__(
        self, name: str, matrix: Matrix, summary: list[str], faults: Iterable[Fault], items: Items, stored: StateComment
    ) -> None:
        self._name = name
        self._summary = summary
        self._basis = _public(matrix.basis)
        self._entries = items.entries
        self._stored = stored
        self._notes = items.notes
        self._item = cache(self._item_lines)
        unknown = [row.name for row in matrix.rows if _has_unknown_cell(row.cells.values())]
        self._totals = {
            Kind.BY_DESIGN: _by_design([fault for fault in faults if fault.kind is Kind.BY_DESIGN]),
            UNKNOWN_NOW: f"Unknown under some transform: {_names(unknown)}." if unknown else "",
        }
        filled = {entry.section for entry in self._entries.values()} | set(filter(self._totals.get, self._totals))
        self._sections = [section for section in _SECTIONS if section in filled]
        self._keep_notes_on_lost_sections()
        positions = {row.name: position for position, row in enumerate(matrix.rows)}
        foldable = {
            key: (entry.section not in _OF_USUAL_CALLS, positions.get(entry.item.place.operator, len(positions)))
            for key, entry in self._entries.items()
            if key not in self._notes and not (entry.fault and entry.fault.is_wrong_result)
        }
        self.foldable = sorted(foldable, key=foldable.__getitem__)
        """The items that nobody has touched and that are no wrong value: those of usual calls, most used first."""
        self.longest = len(self.foldable) + len(self._entries)

    def text(self, length: int, *, terse: bool = False, unposted: tuple[str, ...] = ()) -> str:
        """The block. Each step of `length` unfolds an item, or when all are shown, adds an item's error message.

        `terse` leaves out the calls and the commands too.
        """
        folded = set(self.foldable[length:])
        explained = set(list(self._entries)[: max(length - len(self.foldable), 0)])
        unmarked_lines = [line for line in self._summary if line]
        parts = [[begin_marker(self._name)], self._under(TOP), self._summary, self._under(AFTER_SUMMARY)]
        for section in self._sections:
            keys = [key for key, entry in self._entries.items() if entry.section == section]
            lines = [line for key in keys if key not in folded for line in self._item(key, terse, key in explained)]
            unmarked_lines.append(escape_markers(self._last_line(section, keys, folded.intersection(keys))))
            parts += [[self._heading(section)], [detail_line("", markdown_text(_SECTIONS[section][1]))]]
            parts += [self._under(heading_of(section)), lines[:-1] if lines[-1:] == [""] else lines]
            parts += [unmarked_lines[-1:], self._under(end_of(section))]
        stored = replace(self._stored, unmarked_lines=tuple(map(checksum, unmarked_lines)), unposted=unposted)
        parts += [[stored.text(folded=length < self.longest)], self._under(BOTTOM), [end_marker(self._name)]]
        return "\n\n".join("\n".join(part) for part in parts if part)

    def _keep_notes_on_lost_sections(self) -> None:
        """A note on a section that has no more items, or on a list of format 2, goes under the totals."""
        for key in [key for key in self._notes if key.transform and key not in self._entries]:
            if (section := key.transform) not in self._sections:
                note, kept = self._notes.pop(key), self._notes.setdefault(AFTER_SUMMARY, Note()).lines
                name = _SECTIONS[section][0] if section in _SECTIONS else "Known issues" if section == FAULT else ""
                label = f"On {name or code_span(section)}:"
                shown = note.emphasis.apply(label, "") if note.emphasis else label
                kept += [""] if kept else []
                kept += [f"{shown} {note.text}".rstrip(), *(["", *note.lines] if note.lines else [])]

    def _under(self, key: Key) -> list[str]:
        return self._notes.get(key, _NO_NOTE).lines

    def _heading(self, section: str) -> str:
        note = self._notes.get(heading_of(section), _NO_NOTE)
        return marked_line("###", heading_of(section), (_SECTIONS[section][0], ""), note.text, note.emphasis)

    def _item_lines(self, key: Key, terse: bool, explained: bool) -> list[str]:
        entry, note = self._entries[key], self._notes.get(key, _NO_NOTE)
        helps = fault_words(entry.fault).helps if entry.fault else ()
        remarks = [
            "**regressed**" if entry.item.state == REGRESSED and entry.section != Kind.BY_DESIGN else "",
            f"**ticked by hand, but {'it is still seen' if entry.fault else 'no run confirms it'}**"
            if note.ticked
            else "",
            *map(markdown_text, helps),
        ]
        name, title = title_of(entry)
        status = DASH + "; ".join(filter(None, remarks)) if any(remarks) else ""
        is_ticked = note.ticked or entry.item.state == FIXED
        bullet = "- [x]" if is_ticked else "-" if entry.section == Kind.BY_DESIGN else "- [ ]"
        details = self._details(entry.fault, explained) if entry.fault and not terse else []
        # A paragraph or HTML at the margin would swallow the next item.
        gap = [""] if note.reaches_the_margin else []
        line = marked_line(bullet, key, (name, title + status), note.text, note.emphasis)
        return [line, *(detail_line("  - ", detail) for detail in details), *note.lines, *gap]

    def _details(self, fault: Fault, explained: bool) -> list[str]:
        """The failing call with its message, the fault's other operators, and the command for its script."""
        words = fault_words(fault)
        call = code_span(words.call)
        quote = code_span if fault.example.effect is Kind.FAILS else markdown_text
        # The probe cuts only a message whose first sentence is far too long.
        message = "" if words.message.endswith("...") or (call and not explained) else quote(words.message)
        shared = inline_markdown(words.shared_by(_NAMES_IN_A_LIST))
        happens = ": ".join(filter(None, [call, message]))
        return list(filter(None, [happens, shared, code_span(repro_command(fault, self._basis))]))

    def _last_line(self, section: str, keys: Sequence[Key], folded: set[Key]) -> str:
        """The line that ends a section. It separates the last item's notes from notes on the whole section."""
        if not folded:
            return (
                self._totals.get(section) or f"<sub>{plural(len(keys), 'item' if section in GONE else 'fault')}</sub>"
            )
        regressed = sum(self._entries[key].item.state == REGRESSED for key in folded)
        operators = list(dict.fromkeys(self._entries[key].item.place.operator for key in keys if key in folded))
        return (
            f"**{len(folded):,} of {len(keys):,} folded** to fit the size limit"
            + (f", {regressed:,} of them regressed" if regressed else "")
            + f", in {_names(operators)}."
            + ("" if section in GONE else " `opmatrix report` lists them all.")
        )


def _has_unknown_cell(cells: Iterable[Cell]) -> bool:
    return any(cell.verdict.support is Support.UNKNOWN for cell in cells)


def _by_design(faults: Sequence[Fault]) -> str:
    """The operators that are No by design, each named once, by the simplest transforms under which they are."""
    transforms: dict[str, list[str]] = {}
    for found in (found for fault in faults for found in fault.occurrences):
        transforms.setdefault(found.operator, []).append(found.transform)
    operators: dict[tuple[str, ...], list[str]] = {}
    for operator, names in transforms.items():
        operators.setdefault(tuple(sorted(simplest_transforms(names))), []).append(operator)
    clauses = [f"{_names(names, 0)} {inline_markdown(under(where))}" for where, names in operators.items()]
    return f"Some or all calls of {'; '.join(clauses)}." if clauses else ""
