"""Running a command in a child process, so that user code which ends the process cannot pass for success."""

import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from opmatrix.system.errors import INTERRUPTED, OpmatrixError

_STAGE_FILE = "OPMATRIX_STAGE_FILE"
_WINDOWS_CRASHES = 0x80000000
"""On Windows a crash gives a status from here on, such as 0xC0000005 for an access violation."""
_START = (
    "import sys; sys.path[:] = sys.argv.pop(1).split({separator!r}); sys.argv[0] = 'opmatrix'; "
    "from opmatrix.cli.main import main; main()"
)


@contextlib.contextmanager
def supervised(command: str) -> Iterator[Callable[[str], object]]:
    """Yield a function that notes what is running, such as `under vmap`, for the message after a sudden end.

    When this process was started as `opmatrix COMMAND`, it repeats its command line in a child, and exits with that
    child's status without entering the block.
    """
    if name := os.environ.pop(_STAGE_FILE, None):
        stage = Path(name)
        faulthandler.enable()
        try:
            yield lambda text: stage.write_text(text, encoding="utf-8")
        finally:
            stage.unlink(missing_ok=True)
    elif sys.argv[1:2] == [command] and "torch" not in sys.modules:
        sys.exit(_run_child())
    else:
        yield lambda text: None


def wait_for_threads() -> None:
    """In the child, let the program's threads end as they would when Python exits, which also stops idle pools."""
    is_child = sys.argv[0] == "opmatrix"
    if is_child and any(not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread()):
        threading._shutdown()  # type: ignore[attr-defined]


def _run_child() -> int:
    with tempfile.TemporaryDirectory(prefix="opmatrix-") as folder:
        stage = Path(folder, "stage")
        stage.write_text("while starting", encoding="utf-8")
        start = [sys.executable, "-c", _START.format(separator=os.pathsep), os.pathsep.join(sys.path)]
        child = subprocess.Popen([*start, *sys.argv[1:]], env={**os.environ, _STAGE_FILE: str(stage)}, close_fds=False)
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        try:
            status = child.wait()
        except KeyboardInterrupt:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.wait(2)  # a terminal interrupts the child too, and it says so itself
            raise
        finally:
            child.kill()
        if status == INTERRUPTED or not stage.exists():
            return status if status >= 0 else 128 - status
        raise OpmatrixError(_sudden_end(status, stage.read_text(encoding="utf-8")))


def _sudden_end(status: int, stage: str) -> str:
    how = f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
    if status >= _WINDOWS_CRASHES:
        how = f"a crash, with status 0x{status:X}"
    crashed = status < 0 or status >= _WINDOWS_CRASHES
    advice = "Python's stack at that moment is above." if crashed else "Remove the call that exits."
    if -status == getattr(signal, "SIGKILL", None):
        advice = "The system does that when memory runs out: use fewer samples or a smaller configuration."
    return f"the process ended {stage} ({how}), so there is no report. {advice}"
