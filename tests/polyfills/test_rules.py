"""Each rule against its operator: values, dtypes, strides, errors, and gradients at kinks."""

import math
from copy import deepcopy
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn
from torch.func import functional_call, functionalize, grad, hessian, jacfwd, jacrev, jvp, stack_module_state, vjp, vmap
from torch.testing import assert_close

from opmatrix import polyfill
from opmatrix.engine.judge import Judge
from opmatrix.engine.judgement import Status, observe
from opmatrix.engine.problem import Problem
from opmatrix.engine.steps import compose
from opmatrix.internals.tensors import tensors_in
from opmatrix.model.transforms import transform_named
from opmatrix.polyfills.rule import REFERENCE_RELEASE, case_fails
from opmatrix.polyfills.switch import all_rules
from tests.cases import harmed

pytestmark = pytest.mark.filterwarnings("ignore")
_generator = torch.Generator().manual_seed(0)
attend = F.scaled_dot_product_attention


def rand(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=_generator, dtype=dtype)


def exactly(*values):
    return torch.tensor(values, dtype=torch.float64)


def ints(*values):
    return torch.tensor(values)


@pytest.mark.parametrize("name", all_rules())
def test_a_rule_is_on_where_its_case_fails_and_makes_it_pass(name):
    case = all_rules()[name].case
    fails = case_fails(case)
    assert fails or not torch.__version__.startswith(REFERENCE_RELEASE)
    with polyfill(name) as block:
        assert not case_fails(case)
    assert block.used == (name,) * fails


