"""Counting and searching."""

import math
from typing import Any

import torch
from torch import Tensor

from opmatrix.polyfills.calls import batched, known_to_hold, values_in_batch
from opmatrix.polyfills.rule import Rule, Values, try_vmap


def _bincount_case(values: Values) -> None:
    try_vmap(lambda x: x.bincount(minlength=3), (values(2, 4) * 3).long())


bincount = Rule("bincount", "bincount has no batching rule.", _bincount_case)


@bincount.batches("bincount")
def count_bins(operator: Any, x: Tensor, weights: Tensor | None, minlength: int) -> Any:
    """Like the fallback, it needs results of one length, as a large enough `minlength` gives.

    The kernel reads the largest value too.
    """
    x = x.long()
    lengths = {max(top + 1, minlength) for top in values_in_batch(x.amax(1))} if x.numel() else {minlength}
    if len(lengths) != 1:
        return NotImplemented
    size, length = len(x), lengths.pop()
    bins = torch.where(x < 0, x, x + length * torch.arange(size, device=x.device)[:, None])  # a negative one is refused
    return operator(bins.flatten(), None if weights is None else weights.flatten(), size * length).view(size, length)


histc = Rule("histc", "histc has no batching rule.", lambda values: try_vmap(lambda x: x.histc(3), values(2, 4)))


def _bins_are_known(x: Tensor, *options: Any) -> bool:
    """The rule repeats the arithmetic by which the CPU's kernel finds a value's bin."""
    return x.is_cpu and x.dtype in (torch.float32, torch.float64) and batched(x)


@histc.rewrites("histc", when=_bins_are_known)
def count_in_range(x: Tensor, bins: int, low: Any, high: Any) -> Any:
    if x.numel() == 0:
        return x.new_zeros(bins)
    x = x.detach().flatten()
    if low == high:
        low, high = x.amin(), x.amax()
        low, high = low - (low == high).to(x.dtype), high + (low == high).to(x.dtype)
    else:
        low, high = torch.tensor([low, high], dtype=x.dtype)
    if not known_to_hold(lambda: (high > low) & ((high - low) * bins).isfinite(), x):
        return NotImplemented
    inside = (x >= low) & (x <= high)
    index = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return x.new_zeros(bins).scatter_add(0, index, inside.to(x.dtype))


isin = Rule(
    "isin",
    "isin falls back when its test elements are batched.",
    lambda values: try_vmap(lambda x: torch.isin(x, x[:1]), values(2, 3)),
)


@isin.rewrites("isin.Tensor_Tensor", exact=True)
def is_among(elements: Tensor, tests: Tensor, assume_unique: bool, invert: bool) -> Any:
    if tests.numel() == 0:
        return torch.full_like(elements, invert, dtype=torch.bool)
    dtype = torch.result_type(elements, tests)
    elements, tests = elements.detach().flatten().to(dtype), tests.detach().flatten().to(dtype)
    ordered = tests.sort().values
    searchable = ordered.nan_to_num(math.inf, math.inf, -math.inf) if dtype.is_floating_point else ordered
    nearest = torch.searchsorted(searchable.contiguous(), elements.contiguous()).clamp_max(len(ordered) - 1)
    return (ordered.gather(0, nearest) == elements) != invert


searchsorted = Rule(
    "searchsorted",
    "searchsorted falls back when it looks for a number.",
    lambda values: try_vmap(lambda x: torch.searchsorted(x, 0.5), values(2, 3).cumsum(1)),
)


@searchsorted.rewrites("searchsorted.Scalar", exact=True)
def search_for_number(sequence: Tensor, number: Any, **options: Any) -> Tensor:
    value = torch.tensor([number], dtype=torch.result_type(sequence, number), device=sequence.device)
    return torch.searchsorted(sequence, value, **options)
