"""Judging a result against the same values computed another way: by a loop, the eager run, or ordinary autograd.

A close match passes at once. Anything else is run again in float64, where rounding cannot be mistaken for a fault.
A clear difference at either precision is a wrong result, unless a check in `reference_checks` shows that the
reference cannot be trusted.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from opmatrix.engine import reference_checks, scripts
from opmatrix.engine.call import attempt
from opmatrix.engine.compare import SINGLE, Comparison, Tolerance, compare, compare_types, tolerance_for
from opmatrix.engine.judgement import FailedRun, Judgement, Mismatch, Status, inconclusive, passed
from opmatrix.engine.problem import Problem, Result, Tensors
from opmatrix.engine.references import by_autograd, parts_of
from opmatrix.engine.steps import Vmap
from opmatrix.internals.tensors import inexact
from opmatrix.model.causes import Reason, Reference

MAX_LOOPED_SAMPLES = 16
_CLOSE_IN_A_SEARCH = 5e-5
Pair = tuple[Tensors, Tensors, Problem]
"""Actual values, expected values, and the problem that the expected ones were computed from."""


class Rerunner(Protocol):
    """The part of the `Judge` that runs a transform again, in float64 or along another direction."""

    search: bool

    def result_of(self, problem: Problem) -> Result | None: ...


@dataclass(frozen=True)
class Recomputation:
    """One way to compute a result again."""

    reference: Reference
    subject: str
    pairs: Callable[[Problem, Result], Iterable[Pair]]
    ending: Callable[[Problem], list[str]]
    """A script's lines that define `actual` and `expected`."""


