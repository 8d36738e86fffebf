"""Run a script or a module as `python` would run it, with or without a trace."""

import atexit
import importlib.util
import os
import runpy
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from opmatrix.system.errors import INTERRUPTED, OpmatrixError
from opmatrix.system.files import real_path

if TYPE_CHECKING:
    from opmatrix.tracer.tracing import OpenTrace


class Program(Struct, frozen=True):
    target: str
    is_module: bool
    arguments: Sequence[str]

    @property
    def name(self) -> str:
        return self.target if self.is_module else Path(self.target).as_posix()

    @property
    def folder(self) -> str:
        """The folder that `python` would put first on the import path."""
        if self.is_module:
            return os.getcwd()
        path = real_path(Path(self.target))
        return str(path if path.is_dir() else path.parent)


def run_program(program: Program, on_error: Callable[[BaseException], object] = id) -> int:
    """Run it in this process, and return its exit status. `on_error` gets the error that ended it, if one did."""
    with _set_up(program):
        return _exit_status_of(program, on_error)


def run_traced(program: Program, path: Path, label: str | None, level: str, shapes: bool, forms: bool) -> int:
    _check_exists(program)
    from opmatrix.tracer.tracing import OpenTrace, plan_trace

    with ExitStack() as ending:
        opened = OpenTrace(
            plan_trace(path, program.name if label is None else label, program.name, level, shapes, forms)
        )
        ending.callback(_finish, opened)
        ending.enter_context(_set_up(program))
        threads_before = set(threading.enumerate())
        status = _exit_status_of(program)
        if any(not thread.daemon for thread in set(threading.enumerate()) - threads_before):
            # Python waits for these at exit, where it also tells idle pools to stop.
            opened.leave_thread()
            atexit.register(_close_at_exit, ending.pop_all())
        return status


@contextmanager
def _set_up(program: Program) -> Iterator[None]:
    _check_exists(program)
    before = sys.argv, sys.path[:], sys.modules["__main__"]
    sys.argv = [program.target, *program.arguments]
    sys.path.insert(0, program.folder)
    try:
        yield
    finally:
        sys.argv, sys.path[:], sys.modules["__main__"] = before


def _check_exists(program: Program) -> None:
    if not program.is_module:
        if not Path(program.target).exists():
            raise OpmatrixError(f"{program.target}: no such file. Give a Python script, or a module after -m.")
        return
    package = program.target.partition(".")[0]  # looking further would import the package before the trace begins
    sys.path.insert(0, program.folder)
    try:
        if not package or (package not in sys.modules and importlib.util.find_spec(package) is None):
            raise OpmatrixError(f"there is no module named {program.target!r}. Check the name, and the current folder.")
    finally:
        del sys.path[0]


def _run(program: Program) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if program.is_module:
        runpy.run_module(program.target, run_name="__main__", alter_sys=True)
    elif Path(program.target).is_dir() or program.target.endswith((".pyc", ".pyz", ".zip")):
        runpy.run_path(program.target, run_name="__main__")
    else:
        # Unlike runpy, this gives an absolute `__file__`, and leaves `__main__` in place for threads that go on.
        main.__file__ = os.path.abspath(program.target)
        exec(compile(Path(program.target).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))


def _exit_status_of(program: Program, on_error: Callable[[BaseException], object] = id) -> int:
    """Run it, and report its ending as Python would, without our frames in a traceback."""
    try:
        _run(program)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        on_error(error)
        return INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _finish(opened: "OpenTrace") -> None:
    opened.close()
    for note in opened.counter.notes:
        # Printed, since the program may have silenced warnings or made errors of them.
        print(f"warning: {note}", file=sys.stderr)


def _close_at_exit(ending: ExitStack) -> None:
    try:
        ending.close()
    except OpmatrixError as error:
        print(f"error: {error}", file=sys.stderr)
