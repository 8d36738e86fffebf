"""Operators that are made of others, which vmap has not been told to look into, and in-place forms of others."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.internals.tensors import tensors_in, with_tensors
from opmatrix.polyfills.batching import run_decomposed, run_like_loop
from opmatrix.polyfills.calls import (
    batch_levels,
    batched,
    batched_innermost,
    called_from,
    differentiated,
    forward_mode,
    values_in_batch,
)
from opmatrix.polyfills.rule import Rule, Values, try_jvp, try_vmap

composites = Rule(
    "composites",
    "Composite operators such as kl_div, isclose, stft and column_stack fall back or raise.",
    lambda values: try_vmap(torch.diagflat, values(2, 3)),
)
composites.decomposes(
    *("kl_div", "margin_ranking_loss", "triplet_margin_loss", "isclose", "cummaxmin_backward", "chalf"),
    *("diagflat", "column_stack", "chain_matmul", "moveaxis.int", "moveaxis.intlist", "linalg_tensorsolve"),
    *("stft", "stft.center", "fft_ihfft2", "fft_ihfftn", "conj_physical", "orgqr", "norm_except_dim"),
)

view_copies = Rule(
    "view_copies",
    "t_copy, permute_copy and other copies of views fall back.",
    lambda values: try_vmap(torch.t_copy, values(2, 3, 3)),
)


def _copy_of(view: Any, x: Tensor, *args: Any) -> Tensor:
    """All but `unsqueeze` leave a 0-d tensor as it is, which some of torch's batching rules refuse to do."""
    return (view(x, *args) if x.dim() else x).clone()


def _has_a_batch(x: Tensor, *args: Any) -> bool:
    """A tangent may be batched where its primal is not."""
    return batched(x) or (bool(dispatch.vmap_sizes()) and forward_mode(x))


