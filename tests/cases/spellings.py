"""More ways to write the patterns of `patterns.py`. Each function takes one float64 vector of four numbers."""

import contextlib
import copy
import inspect
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

F64 = torch.float64
W = torch.randn(4, 4, dtype=F64, generator=torch.Generator().manual_seed(1))


def _layer():
    layer = nn.utils.skip_init(nn.Linear, 4, 4, dtype=F64)
    layer.load_state_dict({"weight": W / 2, "bias": W[0]})
    return layer


LAYER = _layer()


# Reading values, and shapes that depend on them


def by_tolist(x):
    return x.sin() * sum((x > 0).tolist())


def by_equal(x):
    return x.sin() if torch.equal(x > 0, x > 0.3) else x.exp()


def by_allclose(x):
    return x.sin() if torch.allclose(x, x.abs()) else x.exp()


def contains(x):
    return x.sin() if 0 in x.argsort()[:2] else x.cos()


def py_max(x):
    return max(x[0], x[1]) * x + min(x)


def py_sorted(x):
    return torch.stack(sorted(x)).cumsum(0).sin()


def by_range(x):
    for _ in range(x.argmax()):
        x = x.sin() * 2
    return x * x


def swallow(x):
    try:
        return x.sin() if x[0] > 0 else x.cos()
    except Exception:
        return x * 0


def bare_swallow(x):
    try:
        return x.sin() if x[0] > 0 else x.cos()
    except BaseException:
        return x * 0


def swallow_write(x):
    y = torch.zeros(4, dtype=F64)
    with contextlib.suppress(Exception):
        y[:2] = x[:2].sin()
    return y * x


def nan_branch(x):
    return x[0].sqrt() * x if x[0] > 0 else (-x[0]).log() * x


def masked_select(x):
    return x.masked_select(x > 0).exp().sum() + x.sin().sum()


def by_nonzero(x):
    return x[(x > 0).nonzero().flatten()].exp().sum() + x.sin().sum()


def nonzero_t(x):
    return x.view(2, 2)[torch.nonzero(x.view(2, 2) > 0, as_tuple=True)].exp().sum() + x.sin().sum()


def mask2d(x):
    return (
        (x[:, None] * W)[:, x > 0].sin().sum()
        + (x[:, None] * W)[..., x < 0].cos().sum()
        + (x[:, None] * W)[x[:, None] * W > 0].exp().sum()
    )


def const_mask(x):
    return W[x > 0].sum(0) * x.sin()


def by_unique(x):
    u, inv, c = torch.unique((x * 1.5).long(), return_inverse=True, return_counts=True)
    return x.sin() * c[inv] * u.sum()


def unique_consecutive(x):
    return x.sin() * len(torch.unique_consecutive(x > 0))


def unique_rows(x):
    return x.sin() * len(torch.unique((x > 0).long().view(2, 2), dim=0)) * torch.argwhere(x > 0).sum()


def bincount(x):
    return x.sin() * torch.bincount((x.abs() * 2).long()).float().mean()


def ragged_repeats(x):
    return x.repeat_interleave((x > 0).long() + 1).sin().sum()


def one_hot_auto(x):
    return x.sin() * F.one_hot(x.argmax()).shape[0]


def topk_k(x):
    return x.topk(int((x > 0).sum().clamp(min=1))).values.sin().sum()


def arange_n(x):
    return x.sin() * torch.arange(x.argmax() + 1).sum()


def zeros_n(x):
    return torch.cat([x.sin(), torch.ones(x.argmin(), dtype=F64)]).mean()


def formatted(x):
    s = f"{x.argmax()}"
    return x.sin() * int(s)


def by_float(x):
    return x.sin() * math.exp(float(x[0].detach()))


def by_int(x):
    return x.sin() * int(x[0].detach())


# Writing into fresh tensors


def write_iadd(x):
    h = W[0] * 2
    h += x.sin()
    return h * h


def write_fill(x):
    m = torch.ones(4, dtype=F64)
    m.masked_fill_(x > 0, 0.0)
    return m * x.sin()


