"""Resampling images and volumes: `grid_sample`, `affine_grid` and `interpolate`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.polyfills.calls import forward_or_second_order
from opmatrix.polyfills.cases import Values, try_hvp, try_vmap
from opmatrix.polyfills.rule import Rule, fold

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _grid_case(values: Values) -> None:
    try_hvp(lambda grid: F.grid_sample(values(1, 1, 3, 3), grid, align_corners=True), values(1, 2, 2, 2))


grid_sample = Rule("grid_sample", _grid_case)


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


@grid_sample.replaces("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", when=forward_or_second_order)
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
    return torch.sum(read.unflatten(2, index.shape[1:]) * weight[:, None], 2)


def _affine_case(values: Values) -> None:
    try_vmap(lambda theta: F.affine_grid(theta, [1, 1, 2, 2], align_corners=False), values(2, 1, 2, 3))


affine_grid = Rule("affine_grid", _affine_case)


@affine_grid.batches("affine_grid_generator", "affine_grid_generator_backward")
def affine_grid_generator(operator: Any, x: Tensor, size: list[int], align_corners: bool) -> Any:
    return fold(operator, x, [len(x) * size[0], *size[1:]], align_corners)


def _interpolate_case(values: Values) -> None:
    try_vmap(lambda x: F.interpolate(x, size=5, mode="nearest-exact"), values(2, 1, 1, 3))


interpolate = Rule("interpolate", _interpolate_case)
_UPSAMPLERS = [f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)] + ["_upsample_lanczos2d_aa"]
interpolate.decomposes(*(f"{name}.vec" for name in _UPSAMPLERS))
interpolate.batches(*_UPSAMPLERS)(fold)


@interpolate.batches(*(f"{name}_backward" for name in _UPSAMPLERS))
def upsample_backward(operator: Any, upstream: Tensor, output_size: list[int], size: list[int], *options: Any) -> Any:
    return fold(operator, upstream, output_size, [len(upstream) * size[0], *size[1:]], *options)
