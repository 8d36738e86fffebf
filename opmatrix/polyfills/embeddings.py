"""`embedding_bag`, and the `max_norm` of embeddings."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.polyfills.batching import offset_indices
from opmatrix.polyfills.calls import (
    batch_levels,
    batched,
    batched_innermost,
    called_from,
    differentiated,
    forward_mode,
    known_to_hold,
    needs_gradient,
    second_order,
)
from opmatrix.polyfills.rule import Rule, Values, try_jvp, try_vmap

_SUM, _MEAN, _MAX = range(3)


def _case(values: Values) -> None:
    try_jvp(lambda weight: F.embedding_bag((values(2, 2) * 3).long(), weight), values(3, 2))


embedding_bag = Rule(
    "embedding_bag", "embedding_bag has no batching rule, no forward mode and no second derivative.", _case
)


def _maximum(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """The first of equal values takes the gradient, and an empty bag gives zeros."""
    values, shape = rows.detach(), (count, rows.size(1))
    largest = values.new_full(shape, -math.inf).scatter_reduce(0, bags, values, "amax")
    positions = torch.arange(len(rows), device=rows.device)[:, None]
    candidates = torch.where(values < largest.gather(0, bags), len(rows), positions)
    first = candidates.new_full(shape, len(rows)).scatter_reduce(0, bags, candidates, "amin")
    return F.pad(rows, (0, 0, 0, 1)).gather(0, first)


def _is_served(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> bool:
    """The rules give only the first result, and `F.embedding_bag` drops the others."""
    if indices.dim() != 1 or offsets.dim() != 1 or 0 in (indices.numel(), offsets.numel(), weight.numel()):
        return False
    # If the last offset does not close the indices, the CPU's result varies with the mode and the dtype.
    include_last_offset = options[4]
    if include_last_offset and offsets.is_cpu and not known_to_hold(lambda: offsets[-1] == len(indices), offsets):
        return False
    return called_from(F.embedding_bag) and not called_from(by_torchs_fallback)


def _can_fold(weight: Tensor, indices: Tensor, offsets: Tensor, scale_grad_by_freq: bool, *options: Any) -> bool:
    """In one large call, the samples' frequencies would add up. A sparse gradient cannot go back through a reshape."""
    if needs_gradient(weight) and (scale_grad_by_freq or (options[1] and batched(weight))):
        return False
    return _is_served(weight, indices, offsets, scale_grad_by_freq, *options)


@embedding_bag.batches("embedding_bag.padding_idx", when=_can_fold, table=True)
def bags_of_all_samples(operator: Any, tables: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> Any:
    scale_grad_by_freq, mode, sparse, sample_weights, include_last_offset, padding_idx = options
    (size, length), rows = indices.shape, tables.size(-2)
    if tables.dim() == 2:  # the samples share one table
        table, all_indices = tables, indices.long()
    else:
        table, all_indices = tables.flatten(0, 1), offset_indices(indices, rows, from_the_end=False)
    if padding_idx is not None:
        padding_idx %= rows
        all_indices = torch.where(indices == padding_idx, padding_idx, all_indices)
    # Each sample's offsets must start at 0 and stay within its indices. If not, the kernel gets a bad first offset.
    offsets = offsets.long()
    is_valid = (offsets[:, 0] == 0).all() & (offsets <= length).all() & (offsets.diff() >= 0).all()
    all_offsets = torch.where(is_valid, offsets + length * torch.arange(size, device=offsets.device)[:, None], 1)
    sample_weights = None if sample_weights is None else sample_weights.flatten()
    options = scale_grad_by_freq, mode, sparse, sample_weights, False, padding_idx
    bags = operator(table, all_indices.flatten(), all_offsets.flatten(), *options)[0].unflatten(0, offsets.shape)
    return bags[:, : offsets.size(1) - include_last_offset], None, None, None


def _derivative_fails(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> bool:
    scale_grad_by_freq, _, sparse, sample_weights = options[:4]
    if scale_grad_by_freq and needs_gradient(weight):
        return False  # torch's kernel scales by other counts than those of `embedding`
    # A batch of gradients cannot be sparse, nor can one that has a tangent. Any other sparse gradient is left to torch.
    is_batch_of_gradients = weight.requires_grad and batched(weight, indices, offsets, sample_weights)
    fails = is_batch_of_gradients or forward_mode(weight, sample_weights)
    fails = fails or (not sparse and second_order(weight, sample_weights))
    return fails and differentiated(weight, sample_weights) and _is_served(weight, indices, offsets, *options)


@embedding_bag.differentiates("embedding_bag.padding_idx", when=_derivative_fails)
def reduce_bags(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Any:
    count = len(offsets) - include_last_offset
    bags = torch.searchsorted(
        offsets.long().contiguous(), torch.arange(len(indices), device=indices.device), right=True
    )
    bags = bags - 1
    if padding_idx is not None:
        bags = torch.where(indices == padding_idx % len(weight), count, bags)  # a spare bag, which is dropped
    rows = torch.where((bags == count)[:, None], 0.0, F.embedding(indices, weight))  # a padding row can hold anything
    if sample_weights is not None:
        rows = rows * sample_weights[:, None]
    spread = bags[:, None].expand_as(rows)
    if mode == _MAX:
        result = _maximum(rows, spread, count + 1)
    else:
        result = rows.new_zeros(count + 1, rows.size(1)).scatter_add(0, spread, rows)
    if mode == _MEAN:
        result = result / bags.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags)).clamp_min(1)[:, None]
    return result[:count]


def _falls_back_to_another_level(*args: Any) -> bool:
    return batched_innermost(*args) and len(batch_levels(args)) > 1 and not called_from(by_torchs_fallback)


@embedding_bag.redirects("embedding_bag.padding_idx", when=_falls_back_to_another_level)
def by_torchs_fallback(*args: Any) -> Any:
    """The fallback stacks all four results of each sample, so the rules must not serve the calls that it makes."""
    return torch.ops.aten.embedding_bag.padding_idx(*args)


def _max_norm_case(values: Values) -> None:
    try_vmap(lambda weight: F.embedding((values(2) * 3).long(), weight.clone(), max_norm=0.5), values(2, 3, 2))


max_norm = Rule("embedding_max_norm", "The max_norm of an embedding falls back.", _max_norm_case)


@max_norm.batches("embedding_renorm_", when=lambda weight, *args: batched_innermost(weight))
def embedding_renorm_(operator: Any, tables: Tensor, indices: Tensor, limit: float, p: float) -> Tensor:
    table = tables.flatten(0, 1).clone()
    operator(table, offset_indices(indices, tables.size(1), from_the_end=True), limit, p)
    return tables.copy_(table.view(tables.shape))
