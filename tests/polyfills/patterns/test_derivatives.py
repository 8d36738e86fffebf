"""Functions with their own backward, hooks and checkpoints, where comparing Jacobians with a loop does not show enough."""

import subprocess
import sys
import weakref
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.cases import patterns, spellings

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("block")]
X = torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def per_sample_gradients(model, loss, **options):
    weights = {name: weight.detach() * 2 for name, weight in model.named_parameters()}
    return vmap(grad(lambda w, x: loss(functional_call(model, w, (x,)))), (None, 0), **options)(weights, X)


class Recomputing(torch.autograd.Function):
    """As in adjoint solvers and reversible layers: the backward calls the module."""

    @staticmethod
    def forward(ctx, layer, accumulates, x, *weights):
        ctx.layer, ctx.accumulates = layer, accumulates
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, cotangent):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            output = ctx.layer(x)
        if not ctx.accumulates:
            return None, None, *torch.autograd.grad(output, [x, *ctx.layer.parameters()], cotangent)
        output.backward(cotangent)
        return None, None, x.grad, None, None


class Stack(nn.Module):
    def __init__(self, call, width=4, depth=2, dropout=0.0):
        super().__init__()
        layers = [nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout), nn.Tanh()) for _ in range(depth)]
        self.call, self.layers = call, nn.ModuleList(layers).double()

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x


