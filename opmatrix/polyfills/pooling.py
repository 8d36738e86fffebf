"""Fractional pooling and unpooling."""

from math import prod
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from opmatrix.polyfills.calls import batched, differentiated, map_tensors
from opmatrix.polyfills.cases import Values, try_vmap
from opmatrix.polyfills.rule import Rule


def _unpool_case(values: Values) -> None:
    try_vmap(lambda x: F.max_unpool2d(x, values(1, 1, 1).long(), (2, 2)), values(2, 1, 1, 1))


max_unpool = Rule("max_unpool", _unpool_case)


@max_unpool.replaces("max_unpool2d", "max_unpool3d", when=lambda *args: batched(*args) or differentiated(*args))
def unpool(x: Tensor, indices: Tensor, output_size: list[int], *window: list[int]) -> Tensor:
    planes, indices = x.flatten(-len(output_size)), indices.flatten(-len(output_size))
    return planes.new_zeros(*planes.shape[:-1], prod(output_size)).scatter(-1, indices, planes)


def _fractional_case(values: Values) -> None:
    try_vmap(lambda x: F.fractional_max_pool2d(x, 2, 2, _random_samples=values(1, 1, 2)), values(2, 1, 4, 4))


fractional_max_pool = Rule("fractional_max_pool", _fractional_case)


def _as_one_batch(x: Tensor, rank: int) -> Tensor:
    return x.flatten(0, -rank - 2).contiguous()


@fractional_max_pool.batches("fractional_max_pool2d", "fractional_max_pool3d")
def pool(operator: Any, x: Tensor, window: list[int], output_size: list[int], offsets: Tensor) -> Any:
    size, x = len(x), _as_one_batch(x, len(window))
    offsets = offsets[:, : len(x) // size].flatten(0, 1).contiguous()  # torch ignores offsets beyond its batch
    return operator(x, window, output_size, offsets) if len(offsets) == len(x) else NotImplemented


@fractional_max_pool.batches("fractional_max_pool2d_backward", "fractional_max_pool3d_backward")
def pool_backward(operator: Any, *args: Any) -> Any:
    return operator(*map_tensors(lambda x: _as_one_batch(x, len(args[2])), args))


def _global_case(values: Values) -> None:
    try_vmap(lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1), values(2, 2, 3, 3, 4))


global_pool = Rule("global_average_pool", _global_case)


def _to_one_pixel(x: Tensor, output_size: list[int]) -> bool:
    return set(output_size) == {1} and not x.is_contiguous() and batched(x)


@global_pool.replaces("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", when=_to_one_pixel)
def average(x: Tensor, output_size: list[int]) -> Tensor:
    return x.mean(tuple(range(-len(output_size), 0)))
