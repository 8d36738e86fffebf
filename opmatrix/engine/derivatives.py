"""Judging a derivative. Finite differences decide, since they share no rule with it at any order."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from opmatrix.engine import reference_checks
from opmatrix.engine.compare import DOUBLE, all_finite, compare_types, compare_values, flat, tolerance_for
from opmatrix.engine.custom_gradients import Intent, gradient_intent
from opmatrix.engine.derivative_steps import Derivative, Jacobian
from opmatrix.engine.direct import PRIMAL, Check, Pair, Runner, is_plainly_equal, judge_directly, wrong_result
from opmatrix.engine.directions import directions, is_hermitian, keeping_structure, structures_of
from opmatrix.engine.judgement import Judgement, Mismatch, Status, inconclusive, passed
from opmatrix.engine.observe import attempt
from opmatrix.engine.problem import Problem, Result, Tensors, merged, widen
from opmatrix.engine.references import STEPS, Differences, Trial, by_autograd, central_in_place, parts_of
from opmatrix.engine.scripts import tuple_source
from opmatrix.internals.tensors import inexact, is_inexact
from opmatrix.model.causes import Reason, Reference

_LARGE = 1_000_000


def judge_derivative(problem: Problem, result: Result, runner: Runner) -> Judgement:
    step, inner = parts_of(problem)
    primal = judge_directly(problem, result, PRIMAL, runner)
    if primal.status is Status.WRONG:
        return primal
    if not (types := compare_types(result.outputs, problem.templates)).same:
        expected = tuple_source([f"torch.empty({tuple(t.shape)}, dtype={t.dtype})" for t in problem.templates])
        mismatch = Mismatch(problem, Reference.PLAIN_RUN, types, "derivative")
        return wrong_result(
            mismatch, lambda: [*_expected_types(problem, expected), f"actual = {problem.call_source}"], DOUBLE
        )
    if not all(any(tensor.numel() for tensor in side) for side in (step.primals(inner), inexact(inner.outputs))):
        return inconclusive(Reason.EMPTY)
    if not problem.has_values:
        return passed(reason=Reason.TYPES_ONLY)
    if primal.reason in (Reason.RANDOM, Reason.NOT_REPEATABLE):
        return primal
    return _judge_values(Trial(problem, result.outputs, step.tangents(problem)), result, runner)


def _expected_types(problem: Problem, literal: str) -> list[str]:
    step, inner = parts_of(problem)
    if isinstance(step, Jacobian):
        return [f"expected = {literal}"]
    return [f"expected = {inner.call_source if step.is_forward else tuple_source(step.primal_names(inner))}"]


def _autograd_pairs(problem: Problem, result: Result) -> Iterator[Pair]:
    step, inner = parts_of(problem)
    cotangents = step.cotangents(problem)
    pulled = step.pulled(result.outputs, step.primals(inner), cotangents)
    assert pulled is not None
    yield Pair(pulled, by_autograd(inner, step.indices(inner), cotangents), problem)


_AUTOGRAD = Check(Reference.AUTOGRAD, "gradient", _autograd_pairs, lambda problem: [])


def _judge_values(narrow: Trial, result: Result, runner: Runner) -> Judgement:
    problem = narrow.problem
    agreed: tuple[Reference, ...] = ()
    if not runner.search and narrow.autograd is not None:
        if narrow.against_autograd().same:
            agreed = (Reference.AUTOGRAD,)
        elif not narrow.step.is_forward and not _autograd_stops_short(narrow):
            # Both run the same formulas, so here not even a deliberate gradient may differ.
            unscripted = problem.at(problem.inputs, replace(problem.plain, source=None))
            if (direct := judge_directly(unscripted, result, _AUTOGRAD, runner)).status is Status.WRONG:
                return direct
        vars(narrow).pop("autograd")  # as large as the model
    if is_plainly_equal(narrow.against(_first_differences(narrow)), runner):
        purpose = "" if agreed or runner.search or narrow.autograd is None else _overridden_by(narrow)
        return passed(*agreed, Reference.DIFFERENCES, reason=Reason.MODES_DIFFER if purpose else None, detail=purpose)
    wide = _in_double(narrow, runner)
    judgement = _settle(wide, runner)
    if judgement.status is Status.WRONG:
        return judgement
    judgement = replace(judgement, references=tuple(dict.fromkeys((*agreed, *judgement.references))))
    if wide is narrow or judgement.status is not Status.PASSED or judgement.reason is Reason.UNSTEADY:
        return judgement
    return _against_double(narrow, wide) or judgement


def _first_differences(narrow: Trial) -> Tensors | None:
    inner = narrow.inner.in_double() or narrow.inner
    step = STEPS[tolerance_for(*inner.inputs, *inner.plain.outputs)][0]
    pairs = [(narrow.inner.inputs[index], inner.inputs[index]) for index in narrow.wrt]
    if sum(wide.numel() for _, wide in pairs) > _LARGE and all(own.dtype != wide.dtype for own, wide in pairs):
        return attempt(central_in_place, narrow.inner, inner, narrow.wrt, narrow.tangents, step)
    return Differences(inner, narrow.wrt, narrow.tangents, step).central


def _autograd_stops_short(trial: Trial) -> bool:
    """Ordinary autograd can miss inputs that a transform reaches, as behind a reentrant checkpoint of a constant."""
    pairs = zip(trial.pulled or (), trial.autograd or (), strict=True)
    differing = [other for own, other in pairs if not compare_values([own], [other], trial.tolerance).same]
    return not any(flat(gradient).any() for gradient in differing)


def _in_double(narrow: Trial, runner: Runner) -> Trial:
    wide = narrow.problem.in_double()
    result = runner.result_of(wide) if wide is not narrow.problem else None
    if wide is None or result is None:
        return narrow
    own = narrow.step.tangents(wide) if narrow.step.along(wide, ()) is not wide else tuple(map(widen, narrow.tangents))
    return Trial(wide, result.outputs, own)


def _against_double(narrow: Trial, wide: Trial) -> Judgement | None:
    """The dtype picks the kernel, so a pass in double precision does not excuse a gross miss at the dtype in use."""
    problem = narrow.problem
    miss = compare_values(narrow.outputs, wide.outputs, narrow.tolerance)
    if not miss.different or problem.is_random:
        return None
    levels = (problem.plain, narrow.inner)
    is_noise = any(reference_checks.loses_precision(level, miss) for level in levels) or reference_checks.is_sensitive(
        problem, miss
    )
    if (
        is_noise
        or reference_checks.overflows(wide.outputs, narrow.outputs)
        or not reference_checks.error_persists(problem)
    ):
        return passed(Reference.DIFFERENCES, reason=Reason.ROUNDING)
    if doubt := reference_checks.arbitrary_result(narrow.inner):
        return inconclusive(doubt)
    inputs = tuple_source(list(problem.names))
    ending = [f"actual = {problem.call_source}", f"expected = {problem.entry}(*map(double, {inputs}))"]
    return wrong_result(Mismatch(problem, Reference.DOUBLE, miss, "derivative"), lambda: ending, narrow.tolerance)


def _retried(trial: Trial, problem: Problem, tangents: Tensors, runner: Runner) -> Trial | None:
    along = trial.step.along(problem, tangents)
    if along is trial.problem:
        return Trial(along, trial.outputs, tangents)
    result = runner.result_of(along)
    return Trial(along, result.outputs, tangents) if result else None


def _in_domain(trial: Trial, runner: Runner) -> Iterator[Trial | None]:
    """The same derivative along directions that cannot have left the function's domain."""
    problem = trial.problem
    for tangents in keeping_structure(trial.step.primals(trial.inner), trial.tangents):
        yield _retried(trial, problem, tangents, runner)
    if wrapped := problem.plain.in_domain and attempt(problem.plain.in_domain):
        is_wide = problem.plain.function is problem.plain.double_function
        plain = replace(wrapped, function=wrapped.double_function or wrapped.function) if is_wide else wrapped
        yield _retried(trial, problem.at(problem.inputs, plain), trial.tangents, runner)


