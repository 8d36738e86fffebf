"""The steps that differentiate: jvp, vjp, grad, jacrev and jacfwd.

Here and in the judge, J is the Jacobian of the inner function, v a tangent and w a cotangent. Each step says which of
the products J v and w J can be read from its result, so that one judge serves them all.
"""

from __future__ import annotations  # torch.compile cannot trace an evaluated `tuple[...]`

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from opmatrix.engine.directions import directions, tangents_at
from opmatrix.engine.problem import BoundStep, Function, Names, Problem, Tensors, Wrapped, merged, template
from opmatrix.engine.scripts import options_source, tuple_source
from opmatrix.internals.tensors import inexact


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _from_real(real: Tensor, like: Tensor) -> Tensor:
    return torch.view_as_complex(real.contiguous()) if like.is_complex() else real


def default_loss(outputs: Sequence[Tensor]) -> Tensor:
    """One number that depends nonlinearly on every floating-point output."""
    terms = [_weighted_squares(_as_real(tensor)) for tensor in inexact(outputs)]
    return sum(terms[1:], terms[0])


def _weighted_squares(tensor: Tensor) -> Tensor:
    # Without weights, the sum would be constant after a softmax or a normalisation, and its gradient only noise.
    flat = tensor.reshape(-1).to(torch.promote_types(tensor.dtype, torch.float32))
    weights = torch.linspace(0.5, 1.5, flat.shape[0], dtype=flat.dtype, device=flat.device)
    return (weights * (flat * flat + flat)).sum()


class Loss(BoundStep):
    """Reduces the outputs to one real number, unless they are one already."""

    def apply(self, inner: Problem) -> Problem:
        outputs = inexact(inner.templates)
        if len(inner.templates) == len(outputs) == 1 and outputs[0].dim() == 0 and not outputs[0].is_complex():
            return inner
        return inner.transformed(self, [default_loss([template((), output) for output in outputs])])

    def wrap(self, inner: Problem) -> Wrapped:
        function = inner.function
        return lambda *inputs: ((default_loss(function(*inputs)),), None)

    def source(self, inner: Problem, names: Names) -> list[str]:
        return [
            f"ys = [real(y).reshape(-1) for y in {inner.call_source}]",
            "ys = [y.to(torch.promote_types(y.dtype, torch.float32)) for y in ys]",
            "weights = [torch.linspace(0.5, 1.5, len(y), dtype=y.dtype, device=y.device) for y in ys]",
            "return (sum((w * (y * y + y)).sum() for w, y in zip(weights, ys)),)",
        ]


def of_primals(function: Function, inputs: Sequence[Tensor], wrt: Sequence[int]) -> Function:
    """The floating-point outputs as a function of the inputs at `wrt`, with the other inputs held constant."""
    return lambda *primals: inexact(function(*merged(inputs, wrt, primals)))


@dataclass(frozen=True, eq=False)
class Derivative(BoundStep):
    """In its methods, `inner` is the problem that is differentiated, and `problem` what `apply` made of it."""

    wrt: tuple[int, ...] | None = None
    """The inputs to differentiate by. The default is the problem's own."""
    is_forward: bool = field(default=False, kw_only=True)

    def indices(self, inner: Problem) -> tuple[int, ...]:
        return inner.wrt if self.wrt is None else self.wrt

    def primals(self, inner: Problem) -> Tensors:
        return tuple(inner.inputs[index] for index in self.indices(inner))

    def primal_names(self, inner: Problem) -> list[str]:
        return [inner.names[index] for index in self.indices(inner)]

    def cotangents(self, problem: Problem) -> Tensors:
        """The w with which the result is checked."""
        assert problem.inner
        return directions(inexact(problem.inner.templates if problem.inner.step is None else problem.inner.outputs), -1)

    def jvp_in(self, outputs: Tensors, tangents: Tensors, cotangents: Tensors) -> Tensors | None:
        """J v, read from the step's outputs. None if they do not hold it."""
        return outputs if self.is_forward else None

    def vjp_in(self, outputs: Tensors, tangents: Tensors, cotangents: Tensors) -> Tensors | None:
        """w J, read from the step's outputs. None if they do not hold it."""
        return None if self.is_forward else outputs

    def source_with_value(self, inner: Problem, names: Names) -> str:
        """An expression whose first item is the function's own value, as the transform returns it."""
        raise NotImplementedError

    def _function_source(self, inner: Problem) -> str:
        if self.indices(inner) == tuple(range(len(inner.inputs))):
            return inner.entry
        return f"lambda {', '.join(self.primal_names(inner))}: {inner.call_source}"


def _with_vectors(inner: Problem, letter: str, vectors: Tensors) -> dict[str, Any]:
    """The fields of a problem that takes these tangents or cotangents as further inputs."""
    names = (f"{letter}{index}" for index in range(len(inner.inputs), len(inner.inputs) + len(vectors)))
    return {"inputs": inner.inputs + vectors, "added": (*inner.added, *names)}


