"""Drawing a subject's samples twice, so that a batch has distinct members."""

import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy
import torch

from opmatrix.engine.problem import merged
from opmatrix.internals.tensors import is_inexact
from opmatrix.probe.calls import SampleCall
from opmatrix.probe.choosing import choose

_LARGE_MAGNITUDE = 100.0


@dataclass(frozen=True)
class Draw:
    """One sample as its generator gave it. The call is built only if the sample is chosen."""

    arguments: Any
    """What tells this sample from others."""
    tensors: Sequence[torch.Tensor]
    build: Callable[[], SampleCall]
    """Gives the call. A module's has its parameters after `tensors`."""

    @classmethod
    def of(cls, call: SampleCall) -> "Draw":
        return cls((call.args, call.kwargs), call.tensors, lambda: call)


@dataclass(frozen=True)
class Subject:
    """One variant of a row."""

    row: str
    variant: str
    dtype: torch.dtype
    draw: Callable[[bool], Iterator[Draw]]
    """Given `requires_grad`, yields the samples."""
    limit: int
    in_domain: Callable[[SampleCall], SampleCall] | None = None
    """Applies the OpInfo's `gradcheck_wrapper`, where it has one."""


@dataclass(frozen=True)
class Sample:
    call: SampleCall
    first: tuple[torch.Tensor, ...]
    second: tuple[torch.Tensor, ...]
    differentiable: tuple[int, ...]
    parameter_count: int
    is_ordinary: bool = True
    """False for an edge input, which is transformed in fewer ways."""
    written: frozenset[int] = frozenset()
    """Inputs that the call is known to write to, although an edge's copy may hide that."""
    has_values: bool = True
    """False where only shapes and dtypes can be judged, whatever the call does."""
    keeps_outputs: bool = False
    """Whether outputs that autograd takes for constants are judged too."""

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor], indices: Sequence[int] | None = None) -> "Sample":
        """Both draws, with all their tensors or those at `indices` changed."""
        first, second = (
            tuple(
                change(tensor) if indices is None or index in indices else tensor for index, tensor in enumerate(draw)
            )
            for draw in (self.first, self.second)
        )
        return replace(self, first=first, second=second)

    def with_input(self, index: int, first: torch.Tensor, second: torch.Tensor) -> "Sample":
        return replace(self, first=merged(self.first, [index], [first]), second=merged(self.second, [index], [second]))


def reseed(*key: object) -> None:
    seed = zlib.crc32(repr(key).encode())
    # Seeding every backend takes longer than a sample does.
    (torch.manual_seed if _has_accelerator else torch.default_generator.manual_seed)(seed)
    random.seed(seed)
    numpy.random.seed(seed)


_has_accelerator = False


def use_device(device: str) -> None:
    global _has_accelerator
    _has_accelerator = torch.device(device).type != "cpu"


def draw_samples(subject: Subject, *, for_derivatives: bool, thorough: bool) -> list[Sample]:
    """Generators give other samples with `requires_grad`, and mark with it which tensors have a derivative."""
    requires_grad = for_derivatives and (subject.dtype.is_floating_point or subject.dtype.is_complex)
    reseed(subject.row, subject.variant, "first")
    try:
        firsts = list(subject.draw(requires_grad))
    except Exception:
        if not requires_grad:
            raise
        requires_grad = False
        firsts = list(subject.draw(requires_grad))
    chosen = choose([(draw.arguments, draw.tensors) for draw in firsts], subject.limit)
    indices = range(len(firsts)) if thorough else chosen
    reseed(subject.row, subject.variant, "second")
    seconds = list(islice(subject.draw(requires_grad), max(indices, default=-1) + 1))
    samples = {
        index: _paired(firsts[index], seconds[index] if index < len(seconds) else firsts[index]) for index in indices
    }
    return [*samples.values(), *(_magnified(samples[index]) for index in chosen if thorough)]


def paired_with_itself(call: SampleCall) -> Sample:
    draw = Draw((), [tensor.detach() for tensor in call.tensors], lambda: call)
    return _paired(draw, draw)


def _paired(one: Draw, other: Draw) -> Sample:
    call = one.build()
    parameters = call.tensors[len(one.tensors) :]
    first = (*one.tensors, *parameters)
    others: Sequence[torch.Tensor] = (*other.tensors, *parameters) if len(other.tensors) == len(one.tensors) else first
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


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """Forward mode refuses an input whose elements share memory, whatever the operator, so such a one is copied."""
    overlaps = tensor.layout == torch.strided and any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.detach().contiguous() if overlaps else tensor.detach()


def _distinct(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """The second draw where it fits and differs. A fixed sample is changed in a way that keeps it in most domains."""
    if first.layout != torch.strided:
        return first
    fits = (first.shape, first.dtype, first.layout) == (second.shape, second.dtype, second.layout)
    if fits and not torch.equal(first, second):
        return second
    if is_inexact(first):
        return first if first.element_size() == 1 else first * 0.875 if first.any() else first + 0.125
    if first.dim() == 0:
        return ~first if first.dtype == torch.bool else first - first.sign()
    if bool((first[..., 1:] >= first[..., :-1]).all()):
        # Sorted integers may be offsets, which kernels trust to be in order and in range.
        return torch.cat([first[..., :1], first[..., :-1]], dim=-1)
    return first.roll(1, -1)


def _magnified(sample: Sample) -> Sample:
    scalable = [index for index in sample.differentiable if sample.first[index].element_size() > 1]
    return sample.mapped(lambda tensor: tensor * _LARGE_MAGNITUDE, scalable)
