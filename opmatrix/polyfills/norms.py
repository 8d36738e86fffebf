"""Layer, batch, instance, group and weight norm."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import grad, vjp

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import (
    batched,
    differentiated,
    forward_mode,
    forward_or_second_order,
    mixed_precision,
    second_order,
)
from opmatrix.polyfills.cases import Values, try_forward_twice, try_jvp, try_vmap
from opmatrix.polyfills.rule import Rule


def _standardized(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and the biased variance, which keep their dimensions."""
    mean = x.mean(tuple(dims), keepdim=True)
    centered = x - mean
    variance = (centered * centered).mean(tuple(dims), keepdim=True)
    return centered * (variance + eps).rsqrt(), mean, variance


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _formulas_fail(*args: Any) -> bool:
    """With mixed precision, the batching rules and the forward formulas give the wider dtype."""
    return second_order(*args) or (mixed_precision(*args) and (forward_mode() or batched(*args)))


def _per_channel(x: Tensor) -> list[int]:
    return [x.size(1)] + [1] * (x.dim() - 2)


layer_norm = Rule("layer_norm", lambda values: try_forward_twice(lambda x: F.layer_norm(x, (3,)), values(3)))


@layer_norm.replaces("native_layer_norm", when=_formulas_fail)
def native_layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if x.numel() == 0:
        return NotImplemented
    y, mean, variance = _standardized(x, tuple(range(-len(shape), 0)), eps)
    return _affine(y, weight, bias, shape), mean.detach(), (variance.detach() + eps).rsqrt()


@layer_norm.replaces("layer_norm", when=_formulas_fail)
def layer_norm_output(*args: Any) -> Any:
    result = native_layer_norm(*args[:-1])
    return result if result is NotImplemented else result[0]


def _group_case(values: Values) -> None:
    try_jvp(lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2), values(2, 3, 3, 4))
    try_vmap(lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2), values(2, 2, 3, 3, 4))
    try_vmap(lambda x: F.group_norm(x.bfloat16(), 2, values(4), values(4)), values(2, 1, 4, 3))


group_norm = Rule("group_norm", _group_case)


@group_norm.replaces("group_norm", when=lambda x, *args: _formulas_fail(x, *args) or not x.is_contiguous())
def group_norm_output(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, _: bool) -> Any:
    result = native_group_norm(x, weight, bias, len(x), x.size(1), None, groups, eps)
    return result if result is NotImplemented else result[0]


def _moments_case(values: Values) -> None:
    (y, _, rstd), backward, *_ = vjp(
        lambda x: torch.native_group_norm(x, None, None, 1, 2, 3, 2, 1e-5), values(1, 2, 3)
    )
    torch.vmap(lambda cotangent: backward((y, cotangent, rstd)))(values(2, 1, 2))


group_moments = Rule("native_group_norm", _moments_case)


@group_moments.replaces("native_group_norm", when=differentiated)
def native_group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any) -> Any:
    size, channels, _, groups, eps = sizes
    if x.numel() == 0:
        return NotImplemented
    y, mean, variance = _standardized(x.reshape(size, groups, -1), (2,), eps)
    return _affine(y.reshape(size, channels, -1), weight, bias, (channels, 1)), mean, (variance + eps).rsqrt()


def _weight_case(values: Values) -> None:
    layer = nn.Module()
    layer.weight = nn.Parameter(values(2, 3))
    normalize = nn.utils.parametrizations.weight_norm(layer).parametrizations["weight"][0]
    try_vmap(lambda v: normalize(values(2, 1), v), values(2, 2, 3))


weight_norm = Rule("weight_norm", _weight_case)


@weight_norm.replaces("_weight_norm", when=lambda *args: batched(*args) or forward_or_second_order(*args))
def normalized_weight(v: Tensor, g: Tensor, dim: int) -> Any:
    if v.is_complex() or v.dim() == 0:
        return NotImplemented
    if dim == -1:  # torch's word for the norm of the whole tensor
        return v * (g / (v * v).sum().sqrt())
    others = [other for other in range(v.dim()) if other != dim % v.dim()]
    return v * (g / ((v * v).sum(others, keepdim=True).sqrt() if others else v.abs()))


def _by_level(tensor: Tensor) -> Tensor:
    """A view from outside the transforms, with a dimension in front for each level of vmap, batched or not."""
    whole, dims = dispatch.unwrap(tensor)
    levels = list(dispatch.vmap_sizes())
    with dispatch.outside_transforms():
        whole = whole.data  # as in torch, an update of the statistics is no in-place change to autograd
        for position, level in enumerate(levels):
            whole = whole.movedim(position + dims[level], position) if level in dims else whole.unsqueeze(position)
    return whole


