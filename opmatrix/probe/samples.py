"""Choosing a subject's samples, and drawing each twice so that a batch has members that differ.

An OpInfo can have hundreds of samples, most of them alike. Each is reduced to its features, such as "the second
argument is a 0-d tensor", and a greedy search picks a few small samples that between them cover most features.
"""

import random
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from itertools import combinations, islice
from typing import Any

import numpy
import torch
from torch import Tensor

from opmatrix.engine.problem import Tensors, merged
from opmatrix.internals.tensors import attributes, is_inexact
from opmatrix.model.records import ProbeSettings, device_type
from opmatrix.probe.calls import ModuleCall, SampleCall

_LARGE_MAGNITUDE = 100.0


@dataclass(frozen=True)
class Draw:
    """One sample as its generator gave it. The call is built only if the sample is chosen."""

    arguments: Any
    """The arguments by which samples are chosen."""
    tensors: Sequence[Tensor]
    build: Callable[[], SampleCall]
    """Builds the call. For a module, the call's tensors are `tensors` and then the parameters."""

    @classmethod
    def of(cls, call: SampleCall) -> "Draw":
        return cls((call.args, call.kwargs), call.tensors, lambda: call)


@dataclass(frozen=True)
class ProbeSubject:
    """One variant of a row."""

    row: str
    variant: str
    dtype: torch.dtype
    draw: Callable[[bool], Iterator[Draw]]
    """Given `requires_grad`, yields the samples."""
    limit: int
    """How many samples to choose."""
    in_domain: Callable[[SampleCall], SampleCall] | None = None
    """Applies the OpInfo's `gradcheck_wrapper`, where it has one."""
    has_usual_options: bool = False
    """Whether its samples' options are those that models use."""
    is_traced: bool = False
    """Whether its samples replay calls that a program made, and so are usual calls as they stand."""


@dataclass(frozen=True)
class Sample:
    call: SampleCall
    first: Tensors
    second: Tensors
    """Other values of the same shapes, for the other members of a batch."""
    differentiable: tuple[int, ...]
    parameter_count: int
    """How many of the tensors, at the end, are a module's parameters."""
    is_ordinary: bool = True
    """False for an edge input, which is transformed in fewer ways."""
    is_variation: bool = False
    """True for a sample made from another, with a Boolean option flipped or with tensors for a factory's numbers."""
    written: frozenset[int] = frozenset()
    """Inputs that the original sample wrote to. At an edge input such as zeros, the write may not show."""
    has_values: bool = True
    """False where only shapes and dtypes can be judged, whatever the call does."""
    keeps_outputs: bool = False
    """Whether outputs that autograd treats as constants are judged too."""

    def mapped(self, change: Callable[[Tensor], Tensor], indices: Sequence[int] | None = None) -> "Sample":
        """The sample with `change` applied in both draws, to the tensors at `indices` or else to all."""

        def changed(draw: Tensors) -> Tensors:
            return tuple(change(x) if indices is None or index in indices else x for index, x in enumerate(draw))

        return replace(self, first=changed(self.first), second=changed(self.second))

    def with_input(self, index: int, first: Tensor, second: Tensor) -> "Sample":
        return replace(self, first=merged(self.first, [index], [first]), second=merged(self.second, [index], [second]))


def reseed(device: str, *key: object) -> None:
    """Seed every generator from the key, so that a result does not depend on what ran before."""
    seed = zlib.crc32(repr(key).encode())
    # Seeding every backend takes longer than a sample does.
    (torch.default_generator.manual_seed if device_type(device) == "cpu" else torch.manual_seed)(seed)
    random.seed(seed)
    numpy.random.seed(seed)


def draw_samples(subject: ProbeSubject, settings: ProbeSettings, *, for_derivatives: bool) -> list[Sample]:
    """The chosen samples. For derivatives they are drawn with `requires_grad`, which marks what has one."""
    requires_grad = for_derivatives and (subject.dtype.is_floating_point or subject.dtype.is_complex)
    reseed(settings.device, subject.row, subject.variant, "first")
    try:
        firsts = list(subject.draw(requires_grad))
    except Exception:
        if not requires_grad:
            raise
        requires_grad = False
        firsts = list(subject.draw(requires_grad))
    chosen = choose([(draw.arguments, draw.tensors) for draw in firsts], subject.limit)
    indices = range(len(firsts)) if settings.thorough else chosen
    reseed(settings.device, subject.row, subject.variant, "second")
    seconds = list(islice(subject.draw(requires_grad), max(indices, default=-1) + 1))
    samples = {
        index: _paired(firsts[index], seconds[index] if index < len(seconds) else firsts[index]) for index in indices
    }
    return [*samples.values(), *(_magnified(samples[index]) for index in chosen if settings.thorough)]


