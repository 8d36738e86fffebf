"""Child processes that import torch, so that the parent need not.

They are started afresh rather than through `multiprocessing`: forking hangs once torch has run threads, and spawning
would run the user's main script again.
"""

import json
import os
import subprocess
import sys
from typing import IO, Any, BinaryIO

_START = "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); from {module} import main; main()"


def start_child(module: str, stderr: IO[bytes]) -> "subprocess.Popen[bytes]":
    """Run `module.main()` with this process's import path, and then the working folder for `--import`."""
    apart: dict[str, Any] = {"start_new_session": True}  # Ctrl-C is the parent's to handle
    if sys.platform == "win32":
        apart = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return subprocess.Popen(
        [sys.executable, "-c", _START.format(module=module), json.dumps([*map(str, sys.path), os.getcwd()])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env={**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        **apart,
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
