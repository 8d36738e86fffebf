"""What a transform costs, and what a Python loop in place of its batching would."""

import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from opmatrix.checker.invocation import Invocation
from opmatrix.engine.derivative_steps import Grad, Jacobian, Jvp, Vjp
from opmatrix.engine.observe import observe
from opmatrix.engine.problem import Problem
from opmatrix.engine.references import by_autograd
from opmatrix.engine.steps import Vmap
from opmatrix.internals.tensors import inexact

T = TypeVar("T")
_MOST_RUNS = 5
_BUDGET_SECONDS = 0.2


def _run(work: Callable[[], T], invocation: Invocation) -> tuple[T, float]:
    start = time.perf_counter()
    value = work()
    for device in {tensor.device for tensor in invocation.tensors if tensor.device.type != "cpu"}:
        getattr(torch.get_device_module(device), "synchronize", int)()
    return value, time.perf_counter() - start


def timed(work: Callable[[], T], invocation: Invocation) -> tuple[T, float | None]:
    """A first run's time counts only if it is long, and no import or start of a device was part of it."""
    modules = len(sys.modules)
    value, seconds = _run(work, invocation)
    counts = len(sys.modules) == modules and all(tensor.is_cpu for tensor in invocation.tensors)
    return value, seconds if counts and seconds > _BUDGET_SECONDS else None


def _least_seconds(work: Callable[[], Any], invocation: Invocation) -> float:
    times: list[float] = []
    while len(times) < _MOST_RUNS and sum(times) < _BUDGET_SECONDS:
        times.append(_run(lambda: observe(work), invocation)[1])
    return min(times)


def seconds_of(work: Callable[[], Any], invocation: Invocation) -> float:
    """Wall time, less that of restoring the model, with which each evaluation starts."""
    total = _least_seconds(work, invocation)
    return max(total - _least_seconds(invocation.reset, invocation), total / 10)


def loop_seconds(problem: Problem, invocation: Invocation) -> float | None:
    """One iteration, times their number. None where the outermost step batches nothing."""
    step, inner = problem.step, problem.inner
    assert inner
    if isinstance(step, Vmap):
        count, one = step.size, inner
    elif isinstance(step, Jacobian):
        count = sum(tensor.numel() for tensor in (step.primals(inner) if step.is_forward else inexact(inner.templates)))
        one = (Jvp if step.is_forward else Vjp)(step.wrt).apply(inner)
    else:
        return None

    def iteration() -> Any:
        if (
            isinstance(one.step, Grad | Vjp)
            and one.inner
            and not any(isinstance(level.step, Vmap) for level in one.chain)
        ):
            return by_autograd(one.inner, one.step.indices(one.inner), one.step.cotangents(one))
        return one.call(one.inputs)

    return count * seconds_of(iteration, invocation)
