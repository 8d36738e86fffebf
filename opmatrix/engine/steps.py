"""The steps that do not differentiate: batching, compiling, exporting, and reducing to a loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opmatrix.engine.directions import directions, tangents_at
from opmatrix.engine.precision import is_inexact
from opmatrix.engine.problem import BoundStep, Function, Problem, Tensors, template
from opmatrix.engine.spelling import spell_tuple

Wrapped = Callable[..., tuple[Tensors, Tensors | None]]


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


def spell_call(problem: Problem) -> str:
    return f"{problem.entry}({', '.join(problem.names)})"


@dataclass(frozen=True, eq=False)
class Vmap(BoundStep):
    batch: Mapping[int, tuple[Tensor, int]]
    """For each input that is batched, the whole batch and its dimension. The others are shared."""
    randomness: Any = "error"
    chunk_size: int | None = None
    members: Sequence[Problem] = field(default=(), repr=False)
    """The inner problem at each member, where the caller has them. Their outputs are then computed once."""

    @classmethod
    def with_vectors(cls, inner: Problem, batch: Mapping[int, tuple[Tensor, int]], **options: Any) -> "Vmap":
        """Also gives each member its own cotangents, and its own tangents for the inputs that are batched."""
        whole = dict(batch)
        size = cls(batch).size
        for index in range(len(inner.inputs) - len(inner.added), len(inner.inputs)):
            if index not in inner.tangent_of:
                shape = (size, *inner.inputs[index].shape)
                whole.setdefault(index, (directions([template(shape, inner.inputs[index])], index)[0], 0))
            elif moved := whole.get(inner.tangent_of[index]):
                whole.setdefault(index, (tangents_at([moved[0]], index)[0], moved[1]))
        return cls(whole, **options)

    @property
    def size(self) -> int:
        tensor, dim = next(iter(self.batch.values()))
        return tensor.shape[dim]

    def dims(self, count: int) -> tuple[int | None, ...]:
        return tuple(self.batch[index][1] if index in self.batch else None for index in range(count))

    def member(self, inputs: Tensors, position: int) -> Tensors:
        pairs = zip(inputs, self.dims(len(inputs)), strict=True)
        return tuple(tensor if dim is None else tensor.select(dim, position) for tensor, dim in pairs)

    def inner_inputs(self, inner: Problem, inputs: Tensors) -> Tensors:
        return self.member(inputs, 0)

    def apply(self, inner: Problem) -> Problem:
        inputs = (self.batch[index][0] if index in self.batch else each for index, each in enumerate(inner.inputs))
        types = [template((self.size, *output.shape), output) for output in inner.templates]
        has_values = inner.has_values and not inner.is_random
        return inner.transformed(self, types, inputs=tuple(inputs), has_values=has_values)

    def wrap(self, inner: Problem) -> Wrapped:
        function, dims, randomness, chunk = (
            inner.function,
            self.dims(len(inner.inputs)),
            self.randomness,
            self.chunk_size,
        )

        def batched(*inputs: Tensor) -> tuple[Tensors, None]:
            return torch.func.vmap(function, dims, randomness=randomness, chunk_size=chunk)(*inputs), None

        return batched

    def source(self, problem: Problem) -> list[str]:
        assert problem.inner
        options = f"in_dims={self.dims(len(problem.inputs))}"
        options += f", randomness={self.randomness!r}" if self.randomness != "error" else ""
        options += f", chunk_size={self.chunk_size}" if self.chunk_size else ""
        return [f"return vmap({problem.inner.entry}, {options})({', '.join(problem.names)})"]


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
            f"ys = [real(y).reshape(-1) for y in {spell_call(problem.inner)}]",
            "ys = [y.to(torch.promote_types(y.dtype, torch.float32)) for y in ys]",
            "weights = [torch.linspace(0.5, 1.5, len(y), dtype=y.dtype, device=y.device) for y in ys]",
            "return (sum((w * (y * y + y)).sum() for w, y in zip(weights, ys)),)",
        ]


@dataclass(frozen=True, eq=False)
class Compile(BoundStep):
    backend: str = ""
    """Empty for torch's default."""

    @property
    def compiles(self) -> bool:
        return True

    def apply(self, inner: Problem) -> Problem:
        # Compiled code draws other random numbers than eager code does.
        return replace(inner.transformed(self, inner.templates), has_values=inner.has_values and not inner.is_random)

    def wrap(self, inner: Problem) -> Wrapped:
        options: dict[str, Any] = {"backend": self.backend} if self.backend else {}
        compiled = torch.compile(inner.function, **options)
        return lambda *inputs: (compiled(*inputs), None)

    def source(self, problem: Problem) -> list[str]:
        assert problem.inner
        backend = f", backend={self.backend!r}" if self.backend else ""
        return [f"return torch.compile({problem.inner.entry}{backend})({', '.join(problem.names)})"]


class _Module(torch.nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensors:
        return self.function(*inputs)


class Export(BoundStep):
    """Exports the function, and runs the exported program."""

    def apply(self, inner: Problem) -> Problem:
        return inner.transformed(self, inner.templates, has_values=inner.has_values and not inner.is_random)

    def wrap(self, inner: Problem) -> Wrapped:
        def exported(*inputs: Tensor) -> tuple[Tensors, None]:
            program = torch.export.export(_Module(inner.function), inputs, strict=False)
            return tuple(program.module()(*inputs)), None

        return exported

    def source(self, problem: Problem) -> list[str]:
        assert problem.inner
        return [
            "class Module(torch.nn.Module):",
            "    def forward(self, *inputs):",
            f"        return {problem.inner.entry}(*inputs)",
            "",
            f"inputs = {spell_tuple(list(problem.names))}",
            "return tuple(torch.export.export(Module(), inputs, strict=False).module()(*inputs))",
        ]
