"""Judging vmap against a loop, for every way of batching a problem."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.func import vmap

from opmatrix.engine.compare import SINGLE, Tolerance, compare, compare_types, identical, tolerance_for
from opmatrix.engine.observe import Observation, observe
from opmatrix.model.causes import Cause
from opmatrix.model.messages import brief, classify
from opmatrix.probe import repro
from opmatrix.probe.doubts import doubt_about, has_repeated_indices, looks_half_precision
from opmatrix.probe.outcome import Finding, Outcome, Status, failed, inconclusive, raised
from opmatrix.probe.problem import Problem, Tensors
from opmatrix.probe.watch import Watch

RANDOMNESS = 'randomness="different"'
BY_TYPE = "judged by shape and dtype alone"
SAME_SHAPE = "every member's result has the same shape"
WRITTEN = "the tensors that it writes to are batched"
_WRITES_TO_AN_ARGUMENT = "will be updated in place"
_SLICES_FAIL = "a loop over the batch's slices fails too"
_ALIKE = "the members of its batch could not be made to differ"
_PLAINLY_EQUAL = Tolerance(rounding=5e-5, miss=float("inf"), floor=1e-4)
"""A match this close at the probed dtype needs no second run in double precision."""


@dataclass(frozen=True)
class _Batch:
    """Two members that differ in the batched inputs."""

    problem: Problem
    batched: frozenset[int]

    @cached_property
    def _mixed(self) -> tuple[Tensors, Tensors] | None:
        """The second draw's batched inputs among the first's, and their outputs; None if that is no valid call."""
        problem = self.problem
        pairs = enumerate(zip(problem.first, problem.second, strict=True))
        inputs = tuple(second if index in self.batched else first for index, (first, second) in pairs)
        try:
            return inputs, problem.function(*inputs)
        except Exception:
            return None

    @cached_property
    def is_ragged(self) -> bool:
        """Whether the two draws give results of different shapes, which not even a loop can stack."""
        return self._mixed is not None and not compare_types(self._mixed[1], self.problem.outputs).same

    @property
    def _second(self) -> tuple[Tensors, Tensors]:
        """The second member and its outputs. It repeats the first where the second draw will not do."""
        return (self.problem.first, self.problem.outputs) if self._mixed is None or self.is_ragged else self._mixed

    @property
    def members(self) -> tuple[Tensors, Tensors]:
        return self.problem.first, self._second[0]

    @cached_property
    def looped(self) -> list[torch.Tensor]:
        return [torch.stack(pair) for pair in zip(self.problem.outputs, self._second[1], strict=True)]

    def dims(self, last: bool) -> repro.Dims:
        first = self.problem.first
        return tuple((each.dim() if last else 0) if index in self.batched else None for index, each in enumerate(first))

    def inputs(self, dims: repro.Dims) -> list[torch.Tensor]:
        return [a if dim is None else torch.stack((a, b), dim) for a, b, dim in zip(*self.members, dims, strict=True)]

    def loops_over_slices(self, dims: repro.Dims) -> bool:
        pairs = list(zip(self.inputs(dims), dims, strict=True))
        try:
            for member in range(2):
                self.problem.function(*(each if dim is None else each.select(dim, member) for each, dim in pairs))
        except Exception:
            return False
        return True

    def script(self, dims: repro.Dims, shows: str, tolerance: Tolerance | None = None) -> repro.Script:
        return lambda fidelity: repro.batching_script(self.problem, self.inputs(dims), dims, shows, tolerance)(fidelity)

    def run(self, dims: repro.Dims, watch: Watch) -> Observation:
        function, inputs = vmap(self.problem.function, dims, randomness=self.problem.randomness), self.inputs(dims)
        return watch.transformed(
            lambda: observe(lambda: function(*inputs)), repro.unchecked(self.script(dims, "error"))
        )


def _batched_sets(problem: Problem) -> Iterator[frozenset[int]]:
    everything = frozenset(range(len(problem.first)))
    yield from dict.fromkeys([everything, *(problem.written | frozenset(group) for group in problem.groups)])


def judge_batching(problem: Problem, in_double: Callable[[], Problem], watch: Watch) -> Outcome:
    trials: list[Outcome] = []
    writes = bool(problem.written) and len(problem.groups) > 1
    batches = [_Batch(problem, batched) for batched in _batched_sets(problem)]
    for batch in batches:
        for dims in dict.fromkeys([batch.dims(last=False), batch.dims(last=True)]):
            try:
                observation = batch.run(dims, watch)
            except Exception as trouble:
                trials.append(inconclusive(f"its tensors cannot be stacked ({brief(trouble, 100)})"))
                continue
            message = str(observation.error or "")
            if message and not problem.is_random and classify(message).cause is Cause.RANDOMNESS:
                # It drew no numbers this time, as with p=0, and vmap asks all the same.
                random = replace(problem, is_random=True)
                return judge_batching(random, lambda: replace(in_double(), is_random=True), watch)
            if _WRITES_TO_AN_ARGUMENT in message and trials and trials[0].status is Status.PASSED:
                writes = True  # a write that changed no value, and so went unseen
                continue
            trials.append(_judge_trial(batch, dims, observation, in_double, watch))
    conditions = {
        RANDOMNESS: problem.is_random,
        BY_TYPE: not (problem.has_values or problem.is_random),
        WRITTEN: writes,
        SAME_SHAPE: any(batch.is_ragged for batch in batches),
    }
    return _combined(trials, tuple(condition for condition, holds in conditions.items() if holds))


def _combined(trials: Sequence[Outcome], conditions: tuple[str, ...]) -> Outcome:
    judged = [trial for trial in trials if trial.note not in (_SLICES_FAIL, _ALIKE)] or trials
    worst = min(judged, key=lambda trial: (trial.status is not Status.FAILED, trial.status is Status.PASSED))
    passed = [trial for trial in trials if trial.status is Status.PASSED]
    return Outcome(
        worst.status,
        worst.note,
        [finding for trial in trials for finding in trial.findings],
        conditions,
        works_somehow=bool(passed),
        works_somehow_fast=any(not trial.findings for trial in passed),
    )


def _context(problem: Problem, dims: repro.Dims) -> str:
    if None not in dims and not any(dims):
        return ""
    batched = [(name, dim) for name, dim in zip(problem.names, dims, strict=True) if dim is not None]
    roles = {"x": "tensor", "u": "cotangent", "t": "tangent"}
    names = [f"{roles[name[0]]} {int(name[1:]) + 1}" for name, _ in batched]
    which = "all tensors" if None not in dims else "only " + ", ".join(names if len(names) < 4 else [*names[:2], "..."])
    return f"with {which} batched{' along the last dimension' if any(dims) else ''}, "


def _judge_trial(
    batch: _Batch, dims: repro.Dims, observation: Observation, in_double: Callable[[], Problem], watch: Watch
) -> Outcome:
    error = observation.error
    if error and not batch.loops_over_slices(dims):
        outcome = inconclusive(_SLICES_FAIL)
    elif error:
        script = repro.showing_error(batch.script(dims, "error"), error)
        outcome = failed(raised(error, script, _context(batch.problem, dims)))
    else:
        try:
            outcome = _judge_values(batch, dims, observation.value, in_double, watch)
        except Exception as trouble:
            outcome = inconclusive(f"the loop gives nothing to compare with ({brief(trouble, 100)})")
    if kernels := observation.fallbacks:
        message = f"{_context(batch.problem, dims)}no batching rule for {', '.join(kernels)}, so vmap loops."
        outcome.findings.append(
            Finding(Cause.FALLBACK, message, repro.showing_fallback(batch.script(dims, "fallback")), kernels)
        )
    return outcome


def _judge_values(
    batch: _Batch, dims: repro.Dims, got: Tensors, in_double: Callable[[], Problem], watch: Watch
) -> Outcome:
    types = compare_types(got, batch.looped)
    if not types.same:
        return _accusation(batch, dims, types.detail, None)
    if not any(each.numel() for each in got):
        return inconclusive("the result has no elements")
    if not batch.problem.has_values:
        return Outcome(Status.PASSED)
    if compare(got, batch.looped, _PLAINLY_EQUAL).same:
        return inconclusive(_ALIKE) if all(map(identical, *batch.members)) else Outcome(Status.PASSED)
    wide = _Batch(in_double(), batch.batched)
    observation = wide.run(dims, watch)
    if observation.error is None:
        outcome = _against_loop(wide, dims, observation.value)
        # The dtype picks the kernel, so a gross miss at the probed dtype is not excused by a pass in double.
        if outcome.status is not Status.PASSED or not compare(got, batch.looped).different:
            return outcome
    return _against_loop(batch, dims, got)


def _against_loop(batch: _Batch, dims: repro.Dims, got: Tensors) -> Outcome:
    tolerance = tolerance_for(*batch.problem.first, *batch.looped)
    comparison = compare(got, batch.looped, tolerance)
    if comparison.same:
        return Outcome(Status.PASSED)
    if not comparison.different or (comparison.error < SINGLE.miss and looks_half_precision(batch.looped)):
        return inconclusive(_unclear(comparison.detail))
    for member in batch.members:
        if doubt := doubt_about(batch.problem.function, member, nudge=True):
            return inconclusive(doubt)
        if member[0].device.type != "cpu" and has_repeated_indices(member):
            return inconclusive("its indices repeat, and parallel writes have no order")
    return _accusation(batch, dims, comparison.detail, tolerance)


def _unclear(detail: str) -> str:
    return detail if "finite" in detail else "vmap and the loop differ by little more than rounding"


def _accusation(batch: _Batch, dims: repro.Dims, detail: str, tolerance: Tolerance | None) -> Outcome:
    script = repro.showing_miss(batch.script(dims, "values", tolerance), any_floats=True)
    if not script:
        return inconclusive("a miss did not reproduce")
    message = f"{_context(batch.problem, dims)}vmap differs from a loop: {detail}."
    return failed(Finding(Cause.WRONG_RESULT, message, lambda: script))
