"""Counting and searching."""

from typing import Any

import torch
from torch import Tensor

from opmatrix.polyfills.calls import batched, in_any_sample, values_in_batch
from opmatrix.polyfills.cases import Values, try_vmap
from opmatrix.polyfills.rule import Rule


def _bincount_case(values: Values) -> None:
    try_vmap(lambda x: x.bincount(minlength=3), (values(2, 4) * 3).long())


bincount = Rule("bincount", _bincount_case)


@bincount.batches("bincount")
def count_bins(operator: Any, x: Tensor, weights: Tensor | None, minlength: int) -> Any:
    """Like the fallback, it needs results of one length, as a large enough `minlength` gives."""
    x = x.long()
    lengths = {max(top + 1, minlength) for top in values_in_batch(x.amax(1))} if x.numel() else {minlength}
    if len(lengths) != 1 or in_any_sample(x < 0):
        return NotImplemented
    size, length = len(x), lengths.pop()
    bins = x + length * torch.arange(size, device=x.device)[:, None]
    return operator(bins.flatten(), None if weights is None else weights.flatten(), size * length).view(size, length)


histc = Rule("histc", lambda values: try_vmap(lambda x: x.histc(3), values(2, 4)))


@histc.replaces("histc", when=batched)
def count_in_range(x: Tensor, bins: int, low: Any, high: Any) -> Any:
    if x.numel() == 0:
        return x.new_zeros(bins)
    if not x.is_floating_point():
        return NotImplemented
    x = x.detach().flatten()
    if low == high:
        low, high = x.amin(), x.amax()
        if in_any_sample(~(high - low).isfinite()):
            return NotImplemented
        low, high = low - (low == high).to(x.dtype), high + (low == high).to(x.dtype)
    else:
        low, high = torch.tensor([low, high], dtype=x.dtype, device=x.device)
    inside = (x >= low) & (x <= high)
    index = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return x.new_zeros(bins).scatter_add(0, index, inside.to(x.dtype))


isin = Rule("isin", lambda values: try_vmap(lambda x: torch.isin(x, x[:1]), values(2, 3)))


@isin.replaces("isin.Tensor_Tensor", when=batched)
def is_among(elements: Tensor, tests: Tensor, assume_unique: bool, invert: bool) -> Any:
    if tests.numel() == 0:
        return torch.full_like(elements, invert, dtype=torch.bool)
    dtype = torch.result_type(elements, tests)
    elements, tests = elements.detach().flatten().to(dtype), tests.detach().flatten().to(dtype)
    if in_any_sample(tests != tests):  # a NaN would mislead the search
        return NotImplemented
    ordered = tests.sort().values
    nearest = torch.searchsorted(ordered.contiguous(), elements.contiguous()).clamp_max(len(ordered) - 1)
    return (ordered.gather(0, nearest) == elements) != invert


searchsorted = Rule(
    "searchsorted", lambda values: try_vmap(lambda x: torch.searchsorted(x, 0.5), values(2, 3).cumsum(1))
)


@searchsorted.replaces("searchsorted.Scalar", when=batched)
def search_for_number(sequence: Tensor, number: Any, **options: Any) -> Tensor:
    value = torch.tensor([number], dtype=torch.result_type(sequence, number), device=sequence.device)
    return torch.searchsorted(sequence, value, **options)
