"""Loss functions."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import jvp, vjp

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import (
    batched,
    forward_mode,
    forward_or_second_order,
    in_any_sample,
    mixed_precision,
    second_order,
)
from opmatrix.polyfills.cases import Values, try_forward, try_hvp, try_jvp, try_vmap
from opmatrix.polyfills.rule import Rule, fold

NONE, MEAN, SUM = range(3)


def _reduced(loss: Tensor, reduction: int) -> Tensor:
    return loss if reduction == NONE else loss.mean() if reduction == MEAN else loss.sum()


def _regression_rule(name: str) -> Rule:
    return Rule(name, lambda values: try_hvp(lambda x: getattr(F, name)(x, 1 - values(3)), values(3)))


def _all_pairs_case(values: Values) -> None:
    torch.vmap(torch.vmap(F.smooth_l1_loss, (None, 0)), (0, None))(values(2, 3), values(2, 3))


def _nested(*args: Any) -> bool:
    return second_order(*args) or len(dispatch.vmap_sizes()) > 1


mse_loss = _regression_rule("mse_loss")
huber_loss = _regression_rule("huber_loss")
smooth_l1_loss = Rule("smooth_l1_loss", _all_pairs_case)
soft_margin_loss = _regression_rule("soft_margin_loss")


@mse_loss.replaces("mse_loss", when=_nested)
def squared_error(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    error = x - target
    return _reduced(error * error, reduction)


def _huber(error: Tensor, delta: float) -> Tensor:
    return torch.where(error.abs() < delta, 0.5 * error * error, delta * (error.abs() - 0.5 * delta))


@huber_loss.replaces("huber_loss", when=_nested)
def huber(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return _reduced(_huber(x - target, delta), reduction)


@smooth_l1_loss.replaces("smooth_l1_loss", when=_nested)
def smooth_l1(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return _reduced(_huber(x - target, beta) / beta if beta else (x - target).abs(), reduction)


@soft_margin_loss.replaces("soft_margin_loss")
def soft_margin(x: Tensor, target: Tensor, reduction: int) -> Any:
    if x.is_complex() or target.is_complex():
        return NotImplemented
    return _reduced(-F.logsigmoid(x * target), reduction)


def _target_case(values: Values) -> None:
    x, direction = values(2, 3)
    vjp(lambda y: jvp(lambda target: F.binary_cross_entropy(x, target), (y,), (direction,))[1], values(3))[1](values())


binary_cross_entropy = Rule("binary_cross_entropy", _target_case)


@binary_cross_entropy.replaces("binary_cross_entropy", when=lambda *args: forward_mode() or mixed_precision(*args))
def log_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Any:
    # At 0 and 1, torch clamps the loss and its gradient in different ways.
    if x.shape != target.shape or in_any_sample(~(x * (1 - x) > 1e-12) | (target < 0) | (target > 1)):
        return NotImplemented
    loss = (target - 1) * (-x).log1p() - target * x.log()
    return _reduced(loss if weight is None else loss * weight, reduction)


def _margin_case(values: Values) -> None:
    try_jvp(lambda x: F.multi_margin_loss(x, (values(2) * 3).long()), values(2, 3))


margin_losses = Rule("margin_losses", _margin_case)


@margin_losses.replaces("multi_margin_loss")
def multi_margin(x: Tensor, target: Tensor, p: float, margin: float, weight: Tensor | None, reduction: int) -> Any:
    if x.numel() == 0:
        return NotImplemented
    x, target = torch.atleast_2d(x), target.reshape(-1, 1)
    others = torch.arange(x.size(1), device=x.device) != target
    hinge = torch.where(others, margin - x.gather(1, target) + x, 0.0).relu()
    loss = (hinge if p == 1 else hinge * hinge).mean(1)
    return _reduced(loss if weight is None else loss * weight.flatten().gather(0, target[:, 0]), reduction)


@margin_losses.replaces("multilabel_margin_loss")
def multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> Any:
    if x.numel() == 0:
        return NotImplemented
    x, target = torch.atleast_2d(x), torch.atleast_2d(target)
    if not forward_or_second_order(x):  # the kernel is faster, and needs no memory for the pairs
        return _reduced(torch.ops.aten.multilabel_margin_loss_forward(x, target, NONE)[0], reduction)
    listed = (target < 0).cumsum(1) == 0  # a row's labels end at its first -1
    labels = target * listed
    others = torch.zeros_like(labels).scatter_add(1, labels, listed.long()) == 0
    # Pairs that do not count get an infinite margin, so that the hinge is their mask.
    chosen = torch.where(listed, x.gather(1, labels) - 1, torch.inf)
    hinge = (torch.where(others, x, -torch.inf)[:, None] - chosen[:, :, None]).relu()
    return _reduced(hinge.sum((1, 2)) / x.size(1), reduction)


@margin_losses.batches("multilabel_margin_loss_forward", "multilabel_margin_loss_backward")
def multilabel_kernel(operator: Any, *args: Any) -> Any:
    x, _, reduction = args[:3] if len(args) == 3 else args[1:4]
    return fold(operator, *args) if reduction == NONE and x.dim() == 3 else NotImplemented


def _smoothing_case(values: Values) -> None:
    targets = (values(2, 2) * 2).long() * 2
    try_vmap(lambda target: F.cross_entropy(values(2, 3), target, ignore_index=1, label_smoothing=0.1), targets)


cross_entropy = Rule("cross_entropy", _smoothing_case)


@cross_entropy.redirects("cross_entropy_loss", when=lambda x, target, weight, *options: batched(target, weight))
def smoothed_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Any:
    """With label smoothing, torch writes in place to a tensor that has only the batch of the logits."""
    others = [tensor for tensor in (target, weight) if tensor is not None]
    levels = dispatch.unwrap(x)[1].keys()
    if not options[-1] or all(dispatch.unwrap(tensor)[1].keys() <= levels for tensor in others):
        return NotImplemented
    for tensor in others:
        x = x + tensor.new_zeros((), dtype=x.dtype)
    return torch.ops.aten.cross_entropy_loss(x, target, weight, *options)


def _chunked_case(values: Values) -> None:
    if hasattr(F, "linear_cross_entropy"):
        arguments = values(3, 2), (values(2) * 3).long()
        try_forward(
            lambda x: F.linear_cross_entropy(x, *arguments, options=nn.LinearCrossEntropyOptions()), values(2, 2)
        )


linear_cross_entropy = Rule("linear_cross_entropy", _chunked_case)


@linear_cross_entropy.patches(dispatch.CHUNKED_CROSS_ENTROPY)
def unchunked(original: Callable[..., Any], x: Tensor, matrix: Tensor, target: Tensor, *options: Any) -> tuple[Tensor]:
    bias, weight, reduction, ignore_index = options[:4]
    logits = F.linear(x, matrix, bias)
    return (F.cross_entropy(logits, target, weight, reduction=reduction, ignore_index=ignore_index),)


@linear_cross_entropy.patches(f"{dispatch.CHUNKED_CROSS_ENTROPY}_no_reduction")
def unchunked_without_reduction(original: Callable[..., Any], *args: Any) -> Tensor:
    return unchunked(original, *args[:5], "none", args[5])[0]
