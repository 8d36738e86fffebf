import gc
import os
import signal
import sys
import threading
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import opmatrix
from opmatrix.model.names import is_metadata
from opmatrix.system.errors import OpmatrixError, OpmatrixWarning
from opmatrix.tracer import modes, saving, unseen
from opmatrix.tracer.database import Callee, read_usage
from tests.usage.helpers import counts, notes, query

pytestmark = pytest.mark.filterwarnings("ignore:Threads that began", "ignore:`torch.jit")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")


def test_counts_both_levels_with_forward_and_backward_apart(db):
    x = torch.randn(3, requires_grad=True)
    with opmatrix.trace(db, label="wave"):
        for _ in range(2):
            x.sin().sum().backward()
    assert counts(db) == {"torch.Tensor.sin": 2, "torch.Tensor.sum": 2}
    assert counts(db, phase="backward") == {}
    assert counts(db, "aten") == {"aten::sin": 2, "aten::sum": 2, "aten::ones_like": 2}
    assert counts(db, "aten", "backward").items() >= {"aten::cos": 2, "aten::mul.Tensor": 2}.items()
    assert ("wave", "torch.Tensor.sin") in query(db, "SELECT test, func FROM calls_view")


@pytest.mark.parametrize(("level", "expected"), [("api", {"api"}), ("aten", {"aten"}), ("both", {"api", "aten"})])
def test_levels(db, level, expected):
    with opmatrix.trace(db, level=level):
        torch.ones(1)
    assert {calls.level for calls in read_usage([db]).calls} == expected


def test_names_that_resolve_name_gets_wrong(db):
    x = torch.ones(2, 2)
    with opmatrix.trace(db):
        torch.mm(x, x), F.silu(x), torch._C._nn.silu(x), F.gelu(x), x.add_(1), 1 - x, x[0], x.T, x.unflatten(0, (1, 2))
    assert counts(db) == {
        "torch.mm": 1,
        "torch.nn.functional.silu": 2,
        "torch.nn.functional.gelu": 1,
        "torch.Tensor.add_": 1,
        "torch.Tensor.__rsub__": 1,
        "torch.Tensor.__getitem__": 1,
        "torch.Tensor.T": 1,
        "torch.Tensor.unflatten": 1,
    }


def test_getters_are_recorded_and_weigh_nothing(db):
    x = torch.ones(2)
    with opmatrix.trace(db):
        x.shape, x.size(), x.dim(), x.dtype, x.is_contiguous(), len(x), x.grad, x.data, repr(x)
        with torch.no_grad():
            x.requires_grad = False
    assert ("torch.Tensor.shape",) in query(db, "SELECT func FROM calls_view")
    assert counts(db) == {}


def test_every_property_but_the_views_is_metadata():
    properties = [name for name in dir(torch.Tensor) if hasattr(getattr(torch.Tensor, name), "__set__")]
    weighty = {name for name in properties if not is_metadata(f"torch.Tensor.{name}") and not name.startswith("__")}
    assert weighty == {"H", "T", "imag", "mH", "mT", "real"}


def test_calls_inside_python_functions_are_seen_and_wrappers_count_once(db):
    attention, x = nn.MultiheadAttention(8, 2), torch.randn(3, 2, 8)
    with opmatrix.trace(db):
        attention(x, x, x, need_weights=False)
        F.relu(x), F.layer_norm(x, (8,)), F.mse_loss(x, x), F.interpolate(x, size=4)
    found = counts(db)
    assert found["torch.nn.functional.linear"] == 2
    assert found["torch.nn.functional.scaled_dot_product_attention"] == 1
    assert {
        name: count for name, count in found.items() if any(map(name.__contains__, ("relu", "norm", "mse", "sample")))
    } == {
        "torch.nn.functional.relu": 1,
        "torch.nn.functional.layer_norm": 1,
        "torch.nn.functional.mse_loss": 1,
    }
    within = query(db, "SELECT within FROM counts_view WHERE func = 'torch.nn.functional.linear'")
    assert within == [("torch.nn.functional.multi_head_attention_forward",)]


