"""A program under `diagnose` does what it does without, and its calls are still judged."""

import contextlib
import gc
import io
import logging
import random
import sqlite3
import threading
import traceback
import warnings
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, hessian, jacrev, jvp, vjp, vmap
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import opmatrix
from tests.checker.parts import custom

X = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
x = X[0].clone()
PROGRAMS = {}


def program(outcome="works", compared=True):
    """Each returns what it computed, and a list to which its side effects go."""

    def register(function):
        PROGRAMS[function.__name__] = (function, outcome, compared)

    return register


@program()
def a_loader(effects):
    batches = iter(DataLoader(torch.arange(30.0).view(10, 3), batch_size=2, shuffle=True))
    return [grad(lambda w: (next(batches) @ w).sin().sum())(x) for _ in range(2)], len(list(batches))


@program()
def a_database(effects):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table steps (loss)")

        def loss(w):
            database.execute("insert into steps values (?)", (w.sum().item(),))
            return w.sin().sum()

        return grad(loss)(x), database.execute("select count(*) from steps").fetchall()


@program()
def an_optimizer_and_its_scheduler(effects):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model(X).sum().backward()
    effects += [model.weight, model.weight.grad]
    return vmap(lambda row: (optimizer.step(), scheduler.step(), model(row))[2])(X), scheduler.get_last_lr()


@program(compared=False)
def a_lazy_module(effects):
    return vmap(nn.LazyLinear(2), randomness="same")(X)


@program()
def generators_of_every_kind(effects):
    own, state = torch.Generator().manual_seed(1), numpy.random.RandomState(0)

    def loss(w):
        noise = torch.randn(3, generator=own) + random.random() + numpy.random.rand() + state.rand()
        return (F.dropout(w) * noise).sin().sum()

    result = grad(loss)(x)
    effects.append(own.get_state)
    return result, state.rand()


@program()
def batch_norm_with_its_buffers(effects):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    effects += model.buffers()
    loss = lambda weights, buffers: functional_call(model, (weights, buffers), (X,)).sin().sum()  # noqa: E731
    return grad(loss)(dict(model.named_parameters()), dict(model.named_buffers()))


@program()
def prints_and_logs(effects):
    def loss(row):
        print("step", row.shape, row)
        logging.getLogger("program").warning("step")
        return row.sin().sum()

    return vmap(grad(loss), chunk_size=3)(X)


@program("fallback")
def warnings_keep_their_lines(effects):
    def count(row):
        warnings.warn("mine", stacklevel=2)
        return row.histc(3) + F.softmax(row) + nn.Softmax()(row)

    return vmap(count)(X)


@program("fallback")
def the_fast_path(effects):
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()
    with torch.no_grad():
        return vmap(layer)(torch.randn(2, 1, 3, 4))


@program()
def a_hook(effects):
    def loss(w):
        hidden = w.exp()
        hidden.register_hook(lambda gradient: effects.append("hook"))
        return hidden.sin().sum()

    return grad(loss)(x)


def noisy_square(effects, slope, square=torch.square):
    def noting(name, function):
        return lambda *args: effects.append(name) or function(*args)

    rule = noting("rule", lambda vector, value: slope * vector * value)
    return custom(noting("forward", square), rule, rule)


@program()
def a_function_with_side_effects(effects):
    return vmap(hessian(lambda row: noisy_square(effects, 2)(row.sin()).sum()))(X)


@program("wrong")
def a_wrong_backward_with_side_effects(effects):
    return vmap(grad(lambda row: noisy_square(effects, 3)(row).sum()))(X)


@program("wrong")
def a_wrong_jvp_with_side_effects(effects):
    return jvp(noisy_square(effects, 3), (x,), (x,))


@program("wrong")
def a_wrong_pullback_with_side_effects(effects):
    return vjp(noisy_square(effects, 3), x)[1](x)


def in_numpy(value):
    return torch.from_numpy(numpy.square(value.detach().numpy()))


@program("wrong")
def a_wrong_function_in_numpy(effects):
    return grad(lambda row: custom(in_numpy, lambda g, value: 3 * g * value)(row).sum())(x)


@program(compared=False)
def a_function_in_numpy_with_side_effects(effects):
    return grad(lambda row: noisy_square(effects, 2, in_numpy)(row).sum())(x)


@program(compared=False)
def a_batching_rule_with_side_effects(effects):
    return vmap(custom(torch.sin, None, vmap=lambda info, dims, value: effects.append(1) or (value.sin(), 0)))(X)


