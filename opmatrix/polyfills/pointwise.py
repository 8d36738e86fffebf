"""Elementwise operators."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, special
from torch.func import grad, jacfwd, jacrev, jvp

from opmatrix.internals.tensors import tensors_in, with_tensors
from opmatrix.polyfills.batching import with_rank
from opmatrix.polyfills.calls import differentiated, forward_mode, second_order
from opmatrix.polyfills.rule import Rule, Values, expect_equal, try_forward_twice, try_hvp, try_jvp, try_vmap

special_functions = Rule(
    "special_functions",
    "The orthogonal polynomials, airy_ai and log_ndtr have no batching rule.",
    lambda values: try_vmap(special.log_ndtr, values(2, 3)),
)
_POLYNOMIALS = [
    *(f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"),
    *("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"),
]


@special_functions.batches(
    *(f"special_{name}{overload}" for name in _POLYNOMIALS for overload in ("", ".x_scalar", ".n_scalar")),
    *("special_airy_ai", "special_log_ndtr", "_conj_physical"),
)
def elementwise(operator: Any, *args: Any) -> Any:
    rank = max(tensor.dim() for tensor in tensors_in(args))
    tensors = tensors_in(args)
    if len(tensors) == 2:  # in a sample, a 0-d tensor gives way in type promotion
        dtype = torch.result_type(tensors[0][0], tensors[1][0])
        args = with_tensors(args, lambda x: x.to(dtype))
    return operator(*with_tensors(args, lambda x: with_rank(x, rank)))


glu = Rule(
    "glu",
    "The forward formula of glu has no batching rule and no forward mode.",
    lambda values: try_forward_twice(F.glu, values(4)),
)


@glu.differentiates("glu", when=forward_mode)
def gated(x: Tensor, dim: int) -> Tensor:
    value, gate = x.tensor_split(2, dim)
    return value * gate.sigmoid()


hardsigmoid = Rule(
    "hardsigmoid", "hardsigmoid has no second derivative.", lambda values: try_hvp(F.hardsigmoid, values(3))
)


@hardsigmoid.differentiates("hardsigmoid", when=second_order)
def clipped_line(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 3, x / 6, 0.0)


def _sinc_case(values: Values) -> None:
    zero = values(1) * 0
    expect_equal(jvp(grad(lambda x: x.sinc().sum()), (zero,), (zero + 1,))[1], zero - math.pi**2 / 3)


sinc = Rule("sinc", "The second derivative of sinc is NaN at zero.", _sinc_case)


@sinc.differentiates("sinc", "special_sinc", when=second_order)
def sine_over_argument(x: Tensor) -> Tensor:
    """Near zero the quotient's derivatives cancel, so its series is summed there."""
    angle = x * math.pi
    near = angle.abs() < 1
    small, large = torch.where(near, angle, 0.0), torch.where(near, 1.0, angle)
    series = torch.ones_like(small)
    for n in range(20, 0, -2):
        series = 1 - series * small * small / (n * (n + 1))
    return torch.where(near, series, large.sin() / large)


def _large_case(values: Values) -> None:
    large = values(2) + 100
    for function in (F.mish, lambda x: torch.logaddexp(x, -x)):
        expect_equal(jacfwd(jacrev(function))(large), large.new_zeros(2, 2, 2))


large_arguments = Rule(
    "large_arguments", "Second derivatives of mish and logaddexp are NaN for large arguments.", _large_case
)


@large_arguments.differentiates("mish", when=second_order)
def mish(x: Tensor) -> Tensor:
    return x * F.softplus(x.clamp_max(20), threshold=21).tanh()


@large_arguments.differentiates("logaddexp", when=second_order)
def logaddexp(a: Tensor, b: Tensor) -> Any:
    if not (a.is_floating_point() and b.is_floating_point()):
        return NotImplemented
    return torch.where(a > b, a, b) + (torch.where(a > b, b - a, a - b)).exp().log1p()


def _power_case(values: Values) -> None:
    exponent = values() + 2j
    tangent = jvp(lambda x: x.pow(exponent), (values(2),), (values(2),))[1]
    expect_equal(tangent, exponent * values(2).pow(exponent))


complex_power = Rule("complex_power", "The tangent of a real number to a complex power is wrong.", _power_case)


def _real_base(x: Any, exponent: Any) -> bool:
    complex_exponent = exponent.is_complex() if isinstance(exponent, Tensor) else isinstance(exponent, complex)
    return complex_exponent and isinstance(x, Tensor) and x.is_floating_point() and forward_mode(x, exponent)


@complex_power.redirects("pow.Tensor_Tensor", when=_real_base)
def power(x: Tensor, exponent: Any) -> Tensor:
    return x.to(torch.result_type(x, exponent)).pow(exponent)


# Nearly every program takes a tensor to the power of a number, so for a number the rule is on the methods.
@complex_power.patches("torch.Tensor.pow", "torch.Tensor.__pow__")
def power_method(original: Any, x: Tensor, exponent: Any) -> Any:
    return power(x, exponent) if isinstance(exponent, complex) and _real_base(x, exponent) else NotImplemented


def _dtype_case(values: Values) -> None:
    expect_equal(jvp(lambda x: x * 0.25, (values(),), (values(),))[1], values() * 0.25)


tangent_dtype = Rule(
    "tangent_dtype",
    "A tangent can have another dtype than its primal, as for a 0-d tensor times a number.",
    _dtype_case,
)


@tangent_dtype.patches("torch.autograd.forward_ad.unpack_dual", compiled=True)
def unpack_dual(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Many formulas share this fault, so it is corrected where `jvp` takes its results."""
    dual = original(*args, **kwargs)
    if dual.tangent is None or dual.tangent.dtype == dual.primal.dtype:
        return NotImplemented
    if dual.tangent.is_complex() and not dual.primal.is_complex():
        return NotImplemented
    return type(dual)(dual.primal, dual.tangent.to(dual.primal.dtype))


steps = Rule(
    "step_functions",
    "floor_divide and heaviside raise, although their derivative is zero between the steps.",
    lambda values: try_jvp(lambda x: x // 0.25, values(3)),
)


def _real_and_differentiated(x: Any, other: Any) -> bool:
    return any(tensor.is_floating_point() for tensor in tensors_in((x, other))) and differentiated(x, other)


@steps.redirects("floor_divide", "floor_divide.Scalar", when=_real_and_differentiated)
def floor_divide(x: Any, other: Any) -> Tensor:
    return torch.div(x, other, rounding_mode="floor")


@steps.differentiates("heaviside", when=_real_and_differentiated)
def heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return torch.where(x == 0, at_zero, x.sign().relu())