def _steadiest(trial: Trial) -> Trial:
    if trial.miss.same or not trial.is_unsteady:
        return trial
    wider = replace(trial, widened=True)
    # A wide step also steps over kinks, so it is believed only where it is steadier.
    return (
        wider
        if wider.miss.same or (math.isfinite(trial.uncertainty) and wider.uncertainty * 10 < trial.uncertainty)
        else trial
    )


def _is_gross(trial: Trial) -> bool:
    return trial.miss.different and not trial.is_unsteady


def _settle(first: Trial, runner: Runner) -> Judgement:
    trial = _steadiest(first)
    if trial.miss.same:
        return passed(Reference.DIFFERENCES)
    # Where the other mode matches finite differences, the direction lies in the domain. But a gradient may hold
    # anything across a structure, and either mode may make that of a symmetric matrix symmetric.
    has_structure = is_hermitian if trial.step.is_forward else structures_of
    if any(map(has_structure, trial.step.primals(trial.inner))) or not (
        _is_gross(trial) and trial.other_mode_is_right()
    ):
        is_unsteady = False
        for candidate in filter(None, _in_domain(first, runner)):
            trial = _steadiest(candidate)
            if trial.miss.same:
                return passed(Reference.DIFFERENCES)
            is_unsteady = is_unsteady or trial.is_unsteady
        if is_unsteady and _is_gross(trial):
            return _without_differences(trial)
    if trial.is_unsteady:
        return _without_differences(trial)
    if not trial.miss.different:
        worse = next((other for other in _nearby(trial, runner) if other and _is_gross(other)), None)
        if worse is None:
            return inconclusive(Reason.SLIGHT)
        trial = worse
    return _benign_mismatch_reason(trial) or wrong_result(
        Mismatch(trial.problem, Reference.DIFFERENCES, trial.miss, "derivative", projected=trial.pushed is None),
        trial.ending,
        trial.tolerance,
        trial.vectors,
    )


