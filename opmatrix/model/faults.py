"""The fault rule: which failures are the same fault, and the order in which faults are listed.

A matrix has cells, but people think in faults. `cdist` fails in four columns, and all four need one forward formula.
Hundreds of operators fail on a sparse input, for one reason. So every list that a reader sees is made here.

Two failures are the same fault when `root_of` gives the same value for both: they fail in the same way, and they have
the same root. The root names the piece of PyTorch that has to change. The probe finds it, because it can see which
kernel and which step are to blame (`probe/failures.py`). A cell keeps only its worst failure, and a No that is declared
or exempted has had no run at all, so `failures_behind` works out what else a No is waiting for.

`all_faults` is the list. It is ordered by `Kind`, so what hits a usual call comes before any corner. Among faults of
one kind, that of the most used operator comes first. `views/wording.py` has the words for a fault.
"""

import zlib
from collections.abc import Iterable, Iterator
from functools import cache, cached_property

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.causes import Cause, Scope, Severity, Word, describe_fallback
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.records import Failure, kernel_root
from opmatrix.model.rule import Cell, measured_verdict
from opmatrix.model.transforms import Step, transform_named
from opmatrix.model.verdict import Support

LACKING_IN_A_KERNEL = (Cause.MISSING_KERNEL, Cause.NO_BATCHING_RULE, Cause.NO_FORWARD_AD, Cause.NO_DERIVATIVE)
"""The reasons for an error that mean that one named kernel lacks an implementation, a rule or a formula."""

Root = tuple[Cause, str]


def root_of(failure: Failure) -> Root:
    """The identity of a failure's fault. It is the same in every operator, column and torch release."""
    return failure.cause, failure.root


class Kind(Word):
    """What a fault does to its users, worst first. The first six hit a usual call, as far as anything is known."""

    WRONG_VALUE = "wrong_value"
    CRASH = "crash"
    NAN = "nan"
    FAILS = "fails"
    DECLARED = "declared"
    """No run has shown it. PyTorch's tests or an exemption say No."""
    SLOW = "slow"
    CORNER_VALUE = "corner_value"
    """A wrong value that no usual call gets."""
    CORNER = "corner"
    """A crash, a NaN, an error or a fallback that no usual call meets."""
    CONSTANT_INPUT = "constant_input"
    DTYPE = "dtype"
    BY_DESIGN = "by_design"


STOPS_USUAL_CALLS = (Kind.WRONG_VALUE, Kind.CRASH, Kind.NAN, Kind.FAILS, Kind.DECLARED)
_POSITIONS = {kind: position for position, kind in enumerate(Kind)}
_SILENT_KINDS = {
    Severity.VALUE: Kind.WRONG_VALUE,
    Severity.NAN: Kind.NAN,
    Severity.CONSTANT_INPUT: Kind.CONSTANT_INPUT,
    Severity.DTYPE: Kind.DTYPE,
}
_LOUD_KINDS = {Cause.CRASH: Kind.CRASH, Cause.FALLBACK: Kind.SLOW}
_IN_A_CORNER = {Kind.WRONG_VALUE: Kind.CORNER_VALUE, Kind.CONSTANT_INPUT: Kind.CONSTANT_INPUT, Kind.DTYPE: Kind.DTYPE}


def severity_of(failure: Failure) -> Severity | None:
    """What is wrong with a silent failure's result. A run that measured no scope told only values from dtypes."""
    if failure.cause is not Cause.WRONG_RESULT:
        return None
    if failure.scope is None and failure.trigger == "constant_input":
        return Severity.CONSTANT_INPUT
    return failure.severity or Severity.VALUE


def is_corner(failure: Failure) -> bool:
    """Whether every usual call escapes it. Where no scope was measured, that is known only of an edge input."""
    return failure.scope is Scope.CORNER if failure.scope else bool(failure.trigger)


class Occurrence(Struct, frozen=True, dict=True):
    """One place where a fault shows: the failure of a cell, or a known issue of it, which has a trigger."""

    operator: str
    transform: str
    failure: Failure
    polyfills: tuple[str, ...] = ()
    """The polyfill rules with which the same inputs were measured to work."""
    by_design: bool = False
    measured: bool = True
    selected: bool = True
    """False in a column that was measured, but not asked for."""
    traced: bool = False
    """Whether the call comes from a trace, and not from a sample. Somebody makes it, so it is no corner."""

    @cached_property
    def effect(self) -> Kind:
        """What happens to the failing call, however rare that call is."""
        if not self.measured:
            return Kind.DECLARED
        severity = severity_of(self.failure)
        return _SILENT_KINDS[severity] if severity else _LOUD_KINDS.get(self.failure.cause, Kind.FAILS)

    @cached_property
    def kind(self) -> Kind:
        if self.by_design:
            return Kind.BY_DESIGN
        if self.measured and is_corner(self.failure) and not self.traced:
            return _IN_A_CORNER.get(self.effect, Kind.CORNER)
        return self.effect

    @cached_property
    def rank(self) -> tuple[int, int]:
        """Sorting by this puts the worst first. Among corners, a crash comes before an error."""
        return _POSITIONS[self.kind], _POSITIONS[self.effect]


