"""The search for known issues: which edge inputs run, under which transforms, and which failures are kept.

Running every edge of every sample under every transform would be far too slow. So each trigger gets a few valid
edges, taken from different samples. Each family of triggers runs under the transforms where its faults lie:
values matter to derivatives, and shapes to batching. Costly compositions run only to follow up a failure. An edge
counts only if the unchanged sample passes, so that a known issue never repeats the cell's own failure.
"""

import base64
import contextlib
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice, zip_longest

from opmatrix.engine.call import OutOfMemory, attempt
from opmatrix.engine.compare import all_finite
from opmatrix.engine.directions import tangents_at
from opmatrix.engine.judgement import FailedRun
from opmatrix.engine.reference_checks import has_repeated_indices
from opmatrix.engine.references import FiniteDifferences
from opmatrix.model.causes import TRIGGERS, Cause, Family, Reason, Reference
from opmatrix.model.records import CHECKSUM_LENGTH
from opmatrix.model.transforms import Step, transform_named
from opmatrix.probe import edges
from opmatrix.probe.conditions import Edge
from opmatrix.probe.failures import Found, size_of
from opmatrix.probe.prepare import PreparedSample
from opmatrix.probe.protocol import EDGE, WorkerDied
from opmatrix.probe.sample_run import SampleRun, simpler_than
from opmatrix.probe.samples import Sample
from opmatrix.probe.ways import Steps, differentiates

_COLUMNS = {
    Family.VALUES: ("vjp jvp jvpvjp vjpvjp vjpjvp", "jvpjvp"),
    Family.SHAPES: ("vmap vjp jvp vmapvjp", "vmapjvp jacrev jacfwd"),
    Family.DTYPES: ("vmap vjp jvp", "jvpvjp vmapvjp"),
    Family.LAYOUTS: ("vmap vjp jvp vmapvjp", ""),
    Family.ARGUMENTS: ("jvp vjp", ""),
}
"""The columns where each family is tried, and those where a failure is followed up. Other columns inherit issues."""
_STEPS = {
    family: [[transform_named(name).steps for name in names.split()] for names in both]
    for family, both in _COLUMNS.items()
}
_TRIES = {"zero": 4, "equal_sizes": 5, "zero_dim": 4, "complex": 3}
_TRIES |= dict.fromkeys(("sparse", "autocast", "transposed", "conjugate_view", "zero_target"), 1)
_USUAL_TRIES = 2
"""How many valid edges of one trigger a variant gets under all its columns."""
_FIRST_ORDER_TRIES = {"more_dims": 8, "vector_or_matrix": 4, "whole_numbers": 10, "zero_target": 3}
_FIRST_ORDER_TRIES |= dict.fromkeys(("sparse", "transposed", "conjugate_view"), 2)
_USUAL_FIRST_ORDER_TRIES = 5
"""How many it gets under a single step, which costs far less."""
_MANY_KERNELS = 12
"""A call that runs more is made of operators that have rows of their own, and gets one edge of each trigger."""
_NOT_IF_POINTWISE = (
    *("identity", "singular", "fewer_dims", "equal_sizes", "vector_or_matrix", "broadcast"),
    *("transposed", "channels_last"),
)
_ONLY_IF_POINTWISE = ("real_and_integer",)
"""Pointwise kernels promote integers by design. Others take them by accident."""
_Candidate = tuple[SampleRun, int, Callable[[], Sample | None]]
_MOST_SAMPLES = 10
_MOST_ELEMENTS = 1500
_NO_DERIVATIVE = (Reason.UNSTEADY, Reason.NOT_FINITE)


@dataclass(frozen=True)
class EdgeRun:
    trigger: str
    run: SampleRun
    original: SampleRun
    is_linear: bool
    first_order_only: bool = False
    """Whether composed transforms run only after a single step has failed."""

    def is_tried(self, steps: Steps) -> bool:
        """Whether this edge runs under these steps."""
        first, follow_ups = _STEPS[TRIGGERS[self.trigger].family]
        if self.first_order_only:
            follow_ups = [*(tried for tried in first if len(tried) > 1), *follow_ups]
            first = [tried for tried in first if len(tried) == 1]
        if steps not in first and steps not in follow_ups:
            return False
        if self.is_linear and sum(map(differentiates, steps)) > 1:
            return False
        # An edge shows something only where the sample works without it, and where its inner derivative exists.
        if self.original.outcome(steps).cause is not Cause.PASSED:
            return False
        failures = (self.run.outcome(other).failures for other in first if self.is_tried(other))
        if steps in follow_ups and not any(failures):
            return False
        return all(self.run.outcome(simpler).reason not in _NO_DERIVATIVE for simpler in simpler_than(steps))