def paired_with_itself(call: SampleCall) -> Sample:
    """A sample for a call that cannot be drawn again. Its second draw is derived from the first."""
    draw = Draw((), [tensor.detach() for tensor in call.tensors], lambda: call)
    return _paired(draw, draw)


def with_call(sample: Sample, call: SampleCall) -> Sample:
    """The sample for another version of its call. Each tensor that is still there keeps its values and its role."""
    fresh = paired_with_itself(call)
    count = len(call.args[3]) if isinstance(call, ModuleCall) else 0
    first, second, places = list(fresh.first), list(fresh.second), {}
    old = {name: index for index, name in enumerate(sample.call.tensor_names)}
    for index, name in enumerate(call.tensor_names):
        if name in old and (index < len(first) - count or sample.first[old[name]].shape == first[index].shape):
            first[index], second[index], places[old[name]] = sample.first[old[name]], sample.second[old[name]], index
    marked = {places[index] for index in sample.differentiable if index in places}
    if not sample.parameter_count or len(sample.first) - 1 in sample.differentiable:
        marked.update(range(len(first) - count, len(first)))
    return replace(
        sample,
        call=call,
        first=tuple(first),
        second=tuple(second),
        differentiable=tuple(sorted(marked)),
        parameter_count=count,
        written=frozenset(places[index] for index in sample.written if index in places),
    )


def _paired(one: Draw, other: Draw) -> Sample:
    call = one.build()
    parameters = call.tensors[len(one.tensors) :]
    first = (*one.tensors, *parameters)
    others: Sequence[Tensor] = (*other.tensors, *parameters) if len(other.tensors) == len(one.tensors) else first
    marked = tuple(index for index, tensor in enumerate(first) if tensor.requires_grad)
    if not any(tensor.requires_grad for tensor in one.tensors) and not parameters:
        marked = tuple(index for index, tensor in enumerate(first) if is_inexact(tensor))
    return Sample(
        call,
        tuple(map(_detached, first)),
        tuple(_distinct(_detached(a), _detached(b)) for a, b in zip(first, others, strict=True)),
        marked,
        len(parameters),
    )


def _detached(tensor: Tensor) -> Tensor:
    """Detach a tensor, and copy it if its elements share memory, since forward mode refuses that for any operator."""
    overlaps = tensor.layout == torch.strided and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.detach().contiguous() if overlaps else tensor.detach()


def _distinct(first: Tensor, second: Tensor) -> Tensor:
    """The second draw, if it has the same type and other values. Otherwise the first, changed a little."""
    if first.layout != torch.strided:
        return first
    fits = (first.shape, first.dtype, first.layout) == (second.shape, second.dtype, second.layout)
    if fits and not torch.equal(first, second):
        return second
    if is_inexact(first):
        if first.element_size() == 1:  # float8 has no arithmetic
            return first
        return first * 0.875 if first.any() else first + 0.125
    if first.dim() == 0:
        return ~first if first.dtype == torch.bool else first - first.sign()
    if bool((first[..., 1:] >= first[..., :-1]).all()):
        # Sorted integers may be offsets, which kernels trust to be in order and in range.
        return torch.cat([first[..., :1], first[..., :-1]], dim=-1)
    return first.roll(1, -1)


def _magnified(sample: Sample) -> Sample:
    scalable = [index for index in sample.differentiable if sample.first[index].element_size() > 1]
    return sample.mapped(lambda tensor: tensor * _LARGE_MAGNITUDE, scalable)


_FEWEST_SAMPLES = 3
_MANY_ELEMENTS = 4000

_Leaf = tuple[Hashable, Hashable, tuple[Hashable, ...]]


@dataclass
class _Features:
    kinds: set[Hashable] = field(default_factory=set)
    """An argument's type, or the value of an option such as `reduction`. These pick the overload."""
    details: set[Hashable] = field(default_factory=set)
    """Ranks, emptiness and special numbers. These pick branches within the kernel."""
    pairs: set[Hashable] = field(default_factory=set)
    """Two arguments together, since a fused kernel may need both rank 4 and no dropout."""

    def add(self, other: "_Features") -> None:
        self.kinds |= other.kinds
        self.details |= other.details
        self.pairs |= other.pairs

    def gain_over(self, covered: "_Features") -> float:
        new_pairs = 2 * len(self.pairs - covered.pairs) / max(len(self.pairs), 1)
        return 4 * len(self.kinds - covered.kinds) + len(self.details - covered.details) + new_pairs


