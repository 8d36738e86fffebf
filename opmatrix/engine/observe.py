"""Running a call with no hooks or modes, and noting what it raised and which kernels fell back."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from opmatrix.engine.call import raise_if_out_of_memory
from opmatrix.engine.judgement import FailedRun
from opmatrix.internals.functorch import enable_fallback_warnings
from opmatrix.model.causes import Cause
from opmatrix.model.messages import classify


@dataclass(frozen=True)
class Observation:
    value: Any
    failures: tuple[FailedRun, ...] = ()
    """The error, if there was one, and then a fallback for each kernel and place, in order of first use."""

    @property
    def error(self) -> Exception | None:
        return self.failures[0].error if self.failures else None

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """The kernels that ran through vmap's per-sample fallback."""
        return tuple(dict.fromkeys(kernel for run in self.failures if run.error is None for kernel in run.kernels))


class _InsideBinding:
    """Runs a call from inside one of torch's Python bindings, so that its C++ warnings become Python warnings.

    Most bindings convert them, but `torch.ops.*` does not, so the fallback of a custom operator would go straight to
    stderr. `torch.Size` serves as the host: it calls `__index__` on its items, and no mode intercepts it.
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


def observe(
    call: Callable[[], Any], locate: Callable[[Exception | None], Hashable] = lambda error: None
) -> Observation:
    """Run `call`, and return its value with what went wrong.

    `locate` gives each failure its `place`. It gets the error, or for a fallback None: Python shows a warning while
    the frame that caused it is still on the stack, so there it can look at the stack.
    """
    fallbacks: dict[tuple[str, Hashable], None] = {}

    def on_warning(message: Warning | str, *details: Any, **more: Any) -> None:
        if kernel := _fallback_kernel(str(message)):
            fallbacks[kernel, locate(None)] = None

    enable_fallback_warnings()
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = on_warning
        run = _InsideBinding(call)
    failures = [FailedRun.fell_back([kernel], place=place) for kernel, place in fallbacks]
    if run.error is not None:
        if not isinstance(run.error, Exception):
            raise run.error
        raise_if_out_of_memory(run.error)
        failures.insert(0, FailedRun.raised(run.error, place=locate(run.error)))
    return Observation(run.value, tuple(failures))


@lru_cache(maxsize=256)
def _fallback_kernel(warning: str) -> str | None:
    cause, kernel = classify(warning)
    return kernel if cause is Cause.FALLBACK else None