def write_scatter(x):
    return torch.zeros(4, dtype=F64).scatter_(0, x.argmax()[None], 1.0) * x.sin()


def write_scatter_add(x):
    return torch.zeros(2, dtype=F64).scatter_add_(0, (x > 0).long(), x.sin())


def write_index_put(x):
    o = torch.zeros(4, dtype=F64)
    o[x.argsort()] = x.sin()
    return o * x


def write_maskfill(x):
    o = torch.ones(4, dtype=F64)
    o[x > 0] = 3
    return o * x.sin()


def write_diag(x):
    o = W.clone()
    o.diagonal().add_(x.exp())
    return o.inverse() @ x


def write_list(x):
    o = torch.tensor([0.0, 0, 0, 0], dtype=F64)
    o[1] = x[0].sin()
    o[2:] = x[:2] ** 3
    return o


def write_numpy(x):
    o = torch.from_numpy(np.zeros(4))
    o[1] = x[0].sin()
    return o * x


def write_rec(x):
    o = torch.empty(4, dtype=F64)
    o[0] = x[0]
    for i in range(1, 4):
        o[i] = (o[i - 1].clone() * x[i]).sin()
    return o


def write_foreach(x):
    o = [torch.zeros(4, dtype=F64)]
    torch._foreach_add_(o, [x.sin()])
    return o[0] * x


def write_T(x):
    o = torch.zeros(4, 2, dtype=F64).T
    o[0] = x.sin()
    return o.T.view(-1)[::2] * x


def out_empty(x):
    o = torch.empty(0, dtype=F64)
    torch.mul(x.detach(), 2, out=o)
    return o * x.sin()


def out_tuple(x):
    v, i = torch.empty(4, dtype=F64), torch.empty(4, dtype=torch.long)
    torch.sort(x.detach(), out=(v, i))
    return x[i].sin() * v


def tensor_nested(x):
    d = x.detach()
    return torch.tensor([[d[0], 1.0], [0, d[1]]], dtype=F64) @ x[:2].sin()


def new_tensor(x):
    return x.new_tensor([x[0].detach(), 2.0]) * x[:2].sin()


# Functions and operators with their own derivative


class SeveralOutputs(Function):
    @staticmethod
    def forward(ctx, x, w):
        y = (w @ x).exp()
        ctx.save_for_backward(x, w, y)
        i = y.argmax()
        ctx.mark_non_differentiable(i)
        return y, i, "s"

    @staticmethod
    def backward(ctx, g, _, __):
        _, w, y = ctx.saved_tensors
        if ctx.needs_input_grad[1]:
            raise ValueError("no")
        return w.T @ (g * y), None


def function_multi(x):
    y, i, _ = SeveralOutputs.apply(x, W)
    return y * i