VISIBLE = ints([1, 0, 1], [0, 0, 0], [1, 1, 0]).bool()
POINTS = exactly([0, 0], [0, 0], [1, -1], [1, 0.5])  # a zero distance, an equal coordinate, and a tie for the largest
ON_PIXELS = exactly(-1, 1, 0, -0.5, 0.25, 0.75, -0.75, 1.5, -2.5, 3, 0.1, -1.25).view(1, 2, 3, 2)
TIED_ROWS = exactly([1, 2], [1, 0], [3, 2], [-1, -2])
BAGS = ints(1, 0, 2, 2, 3, 1), ints(0, 2, 2, 5)
FACTOR = rand(3, 3).tril() + 3 * torch.eye(3)
CALLS = {
    "attention, a blind row": (lambda *qkv: attend(*qkv, VISIBLE), rand(2, 2, 3, 4), rand(2, 2, 3, 4), rand(2, 2, 3, 4)),
    "attention, a bias": (attend, rand(3, 4), rand(3, 4), rand(3, 2), rand(3, 3).masked_fill(~VISIBLE, -math.inf)),
    "attention, grouped and causal": (
        lambda q, k: attend(q, k, k, is_causal=True, enable_gqa=True, scale=0.3), rand(1, 4, 2, 4), rand(1, 2, 5, 4),
    ),
    **{
        f"grid_sample, {mode}, {padding}, {align}": (
            lambda x, grid, options=(mode, padding, align): F.grid_sample(x, grid, *options), rand(1, 2, 4, 5), ON_PIXELS,
        )
        for mode, padding, align in product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"), (False, True))
    },
    "grid_sample, volumes": (lambda x, grid: F.grid_sample(x, grid, "bilinear", "reflection"), rand(1, 2, 1, 3, 4), ON_PIXELS.view(1, 1, 2, 2, 3)),
    "affine_grid": (lambda theta: F.affine_grid(theta, [2, 1, 2, 3, 2]), rand(2, 3, 4)),
    "interpolate": (lambda x: F.interpolate(x, scale_factor=1.7, mode="nearest-exact"), rand(2, 2, 3, 2)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (2, 3), w, b), rand(2, 2, 3), rand(2, 3), rand(2, 3)),
    "batch_norm": (lambda x, w: F.batch_norm(x, None, None, w, None, True), rand(2, 3, 2), rand(3)),
    "instance_norm": (lambda x, b: F.instance_norm(x, bias=b), rand(2, 3, 4), rand(3)),
    "group_norm": (lambda x, w: F.group_norm(x.permute(0, 3, 1, 2), 2, w), rand(2, 3, 2, 4), rand(4)),
    **{
        f"embedding_bag, {mode}": (lambda w, mode=mode: F.embedding_bag(BAGS[0], w, BAGS[1], mode=mode, padding_idx=3), TIED_ROWS)
        for mode in ("sum", "mean", "max")
    },
    "embedding_bag, weighted": (lambda w, s: F.embedding_bag(BAGS[0], w, BAGS[1], mode="sum", per_sample_weights=s), TIED_ROWS, rand(6)),
    **{f"cdist, {p}": (lambda a, b, p=p: torch.cdist(a, b, p), POINTS, POINTS[None, 1:]) for p in (0.5, 1, 1.5, 2, 3, math.inf)},
    **{f"pdist, {p}": (lambda x, p=p: F.pdist(x, p), POINTS) for p in (0, 0.5, 1, 2, math.inf)},
    "cdist, many points": (torch.cdist, rand(30, 2), rand(3, 2)),
    **{
        loss.__name__: (lambda x, y, loss=loss: loss(x, y, reduction="none"), exactly(0, 1, -1, 0.5, 3), exactly(0, 0, 0, 1, 1))
        for loss in (F.mse_loss, F.huber_loss, F.smooth_l1_loss)
    },
    "multi_margin_loss": (lambda x: F.multi_margin_loss(x, ints(0, 2), weight=exactly(1, 2, 3)), exactly([2, 1, 3], [0, 0, 1])),
    "multilabel_margin_loss": (lambda x: F.multilabel_margin_loss(x, ints([0, 0, -1], [2, -1, 1])), exactly([2, 1, 3], [0, 1, 1])),
    "ctc_loss": (lambda x: F.ctc_loss(x, ints(1, 1, 2, 2, 2), ints(4, 2, 3), ints(2, 3, 0), zero_infinity=True), rand(4, 3, 3).log_softmax(2)),
    "channels_last": (lambda x: x.to(torch.float32, memory_format=torch.channels_last), rand(2, 3, 2, 2)),
    "contiguous": (lambda x: x.contiguous(memory_format=torch.channels_last_3d), rand(2, 3, 2, 2, 2)),
    "det, complex": (linalg.det, rand(2, 5, 5, dtype=torch.complex128)),
    "slogdet, complex": (linalg.slogdet, rand(3, 3, dtype=torch.complex128)),
    "solve": (linalg.solve, rand(2, 3, 3), rand(2, 3)),
    "triangular_solve": (lambda b, a: torch.triangular_solve(b, a, False, True)[0], rand(2, 3, 2), FACTOR),
    "cholesky_inverse": (lambda factor: torch.cholesky_inverse(factor.tril()), FACTOR),
    "ormqr": (lambda *args: torch.ormqr(*args, left=False), rand(3, 2, dtype=torch.complex128), rand(2, dtype=torch.complex128), rand(2, 3, dtype=torch.complex128)),
    "cumprod": (lambda x: x.cumprod(0), exactly(2, 0, 3, 0, 5)),
    "index_reduce": (lambda x, y: x.index_reduce(0, ints(0, 0, 1, 1, 2), y, "prod"), exactly(2, 3, 0, 4), exactly(0, 5, 0, 0, 7)),
    "index_fill": (lambda x, value: x.index_fill(1, ints(0, 2, 0), value), rand(2, 3), rand()),
    "masked_scatter": (lambda x, source: x.masked_scatter(VISIBLE, source), rand(3), rand(5)),
    "put": (lambda x, source: x.put(ints(-1, 2, 2), source, accumulate=True), rand(2, 3), rand(3)),
    "logaddexp": (torch.logaddexp, exactly(1, 2, -math.inf, 900), exactly(1, -3, 0, 0)),
    "mish": (F.mish, exactly(-50, 0, 2, 19, 25)),
    "binary_cross_entropy": (F.binary_cross_entropy, exactly(0.1, 0.5, 0.99), exactly(0, 0.3, 1)),
    "global_average_pool": (lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1).flatten(1), rand(2, 3, 3, 4)),
    "hardsigmoid": (F.hardsigmoid, exactly(-3, 0, 3, 4)),
    "sinc": (torch.sinc, exactly(0, 0.3, 1 / math.pi, 2)),
}  # fmt: skip


def as_tuple(function):
    return lambda *inputs: tuple(tensors_in(function(*inputs)))


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_equal_the_operators(name):
    function, *inputs = CALLS[name]
    function = as_tuple(function)
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    outputs = function(*leaves)
    cotangents = tuple(rand(*output.shape, dtype=output.dtype) for output in outputs)
    expected = outputs, torch.autograd.grad(outputs, leaves, cotangents)

    def both(*inputs):
        values, backward = vjp(function, *inputs)
        return values, backward(cotangents)

    with polyfill():
        second_order = jvp(both, tuple(inputs), tuple(inputs))[0]
        batch = observe(lambda: vmap(both)(*(torch.stack([x, x]) for x in inputs)))
    assert_close(second_order, expected)
    assert [output.stride() for output in second_order[0]] == [output.stride() for output in outputs]
    assert (batch.error, batch.fallbacks) == (None, ())
    assert_close([[tensor[1] for tensor in part] for part in batch.value], expected)