def _nearby(trial: Trial, runner: Runner) -> Iterator[Trial | None]:
    """A wrong formula can be nearly right along one direction, or at a tame point such as a near-identity matrix."""
    problem, primals = trial.problem, trial.step.primals(trial.inner)
    for seed in (11, 12):
        tangents = trial.step.tangents(problem, seed)
        yield _retried(trial, problem, next(keeping_structure(primals, tangents), tangents), runner)
    if runner.search:
        shifts = directions(primals, seed=1)
        shifts = next(keeping_structure(primals, shifts), shifts)
        moved = merged(problem.inputs, trial.wrt, [x + shift / 4 for x, shift in zip(primals, shifts, strict=True)])
        other = _retried(trial, problem.at(moved), trial.tangents, runner)
        yield other if other and attempt(lambda: _is_gross(other) and other.other_mode_is_right()) else None


def _order(problem: Problem) -> int:
    return sum(isinstance(level.step, Derivative) for level in problem.chain)


def _without_differences(trial: Trial) -> Judgement:
    """Only at first order can the other mode confirm a result. Beyond it, both modes differentiate the same rule."""
    if not all_finite(trial.inner.outputs) or not all_finite(trial.outputs):
        return inconclusive(Reason.NOT_FINITE)
    if _order(trial.problem) == 1 and trial.against_other_mode().same:
        return passed(Reference.AUTOGRAD if trial.step.is_forward else Reference.FORWARD_MODE, reason=Reason.UNSTEADY)
    return inconclusive(Reason.UNSTEADY)


def _overridden_by(trial: Trial) -> str:
    return _intent(trial).overridden_by


def _intent(trial: Trial) -> Intent:
    plain, levels = (
        trial.problem.plain,
        [parts_of(level) for level in trial.problem.chain if isinstance(level.step, Derivative)],
    )
    wrt = {index for step, inner in levels for index in step.indices(inner) if index < len(plain.inputs)}
    return gradient_intent(plain, sorted(wrt))


