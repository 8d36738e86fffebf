"""What to implement next: the faults that are still open, worst first and then by the usage that mending unlocks.

A cell can wait for several faults, and turns Yes only when all are mended. So the order is found step by step: take
the fault, or the group of faults, that unlocks the most usage now, count it as mended, and look again.
"""

import heapq
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.analysis.apis import needing_opinfo
from opmatrix.analysis.document import FaultDocument, fault_document
from opmatrix.analysis.history import History, Later
from opmatrix.analysis.kernels import CoveringTest, covering_test, files_to_change
from opmatrix.model.causes import Cause
from opmatrix.model.faults import (
    LACKING_IN_A_KERNEL,
    Fault,
    Occurrence,
    Root,
    failures_behind,
    group_faults,
    occurrences_in_row,
    root_of,
)
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.names import Names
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
    files: tuple[str, ...] = ()
    """Where in PyTorch's source the work starts."""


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
    fault: FaultDocument
    """The worst of its faults."""
    test: CoveringTest | None


class IssueGap(Struct, frozen=True):
    """A fault that makes no selected cell a No."""

    issue: FaultDocument
    later: tuple[Later, ...]
    polyfills: tuple[str, ...]
    missing: tuple[Missing, ...]
    test: CoveringTest | None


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
    fixed_later: int
    """How many faults were left out, since later releases have fixed them or have removed their operators."""


class Blocked(Struct, frozen=True):
    """Calls that are No under a transform, and turn Yes once all of their `faults` are mended."""

    operator: str
    transform: str
    cell: Cell
    share: float
    faults: dict[Root, Occurrence]