def leibniz(a):
    if len(a) == 1:
        return a[0, 0]
    return sum((-1) ** j * a[0, j] * leibniz(torch.cat([a[1:, :j], a[1:, j + 1 :]], 1)) for j in range(len(a)))


@pytest.mark.torch_release("2.13.0", "2.14.1")
@pytest.mark.parametrize("diagonal", [(2, 2, 2, 2), (1, 0, 2, 3), (0, 1, 0, 2), (0, 0, 0, 0)])
def test_the_hessian_of_a_determinant_at_any_rank(diagonal):
    a = exactly(*diagonal).diag().flip(0)
    with polyfill():
        found = [outer(inner(linalg.det))(a) for outer, inner in product((jacfwd, jacrev), repeat=2)]
    assert_close(found, [hessian(leibniz)(a)] * 4)


@pytest.mark.parametrize("transform", ["jvp(jvp)", "vjp(jvp)", "hvp", "vjp(vjp)"])
@pytest.mark.parametrize(
    "name",
    ["attention, a blind row", "layer_norm", "batch_norm", "instance_norm", "cdist, many points", "slogdet, complex", "solve", "cumprod", "index_reduce", "sinc"],
)  # fmt: skip
def test_second_derivatives_pass_the_judge(name, transform):
    function, *inputs = CALLS[name]
    problem = Problem(as_tuple(function), tuple(inputs), tuple(range(len(inputs))))
    with polyfill():
        judgement = Judge()(compose(transform_named(transform), problem))
    assert judgement.status is Status.PASSED, judgement


@pytest.mark.parametrize(
    "call",
    [
        lambda x: attend(x, x[..., :2], x),
        lambda x: attend(x, x.float(), x),
        lambda x: F.grid_sample(x, x),
        lambda x: F.layer_norm(x, (5,)),
        lambda x: torch.cdist(x, x, -1),
        lambda x: F.huber_loss(x, x, delta=0),
        lambda x: linalg.det(x[..., :2]),
        lambda x: linalg.solve(x * 0, x),
        lambda x: x.take(ints(99)),
        lambda x: torch.gru_cell(x[0, 0], x[0, 0], x[0, 0], x[0, 0]),
        lambda x: F.gaussian_nll_loss(x, x, -x.abs()),
    ],
)
def test_errors_are_the_operators(call):
    x = rand(2, 1, 1, 3, 3)
    expected = observe(lambda: call(x[0])).error
    with polyfill():
        actual = observe(lambda: vmap(lambda y: jvp(grad(lambda z: call(z).sum()), (y,), (y,)))(x)).error
    assert expected is not None
    assert (type(actual), str(actual)) == (type(expected), str(expected))


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_keeps_its_dtypes(autocast):
    def layers(x):
        return attend(x, x, x), F.layer_norm(x, (4,)), F.mse_loss(x, x * 2), F.linear(x, x[0, 0], x[0, 0, 0])

    x = rand(2, 1, 2, 4, 4).to(torch.float32 if autocast else torch.bfloat16)
    with polyfill(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        actual = vmap(lambda y: jvp(lambda z: jvp(layers, (z,), (z,))[0], (y,), (y,))[0])(x)
        assert_close([tensor[1] for tensor in actual], layers(x[1]), rtol=0.03, atol=0.03)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 2, "batch_first": True, "dropout": 0.5}),
        (nn.GRU, {"num_layers": 2, "bias": False}),
        (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
    ],
)
def test_recurrent_layers(kind, options, packed):
    layer, x = kind(2, 3, **options).double(), rand(3, 3, 2)
    weights = dict(layer.named_parameters())
    if packed:
        x = nn.utils.rnn.pack_padded_sequence(x, [3, 2, 1])

    def loss(weights):
        torch.manual_seed(0)
        return sum(tensor.sin().sum() for tensor in tensors_in(functional_call(layer, weights, (x,))))

    expected = torch.autograd.grad(loss(weights), list(weights.values()))
    with polyfill() as block:
        actual = vmap(grad(loss), randomness="same")({name: weight[None] for name, weight in weights.items()})
    assert block.used == ("recurrent",)
    assert_close([gradient[0] for gradient in actual.values()], expected)


