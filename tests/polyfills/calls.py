"""A call for every operator that a rule stands in for, and the kinds of input that have broken formulas before.

A call is a function of tensors, and a function that draws those tensors from a `Draw`.
"""

import math
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import linalg, nn, special

aten = torch.ops.aten
KINDS = ("ordinary", "offset", "wide", "zeros", "unused NaN")


class Draw:
    """Draws float64 tensors whose numbers are exact in float32."""

    def __init__(self, kind, seed):
        self.kind, self.generator = kind, torch.Generator().manual_seed(seed)

    def plain(self, *shape):
        return torch.randn(shape, generator=self.generator).double()

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator).double()

    def __call__(self, *shape):
        x = self.plain(*shape)
        if self.kind == "offset":
            x = x + 1000
        elif self.kind == "wide":
            x = x * 10 ** (self.uniform(*shape) * 8 - 4)
        elif self.kind == "zeros":
            x = x * (self.uniform(*shape) > 0.4)
        return x.float().double()

    def positive(self, *shape):
        return (self(*shape).abs() + 0.5).float().double()

    def matrix(self, *shape):
        """Far from singular, but badly scaled by rows and columns where the kind is wide."""
        a = self.plain(*shape) * 0.3 + 2 * torch.eye(*shape[-2:])
        if self.kind == "wide":
            a = a * 10 ** (self.uniform(shape[-2], 1) * 6 - 3) * 10 ** (self.uniform(shape[-1]) * 6 - 3)
        return (a + 100 * (self.kind == "offset")).float().double()

    def indices(self, size, *shape):
        return torch.randint(size, shape, generator=self.generator)

    def distinct(self, size, count):
        return torch.randperm(size, generator=self.generator)[:count]

    def mask(self, *shape):
        return self.uniform(*shape) > 0.5

    def unused(self, x, where):
        """`where` indexes, or masks, what the operator must not read."""
        if self.kind == "unused NaN":
            x[where] = math.nan
        return x


class Call(NamedTuple):
    function: object
    draw: object
    constant: tuple = ()
    """The floating-point inputs that have no derivative. `...` stands for all."""
    indices: dict = {}  # noqa: RUF012
    """For each input that the operator checks, values that it refuses."""
    shared: tuple = ()
    """The inputs that vmap cannot map over."""
    may_crash: bool = False
    """Whether torch's kernel takes shapes on trust, and crashes on a wrong one."""


def in_place(name, *options, **keywords):
    """The target is given the batch of every other argument, since no batch fits into a tensor that lacks it."""

    def call(x, *others):
        target = x.clone()
        for other in others:
            target = torch.where(other.new_ones((), dtype=torch.bool), target, target)
        return getattr(target, name)(*options, *others, **keywords)

    return call


def channels_last(x):
    return x.movedim(-1, 1)


def layer(module, call=lambda *inputs: (inputs, {})):
    """A function of the layer's inputs, and then of its first weight."""
    module = module.double().eval().requires_grad_(False)
    name = next(iter(dict(module.named_parameters())))

    def run(*inputs):
        weights = {key: weight.to(inputs[0].dtype) for key, weight in module.named_parameters()}
        return torch.func.functional_call(module, weights | {name: inputs[-1]}, *call(*inputs[:-1]))

    return run


def recurrent_weights(d, gates, layers=1):
    return [d.plain(gates * 2, 2) for _ in range(2 * layers)]


def ctc_inputs(d):
    return d.unused(d.plain(4, 2, 3).log_softmax(2), (3, 1)), d.indices(2, 2, 2) + 1


def symmetric(a):
    return a @ a.mT


def ldl_solve(a, b):
    return linalg.ldl_solve(*linalg.ldl_factor_ex(a)[:2], b)