@program(compared=False)
def a_backward_pass_of_the_programs_own_graph(effects):
    leaf = x.clone().requires_grad_()
    output = leaf.sin()
    output.register_hook(lambda gradient: effects.append("hook"))
    return vmap(lambda v: torch.autograd.grad(output, leaf, v, retain_graph=True))(X)


KERNEL_CALLS = []


@torch.library.custom_op("unchanged::counted", mutates_args=())
def counted(value: torch.Tensor) -> torch.Tensor:
    KERNEL_CALLS.append(1)
    return value * 2


@program(compared=False)
def a_custom_operator_with_side_effects(effects):
    KERNEL_CALLS.clear()
    effects.append(KERNEL_CALLS.copy)
    return vmap(counted)(X)


@program()
def a_scripted_module(effects):
    model = torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double())
    with torch.jit.optimized_execution(False):
        return jacrev(model)(x.double())


@program()
def a_counter_of_work(effects):
    with FlopCounterMode(display=False) as counter:
        vmap(torch.mv, (None, 0))(X, X)
    return counter.get_total_flops()


@program()
def weights_that_change_afterwards(effects):
    model, order = nn.Linear(3, 3), [2, 0, 1]
    result = jacrev(lambda row: model(row)[order].tanh())(x)
    model.weight.data.fill_(torch.nan)
    order.append(7)
    return result


@program()
def a_model_that_is_freed(effects):
    model = nn.Linear(3, 3)
    alive, result = weakref.ref(model), vmap(model)(X).detach()
    del model
    gc.collect(0)
    return result, alive()


@program("raises", compared=False)
def an_error_that_is_caught(effects):
    def loss(row):
        effects.append("run")
        return F.dropout(row).sum()

    try:
        vmap(grad(loss))(X)
    except RuntimeError:
        return traceback.format_exc()


@program()
def a_branch_under_the_polyfill(effects):
    def padded(row):
        effects.append("run")
        result = torch.zeros(4)
        result[1:] = row if row.sum() > 0 else -row
        return result

    with opmatrix.polyfill():
        return [vmap(padded)(X) for _ in range(3)]


@program()
def a_profile(effects):
    with torch.autograd.profiler.profile() as profile:
        vmap(grad(lambda row: (row * x).sum()))(X)
    return [event.name for event in profile.function_events]


def comparable(value):
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, tuple | list):
        return list(map(comparable, value))
    return comparable(value()) if callable(value) else value


def everything_about(function, context, caplog):
    torch.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)
    caplog.clear()
    effects, printed = [], io.StringIO()
    with contextlib.redirect_stdout(printed), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with context as report:
            result = function(effects)
        calls = None if report is None else report.calls
    warned = [(str(warning.message), warning.filename, warning.lineno) for warning in caught]
    draws = torch.rand(1), random.random(), numpy.random.rand()
    return comparable([result, effects, printed.getvalue(), caplog.messages, warned, draws]), calls


@pytest.mark.torch_release("2.13.0")
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_program_ends_as_it_does_alone(name, caplog):
    function, outcome, compared = PROGRAMS[name]
    everything_about(function, contextlib.nullcontext(), caplog)  # some of torch's warnings come only once
    alone, _ = everything_about(function, contextlib.nullcontext(), caplog)
    watched, (call,) = everything_about(function, opmatrix.diagnose(), caplog)
    assert watched == alone
    assert (call.outcome, bool(call.compared_with)) == (outcome, compared and outcome != "wrong"), call
    assert call.compared_with or call.notes or call.blockers


def test_another_thread_keeps_its_results_and_its_random_numbers():
    def run(context):
        torch.manual_seed(0)
        results, turn, done = [], threading.Semaphore(0), threading.Semaphore(0)

        def work():
            for _ in range(2):
                turn.acquire()
                results.append(torch.rand(1).item())
                done.release()

        def loss(row):
            turn.release()
            done.acquire()
            return row.sin().sum() * len(results)

        (worker := threading.Thread(target=work)).start()
        with context:
            gradient = grad(loss)(x).tolist()
        turn.release()
        worker.join()
        return gradient, results

    assert run(opmatrix.diagnose()) == run(contextlib.nullcontext())


def test_nothing_stays_patched():
    def patchable():
        owners = (torch._functorch.apis, torch._functorch.eager_transforms, torch.overrides, torch._C.ScriptMethod)
        return [dict(vars(owner)) for owner in (*owners, torch.nn.utils.stateless, opmatrix.polyfill)]

    with opmatrix.polyfill():
        vmap(grad(torch.sin))(x)
    before = patchable()
    with opmatrix.diagnose() as report, opmatrix.polyfill():
        vmap(grad(torch.sin))(x)
    assert report.passed()
    assert patchable() == before
