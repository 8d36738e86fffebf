"""Determinants, solvers and factorizations.

Several of torch's forward formulas treat a saved LU factorization as a constant, which is wrong from second order on.
"""

from typing import Any

import torch
from torch import Tensor, linalg
from torch.func import hessian, jacfwd

from opmatrix.internals import dispatch
from opmatrix.internals.tensors import with_tensors
from opmatrix.polyfills.batching import with_batch_of, with_rank
from opmatrix.polyfills.calls import (
    batched,
    batched_unevenly,
    forward_and_second_order,
    forward_mode,
    known_to_hold,
    second_order,
)
from opmatrix.polyfills.rule import Rule, Values, expect_equal, try_forward, try_forward_twice, try_jvp, try_vmap

_SMALL = 3
"""The size up to which a determinant is expanded by cofactors, which divide by nothing."""


def _identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def _matrix(values: Values) -> Tensor:
    return values(3, 3) + 2 * _identity(3, values(1))


def _lu_diagonal(a: Tensor) -> tuple[Tensor, Tensor]:
    """With the sign of the permutation."""
    lu, pivots, _ = linalg.lu_factor_ex(a)
    swaps = (pivots != torch.arange(1, a.size(-1) + 1, device=a.device)).sum(-1)
    return lu.diagonal(0, -2, -1), 1 - 2 * (swaps % 2)


def _small_det(a: Tensor) -> Tensor:
    if a.size(-1) == 1:
        return a[..., 0, 0]
    if a.size(-1) == 2:
        return a[..., 0, 0] * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0]
    return torch.sum(a[..., 0, :] * linalg.cross(a[..., 1, :], a[..., 2, :]), -1)


def _det_case(values: Values) -> None:
    identity = _identity(2, values(1))
    expect_equal(hessian(linalg.det)(identity), hessian(_small_det)(identity))
    try_forward_twice(linalg.det, _matrix(values))
    singular = identity * identity[0]
    expect_equal(jacfwd(linalg.det)(singular), jacfwd(_small_det)(singular))


det = Rule("det", "det has wrong second derivatives, or a wrong tangent at a singular matrix.", _det_case)