def looped_samples(size: int) -> list[int]:
    """The positions in a batch that the loop covers: all of a small batch, and some evenly spread in a large one."""
    count = min(size, MAX_LOOPED_SAMPLES)
    return [step * (size - 1) // max(count - 1, 1) for step in range(count)]


def members_of(problem: Problem) -> Iterator[tuple[int, Problem]]:
    """Each position that the loop covers, with the inner problem at that member of the batch."""
    step, inner = problem.step, problem.inner
    assert isinstance(step, Vmap) and inner
    for position in looped_samples(step.size):
        yield position, inner.at(step.member(problem.inputs, position))


def _loop_pairs(problem: Problem, result: Result) -> Iterator[Pair]:
    for position, member in members_of(problem):
        yield tuple(output[position] for output in result.outputs), member.outputs, member


def loop_source(problem: Problem) -> str:
    step = problem.step
    assert isinstance(step, Vmap) and problem.inner
    pairs = zip(problem.names, step.dims(len(problem.inputs)), strict=True)
    slices = (name if dim is None else f"{name}.select({dim}, i)" if dim else f"{name}[i]" for name, dim in pairs)
    return f"loop = [{problem.inner.entry}({', '.join(slices)}) for i in range({step.size})]"


def _loop_ending(problem: Problem) -> list[str]:
    return [loop_source(problem), "expected = tuple(map(torch.stack, zip(*loop)))", f"actual = {problem.call_source}"]


def _eager_pairs(problem: Problem, result: Result) -> Iterator[Pair]:
    assert problem.inner
    yield result.outputs, problem.inner.outputs, problem.inner


def _eager_ending(problem: Problem) -> list[str]:
    assert problem.inner
    return [f"expected = {problem.inner.call_source}", f"actual = {problem.call_source}"]


def _primal_pairs(problem: Problem, result: Result) -> Iterator[Pair]:
    assert problem.inner and result.primals is not None
    yield result.primals, inexact(problem.inner.outputs), problem.inner


def _primal_ending(problem: Problem) -> list[str]:
    step, inner = parts_of(problem)
    return [f"expected = {inner.call_source}", f"actual = {step.source_with_value(inner, problem.names)}[0]"]


def _autograd_pairs(problem: Problem, result: Result) -> Iterator[Pair]:
    step, inner = parts_of(problem)
    cotangents = step.cotangents(problem)
    gradients = step.vjp_in(result.outputs, step.primals(inner), cotangents)
    assert gradients is not None
    yield gradients, by_autograd(inner, step.indices(inner), cotangents), problem


LOOP = Recomputation(Reference.LOOP, "result", _loop_pairs, _loop_ending)
EAGER = Recomputation(Reference.PLAIN_RUN, "result", _eager_pairs, _eager_ending)
PRIMAL = Recomputation(Reference.PLAIN_RUN, "value", _primal_pairs, _primal_ending)
AUTOGRAD = Recomputation(Reference.AUTOGRAD, "gradient", _autograd_pairs, lambda problem: [])


def is_close_enough(comparison: Comparison, runner: Rerunner) -> bool:
    """Whether a match at the original dtype is so close that it needs no second run in float64."""
    return comparison.same and (not runner.search or comparison.error <= _CLOSE_IN_A_SEARCH)


def _worst(problem: Problem, result: Result, method: Recomputation) -> tuple[Comparison, Problem, Tolerance]:
    """The worst comparison, the problem that its expected values came from, and the tolerance that it used."""

    def compared(actual: Tensors, expected: Tensors, source: Problem) -> tuple[Comparison, Problem, Tolerance]:
        tolerance = tolerance_for(*problem.inputs, *expected)
        comparison = compare(actual, expected, tolerance) if problem.has_values else compare_types(actual, expected)
        return comparison, problem if comparison.same else source, tolerance

    found = (compared(*pair) for pair in method.pairs(problem, result))
    return max(found, key=lambda one: (one[0].agreement, one[0].error), default=(compare([], []), problem, SINGLE))


def judge_directly(problem: Problem, result: Result, method: Recomputation, runner: Rerunner) -> Judgement:
    def wrong(at: Problem, comparison: Comparison, tolerance: Tolerance) -> Judgement:
        return wrong_result(Mismatch(at, method.reference, comparison, method.subject), method.ending(at), tolerance)

    original, source, tolerance = _worst(problem, result, method)
    if original.of_types:
        return wrong(problem, original, tolerance)
    if not problem.has_values:
        return passed(reason=Reason.TYPES_ONLY)
    if is_close_enough(original, runner):
        return passed(method.reference)
    if problem.is_random:
        return passed(method.reference) if original.same else inconclusive(Reason.RANDOM)
    float64 = None
    if (doubled := problem.in_double()) and doubled is not problem and (again := runner.result_of(doubled)):
        worst = attempt(_worst, doubled, again, method)
        # Other dtypes in this run mean that an option such as `dtype=` was not widened, so the run says nothing.
        if worst and not worst[0].of_types:
            float64, its_source, its_tolerance = worst
            if float64.different:
                reason = _distrust_reason(its_source, float64)
                return inconclusive(reason) if reason else wrong(doubled, float64, its_tolerance)
    if original.different:
        # Each dtype has its own kernel, so a pass in float64 does not excuse a clear difference by itself.
        reason = _distrust_reason(source, original) or _noise_reason(problem, source, method, original, runner)
        if not reason:
            return wrong(problem, original, tolerance)
        if reason is not Reason.SENSITIVE or not (float64 and float64.same):
            return inconclusive(reason)
    if (float64 or original).same:
        return passed(method.reference, reason=None if original.same else Reason.ROUNDING)
    return inconclusive(Reason.SLIGHT if original.reference_is_finite else Reason.NOT_FINITE)


def _distrust_reason(source: Problem, comparison: Comparison) -> Reason | None:
    """Why the expected values, which `source` gave, cannot be trusted. None if they can."""
    if comparison.error < SINGLE.wrong and reference_checks.looks_half_precision(source.outputs):
        return Reason.SLIGHT
    if not all(tensor.is_cpu for tensor in source.inputs) and reference_checks.has_repeated_indices(source.inputs):
        return Reason.REPEATED_INDICES  # parallel writes to one element have no order
    if reason := reference_checks.arbitrary_result(source):
        return reason
    return Reason.SENSITIVE if reference_checks.is_sensitive(source, comparison) else None


def _noise_reason(
    problem: Problem, source: Problem, method: Recomputation, comparison: Comparison, runner: Rerunner
) -> Reason | None:
    """SENSITIVE if either side loses many digits. A transform may decompose a kernel that computes in more bits."""

    def actual(inputs: Tensors) -> Tensors:
        result = problem.at(inputs).run()
        return result.primals if method is PRIMAL and result.primals else result.outputs

    if reference_checks.loses_precision(source, comparison):
        return Reason.SENSITIVE
    if method is PRIMAL and not runner.search:
        return None  # a user's function that is accurate by itself must not lose digits because a derivative is taken
    return Reason.SENSITIVE if reference_checks.is_sensitive(problem, comparison, actual) else None


def wrong_result(
    mismatch: Mismatch, ending: Sequence[str], tolerance: Tolerance, extra: Mapping[str, Tensor] | None = None
) -> Judgement:
    """The judgement WRONG. If the problem has a source, a script with this `ending` must show the mismatch too."""
    script = ""
    if mismatch.problem.plain.source:
        lines = [*ending, *scripts.assertion(mismatch.comparison, tolerance)]
        if not (script := scripts.showing_mismatch(mismatch.problem, lines, extra)):
            return inconclusive(Reason.NOT_REPRODUCED, mismatch.describe())
    return Judgement(Status.WRONG, failure=FailedRun.wrong(mismatch, script=lambda: script))