for _name in ("t", "transpose.int", "permute", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims", "select.int"):
    _view, _dot, _overload = _name.partition(".")
    view_copies.rewrites(f"{_view}_copy{_dot}{_overload}", when=_has_a_batch, exact=True)(
        partial(_copy_of, getattr(torch, _view))
    )


def _checks_case(values: Values) -> None:
    try_vmap(lambda x: torch.cov(x, aweights=x[0]), values(2, 2, 3))


argument_checks = Rule(
    "argument_checks",
    "gaussian_nll_loss, cov and istft check their arguments' values, which raises under vmap.",
    _checks_case,
)


@argument_checks.redirects("is_nonzero", when=lambda x: batched(x) and called_from(F.gaussian_nll_loss))
def some_variance_is_negative(negative: Tensor) -> bool:
    return any(values_in_batch(negative))


argument_checks.decomposes("cov", "istft")


@argument_checks.redirects("equal", when=lambda a, b: batched(a, b) and called_from(run_decomposed))
def equal_in_every_sample(a: Tensor, b: Tensor) -> Any:
    """These operators check their arguments' values with `equal`. It has an answer when the samples agree."""
    answers = set(values_in_batch((a == b).all()))
    return answers.pop() if len(answers) == 1 else NotImplemented


def _bilinear_case(values: Values) -> None:
    try_vmap(lambda x: F.bilinear(x, x, values(2, 3, 3)), values(2, 3))


bilinear = Rule("bilinear", "bilinear has no batching rule.", _bilinear_case)
bilinear.decomposes("bilinear")


@bilinear.batches("_trilinear", checked=False)
def trilinear(operator: Any, a: Tensor, b: Tensor, c: Tensor, *dims: Any) -> Any:
    """The kernel broadcasts over any leading dimension, so only the numbers of the others change."""
    *lists, unrolled = dims
    return operator(a, b, c, *([dim + (dim >= 0) for dim in part] for part in lists), unrolled + 1)


def _tbc_case(values: Values) -> None:
    try_jvp(lambda x: torch.conv_tbc(x, values(2, 2, 2), values(2)), values(3, 1, 2))


conv_tbc = Rule("conv_tbc", "conv_tbc has no batching rule and no forward mode.", _tbc_case)


@conv_tbc.differentiates("conv_tbc", when=differentiated)
@conv_tbc.rewrites("conv_tbc")
def time_major_convolution(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Any:
    if 0 in (x.numel(), weight.numel()) or len(x) + 2 * padding < len(weight):
        return NotImplemented
    length = len(x) + 2 * padding - len(weight) + 1
    # Each product is padded, and not the input, so that a weight is never multiplied by the padding.
    shifted = (
        F.pad(x @ tap, (0, 0, 0, 0, padding, padding))[start : start + length] for start, tap in enumerate(weight)
    )
    return sum(shifted, bias)


renorm = Rule(
    "renorm", "renorm has no batching rule.", lambda values: try_vmap(lambda x: x.renorm(2, 0, 0.5), values(2, 3, 3))
)


@renorm.batches("renorm")
def renorm_slices(operator: Any, x: Tensor, p: float, dim: int, limit: float) -> Any:
    dim = dim % (x.dim() - 1) + 1
    slices = x.movedim(dim, 1)
    return operator(slices.flatten(0, 1), p, 0, limit).reshape(slices.shape).movedim(1, dim)


in_place = Rule(
    "in_place",
    "Many in-place operators, such as clamp_, addcmul_ and tril_, have no batching rule.",
    lambda values: try_vmap(lambda x: x.clone().tril_(), values(2, 3, 3)),
    family="in_place",
)
_WITHOUT_BATCHING_RULE = (
    *("acosh_", "asinh_", "atanh_", "fix_", "negative_", "square_", "conj_physical_", "clamp_", "clamp_.Tensor"),
    *("addbmm_", "addcdiv_", "addcmul_", "addmm_", "addmv_", "addr_", "baddbmm_", "lerp_.Scalar", "lerp_.Tensor"),
    *(f"{name}_.Tensor" for name in ("eq", "ne", "ge", "gt", "le", "lt", "fmod", "remainder", "xlogy")),
    *("hypot_", "igamma_", "igammac_", "nextafter_", "cumsum_", "tril_", "triu_", "renorm_", "put_", "index_copy_"),
    *("scatter_.src", "scatter_.value", "masked_fill_.Tensor"),
)
_WITHOUT_DERIVATIVE = (
    *("cumprod_", "heaviside_", "hardsigmoid_", "index_reduce_", "masked_scatter_", "scatter_reduce_.two", "sinc_"),
    "index_fill_.int_Tensor",
)


def _writes_to_batch(x: Tensor, *args: Any, **kwargs: Any) -> bool:
    return batched_innermost(x)


def _is_transformed(x: Tensor, *args: Any, **kwargs: Any) -> bool:
    return batched_innermost(x) or (x.is_floating_point() and differentiated(x, *args))


@in_place.intercepts(*_WITHOUT_BATCHING_RULE, when=_writes_to_batch)
@in_place.intercepts(*_WITHOUT_DERIVATIVE, when=_is_transformed)
def through_a_copy(overload: dispatch.Overload, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    others = tensors_in(args)
    if not batch_levels(others) <= batch_levels(x):
        return NotImplemented  # no batch fits into a tensor that lacks it
    if any(other is not x and dispatch.shares_memory(x, other) for other in others):
        return NotImplemented  # only the kernel can tell whether they overlap
    if any(_promotes_differently_in_a_batch(x, other) for other in others):
        return NotImplemented
    name = overload.operator.overloadpacket.__name__.removesuffix("_")
    out_of_place = getattr(torch, name, None) or getattr(F, name)

    def compute() -> Any:
        # A backward formula may need the old values.
        old = x.clone() if differentiated(x, *args) else x
        # With beta=0 the kernels ignore a NaN in the target, but the batching rules multiply it.
        first = torch.where(x.new_zeros((), dtype=torch.bool), old, 0) if kwargs.get("beta") == 0 else old
        with dispatch.without_autocast():
            return out_of_place(first, *with_tensors(args, lambda other: old if other is x else other), **kwargs)

    result = run_like_loop(compute, overload, (x, *args), kwargs)
    return x.copy_(result) if result is not NotImplemented and result.shape == x.shape else NotImplemented


def _promotes_differently_in_a_batch(x: Tensor, other: Tensor) -> bool:
    """A 0-d tensor gives way in type promotion. A batch of them does not, and some batching rules forget that."""
    is_operand = other.is_floating_point() == x.is_floating_point() and other.dtype != torch.bool
    return is_operand and other.dtype != x.dtype and (x.dim() == 0) != (other.dim() == 0)
