"""Layer, batch, instance, group and weight norm.

torch's formulas for them treat the saved mean and deviation as constants, which is wrong from second order on. With a
half-precision input and float32 weights, its batching rules and forward formulas also give the wider dtype.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import vjp

from opmatrix.internals import dispatch
from opmatrix.internals.tensors import tensors_in
from opmatrix.polyfills.calls import (
    HALF,
    batched,
    differentiated,
    forward_mode,
    forward_or_second_order,
    mixed_precision,
    second_order,
)
from opmatrix.polyfills.rule import Rule, Values, try_forward_twice, try_jvp, try_vmap


def _standardized(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """With the mean and the reciprocal of the deviation, which keep their dimensions."""
    mean = x.mean(tuple(dims), keepdim=True)
    centered = x - mean
    scale = ((centered * centered).mean(tuple(dims), keepdim=True) + eps).rsqrt()
    return centered * scale, mean, scale


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _derivative_fails(*args: Any) -> bool:
    return second_order(*args) or (args[0].dtype in HALF and mixed_precision(*args) and forward_mode(*args))


def _batching_fails(x: Tensor, *args: Any) -> bool:
    return x.dtype in HALF and mixed_precision(x, *args) and batched(x, *args)


def _in_float32(rule: Rule, *operators: str) -> None:
    """`rewrites` hands over float32 and returns the operator's dtype, so the operator itself is the rewrite."""
    for name in operators:
        if overload := dispatch.overload_named(name):
            rule.rewrites(name, when=_batching_fails)(overload.operator)


layer_norm = Rule(
    "layer_norm",
    "The forward formula of layer_norm has wrong derivatives, and so has its third order.",
    lambda values: try_forward_twice(lambda x: F.layer_norm(x, (3,)), values(3)),
)
_in_float32(layer_norm, "layer_norm", "native_layer_norm")


@layer_norm.differentiates("layer_norm", "native_layer_norm", when=_derivative_fails)
def normalized_features(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float, *_: bool) -> Tensor:
    return _affine(_standardized(x, range(-len(shape), 0), eps)[0], weight, bias, shape)


def _group_case(values: Values) -> None:
    try_jvp(lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2), values(2, 3, 3, 4))
    try_vmap(lambda x: F.group_norm(x.permute(0, 3, 1, 2), 2), values(2, 2, 3, 3, 4))
    try_vmap(lambda x: F.group_norm(x.bfloat16(), 2, values(4), values(4)), values(2, 1, 4, 3))


group_norm = Rule(
    "group_norm",
    "group_norm raises for a channels-last input, or gives the wrong dtype under mixed precision.",
    _group_case,
)


def _group_batching_fails(x: Tensor, *args: Any) -> bool:
    return _batching_fails(x, *args) or (not x.is_contiguous() and batched(x, *args))


@group_norm.rewrites("group_norm", when=_group_batching_fails)
def group_norm_of_contiguous(x: Tensor, *args: Any) -> Tensor:
    return torch.group_norm(x.contiguous(), *args)


def _group_derivative_fails(x: Tensor, *args: Any) -> bool:
    return _derivative_fails(x, *args) or (not x.is_contiguous() and differentiated(x, *args))


@group_norm.differentiates("group_norm", when=_group_derivative_fails)
def normalized_groups(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, _: bool) -> Any:
    return groups_and_moments(x, weight, bias, len(x), x.size(1), None, groups, eps)[0]


def _moments_case(values: Values) -> None:
    (y, _, rstd), backward, *_ = vjp(
        lambda x: torch.native_group_norm(x, None, None, 1, 2, 3, 2, 1e-5), values(1, 2, 3)
    )
    torch.vmap(lambda cotangent: backward((y, cotangent, rstd)))(values(2, 1, 2))


group_moments = Rule(
    "native_group_norm",
    "The backward of native_group_norm raises when only a moment's cotangent is batched.",
    _moments_case,
)


@group_moments.differentiates("native_group_norm", when=differentiated)
def groups_and_moments(x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any) -> tuple[Tensor, ...]:
    size, channels, _, groups, eps = sizes
    y, mean, scale = _standardized(x.reshape(size, groups, -1), (2,), eps)
    return _affine(y.reshape(size, channels, -1), weight, bias, (channels, 1)), mean, scale


def _weight_case(values: Values) -> None:
    layer = nn.Module()
    layer.weight = nn.Parameter(values(2, 3))
    normalize = nn.utils.parametrizations.weight_norm(layer).parametrizations["weight"][0]
    try_vmap(lambda v: normalize(values(2, 1), v), values(2, 2, 3))


weight_norm = Rule("weight_norm", "The fused weight norm has no batching rule and no forward mode.", _weight_case)


@weight_norm.differentiates("_weight_norm", when=forward_or_second_order)
@weight_norm.rewrites("_weight_norm")
def normalized_weight(v: Tensor, g: Tensor, dim: int) -> Any:
    if v.is_complex() or v.dim() == 0:
        return NotImplemented
    if dim == -1:  # torch's word for the norm of the whole tensor
        return v * (g / torch.linalg.vector_norm(v))
    others = [other for other in range(v.dim()) if other != dim % v.dim()]
    norms = torch.linalg.vector_norm(v, 2, others, keepdim=True) if others else v.abs()
    # For another shape of `g`, the fused kernel and torch's formula disagree about which number scales which slice.
    return v * (g / norms) if g.shape == norms.shape else NotImplemented


def _batch_case(values: Values) -> None:
    try_forward_twice(lambda x: F.batch_norm(x, None, None, training=True), values(3, 1))


batch_norm = Rule("batch_norm", "The forward formula of batch and instance norm has wrong derivatives.", _batch_case)
_BATCH_NORMS = "batch_norm", "native_batch_norm", "_native_batch_norm_legit"
_in_float32(batch_norm, *_BATCH_NORMS, "instance_norm")


def _normalized_channels(x: Tensor, dims: list[int], weight: Any, bias: Any, *options: Any) -> Tensor:
    """The kernel has updated the running statistics already."""
    mean, variance, from_input, _, eps = options[:5]
    shape = [x.size(1)] + [1] * (x.dim() - 2)
    if from_input:
        return _affine(_standardized(x, dims, eps)[0], weight, bias, shape)
    y = (x - mean.detach().reshape(shape)) * (variance.detach().reshape(shape) + eps).rsqrt()
    return _affine(y, weight, bias, shape)


def _batch_derivative_fails(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> bool:
    """torch refuses a gradient by the running statistics, and that error is left to it."""
    return _derivative_fails(x, weight, bias) and not any(part.requires_grad for part in tensors_in((mean, variance)))


@batch_norm.differentiates(*_BATCH_NORMS, when=_batch_derivative_fails)
def normalized_batch(x: Tensor, *args: Any) -> Tensor:
    return _normalized_channels(x, [0, *range(2, x.dim())], *args)


def _instance_derivative_fails(x: Tensor, weight: Any, bias: Any, mean: Any, *options: Any) -> bool:
    """In forward mode, torch's update would also write a tangent into the running statistics."""
    return _batch_derivative_fails(x, weight, bias, mean, *options) or (mean is not None and forward_mode(x))


@batch_norm.differentiates("instance_norm", when=_instance_derivative_fails)
def normalized_instances(x: Tensor, *args: Any) -> Tensor:
    return _normalized_channels(x, list(range(2, x.dim())), *args)
