"""What a derivative is compared with: finite differences, ordinary autograd, and forward mode."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from opmatrix.engine.compare import (
    DOUBLE,
    HALF,
    NO_REFERENCE,
    SINGLE,
    Comparison,
    Tolerance,
    all_finite,
    at_least_single,
    compare_values,
    flat,
    graded,
    tolerance_for,
)
from opmatrix.engine.derivative_steps import Derivative, Jacobian, Jvp, of_primals
from opmatrix.engine.directions import tangents_at
from opmatrix.engine.observe import attempt
from opmatrix.engine.problem import Problem, Tensors, merged
from opmatrix.engine.reference_checks import explains
from opmatrix.engine.scripts import tuple_source
from opmatrix.internals.tensors import inexact

STEPS = {DOUBLE: (1e-6, 1e-4), SINGLE: (4e-3, 3e-2), HALF: (0.125, 0.5)}
"""The usual step, and a wider one for functions that lose digits."""


class Differences:
    """The derivative of a problem's outputs along tangents, from evaluations alone."""

    def __init__(self, problem: Problem, wrt: Sequence[int], tangents: Tensors, step: float) -> None:
        self._problem = problem
        self._wrt = wrt
        self._tangents = tangents
        self.step = step

    def _at(self, step: float, tangents: Sequence[Tensor]) -> Tensors:
        inputs = self._problem.inputs
        moved = [torch.add(inputs[index], v, alpha=step) for index, v in zip(self._wrt, tangents, strict=True)]
        return tuple(map(at_least_single, inexact(self._problem.call(merged(inputs, self._wrt, moved)))))

    def with_step(self, step: float, tangents: Sequence[Tensor] | None = None) -> Tensors:
        ahead, behind = (self._at(signed, tangents or self._tangents) for signed in (step, -step))
        return tuple((one - other) / (2 * step) for one, other in zip(ahead, behind, strict=True))

    @cached_property
    def central(self) -> Tensors | None:
        """None where a step leaves the domain."""
        return attempt(self.with_step, self.step)

    def _in_two_parts(self, parts: Sequence[Tensor]) -> Tensors:
        rests = [v - part for v, part in zip(self._tangents, parts, strict=True)]
        halves = (self.with_step(self.step, parts), self.with_step(self.step, rests))
        return tuple(a + b for a, b in zip(*halves, strict=True))

    def alternatives(self) -> list[Tensors] | None:
        """Estimates that equal the central one wherever the function is differentiable and the step suits it.

        They take a wider step, look to one side only, and add up two directions. The last shows a kink that is the
        same from both sides, as where three values tie for the median.
        """

        def estimate() -> list[Tensors]:
            step, here = self.step, map(at_least_single, inexact(self._problem.outputs))
            near, far = (self._at(step * factor, self._tangents) for factor in (1, 2))
            one_sided = tuple((4 * (b - a) - (c - a)) / (2 * step) for a, b, c in zip(here, near, far, strict=True))
            # Parts of the tangent itself, so that a direction that keeps a structure is split into two that do.
            shares = tangents_at([torch.ones_like(v.to_dense()) for v in self._tangents], seed=7)
            pairs = [(v, _keeping_symmetry(v, share.real)) for v, share in zip(self._tangents, shares, strict=True)]
            parts = [v * share for v, share in pairs]
            # A function that counts zeros is smooth along every direction that moves them all.
            some_held = [v * (share > 0) for v, share in pairs]
            estimates = [self.with_step(step * 3), one_sided, *map(self._in_two_parts, (parts, some_held))]
            if len(parts) > 1:  # a function of labels is smooth along every direction that moves them
                estimates.append(self._in_two_parts([self._tangents[0], *map(torch.zeros_like, self._tangents[1:])]))
            return estimates

        return attempt(estimate) if self.central is not None and all_finite(self.central) else None


def central_in_place(narrow: Problem, wide: Problem, wrt: Sequence[int], tangents: Tensors, step: float) -> Tensors:
    """`Differences.central` with half the memory, for a large problem whose `wide` inputs are its own copies."""

    def at(signed: float) -> list[Tensor]:
        try:
            for index, tangent in zip(wrt, tangents, strict=True):
                wide.inputs[index].add_(tangent, alpha=signed)
            return list(inexact(wide.call(wide.inputs)))
        finally:
            for index in wrt:
                wide.inputs[index].copy_(narrow.inputs[index])

    ahead, behind = at(step), at(-step)
    return tuple((ahead.pop(0) - behind.pop(0)) / (2 * step) for _ in range(len(ahead)))


