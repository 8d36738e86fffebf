"""Products, whose derivatives torch finds by dividing, with special cases for zeros."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.polyfills.batching import offset_indices
from opmatrix.polyfills.calls import differentiated, forward_mode, second_order
from opmatrix.polyfills.rule import Rule, Values, try_forward, try_forward_twice, try_jvp

_MAX_ZEROS = 4
"""A product with more zeros than this has no derivative up to this order but zero."""


def _cumprod_case(values: Values) -> None:
    try_forward_twice(lambda x: x.cumprod(0), F.pad(values(1), (0, 1)))


cumprod = Rule("cumprod", "Second derivatives of cumprod are wrong at a zero.", _cumprod_case)


def _finite(product: Tensor) -> Tensor:
    """A product that has overflowed, as the largest number. Times a zero factor it then gives zero, and not NaN."""
    return product.nan_to_num(torch.nan)


def _scan(x: Tensor, dim: int) -> Tensor:
    """A running product without a division: each round doubles the number of factors."""
    length, step = x.size(dim), 1
    while step < length:
        later = x.narrow(dim, step, length - step) * x.narrow(dim, 0, length - step)
        x, step = torch.cat([x.narrow(dim, 0, step), later], dim), step * 2
    return x


@cumprod.differentiates("cumprod", when=lambda x, dim, dtype: forward_mode(x) or second_order(x))
def running_product(x: Tensor, dim: int, dtype: torch.dtype | None) -> Any:
    """The scans see only ones and zeros, so none of their partial products can overflow."""
    if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        return NotImplemented
    x = torch.atleast_1d(x if dtype is None else x.to(torch.promote_types(x.dtype, dtype)))
    zero = x == 0
    point = torch.where(zero, 1, x.detach())
    relative = torch.where(zero | ~point.isfinite(), 1, x / point.nan_to_num(1))
    return _finite(point.cumprod(dim)) * _scan(torch.where(zero, x, 1), dim) * _scan(relative, dim)


def _grouped_product(factors: Tensor, total: Callable[[Tensor], Tensor], product: Callable[[Tensor], Tensor]) -> Tensor:
    """`total` and `product` reduce each group. Only `total` is differentiated."""
    zero = factors == 0
    point = torch.where(zero, 1, factors.detach())
    change = torch.where(zero | ~point.isfinite(), 0, factors - point)
    relative = total((change / point.nan_to_num(1)).log1p()).exp()
    # Newton's identities give the product of a group's zeros from the sums of their powers.
    zeros, count = torch.where(zero, factors, 0), total(zero.to(factors.dtype))
    powers, sums, symmetric = zeros, [], [torch.ones_like(count)]
    for size in range(1, _MAX_ZEROS + 1):
        sums.append(total(powers) if size % 2 else -total(powers))
        symmetric.append(torch.stack([a * b for a, b in zip(reversed(symmetric), sums, strict=True)]).mean(0))
        powers = powers * zeros
    of_zeros = torch.stack([(count == size) * term for size, term in enumerate(symmetric)]).sum(0)
    return _finite(product(point)) * of_zeros * relative


def _scatter_case(values: Values) -> None:
    try_forward(lambda source: values(2).scatter_reduce(0, (values(3) * 2).long(), source, "prod"), values(3))


scatter_product = Rule(
    "scatter_product",
    "The product of scatter_reduce has a zero tangent, and its backward raises under vmap.",
    _scatter_case,
)


def _differentiated_product(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **_: bool) -> bool:
    return reduce == "prod" and (x.is_floating_point() or x.is_complex()) and differentiated(x, source)


@scatter_product.differentiates("scatter_reduce.two", when=_differentiated_product)
def scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Any:
    if index.numel() == 0:
        return NotImplemented
    x, index, source = torch.atleast_1d(x, index, source)
    zeros, ones = torch.zeros_like(x), torch.ones_like(x.detach())
    product = _grouped_product(
        source[tuple(map(slice, index.shape))],
        lambda terms: zeros.scatter_add(dim, index, terms),
        lambda factors: ones.scatter_reduce(dim, index, factors, "prod"),
    )
    if include_self:
        return x * product
    return torch.where(torch.zeros_like(x, dtype=torch.bool).scatter(dim, index, True), product, x)


def _index_case(values: Values) -> None:
    try_jvp(lambda source: values(2).index_reduce(0, (values(3) * 2).long(), source, "amax"), values(3))


index_reduce = Rule("index_reduce", "index_reduce has no batching rule and no forward mode.", _index_case)


@index_reduce.batches("index_reduce")
def reduce_batch(operator: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, *args: Any, **options: Any) -> Any:
    x, source = (tensor if tensor.dim() > 1 else tensor[:, None] for tensor in (x, source))
    dim = dim % (x.dim() - 1) + 1
    x, source = x.movedim(dim, 1), source.movedim(dim, 1)
    index = offset_indices(index, x.size(1), from_the_end=False).flatten()
    result = operator(x.flatten(0, 1), 0, index, source.flatten(0, 1), *args, **options)
    return result.reshape(x.shape).movedim(1, dim)


@index_reduce.differentiates("index_reduce", when=differentiated)
def reduce_by_index(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Any:
    x, source = torch.atleast_1d(x, source)
    shape = [-1 if other == dim % x.dim() else 1 for other in range(x.dim())]
    if index.numel() == 0:
        return NotImplemented
    arguments = x, dim, index.long().reshape(shape).expand_as(source), source, reduce
    if _differentiated_product(*arguments):
        return scatter_reduce(*arguments, include_self)
    return torch.scatter_reduce(*arguments, include_self=include_self)