@dataclass(frozen=True, eq=False)
class Jvp(Derivative):
    """From inputs and tangents to the outputs' tangents."""

    tangents: Tensors | None = None
    """Random ones by default."""
    is_forward: bool = field(default=True, kw_only=True)

    def apply(self, inner: Problem) -> Problem:
        count = len(inner.inputs)
        tangent_of = dict(enumerate(self.indices(inner), count))
        return inner.transformed(
            self,
            inexact(inner.templates),
            tangent_of={**inner.tangent_of, **tangent_of},
            written=inner.written | {tangent for tangent, index in tangent_of.items() if index in inner.written},
            **_with_vectors(inner, "t", self.tangents or tangents_at(self.primals(inner), count)),
        )

    def wrap(self, inner: Problem) -> Wrapped:
        function, count, wrt = inner.function, len(inner.inputs), self.indices(inner)

        def pushforward(*inputs: Tensor) -> tuple[Tensors, Tensors]:
            primals = tuple([inputs[index] for index in wrt])
            result = torch.func.jvp(of_primals(function, inputs[:count], wrt), primals, inputs[count:])
            return result[1], result[0]

        return pushforward

    def source_with_value(self, inner: Problem, names: Names) -> str:
        primals, tangents = tuple_source(self.primal_names(inner)), tuple_source(names[len(inner.inputs) :])
        return f"jvp({self._function_source(inner)}, {primals}, {tangents})"

    def source(self, inner: Problem, names: Names) -> list[str]:
        return [f"return {self.source_with_value(inner, names)}[1]"]


class Vjp(Derivative):
    """From inputs and cotangents to gradients."""

    def apply(self, inner: Problem) -> Problem:
        cotangents = directions(inexact(inner.templates), -len(inner.inputs))
        return inner.transformed(self, self.primals(inner), **_with_vectors(inner, "u", cotangents))

    def wrap(self, inner: Problem) -> Wrapped:
        function, count, wrt = inner.function, len(inner.inputs), self.indices(inner)

        def pullback(*inputs: Tensor) -> tuple[Tensors, Tensors]:
            result = torch.func.vjp(of_primals(function, inputs[:count], wrt), *[inputs[index] for index in wrt])
            return result[1](inputs[count:]), result[0]

        return pullback

    def cotangents(self, problem: Problem) -> Tensors:
        return problem.own_inputs

    def source_with_value(self, inner: Problem, names: Names) -> str:
        return f"vjp({self._function_source(inner)}, {', '.join(self.primal_names(inner))})"

    def source(self, inner: Problem, names: Names) -> list[str]:
        return [f"return {self.source_with_value(inner, names)}[1]({tuple_source(names[len(inner.inputs) :])})"]


class OrdinaryAutograd(Vjp):
    """`Vjp` by `torch.autograd.grad`, which shows whether a fault lies outside `torch.func`. It has no script."""

    def wrap(self, inner: Problem) -> Wrapped:
        function, count, wrt = inner.function, len(inner.inputs), self.indices(inner)

        def pullback(*inputs: Tensor) -> tuple[Tensors, Tensors]:
            is_nested = any(tensor.requires_grad for tensor in inputs)
            leaves = [inputs[index] if is_nested else inputs[index].detach().requires_grad_() for index in wrt]
            outputs = of_primals(function, inputs[:count], wrt)(*leaves)
            linked = [pair for pair in zip(outputs, inputs[count:], strict=True) if pair[0].requires_grad]
            gradients = tuple(map(torch.zeros_like, leaves))
            if linked:
                ys, ws = zip(*linked, strict=True)
                gradients = torch.autograd.grad(ys, leaves, ws, create_graph=is_nested, materialize_grads=True)
            return tuple(g if is_nested else g.detach() for g in gradients), tuple(y.detach() for y in outputs)

        return pullback


class Grad(Derivative):
    """The gradient of the output if that is one number, and otherwise of the default loss."""

    def apply(self, inner: Problem) -> Problem:
        return Loss().apply(inner).transformed(self, self.primals(inner))

    def wrap(self, inner: Problem) -> Wrapped:
        function, wrt = inner.function, self.indices(inner)

        def gradient(*inputs: Tensor) -> tuple[Tensors, Tensors]:
            gradients, value = torch.func.grad_and_value(lambda *xs: function(*xs)[0], wrt)(*inputs)
            return gradients, (value,)

        return gradient

    def cotangents(self, problem: Problem) -> Tensors:
        assert problem.inner
        return (torch.ones_like(problem.inner.outputs[0]),)

    def _arguments_source(self, inner: Problem) -> str:
        return f"(lambda *xs: {inner.entry}(*xs)[0], argnums={self.indices(inner)})({', '.join(inner.names)})"

    def source_with_value(self, inner: Problem, names: Names) -> str:
        return f"[grad_and_value{self._arguments_source(inner)}[1:]]"

    def source(self, inner: Problem, names: Names) -> list[str]:
        return [f"return grad{self._arguments_source(inner)}"]


