"""The buffers of batch and instance norm, which the layers write to in training.

NOTE [Buffers that samples share]

In a loop, each sample updates the buffers in turn. Under vmap all samples reach the layer at once, and the sum of their
updates can still be computed, provided that nothing else uses the buffers in between. If the layer is called twice, a
loop would interleave the two calls of each sample. If the function reads a buffer, each sample would see another value.

So an update waits until the vmap returns, and is dropped if that raises. Until then the buffer has a class of its own,
which raises when the buffer is used. A use before the layer has run is seen by the watcher of the code patterns.
"""

import threading
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import grad

from opmatrix.internals import dispatch
from opmatrix.polyfills.batching import run_on_sample, widened
from opmatrix.polyfills.calls import batch_levels
from opmatrix.polyfills.patterns.fresh import QUESTIONS
from opmatrix.polyfills.patterns.runs import note_write, was_read
from opmatrix.polyfills.rule import Rule, Values

_USED_AGAIN = (
    "vmap: the samples share the running statistics of a batch norm or instance norm layer, and the function uses them "
    "beside the layer's update, as when the layer is called twice. Only a loop over the samples can give them their "
    "right values. Call the layer once, put it in eval mode, or set track_running_stats=False."
)


def _case(values: Values) -> None:
    layer = nn.BatchNorm1d(2)
    torch.vmap(grad(lambda x: layer(x).sum()))(values(2, 3, 2))


running_statistics = Rule(
    "running_statistics",
    "Batch and instance norm write to their buffers in training, which transforms refuse.",
    _case,
    family="norms",
)


class _Update(NamedTuple):
    level: int
    """The outermost level of vmap whose samples share the buffer."""
    write: Callable[[], None]
    classes: list[tuple[Tensor, type[Tensor]]]
    """The buffer and its wrappers, each with the class that it gets back."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.levels: list[int] = []
        """The levels of vmap that will write their updates when they return."""
        self.updates: list[_Update] = []


_thread = _Thread()


class _AwaitingUpdate(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_question = function.__name__ in QUESTIONS
        if _thread.updates and not is_question:
            raise RuntimeError(_USED_AGAIN)
        with dispatch.without_subclass_overrides():
            result = function(*args, **kwargs or {})
        if _thread.updates and isinstance(result, Tensor):
            raise RuntimeError(_USED_AGAIN)
        return result


@running_statistics.wraps(dispatch.FLAT_VMAP)
def vmap_then_write(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    level = dispatch.depth() + 1
    _thread.levels.append(level)
    try:
        result = original(*args, **kwargs)
    finally:
        _thread.levels.pop()
        due = [update for update in _thread.updates if update.level >= level]
        _thread.updates = [update for update in _thread.updates if update.level < level]
        for update in due:
            for tensor, original_class in update.classes:
                tensor.__class__ = original_class
    for update in due:
        update.write()
    return result


def _by_level(tensor: Tensor) -> Tensor:
    """A view from outside the transforms, with a dimension in front for each level of vmap, batched or not."""
    whole, dims = dispatch.unwrap(tensor)
    if isinstance(whole, _AwaitingUpdate):
        raise RuntimeError(_USED_AGAIN)
    levels = list(dispatch.vmap_sizes())
    with dispatch.outside_transforms(hidden=True):
        whole = whole.data  # as in torch, an update of the statistics is no in-place change to autograd
        for position, level in enumerate(levels):
            whole = whole.movedim(position + dims[level], position) if level in dims else whole.unsqueeze(position)
    return whole


def _sharing_levels(x: Tensor, buffer: Tensor) -> set[int]:
    return batch_levels(x) - batch_levels(buffer)


def _can_write(x: Tensor, buffer: Tensor) -> bool:
    """Not in a vmap that was entered before the block, or that is being compiled."""
    return _sharing_levels(x, buffer) <= set(_thread.levels)


def _update(buffer: Tensor, x: Tensor, new_value: Callable[[Tensor], Tensor]) -> None:
    """Write a function of the buffer's value, which has the form of `_by_level`, once the samples of `x` are done."""
    target, levels = _by_level(buffer), _sharing_levels(x, buffer)

    def write() -> None:
        note_write(buffer)
        with dispatch.outside_transforms():
            target.copy_(new_value(target))

    if not levels:
        write()
        return
    if was_read(buffer):
        raise RuntimeError(_USED_AGAIN)
    classes = [(layer, type(layer)) for layer in dispatch.layers_of(buffer)]
    _thread.updates.append(_Update(min(levels), write, classes))
    for layer, _ in classes:
        layer.__class__ = _AwaitingUpdate


