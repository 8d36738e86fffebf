"""Memory layouts, and autocast."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import batched, map_tensors
from opmatrix.polyfills.cases import Values, try_vmap
from opmatrix.polyfills.plain import plain_layouts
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
for _name in (*_CASTS, "empty_like", "zeros_like"):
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
        try_vmap(lambda bias: F.conv1d(values(1, 1, 3), values(1, 1, 2), bias), values(2, 1))


autocast = Rule("autocast", _autocast_case)


def in_result_dtype(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """vmap turns these operators into others, which autocast treats differently."""
    dtype = plain_layouts(operator, args, kwargs)[0].dtype
    with dispatch.without_autocast():
        return operator(*map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, args), **kwargs)


def _batched_under_autocast(*args: Any, **kwargs: Any) -> bool:
    return dispatch.any_autocast() and batched(*args) and 0 not in dispatch.vmap_sizes().values()


_CONVOLUTIONS = "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"
for _name in ("linear", *_CONVOLUTIONS, "addmm", "addbmm", "baddbmm", "dot", "inner", "mv", "prelu", "cdist"):
    if _overload := dispatch.overload_named(_name):
        autocast.redirects(_name, when=_batched_under_autocast)(partial(in_result_dtype, _overload.operator))
