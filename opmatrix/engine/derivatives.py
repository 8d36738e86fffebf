"""Judging a derivative.

Finite differences decide. Forward and reverse mode often share a formula, above all at second order, so their
agreement proves little. But finite differences fail in ways of their own, and most of this file tells those failures
from a wrong derivative. The checks run from cheap to costly, and the first that settles the matter ends them:

1. The function's value, which a derivative transform returns too, must equal that of a plain run. The derivative
   must have the right shapes and dtypes.
2. For a user's own inputs, reverse mode must equal ordinary autograd.
3. The derivative along one random direction is compared with central differences of the function in float64. Nearly
   every call passes here.
4. Otherwise the transform runs again in float64, and `_against_differences` compares that. It tries a larger epsilon,
   and directions that keep a matrix symmetric or triangular. If the estimates disagree among themselves, as at a
   kink, they are "unsteady" and prove nothing. A slight difference is followed up along other directions.
5. A clear difference from steady estimates is a wrong result, unless `_benign_mismatch` finds an innocent reason,
   such as a `detach` in the function.
6. If float64 passes, the result at the original dtype must still be close to it, since each dtype has its own kernel.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace

import torch

from opmatrix.engine import reference_checks
from opmatrix.engine.call import attempt
from opmatrix.engine.compare import DOUBLE, all_finite, compare_types, compare_values, flat, is_zero, tolerance_for
from opmatrix.engine.custom_gradients import GradientScan, scan_gradients
from opmatrix.engine.derivative_steps import Derivative, Jacobian, Jvp
from opmatrix.engine.direct import AUTOGRAD, PRIMAL, Rerunner, is_close_enough, judge_directly, wrong_result
from opmatrix.engine.directions import directions, is_hermitian, keeping_structure, structures_of, tangents_at
from opmatrix.engine.judgement import Judgement, Mismatch, Status, inconclusive, passed
from opmatrix.engine.problem import Problem, Result, Tensors, merged, widen
from opmatrix.engine.references import DerivativeCheck, FiniteDifferences, parts_of
from opmatrix.engine.scripts import tuple_source
from opmatrix.internals.tensors import inexact, is_inexact
from opmatrix.model.causes import Reason, Reference

_MANY_ELEMENTS = 1_000_000
_COARSE_EPSILON = 2e-2


def judge_derivative(problem: Problem, result: Result, runner: Rerunner) -> Judgement:
    step, inner = parts_of(problem)
    primal = judge_directly(problem, result, PRIMAL, runner)
    if primal.status is Status.WRONG:
        return primal
    if not (types := compare_types(result.outputs, problem.templates)).same:
        ending = [f"expected = {_expected_types_source(problem)}", f"actual = {problem.call_source}"]
        return wrong_result(Mismatch(problem, Reference.PLAIN_RUN, types, "derivative"), ending, DOUBLE)
    if not all(any(tensor.numel() for tensor in side) for side in (step.primals(inner), inexact(inner.outputs))):
        return inconclusive(Reason.EMPTY)
    if not problem.has_values:
        return passed(reason=Reason.TYPES_ONLY)
    if primal.reason in (Reason.RANDOM, Reason.NOT_REPEATABLE):
        return primal
    tangents = problem.own_inputs if isinstance(step, Jvp) else tangents_at(step.primals(inner), len(problem.inputs))
    return _judge_values(DerivativeCheck(problem, result.outputs, tangents), result, runner)


def _expected_types_source(problem: Problem) -> str:
    """An expression for tensors with the shapes and dtypes that the derivative should have."""
    step, inner = parts_of(problem)
    if isinstance(step, Jacobian):
        return tuple_source([f"torch.empty({tuple(t.shape)}, dtype={t.dtype})" for t in problem.templates])
    return inner.call_source if step.is_forward else tuple_source(step.primal_names(inner))


def _judge_values(original: DerivativeCheck, result: Result, runner: Rerunner) -> Judgement:
    problem = original.problem
    agreed: tuple[Reference, ...] = ()
    has_autograd = not runner.search and original.autograd is not None
    if has_autograd:
        if original.against_autograd().same:
            agreed = (Reference.AUTOGRAD,)
        elif not original.step.is_forward and not _autograd_misses_inputs(original):
            # Both run the same formulas, so not even a custom gradient may differ. No script is written for this.
            unscripted = problem.at(problem.inputs, replace(problem.plain, source=None))
            if (direct := judge_directly(unscripted, result, AUTOGRAD, runner)).status is Status.WRONG:
                return direct
        del original.autograd  # the cached gradients are as large as the model
    if is_close_enough(original.against(_differences_in_float64(original)), runner):
        custom = _scan(original).overridden_by if has_autograd and not agreed else ""
        return passed(*agreed, Reference.DIFFERENCES, reason=Reason.MODES_DIFFER if custom else None, detail=custom)
    float64 = _in_float64(original, runner)
    judgement = _against_differences(float64, runner)
    if judgement.status is Status.WRONG:
        return judgement
    judgement = replace(judgement, references=tuple(dict.fromkeys((*agreed, *judgement.references))))
    if float64 is original or judgement.status is not Status.PASSED or judgement.reason is Reason.UNSTEADY:
        return judgement
    return _against_float64(original, float64) or judgement


def _autograd_misses_inputs(check: DerivativeCheck) -> bool:
    """Whether autograd differs only by giving zeros, as it does behind a reentrant checkpoint of a constant."""
    pairs = zip(check.vjp or (), check.autograd or (), strict=True)
    return is_zero([theirs for ours, theirs in pairs if not compare_values([ours], [theirs], check.tolerance).same])


def _differences_in_float64(original: DerivativeCheck) -> Tensors | None:
    """Central differences of the function in float64, or at its own dtype on a device that has none."""
    inner = original.inner.in_double() or original.inner
    epsilon = tolerance_for(*inner.inputs, *inner.plain.outputs).epsilons[0]
    differences = FiniteDifferences(inner, original.wrt, original.tangents, epsilon)
    are_copies = all(original.inner.inputs[index].dtype != inner.inputs[index].dtype for index in original.wrt)
    if are_copies and sum(inner.inputs[index].numel() for index in original.wrt) > _MANY_ELEMENTS:
        return attempt(differences.central_in_place, original.inner.inputs)
    return differences.central


def _in_float64(original: DerivativeCheck, runner: Rerunner) -> DerivativeCheck:
    """The same check of a new run in float64. Without such a run, `original` itself."""
    problem = original.problem.in_double()
    if problem is None or problem is original.problem or (result := runner.result_of(problem)) is None:
        return original
    tangents = problem.own_inputs if isinstance(original.step, Jvp) else tuple(map(widen, original.tangents))
    return DerivativeCheck(problem, result.outputs, tangents)


def _against_float64(original: DerivativeCheck, float64: DerivativeCheck) -> Judgement | None:
    """Compare the result at its own dtype with the float64 one, which has passed. None if they are close."""
    problem = original.problem
    if problem.is_random or not compare_values(original.outputs, float64.outputs, original.tolerance).different:
        return None
    actual, expected = reference_checks.without_overflow(original.outputs, float64.outputs)
    comparison = compare_values(actual, expected, original.tolerance)
    if (
        not comparison.different
        or any(reference_checks.loses_precision(level, comparison) for level in (problem.plain, original.inner))
        or reference_checks.is_sensitive(problem, comparison)
        or not reference_checks.error_persists(problem)
    ):
        return passed(Reference.DIFFERENCES, reason=Reason.ROUNDING)
    if reason := reference_checks.arbitrary_result(original.inner):
        return inconclusive(reason)
    inputs = tuple_source(problem.names)
    ending = [f"actual = {problem.call_source}", f"expected = {problem.entry}(*map(double, {inputs}))"]
    if any(map(operator.is_not, expected, float64.outputs)):
        ending += reference_checks.WITHOUT_OVERFLOW_SOURCE
    return wrong_result(Mismatch(problem, Reference.DOUBLE, comparison, "derivative"), ending, original.tolerance)


def _against_differences(first: DerivativeCheck, runner: Rerunner) -> Judgement:
    check = _with_best_epsilon(first)
    if check.comparison.same:
        return passed(Reference.DIFFERENCES)
    if _may_have_left_domain(check):
        any_unsteady = False
        for other in filter(None, _within_domain(first, runner)):
            check = _with_best_epsilon(other)
            if check.comparison.same:
                return passed(Reference.DIFFERENCES)
            any_unsteady = any_unsteady or check.is_unsteady
        if any_unsteady and check.is_clearly_wrong:
            return _without_differences(check)
    if check.is_unsteady:
        return _without_differences(check)
    if not check.comparison.different:
        worse = next((other for other in _nearby(check, runner) if other and other.is_clearly_wrong), None)
        if worse is None:
            return inconclusive(Reason.SLIGHT)
        check = worse
    if benign := _benign_mismatch(check):
        return benign
    mismatch = Mismatch(check.problem, Reference.DIFFERENCES, check.comparison, "derivative", check.jvp is None)
    ending, vectors = check.script_parts()
    return wrong_result(mismatch, ending, check.tolerance, vectors)


def _with_best_epsilon(check: DerivativeCheck) -> DerivativeCheck:
    """Try the larger epsilon if the usual one gives unsteady estimates, as it does for a function that loses digits."""
    if check.comparison.same or not check.is_unsteady:
        return check
    larger = replace(check, large_epsilon=True)
    if larger.comparison.same:
        return larger
    # A larger epsilon can cross a point with no derivative. Use it only if its error estimate is ten times smaller.
    return larger if math.isfinite(check.uncertainty) and larger.uncertainty * 10 < check.uncertainty else check


def _may_have_left_domain(check: DerivativeCheck) -> bool:
    """Whether the direction may lead out of the function's domain, as an asymmetric one does for `cholesky`.

    It does not if the other mode matches finite differences, except at inputs with a structure. A gradient may hold
    anything outside the structure, and either mode may symmetrise the direction for a symmetric matrix.
    """
    has_structure = is_hermitian if check.step.is_forward else structures_of
    if any(map(has_structure, check.step.primals(check.inner))):
        return True
    return not (check.is_clearly_wrong and check.other_mode_is_right())


def _repeated(check: DerivativeCheck, problem: Problem, tangents: Tensors, runner: Rerunner) -> DerivativeCheck | None:
    """The check for another problem or direction. The transform runs again only if its inputs have changed."""
    if isinstance(check.step, Jvp):
        problem = replace(problem, inputs=parts_of(problem)[1].inputs + tangents)
    if problem is check.problem:
        return DerivativeCheck(problem, check.outputs, tangents)
    result = runner.result_of(problem)
    return DerivativeCheck(problem, result.outputs, tangents) if result else None


def _within_domain(check: DerivativeCheck, runner: Rerunner) -> Iterator[DerivativeCheck | None]:
    """The check along directions that keep the inputs' structure, and then behind the problem's `in_domain`."""
    problem = check.problem
    for tangents in keeping_structure(check.step.primals(check.inner), check.tangents):
        yield _repeated(check, problem, tangents, runner)
    if wrapped := problem.plain.in_domain and attempt(problem.plain.in_domain):
        if problem.plain.function is problem.plain.double_function:
            function, source = wrapped.double_function or wrapped.function, wrapped.double_source or wrapped.source
            wrapped = replace(wrapped, function=function, source=source)
        yield _repeated(check, problem.at(problem.inputs, wrapped), check.tangents, runner)


def _nearby(check: DerivativeCheck, runner: Rerunner) -> Iterator[DerivativeCheck | None]:
    """The check along two other directions and, in a search, at another point.

    A wrong formula can be nearly right along one direction, or at a simple point such as a near-identity matrix.
    """
    problem, primals = check.problem, check.step.primals(check.inner)
    for seed in (11, 12):
        tangents = tangents_at(primals, seed + len(problem.inputs))
        yield _repeated(check, problem, next(keeping_structure(primals, tangents), tangents), runner)
    if runner.search:
        shifts = directions(primals, seed=1)
        shifts = next(keeping_structure(primals, shifts), shifts)
        moved = merged(problem.inputs, check.wrt, [x + shift / 4 for x, shift in zip(primals, shifts, strict=True)])
        other = _repeated(check, problem.at(moved), check.tangents, runner)
        # The new point may lie outside the domain, so it counts only if the other mode is right there.
        yield other if other and attempt(lambda: other.is_clearly_wrong and other.other_mode_is_right()) else None


def _derivatives_in(problem: Problem) -> list[tuple[Derivative, Problem]]:
    return [parts_of(level) for level in problem.chain if isinstance(level.step, Derivative)]


def _without_differences(check: DerivativeCheck) -> Judgement:
    """Fall back on the other mode. That counts at first order only: beyond it, both differentiate the same formula."""
    if not all_finite(check.inner.outputs) or not all_finite(check.outputs):
        return inconclusive(Reason.NOT_FINITE)
    if len(_derivatives_in(check.problem)) == 1 and check.against_other_mode().same:
        return passed(Reference.AUTOGRAD if check.step.is_forward else Reference.FORWARD_MODE, reason=Reason.UNSTEADY)
    return inconclusive(Reason.UNSTEADY)


def _scan(check: DerivativeCheck) -> GradientScan:
    """Scan the plain function, by each of its inputs that any level differentiates."""
    plain = check.problem.plain
    wrt = {index for step, inner in _derivatives_in(check.problem) for index in step.indices(inner)}
    return scan_gradients(plain, sorted(index for index in wrt if index < len(plain.inputs)))


def _benign_mismatch(check: DerivativeCheck) -> Judgement | None:
    """The judgement if a clear difference from steady finite differences has an innocent reason, and else None."""
    inner, is_forward = check.inner, check.step.is_forward
    if reason := reference_checks.arbitrary_result(inner):
        return inconclusive(reason)
    scan = _scan(check)
    if not all_finite(check.outputs):
        if not all_finite(inexact(check.problem.plain.outputs)):
            return inconclusive(Reason.NOT_FINITE)  # the function itself is undefined here, as an empty mean is
        # The chain rule turns an infinite slope inside the function into NaN, as for where(x > 0, x.sqrt(), 0).
        is_chain_rule = scan.is_composite and len(_derivatives_in(check.problem)) == 1
        if is_chain_rule and check.autograd is not None and not all_finite(check.autograd):
            return inconclusive(Reason.NOT_FINITE)
    elif scan.overridden_by and not (is_forward and check.other_mode_is_right()):
        reason = Reason.MODES_DIFFER if check.against_other_mode().different else Reason.DELIBERATE
        if check.against_autograd().same:
            return passed(Reference.AUTOGRAD, reason=reason, detail=scan.overridden_by)
        return inconclusive(reason, scan.overridden_by)
    if _is_lost_in_rounding(check):
        return _without_differences(check)
    if reference_checks.has_repeated_indices(inner.inputs):
        # On the CPU, forward mode repeats the call's writes in the same order, so only reverse mode is excused there.
        is_unordered = inner.inputs[0].device.type != "cpu"
        if is_unordered or (check.vjp and not is_forward and reference_checks.overwrites(inner, check.wrt, check.vjp)):
            return inconclusive(Reason.REPEATED_INDICES)
    return None


def _is_lost_in_rounding(check: DerivativeCheck) -> bool:
    """Whether rounding explains the mismatch, although finite differences look steady."""
    comparison, differences = check.comparison, check.differences
    if reference_checks.resolution(check.inner.outputs) / differences.epsilon * 6 > comparison.error * comparison.floor:
        return True  # the outputs are so large, as with a mask of finfo.min, that epsilon does not change them
    coarse = check.against(attempt(differences.estimate, _COARSE_EPSILON))
    if coarse.reference_is_finite and not reference_checks.explains(coarse.error, comparison.error):
        return True  # a far larger epsilon agrees, so the function computes in fewer bits than its dtype has
    if _is_staircase(check):
        return True
    # A function that computes in 16 bits looks flat, unless epsilon is huge.
    looks_flat = is_zero(differences.central or ()) and reference_checks.looks_half_precision(check.inner.outputs)
    slope = attempt(differences.estimate, 0.5) if looks_flat and all_finite(check.outputs) else None
    if slope is not None and not is_zero(slope) and check.against(slope).error < 1:
        return True
    # A result that is only cancellation error changes wholly when the inputs are scaled a little. Scaling, unlike a
    # random move, keeps the zeros, ties and singular matrices that may be the cause of a real fault.
    factor = 1 + check.tolerance.rounding / 1000
    outputs = attempt(check.problem.call, [x * factor if is_inexact(x) else x for x in check.problem.inputs])
    if outputs is None or not all_finite(check.outputs):
        return False
    change = compare_values(outputs, check.outputs, check.tolerance)
    still_differs = replace(check, outputs=outputs).against(differences.central).different
    return still_differs and reference_checks.explains(change.error, comparison.error)


def _is_staircase(check: DerivativeCheck) -> bool:
    """Whether the derivative is rightly zero, and finite differences took many small jumps for a slope.

    That happens for a rounded quotient whose divisor is near zero. The change across epsilon is then a whole number,
    or a far smaller epsilon finds the function flat.
    """
    differences = check.differences
    if check.tolerance is not DOUBLE or not is_zero(check.outputs) or not differences.central:
        return False
    rises = torch.cat([flat(slope).abs() for slope in differences.central]) * (2 * differences.epsilon)
    if rises.max() > 0.5 and (rises - rises.round()).abs().max() < 1e-6:
        return True
    fine = attempt(differences.estimate, differences.epsilon / 1000)
    return fine is not None and is_zero(fine)
