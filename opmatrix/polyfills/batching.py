"""Running an operator on a whole batch, with the results and the errors that a loop would give.

NOTE [A batching rule keeps the operator's checks]

Folding the batch into a dimension that the kernel already has changes the shapes that the kernel checks, so it could
accept a call that it refuses for one sample. Three things prevent that:

- On every call, the operator also runs on the first sample, which costs one step of the loop. Shapes, dtypes and
  options are the same in all samples, so it raises any error about them. Its results show the layout to return.
- Values differ between samples. A rule hands a bad one to the kernel as a bad one: see `offset_indices`.
- If the batched call raises, the operator runs on each sample in turn, so that the error is the one that a loop gives.
  If no sample raises, the call is left to torch.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.internals.dispatch import Overload
from opmatrix.internals.tensors import tensors_in, with_tensors
from opmatrix.polyfills.calls import HALF, batch_levels, batched

Value = TypeVar("Value")


def as_tuple(results: Any) -> tuple[Any, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def widened(value: Value) -> Value:
    """With half precision as float32, in which kernels compute too."""
    return with_tensors(value, lambda x: x.float() if x.dtype in HALF else x)  # type: ignore[no-any-return]


def with_levels(x: Tensor, levels: Iterable[int]) -> Tensor:
    """The same numbers, in a tensor that these levels of vmap map over."""
    missing = set(levels) - batch_levels(x)
    return torch.where(dispatch.batched_true(missing, x.device), x, x) if missing else x


def with_batch_of(x: Tensor, *others: Any) -> Tensor:
    """Several of torch's batching rules are right only if this argument is batched whenever another is."""
    return with_levels(x, batch_levels(others))


def run_on_sample(
    overload: Overload, args: Sequence[Any], kwargs: Mapping[str, Any], position: Mapping[int, int] = {}
) -> Any:
    """Run the operator outside the transforms, on the first sample or on the one at this position of each level."""

    def sample(tensor: Tensor, copy: bool = False) -> Tensor:
        whole, dims = dispatch.unwrap(tensor)
        for level, dim in dims.items():
            whole = whole.select(dim, position.get(level, 0))
        return whole.clone() if copy else whole

    # A subclass, such as the fake tensors of torch.compile, needs its dispatch mode.
    ordinary = all(type(dispatch.unwrap(x)[0]) in (Tensor, torch.nn.Parameter) for x in tensors_in((args, kwargs)))
    with dispatch.outside_transforms(hidden=ordinary):
        pairs = zip(args, overload.written, strict=True)
        inputs = [with_tensors(arg, partial(sample, copy=is_written)) for arg, is_written in pairs]
        return overload.operator(*inputs, **with_tensors(kwargs, sample))