def test_attention_dropout_follows_the_seed_and_vmaps_randomness():
    def dropped(q, v):
        torch.manual_seed(0)
        return attend(q, q, v, dropout_p=0.5)

    q = rand(2, 5, 4)
    with polyfill():
        assert_close(jvp(dropped, (q, q), (q, q))[0], dropped(q, q))
        draws = vmap(dropped, (None, 0), randomness="different")(q, q.expand(4000, 2, 5, 4))
    assert not torch.equal(draws[0], draws[1])
    assert_close(draws.mean(0), attend(q, q, q), rtol=0.1, atol=0.1)


@pytest.mark.parametrize(
    "layer",
    [nn.BatchNorm1d(2), nn.BatchNorm1d(2, momentum=None), nn.InstanceNorm1d(2, affine=True, track_running_stats=True)],
)
def test_buffers_get_what_a_loop_would_write(layer):
    looped, x = deepcopy(layer), rand(2, 3, 4, 2, 5).float()
    expected = [looped(sample) for sample in x.flatten(0, 1)]
    with polyfill():
        actual = vmap(vmap(lambda y: vjp(layer, y)[0]), in_dims=1)(x.transpose(0, 1))
    assert_close(actual.flatten(0, 1), torch.stack(expected))
    assert_close(layer.state_dict(), looped.state_dict())


def test_each_member_of_an_ensemble_keeps_its_own_statistics():
    layers, x = [nn.BatchNorm1d(2) for _ in range(2)], rand(2, 4, 2).float()
    weights, buffers = stack_module_state(layers)
    with polyfill():
        vmap(grad(lambda w, b, y: functional_call(layers[0], (w, b), (y,)).sum()))(weights, buffers, x)
    for layer, sample in zip(layers, x, strict=True):
        layer(sample)
    assert_close(buffers, stack_module_state(layers)[1])


STATE, WEIGHTS = rand(1, 2, 3), (rand(3, 4), rand(3, 3))


@pytest.mark.torch_release("2.13.0")
@pytest.mark.parametrize(
    ("transformed", "x"),
    [
        (vmap(lambda x: torch.squeeze_copy(x, -1)), rand(3)),
        (grad(lambda x: torch.rnn_tanh(x, STATE, WEIGHTS, False, 1, 0.0, False, False, False)[0].sum()), rand(2, 4)),
    ],
    ids=["0-d squeeze_copy", "rnn_tanh without a batch dimension"],
)
def test_a_rule_refuses_no_rank_that_torch_takes(transformed, x):
    expected = transformed(x)
    with polyfill():
        assert_close(transformed(x), expected)


def test_numbers_pass_through_a_replaced_operator():
    def function(x):
        return x // 2, x.double() // 0.1, x.float().mean()

    x = ints([1, 200], [3, 5]).to(torch.uint8)
    with polyfill():
        actual = vmap(function)(x), grad(lambda y: vmap(torch.mean)(y).sum())(x.double())
    assert_close(actual, (vmap(function)(x), torch.full((2, 2), 0.5).double()))


def test_the_backward_of_attention_can_be_differentiated_afterwards():
    q = rand(1, 2, 3, 4)
    with polyfill():
        backward = vjp(lambda x: attend(x, x, x), q)[1]
        assert_close(jvp(backward, (q,), (q,))[1], backward(q))


@pytest.mark.parametrize("x", [rand(2, 5, 3) + 100, POINTS.expand(2, 4, 2)])
def test_pdist_in_single_precision(x):
    x = x.float()
    function = grad(lambda y: F.pdist(y).sin().sum())
    with polyfill():
        actual = vmap(function)(x)
    assert_close(actual, torch.stack([function(sample) for sample in x]), rtol=1e-4, atol=1e-5)


@pytest.mark.torch_release("2.13.0")
@pytest.mark.parametrize("name", harmed.CASES)
def test_calls_that_formulas_once_made_wrong(name):
    torch.manual_seed(0)
    run, reference = harmed.CASES[name]()
    with polyfill():
        found = observe(run)
    if reference is None:
        assert isinstance(found.error, RuntimeError | IndexError)
    else:
        assert found.error is None
        assert_close(found.value, reference(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x: layer(layer(x)),
        lambda layer, x: grad(lambda y: layer(y).sum())(x) + grad(lambda y: layer(y).sum())(x),
        lambda layer, x: layer(x) + layer.running_mean,
        lambda layer, x: layer(x) + layer.running_var.data,
        lambda layer, x: layer(x) + F.batch_norm(x, layer.running_mean, layer.running_var),
    ],
)
def test_shared_buffers_that_are_used_again_raise_and_stay_as_they_were(function):
    layer = nn.BatchNorm1d(2).double()
    before = deepcopy(layer.state_dict())
    with polyfill("norms"), pytest.raises(RuntimeError, match="as when the layer is called twice"):
        vmap(partial(function, layer))(rand(3, 4, 2))
    assert_close(layer.state_dict(), before)
    assert {type(buffer) for buffer in layer.buffers()} == {torch.Tensor}


