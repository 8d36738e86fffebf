"""A diff as release notes: a line for each fault that came or went, regressions first."""

import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.analysis.diff import Change, Diff, OneSided, Side
from opmatrix.analysis.regressions import ChangeKind
from opmatrix.model.causes import Cause, Scope
from opmatrix.model.faults import Fault, Kind, Occurrence, group_faults
from opmatrix.model.records import Failure
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import KnownIssue, Source, Support, Verdict
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import plural
from opmatrix.views.layout import page_text
from opmatrix.views.page import Bullets, NestedBullet, Page, Section, Text, lines
from opmatrix.views.wording import (
    AUTOGRAD_TOO,
    CAUSE_WORDS,
    FaultWords,
    Phrase,
    fault_words,
    listed,
    short_operator,
    simplest_transforms,
    under,
)

_LINES_AS_TEXT = 100
_OPERATORS_IN_A_NOTE = 6
_WORDS_OF_AN_ERROR = 8


class _Heading(Struct, frozen=True):
    title: str
    counted: tuple[str, str]
    """How the opening sentence counts one of its notes, and several."""
    introduction: str = ""
    is_fix: bool = False


_REGRESSED, _CORRECTED, _WORKS, _FASTER, _STILL, _FOUND, _OTHER, _ACCEPTED = _HEADINGS = (
    _Heading("Regressions", ("regression", "regressions")),
    _Heading("Corrected results", ("corrected result", "corrected results"), is_fix=True),
    _Heading("Now working", ("fixed error", "fixed errors"), is_fix=True),
    _Heading("Faster under vmap", ("fallback removed", "fallbacks removed"), is_fix=True),
    _Heading("Still failing, in another way", ("changed failure", "changed failures")),
    _Heading(
        "Newly found, and no regression",
        ("newly found fault", "newly found faults"),
        "These calls failed before too, or did not exist, or were not tried.",
    ),
    _Heading("Other changes", ("other change", "other changes")),
    _Heading("Regressions that the baseline accepts", ("accepted regression", "accepted regressions")),
)


class _Note(Struct, frozen=True):
    """What happened to one fault, in however many operators and columns."""

    text: Phrase
    example: str = ""
    faults: int = 1
    """The kernels that no longer fall back share a note."""


class _Moves(Struct):
    """The changes that go under one heading."""

    failures: list[Occurrence] = []
    """The failures that came, or under a heading of fixes those that went."""
    verdicts: list[Change] = []
    """The changes that no failure explains, such as a time-out."""


def diff_page(diff: Diff) -> Page:
    notes = _notes(diff)
    totals = {heading: sum(note.faults for note in found) for heading, found in notes.items()}
    counts = [f"{total:,} {heading.counted[total > 1]}" for heading, total in totals.items() if total]
    differs = counts or diff.added or diff.removed
    outcome = f"{plural(diff.compared, 'operator')} compared" + (f": {', '.join(counts)}." if counts else ".")
    sections = [
        Section(heading.title, [lines(heading.introduction), Bullets([_item(note, heading) for note in found], True)])
        for heading, found in notes.items()
        if found
    ]
    removed = [short_operator(operator.operator) for operator in diff.removed]
    return Page(
        f"What changed from {_name(diff.before, diff.after)} to {_name(diff.after, diff.before)}",
        [
            lines(f"From {_describe(diff.before)} to {_describe(diff.after)}.", outcome),
            *sections,
            Section("New operators", [Bullets([_added(operator) for operator in diff.added], cut=True)]),
            Section("Removed operators", [Bullets([listed(removed)] if removed else [])]),
            lines("" if differs else "No differences."),
        ],
    )


