"""`cdist` and `pdist`. Where a distance is zero, so is its derivative."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import jacrev

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import forward_or_second_order, in_any_sample, map_tensors
from opmatrix.polyfills.cases import Values, expect_equal, try_jvp
from opmatrix.polyfills.rule import Rule, with_rank

_MATMUL_FROM = 26
"""The number of points from which torch computes Euclidean distances with a matrix product."""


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


cdist = Rule("cdist", lambda values: try_jvp(lambda x: torch.cdist(x, values(2, 3)), values(4, 3)))


def _uses_matmul(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> bool:
    many = max((*a.shape[-2:-1], *b.shape[-2:-1]), default=0) >= _MATMUL_FROM
    return p == 2 and (compute_mode == 1 or (many and not compute_mode))


def _kernel_fails(*args: Any) -> bool:
    return forward_or_second_order(*args) or (len(dispatch.vmap_sizes()) > 1 and _uses_matmul(*args))


@cdist.replaces("cdist", when=_kernel_fails)
def between(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Any:
    if _uses_matmul(a, b, p, compute_mode):
        return _power((a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :] - 2 * a @ b.mT, 0.5)
    return _length(a[..., None, :] - b[..., None, :, :], p)


def _backward_case(values: Values) -> None:
    def distances(x: Tensor) -> Tensor:
        return torch.cdist(x, values(2, 3) + 1)

    expect_equal(jacrev(distances)(values(4, 3)), torch.autograd.functional.jacobian(distances, values(4, 3)))


cdist_backward = Rule("cdist_backward", _backward_case)


@cdist_backward.batches("_cdist_backward")
def between_backward(operator: Any, upstream: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Any:
    a, b = (with_rank(x, upstream.dim()).expand(*upstream.shape[:-2], -1, -1) for x in (a, b))
    return operator(*map_tensors(Tensor.contiguous, (upstream, a, b, p, distances)))


pdist = Rule("pdist", lambda values: try_jvp(F.pdist, values(4, 3)))


def _pairs(x: Tensor) -> Tensor:
    return torch.triu_indices(x.size(-2), x.size(-2), 1, device=x.device)


@pdist.replaces("pdist", when=forward_or_second_order)
def within(x: Tensor, p: float) -> Tensor:
    first, second = _pairs(x)
    return _length(x.index_select(0, first) - x.index_select(0, second), p)


pdist.decomposes("pdist")


def _by_matmul(x: Tensor, p: float) -> bool:
    """In double precision a matrix product is accurate enough for float32 points, and much faster than `cdist`."""
    return p == 2 and x.dtype == torch.float32 and x.is_cpu and x.numel() > 0


@pdist.batches("_pdist_forward")
def within_batch(operator: Any, x: Tensor, p: float) -> Any:
    first, second = _pairs(x)
    if _by_matmul(x, p):
        wide = x.double()
        squares = (wide * wide).sum(2, keepdim=True)
        squared = torch.baddbmm(squares + squares.mT, wide, wide.mT, alpha=-2)[:, first, second]
        if not in_any_sample(~(squared > 1e-8 * squares.amax(1))):  # close points would lose their digits
            return squared.sqrt()
    return torch.cdist(x, x, p, "donot_use_mm_for_euclid_dist")[:, first, second]


@pdist.batches("_pdist_backward")
def within_backward(operator: Any, upstream: Tensor, x: Tensor, p: float, distances: Tensor) -> Any:
    first, second = _pairs(x)

    def square(values: Tensor) -> Tensor:
        matrix = values.new_zeros(len(x), x.size(1), x.size(1))
        matrix[:, first, second] = values
        return matrix + matrix.mT

    if _by_matmul(x, p):
        wide, weights = x.double(), square(torch.where(distances == 0, 0.0, upstream / distances).double())
        return torch.baddbmm(wide * weights.sum(2, keepdim=True), weights, wide, alpha=-1)
    return dispatch.cdist_backward(square(upstream), x.contiguous(), x.contiguous(), p, square(distances))