def test_shared_buffers_with_chunks_and_with_two_calls_of_vmap():
    layer, looped, x = nn.BatchNorm1d(2).double(), nn.BatchNorm1d(2).double(), rand(5, 4, 2)
    with polyfill("norms"):
        vmap(layer, chunk_size=2)(x)
        grad(lambda y: (vmap(layer)(y) * vmap(layer)(y)).sum())(x)
    for sample in x.repeat(3, 1, 1):
        looped(sample)
    assert_close(layer.state_dict(), looped.state_dict())


@pytest.mark.parametrize("mask", [None, rand(3, 3).float()], ids=["padding alone", "and an additive mask"])
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    "padding", [ints([0, 0, 1], [0, 0, 0]), ints([0, 1, 0], [0, 0, 1]), ints([1, 1, 1], [0, 0, 0])]
)
def test_an_encoder_takes_the_path_that_it_takes_in_a_loop(padding, trained, mask):
    layer = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4)).eval().requires_grad_(False)
    function = partial(encoder, mask=mask, src_key_padding_mask=padding.bool())
    x = rand(2, 2, 3, 4).float().requires_grad_(trained)
    expected = torch.stack([function(sample) for sample in x])
    with polyfill("transformers", "norms"):
        actual, primal = vmap(function)(x), jvp(function, (x[0],), (x[0],))[0]
    assert_close((actual, primal), (expected, expected[0]), equal_nan=True)
    if trained:
        assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (actual, expected)))


def test_rrelu_draws_what_a_loop_draws():
    x, function = rand(2, 3, 4), partial(F.rrelu, training=True)
    torch.manual_seed(0)
    expected = torch.stack([function(sample) for sample in x.flatten(0, 1)]).view_as(x), torch.rand(1)
    torch.manual_seed(0)
    with polyfill("rrelu"):
        different = partial(vmap, randomness="different")
        assert_close((different(different(function), 1)(x.transpose(0, 1)), torch.rand(1)), expected)
        assert torch.equal(*vmap(function, randomness="same")(-torch.ones(2, 4)))
        with pytest.raises(RuntimeError, match="randomness"):
            vmap(function)(x)


def test_a_sparse_gradient_of_embedding_bag_stays_sparse():
    weight, indices = rand(4, 2).requires_grad_(), ints([[0, 1]], [[1, 3]])

    def bags(weight, indices):
        return F.embedding_bag(indices, weight, sparse=True)

    expected = torch.autograd.grad(bags(weight, indices[:, 0]).sum(), weight)[0]
    with polyfill("embeddings"):
        mapped = torch.autograd.grad(vmap(bags, (None, 0))(weight, indices).sum(), weight)[0]
        direct = grad(lambda w: bags(w, indices[:, 0]).sum())(weight)
    assert mapped.is_sparse and direct.is_sparse
    assert_close([mapped.to_dense(), direct.to_dense()], [expected.to_dense()] * 2)


@pytest.mark.parametrize("upper", [False, True])
def test_the_gradient_of_cholesky_inverse_is_torchs_in_both_triangles(upper):
    def total(factor):
        return torch.cholesky_inverse(factor, upper).sin().sum()

    factor = FACTOR.mT if upper else FACTOR
    with polyfill():
        found = grad(total)(factor), jvp(grad(total), (factor,), (factor,))[0]
    assert_close(found, (torch.autograd.functional.jacobian(total, factor),) * 2)


def test_derivatives_under_functionalize():
    def total(x):
        return F.layer_norm(x, (4,)).sin().sum()

    x = rand(4)
    with polyfill():
        found = [hessian(functionalize(total))(x), functionalize(jacfwd(grad(total)))(x)]
    assert_close(found, [torch.autograd.functional.hessian(total, x)] * 2)


def test_the_derivatives_of_cumprod_after_a_zero_do_not_overflow():
    x = torch.cat([torch.zeros(1), torch.full((200,), 3.0)])
    with polyfill():
        tangent = jvp(lambda x: x.cumprod(0), (x,), (x,))[1]
    assert torch.equal(tangent, torch.zeros(201))
