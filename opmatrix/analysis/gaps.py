"""What to implement next: the faults behind the No cells, ranked by the usage that mending them unlocks.

A cell can wait for several faults, and turns Yes only when all are mended. So the order is found step by step: take
the fault, or the group of faults, that unlocks the most usage now, count it as mended, and look again.
"""

import heapq
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec import Struct

from opmatrix.analysis.apis import needing_opinfo
from opmatrix.analysis.document import FaultDocument, fault_document
from opmatrix.analysis.history import History, Later
from opmatrix.model.causes import Cause
from opmatrix.model.faults import (
    LACKING_IN_A_KERNEL,
    Root,
    failures_behind,
    known_issues,
    occurrences_of,
    wrong_results,
)
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.names import Names
from opmatrix.model.records import Failure
from opmatrix.model.rule import Cell

SCHEMA = 1
_NEEDS = {
    Cause.WRONG_RESULT: "wrong_result",
    Cause.CRASH: "crash",
    Cause.MISSING_KERNEL: "kernel",
    Cause.NO_BATCHING_RULE: "batching_rule",
    Cause.NO_FORWARD_AD: "forward_formula",
    Cause.NO_DERIVATIVE: "derivative",
    Cause.DATA_DEPENDENT: "data_dependent",
    Cause.RANDOMNESS: "randomness",
    Cause.MUTATION: "mutation",
    Cause.RAISES: "error",
    Cause.XFAIL: "passing_test",
    Cause.EXEMPT: "exemption",
}
"""The values of `Missing.need` in JSON."""


class Missing(Struct, frozen=True):
    need: str
    kernel: str | None
    operator: str | None
    """The most used one, where the evidence names no kernel."""
    cause: Cause
    composite: bool
    """Whether the kernel is written in terms of others, so that registering its decomposition may be enough."""


class Unlocked(Struct, frozen=True):
    operator: str
    transform: str
    cause: Cause
    detail: str


class Gap(Struct, frozen=True):
    missing: tuple[Missing, ...]
    operators: tuple[str, ...]
    transforms: tuple[str, ...]
    usage: int | float
    """The summed weight of `operators`."""
    unlocks: float
    """What the Yes share of usage gains, as a mean over the transforms."""
    running_total: float
    cells: tuple[Unlocked, ...]
    also: tuple[str, ...]
    """Other operators in which the same fault shows, at edge inputs or in columns that were not selected."""
    later: tuple[Later, ...]
    polyfills: tuple[str, ...]
    """The rules with which some of the cells were measured to work."""


class IssueGap(Struct, frozen=True):
    """A fault that makes no selected cell a No."""

    issue: FaultDocument
    later: tuple[Later, ...]
    polyfills: tuple[str, ...]


class WithoutOpInfo(Struct, frozen=True):
    operator: str
    usage: int | float
    own_samples: bool
    """Whether opmatrix has samples of its own for it."""


class Gaps(Struct, frozen=True):
    schema: int
    torch: str
    device: str
    evidence: str
    transforms: tuple[str, ...]
    gaps: tuple[Gap, ...]
    no_opinfo: tuple[WithoutOpInfo, ...]
    known_issues: tuple[IssueGap, ...]
    by_design: int
    """How many No cells were left out."""
    usage_by_operator: float
    """The largest share of a transform's usage that took its operator's cell instead of its own call's."""
    polyfill: bool


class Blocked(Struct, frozen=True):
    """Calls that are No under a transform, and turn Yes once the faults of all their `failures` are mended."""

    row: Row
    transform: str
    cell: Cell
    share: float
    failures: dict[Root, Failure]


def in_order_of_gain(blocked: Sequence[Blocked]) -> Iterator[tuple[frozenset[Root], list[Blocked]]]:
    """The steps of mending, each with the calls that it turns Yes after the steps before it.

    A step is one fault, or several that some cell waits for together. Wrong results come first, then the most usage.
    """
    # The positions of the blocked calls, by the faults that they still wait for, and the other way round.
    waiting: dict[frozenset[Root], list[int]] = {}
    steps_with: dict[Root, set[frozenset[Root]]] = {}

    def wait(roots: frozenset[Root], positions: list[int]) -> None:
        waiting.setdefault(roots, []).extend(positions)
        for root in roots:
            steps_with.setdefault(root, set()).add(roots)

    def overlapping(roots: Iterable[Root]) -> set[frozenset[Root]]:
        return {step for root in roots for step in steps_with[root] if step in waiting}

    def own_gain(step: frozenset[Root]) -> tuple[float, int]:
        return math.fsum(blocked[position].share for position in waiting[step]), len(waiting[step])

    def rank(step: frozenset[Root]) -> tuple[bool, bool, float, int, list[Root]]:
        gains = {part: own_gain(part) for part in overlapping(step) if part <= step}
        can_wait = all(cause is not Cause.WRONG_RESULT for cause, _ in step)
        # If one kernel alone unlocks as much usage as the group, list it first.
        part_gains_more = any(gain >= gains[step] for part, gain in gains.items() if part != step)
        shares, counts = zip(*gains.values(), strict=True)
        return can_wait, part_gains_more, -math.fsum(shares), -sum(counts), sorted(step)

    for position, calls in enumerate(blocked):
        wait(frozenset(calls.failures), [position])
    queue = sorted(map(rank, waiting))
    while queue:
        best = heapq.heappop(queue)
        step = frozenset(best[-1])
        if step not in waiting or rank(step) != best:
            continue  # An earlier step has changed this one, and has queued it again.
        unlocked: list[int] = []
        affected = {other: waiting.pop(other) for other in overlapping(step)}
        for other, positions in affected.items():
            if other <= step:
                unlocked += positions
            else:
                wait(other - step, positions)
        for other in overlapping(root for roots in affected for root in roots):
            heapq.heappush(queue, rank(other))
        yield step, [blocked[position] for position in sorted(unlocked)]


