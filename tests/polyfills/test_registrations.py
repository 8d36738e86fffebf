"""Every registration of every operator rule returns a result here, and that result is checked."""

import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, jvp, vjp, vmap
from torch.testing import assert_close

from opmatrix import polyfill
from opmatrix.internals import dispatch
from opmatrix.internals.lookup import find
from opmatrix.polyfills.install import _stand_in_function
from opmatrix.polyfills.rule import Rule, case_fails
from opmatrix.polyfills.switch import all_rules
from tests.polyfills import test_no_harm as no_harm
from tests.polyfills.calls import CALLS, Draw
from tools import polyfill_list

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.torch_release("2.13.0")]
aten = torch.ops.aten
BLOCK = polyfill("-patterns", "-checkpoint")  # those have tests of their own
draw = Draw("ordinary", 0)


def like_a_loop(function, *batches, **tolerances):
    expected = no_harm.loop(lambda *sample: (function(*sample),), list(zip(*batches, strict=True)))
    assert_close(vmap(function)(*batches), expected[0], **tolerances)


def under_autocast():
    convolutions = {rank: draw(2, 1, 2, *[2] * rank).float() for rank in (1, 2, 3)}
    matrices = draw(2, 2, 2).float()
    calls = [
        *((lambda x, name=f"{kind}{rank}d": getattr(F, name)(x, x.expand(2, *x.shape[1:]), x.flatten()[:2]), x) for rank, x in convolutions.items() for kind in ("conv", "conv_transpose")),
        (lambda x: F.linear(x[None], x, x[0]), matrices), (lambda x: torch.addmm(x, x, x), matrices),
        (lambda x: torch.addbmm(x, x[None], x[None]), matrices), (lambda x: torch.baddbmm(x, x[None], x[None]), matrices),
        (lambda x: x[0].dot(x[1]), matrices), (lambda x: x.inner(x), matrices), (lambda x: x.mv(x[0]), matrices),
        (lambda x: F.prelu(x, x[0]), matrices), (lambda x: torch.cdist(x.bfloat16(), x), matrices),
        (lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, x), matrices),
    ]  # fmt: skip
    with torch.autocast("cpu", torch.bfloat16):
        for function, batch in calls:
            like_a_loop(function, batch, rtol=0.05, atol=0.05)


def with_half_inputs_and_float32_weights():
    w, x = draw(2).float(), draw(2, 3, 2, 2).bfloat16()
    for function in (
        lambda x: F.layer_norm(x, (2,), w, w),
        lambda x: torch.native_layer_norm(x, (2,), w, w, 1e-5)[0],
        lambda x: F.batch_norm(x, None, None, w, w, True),
        lambda x: torch.native_batch_norm(x, w, w, None, None, True, 0.1, 1e-5)[0],
        lambda x: torch._native_batch_norm_legit(x, w, w, w, w.abs(), False, 0.1, 1e-5)[0],
        lambda x: F.instance_norm(x, weight=w),
    ):
        like_a_loop(function, x, rtol=0.05, atol=0.05)
        assert jvp(function, (x[0],), (x[0],))[1].dtype == torch.bfloat16


def with_shared_running_statistics():
    x, layer = draw(3, 4, 2, 2), partial(nn.BatchNorm1d, 2, dtype=torch.float64)
    for function in (
        lambda m, x: m(x),
        lambda m, x: F.instance_norm(x, m.running_mean, m.running_var),
        lambda m, x: torch.native_batch_norm(x, None, None, m.running_mean, m.running_var, True, 0.3, 1e-5)[0],
        lambda m, x: torch._native_batch_norm_legit(x, None, None, m.running_mean, m.running_var, True, 0.3, 1e-5)[0],
    ):
        mapped, looped = layer(), layer()
        assert_close(vmap(partial(function, mapped))(x), torch.stack([function(looped, sample) for sample in x]))
        assert_close(mapped.state_dict(), looped.state_dict())


def with_tangents_for_the_function_that_vjp_returns():
    for name in ("grid_sampler_2d", "grid_sampler_3d"):
        call = no_harm.Differentiable(name, no_harm.draw(name, "ordinary"))
        pullback = vjp(call, *call.primals)[1]
        assert_close(jvp(pullback, (call.cotangents,), (call.cotangents,))[1], call.torchs_gradient(*call.primals))


def with_the_fused_lstm():
    layer, x = nn.LSTM(2, 2), draw(3, 1, 2).float()
    expected = torch.autograd.functional.jvp(lambda x: layer(x)[0], x, x)
    assert_close(jvp(lambda x: layer(x)[0], (x,), (x,)), expected)


def with_zero_derivatives():
    x = draw(3).round()
    for function in (lambda x: x // (x.abs() + 0.3), lambda x: aten.floor_divide.Scalar(x, 2), lambda x: x.clone().heaviside_(x.detach())):  # fmt: skip
        assert_close(jvp(function, (x,), (x,)), (function(x), torch.zeros_like(x)))


def with_complex_powers():
    x = draw.positive(3)
    for function in (lambda x: x**2j, lambda x: x.pow(2j), lambda x: torch.pow(x, torch.tensor(2j).cdouble())):
        assert_close(jvp(function, (x,), (x,))[1], 2j * x**2j)


def with_random_draws():
    q = draw(2, 3, 4)
    draws = vmap(lambda v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5), randomness="different")
    assert not torch.equal(*draws(q.expand(2, 2, 3, 4)))
    assert not torch.equal(*vmap(draws, randomness="different")(q.expand(2, 2, 2, 3, 4)))


