"""The search for known issues: which edge inputs are valid, which transforms each is run under, and what is kept."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from opmatrix.engine.compare import all_finite
from opmatrix.engine.directions import tangents_at
from opmatrix.engine.judgement import FailedRun
from opmatrix.engine.observe import OutOfMemory, attempt
from opmatrix.engine.problem import merged
from opmatrix.engine.reference_checks import has_repeated_indices
from opmatrix.internals.tracing import record_kernels
from opmatrix.model.causes import Cause, Reason, Reference
from opmatrix.model.transforms import Step, transform_named
from opmatrix.model.triggers import TRIGGERS, Family
from opmatrix.probe import edges
from opmatrix.probe.failures import Found, size_of
from opmatrix.probe.prepare import PreparedSample
from opmatrix.probe.sample_run import SampleRun, simpler_than
from opmatrix.probe.samples import Sample
from opmatrix.probe.validity import factors_degenerate_matrix, has_meant_arguments, leaves_domain
from opmatrix.probe.watch import EDGE, WorkerDied
from opmatrix.probe.ways import Steps, differentiates

_COLUMNS = {
    Family.VALUES: ("vjp jvp jvpvjp vjpvjp vjpjvp", "jvpjvp"),
    Family.SHAPES: ("vmap vjp jvp vmapvjp", "vmapjvp"),
    Family.DTYPES: ("vmap vjp jvp", "jvpvjp vmapvjp"),
    Family.LAYOUTS: ("vmap vjp jvp vmapvjp", ""),
    Family.ARGUMENTS: ("jvp vjp", ""),
}
"""Where each kind of edge is tried, and where a fault is followed up. Columns built on these share their issues."""
_STEPS = {
    family: [[transform_named(name).steps for name in names.split()] for names in both]
    for family, both in _COLUMNS.items()
}
_TRIES = {"zero": 4, "equal_sizes": 5, "zero_dim": 4, "complex": 3, "sparse": 1, "autocast": 1, "transposed": 1}
_USUAL_TRIES = 2
"""How many valid edges of one trigger a variant gets under all its columns."""
_FIRST_ORDER_TRIES = {"more_dims": 8, "whole_numbers": 10, "sparse": 2, "transposed": 2}
_USUAL_FIRST_ORDER_TRIES = 5
"""How many it gets under a single step, which costs far less."""
_MANY_KERNELS = 12
"""A call that runs more is made of operators that have rows of their own, and gets one edge of each trigger."""
_POINTLESS_IF_POINTWISE = (
    "identity",
    "singular",
    "fewer_dims",
    "equal_sizes",
    "broadcast",
    "transposed",
    "channels_last",
)
_ONLY_IF_POINTWISE = ("real_and_integer",)
"""Pointwise kernels promote integers by design. Others take them by accident."""
_Candidate = tuple[SampleRun, int, Callable[[], Sample | None]]
_MOST_SAMPLES = 10
_MOST_ELEMENTS = 1500
_NO_DERIVATIVE = (Reason.UNSTEADY, Reason.NOT_FINITE)


class EdgeRun(NamedTuple):
    trigger: str
    run: SampleRun
    original: SampleRun
    is_linear: bool
    first_order_only: bool = False
    """Whether composed transforms wait for a fault under a single step."""

    def is_tried(self, steps: Steps) -> bool:
        first, follow_ups = _STEPS[TRIGGERS[self.trigger].family]
        if self.first_order_only:
            follow_ups = [*(each for each in first if len(each) > 1), *follow_ups]
            first = [each for each in first if len(each) == 1]
        if steps not in first and steps not in follow_ups:
            return False
        if self.is_linear and sum(map(differentiates, steps)) > 1:
            return False
        # An edge shows something only where the sample works without it, and where its inner derivative exists.
        if self.original.outcome(steps).cause is not Cause.PASSED:
            return False
        if steps in follow_ups and not any(
            self.is_tried(other) and self.run.outcome(other).failures for other in first
        ):
            return False
        return all(self.run.outcome(simpler).reason not in _NO_DERIVATIVE for simpler in simpler_than(steps))


class EdgeSearch:
    def __init__(self, runs: Sequence[SampleRun], families: Collection[Family]) -> None:
        self._runs = runs
        self._families = families
        self._found: dict[Steps, list[tuple[str, Found]]] = {}

    def faults(self, steps: Steps) -> list[tuple[str, Found]]:
        """Each with its trigger."""
        if steps not in self._found:
            found = [pair for simpler in simpler_than(steps) for pair in self.faults(simpler)]
            for edge in self._edges:
                with contextlib.suppress(OutOfMemory):  # a value that is read as a size
                    if edge.is_tried(steps):
                        found += [(edge.trigger, (edge.run, fault)) for fault in _own_faults(edge, steps)]
            self._found[steps] = found
        return self._found[steps]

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
    """The samples take turns, and each starts at another change, so that a few tries cover many options."""
    runs[0].begin("kernels")
    copies = [tensor.clone() for tensor in runs[0].sample.first]
    kernels = attempt(record_kernels, lambda: runs[0].sample.call(copies)) or []
    is_pointwise = kernels and all(call.is_pointwise for call in kernels)
    pointless = _POINTLESS_IF_POINTWISE if is_pointwise else _ONLY_IF_POINTWISE
    by_trigger: dict[str, list[list[_Candidate]]] = {}
    for turn, run in enumerate(runs[:_MOST_SAMPLES]):
        own: dict[str, list[_Candidate]] = {}
        for number, (trigger, make) in enumerate(_changes(run)):
            own.setdefault(trigger, []).append((run, number, make))
        for trigger, listed in own.items():
            start = turn % len(listed)
            by_trigger.setdefault(trigger, []).append(listed[start:] + listed[:start])
    is_alike = is_pointwise and all(len(run.sample.first) == 1 for run in runs)  # its samples differ in little
    is_linear = all(map(_is_locally_linear, runs[:_MOST_SAMPLES]))
    for trigger, lists in by_trigger.items():
        is_dull = len(kernels) > _MANY_KERNELS or (is_linear and TRIGGERS[trigger].family is Family.VALUES)
        if trigger in pointless or TRIGGERS[trigger].family not in families:
            continue
        candidates = (candidate for turn in zip_longest(*lists) for candidate in turn if candidate)
        valid = filter(None, (_edge_run(trigger, run, number, make, is_linear) for run, number, make in candidates))
        tries = 1 if is_dull else _TRIES.get(trigger, _USUAL_TRIES)
        yield from islice(valid, tries)
        if not is_dull and not is_alike:
            more = max(_FIRST_ORDER_TRIES.get(trigger, _USUAL_FIRST_ORDER_TRIES) - tries, 0)
            yield from (edge._replace(first_order_only=True) for edge in islice(valid, more))


def _is_locally_linear(run: SampleRun) -> bool:
    """Such a function has no second derivative to get wrong, and its first depends on values only at kinks."""

    def test() -> bool:
        assert run.differentiable
        problem = run.differentiable.problem.in_double() or run.differentiable.problem
        tangents = tangents_at([problem.inputs[index] for index in problem.wrt])
        ahead, behind = (
            problem.call(
                merged(
                    problem.inputs,
                    problem.wrt,
                    [problem.inputs[i] + step * v for i, v in zip(problem.wrt, tangents, strict=True)],
                )
            )
            for step in (1e-4, -1e-4)
        )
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
    """None unless the plain call works, and not by accident."""
    assert isinstance(original.prepared, PreparedSample)
    if (sample := attempt(make)) is None:
        return None
    sample = replace(sample, is_ordinary=False, written=original.prepared.written)
    run = replace(original, sample=sample, place=f"{original.place}{EDGE}{number}", deep=False)
    try:
        run.begin("validity")
        if not attempt(has_meant_arguments, original.prepared, sample) or not isinstance(run.prepared, PreparedSample):
            return None
    except (WorkerDied, OutOfMemory):
        return None
    problem = run.prepared.problem
    if not all(output.numel() for output in problem.outputs) or attempt(factors_degenerate_matrix, problem):
        return None
    return (
        None
        if attempt(leaves_domain, original.prepared.problem, problem)
        else EdgeRun(trigger, run, original, is_linear)
    )


def _own_faults(edge: EdgeRun, steps: Steps) -> list[FailedRun]:
    faults = [fault for fault in edge.run.outcome(steps).failures if fault.steps == steps]
    if edge.trigger == "wide_range":
        faults = [fault for fault in faults if not _is_saturation(fault)]
    if Step.VJP in steps and has_repeated_indices(edge.run.sample.first) > has_repeated_indices(
        edge.original.sample.first
    ):
        faults = [fault for fault in faults if not fault.mismatch]  # resizing has made two writes meet
    if any(fault.cause is Cause.RAISES for fault in faults) and not _errors_count(edge, steps):
        return [fault for fault in faults if fault.cause is not Cause.RAISES]
    return faults


def _is_saturation(fault: FailedRun) -> bool:
    """At large values, single precision rounds a small slope to zero. That is no fault, as an overflow to NaN is."""
    mismatch = fault.mismatch
    return bool(mismatch and mismatch.reference is Reference.DOUBLE and all_finite(mismatch.problem.outputs))


def _errors_count(edge: EdgeRun, steps: Steps) -> bool:
    """Where ordinary autograd refuses the input too, an error says that no derivative exists there."""
    if edge.trigger == "constant_input":
        return False
    if not any(map(differentiates, steps)):
        return True
    try:
        edge.run.begin("ordinary autograd")
        return bool(edge.run.differentiable and edge.run.differentiable.has_gradients())
    except WorkerDied:
        return False