def test_python_code_in_the_backward_pass_is_seen(db):
    x = torch.randn(3, requires_grad=True)
    x.register_hook(torch.neg)
    with opmatrix.trace(db):
        checkpoint(F.silu, x, use_reentrant=False).sum().backward()
    assert counts(db, phase="backward").items() >= {"torch.nn.functional.silu": 1, "torch.neg": 1}.items()
    assert not [name for name in counts(db, phase="backward") if name.startswith("torch.ops")]


def test_other_modes_and_subclasses_keep_their_say(db):
    asked = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            asked.append(func)
            return func(*args, **(kwargs or {}))

    class Constant(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return 7

    x = torch.ones(2)
    constant = x.as_subclass(Constant)
    with pytest.warns(OpmatrixWarning, match="tensor subclass"), opmatrix.trace(db):
        assert F.relu(constant) == 7
    with pytest.warns(OpmatrixWarning, match="another function mode"), Spy(), opmatrix.trace(db):
        F.relu(x)
    assert asked.count(F.relu) == 1
    assert counts(db) == {"torch.nn.functional.relu": 2}


def test_a_torch_that_cannot_look_inside_says_so(db, monkeypatch):
    monkeypatch.setattr(modes, "_redispatch", None)
    with pytest.warns(OpmatrixWarning, match="redispatch_function"), opmatrix.trace(db):
        F.normalize(torch.ones(1, 2))
    assert counts(db) == {"torch.ones": 1, "torch.nn.functional.normalize": 1}


@torch.no_grad()
def test_the_transformer_fast_path_stays_on(db):
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(3, 5, 16)
    with opmatrix.trace(db):
        traced = layer(x)
    assert torch.equal(traced, layer(x))
    assert counts(db, "aten") == {"aten::_transformer_encoder_layer_fwd": 1}


def test_compiled_code_is_seen_and_is_compiled_afterwards(db):
    graphs = []
    compiled = torch.compile(lambda x: x.sinh(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    x = torch.ones(2)
    with opmatrix.trace(db):
        compiled(x)
    assert (counts(db), counts(db, "aten"), graphs) == ({"torch.Tensor.sinh": 1}, {"aten::sinh": 1}, [])
    compiled(x)
    assert len(graphs) == 1


def test_control_flow_operators_still_work(db):
    x = torch.ones(2, requires_grad=True)
    with pytest.warns(OpmatrixWarning, match="cond"), opmatrix.trace(db):
        torch.cond(x.sum() > 0, lambda a: a.sin(), lambda a: a.cos(), (x,)).sum().backward()
    assert torch.equal(x.grad, torch.ones(2).cos())
    assert unseen.CAPTURED_GRAPHS in notes(db)


@needs_torchscript
def test_torchscript_shows_at_the_aten_level_and_says_so(db):
    x = torch.ones(2)
    script = torch.jit.trace(torch.erf, x)
    with pytest.warns(OpmatrixWarning, match="TorchScript"), opmatrix.trace(db):
        script(x)
    assert (counts(db), counts(db, "aten"), notes(db)) == ({}, {"aten::erf": 1}, [unseen.TORCHSCRIPT])


@needs_torchscript
def test_attention_can_be_scripted_during_a_trace(db):
    with opmatrix.trace(db, level="api"):
        scripted = torch.jit.script(nn.MultiheadAttention(4, 2))
    x = torch.ones(2, 1, 4)
    assert scripted(x, x, x)[0].shape == x.shape


def test_transforms_give_the_same_result(db):
    transformed, x = torch.func.vmap(torch.func.hessian(lambda a: F.softplus(a).sum())), torch.randn(2, 3)
    with opmatrix.trace(db, shapes=True):
        traced = transformed(x)
    assert torch.equal(traced, transformed(x))


def test_kernels_level_sees_composites_and_what_they_call(db):
    layer, x = nn.Linear(2, 2), torch.ones(1, 2)
    with opmatrix.trace(db, level="kernels"):
        layer(x).sum().backward()
    rows = set(query(db, "SELECT func, phase, within FROM counts_view"))
    assert rows >= {
        ("torch.nn.functional.linear", "forward", ""),
        ("aten::linear", "forward", ""),
        ("aten::addmm", "forward", "aten::linear"),
        ("aten::transpose.int", "forward", "aten::t"),
        ("aten::mm", "backward", ""),
    }
    assert counts(db, "aten")["aten::addmm"] == 1


def test_kernels_level_refuses_a_second_profiler(db):
    with torch.autograd.profiler.profile(), pytest.raises(OpmatrixError, match="running already"):
        opmatrix.trace(db, level="kernels").__enter__()
    assert not modes.active_counters()


def test_shapes_merge_across_calls_and_runs(db):
    weight = torch.ones(5, 3, requires_grad=True)
    for rows, bias in ((2, None), (4, torch.ones(5))):
        x = torch.ones(rows, 3)
        with opmatrix.trace(db, shapes=True):
            F.linear(x, weight, bias)
            torch.cat([x, x.double()])
            F.layer_norm(x, (3,))
    profiles = read_usage([db], profiles=True).profiles

    def seen(level, name, argument):
        return profiles[Callee(level, name, "forward"), argument].describe()

    assert [seen("api", "torch.nn.functional.linear", argument) for argument in "012"] == [
        "float32[?, 3] cpu",
        "float32[5, 3] cpu requires_grad",
        "float32[5] cpu, or None",
    ]
    assert seen("aten", "aten::cat", "tensors[]") == "?[?, 3] cpu"
    assert seen("aten", "aten::native_layer_norm", "weight") == "None"


def test_shapes_without_grad_mode_or_strides(db):
    leaf, sparse = torch.ones(2, requires_grad=True), torch.eye(2).to_sparse()
    with opmatrix.trace(db, shapes=True, level="api"), torch.no_grad():
        leaf.exp(), sparse.neg()
    described = {
        callee.func: profile.describe() for (callee, _), profile in read_usage([db], profiles=True).profiles.items()
    }
    assert described == {"torch.Tensor.exp": "float32[2] cpu", "torch.Tensor.neg": "float32[...] cpu"}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, SystemExit])
def test_a_block_that_raises_keeps_its_counts_and_leaves_nothing_behind(db, error):
    def state():
        patched = threading.Thread.start, os._exit, torch.overrides.has_torch_function, signal.getsignal(signal.SIGTERM)
        return patched, torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()

    before = state()
    with pytest.raises(error), opmatrix.trace(db):
        torch.ones(1)
        raise error
    assert counts(db) == {"torch.ones": 1}
    assert state() == before


def test_a_default_device_outlives_the_trace(db):
    try:
        with opmatrix.trace(db):
            torch.set_default_device("meta")
        assert torch.ones(1).is_meta
    finally:
        torch.set_default_device(None)
    assert torch._C._len_torch_function_stack() == 0


def test_nested_traces(db, tmp_path):
    other = tmp_path / "other.db"
    with opmatrix.trace(db, "outer"):
        with opmatrix.trace(db, "inner"):
            torch.ones(1)
        with opmatrix.trace(other, "elsewhere", level="api"):
            torch.zeros(1)
        torch.eye(1)
    assert counts(db, label="inner") == {"torch.ones": 1}
    assert counts(db, label="outer") == {"torch.zeros": 1, "torch.eye": 1}
    assert counts(db, "aten", label="outer") == {"aten::zeros": 1, "aten::eye": 1}
    assert (counts(other), counts(other, "aten")) == ({"torch.zeros": 1}, {})


def test_memory_does_not_grow_with_calls(db, monkeypatch):
    monkeypatch.setattr(saving, "SECONDS_BETWEEN_SAVES", 60)
    x = torch.ones(2)

    def held_after(calls):
        for size in range(calls):
            F.relu(x.expand(size, 2)).shape  # noqa: B018
        gc.collect()
        # Python's attribute cache keeps some thousands of the strings that torch looks names up with.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        return tracemalloc.get_traced_memory()[0]

    with opmatrix.trace(db, shapes=True):
        tracemalloc.start()
        try:
            early, late = held_after(50), held_after(1000)
        finally:
            tracemalloc.stop()
    assert late - early < 8 * 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [({"level": "all"}, "one of both, api"), ({"label": " "}, "a label is"), ({"label": 3}, "a label is")],
)
def test_bad_options(db, options, message):
    with pytest.raises(OpmatrixError, match=message), opmatrix.trace(db, **options):
        pytest.fail("the block ran")
    assert not db.exists()
