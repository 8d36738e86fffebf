"""Record the operators that a block of code calls."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import torch

from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import real_path
from opmatrix.tracer import LEVELS, TraceLevel, database, unseen
from opmatrix.tracer.database import Destination
from opmatrix.tracer.modes import KernelProfiler, active_counters, calling_between_calls, counting_for, name_of
from opmatrix.tracer.patches import process_patches
from opmatrix.tracer.saving import CallCounter, TracePlan, save_everything


@contextmanager
def trace(
    path: str | os.PathLike[str],
    label: str | None = None,
    *,
    level: TraceLevel = "both",
    shapes: bool = False,
    forms: bool = True,
) -> Iterator[None]:
    """Add the calls that the block makes to a usage database, by which `--usage` then weighs the matrix.

    Threads and worker processes that the block starts are followed. A warning at the end says what could not be seen,
    and a block that raises keeps its counts.

    Args:
        path: The database. It is created if it does not exist, and added to if it does.
        label: The name of the model or test. The default is the name of the running script.
        level: Record calls of the public API (`api`), ATen operators (`aten`), or `both`. `kernels` also records the
            operators that other operators call, as a selective build needs.
        shapes: Also record the dtype, device and sizes of each tensor argument.
        forms: Record the form of each API call, so that calls can weigh by their own verdicts.

    Example:
        >>> import opmatrix, torch
        >>> with opmatrix.trace("usage.db", "mlp"):
        ...     torch.nn.Linear(4, 2)(torch.randn(3, 4)).sum().backward()
        >>> used = opmatrix.OperatorSet.top(10, usage="usage.db")
    """
    file = running_script()
    opened = OpenTrace(plan_trace(Path(path), file if label is None else label, file, level, shapes, forms))
    try:
        yield
    except BaseException:
        opened.close_without_raising()
        raise
    opened.close()
    opened.warn_of_unseen()


def running_script() -> str:
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(file).name if file else "<stdin>"


def plan_trace(path: Path, label: str, file: str, level: str, shapes: bool, forms: bool) -> TracePlan:
    """Check the options and the database, before the program has run for an hour."""
    if level not in LEVELS:
        raise OpmatrixError(f"the level of a trace is one of {', '.join(LEVELS)}, not {level!r}.")
    if not isinstance(label, str) or not label.strip():
        raise OpmatrixError(f"a label is the name of a model or test, not {label!r}.")
    path = path.expanduser()
    database.prepare(path)
    destination = Destination(real_path(path), str(torch.__version__), level, _overridable_apis())
    return TracePlan(destination, shapes, forms, label, file)


@cache
def _overridable_apis() -> tuple[str, ...]:
    return tuple(map(name_of, torch.overrides.get_testing_overrides()))


class OpenTrace:
    """A trace that has begun. The thread that creates it must also close it."""

    def __init__(self, plan: TracePlan) -> None:
        outer = active_counters()
        self._profiler = None
        with ExitStack() as whole, ExitStack() as in_this_thread:
            # The patches outlast the last save: a pool may send its SIGTERM just as a worker is finishing.
            whole.enter_context(process_patches(_resume))
            self.counter = CallCounter(plan)
            whole.callback(self.counter.close)
            # A nested trace replaces an outer one that has the same database. With different databases, both count.
            counters = [
                *(other for other in outer if other.plan.destination.path != plan.destination.path),
                self.counter,
            ]
            profiled = self.counter if plan.level == "kernels" else None
            in_this_thread.enter_context(counting_for(counters, profiled=profiled))
            if profiled:
                self._profiler = in_this_thread.enter_context(KernelProfiler(profiled))
                in_this_thread.enter_context(calling_between_calls(self._profiler.drain_if_due))
            self._whole, self._in_this_thread = whole.pop_all(), in_this_thread.pop_all()
        if not outer and (names := _other_threads()):
            self.counter.note(unseen.earlier_threads(names))

    def relabel(self, label: str, file: str) -> None:
        if self._profiler:
            self._profiler.drain()
        self.counter.relabel(label, file)

    def leave_thread(self) -> None:
        """Stop watching this thread. The threads that it started are counted until `close`."""
        self._in_this_thread.close()

    def close(self) -> None:
        with self._whole:
            self.leave_thread()

    def close_without_raising(self) -> None:
        """Close, and only warn of a failure to save, so that it does not hide the program's own error."""
        try:
            self.close()
        except OpmatrixError as error:
            warn(str(error))

    def warn_of_unseen(self) -> None:
        for note in self.counter.notes:
            warn(note)


def _other_threads() -> list[str]:
    # A dummy stands for a thread that Python did not start, and stays listed after that thread has ended.
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return [thread.name for thread in others if not thread.name.startswith(("Dummy-", "QueueFeederThread"))]


@contextmanager
def _resume(plans: Sequence[TracePlan]) -> Iterator[None]:
    with ExitStack() as traces:
        traces.callback(save_everything)  # a worker may end without running `atexit`
        for plan in plans:
            traces.callback(OpenTrace(plan).close_without_raising)
        yield