def choose(samples: Sequence[tuple[Any, Sequence[Tensor]]], limit: int) -> list[int]:
    """The indices of the samples to run. Each sample is given as its arguments and its tensors.

    Past `limit`, and up to twice that, only a sample with a new kind of argument is added.
    """
    usefulness = [_usefulness(tensors) for _, tensors in samples]
    best_first = sorted(range(len(samples)), key=lambda index: (-usefulness[index], _size(samples[index][1])))
    distinct: dict[tuple[_Leaf, ...], int] = {}
    for index in best_first:
        distinct.setdefault(_signature(*samples[index]), index)
    remaining = {index: _features(signature) for signature, index in distinct.items()}
    chosen: list[int] = []
    covered = _Features()
    while remaining and len(chosen) < 2 * limit:
        best = max(remaining, key=lambda index: remaining[index].gain_over(covered) * usefulness[index])
        chosen.append(best)
        covered.add(remaining[best])
        remaining = {
            index: features
            for index, features in remaining.items()
            if (features.gain_over(covered) if len(chosen) < limit else features.kinds - covered.kinds)
        }
    fillers = [index for index in best_first if index not in chosen][: max(_FEWEST_SAMPLES - len(chosen), 0)]
    return sorted(chosen + fillers)


def novel(samples: Sequence[tuple[Any, Sequence[Tensor]]], known: Sequence[Any], limit: int) -> list[int]:
    """The indices of at most `limit` samples with a kind, rank or option that the `known` samples lack."""
    covered = _Features()
    for sample in known:
        covered.add(_features(_signature(*sample)))
    candidates = {index: replace(_features(_signature(*one)), pairs=set()) for index, one in enumerate(samples)}
    chosen: list[int] = []
    while candidates and len(chosen) < limit:
        best = max(candidates, key=lambda index: candidates[index].gain_over(covered) * _usefulness(samples[index][1]))
        if not candidates[best].gain_over(covered):
            break
        chosen.append(best)
        covered.add(candidates.pop(best))
    return sorted(chosen)


def _size(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _usefulness(tensors: Sequence[Tensor]) -> float:
    """A weight up to 1. Empty tensors and single numbers show few faults, and large tensors are slow."""
    size = _size(tensors)
    has_several_values = size > len(tensors) and all(tensor.numel() for tensor in tensors)
    return (1 if has_several_values else 0.4) * _MANY_ELEMENTS / max(size, _MANY_ELEMENTS)


def _signature(arguments: Any, tensors: Sequence[Tensor]) -> tuple[_Leaf, ...]:
    broadcasts = len({tensor.shape for tensor in tensors}) > 1
    return (*_leaves(arguments, ()), ("shapes", "differ", (broadcasts,)))


def _features(signature: Sequence[_Leaf]) -> _Features:
    return _Features(
        {(path, kind) for path, kind, _ in signature},
        {(path, kind, detail) for path, kind, details in signature for detail in details},
        set(combinations([(path, kind, details[:1]) for path, kind, details in signature], 2)),
    )


def _leaves(value: Any, path: tuple[Hashable, ...]) -> Iterator[_Leaf]:
    """Each argument's path, kind and details."""
    if isinstance(value, Tensor):
        plain = value.layout == torch.strided and value.is_contiguous()
        details = (min(value.dim(), 5), "full" if value.numel() else "empty", "plain" if plain else "strided")
        yield path, (value.dtype, value.layout, value.dim() == 0), details
    elif isinstance(value, dict):
        for key, element in value.items():
            yield from _leaves(element, (*path, key))
    elif isinstance(value, list | tuple):
        if len(path) > 1 and all(type(element) is int for element in value):
            yield path, "ints" if value else "no ints", (min(len(value), 3), f"negative {min(value, default=0) < 0}")
        else:
            for index, element in enumerate(value):
                yield from _leaves(element, (*path, index if len(path) < 2 else "item"))
    elif isinstance(value, bool | str | torch.dtype | torch.memory_format) or value is None:
        yield path, value if not isinstance(value, str) or value.replace("-", "_").isidentifier() else "text", (value,)
    elif isinstance(value, int | float):
        notable = value if value in (0, 1, 2, float("inf"), float("-inf")) else "positive" if value > 0 else "negative"
        yield path, type(value).__name__, (notable,)
    elif is_dataclass(value):
        yield path, type(value).__name__, ()
        yield from _leaves(attributes(value), path)
    else:
        yield path, type(value).__name__, ()
