"""Determinants, solvers and factorizations.

Several of torch's forward formulas treat a saved LU factorization as a constant, which is wrong from second order on.
"""

from typing import Any

import torch
from torch import Tensor, linalg
from torch.func import hessian, jacfwd

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import (
    batched,
    differentiated,
    forward_mode,
    forward_or_second_order,
    in_any_sample,
    map_tensors,
    second_order,
)
from opmatrix.polyfills.cases import Values, expect_equal, try_forward, try_forward_twice, try_jvp, try_vmap
from opmatrix.polyfills.rule import Rule, with_rank

_SMALL = 3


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


det = Rule("det", _det_case)


@det.replaces("linalg_det", "det", when=forward_or_second_order)
def determinant(a: Tensor) -> Any:
    """Right at singular matrices too: in the basis of the singular vectors, the three smallest are never divided by."""
    if a.numel() == 0:
        return NotImplemented
    if a.size(-1) <= _SMALL:
        return _small_det(a)
    point = a.detach()
    u, s, vh = linalg.svd(point.nan_to_num())
    k = a.size(-1) - _SMALL
    vanishes = (s == 0) & (torch.arange(a.size(-1), device=a.device) < k)
    m = torch.diag_embed(s + vanishes) + u.mH @ (a - point) @ vh.mH
    complement = m[..., k:, k:] - m[..., k:, :k] @ linalg.inv_ex(m[..., :k, :k])[0] @ m[..., :k, k:]
    size = _lu_diagonal(m[..., :k, :k])[0].log().sum(-1).exp() * _small_det(complement) * ~vanishes.any(-1)
    (rotation, rotation_sign), (diagonal, sign) = _lu_diagonal(u @ vh), _lu_diagonal(point)
    return sign * diagonal.prod(-1) + rotation_sign * rotation.prod(-1) * (size - size.detach())


slogdet = Rule("slogdet", lambda values: try_forward_twice(lambda a: linalg.slogdet(a)[1], _matrix(values)))
slogdet.decomposes("logdet", when=second_order)


@slogdet.replaces("linalg_slogdet", "slogdet", when=second_order)
def sign_and_logarithm(a: Tensor) -> Any:
    if a.numel() == 0:
        return NotImplemented
    diagonal, sign = _lu_diagonal(a)
    if a.is_complex():
        logarithm = diagonal.log().sum(-1)
        return sign * (1j * logarithm.imag).exp() * (diagonal != 0).all(-1), logarithm.real
    return sign * diagonal.detach().sign().prod(-1), diagonal.abs().log().sum(-1)


solve = Rule("solve", lambda values: try_forward_twice(lambda a: linalg.solve(a, values(3)), _matrix(values)))
solve.decomposes("linalg_tensorsolve", when=second_order)


def _shapes_case(values: Values) -> None:
    try_vmap(lambda a: linalg.solve(a, a[0, 0].flip(0)), values(2, 2, 2, 2, 2) + _identity(2, values(1)))


solve_shapes = Rule("solve_shapes", _shapes_case)


@solve_shapes.replaces("linalg_solve_ex", when=batched)
@solve.replaces("linalg_solve_ex", when=second_order)
def solve_ex(a: Tensor, b: Tensor, left: bool, check_errors: bool) -> Any:
    if len(dispatch.vmap_sizes()) > 1:  # lu_solve is wrong where two levels batch different arguments
        a, b = a + b.new_zeros(()), b + a.new_zeros(())
    lu, pivots, info = linalg.lu_factor_ex(a)
    if b.numel() == 0 or (check_errors and in_any_sample(info != 0)):
        return NotImplemented
    vectors = b.dim() == 1 or b.shape == a.shape[:-1]
    return linalg.lu_solve(lu, pivots, b[..., None] if vectors else b, left=left), info


@solve_shapes.replaces("linalg_solve", when=batched)
@solve.replaces("linalg_solve", when=second_order)
def solve_or_raise(a: Tensor, b: Tensor, left: bool) -> Any:
    result = solve_ex(a, b, left, check_errors=True)
    return result if result is NotImplemented else result[0]


def _triangular_case(values: Values) -> None:
    try_forward(
        lambda a: torch.triangular_solve(values(3, 2), a, transpose=True, unitriangular=True)[0], _matrix(values)
    )


triangular_solve = Rule("triangular_solve", _triangular_case)


@triangular_solve.replaces("triangular_solve", when=forward_mode)
def solve_triangular(b: Tensor, a: Tensor, upper: bool, transpose: bool, unitriangular: bool) -> Any:
    x = linalg.solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


def _cholesky_case(values: Values) -> None:
    try_forward(lambda factor: torch.cholesky_inverse(factor.tril()), _matrix(values))


