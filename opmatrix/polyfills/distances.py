"""`cdist` and `pdist`. Where a distance is zero, so is its derivative."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import jacrev

from opmatrix.internals import dispatch
from opmatrix.internals.tensors import with_tensors
from opmatrix.polyfills.batching import with_batch_of, with_rank
from opmatrix.polyfills.calls import batched_unevenly, called_from, forward_mode, forward_or_second_order
from opmatrix.polyfills.rule import Rule, Values, expect_equal, try_jvp

_MATMUL_FROM = 26
"""The number of points from which torch computes Euclidean distances with a matrix product."""
_MOST_COORDINATES = 1024
"""`cdist` takes a batch, but is slower than `pdist`. Above this many points x points x features, a loop is faster."""


def _power(x: Tensor, exponent: float) -> Tensor:
    zero = x <= 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, x) ** exponent)


def _length(difference: Tensor, p: float) -> Tensor:
    if p == 2:
        return _power((difference * difference).sum(-1), 0.5)
    size = difference.abs()
    if p == 0:
        return size.ceil().clamp_max(1).sum(-1)
    if p == 1 or size.size(-1) == 0:
        return size.sum(-1)
    if p == math.inf:
        # Each of several largest coordinates takes the whole gradient.
        largest = size.detach().amax(-1)
        return largest + torch.where(size == largest[..., None], (size - size.detach()).nan_to_num(), 0.0).sum(-1)
    return _power(_power(size, p).sum(-1), 1 / p)


cdist = Rule(
    "cdist",
    "cdist has no forward mode and no second derivative.",
    lambda values: try_jvp(lambda x: torch.cdist(x, values(2, 3)), values(4, 3)),
)


def _uses_matmul(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> bool:
    many = max((*a.shape[-2:-1], *b.shape[-2:-1]), default=0) >= _MATMUL_FROM
    return p == 2 and (compute_mode == 1 or (many and not compute_mode))


def _maps_over_pairs(a: Tensor, b: Tensor, *options: Any) -> bool:
    return len(dispatch.vmap_sizes()) > 1 and batched_unevenly(a, b)


@cdist.redirects("cdist", when=_maps_over_pairs)
def with_one_batch(a: Tensor, b: Tensor, *options: Any) -> Any:
    return torch.ops.aten.cdist(with_batch_of(a, b), with_batch_of(b, a), *options)


def _broadcasts(upstream: Tensor, a: Tensor, *rest: Any) -> bool:
    return a.shape[:-2] != upstream.shape[:-2]


@cdist.redirects("_cdist_backward", when=lambda *args: _broadcasts(*args) and forward_or_second_order(*args))
def backward_of_expanded(upstream: Tensor, a: Tensor, *rest: Any) -> Any:
    """The kernel gives a gradient for each matrix of the broadcast batch, and so must its formula."""
    return dispatch.cdist_backward(upstream, a.expand(*upstream.shape[:-2], -1, -1), *rest)


def _needs_formula(*args: Any) -> bool:
    """An expanded tensor no longer shows that it comes from a `vjp` that has returned."""
    return not _broadcasts(*args) and (forward_or_second_order(*args) or called_from(backward_of_expanded))


@cdist.differentiates_backward("_cdist_backward", "x1 x2 p", when=_needs_formula)
def _between_each_pair(a: Tensor, b: Tensor, p: float) -> Tensor:
    return _length(a[..., None, :] - b[..., None, :, :], p)


@cdist.differentiates("cdist", when=forward_mode)
def between(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Any:
    if _uses_matmul(a, b, p, compute_mode):
        return _power((a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :] - 2 * a @ b.mT, 0.5)
    return _between_each_pair(a, b, p)


def _backward_case(values: Values) -> None:
    def distances(x: Tensor) -> Tensor:
        return torch.cdist(x, values(2, 3) + 1)

    expect_equal(jacrev(distances)(values(4, 3)), torch.autograd.functional.jacobian(distances, values(4, 3)))


cdist_backward = Rule(
    "cdist_backward", "The backward of cdist is wrong when only the cotangent is batched, as in jacrev.", _backward_case
)


@cdist_backward.batches("_cdist_backward", checked=False)
def between_backward(operator: Any, upstream: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Any:
    a, b = (with_rank(x, upstream.dim()).expand(*upstream.shape[:-2], -1, -1) for x in (a, b))
    return operator(*with_tensors((upstream, a, b, p, distances), Tensor.contiguous))


pdist = Rule("pdist", "pdist has no batching rule and no forward mode.", lambda values: try_jvp(F.pdist, values(4, 3)))


def _pairs(x: Tensor) -> Tensor:
    return torch.triu_indices(x.size(-2), x.size(-2), 1, device=x.device)


@pdist.differentiates_backward("_pdist_backward", "self p")
@pdist.differentiates("pdist", when=forward_mode)
def within(x: Tensor, p: float) -> Tensor:
    first, second = _pairs(x)
    return _length(x.index_select(0, first) - x.index_select(0, second), p)


pdist.decomposes("pdist")


def _is_small(x: Tensor) -> bool:
    return not x.is_cpu or (x.dim() == 2 and len(x) * x.numel() <= _MOST_COORDINATES)


@pdist.batches("_pdist_forward", when=lambda x, p: _is_small(x))
def within_batch(operator: Any, x: Tensor, p: float) -> Any:
    first, second = _pairs(x)
    return torch.cdist(x, x, p, "donot_use_mm_for_euclid_dist")[:, first, second]


@pdist.batches("_pdist_backward", when=lambda upstream, x, *rest: _is_small(x), checked=False)
def within_backward(operator: Any, upstream: Tensor, x: Tensor, p: float, distances: Tensor) -> Any:
    first, second = _pairs(x)

    def square(values: Tensor) -> Tensor:
        matrix = values.new_zeros(len(x), x.size(1), x.size(1))
        matrix[:, first, second] = values
        return matrix + matrix.mT

    return dispatch.cdist_backward(square(upstream), x.contiguous(), x.contiguous(), p, square(distances))