class Fault(Struct, frozen=True):
    """One thing to mend in PyTorch, with every place where it shows, most used operator first.

    What it says of kind, condition and help holds for its `example`. Another occurrence may be milder.
    """

    occurrences: tuple[Occurrence, ...]
    example: Occurrence
    """The worst occurrence, in the most used operator that has one as bad, under the simplest transform."""

    @classmethod
    def of(cls, occurrences: Iterable[Occurrence]) -> "Fault":
        found = tuple(occurrences)
        positions = {name: position for position, name in enumerate(dict.fromkeys(one.operator for one in found))}

        def order(one: Occurrence) -> tuple[object, ...]:
            at_an_edge = bool(one.failure.trigger)
            place = positions[one.operator], not one.selected, complexity(one.transform)
            return not one.measured, one.rank, at_an_edge, *place

        return cls(found, min(found, key=order))

    @property
    def root(self) -> Root:
        return root_of(self.example.failure)

    @property
    def id(self) -> str:
        """Six characters that name it in `explain --fault`. They are the same in every torch release."""
        words = [*self.root, "by design"] if self.example.by_design else self.root
        return f"{zlib.crc32(' '.join(words).encode()):08x}"[:6]

    @property
    def cause(self) -> Cause:
        return self.example.failure.cause

    @property
    def kind(self) -> Kind:
        return self.example.kind

    @property
    def rank(self) -> tuple[int, int]:
        return self.example.rank

    @property
    def is_wrong_result(self) -> bool:
        """Whether it counts as a wrong result: a wrong number or shape, or a derivative that is silently zero."""
        return any(found.effect is Kind.WRONG_VALUE for found in self.occurrences)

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
        """None if it was not measured."""
        return self.example.failure.scope

    @property
    def when(self) -> str:
        return self.example.failure.when

    @property
    def severity(self) -> Severity | None:
        """None if it is not silent."""
        return severity_of(self.example.failure)

    @property
    def autograd(self) -> bool:
        """Whether ordinary autograd fails too."""
        return self.example.failure.autograd

    @property
    def fixed_in(self) -> str:
        """The first shipped release on which the example's script passes."""
        return self.example.failure.fixed_in

    @property
    def polyfills(self) -> tuple[str, ...]:
        """The polyfill rules that mend it, in some place at least."""
        return tuple(dict.fromkeys(rule for found in self.occurrences for rule in found.polyfills))

    def like_example(self) -> "Fault":
        """The occurrences for which the example's kind, condition and help hold too, so that one line states all."""

        def traits(found: Occurrence) -> tuple[object, ...]:
            failure = found.failure
            condition = failure.when or (failure.trigger, failure.scope or failure.partial)
            return found.rank, condition, failure.autograd, failure.fixed_in, bool(found.polyfills)

        wanted = traits(self.example)
        return Fault(tuple(found for found in self.occurrences if traits(found) == wanted), self.example)


def group_faults(occurrences: Iterable[Occurrence]) -> list[Fault]:
    """The faults that these occurrences show, worst first. The occurrences must come most used operator first."""
    groups: dict[tuple[Root, bool], list[Occurrence]] = {}
    positions: dict[str, int] = {}
    for found in occurrences:
        groups.setdefault((root_of(found.failure), found.by_design), []).append(found)
        positions.setdefault(found.operator, len(positions))
    return sorted(map(Fault.of, groups.values()), key=lambda fault: (fault.rank, positions[fault.example.operator]))


def all_faults(matrix: Matrix) -> list[Fault]:
    """Every fault of a matrix, worst and most used first. Those that are by design come last.

    It holds the fault behind each No, the known issues, and what is silently wrong or crashes in any measured column.
    """
    return group_faults(found for row in matrix.rows for found in occurrences_in_row(row))