def with_a_last_offset_that_closes_only_some_samples():
    tables, at, offsets = draw(2, 4, 2), torch.tensor([0, 1, 2, 3]), torch.tensor([[0, 2, 4], [0, 1, 3]])

    def bags(table, offsets):
        return F.embedding_bag(at, table, offsets, mode="max", include_last_offset=True)

    like_a_loop(lambda table: vmap(bags, (None, 0))(table, offsets), tables)


def with_strided_biases():
    x, weights = draw(3, 2, 4), dict.fromkeys(("q_proj_weight", "k_proj_weight", "v_proj_weight"), draw(4, 4))

    def attend(bias):
        layer = 4, 2, None, bias, None, None, False, 0.0, weights["q_proj_weight"], None
        return F.multi_head_attention_forward(x, x, x, *layer, use_separate_proj_weight=True, **weights)[0]

    biases = draw(12, 2)
    assert_close(vmap(attend, 1)(biases), torch.stack([attend(bias) for bias in biases.T]))


def off_the_cpu():
    """The meta device has no values, so these show that the rules run there and give the right shapes."""
    q = torch.empty(1, 2, 8, 8, device="meta", dtype=torch.float16)
    for kernel in (
        lambda q: aten._scaled_dot_product_flash_attention(q, q, q)[0],
        lambda q: aten._scaled_dot_product_efficient_attention(q, q, q, q, True)[0],
        lambda q: aten._scaled_dot_product_cudnn_attention(q, q, q, None, True)[0],
        lambda q: aten._scaled_dot_product_fused_attention_overrideable(q, q, q)[0],
        lambda q: F.scaled_dot_product_attention(q, q, q, dropout_p=0.5),
    ):
        assert grad(lambda q, kernel=kernel: grad(lambda q: kernel(q).sum())(q).square().sum())(q).shape == q.shape
    x = torch.empty(3, 2, device="meta")
    for module in (nn.LSTMCell, nn.GRUCell, nn.RNNCell, partial(nn.RNNCell, nonlinearity="relu"), nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")):  # fmt: skip
        layer = module(2, 2, device="meta")
        primal, tangent = jvp(lambda x, layer=layer: layer(x)[0], (x,), (x,))
        assert primal.shape == tangent.shape == layer(x)[0].shape
    assert grad(lambda x: layer.flatten_parameters() or x.sum())(x).shape == x.shape


SPECIAL_CALLS = [
    under_autocast, with_half_inputs_and_float32_weights, with_shared_running_statistics, with_zero_derivatives,
    with_tangents_for_the_function_that_vjp_returns, with_complex_powers, with_random_draws, with_strided_biases, off_the_cpu,
    with_the_fused_lstm, with_a_last_offset_that_closes_only_some_samples,
]  # fmt: skip


@pytest.mark.parametrize("calls", SPECIAL_CALLS)
def test_calls_that_need_a_setting_of_their_own(calls):
    with BLOCK:
        calls()


def name_of(function):
    return getattr(function, "__name__", None)


def test_every_registration_returns_a_result(monkeypatch):
    rules = [all_rules()[name] for name in BLOCK.rules]
    replacements = [found for rule in rules for found in rule.replacements if dispatch.overload_named(found.operator)]
    patches = [patch for rule in rules for patch in rule.python_patches if not patch.always and find(patch.name)]
    waiting = {found.run: (found.rule.name, found.operator) for found in replacements}
    waiting |= {(patch.function, name_of(find(patch.name))): (patch.rule.name, patch.name) for patch in patches}

    def note_use(rule):
        caller = sys._getframe(1).f_locals
        waiting.pop(caller["run"] if "overload" in caller else (caller["function"], name_of(caller["inner"])), None)

    monkeypatch.setattr(Rule, "note_use", note_use)
    with BLOCK:
        for calls in SPECIAL_CALLS:
            calls()
        for rule in rules:
            assert not case_fails(rule.case)
        for name, call in CALLS.items():
            no_harm.check_vmap(name, "ordinary")
            if name in no_harm.TWO_INPUTS:
                no_harm.test_two_levels_of_vmap_over_different_inputs(name)
            if call.constant is not ...:
                no_harm.test_second_derivatives_in_every_order(name)
                no_harm.test_the_function_that_vjp_returns_can_be_mapped(name)
    assert not waiting, "\n".join(map(str, waiting.values()))


def test_the_list_of_rules_is_up_to_date():
    assert polyfill_list.PATH.read_text(encoding="utf-8") == polyfill_list.rule_list(), "python -m tools.polyfill_list"


def test_a_stand_in_for_a_class_method_in_c_gets_its_class():
    """`Function.apply` is one from torch 2.14 on."""

    class Table(dict):
        fromkeys = _stand_in_function([], vars(dict)["fromkeys"])

    made = Table.fromkeys("a", 1)
    assert (type(made), made) == (Table, {"a": 1})