def _benign_mismatch_reason(trial: Trial) -> Judgement | None:
    """Why a gross miss against steady finite differences is no fault, if it is none."""
    inner, is_forward = trial.inner, trial.step.is_forward
    if doubt := reference_checks.arbitrary_result(inner):
        return inconclusive(doubt)
    intent = _intent(trial)
    if not all_finite(trial.outputs):
        if not all_finite(inexact(trial.problem.plain.outputs)):
            return inconclusive(Reason.NOT_FINITE)  # outside the domain, as the mean of no elements is
        # The chain rule turns an infinite slope inside the function into NaN, as for where(x > 0, x.sqrt(), 0).
        inherited = intent.is_composite and _order(trial.problem) == 1
        if inherited and trial.autograd is not None and not all_finite(trial.autograd):
            return inconclusive(Reason.NOT_FINITE)
    elif intent.overridden_by and not (is_forward and trial.other_mode_is_right()):
        differ = trial.against_other_mode().different
        reason = Reason.MODES_DIFFER if differ else Reason.DELIBERATE
        if trial.against_autograd().same:
            return passed(Reference.AUTOGRAD, reason=reason, detail=intent.overridden_by)
        return inconclusive(reason, intent.overridden_by)
    if _is_lost_in_rounding(trial):
        return _without_differences(trial)
    if reference_checks.has_repeated_indices(inner.inputs):
        # Forward mode repeats the call's own writes, which on the CPU land in the same order.
        unordered = inner.inputs[0].device.type != "cpu"
        if unordered or (
            trial.pulled and not is_forward and reference_checks.overwrites(inner, trial.wrt, trial.pulled)
        ):
            return inconclusive(Reason.REPEATED_INDICES)
    return None


_COARSE_STEP = 2e-2


def _is_lost_in_rounding(trial: Trial) -> bool:
    miss, differences = trial.miss, trial.differences
    if reference_checks.resolution(trial.inner.outputs) / differences.step * 6 > miss.error * miss.floor:
        return True  # the step is absorbed by huge values, such as a mask of finfo.min
    coarse = trial.against(attempt(differences.with_step, _COARSE_STEP))
    if coarse.reference_is_finite and not reference_checks.explains(coarse.error, miss):
        return True  # the function computes in fewer bits than its dtype has
    if _is_staircase(trial):
        return True
    is_flat = not any(flat(slope).any() for slope in differences.central or ())
    if is_flat and all_finite(trial.outputs) and reference_checks.looks_half_precision(trial.inner.outputs):
        wide_step = trial.against(attempt(differences.with_step, 0.5))
        if wide_step.error < 1:  # 16 bits cannot show a smaller step at all
            return True
    # Scaling keeps zeros, ties and singular matrices, and changes a result that is cancellation alone.
    factor = 1 + trial.tolerance.rounding / 1000
    outputs = attempt(trial.problem.call, [x * factor if is_inexact(x) else x for x in trial.problem.inputs])
    if outputs is None or not all_finite(trial.outputs):
        return False
    still_misses = replace(trial, outputs=outputs).against(differences.central).different
    return still_misses and reference_checks.explains(
        compare_values(outputs, trial.outputs, trial.tolerance).error, miss
    )


def _is_staircase(trial: Trial) -> bool:
    """A rounded quotient has many treads within one step where its divisor is near zero, which looks like a slope."""
    differences = trial.differences
    if trial.tolerance is not DOUBLE or any(flat(slope).any() for slope in trial.outputs) or not differences.central:
        return False
    rises = torch.cat([flat(slope).abs() for slope in differences.central]) * (2 * differences.step)
    if rises.max() > 0.5 and (rises - rises.round()).abs().max() < 1e-6:
        return True
    fine = attempt(differences.with_step, differences.step / 1000)
    return fine is not None and not any(flat(slope).any() for slope in fine)
