"""`embedding_bag`, and the `max_norm` of embeddings."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.polyfills.calls import batched, batched_innermost, called_from, in_any_sample, order, reverse_order
from opmatrix.polyfills.cases import Values, try_jvp, try_vmap
from opmatrix.polyfills.rule import Rule

_SUM, _MEAN, _MAX = range(3)


def _case(values: Values) -> None:
    try_jvp(lambda weight: F.embedding_bag((values(2, 2) * 3).long(), weight), values(3, 2))


embedding_bag = Rule("embedding_bag", _case)


def _maximum(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """The first of equal values takes the gradient, and an empty bag gives zeros."""
    values, shape = rows.detach(), (count, rows.size(1))
    largest = values.new_full(shape, -math.inf).scatter_reduce(0, bags, values, "amax")
    positions = torch.arange(len(rows), device=rows.device)[:, None]
    candidates = torch.where(values < largest.gather(0, bags), len(rows), positions)
    first = candidates.new_full(shape, len(rows)).scatter_reduce(0, bags, candidates, "amin")
    return F.pad(rows, (0, 0, 0, 1)).gather(0, first)


def _cover(offsets: Tensor, length: int, include_last_offset: bool) -> bool:
    """Where the offsets do not cover the indices exactly, torch's result varies with the mode and the dtype."""
    faults = [offsets[0] != 0, offsets > length, offsets[1:] < offsets[:-1]]
    return not any(map(in_any_sample, faults + [offsets[-1] != length] * include_last_offset))


@embedding_bag.replaces("embedding_bag.padding_idx", when=lambda *args: called_from(F.embedding_bag))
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
    """`F.embedding_bag` drops all results but the first, so the others are left out."""
    if indices.dim() != 1 or 0 in (indices.numel(), offsets.numel(), weight.numel()):
        return NotImplemented
    if sparse and order(weight) == reverse_order(weight) == 1 and not batched(weight, indices, offsets, sample_weights):
        return NotImplemented  # only here can the gradient stay sparse
    if scale_grad_by_freq and reverse_order(weight):
        return NotImplemented  # torch's kernel scales by other counts than those of `embedding`
    if not _cover(offsets, len(indices), include_last_offset):
        # Called from here, or vmap's fallback would hand some of its samples back to this rule.
        options = (scale_grad_by_freq, mode, sparse, sample_weights, include_last_offset, padding_idx)
        return torch.embedding_bag(weight, indices, offsets, *options)[0], None, None, None
    count = len(offsets) - include_last_offset
    bags = torch.searchsorted(
        offsets.long().contiguous(), torch.arange(len(indices), device=indices.device), right=True
    )
    bags = bags - 1
    if padding_idx is not None:
        bags = torch.where(indices == padding_idx % len(weight), count, bags)  # a spare bag, which is dropped
    rows = F.embedding(indices, weight)
    if sample_weights is not None:
        rows = rows * sample_weights[:, None]
    spread = bags[:, None].expand_as(rows)
    if mode == _MAX:
        result = _maximum(rows, spread, count + 1)
    else:
        result = rows.new_zeros(count + 1, rows.size(1)).scatter_add(0, spread, rows)
    if mode == _MEAN:
        result = result / bags.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags)).clamp_min(1)[:, None]
    return result[:count], None, None, None


def _max_norm_case(values: Values) -> None:
    try_vmap(lambda weight: F.embedding((values(2) * 3).long(), weight.clone(), max_norm=0.5), values(2, 3, 2))


max_norm = Rule("embedding_max_norm", _max_norm_case)


@max_norm.redirects("embedding_renorm_", when=lambda weight, *args: batched_innermost(weight))
def embedding_renorm_(weight: Tensor, indices: Tensor, limit: float, p: float) -> Any:
    if weight.dim() != 2 or indices.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    indices = indices.flatten().long()
    indices = torch.where(indices < 0, indices + len(weight), indices)[:, None].expand(-1, weight.size(1))
    rows = weight.gather(0, indices)
    norms = torch.linalg.vector_norm(rows, p, 1, keepdim=True)
    return weight.copy_(weight.scatter(0, indices, torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)))