cholesky_solve = Rule("cholesky_solve", _cholesky_case)


@cholesky_solve.replaces("cholesky_solve", when=forward_mode)
def solve_from_factor(b: Tensor, factor: Tensor, upper: bool) -> Any:
    """The forward formula takes `b` for a batch of vectors if it has one dimension less than the factor."""
    batch = torch.broadcast_shapes(b.shape[:-2], factor.shape[:-2])
    return torch.cholesky_solve(b.expand(*batch, -1, -1), factor.expand(*batch, -1, -1), upper)


@cholesky_solve.replaces("cholesky_inverse", when=differentiated)
def inverse_from_factor(factor: Tensor, upper: bool) -> Any:
    if in_any_sample(factor.diagonal(0, -2, -1) == 0):
        return NotImplemented
    lower = factor.mH if upper else factor
    inverse = linalg.solve_triangular(lower, _identity(factor.size(-1), factor), upper=False)
    return linalg.solve_triangular(lower.mH, inverse, upper=True)


def _old_cholesky_case(values: Values) -> None:
    if (old := getattr(torch.ops.aten, "cholesky", None)) is not None:
        try_jvp(lambda a: old(a @ a.mT), _matrix(values))


cholesky = Rule("cholesky", _old_cholesky_case)


@cholesky.replaces("cholesky", when=forward_mode)
def factor(a: Tensor, upper: bool) -> Any:
    return linalg.cholesky(a, upper=upper)


def _reflections_case(values: Values) -> None:
    try_jvp(lambda a: torch.ormqr(a, values(3), values(3, 2)), _matrix(values))


householder = Rule("householder", _reflections_case)


def _reflect(reflectors: Tensor, tau: Tensor, x: Tensor, adjoint: bool) -> Tensor:
    """The product of the reflections, or its adjoint, times x."""
    vectors = reflectors.tril(-1) + torch.eye(*reflectors.shape[-2:], dtype=x.dtype, device=x.device)
    columns = range(tau.size(-1))
    for column in columns if adjoint else reversed(columns):
        v, scale = vectors[..., column, None], tau[..., column, None, None]
        x = x - ((scale.conj() if adjoint else scale) * v) @ (v.mH @ x)
    return x


@householder.replaces("ormqr", when=forward_mode)
def ormqr(reflectors: Tensor, tau: Tensor, x: Tensor, left: bool, transpose: bool) -> Any:
    if left:
        return _reflect(reflectors, tau, x, transpose).clone()
    return _reflect(reflectors, tau, x.mH, not transpose).mH.clone()


@householder.replaces("linalg_householder_product", "orgqr", when=second_order)
def householder_product(reflectors: Tensor, tau: Tensor) -> Any:
    start = torch.eye(*reflectors.shape[-2:], dtype=reflectors.dtype, device=reflectors.device)
    return _reflect(reflectors, tau, start.expand_as(reflectors), adjoint=False)


batched_linalg = Rule("batched_linalg", lambda values: try_vmap(lambda a: linalg.lu(a)[1], values(2, 3, 3)))


@batched_linalg.batches("linalg_lu", "ormqr")
def with_leading_batch(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator(*map_tensors(Tensor.contiguous, args), **kwargs)


@batched_linalg.batches("linalg_ldl_solve")
def ldl_solve(operator: Any, factors: Tensor, pivots: Tensor, b: Tensor, hermitian: bool) -> Any:
    rank = max(factors.dim(), b.dim())
    factors, pivots, b = with_rank(factors, rank), with_rank(pivots, rank - 1), with_rank(b, rank)
    return operator(factors.contiguous(), pivots.contiguous(), b, hermitian=hermitian)


def _rank_case(values: Values) -> None:
    try_vmap(lambda atol: linalg.matrix_rank(_matrix(values), atol=atol), values(2))


matrix_rank = Rule("matrix_rank", _rank_case)


@matrix_rank.replaces("linalg_matrix_rank.atol_rtol_tensor", when=lambda a, **options: batched(**options))
def count_singular_values(a: Tensor, atol: Tensor | None, rtol: Tensor | None, hermitian: bool) -> Any:
    if a.numel() == 0:
        return a.new_zeros(a.shape[:-2])
    sizes = linalg.eigvalsh(a.detach()).abs() if hermitian else linalg.svdvals(a.detach())
    atol = sizes.new_zeros(()) if atol is None else atol
    if rtol is None:
        rtol = torch.where(atol > 0, 0.0, torch.finfo(sizes.dtype).eps * max(a.shape[-2:]))
    return (sizes > torch.maximum(atol, rtol * sizes.amax(-1))[..., None]).sum(-1)