def _keeping_symmetry(tangent: Tensor, share: Tensor) -> Tensor:
    return (share + share.mT) / 2 if tangent.dim() >= 2 and tangent.shape[-1] == tangent.shape[-2] else share


def by_autograd(problem: Problem, wrt: Sequence[int], cotangents: Tensors) -> Tensors:
    """The gradient by ordinary autograd, which also takes functions that torch.func refuses."""

    def pull(*inputs: Tensor) -> Tensors:
        leaves = [inputs[index].detach().requires_grad_() for index in wrt]
        tracked = [leaf.clone() if index in problem.written else leaf for index, leaf in zip(wrt, leaves, strict=True)]
        outputs = of_primals(problem.function, inputs, wrt)(*tracked)
        live = [(output, w) for output, w in zip(outputs, cotangents, strict=True) if output.requires_grad]
        found = (
            torch.autograd.grad([o for o, _ in live], leaves, [w for _, w in live], allow_unused=True) if live else ()
        )
        gradients = found or [None] * len(leaves)
        return tuple(torch.zeros_like(x) if g is None else g for g, x in zip(gradients, leaves, strict=True))

    with torch.enable_grad():
        result: Tensors = problem.evaluate(pull, problem.inputs)
    return result


def by_forward_mode(problem: Problem, wrt: Sequence[int], tangents: Tensors) -> Tensors:
    return Jvp(tuple(wrt), tangents).apply(problem).outputs


def dot(left: Sequence[Tensor], right: Sequence[Tensor]) -> tuple[float, float]:
    """The real inner product, and the norm of its terms: the sum may cancel, so errors are measured against that."""
    total = squares = 0.0
    for one, other in zip(left, right, strict=True):
        terms = flat(one).conj() * flat(other)
        terms = terms.real if terms.is_complex() else terms
        total += terms.sum().item()
        squares += torch.linalg.vector_norm(terms).item() ** 2
    return total, squares**0.5


def compare_products(actual: tuple[float, float], expected: tuple[float, float], tolerance: Tolerance) -> Comparison:
    """Compare w.(J v) as two methods found it."""
    if not math.isfinite(expected[0] + expected[1]):
        return NO_REFERENCE
    floor = max(expected[1], actual[1] if math.isfinite(actual[1]) else 0, tolerance.floor)
    error = abs(actual[0] - expected[0]) / (abs(expected[0]) + floor)
    return graded(error, tolerance, actual[0], expected[0], floor)


def parts_of(problem: Problem) -> tuple[Derivative, Problem]:
    assert isinstance(problem.step, Derivative) and problem.inner
    return problem.step, problem.inner


