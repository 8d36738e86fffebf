"""The steps other than derivatives, and `compose`, which applies a whole transform to a problem."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opmatrix.engine.derivative_steps import Derivative, Grad, Jacobian, Jvp, Loss, Vjp
from opmatrix.engine.directions import directions, tangents_at
from opmatrix.engine.problem import BoundStep, Function, Names, Problem, Tensors, Wrapped, template
from opmatrix.engine.scripts import options_source, tuple_source
from opmatrix.model.transforms import BATCHING_STEPS, Level, Step, Transform
from opmatrix.system.errors import OpmatrixError


@dataclass(frozen=True, eq=False)
class Vmap(BoundStep):
    batch: Mapping[int, tuple[Tensor, int]]
    """For each input that is batched, the whole batch and its dimension. The others are shared."""
    options: dict[str, Any] = field(default_factory=dict)
    members: Sequence[Problem] = field(default=(), repr=False)
    """The inner problem at each member, if the caller has it. The judge then reuses those outputs."""

    @classmethod
    def with_vectors(cls, inner: Problem, batch: Mapping[int, tuple[Tensor, int]], **options: Any) -> "Vmap":
        """A vmap that also batches the cotangents of inner steps, and the tangents of the inputs that it batches."""
        whole = dict(batch)
        size = cls(batch).size
        for index in range(len(inner.inputs) - len(inner.added), len(inner.inputs)):
            if index not in inner.tangent_of:
                shape = (size, *inner.inputs[index].shape)
                whole.setdefault(index, (directions([template(shape, inner.inputs[index])], index)[0], 0))
            elif moved := whole.get(inner.tangent_of[index]):
                whole.setdefault(index, (tangents_at([moved[0]], index)[0], moved[1]))
        return cls(whole, options)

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
        inputs = (self.batch[index][0] if index in self.batch else x for index, x in enumerate(inner.inputs))
        types = [template((self.size, *output.shape), output) for output in inner.templates]
        has_values = inner.has_values and not inner.is_random
        return inner.transformed(self, types, inputs=tuple(inputs), has_values=has_values)

    def wrap(self, inner: Problem) -> Wrapped:
        function, dims, options = inner.function, self.dims(len(inner.inputs)), self.options
        return lambda *inputs: (torch.func.vmap(function, dims, **options)(*inputs), None)

    def source(self, inner: Problem, names: Names) -> list[str]:
        options = options_source(in_dims=self.dims(len(names)), **self.options)
        return [f"return vmap({inner.entry}{options})({', '.join(names)})"]


class _SameResult(BoundStep):
    """A step that should leave the result as it is. The judge compares it with the eager run."""

    def apply(self, inner: Problem) -> Problem:
        # A second run draws other random numbers, and compiled code does so even from the same seed.
        return inner.transformed(self, inner.templates, has_values=inner.has_values and not inner.is_random)


class Functionalize(_SameResult):
    def wrap(self, inner: Problem) -> Wrapped:
        function = inner.function
        return lambda *inputs: (torch.func.functionalize(function)(*inputs), None)

    def source(self, inner: Problem, names: Names) -> list[str]:
        return [f"return torch.func.functionalize({inner.entry})({', '.join(names)})"]


@dataclass(frozen=True, eq=False)
class Compile(_SameResult):
    options: dict[str, Any]
    compiles = True

    def wrap(self, inner: Problem) -> Wrapped:
        compiled = torch.compile(inner.function, **self.options)
        return lambda *inputs: (compiled(*inputs), None)

    def source(self, inner: Problem, names: Names) -> list[str]:
        return [f"return torch.compile({inner.entry}{options_source(**self.options)})({', '.join(names)})"]


class _Module(torch.nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensors:
        return self.function(*inputs)


class Export(_SameResult):
    """Exports the function, and runs the exported program."""

    def wrap(self, inner: Problem) -> Wrapped:
        def exported(*inputs: Tensor) -> tuple[Tensors, None]:
            program = torch.export.export(_Module(inner.function), inputs, strict=False)
            return tuple(program.module()(*inputs)), None

        return exported

    def source(self, inner: Problem, names: Names) -> list[str]:
        return [
            "class Module(torch.nn.Module):",
            "    def forward(self, *inputs):",
            f"        return {inner.entry}(*inputs)",
            "",
            f"inputs = {tuple_source(names)}",
            "return tuple(torch.export.export(Module(), inputs, strict=False).module()(*inputs))",
        ]


_DERIVATIVES: dict[Step, type[Derivative]] = {Step.VJP: Vjp, Step.GRAD: Grad, Step.JVP: Jvp}
_WITHOUT_OPTIONS: dict[Step, type[BoundStep]] = {
    Step.LOSS: Loss,
    Step.FUNCTIONALIZE: Functionalize,
    Step.EXPORT: Export,
}


def bind(level: Level) -> BoundStep:
    """The engine's step for any level that needs no batch."""
    if level.step is Step.JACFWD:
        # The columns of a Jacobian belong to one function only when they share their random numbers.
        return Jacobian(level.wrt, {"randomness": "error" if level.randomness == "error" else "same"}, is_forward=True)
    if level.step is Step.JACREV:
        return Jacobian(level.wrt, {"chunk_size": level.chunk_size})
    if level.step is Step.COMPILE:
        return Compile({"backend": level.backend} if level.backend else {})
    if level.step in _WITHOUT_OPTIONS:
        return _WITHOUT_OPTIONS[level.step]()
    return _DERIVATIVES[level.step](level.wrt)


def sample_of(tensors: Sequence[Tensor], levels: Sequence[Level], index: int = 0) -> list[Tensor]:
    """What the function sees of these tensors inside the batching levels, at `index` in each batch."""
    for level in levels:
        if level.step in BATCHING_STEPS:
            pairs = zip(tensors, level.in_dims, strict=True)
            tensors = [x if dim is None else x.select(dim, index % x.shape[dim]) for x, dim in pairs]
    return list(tensors)


def compose(transform: Transform, plain: Problem, tensors: Sequence[Tensor] = (), max_jacobian: int = 0) -> Problem:
    """Apply a transform. `tensors` hold the whole batches, and `plain` is at `sample_of(tensors, transform.levels)`.

    Raises OpmatrixError as soon as a level would build more than `max_jacobian` entries, unless that is 0.
    """
    problem = plain
    for depth, level in reversed(list(enumerate(transform.levels))):
        if level.step in BATCHING_STEPS:
            whole = sample_of(tensors, transform.levels[:depth])
            batch = {index: (whole[index], dim) for index, dim in enumerate(level.in_dims) if dim is not None}
            step = Vmap.with_vectors(problem, batch, randomness=level.randomness, chunk_size=level.chunk_size)
            problem = step.apply(problem)
        else:
            problem = bind(level).apply(problem)
        if max_jacobian and (entries := jacobian_entries(problem)) > max_jacobian:
            raise OpmatrixError(
                f"{transform.name} builds a matrix of {entries:,} entries, above the limit of {max_jacobian:,}. Check "
                "a smaller model, differentiate fewer tensors with --wrt, check grad, jvp and hvp instead, or raise "
                "the limit with --max-jacobian (max_jacobian= in Python)."
            )
    return problem


def jacobian_entries(problem: Problem) -> int:
    """The entries of the largest matrix that a Jacobian step builds, times its batches. 0 if there is no such step."""
    largest = 0
    for level in problem.chain:
        if isinstance(level.step, Vmap):
            largest *= level.step.size
        elif isinstance(level.step, Jacobian) and level.inner:
            largest = max(largest, level.step.entries(level.inner))
    return largest
