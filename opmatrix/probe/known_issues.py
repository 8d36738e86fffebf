"""The search for known issues: which edge inputs are valid, which transforms each is run under, and what is kept."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from torch import Tensor

from opmatrix.engine.compare import SINGLE, compare_types, compare_values, identical
from opmatrix.engine.observe import OutOfMemory, attempt
from opmatrix.engine.problem import Tensors, merged
from opmatrix.internals.kernels import KernelCall, record_kernels
from opmatrix.model.causes import Cause
from opmatrix.model.reasons import Reason
from opmatrix.model.transforms import transform_named
from opmatrix.model.triggers import TRIGGERS, Family
from opmatrix.probe import edges
from opmatrix.probe.failures import Found, size_of
from opmatrix.probe.outcome import Fault
from opmatrix.probe.prepare import PreparedSample
from opmatrix.probe.sample_run import SampleRun, simpler_than
from opmatrix.probe.watch import WorkerDied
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
"""How many valid edges of one trigger a variant gets."""
_MANY_KERNELS = 12
"""A call that runs more is made of operators that have rows of their own, and gets one edge of each trigger."""
_BLIND_TO_SHAPE = ("more_dims", "fewer_dims", "equal_sizes", "transposed", "ties")
"""What cannot matter to a function of single elements."""
_MOST_SAMPLES = 6
_MOST_ELEMENTS = 1500
_NO_DERIVATIVE = (Reason.UNSTEADY, Reason.NOT_FINITE)


class EdgeRun(NamedTuple):
    trigger: str
    run: SampleRun
    original: SampleRun

    def is_tried(self, steps: Steps) -> bool:
        first, follow_ups = _STEPS[TRIGGERS[self.trigger].family]
        if steps not in first and steps not in follow_ups:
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
    def __init__(self, runs: Sequence[SampleRun]) -> None:
        self._runs = runs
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
            edge for runs in by_variant.values() for edge in _valid_edges(sorted(runs, key=lambda run: not run.deep))
        ]


def _valid_edges(runs: Sequence[SampleRun]) -> Iterator[EdgeRun]:
    """The samples take turns, and each starts at another change, so that a few tries cover many options."""
    by_trigger: dict[str, list[list[EdgeRun]]] = {}
    kernels = _kernels(runs[0])
    is_pointwise = all(call.is_pointwise for call in kernels)
    for turn, run in enumerate(runs[:_MOST_SAMPLES]):
        own: dict[str, list[EdgeRun]] = {}
        written = run.prepared.written if isinstance(run.prepared, PreparedSample) else frozenset()
        for number, (trigger, sample) in enumerate(_changes(run, is_pointwise)):
            edge = replace(
                run,
                sample=replace(sample, is_ordinary=False, written=written),
                place=f"{run.place}, edge {number}",
                deep=False,
            )
            own.setdefault(trigger, []).append(EdgeRun(trigger, edge, run))
        for trigger, listed in own.items():
            start = turn % len(listed)
            by_trigger.setdefault(trigger, []).append(listed[start:] + listed[:start])
    for trigger, lists in by_trigger.items():
        valid = (edge for edge in chain.from_iterable(zip_longest(*lists)) if edge and _is_valid(edge))
        yield from islice(valid, 1 if len(kernels) > _MANY_KERNELS else _TRIES.get(trigger, _USUAL_TRIES))


def _kernels(run: SampleRun) -> list[KernelCall]:
    copies = [tensor.clone() for tensor in run.sample.first]
    return attempt(record_kernels, lambda: run.sample.call(copies)) or []


def _changes(run: SampleRun, is_pointwise: bool) -> Iterator[edges.Edge]:
    sample, prepared = run.sample, run.prepared
    assert isinstance(prepared, PreparedSample)
    families = [edges.shape_edges(sample), edges.dtype_edges(sample), edges.layout_edges(sample)]
    for family in [edges.value_edges(sample, is_pointwise)] * prepared.has_values + families:
        for trigger, edge in attempt(list, family) or ():
            if not (is_pointwise and len(sample.first) == 1 and trigger in _BLIND_TO_SHAPE):
                yield trigger, edge
    for index in prepared.constants:
        if run.differentiable and not run.differentiable.differentiates_by(index):
            yield "constant_input", replace(sample, differentiable=(index,), keeps_outputs=True)


def _is_valid(edge: EdgeRun) -> bool:
    """Whether the plain call works, and not by accident."""
    try:
        edge.run.begin("validity")
        if not attempt(_has_meant_shapes, edge):
            return False
        prepared = edge.run.prepared
    except (WorkerDied, OutOfMemory):
        return False
    return isinstance(prepared, PreparedSample) and all(output.numel() for output in prepared.problem.outputs)


def _has_meant_shapes(edge: EdgeRun) -> bool:
    """Kernels that do not check a shape ignore part of a larger argument, or read past the end of a smaller one."""
    assert isinstance(edge.original.prepared, PreparedSample)
    original, inputs = edge.original.prepared.problem, edge.run.sample.first
    changed = [index for index, old in enumerate(original.inputs) if old.shape != inputs[index].shape]
    if not changed or len(inputs) == 1:
        return True
    reranked = [index for index in changed if inputs[index].dim() != original.inputs[index].dim()]
    if edge.original.prepared.written.intersection(reranked if len(changed) > 1 else changed) - {0}:
        return False  # a kernel that trusts its size would write past its end
    if not edges.is_well_formed(edge.original.sample, edge.run.sample):
        return False
    outputs = original.call(inputs)

    def with_input(index: int, tensor: Tensor) -> Tensors | None:
        return attempt(original.call, merged(inputs, [index], [tensor]))

    if grown := [index for index in reranked if inputs[index].dim() > original.inputs[index].dim()]:
        part = with_input(grown[0], inputs[grown[0]][0])
        return part is None or not (
            all(map(identical, outputs, part)) if original.has_values else compare_types(outputs, part).same
        )
    if len(changed) > 1 or [output.shape for output in outputs] != [output.shape for output in original.outputs]:
        return True
    # With results of the same shapes, the smaller argument has to act as if it were broadcast.
    index = changed[0]
    expanded = with_input(index, inputs[index].expand(original.inputs[index].shape).contiguous())
    return expanded is not None and (not original.has_values or not compare_values(outputs, expanded, SINGLE).different)


def _own_faults(edge: EdgeRun, steps: Steps) -> list[Fault]:
    faults = [fault for fault in edge.run.outcome(steps).failures if fault.steps == steps]
    if any(fault.cause is Cause.RAISES for fault in faults) and not _errors_count(edge, steps):
        return [fault for fault in faults if fault.cause is not Cause.RAISES]
    return faults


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