CALLS = {
    "backward with autograd.grad": lambda layer, x: Recomputing.apply(layer, False, x, *layer.parameters()),
    "backward with backward": lambda layer, x: Recomputing.apply(layer, True, x, *layer.parameters()),
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "reentrant checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    "checkpoint in a loop": lambda layer, x: checkpoint(layer, x, use_reentrant=False) + 0 * x.detach().numpy().sum(),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_backward_that_calls_a_module_uses_the_weights_of_functional_call(call):
    model = Stack(CALLS[call])
    found = per_sample_gradients(model, torch.sum)
    model.call = lambda layer, x: layer(x)
    assert_close(found, per_sample_gradients(model, torch.sum))


@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("transform", [grad, jacrev])
def test_a_checkpoint_repeats_its_dropout(randomness, transform):
    model, results = Stack(None, dropout=0.5), []
    for model.call in (CALLS["checkpoint"], lambda layer, x: layer(x)):
        torch.manual_seed(1)
        results.append((vmap(transform(lambda x: model(x).sum()), randomness=randomness)(X), torch.rand(())))
    assert_close(*results)


def test_a_checkpoint_runs_again_in_its_second_context():
    events = []

    @contextmanager
    def context(name):
        events.append(name)
        yield

    def function(x):
        events.append("run")
        return x.sin().sum()

    contexts = lambda: (context("forward"), context("recompute"))  # noqa: E731
    assert_close(vmap(grad(lambda x: checkpoint(function, x, use_reentrant=False, context_fn=contexts)))(X), X.cos())
    assert events == ["forward", "run", "recompute", "run"]


def test_a_checkpoint_updates_running_statistics_once():
    layer = nn.BatchNorm1d(2).double()
    vmap(grad(lambda x: checkpoint(layer, x.view(2, 2), use_reentrant=False).sin().sum()))(X)
    assert layer.num_batches_tracked == len(X)


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.mark.parametrize(
    "run", [lambda f, x: vmap(grad(f))(x), lambda f, x: vmap(f)(x.requires_grad_()).sum().backward()]
)
def test_a_checkpoint_saves_memory(run):
    def segment(x):
        for _ in range(12):
            x = x.sin()
        return x

    def peak(call):
        def function(x):
            for _ in range(6):
                x = call(x)
            return x.sum()

        with PeakMemory() as memory:
            run(function, torch.rand(4, 1000))
        return memory.peak

    assert peak(lambda x: checkpoint(segment, x, use_reentrant=False)) < 0.4 * peak(segment)


def test_a_checkpoint_keeps_its_autocast():
    def total(call):
        def function(x):
            with torch.autocast("cpu", torch.bfloat16):
                return call(lambda x: F.linear(x, X.float()).sin(), x).sum()

        return vmap(grad(function))(X.float())

    assert_close(total(CALLS["checkpoint"]), total(lambda f, x: f(x)))


def test_a_function_that_needs_plain_tensors_does_not_unbatch_the_rest(block):
    seen = []

    class Foreign(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.array = x.numpy().copy()
            return torch.from_numpy(ctx.array**2)

        @staticmethod
        def backward(ctx, cotangent):
            return torch.from_numpy(2 * ctx.array * cotangent.numpy())

    assert_close(vmap(grad(lambda x: (seen.append(x), Foreign.apply(x).sum())[1]))(X), 2 * X)
    assert len(seen) == 1 and block.used == ("adapted_functions",)


@torch.library.custom_op("opmatrix_tests::no_backward", mutates_args=())
def no_backward(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


def test_an_operator_without_a_backward_has_no_tangent():
    with pytest.raises(RuntimeError, match="no autograd formula"):
        jvp(no_backward, (X[0],), (X[1],))
    assert_close(jvp(lambda x: no_backward(x.detach()) * x, (X[0],), (X[1],))[1], X[0].sin() * X[1])


@torch.library.custom_op("opmatrix_tests::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


sine.register_fake(torch.empty_like)
sine.register_autograd(
    lambda ctx, cotangent: cotangent * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@pytest.mark.parametrize(
    ("transformed", "expected"),
    [
        (lambda x: jacfwd(lambda x: sine(x))(x[0]), X[0].cos().diag()),
        (lambda x: jacfwd(lambda x: x * x.data)(x[0]), X[0].diag()),
        (lambda x: grad(lambda x: grad(lambda x: (x * x.data).sum())(x).sum())(x[0]), X[0] * 0),
        (vmap(lambda x: x if x.sum() > 0 else -x), X * X.sum(1, keepdim=True).sign()),
    ],
    ids=["custom_op", "data", "data twice", "branch"],
)
def test_compiled_code_is_right(transformed, expected):
    torch.compiler.reset()
    assert_close(torch.compile(transformed, backend="eager")(X), expected)


@pytest.mark.parametrize("function", [sine, patterns.function_without_setup_context, F.silu])
def test_linearize(function):
    assert_close(torch.func.linearize(function, X[0])[1](X[1]), torch.autograd.functional.jvp(function, X[0], X[1])[1])


@pytest.mark.parametrize("function", [spellings.checkpoint_branch, spellings.checkpoint_mask, spellings.checkpoint_fn])
def test_backward_after_the_block(function, block):
    x = X.clone().requires_grad_()
    losses = vmap(function)(x).sum(), sum(function(sample).sum() for sample in x)
    block.disable()
    assert_close(*(torch.autograd.grad(loss, x) for loss in losses))


def test_a_function_with_only_its_own_jvp_stays_batched(block):
    class Square(torch.autograd.Function):
        forward = staticmethod(lambda x: x * x)
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_forward(*inputs))
        jvp = staticmethod(lambda ctx, tangent: 2 * ctx.saved_tensors[0] * tangent)

    assert_close(jacfwd(Square.apply)(X[0]), 2 * X[0].diag())
    assert block.used == ("adapted_functions",)


def test_compiled_code_sets_a_modules_attributes():
    class Counting(nn.Module):
        def forward(self, x):
            self.last = x + 1
            return self.last * 2

    module = Counting()
    assert_close((torch.compile(module, backend="eager", fullgraph=True)(X), module.last), (2 * X + 2, X + 1))


def test_on_a_device_whose_backward_passes_have_their_own_thread():
    script = """if True:
        import opmatrix, torch
        from tests.cases import patterns, second_device, spellings

        x = torch.randn(6, 4).double()
        for pattern in (patterns.boolean_mask, spellings.function_item, spellings.checkpoint_branch):
            gradients = torch.func.vmap(torch.func.grad(lambda x: pattern(x).sum()))
            with opmatrix.polyfill("-last_resort"):
                torch.testing.assert_close(gradients(second_device.OnDevice(x)).cpu(), gradients(x))
    """
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], check=True, timeout=300)
