"""The ways in which one transform can be applied to a sample: what is batched and how, and what is differentiated."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations

import torch

from opmatrix.engine.call import attempt
from opmatrix.engine.compare import compare_types
from opmatrix.engine.directions import tangents_at
from opmatrix.engine.problem import Problem, Tensors
from opmatrix.engine.steps import Vmap, bind, jacobian_entries
from opmatrix.model.transforms import BATCHING_STEPS, FORWARD_STEPS, REVERSE_STEPS, Level, Step
from opmatrix.probe.prepare import PreparedSample

Steps = tuple[Step, ...]
Indices = tuple[int, ...]
_LARGEST_BATCH = 6
_MOST_ALONE = 4
_MOST_JACOBIAN_ENTRIES = 20_000
_ONE_ROW_OR_COLUMN = {Step.JACREV: Step.VJP, Step.JACFWD: Step.JVP}


@dataclass(frozen=True)
class Batching:
    batched: frozenset[int]
    place: str = "first"
    """Where the batch dimension lies: `first`, `middle` or `last`."""
    size: int = 2


@dataclass(frozen=True)
class Way:
    problem: Problem
    second: Tensors
    """Other inputs of the same shapes, for the second member of a batch."""
    wrt: Indices | None = None
    """The inputs that are differentiated alone, or None for everything."""
    batchings: tuple[tuple[Batching, Problem], ...] = ()
    """For each vmap step, outermost first, what it batches and the problem whose inputs those are."""
    is_ragged: bool = False
    """Whether the members of the batch give results of different shapes, which a loop can compute but not stack."""


def differentiates(step: Step) -> bool:
    return step in FORWARD_STEPS or step in REVERSE_STEPS


def _has_usable_jacobian(problem: Problem) -> bool:
    """Whether it is quick to build, and has no empty block. The transforms refuse those whatever the operator is."""
    return jacobian_entries(problem) <= _MOST_JACOBIAN_ENTRIES and all(block.numel() for block in problem.templates)


@dataclass
class Ways:
    """The ways for one sample. A `deep` sample gets more of them. Inner problems are built once and shared."""

    prepared: PreparedSample
    deep: bool
    backend: str = ""
    turn: int = 0
    """The sample's number. Samples alternate between ways that would be too slow to give to each."""
    _chains: dict[tuple[Steps, Indices | None], Way] = field(default_factory=dict)
    _members: dict[tuple[Problem, frozenset[int]], tuple[Problem, bool]] = field(default_factory=dict)

    def everything(self, steps: Steps) -> Problem:
        return self._chain(steps, None).problem

    def of(self, steps: Steps) -> Iterator[Way]:
        """The first way batches and differentiates everything."""
        outer, inner = steps[0], steps[1:]
        if outer is Step.VMAP and inner[:1] == (Step.VMAP,):
            yield from self._nested(steps)
        elif outer is Step.VMAP:
            below = self._chain(inner, None)
            for batching in dict.fromkeys(self._batchings(below.problem)):
                if way := attempt(self._batched, below, batching):  # compressed sparse tensors cannot be stacked
                    yield way
        else:
            yield self._chain(steps, None)
        if not self.deep or not any(map(differentiates, steps)):
            return
        for wrt in self.alone:
            # With a single input, this differs from the first way only in holding an inner step's vectors constant.
            if wrt != self.prepared.problem.wrt or sum(map(differentiates, steps)) > 1:
                yield self._chain(steps, wrt)
        if inner[:1] == (Step.VMAP,) and differentiates(outer) and len(self.prepared.groups) > 1:
            below = self._chain(inner[1:], None)
            yield self._applied(outer, self._batched(below, Batching(self._with_written(below.problem, (0,)))), None)

    def chosen(
        self, steps: Steps, wrt: Indices, moves_vectors: bool, batchings: Sequence[Callable[[Problem], Batching]]
    ) -> Way:
        """One way. `batchings` has a function for each vmap step, outermost first, that says what it batches."""
        is_traced = Step.COMPILE in steps or Step.EXPORT in steps
        way, remaining = self._chain((), wrt, is_traced), list(batchings)
        is_everything = moves_vectors and wrt == self.prepared.problem.wrt
        for start, step in reversed(list(enumerate(steps))):
            inner = way.problem
            if step is Step.VMAP:
                batching = remaining.pop()(inner)
                way = self._batched(way, replace(batching, batched=self._with_written(inner, list(batching.batched))))
            elif len(remaining) == len(batchings) and (is_everything or not (moves_vectors and inner.added)):
                way = self._chain(steps[start:], None if is_everything else wrt, is_traced)  # it may be judged already
            else:
                vectors = range(len(inner.inputs) - len(inner.added), len(inner.inputs)) if moves_vectors else ()
                way = self._applied(step, way, (*wrt, *vectors))
        return way

    @cached_property
    def alone(self) -> list[Indices]:
        """The inputs to differentiate one at a time: a few that the sample marks, and a few of its constants."""
        prepared, marked = self.prepared, self.prepared.problem.wrt
        groups = [own for group in prepared.groups if (own := tuple(index for index in group if index in marked))]
        constants = [(index,) for index in prepared.constants[:_MOST_ALONE] if prepared.differentiates_by(index)]
        return [*groups[: _MOST_ALONE - 1], *groups[_MOST_ALONE - 1 :][-1:], *constants]

    def _chain(self, steps: Steps, wrt: Indices | None, traced: bool = False) -> Way:
        """Every step applied to everything, or with `wrt` to those inputs alone."""
        traced = traced or Step.COMPILE in steps or Step.EXPORT in steps
        if not steps:
            plain = self.prepared.traceable if traced else self.prepared.problem
            return Way(plain, self.prepared.second, wrt)
        if traced:
            return self._applied(steps[0], self._chain(steps[1:], wrt, traced), wrt)
        if (steps, wrt) not in self._chains:
            self._chains[steps, wrt] = self._applied(steps[0], self._chain(steps[1:], wrt), wrt)
        return self._chains[steps, wrt]

    def _applied(self, step: Step, below: Way, wrt: Indices | None) -> Way:
        inner = below.problem
        count = len(inner.inputs)
        if step in BATCHING_STEPS:
            batched = range(count) if step is Step.VMAP else self._with_written(inner, self._weights)
            way = self._batched(below, Batching(frozenset(batched)))
            return way if step is Step.VMAP else replace(way, batchings=below.batchings)
        # As in PyTorch's tests, the vectors of inner steps are differentiated too.
        wrt = wrt or (*inner.wrt, *range(count - len(inner.added), count))
        problem = bind(Level(step, wrt=wrt, randomness=self._randomness, backend=self.backend)).apply(inner)
        if step in _ONE_ROW_OR_COLUMN and not _has_usable_jacobian(problem):
            return self._part_of_jacobian(_ONE_ROW_OR_COLUMN[step], below, wrt)
        return replace(below, problem=problem, second=below.second + tangents_at(problem.inputs[count:], seed=-7))

    def _part_of_jacobian(self, step: Step, below: Way, wrt: Indices) -> Way:
        """What `jacrev` and `jacfwd` do, for two cotangents or tangents in place of one for every element."""
        single = self._applied(step, below, wrt)
        vectors = range(len(below.problem.inputs), len(single.problem.inputs))
        # All the vectors belong to one call of the function, so they share its random numbers.
        return replace(self._batched(single, Batching(frozenset(vectors)), "same"), batchings=below.batchings)

    @property
    def _weights(self) -> Indices:
        """What the members of an ensemble do not share: a module's parameters, or all arguments but the first."""
        groups = self.prepared.groups
        return groups[-1] if self.prepared.sample.parameter_count else sum(groups[1:], ()) or groups[0]

    @property
    def _randomness(self) -> str:
        return "different" if self.prepared.is_random else "error"

    def _with_written(self, problem: Problem, indices: Sequence[int]) -> frozenset[int]:
        """`indices`, with the tensors that the call writes to and their tangents. Those must always be batched."""
        written = self.prepared.written
        return frozenset(
            {*indices, *written, *(index for index, moved in problem.tangent_of.items() if moved in written)}
        )

    def _groups(self, problem: Problem) -> list[frozenset[int]]:
        """The sets of inputs that are batched one at a time: each argument, each tangent and each cotangent."""
        groups = list(self.prepared.groups)
        tangents = [tuple(t for t, moved in problem.tangent_of.items() if moved in group) for group in groups]
        others = [(index,) for index, name in enumerate(problem.names) if name[0] == "u"]
        return [self._with_written(problem, group) for group in (*groups, *tangents, *others) if group]

    def _batchings(self, problem: Problem) -> Iterator[Batching]:
        sets = list(dict.fromkeys([frozenset(range(len(problem.inputs))), *self._groups(problem)]))
        if not self.prepared.sample.is_ordinary:
            # If an edge has made all sizes equal, the batch gets that size too.
            lengths = {length for tensor in problem.plain.inputs for length in tensor.shape if length > 1}
            size = 3 if lengths == {3} else 2
            yield from (Batching(batched, size=size) for batched in ([sets[0], sets[-1]] if problem.step else sets))
            return
        for turn, batched in enumerate(sets, self.turn):
            # Runs of a derivative are slow, so there the samples alternate between the first and the last dimension.
            for place in ("first", "last") if batched is sets[0] or not problem.step else [("first", "last")[turn % 2]]:
                yield Batching(batched, place if any(problem.inputs[index].dim() for index in batched) else "first")
        if not self.deep:
            return
        yield Batching(sets[0], size=1)
        for batched in sets:
            if any(problem.inputs[index].dim() > 1 for index in batched) and not problem.step:
                yield Batching(batched, "middle")
            # A rule may mistake the batch for another dimension of the same size, most often in a shared argument.
            shared_first = sorted(range(len(problem.inputs)), key=batched.__contains__)
            sizes = [size for i in shared_first for size in problem.inputs[i].shape if 2 < size <= _LARGEST_BATCH]
            if sizes and (batched is sets[0] or not problem.step):
                yield Batching(batched, size=sizes[0])
        if problem.step and any(tensor.dim() > 1 for tensor in problem.inputs):
            yield Batching(sets[0], "middle")

    def _nested(self, steps: Steps) -> Iterator[Way]:
        """Two levels of vmap, first on the same arguments and then on different ones."""
        yield self._chain(steps, None)
        below = self._chain(steps[2:], None)
        groups = list(dict.fromkeys(self._groups(below.problem)))[:3] if self.deep else []
        for first, second in permutations(groups, 2):
            yield self._batched(self._batched(below, Batching(first)), Batching(second, size=3))

    def _second_member(self, below: Way, batched: frozenset[int]) -> tuple[Problem, bool]:
        """The batch's second member, and whether its result has another shape. If it is unusable, the first again."""
        first = below.problem
        if (first, batched) not in self._members:
            pairs = enumerate(zip(first.inputs, below.second, strict=True))
            second = first.at([other if index in batched else own for index, (own, other) in pairs])
            outputs = attempt(lambda: (first.outputs, second.outputs))
            is_ragged = outputs is not None and not compare_types(*outputs).same
            # A user's ragged batch raises, so it must run. At an edge, that error would be blamed on the edge.
            is_usable = outputs is not None and (self.prepared.sample.is_ordinary or not is_ragged)
            self._members[first, batched] = (second, is_ragged) if is_usable else (first, False)
        return self._members[first, batched]

    def _batched(self, below: Way, batching: Batching, randomness: str = "") -> Way:
        first, batched, place, size = below.problem, batching.batched, batching.place, batching.size
        second, is_ragged = self._second_member(below, batched)
        members = [first, second, second, second, first, second][:size]
        batch, others = {}, list(below.second)
        for index in sorted(batched):
            rank = first.inputs[index].dim()
            dim = {"first": 0, "middle": (rank + 1) // 2 if rank > 1 else 0, "last": rank}[place]
            stacked = torch.stack([member.inputs[index] for member in members], dim)
            batch[index] = (stacked.conj_physical().conj() if first.inputs[index].is_conj() else stacked, dim)
            others[index] = batch[index][0].roll(1, dim) if batch[index][0].layout == torch.strided else batch[index][0]
        problem = Vmap(batch, {"randomness": randomness or self._randomness}, members=members).apply(first)
        return Way(
            problem, tuple(others), below.wrt, ((batching, first), *below.batchings), is_ragged or below.is_ragged
        )
