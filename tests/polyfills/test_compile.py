"""torch.compile gives the right answer in a block, and torch's own answer outside one."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

from opmatrix import polyfill

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.torch_release("2.13.0")]
X = torch.linspace(-1, 1, 48).view(1, 2, 3, 8)
POINTS = torch.tensor([[0.0, 1.0], [2.0, 0.5], [-1.0, 3.0]])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def distances(x):
    return torch.cdist(x, POINTS + 0.3)


def curvature(x):
    return grad(lambda y: grad(lambda z: attend(z).square().sum())(y).square().sum())(x)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (vmap(curvature), X[None]),
        (lambda x: jvp(attend, (x,), (x,)), X),
        (jacfwd(jacfwd(torch.linalg.det)), POINTS[:2]),
        (jacfwd(grad(lambda x: F.layer_norm(x, (2,)).sin().sum())), POINTS),
        (vmap(lambda x: x.take(torch.tensor([1, 0]))), POINTS),
        (lambda x: jvp(lambda y: y * 0.25, (x,), (x,)), POINTS[1, 1]),
        (lambda x: jvp(lambda y: y**2j, (x,), (x,)), POINTS[1]),
    ],
    ids=["attention twice", "attention forward", "det", "layer_norm", "take", "tangent's dtype", "complex power"],
)
def test_the_rules_are_traced(function, x, backend):
    with polyfill():
        assert_close(torch.compile(lambda x: function(x), backend=backend, fullgraph=True)(x), function(x))


def test_a_graph_is_used_only_under_the_rules_that_it_was_compiled_with():
    right, plain = torch.autograd.functional.jacobian(distances, POINTS), jacrev(distances)(POINTS)
    assert not torch.allclose(plain, right)
    compiled = torch.compile(lambda x: jacrev(distances)(x), backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_close(compiled(POINTS), plain)
        with polyfill("attention"):
            assert_close(compiled(POINTS), plain)
            with polyfill():
                assert_close(compiled(POINTS), right)


@pytest.mark.parametrize(("norm", "compilations"), [(torch.nn.LayerNorm, 1), (torch.nn.BatchNorm1d, 2)])
def test_a_graph_without_a_transform_is_reused_unless_it_calls_a_function_that_blocks_replace(norm, compilations):
    graphs = []
    layers = torch.nn.Sequential(norm(2), torch.nn.ReLU(inplace=True))
    compiled = torch.compile(
        lambda x: layers(x).double().pow(2), backend=lambda graph, _: graphs.append(graph) or graph
    )
    expected = compiled(POINTS)
    for _ in range(2):
        with polyfill():
            assert_close(compiled(POINTS), expected)
        assert_close(compiled(POINTS), expected)
    assert len(graphs) == compilations


def test_the_rules_hold_in_a_transform_that_the_compiler_gives_up_on():
    def interrupted(x):
        torch._dynamo.graph_break()
        return distances(x)

    with polyfill():
        found = torch.compile(lambda x: jacrev(interrupted)(x), backend="aot_eager")(POINTS)
    assert_close(found, torch.autograd.functional.jacobian(distances, POINTS))


def test_the_compiler_works_after_a_block_in_which_it_was_first_used():
    program = """
import torch, opmatrix
from torch.func import grad, jvp, vmap
def compiled(x):
    torch.compiler.reset()
    function = lambda x: vmap(lambda y: jvp(grad(torch.sin), (y,), (y,))[1])(x).clone().add_(x.data) + torch.compiler.is_compiling()
    return torch.compile(function, backend="eager", fullgraph=True)(x)
with opmatrix.polyfill("default", "static_branches"):
    inside = compiled(torch.ones(2))
assert torch.equal(inside, compiled(torch.ones(2)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_disk_cache_keeps_graphs_with_and_without_the_rules_apart(warm_python, tmp_path):
    program = """
import contextlib, sys, torch, opmatrix
from torch._dynamo.utils import counters
points = torch.tensor([[0.0, 1.0], [2.0, 0.5], [-1.0, 3.0]])
distances = lambda x: torch.cdist(x, points + 0.3)
with opmatrix.polyfill() if sys.argv[1] == "on" else contextlib.nullcontext():
    found = torch.compile(torch.func.jacrev(distances))(points)
print(torch.allclose(found, torch.autograd.functional.jacobian(distances, points), atol=1e-5), counters["aot_autograd"]["autograd_cache_hit"])
"""
    setting = f"import os; os.environ['TORCHINDUCTOR_CACHE_DIR'] = {str(tmp_path)!r}"
    runs = [
        subprocess.check_output([warm_python, "-c", setting + program, on], text=True)
        for on in ("off", "on", "off", "on")
    ]
    assert [run.strip() for run in runs] == ["False 0", "True 0", "False 1", "True 1"]