def occurrences_in_row(row: Row) -> Iterator[Occurrence]:
    """What `all_faults` lists of one operator."""
    for transform, cell in row.cells.items():
        verdict = cell.verdict
        if not verdict.support or verdict.issues or verdict.drops_derivative:  # Most cells have nothing to list.
            yield from _listed(row, transform, cell)
    for transform, cell in row.other_cells.items():
        for found in _listed(row, transform, cell):
            if found.failure.trigger or found.failure.cause in (Cause.WRONG_RESULT, Cause.CRASH):
                yield replace(found, selected=False)
    for transform, groups in row.groups.items():
        for group in groups:
            yield from (replace(found, traced=True) for found in _listed(row, transform, group.cell))


def worst_in(row: Row, transform: str, fast: str = "") -> Occurrence | None:
    """The worst that a cell holds, together with the `fast_` column that is folded into it."""
    found = [one for name in filter(None, (transform, fast)) for one in _listed(row, name, row.cells[name])]
    return min(found, key=lambda one: one.rank, default=None)


def count_faults(faults: Iterable[Fault]) -> int:
    """The number that every view gives. What is by design is nothing to mend, and so is left out."""
    return sum(fault.kind is not Kind.BY_DESIGN for fault in faults)


def _listed(row: Row, transform: str, cell: Cell) -> Iterator[Occurrence]:
    verdict, measurement = cell.verdict, cell.measurement
    if verdict.support is Support.NO and cell.failure is None:
        for failure in failures_behind(row, transform, cell).values():
            declared = replace(failure, message=verdict.detail, call="", repro="", partial=verdict.partial)
            yield Occurrence(row.name, transform, declared, by_design=verdict.by_design, measured=False)
    if measurement is None:
        return
    for failure in measurement.failures:
        is_silent = failure.cause is Cause.WRONG_RESULT
        if is_silent or failure is cell.failure or (failure.trigger and not verdict.by_design):
            gaps = _gaps_beside(failure, row, transform, cell)
            by_design = (verdict.by_design or bool(gaps)) and not is_silent
            yield Occurrence(row.name, transform, failure, _polyfills_for(failure, cell), by_design)
            yield from (Occurrence(row.name, transform, gap) for gap in gaps)
    if verdict.drops_derivative and not measurement.has_wrong_result:
        message = "the derivative is 0, since autograd takes the result for a constant, which it is not."
        root = f"dropped derivative of {row.alias_of or row.name}"
        dropped = Failure(Cause.WRONG_RESULT, message, reason=Cause.NOT_DIFFERENTIABLE, root=root, autograd=True)
        yield Occurrence(row.name, transform, dropped)


def _gaps_beside(failure: Failure, row: Row, transform: str, cell: Cell) -> list[Failure]:
    """If only a cell's worst failure is by design, the others. `bincount` refuses a ragged batch, and also loops."""
    is_designed = cell.exemption is not None and failure.reason in cell.exemption.designed_causes
    if cell.verdict.by_design or failure is not cell.failure or not is_designed:
        return []
    return _measured_failures(row, transform, cell, failure)[1:]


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
    if worst is None:
        failures = _declared_failures(row, transform, cell)
    else:
        failures = _gaps_beside(worst, row, transform, cell) or _measured_failures(row, transform, cell, worst)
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
    message = describe_fallback([kernel]) if cause is Cause.FALLBACK else ""
    return Failure(cause, message, reason=reason, kernel=kernel, root=kernel_root(reason, kernel))


def _declared_failures(row: Row, transform: str, cell: Cell) -> list[Failure]:
    """For a No that no run has shown, use what a skip list's comment quotes, or else what the other cells suggest."""
    operator, cause = row.alias_of or row.name, cell.verdict.cause
    if cause not in (Cause.XFAIL, Cause.SKIP):
        return [Failure(cause, "", root=operator)]
    from opmatrix.model.messages import classify  # Its patterns are slow to compile, and most summaries need none.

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


@cache
def complexity(transform: str) -> tuple[int, bool]:
    """Sorting by this puts `jvp` before `vmapjvp`, and that before `fast_vmapjvp`."""
    parsed = transform_named(transform)
    return len(parsed.steps), parsed.forbids_fallback


_INCLUDES = {Step.GRAD: Step.VJP, Step.JACREV: Step.VJP, Step.JACFWD: Step.JVP}


@cache
def builds_on(transform: str, simpler: str) -> bool:
    """Whether a transform takes all the steps of a simpler one, in their order, and is at least as strict."""
    whole, part = (transform_named(transform_named(name).column) for name in (transform, simpler))
    steps = iter(whole.steps)
    takes_all = all(any(wanted in (step, _INCLUDES.get(step)) for step in steps) for wanted in part.steps)
    return takes_all and whole.forbids_fallback >= part.forbids_fallback
