"""Holding a rule to its operator: the same errors, shapes, dtypes and strides, with no checks in the rule.

The first time a rule meets a combination of shapes, dtypes and options, the operator itself runs on one sample,
outside the transforms. If it raises, that is the call's error. Otherwise the rule's results are laid out like its own.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import map_tensors, tensors_in

_MAX_REMEMBERED = 4096
_WRITTEN_TO = ("running_mean", "running_var")
_HALF = (torch.float16, torch.bfloat16)


class Layout(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    dim_order: tuple[int, ...] | None
    """By falling stride, or None for a contiguous tensor."""


class _Replacing(threading.local):
    """The operators whose rules are running. A rule that calls its own operator gets the original."""

    def __init__(self) -> None:
        self.operators: list[dispatch.Overload] = []


replacing = _Replacing()
_layouts: dict[Any, list[Layout]] = {}


def run_like_operator(
    function: Callable[..., Any],
    overload: dispatch.Overload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    quiet: Mapping[str, Any],
) -> Any:
    """Half precision and autocast are computed in float32. `quiet` holds arguments under which nothing is random."""
    if 0 in dispatch.vmap_sizes().values():
        return NotImplemented
    plain_args = tuple(quiet.get(name, arg) for name, arg in zip(overload.names, args, strict=True))
    layouts = iter(plain_layouts(overload.operator, plain_args, kwargs))
    replacing.operators.append(overload)
    try:
        with dispatch.without_autocast():
            named = zip(overload.names, args, strict=True)
            wide = [arg if name in _WRITTEN_TO else map_tensors(_widened, arg) for name, arg in named]
            result = function(*wide, **{name: _widened(arg) for name, arg in kwargs.items()})
            return map_tensors(lambda tensor: _laid_out(tensor, next(layouts)), result)
    finally:
        replacing.operators.pop()


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALF else value


def plain_layouts(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Layout]:
    tensors = list(tensors_in((*args, *kwargs.values())))
    # A subclass, such as compile's fake tensors, needs its dispatch mode and may have symbolic sizes.
    ordinary = all(type(dispatch.unwrap(tensor)[0]) in (Tensor, torch.nn.Parameter) for tensor in tensors)
    device = tensors[0].device.type
    autocast = dispatch.any_autocast() and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    key = (operator, autocast, _signature(args), _signature(tuple(kwargs.values()))) if ordinary else None
    if layouts := _layouts.get(key):
        return layouts
    with dispatch.outside_transforms(hidden=ordinary):
        keywords = {name: map_tensors(_first_sample, arg) for name, arg in kwargs.items()}
        layouts = [_layout(tensor) for tensor in tensors_in([operator(*map_tensors(_first_sample, args), **keywords)])]
    if ordinary:
        if len(_layouts) >= _MAX_REMEMBERED:
            _layouts.clear()
        _layouts[key] = layouts
    return layouts


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _first_sample(tensor: Tensor) -> Tensor:
    """A copy, since some operators write to their arguments."""
    whole, dims = dispatch.unwrap(tensor)
    for dim in dims.values():
        whole = whole.select(dim, 0)
    return whole.detach().clone()


def _layout(tensor: Tensor) -> Layout:
    if tensor.is_contiguous():
        return Layout(tensor.shape, tensor.dtype, None)
    return Layout(tensor.shape, tensor.dtype, tuple(sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])))


def _laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    """Code that calls `view` on a result depends on its strides."""
    tensor = tensor if tensor.shape == layout.shape else tensor.reshape(layout.shape)
    tensor = tensor if tensor.dtype == layout.dtype else tensor.to(layout.dtype)
    if layout.dim_order is None:
        return tensor.contiguous()
    dims = tuple(range(tensor.dim()))
    return tensor.permute(layout.dim_order).contiguous().movedim(dims, layout.dim_order)
