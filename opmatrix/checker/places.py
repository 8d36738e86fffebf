"""From Python's stack to the submodule and the line to blame. Reading frames needs no hook, so it changes no run."""

import functools
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from opmatrix.engine.naming import api_name
from opmatrix.internals.instruments import is_backward_frame, is_torch_func_frame
from opmatrix.model.names import short_name
from opmatrix.system.files import readable
from opmatrix.system.text import one_line

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = tuple(os.path.join(_TORCH, "nn", folder) + os.sep for folder in ("modules", "utils"))
_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = ("site-packages", "dist-packages")
_SOURCE_WIDTH = 200

Frames = Iterable[tuple[FrameType, int]]
"""Frames with their current lines, innermost first."""


class ModelExit(Exception):
    """The user's code asked to end the process."""


def enter(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call the user's code. Frames outside this one are never blamed."""
    try:
        return function(*args, **kwargs)
    except SystemExit as stop:
        raise ModelExit(f"the model called exit({stop.code!r})") from stop


class Site(NamedTuple):
    module: str | None = None
    where: str | None = None
    caller: str | None = None
    """The user's own line, when `where` is in an installed library."""


class Trail(NamedTuple):
    """All that the stack says about an error or a warning."""

    site: Site = Site()
    lines: frozenset[str] = frozenset()
    """Every line of the user's on the way there."""
    backward: bool = False
    operator: str | None = None


def operator_name(function: Any) -> str | None:
    """Spelled like a row of the matrix."""
    name = api_name(function)
    return short_name(name) if name else None


def live_frames() -> Iterator[tuple[FrameType, int]]:
    return traceback.walk_stack(sys._getframe(1))


def frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    """The error's frames, or those of an error that it wraps, if only that one passed through the user's code."""
    own = list(traceback.walk_tb(error.__traceback__))[::-1]
    inner = error.__cause__ or error.__context__
    if inner is None or any(_is_users(frame) for frame, _ in own):
        return own
    return frames_of(inner) + own


def _is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file.startswith("<"):  # typed at a prompt, or generated, as the methods of torch's dataclasses are
        if "__name__" not in frame.f_globals:
            return False
        file = frame.f_globals.get("__file__") or file
    return _is_outside_torch(file)


@functools.cache
def _is_outside_torch(file: str) -> bool:
    if file.startswith(_STANDARD_LIBRARY) and not file.startswith(_INSTALLED, len(_STANDARD_LIBRARY)):
        return False
    return not file.startswith((_TORCH, _OWN, "<eval_with_key>", "<frozen"))


@functools.cache
def _is_installed(file: str) -> bool:
    return any(f"{os.sep}{folder}{os.sep}" in file for folder in _INSTALLED)


def is_own_file(file: str) -> bool:
    """Whether the user wrote it: it is not part of torch, Python, opmatrix or an installed package."""
    return _is_outside_torch(file) and not _is_installed(file)


def is_torch_func_plumbing(function: Any, frames: Frames) -> bool:
    """Whether a transform inside the user's code made this call for its own purposes."""
    for frame, _ in frames:
        if frame.f_code is enter.__code__ or _is_users(frame) or frame.f_code.co_filename.startswith(_LAYERS):
            break
        if is_torch_func_frame(frame.f_code.co_filename):
            return not any(value is function for value in frame.f_locals.values())  # as in `grad(torch.sin)`
    return False


class Places:
    """The names of a model's submodules."""

    def __init__(self) -> None:
        self.roots: dict[str, nn.Module] = {}
        self.modules: dict[str, nn.Module] = {}
        self._names: dict[int, str] = {}
        self._shown: dict[str, str] = {}
        self._files: dict[str, str] = {}

    def adopt(self, root: nn.Module, name: str) -> None:
        """Name `root` and its submodules, unless they have names already."""
        if id(root) in self._names:
            return
        unique = next(free for n in range(1, sys.maxsize) if (free := name + f"_{n}" * (n > 1)) not in self.modules)
        self.roots[unique] = root
        for path, module in root.named_modules(prefix=unique):
            if id(module) not in self._names:
                self._names[id(module)] = path
                self.modules[path] = module

    def name_of(self, module: nn.Module) -> str | None:
        return self._names.get(id(module))

    def site(self, frames: Frames) -> Site:
        """The innermost submodule and line outside torch. Where there is none, that of torch's layer."""
        module = where = own = in_layer = None
        for frame, line in frames:
            code = frame.f_code
            if code is enter.__code__:
                break
            file = code.co_filename
            if module is None and code.co_argcount and code.co_varnames[0] == "self" and not file.startswith(_OWN):
                module = self._names.get(id(frame.f_locals.get("self")))
            if own is None and _is_users(frame):
                where = where or self._line(file, line)
                own = None if _is_installed(file) else self._line(file, line)
            elif in_layer is None and file.startswith(_LAYERS) and not file.endswith(("module.py", "stateless.py")):
                in_layer = self._line(file, line)
            if module is not None and own is not None:
                break
        return Site(module, where or in_layer, None if own == where else own)

    def trail(self, frames: Frames) -> Trail:
        inside: list[tuple[FrameType, int]] = []
        backward = False
        for frame, line in frames:
            backward = is_backward_frame(frame.f_code.co_name)
            if backward or frame.f_code is enter.__code__:
                break
            inside.append((frame, line))
        else:
            inside = []
        lines = [self._line(frame.f_code.co_filename, line) for frame, line in inside if _is_users(frame)]
        in_torch = [frame for frame, _ in takewhile(lambda pair: not _is_users(pair[0]), inside)]
        operators = [*filter(None, map(_operator_of, in_torch))] or [*filter(None, map(_utility_of, in_torch))]
        return Trail(self.site(inside), frozenset(lines), backward, operators[-1] if operators else None)

    def definition(self, function: Any) -> Site:
        """Where a module or function begins, for what no single line of it caused."""
        is_module = isinstance(function, nn.Module)
        code = getattr(inspect.unwrap(function.forward if is_module else function), "__code__", None)
        where = self._line(code.co_filename, code.co_firstlineno) if code else None
        return Site(self.name_of(function) if is_module else None, where)

    def source(self, where: str | None) -> str:
        """The code on a line that this object named."""
        shown, _, line = (where or "").rpartition(":")
        if shown not in self._files:
            return ""
        linecache.checkcache(self._files[shown])
        return one_line(readable(linecache.getline(self._files[shown], int(line))))[:_SOURCE_WIDTH]

    def _line(self, file: str, line: int) -> str:
        if file not in self._shown:
            self._shown[file] = readable(_shortened(Path(file)))
            self._files[self._shown[file]] = file
        return f"{self._shown[file]}:{line}"


def _operator_of(frame: FrameType) -> str | None:
    """The operator that one of torch's own frames is running, if it shows."""
    name = frame.f_code.co_name
    if name == "__torch_function__":
        return operator_name(frame.f_locals.get("func"))
    if frame.f_globals is vars(nn.functional) and not name.startswith("_") and hasattr(nn.functional, name):
        return f"nn.functional.{name}"
    return None


def _utility_of(frame: FrameType) -> str | None:
    """Such as `utils.checkpoint.checkpoint`, which is no operator and still the thing to blame."""
    home, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
    public = name in frame.f_globals.get("__all__", ()) and "._" not in home
    return short_name(f"{home}.{name}") if public and home.startswith(("torch.utils.", "torch.autograd")) else None


def _shortened(path: Path) -> str:
    for index, part in enumerate(path.parts):
        if part in _INSTALLED:
            return Path(*path.parts[index + 1 :]).as_posix()
    return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else str(path)
