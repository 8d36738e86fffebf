"""A function of tensors with two sets of inputs. Transforming a problem gives another, so transforms compose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from torch.func import jvp, vjp, vmap

from opmatrix.engine.spelling import spell_tuple

Tensors = tuple[torch.Tensor, ...]
Randomness = Literal["error", "different"]


@dataclass(frozen=True)
class Problem:
    function: Callable[..., Tensors]
    first: Tensors
    second: Tensors
    names: tuple[str, ...]
    groups: tuple[tuple[int, ...], ...]
    """The inputs that are batched alone in turn. A module's parameters are one group."""
    differentiable: tuple[int, ...]
    written: frozenset[int]
    """The inputs that the call changes in place. They have to be batched whenever anything is."""
    is_random: bool
    has_values: bool
    """False when the outputs are random or uninitialised, which leaves shapes and dtypes to judge."""
    source: Callable[[], list[str]]
    """Lines that define `function` under the name `entry`."""
    entry: str = "f"
    twin: "Problem | None" = None
    """The same function, computed with other formulas."""

    @cached_property
    def outputs(self) -> Tensors:
        return self.function(*self.first)

    @property
    def primals(self) -> Tensors:
        return tuple(self.first[index] for index in self.differentiable)

    @property
    def primal_names(self) -> list[str]:
        return [self.names[index] for index in self.differentiable]

    @property
    def randomness(self) -> Randomness:
        return "different" if self.is_random else "error"

    @cached_property
    def tangents(self) -> Tensors:
        return directions(self.primals, seed=len(self.first))

    @cached_property
    def cotangents(self) -> Tensors:
        return directions(self.outputs, seed=-len(self.first))

    def of_primals(self, inputs: Sequence[torch.Tensor]) -> Callable[..., Tensors]:
        """The function of the differentiable inputs, with the others held at `inputs`."""

        def partial(*primals: torch.Tensor) -> Tensors:
            merged = list(inputs)
            for index, primal in zip(self.differentiable, primals, strict=True):
                merged[index] = primal
            return self.function(*merged)

        return partial

    def batching_only(self, group: tuple[int, ...]) -> "Problem":
        return replace(self, groups=(group,))

    def spell_of_primals(self) -> str:
        if len(self.differentiable) == len(self.names):
            return self.entry
        return f"lambda {', '.join(self.primal_names)}: {self.entry}({', '.join(self.names)})"


def directions(like: Sequence[torch.Tensor], seed: int) -> Tensors:
    """Random tensors in 32nds: short to write down, and the same at every precision."""
    generator = torch.Generator().manual_seed(seed)

    def direction(tensor: torch.Tensor) -> torch.Tensor:
        shape = (*tensor.shape, 2) if tensor.is_complex() else tensor.shape
        steps = torch.randint(-32, 32, shape, generator=generator, dtype=torch.float32).add_(0.5).div_(16)
        drawn = (torch.view_as_complex(steps) if tensor.is_complex() else steps).to(tensor.device, tensor.dtype)
        return drawn if tensor.layout == torch.strided else drawn.to_sparse(layout=tensor.layout)

    return tuple(map(direction, like))


def _extended(problem: Problem, function: Callable[..., Tensors], extra: Tensors, letter: str, body: str) -> Problem:
    count = len(problem.first)
    added = range(count, count + len(extra))
    names = (*problem.names, *(f"{letter}{index}" for index in range(len(extra))))
    definition = [f"def g({', '.join(names)}):", "    return " + body.format(spell_tuple(list(names[count:])))]
    return replace(
        problem,
        function=function,
        first=problem.first + extra,
        second=problem.second + directions(extra, seed=0),
        names=names,
        differentiable=(*problem.differentiable, *added),
        source=lambda: [*problem.source(), "", *definition],
        entry="g",
    )


def vjp_of(problem: Problem) -> Problem:
    """From inputs and cotangents to gradients."""
    count = len(problem.first)

    def gradients(*inputs: torch.Tensor) -> Tensors:
        primals = (inputs[index] for index in problem.differentiable)
        return tuple(vjp(problem.of_primals(inputs[:count]), *primals)[1](inputs[count:]))

    body = f"vjp({problem.spell_of_primals()}, {', '.join(problem.primal_names)})[1]({{}})"
    extended = _extended(problem, gradients, problem.cotangents, "u", body)
    return replace(extended, groups=(*problem.groups, *((index,) for index in range(count, len(extended.first)))))


def jvp_of(problem: Problem) -> Problem:
    """From inputs and tangents to the outputs' tangents."""
    count = len(problem.first)

    def pushed(*inputs: torch.Tensor) -> Tensors:
        primals = tuple(inputs[index] for index in problem.differentiable)
        return tuple(jvp(problem.of_primals(inputs[:count]), primals, inputs[count:])[1])

    def pulled_twice(*inputs: torch.Tensor) -> Tensors:
        outputs, pull = vjp(problem.of_primals(inputs[:count]), *(inputs[index] for index in problem.differentiable))[
            :2
        ]
        return tuple(vjp(pull, tuple(map(torch.zeros_like, outputs)))[1](inputs[count:])[0])

    function, names = problem.spell_of_primals(), problem.primal_names
    extended = _extended(problem, pushed, problem.tangents, "t", f"jvp({function}, {spell_tuple(names)}, {{}})[1]")
    twin_source = [
        f"def h({', '.join(extended.names)}):  # the same as g, through reverse mode",
        f"    outputs, pull = vjp({function}, {', '.join(names)})",
        f"    return vjp(pull, tuple(map(torch.zeros_like, outputs)))[1]({spell_tuple([*extended.names[count:]])})[0]",
    ]
    tangent_of = {index: count + place for place, index in enumerate(problem.differentiable)}
    groups = (tuple(tangent_of[index] for index in group if index in tangent_of) for group in problem.groups)
    return replace(
        extended,
        groups=(*problem.groups, *filter(None, groups)),
        written=problem.written | {tangent_of[index] for index in problem.written if index in tangent_of},
        twin=replace(extended, function=pulled_twice, entry="h", source=lambda: [*extended.source(), "", *twin_source]),
    )


def vmap_of(problem: Problem) -> Problem:
    """The batched function, over both sets of inputs."""
    batch = tuple(torch.stack(pair) for pair in zip(problem.first, problem.second, strict=True))
    option = ", randomness='different'" if problem.is_random else ""
    return replace(
        problem,
        function=vmap(problem.function, randomness=problem.randomness),
        first=batch,
        second=batch,
        source=lambda: [*problem.source(), "", f"g = vmap(f{option})"],
        entry="g",
    )
