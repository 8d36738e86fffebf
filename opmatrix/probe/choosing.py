"""Choosing a few samples that between them cover the argument shapes and keywords of all."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

_AT_LEAST = 3
_LARGE = 4000
_KIND, _DETAIL = 4, 1
"""Weights. An argument's kind picks the overload or the kernel; details pick branches within it."""

_Features = dict[Hashable, int]


def choose(samples: Sequence[tuple[Any, Sequence[torch.Tensor]]], limit: int) -> list[int]:
    """The indices of samples, each given as its arguments and its tensors. Greedy, and small ones first.

    Past `limit`, and up to twice that, only a sample with a new kind of argument is added.
    """
    sizes = [sum(tensor.numel() for tensor in tensors) for _, tensors in samples]
    features = [_features(arguments, tensors) for arguments, tensors in samples]
    # Empty tensors and lone numbers show little, so they are chosen for what they alone cover.
    telling = [
        all(tensor.numel() for tensor in tensors) and size > len(tensors)
        for (_, tensors), size in zip(samples, sizes, strict=True)
    ]
    remaining = sorted(range(len(samples)), key=lambda index: (not telling[index], sizes[index]))
    chosen: list[int] = []
    covered: set[Hashable] = set()

    def gain(index: int) -> float:
        new = sum(weight for feature, weight in features[index].items() if feature not in covered)
        return new * (1 if telling[index] else 0.4) * (1 if sizes[index] <= _LARGE else _LARGE / sizes[index])

    def has_new_kind(index: int) -> bool:
        return any(weight == _KIND and feature not in covered for feature, weight in features[index].items())

    while remaining and len(chosen) < 2 * limit:
        if len(chosen) >= limit:
            remaining = [index for index in remaining if has_new_kind(index)]
            if not remaining:
                break
        gains = {index: gain(index) for index in remaining}
        best = max(remaining, key=gains.__getitem__)
        if len(chosen) >= _AT_LEAST:
            if not gains[best]:
                break
            remaining = [index for index in remaining if gains[index]]
        remaining.remove(best)
        chosen.append(best)
        covered.update(features[best])
    return sorted(chosen)


def _features(arguments: Any, tensors: Sequence[torch.Tensor]) -> _Features:
    leaves = list(_leaves(arguments, ()))
    found: _Features = {(path, kind): _KIND for path, kind, _ in leaves}
    found.update({(path, kind, detail): _DETAIL for path, kind, details in leaves for detail in details})
    found[frozenset((path, kind) for path, kind, _ in leaves)] = _DETAIL
    found["broadcasts", len({tensor.shape for tensor in tensors}) > 1] = _DETAIL
    found["ranks", len({tensor.dim() for tensor in tensors}) > 1] = _DETAIL
    return found


def _leaves(value: Any, path: tuple[Hashable, ...]) -> Iterator[tuple[Hashable, Hashable, tuple[Hashable, ...]]]:
    """Each argument's path, kind and details."""
    if isinstance(value, torch.Tensor):
        plain = value.layout == torch.strided and value.is_contiguous()
        details = (min(value.dim(), 5), "full" if value.numel() else "empty", "plain" if plain else "strided")
        yield path, (value.dtype, value.layout, value.dim() == 0), details
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _leaves(each, (*path, key))
    elif isinstance(value, list | tuple):
        if len(path) > 1 and all(type(each) is int for each in value):
            yield path, "ints" if value else "no ints", (min(len(value), 3), f"negative {min(value, default=0) < 0}")
        else:
            for index, each in enumerate(value):
                yield from _leaves(each, (*path, index if len(path) < 2 else "item"))
    elif isinstance(value, bool | str | torch.dtype | torch.memory_format) or value is None:
        yield path, value if not isinstance(value, str) or value.replace("-", "_").isidentifier() else "text", (value,)
    elif isinstance(value, int | float):
        notable = value if value in (0, 1, 2, float("inf"), float("-inf")) else "positive" if value > 0 else "negative"
        yield path, type(value).__name__, (notable,)
    else:
        yield path, type(value).__name__, ()
