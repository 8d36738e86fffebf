"""Scaled dot-product attention.

torch picks a fused kernel for it where it can, and otherwise computes it from ordinary operators, which every transform
handles. The fused kernels have no forward mode and no second derivative, and the one for the CPU has no batching rule.
They store no scores, so they are kept for every call that they can serve.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opmatrix.internals import dispatch
from opmatrix.internals.tensors import with_tensors
from opmatrix.polyfills.batching import fold, with_rank
from opmatrix.polyfills.calls import batched, batched_innermost, forward_mode, forward_or_second_order, needs_gradient
from opmatrix.polyfills.randomness import shares_input_but_not_noise, with_own_noise
from opmatrix.polyfills.rule import Rule, Values, try_hvp, try_vmap

_ATTENTION = "scaled_dot_product_attention"
_CPU_KERNEL = "_scaled_dot_product_flash_attention_for_cpu"


def _attention_case(values: Values) -> None:
    try_hvp(lambda q: F.scaled_dot_product_attention(q, q, q), values(1, 2, 3, 8))


attention = Rule(
    "attention",
    "The fused attention kernels have no forward mode and no second derivative, and can fall back.",
    _attention_case,
)


def _as_bias(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return torch.where(mask, 0.0, -math.inf).to(dtype) if mask is not None and mask.dtype == torch.bool else mask


def _dropped(weights: Tensor, dropout_p: float) -> Tensor:
    return F.dropout(weights, dropout_p) if dropout_p else weights


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    dropout_p: float = 0.0,
) -> Tensor:
    if query.dim() > 2 and key.dim() > 2 and value.dim() > 2:  # with grouped queries, keys have fewer heads
        heads = query.size(-3)
        key, value = (
            x.repeat_interleave(heads // x.size(-3), -3) if 1 < x.size(-3) < heads else x for x in (key, value)
        )
    query = query * (query.size(-1) ** -0.5 if scale is None else scale)
    bias = _as_bias(mask, query.dtype)
    if causal:
        future = torch.full((query.size(-2), key.size(-2)), -math.inf, dtype=query.dtype, device=query.device).triu(1)
        bias = future if bias is None else bias + future
    if bias is None:
        return _dropped((query @ key.mT).softmax(-1), dropout_p) @ value
    # A key that no query may see can hold anything, as in a cache made by `torch.empty`. A query that may see no key
    # gives zeros. Both are replaced first, so that no derivative meets a NaN.
    hidden = torch.atleast_2d(bias) == -math.inf
    unseen, blind = hidden.all(-2)[..., None], hidden.all(-1, keepdim=True)
    scores = query @ torch.where(unseen, 0.0, key).mT + bias
    weights = torch.where(hidden, torch.where(blind, 0.0, -math.inf), scores).softmax(-1)
    return torch.where(blind, 0.0, _dropped(weights, dropout_p) @ torch.where(unseen, 0.0, value))


def _dropout_fails(query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout_p: float, *_: Any, **__: Any) -> bool:
    """No formula can repeat the random draws of a fused kernel. On the CPU, no fused kernel takes dropout."""
    if not dropout_p or query.is_cpu:
        return False
    return forward_mode(query, key, value, mask) or (
        dispatch.reverse_levels() > 1 and needs_gradient(query, key, value)
    )


def _mask_is_learned(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *_: Any, **__: Any) -> bool:
    """torch avoids the CPU's kernel for a mask that needs a gradient, but does not see that through a wrapper."""
    return query.is_cpu and mask is not None and not mask.requires_grad and needs_gradient(mask)


@attention.rewrites(_ATTENTION, when=_mask_is_learned, checked_with={"dropout_p": 0.0})
@attention.rewrites(_ATTENTION, when=_dropout_fails, checked_with={"dropout_p": 0.0})
def unfused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any, **keywords: Any) -> Any:
    return dispatch.unfused_attention(query, key, value, _as_bias(mask, query.dtype), *options, **keywords)


def _draws_for_shared_scores(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, *_: Any, **__: Any
) -> bool:
    return p > 0 and shares_input_but_not_noise(query)


