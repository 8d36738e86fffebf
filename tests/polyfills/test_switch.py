"""Turning the rules on and off."""

import asyncio
import gc
import inspect
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

from opmatrix import OpmatrixError, polyfill
from opmatrix.engine.judgement import observe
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


POINTS = torch.tensor([[0.0, 1.0], [2.0, 0.5], [-1.0, 3.0]])


def distances(x):
    return torch.cdist(x, POINTS + 0.3)


def jacobian_is_right():
    """Plain torch 2.13.0 is silently wrong here."""
    return torch.allclose(jacrev(distances)(POINTS), torch.autograd.functional.jacobian(distances, POINTS))


def test_a_decorated_generator_has_the_rules_on_only_while_it_runs():
    seen = []

    @polyfill()
    def generator():
        try:
            received = yield is_on()
            try:
                yield received, is_on()
            except KeyError:
                yield "caught", is_on()
        finally:
            seen.append(is_on())

    assert inspect.isgeneratorfunction(generator)
    running = generator()
    assert (next(running), is_on()) == (True, False)
    assert [running.send("sent"), running.throw(KeyError())] == [("sent", True), ("caught", True)]
    running.close()
    assert (seen, is_on()) == ([True], False)


def test_a_decorated_generator_returns_its_value():
    @polyfill()
    def inner():
        yield 1
        return is_on()

    def outer():
        yield (yield from inner())

    assert list(outer()) == [1, True]


def test_decorated_coroutines_and_asynchronous_generators():
    @polyfill()
    async def coroutine():
        await asyncio.sleep(0)
        return is_on(), await asyncio.to_thread(is_on)

    @polyfill()
    async def stream():
        for _ in range(2):
            await asyncio.sleep(0)
            yield is_on()

    async def main():
        return await coroutine(), [(on, is_on()) async for on in stream()]

    assert inspect.iscoroutinefunction(coroutine) and inspect.isasyncgenfunction(stream)
    assert asyncio.run(main()) == ((True, True), [(True, False)] * 2)


@pytest.mark.torch_release("2.13.0")
def test_the_function_that_vjp_returns_keeps_the_rules():
    with polyfill() as block:
        output, pullback = vjp(distances, POINTS)
    rows = vmap(pullback)(torch.eye(output.numel()).view(-1, *output.shape))[0]
    assert_close(rows, torch.autograd.functional.jacobian(distances, POINTS).flatten(0, 1))
    assert block.used == ("cdist_backward",) and not jacobian_is_right()


def test_a_block_after_the_first_registers_nothing_and_keeps_nothing():
    def enter_often():
        for _ in range(200):
            with polyfill():
                pass
        gc.collect()
        return len(gc.get_objects()), torch._C._dispatch_dump("aten::_cdist_backward")

    enter_often()
    (objects, table), (objects_later, table_later) = enter_often(), enter_often()
    assert table == table_later and objects_later - objects < 20


def test_a_torch_that_is_too_old_is_named(monkeypatch):
    monkeypatch.delattr(torch.library, "get_kernel")
    with pytest.raises(OpmatrixError, match=r"polyfill\(\) needs torch 2\.9 or later"):
        polyfill("pdist", "isin")
