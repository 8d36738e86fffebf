"""The steps that differentiate. Each can say what its result gives along a tangent, or for a cotangent."""

from __future__ import annotations  # torch.compile cannot trace an evaluated `tuple[...]`

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, ClassVar

import torch
from torch import Tensor

from opmatrix.engine.directions import directions, tangents_at
from opmatrix.engine.problem import BoundStep, Function, Problem, Tensors, Wrapped, merged, template
from opmatrix.engine.scripts import tuple_source
from opmatrix.internals.tensors import inexact, is_inexact


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def default_loss(outputs: Sequence[Tensor]) -> Tensor:
    terms = [_weighted_squares(as_real(tensor)) for tensor in outputs if is_inexact(tensor)]
    return sum(terms[1:], terms[0])


def _weighted_squares(tensor: Tensor) -> Tensor:
    # Without weights, the result would be constant after a softmax or a normalisation, and its gradient mere noise.
    flat = tensor.reshape(-1).to(torch.promote_types(tensor.dtype, torch.float32))
    weights = torch.linspace(0.5, 1.5, flat.shape[0], dtype=flat.dtype, device=flat.device)
    return (weights * (flat * flat + flat)).sum()


class Loss(BoundStep):
    """Reduces the outputs to one number, unless they are one already."""

    def apply(self, inner: Problem) -> Problem:
        outputs = [output for output in inner.templates if is_inexact(output)]
        if len(inner.templates) == len(outputs) == 1 and outputs[0].dim() == 0 and not outputs[0].is_complex():
            return inner
        return inner.transformed(self, [default_loss([template((), output) for output in outputs])])

    def wrap(self, inner: Problem) -> Wrapped:
        function = inner.function

        def reduced(*inputs: Tensor) -> tuple[Tensors, None]:
            return (default_loss(function(*inputs)),), None

        return reduced

    def source(self, problem: Problem) -> list[str]:
        assert problem.inner
        return [
            f"ys = [real(y).reshape(-1) for y in {problem.inner.call_source}]",
            "ys = [y.to(torch.promote_types(y.dtype, torch.float32)) for y in ys]",
            "weights = [torch.linspace(0.5, 1.5, len(y), dtype=y.dtype, device=y.device) for y in ys]",
            "return (sum((w * (y * y + y)).sum() for w, y in zip(weights, ys)),)",
        ]


def of_primals(function: Function, inputs: Sequence[Tensor], wrt: Sequence[int]) -> Function:
    """The floating outputs as a function of the inputs at `wrt`, with the others held."""

    def partial(*primals: Tensor) -> Tensors:
        return inexact(function(*merged(inputs, wrt, primals)))

    return partial


@dataclass(frozen=True, eq=False)
class Derivative(BoundStep):
    wrt: tuple[int, ...] | None = None
    """The inputs to differentiate by; by default the problem's."""
    is_forward: ClassVar[bool] = False

    def indices(self, inner: Problem) -> tuple[int, ...]:
        return inner.wrt if self.wrt is None else self.wrt

    def primals(self, inner: Problem) -> Tensors:
        return tuple(inner.inputs[index] for index in self.indices(inner))

    def tangents(self, problem: Problem, seed: int = 0) -> Tensors:
        """The direction along which the result is checked."""
        assert problem.inner
        return tangents_at(self.primals(problem.inner), seed + len(problem.inputs))

    def cotangents(self, problem: Problem) -> Tensors:
        assert problem.inner
        return directions(inexact(problem.inner.templates if problem.inner.step is None else problem.inner.outputs), -1)

    def along(self, problem: Problem, tangents: Tensors) -> Problem:
        """The problem whose result holds the derivative along these tangents."""
        return problem

    def pushed(self, outputs: Tensors, tangents: Tensors, cotangents: Tensors) -> Tensors | None:
        """J v, if the result holds it."""
        return None

    def pulled(self, outputs: Tensors, tangents: Tensors, cotangents: Tensors) -> Tensors | None:
        """w J, if the result holds it."""
        return None

    def primal_names(self, inner: Problem) -> list[str]:
        return [inner.names[index] for index in self.indices(inner)]

    def function_source(self, inner: Problem) -> str:
        if self.indices(inner) == tuple(range(len(inner.inputs))):
            return inner.entry
        return f"lambda {', '.join(self.primal_names(inner))}: {inner.call_source}"

    def source_with_value(self, problem: Problem) -> str:
        """An expression whose first item is the function's own value, as the transform returns it."""
        raise NotImplementedError


def _added(inner: Problem, letter: str, vectors: Tensors) -> dict[str, Any]:
    names = (f"{letter}{index}" for index in range(len(inner.inputs), len(inner.inputs) + len(vectors)))
    return {"inputs": inner.inputs + vectors, "added": (*inner.added, *names)}


def _own_inputs(problem: Problem) -> Tensors:
    assert problem.inner
    return problem.inputs[len(problem.inner.inputs) :]


def _own_names(problem: Problem) -> str:
    assert problem.inner
    return tuple_source(list(problem.names[len(problem.inner.inputs) :]))


