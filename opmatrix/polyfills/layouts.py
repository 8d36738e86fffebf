"""Memory layouts, and autocast."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.internals.tensors import with_tensors
from opmatrix.polyfills.batching import run_on_sample
from opmatrix.polyfills.calls import batched
from opmatrix.polyfills.install import install_if_needed
from opmatrix.polyfills.rule import Rule, Values, try_vmap

_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}
_DTYPE_CASTS = (
    *("float", "double", "half", "bfloat16", "chalf", "cfloat", "cdouble"),
    *("bool", "byte", "char", "short", "int", "long"),
)


def _case(values: Values) -> None:
    try_vmap(lambda x: x.to(memory_format=torch.channels_last), values(2, 1, 2, 3, 3))


# Nearly every program calls the operators behind these methods, so the rule is on the methods.
channels_last = Rule("channels_last", "A cast to channels-last raises under vmap.", _case)


def _asks_for_channels_last(x: Tensor, options: dict[str, Any]) -> bool:
    """A tangent may be batched where its primal is not, so any open vmap counts."""
    return (
        "memory_format" in options and _RANKS.get(options["memory_format"]) == x.dim() and bool(dispatch.vmap_sizes())
    )


@channels_last.patches(*(f"torch.Tensor.{name}" for name in ("to", "clone", "contiguous", "cpu", *_DTYPE_CASTS)))
def cast(original: Callable[..., Tensor], x: Tensor, *args: Any, **options: Any) -> Any:
    """vmap would lay out the whole batch, which has one dimension too many."""
    if not _asks_for_channels_last(x, options):
        return NotImplemented
    moved = x.movedim(1, -1)
    result = original(moved, *args, **options | {"memory_format": torch.contiguous_format}).contiguous()
    return x if result is moved else result.movedim(-1, 1)


@channels_last.patches("torch.Tensor.is_contiguous")
def is_contiguous(original: Callable[..., bool], x: Tensor, *args: Any, **options: Any) -> Any:
    return original(x.movedim(1, -1), *args) if _asks_for_channels_last(x, options) else NotImplemented


def _bias_case(values: Values) -> None:
    def attend(bias: Tensor) -> Tensor:
        x, weight = values(3, 2, 4), values(4, 4)
        layer = 4, 2, values(12, 4), bias, None, None, False, 0.0, weight, None
        return F.multi_head_attention_forward(x, x + 1, x + 2, *layer)[0]

    torch.vmap(attend, in_dims=1)(values(12, 2))


strided_bias = Rule(
    "strided_bias",
    "When the batch of a bias is not its first dimension, attention cannot view what linear gives.",
    _bias_case,
)


@strided_bias.patches(*dispatch.ATTENTION_PROJECTIONS)
def project(original: Callable[..., Any], *args: Any) -> Any:
    if not any(
        bias is not None and bias.dim() == 1 and not bias.is_contiguous() and batched(bias) for bias in args[3:]
    ):
        return NotImplemented
    return with_tensors(original(*args), Tensor.contiguous)


def _autocast_case(values: Values) -> None:
    with torch.autocast("cpu", dtype=torch.bfloat16):
        try_vmap(lambda x: F.linear(x, values(2, 3), values(2)), values(2, 4, 3))
        try_vmap(lambda bias: F.conv1d(values(1, 1, 3), values(1, 1, 2), bias), values(2, 1))


autocast = Rule(
    "autocast",
    "Under vmap and autocast, linear, convolutions and matrix products give the wrong dtype.",
    _autocast_case,
    needed_once=dispatch.any_autocast,
)


@autocast.wraps("torch.autocast.__enter__")
def enter_autocast(original: Callable[..., Any], context: torch.autocast) -> Any:
    result = original(context)
    install_if_needed(autocast)
    return result


def _batched_under_autocast(*args: Any, **kwargs: Any) -> bool:
    return dispatch.any_autocast() and batched(*args) and 0 not in dispatch.vmap_sizes().values()


_CONVOLUTIONS = "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"
_PRODUCTS = "linear", "addmm", "addbmm", "baddbmm", "dot", "inner", "mv", "scaled_dot_product_attention"


@autocast.intercepts(*_PRODUCTS, *_CONVOLUTIONS, "prelu", "cdist", when=_batched_under_autocast)
def in_result_dtype(overload: dispatch.Overload, *args: Any, **kwargs: Any) -> Any:
    """vmap turns these operators into others, which autocast treats differently. One sample shows the right dtype."""
    dtype = run_on_sample(overload, args, kwargs).dtype
    with dispatch.without_autocast():
        return overload.operator(*with_tensors(args, lambda x: x.to(dtype) if x.is_floating_point() else x), **kwargs)
