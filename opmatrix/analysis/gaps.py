"""What to implement next: the No cells, grouped by what they lack and ranked by the usage that fixing it unlocks."""

import heapq
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from opmatrix.analysis.apis import needing_opinfo
from opmatrix.analysis.document import RootDocument, root_document
from opmatrix.analysis.history import History, Later, shows
from opmatrix.analysis.phrases import uses_polyfill
from opmatrix.analysis.roots import Occurrence, RootCause, known_issues, wrong_results
from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.messages import classify
from opmatrix.model.names import Names
from opmatrix.model.records import Failure
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support

NEEDS = {
    Cause.WRONG_RESULT: ("wrong_result", "correct results"),
    Cause.CRASH: ("crash", "no crash"),
    Cause.MISSING_KERNEL: ("kernel", "device kernel"),
    Cause.NO_BATCHING_RULE: ("batching_rule", "batching rule"),
    Cause.NO_FORWARD_AD: ("forward_formula", "forward formula"),
    Cause.NO_DERIVATIVE: ("derivative", "derivative"),
    Cause.DATA_DEPENDENT: ("data_dependent", "no data dependence"),
    Cause.RANDOMNESS: ("randomness", "batched randomness"),
    Cause.MUTATION: ("mutation", "no mutation"),
    Cause.RAISES: ("error", "no error"),
    Cause.XFAIL: ("passing_test", "passing test"),
    Cause.EXEMPT: ("exemption", "exempted as No"),
}
"""What is needed to remove each cause: the word in JSON, and the one in a table."""
_OF_A_KERNEL = (Cause.MISSING_KERNEL, Cause.NO_BATCHING_RULE, Cause.NO_FORWARD_AD, Cause.NO_DERIVATIVE)


class Need(NamedTuple):
    cause: Cause
    subject: str
    kind: Literal["kernel", "root", "operator"] = "operator"
    """An operator stands in where the evidence names neither a kernel nor a root cause."""


class Blocked(NamedTuple):
    """Calls that are No under a transform, and turn Yes once all of `needs` are met."""

    row: Row
    transform: str
    share: float
    needs: frozenset[Need]
    cell: Cell


def need_of(failure: Failure, operator: str) -> Need:
    cause = failure.reason if failure.cause in (Cause.RAISES, Cause.XFAIL, Cause.SKIP) else failure.cause
    if cause is Cause.FALLBACK:
        cause = Cause.NO_BATCHING_RULE
    if cause is None or cause not in NEEDS:
        cause = Cause.RAISES if failure.cause is Cause.RAISES else Cause.XFAIL
    if failure.kernel and cause in _OF_A_KERNEL:
        return Need(cause, failure.kernel, "kernel")
    return Need(cause, failure.root, "root") if failure.root else Need(cause, operator)


def needs_of(cell: Cell, transform: str, row: Row, names: Names) -> frozenset[Need]:
    verdict, parsed = cell.verdict, transform_named(transform)
    failure = cell.measurement.failure if cell.measurement and verdict.cause is not Cause.EXEMPT else None
    operator = next((opinfo.name for opinfo in names.opinfos(row.name) if row.name in opinfo.aliases), row.name)
    if failure is None:
        reason, kernel = classify(verdict.detail)  # a skip list's comment may quote torch's error
        failure = Failure(verdict.cause, "", reason=reason, kernel=kernel or "")
    worst = need_of(failure, operator)
    plain = row.cells.get(parsed.runner)
    if worst.cause is Cause.XFAIL and plain and plain.unexempted.support:
        # A test that fails only where the fallback is forbidden lacks a batching rule.
        worst = worst._replace(cause=Cause.NO_BATCHING_RULE)
    # A cell tells its worst failure, and lists the kernels of all. Those that only a `fast_` cell lists fell back.
    others = set(verdict.kernels) - {worst.subject}
    fell_back = others - set(plain.unexempted.kernels if plain else ()) if parsed.forbids_fallback else set()
    needs = {Need(Cause.NO_BATCHING_RULE, kernel, "kernel") for kernel in fell_back}
    if worst.cause in _OF_A_KERNEL:
        needs |= {Need(worst.cause, kernel, "kernel") for kernel in others - fell_back}
    if worst.kind == "kernel" or not any(need.cause is worst.cause for need in needs):
        needs.add(worst)
    return frozenset(needs)


def in_order_of_gain(blocked: Sequence[Blocked]) -> Iterator[tuple[frozenset[Need], list[Blocked]]]:
    """Steps that meet needs, each with the cells that it turns Yes after the steps before it.

    A step holds several needs where a cell has them all. Wrong results come first, then the most usage.
    """
    waiting: dict[frozenset[Need], list[Blocked]] = {}
    for cell in blocked:
        waiting.setdefault(cell.needs, []).append(cell)
    wanting: dict[Need, set[frozenset[Need]]] = {}
    for needs in waiting:
        for need in needs:
            wanting.setdefault(need, set()).add(needs)

    def touching(step: frozenset[Need]) -> set[frozenset[Need]]:
        return {needs for need in step for needs in wanting[need] if needs in waiting}

    def own_gain(needs: frozenset[Need]) -> tuple[float, int]:
        return math.fsum(cell.share for cell in waiting[needs]), len(waiting[needs])

    def rank(step: frozenset[Need]) -> tuple[bool, bool, float, int, list[Need]]:
        gains = {needs: own_gain(needs) for needs in touching(step) if needs <= step}
        can_wait = all(need.cause is not Cause.WRONG_RESULT for need in step)
        # A kernel that pays well by itself is not to vanish in a bundle.
        part_pays_better = any(gain >= gains[step] for needs, gain in gains.items() if needs != step)
        shares, counts = zip(*gains.values(), strict=True)
        return can_wait, part_pays_better, -math.fsum(shares), -sum(counts), sorted(step)

    queue = sorted(map(rank, waiting))
    while queue:
        best = heapq.heappop(queue)
        step = frozenset(best[-1])
        if step not in waiting or rank(step) != best:
            continue  # an earlier step changed it, and queued it again
        unlocked: list[Blocked] = []
        for needs, cells in [(needs, waiting.pop(needs)) for needs in touching(step)]:
            rest = needs - step
            (waiting.setdefault(rest, []) if rest else unlocked).extend(cells)
            for need in rest:
                wanting[need].add(rest)
        changed = {need for met in step for needs in wanting[met] for need in needs}
        for needs in touching(frozenset(changed)):
            heapq.heappush(queue, rank(needs))
        yield step, unlocked


