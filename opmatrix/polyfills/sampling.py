"""Resampling images and volumes: `grid_sample`, `affine_grid`, `interpolate`, pooling and unpooling."""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.internals.tensors import with_tensors
from opmatrix.polyfills.batching import fold
from opmatrix.polyfills.calls import batched, differentiated, forward_mode, second_order
from opmatrix.polyfills.rule import Rule, Values, try_hvp, try_vmap

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _grid_case(values: Values) -> None:
    try_hvp(lambda grid: F.grid_sample(values(1, 1, 3, 3), grid, align_corners=True), values(1, 2, 2, 2))


grid_sample = Rule("grid_sample", "grid_sample has no forward mode or no second derivative.", _grid_case)


def _padded(position: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION and size > 1:
        start, span = (0.0, size - 1) if align_corners else (-0.5, size)
        offset = (position - start).abs().fmod(2 * span)
        position = start + torch.where(offset > span, 2 * span - offset, offset)
    # On the border itself the derivative is zero.
    return torch.where((position > 0) & (position < size - 1), position, position.detach().clamp(0, size - 1))


def _cubic_weights(t: Tensor) -> list[Tensor]:
    """Keys' convolution kernel with a = -3/4, at the four pixels around a point."""
    s = 1 - t
    return [-0.75 * t * s * s, 1 + t * t * (1.25 * t - 2.25), 1 + s * s * (1.25 * s - 2.25), -0.75 * s * t * t]


def _taps(coordinate: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Along one axis, the pixels that each point reads and their weights. Both are (N, taps, points)."""
    position = (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5
    if mode != _CUBIC:
        position = _padded(position, size, padding, align_corners)
    if mode == _NEAREST:
        pixel = position.round()
        return pixel.detach()[:, None], (pixel - pixel.detach()).nan_to_num()[:, None] + 1
    left = position.detach().floor()
    if mode == _LINEAR:
        return torch.stack([left, left + 1], 1), torch.stack([left + 1 - position, position - left], 1)
    pixels = torch.stack([left - 1, left, left + 1, left + 2], 1)
    return _padded(pixels, size, padding, align_corners), torch.stack(_cubic_weights(position - left), 1)


def _grid_kernel_fails(image: Tensor, grid: Tensor, *options: Any) -> bool:
    """torch's own kernels have a second derivative from 2.13 on. That of cuDNN has none."""
    return forward_mode(image, grid) or ((not image.is_cpu or torch.__version__ < "2.13") and second_order(image, grid))


@grid_sample.differentiates("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", when=_grid_kernel_fails)
def grid_sampler(image: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    points, flat = grid.flatten(1, -2), image.flatten(2)
    outside = flat.size(2)  # the index of a zero, which is appended
    index = torch.zeros(1, 1, 1, dtype=torch.long, device=image.device)
    weight = torch.ones(1, 1, 1, dtype=image.dtype, device=image.device)
    # The grid holds x first, and x is the image's last dimension.
    for size, coordinate in zip(image.shape[2:], reversed(points.unbind(-1)), strict=True):
        pixels, weights = _taps(coordinate, size, mode, padding, align_corners)
        pixels = torch.where((pixels >= 0) & (pixels < size), pixels.long(), outside)
        index = (index[:, :, None] * size + pixels[:, None]).flatten(1, 2).clamp_max(outside)
        weight = (weight[:, :, None] * weights[:, None]).flatten(1, 2)
    read = F.pad(flat, (0, 1)).gather(2, index.flatten(1)[:, None].expand(-1, flat.size(1), -1))
    read = read.unflatten(2, index.shape[1:])
    # The weights add up to 1, so taking one pixel from all changes no derivative. It keeps a large offset in the image
    # from cancelling in the derivative by the grid.
    return torch.sum((read - read[:, :, :1].detach().nan_to_num(0, 0, 0)) * weight[:, None], 2)


for _backward in ("grid_sampler_2d_backward", "grid_sampler_3d_backward"):
    _arguments = "input grid interpolation_mode padding_mode align_corners"
    grid_sample.differentiates_backward(_backward, _arguments, when=forward_mode)(grid_sampler)


def _affine_case(values: Values) -> None:
    try_vmap(lambda theta: F.affine_grid(theta, [1, 1, 2, 2], align_corners=False), values(2, 1, 2, 3))


affine_grid = Rule("affine_grid", "affine_grid has no batching rule.", _affine_case)


@affine_grid.batches("affine_grid_generator")
@affine_grid.batches("affine_grid_generator_backward", checked=False)
def affine_grid_generator(operator: Any, x: Tensor, size: list[int], align_corners: bool) -> Any:
    return fold(operator, x, [len(x) * size[0], *size[1:]], align_corners)


def _interpolate_case(values: Values) -> None:
    try_vmap(lambda x: F.interpolate(x, size=5, mode="nearest-exact"), values(2, 1, 1, 3))


interpolate = Rule("interpolate", "interpolate falls back in the modes nearest-exact and lanczos.", _interpolate_case)
_UPSAMPLERS = [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)] + ["_upsample_lanczos2d_aa"]
interpolate.decomposes(*(f"{name}.vec" for name in _UPSAMPLERS))
interpolate.batches(*_UPSAMPLERS)(fold)


@interpolate.batches(*(f"{name}_backward" for name in _UPSAMPLERS), checked=False)
def upsample_backward(operator: Any, upstream: Tensor, output_size: list[int], size: list[int], *options: Any) -> Any:
    return fold(operator, upstream, output_size, [len(upstream) * size[0], *size[1:]], *options)


def _unpool_case(values: Values) -> None:
    try_vmap(lambda x: F.max_unpool2d(x, values(1, 1, 1).long(), (2, 2)), values(2, 1, 1, 1))


max_unpool = Rule("max_unpool", "Unpooling has no batching rule.", _unpool_case, family="pooling")


def _as_one_batch(x: Tensor, rank: int) -> Tensor:
    """With one dimension in front of the channels and the `rank` dimensions of an image."""
    return x.flatten(0, -rank - 2).contiguous()


@max_unpool.batches("max_unpool2d", "max_unpool3d")
def unpool_batch(operator: Any, x: Tensor, indices: Tensor, output_size: list[int], *window: list[int]) -> Any:
    rank = len(output_size)
    result = operator(_as_one_batch(x, rank), _as_one_batch(indices, rank), output_size, *window)
    return result.unflatten(0, (len(x), -1))


@max_unpool.differentiates("max_unpool2d", "max_unpool3d", when=differentiated)
def unpool(x: Tensor, indices: Tensor, output_size: list[int], *window: list[int]) -> Tensor:
    """torch's backward asks for the layout of the indices, which vmap refuses for channels-last."""
    planes, indices = x.flatten(-len(output_size)), indices.flatten(-len(output_size))
    return planes.new_zeros(*planes.shape[:-1], prod(output_size)).scatter(-1, indices, planes)


def _fractional_case(values: Values) -> None:
    try_vmap(lambda x: F.fractional_max_pool2d(x, 2, 2, _random_samples=values(1, 1, 2)), values(2, 1, 4, 4))


fractional_max_pool = Rule(
    "fractional_max_pool", "Fractional pooling has no batching rule.", _fractional_case, family="pooling"
)


@fractional_max_pool.batches("fractional_max_pool2d", "fractional_max_pool3d")
def pool(operator: Any, x: Tensor, window: list[int], output_size: list[int], offsets: Tensor) -> Any:
    size, x = len(x), _as_one_batch(x, len(window))
    offsets = offsets[:, : len(x) // size].flatten(0, 1).contiguous()  # torch ignores offsets beyond its batch
    return with_tensors(operator(x, window, output_size, offsets), lambda y: y.unflatten(0, (size, -1)))


@fractional_max_pool.batches("fractional_max_pool2d_backward", "fractional_max_pool3d_backward", checked=False)
def pool_backward(operator: Any, upstream: Tensor, x: Tensor, window: list[int], *rest: Any) -> Any:
    args = with_tensors((upstream, x, window, *rest), lambda tensor: _as_one_batch(tensor, len(window)))
    return operator(*args).reshape(x.shape)


def _global_case(values: Values) -> None:
    try_vmap(lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1), values(2, 2, 3, 3, 4))


global_pool = Rule(
    "global_average_pool", "Pooling a channels-last input to one pixel falls back.", _global_case, family="pooling"
)


def _to_one_pixel(x: Tensor, output_size: list[int]) -> bool:
    return set(output_size) == {1} and not x.is_contiguous() and batched(x)


@global_pool.rewrites("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", when=_to_one_pixel)
def average(x: Tensor, output_size: list[int]) -> Tensor:
    return x.mean(tuple(range(-len(output_size), 0)))
