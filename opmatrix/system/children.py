"""Child processes that import torch, so that the parent need not, and the signals that end a process.

They are started afresh rather than through `multiprocessing`: forking hangs once torch has run threads, and spawning
would run the user's main script again.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, BinaryIO

from opmatrix.system.package import PACKAGE

PYTHON = sys.executable
# `-c` puts the working folder first on the path, so the child imports nothing until it has set its own path. The first
# entry is this package's parent folder, which is removed once the child has imported the same opmatrix as ours.
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; import opmatrix; del sys.path[0], sys.argv[1:]; import {0}; {0}.main()"
)


def working_folder_last(path: list[str]) -> list[str]:
    """Move the working folder to the end of the path: `--import` needs it, but its `json.py` must shadow nothing."""
    try:
        here = os.getcwd()
    except OSError:  # it was deleted
        return [entry for entry in path if os.path.isabs(entry)]
    return [*(entry for entry in path if os.path.realpath(entry) != os.path.realpath(here)), here]


def start_child(module: str, stderr: IO[bytes]) -> "subprocess.Popen[bytes]":
    """Run `module.main()` with this process's import path, and then the working folder for `--import`."""
    own_group: dict[str, Any] = {"start_new_session": True}  # Ctrl-C is the parent's to handle
    if sys.platform == "win32":
        own_group = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return subprocess.Popen(
        [
            PYTHON,
            "-c",
            _START.format(module),
            str(PACKAGE.parent),
            *working_folder_last(list(map(str, sys.path))),
        ],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env={**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        **own_group,
    )


def claim_stdout() -> BinaryIO:
    """In a child: keep the pipe to the parent for replies, and send whatever else is printed to stderr."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return replies


def last_stderr_line(log: IO[bytes]) -> str:
    """The last line that a child wrote to its log."""
    log.seek(max(log.seek(0, os.SEEK_END) - 4096, 0))
    lines = log.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else ""


@contextlib.contextmanager
def on_termination(handler: Callable[[int, object], object]) -> Iterator[None]:
    """Handle SIGTERM and SIGHUP inside the block. A signal that the program handles itself is left to it."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if in_main_thread and hasattr(signal, name)]
    for number in numbers:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, handler)
    try:
        yield
    finally:
        for number in numbers:
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL)
