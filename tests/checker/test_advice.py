"""Each topic of the advice table: torch's real failure leads to it, and doing what it says helps."""

import contextlib
import copy
import dataclasses
import io
import json
import re
import traceback
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, stack_module_state, vjp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import opmatrix
from opmatrix.analysis.tracebacks import failing_code
from opmatrix.engine.judgement import observe
from opmatrix.model.advice import advice_table, advise
from opmatrix.model.causes import Cause
from opmatrix.model.messages import brief, classify
from opmatrix.polyfills.switch import polyfill

pytestmark = pytest.mark.torch_release("2.13.0")

X = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
x = X[0].clone()
LEAF = x.clone().requires_grad_()
COUNTS = torch.tensor([1, 2, 1, 2])
HEADS = X.view(1, 1, 4, 3).repeat(1, 1, 1, 2)
IMAGES = X.view(2, 1, 3, 2, 1)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CSR = torch.eye(3).to_sparse_csr()
COO, DENSE = CSR.to_sparse_coo(), CSR.to_dense()


class OldStyle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x**3


class WithoutRules(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def custom_cube(name):
    @torch.library.custom_op(f"advice::{name}", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    return cube


my_op = custom_cube("bare")


def export(function):
    return torch.export.export(Calling(function), (x,)).module()(x)


def compiled(function):
    return torch.compile(function, backend="aot_eager")


def broken_backend(graph, inputs):
    raise RuntimeError("no code for this graph")


def within(context, function):
    with context:
        return function()


def hooked(remove):
    module = nn.Linear(3, 3)
    handle = module.register_full_backward_hook(lambda *_: None)
    if remove:
        handle.remove()
    return grad(lambda row: module(row).sum())(x)


def twice_backward(first_derivative):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(first_derivative(leaf).sum(), leaf)


def by_autograd(function):
    return lambda leaf: torch.autograd.grad(function(leaf), leaf, create_graph=True)[0]


def sine(row):
    return row.sin().sum()


def branching(row):
    return sine(row) if row.sum() < 0 else row.sum()


def scaled(row):
    return sine(row) * row.max().item()


def halve(row):
    for _ in range(4):
        row = torch.where(row.abs().max() > 1, row / 2, row)
    return row


def encode(fast):
    encoder = nn.TransformerEncoderLayer(6, 2, 4, batch_first=True).eval()
    torch.backends.mha.set_fastpath_enabled(fast)
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            return vmap(encoder)(HEADS)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def attend(query):
    return F.scaled_dot_product_attention(query, query, query)


def padded(zeros):
    def pad(row):
        result = zeros(row)
        result[1:] = row
        return result

    return pad


def add_in_place(weight, shared):
    hidden = shared.clone()
    hidden += weight
    return hidden


def ensemble(with_buffers):
    models = [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(2)]
    parameters, buffers = stack_module_state(models)
    return vmap(lambda *state: functional_call(models[0], state, (X,)))(parameters, buffers if with_buffers else {})


def leak():
    kept = []
    vmap(lambda row: kept.append(row) or row)(X)
    return kept[0] + 1


def saved_from_inside(returned):
    kept = []
    _, extra = grad(lambda row: (kept.append(row * 2) or sine(row), kept[0]), has_aux=True)(x)
    torch.save(extra if returned else kept, io.BytesIO())


def rows_of_jacobian(function):
    leaf = x.clone().requires_grad_()
    output = function(leaf)
    return vmap(lambda row: torch.autograd.grad(output, leaf, row, retain_graph=True))(X)


def around(use_reentrant):
    checkpoint(grad(sine), x.clone().requires_grad_(), use_reentrant=use_reentrant).sum().backward()


def language_model(use_cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "n_embd": 4, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2Model(transformers.GPT2Config(**sizes)).eval()
    model.config.use_cache = use_cache
    return torch.export.export(model, (COUNTS[None],))


def boxed(register):
    box = dataclasses.make_dataclass("Box", ["value"])
    if register:
        torch.export.register_dataclass(box, serialized_type_name="tests.Box")
    return export(box)


def checked(row):
    positive = (row.abs().sum() > 0).item()
    torch._check(positive)
    return row if positive else -row


def in_autocast(function):
    return lambda *args: within(torch.autocast("cpu", dtype=torch.bfloat16), lambda: function(*args))


# The topic, a call that fails, and then that call as each sentence of the advice would have it.
CASES = [
    ("checkpoint", lambda: grad(lambda r: checkpoint(sine, r, use_reentrant=False))(x), lambda: vmap(grad(sine), chunk_size=2)(X)),
    ("checkpoint", lambda: grad(lambda r: checkpoint(sine, r, use_reentrant=True))(x), lambda: grad(sine)(x)),
    ("backward_hook", lambda: hooked(remove=False), lambda: hooked(remove=True)),
    ("compiled_backward", lambda: twice_backward(by_autograd(compiled(sine))), lambda: twice_backward(compiled(grad(sine))), lambda: twice_backward(by_autograd(sine))),
    ("autograd_inside", lambda: vmap(lambda r: by_autograd(sine)(r.requires_grad_()))(X), lambda: vmap(grad(sine))(X)),
    ("autograd_without_graph", lambda: vmap(lambda r: torch.autograd.grad(sine(r), r)[0])(X), lambda: vmap(grad(sine))(X)),
    ("autograd_inside", lambda: vmap(lambda r: torch.autograd.functional.jacobian(torch.tanh, r))(X), lambda: vmap(jacrev(torch.tanh))(X)),
    ("autograd_inside", lambda: grad(lambda r: sine(LEAF).backward() or sine(r))(x), lambda: grad(sine)(x)),
    ("tensor_data", lambda: vmap(lambda r: r.data)(X), lambda: vmap(lambda r: r.detach())(X)),
    ("while_loop", lambda: vmap(lambda r: torch.while_loop(lambda r: r.max() > 1, lambda r: (r / 2,), (r,)))(X), lambda: vmap(halve)(X)),
    ("sparse", lambda: grad(lambda r: (CSR @ r).sum())(x), lambda: grad(lambda r: (COO @ r).sum())(x), lambda: hessian(lambda r: sine(DENSE @ r))(x), lambda: vmap(grad(lambda r: sine(r.new_zeros(3).index_add(0, COUNTS, X[:, 0] * r[COUNTS]))))(X)),
    ("sparse", lambda: vmap(grad(lambda w, i: F.embedding(i, w, sparse=True).sum()), (None, 0))(X, COUNTS[:, None]), lambda: vmap(grad(lambda w, i: F.embedding(i, w).sum()), (None, 0))(X, COUNTS[:, None])),
    ("autocast", lambda: vmap(lambda r: F.linear(in_autocast(torch.mm)(r, X.T), X.T))(X[None]), lambda: vmap(grad(lambda r: F.linear(r.bfloat16() @ X.T.bfloat16(), X.T.bfloat16()).sum()))(X[None])),
    ("fast_path", lambda: encode(fast=True), lambda: encode(fast=False)),
    ("attention", lambda: jvp(attend, (HEADS,), (HEADS,)), lambda: within(sdpa_kernel(SDPBackend.MATH), lambda: jvp(attend, (HEADS,), (HEADS,)))),
    ("attention", lambda: jacrev(attend)(HEADS), lambda: within(sdpa_kernel(SDPBackend.MATH), lambda: jacrev(attend)(HEADS))),
    ("recurrent", lambda: vmap(nn.GRU(3, 2))(X[None]), lambda: vmap(nn.Sequential(nn.Linear(3, 2), nn.Tanh()))(X[None])),
    ("channels_last", lambda: vmap(lambda r: r.to(memory_format=torch.channels_last))(IMAGES), lambda: vmap(lambda r: r.contiguous())(IMAGES)),
    ("zero_tangent", lambda: jvp(grad(lambda r: F.mse_loss(r, x)), (x,), (x,)), lambda: jvp(grad(lambda r: (r - x).square().mean()), (x,), (x,))),
    ("rsample", lambda: vmap(lambda r: distributions.Normal(r, 1.0).rsample())(X), lambda: vmap(lambda r: r + torch.randn_like(r), randomness="different")(X)),
    ("rsample", lambda: vmap(lambda r: distributions.Normal(r, 1.0).rsample(), randomness="different")(X), lambda: vmap(torch.add)(X, torch.randn_like(X))),
    ("same_randomness", lambda: vmap(torch.bernoulli, randomness="same")(X.sigmoid()), lambda: vmap(torch.bernoulli, randomness="different")(X.sigmoid()), lambda: vmap(lambda p: torch.rand(p.shape) < p, randomness="same")(X)),
    ("randomness", lambda: vmap(nn.Dropout())(X), lambda: vmap(nn.Dropout(), randomness="different")(X), lambda: vmap(nn.Dropout().eval())(X)),
    ("randomness", lambda: hessian(lambda r: sine(F.dropout(r)))(x), lambda: jacfwd(jacrev(lambda r: sine(F.dropout(r))), randomness="same")(x)),
    ("export_cache", lambda: language_model(use_cache=True), lambda: language_model(use_cache=False)),
    ("export_type", lambda: boxed(register=False), lambda: boxed(register=True)),
    ("export_branch", lambda: export(lambda r: r if r.sum() > 0 else -r), lambda: export(lambda r: torch.where(r.sum() > 0, r, -r)), lambda: export(checked)),
    ("numpy", lambda: grad(lambda r: r.detach().numpy())(x), lambda: grad(sine)(x).numpy()),
    ("numpy", lambda: vmap(lambda r: numpy.sin(r))(X), lambda: vmap(torch.sin)(X)),
    ("explicit_size", lambda: vmap(F.one_hot)(COUNTS), lambda: vmap(lambda r: F.one_hot(r, num_classes=3))(COUNTS)),
    ("dynamic_shape", lambda: vmap(lambda r: r[r > 0].sum())(X), lambda: vmap(lambda r: torch.where(r > 0, r, 0).sum())(X)),
    ("dynamic_shape", lambda: vmap(torch.nonzero)(X), lambda: vmap(lambda r: r != 0)(X).nonzero()),
    ("comparison", lambda: vmap(torch.equal)(X, X), lambda: vmap(lambda a, b: (a == b).all())(X, X)),
    ("comparison", lambda: vmap(torch.allclose)(X, X), lambda: vmap(lambda a, b: ((a - b).abs() <= 1e-6).all())(X, X)),
    ("branch", lambda: vmap(lambda r: r.exp() if r.sum() < 0 else r)(X), lambda: vmap(lambda r: torch.where(r.sum() < 0, r.exp(), r))(X)),
    ("python_value", lambda: vmap(lambda r: torch.tensor([r[0], r[1]]))(X), lambda: vmap(lambda r: torch.stack([r[0], r[1]]))(X)),
    ("python_value", lambda: vmap(lambda r, n: r[:n].sum())(X, COUNTS), lambda: vmap(lambda r, n: (r * (torch.arange(len(r)) < n)).sum())(X, COUNTS)),
    ("branch", lambda: vmap(grad(branching))(X), lambda: vmap(grad(lambda r: torch.where(r.sum() < 0, sine(r), r.sum())))(X)),
    ("python_value", lambda: vmap(grad(scaled))(X), lambda: vmap(grad(lambda r: sine(r) * r.max()))(X)),
    ("batch_norm", lambda: vmap(nn.BatchNorm1d(3))(X[None]), lambda: vmap(nn.BatchNorm1d(3).eval())(X[None]), lambda: vmap(torch.func.replace_all_batch_norm_modules_(nn.BatchNorm1d(3)))(X[None])),
    ("batch_norm", lambda: jacrev(nn.BatchNorm1d(3))(X), lambda: jacrev(nn.GroupNorm(1, 3))(X)),
    ("batch_norm", lambda: ensemble(with_buffers=False), lambda: ensemble(with_buffers=True)),
    ("captured_tensor", lambda: grad(lambda r: x.add_(r).sum())(x), lambda: grad(lambda r, total: total.add_(r).sum())(x, x.clone()), lambda: grad(lambda r: x.clone().add_(r).sum())(x)),
    ("needed_for_gradient", lambda: grad(lambda r: r.exp().mul_(2).sum())(x), lambda: grad(lambda r: (r.exp() * 2).sum())(x)),
    ("unbatched_update", lambda: vmap(add_in_place, (0, None))(X, x), lambda: vmap(lambda w, h: h + w, (0, None))(X, x), lambda: vmap(lambda w: add_in_place(w, w.new_zeros(3)))(X)),
    ("unbatched_write", lambda: vmap(padded(lambda r: torch.zeros(4)))(X), lambda: vmap(padded(lambda r: r.new_zeros(4)))(X), lambda: vmap(lambda r: torch.cat([torch.zeros(1), r]))(X)),
    ("out_argument", lambda: vmap(lambda r: torch.add(r, r, out=torch.empty(3)))(X), lambda: vmap(lambda r: torch.add(r, r))(X)),
    ("escaped", leak, lambda: vmap(grad(lambda r: (sine(r), r), has_aux=True))(X)[1] + 1),
    ("in_dims", lambda: vmap(torch.add)(X, x), lambda: vmap(torch.add, in_dims=(0, None))(X, x)),
    ("outputs", lambda: vmap(lambda r: (r, None))(X), lambda: vmap(lambda r: {"logits": r})(X)),
    ("scalar_output", lambda: grad(torch.sin)(x), lambda: jacrev(torch.sin)(x), lambda: grad(lambda r: (sine(r), r), has_aux=True)(x)),
    ("primals", lambda: grad(lambda n, r: sine(r[n]))(COUNTS, x), lambda: grad(lambda n, r: sine(r[n]), argnums=1)(COUNTS, x)),
    ("primals", lambda: jacrev(torch.abs)(x * 1j), lambda: jacrev(lambda r: torch.view_as_complex(r).abs())(torch.view_as_real(x * 1j))),
    ("missing_batch_dimension", lambda: vmap(nn.BatchNorm1d(3).eval())(X), lambda: vmap(lambda r: nn.BatchNorm1d(3).eval()(r.unsqueeze(0)).squeeze(0))(X)),
    ("fallback", lambda: vmap(lambda r: torch.bincount(r, minlength=3))(COUNTS[None]), lambda: vmap(lambda r: F.one_hot(r, 3).sum(0))(COUNTS[None])),
    ("tensor_as_position", lambda: vmap(lambda r, n: r.narrow(0, n, 1))(X, COUNTS), lambda: vmap(lambda r, n: r.index_select(0, n + torch.arange(1)))(X, COUNTS), lambda: vmap(lambda r: r.narrow(0, 1, 1))(X)),
    ("no_batching_rule", lambda: vmap(lambda r: r.unsafe_split_with_sizes([1, 2])[0])(X), lambda: vmap(lambda r: r.split([1, 2])[0])(X)),
    ("complex_output", lambda: jacrev(torch.fft.fft)(x), lambda: jacrev(lambda r: torch.view_as_real(torch.fft.fft(r)))(x)),
    ("complex_output", lambda: jacfwd(torch.fft.fft)(x), lambda: jacfwd(lambda r: torch.view_as_real(torch.fft.fft(r)))(x)),
    ("no_storage", lambda: grad(lambda r: copy.deepcopy(r.detach()).sum())(x), lambda: grad(lambda r: r.clone().sum())(x)),
    ("no_storage", lambda: vmap(copy.deepcopy)(X), lambda: vmap(torch.clone)(X)),
    ("no_storage", lambda: saved_from_inside(returned=False), lambda: saved_from_inside(returned=True)),
    ("no_storage", lambda: compiled(lambda r: vjp(torch.sin, r))(x), lambda: compiled(lambda r: vjp(torch.sin, r)[1](r))(x)),
    ("backward_of_compiled", lambda: rows_of_jacobian(compiled(torch.cos)), lambda: rows_of_jacobian(torch.cos), lambda: compiled(jacrev(torch.cos))(x)),
    ("checkpoint_around", lambda: around(use_reentrant=False), lambda: around(use_reentrant=True), lambda: grad(sine)(x)),
    ("moveaxis", lambda: vmap(lambda r: r.moveaxis(0, 1))(X[None]), lambda: vmap(lambda r: r.movedim(0, 1))(X[None])),
    ("no_forward_ad", lambda: jacfwd(lambda r: torch.cdist(r, X + 1))(X), lambda: jacrev(lambda r: torch.cdist(r, X + 1))(X)),
    ("no_derivative", lambda: grad(lambda a: sine(grad(lambda r: torch.cdist(r, X + 1).sum())(a)))(X), lambda: grad(lambda a: sine(grad(lambda r: (r[:, None] - X - 1).norm(dim=-1).sum())(a)))(X)),
    ("compiler", lambda: torch.compile(lambda r: r.cos(), backend=broken_backend)(x), lambda: compiled(vmap(jacrev(jacrev(sine))))(X)),
    ("other", lambda: vmap(lambda r: r.resize_(2), in_dims=1)(X.clone()), lambda: torch.stack([column.clone().resize_(2) for column in X.T])),
    ("autograd_function", lambda: vmap(OldStyle.apply)(X)),
    ("autograd_function", lambda: vmap(WithoutRules.apply)(X)),
    ("autograd_function", lambda: jvp(WithoutRules.apply, (x,), (x,))),
    ("custom_op", lambda: vmap(my_op)(X)),
    ("custom_op", lambda: grad(lambda r: my_op(r).sum())(x)),
]  # fmt: skip
TESTED_BELOW = {
    "cudnn",
    "inside_operator",
    "out_of_memory",
    "promotion",
    "weights_left_behind",
    "wrong_result",
    "dropped_derivative",
    "missing_kernel",
    "compile_inside",
}


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_the_failure_leads_to_advice_that_helps(case):
    topic, failing, *advised = case
    seen = observe(failing)
    if seen.error:
        source = failing_code(seen.error).source
        assert advise(seen.error, source=source).topic == topic
        assert advise(brief(seen.error), source=source).topic == topic
        assert classify(brief(seen.error)) == classify(seen.error)
    else:
        assert advise(cause=Cause.FALLBACK, kernel=seen.fallbacks[0]).topic == topic
    for call in advised:
        seen = observe(call)
        assert (seen.error, seen.fallbacks) == (None, ())


NAMING_THE_POLYFILL = [case for case in CASES if advice_table()[case[0]].polyfill]


@pytest.mark.parametrize("case", NAMING_THE_POLYFILL, ids=[case[0] for case in NAMING_THE_POLYFILL])
def test_the_polyfill_helps_wherever_it_is_named(case):
    with polyfill():
        assert observe(case[1]).failures == ()


@pytest.mark.parametrize("rules", [None, ("attention",)], ids=["after a block", "in a block without that rule"])
def test_installed_polyfills_are_not_taken_for_the_code_that_failed(rules):
    with polyfill():
        vmap(grad(scaled))(X)
    with polyfill(*rules) if rules else contextlib.nullcontext():
        error = observe(lambda: vmap(grad(scaled))(X)).error
    code = failing_code(error)
    assert (code.calls, code.in_library) == ("return sine(row) * row.max().item()", False)
    assert advise(error, source=code.source).topic == "python_value"


def test_only_that_flag_names_the_polyfill():
    assert not [topic for topic, entry in advice_table().items() if "polyfill" in " ".join(entry.advice + entry.edit)]


def test_the_polyfill_is_not_named_on_a_torch_that_cannot_have_it(monkeypatch):
    def advice():
        report = opmatrix.check(
            lambda row: checkpoint(sine, row, use_reentrant=False), x, transforms="grad", fixes=False
        )
        return " ".join(report["grad"].blockers[0].advice)

    assert "polyfill" in advice()
    monkeypatch.setattr(torch, "__version__", "2.8.0")
    assert "polyfill" not in advice()


def test_a_line_in_a_library_is_not_to_be_edited():
    log = """Traceback (most recent call last):
      File "train.py", line 3, in <module>
        vmap(grad(loss))(x)
      File "{}/layers.py", line 9, in forward
        return Square.apply(x)
    RuntimeError: In order to use an autograd.Function with functorch transforms, it must override the setup_context
    """
    own, installed = (opmatrix.explain(log.format(folder), snapshot="2.13.0") for folder in ("mine", "site-packages"))
    assert ("Take `ctx` out" in own, "class Cube" in own) == (True, True)
    assert ("Take `ctx` out" in installed, "class Cube" in installed, "installed library" in installed) == (
        False,
        False,
        True,
    )


def test_a_pasted_traceback_of_a_backward_hook():
    pasted = "".join(traceback.format_exception(observe(lambda: hooked(remove=False)).error))
    assert "Remove the hook" in " ".join(opmatrix.explain(pasted, snapshot="2.13.0").advice)


def test_no_topic_is_left_out():
    assert {case[0] for case in CASES} | TESTED_BELOW == set(advice_table())


@pytest.mark.parametrize(
    ("message", "name"),
    [
        ("must override the setup_context of a custom autograd.Function", "Cube"),
        ("no autograd formula was registered", "MyOp"),
    ],
)
def test_a_skeleton_works_under_every_transform(message, name):
    names = {"torch": torch, "my_op": custom_cube(name), "derivative": lambda x: 3 * x**2}
    exec(advise(message).code, names)
    for transform in (vmap, jacrev, jacfwd, hessian, lambda f: vmap(grad(lambda r: f(r).sum()))):
        seen = observe(lambda transform=transform: transform(names[name].apply)(X))
        assert (seen.error, seen.fallbacks) == (None, ())
        torch.testing.assert_close(seen.value, transform(lambda r: r**3)(X))


def test_cudnn_is_told_from_numpy(monkeypatch):
    """A CPU layer goes down cuDNN's path as far as `data_ptr()`, once its weights claim to be on a GPU."""
    lstm = nn.LSTM(3, 2)
    weights = {name: weight.detach() for name, weight in lstm.named_parameters()}
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: torch._C._get_cudnn_enabled())

    def gradient():
        return grad(lambda weights: functional_call(lstm, weights, (X,))[0].sum())(weights)

    error = observe(gradient).error
    assert classify(error).cause is classify(brief(error)).cause is Cause.OTHER
    assert advise(brief(error)).topic == "cudnn"
    assert classify(failing_code(error).message).cause is Cause.OTHER
    assert classify(str(error)).cause is Cause.DATA_DEPENDENT  # the bare words are those of .numpy()
    with torch.backends.cudnn.flags(enabled=False):
        assert gradient().keys() == weights.keys()


def normalised(weights):
    return F.layer_norm(weights[:2], (3,), weights[2], weights[3]).sin().sum()


def inverted(factor):
    return torch.cholesky_inverse(factor.tril())


@pytest.mark.parametrize(
    ("operator", "transform", "function", "point", "routes"),
    [
        ("layer_norm", "hessian", normalised, X.double(), ["jacfwd(grad(f))", "jacrev(grad(f))"]),
        ("det", "hessian", torch.det, torch.eye(2).double(), []),
        ("cholesky_inverse", "jacfwd", inverted, (X[:3].abs() + torch.eye(3)).double(), ["jacrev(f)"]),
    ],
)
def test_a_wrong_result_gets_only_routes_that_are_right(operator, transform, function, point, routes):
    def named_in(sentences):
        return sorted(set(re.findall(r"`(jac\w+\(.*?)`", " ".join(sentences))))

    explained = json.loads(opmatrix.explain(operator, transforms=[transform], snapshot="2.13.0").to_json())["operator"]
    wrong = [one for one in explained["failures"] if one["cause"] == "wrong_result" and transform in one["transforms"]]
    assert named_in(wrong[-1 if operator == "det" else 0]["advice"]) == routes
    (blocker,) = opmatrix.check(function, point, transforms=transform, fixes=False)[transform].blockers
    assert named_in(blocker.advice) == routes
    right = getattr(torch.autograd.functional, "hessian" if transform == "hessian" else "jacobian")(function, point)
    for route in routes:
        torch.testing.assert_close(eval(route, {**vars(torch.func), "f": function})(point), right)


def test_no_jacobian_is_advised_for_complex_inputs():
    explained = opmatrix.explain("F.silu", transforms=["jvp"], snapshot="2.13.0")
    assert "gives a wrong value in forward mode when `input` is complex" in " ".join(explained.split())
    assert "jacrev(f)" not in explained


def test_one_dtype_avoids_a_wrong_promotion():
    assert advise(cause=Cause.WRONG_RESULT, trigger="real_and_complex").topic == "promotion"
    order, radius = torch.tensor(0.5 + 2j), torch.tensor([0.8, 1.9])
    right = order * radius ** (order - 1)
    assert not torch.allclose(jvp(lambda r: r.pow(order), (radius,), (torch.ones(2),))[1].to(right.dtype), right)
    torch.testing.assert_close(jvp(lambda r: r.to(order.dtype).pow(order), (radius,), (torch.ones(2),))[1], right)


def test_the_skeleton_restores_a_dropped_derivative():
    assert "autograd.Function" in advise(cause=Cause.NOT_DIFFERENTIABLE).sentences[0]
    assert not grad(lambda r: torch.special.bessel_j0(r).sum())(x).any()
    bessel = torch.library.custom_op(
        "advice::j0", lambda x: torch.special.bessel_j0(x), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    names = {"torch": torch, "my_op": bessel, "derivative": lambda x: -torch.special.bessel_j1(x)}
    exec(advise("no autograd formula was registered").code, names)
    assert torch.autograd.gradcheck(names["MyOp"].apply, x.double().requires_grad_())


@pytest.mark.parametrize(
    ("message", "topic"),
    [
        ("The operator 'aten::linalg_eig' is not currently implemented for the MPS device.", "missing_kernel"),
        ("Double backwards is not supported for CuDNN RNNs due to limitations in the CuDNN API.", "cudnn"),
        ("torch.func.grad(fn) requires the function to be inlined by dynamo", "compile_inside"),
    ],
)
def test_messages_that_need_other_hardware_or_releases(message, topic):
    assert advise(message).topic == topic


def test_opmatrix_s_own_words_choose_nothing():
    assert advise("differs for channels_last", cause=Cause.WRONG_RESULT).topic == "wrong_result"


def test_a_measured_polyfill_comes_first():
    assert (
        advise(cause=Cause.FALLBACK, polyfills=("cdist",))
        .sentences[0]
        .startswith("It works with `opmatrix.polyfill()`")
    )


def test_chunks_take_less_memory():
    with pytest.raises(RuntimeError) as caught:
        vmap(lambda r: r.expand(10**14, 3).sin())(X)
    assert advise(caught.value).topic == "out_of_memory"

    def largest_allocation(chunk_size):
        with torch.profiler.profile(profile_memory=True) as profile:
            vmap(lambda r: r.expand(1000, 3).sin().sum(), chunk_size=chunk_size)(X)
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert largest_allocation(1) * 3 < largest_allocation(None)


def test_a_write_inside_torch_is_not_laid_on_the_user():
    def loss(logits, target, weight):
        return F.cross_entropy(logits, target, weight, reduction="sum", label_smoothing=0.1, ignore_index=1)

    arguments = (X[:2], COUNTS[:2].expand(4, 2), x.abs())
    error = observe(lambda: vmap(loss, (None, 0, None))(*arguments)).error
    assert advise(error, operator="nn.functional.cross_entropy").topic == "inside_operator"
    assert advise(error, operator="mul_").topic != "inside_operator"
    assert vmap(loss)(X[:2].expand(4, 2, 3), COUNTS[:2].expand(4, 2), x.abs().expand(4, 3)).shape == (4,)
