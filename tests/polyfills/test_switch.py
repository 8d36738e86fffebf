"""Turning the rules on and off."""

import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

from opmatrix import OpmatrixError, polyfill
from opmatrix.engine.observe import observe
from opmatrix.internals import dispatch
from opmatrix.internals.lookup import find
from opmatrix.polyfills.switch import all_rules

X = torch.linspace(-1, 1, 48).view(1, 2, 3, 8)


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def hvp():
    return jvp(grad(lambda x: attend(x).square().sum()), (X,), (X,))[1]


def is_on():
    return observe(hvp).error is None


def state():
    """torch's Python functions that a block replaces."""
    names = [patch.name for rule in all_rules().values() for patch in rule.python_patches]
    return [find(name) for name in (*names, dispatch.VJP, dispatch.GUARD_ON_TRANSFORMS, dispatch.OPEN_TRANSFORMS)]


def test_leaving_restores_everything_also_when_nested_and_after_an_error():
    before = state()
    with pytest.raises(KeyError), polyfill("default", "static_branches") as outer:
        with polyfill("attention") as inner:
            assert is_on()
        assert is_on() and state() != before
        raise KeyError
    assert not is_on() and state() == before
    assert outer.used == inner.used == ("attention",)


def test_as_a_decorator_and_for_a_process():
    assert polyfill()(is_on)() and not is_on()
    block = polyfill().enable()
    try:
        with polyfill():
            pass
        assert is_on()
    finally:
        block.disable()
    block.disable()
    assert not is_on()


def test_chosen_rules():
    assert polyfill("distances", "attention").rules == ("attention", "cdist", "cdist_backward", "pdist")
    assert "static_branches" not in polyfill("libraries", "default").rules
    with polyfill("distances"):
        assert not is_on()
    with pytest.raises(OpmatrixError, match=r"unknown polyfill rule 'atention'\. Did you mean attention"):
        polyfill("atention")
    with pytest.raises(OpmatrixError, match=r"@polyfill\(\) with its parentheses"):
        polyfill(is_on)


def test_threads_enter_and_leave_while_others_run():
    expected, before, done, results = polyfill()(hvp)(), state(), threading.Event(), []

    def with_blocks():
        for _ in range(10):
            with polyfill("attention", "layouts"):
                results.append(torch.equal(grad(lambda x: attend(x).sum())(X), gradient))

    def without():
        while not done.is_set():
            results.append(torch.equal(vmap(lambda x: x.double().clone())(X), X.double()))

    gradient = polyfill()(grad(lambda x: attend(x).sum()))(X)
    bystander, users = threading.Thread(target=without), [threading.Thread(target=with_blocks) for _ in range(2)]
    for thread in (bystander, *users):
        thread.start()
    for thread in users:
        thread.join()
    done.set()
    bystander.join()
    assert len(results) > 20 and all(results) and state() == before
    assert_close(polyfill()(hvp)(), expected)


@pytest.mark.filterwarnings("ignore")
def test_outside_transforms_nothing_changes():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.BatchNorm1d(3)).eval()
    contiguous = torch.Tensor.contiguous
    with torch.no_grad():
        expected = model(X[0])
        with polyfill("default", "static_branches") as block:
            assert torch.equal(model(X[0]), expected)
            if hasattr(torch.jit, "script"):  # gone in 2.16
                assert_close(torch.jit.script(model)(X[0]), expected)
            assert torch.compiler.is_compiling() is False and torch.Tensor.contiguous is contiguous
    assert block.used == ()


def test_an_unmeasured_release_runs_the_case(monkeypatch):
    needed, fixed = all_rules()["attention"], all_rules()["take_and_put"]
    monkeypatch.setattr(fixed, "case", lambda values: None)
    for rule in (needed, fixed):
        monkeypatch.setattr(rule, "_needed", None)
    seed = torch.get_rng_state()
    with polyfill() as block, torch.autocast("cpu"):
        hvp()
        assert observe(lambda: vmap(lambda x: x.take(torch.tensor([0])))(X)).fallbacks == ("aten::take",)
    assert needed.name in block.used and fixed.name not in block.used
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_under_compile(backend):
    def curvature(x):
        return grad(lambda y: grad(lambda z: attend(z).square().sum())(y).square().sum())(x)

    torch.compiler.reset()
    with polyfill():
        assert_close(torch.compile(vmap(curvature), backend=backend, fullgraph=True)(X[None])[0], curvature(X))
        assert_close(torch.compile(attend, backend=backend, fullgraph=True)(X), attend(X))
    torch.compiler.reset()


def test_it_loads_neither_the_probe_nor_the_opinfos():
    program = (
        "import sys, torch, opmatrix\n"
        "with opmatrix.polyfill(): torch.vmap(torch.nn.functional.pdist)(torch.ones(2, 3, 2))\n"
        "print([name for name in sys.modules if name.startswith(('opmatrix.probe', 'torch.testing._internal.common_methods'))])"
    )
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")
