"""The fault rule: which failures are the same fault, and the order in which faults are listed.

A matrix has cells, but people think in faults. `cdist` fails in four columns, and all four need one forward formula.
Hundreds of operators fail on a sparse input, for one reason. So every list that a reader sees is made here.

Two failures are the same fault when `root_of` gives the same value for both: they fail in the same way, and they have
the same root. The root names the piece of PyTorch that has to change. The probe finds it, because it can see which
kernel and which step are to blame (`probe/failures.py`). A cell keeps only its worst failure, and a No that is declared
or exempted has had no run at all, so `failures_behind` works out what else a No is waiting for.

Faults are listed worst first: a wrong number, a wrong dtype, a crash, a missing kernel, an error, the slow fallback,
and last what is only declared. Among equally bad ones, the fault of the most used operator comes first.
"""

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.causes import FAILURES_WORST_FIRST, Cause, Scope, Severity
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.records import Failure, kernel_root
from opmatrix.model.rule import Cell, measured_verdict
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support

LACKING_IN_A_KERNEL = (Cause.MISSING_KERNEL, Cause.NO_BATCHING_RULE, Cause.NO_FORWARD_AD, Cause.NO_DERIVATIVE)
"""The reasons for an error that mean that one named kernel lacks an implementation, a rule or a formula."""

Root = tuple[Cause, str]


def root_of(failure: Failure) -> Root:
    """The identity of a failure's fault. It is the same in every operator, column and torch release."""
    return failure.cause, failure.root


def badness(cause: Cause) -> int:
    """Where a cause stands in a list of faults. The worst is 0, and whatever no run has shown comes last."""
    return FAILURES_WORST_FIRST.index(cause) if cause in FAILURES_WORST_FIRST else len(FAILURES_WORST_FIRST)


class Occurrence(Struct, frozen=True):
    """One place where a fault shows: the failure of a cell, or a known issue of it, which has a trigger."""

    operator: str
    transform: str
    failure: Failure
    polyfills: tuple[str, ...] = ()
    """The polyfill rules with which the same inputs were measured to work."""


class Fault(Struct, frozen=True):
    """One thing to mend in PyTorch, with every place where it shows, most used operator first."""

    occurrences: tuple[Occurrence, ...]

    @property
    def root(self) -> Root:
        return root_of(self.occurrences[0].failure)

    @property
    def cause(self) -> Cause:
        return self.occurrences[0].failure.cause

    @property
    def operators(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(found.operator for found in self.occurrences))

    @property
    def transforms(self) -> tuple[str, ...]:
        """The transforms under which it shows, simplest first."""
        return tuple(sorted(dict.fromkeys(found.transform for found in self.occurrences), key=complexity))

    @property
    def triggers(self) -> tuple[str, ...]:
        """The edge inputs that show it, as keys of `TRIGGERS`. It is empty when an ordinary call shows it too."""
        triggers = tuple(dict.fromkeys(found.failure.trigger for found in self.occurrences))
        return triggers if all(triggers) else ()

    @property
    def scope(self) -> Scope | None:
        """The widest scope that it has in any cell, or None if none was measured."""
        scopes = {found.failure.scope for found in self.occurrences}
        return next((scope for scope in Scope if scope in scopes), None)

    @property
    def when(self) -> str:
        """The condition under which the call of `example` fails."""
        return self.example.failure.when

    @property
    def severity(self) -> Severity | None:
        """The worst severity that it has in any cell, or None if it is not silent."""
        severities = {found.failure.severity for found in self.occurrences}
        return next((severity for severity in Severity if severity in severities), None)

    @property
    def autograd(self) -> bool:
        """Whether ordinary autograd fails at the call of `example` too."""
        return self.example.failure.autograd

    @property
    def fixed_in(self) -> str:
        """The first shipped release on which the script of `example` passes."""
        return self.example.failure.fixed_in

    @property
    def polyfills(self) -> tuple[str, ...]:
        """The polyfill rules that mend it, in some place at least."""
        return tuple(dict.fromkeys(rule for found in self.occurrences for rule in found.polyfills))

    @property
    def example(self) -> Occurrence:
        """The occurrence to show: an ordinary call if there is one, and under the simplest transform."""
        return min(self.occurrences, key=lambda found: (bool(found.failure.trigger), complexity(found.transform)))

    @property
    def rank(self) -> tuple[int, bool]:
        """Sorting by this puts the worst first."""
        return badness(self.cause), self.severity is Severity.DTYPE


def group_faults(occurrences: Iterable[Occurrence]) -> list[Fault]:
    """The faults that these occurrences show, worst first. Equally bad ones keep the order in which they came."""
    groups: dict[Root, list[Occurrence]] = {}
    for found in occurrences:
        groups.setdefault(root_of(found.failure), []).append(found)
    return sorted((Fault(tuple(group)) for group in groups.values()), key=lambda fault: fault.rank)


def wrong_results(matrix: Matrix) -> list[Fault]:
    """The faults that give a wrong answer and no error, at ordinary calls and at edge inputs alike."""
    return group_faults(occurrences_in(matrix, lambda failure: failure.cause is Cause.WRONG_RESULT))


