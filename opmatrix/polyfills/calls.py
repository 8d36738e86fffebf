"""Questions about a call under transforms, by which a rule decides whether it is needed."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.internals.tensors import tensors_in, unwrapped

HALF = (torch.float16, torch.bfloat16)


def batch_levels(*args: Any) -> set[int]:
    """The levels of vmap that map over one of the arguments."""
    return {level for tensor in tensors_in(args) for level in dispatch.unwrap(tensor)[1]}


def batched(*args: Any, **kwargs: Any) -> bool:
    """Whether some level of vmap maps over one of the arguments."""
    return bool(batch_levels(*args, *kwargs.values()))


def batched_innermost(*args: Any, **kwargs: Any) -> bool:
    """Whether the innermost transform is a vmap over one of the arguments. A call gets to each level in turn."""
    level = dispatch.innermost_vmap_level()
    return level is not None and level in batch_levels(*args, *kwargs.values())


def batched_unevenly(*args: Any) -> bool:
    """Whether some level of vmap maps over one of the arguments, but not over all."""
    return len({frozenset(dispatch.unwrap(tensor)[1]) for tensor in tensors_in(args)}) > 1


def needs_gradient(*args: Any) -> bool:
    """Whether a backward pass can reach one of the arguments, in a transform or in ordinary autograd."""
    return torch.is_grad_enabled() and any(map(dispatch.requires_grad, tensors_in(args)))


def forward_mode(*args: Any, **kwargs: Any) -> bool:
    """Whether a tangent can go through the call, or through its backward."""
    if not dispatch.forward_levels():
        return False
    return any(map(dispatch.may_have_tangent, tensors_in((args, kwargs)))) or needs_gradient(args, kwargs)


def differentiated(*args: Any, **kwargs: Any) -> bool:
    return needs_gradient(args, kwargs) or forward_mode(args, kwargs)


def second_order(*args: Any, **kwargs: Any) -> bool:
    """Whether the call can be differentiated twice.

    Beside the open transforms, ordinary autograd around them counts once. So does a `vjp` that has returned, and whose
    backward is now running.
    """
    order, tensors = dispatch.forward_levels() + dispatch.reverse_levels(), tensors_in((args, kwargs))
    if order < 2 and torch.is_grad_enabled():
        order += any(unwrapped(tensor).requires_grad for tensor in tensors)
        order += any(tensor.requires_grad and dispatch.is_finished(tensor) for tensor in tensors)
    return order > 1 and differentiated(tensors)


def forward_or_second_order(*args: Any, **kwargs: Any) -> bool:
    return forward_mode(args, kwargs) or second_order(args, kwargs)


def forward_and_second_order(*args: Any, **kwargs: Any) -> bool:
    return forward_mode(args, kwargs) and second_order(args, kwargs)


def mixed_precision(*args: Any) -> bool:
    """Whether half precision meets float32, as for an activation under autocast and a layer's weights."""
    dtypes = {tensor.dtype for tensor in tensors_in(args)}
    return torch.float32 in dtypes and not dtypes.isdisjoint(HALF)


def called_from(function: Callable[..., Any]) -> bool:
    """For a fault in one of torch's Python functions, which programs may have imported by name."""
    return any(frame.f_code is function.__code__ for frame, _ in traceback.walk_stack(inspect.currentframe()))


def values_in_batch(tensor: Tensor) -> list[Any]:
    """The elements of all samples, in no fixed order if it is batched. Empty for a tensor without values.

    Reading waits for the device, and is an error while a CUDA graph is captured. Use it only for a tensor on the CPU,
    or for one that the operator itself reads.
    """
    whole, _ = dispatch.unwrap(tensor)
    if type(whole) is not Tensor or whole.is_meta:
        return []
    with dispatch.outside_transforms(hidden=True):
        return whole.flatten().tolist()


def known_to_hold(condition: Callable[[], Tensor], like: Tensor) -> bool:
    """Whether a condition holds in every element of every sample.

    It is computed only where `like` can be read for free. On an accelerator, and while compiling, the answer is False.
    """
    if not like.is_cpu or type(dispatch.unwrap(like)[0]) not in (Tensor, torch.nn.Parameter):
        return False
    with dispatch.without_derivatives():
        values = values_in_batch(condition().all())
    return bool(values) and all(values)