SCHEMA = 1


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

    issue: RootDocument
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


def find_gaps(matrix: Matrix, names: Names, need_no_opinfo: Collection[str], composite: Collection[str] = ()) -> Gaps:
    basis, summary = matrix.basis, matrix.summary().values()
    history, blocked = History(basis.build.version), _blocked(matrix, names)
    position = {id(calls): index for index, calls in enumerate(blocked)}
    roots = wrong_results(matrix) + known_issues(matrix)
    unclaimed = {root: {need_of(found.failure, found.operator) for found in root.occurrences} for root in roots}
    gaps: list[Gap] = []
    for needs, unlocked in in_order_of_gain(blocked):
        unlocked.sort(key=lambda calls: position[id(calls)])
        same = [root for root, wanted in unclaimed.items() if wanted & needs]
        unclaimed = {root: wanted for root, wanted in unclaimed.items() if root not in same} if same else unclaimed
        total = gaps[-1].running_total if gaps else 0.0
        gaps.append(_gap(_missing(needs, unlocked, composite), unlocked, same, matrix, history, total))
    usage = {row.name: row.usage for row in matrix.rows}
    lacking = needing_opinfo(usage, names, need_no_opinfo)
    cells = {(row.name, name): cell for row in matrix.rows for name, cell in (row.cells | row.other_cells).items()}
    return Gaps(
        SCHEMA,
        basis.build.version,
        basis.device,
        basis.evidence,
        matrix.transforms,
        tuple(gaps),
        tuple(WithoutOpInfo(row, usage[row], bool(names.opinfos(row))) for row in lacking),
        tuple(
            IssueGap(root_document(root), history.later(root.occurrences), _rules(root, cells)) for root in unclaimed
        ),
        sum(tally.by_design for tally in summary),
        max(tally.usage_by_operator for tally in summary),
        uses_polyfill(basis),
    )


def _blocked(matrix: Matrix, names: Names) -> list[Blocked]:
    shares = {name: share / len(matrix.transforms) for name, share in matrix.shares().items()}
    return [
        Blocked(row, name, shares[row.name] * group.fraction, needs_of(group.cell, name, row, names), group.cell)
        for row in matrix.rows
        for name in row.cells
        for group in row.calls(name)
        if group.cell.verdict.support is Support.NO and not group.cell.verdict.by_design
    ]


def _missing(needs: Iterable[Need], unlocked: Sequence[Blocked], composite: Collection[str]) -> tuple[Missing, ...]:
    def missing(need: Need) -> Missing:
        if need.kind == "kernel":
            decomposes = need.subject in composite and need.cause is Cause.NO_BATCHING_RULE
            return Missing(NEEDS[need.cause][0], need.subject, None, need.cause, decomposes)
        operator = unlocked[0].row.name if need.kind == "root" else need.subject
        return Missing(NEEDS[need.cause][0], None, operator, need.cause, False)

    return tuple(sorted(map(missing, sorted(needs)), key=lambda found: found.need))


def _gap(
    missing: tuple[Missing, ...],
    unlocked: Sequence[Blocked],
    same_roots: Sequence[RootCause],
    matrix: Matrix,
    history: History,
    total_before: float,
) -> Gap:
    weights = {calls.row.name: calls.row.weight for calls in unlocked}
    transforms = {calls.transform for calls in unlocked}
    unlocks = sum(calls.share for calls in unlocked)
    failures = [
        Occurrence(calls.row.name, calls.transform, calls.cell.measurement.failure)
        for calls in unlocked
        if calls.cell.measurement and calls.cell.measurement.failure
    ]
    return Gap(
        missing,
        tuple(weights),
        tuple(transform for transform in matrix.transforms if transform in transforms),
        sum(weights.values()),
        min(unlocks, 1.0),
        min(total_before + unlocks, 1.0),
        tuple(
            Unlocked(calls.row.name, calls.transform, calls.cell.verdict.cause, calls.cell.verdict.detail)
            for calls in unlocked
        ),
        tuple(dict.fromkeys(name for root in same_roots for name in root.operators if name not in weights)),
        history.later(failures),
        tuple(dict.fromkeys(rule for calls in unlocked for rule in calls.row.cells[calls.transform].polyfills)),
    )


def _rules(root: RootCause, cells: dict[tuple[str, str], Cell]) -> tuple[str, ...]:
    """The polyfill rules under which a run looked for this fault and did not find it."""
    rules: list[str] = []
    for found in root.occurrences:
        run = cells[found.operator, found.transform].polyfilled
        if run and shows(run, found) is False:
            rules += run.rules
    return tuple(dict.fromkeys(rules))
