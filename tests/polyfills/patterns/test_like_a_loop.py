"""Code patterns, alone and mixed, against a loop and ordinary autograd."""

import random
from functools import partial, reduce

import pytest
import torch
from torch.autograd.functional import jacobian
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

from opmatrix import polyfill
from tests.cases import patterns, reported_calls, spellings

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.randn(6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
IN_A_LOOP = {"item_as_scale", "numpy_constant", "sparse_product"}
FIRST_ORDER_ONLY = [pattern for pattern in spellings.PATTERNS if pattern.__name__.endswith("first_order_only")]


def loop(function):
    return lambda batch: torch.stack([function(sample.clone()) for sample in batch])


def derivative(function):
    return lambda x: jacobian(function, x, create_graph=x.requires_grad)


def total(function):
    return lambda x: function(x).sin().sum()


STEPS = {
    "vmap": (vmap, loop),
    "chunks": (partial(vmap, chunk_size=2), loop),
    "grad": (lambda f: grad(total(f)), lambda f: derivative(total(f))),
    "jacrev": (jacrev, derivative),
    "jacfwd": (jacfwd, derivative),
    "backward": (lambda f: derivative(total(f)),) * 2,
}


def transformed(function, steps, side):
    return reduce(lambda inner, step: STEPS[step][side](inner), reversed(steps), function)


def compare(function, steps, x=X):
    """Returns the rules that ran."""
    maps = sum(STEPS[step][1] is loop for step in steps)
    x = (x[0], x, x.view(2, 3, 4))[maps]
    expected = transformed(function, steps, 1)(x.clone())
    with polyfill() as block:
        assert_close(transformed(function, steps, 0)(x.clone()), expected, msg=lambda text: f"{steps}: {text}")
    return block.used


@pytest.mark.parametrize("pattern", patterns.PATTERNS, ids=lambda pattern: pattern.__name__)
def test_everyday_patterns(pattern):
    for steps in ("jacrev", "jacfwd", "vmap vmap jacfwd", "vmap jacfwd grad"):
        compare(pattern, steps.split())
    used = {*compare(pattern, ["vmap"]), *compare(pattern, ["vmap", "grad"])}
    assert ("last_resort" in used) == (pattern.__name__ in IN_A_LOOP)


@pytest.mark.parametrize("pattern", spellings.PATTERNS, ids=lambda pattern: pattern.__name__)
def test_other_spellings(pattern):
    for steps in ("vmap jacrev", "jacfwd", "backward vmap"):
        compare(pattern, steps.split())


@pytest.mark.parametrize("name", reported_calls.CASES)
def test_reported_calls(name):
    torch.manual_seed(0)
    run, reference = reported_calls.CASES[name]()
    with polyfill():
        found = run()
    assert_close(found, reference())


@pytest.mark.parametrize("pattern", FIRST_ORDER_ONLY, ids=lambda pattern: pattern.__name__)
@pytest.mark.parametrize("steps", ["jacfwd jacrev", "jacrev jacrev", "jacrev jacfwd", "jacfwd jacfwd"])
def test_a_second_derivative_that_is_not_offered_raises(pattern, steps):
    with polyfill(), pytest.raises(RuntimeError, match="offers no second derivative"):
        transformed(pattern, steps.split(), 0)(X[0])


# The reference differs by mode for a backward that is not linear. The others need a derivative of their own kind.
NOT_MIXED = {
    "function_clip",
    "hook_scale",
    "autograd_nograph",
    "autograd_param",
    "autograd_backward",
    "data_write",
    "data_set",
}
MIXED = [
    pattern
    for pattern in (*patterns.PATTERNS, *spellings.PATTERNS)
    if pattern not in FIRST_ORDER_ONLY and pattern.__name__ not in NOT_MIXED
]


@pytest.mark.parametrize("seed", range(60))
def test_random_mixtures_under_random_transforms(seed):
    choose = random.Random(seed)
    parts = choose.sample(MIXED, choose.randint(2, 3))
    maps = choose.choices(["vmap", "vmap", "chunks"], k=choose.choice([0, 1, 1, 1, 2]))
    steps = maps + choose.choices(["grad", "jacrev", "jacfwd"], k=choose.choice([1, 1, 2] if len(maps) < 2 else [0, 1]))
    choose.shuffle(steps)
    # Round a Jacobian or a batch, the reference for another Jacobian would take thousands of backward passes.
    steps = ["grad" if step.startswith("jac") and len(steps[at:]) > 2 else step for at, step in enumerate(steps)]

    def mixture(x):
        for part in parts:
            y = part(x * 1).flatten()
            x = x.roll(1) + (y if len(y) == 4 else y.sum()).tanh()
        return x

    print(steps, [part.__name__ for part in parts])
    compare(mixture, steps, torch.randn(6, 4, dtype=X.dtype, generator=torch.Generator().manual_seed(seed)))
