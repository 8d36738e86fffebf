"""One table of planted faults and sound functions. The engine, the probe and `check` must all agree with it."""

from typing import NamedTuple

import torch
from torch.nn import functional as F


def custom(forward, backward=None, jvp=None, vmap=None):
    """An autograd.Function, whose formulas take the gradient or the tangent, and the input."""

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    members = {
        "forward": lambda x: forward(x),
        "setup_context": setup_context,
        "backward": backward and (lambda ctx, gradient: backward(gradient, *ctx.saved_tensors)),
        "jvp": jvp and (lambda ctx, tangent: jvp(tangent, *ctx.saved_tensors)),
        "vmap": vmap and (lambda info, dims, x: (vmap(x), dims[0])),
    }
    methods = {name: staticmethod(member) for name, member in members.items() if member}
    function = type("Custom", (torch.autograd.Function,), {**methods, "generate_vmap_rule": vmap is None})
    return lambda x: function.apply(x)


def slope(factor, only=None):
    """A formula for the square's derivative, which is right with a factor of 2."""
    return lambda vector, x: (factor if only in (None, x.dtype) else 2) * vector * x.conj()


def scaled_in(dtype, factor):
    return lambda x: x.square() * (factor if x.dtype == dtype else 1)


def wrong_primal(x):
    return x.square() + float(torch._C._are_functorch_transforms_active())


def scaled_without_gradient(x):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True)
    return x / scale


def logged(function):
    """The function also reads values in Python, which have no effect on its result."""
    return lambda x: (x.sum().item(), x.norm().detach().item(), function(x))[-1]


def ill_conditioned(x):
    steps = torch.arange(4, dtype=x.dtype)
    hilbert = 1 / (steps[:, None] + steps + 1)
    return (x @ hilbert @ hilbert) @ torch.linalg.inv(hilbert @ hilbert)


def padded(x):
    return F.embedding(torch.tensor([0, 1, 0]), x.reshape(-1, 2), padding_idx=0)


def power_with_slope(factor):
    """Its first element's derivative overflows. In float32, that of the others is off by `factor`."""

    def tangent(t, x):
        return 46 * x**45 * t * torch.where(x > 2, 1, factor if x.dtype == torch.float32 else 1)

    return custom(lambda x: x**46, jvp=tangent)


RIGHT = slope(2)
FIRST_ORDER = ("vmap", "vjp", "jvp")


class Case(NamedTuple):
    function: object
    wrong: tuple = ()
    """The transforms whose result is wrong."""
    works: tuple = ()
    dtype: torch.dtype = torch.float32


FAULTS = {
    "batching_in_float32": Case(custom(torch.square, RIGHT, RIGHT, scaled_in(torch.float32, 1.5)), ("vmap",), ("vjp",)),
    "batching_in_bfloat16": Case(
        custom(torch.square, RIGHT, RIGHT, scaled_in(torch.bfloat16, 100)), ("vmap",), ("vjp", "jvp"), torch.bfloat16
    ),
    "tangent_in_float32": Case(
        custom(torch.square, RIGHT, slope(3, torch.float32)), ("jvp", "vmapjvp"), ("vjp", "vmap")
    ),
    "gradient_in_bfloat16": Case(
        custom(torch.square, slope(20, torch.bfloat16), RIGHT), ("vjp",), ("jvp",), torch.bfloat16
    ),
    "wrong_primal": Case(wrong_primal, FIRST_ORDER),
    "lone_backward": Case(custom(torch.square, slope(5)), ("vjp", "vmapvjp", "vjpvjp"), ("vmap",)),
    "both_modes": Case(custom(torch.square, slope(2.1), slope(2.1)), ("vjp", "jvp"), ("vmap",)),
    "complex_backward": Case(custom(torch.square, lambda g, x: 2 * g * x), ("vjp",), ("vmap",), torch.complex64),
    "frozen_second_order": Case(
        custom(torch.square, lambda g, x: 2 * g * x.detach(), lambda t, x: 2 * t * x.detach()),
        ("jvpvjp", "vjpvjp", "vjpjvp", "jacfwd(jacrev)"),
        FIRST_ORDER,
    ),
    "wrong_beside_a_log": Case(logged(custom(torch.square, slope(5))), ("vjp",)),
    "nan_tangent": Case(custom(torch.square, RIGHT, slope(float("nan"))), ("jvp",), ("vjp",)),
}
_EVERYTHING = (*FIRST_ORDER, "vmapvjp", "vmapjvp", "jvpvjp", "vjpvjp", "hessian")
SOUND = {
    "smooth": Case(torch.sin, works=(*_EVERYTHING, "jvpjvp", "vjpjvp", "vjpvmap", "jacrev(jacfwd(grad))")),
    "half": Case(torch.sin, works=_EVERYTHING, dtype=torch.bfloat16),
    "complex": Case(torch.sin, works=_EVERYTHING, dtype=torch.complex64),
    "to_complex": Case(torch.fft.rfft, works=(*_EVERYTHING, "jacrev", "jacfwd")),
    "cancellation": Case(lambda x: (x + 1e4).square().mean(-1) - (x + 1e4).mean(-1).square(), works=FIRST_ORDER),
    "ill_conditioned": Case(ill_conditioned, works=FIRST_ORDER),
    "kinks": Case(lambda x: (x * 0).abs() + x.clamp(0, 1), works=_EVERYTHING),
    "detach": Case(lambda x: x + (x.round() - x).detach(), works=_EVERYTHING),
    "no_grad": Case(scaled_without_gradient, works=FIRST_ORDER),
    "python_scale": Case(lambda x: x.exp() * x.norm().detach().item(), works=("vjp", "jvp")),
    "straight_through": Case(custom(torch.round, lambda g, x: g, lambda t, x: t), works=FIRST_ORDER),
    "reversal": Case(custom(torch.clone, lambda g, x: -g, lambda t, x: -t), works=FIRST_ORDER),
    "padding_idx": Case(padded, works=FIRST_ORDER),
    "huge_mask": Case(lambda x: torch.where(x > 0, x, -1e18), works=("vjp", "jvp", "grad")),
    "through_half": Case(lambda x: x.bfloat16().to(x.dtype) * 2, works=FIRST_ORDER),
}
CASES = FAULTS | SOUND
