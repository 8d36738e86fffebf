"""Memory layouts, and autocast."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import batched
from opmatrix.polyfills.cases import Values, try_vmap
from opmatrix.polyfills.rule import Rule

_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def _case(values: Values) -> None:
    try_vmap(lambda x: x.to(memory_format=torch.channels_last), values(2, 1, 2, 3, 3))


channels_last = Rule("channels_last", _case)


def _to_channels_last(x: Tensor, *args: Any, **kwargs: Any) -> bool:
    memory_format = kwargs["memory_format"] if kwargs else args[-1]
    return memory_format is not None and _RANKS.get(memory_format) == x.dim() and batched(x)


def cast(operator: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """vmap would lay out the whole batch, which has one dimension too many."""
    moved = x.movedim(1, -1)
    result = operator(moved, *args, **kwargs | {"memory_format": None}) if kwargs else operator(moved, *args[:-1])
    return result.contiguous().movedim(-1, 1)  # type: ignore[no-any-return]


_CASTS = "to.dtype", "to.dtype_layout", "to.device", "to.other", "_to_copy", "clone"
for _name in (*_CASTS, "empty_like", "zeros_like", "ones_like", "full_like"):
    if _overload := dispatch.overload_named(_name):
        channels_last.redirects(_name, when=_to_channels_last)(partial(cast, _overload.operator))


@channels_last.patches("torch.Tensor.is_contiguous")
def is_contiguous(original: Any, x: Tensor, *, memory_format: Any = None) -> Any:
    """This question and the next never get to the dispatcher."""
    return x.movedim(1, -1).is_contiguous() if _to_channels_last(x, memory_format) else NotImplemented


@channels_last.patches("torch.Tensor.contiguous")
def contiguous(original: Any, x: Tensor, *, memory_format: Any = None) -> Any:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if _to_channels_last(x, memory_format) else NotImplemented


def _bias_case(values: Values) -> None:
    torch.vmap(lambda bias: F.linear(values(3, 2, 4), values(4, 4), bias).view(-1), in_dims=1)(values(4, 2))


strided_bias = Rule("strided_bias", _bias_case)


@strided_bias.redirects("linear", when=lambda x, weight, bias: bias is not None and not bias.is_contiguous())
def linear_with_strided_bias(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return F.linear(x, weight, bias.contiguous()) if batched(bias) else NotImplemented


def _autocast_case(values: Values) -> None:
    with torch.autocast(values(1).device.type, dtype=torch.bfloat16):
        try_vmap(lambda x: F.linear(x, values(2, 3), values(2)), values(2, 4, 3))


autocast = Rule("autocast_linear", _autocast_case)


@autocast.redirects("linear", when=lambda *args: dispatch.any_autocast() and batched(*args))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """vmap adds the bias by itself, after autocast has had its turn."""
    if bias is None or not torch.is_autocast_enabled(x.device.type) or bias.dtype == torch.float64:
        return NotImplemented
    dtype = torch.get_autocast_dtype(x.device.type)
    return (
        NotImplemented if bias.dtype == dtype or not bias.is_floating_point() else F.linear(x, weight, bias.to(dtype))
    )
