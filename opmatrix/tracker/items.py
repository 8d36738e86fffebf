"""The items of a block's lists: which there are, in what order, and what each says in its line of Markdown."""

import re
from collections.abc import Iterable, Sequence

from opmatrix.model.causes import Cause, Severity, describe_trigger
from opmatrix.model.faults import (
    Fault,
    Root,
    badness,
    builds_on,
    complexity,
    failures_behind,
    group_faults,
    occurrences_in,
    root_of,
)
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.rule import Cell
from opmatrix.model.verdict import Support
from opmatrix.system.text import code_span, first_few, markdown_text, one_line, plural
from opmatrix.tracker.notes import Note
from opmatrix.tracker.state import (
    BY_DESIGN,
    FAILING,
    FIXED,
    KNOWN_ISSUES,
    LISTED,
    REGRESSED,
    TICKED,
    Key,
    State,
    checksum,
)
from opmatrix.views.wording import CAUSE_WORDS, without_implied

_WRONG_NAMED = 30
DASH = " \N{EM DASH} "
_REASON_LENGTH = 160
_NAMES_IN_A_LIST = 5


def unlisted_faults(matrix: Matrix) -> dict[Key, Fault]:
    """What no checklist holds: failures at edge inputs, and wrong results in other columns or in traced calls."""
    listed = {
        (row.name, root)
        for row in matrix.rows
        for transform, cell in row.cells.items()
        for root in failures_behind(row, transform, cell)
    }
    faults = group_faults(
        found
        for found in occurrences_in(matrix)
        if found.failure.trigger
        or (found.failure.cause is Cause.WRONG_RESULT and (found.operator, root_of(found.failure)) not in listed)
    )
    # Notes in existing issues are attached to these ids, so the way in which they are made must not change.
    return {Key(KNOWN_ISSUES, checksum(" ".join(fault.root)).hex()): fault for fault in faults}


def group_transforms(row: Row, transforms: Iterable[str]) -> dict[str, list[str]]:
    """The transforms that get an item, each with the others that are listed under it.

    A No is listed under the first simpler transform that has its fault, unless it adds a fault of the same kind, such
    as a second kernel that falls back. Any other cell has no fault, and goes under a like cell that it builds on.
    """
    groups: dict[str, list[str]] = {}
    item_of: dict[tuple[Root, bool], str] = {}
    for transform in sorted(transforms, key=complexity):
        verdict = row.cells[transform].verdict
        if roots := list(failures_behind(row, transform, row.cells[transform])):
            shown = [(root, verdict.by_design) for root in roots if root[0] is roots[0][0]]
            item = item_of[shown[0]] if all(fault in item_of for fault in shown) else transform
            item_of = dict.fromkeys(shown, item) | item_of
        else:
            alike = (name for name in groups if row.cells[name].verdict.support is verdict.support)
            item = next((name for name in alike if builds_on(transform, name)), transform)
        groups.setdefault(item, []).append(transform)
    return {item: members[1:] for item, members in groups.items()}