class EdgeSearch:
    def __init__(self, runs: Iterable[SampleRun], families: Collection[Family]) -> None:
        self._runs = runs
        self._families = families
        self._found: dict[Steps, list[tuple[Edge, Found]]] = {}
        self._ran: dict[Steps, set[SampleRun]] = {}
        self._failed: dict[Steps, set[SampleRun]] = {}

    def failures(self, steps: Steps) -> list[tuple[Edge, Found]]:
        """The failed runs under these steps and under simpler ones, each with the edge that it comes from."""
        if steps not in self._found:
            found = [pair for simpler in simpler_than(steps) for pair in self.failures(simpler)]
            ran, failed_at = (
                known.setdefault(steps, {run for simpler in simpler_than(steps) for run in known[simpler]})
                for known in (self._ran, self._failed)
            )
            for edge in self._edges:
                with contextlib.suppress(OutOfMemory):  # a changed value may be read as a huge size
                    if edge.is_tried(steps):
                        origin = Edge(edge.trigger, edge.original)
                        found += [(origin, (edge.run, failed)) for failed in _own_failures(edge, steps)]
                        (failed_at if edge.run.outcome(steps).failures else ran).add(edge.run)
            self._found[steps] = found
        return self._found[steps]

    def passed(self, steps: Steps) -> set[str]:
        """The checksums of the edge inputs that ran under these steps or simpler ones, and never failed."""
        self.failures(steps)
        runs = self._ran[steps] - self._failed[steps]
        return {edge.run.edge for edge in self._edges if edge.run in runs and not edge.original.outcome(steps).failures}

    def rules(self, steps: Steps) -> set[str]:
        """The polyfill rules that ran at edge inputs."""
        inner = {rule for simpler in simpler_than(steps) for rule in self.rules(simpler)}
        return inner | {rule for edge in self._edges for rule in edge.run.rules_used(steps)}

    @cached_property
    def _edges(self) -> list[EdgeRun]:
        by_variant: dict[int, list[SampleRun]] = {}
        for run in self._runs:
            is_empty, elements, count = size_of(run.sample)
            if count and not is_empty and elements <= _MOST_ELEMENTS and isinstance(run.prepared, PreparedSample):
                by_variant.setdefault(id(run.subject), []).append(run)
        return [
            edge
            for runs in by_variant.values()
            for edge in _valid_edges(sorted(runs, key=lambda run: not run.deep), self._families)
        ]


def _valid_edges(runs: Sequence[SampleRun], families: Collection[Family]) -> Iterator[EdgeRun]:
    """The edges to run for one variant. The samples take turns, and each starts at another change, for variety."""
    kernels = runs[0].kernels("kernels")
    is_pointwise = kernels and all(call.is_pointwise for call in kernels)
    skipped = _NOT_IF_POINTWISE if is_pointwise else _ONLY_IF_POINTWISE
    by_trigger: dict[str, list[list[_Candidate]]] = {}
    for turn, run in enumerate(runs[:_MOST_SAMPLES]):
        own: dict[str, list[_Candidate]] = {}
        for number, (trigger, make) in enumerate(_changes(run)):
            own.setdefault(trigger, []).append((run, number, make))
        for trigger, listed in own.items():
            start = turn % len(listed)
            by_trigger.setdefault(trigger, []).append(listed[start:] + listed[:start])
    is_unary = is_pointwise and all(len(run.sample.first) == 1 for run in runs)  # its samples are all alike
    is_linear = Family.VALUES in families and all(map(_is_locally_linear, runs[:_MOST_SAMPLES]))
    for trigger, lists in by_trigger.items():
        gets_one_try = len(kernels) > _MANY_KERNELS or (is_linear and TRIGGERS[trigger].family is Family.VALUES)
        if trigger in skipped or TRIGGERS[trigger].family not in families:
            continue
        candidates = (candidate for turn in zip_longest(*lists) for candidate in turn if candidate)
        valid = filter(None, (_edge_run(trigger, run, number, make, is_linear) for run, number, make in candidates))
        tries = 1 if gets_one_try else _TRIES.get(trigger, _USUAL_TRIES)
        yield from islice(valid, tries)
        if not gets_one_try and not is_unary:
            more = max(_FIRST_ORDER_TRIES.get(trigger, _USUAL_FIRST_ORDER_TRIES) - tries, 0)
            yield from (replace(edge, first_order_only=True) for edge in islice(valid, more))


