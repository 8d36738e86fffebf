"""A rule's case is a small call that raises, falls back or gives a wrong result on a torch that needs the rule."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.func import grad, jacfwd, jacrev, jvp

from opmatrix.internals import dispatch

Values = Callable[..., Tensor]
"""Takes sizes, and gives distinct numbers between 0 and 1. It draws no random numbers."""
Case = Callable[[Values], object]


def _values(*shape: int) -> Tensor:
    return (torch.arange(1, prod(shape) + 1, dtype=torch.float32).square() * 0.618 % 1).view(shape)


def case_fails(case: Case, prepare_thread: Callable[[], None] = lambda: None) -> bool:
    """Run a case in a thread of its own, where none of the caller's transforms, modes or autocast is active.

    It runs on the CPU, whatever the caller's device: batching rules and derivative formulas are the same on all. On
    another device it would open a context there, and wait for the autograd thread that the caller may be running on.
    """

    def run() -> bool:
        try:
            return dispatch.falls_back(lambda: case(_values))
        except Exception:
            return True

    with ThreadPoolExecutor(1, initializer=prepare_thread) as pool:
        return pool.submit(run).result()


def expect_equal(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3)


def try_forward(function: Callable[[Tensor], Any], x: Tensor) -> None:
    expect_equal(jacfwd(function)(x), jacrev(function)(x))


def try_forward_twice(function: Callable[[Tensor], Any], x: Tensor) -> None:
    expect_equal(jacfwd(jacfwd(function))(x), jacrev(jacrev(function))(x))


def try_jvp(function: Callable[[Tensor], Any], x: Tensor) -> None:
    jvp(function, (x,), (x,))


def try_hvp(function: Callable[[Tensor], Tensor], x: Tensor) -> None:
    try_jvp(grad(lambda y: function(y).sum()), x)


def try_vmap(function: Callable[[Tensor], Any], x: Tensor) -> None:
    expect_equal(torch.vmap(function)(x), torch.stack([function(sample) for sample in x]))


def try_vmap_grad(function: Callable[[Tensor], Tensor], x: Tensor) -> None:
    try_vmap(grad(lambda y: function(y).sum()), x)
