"""The records of a run: how it failed, if it did, and what the judge makes of it.

`observe` makes such a run, with no hooks or modes, and notes what it raised and which kernels fell back.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch

from opmatrix.engine.call import raise_if_out_of_memory
from opmatrix.engine.compare import Comparison
from opmatrix.engine.problem import Problem
from opmatrix.internals.functorch import enable_fallback_warnings
from opmatrix.model.causes import Cause, Reason, Reference, describe_fallback
from opmatrix.model.messages import brief, classify
from opmatrix.model.transforms import Step


@dataclass(frozen=True)
class Mismatch:
    problem: Problem
    """The level at fault. It may lie inside the problem that was judged, or be its float64 version."""
    reference: Reference
    comparison: Comparison
    subject: str = "result"
    """What differs: the `result`, the function's `value` that a derivative returns too, or the `derivative`."""
    projected: bool = False
    """Whether the numbers are those of a gradient times a random direction."""

    def describe(self) -> str:
        along = " along a random direction" if self.projected else ""
        verb = "has" if self.comparison.of_types else "is"
        return f"the {self.subject}{along} {verb} {self.comparison.detail} (by {self.reference})"


@dataclass(frozen=True, eq=False)
class FailedRun:
    """An error, a wrong result, a crash or a use of vmap's fallback, in one run of a transform."""

    cause: Cause
    """One of `FAILURES_WORST_FIRST`."""
    message: str
    """For readers. Code reads the other fields."""
    reason: Cause | None = None
    """What lies behind an error, such as a missing batching rule."""
    kernels: tuple[str, ...] = ()
    """The kernel that an error names, or those that fell back."""
    error: Exception | None = None
    mismatch: Mismatch | None = None
    steps: tuple[Step, ...] = ()
    """The transform at fault, if the caller has narrowed that down."""
    place: Any = None
    """Where it happened, as told by the `locate` that was given to `observe`."""
    script: Callable[[], str] = field(default=str, repr=False)
    """Gives a script that was run and showed the failure. That is empty unless the problem has a `source`."""

    @classmethod
    def raised(cls, error: Exception, **fields: Any) -> FailedRun:
        reason, kernel = classify(error)
        return cls(Cause.RAISES, brief(error), reason, (kernel,) if kernel else (), error, **fields)

    @classmethod
    def wrong(cls, mismatch: Mismatch, **fields: Any) -> FailedRun:
        return cls(Cause.WRONG_RESULT, f"{mismatch.describe()}.", mismatch=mismatch, **fields)

    @classmethod
    def fell_back(cls, kernels: Sequence[str], **fields: Any) -> FailedRun:
        message = describe_fallback(kernels)
        return cls(Cause.FALLBACK, message, Cause.FALLBACK, tuple(kernels), **fields)

    @property
    def kernel(self) -> str | None:
        return self.kernels[0] if self.kernels else None


class Status(Enum):
    PASSED = auto()
    WRONG = auto()
    RAISED = auto()
    INCONCLUSIVE = auto()


@dataclass(frozen=True)
class Judgement:
    status: Status
    reason: Reason | None = None
    """Why it is inconclusive, or what a reader should know about a pass."""
    detail: str = ""
    """Goes with the reason: an error's text, or the call that overrides the gradient."""
    references: tuple[Reference, ...] = ()
    """The references that the values agreed with."""
    failure: FailedRun | None = None
    """The error or the wrong result."""
    fallback: FailedRun | None = None
    """All the kernels that fell back. A run with a fallback can still pass."""

    @property
    def mismatch(self) -> Mismatch | None:
        return self.failure.mismatch if self.failure else None


def passed(*references: Reference, reason: Reason | None = None, detail: str = "") -> Judgement:
    return Judgement(Status.PASSED, reason, detail, references)


def inconclusive(reason: Reason, detail: str = "") -> Judgement:
    return Judgement(Status.INCONCLUSIVE, reason, detail)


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
