"""A model's call as a function of flat tensors, and the engine's problems that a transform makes of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opmatrix.engine.problem import Problem, Tensors
from opmatrix.engine.steps import compose
from opmatrix.internals.tensors import tensors_in
from opmatrix.model.transforms import (
    BATCHING_STEPS,
    FORWARD_STEPS,
    REVERSE_STEPS,
    Level,
    Step,
    Transform,
    transform_named,
)

RANDOMNESS = ("error", "different", "same")
Dims = Sequence[int | None]


class PlannedStep(NamedTuple):
    step: Step
    randomness: str = "error"
    chunk_size: int | None = None


class Plan(NamedTuple):
    """A transform with the options of each step, outermost first."""

    name: str
    planned: tuple[PlannedStep, ...]

    @classmethod
    def named(cls, name: str) -> "Plan":
        return cls(name, tuple(map(PlannedStep, transform_named(name).steps)))

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(planned.step for planned in self.planned)

    @property
    def batching(self) -> tuple[Step, ...]:
        return tuple(step for step in self.steps if step in BATCHING_STEPS)

    @property
    def reverse(self) -> bool:
        return not REVERSE_STEPS.isdisjoint(self.steps)

    @property
    def forward(self) -> bool:
        return not FORWARD_STEPS.isdisjoint(self.steps)

    @property
    def differentiates(self) -> bool:
        return self.reverse or self.forward

    @property
    def of_loss(self) -> bool:
        """Whether the first derivative that is taken is that of a loss."""
        derivatives = [step for step in self.steps if step not in (*BATCHING_STEPS, Step.COMPILE)]
        return derivatives[-1:] in ([Step.GRAD], [Step.LOSS])

    def eager(self) -> "Plan":
        return self._replace(planned=tuple(planned for planned in self.planned if planned.step is not Step.COMPILE))


def flat_outputs(output: Any) -> Tensors:
    """`tensors_in`, in a form that torch.compile can trace. A graph break would run the whole transform eagerly."""
    if torch.compiler.is_dynamo_compiling():
        if isinstance(output, (tuple, list, dict)):
            parts = output.values() if isinstance(output, dict) else output
            return tuple([tensor for part in parts for tensor in flat_outputs(part)])
        if output is None:
            return ()
    return tuple(tensors_in(output))


def sample_of(tensors: list[Tensor], levels: Sequence[Dims], index: int = 0) -> list[Tensor]:
    for dims in levels:
        pairs = zip(tensors, dims, strict=True)
        tensors = [tensor if dim is None else tensor.select(dim, index % tensor.shape[dim]) for tensor, dim in pairs]
    return tensors


def _batches(tensors: list[Tensor], levels: Sequence[Dims]) -> list[dict[int, tuple[Tensor, int]]]:
    found = []
    for dims in levels:
        found.append({index: (tensors[index], dim) for index, dim in enumerate(dims) if dim is not None})
        tensors = sample_of(tensors, [dims])
    return found


def batch_sizes(tensors: list[Tensor], levels: Sequence[Dims]) -> list[int]:
    return [tensor.shape[dim] for batch in _batches(tensors, levels) for tensor, dim in list(batch.values())[:1]]


@dataclass(frozen=True, eq=False)
class Invocation:
    function: Callable[[list[Tensor]], Any]
    """Of one sample of the tensors."""
    tensors: list[Tensor]
    wrt: tuple[int, ...] = ()
    levels: Sequence[Dims] = ()
    """The tensors' batch dimensions for each batching step, outermost first, as nested `in_dims` count them."""
    written: frozenset[int] = frozenset()
    reset: Callable[[], None] = lambda: None

    def sample(self, index: int = 0) -> list[Tensor]:
        return sample_of(self.tensors, self.levels, index)

    @property
    def batch_sizes(self) -> list[int]:
        return batch_sizes(self.tensors, self.levels)

    @property
    def batched(self) -> set[int]:
        return {index for dims in self.levels for index, dim in enumerate(dims) if dim is not None}

    def run(self, tensors: Sequence[Tensor] | None = None) -> Any:
        """The plain call, by default on the first sample."""
        self.reset()
        given = enumerate(self.sample() if tensors is None else tensors)
        return self.function([tensor.clone() if index in self.written else tensor for index, tensor in given])

    def plain(self, finish: Callable[[Any], Tensors] = flat_outputs, **fields: Any) -> Problem:
        call = self.function

        def function(*tensors: Tensor) -> Tensors:
            return finish(call(list(tensors)))

        return Problem(function, tuple(self.sample()), self.wrt, self.written, **{"reset": self.reset, **fields})

    def transformed(
        self, plan: Plan, plain: Problem, randomness: str, backend: str = "", limit: int | None = None
    ) -> Problem:
        """`limit` is the most entries that a Jacobian may have."""
        levels = [
            Level(step, randomness=max(own, randomness, key=RANDOMNESS.index), chunk_size=chunk_size, backend=backend)
            for step, own, chunk_size in plan.planned
        ]
        return compose(Transform(plan.name, tuple(levels)).with_in_dims(self.levels), plain, self.tensors, limit or 0)
