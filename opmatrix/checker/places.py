"""Python's stack: reading the submodule and line to blame from it, and keeping our frames out of a program's sight."""

import functools
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

import torch
from torch import nn

from opmatrix.analysis.tracebacks import failing_code
from opmatrix.engine.naming import api_name
from opmatrix.internals import entries
from opmatrix.internals.instruments import is_backward_frame, is_transform_plumbing
from opmatrix.model.messages import message_of
from opmatrix.model.names import short_name
from opmatrix.system.files import readable
from opmatrix.system.text import one_line

OPMATRIX = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = tuple(os.path.join(_TORCH, "nn", folder) + os.sep for folder in ("modules", "utils"))
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = ("site-packages", "dist-packages")
_SOURCE_WIDTH = 200

Frames = Iterable[tuple[FrameType, int]]
"""Frames with their current lines, innermost first."""


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        """`file:line`, relative to the folder of installed packages or to the current one."""
        path = Path(self.file)
        starts = [index + 1 for index, part in enumerate(path.parts) if part in _INSTALLED]
        if starts:
            path = Path(*path.parts[starts[0] :])
        elif path.is_relative_to(Path.cwd()):
            path = path.relative_to(Path.cwd())
        return f"{readable(path.as_posix())}:{self.number}"

    @property
    def source(self) -> str:
        linecache.checkcache(self.file)
        return one_line(readable(linecache.getline(self.file, self.number)))[:_SOURCE_WIDTH]


class Site(NamedTuple):
    """Where a call was made."""

    module: str | None = None
    """The name of the innermost submodule."""
    layer: type | None = None
    """That submodule's class."""
    line: Line | None = None
    caller: Line | None = None
    """The user's own line, when `line` is in an installed library."""


class Trail(NamedTuple):
    """All that the stack says about an error or a warning."""

    site: Site = Site()
    lines: frozenset[Line] = frozenset()
    """Every line outside torch on the way there."""
    backward: bool = False
    operator: str | None = None
    entered: bool = False
    """Whether it arose in the user's function. If neither this nor `backward` holds, a transform refused the call."""
    kind: type | None = None
    """An error's class."""
    message: str = ""
    """An error's whole text, by which the advice is chosen."""
    code: str = ""
    """The code on the way to an error, likewise."""


class ModelExit(Exception):
    """The user's code asked to end the process."""