@dataclass(frozen=True, eq=False)
class Trial:
    """The two modes give vectors in different spaces. They meet in one number, w.(J v)."""

    problem: Problem
    outputs: Tensors
    tangents: Tensors
    widened: bool = False
    """Whether finite differences take the wider step."""

    @property
    def step(self) -> Derivative:
        return parts_of(self.problem)[0]

    @property
    def inner(self) -> Problem:
        return parts_of(self.problem)[1]

    @property
    def wrt(self) -> tuple[int, ...]:
        return self.step.indices(self.inner)

    @cached_property
    def tolerance(self) -> Tolerance:
        return tolerance_for(*self.inner.inputs, *self.inner.outputs, *self.problem.plain.outputs)

    @cached_property
    def cotangents(self) -> Tensors:
        return self.step.cotangents(self.problem)

    @cached_property
    def pushed(self) -> Tensors | None:
        cotangents = self.cotangents if isinstance(self.step, Jacobian) else ()
        return self.step.pushed(self.outputs, self.tangents, cotangents)

    @cached_property
    def pulled(self) -> Tensors | None:
        return self.step.pulled(self.outputs, self.tangents, self.cotangents)

    @cached_property
    def differences(self) -> Differences:
        return Differences(self.inner, self.wrt, self.tangents, STEPS[self.tolerance][self.widened])

    def against(self, pushed: Tensors | None) -> Comparison:
        """Compare the result with J v as another method found it."""
        if pushed is None:
            return NO_REFERENCE
        if self.pushed is not None:
            return compare_values(self.pushed, pushed, self.tolerance)
        assert self.pulled is not None
        return compare_products(dot(self.pulled, self.tangents), dot(self.cotangents, pushed), self.tolerance)

    @cached_property
    def miss(self) -> Comparison:
        return self.against(self.differences.central)

    @cached_property
    def uncertainty(self) -> float:
        """How far other finite differences lie from the central ones, on the scale of `miss.error`."""
        central, others = self.differences.central, self.differences.alternatives()
        if central is None or others is None:
            return math.inf
        tolerance = self.tolerance._replace(floor=self.miss.floor)
        if self.pushed is not None:
            return max(compare_values(other, central, tolerance).error for other in others)
        # The norm of the terms, since kinks in many elements may cancel in their sum.
        gaps = (dot(self.cotangents, [a - b for a, b in zip(other, central, strict=True)]) for other in others)
        sizes = [max(abs(total), norm) if math.isfinite(total) else math.inf for total, norm in gaps]
        total, norm = dot(self.cotangents, central)
        return max(sizes) / (abs(total) + max(norm, self.tolerance.floor))

    @property
    def is_unsteady(self) -> bool:
        """Whether finite differences are too uncertain to show the miss. One kink among many can give a NaN."""
        limit = self.miss.error if all_finite(self.outputs) else self.tolerance.miss
        return explains(self.uncertainty, self.miss._replace(error=limit))

    @cached_property
    def autograd(self) -> Tensors | None:
        return attempt(by_autograd, self.inner, self.wrt, self.cotangents)

    @cached_property
    def forward_mode(self) -> Tensors | None:
        return attempt(by_forward_mode, self.inner, self.wrt, self.tangents)

    def against_autograd(self) -> Comparison:
        if self.autograd is None:
            return NO_REFERENCE
        if self.pulled is not None:
            return compare_values(self.pulled, self.autograd, self.tolerance)
        assert self.pushed is not None
        return compare_products(dot(self.cotangents, self.pushed), dot(self.autograd, self.tangents), self.tolerance)

    def against_other_mode(self) -> Comparison:
        return self.against_autograd() if self.step.is_forward else self.against(self.forward_mode)

    def other_mode_is_right(self) -> bool:
        """Whether the other mode is far closer to finite differences than the result is."""
        central = self.differences.central
        other = self.autograd if self.step.is_forward else self.forward_mode
        if central is None or other is None:
            return False
        product = dot(other, self.tangents) if self.step.is_forward else dot(self.cotangents, other)
        error = compare_products(product, dot(self.cotangents, central), self.tolerance).error
        return error <= self.tolerance.rounding and not self.against_other_mode().same

    @property
    def vectors(self) -> dict[str, Tensor]:
        """What a script needs beyond the problem's inputs."""
        named = dict(zip(self._tangent_names, self.tangents, strict=True))
        if self.pushed is None:
            named.update(zip(self._cotangent_names, self.cotangents, strict=True))
        return {name: tensor for name, tensor in named.items() if name not in self.problem.names}

    def _names(self, vectors: Tensors, letter: str) -> list[str]:
        known = {id(tensor): name for name, tensor in zip(self.problem.names, self.problem.inputs, strict=True)}
        return [known.get(id(vector), f"{letter}{index}") for index, vector in enumerate(vectors)]

    @property
    def _tangent_names(self) -> list[str]:
        return self._names(self.tangents, "v")

    @property
    def _cotangent_names(self) -> list[str]:
        return self._names(self.cotangents, "w")

    def ending(self) -> list[str]:
        """A script's lines that compare the result with finite differences."""
        inner, step, call = self.inner, self.differences.step, self.problem.call_source
        moves = dict(zip(self.wrt, self._tangent_names, strict=True))
        moved = (
            f"{name} + step * {moves[index]}" if index in moves else name for index, name in enumerate(inner.names)
        )
        tangents = tuple_source(self._tangent_names)
        lines = [
            f"at = lambda step: {inner.entry}({', '.join(moved)})",
            f"expected = [(a - b) / {2 * step:g} for a, b in zip(at({step:g}), at(-{step:g}))]  # finite differences",
        ]
        if isinstance(self.step, Jacobian):
            product = "sum(torch.tensordot(next(blocks), real(v), real(v).dim()) for v in " + tangents + ")"
            return [
                *lines,
                f"expected, blocks = list(map(real, expected)), iter({call})",
                f"actual = [{product} for _ in expected]",
            ]
        if self.pushed is not None:
            return [*lines, f"actual = {call}"]
        cotangents = tuple_source(self._cotangent_names)
        return [*lines, f"actual, expected = dot({call}, {tangents}), dot({cotangents}, expected)"]
