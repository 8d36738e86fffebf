"""Attention, and the layers that are built on it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import vjp

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import batched, forward_or_second_order, map_tensors
from opmatrix.polyfills.cases import Values, try_hvp, try_jvp, try_vmap
from opmatrix.polyfills.randomness import dropout
from opmatrix.polyfills.rule import Rule, fold, with_rank


def _attention_case(values: Values) -> None:
    try_hvp(lambda q: F.scaled_dot_product_attention(q, q, q), values(1, 2, 3, 8))


attention = Rule("attention", _attention_case)


@attention.replaces("scaled_dot_product_attention", quiet={"dropout_p": 0.0})
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Any:
    if query.is_complex() or not 0 <= dropout_p <= 1 or 0 in (*query.shape, *key.shape, *value.shape):
        return NotImplemented
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.size(-3) // tensor.size(-3), -3) for tensor in (key, value))
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(query.dtype)
    if not dropout_p and _kernel_serves(query, key, value, mask, is_causal):
        query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
        mask = None if mask is None else mask.to(query.dtype).expand(*query.shape[:-1], key.size(-2))
        return dispatch.fused_attention(query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    return _attend(query, key, value, mask, dropout_p, is_causal, scale)


def _kernel_serves(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    """Up to one backward pass, the fused kernel only lacks a batching rule. It is faster, and stores no scores."""
    if not query.is_cpu or not torch.backends.cuda.flash_sdp_enabled() or forward_or_second_order(query, key, value):
        return False
    if mask is not None and (is_causal or mask.dim() > 4 or dispatch.requires_grad(mask)):
        return False
    return query.dim() == 4 and key.shape == value.shape == (*query.shape[:2], key.size(-2), query.size(-1))


@attention.batches(dispatch.FUSED_ATTENTION, f"{dispatch.FUSED_ATTENTION}_backward")
def fused(operator: Any, *args: Any, attn_mask: Tensor | None, scale: float | None) -> Any:
    query, key = args[:2] if len(args) == 5 else args[1:3]
    if attn_mask is not None:
        attn_mask = with_rank(attn_mask, 5).expand(*query.shape[:-1], key.size(-2)).flatten(0, 1)
    args = map_tensors(lambda x: x if x.stride(-1) == 1 else x.contiguous(), args)
    return fold(partial(operator, attn_mask=attn_mask, scale=scale), *args)


def _differentiated_later(upstream: Tensor, query: Tensor, *args: Any, **options: Any) -> bool:
    return dispatch.is_finished(query) and dispatch.forward_levels() + dispatch.reverse_levels() > 0


@attention.replaces(f"{dispatch.FUSED_ATTENTION}_backward", when=_differentiated_later)
def fused_backward(upstream: Tensor, *args: Any, attn_mask: Tensor | None, scale: float | None) -> Any:
    """For a transform of the function that `vjp` returned, which the forward pass could not foresee."""
    function = partial(_attend, mask=attn_mask, dropout_p=0.0, is_causal=args[-1], scale=scale)
    return vjp(function, *args[:3])[1](upstream)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    scores = (query * (query.size(-1) ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        causal = torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype, device=scores.device).triu(1)
        if mask is None:
            return dropout((scores + causal).softmax(-1), dropout_p) @ value
        mask = mask + causal
    if mask is None:
        return dropout(scores.softmax(-1), dropout_p) @ value
    # A row that may attend to nothing gives zeros. It is unmasked first, so that no derivative meets a NaN.
    blind = (mask == -math.inf).all(-1, keepdim=True)
    weights = (scores + torch.where(blind, 0.0, mask)).softmax(-1)
    return torch.where(blind, 0.0, dropout(weights, dropout_p) @ value)


def _fast_path_case(values: Values) -> None:
    layer = nn.utils.skip_init(nn.MultiheadAttention, 4, 2, batch_first=True, device=values(1).device)
    layer.eval().requires_grad_(False)
    try_jvp(lambda x: layer(x, x, x)[0], values(1, 3, 4))


fast_path = Rule("attention_fast_path", _fast_path_case)


@fast_path.patches("torch.backends.mha.get_fastpath_enabled")
def fast_path_enabled(original: Callable[[], bool]) -> bool:
    return False


def _causal_hint_case(values: Values) -> None:
    stack = nn.TransformerEncoder(nn.Identity(), 1, enable_nested_tensor=False)  # type: ignore[arg-type]
    stack.layers[0].self_attn = nn.Identity()
    stack.layers[0].self_attn.batch_first = False
    stack.layers[0].forward = lambda x, **masks: x
    try_vmap(lambda x: stack(x, mask=x), values(2, 3, 3))


causal_hint = Rule("causal_hint", _causal_hint_case)


@causal_hint.patches(dispatch.CAUSAL_MASK_DETECTION)
def detect_causal_mask(
    original: Callable[..., bool], mask: Tensor | None, is_causal: bool | None = None, size: int | None = None
) -> Any:
    """The answer only selects a kernel: without the hint, the mask itself is applied."""
    return False if is_causal is None and batched(mask) else NotImplemented