def find_gaps(matrix: Matrix, names: Names, need_no_opinfo: Collection[str], composite: Collection[str] = ()) -> Gaps:
    """`composite` holds the kernels that are written in terms of others."""
    basis, summary = matrix.basis, matrix.summary().values()
    history = History(basis.build.version)
    # A gap takes its fault out of these. Those that remain make no selected cell a No.
    elsewhere = {fault.root: fault for fault in wrong_results(matrix) + known_issues(matrix)}
    gaps: list[Gap] = []
    for roots, unlocked in in_order_of_gain(_blocked(matrix)):
        weights = {calls.row.name: calls.row.weight for calls in unlocked}
        also = [name for root in sorted(roots) if root in elsewhere for name in elsewhere.pop(root).operators]
        measured = [
            found
            for calls in unlocked
            for found in occurrences_of(calls.row.name, calls.transform, calls.cell)
            if not found.failure.trigger
        ]
        unlocks = sum(calls.share for calls in unlocked)
        gap = Gap(
            _missing(roots, unlocked, composite),
            operators=tuple(weights),
            transforms=tuple(name for name in matrix.transforms if any(calls.transform == name for calls in unlocked)),
            usage=sum(weights.values()),
            unlocks=min(unlocks, 1.0),
            running_total=min(unlocks + (gaps[-1].running_total if gaps else 0.0), 1.0),
            cells=tuple(
                Unlocked(calls.row.name, calls.transform, calls.cell.verdict.cause, calls.cell.verdict.detail)
                for calls in unlocked
            ),
            also=tuple(name for name in dict.fromkeys(also) if name not in weights),
            later=history.later(measured),
            polyfills=tuple(dict.fromkeys(rule for found in measured for rule in found.polyfills)),
        )
        gaps.append(gap)
    usage = {row.name: row.usage for row in matrix.rows}
    lacking = needing_opinfo(usage, names, need_no_opinfo)
    return Gaps(
        SCHEMA,
        basis.build.version,
        basis.device,
        basis.evidence,
        matrix.transforms,
        tuple(gaps),
        tuple(WithoutOpInfo(row, usage[row], bool(names.opinfos(row))) for row in lacking),
        tuple(
            IssueGap(fault_document(fault), history.later(fault.occurrences), fault.polyfills)
            for fault in elsewhere.values()
        ),
        sum(tally.by_design for tally in summary),
        max(tally.usage_by_operator for tally in summary),
        basis.settings.polyfill,
    )


def _blocked(matrix: Matrix) -> list[Blocked]:
    shares = {name: share / len(matrix.transforms) for name, share in matrix.shares().items()}
    return [
        Blocked(row, name, group.cell, shares[row.name] * group.fraction, failures)
        for row in matrix.rows
        for name in row.cells
        for group in row.calls(name)
        if not group.cell.verdict.by_design and (failures := failures_behind(row, name, group.cell))
    ]


def _missing(roots: Iterable[Root], unlocked: Sequence[Blocked], composite: Collection[str]) -> tuple[Missing, ...]:
    """What each of a step's faults needs, and in which kernel or operator."""

    def missing(root: Root) -> Missing:
        row, failure = next((calls.row, calls.failures[root]) for calls in unlocked if root in calls.failures)
        cause = failure.reason if failure.reason in _NEEDS else failure.cause
        if cause is Cause.FALLBACK:
            cause = Cause.NO_BATCHING_RULE
        if failure.kernel and cause in LACKING_IN_A_KERNEL:
            decomposes = failure.kernel in composite and cause is Cause.NO_BATCHING_RULE
            return Missing(_NEEDS[cause], failure.kernel, None, cause, decomposes)
        return Missing(_NEEDS[cause], None, row.alias_of or row.name, cause, False)

    return tuple(sorted(map(missing, sorted(roots)), key=lambda found: found.need))