def run_like_loop(compute: Callable[[], Any], overload: Overload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Check the call, compute its results, and lay them out as the operator does. See the note above."""
    sizes = dispatch.vmap_sizes()
    if 0 in sizes.values():
        return NotImplemented
    expected = run_on_sample(overload, args, kwargs)
    try:
        results = compute()
        if results is NotImplemented:
            return NotImplemented
        laid_out = tuple(map(_laid_out_like, as_tuple(results), as_tuple(expected)))
        return laid_out[0] if isinstance(expected, Tensor) else laid_out
    except (RuntimeError, IndexError, ValueError):
        pass
    levels = sorted(batch_levels(args, kwargs))
    for position in product(*(range(sizes[level]) for level in levels)):
        run_on_sample(overload, args, kwargs, dict(zip(levels, position, strict=True)))
    return NotImplemented


def _laid_out_like(tensor: Tensor | None, sample: Tensor | None) -> Tensor | None:
    """Code that calls `view` on a result depends on its strides."""
    if tensor is None or sample is None:
        return None
    tensor = tensor if tensor.shape == sample.shape else tensor.reshape(sample.shape)
    tensor = tensor if tensor.dtype == sample.dtype else tensor.to(sample.dtype)
    if sample.is_contiguous():
        return tensor.contiguous()
    order = sorted(range(sample.dim()), key=lambda dim: -sample.stride()[dim])
    return tensor.permute(order).contiguous().movedim(tuple(range(sample.dim())), tuple(order))


def run_rewritten(
    function: Callable[..., Any],
    overload: Overload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    checked_with: Mapping[str, Any],
    exact: bool,
) -> Any:
    def compute() -> Any:
        if exact:
            return function(*args, **kwargs)
        pairs = zip(args, overload.written, strict=True)
        with dispatch.without_autocast():
            return function(*(arg if is_written else widened(arg) for arg, is_written in pairs), **widened(kwargs))

    checked = [checked_with.get(name, arg) for name, arg in zip(overload.names, args, strict=True)]
    return run_like_loop(compute, overload, checked, kwargs)


def run_decomposed(overload: Overload, *args: Any, **kwargs: Any) -> Any:
    """What the composite cannot do on a batch, such as a write in place, is left to torch."""
    if not batched(args, kwargs):
        return overload.run_composite(*args, **kwargs)
    return run_like_loop(partial(overload.run_composite, *args, **kwargs), overload, args, kwargs)


def run_fold(
    function: Callable[..., Any], overload: Overload, args: tuple[Any, ...], kwargs: dict[str, Any], table: bool
) -> Any:
    vmap = dispatch.innermost_vmap()
    level, size = vmap.level(), vmap.batch_size()
    if size == 0:
        return NotImplemented
    device = next((tensor.device for tensor in tensors_in(args) if not tensor.is_cpu), None)

    def batch_first(tensor: Tensor) -> Tensor:
        inner, dim = dispatch.remove_batch(tensor, level)
        if device and tensor.dim() == 0:  # a 0-d tensor on the CPU mixes with any device, but a batch of them does not
            inner = inner.to(device)
        return inner.expand(size, *inner.shape) if dim is None else inner.movedim(dim, 0)

    kept = 1 if table and level not in batch_levels(args[0]) else 0
    with vmap.lower():
        others, kwargs = with_tensors((args[kept:], kwargs), batch_first)
        results = function(overload.operator, *args[:kept], *others, **kwargs)
    return with_tensors(results, lambda tensor: dispatch.add_batch(tensor, level))


def run_checked_fold(
    function: Callable[..., Any], overload: Overload, args: tuple[Any, ...], kwargs: dict[str, Any], table: bool
) -> Any:
    return run_like_loop(lambda: run_fold(function, overload, args, kwargs, table), overload, args, kwargs)


def fold(operator: Any, *args: Any) -> Any:
    """The batching rule of an operator whose tensors all have a batch of their own in front."""
    sizes = tensors_in(args)[0].shape[:2]
    return with_tensors(operator(*with_tensors(args, lambda x: x.flatten(0, 1))), lambda y: y.unflatten(0, sizes))


def with_rank(x: Tensor, rank: int) -> Tensor:
    """For a batching rule: dimensions of size 1 after the batch, so that samples broadcast as they would alone."""
    return x if x.dim() == rank else x.reshape(len(x), *[1] * (rank - x.dim()), *x.shape[1:])


def offset_indices(indices: Tensor, size: int, from_the_end: bool) -> Tensor:
    """For a batching rule: each sample's indices into its own `size` items, as indices into the items of all samples.

    An index that is out of range for its sample becomes one that is out of range for the batch, so that the kernel
    refuses it and never reads another sample's data. `from_the_end` says whether the operator takes negative indices.
    """
    indices = indices.long()
    if from_the_end:
        indices = torch.where(indices < 0, indices + size, indices)
    starts = with_rank(torch.arange(len(indices), device=indices.device) * size, indices.dim())
    return torch.where((indices >= 0) & (indices < size), indices + starts, len(indices) * size)
