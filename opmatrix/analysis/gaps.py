"""What to implement next: the No cells, grouped by what they lack and ranked by the usage that fixing it unlocks."""

from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from opmatrix.analysis.apis import needing_opinfo
from opmatrix.analysis.document import RootDocument, root_document
from opmatrix.analysis.history import History, Later, shows
from opmatrix.analysis.needs import NEEDS, Blocked, Need, in_order_of_gain, need_of, needs_of
from opmatrix.analysis.phrases import uses_polyfill
from opmatrix.analysis.roots import Occurrence, RootCause, known_issues, wrong_results
from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Matrix
from opmatrix.model.names import Names
from opmatrix.model.rule import Cell
from opmatrix.model.verdict import Support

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
