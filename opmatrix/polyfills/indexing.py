"""Reading and writing by index or mask."""

from typing import Any

import torch
from torch import Tensor
from torch.func import grad

from opmatrix.polyfills.calls import batched, differentiated, in_any_sample, values_in_batch
from opmatrix.polyfills.cases import Values, expect_equal, try_jvp, try_vmap, try_vmap_grad
from opmatrix.polyfills.rule import Rule


def _from_the_start(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index).flatten().long()


def _out_of_range(index: Tensor, size: int) -> bool:
    """The operator raises an IndexError, where `gather` and `scatter` raise another."""
    return in_any_sample((index < -size) | (index >= size))


take_and_put = Rule("take_and_put", lambda values: try_vmap(lambda x: x.take(values(2).long()), values(2, 3)))


@take_and_put.replaces("take", when=batched)
def take(x: Tensor, index: Tensor) -> Any:
    if _out_of_range(index, x.numel()):
        return NotImplemented
    return x.flatten().gather(0, _from_the_start(index, x.numel()))


@take_and_put.replaces("put", when=batched)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Any:
    if _out_of_range(index, x.numel()):
        return NotImplemented
    write = torch.scatter_add if accumulate else torch.scatter
    return write(x.flatten(), 0, _from_the_start(index, x.numel()), source.flatten())


def _fill_case(values: Values) -> None:
    try_vmap(lambda value: values(3).index_fill(0, values(1).long(), value), values(2))


index_fill = Rule("index_fill", _fill_case)


@index_fill.replaces("index_fill.int_Tensor", when=lambda *args: batched(*args) or differentiated(*args))
@index_fill.replaces("index_fill.int_Scalar", when=lambda x, dim, index, value: batched(index))
def fill_by_index(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    x = torch.atleast_1d(x)
    size = x.size(dim)
    if _out_of_range(index, size):
        return NotImplemented
    chosen = torch.zeros(size, dtype=torch.bool, device=x.device).scatter(0, _from_the_start(index, size), True)
    chosen = chosen.reshape([size if other == dim % x.dim() else 1 for other in range(x.dim())])
    return torch.where(chosen, value.to(x), x) if isinstance(value, Tensor) else x.masked_fill(chosen, value)


def _masked_fill_case(values: Values) -> None:
    try_vmap(lambda value: values(3).masked_fill(values(3) > 0.5, value), values(2))


masked_fill = Rule("masked_fill", _masked_fill_case)


@masked_fill.replaces("masked_fill.Tensor", when=batched)
def fill_by_mask(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    return torch.where(mask, value.to(x), x)


def _masked_scatter_case(values: Values) -> None:
    try_vmap(lambda x: x.masked_scatter(values(3) > 0.5, values(3)), values(2, 3))


masked_scatter = Rule("masked_scatter", _masked_scatter_case)


@masked_scatter.replaces("masked_scatter", when=lambda *args: batched(*args) or differentiated(*args))
def scatter_by_mask(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    taken = mask.flatten().cumsum(0)
    if 0 in (x.numel(), source.numel()) or in_any_sample(taken[-1] > source.numel()):
        return NotImplemented
    return torch.where(mask, source.flatten().gather(0, (taken - 1).clamp_min(0)).reshape(x.shape), x)


def _select_case(values: Values) -> None:
    try_vmap(lambda x: x.index_select(-1, values().long()), values(2, 3, 3))


index_select = Rule("index_select", _select_case)


@index_select.redirects("index_select", when=lambda x, dim, index: index.dim() == 0 and batched(x, index))
def select_by_scalar(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return x.index_select(dim, index[None])


def _select_scatter_case(values: Values) -> None:
    def total(source: Tensor) -> Tensor:
        return torch.sum(torch.vmap(lambda x: x.select_scatter(source, 0, 1))(values(2, 3, 2)) * values(2, 3, 2))

    expect_equal(grad(total)(values(2)), values(2, 3, 2)[:, 1].sum(0))


select_scatter = Rule("select_scatter", _select_scatter_case)


@select_scatter.replaces("select_scatter", when=batched)
def write_one_slice(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    index %= x.size(dim)
    after = x.narrow(dim, index + 1, x.size(dim) - index - 1)
    return torch.cat([x.narrow(dim, 0, index), source.to(x.dtype).unsqueeze(dim), after], dim)


unfold = Rule("unfold", lambda values: try_vmap_grad(lambda x: x.unfold(0, 2, 1), values(2, 3)))


@unfold.batches("unfold_backward")
def unfold_backward(operator: Any, upstream: Tensor, sizes: list[int], dim: int, size: int, step: int) -> Any:
    if not sizes:
        return upstream.sum(1) if upstream.dim() > 1 else upstream
    return operator(upstream, [len(upstream), *sizes], dim % len(sizes) + 1, size, step)


def _repeat_case(values: Values) -> None:
    try_vmap(lambda repeats: torch.repeat_interleave(repeats), values(2, 3).long() + 1)


repeat_interleave = Rule("repeat_interleave", _repeat_case)
repeat_interleave.decomposes("repeat_interleave.self_Tensor", when=lambda x, repeats, *_, **__: batched(repeats))


@repeat_interleave.batches("repeat_interleave.Tensor")
def repeated_positions(operator: Any, repeats: Tensor, output_size: int | None) -> Any:
    """Like the fallback, it needs results of one length."""
    lengths = set(values_in_batch(repeats.sum(1)))
    if len(lengths) != 1 or output_size not in (None, *lengths) or in_any_sample(repeats < 0):
        return NotImplemented
    positions = operator(repeats.flatten(), output_size=len(repeats) * max(lengths))
    return positions.reshape(len(repeats), max(lengths)) % max(repeats.size(1), 1)


def _split_case(values: Values) -> None:
    try_jvp(lambda x: x.tensor_split(torch.tensor([1])), values(3))


split_points = Rule("split_points", _split_case)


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