class Items:
    def __init__(self, matrix: Matrix, state: State, faults: dict[Key, Fault]) -> None:
        self._state = state
        self._faults = faults
        self._rows = {row.name: row for row in matrix.rows}
        self._positions = {name: position for position, name in enumerate(self._rows)}
        self._blocks: dict[Key, list[str]] = {}
        """The cells that get an item, each with the other transforms that its failure blocks."""
        self._listed_under: dict[Key, str] = {}
        for row in matrix.rows:
            listed = [name for name in matrix.transforms if state.item_state(Key(name, row.name)) in LISTED]
            for simplest, blocked in group_transforms(row, listed).items():
                self._blocks[Key(simplest, row.name)] = blocked
                self._listed_under.update({Key(name, row.name): simplest for name in blocked})
        self.keys = sorted([*self._blocks, *faults], key=self.order)

    def order(self, key: Key) -> tuple[tuple[int, bool], tuple[int, str]]:
        """The order of faults: worst first, and then the most used."""
        return self._rank(key), self.by_usage(key)

    def by_usage(self, key: Key) -> tuple[int, str]:
        operator = self._faults[key].operators[0] if key in self._faults else key.operator
        return self._positions.get(operator, len(self._positions)), key.operator

    def _rank(self, key: Key) -> tuple[int, bool]:
        if key in self._faults:
            return self._faults[key].rank
        if key not in self._blocks:  # It is listed only for its notes.
            return badness(Cause.PASSED), False
        cell = self._rows[key.operator].cells[key.transform]
        return badness(cell.verdict.cause), cell.verdict.severity is Severity.DTYPE

    def is_wrong(self, key: Key) -> bool:
        return self._rank(key)[0] == badness(Cause.WRONG_RESULT)

    def bullet(self, key: Key, note: Note) -> str:
        """The start of an item's line. What is by design or listed elsewhere is no task, and so has no checkbox."""
        item_state = self._state.item_state(key)
        if note.ticked_by_hand:
            return "- [x]"
        if item_state == BY_DESIGN or key in self._listed_under:
            return "-"
        return "- [x]" if item_state in TICKED else "- [ ]"

    def name(self, key: Key, note: Note) -> str:
        if key in self._faults:
            return code_span(self._faults[key].example.operator)
        return code_span(note.subject or key.operator)

    def describe(self, key: Key, note: Note, terse: bool) -> str:
        item_state = self._state.item_state(key)
        if key in self._faults:
            flag = "**ticked by hand, but it is still seen**; " if note.ticked_by_hand else ""
            return flag + issue_reason(self._faults[key], terse=terse)
        if key.transform == KNOWN_ISSUES:
            return "no longer seen" if item_state == FIXED else "not tried in this run"
        cell = self._rows[key.operator].cells.get(key.transform) if key.operator in self._rows else None
        if cell is None:
            return "no longer tracked"
        support, why = cell.verdict.support, cell_reason(cell, terse=terse)
        others = ", ".join(self._also(Key(name, key.operator), item_state) for name in self._blocks.get(key, ()))
        if support is Support.YES:
            why = why or ("fixed" if item_state == FIXED else "works")
        if key in self._listed_under:
            why = (f"{why}; " if support else "") + f"listed under {code_span(self._listed_under[key])}"
        parts = [
            f"**ticked by hand, but the evidence says {support.label}**" if note.ticked_by_hand else "",
            "**regressed**" if item_state.lower() == REGRESSED else "",
            "Unknown now" if support is Support.UNKNOWN and not note.ticked_by_hand else "",
            "by design" if item_state == BY_DESIGN else "",
            why,
            f"also {'blocks' if support is Support.NO else 'under'} {others}" if others and not terse else "",
        ]
        return "; ".join(filter(None, parts))

    def _also(self, key: Key, state_of_item: str) -> str:
        regressed = self._state.item_state(key).lower() == REGRESSED != state_of_item.lower()
        return code_span(key.transform) + (" (**regressed**)" if regressed else "")

    def warning(self) -> str:
        """The line above the lists, which names what is silently wrong."""
        wrong = list(filter(self.is_wrong, self.keys))
        operators = list(dict.fromkeys(key.operator for key in wrong if key not in self._faults))
        issues = [self._faults[key] for key in wrong if key in self._faults]
        affected = list(dict.fromkeys(operator for fault in issues for operator in fault.operators))
        parts = [
            f"**Silently wrong:** {names(operators, _WRONG_NAMED)}." if operators else "",
            f"**Wrong results among the known issues below:** {names(affected, _WRONG_NAMED)}." if affected else "",
        ]
        return " ".join(filter(None, parts))

    def tally(self, transform: str) -> str:
        if transform == KNOWN_ISSUES:
            affected = {operator for fault in self._faults.values() for operator in fault.operators}
            return f"Known issues: {plural(len(self._faults), 'cause')} in {plural(len(affected), 'operator')}."
        item_states = {name: self._state.item_state(Key(transform, name)) for name in self._rows}
        failing = [name for name, item_state in item_states.items() if item_state in FAILING]
        elsewhere = sum(Key(transform, name) in self._listed_under for name in failing)
        named = {
            "By design": [name for name, item_state in item_states.items() if item_state == BY_DESIGN],
            "Unknown": [name for name, item_state in item_states.items() if item_state.isupper()],
        }
        tally = f"Open under {code_span(transform)}: {len(failing):,} of {plural(len(self._rows), 'operator')}"
        tally += f" ({elsewhere:,} listed under a simpler transform)." if elsewhere else "."
        return " ".join([tally, *(f"{label}: {names(found)}." for label, found in named.items() if found)])


def names(values: Sequence[str], most: int = _NAMES_IN_A_LIST) -> str:
    return first_few(values, most, code_span)


def triggers(codes: Iterable[str], most: int = 3) -> str:
    return markdown_text(first_few([describe_trigger(code) for code in codes], most))


def cell_reason(cell: Cell, *, terse: bool = False) -> str:
    verdict = cell.verdict
    if verdict.support is Support.YES:
        return "" if not verdict.exempt else "exempt" if terse else f"exempt: {markdown_text(_shorten(verdict.detail))}"
    if terse:
        return _cause(verdict.cause) if verdict.cause is Cause.WRONG_RESULT else ""
    head = _cause(verdict.cause) + (" (some arguments)" if verdict.partial else "")
    kernels = names(verdict.kernels)
    if kernels and verdict.cause is Cause.FALLBACK:
        return f"{head}: {kernels}"
    if failure := cell.failure:
        # An error explains itself; a wrong result means little without its call.
        detail = code_span(_shorten(failure.message if failure.cause is Cause.RAISES else verdict.detail))
    else:
        detail = markdown_text(_shorten(verdict.detail))
    return head + (f": {detail}" if detail else "") + (f" ({kernels})" if kernels else "")


def issue_reason(fault: Fault, *, terse: bool = False) -> str:
    """What follows the name of the example's operator."""
    example = fault.example
    when = f" with {triggers(fault.triggers, 1 if terse else 3)}" if fault.triggers else ""
    text = f"{_cause(fault.cause)} under {names(without_implied(fault.transforms), 1 if terse else 3)}{when}"
    if not terse:
        failure = example.failure
        detail = f"{failure.call}: {failure.message}" if fault.cause is Cause.WRONG_RESULT else failure.message
        text += f": {code_span(_shorten(detail))}"
    others = [operator for operator in fault.operators if operator != example.operator]
    return text + (f"; also in {names(others, 1 if terse else _NAMES_IN_A_LIST)}" if others else "")


def _cause(cause: Cause) -> str:
    label = CAUSE_WORDS[cause].label
    return f"**{label}**" if cause is Cause.WRONG_RESULT else label


def _shorten(text: str) -> str:
    text = one_line(text)
    return text if len(text) <= _REASON_LENGTH else re.sub(r"\s+\S{0,30}$", "", text[:_REASON_LENGTH]) + "..."
