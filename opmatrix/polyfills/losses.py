"""Loss functions."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import jvp, vjp

from opmatrix.internals import dispatch
from opmatrix.internals.lookup import find
from opmatrix.polyfills.batching import with_batch_of, with_rank
from opmatrix.polyfills.calls import (
    batch_levels,
    batched,
    batched_unevenly,
    differentiated,
    forward_and_second_order,
    forward_mode,
)
from opmatrix.polyfills.rule import Case, Rule, Values, try_forward, try_hvp, try_jvp, try_vmap

NONE, MEAN, SUM = range(3)
_SMALLEST_DENOMINATOR = 1e-12
"""The gradient of binary_cross_entropy divides by no less than this."""


def _reduced(loss: Tensor, reduction: int) -> Tensor:
    return loss if reduction == NONE else loss.mean() if reduction == MEAN else loss.sum()


def _reduced_by_sample(losses: Tensor, reduction: int) -> Tensor:
    """For a batching rule, which has called the kernel with no reduction."""
    if reduction == NONE:
        return losses
    losses = losses.reshape(len(losses), -1)
    return losses.mean(1) if reduction == MEAN else losses.sum(1)


def _spread(upstream: Tensor, shape: torch.Size, reduction: int) -> Tensor:
    """The backward of `_reduced_by_sample`, for losses of this shape."""
    upstream = with_rank(upstream, len(shape)).expand(shape)
    return upstream / shape[1:].numel() if reduction == MEAN else upstream


def _regression_case(name: str) -> Case:
    return lambda values: try_hvp(lambda x: getattr(F, name)(x, 1 - values(3)), values(3))


def _all_pairs_case(values: Values) -> None:
    torch.vmap(torch.vmap(F.smooth_l1_loss, (None, 0)), (0, None))(values(2, 3), values(2, 3))


mse_loss = Rule(
    "mse_loss",
    "mse_loss raises at second order with a constant target, and under two levels of vmap.",
    _regression_case("mse_loss"),
)
huber_loss = Rule("huber_loss", "The backward of huber_loss has no forward mode.", _regression_case("huber_loss"))
smooth_l1_loss = Rule(
    "smooth_l1_loss",
    "smooth_l1_loss raises under two levels of vmap that map over different arguments.",
    _all_pairs_case,
)


def _maps_over_pairs(x: Tensor, target: Tensor, *options: Any) -> bool:
    return len(dispatch.vmap_sizes()) > 1 and batched_unevenly(x, target)


@mse_loss.intercepts("mse_loss", when=_maps_over_pairs)
@huber_loss.intercepts("huber_loss", when=_maps_over_pairs)
@smooth_l1_loss.intercepts("smooth_l1_loss", when=_maps_over_pairs)
def with_one_batch(overload: dispatch.Overload, x: Tensor, target: Tensor, *options: Any) -> Any:
    return overload.operator(with_batch_of(x, target), with_batch_of(target, x), *options)


@mse_loss.differentiates("mse_loss", when=forward_and_second_order)
def squared_error(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    error = x - target
    return _reduced(error * error, reduction)


@huber_loss.differentiates("huber_loss", when=forward_and_second_order)
def huber(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    error = x - target
    is_small = error.abs() < delta
    small = torch.where(is_small, error, 0.0)
    return _reduced(torch.where(is_small, 0.5 * small * small, delta * error.abs()), reduction)


soft_margin_loss = Rule(
    "soft_margin_loss",
    "soft_margin_loss falls back, and its backward has no forward mode.",
    _regression_case("soft_margin_loss"),
)


@soft_margin_loss.batches("soft_margin_loss")
def soft_margin_batch(operator: Any, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduced_by_sample(operator(x, with_rank(target, x.dim()), NONE), reduction)


@soft_margin_loss.batches("soft_margin_loss_backward", checked=False)
def soft_margin_backward(operator: Any, upstream: Tensor, x: Tensor, target: Tensor, reduction: int) -> Any:
    return operator(_spread(upstream, x.shape, reduction), x, with_rank(target, x.dim()), NONE)


@soft_margin_loss.differentiates("soft_margin_loss", when=forward_and_second_order)
def soft_margin(x: Tensor, target: Tensor, reduction: int) -> Any:
    if x.is_complex() or target.is_complex():
        return NotImplemented
    return _reduced(-F.logsigmoid(x * target), reduction)


def _target_case(values: Values) -> None:
    x, direction = values(2, 3)
    vjp(lambda y: jvp(lambda target: F.binary_cross_entropy(x, target), (y,), (direction,))[1], values(3))[1](values())


binary_cross_entropy = Rule(
    "binary_cross_entropy", "The tangent of binary_cross_entropy by its target has no backward.", _target_case
)


def _has_wider_weight(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> bool:
    """The batching rule and the forward formula then give the weight's dtype."""
    return weight is not None and weight.dtype != x.dtype and (batched(x, target, weight) or forward_mode(x, target))


