"""What a derivative is compared with: finite differences, ordinary autograd, and forward mode."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from opmatrix.engine.call import attempt
from opmatrix.engine.compare import (
    NO_REFERENCE,
    Comparison,
    Tolerance,
    all_finite,
    at_least_single,
    compare_products,
    compare_values,
    dot,
    tolerance_for,
)
from opmatrix.engine.derivative_steps import Derivative, Jacobian, Jvp, of_primals
from opmatrix.engine.directions import tangents_at
from opmatrix.engine.problem import Problem, Tensors, merged
from opmatrix.engine.reference_checks import explains
from opmatrix.engine.scripts import tuple_source
from opmatrix.internals.tensors import inexact


@dataclass(frozen=True, eq=False)
class FiniteDifferences:
    """J v, the derivative of a problem's outputs along tangents, from evaluations of the function alone."""

    problem: Problem
    wrt: Sequence[int]
    tangents: Tensors
    epsilon: float

    def outputs_at(self, distance: float, tangents: Sequence[Tensor] | None = None) -> Tensors:
        """The floating-point outputs at x + distance * v."""
        inputs, pairs = self.problem.inputs, zip(self.wrt, tangents or self.tangents, strict=True)
        moved = [torch.add(inputs[index], v, alpha=distance) for index, v in pairs]
        return tuple(map(at_least_single, inexact(self.problem.call(merged(inputs, self.wrt, moved)))))

    def estimate(self, epsilon: float, tangents: Sequence[Tensor] | None = None) -> Tensors:
        ahead, behind = self.outputs_at(epsilon, tangents), self.outputs_at(-epsilon, tangents)
        return tuple((a - b) / (2 * epsilon) for a, b in zip(ahead, behind, strict=True))

    @cached_property
    def central(self) -> Tensors | None:
        """The usual estimate. None if the function raises at a moved point."""
        return attempt(self.estimate, self.epsilon)

    def _in_two_parts(self, parts: Sequence[Tensor]) -> Tensors:
        """J p + J (v - p), which equals J v only where the function is differentiable."""
        rests = [v - part for v, part in zip(self.tangents, parts, strict=True)]
        halves = (self.estimate(self.epsilon, parts), self.estimate(self.epsilon, rests))
        return tuple(a + b for a, b in zip(*halves, strict=True))

    def alternatives(self) -> list[Tensors]:
        """Other estimates, which equal the central one if the function is differentiable and epsilon suits it.

        One takes a larger epsilon, one looks to one side only, and the rest split the tangent in two. A split shows
        a kink that looks the same from both sides, as where three values tie for the median.
        """
        epsilon, here = self.epsilon, map(at_least_single, inexact(self.problem.outputs))
        near, far = self.outputs_at(epsilon), self.outputs_at(2 * epsilon)
        one_sided = tuple((4 * (b - a) - (c - a)) / (2 * epsilon) for a, b, c in zip(here, near, far, strict=True))
        # The parts are elementwise multiples of the tangent, so those of a triangular tangent are triangular too.
        shares = tangents_at([torch.ones_like(v.to_dense()) for v in self.tangents], seed=7)
        pairs = [(v, _symmetric_if_square(share.real)) for v, share in zip(self.tangents, shares, strict=True)]
        splits = [[v * share for v, share in pairs]]
        # A function that counts zeros looks smooth if every element moves, so one split holds some elements still.
        splits.append([v * (share > 0) for v, share in pairs])
        if len(pairs) > 1:  # a loss that reads its labels exactly looks smooth if they move, so one holds them still
            splits.append([self.tangents[0], *map(torch.zeros_like, self.tangents[1:])])
        return [self.estimate(epsilon * 3), one_sided, *map(self._in_two_parts, splits)]

    def central_in_place(self, originals: Tensors) -> Tensors:
        """`central` in half the memory. It moves the problem's inputs in place, and restores them from `originals`."""
        inputs = self.problem.inputs

        def outputs_at(distance: float) -> list[Tensor]:
            try:
                for index, tangent in zip(self.wrt, self.tangents, strict=True):
                    inputs[index].add_(tangent, alpha=distance)
                return list(inexact(self.problem.call(inputs)))
            finally:
                for index in self.wrt:
                    inputs[index].copy_(originals[index])

        ahead, behind = outputs_at(self.epsilon), outputs_at(-self.epsilon)
        return tuple((ahead.pop(0) - behind.pop(0)) / (2 * self.epsilon) for _ in range(len(ahead)))