def fitting_limit(page: Page, terminal: Terminal) -> int:
    """The most notes under each heading with which the text is short enough to be read through."""
    limits = range(_LINES_AS_TEXT // 2, 0, -1)
    return next((limit for limit in limits if page_text(page, terminal, limit).count("\n") <= _LINES_AS_TEXT), 1)


def regressions(diff: Diff) -> str:
    """Such as `2 regressions, in 11 cells`."""
    return f"{plural(len(_notes(diff)[_REGRESSED]), 'regression')}, in {plural(len(diff.regressed), 'cell')}"


def _name(side: Side, other: Side) -> str:
    if side.torch != other.torch:
        return f"torch {side.torch.partition('+')[0]}"
    return side.device if side.device != other.device else side.source


def _describe(side: Side) -> str:
    release = side.torch.partition("+")[0]
    facts = [
        "" if side.source == release else side.source,
        side.device,
        "as declared" if side.evidence == "declared" else side.dtype,
        "with opmatrix.polyfill()" if side.polyfill else "",
    ]
    return f"torch {release} ({', '.join(filter(None, facts))})"


def _notes(diff: Diff) -> dict[_Heading, list[_Note]]:
    moves = {heading: _Moves() for heading in _HEADINGS}
    changes = [(change, _ACCEPTED) for change in diff.accepted]
    changes += [(change, _REGRESSED) for change in (*diff.regressed, *diff.fixed, *diff.changed)]
    for change, if_regressed in sorted(changes, key=lambda pair: -pair[0].usage):
        for heading, failing in _moves_in(change, if_regressed):
            if failing:
                moves[heading].failures.append(_occurrence(change, failing))
            else:
                moves[heading].verdicts.append(change)
    regressed = {(found.operator, found.failure.root) for found in moves[_REGRESSED].failures}
    moves[_FOUND].failures = [
        one for one in moves[_FOUND].failures if (one.operator, one.failure.root) not in regressed
    ]
    unmended = {place for change, _ in changes for place in _failing_otherwise(change)}
    return {
        heading: [
            *(_fault_note(fault, heading, unmended) for fault in _faults(found.failures, heading)),
            *_verdict_notes(found.verdicts),
        ]
        for heading, found in moves.items()
    }


def _failing_otherwise(change: Change) -> list[tuple[str, str]]:
    """The operator and the root of each earlier known issue whose inputs now fail in another way."""
    causes = {issue.trigger: issue.cause for issue in change.after.issues}
    replaced = (issue for issue in change.before.issues if causes.get(issue.trigger, issue.cause) is not issue.cause)
    return [(change.operator, issue.root) for issue in replaced]


def _faults(occurrences: Sequence[Occurrence], heading: _Heading) -> list[Fault]:
    """The faults of one heading, with those joined that a single sentence states.

    An error's root names its operator and its outermost step, and quotes the message, which may differ between one
    matrix and a batch of them. So one change in PyTorch often has several roots.
    """

    def same_call(fault: Fault, words: FaultWords) -> object:
        return words.condition, words.operators

    def same_error(fault: Fault, words: FaultWords) -> object:
        operator = fault.example.operator.removeprefix("nn.functional.")
        return words.condition, words.under, "" if heading is _FASTER else fault.root[1].removesuffix(operator)

    def same_error_in_any_spelling(fault: Fault, words: FaultWords) -> object:
        if fault.cause is not Cause.RAISES or not fault.triggers:
            return id(fault)
        opening = re.findall(r"\w+", fault.root[1])[:_WORDS_OF_AN_ERROR]
        return words.under, fault.example.operator.rpartition(".")[2], *opening

    faults = group_faults(occurrences)
    for key in (same_call, same_error, same_error_in_any_spelling):
        groups: dict[object, list[Occurrence]] = {}
        for fault in faults:
            groups.setdefault((fault.rank, key(fault, fault_words(fault))), []).extend(fault.occurrences)
        faults = list(map(Fault.of, groups.values()))
    return faults


def _moves_in(change: Change, if_regressed: _Heading) -> Iterator[tuple[_Heading, Verdict | KnownIssue | None]]:
    """Each part of a cell's change: its heading, and the failure that came or went, if there is one."""
    before, after = (verdict if verdict.support is Support.NO else None for verdict in (change.before, change.after))
    match change.ordinary:
        case ChangeKind.FIXED:
            yield _heading_of_fix(change.before.cause), before
        case ChangeKind.REGRESSED:
            yield if_regressed, after
        case ChangeKind.FOUND:
            yield _FOUND if after else _OTHER, after
        case ChangeKind.CHANGED if before and after and _is_mended(before, after):
            yield _heading_of_fix(before.cause), before
        case ChangeKind.CHANGED:
            yield _STILL if after else _OTHER, after
    yield from ((if_regressed, issue) for issue in change.new_issues if issue not in change.found_issues)
    yield from ((_FOUND, issue) for issue in change.found_issues)
    yield from ((_heading_of_fix(issue.cause), issue) for issue in change.fixed_issues)
    yield from ((_STILL, issue) for issue in change.changed_issues)


def _is_mended(before: Verdict, after: Verdict) -> bool:
    """Whether the calls that failed now work, although the cell stays a No for a corner or for the fallback."""
    only_a_corner = before.scope in (Scope.ALWAYS, Scope.COMMON) and after.scope is Scope.CORNER
    return only_a_corner or (after.cause is Cause.FALLBACK and before.cause is not Cause.FALLBACK)


def _heading_of_fix(cause: Cause) -> _Heading:
    return {Cause.WRONG_RESULT: _CORRECTED, Cause.FALLBACK: _FASTER}.get(cause, _WORKS)


def _occurrence(change: Change, failing: Verdict | KnownIssue) -> Occurrence:
    """A verdict or a known issue as a place where a fault shows. A saved report holds no more of its failure."""
    traits = {name: getattr(failing, name) for name in ("scope", "when", "severity", "autograd")}
    detail = failing.detail.replace(f", when {failing.when}: ", ": ", 1)  # The note itself gives the condition.
    failure = Failure(failing.cause, detail, root=failing.root or change.operator, **traits)
    if isinstance(failing, KnownIssue):
        return Occurrence(change.operator, change.transform, replace(failure, trigger=failing.trigger))
    failure = replace(failure, partial=failing.partial)
    measured = failing.source is Source.MEASURED
    return Occurrence(change.operator, change.transform, failure, by_design=failing.by_design, measured=measured)


def _fault_note(fault: Fault, heading: _Heading, unmended: set[tuple[str, str]]) -> _Note:
    words = fault_words(fault)
    adverb = "no longer " if heading.is_fix else "" if heading is _FOUND else "now "
    # In "is now declared No", the adverb goes after the verb.
    first, _, rest = words.verb.partition(" ")
    verb = f"{first} {adverb}{rest}" if first in ("is", "are") else adverb + words.verb
    marks = {AUTOGRAD_TOO: words.autograd, "by design": fault.kind is Kind.BY_DESIGN and not heading.is_fix}
    marked = ", ".join(mark for mark, holds in marks.items() if holds)
    in_part = heading.is_fix and any((operator, fault.root[1]) in unmended for operator in fault.operators)
    text = (
        *listed(words.operators, _OPERATORS_IN_A_NOTE),
        f" {verb} ",
        *words.under,
        *((" ", *words.condition) if words.condition else ()),
        f" ({marked})." if marked else ".",
        *((" Also ", *listed(words.also, _OPERATORS_IN_A_NOTE), ".") if words.also else ()),
        " Other inputs now fail in another way." if in_part else "",
    )
    kernels = {found.failure.root for found in fault.occurrences}
    return _Note(text, words.message, len(kernels) if heading is _FASTER else 1)


def _verdict_notes(changes: Sequence[Change]) -> Iterator[_Note]:
    """A note for each verdict that is no failure, and that some cells have moved to."""
    groups: dict[tuple[Support, Support, Cause], list[Change]] = {}
    for change in changes:
        groups.setdefault((change.before.support, change.after.support, change.after.cause), []).append(change)
    for (before, after, cause), group in groups.items():
        operators = list(dict.fromkeys(short_operator(change.operator) for change in group))
        where = under(simplest_transforms(change.transform for change in group))
        move = f"from {before.label} to {after.label}" if before is not after else "now"
        what = f": {move} ({CAUSE_WORDS[cause].meaning})."
        if before is Support.NO and after is Support.YES:
            what = ": no sample fails any more, but the earlier script still does."
        yield _Note((*listed(operators, _OPERATORS_IN_A_NOTE), " ", *where, what), group[0].after.detail)


def _item(note: _Note, heading: _Heading) -> NestedBullet:
    """A call that fails in a new way is shown under its note."""
    return NestedBullet(note.text, [note.example] if note.example and heading in (_REGRESSED, _STILL) else [])


def _added(operator: OneSided) -> Text:
    def where(transforms: Iterable[str]) -> Phrase:
        return under(simplest_transforms(transforms))

    failing = [name for name, support in operator.cells.items() if support is Support.NO]
    slow = [name for name in failing if transform_named(name).runner not in failing]
    lacking = {
        "No ": [name for name in failing if name not in slow],
        "slow ": slow,
        "Unknown ": [name for name, support in operator.cells.items() if support is Support.UNKNOWN],
    }
    parts = [part for word, names in lacking.items() if names for part in ("; ", word, *where(names))]
    return (*listed([short_operator(operator.operator)]), *((": ", *parts[1:]) if parts else ()))