@attention.intercepts(_ATTENTION, when=_draws_for_shared_scores)
def with_a_batch_of_scores(overload: dispatch.Overload, query: Tensor, *args: Any, **options: Any) -> Any:
    return overload.operator(with_own_noise(query), *args, **options)


def _draws_at_two_levels(query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, *_: Any, **__: Any) -> bool:
    """An innermost vmap takes the operator apart below itself, where its dropout loses the outer batch."""
    return p > 0 and query.is_cpu and len(dispatch.levels_that_draw_apart()) > 1


@attention.rewrites(_ATTENTION, when=_draws_at_two_levels, checked_with={"dropout_p": 0.0})
def with_own_dropout(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor:
    return _attend(query, key, value, mask, causal, scale, p)


def _tangent_meets_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Any, p: float, *_: Any, **__: Any) -> bool:
    return not p and (query.dim() == 4 or not query.is_cpu) and forward_mode(query, key, value, mask)


@attention.differentiates(_ATTENTION, when=_tangent_meets_kernel)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    return _attend(query, key, value, mask, is_causal, scale)


def _batched_on_cpu(query: Tensor, *args: Any, **options: Any) -> bool:
    """An innermost vmap takes the operator apart itself, but then the kernel's call does not reach the rule below."""
    return query.is_cpu and query.dim() == 4 and batched_innermost(query, *args) and not dispatch.any_autocast()


attention.intercepts(_ATTENTION, when=_batched_on_cpu)(dispatch.Overload.run_composite)


@attention.batches(_CPU_KERNEL, f"{_CPU_KERNEL}_backward", checked=False)
def fused(operator: Any, *args: Any, attn_mask: Tensor | None, scale: float | None) -> Any:
    query = args[0] if len(args) == 5 else args[1]  # the backward kernel takes the gradient first
    if attn_mask is not None:
        attn_mask = with_rank(attn_mask, 5)
        attn_mask = attn_mask.expand(*query.shape[:2], *attn_mask.shape[2:]).flatten(0, 1)
    args = with_tensors(args, lambda x: x if x.stride(-1) == 1 else x.contiguous())
    return fold(partial(operator, attn_mask=attn_mask, scale=scale), *args)


def _without_dropout(overload_name: str) -> Callable[..., bool]:
    def when(*args: Any, **kwargs: Any) -> bool:
        overload = dispatch.overload_named(overload_name)
        return bool(
            overload and not args[overload.names.index("dropout_p")] and forward_or_second_order(*args, **kwargs)
        )

    return when


for _kernel, _mask in {
    _CPU_KERNEL: "attn_mask",
    "_scaled_dot_product_flash_attention": "no_mask",
    "_scaled_dot_product_efficient_attention": "attn_bias",
    "_scaled_dot_product_cudnn_attention": "attn_bias",
    "_scaled_dot_product_fused_attention_overrideable": "attn_bias",
}.items():
    _backward = f"{_kernel}_backward"
    attention.differentiates_backward(
        _backward, f"query key value {_mask} is_causal scale", _without_dropout(_backward)
    )(_attend)


def _causal_hint_case(values: Values) -> None:
    stack = nn.TransformerEncoder(nn.Identity(), 1, enable_nested_tensor=False)  # type: ignore[arg-type]
    stack.layers[0].self_attn = nn.Identity()
    stack.layers[0].self_attn.batch_first = False
    stack.layers[0].forward = lambda x, **masks: x
    try_vmap(lambda x: stack(x, mask=x), values(2, 3, 3))


causal_hint = Rule(
    "causal_hint", "The transformer stacks read their mask's values to see whether it is causal.", _causal_hint_case
)


@causal_hint.patches(dispatch.CAUSAL_MASK_DETECTION)
def detect_causal_mask(
    original: Callable[..., bool], mask: Tensor | None, is_causal: bool | None = None, size: int | None = None
) -> Any:
    """The answer only selects a kernel: without the hint, the mask itself is applied."""
    return False if is_causal is None and batched(mask) else NotImplemented
