"""A trial: one sample, under one transform, applied in one manner. It is the unit of which `when` and `scope` speak.

A `Manner` says what is batched and differentiated by the arguments' names, so it still applies after an argument has
been dropped or changed.
"""

import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

from opmatrix.engine.derivative_steps import OrdinaryAutograd
from opmatrix.engine.judge import Judge
from opmatrix.engine.judgement import FailedRun
from opmatrix.engine.problem import Problem
from opmatrix.model.causes import Cause, Reason
from opmatrix.model.transforms import Step
from opmatrix.probe.prepare import PreparedSample
from opmatrix.probe.sample_run import SampleOutcome, SampleRun, column_of, needs_written_tensors_batched
from opmatrix.probe.samples import Sample
from opmatrix.probe.ways import Batching, Steps, Way, Ways, differentiates

PARAMETERS = "the parameters"
"""The one name of all a module's parameters."""
_WEIGHT = re.compile(r"weight|bias|param|running_|^[wb]_[ih]h$")
_TARGET = re.compile(r"target|mask|label")


class Input(NamedTuple):
    """An input of a transformed function. A cotangent's name is its number, or empty to stand for all of them."""

    role: Literal["value", "tangent", "cotangent"]
    name: str


@dataclass(frozen=True)
class BatchLevel:
    """One level of vmap."""

    members: frozenset[Input] | None = None
    """What is batched, or None for everything."""
    place: str = "first"
    size: int = 2


@dataclass(frozen=True)
class Manner:
    """How a transform is applied. The default batches and differentiates everything."""

    wrt: frozenset[str] | None = None
    """What is differentiated, or None for all that the sample marks."""
    moves_vectors: bool = True
    """Whether an outer derivative is also by the tangents and cotangents of an inner one."""
    batches: tuple[BatchLevel, ...] = ()
    """Outermost first. It is empty if every level has the default."""

    def with_batches(self, batches: Sequence[BatchLevel]) -> "Manner":
        return replace(self, batches=tuple(batches) if any(batch != BatchLevel() for batch in batches) else ())


def digest(text: str) -> str:
    """A short name for a step of the worker. It is the same in every process, as a position must be."""
    return f"{zlib.crc32(text.encode()):08x}"


def names_of(sample: Sample) -> tuple[str, ...]:
    """The name of each of the sample's tensors."""
    own = len(sample.first) - sample.parameter_count
    return (*sample.call.tensor_names[:own], *[PARAMETERS] * sample.parameter_count)


def marked_names(sample: Sample) -> frozenset[str]:
    names = names_of(sample)
    return frozenset(names[index] for index in sample.differentiable)


def _inputs_of(problem: Problem, sample: Sample) -> list[Input]:
    inputs = [Input("value", name) for name in names_of(sample) or [""]]
    for index in range(len(inputs), len(problem.inputs)):
        if index in problem.tangent_of:
            inputs.append(Input("tangent", inputs[problem.tangent_of[index]].name))
        else:
            inputs.append(Input("cotangent", str(sum(one.role == "cotangent" for one in inputs))))
    return inputs


def _batch_of(batching: Batching, problem: Problem, sample: Sample) -> BatchLevel:
    inputs = _inputs_of(problem, sample)
    members = {inputs[index] for index in batching.batched}
    cotangents = {one for one in inputs if one.role == "cotangent"}
    if cotangents and cotangents <= members:
        members = members - cotangents | {Input("cotangent", "")}
    return BatchLevel(
        frozenset(members) if len(batching.batched) < len(inputs) else None, batching.place, batching.size
    )


def _batching_of(batch: BatchLevel, sample: Sample, problem: Problem) -> Batching:
    members, inputs = batch.members, list(enumerate(_inputs_of(problem, sample)))
    batched = [i for i, one in inputs if members is None or one in members or Input(one.role, "") in members]
    return Batching(frozenset(batched or range(len(inputs))), batch.place, batch.size)


