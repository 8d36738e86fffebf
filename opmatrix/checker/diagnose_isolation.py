"""Hiding from a program that its functions are run more often than it calls them."""

import contextlib
import functools
import inspect
import logging
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, TextIO

from torch import nn

from opmatrix.checker.places import is_own_file

_CONTAINERS = (list, dict, set, deque)
_DEPTH = 6
_WIDTH = 1000
"""Items past this many in one container are restored, but not searched."""


@contextlib.contextmanager
def unnoticed(*roots: Any) -> Iterator[None]:
    """Drop what this thread prints, logs and warns, and then restore the Python variables that `roots` can reach.

    Tensors, modules and random generators are `SavedState`'s.
    """
    with contextlib.ExitStack() as stack:
        for restore in _saved_variables(roots):
            stack.callback(restore)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        stack.enter_context(contextlib.redirect_stdout(_Muted(sys.stdout)))
        stack.enter_context(contextlib.redirect_stderr(_Muted(sys.stderr)))
        yield


class _Muted:
    """A stream that ignores one thread. A log handler may keep it, so it is muted only while in place."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._thread = threading.get_ident()

    def write(self, text: str) -> int:
        muted = threading.get_ident() == self._thread and (sys.stdout is self or sys.stderr is self)
        return len(text) if muted else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _saved_variables(roots: Any) -> Iterator[Callable[[], object]]:
    """Counters, histories and caches in the program's own code. Libraries' objects are left alone."""
    seen: dict[int, Any] = {}
    level = [roots]
    for _ in range(_DEPTH):
        below: list[Any] = []
        for value in level:
            if id(value) in seen or isinstance(value, int | float | str | bytes | None):
                continue
            seen[id(value)] = value
            if isinstance(value, _CONTAINERS):
                yield functools.partial(_refill, value, dict(value) if isinstance(value, dict) else list(value))
            elif isinstance(value, FunctionType) and is_own_file(value.__code__.co_filename):
                for name in _global_names(value):
                    yield functools.partial(value.__globals__.__setitem__, name, value.__globals__[name])
                for cell in value.__closure__ or ():
                    with contextlib.suppress(ValueError):  # not assigned yet
                        yield functools.partial(setattr, cell, "cell_contents", cell.cell_contents)
            elif _is_own_class(value):
                numbers = [pair for pair in vars(value).items() if type(pair[1]) in (int, float, bool, type(None))]
                yield from (functools.partial(_reset, value, name, number) for name, number in numbers)
            below += _held_by(value)
        level = below


def _global_names(function: FunctionType) -> list[str]:
    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            yield from names(constant) if isinstance(constant, CodeType) else ()

    return [name for name in names(function.__code__) if name in function.__globals__]


def variables_of(function: FunctionType) -> list[Any]:
    """The values in its closure and, for the program's own code, the globals that it names."""
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    own = is_own_file(function.__code__.co_filename)
    return values + [function.__globals__[name] for name in (_global_names(function) if own else ())]


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, (*_CONTAINERS, tuple)):
        return list(value.values() if isinstance(value, dict) else value)[:_WIDTH]
    if isinstance(value, FunctionType):
        return [*variables_of(value), *(value.__defaults__ or ())]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, nn.Module):
        # Shallow as the search is, it must reach every layer's code and hooks.
        fields = [field for module in value.modules() for field in (type(module), *vars(module).values())]
        hooks = [hook for field in fields if isinstance(field, dict) for hook in field.values() if callable(hook)]
        return [*fields, *hooks]
    if _is_own_class(value):
        return [*value.__bases__, *(field for name, field in vars(value).items() if name != "__annotations__")]
    if isinstance(value, SimpleNamespace) or _is_own_class(type(value)):
        return [type(value), getattr(value, "__dict__", None)]
    return []


def _is_own_class(value: Any) -> bool:
    if not isinstance(value, type):
        return False
    module = inspect.getmodule(value)
    return value.__module__ == "__main__" or is_own_file(getattr(module, "__file__", None) or "<frozen>")


def _refill(container: Any, saved: Any) -> None:
    def items(held: Any) -> list[int]:
        return [*map(id, held), *map(id, held.values() if isinstance(held, dict) else ())]

    if items(container) != items(saved):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(saved)


def _reset(owner: type, name: str, value: Any) -> None:
    if vars(owner).get(name) is not value:
        setattr(owner, name, value)