attend = F.scaled_dot_product_attention
VISIBLE = torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 0]]).bool()
PADDING = torch.tensor([[False, False, True], [False, False, False]])
UPPER = torch.ones(3, 3).triu(1).bool()
OFFSETS, STEPS = torch.tensor([0, 2, 2]), torch.tensor([2, 2, 1])
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
POLYNOMIALS = [
    *(f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"),
    *("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"),
]
CASTS = "float double half bfloat16 chalf cfloat cdouble bool byte char short int long clone contiguous cpu to".split()  # noqa: SIM905


def state_of(name, h):
    return (h, h * 2) if name == "lstm" else h


with torch.random.fork_rng():
    torch.manual_seed(0)
    ENCODER_LAYER = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
    PRE_NORM_LAYER = nn.TransformerEncoderLayer(4, 2, 4, 0.0, "gelu", batch_first=True, norm_first=True)
    SELF_ATTENTION = nn.MultiheadAttention(4, 2, batch_first=True)

CALLS = {
    "attention": Call(attend, lambda d: (d.plain(1, 2, 3, 4), d(1, 2, 3, 4), d(1, 2, 3, 4))),
    "attention, a blind row": Call(lambda *qkv: attend(*qkv, VISIBLE), lambda d: (d.plain(1, 2, 3, 4), d.plain(1, 2, 3, 4), d(1, 2, 3, 4))),
    "attention, a learned bias": Call(attend, lambda d: (*d.plain(3, 1, 1, 3, 4), d(3, 3))),
    "attention, grouped and causal": Call(
        lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True, scale=0.3),
        lambda d: (d.plain(1, 4, 2, 4), d.unused(d.plain(1, 2, 4, 4), (0, 0, 3)), d(1, 2, 4, 4)),
    ),
    "attention layer": Call(layer(SELF_ATTENTION, lambda x: ((x, x, x), {"key_padding_mask": PADDING})), lambda d: (d.plain(2, 3, 4), d.plain(12, 4))),
    "encoder layer": Call(layer(PRE_NORM_LAYER, lambda x: ((x, UPPER), {})), lambda d: (d.plain(2, 3, 4), d.plain(12, 4))),
    "encoder": Call(
        layer(nn.TransformerEncoder(ENCODER_LAYER, 1, nn.LayerNorm(4)), lambda x, padding: ((x, None, padding), {})),
        lambda d: (d.plain(2, 3, 4), torch.stack([torch.arange(3) > d.indices(3), d.mask(3) & (torch.arange(3) > 0)]), d.plain(12, 4)), ...,
    ),
    **{
        f"{name} cell": Call(lambda x, h, *w, name=name: getattr(torch, f"{name}_cell")(x, state_of(name, h), *w), lambda d, gates=gates: (d.plain(2, 2), d.plain(2, 2), *recurrent_weights(d, gates)))
        for name, gates in GATES.items()
    },
    **{
        name: Call(
            lambda x, h, *w, name=name: getattr(torch, name)(x, state_of(name, h), w, False, 1, 0.0, True, True, True),
            lambda d, gates=gates: (d.plain(2, 2, 2), d.plain(2, 2, 2), *recurrent_weights(d, gates, 2)), may_crash=True,
        )
        for name, gates in GATES.items()
    },
    **{
        f"{name}, packed": Call(
            lambda x, h, *w, name=name: getattr(torch, name)(x, STEPS, state_of(name, h), w, False, 1, 0.0, True, False),
            lambda d, gates=gates: (d.plain(5, 2), d.plain(1, 2, 2), *recurrent_weights(d, gates)), may_crash=True,
        )
        for name, gates in GATES.items()
    },
    **{
        f"grid_sample, {mode}, {padding}": Call(lambda x, grid, options=(mode, padding): F.grid_sample(x, grid, *options, align_corners=False), lambda d: (d(1, 2, 3, 4), d.plain(1, 2, 2, 2)))
        for mode, padding in (("bilinear", "zeros"), ("nearest", "border"), ("bicubic", "reflection"))
    },
    "grid_sampler_2d": Call(lambda x, grid: torch.grid_sampler_2d(x, grid, 0, 1, True), lambda d: (d.unused(d(1, 1, 4, 4), (0, 0, 0)), d.uniform(1, 2, 2, 2)), may_crash=True),
    "grid_sampler_3d": Call(lambda x, grid: torch.grid_sampler_3d(x, grid, 0, 0, True), lambda d: (d(1, 1, 2, 3, 3), d.uniform(1, 1, 2, 2, 3)), may_crash=True),
    "affine_grid": Call(lambda theta: F.affine_grid(theta, [2, 1, 2, 3], align_corners=False), lambda d: (d(2, 2, 3),)),
    **{f"nearest-exact, {rank}": Call(lambda x: F.interpolate(x, scale_factor=1.7, mode="nearest-exact"), lambda d, rank=rank: (d(1, 2, *[2] * rank),)) for rank in (1, 2, 3)},
    "lanczos": Call(lambda x: F.interpolate(channels_last(x), size=3, mode="lanczos", antialias=True), lambda d: (d(1, 4, 4, 2),)),
    "max_unpool2d": Call(lambda x, at: F.max_unpool2d(x, at.view(1, 2, 2), 2), lambda d: (d(1, 2, 2), d.distinct(16, 4)), indices={1: (16, -1)}),
    "max_unpool3d": Call(lambda x, at: F.max_unpool3d(x, at.view(1, 1, 1, 1, 2), 2), lambda d: (d(1, 1, 1, 1, 2), d.distinct(16, 2)), indices={1: (16,)}),
    "fractional_max_pool2d": Call(lambda x, at: F.fractional_max_pool2d(x, 2, 2, _random_samples=at), lambda d: (d(2, 4, 4), d.uniform(1, 2, 2)), (1,)),
    "fractional_max_pool3d": Call(lambda x, at: F.fractional_max_pool3d(x, 2, 2, _random_samples=at), lambda d: (d(1, 1, 4, 4, 4), d.uniform(1, 1, 3)), (1,)),
    **{f"global pool, {rank}": Call(lambda x, rank=rank: getattr(F, f"adaptive_avg_pool{rank}d")(channels_last(x), 1), lambda d, rank=rank: (d(2, *[2] * rank, 3),)) for rank in (1, 2, 3)},
    "layer_norm": Call(lambda x, w, b: F.layer_norm(x, (4,), w, b), lambda d: (d(2, 4), d.plain(4), d(4))),
    "native_layer_norm": Call(lambda x, w, b: torch.native_layer_norm(x, (4,), w, b, 1e-5)[0], lambda d: (d(2, 4), d.plain(4), d(4))),
    "group_norm": Call(lambda x, w, b: F.group_norm(channels_last(x), 2, w, b), lambda d: (d(1, 2, 2, 4), d.plain(4), d(4))),
    "native_group_norm": Call(lambda x, w, b: torch.native_group_norm(x, w, b, 1, 2, 3, 2, 1e-5)[0], lambda d: (d(1, 2, 3), d.plain(2), d(2)), may_crash=True),
    "batch_norm": Call(lambda x, w, b: F.batch_norm(x, None, None, w, b, True), lambda d: (d(4, 2), d.plain(2), d(2))),
    "batch_norm, eval": Call(lambda x, w, mean: F.batch_norm(x, mean, mean.abs() + 1, w), lambda d: (d(4, 2), d.plain(2), d(2)), (2,)),
    "native_batch_norm": Call(lambda x, w, b: torch.native_batch_norm(x, w, b, None, None, True, 0.1, 1e-5)[0], lambda d: (d(4, 2), d.plain(2), d(2)), may_crash=True),
    "_native_batch_norm_legit": Call(lambda x, w, b: torch._native_batch_norm_legit(x, w, b, torch.zeros(2, dtype=w.dtype), torch.ones(2, dtype=w.dtype), True, 0.1, 1e-5)[0], lambda d: (d(4, 2), d.plain(2), d(2)), may_crash=True),
    "instance_norm": Call(lambda x, w, b: F.instance_norm(x, weight=w, bias=b), lambda d: (d(2, 2, 4), d.plain(2), d(2))),
    "weight_norm": Call(lambda v, g: torch._weight_norm(v, g, 0), lambda d: (d.positive(2, 3), d(2, 1)), may_crash=True),
    **{
        f"embedding_bag, {mode}": Call(
            lambda w, at, offsets, mode=mode: F.embedding_bag(at, w, offsets, mode=mode, padding_idx=3),
            lambda d: (d.unused(d(4, 2), 3), d.indices(4, 5), d.indices(6, 3).sort().values * torch.tensor([0, 1, 1])), indices={1: (4, -1), 2: (6,)},
        )
        for mode in ("sum", "mean", "max")
    },
    "embedding_bag, weighted": Call(
        lambda w, at, scales: F.embedding_bag(at, w, torch.tensor([0, 2, 4]), mode="sum", per_sample_weights=scales, include_last_offset=True),
        lambda d: (d(4, 2), d.indices(4, 4), d(4)), indices={1: (4, -1)},
    ),
    "embedding, max_norm": Call(lambda w, at: F.embedding(at, in_place("mul_")(w, at[0] * 0 + 1), max_norm=1.0), lambda d: (d(4, 2), d.indices(4, 3)), ..., {1: (4,)}),
    **{f"cdist, {p}": Call(lambda a, b, p=p: torch.cdist(a, b, p), lambda d: (d(3, 2), d(2, 2))) for p in (1, 2, 3, math.inf)},
    "cdist, broadcast": Call(lambda a, b: torch.cdist(a, b, 3), lambda d: (d(3, 2), d(2, 2, 2))),
    "cdist, by the one that broadcasts": Call(lambda a, b: torch.cdist(a, b, 3), lambda d: (d(2, 3, 2), d(2, 2)), (0,)),
    "cdist, by matmul": Call(lambda a, b: torch.cdist(a, b, compute_mode="use_mm_for_euclid_dist"), lambda d: (d.plain(3, 2), d.plain(2, 2))),
    **{f"pdist, {p}": Call(lambda x, p=p: F.pdist(x, p), lambda d: (d(3, 2),)) for p in (1, 2)},
    **{loss.__name__: Call(loss, lambda d: (d(2, 3), d(2, 3))) for loss in (F.mse_loss, F.huber_loss, F.smooth_l1_loss)},
    "soft_margin_loss": Call(F.soft_margin_loss, lambda d: (d.plain(2, 3) * 20, d.plain(2, 3).sign()), (1,)),
    "binary_cross_entropy": Call(lambda x, t: F.binary_cross_entropy(x, t, torch.ones(3).double()), lambda d: (d.uniform(3), d.uniform(3))),
    "multi_margin_loss": Call(lambda x, t, w: F.multi_margin_loss(x, t, 2, weight=w), lambda d: (d(2, 3), d.indices(3, 2), d.uniform(3)), (2,), {1: (3, -1)}),
    "multilabel_margin_loss": Call(F.multilabel_margin_loss, lambda d: (d(2, 3), d.indices(4, 2, 3) - 1), indices={1: (3, -2)}),
    "multilabel_margin_loss_forward": Call(lambda x, t: aten.multilabel_margin_loss_forward(x, t, 0)[0], lambda d: (d(3), d.indices(4, 3) - 1)),
    "cross_entropy": Call(lambda x, t: F.cross_entropy(x, t, label_smoothing=0.1), lambda d: (d(2, 3), d.indices(3, 2))),
    **{
        f"linear_cross_entropy, {reduction}": Call(
            lambda x, w, t, reduction=reduction: F.linear_cross_entropy(x, w, t, reduction=reduction, options=nn.LinearCrossEntropyOptions()),
            lambda d: (d.plain(2, 3), d.plain(4, 3), d.indices(4, 2)),
        )
        for reduction in ("mean", "none")
    },
    "ctc_loss": Call(lambda x, t: F.ctc_loss(x.log_softmax(2), t, (4, 3), (2, 1)), ctc_inputs),
    "ctc_loss, with tensors": Call(
        lambda x, t, frames, lengths: F.ctc_loss(x.log_softmax(2), t, frames, lengths, zero_infinity=True),
        lambda d: (*ctc_inputs(d), d.indices(3, 2) + 1, d.indices(3, 2)), indices={2: (5, -1), 3: (3, -1)},
    ),
    # The CPU kernel misreads targets that lie end to end with a stride, so the loop needs them contiguous.
    "ctc_loss, end to end": Call(
        lambda x, t, lengths: F.ctc_loss(x.log_softmax(2), t[:3].contiguous(), torch.tensor([4, 4]), lengths, reduction="sum"),
        lambda d: (d.plain(4, 2, 3), d.indices(2, 3) + 1, d.distinct(2, 2) + 1), indices={2: (0,)},
    ),
    **{f"channels-last {name}": Call(lambda x, name=name: getattr(x, name)(memory_format=torch.channels_last), lambda d: (d.uniform(1, 2, 2, 3),), ...) for name in CASTS},
    "is_contiguous": Call(lambda x: x * channels_last(x).is_contiguous(memory_format=torch.channels_last), lambda d: (d(1, 2, 2, 3),), ...),
    **{f"det, {size}": Call(linalg.det, lambda d, size=size: (d.matrix(size, size),)) for size in (2, 3, 5)},
    "det, any matrix": Call(torch.det, lambda d: (d(4, 4),)),
    "linalg.slogdet": Call(lambda a: linalg.slogdet(a)[1], lambda d: (d.matrix(3, 3),)),
    "slogdet": Call(lambda a: torch.slogdet(a)[1], lambda d: (d.matrix(3, 3),)),
    "logdet": Call(torch.logdet, lambda d: (d.matrix(3, 3),)),
    "solve": Call(linalg.solve, lambda d: (d.matrix(3, 3), d.plain(3))),
    "solve_ex": Call(lambda a, b: linalg.solve_ex(a, b)[0], lambda d: (d.matrix(3, 3, 3), d.plain(3, 3))),
    "tensorsolve": Call(linalg.tensorsolve, lambda d: (d.matrix(4, 4).view(2, 2, 4), d.plain(2, 2))),
    "triangular_solve": Call(lambda b, a: torch.triangular_solve(b, a, False, True)[0], lambda d: (d.plain(3, 2), d.unused(d.matrix(3, 3), UPPER))),
    "cholesky_solve": Call(lambda b, a: torch.cholesky_solve(b, a.tril()), lambda d: (d.plain(2, 2), d.matrix(2, 2, 2))),
    "cholesky_inverse": Call(lambda a: torch.cholesky_inverse(a.tril()), lambda d: (d.matrix(3, 3),)),
    "cholesky": Call(lambda a: aten.cholesky(symmetric(a)), lambda d: (d.plain(3, 3) * 0.3 + 2 * torch.eye(3),)),
    "ormqr": Call(lambda a, tau, x: torch.ormqr(a, tau, x, left=False), lambda d: (d.unused(d.plain(3, 2), (0, 1)), d.uniform(2), d(2, 3))),
    "householder_product": Call(linalg.householder_product, lambda d: (d.plain(3, 2), d.uniform(2) / 4)),
    "orgqr": Call(torch.orgqr, lambda d: (d.plain(3, 2), d.uniform(2) / 4)),
    "lu": Call(linalg.lu, lambda d: (d.matrix(3, 3),), ...),
    "lu_solve": Call(lambda b, a: torch.lu_solve(b, *linalg.lu_factor(a)), lambda d: (d(1, 3, 2), d.matrix(3, 3)), ...),
    "ldl_solve": Call(ldl_solve, lambda d: (d.matrix(3, 3), d(3, 2)), ..., shared=(0,)),
    "matrix_rank": Call(lambda a, atol: linalg.matrix_rank(a, atol=atol), lambda d: (d(3, 3), d.uniform()), ...),
    "cumprod": Call(lambda x: x.cumprod(0), lambda d: (d(5),)),
    "scatter_reduce": Call(lambda x, at, y: x.scatter_reduce(0, at, y, "prod", include_self=False), lambda d: (d(3), d.indices(3, 4), d(4)), indices={1: (3, -1)}),
    **{
        f"index_reduce, {reduce}": Call(lambda x, at, y, reduce=reduce: x.index_reduce(1, at, y, reduce), lambda d: (d(2, 3), d.indices(3, 4), d(2, 4)), indices={1: (3, -1)})
        for reduce in ("prod", "mean", "amax")
    },
    "take": Call(torch.take, lambda d: (d.unused(d(2, 3), (0, 0)), d.indices(5, 3) - 5), indices={1: (6, -7)}),
    "put": Call(lambda x, at, y: x.put(at, y, accumulate=True), lambda d: (d(2, 3), d.indices(12, 3) - 6, d(3)), indices={1: (6, -7)}),
    "index_fill": Call(lambda x, at, value: x.index_fill(1, at, value), lambda d: (d(2, 3), d.indices(3, 2), d()), indices={1: (3, -4)}),
    "index_fill, a number": Call(lambda x, at: x.index_fill(1, at, 2.0), lambda d: (d(2, 3), d.indices(6, 2) - 3), indices={1: (3, -4)}),
    "masked_fill": Call(torch.masked_fill, lambda d: (d(2, 3), d.mask(3), d())),
    "masked_scatter": Call(torch.masked_scatter, lambda d: (d(4), d.distinct(4, 4) < 2, d.unused(d(3), 2)), indices={1: (True,)}),
    "index_put_": Call(lambda x, at, value: in_place("mul_")(x, at[0] * 0 + torch.ones_like(value[0])).index_put_((at,), value), lambda d: (d(4, 2), d.distinct(4, 2), d(2, 2)), indices={1: (4,)}),
    "index_select": Call(lambda x, at: x.index_select(-1, at), lambda d: (d(3, 3), d.indices(3))),
    "select_scatter": Call(lambda x, y: x.select_scatter(y, 1, -1), lambda d: (d.unused(d(2, 3), (0, 2)), d(2))),
    "unfold": Call(lambda x: x.unfold(0, 2, 1), lambda d: (d(4),)),
    "repeat_interleave": Call(torch.repeat_interleave, lambda d: (d(3), d.distinct(3, 3)), indices={1: (-1,)}),
    "tensor_split": Call(lambda x: x.tensor_split(torch.tensor([1])), lambda d: (d(3),)),
    "narrow": Call(lambda x: x.narrow(0, torch.tensor(1), 2), lambda d: (d(3),)),
    "bincount": Call(lambda at, w: at.bincount(w, minlength=4), lambda d: (d.indices(4, 5), d(5)), ..., {0: (-1,)}),
    "histc": Call(lambda x: x.histc(4), lambda d: (d(9),), ...),
    "histc, in a range": Call(lambda x: x.histc(7, -1, 0.4), lambda d: (d.unused((d(9) * 5).round() / 5, 0),), ...),
    "isin": Call(torch.isin, lambda d: (d(5).round(), d.unused(d(4).round(), 1)), ...),
    "searchsorted": Call(lambda x: torch.searchsorted(x.sort().values, 0), lambda d: (d(5),), ...),
    **{
        f"{name}, {form}": Call(lambda x, n, name=name, pick=pick: getattr(special, name)(*pick(x, n)), lambda d: (d.plain(3), d.indices(4)), ...)
        for name, (form, pick) in product(POLYNOMIALS, {"tensors": lambda x, n: (x, n), "a number": lambda x, n: (0.5, n), "a degree": lambda x, n: (x, 3)}.items())
    },
    "airy_ai": Call(special.airy_ai, lambda d: (d(3),), ...),
    "log_ndtr": Call(special.log_ndtr, lambda d: (d(3),)),
    **{function.__name__: Call(function, lambda d: (d(4),)) for function in (F.glu, F.hardsigmoid, F.mish)},
    "sinc": Call(torch.sinc, lambda d: (d.plain(4),)),
    "special.sinc": Call(special.sinc, lambda d: (d.plain(4),)),
    "logaddexp": Call(torch.logaddexp, lambda d: (d(4), d(4))),
    "floor_divide": Call(lambda x, y: (x // y, x // 0.3, aten.floor_divide.Scalar(x, 2)), lambda d: (d(4), d.positive(4)), ...),
    "heaviside": Call(torch.heaviside, lambda d: (d(4), d(4)), ...),
    "kl_div": Call(lambda x, y: torch.kl_div(x, y), lambda d: (d(3), d.uniform(3))),
    "margin_ranking_loss": Call(F.margin_ranking_loss, lambda d: (d(3), d(3), d.plain(3).sign()), (2,)),
    "triplet_margin_loss": Call(F.triplet_margin_loss, lambda d: (d(2, 3), d(2, 3), d(2, 3))),
    "isclose": Call(torch.isclose, lambda d: (d(3).round(), d(3).round()), ...),
    "cummax": Call(lambda x: x.cummax(0)[0], lambda d: (d(4),)),
    "diagflat": Call(torch.diagflat, lambda d: (d(2),)),
    "column_stack": Call(lambda *xs: torch.column_stack(xs), lambda d: (d(2), d(2, 2))),
    "chain_matmul": Call(lambda *xs: aten.chain_matmul(xs), lambda d: (d(2, 2), d(2, 2))),
    "moveaxis": Call(lambda x: (x.moveaxis(0, 1), x.moveaxis((0,), (1,))), lambda d: (d(2, 3),)),
    "stft": Call(lambda x: (torch.stft(x, 4, return_complex=True), aten.stft.default(x, 4, return_complex=True)), lambda d: (d(8),), ...),
    "istft": Call(lambda x, window: torch.istft(torch.complex(x, x * 0), 4, window=window), lambda d: (d(3, 4), d.uniform(4) + 0.5), ...),
    "ihfft": Call(lambda x: (torch.fft.ihfft2(x), torch.fft.ihfftn(x)), lambda d: (d(2, 4),), ...),
    "conj_physical": Call(lambda x: (torch.complex(x, x).conj_physical(), torch.complex(x, x).conj_physical_()), lambda d: (d(3),), ...),
    "chalf": Call(lambda x: x.chalf().real, lambda d: (d.plain(3),), ...),
    "norm_except_dim": Call(torch.norm_except_dim, lambda d: (d(2, 3),)),
    "copies of views": Call(
        lambda x: (
            torch.t_copy(x), torch.transpose_copy(x, 0, 1), torch.permute_copy(x, (1, 0)), torch.unsqueeze_copy(x, 0),
            torch.squeeze_copy(x), torch.squeeze_copy(x, 0), torch.squeeze_copy(x, (0,)), torch.select_copy(x, 1, 1),
            torch.squeeze_copy(x[0, 0], -1), torch.unsqueeze_copy(x[0, 0], 0),
        ),
        lambda d: (d(1, 3),),
    ),
    "gaussian_nll_loss": Call(F.gaussian_nll_loss, lambda d: (d(3), d(3), d.positive(3)), indices={2: (-1,)}),
    "cov": Call(lambda x, weights: torch.cov(x, aweights=weights), lambda d: (d.plain(2, 4), d.uniform(4) + 0.5), (1,), {1: (-1,)}),
    "bilinear": Call(F.bilinear, lambda d: (d(2, 2), d(2, 3), d(2, 2, 3), d(2))),
    "conv_tbc": Call(lambda x, w, b: torch.conv_tbc(x, w, b, 1), lambda d: (d(3, 1, 2), d(2, 2, 2), d(2))),
    "renorm": Call(lambda x: x.renorm(2, 1, 1.0), lambda d: (d(2, 3),)),
    "rrelu": Call(F.rrelu, lambda d: (d(4),), ...),
    **{name: Call(in_place(name), lambda d: (d(3, 3),), ...) for name in ("asinh_", "fix_", "negative_", "square_", "tril_", "triu_", "acosh_", "atanh_")},
    **{name: Call(in_place(name), lambda d: (d(3).round(), d.positive(3).round()), ...) for name in ("eq_", "ne_", "ge_", "gt_", "le_", "lt_", "fmod_", "remainder_", "xlogy_", "hypot_", "nextafter_", "clamp_", "heaviside_")},
    **{name: Call(in_place(name), lambda d: (d.uniform(3), d.uniform(3)), ...) for name in ("igamma_", "igammac_")},
    **{name: Call(in_place(name), lambda d: (d(3), d(3), d.positive(3))) for name in ("addcdiv_", "addcmul_", "lerp_")},
    **{
        name: Call(in_place(name, beta=0), lambda d, shapes=shapes: (d.unused(d(*shapes[0]), 0), d(*shapes[1]), d(*shapes[2])), ...)
        for name, shapes in {"addmm_": [(2, 2)] * 3, "addmv_": [(2,), (2, 2), (2,)], "addr_": [(2, 2), (2,), (2,)], "addbmm_": [(2, 2), (1, 2, 2), (1, 2, 2)], "baddbmm_": [(1, 2, 2)] * 3}.items()
    },
    "clamp_, numbers": Call(in_place("clamp_", -1, 1), lambda d: (d(3),)),
    "lerp_, a number": Call(in_place("lerp_", weight=0.3), lambda d: (d(3), d(3))),
    "cumsum_": Call(in_place("cumsum_", 0), lambda d: (d(3),)),
    "cumprod_": Call(in_place("cumprod_", 0), lambda d: (d(3),)),
    "renorm_": Call(in_place("renorm_", 2, 0, 1.0), lambda d: (d(2, 3),)),
    "sinc_": Call(in_place("sinc_"), lambda d: (d.plain(3),)),
    "hardsigmoid_": Call(lambda x: F.hardsigmoid(x.clone(), inplace=True), lambda d: (d(3),)),
    "put_": Call(in_place("put_"), lambda d: (d(4), d.distinct(4, 2), d(2)), indices={1: (4,)}),
    "index_copy_": Call(in_place("index_copy_", 0), lambda d: (d(4), d.distinct(4, 2), d(2)), indices={1: (4, -1)}),
    "scatter_": Call(in_place("scatter_", 0), lambda d: (d(4), d.distinct(4, 2), d(2)), indices={1: (4, -1)}),
    "scatter_, a number": Call(in_place("scatter_", 0, value=2), lambda d: (d(4), d.distinct(4, 2)), indices={1: (4,)}),
    "masked_fill_": Call(in_place("masked_fill_"), lambda d: (d(3), d.mask(3), d())),
    "masked_scatter_": Call(in_place("masked_scatter_"), lambda d: (d(3), d.mask(3), d(3))),
    "index_fill_": Call(in_place("index_fill_", 0), lambda d: (d(3), d.indices(3, 2), d()), indices={1: (3,)}),
    "index_reduce_": Call(in_place("index_reduce_", 0, reduce="mean"), lambda d: (d(3), d.indices(3, 2), d(2)), indices={1: (3,)}),
    "scatter_reduce_": Call(in_place("scatter_reduce_", 0, reduce="prod"), lambda d: (d(3), d.indices(3, 2), d(2)), indices={1: (3,)}),
}  # fmt: skip