def enter(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call the user's code. Frames outside this one are never blamed."""
    try:
        return function(*args, **kwargs)
    except SystemExit as stop:
        raise ModelExit(f"the model called exit({stop.code!r})") from stop


def call_as_if_at(site: Site, function: Callable[..., Any], *args: Any) -> Any:
    """Replay a recorded call. Whatever goes wrong in it is blamed on `site`, which is read from this frame."""
    return function(*args)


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
    is_unrelated = inner is sys.exc_info()[1]  # such as the error that ended the program
    if (
        inner is None
        or is_unrelated
        or any(is_outside_torch(frame) or frame.f_code is call_as_if_at.__code__ for frame, _ in own)
    ):
        return own
    return frames_of(inner) + own


def is_outside_torch(frame: FrameType) -> bool:
    """Whether a frame runs the user's code or a library's, and not that of torch, Python or opmatrix."""
    file = frame.f_code.co_filename
    if file.startswith("<"):  # typed at a prompt, or generated, as the methods of torch's dataclasses are
        if "__name__" not in frame.f_globals:
            return False
        file = frame.f_globals.get("__file__") or file
    return _is_file_outside_torch(file)


@functools.cache
def _is_file_outside_torch(file: str) -> bool:
    if file.startswith(_STANDARD_LIBRARY) and not file.startswith(_INSTALLED, len(_STANDARD_LIBRARY)):
        return False
    return not file.startswith((_TORCH, OPMATRIX, "<eval_with_key>", "<frozen"))


@functools.cache
def is_own_file(file: str) -> bool:
    """Whether the user wrote it: it is not part of torch, Python, opmatrix or an installed package."""
    return _is_file_outside_torch(file) and not any(f"{os.sep}{folder}{os.sep}" in file for folder in _INSTALLED)


def is_made_by_torch(function: Any, frames: Frames) -> bool:
    """Whether a transform or `Function.apply` inside the user's code made this call for its own purposes."""
    for frame, _ in frames:
        code = frame.f_code
        if code in _ENTRANCES or is_outside_torch(frame) or code.co_filename.startswith(_LAYERS):
            break
        if is_transform_plumbing(code.co_filename):
            return not any(value is function for value in frame.f_locals.values())  # as in `grad(torch.sin)`
    return False


_ENTRANCES = (enter.__code__, call_as_if_at.__code__)


class Places:
    """The names of a model's submodules."""

    def __init__(self) -> None:
        self.roots: dict[str, nn.Module] = {}
        self.modules: dict[str, nn.Module] = {}
        self._names: dict[int, str] = {}

    def adopt(self, root: nn.Module, name: str) -> None:
        """Name `root` and its submodules, unless they have names already."""
        if id(root) in self._names:
            return
        unique, count = name, 1
        while unique in self.modules:
            count += 1
            unique = f"{name}_{count}"
        self.roots[unique] = root
        for path, module in root.named_modules(prefix=unique):
            if id(module) not in self._names:
                self._names[id(module)] = path
                self.modules[path] = module

    def name_of(self, module: nn.Module) -> str | None:
        return self._names.get(id(module))

    def site(self, frames: Frames) -> Site:
        """The innermost submodule and line outside torch. Where there is no such line, that of torch's layer."""
        module = line = own = in_layer = None
        for frame, number in frames:
            code = frame.f_code
            if code is enter.__code__:
                break
            if code is call_as_if_at.__code__:
                recorded: Site = frame.f_locals["site"]
                if line is None:
                    return recorded
                return recorded._replace(line=line, caller=None if own == line else recorded.caller or recorded.line)
            file = code.co_filename
            is_method = code.co_argcount and code.co_varnames[0] == "self" and not file.startswith(OPMATRIX)
            if module is None and is_method and self._names:
                module = self._names.get(id(frame.f_locals.get("self")))
            if own is None and is_outside_torch(frame):
                line = line or Line(file, number)
                own = Line(file, number) if is_own_file(file) else None
            elif in_layer is None and file.startswith(_LAYERS) and not file.endswith(("module.py", "stateless.py")):
                in_layer = Line(file, number)
            if module is not None and own is not None:
                break
        layer = None if module is None else type(self.modules[module])
        return Site(module, layer, line or in_layer, None if own == line else own)

    def trail(self, error: BaseException | None = None) -> Trail:
        """That of an error, or without one, that of the present stack."""
        inside: list[tuple[FrameType, int]] = []
        backward = entered = False
        for frame, number in frames_of(error) if error else live_frames():
            backward, entered = is_backward_frame(frame.f_code.co_name), frame.f_code is enter.__code__
            if backward or entered:
                break
            inside.append((frame, number))
        else:
            inside = []
        site = self.site(inside)
        lines = {Line(frame.f_code.co_filename, number) for frame, number in inside if is_outside_torch(frame)}
        lines |= {frame.f_locals["site"].line for frame, _ in inside if frame.f_code is call_as_if_at.__code__}
        in_torch = [frame for frame, _ in takewhile(lambda pair: not is_outside_torch(pair[0]), inside)]
        operators = [*filter(None, map(_operator_of, in_torch))] or [*filter(None, map(_utility_of, in_torch))]
        trail = Trail(site, frozenset(lines), backward, operators[-1] if operators else None, entered)
        if error is None:
            return trail
        return trail._replace(kind=type(error), message=message_of(error), code=failing_code(error).source)

    def definition(self, function: Any) -> Site:
        """Where a module or function begins, for what no single line of it caused."""
        name = self.name_of(function)
        code = getattr(inspect.unwrap(function if name is None else function.forward), "__code__", None)
        line = Line(code.co_filename, code.co_firstlineno) if code else None
        return Site(name, None if name is None else type(function), line)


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


_FORWARDING = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


@functools.lru_cache(maxsize=4096)
def _forwarding_at(file: str, name: str, line: int) -> CodeType:
    return _FORWARDING.replace(co_filename=file, co_name=name, co_firstlineno=line)


def call_from(caller: FrameType, depth: int, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function` through `depth` frames that look like `caller` and those above it.

    Python gives a warning the line of a frame on the stack, and shows it once for each such line. Without these frames
    the program's warnings would all name the recorder.
    """
    for frame, line in islice(traceback.walk_stack(caller), depth):
        stand_in = FunctionType(
            _forwarding_at(frame.f_code.co_filename, frame.f_code.co_name, line or 1), frame.f_globals
        )
        function, args, kwargs = stand_in, (function, args, kwargs), {}
    return function(*args, **kwargs)


def hide_frames(error: BaseException) -> None:
    """Take the frames of `diagnose` out of an error's traceback, so that it prints as it would without them."""
    kept: list[TracebackType] = []
    link = error.__traceback__
    while link:
        code = link.tb_frame.f_code
        is_own = code.co_filename.startswith((f"{OPMATRIX}checker", entries.__file__))
        if is_own and kept and kept[-1].tb_frame.f_code is torch.overrides.handle_torch_function.__code__:
            del kept[-2:]  # a function of torch's that handed itself to the recorder, and was started again
        is_stand_in = (code.co_code, code.co_varnames) == (_FORWARDING.co_code, _FORWARDING.co_varnames)
        if not is_stand_in and not is_own:
            kept.append(link)
        link = link.tb_next
    for outer, inner in zip(kept, [*kept[1:], None], strict=False):
        outer.tb_next = inner
    error.__traceback__ = kept[0] if kept else None
