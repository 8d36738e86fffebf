"""The functions that are wrapped while a trace is open, so that the modes miss less and disturb less.

A mode belongs to one thread, so starting a thread or a process is wrapped to carry the trace over. Ending the process
is wrapped to save the counts first. Each wrapper gets the original function as its first argument, and only calls it
when no trace is open: it stays in place if the program has wrapped it in turn.
"""

import functools
import os
import re
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from opmatrix.internals import tracing as internals
from opmatrix.internals.lookup import SharedPatches, patched
from opmatrix.internals.tracing import FUNCTION_MODES
from opmatrix.system.children import on_termination
from opmatrix.tracer import LEVELS, unseen
from opmatrix.tracer.modes import ApiMode, active_counters, counting_for, inside_torchscript, paused, run_between_calls
from opmatrix.tracer.saving import SECONDS_TO_WAIT_WHEN_ENDED, TracePlan, save_everything

Resume = Callable[[Sequence[TracePlan]], AbstractContextManager[Any]]
"""Opens the parent's traces in a worker. It is pickled, so it is a module's function."""

_RUNS_PYTHON = re.compile(r"(?:^|[\s/\\\"'])(?:python[\d.]*w?|torchrun|pytest)(?:\.exe)?(?:$|[\s\"'])")
_has_torch_function = torch.overrides.has_torch_function
_is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)


@contextmanager
def process_patches(resume: Resume) -> Iterator[None]:
    """Keep the patches installed while any trace is open, in any thread."""
    with _patches.held(resume), on_termination(_saving_handler()):
        yield


@SharedPatches
@contextmanager
def _patches(resume: Resume) -> Iterator[None]:
    with ExitStack() as undo:
        _install(undo, resume)
        yield


def _install(undo: ExitStack, resume: Resume) -> None:
    def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        replacement = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        undo.enter_context(patched(owner, name, replacement))

    # Run compiled code eagerly. If dynamo met a function under a dispatch mode, it would never compile it again.
    undo.enter_context(internals.compiler_stance("force_eager"))
    for module, name in internals.graph_capturers():
        wrap(module, name, _capture_graph)
    internals.prepare_to_replace_has_torch_function(_has_other_torch_function)
    undo.enter_context(patched(torch.overrides, "has_torch_function", _has_other_torch_function))
    wrap(threading.Thread, "start", _start_thread)
    wrap(BaseProcess, "start", functools.partial(_start_process, resume))
    wrap(subprocess.Popen, "__init__", _start_program)
    wrap(os, "_exit", lambda end, status: _save_before(lambda: end(status)))
    for name in ("execv", "execve"):  # the other `exec` functions call these
        wrap(os, name, _replace_process)
    for module, name in internals.data_loader_signal_setup():
        wrap(module, name, _set_up_loader_worker)
    for kind in internals.script_callables():
        wrap(kind, "__call__", _call_torchscript)


def _save_before(end: Callable[[], Any]) -> None:
    save_everything(end, SECONDS_TO_WAIT_WHEN_ENDED)


def _has_other_torch_function(arguments: Any) -> bool:
    """`has_torch_function`, but blind to our mode. Otherwise a trace would turn off the transformers' fast path."""
    if _is_compiling() or not isinstance(FUNCTION_MODES.top(), ApiMode):
        return _has_torch_function(arguments)
    mode = FUNCTION_MODES.pop()
    try:
        return _has_torch_function(arguments)
    finally:
        FUNCTION_MODES.push(mode)


def _capture_graph(capture: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Pause the trace for `torch.export` and the like. They need the compiler, and their fake calls are no usage."""
    if not active_counters():
        return capture(*args, **kwargs)
    _note_unseen(unseen.CAPTURED_GRAPHS)
    with paused(), internals.compiler_stance("default"):
        return capture(*args, **kwargs)


def _call_torchscript(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _note_unseen(unseen.TORCHSCRIPT, ["both", "api", "kernels"])
    run_between_calls()
    return inside_torchscript(call, args, kwargs)


def _start_program(start: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    command = args[1] if len(args) > 1 else kwargs.get("args")
    program = command[0] if isinstance(command, list | tuple) and command else command
    if _RUNS_PYTHON.search(str(program)):
        _note_unseen(unseen.OTHER_PYTHON)
    start(*args, **kwargs)


def _replace_process(execute: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if args and _RUNS_PYTHON.search(str(args[0])):
        _note_unseen(unseen.OTHER_PYTHON)
    _save_before(lambda: execute(*args, **kwargs))


def _restore_run(worker: Any, own_run: Any) -> None:
    vars(worker).pop("run", None)
    if own_run:
        worker.run = own_run


def _note_unseen(note: str, levels: Sequence[str] = LEVELS) -> None:
    for counter in active_counters():
        if counter.plan.level in levels:
            counter.note(note)


def _start_thread(start: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    """Modes belong to a thread, so a new one enters its own."""
    if counters := active_counters():
        _note_unseen(unseen.KERNELS_OF_WORKERS, ["kernels"])
        own_run = vars(thread).get("run")

        def run() -> None:
            _restore_run(thread, own_run)
            with counting_for(counters):
                thread.run()

        vars(thread)["run"] = run
    start(thread)


def _start_process(resume: Resume, start: Callable[[BaseProcess], None], process: BaseProcess) -> None:
    own_run = vars(process).get("run")
    if plans := [counter.plan for counter in active_counters()]:
        vars(process)["run"] = functools.partial(_run_process, resume, plans, process, own_run)
    try:
        start(process)
    finally:
        _restore_run(process, own_run)


def _run_process(resume: Resume, plans: Sequence[TracePlan], process: BaseProcess, own_run: Any) -> None:
    _restore_run(process, own_run)
    if active_counters():  # forked, with the modes in place; `os._exit` will save
        process.run()
        return
    with resume(plans):
        process.run()


def _set_up_loader_worker(set_up: Callable[[], None]) -> None:
    """A persistent worker gets SIGTERM when its parent exits. Torch's handler ends it quietly, and so does ours."""
    set_up()
    if active_counters():
        signal.signal(signal.SIGTERM, lambda number, frame: _save_before(lambda: os._exit(0)))


def _saving_handler() -> Callable[[int, object], None]:
    """A pool ends its workers with SIGTERM, and a lost terminal sends SIGHUP. Save, then end as the default would.

    Each trace gets its own handler, so that a nested one does not remove the outer one's.
    """

    def on_signal(number: int, frame: object) -> None:
        def end() -> None:
            if signal.getsignal(number) is on_signal:  # otherwise the program's handler called us, and decides
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        _save_before(end)

    return on_signal
