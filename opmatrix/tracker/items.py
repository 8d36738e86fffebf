"""The items of a block, one for each fault, and how they and their notes carry over from one run to the next.

An item is known by its fault's root, and remembers one place where the fault showed: an operator, a transform and any
edge input. When the fault has gone, that place says why. If it fails in another way now, that fault takes the item
over, with its notes. If it passes, the item is fixed. So a box is never ticked for a call that still fails.
"""

from collections.abc import Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.causes import describe_trigger
from opmatrix.model.faults import Fault, Kind, Occurrence, all_faults
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support
from opmatrix.system.text import code_span, markdown_text
from opmatrix.tracker.notes import Note, Notes, claim_items, trimmed
from opmatrix.tracker.state import FIXED, OPEN, REGRESSED, UNRECOGNISED, Item, Key, Place, item_key
from opmatrix.views.wording import func_name, short_operator

FIXED_NOW, UNKNOWN_NOW, UNTRACKED = GONE = ("fixed", "unknown", "untracked")
"""The sections of the items whose fault is not in the matrix. Any other item is in the section of its `Kind`."""


class Entry(Struct, frozen=True):
    """An item as it stands in this run."""

    item: Item
    section: str
    fault: Fault | None = None
    exemption: str = ""
    """The reason, if it passes only by an exemption."""


def faults_by_key(matrix: Matrix) -> dict[Key, Fault]:
    # Notes in existing issues are attached to these keys, so the way in which they are made must not change.
    return {
        item_key(*fault.root, *(["by design"] if fault.kind is Kind.BY_DESIGN else [])): fault
        for fault in all_faults(matrix)
    }


def place_of(found: Occurrence) -> Place:
    return Place(found.operator, found.transform, found.failure.trigger)


def describe_place(place: Place) -> tuple[str, str]:
    """The operator, and the words that follow it, such as " under `vmap` with autocast"."""
    words = ""
    if place.transform:
        no_loop = " without a loop" if transform_named(place.transform).forbids_fallback else ""
        edge = f" with {markdown_text(describe_trigger(place.trigger))}" if place.trigger else ""
        words = f" under {code_span(func_name(place.transform))}{no_loop}{edge}"
    return code_span(short_operator(place.operator)), words


class Items:
    """The items of this run, in their order, with people's notes on them."""

    def __init__(
        self,
        before: Mapping[Key, Item],
        notes: Notes,
        matrix: Matrix,
        faults: Mapping[Key, Fault],
        regressed: Collection[Place],
    ) -> None:
        """`regressed` are the places that have got worse since the last run."""
        at: dict[Place, Key] = {}
        for key, fault in faults.items():
            for found in fault.occurrences:
                at.setdefault(place_of(found), key)
        heirs = {key: key if key in faults else at.get(item.place, key) for key, item in before.items()}
        self.was: dict[Key, set[str]] = {}
        """The states in which the last run left each item, and those that it has taken over."""
        for key, heir in heirs.items():
            self.was.setdefault(heir, set()).add(before[key].state)

        self.entries: dict[Key, Entry] = {}
        for key, fault in faults.items():
            came_back = key in before and before[key].state == FIXED
            # A listed fault that only spreads to one more place has not regressed in the operators of its title.
            shown = [fault.example] if self.was.get(key, {FIXED}) != {FIXED} else fault.occurrences
            is_worse = came_back or any(place_of(found) in regressed for found in shown)
            state = REGRESSED if is_worse or REGRESSED in self.was.get(key, ()) else OPEN
            self.entries[key] = Entry(Item(state, place_of(fault.example)), fault.kind, fault)
        rows = {row.name: row for row in matrix.rows}
        positions = {name: position for position, name in enumerate(rows)}
        gone = [key for key, heir in heirs.items() if heir not in faults]
        for key in sorted(gone, key=lambda key: (positions.get(before[key].place.operator, len(rows)), key)):
            self.entries[key] = _without_fault(before[key], rows.get(before[key].place.operator))

        self.notes = self._carried_over(notes, before, heirs)
        # What is by design or no longer tracked is no task, and has a line only for its notes.
        for key, entry in list(self.entries.items()):
            if entry.section in (Kind.BY_DESIGN, UNTRACKED) and key not in self.notes:
                del self.entries[key]

    def _carried_over(self, notes: Notes, before: Mapping[Key, Item], heirs: Mapping[Key, Key]) -> Notes:
        with_a_line = set(notes)
        for key in before.keys() & notes.keys():
            notes[key].ticked &= before[key].state != FIXED  # That tick is the last run's.
        notes = trimmed(notes)
        moving = [key for key in notes if heirs.get(key, key) != key]
        for key in moving:
            heir, note = heirs[key], notes.pop(key)
            fault = self.entries[heir].fault
            is_only_note = heir not in notes and sum(heirs[other] == heir for other in moving) == 1
            if is_only_note and fault and len(fault.operators) == 1:
                notes[heir] = note
            else:
                notes.setdefault(heir, Note()).adopt(note, describe_place(before[key].place))
        tasks = [key for key, entry in self.entries.items() if entry.section not in (Kind.BY_DESIGN, UNTRACKED)]
        tasks.sort(key=with_a_line.__contains__)  # An item that was folded is the likeliest to be claimed.
        notes = self._without_confirmed_ticks(notes)
        return self._without_confirmed_ticks(
            claim_items(notes, lambda name: (key for key in tasks if name in self._names(key)))
        )

    def _without_confirmed_ticks(self, notes: Notes) -> Notes:
        for key in self.entries.keys() & notes.keys():
            notes[key].ticked &= self.entries[key].item.state != FIXED
        return trimmed(notes)

    def _names(self, key: Key) -> list[str]:
        entry = self.entries[key]
        operators = entry.fault.operators if entry.fault else [entry.item.place.operator]
        return [*operators, *map(short_operator, operators)]


def _without_fault(item: Item, row: Row | None) -> Entry:
    support = _support_at(item.place, row) if row else None
    if row and support is Support.YES:
        cell = row.cells.get(item.place.transform)
        exemption = cell.exemption.reason if cell and cell.exemption and cell.verdict.exempt else ""
        return Entry(replace(item, state=FIXED), FIXED_NOW, None, exemption)
    if support is Support.UNKNOWN:
        return Entry(replace(item, state=REGRESSED if item.state == FIXED else item.state), UNKNOWN_NOW)
    return Entry(item, UNTRACKED)


def _support_at(place: Place, row: Row) -> Support | None:
    """What this run says of a place where no fault is listed, or None if it did not look there."""
    if place.trigger == UNRECOGNISED:
        return Support.UNKNOWN
    if not place.transform:  # A block of format 2 kept only the operator of a known issue.
        return Support.YES if any(cell.measurement and cell.measurement.edges for cell in row.cells.values()) else None
    cell = row.cells.get(place.transform) or row.other_cells.get(place.transform)
    if cell is None:
        return Support.YES if place.transform in row.right_columns else None
    if place.trigger and not (cell.measurement and cell.measurement.edges):
        return None
    # A No can hide a known issue, so it does not show that the issue is fixed.
    return Support.UNKNOWN if cell.verdict.support is Support.NO else cell.verdict.support
