"""Running a call with no hooks or modes, and noting what it raised and which kernels fell back."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from opmatrix.internals.functorch import enable_fallback_warnings
from opmatrix.model.causes import Cause
from opmatrix.model.messages import brief, classify
from opmatrix.system.errors import OpmatrixError

T = TypeVar("T")


class OutOfMemory(OpmatrixError):
    """Says nothing about a transform, so it passes through everything that takes an error for a result."""


def raise_if_out_of_memory(error: Exception) -> None:
    if isinstance(error, OutOfMemory):
        raise error
    if isinstance(error, MemoryError) or classify(str(error)).cause is Cause.OUT_OF_MEMORY:
        raise OutOfMemory(f"memory ran out: {brief(error)}") from error


def attempt(function: Callable[..., T], *args: Any) -> T | None:
    """None where a reference cannot be had, such as a second derivative that autograd lacks."""
    try:
        return function(*args)
    except Exception as error:
        raise_if_out_of_memory(error)
        return None


@dataclass(frozen=True)
class Observation:
    value: Any
    error: Exception | None
    fallbacks: tuple[str, ...]
    """The kernels that ran through vmap's per-sample fallback, in order of first use."""


class _Hosted:
    """Runs a call from inside one of torch's bindings.

    Those turn C++ warnings into Python's. `torch.ops.*` does not, so the fallback of a custom operator would go
    straight to stderr. `torch.Size` is a binding that calls back into Python, and that no mode intercepts.
    """

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call
        self.value: Any = None
        self.error: BaseException | None = None
        torch.Size([self])  # type: ignore[list-item]

    def __index__(self) -> int:
        try:
            self.value = self._call()
        except BaseException as error:
            self.error = error
        return 0


def observe(call: Callable[[], Any]) -> Observation:
    enable_fallback_warnings()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = _Hosted(call)
    if run.error is not None and not isinstance(run.error, Exception):
        raise run.error
    if run.error is not None:
        raise_if_out_of_memory(run.error)
    classified = map(classify, dict.fromkeys(str(warning.message) for warning in caught))
    kernels = (kernel for cause, kernel in classified if cause is Cause.FALLBACK and kernel)
    return Observation(run.value, run.error, tuple(dict.fromkeys(kernels)))
