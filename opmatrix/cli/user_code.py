"""Running a user's code for `check` and `diagnose`.

The command runs in a child process, so that code which ends the process cannot pass for success. What the code prints
goes to stderr. `Loader` loads the model that `FILE.py:FACTORY` names.
"""

import contextlib
import faulthandler
import importlib
import importlib.util
import linecache
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from opmatrix.model.messages import brief
from opmatrix.system.errors import INTERRUPTED, OpmatrixError, did_you_mean
from opmatrix.system.files import MEGABYTE, decode, read_bytes, unix_lines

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


SIZE_LIMIT = 16 * MEGABYTE
_FORM = "Write FILE.py:FUNCTION or module:function."
_RETURNS = "Return (callable, args) or (callable, args, kwargs)."


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    """Send what it prints to stderr, native code and child processes included, and give it an empty command line."""
    path, argv = list(sys.path), sys.argv
    sys.stdout.flush()
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.callback(os.close, kept := os.dup(1))
            stack.callback(os.dup2, kept, 1)
            os.dup2(2, 1)
        stack.callback(sys.stdout.flush)
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        sys.argv = argv[:1]
        try:
            yield
        except SystemExit as stop:
            raise OpmatrixError(f"your code called exit({stop.code!r}), so nothing was checked.") from None
        finally:
            sys.path[:], sys.argv = path, argv


class Loader:
    """Runs each file once, so that a factory and a loss from one file share its globals."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}

    def function(self, spec: str) -> Callable[..., Any]:
        source, _, name = spec.rpartition(":")
        if not source or not all(map(str.isidentifier, name.split("."))):
            raise OpmatrixError(f"{spec!r} names no function. {_FORM}")
        if source not in self._modules:
            is_file = source.lower().endswith(".py") or not all(map(str.isidentifier, source.split(".")))
            self._modules[source] = _run_file(Path(source)) if is_file else _import(source)
        found: Any = self._modules[source]
        for part in name.split("."):
            if not hasattr(found, part):
                own = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
                raise OpmatrixError(f"{source} defines no {name!r}.{did_you_mean(part, own) or ' ' + _FORM}")
            found = getattr(found, part)
        if not callable(found):
            raise OpmatrixError(f"{spec} is a {type(found).__name__}, not a function. {_FORM}")
        function: Callable[..., Any] = found
        return function

    def build(self, spec: str) -> tuple[Any, Any, Any]:
        """Call a factory, for the model, its arguments and its keywords."""
        factory = self.function(spec)
        with _reporting(f"calling {spec}", f" A factory takes no arguments. {_RETURNS}"):
            made = factory()
        if not isinstance(made, tuple | list) or len(made) not in (2, 3) or not callable(made[0]):
            kinds = f"({', '.join(type(part).__name__ for part in made[:5])})" if isinstance(made, tuple) else ""
            raise OpmatrixError(f"{spec} returned {kinds or type(made).__name__}. {_RETURNS}")
        if len(made) == 2 and isinstance(made[1], Mapping):
            raise OpmatrixError(f"{spec} returned a dict as args. For keywords, return (callable, (), kwargs).")
        return made[0], made[1], made[2] if len(made) == 3 else None


@contextlib.contextmanager
def _reporting(action: str, if_never_entered: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        inside = [frame for frame in frames if frame.filename != __file__ and not frame.filename.startswith("<frozen")]
        own = [frame for frame in inside if "site-packages" not in frame.filename] or inside
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise OpmatrixError(f"{action} failed{place}: {brief(error)}{'' if own else if_never_entered}") from error


def _run_file(path: Path) -> ModuleType:
    data = read_bytes(path, "Python file", SIZE_LIMIT)
    try:
        text = importlib.util.decode_source(data) if b"\0" not in data else decode(data, str(path)).text
    except (SyntaxError, UnicodeDecodeError):
        text = decode(data, str(path)).text  # says where the encoding is wrong
    file = os.path.abspath(path)
    # Dataclasses and pickle look a module up by name. A file called torch.py must not replace torch.
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "_checked_file"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = file
    linecache.cache[file] = (len(text), None, unix_lines(text).split("\n"), file)  # it cannot read UTF-16 by itself
    sys.path.insert(0, os.path.dirname(file))
    with _reporting(f"running {path}"):
        exec(compile(unix_lines(text), file, "exec", dont_inherit=True), vars(module))
    return module


def _import(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    with _reporting(f"importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise OpmatrixError(f"there is no module {name!r} here or on Python's path. {_FORM}")