class StraightThrough(Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g


def function_ste(x):
    return StraightThrough.apply(x * 2).sin()


class Reversal(Function):
    @staticmethod
    def forward(ctx, x, a):
        ctx.a = a
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -ctx.a * g, None


def function_rev(x):
    return Reversal.apply(x.sin(), 0.5) ** 2


class Clip(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-0.5, 0.5)


def function_clip(x):
    return Clip.apply(x.sin())


class Dirty(Function):
    @staticmethod
    def forward(ctx, x):
        x.exp_()
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


def function_dirty(x):
    y = x * 1
    Dirty.apply(y)
    return y * x


class KeepsANumber(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.s = x.abs().max().item()
        ctx.x = x
        return x.sin() / ctx.s

    @staticmethod
    def backward(ctx, g):
        return g * ctx.x.cos() / ctx.s


def function_item(x):
    return KeepsANumber.apply(x)


class MaskedBackward(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp(min=0)

    @staticmethod
    def backward(ctx, g):
        g = g.clone()
        g[ctx.saved_tensors[0] < 0] = 0
        return g


def function_relu(x):
    return MaskedBackward.apply(x) ** 3


class AsksRequiresGrad(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.need = x.requires_grad
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return g * x.cos() if ctx.need and x.requires_grad else None


def function_that_asks(x):
    return AsksRequiresGrad.apply(x)


class InNumPy(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.a = x.detach().numpy().copy()
        return torch.from_numpy(np.sin(ctx.a))

    @staticmethod
    def backward(ctx, g):
        return torch.from_numpy(g.detach().numpy() * np.cos(ctx.a))


def function_np_first_order_only(x):
    return InNumPy.apply(x) * x


class Once(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


def function_once_first_order_only(x):
    return Once.apply(x) + x**3


def function_once_loop_first_order_only(x):
    return Once.apply(x) * float(np.sum(x.detach().numpy())) + x**3


def function_np_loop_first_order_only(x):
    return InNumPy.apply(x) * float(np.sum(x.detach().numpy())) + x**3


class AutogradInBackward(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(x.sin(), x, g)


def function_redo_first_order_only(x):
    return AutogradInBackward.apply(x) * x


class WithJvp(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x**4

    @staticmethod
    def backward(ctx, g):
        return g * 4 * ctx.saved_tensors[0] ** 3

    @staticmethod
    def jvp(ctx, g):
        return g * 4 * ctx.saved_tensors[0] ** 3


def function_jvp(x):
    return WithJvp.apply(x)


class Native(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, p=4):
        return x**p

    @staticmethod
    def setup_context(ctx, i, o):
        ctx.save_for_backward(i[0])
        ctx.save_for_forward(i[0])

    @staticmethod
    def backward(ctx, g):
        return g * 4 * ctx.saved_tensors[0] ** 3, None

    @staticmethod
    def jvp(ctx, g, _):
        return g * 4 * ctx.saved_tensors[0] ** 3


def function_native(x):
    return Native.apply(x)


class ComplexSquare(Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z * z

    @staticmethod
    def backward(ctx, g):
        return g * 2 * ctx.saved_tensors[0].conj()


def function_complex(x):
    return torch.view_as_real(ComplexSquare.apply(torch.complex(x[:2], x[2:]))).flatten().sin()


@torch.library.custom_op("opmatrix_spellings::scaled_sine", mutates_args=())
def scaled_sine(x: torch.Tensor, k: float = 2.0, *, s: int = 1) -> torch.Tensor:
    return (x * k).sin() * s


def _setup(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.k = inputs[1]
    ctx.s = keyword_only_inputs["s"]


scaled_sine.register_autograd(
    lambda ctx, g: (g * (ctx.saved_tensors[0] * ctx.k).cos() * ctx.k * ctx.s, None), setup_context=_setup
)


def operator_kw(x):
    return scaled_sine(x, s=3) * scaled_sine(W[0])


def operator_ns(x):
    return torch.ops.opmatrix_spellings.scaled_sine(x) * torch.ops.opmatrix_spellings.scaled_sine.default(x, 3.0)


torch.library.define("opmatrix_spellings::low", "(Tensor x) -> Tensor")
torch.library.impl("opmatrix_spellings::low", "cpu", lambda x: x.sin())
torch.library.register_autograd(
    "opmatrix_spellings::low",
    lambda ctx, g: g * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def operator_low(x):
    return torch.ops.opmatrix_spellings.low(x) * x


@torch.library.custom_op("opmatrix_spellings::product", mutates_args=())
def product(xs: list[torch.Tensor]) -> torch.Tensor:
    return xs[0] * xs[1]


product.register_autograd(
    lambda ctx, g: [g * ctx.saved_tensors[1], g * ctx.saved_tensors[0]],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[0]),
)


def operator_list(x):
    return product([x, x.sin()])


# Checkpoints


def _checkpoint(f, *a, **k):
    return checkpoint(f, *a, use_reentrant=False, **k)


def checkpoint_closure(x):
    h = x.sin()
    return _checkpoint(lambda y: (y * h).tanh(), x.cos())


def checkpoint_module(x):
    return _checkpoint(LAYER, x.sin()).tanh()


def checkpoint_nested(x):
    return _checkpoint(lambda y: _checkpoint(lambda z: (z * y).sin(), y.exp()) * x, x)


def checkpoint_branch(x):
    return _checkpoint(lambda y: y.sin() if y[0] > 0 else y.exp(), x)


def checkpoint_fn(x):
    return _checkpoint(lambda y: SeveralOutputs.apply(y.sin(), W)[0] * Native.apply(y), x)


def checkpoint_fresh(x):
    return _checkpoint(write_iadd, x)


def checkpoint_mask(x):
    return _checkpoint(const_mask, x)


def checkpoint_dict(x):
    r = _checkpoint(lambda d, k: {"a": d["x"].sin() * k, "b": d["x"].abs().sqrt(), "c": d["x"], "n": 3}, {"x": x}, k=x)
    return r["a"] * r["c"]


SCRIPTED = torch.jit.CompilationUnit(
    "def f(a,b):\n  return a.sin()*b\ndef g(x):\n  if bool(x[0]>0):\n    return x.sin()\n  return x.cos()\n"
)


def checkpoint_script(x):
    h = x.cos()

    def segment(y):
        with torch.jit.optimized_execution(False):  # or its second run saves other tensors than its first
            return SCRIPTED.f(y.exp(), h).tanh()

    return _checkpoint(segment, x)


def script_branch(x):
    return SCRIPTED.g(x)


def checkpoint_late(x):
    for k in (x.sin(), x.cos()):
        x = _checkpoint(lambda y, k=k: (y * k).sin(), x)
    return x


def checkpoint_vmap(x):
    return _checkpoint(lambda y: torch.vmap(torch.sin)(y.exp()) * y, x)


# Autograd inside, hooks, and the rest


def autograd_detached(x):
    with torch.enable_grad():
        y = x.detach().requires_grad_()
        return torch.autograd.grad(y.sin().sum(), y)[0] * x**2


def autograd_factory(x):
    return x.sin() * torch.ones(4, dtype=F64, requires_grad=True)


def autograd_cond(x):
    with torch.enable_grad():
        y = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(y.sin().sum(), y, create_graph=True)[0]


def autograd_nograph(x):
    y = x.clone().requires_grad_()
    return torch.autograd.grad(y.sin().sum(), y)[0] * x**2


def autograd_backward(x):
    y = x.detach().requires_grad_()
    y.sin().sum().backward()
    return y.grad * x**2


def autograd_setter(x):
    y = x.detach()
    y.requires_grad = True
    return torch.autograd.grad(y.sin().sum(), y)[0] * x**2


def autograd_param(x):
    return torch.autograd.grad(LAYER(x).sin().sum(), LAYER.bias, create_graph=True, allow_unused=True)[0]


def autograd_functional(x):
    return torch.autograd.functional.jacobian(lambda y: y.sin() * y[0], x, create_graph=True).sum(0)


HOOKED = _layer()
HOOKED.register_full_backward_hook(lambda m, i, o: None if i[0] is None else (i[0] * 2,))


def hook_scale(x):
    return HOOKED(x.sin()).tanh()


def tensor_hook(x):
    y = x.sin()
    if y.requires_grad:
        y.register_hook(lambda g: g * 1)
    if y.requires_grad:
        y.retain_grad()
    return y * x


def data_write(x):
    y = x.sin() * 1
    y.data.clamp_(-0.5, 0.5)
    return y * x


def data_set(x):
    y = x.sin() * 1
    y.data = y.data.round()
    return y * x


def np_const(x):
    return x.sin() * torch.from_numpy(np.cumsum(torch.arange(4.0).numpy()))


def by_deepcopy(x):
    return x.sin() * copy.deepcopy(x.detach())


def cat_dist(x):
    return torch.distributions.Categorical(logits=x).entropy() + torch.distributions.MultivariateNormal(
        x, torch.diag(x.exp())
    ).log_prob(W[0])


def packed(x):
    p = nn.utils.rnn.pack_padded_sequence(x.sin().view(4, 1, 1), x.argmax()[None] + 1)
    return p.data.sum() * x


def inner_grad(x):
    return torch.func.grad(lambda y: y[y > 0].pow(4).sum() + y.sin().sum())(x)


PATTERNS = [
    value
    for name, value in list(globals().items())
    if inspect.isfunction(value) and value.__module__ == __name__ and name[0] != "_"
]
