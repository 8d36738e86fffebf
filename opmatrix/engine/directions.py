"""Tangents and cotangents: fixed random directions, and those that keep an input in a function's domain."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import torch
from torch import Tensor

_CACHED_ELEMENTS = 4096


def _draw(shape: tuple[int, ...], dtype: torch.dtype, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    size = (*shape, 2) if dtype.is_complex else shape
    steps = (
        torch.empty(size, dtype=torch.float32, device="cpu").random_(-32, 32, generator=generator).add_(0.5).div_(16)
    )
    return (torch.view_as_complex(steps) if dtype.is_complex else steps).to(dtype)


_draw_small = lru_cache(maxsize=4096)(_draw)


def directions(like: Sequence[Tensor], seed: int = 0) -> tuple[Tensor, ...]:
    """Seeded random tensors. They hold multiples of 1/32: short in a script, and exact in every dtype."""

    def direction(index: int, tensor: Tensor) -> Tensor:
        arguments = (tuple(tensor.shape), tensor.dtype, seed * 1009 + index)
        drawn = _draw_small(*arguments).clone() if tensor.numel() <= _CACHED_ELEMENTS else _draw(*arguments)
        drawn = drawn.to(tensor.device)
        if tensor.layout == torch.strided:
            return drawn
        if tensor.is_mkldnn:
            return drawn.to_mkldnn()
        blocks = tensor.values().shape[-2:] if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc) else None
        return (drawn * (tensor.to_dense() != 0)).to_sparse(layout=tensor.layout, blocksize=blocks)

    return tuple(direction(index, tensor) for index, tensor in enumerate(like))


def tangents_at(points: Sequence[Tensor], seed: int = 0) -> tuple[Tensor, ...]:
    """Random directions. For a point with very large or small values, they are scaled to match by a power of two."""

    def scaled(direction: Tensor, point: Tensor) -> Tensor:
        if not point.numel() or point.layout != torch.strided or point.element_size() == 1:
            return direction
        size = float(point.detach().abs().mean())
        return direction.mul_(2.0 ** round(math.log2(size))) if 0 < size < 0.125 or 16 < size < math.inf else direction

    return tuple(map(scaled, directions(points, seed), points))


def _is_square(point: Tensor) -> bool:
    return point.dim() >= 2 and point.shape[-1] == point.shape[-2] > 1


# Each of these four projects a direction so that it keeps the point's structure, or gives None if it has none.


def _hermitian(point: Tensor, direction: Tensor) -> Tensor | None:
    holds = _is_square(point) and torch.allclose(point, point.mH, atol=1e-5)
    return (direction + direction.mH) / 2 if holds else None


def _lower(point: Tensor, direction: Tensor) -> Tensor | None:
    return direction.tril() if _is_square(point) and not point.triu(1).any() else None


def _upper(point: Tensor, direction: Tensor) -> Tensor | None:
    return direction.triu() if _is_square(point) and not point.tril(-1).any() else None


def _log_probabilities(point: Tensor, direction: Tensor) -> Tensor | None:
    holds = point.dim() and point.shape[-1] > 1 and not point.is_complex() and point.logsumexp(-1).abs().max() < 1e-4
    return direction - (direction * point.exp()).sum(-1, keepdim=True) if holds else None


_STRUCTURES: tuple[Callable[[Tensor, Tensor], Tensor | None], ...] = (_hermitian, _lower, _upper, _log_probabilities)


def _can_have_structure(point: Tensor) -> bool:
    return point.layout == torch.strided and point.numel() > 1 and point.element_size() > 1


def structures_of(point: Tensor) -> set[int]:
    """Whether the tensor is Hermitian, triangular or log-probabilities, as indices into `_STRUCTURES`."""
    kinds = enumerate(_STRUCTURES) if _can_have_structure(point) else ()
    return {index for index, keep in kinds if keep(point, point) is not None}


def is_hermitian(point: Tensor) -> bool:
    return _can_have_structure(point) and _hermitian(point, point) is not None


def keeping_structure(points: Sequence[Tensor], tangents: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Tangents along which symmetric and triangular matrices stay so, and log-probabilities still sum to one.

    An operator that expects such an input has no derivative in other directions. An input may have several
    structures, as a diagonal matrix does, and then each gives its own tangents.
    """
    kept = [
        [_STRUCTURES[index](point, tangent) for index in sorted(structures_of(point))]
        for point, tangent in zip(points, tangents, strict=True)
    ]
    for choice in range(max(map(len, kept), default=0)):
        picked = (options[min(choice, len(options) - 1)] if options else None for options in kept)
        yield tuple(tangent if own is None else own for own, tangent in zip(picked, tangents, strict=True))