@binary_cross_entropy.redirects("binary_cross_entropy", when=_has_wider_weight)
def with_weight_cast(x: Tensor, target: Tensor, weight: Tensor, reduction: int) -> Any:
    if weight.is_complex():
        return NotImplemented
    return torch.ops.aten.binary_cross_entropy(x, target, weight.to(x.dtype), reduction)


@binary_cross_entropy.differentiates("binary_cross_entropy", when=forward_and_second_order)
def log_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    target = target.reshape(x.shape)
    at_edge = x * (1 - x) < _SMALLEST_DENOMINATOR
    inner, point = torch.where(at_edge, 0.5, x), x.detach()
    loss = (target - 1) * (-inner).log1p() - target * inner.log()
    # Next to 0 and 1, torch bounds the logarithms at -100, and the gradient's denominator.
    logit = point.log().clamp_min(-100) - (-point).log1p().clamp_min(-100)
    edge_loss = (x - point) * (point - target) / _SMALLEST_DENOMINATOR - target * logit
    loss = torch.where(at_edge, edge_loss, loss)
    return _reduced(loss if weight is None else loss * weight, reduction)


def _margin_case(values: Values) -> None:
    try_jvp(lambda x: F.multi_margin_loss(x, (values(2) * 3).long()), values(2, 3))


margin_losses = Rule(
    "margin_losses", "multi_margin_loss and multilabel_margin_loss fall back, and have no forward mode.", _margin_case
)


def _rows(x: Tensor) -> Tensor:
    """The rows of all samples, as one matrix."""
    return x.reshape(-1, x.size(-1) if x.dim() > 1 else 1)