def _eliminated(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Factors with `a = left @ diag(pivots) @ right`, by Gaussian elimination with complete pivoting.

    The pivots are real and not negative, and the smallest come last. The outer factors are well conditioned, and their
    determinants have size 1. Unlike an SVD, this keeps its accuracy when rows or columns are badly scaled.
    """
    size = a.size(-1)
    positions = torch.arange(size, device=a.device)
    used = torch.zeros_like(a, dtype=torch.bool)
    columns, pivots, rows = [], [], []
    for _ in range(size):
        pivot, largest = torch.where(used, -1.0, a.abs()).flatten(-2).max(-1, keepdim=True)
        in_row, in_column = positions == largest.div(size, rounding_mode="floor"), positions == largest % size
        entry = a.flatten(-2).gather(-1, largest)
        column = torch.where(pivot > 0, (a * in_column[..., None, :]).sum(-1) / pivot, in_row)
        row = torch.where(pivot > 0, (a * in_row[..., None]).sum(-2) / entry, in_column)
        used = used | in_row[..., None] | in_column[..., None, :]
        a = torch.where(used, 0.0, a - (pivot * column)[..., None] * row[..., None, :])
        columns.append(column)
        pivots.append(pivot)
        rows.append(row)
    return torch.stack(columns, -1), torch.cat(pivots, -1), torch.stack(rows, -2)


def _det_fails(a: Tensor) -> bool:
    """At first order, torch's tangent is right wherever the determinant is not zero."""
    if second_order(a):
        return True
    return forward_mode(a) and not known_to_hold(lambda: linalg.det(a) != 0, a)


@det.differentiates("linalg_det", "det", when=_det_fails)
def determinant(a: Tensor) -> Any:
    """In a basis in which the matrix is diagonal, the three smallest pivots are never divided by.

    So the derivatives up to third order are right at singular matrices too.
    """
    if a.size(-1) == 0:
        return a.sum((-2, -1))
    point = a.detach()
    left, pivots, right = _eliminated(point.nan_to_num())
    change = linalg.inv_ex(left)[0] @ (a - point) @ linalg.inv_ex(right)[0]
    sign = linalg.det(left) * linalg.det(right)
    k = a.size(-1) - _SMALL
    if k <= 0:
        return sign * _small_det(torch.diag_embed(pivots) + change)
    # Take the determinant of the leading block times that of its Schur complement.
    vanishes = pivots[..., :k] == 0
    leading = pivots[..., :k] + vanishes
    scaled = change[..., :k, :] / leading[..., None]
    block = _identity(k, a) + scaled[..., :k]
    complement = torch.diag_embed(pivots[..., k:]) + change[..., k:, k:]
    complement = complement - change[..., k:, :k] @ linalg.inv_ex(block)[0] @ scaled[..., k:]
    block_det = _lu_diagonal(block)[0].log().sum(-1).exp()
    return sign * pivots[..., :k].prod(-1) * block_det * _small_det(complement)


slogdet = Rule(
    "slogdet",
    "Second derivatives of slogdet and logdet are wrong in forward mode.",
    lambda values: try_forward_twice(lambda a: linalg.slogdet(a)[1], _matrix(values)),
)
slogdet.decomposes("logdet", when=forward_and_second_order)


@slogdet.differentiates("linalg_slogdet", "slogdet", when=forward_and_second_order)
def sign_and_logarithm(a: Tensor) -> tuple[Tensor | None, Tensor]:
    diagonal, sign = _lu_diagonal(a)
    if a.is_complex():
        logarithm = diagonal.log().sum(-1)
        return sign * (1j * logarithm.imag).exp() * (diagonal != 0).all(-1), logarithm.real
    return (diagonal.sign() * 0).sum(-1), diagonal.abs().log().sum(-1)


solve = Rule(
    "solve",
    "Second derivatives of solve and tensorsolve are wrong in forward mode.",
    lambda values: try_forward_twice(lambda a: linalg.solve(a, values(3)), _matrix(values)),
)
solve.decomposes("linalg_tensorsolve", when=forward_and_second_order)


def _holds_vectors(b: Tensor, a: Tensor) -> bool:
    return b.dim() == 1 or b.shape == a.shape[:-1]


@solve.differentiates("linalg_solve", "linalg_solve_ex", when=forward_and_second_order)
def solution(a: Tensor, b: Tensor, left: bool, check_errors: bool = True) -> Tensor:
    a, b = with_batch_of(a, b), with_batch_of(b, a)  # lu_solve is wrong where two levels batch different arguments
    lu, pivots, _ = linalg.lu_factor_ex(a)
    return linalg.lu_solve(lu, pivots, b[..., None] if _holds_vectors(b, a) else b, left=left)  # type: ignore[no-any-return]


def _shapes_case(values: Values) -> None:
    try_vmap(lambda a: linalg.solve(a, a[0, 0].flip(0)), values(2, 2, 2, 2, 2) + _identity(2, values(1)))


solve_shapes = Rule(
    "solve_shapes", "Under vmap, solve mistakes matrices for vectors when sizes coincide.", _shapes_case
)


def _is_ambiguous(a: Tensor, b: Tensor, **options: Any) -> bool:
    sizes = dispatch.vmap_sizes().values()
    is_plain = a.dim() == 2 and b.dim() <= 2 and len(sizes) == 1 and a.size(-1) not in sizes
    return not is_plain and batched(a, b)


solve_shapes.decomposes("linalg_solve", "linalg_solve_ex", when=_is_ambiguous)


@solve_shapes.batches("_linalg_solve_ex", when=_is_ambiguous)
def solve_matrices(operator: Any, a: Tensor, b: Tensor, **options: Any) -> Any:
    """With as many dimensions as `a`, the right-hand side can only be read as matrices."""
    b = b[..., None] if _holds_vectors(b[0], a[0]) else b
    rank = max(a.dim(), b.dim())
    return operator(with_rank(a, rank), with_rank(b, rank), **options)


def _triangular_case(values: Values) -> None:
    try_forward(
        lambda a: torch.triangular_solve(values(3, 2), a, transpose=True, unitriangular=True)[0], _matrix(values)
    )


triangular_solve = Rule(
    "triangular_solve", "The tangent of triangular_solve is wrong with transpose or unitriangular.", _triangular_case
)


@triangular_solve.differentiates("triangular_solve", when=forward_mode)
def solve_triangular(b: Tensor, a: Tensor, upper: bool, transpose: bool, unitriangular: bool) -> Any:
    x = linalg.solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, a.expand(*x.shape[:-2], -1, -1)


def _cholesky_case(values: Values) -> None:
    try_forward(lambda factor: torch.cholesky_inverse(factor.tril()), _matrix(values))


cholesky_solve = Rule(
    "cholesky_solve",
    "The tangent of cholesky_inverse is wrong, and for some shapes that of cholesky_solve.",
    _cholesky_case,
)


def _broadcasts(b: Tensor, factor: Tensor, upper: bool) -> bool:
    return 2 <= b.dim() < factor.dim() and forward_mode(b, factor)


@cholesky_solve.redirects("cholesky_solve", when=_broadcasts)
def solve_from_factor(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    """The forward formula takes `b` for a batch of vectors if it has one dimension less than the factor."""
    return torch.cholesky_solve(b[(None,) * (factor.dim() - b.dim())], factor, upper)


@cholesky_solve.differentiates("cholesky_inverse", when=forward_mode)
def inverse_from_factor(factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mH if upper else factor
    if dispatch.is_innermost_derivative_forward():
        inverse = linalg.solve_triangular(lower, _identity(factor.size(-1), factor), upper=False)
    else:  # torch's gradient treats the other triangle as part of the factor, although the kernel ignores it
        inverse = linalg.inv_ex(lower.tril() + (lower - lower.detach()).triu(1))[0]
    return inverse.mH @ inverse  # type: ignore[no-any-return]


def _old_cholesky_case(values: Values) -> None:
    if (old := getattr(torch.ops.aten, "cholesky", None)) is not None:
        try_jvp(lambda a: old(a @ a.mT), _matrix(values))


cholesky = Rule("cholesky", "torch.cholesky has no forward mode.", _old_cholesky_case)


@cholesky.differentiates("cholesky", when=forward_mode)
def factor(a: Tensor, upper: bool) -> Any:
    return linalg.cholesky_ex(a, upper=upper)[0]


def _reflections_case(values: Values) -> None:
    try_jvp(lambda a: torch.ormqr(a, values(3), values(3, 2)), _matrix(values))


householder = Rule(
    "householder",
    "ormqr has no forward mode, and householder_product can have wrong second derivatives.",
    _reflections_case,
)


def _reflect(reflectors: Tensor, tau: Tensor, x: Tensor, adjoint: bool) -> Tensor:
    """The product of the reflections, or its adjoint, times x."""
    vectors = reflectors.tril(-1) + torch.eye(*reflectors.shape[-2:], dtype=x.dtype, device=x.device)
    columns = range(tau.size(-1))
    for column in columns if adjoint else reversed(columns):
        v, scale = vectors[..., column, None], tau[..., column, None, None]
        x = x - ((scale.conj() if adjoint else scale) * v) @ (v.mH @ x)
    return x


@householder.differentiates("ormqr", when=forward_mode)
def ormqr(reflectors: Tensor, tau: Tensor, x: Tensor, left: bool, transpose: bool) -> Any:
    if left:
        return _reflect(reflectors, tau, x, transpose)
    return _reflect(reflectors, tau, x.mH, not transpose).mH


@householder.differentiates("linalg_householder_product", "orgqr", when=forward_and_second_order)
def householder_product(reflectors: Tensor, tau: Tensor) -> Any:
    start = torch.eye(*reflectors.shape[-2:], dtype=reflectors.dtype, device=reflectors.device)
    return _reflect(reflectors, tau, start.expand_as(reflectors), adjoint=False)


batched_linalg = Rule(
    "batched_linalg",
    "linalg.lu, lu_solve, ormqr and ldl_solve have no batching rule.",
    lambda values: try_vmap(lambda a: linalg.lu(a)[1], values(2, 3, 3)),
)


@batched_linalg.batches("linalg_lu", "ormqr")
def with_leading_batch(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator(*with_tensors(args, Tensor.contiguous), **kwargs)


def _may_mix_up_dimensions(factors: Tensor, pivots: Tensor, b: Tensor, **options: bool) -> bool:
    """torch's batching rule for `lu_solve` is wrong unless all its arguments have the same batch dimensions."""
    return factors.dim() != b.dim() or (len(dispatch.vmap_sizes()) > 1 and batched_unevenly(factors, b))


@batched_linalg.batches("linalg_lu_solve", when=_may_mix_up_dimensions)
@batched_linalg.batches("linalg_ldl_solve")
def solve_from_factors(operator: Any, factors: Tensor, pivots: Tensor, b: Tensor, **options: bool) -> Any:
    rank = max(factors.dim(), b.dim())
    factors, pivots, b = with_rank(factors, rank), with_rank(pivots, rank - 1), with_rank(b, rank)
    return operator(factors.contiguous(), pivots.contiguous(), b, **options)


batched_linalg.decomposes("lu_solve")


def _rank_case(values: Values) -> None:
    try_vmap(lambda atol: linalg.matrix_rank(_matrix(values), atol=atol), values(2))


matrix_rank = Rule("matrix_rank", "matrix_rank raises when only its tolerance is batched.", _rank_case)


@matrix_rank.intercepts("linalg_matrix_rank.atol_rtol_tensor", when=lambda a, **options: batched(**options))
def rank_of_batch(overload: dispatch.Overload, a: Tensor, **options: Any) -> Any:
    return overload.run_composite(with_batch_of(a, options), **options)
