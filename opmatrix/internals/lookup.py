"""Finding torch's private names, which any release may move or drop, and patching an attribute for a while."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from typing import Any

from opmatrix.system.errors import OpmatrixError

_INHERITED = object()


def find(dotted: str) -> Any:
    """The object at a dotted path, importing modules on the way, or None where this torch lacks it."""
    first, *rest = dotted.split(".")
    found = import_module(first)
    for depth, part in enumerate(rest, 1):
        if hasattr(found, part):
            found = getattr(found, part)
            continue
        module = ".".join([first, *rest[:depth]])
        try:
            found = import_module(module)
        except ModuleNotFoundError as error:
            if error.name and not module.startswith(error.name):
                raise  # the module is there, and something that it needs is not
            return None
    return found


def require(dotted: str, feature: str) -> Any:
    found = find(dotted)
    if found is None:
        version = import_module("torch").__version__
        raise OpmatrixError(f"{feature} needs {dotted}, which torch {version} lacks. Use another torch release for it.")
    return found


class patched:
    """Set an attribute of a module, class or instance, and afterwards put back what it had or inherited.

    If someone else has patched over the replacement in the meantime, theirs stays. It may still call ours, so a
    replacement should fall back to the original once it is no longer wanted.
    """

    def __init__(self, owner: Any, name: str, replacement: Any) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement

    def __enter__(self) -> None:
        self._original = vars(self._owner).get(self._name, _INHERITED)
        setattr(self._owner, self._name, self._replacement)

    def __exit__(self, *error: object) -> None:
        if vars(self._owner).get(self._name) is not self._replacement:
            return
        if self._original is _INHERITED:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)


class SharedPatches:
    """Patches that stay while any thread needs them. `patches` makes them, from the first user's arguments."""

    def __init__(self, patches: Callable[..., AbstractContextManager[None]]) -> None:
        self._patches, self._stack, self._users, self._lock = patches, ExitStack(), 0, threading.RLock()

    @contextmanager
    def held(self, *args: Any) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._patches(*args))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stack.close()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Take them off for a moment, so that patches which are made meanwhile end up beneath them."""
        with self._lock:
            self._stack.close()
            try:
                yield
            finally:
                if self._users:
                    self._stack.enter_context(self._patches())