def _weighted(losses: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    """The kernel takes one weight for each class, but each sample may have weights of its own."""
    return losses if weight is None else losses * weight.reshape(len(losses), -1).gather(1, target.view_as(losses))


@margin_losses.batches("multi_margin_loss")
def multi_margin_batch(operator: Any, x: Tensor, target: Tensor, *options: Any) -> Tensor:
    p, margin, weight, reduction = options
    target = target.flatten()
    losses = operator(_rows(x), target, p, margin, None, NONE).view(len(x), -1)
    return _reduced_by_sample(_weighted(losses, target, weight), reduction)


@margin_losses.batches("multi_margin_loss_backward", checked=False)
def multi_margin_backward(operator: Any, upstream: Tensor, x: Tensor, target: Tensor, *options: Any) -> Any:
    if x.numel() == 0:
        return NotImplemented
    p, margin, weight, reduction = options
    target = target.flatten()
    upstream = _weighted(_spread(upstream, target.view(len(x), -1).shape, reduction), target, weight)
    return operator(upstream.flatten().contiguous(), _rows(x), target, p, margin, None, NONE).view(x.shape)


@margin_losses.differentiates_backward("multi_margin_loss_backward", "self target p margin weight reduction")
@margin_losses.differentiates("multi_margin_loss", when=forward_mode)
def multi_margin(x: Tensor, target: Tensor, p: float, margin: float, weight: Tensor | None, reduction: int) -> Tensor:
    x, target = torch.atleast_2d(x), target.reshape(-1, 1)
    excess = margin - x.gather(1, target) + x
    hinge = torch.where((torch.arange(x.size(1), device=x.device) != target) & (excess > 0), excess, 0.0)
    loss = (hinge if p == 1 else hinge * hinge).mean(1)
    return _reduced(loss if weight is None else loss * weight.detach().flatten().gather(0, target[:, 0]), reduction)


margin_losses.decomposes("multilabel_margin_loss")


@margin_losses.batches("multilabel_margin_loss_forward")
def multilabel_batch(operator: Any, x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    losses, is_target = operator(_rows(x), _rows(target), NONE)
    return _reduced_by_sample(losses.view(len(x), -1), reduction), is_target.view(target.shape)


@margin_losses.batches("multilabel_margin_loss_backward", checked=False)
def multilabel_backward(operator: Any, upstream: Tensor, x: Tensor, target: Tensor, *rest: Any) -> Any:
    if x.numel() == 0:
        return NotImplemented
    reduction, is_target = rest
    upstream = _spread(upstream, torch.Size([len(x), len(_rows(x)) // len(x)]), reduction).flatten().contiguous()
    return operator(upstream, _rows(x), _rows(target), NONE, _rows(is_target)).view(x.shape)


@margin_losses.differentiates_backward("multilabel_margin_loss_backward", "self target reduction")
@margin_losses.differentiates("multilabel_margin_loss", "multilabel_margin_loss_forward", when=forward_mode)
def multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    x, target = torch.atleast_2d(x), torch.atleast_2d(target)
    listed = (target < 0).cumsum(1) == 0  # a row's labels end at its first -1
    labels = target * listed
    others = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) == 0
    excess = 1 - x.gather(1, labels)[:, :, None] + x[:, None]
    hinge = torch.where(listed[:, :, None] & others[:, None] & (excess > 0), excess, 0.0)
    return _reduced(hinge.sum((1, 2)) / x.size(1), reduction)


def _smoothing_case(values: Values) -> None:
    targets = (values(2, 2) * 2).long() * 2
    try_vmap(lambda target: F.cross_entropy(values(2, 3), target, ignore_index=1, label_smoothing=0.1), targets)


cross_entropy = Rule(
    "cross_entropy", "cross_entropy with label smoothing raises when only its target is batched.", _smoothing_case
)


def _smooths_shared_logits(x: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> bool:
    return options[-1] > 0 and not batch_levels(target, weight) <= batch_levels(x)


@cross_entropy.redirects("cross_entropy_loss", when=_smooths_shared_logits)
def smoothed_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Any:
    """With label smoothing, torch writes in place to a tensor that has only the batch of the logits."""
    return torch.ops.aten.cross_entropy_loss(with_batch_of(x, target, weight), target, weight, *options)


def _chunked_case(values: Values) -> None:
    if hasattr(F, "linear_cross_entropy"):
        arguments = values(3, 2), (values(2) * 3).long()
        try_forward(
            lambda x: F.linear_cross_entropy(x, *arguments, options=nn.LinearCrossEntropyOptions()), values(2, 2)
        )


linear_cross_entropy = Rule(
    "linear_cross_entropy",
    "The chunked linear_cross_entropy raises in reverse mode, and its tangent is zero.",
    _chunked_case,
)
_MODULE, _NAME = "torch.nn.modules.linear_cross_entropy", "_linear_cross_entropy_batch_chunked"
_CHUNKED = f"torch_nn::{_NAME}"
find(_MODULE)  # importing it defines the operators


def _as_operator(overload: dispatch.Overload, original: Any, *args: Any) -> Any:
    """The rule for custom operators would use their own backward, which knows only of the gradients that it foresaw."""
    return overload.operator(*args) if differentiated(*args) else NotImplemented


for _suffix in ("", "_no_reduction"):
    if _overload := dispatch.overload_named(_CHUNKED + _suffix):
        linear_cross_entropy.patches(f"{_MODULE}.{_NAME}{_suffix}")(partial(_as_operator, _overload))


def _batched_and_differentiated(*args: Any) -> bool:
    return batched(*args) and differentiated(*args)


@linear_cross_entropy.differentiates(_CHUNKED, when=differentiated)
@linear_cross_entropy.rewrites(_CHUNKED, when=_batched_and_differentiated)
def unchunked(x: Tensor, matrix: Tensor, target: Tensor, *options: Any) -> Any:
    """The operator's other results are gradients that it keeps for its own backward."""
    bias, weight, reduction, ignore_index = options[:4]
    logits = F.linear(x, matrix, bias)
    logits = logits.expand(len(target), -1)
    return F.cross_entropy(logits, target, weight, reduction=reduction, ignore_index=ignore_index), None, None, None


@linear_cross_entropy.differentiates(f"{_CHUNKED}_no_reduction", when=differentiated)
@linear_cross_entropy.rewrites(f"{_CHUNKED}_no_reduction", when=_batched_and_differentiated)
def unchunked_without_reduction(*args: Any) -> Any:
    return unchunked(*args[:5], "none", args[5])[0]