@dataclass(frozen=True, eq=False)
class Jvp(Derivative):
    """From inputs and tangents to the outputs' tangents."""

    vectors: Tensors | None = None
    is_forward: ClassVar[bool] = True

    def apply(self, inner: Problem) -> Problem:
        count, wrt = len(inner.inputs), self.indices(inner)
        tangent_of = {count + position: index for position, index in enumerate(wrt)}
        return inner.transformed(
            self,
            inexact(inner.templates),
            tangent_of={**inner.tangent_of, **tangent_of},
            written=inner.written | {tangent for tangent, index in tangent_of.items() if index in inner.written},
            **_added(inner, "t", self.vectors or tangents_at(self.primals(inner), count)),
        )

    def wrap(self, inner: Problem) -> Wrapped:
        function, count, wrt = inner.function, len(inner.inputs), self.indices(inner)

        def pushforward(*inputs: Tensor) -> tuple[Tensors, Tensors]:
            primals = tuple([inputs[index] for index in wrt])
            result = torch.func.jvp(of_primals(function, inputs[:count], wrt), primals, inputs[count:])
            return result[1], result[0]

        return pushforward

    def tangents(self, problem: Problem, seed: int = 0) -> Tensors:
        return super().tangents(problem, seed) if seed else _own_inputs(problem)

    def along(self, problem: Problem, tangents: Tensors) -> Problem:
        assert problem.inner
        return replace(problem, inputs=problem.inner.inputs + tangents)

    def pushed(self, outputs: Tensors, tangents: Tensors, cotangents: Tensors) -> Tensors:
        return outputs

    def source_with_value(self, problem: Problem) -> str:
        assert problem.inner
        primals = tuple_source(self.primal_names(problem.inner))
        return f"jvp({self.function_source(problem.inner)}, {primals}, {_own_names(problem)})"

    def source(self, problem: Problem) -> list[str]:
        return [f"return {self.source_with_value(problem)}[1]"]


@dataclass(frozen=True, eq=False)
class Vjp(Derivative):
    """From inputs and cotangents to gradients."""

    vectors: Tensors | None = None

    def apply(self, inner: Problem) -> Problem:
        cotangents = self.vectors or directions(inexact(inner.templates), -len(inner.inputs))
        return inner.transformed(self, self.primals(inner), **_added(inner, "u", cotangents))

    def wrap(self, inner: Problem) -> Wrapped:
        function, count, wrt = inner.function, len(inner.inputs), self.indices(inner)

        def pullback(*inputs: Tensor) -> tuple[Tensors, Tensors]:
            result = torch.func.vjp(of_primals(function, inputs[:count], wrt), *[inputs[index] for index in wrt])
            return result[1](inputs[count:]), result[0]

        return pullback

    def cotangents(self, problem: Problem) -> Tensors:
        return _own_inputs(problem)

    def pulled(self, outputs: Tensors, tangents: Tensors, cotangents: Tensors) -> Tensors:
        return outputs

    def source_with_value(self, problem: Problem) -> str:
        assert problem.inner
        return f"vjp({self.function_source(problem.inner)}, {', '.join(self.primal_names(problem.inner))})"

    def source(self, problem: Problem) -> list[str]:
        return [f"return {self.source_with_value(problem)}[1]({_own_names(problem)})"]


@dataclass(frozen=True, eq=False)
class Grad(Derivative):
    """The gradient of the output if that is one number, and else of the default loss."""

    def apply(self, inner: Problem) -> Problem:
        return Loss().apply(inner).transformed(self, self.primals(inner))

    def wrap(self, inner: Problem) -> Wrapped:
        function, wrt = inner.function, self.indices(inner)

        def loss(*inputs: Tensor) -> Tensor:
            return function(*inputs)[0]

        def gradient(*inputs: Tensor) -> tuple[Tensors, Tensors]:
            gradients, value = torch.func.grad_and_value(loss, wrt)(*inputs)
            return gradients, (value,)

        return gradient

    def cotangents(self, problem: Problem) -> Tensors:
        assert problem.inner
        return (torch.ones_like(problem.inner.outputs[0]),)

    def pulled(self, outputs: Tensors, tangents: Tensors, cotangents: Tensors) -> Tensors:
        return outputs

    def _call_source(self, problem: Problem, transform: str) -> str:
        assert problem.inner
        function = f"lambda *xs: {problem.inner.entry}(*xs)[0]"
        return f"{transform}({function}, argnums={self.indices(problem.inner)})({', '.join(problem.names)})"

    def source_with_value(self, problem: Problem) -> str:
        return f"[{self._call_source(problem, 'grad_and_value')}[1:]]"

    def source(self, problem: Problem) -> list[str]:
        return [f"return {self._call_source(problem, 'grad')}"]