@dataclass(frozen=True)
class Trial:
    run: SampleRun
    steps: Steps
    manner: Manner = Manner()

    @classmethod
    def that_gave(cls, run: SampleRun, failed: FailedRun) -> "Trial":
        """The trial in which one of a run's failures happened."""
        way, sample = run.failed_ways.get(failed), run.sample
        if way is None:
            return cls(run, failed.steps)
        wrt = frozenset(names_of(sample)[index] for index in way.wrt or sample.differentiable)
        holds_vectors = way.wrt is not None and sum(map(differentiates, failed.steps)) > 1
        manner = Manner(None if wrt == marked_names(sample) else wrt, moves_vectors=not holds_vectors)
        return cls(run, failed.steps, manner.with_batches([_batch_of(*level, sample) for level in way.batchings]))

    @property
    def sample(self) -> Sample:
        return self.run.sample

    @property
    def wrt(self) -> frozenset[str]:
        return marked_names(self.sample) if self.manner.wrt is None else self.manner.wrt

    @property
    def batches(self) -> tuple[BatchLevel, ...]:
        return self.manner.batches or (BatchLevel(),) * self.steps.count(Step.VMAP)

    @property
    def outcome(self) -> SampleOutcome:
        batches = [(sorted(batch.members or ()), batch.place, batch.size) for batch in self.batches]
        name = digest(repr((sorted(self.wrt), self.manner.moves_vectors, batches)))
        outcome = self.run.outcome_in_one_way(self.steps, name, self._way)
        if self.manner.batches and any(map(needs_written_tensors_batched, outcome.failures)):
            is_avoidable = self.with_batches(()).passes(without_fallback=False)
            return SampleOutcome(Cause.UNTESTED) if is_avoidable else outcome
        return outcome

    def passes(self, *, without_fallback: bool) -> bool:
        outcome = self.outcome
        if outcome.failed_runs if without_fallback else outcome.failures:
            return False
        return outcome.cause in (Cause.PASSED, Cause.NOT_DIFFERENTIABLE) or outcome.reason is Reason.ALIKE

    def with_ordinary_autograd(self) -> FailedRun | None:
        """The failure with `torch.autograd.grad` for each derivative. None if there is none, or if a step batches."""
        prepared, derivatives = self.run.differentiable, [step for step in self.steps if step is not Step.LOSS]
        if prepared is None or not derivatives or not all(map(differentiates, derivatives)):
            return None
        self.run.begin(f"{column_of(self.steps)}, ordinary autograd")
        problem = replace(prepared.problem, source=None)
        for _ in derivatives:
            problem = OrdinaryAutograd(self._indices).apply(problem)
        return Judge(search=True)(problem).failure

    def with_manner(self, **changes: object) -> "Trial":
        return replace(self, manner=replace(self.manner, **changes))  # type: ignore[arg-type]

    def with_batches(self, batches: Sequence[BatchLevel]) -> "Trial":
        return replace(self, manner=self.manner.with_batches(batches))

    @property
    def _indices(self) -> tuple[int, ...]:
        """Of the tensors to differentiate by."""
        if self.manner.wrt is None:
            return self.sample.differentiable
        own = tuple(index for index, name in enumerate(names_of(self.sample)) if name in self.wrt)
        return own or self.sample.differentiable

    def _way(self, ways: Ways) -> Way:
        batchings = [partial(_batching_of, batch, self.sample) for batch in self.batches]
        return ways.chosen(self.steps, self._indices, self.manner.moves_vectors, batchings)


def batch_of_values(names: Sequence[str], *, tangents: bool = True, cotangents: bool = True) -> BatchLevel:
    members = {Input("value", name) for name in names} | {Input("tangent", name) for name in names if tangents}
    return BatchLevel(frozenset(members | ({Input("cotangent", "")} if cotangents else set())))


def usual_trials(run: SampleRun, steps: Steps) -> Iterator[Trial]:
    """The manners in which people transform a call, starting with the default.

    They batch everything, or the data with the weights shared, or only the first argument. They differentiate by
    everything, or with targets and masks constant, or by the first argument alone, or by the weights alone.
    """
    yield Trial(run, steps)
    if not isinstance(run.prepared, PreparedSample) or not run.sample.first:
        return
    names, marked = list(dict.fromkeys(names_of(run.sample))), marked_names(run.sample)
    weights = set(filter(_WEIGHT.search, names))
    derivatives = sum(map(differentiates, steps))
    subsets = [marked - set(filter(_TARGET.search, names)), marked & {names[0]}, marked & weights]
    wrts = [wrt for wrt in subsets if derivatives and wrt and wrt != marked]
    # A loss gives a constant cotangent, and the layers before it give one that is batched, and depends on the inputs.
    inner = steps[steps.index(Step.VMAP) :] if Step.VMAP in steps else ()
    vectors = (True, False) if Step.VJP in inner or Step.JVP in inner else (True,)
    data = tuple(name for name in names if name not in weights) or tuple(names)
    batched = dict.fromkeys((data, tuple(names[:1]), tuple(names)) if inner else ())
    batches = [batch_of_values(own, tangents=also, cotangents=also) for own in batched for also in vectors]
    batches = [BatchLevel() if batch == batch_of_values(names) else batch for batch in batches] or [BatchLevel()]
    manners = [Manner().with_batches([batch] * steps.count(Step.VMAP)) for batch in batches]
    manners += [replace(manners[0], wrt=wrt) for wrt in wrts]
    if derivatives > 1 and steps[-1] is not Step.LOSS:
        manners += [replace(manner, moves_vectors=False) for manner in manners]
    yield from (Trial(run, steps, manner) for manner in dict.fromkeys(manners) if manner != Manner())
