"""Loading the model that `opmatrix check FILE.py:FACTORY` names."""

import contextlib
import importlib
import importlib.util
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from opmatrix.model.messages import brief
from opmatrix.system.errors import OpmatrixError, did_you_mean
from opmatrix.system.files import MEGABYTE, decode, read_bytes, unix_lines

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
