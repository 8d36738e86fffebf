"""Operators that are made of others, which vmap has not been told to look into."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import batched, called_from, in_any_sample
from opmatrix.polyfills.cases import Values, try_jvp, try_vmap
from opmatrix.polyfills.rule import Rule

composites = Rule("composites", lambda values: try_vmap(torch.diagflat, values(2, 3)))
composites.decomposes(
    *("kl_div", "margin_ranking_loss", "triplet_margin_loss", "isclose", "cummaxmin_backward", "chalf"),
    *("diagflat", "column_stack", "chain_matmul", "moveaxis.int", "moveaxis.intlist", "lu_solve", "linalg_tensorsolve"),
    *("stft", "stft.center", "fft_ihfft2", "fft_ihfftn", "conj_physical", "orgqr", "norm_except_dim"),
)

view_copies = Rule("view_copies", lambda values: try_vmap(torch.t_copy, values(2, 3, 3)))


def _copy_of(view: Any) -> Any:
    # Squeezing leaves a 0-d tensor as it is, but torch's batching rule refuses to.
    return lambda x, *args: (x if view is torch.squeeze and x.dim() == 0 else view(x, *args)).clone()


for _name in ("t", "transpose.int", "permute", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims", "select.int"):
    _view, _dot, _overload = _name.partition(".")
    view_copies.replaces(f"{_view}_copy{_dot}{_overload}", when=batched)(_copy_of(getattr(torch, _view)))


def _checks_case(values: Values) -> None:
    try_vmap(lambda x: torch.cov(x, aweights=x[0]), values(2, 2, 3))


argument_checks = Rule("argument_checks", _checks_case)


@argument_checks.redirects("is_nonzero", when=lambda x: batched(x) and called_from(F.gaussian_nll_loss))
def some_variance_is_negative(negative: Tensor) -> bool:
    return in_any_sample(negative)


def _with_checks(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return dispatch.run_composite(operator, *args, **kwargs)


for _name in ("cov", "istft"):
    if _composite := dispatch.overload_named(_name):
        argument_checks.redirects(_name, when=batched)(partial(_with_checks, _composite.operator))


@argument_checks.redirects("equal", when=lambda a, b: batched(a, b) and called_from(_with_checks))
def equal_in_every_sample(a: Tensor, b: Tensor) -> Any:
    """These operators check their arguments' values with `equal`. It has an answer when the samples agree."""
    differs = (a != b).any()
    if not in_any_sample(differs):
        return True if in_any_sample(~differs) else NotImplemented
    return NotImplemented if in_any_sample(~differs) else False


def _bilinear_case(values: Values) -> None:
    try_vmap(lambda x: F.bilinear(x, x, values(2, 3, 3)), values(2, 3))


bilinear = Rule("bilinear", _bilinear_case)


@bilinear.replaces("bilinear")
def bilinear_form(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = (F.linear(b, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2]) * a[..., None, :]).sum(-1)
    return result if bias is None else result + bias


def _tbc_case(values: Values) -> None:
    try_jvp(lambda x: torch.conv_tbc(x, values(2, 2, 2), values(2)), values(3, 1, 2))


conv_tbc = Rule("conv_tbc", _tbc_case)


@conv_tbc.replaces("conv_tbc")
def time_major_convolution(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Any:
    if 0 in (x.numel(), weight.numel()) or len(x) + 2 * padding < len(weight):
        return NotImplemented
    x = F.pad(x, (0, 0, 0, 0, padding, padding))
    length = len(x) - len(weight) + 1
    return sum((x[start : start + length] @ tap for start, tap in enumerate(weight)), bias)


renorm = Rule("renorm", lambda values: try_vmap(lambda x: x.renorm(2, 0, 0.5), values(2, 3, 3)))


@renorm.batches("renorm")
def renorm_slices(operator: Any, x: Tensor, p: float, dim: int, limit: float) -> Any:
    dim = dim % (x.dim() - 1) + 1
    slices = x.movedim(dim, 1)
    return operator(slices.flatten(0, 1), p, 0, limit).reshape(slices.shape).movedim(1, dim)