def known_issues(matrix: Matrix) -> list[Fault]:
    """The faults that raise or crash at edge inputs."""
    at_edges = occurrences_in(matrix, lambda failure: failure.trigger)
    return group_faults(found for found in at_edges if found.failure.cause is not Cause.WRONG_RESULT)


def occurrences_in(matrix: Matrix, wanted: Callable[[Failure], object] = bool) -> Iterator[Occurrence]:
    """The wanted failures that were measured, also in other columns and in traced calls, unless they are by design."""
    for row in matrix.rows:
        traced = [(transform, group.cell) for transform, groups in row.groups.items() for group in groups]
        for transform, cell in (*row.cells.items(), *row.other_cells.items(), *traced):
            for failure in cell.measurement.failures if cell.measurement else ():
                if wanted(failure) and (failure.cause is Cause.WRONG_RESULT or not cell.verdict.by_design):
                    yield Occurrence(row.name, transform, failure, _polyfills_for(failure, cell))


def occurrences_of(operator: str, transform: str, cell: Cell) -> Iterator[Occurrence]:
    """The failure that was measured in one cell, and then the cell's known issues."""
    for failure in cell.measurement.failures if cell.measurement else ():
        yield Occurrence(operator, transform, failure, _polyfills_for(failure, cell))


def _polyfills_for(failure: Failure, cell: Cell) -> tuple[str, ...]:
    if not failure.trigger:
        return cell.polyfills
    run = cell.polyfilled
    if run is None or not run.edges or any(issue.trigger == failure.trigger for issue in run.issues):
        return ()
    return run.rules if measured_verdict(run).support else ()


def failures_behind(row: Row, transform: str, cell: Cell) -> dict[Root, Failure]:
    """The faults that must be mended before a No turns Yes, each with a failure. The cell's own comes first.

    `cell` is the row's cell under `transform`, or the cell of one of its traced calls.
    """
    if cell.verdict.support is not Support.NO:
        return {}
    worst = cell.failure
    failures = _measured_failures(row, transform, cell, worst) if worst else _declared_failures(row, transform, cell)
    return {root_of(failure): failure for failure in failures}


def _measured_failures(row: Row, transform: str, cell: Cell, worst: Failure) -> list[Failure]:
    # A cell also lists the kernels of the failures that it did not keep. A kernel that the `fast_` column lists, and
    # the plain column does not, has fallen back. Any other is taken to lack what the worst failure's kernel lacks.
    plain = row.cells.get(transform_named(transform).runner)
    plain_kernels = plain.unexempted.kernels if plain else ()
    failures = [worst]
    for kernel in cell.verdict.kernels:
        if kernel == worst.kernel:
            continue
        if transform_named(transform).forbids_fallback and kernel not in plain_kernels:
            failures.append(_failure_of_kernel(Cause.FALLBACK, kernel))
        elif worst.reason in LACKING_IN_A_KERNEL:
            failures.append(_failure_of_kernel(worst.reason, kernel))
    return failures


def _failure_of_kernel(reason: Cause, kernel: str) -> Failure:
    """What the probe would store for a kernel that fails for this reason."""
    cause = reason if reason in (Cause.FALLBACK, Cause.MISSING_KERNEL) else Cause.RAISES
    return Failure(cause, "", reason=reason, kernel=kernel, root=kernel_root(reason, kernel))


def _declared_failures(row: Row, transform: str, cell: Cell) -> list[Failure]:
    """For a No that no run has shown, use what a skip list's comment quotes, or else what the other cells suggest."""
    from opmatrix.model.messages import classify  # Its patterns are slow to compile, and a summary needs none.

    operator, cause = row.alias_of or row.name, cell.verdict.cause
    if cause not in (Cause.XFAIL, Cause.SKIP):
        return [Failure(cause, "", root=operator)]
    reason, kernel = classify(" ".join(cell.comments))
    if kernel and reason in (*LACKING_IN_A_KERNEL, Cause.FALLBACK):
        return [_failure_of_kernel(reason, kernel)]
    # A test is expected to fail wherever a transform that it builds on fails already.
    inherited = [
        failure
        for simpler, other in row.cells.items()
        if complexity(simpler) < complexity(transform) and builds_on(transform, simpler) and not other.verdict.by_design
        for failure in failures_behind(row, simpler, other).values()
        if failure.cause is not Cause.WRONG_RESULT
    ]
    own = Failure(Cause.XFAIL, "", reason=reason, root=f"{operator} under {transform_named(transform).column}")
    plain = row.cells.get(transform_named(transform).runner)
    if plain and plain.unexempted.support:  # The test fails only where the fallback is forbidden.
        own = replace(own, reason=Cause.NO_BATCHING_RULE)
    return inherited or [own]


def complexity(transform: str) -> tuple[int, bool]:
    """Sorting by this puts `jvp` before `vmapjvp`, and that before `fast_vmapjvp`."""
    parsed = transform_named(transform)
    return len(parsed.steps), parsed.forbids_fallback


def builds_on(transform: str, simpler: str) -> bool:
    """Whether a transform takes all the steps of a simpler one, in their order, and is at least as strict."""
    whole, part = (transform_named(transform_named(name).column) for name in (transform, simpler))
    steps = iter(whole.steps)
    return whole.forbids_fallback >= part.forbids_fallback and all(step in steps for step in part.steps)