@dataclass(frozen=True, eq=False)
class Jacobian(Derivative):
    """`jacfwd` or `jacrev`. Its outputs are one block for each output and input, row by row.

    Both transforms refuse complex tensors, so each complex number is passed as a pair of real ones.
    """

    options: dict[str, Any] = field(default_factory=dict)

    def _sides(self, inner: Problem) -> tuple[list[Tensor], list[Tensor]]:
        """Templates of the real inputs and outputs."""
        return list(map(_real_template, self.primals(inner))), list(map(_real_template, inexact(inner.templates)))

    def apply(self, inner: Problem) -> Problem:
        inputs, outputs = self._sides(inner)
        blocks = [template((*y.shape, *x.shape), y if self.is_forward else x) for y in outputs for x in inputs]
        return inner.transformed(self, blocks)

    def entries(self, inner: Problem) -> int:
        """The size of the largest matrix that it builds: the Jacobian, or the identity matrix that it maps over."""
        columns, rows = (sum(map(Tensor.numel, side)) for side in self._sides(inner))
        return (columns if self.is_forward else rows) * max(columns, rows)

    def wrap(self, inner: Problem) -> Wrapped:
        function, wrt, options = inner.function, self.indices(inner), self.options
        transform: Any = torch.func.jacfwd if self.is_forward else torch.func.jacrev
        argnums = tuple(range(len(wrt)))

        def jacobian(*inputs: Tensor) -> tuple[Tensors, Tensors]:
            def real_function(*reals: Tensor) -> tuple[Tensors, Tensors]:
                primals = [_from_real(reals[position], inputs[wrt[position]]) for position in argnums]
                outputs = of_primals(function, inputs, wrt)(*primals)
                return tuple([_as_real(output) for output in outputs]), outputs

            reals = [_as_real(inputs[index]) for index in wrt]
            rows, values = transform(real_function, argnums, has_aux=True, **options)(*reals)
            return tuple([block for row in rows for block in row]), values

        return jacobian

    def jvp_in(self, outputs: Tensors, tangents: Tensors, cotangents: Tensors) -> Tensors:
        rows = [outputs[start : start + len(tangents)] for start in range(0, len(outputs), len(tangents))]
        reals = [_as_real(tangent) for tangent in tangents]
        terms = ([torch.tensordot(b, v.to(b.dtype), v.dim()) for b, v in zip(row, reals, strict=True)] for row in rows)
        return tuple(_from_real(reduce(torch.add, row), like) for row, like in zip(terms, cotangents, strict=True))

    def vjp_in(self, outputs: Tensors, tangents: Tensors, cotangents: Tensors) -> Tensors:
        columns = [outputs[start :: len(tangents)] for start in range(len(tangents))]
        reals = [_as_real(cotangent) for cotangent in cotangents]
        terms = ([torch.tensordot(w.to(b.dtype), b, w.dim()) for b, w in zip(c, reals, strict=True)] for c in columns)
        return tuple(_from_real(reduce(torch.add, column), like) for column, like in zip(terms, tangents, strict=True))

    def _call_source(self, inner: Problem, has_aux: bool) -> str:
        names, wrt = self.primal_names(inner), self.indices(inner)
        pairs = {inner.names[index] for index in wrt if inner.inputs[index].is_complex()}
        arguments = (f"torch.view_as_complex({name}.contiguous())" if name in pairs else name for name in inner.names)
        call = f"{inner.entry}({', '.join(arguments)})"
        value = f"tuple(map(real, {call}))" if any(output.is_complex() for output in inner.templates) else call
        function = f"lambda {', '.join(names)}: {f'({value}, {call})' if has_aux else value}"
        options = options_source(argnums=tuple(range(len(wrt))), has_aux=has_aux, **self.options)
        reals = ", ".join(f"real({name})" if name in pairs else name for name in names)
        return f"{'jacfwd' if self.is_forward else 'jacrev'}({function}{options})({reals})"

    def source_with_value(self, inner: Problem, names: Names) -> str:
        return f"{self._call_source(inner, has_aux=True)}[1:]"

    def source(self, inner: Problem, names: Names) -> list[str]:
        rows = self._call_source(inner, has_aux=False)
        return [f"rows = {rows}", "return tuple(block for row in rows for block in row)"]


def _real_template(tensor: Tensor) -> Tensor:
    return template((*tensor.shape, 2), template((), tensor).real) if tensor.is_complex() else tensor
