"""Judging a result against the same values computed another way: by a loop, the eager run, or ordinary autograd."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from opmatrix.engine import reference_checks, scripts
from opmatrix.engine.compare import SAME, SINGLE, Comparison, Tolerance, compare, compare_types, tolerance_for
from opmatrix.engine.derivative_steps import Derivative
from opmatrix.engine.judgement import FailedRun, Judgement, Mismatch, Status, inconclusive, passed
from opmatrix.engine.observe import attempt
from opmatrix.engine.problem import Problem, Result, Tensors
from opmatrix.engine.steps import Vmap
from opmatrix.internals.tensors import inexact
from opmatrix.model.causes import Reason, Reference

MAX_LOOPED_SAMPLES = 16
_PLAINLY_EQUAL = 5e-5


class Runner(Protocol):
    @property
    def search(self) -> bool: ...

    def result_of(self, problem: Problem | None) -> Result | None: ...


class Pair(NamedTuple):
    actual: Tensors
    expected: Tensors
    source: Problem
    """The problem that `expected` was computed from."""


class Check(NamedTuple):
    """One way to compute a result again."""

    reference: Reference
    subject: str
    pairs: Callable[[Problem, Result], Iterator[Pair]]
    ending: Callable[[Problem], list[str]]
    """A script's lines that define `actual` and `expected`."""