def _moving_average(statistics: Tensor, momentum: float, old: Tensor) -> Tensor:
    """What `old = (1 - momentum) * old + momentum * statistic` leaves, over the samples that share `old`."""
    sizes = [size if old.size(dim) == 1 else 1 for dim, size in enumerate(statistics.shape[:-1])]
    ages = torch.arange(prod(sizes) - 1, -1, -1, dtype=statistics.dtype, device=statistics.device).view(*sizes, 1)
    shares = statistics * momentum * (1 - momentum) ** ages
    shared = [dim for dim, size in enumerate(sizes) if size > 1]
    return old * (1 - momentum) ** prod(sizes) + (shares.sum(shared, keepdim=True) if shared else shares)


def _cumulative_average(statistics: Tensor, batches_before: Tensor, old: Tensor) -> Tensor:
    """What a layer without a momentum leaves: the mean over all batches so far."""
    shared = [dim for dim in range(old.dim() - 1) if old.size(dim) < statistics.size(dim)]
    change = (statistics - old).sum(shared, keepdim=True) if shared else statistics - old
    return old + change / (batches_before[..., None] + prod(statistics.size(dim) for dim in shared))


def _statistics(x: Tensor, of_instances: bool) -> list[Tensor]:
    """The mean and the unbiased variance of each channel, in the form of `_by_level`."""
    with dispatch.without_derivatives():
        dims = [*range(2, x.dim())] if of_instances else [0, *range(2, x.dim())]
        variance, mean = torch.var_mean(widened(x), dims)
        return [_by_level(part.mean(0) if of_instances else part) for part in (mean, variance)]


def _shares_buffers(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *_: Any) -> bool:
    if not training or mean is None or variance is None or not _sharing_levels(x, mean):
        return False
    return _can_write(x, mean) and _can_write(x, variance)


@running_statistics.intercepts(
    "batch_norm", "native_batch_norm", "_native_batch_norm_legit", "instance_norm", when=_shares_buffers
)
def normalize_and_update(overload: dispatch.Overload, x: Tensor, *args: Any) -> Any:
    """torch's kernel normalizes without the buffers, whose update is computed apart."""
    if x.numel() == 0 or 0 in dispatch.vmap_sizes().values():
        return NotImplemented
    run_on_sample(overload, (x, *args), {})
    weight, bias, mean, variance, training, momentum, *options = args
    name = overload.operator.overloadpacket.__name__
    operator = torch.native_batch_norm if name == "_native_batch_norm_legit" else overload.operator
    result = operator(x, weight, bias, None, None, training, momentum, *options)
    for buffer, statistics in zip((mean, variance), _statistics(x, name == "instance_norm"), strict=True):
        _update(buffer, x, partial(_moving_average, statistics, momentum))
    return result


@running_statistics.patches(dispatch.BATCH_NORM_FORWARD)
def batch_norm_module(original: Callable[..., Tensor], module: Any, input: Tensor) -> Any:
    """The module counts its batches in place: once under vmap, and never under a transform that differentiates."""
    counter = module.num_batches_tracked
    if not (module.training and module.track_running_stats) or counter is None or not _can_write(input, counter):
        return NotImplemented
    dispatch.check_batch_norm_input(module, input)
    buffers, batches_before = (module.running_mean, module.running_var), _by_level(counter)
    if module.momentum is not None:
        output = F.batch_norm(input, *buffers, module.weight, module.bias, True, module.momentum, module.eps)
    else:
        output = F.batch_norm(input, None, None, module.weight, module.bias, True, 0.0, module.eps)
        for buffer, statistics in zip(buffers, _statistics(input, False), strict=True) if input.numel() else ():
            _update(buffer, input, partial(_cumulative_average, statistics, batches_before))
    batches = prod(dispatch.vmap_sizes()[level] for level in _sharing_levels(input, counter))
    _update(counter, input, lambda count: count + batches)
    return output
