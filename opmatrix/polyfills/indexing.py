"""Reading and writing by index or mask."""

from typing import Any

import torch
from torch import Tensor
from torch.func import grad

from opmatrix.polyfills.batching import offset_indices
from opmatrix.polyfills.calls import (
    batch_levels,
    batched,
    batched_innermost,
    differentiated,
    known_to_hold,
    values_in_batch,
)
from opmatrix.polyfills.rule import Rule, Values, expect_equal, try_jvp, try_vmap, try_vmap_grad

take_and_put = Rule(
    "take_and_put",
    "take and put have no batching rule.",
    lambda values: try_vmap(lambda x: x.take(values(2).long()), values(2, 3)),
)


@take_and_put.batches("take", when=lambda x, index: not batched_innermost(x), table=True)
def take_from_shared(operator: Any, x: Tensor, index: Tensor) -> Any:
    return operator(x, index)


@take_and_put.batches("take", "put")
def by_flat_index(operator: Any, x: Tensor, index: Tensor, *rest: Any) -> Any:
    return operator(x, offset_indices(index, x[0].numel(), from_the_end=True), *rest)


def _fits(value: Tensor, dtype: torch.dtype) -> bool:
    """The kernels refuse a value that is too large for the tensor that it fills."""
    if torch.promote_types(value.dtype, dtype) == dtype:
        return True
    is_real = dtype.is_floating_point and value.is_floating_point()
    return is_real and known_to_hold(lambda: (value.abs() <= torch.finfo(dtype).max) | ~value.isfinite(), value)


def _fill_case(values: Values) -> None:
    try_vmap(lambda value: values(3).index_fill(0, values(1).long(), value), values(2))


index_fill = Rule("index_fill", "index_fill is wrong when only its value is batched.", _fill_case)


