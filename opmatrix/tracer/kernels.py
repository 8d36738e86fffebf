"""The level `kernels`: torch's profiler, emptied from time to time so that memory does not grow with calls."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from opmatrix.internals.tracing import ProfiledCall, graph_task, kernel_calls
from opmatrix.tracer.counter import CallCounter
from opmatrix.tracer.database import Callee
from opmatrix.tracer.saving import SECONDS_BETWEEN_SAVES

_CALLS_BETWEEN_DRAINS = 1000
_INSIDE_AN_OPERATOR = {("torch.autograd.function", "apply"), (__name__, "inside_torchscript")}


class KernelProfiler:
    """Profiles the thread that enters it. The profiler keeps an event for each call until it is stopped."""

    def __init__(self, counter: CallCounter) -> None:
        self._counter = counter
        self._running = ExitStack()
        self._is_draining = False
        self._owner = os.getpid(), threading.get_ident()
        counter.saver.before_exit = self._drain_if_possible

    def __enter__(self) -> "KernelProfiler":
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._counter.saver.before_exit = lambda: None
        self._running.close()

    def drain(self) -> None:
        """Count what has run so far."""
        self._is_draining = True
        try:
            self._running.close()
            self._start()
        finally:
            self._is_draining = False

    def drain_if_due(self) -> None:
        self._calls += 1
        if self._calls > _CALLS_BETWEEN_DRAINS or time.monotonic() > self._due:
            self._drain_if_possible()

    def _drain_if_possible(self) -> None:
        if self._is_draining or (os.getpid(), threading.get_ident()) != self._owner:
            return
        # An operator that is still running would write its end into the stopped profiler's freed events.
        if graph_task() < 0 and not _is_inside_an_operator():
            self.drain()

    def _start(self) -> None:
        self._calls, self._due = 0, time.monotonic() + SECONDS_BETWEEN_SAVES
        self._running.enter_context(kernel_calls(self._count))

    def _count(self, call: ProfiledCall) -> None:
        self._counter.add(Callee("aten", call.name, "backward" if call.backward else "forward"), call.within)


def inside_torchscript(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Its frame shows that any Python code further down may be an operator's."""
    return call(*args, **kwargs)


def _is_inside_an_operator() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) not in _INSIDE_AN_OPERATOR:
        frame = frame.f_back
    return frame is not None
