"""A diff as release notes: corrected results first."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.analysis.diff import Change, Diff, OneSided, Side
from opmatrix.model.causes import Cause
from opmatrix.model.faults import badness, complexity
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support, describe_verdict
from opmatrix.system.text import percent, plural
from opmatrix.views.page import Bullets, Code, Column, Item, Page, Section, Table, Text, lines
from opmatrix.views.wording import CAUSE_WORDS, code_list, without_implied

_OPERATORS_IN_A_NOTE = 12
_CORRECTED, _REGRESSED, _WORKS, _FASTER, _FOUND, _OTHER, _ACCEPTED = _TITLES = (
    "Corrected results",
    "Regressions",
    "Now supported",
    "No longer through the slow fallback",
    "Newly found, and no regression",
    "Other changes",
    "Regressions that the baseline accepts",
)
_INTRODUCTIONS = {
    _CORRECTED: "These gave a wrong answer and no error.",
    _FOUND: "The earlier side did not look here: the variant is new, or its probe was less strict or did not decide.",
}


class _Note(Struct, frozen=True):
    """One bullet: the same change to one fault, in however many operators and columns."""

    title: str
    cause: Cause
    root: str
    """The operator stands in for the root where no run has failed, as for a timeout or a declared No."""
    what: str = ""
    at_edges: bool = False


class _Place(Struct, frozen=True):
    change: Change
    example: str
    trigger: str = ""


def diff_page(diff: Diff) -> Page:
    groups: dict[_Note, list[_Place]] = {}
    kinds = {_WORKS: diff.fixed, _REGRESSED: diff.regressed, _OTHER: diff.changed, _ACCEPTED: diff.accepted}
    for title, changes in kinds.items():
        for change in _without_fast_repeats(changes):
            for note, place in _notes(change, _FOUND if change.newly_found else title):
                groups.setdefault(note, []).append(place)
    notes = sorted(groups, key=lambda note: badness(note.cause))
    sections = [
        Section(title, [lines(_INTRODUCTIONS.get(title, "")), Bullets(items, cut=True)])
        for title in _TITLES
        if (items := [_item(note, groups[note]) for note in notes if note.title == title])
    ]
    differs = bool(groups or diff.added or diff.removed)
    return Page(
        f"What changed from {_name(diff.before, diff.after)} to {_name(diff.after, diff.before)}",
        [
            lines(f"Before: {_describe(diff.before)}", f"After: {_describe(diff.after)}", _outcome(diff)),
            *sections,
            Section("Added", [Bullets([_one_sided(operator) for operator in diff.added], cut=True)]),
            Section("Removed", [Bullets([Code(operator.operator) for operator in diff.removed], cut=True)]),
            Section("By transform", [_shifts(diff)]) if differs else lines("No differences."),
        ],
    )


def _name(side: Side, other: Side) -> str:
    if side.torch != other.torch:
        return f"torch {side.torch.partition('+')[0]}"
    return side.device if side.device != other.device else side.source


def _describe(side: Side) -> str:
    dtype = f" in {side.dtype}" if side.dtype and side.evidence != "declared" else ""
    polyfill = " with opmatrix.polyfill()" if side.polyfill else ""
    return f"{side.source} (torch {side.torch} on {side.device}{dtype}{polyfill}, evidence: {side.evidence})"


def _outcome(diff: Diff) -> str:
    found = sum(change.newly_found for change in diff.changed)
    counts = {
        "fixed": len(diff.fixed),
        "regressed": len(diff.regressed),
        "accepted": len(diff.accepted),
        "newly found": found,
        "otherwise changed": len(diff.changed) - found,
    }
    listed = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)
    return f"Compared {plural(diff.compared, 'operator')}." + (f" Cells: {listed}." if listed else "")


def _without_fast_repeats(changes: Sequence[Change]) -> list[Change]:
    """Leave out the change of a `fast_` cell if its plain cell has changed in the same way."""
    causes = {(change.operator, change.transform): change.after.cause for change in changes}
    return [
        change
        for change in changes
        if not (transform := transform_named(change.transform)).forbids_fallback
        or causes.get((change.operator, transform.runner)) is not change.after.cause
    ]


def _notes(change: Change, title: str) -> Iterator[tuple[_Note, _Place]]:
    """A note on the cell itself if it moved, and one on each known issue that came or went."""
    before, after, root = change.before, change.after, change.root or change.operator
    if (before.support, before.cause, before.partial) != (after.support, after.cause, after.partial):
        if title == _WORKS:
            yield _Note(_title_of_fix(before.cause), before.cause, root), _Place(change, f"Was: {before.detail}")
        else:
            was, now = (describe_verdict(replace(verdict, conditions=(), issues=())) for verdict in (before, after))
            what = f"from {was} to {now}" + (", in a new variant" if change.new_variant else "")
            yield _Note(title, after.cause, root, what), _Place(change, f"Now: {after.detail}")
    for issue in change.new_issues:
        what = CAUSE_WORDS[issue.cause].meaning
        note = _Note(_FOUND if title == _WORKS else title, issue.cause, issue.root or change.operator, what, True)
        yield note, _Place(change, f"Now: {issue.detail}", issue.trigger)
    for issue in change.fixed_issues:
        note = _Note(_title_of_fix(issue.cause), issue.cause, issue.root or change.operator, at_edges=True)
        yield note, _Place(change, f"Was: {issue.detail}", issue.trigger)


def _title_of_fix(cause: Cause) -> str:
    return {Cause.WRONG_RESULT: _CORRECTED, Cause.FALLBACK: _FASTER}.get(cause, _WORKS)


def _item(note: _Note, places: Sequence[_Place]) -> Item:
    operators = list(dict.fromkeys(place.change.operator for place in places))
    transforms = sorted(dict.fromkeys(place.change.transform for place in places), key=complexity)
    inputs = f"with {' or '.join(dict.fromkeys(place.trigger for place in places))}" if note.at_edges else ""
    what = " ".join(filter(None, [note.what, inputs]))
    under = f" under {', '.join(without_implied(transforms))}"
    text = (*code_list(operators, _OPERATORS_IN_A_NOTE), under, f": {what}." if what else ".")
    return Item(text, [places[0].example])


def _one_sided(operator: OneSided) -> Text:
    return Code(operator.operator), f": {_verdicts(operator.cells)}."


def _verdicts(cells: Mapping[str, Support]) -> str:
    lacking = {support: [name for name in cells if cells[name] is support] for support in (Support.NO, Support.UNKNOWN)}
    listed = (
        f"{support.label} under {', '.join(without_implied(names))}" for support, names in lacking.items() if names
    )
    return "; ".join(listed) or "Yes throughout"


def _shifts(diff: Diff) -> Table:
    numbers = [Column(name, "number") for name in ("fixed", "regressed", "Yes usage before", "Yes usage after")]
    rows: list[list[Text | int]] = [
        [name, shift.fixed, shift.regressed, percent(shift.yes_usage_before), percent(shift.yes_usage_after)]
        for name, shift in diff.summary.items()
    ]
    return Table([Column("transform", "code"), *numbers], rows, whole=True)