def in_order_of_gain(
    blocked: Sequence[Blocked], kinds: Mapping[Root, int]
) -> Iterator[tuple[frozenset[Root], list[Blocked]]]:
    """The steps of mending, each with the calls that it turns Yes after the steps before it.

    A step is one fault, or several that some cell waits for together. `kinds` gives the place of each fault's
    kind. A step stands with the mildest of its faults, and among steps of one kind the most usage comes first.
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

    def rank(step: frozenset[Root]) -> tuple[int, bool, float, int, list[Root]]:
        gains = {part: own_gain(part) for part in overlapping(step) if part <= step}
        # If one kernel alone unlocks as much usage as the group, list it first.
        part_gains_more = any(gain >= gains[step] for part, gain in gains.items() if part != step)
        shares, counts = zip(*gains.values(), strict=True)
        return max(kinds[root] for root in step), part_gains_more, -math.fsum(shares), -sum(counts), sorted(step)

    for position, calls in enumerate(blocked):
        wait(frozenset(calls.faults), [position])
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


def find_gaps(
    matrix: Matrix, names: Names, need_no_opinfo: Collection[str], composite: Collection[str], *, include_fixed: bool
) -> tuple[Gaps, list[Fault]]:
    """The gaps, and the fault of each: first those of `gaps`, and then those of `known_issues`.

    `composite` holds the kernels that are written in terms of others.
    """
    basis, summary, blocked = matrix.basis, matrix.summary().values(), _blocked(matrix)
    listed = [found for row in matrix.rows for found in occurrences_in_row(row) if not found.by_design]
    history = History(basis.build.version, listed)

    def is_open(found: Occurrence) -> bool:
        return include_fixed or history.of(found) is None

    still_open = list(filter(is_open, listed))
    roots = {root_of(found.failure) for found in still_open}
    fixed_later = len({root_of(found.failure) for found in listed} - roots)
    blocked = [
        replace(calls, faults=waits_for)
        for calls in blocked
        if (waits_for := {root: found for root, found in calls.faults.items() if is_open(found)})
    ]
    # A cell keeps one failure, so some of the kernels that cells wait for are in no other list of faults.
    hidden = [found for calls in blocked for root, found in calls.faults.items() if root not in roots]
    faults = {fault.root: fault for fault in group_faults(still_open + hidden)}

    def missing(fault: Fault) -> Missing:
        return _missing(fault, names, composite)

    weights, order = {row.name: row.weight for row in matrix.rows}, {root: at for at, root in enumerate(faults)}
    gaps: list[Gap] = []
    leading: list[Fault] = []
    for step, unlocked in in_order_of_gain(blocked, {root: fault.rank[0] for root, fault in faults.items()}):
        mended = [faults.pop(root) for root in sorted(step, key=order.__getitem__)]
        whole = Fault.of(found for fault in mended for found in fault.occurrences)
        operators, unlocks = (
            tuple(dict.fromkeys(calls.operator for calls in unlocked)),
            sum(one.share for one in unlocked),
        )
        gap = Gap(
            tuple(sorted(map(missing, mended), key=lambda one: one.need)),
            operators,
            transforms=tuple(name for name in matrix.transforms if any(calls.transform == name for calls in unlocked)),
            usage=sum(weights[name] for name in operators),
            unlocks=min(unlocks, 1.0),
            running_total=min(unlocks + (gaps[-1].running_total if gaps else 0.0), 1.0),
            cells=tuple(
                Unlocked(calls.operator, calls.transform, calls.cell.verdict.cause, calls.cell.verdict.detail)
                for calls in unlocked
            ),
            also=tuple(name for name in whole.operators if name not in operators),
            later=history.later(whole.occurrences),
            polyfills=whole.polyfills,
            fault=fault_document(mended[0]),
            test=covering_test(mended[0], names),
        )
        gaps.append(gap)
        leading.append(mended[0])
    # The faults that no step has taken make no selected cell a No.
    issues = tuple(
        IssueGap(
            fault_document(one),
            history.later(one.occurrences),
            one.polyfills,
            (missing(one),),
            covering_test(one, names),
        )
        for one in faults.values()
    )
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
        issues,
        sum(tally.by_design for tally in summary),
        max(tally.usage_by_operator for tally in summary),
        basis.settings.polyfill,
        fixed_later,
    ), [*leading, *faults.values()]


def _blocked(matrix: Matrix) -> list[Blocked]:
    shares = {name: share / len(matrix.transforms) for name, share in matrix.shares().items()}
    return [
        Blocked(row.name, name, group.cell, shares[row.name] * group.fraction, faults)
        for row in matrix.rows
        for name in row.cells
        for group in row.calls(name)
        if not group.cell.verdict.by_design and (faults := _waited_for(row, name, group.cell))
    ]


def _waited_for(row: Row, transform: str, cell: Cell) -> dict[Root, Occurrence]:
    """The faults behind a No. Those for which the cell kept no failure are taken to hit the same calls as its own."""
    own = cell.failure
    return {
        root: Occurrence(
            row.name,
            transform,
            replace(failure, scope=own.scope, partial=own.partial) if own else failure,
            measured=own is not None,
        )
        for root, failure in failures_behind(row, transform, cell).items()
    }


def _missing(fault: Fault, names: Names, composite: Collection[str]) -> Missing:
    """What a fault needs, in which kernel or operator, and in which files."""
    found, failure = fault.example, fault.example.failure
    cause = failure.reason if failure.reason in _NEEDS else failure.cause
    if cause is Cause.FALLBACK:
        cause = Cause.NO_BATCHING_RULE
    if failure.kernel and cause in LACKING_IN_A_KERNEL and failure.trigger != "sparse":
        decomposes = failure.kernel in composite and cause is Cause.NO_BATCHING_RULE
        files = files_to_change(found, cause, names, composite=decomposes)
        return Missing(_NEEDS[cause], failure.kernel, None, cause, decomposes, files)
    operator = next(
        (one.name for one in names.opinfos(found.operator) if found.operator in one.aliases), found.operator
    )
    return Missing(_NEEDS[cause], None, operator, cause, False, files_to_change(found, cause, names))