def _update(running: Tensor | None, statistic: Tensor, momentum: float) -> None:
    """Where samples share a buffer, they update it in turn, as in a loop."""
    if running is None:
        return
    target, source = _by_level(running), _by_level(statistic.detach().flatten())
    with dispatch.outside_transforms():
        shared = [dim for dim in range(source.dim() - 1) if target.size(dim) == 1]
        sizes = [size if dim in shared else 1 for dim, size in enumerate(source.shape)]
        ages = torch.arange(prod(sizes) - 1, -1, -1, dtype=source.dtype, device=source.device).view(sizes)
        news = source * momentum * (1 - momentum) ** ages
        target.mul_((1 - momentum) ** prod(sizes)).add_(news.sum(shared, keepdim=True) if shared else news)


def _batch_case(values: Values) -> None:
    try_forward_twice(lambda x: F.batch_norm(x, None, None, training=True), values(3, 1))


def _statistics_case(values: Values) -> None:
    layer = nn.BatchNorm1d(2, device=values(1).device)
    torch.vmap(grad(lambda x: layer(x).sum()))(values(2, 3, 2))


batch_norm = Rule("batch_norm", _batch_case)
running_statistics = Rule("running_statistics", _statistics_case)


def _updates_buffers(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *_: Any) -> bool:
    return training and mean is not None and batched(x, weight, bias, mean, variance)


def _instances_update_buffers(*args: Any) -> bool:
    return _updates_buffers(*args) or (args[5] and args[3] is not None and forward_mode())


def _normalized_channels(
    x: Tensor, dims: list[int], mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Tensor:
    if not training:
        return torch.mul(x - mean.reshape(_per_channel(x)), torch.rsqrt(variance.reshape(_per_channel(x)) + eps))
    y, new_mean, new_variance = _standardized(x, dims, eps)
    count = prod(x.size(dim) for dim in dims)
    _update(mean, new_mean.mean(0), momentum)
    _update(variance, new_variance.mean(0) * count / (count - 1), momentum)
    return y


@batch_norm.replaces("batch_norm", when=_formulas_fail)
@running_statistics.replaces("batch_norm", when=_updates_buffers)
def batch_norm_output(x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Any:
    if x.numel() == 0:
        return NotImplemented
    return _affine(_normalized_channels(x, [0, *range(2, x.dim())], *options[:-1]), weight, bias, _per_channel(x))


@batch_norm.replaces("native_batch_norm", "_native_batch_norm_legit", when=_formulas_fail)
@running_statistics.replaces("native_batch_norm", "_native_batch_norm_legit", when=_updates_buffers)
def native_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    training, _, eps = options
    if not training or x.numel() <= x.size(1):
        return NotImplemented
    _, new_mean, new_variance = _standardized(x.detach(), [0, *range(2, x.dim())], eps)
    return batch_norm_output(x, weight, bias, mean, variance, *options, False), new_mean, (new_variance + eps).rsqrt()


@batch_norm.replaces("instance_norm", when=_formulas_fail)
@running_statistics.replaces("instance_norm", when=_instances_update_buffers)
def instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Any:
    if x.numel() == 0 or x.dim() < 3:
        return NotImplemented
    return _affine(_normalized_channels(x, list(range(2, x.dim())), *options[:-1]), weight, bias, _per_channel(x))


@running_statistics.patches(dispatch.BATCH_NORM_FORWARD)
def batch_norm_module(original: Callable[..., Tensor], module: Any, input: Tensor) -> Any:
    """The module counts its batches in place, which a transform that differentiates refuses."""
    if not (module.training and module.track_running_stats) or module.num_batches_tracked is None:
        return NotImplemented
    dispatch.check_batch_norm_input(module, input)
    counter = _by_level(module.num_batches_tracked)
    shared_levels = dispatch.unwrap(input)[1].keys() - dispatch.unwrap(module.num_batches_tracked)[1].keys()
    batches = prod(dispatch.vmap_sizes()[level] for level in shared_levels)
    with dispatch.outside_transforms():
        counter.add_(batches)
    buffers = module.running_mean, module.running_var
    if module.momentum is not None:
        return F.batch_norm(input, *buffers, module.weight, module.bias, True, module.momentum, module.eps)
    output = F.batch_norm(input, None, None, module.weight, module.bias, True, 0.0, module.eps)
    if input.numel():  # without a momentum, the buffers hold the average of all batches so far
        variance, mean = torch.var_mean(input.detach(), [0, *range(2, input.dim())])
        for target, source in zip(map(_by_level, buffers), map(_by_level, (mean, variance)), strict=True):
            with dispatch.outside_transforms():
                target.add_((source - target).sum_to_size(target.shape) / counter[..., None])
    return output
