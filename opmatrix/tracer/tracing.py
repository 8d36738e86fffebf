"""Record the operators that a block of code calls."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from opmatrix.internals.tracing import KernelCall, kernel_calls
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.tracer import database, unseen
from opmatrix.tracer.database import Site
from opmatrix.tracer.levels import LEVELS
from opmatrix.tracer.modes import name_of, watched_by, watching
from opmatrix.tracer.patches import patched
from opmatrix.tracer.recording import Plan, Recording


@contextmanager
def trace(
    path: str | os.PathLike[str], label: str | None = None, *, level: str = "both", shapes: bool = False
) -> Iterator[None]:
    """Add the calls that the block makes to the usage database at `path`, which is created if need be.

    `label` names the model or test, and defaults to the running script. `level` is `api`, `aten`, `both` or
    `kernels`. `shapes` also records each argument's merged profile. Threads and worker processes that the block starts
    are followed. What could not be seen is said in a warning at the end, and a block that raises keeps its counts.
    """
    file = running_script()
    session = Session(plan_trace(Path(path), file if label is None else label, file, level, shapes))
    try:
        yield
    except BaseException:
        session.close_without_raising()
        raise
    session.close()
    session.warn_of_unseen()


def running_script() -> str:
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(file).name if file else "<stdin>"


def plan_trace(path: Path, label: str, file: str, level: str, shapes: bool) -> Plan:
    """Check the options and the database, before the program has run for an hour."""
    if level not in LEVELS:
        raise OpmatrixError(f"the level of a trace is one of {', '.join(LEVELS)}, not {level!r}.")
    if not isinstance(label, str) or not label.strip():
        raise OpmatrixError(f"a label is the name of a model or test, not {label!r}.")
    path = path.expanduser()
    database.prepare(path, str(torch.__version__), _overridable_apis())
    return Plan(path.resolve(), str(torch.__version__), level, shapes, label, file)


def _overridable_apis() -> Iterator[str]:
    yield from map(name_of, torch.overrides.get_testing_overrides())


class Session:
    """An open trace. It is opened and closed in one thread."""

    def __init__(self, plan: Plan) -> None:
        outer = watched_by()
        self._profiler = ExitStack()
        with ExitStack() as whole, ExitStack() as in_this_thread:
            # The patches outlast the last save: a pool may send its SIGTERM just as a worker is finishing.
            whole.enter_context(patched(_resume))
            self.recording = Recording(plan)
            whole.callback(self.recording.close)
            # Into the same database, the inner label takes over. Into another, both count.
            recordings = [*(each for each in outer if each.plan.path != plan.path), self.recording]
            profiled = self.recording if plan.level == "kernels" else None
            in_this_thread.enter_context(watching(recordings, profiled=profiled))
            in_this_thread.push(self._profiler)
            self.recording.before_exit = self._profiler.close
            self._start_profiler()
            self._whole, self._in_this_thread = whole.pop_all(), in_this_thread.pop_all()
        if not outer and (names := _other_threads()):
            self.recording.note(unseen.earlier_threads(names))

    def relabel(self, label: str, file: str) -> None:
        self._profiler.close()
        self.recording.relabel(label, file)
        self._start_profiler()

    def leave_thread(self) -> None:
        """Stop watching this thread. The threads that it started are counted until `close`."""
        self._in_this_thread.close()

    def close(self) -> None:
        with self._whole:
            self.leave_thread()

    def close_without_raising(self) -> None:
        """Close, where the program's own error is the one to pass on."""
        try:
            self.close()
        except OpmatrixError as error:
            warn(str(error))

    def warn_of_unseen(self) -> None:
        for note in self.recording.notes:
            warn(note)

    def _start_profiler(self) -> None:
        def found(call: KernelCall) -> None:
            self.recording.add(Site("aten", call.name, "backward" if call.backward else "forward"), call.within)

        if self.recording.plan.level == "kernels":
            self._profiler.enter_context(kernel_calls(found))


def _other_threads() -> list[str]:
    # A dummy stands for a thread that Python did not start, and stays listed after that thread has ended.
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return [thread.name for thread in others if not thread.name.startswith(("Dummy-", "QueueFeederThread"))]


@contextmanager
def _resume(plans: Sequence[Plan]) -> Iterator[None]:
    with ExitStack() as sessions:
        for plan in plans:
            sessions.callback(Session(plan).close_without_raising)
        yield