@dataclass(frozen=True, eq=False)
class Jacobian(Derivative):
    """One block for each output and input, row by row. Complex tensors count as pairs of real numbers."""

    def transform(self, function: Callable[..., Any], argnums: tuple[int, ...]) -> Callable[..., Any]:
        raise NotImplementedError

    def transform_source(self, function: str, options: str) -> str:
        raise NotImplementedError

    def apply(self, inner: Problem) -> Problem:
        ins, outs = (
            [_real_template(each) for each in side] for side in (self.primals(inner), inexact(inner.templates))
        )
        blocks = [template((*out.shape, *one.shape), out if self.is_forward else one) for out in outs for one in ins]
        return inner.transformed(self, blocks)

    def entries(self, inner: Problem) -> int:
        """The size of the largest matrix that it builds, which may be its basis."""
        sides = (self.primals(inner), inexact(inner.templates))
        ins, outs = (sum(_real_template(tensor).numel() for tensor in side) for side in sides)
        return (ins if self.is_forward else outs) * max(ins, outs)

    def wrap(self, inner: Problem) -> Wrapped:
        function, wrt, transform = inner.function, self.indices(inner), self.transform
        argnums = tuple(range(len(wrt)))

        def jacobian(*inputs: Tensor) -> tuple[Tensors, Tensors]:
            def real_function(*reals: Tensor) -> tuple[Tensors, Tensors]:
                primals = [_like(reals[position], inputs[wrt[position]]) for position in argnums]
                outputs = of_primals(function, inputs, wrt)(*primals)
                return tuple([as_real(output) for output in outputs]), outputs

            rows, primals = transform(real_function, argnums)(*[as_real(inputs[index]) for index in wrt])
            return tuple([block for row in rows for block in row]), primals

        return jacobian

    def pushed(self, outputs: Tensors, tangents: Tensors, cotangents: Tensors) -> Tensors:
        rows = [outputs[start : start + len(tangents)] for start in range(0, len(outputs), len(tangents))]
        reals = [as_real(tangent) for tangent in tangents]
        terms = ([torch.tensordot(b, v.to(b.dtype), v.dim()) for b, v in zip(row, reals, strict=True)] for row in rows)
        return tuple(_like(reduce(torch.add, row), like) for row, like in zip(terms, cotangents, strict=True))

    def pulled(self, outputs: Tensors, tangents: Tensors, cotangents: Tensors) -> Tensors:
        columns = [outputs[start :: len(tangents)] for start in range(len(tangents))]
        reals = [as_real(cotangent) for cotangent in cotangents]
        terms = ([torch.tensordot(w.to(b.dtype), b, w.dim()) for b, w in zip(c, reals, strict=True)] for c in columns)
        return tuple(_like(reduce(torch.add, column), like) for column, like in zip(terms, tangents, strict=True))

    def _call_source(self, inner: Problem, has_aux: bool) -> str:
        names, wrt = self.primal_names(inner), self.indices(inner)
        pairs = {inner.names[index] for index in wrt if inner.inputs[index].is_complex()}
        arguments = (f"torch.view_as_complex({name}.contiguous())" if name in pairs else name for name in inner.names)
        call = f"{inner.entry}({', '.join(arguments)})"
        value = f"tuple(map(real, {call}))" if any(output.is_complex() for output in inner.templates) else call
        function = f"lambda {', '.join(names)}: {f'({value}, {call})' if has_aux else value}"
        transformed = self.transform_source(function, f"argnums={tuple(range(len(wrt)))}{', has_aux=True' * has_aux}")
        return f"{transformed}({', '.join(f'real({name})' if name in pairs else name for name in names)})"

    def source_with_value(self, problem: Problem) -> str:
        assert problem.inner
        return f"{self._call_source(problem.inner, has_aux=True)}[1:]"

    def source(self, problem: Problem) -> list[str]:
        assert problem.inner
        return [
            f"rows = {self._call_source(problem.inner, False)}",
            "return tuple(block for row in rows for block in row)",
        ]


def _real_template(tensor: Tensor) -> Tensor:
    return template((*tensor.shape, 2), template((), tensor).real) if tensor.is_complex() else tensor


def _like(real: Tensor, original: Tensor) -> Tensor:
    return torch.view_as_complex(real.contiguous()) if original.is_complex() else real


@dataclass(frozen=True, eq=False)
class Jacrev(Jacobian):
    chunk_size: int | None = None

    def transform(self, function: Callable[..., Any], argnums: tuple[int, ...]) -> Callable[..., Any]:
        return torch.func.jacrev(function, argnums, has_aux=True, chunk_size=self.chunk_size)

    def transform_source(self, function: str, options: str) -> str:
        return f"jacrev({function}, {options}{f', chunk_size={self.chunk_size}' if self.chunk_size else ''})"


@dataclass(frozen=True, eq=False)
class Jacfwd(Jacobian):
    randomness: str = "error"
    is_forward: ClassVar[bool] = True

    def transform(self, function: Callable[..., Any], argnums: tuple[int, ...]) -> Callable[..., Any]:
        return torch.func.jacfwd(function, argnums, has_aux=True, randomness=self.randomness)

    def transform_source(self, function: str, options: str) -> str:
        return f"jacfwd({function}, {options}{f', randomness={self.randomness!r}' * (self.randomness != 'error')})"
