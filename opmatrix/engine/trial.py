"""A derivative along one direction, beside what finite differences and the other mode make of it."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from opmatrix.engine.compare import (
    NO_REFERENCE,
    Comparison,
    Tolerance,
    all_finite,
    compare_values,
    tolerance_for,
)
from opmatrix.engine.derivative_steps import Derivative, Jacobian
from opmatrix.engine.doubts import explains
from opmatrix.engine.observe import attempt
from opmatrix.engine.problem import Problem, Tensors
from opmatrix.engine.references import STEPS, Differences, by_autograd, by_forward_mode, compare_products, dot
from opmatrix.engine.spelling import spell_tuple
from opmatrix.engine.steps import spell_call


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
        inner, step, call = self.inner, self.differences.step, spell_call(self.problem)
        moves = dict(zip(self.wrt, self._tangent_names, strict=True))
        moved = (
            f"{name} + step * {moves[index]}" if index in moves else name for index, name in enumerate(inner.names)
        )
        tangents = spell_tuple(self._tangent_names)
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
        cotangents = spell_tuple(self._cotangent_names)
        return [*lines, f"actual, expected = dot({call}, {tangents}), dot({cotangents}, expected)"]
