"""Judging forward or reverse mode, two against one: the other mode and central differences are the witnesses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch.func import jvp, vjp

from opmatrix.engine.compare import (
    DOUBLE,
    HALF,
    SINGLE,
    Comparison,
    Tolerance,
    central_difference,
    compare,
    compare_types,
    tolerance_for,
    widen,
)
from opmatrix.engine.observe import Observation, observe
from opmatrix.model.causes import Cause
from opmatrix.model.messages import brief
from opmatrix.probe import repro
from opmatrix.probe.doubts import doubt_about, has_repeated_indices, overwrites
from opmatrix.probe.outcome import Finding, Outcome, Status, failed, inconclusive, raised
from opmatrix.probe.problem import Problem, Tensors, directions
from opmatrix.probe.repro import Mode
from opmatrix.probe.watch import Watch

_STEPS = {DOUBLE: (1e-6, 2e-5), SINGLE: (1e-2, 2e-2), HALF: (0.25, 0.5)}
_SLIGHT = "the derivative is off by little more than rounding"
_OTHER: dict[Mode, Mode] = {"forward": "reverse", "reverse": "forward"}


class _Result(NamedTuple):
    problem: Problem
    derivative: Tensors


def _differentiate(problem: Problem, mode: Mode) -> Callable[[], Tensors]:
    function = problem.of_primals(problem.first)
    if mode == "forward":
        tangents = problem.tangents
        return lambda: tuple(jvp(function, problem.primals, tangents)[1])
    cotangents = problem.cotangents
    return lambda: tuple(vjp(function, *problem.primals)[1](cotangents))


def run_mode(problem: Problem, mode: Mode, watch: Watch) -> Observation:
    call = _differentiate(problem, mode)
    return watch.transformed(lambda: observe(call), lambda: repro.unchecked(repro.derivative_script(problem, mode))())


def refusal(problem: Problem, mode: Mode, error: Exception) -> Outcome:
    return failed(raised(error, repro.showing_error(repro.derivative_script(problem, mode), error)))


def _terms(weights: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> torch.Tensor:
    dense = ([widen(each.to_dense().cpu()) for each in tensors] for tensors in (weights, values))
    return torch.cat([(weight.conj() * value).real.reshape(-1) for weight, value in zip(*dense, strict=True)])


@dataclass(frozen=True)
class _Witnesses:
    """The two modes give vectors in different spaces. They meet in one number, w.(Jv)."""

    problem: Problem

    @cached_property
    def tolerance(self) -> Tolerance:
        return tolerance_for(*self.problem.primals, *self.problem.outputs)

    @property
    def steps(self) -> tuple[float, float]:
        return _STEPS[self.tolerance]

    def differences(self, step: float) -> list[torch.Tensor]:
        problem = self.problem
        return central_difference(problem.of_primals(problem.first), problem.primals, problem.tangents, step)

    @cached_property
    def numeric(self) -> list[torch.Tensor] | None:
        try:
            return self.differences(self.steps[0])
        except Exception:
            return None  # a step left the domain

    def against(self, mode: Mode, derivative: Tensors, tangents: Sequence[torch.Tensor]) -> Comparison:
        """Compare a mode's result with the outputs' tangents as another method found them."""
        if mode == "forward":
            return compare([*map(widen, derivative)], [*map(widen, tangents)], self.tolerance)
        return self.projected(mode, derivative, tangents)

    def projected(self, mode: Mode, derivative: Tensors, tangents: Sequence[torch.Tensor]) -> Comparison:
        problem = self.problem
        got = _terms(problem.cotangents, derivative) if mode == "forward" else _terms(derivative, problem.tangents)
        expected = _terms(problem.cotangents, tangents)
        # The sum may cancel, so an error is measured against the size of its terms.
        floor = max(torch.linalg.vector_norm(expected.nan_to_num(0, 0, 0)).item(), self.tolerance.floor)
        return compare([got.sum()], [expected.sum()], self.tolerance._replace(floor=floor))

    def numeric_is_sound(self) -> bool:
        """Whether two step sizes agree, and the slopes to either side do too: at a kink, modes may differ by right."""
        problem, step = self.problem, self.steps[0]
        if self.numeric is None or not all(each.to_dense().isfinite().all() for each in self.numeric):
            return False
        try:
            wider = self.differences(self.steps[1])
            moved = (primal + step * tangent for primal, tangent in zip(problem.primals, problem.tangents, strict=True))
            ahead = problem.of_primals(problem.first)(*moved)
        except Exception:
            return False
        one_sided = [(there - here) / step for there, here in zip(ahead, problem.outputs, strict=True)]
        curved = self.tolerance._replace(rounding=self.tolerance.miss / 2, floor=1.0)
        return compare(wider, self.numeric, self.tolerance).same and compare(one_sided, self.numeric, curved).same


def judge_derivative(
    problem: Problem,
    mode: Mode,
    in_double: Callable[[], Problem],
    in_domain: Callable[[], Problem] | None,
    watch: Watch,
) -> Outcome:
    observation = run_mode(problem, mode, watch)
    if observation.error:
        return refusal(problem, mode, observation.error)
    types = compare_types(observation.value, problem.outputs if mode == "forward" else problem.primals)
    if not types.same:
        script = repro.derivative_script(problem, mode, types=True)
        return _accusation(script, f"the derivative has {types.detail}.")
    if not (any(each.numel() for each in problem.outputs) and any(each.numel() for each in problem.primals)):
        return inconclusive("the result has no elements")
    if not problem.has_values:
        return Outcome(Status.PASSED)
    probed = _Result(problem, observation.value)
    try:
        outcome = _judge_values(in_double(), mode, watch, probed, same_call=True)
        # The OpInfo's wrapper can hide a real fault, so it may settle a doubt but never overrule a verdict.
        if in_domain and outcome.status is Status.INCONCLUSIVE:
            outcome = _judge_values(in_domain(), mode, watch, probed)
        if outcome.note == _SLIGHT:
            # A wrong formula can be nearly right at a tame sample, such as a matrix close to the identity.
            nearby = _judge_values(_moved((in_domain or in_double)()), mode, watch, probed)
            return nearby if nearby.status is Status.FAILED else outcome
        return outcome
    except Exception as trouble:
        return inconclusive(f"there is nothing to compare with ({brief(trouble, 100)})")


def _moved(problem: Problem) -> Problem:
    shifts = dict(zip(problem.differentiable, directions(problem.primals, seed=1), strict=True))
    moved = (each + shifts[index] / 4 if index in shifts else each for index, each in enumerate(problem.first))
    return replace(problem, first=tuple(moved))


def _other_mode(problem: Problem, mode: Mode) -> Tensors | None:
    """Ordinary autograd is the witness for reverse mode, since it also takes functions that torch.func refuses."""
    function, cotangents = problem.of_primals(problem.first), problem.cotangents
    if mode == "forward":
        witness = observe(lambda: torch.autograd.functional.vjp(function, problem.primals, cotangents)[1])
    else:
        witness = observe(_differentiate(problem, "forward"))
    return None if witness.error else tuple(witness.value)


def _judge_values(problem: Problem, mode: Mode, watch: Watch, probed: _Result, *, same_call: bool = False) -> Outcome:
    observation = run_mode(problem, mode, watch)
    if observation.error:
        return _two_against_one(*probed, mode)
    outcome = _two_against_one(problem, observation.value, mode)
    if same_call and outcome.status is Status.PASSED:
        # The dtype picks the kernel, so a pass in double speaks for the probed dtype only if their results are alike.
        narrowed = [wide.to(narrow.dtype) for wide, narrow in zip(observation.value, probed.derivative, strict=True)]
        if compare(probed.derivative, narrowed).different:
            return inconclusive("the derivative is right in double precision, and far from that at the probed dtype")
    return outcome


def _two_against_one(problem: Problem, derivative: Tensors, mode: Mode) -> Outcome:
    witnesses = _Witnesses(problem)
    numeric = witnesses.numeric
    if numeric is not None and witnesses.against(mode, derivative, numeric).same:
        return Outcome(Status.PASSED)
    other = _other_mode(problem, mode)
    if numeric is None or not witnesses.numeric_is_sound():
        if other is not None:
            forward, reverse = (derivative, other) if mode == "forward" else (other, derivative)
            if witnesses.projected("reverse", reverse, forward).same:
                return Outcome(Status.PASSED)
        return inconclusive("central differences are unsteady here, and no other mode confirms the result")
    witness = problem
    if problem.twin and (other is None or not witnesses.against(_OTHER[mode], other, numeric).same):
        # Both outer modes may inherit one fault from the inner formula.
        witness = replace(problem.twin, first=problem.first)
        other = _other_mode(witness, mode)
    miss = witnesses.projected(mode, derivative, numeric)
    if other is None or not witnesses.against(_OTHER[mode], other, numeric).same:
        alone = f"{mode} mode differs from central differences, and no other mode can say which is right"
        both = "both modes differ from central differences, as they do outside an operator's domain"
        return Outcome(Status.INCONCLUSIVE, alone if other is None else both, is_disputed=miss.different)
    if not miss.different:
        return inconclusive(_SLIGHT)
    # Forward mode repeats the call's own writes, which on the CPU land in the same order.
    unordered = problem.primals[0].device.type != "cpu"
    if has_repeated_indices(problem.first) and (unordered or (mode == "reverse" and overwrites(problem, derivative))):
        return inconclusive("its indices repeat, which derivative formulas need not allow for")
    if doubt := doubt_about(problem.function, problem.first, nudge=False):
        return inconclusive(doubt)
    script = repro.wrong_derivative_script(problem, witness, mode, witnesses.steps[0], witnesses.tolerance)
    return _accusation(
        script, f"{mode} mode gives {miss.detail}, on which {_OTHER[mode]} mode and central differences agree."
    )


def _accusation(script: repro.Script, message: str) -> Outcome:
    text = repro.showing_miss(script)
    if not text:
        return inconclusive("a miss did not reproduce")
    return failed(Finding(Cause.WRONG_RESULT, message, lambda: text))
