"""Questions about a call under transforms, by which a rule decides whether it is needed."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from opmatrix.internals import dispatch


def tensors_in(args: Any) -> Iterator[Tensor]:
    for arg in args:
        if isinstance(arg, Tensor):
            yield arg
        elif isinstance(arg, list | tuple):
            yield from tensors_in(arg)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """ATen's arguments and results nest only in lists and tuples."""
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value) if isinstance(value, Tensor) else value


def batched(*args: Any, **kwargs: Any) -> bool:
    """Whether some level of vmap maps over one of the arguments."""
    return any(dispatch.unwrap(tensor)[1] for tensor in tensors_in((*args, *kwargs.values())))


def batched_innermost(*args: Any, **kwargs: Any) -> bool:
    """Whether the innermost transform is a vmap over one of the arguments. A call gets to each level in turn."""
    level = dispatch.innermost_vmap_level()
    tensors = tensors_in((*args, *kwargs.values()))
    return level is not None and any(level in dispatch.unwrap(tensor)[1] for tensor in tensors)


def forward_mode(*args: Any, **kwargs: Any) -> bool:
    return dispatch.forward_levels() > 0


def reverse_order(*args: Any) -> int:
    """How many backward passes can go through the call. Ordinary autograd around the transforms counts once."""
    return dispatch.reverse_levels() + any(dispatch.unwrap(tensor)[0].requires_grad for tensor in tensors_in(args))


def order(*args: Any) -> int:
    return dispatch.forward_levels() + reverse_order(*args)


def differentiated(*args: Any, **kwargs: Any) -> bool:
    return order(*args) > 0


def second_order(*args: Any, **kwargs: Any) -> bool:
    return order(*args) > 1


def forward_or_second_order(*args: Any, **kwargs: Any) -> bool:
    return forward_mode() or second_order(*args)


def mixed_precision(*args: Any) -> bool:
    return len({tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()}) > 1


def called_from(function: Callable[..., Any]) -> bool:
    """For a fault in one of torch's Python functions, which programs may have imported by name."""
    frames = islice(traceback.walk_stack(inspect.currentframe()), 16)
    return any(frame.f_code is function.__code__ for frame, _ in frames)


def _readable(tensor: Tensor) -> Tensor | None:
    whole, _ = dispatch.unwrap(tensor)
    return whole if type(whole) is Tensor and not whole.is_meta else None


def values_in_batch(tensor: Tensor) -> list[Any]:
    """The elements of all samples, in no fixed order if it is batched. Empty for a tensor without values."""
    if (whole := _readable(tensor)) is None:
        return []
    with dispatch.outside_transforms(hidden=True):
        return whole.flatten().tolist()


def in_any_sample(condition: Tensor) -> bool:
    """Whether a condition holds anywhere in the whole batch. False for tensors without values, as under compile."""
    if (whole := _readable(condition)) is None:
        return False
    with dispatch.outside_transforms(hidden=True):
        return bool(torch.any(whole))