def _is_locally_linear(run: SampleRun) -> bool:
    """Whether the second difference is zero. Such a function has no second derivative, and needs few value edges."""

    def test() -> bool:
        assert run.differentiable
        problem = run.differentiable.problem.in_double() or run.differentiable.problem
        tangents = tangents_at([problem.inputs[index] for index in problem.wrt])
        ahead, behind = map(FiniteDifferences(problem, problem.wrt, tangents, 1e-4).outputs_at, (1e-4, -1e-4))
        sides = zip(ahead, problem.outputs, behind, strict=True)
        return all(bool(((a + b - 2 * here).abs() <= 1e-13 * (1 + here.abs())).all()) for a, here, b in sides)

    return run.differentiable is None or bool(attempt(test))


def _changes(run: SampleRun) -> Iterator[edges.Edge]:
    sample, prepared = run.sample, run.prepared
    assert isinstance(prepared, PreparedSample)
    if prepared.has_values:
        yield from edges.value_edges(sample)
    yield from chain(edges.shape_edges(sample), edges.dtype_edges(sample), edges.layout_edges(sample))
    for index in prepared.constants:
        if run.differentiable and not run.differentiable.differentiates_by(index):
            yield "constant_input", partial(replace, sample, differentiable=(index,), keeps_outputs=True)


def _edge_run(
    trigger: str, original: SampleRun, number: int, make: Callable[[], Sample | None], is_linear: bool
) -> EdgeRun | None:
    """Make an edge. None if it is no valid call: it raises, misreads an argument, or leaves the domain."""
    assert isinstance(original.prepared, PreparedSample)
    if (sample := attempt(make)) is None:
        return None
    sample = replace(sample, is_ordinary=False, written=original.prepared.written)
    run = replace(original, sample=sample, place=f"{original.place}{EDGE}{number}", deep=False)
    try:
        run.begin("validity")
        if not attempt(edges.uses_its_arguments, original.prepared, sample) or not isinstance(
            run.prepared, PreparedSample
        ):
            return None
    except (WorkerDied, OutOfMemory):
        return None
    problem = run.prepared.problem
    if edges.loses_outputs(original.prepared.problem, problem) or attempt(edges.factors_degenerate_matrix, problem):
        return None
    is_outside = attempt(edges.leaves_domain, original.prepared.problem, problem)
    if is_outside:
        return None
    run.edge = _checksum(original, trigger, number)
    return EdgeRun(trigger, run, original, is_linear)


def _checksum(original: SampleRun, trigger: str, number: int) -> str:
    """A few letters for an edge input. They come from the call's text, since a sample's position differs by release."""
    call = attempt(original.sample.call.describe, original.sample.first)
    digest = hashlib.sha256(f"{original.subject.variant} {call} {trigger} {number}".encode()).digest()
    return base64.b64encode(digest).decode()[:CHECKSUM_LENGTH]


def _own_failures(edge: EdgeRun, steps: Steps) -> list[FailedRun]:
    """The edge's failed runs under exactly these steps, less those that are no fault of the transform."""
    failures = [failed for failed in edge.run.outcome(steps).failures if failed.steps == steps]
    if edge.trigger == "wide_range":
        failures = [failed for failed in failures if not _is_saturation(failed)]
    repeats, repeated_before = (has_repeated_indices(run.sample.first) for run in (edge.run, edge.original))
    if Step.VJP in steps and repeats and not repeated_before:
        failures = [failed for failed in failures if not failed.mismatch]  # the edge made an index repeat
    if any(failed.cause is Cause.RAISES for failed in failures) and not _errors_count(edge, steps):
        return [failed for failed in failures if failed.cause is not Cause.RAISES]
    return failures


def _is_saturation(failed: FailedRun) -> bool:
    """Whether float32 only rounded a small slope to zero at large values. That is no fault, though a NaN there is."""
    mismatch = failed.mismatch
    return bool(mismatch and mismatch.reference is Reference.DOUBLE and all_finite(mismatch.problem.outputs))


def _errors_count(edge: EdgeRun, steps: Steps) -> bool:
    """Whether an error at this edge is a known issue. It is not if ordinary autograd refuses the input too."""
    if edge.trigger == "constant_input":
        return False
    if not any(map(differentiates, steps)):
        return True
    try:
        edge.run.begin("ordinary autograd")
        return bool(edge.run.differentiable and edge.run.differentiable.has_gradients())
    except WorkerDied:
        return False
