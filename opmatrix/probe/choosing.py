"""Choosing a few samples that between them cover the argument shapes and keywords of all."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from itertools import combinations
from typing import Any, NamedTuple

import torch

_AT_LEAST = 3
_LARGE = 4000

_Leaf = tuple[Hashable, Hashable, tuple[Hashable, ...]]


class _Features(NamedTuple):
    kinds: set[Hashable]
    """An argument's type, or a keyword's word: these pick the overload."""
    details: set[Hashable]
    """Ranks, emptiness, notable numbers: these pick branches within it."""
    pairs: set[Hashable]
    """Two arguments together, since a fused kernel may need both rank 4 and no dropout."""

    def add(self, other: "_Features") -> None:
        for seen, new in zip(self, other, strict=True):
            seen |= new

    def gain_over(self, covered: "_Features") -> float:
        kinds, details, pairs = (len(own - seen) for own, seen in zip(self, covered, strict=True))
        return 4 * kinds + details + 2 * pairs / max(len(self.pairs), 1)


def choose(samples: Sequence[tuple[Any, Sequence[torch.Tensor]]], limit: int) -> list[int]:
    """The indices of samples, each given as its arguments and its tensors. Greedy, and small ones first.

    Past `limit`, and up to twice that, only a sample with a new kind of argument is added.
    """
    worth = [_worth(tensors) for _, tensors in samples]
    best_first = sorted(range(len(samples)), key=lambda index: (-worth[index], _size(samples[index][1])))
    unlike: dict[tuple[_Leaf, ...], int] = {}
    for index in best_first:
        unlike.setdefault(_signature(*samples[index]), index)
    remaining = {index: _features(signature) for signature, index in unlike.items()}
    chosen: list[int] = []
    covered = _Features(set(), set(), set())
    while remaining and len(chosen) < 2 * limit:
        best = max(remaining, key=lambda index: remaining[index].gain_over(covered) * worth[index])
        chosen.append(best)
        covered.add(remaining[best])
        remaining = {
            index: features
            for index, features in remaining.items()
            if (features.gain_over(covered) if len(chosen) < limit else features.kinds - covered.kinds)
        }
    fillers = [index for index in best_first if index not in chosen][: max(_AT_LEAST - len(chosen), 0)]
    return sorted(chosen + fillers)


def novel(samples: Sequence[tuple[Any, Sequence[torch.Tensor]]], known: Sequence[Any], limit: int) -> list[int]:
    """The indices of at most `limit` samples with a kind, rank or option that the `known` samples lack."""
    covered = _Features(set(), set(), set())
    for sample in known:
        covered.add(_features(_signature(*sample)))
    candidates = {index: _features(_signature(*sample))._replace(pairs=set()) for index, sample in enumerate(samples)}
    chosen: list[int] = []
    while candidates and len(chosen) < limit:
        best = max(candidates, key=lambda index: candidates[index].gain_over(covered) * _worth(samples[index][1]))
        if not candidates[best].gain_over(covered):
            break
        chosen.append(best)
        covered.add(candidates.pop(best))
    return sorted(chosen)


def _size(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _worth(tensors: Sequence[torch.Tensor]) -> float:
    """Empty tensors and lone numbers show little, and large ones cost much."""
    size = _size(tensors)
    is_telling = size > len(tensors) and all(tensor.numel() for tensor in tensors)
    return (1 if is_telling else 0.4) * _LARGE / max(size, _LARGE)


def _signature(arguments: Any, tensors: Sequence[torch.Tensor]) -> tuple[_Leaf, ...]:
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
    if isinstance(value, torch.Tensor):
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
        yield from _leaves({field.name: getattr(value, field.name) for field in fields(value)}, path)
    else:
        yield path, type(value).__name__, ()
