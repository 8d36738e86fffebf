"""The inference fast path of `nn.MultiheadAttention`, `nn.TransformerEncoderLayer` and `nn.TransformerEncoder`.

These layers take it in eval mode when nothing needs a gradient, and its results are not those of the training path: it
reads any mask as Boolean, and the encoder gives zeros at padded positions. A transformed call must give what the same
call gives in a loop. So the rules here follow the fast path, unless a gradient is needed behind a transform's wrapper,
where the layer could not see it.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import batched, forward_mode, needs_gradient
from opmatrix.polyfills.rule import Rule, Values, try_jvp

_PADDING_MASK = 1
"""The `mask_type` of a mask that has one entry for each key of each sequence."""


def _case(values: Values) -> None:
    layer = nn.utils.skip_init(nn.MultiheadAttention, 4, 2, batch_first=True)
    layer.eval().requires_grad_(False)
    try_jvp(lambda x: layer(x, x, x)[0], values(1, 3, 4))


fast_path = Rule(
    "attention_fast_path",
    "The inference fast path of the attention layers has no derivatives or batching rule.",
    _case,
    family="transformers",
)


def _batched_or_trained(*args: Any) -> bool:
    return batched(*args) or needs_gradient(*args)


def _multi_head_attention(
    inputs: tuple[Tensor, Tensor, Tensor],
    heads: int,
    weights: tuple[Tensor, ...],
    mask: Tensor | None,
    mask_type: int | None,
    *,
    as_in_training: bool,
    need_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """`weights` holds the weight and the bias of the projections in, and then those of the projection out."""
    projections = zip(inputs, weights[0].chunk(3), weights[1].chunk(3), strict=True)
    query, key, value = (F.linear(*parts).unflatten(-1, (heads, -1)).transpose(1, 2) for parts in projections)
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _PADDING_MASK and mask.dim() == 2 else mask
        if mask.dtype == torch.bool or not as_in_training:
            mask = torch.where(mask.bool(), -math.inf, 0.0).to(query.dtype)
    if not need_weights and (mask is None or as_in_training):
        output, shares = F.scaled_dot_product_attention(query, key, value, mask), None
    else:
        scores = query * query.size(-1) ** -0.5 @ key.mT
        shares = (scores if mask is None else scores + mask).softmax(-1)
        output = shares @ value
    return F.linear(output.transpose(1, 2).flatten(2), *weights[2:]), shares


@fast_path.differentiates("_native_multi_head_attention", when=forward_mode)
@fast_path.rewrites("_native_multi_head_attention", when=_batched_or_trained)
def attention_layer(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *rest: Any) -> Any:
    *weights, mask, need_weights, average, mask_type = rest
    options = {"as_in_training": needs_gradient(query, key, value, weights), "need_weights": need_weights}
    output, shares = _multi_head_attention((query, key, value), heads, tuple(weights), mask, mask_type, **options)
    return output, (shares.mean(1) if average else shares) if shares is not None and need_weights else None


@fast_path.differentiates("_transformer_encoder_layer_fwd", when=forward_mode)
@fast_path.rewrites("_transformer_encoder_layer_fwd", when=_batched_or_trained)
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    attention, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    first_norm, second_norm, expand, contract = rest[7:9], rest[9:11], rest[11:13], rest[13:15]
    (mask, mask_type), trained = rest[15:], needs_gradient(x, rest[:15])

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(
            (x, x, x), heads, attention, mask, mask_type, as_in_training=trained, need_weights=False
        )[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *expand)
        # The kernel for CUDA uses the tanh approximation.
        hidden = F.gelu(hidden, approximate="tanh" if x.is_cuda else "none") if use_gelu else hidden.relu()
        return F.linear(hidden, *contract)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


@fast_path.patches("torch.nn.TransformerEncoder.forward")
def encoder(
    original: Callable[..., Tensor],
    module: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """The encoder would drop the padding by making a nested tensor, which no transform takes."""
    padding = src_key_padding_mask
    if padding is None or padding.shape != src.shape[:2] or not _may_drop_padding(module, src):
        return NotImplemented
    only_vmap = len(dispatch.vmap_sizes()) == dispatch.depth()
    if only_vmap and not batched(src, padding, list(module.parameters())):
        return NotImplemented
    layers = copy.copy(module)
    vars(layers).update(use_nested_tensor=False, norm=None)
    if mask is not None or torch.is_autocast_enabled() or needs_gradient(src, list(module.layers[0].parameters())):
        output = original(layers, src, mask, padding, is_causal)
    else:
        dropped, padding = _dropped_positions(padding.bool(), getattr(module, "mask_check", True))
        output = original(layers, src.masked_fill(dropped[..., None], 0), None, padding, is_causal)
        output = output.masked_fill(dropped[..., None], 0)
    return output if module.norm is None else module.norm(output)


def _may_drop_padding(module: nn.TransformerEncoder, src: Tensor) -> bool:
    is_allowed = torch.backends.mha.get_fastpath_enabled() and getattr(module, "use_nested_tensor", False)
    return is_allowed and not module.layers[0].training and src.dim() == 3 and not src.is_nested


def _dropped_positions(padding: Tensor, mask_check: bool) -> tuple[Tensor, Tensor]:
    """The positions that the nested tensor would leave out, and the padding mask that has the same effect.

    It keeps as many leading positions as are not padding. With `mask_check`, it is made only if all padding is at
    the end.
    """
    lengths = (~padding).sum(-1, keepdim=True)
    trailing = torch.arange(padding.size(-1), device=padding.device) >= lengths
    if not mask_check:
        return trailing, trailing
    return trailing & (trailing == padding).all(), padding