@index_fill.differentiates("index_fill.int_Tensor", when=lambda x, dim, index, value: differentiated(value))
@index_fill.rewrites("index_fill.int_Tensor", exact=True)
@index_fill.rewrites("index_fill.int_Scalar", when=lambda x, dim, index, value: batched(index), exact=True)
def fill_by_index(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    x, index = torch.atleast_1d(x), index.flatten().long()
    size = x.size(dim)
    # scatter refuses an index that is out of range.
    chosen = x.new_zeros(size, dtype=torch.bool).scatter(0, torch.where(index < 0, index + size, index), True)
    chosen = chosen.reshape([size if other == dim % x.dim() else 1 for other in range(x.dim())])
    return fill_by_mask(x, chosen, value) if isinstance(value, Tensor) else x.masked_fill(chosen, value)


def _masked_fill_case(values: Values) -> None:
    try_vmap(lambda value: values(3).masked_fill(values(3) > 0.5, value), values(2))


masked_fill = Rule("masked_fill", "masked_fill with a tensor for its value falls back.", _masked_fill_case)


@masked_fill.rewrites("masked_fill.Tensor", exact=True)
def fill_by_mask(x: Tensor, mask: Tensor, value: Tensor) -> Any:
    return torch.where(mask, value.to(x), x) if _fits(value, x.dtype) else NotImplemented


def _masked_scatter_case(values: Values) -> None:
    try_vmap(lambda x: x.masked_scatter(values(3) > 0.5, values(3)), values(2, 3))


masked_scatter = Rule("masked_scatter", "masked_scatter has no batching rule.", _masked_scatter_case)


@masked_scatter.differentiates("masked_scatter", when=differentiated)
@masked_scatter.rewrites("masked_scatter", exact=True)
def scatter_by_mask(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if source.numel() == 0:
        return NotImplemented
    x, source = x.resolve_conj(), source.resolve_conj()  # forward mode cannot take a view of a conjugate view
    x, mask = torch.broadcast_tensors(x, mask)
    positions = (mask.flatten().cumsum(0) - 1).clamp_min(0)  # gather refuses them if the source is too short
    return torch.where(mask, source.flatten().gather(0, positions).reshape(x.shape), x)


def _select_case(values: Values) -> None:
    try_vmap(lambda x: x.index_select(-1, values().long()), values(2, 3, 3))


index_select = Rule("index_select", "index_select with a 0-d index is wrong under vmap.", _select_case)


@index_select.redirects("index_select", when=lambda x, dim, index: index.dim() == 0 and batched(x, index))
def select_by_scalar(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.index_select(dim, index[None])


def _assignment_case(values: Values) -> None:
    def assign(x: Tensor, index: Tensor) -> Tensor:
        return x.clone().index_put_((index,), x[:2] + 1)

    x, indices = values(2, 2, 4), torch.arange(4).view(2, 2)
    expected = torch.stack(
        [torch.stack([assign(row, at) for row in rows]) for rows, at in zip(x, indices, strict=True)]
    )
    expect_equal(torch.vmap(torch.vmap(assign, (0, None)))(x, indices), expected)


index_put = Rule(
    "index_put", "`x[index] = value` with a batched index is wrong under two levels of vmap.", _assignment_case
)


def _misplaces_the_batch(x: Tensor, indices: list[Tensor | None], value: Tensor, accumulate: bool) -> bool:
    levels = batch_levels(x)
    is_involved = len(levels) > 1 or any(index is None for index in indices)
    return is_involved and batched(indices) and batch_levels(indices, value) <= levels


@index_put.redirects("index_put_", when=_misplaces_the_batch)
def assign_through_a_copy(x: Tensor, indices: list[Tensor | None], value: Tensor, accumulate: bool) -> Tensor:
    return x.copy_(torch.ops.aten.index_put(x, indices, value, accumulate))


def _select_scatter_case(values: Values) -> None:
    def total(source: Tensor) -> Tensor:
        return torch.sum(torch.vmap(lambda x: x.select_scatter(source, 0, 1))(values(2, 3, 2)) * values(2, 3, 2))

    expect_equal(grad(total)(values(2)), values(2, 3, 2)[:, 1].sum(0))


select_scatter = Rule("select_scatter", "The gradient of a batched select_scatter is wrong.", _select_scatter_case)


@select_scatter.batches("select_scatter")
def write_one_slice(operator: Any, x: Tensor, source: Tensor, dim: int, index: int) -> Any:
    return operator(x.contiguous(), source, dim % (x.dim() - 1) + 1, index)


unfold = Rule(
    "unfold",
    "The backward of unfold has no batching rule.",
    lambda values: try_vmap_grad(lambda x: x.unfold(0, 2, 1), values(2, 3)),
)


@unfold.batches("unfold_backward", checked=False)
def unfold_backward(operator: Any, upstream: Tensor, sizes: list[int], dim: int, size: int, step: int) -> Any:
    if not sizes:
        return upstream.sum(1) if upstream.dim() > 1 else upstream
    return operator(upstream, [len(upstream), *sizes], dim % len(sizes) + 1, size, step)


def _repeat_case(values: Values) -> None:
    try_vmap(lambda repeats: torch.repeat_interleave(repeats), values(2, 3).long() + 1)


repeat_interleave = Rule(
    "repeat_interleave", "repeat_interleave falls back when its repeats are batched.", _repeat_case
)
repeat_interleave.decomposes("repeat_interleave.self_Tensor", when=lambda x, repeats, *_, **__: batched(repeats))


@repeat_interleave.batches("repeat_interleave.Tensor")
def repeated_positions(operator: Any, repeats: Tensor, output_size: int | None) -> Any:
    """Like the fallback, it needs results of one length. Without `output_size`, the kernel reads the repeats too."""
    totals = repeats.sum(1, keepdim=True)
    length = max(values_in_batch(totals), default=None) if output_size is None else output_size
    if length is None:
        return NotImplemented
    # The kernel refuses a negative repeat, which here stands for a sample of another length.
    positions = operator(torch.where(totals == length, repeats, -1).flatten(), output_size=len(repeats) * length)
    return positions.reshape(len(repeats), length) % max(repeats.size(1), 1)


def _split_case(values: Values) -> None:
    try_jvp(lambda x: x.tensor_split(torch.tensor([1])), values(3))


split_points = Rule("split_points", "tensor_split and narrow raise when a tensor says where to cut.", _split_case)


@split_points.redirects("tensor_split.tensor_indices_or_sections", when=lambda x, points, dim: not batched(points))
def split_at_numbers(x: Tensor, points: Tensor, dim: int) -> Any:
    if points.dtype != torch.long or not points.is_cpu or points.dim() > 1 or not (numbers := values_in_batch(points)):
        return NotImplemented
    return list(x.tensor_split(numbers if points.dim() else numbers[0], dim))


@split_points.redirects("narrow.Tensor", when=lambda x, dim, start, length: batched(x) and not batched(start))
def narrow_at_number(x: Tensor, dim: int, start: Tensor, length: int) -> Any:
    if start.dtype not in (torch.int32, torch.int64) or start.dim() or not (numbers := values_in_batch(start)):
        return NotImplemented
    return x.narrow(dim, numbers[0], length)