def looped_samples(size: int) -> list[int]:
    count = min(size, MAX_LOOPED_SAMPLES)
    return [step * (size - 1) // max(count - 1, 1) for step in range(count)]


def members_of(problem: Problem) -> Iterator[tuple[int, Problem]]:
    """The inner problem at each member of the batch that the loop covers."""
    step, inner = problem.step, problem.inner
    assert isinstance(step, Vmap) and inner
    for position in looped_samples(step.size):
        yield position, inner.at(step.member(problem.inputs, position))


def _loop_pairs(problem: Problem, result: Result) -> Iterator[Pair]:
    for position, member in members_of(problem):
        yield Pair(tuple(output[position] for output in result.outputs), member.outputs, member)


def loop_source(problem: Problem) -> list[str]:
    step = problem.step
    assert isinstance(step, Vmap) and problem.inner
    pairs = zip(problem.names, step.dims(len(problem.inputs)), strict=True)
    slices = (name if dim is None else f"{name}.select({dim}, i)" if dim else f"{name}[i]" for name, dim in pairs)
    return [f"loop = [{problem.inner.entry}({', '.join(slices)}) for i in range({step.size})]"]


def _loop_ending(problem: Problem) -> list[str]:
    return [*loop_source(problem), "expected = tuple(map(torch.stack, zip(*loop)))", f"actual = {problem.call_source}"]


def _eager_pairs(problem: Problem, result: Result) -> Iterator[Pair]:
    assert problem.inner
    yield Pair(result.outputs, problem.inner.outputs, problem.inner)


def _eager_ending(problem: Problem) -> list[str]:
    assert problem.inner
    return [f"expected = {problem.inner.call_source}", f"actual = {problem.call_source}"]


def _primal_pairs(problem: Problem, result: Result) -> Iterator[Pair]:
    assert problem.inner and result.primals is not None
    yield Pair(result.primals, inexact(problem.inner.outputs), problem.inner)


def _primal_ending(problem: Problem) -> list[str]:
    assert isinstance(problem.step, Derivative) and problem.inner
    return [f"expected = {problem.inner.call_source}", f"actual = {problem.step.source_with_value(problem)}[0]"]


LOOP = Check(Reference.LOOP, "result", _loop_pairs, _loop_ending)
EAGER = Check(Reference.PLAIN_RUN, "result", _eager_pairs, _eager_ending)
PRIMAL = Check(Reference.PLAIN_RUN, "value", _primal_pairs, _primal_ending)


def is_plainly_equal(comparison: Comparison, runner: Runner) -> bool:
    """Whether a match at the dtype in use is close enough to need no second run in double precision."""
    return comparison.same and (not runner.search or comparison.error <= _PLAINLY_EQUAL)


def _worst(problem: Problem, result: Result, check: Check) -> tuple[Comparison, Problem, Tolerance]:
    worst: tuple[Comparison, Problem, Tolerance] | None = None
    for pair in check.pairs(problem, result):
        tolerance = tolerance_for(*problem.inputs, *pair.expected)
        if problem.has_values:
            comparison = compare(pair.actual, pair.expected, tolerance)
        else:
            comparison = compare_types(pair.actual, pair.expected)
        if worst is None or comparison[:2] > worst[0][:2]:
            worst = (comparison, problem if comparison.same else pair.source, tolerance)
    return worst or (SAME, problem, SINGLE)


def judge_directly(problem: Problem, result: Result, check: Check, runner: Runner) -> Judgement:
    narrow, source, tolerance = _worst(problem, result, check)
    if narrow.of_types:
        return _wrong_result(problem, check, narrow, tolerance)
    if not problem.has_values:
        return passed(reason=Reason.TYPES_ONLY)
    if is_plainly_equal(narrow, runner):
        return passed(check.reference)
    if problem.is_random:
        return passed(check.reference) if narrow.same else inconclusive(Reason.RANDOM)
    wide = problem.in_double()
    again = runner.result_of(wide) if wide is not problem else None
    settled = attempt(_worst, wide, again, check) if wide and again else None
    if settled and settled[0].of_types:
        settled = None  # widening the tensors does not widen a dtype among the options
    if wide and settled and settled[0].different:
        doubt = _doubt(settled[1], settled[0])
        return inconclusive(doubt) if doubt else _wrong_result(wide, check, settled[0], settled[2])
    if narrow.different:
        # The dtype picks the kernel, so a pass in double precision does not excuse a gross miss.
        doubt = _doubt(source, narrow) or (Reason.SENSITIVE if _is_noisy(problem, source, check, narrow) else None)
        if not doubt:
            return _wrong_result(problem, check, narrow, tolerance)
        if doubt is not Reason.SENSITIVE or not (settled and settled[0].same):
            return inconclusive(doubt)
    if settled[0].same if settled else narrow.same:
        return passed(check.reference, reason=None if narrow.same else Reason.ROUNDING)
    return inconclusive(Reason.SLIGHT if narrow.reference_is_finite else Reason.NOT_FINITE)


def _is_noisy(problem: Problem, source: Problem, check: Check, miss: Comparison) -> bool:
    """Either side may be the one that loses digits: a transform decomposes kernels that compute in more bits."""

    def actual(inputs: Tensors) -> Tensors:
        result = problem.at(inputs).run()
        return result.primals if check is PRIMAL and result.primals else result.outputs

    return reference_checks.loses_precision(source, miss) or reference_checks.is_sensitive(problem, miss, actual)


def _doubt(source: Problem, miss: Comparison) -> Reason | None:
    if miss.of_types:
        return None
    if miss.error < SINGLE.miss and reference_checks.looks_half_precision(source.outputs):
        return Reason.SLIGHT
    if any(tensor.device.type != "cpu" for tensor in source.inputs) and reference_checks.has_repeated_indices(
        source.inputs
    ):
        return Reason.REPEATED_INDICES  # parallel writes have no order
    return reference_checks.arbitrary_result(source) or (
        Reason.SENSITIVE if reference_checks.is_sensitive(source, miss) else None
    )


def _wrong_result(problem: Problem, check: Check, comparison: Comparison, tolerance: Tolerance) -> Judgement:
    mismatch = Mismatch(problem, check.reference, comparison, check.subject)
    return wrong_result(mismatch, lambda: check.ending(problem), tolerance)


def wrong_result(
    mismatch: Mismatch,
    ending: Callable[[], Sequence[str]],
    tolerance: Tolerance,
    extra: Mapping[str, Tensor] | None = None,
) -> Judgement:
    """A wrong result, provided that its script shows it."""
    if not mismatch.problem.plain.source:
        return Judgement(Status.WRONG, failure=FailedRun.wrong(mismatch))
    script = scripts.showing_miss(
        mismatch.problem, [*ending(), *scripts.assertion(mismatch.comparison, tolerance)], extra
    )
    if not script:
        return inconclusive(Reason.NOT_REPRODUCED, mismatch.describe())
    return Judgement(Status.WRONG, failure=FailedRun.wrong(mismatch, script=lambda: script))