def _symmetric_if_square(tensor: Tensor) -> Tensor:
    return (tensor + tensor.mT) / 2 if tensor.dim() >= 2 and tensor.shape[-1] == tensor.shape[-2] else tensor


def by_autograd(problem: Problem, wrt: Sequence[int], cotangents: Tensors) -> Tensors:
    """w J by ordinary autograd, which also takes functions that torch.func refuses."""

    def gradients(*inputs: Tensor) -> Tensors:
        leaves = [inputs[index].detach().requires_grad_() for index in wrt]
        tracked = [leaf.clone() if index in problem.written else leaf for index, leaf in zip(wrt, leaves, strict=True)]
        outputs = of_primals(problem.function, inputs, wrt)(*tracked)
        linked = [(output, w) for output, w in zip(outputs, cotangents, strict=True) if output.requires_grad]
        if not linked:
            return tuple(map(torch.zeros_like, leaves))
        found = torch.autograd.grad([y for y, _ in linked], leaves, [w for _, w in linked], allow_unused=True)
        return tuple(torch.zeros_like(x) if g is None else g for g, x in zip(found, leaves, strict=True))

    with torch.enable_grad():
        result: Tensors = problem.evaluate(gradients, problem.inputs)
    return result


def parts_of(problem: Problem) -> tuple[Derivative, Problem]:
    """The outermost step, which must be a derivative, and the problem that it differentiates."""
    assert isinstance(problem.step, Derivative) and problem.inner
    return problem.step, problem.inner


