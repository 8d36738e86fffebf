"""What a derivative is compared with: finite differences, ordinary autograd, and forward mode."""

import math
from collections.abc import Sequence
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
    flat,
    graded,
)
from opmatrix.engine.derivative_steps import Jvp, inexact, of_primals
from opmatrix.engine.directions import tangents_at
from opmatrix.engine.observe import attempt
from opmatrix.engine.precision import at_least_single
from opmatrix.engine.problem import Problem, Tensors, merged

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