@dataclass(eq=False)
class DerivativeCheck:
    """A derivative's `outputs` along one direction v, beside its references. Each is computed when first needed.

    Forward mode and finite differences give J v, and reverse mode gives w J. Those have different shapes, so one is
    compared with the other through the number w . J v.
    """

    problem: Problem
    outputs: Tensors
    tangents: Tensors
    large_epsilon: bool = False

    def __post_init__(self) -> None:
        self.step, self.inner = parts_of(self.problem)
        self.wrt = self.step.indices(self.inner)

    @cached_property
    def tolerance(self) -> Tolerance:
        return tolerance_for(*self.inner.inputs, *self.inner.outputs, *self.problem.plain.outputs)

    @cached_property
    def cotangents(self) -> Tensors:
        return self.step.cotangents(self.problem)

    @cached_property
    def jvp(self) -> Tensors | None:
        """J v according to the outputs."""
        return self.step.jvp_in(self.outputs, self.tangents, self.cotangents if isinstance(self.step, Jacobian) else ())

    @cached_property
    def vjp(self) -> Tensors | None:
        """w J according to the outputs."""
        return self.step.vjp_in(self.outputs, self.tangents, self.cotangents)

    @cached_property
    def differences(self) -> FiniteDifferences:
        return FiniteDifferences(self.inner, self.wrt, self.tangents, self.tolerance.epsilons[self.large_epsilon])

    @cached_property
    def autograd(self) -> Tensors | None:
        return attempt(by_autograd, self.inner, self.wrt, self.cotangents)

    @cached_property
    def forward_mode(self) -> Tensors | None:
        return attempt(lambda: Jvp(self.wrt, self.tangents).apply(self.inner).outputs)

    def against(self, jvp: Tensors | None) -> Comparison:
        """Compare the outputs with J v as another method found it."""
        if jvp is None:
            return NO_REFERENCE
        if self.jvp is not None:
            return compare_values(self.jvp, jvp, self.tolerance)
        return compare_products(dot(self.outputs, self.tangents), dot(self.cotangents, jvp), self.tolerance)

    @cached_property
    def comparison(self) -> Comparison:
        """With finite differences."""
        return self.against(self.differences.central)

    def against_autograd(self) -> Comparison:
        if self.autograd is None:
            return NO_REFERENCE
        if self.vjp is not None:
            return compare_values(self.vjp, self.autograd, self.tolerance)
        return compare_products(dot(self.cotangents, self.outputs), dot(self.autograd, self.tangents), self.tolerance)

    def against_other_mode(self) -> Comparison:
        return self.against_autograd() if self.step.is_forward else self.against(self.forward_mode)

    def other_mode_is_right(self) -> bool:
        """Whether the other mode matches finite differences, and does not match the outputs."""
        central = self.differences.central
        other = self.autograd if self.step.is_forward else self.forward_mode
        if central is None or other is None:
            return False
        product = dot(other, self.tangents) if self.step.is_forward else dot(self.cotangents, other)
        matches = compare_products(product, dot(self.cotangents, central), self.tolerance).same
        return matches and not self.against_other_mode().same

    @cached_property
    def uncertainty(self) -> float:
        """The error estimate of finite differences: how far their alternatives lie from the central estimate."""
        central = self.differences.central
        if central is None or not all_finite(central) or not (others := attempt(self.differences.alternatives)):
            return math.inf
        if self.jvp is not None:
            tolerance = replace(self.tolerance, floor=self.comparison.floor)
            return max(compare_values(other, central, tolerance).error for other in others)
        # The errors of many elements may cancel in a sum, so the norm of the terms counts too.
        gaps = (dot(self.cotangents, [a - b for a, b in zip(other, central, strict=True)]) for other in others)
        sizes = [max(abs(total), norm) if math.isfinite(total) else math.inf for total, norm in gaps]
        total, norm = dot(self.cotangents, central)
        return max(sizes) / (abs(total) + max(norm, self.tolerance.floor))

    @property
    def is_unsteady(self) -> bool:
        """Whether finite differences are too uncertain to show that the outputs are wrong.

        A kink in one element can make a derivative NaN, so a NaN counts as the smallest clear error, not a huge one.
        """
        return explains(self.uncertainty, self.comparison.error if all_finite(self.outputs) else self.tolerance.wrong)

    @property
    def is_clearly_wrong(self) -> bool:
        return self.comparison.different and not self.is_unsteady

    def script_parts(self) -> tuple[list[str], dict[str, Tensor]]:
        """A script's lines that compare the result with finite differences, and the further tensors that they use."""
        inner, epsilon, call = self.inner, self.differences.epsilon, self.problem.call_source
        names = self._names(self.tangents, "v")
        moves, vectors = dict(zip(self.wrt, names, strict=True)), dict(zip(names, self.tangents, strict=True))
        moved = (f"{x} + step * {moves[index]}" if index in moves else x for index, x in enumerate(inner.names))
        tangents, sides = tuple_source(names), f"zip(at({epsilon:g}), at(-{epsilon:g}))"
        lines = [
            f"at = lambda step: {inner.entry}({', '.join(moved)})",
            f"expected = [(a - b) / {2 * epsilon:g} for a, b in {sides}]  # finite differences",
        ]
        if isinstance(self.step, Jacobian):
            product = f"sum(torch.tensordot(next(blocks), real(v), real(v).dim()) for v in {tangents})"
            lines.append(f"expected, blocks = list(map(real, expected)), iter({call})")
            lines.append(f"actual = [{product} for _ in expected]")
        elif self.step.is_forward:
            lines.append(f"actual = {call}")
        else:
            names = self._names(self.cotangents, "w")
            lines.append(f"actual, expected = dot({call}, {tangents}), dot({tuple_source(names)}, expected)")
            vectors.update(zip(names, self.cotangents, strict=True))
        return lines, vectors

    def _names(self, vectors: Tensors, letter: str) -> list[str]:
        """A vector that is among the problem's inputs keeps its name."""
        known = {id(tensor): name for name, tensor in zip(self.problem.names, self.problem.inputs, strict=True)}
        return [known.get(id(vector), f"{letter}{index}") for index, vector in enumerate(vectors)]
