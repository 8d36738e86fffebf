"""Seeing the `torch.func` calls of a running program, and recording the first of each form. Nothing is judged here."""

import contextlib
import functools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from traceback import walk_stack
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from opmatrix.checker import recording
from opmatrix.checker.callbacks import NotReplayable
from opmatrix.checker.calls import autocast_for
from opmatrix.checker.places import OPMATRIX, Places, Site, call_from, frames_of, hide_frames, is_own_file
from opmatrix.checker.recording import Recorder
from opmatrix.checker.replay import noting_fast_path
from opmatrix.checker.state import read_switches, variables_of
from opmatrix.checker.subject import Dims, places_in
from opmatrix.engine.call import Call
from opmatrix.engine.judgement import FailedRun
from opmatrix.internals import dispatch, entries
from opmatrix.internals.entries import AppliedTransform, TransformCall
from opmatrix.internals.lookup import SharedPatches, patched
from opmatrix.internals.tensors import distinct_tensors, is_inexact, substituted, tensors_in
from opmatrix.model.checks import LAST_RESORT
from opmatrix.model.transforms import Level, Step, composition
from opmatrix.polyfills import switch
from opmatrix.polyfills.rule import switch as polyfill_state

MAX_FORMS = 32
"""For one line. A loop that passes a new label each time would otherwise pay each time."""
_COMPILED = (
    "Calls inside torch.compile, export or a tracer were not judged. TORCHDYNAMO_DISABLE=1 shows the first kind."
)
_STEPS = {"grad_and_value": Step.GRAD, "linearize": Step.JVP}


@dataclass(eq=False)
class SeenCall:
    """The first call of one form, with all that judging it later needs."""

    names: list[str]
    site: Site
    levels: tuple[Level, ...] = ()
    """Those of the transforms that are applied directly to one another. None for a call outside `torch.func`."""
    recorder: Recorder | None = None
    inputs: list[Tensor] = field(default_factory=list)
    """Copies of what the function was given, with their whole batches."""
    in_dims: list[Dims] = field(default_factory=list)
    wrt: tuple[int, ...] = ()
    rules: tuple[str, ...] = field(default_factory=switch.active_rules)
    switches: dict[str, Any] = field(default_factory=read_switches)
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    has_aux: bool = False
    block: switch.polyfill | None = None
    """With the same rules. It is open during each call of this form, and so learns which of them ran."""
    error: FailedRun | None = None
    """The first error of a call of this form."""
    original: Call | None = None
    """The function at `inputs`. It is kept only while an error of this call may yet end the program."""

    def __post_init__(self) -> None:
        self.block = switch.polyfill(*self.rules) if self.rules else None

    @property
    def in_a_loop(self) -> bool:
        return self.block is not None and LAST_RESORT in self.block.used

    @property
    def name(self) -> str:
        names = self.names + (self.recorder.main.transforms if self.recorder else [])
        return composition([name for outer, name in zip(["", *names], names, strict=False) if outer != "hessian"])


class CallWatcher:
    """The calls that one `diagnose` block has seen."""

    def __init__(self) -> None:
        self.calls: dict[Hashable, SeenCall] = {}
        self.notes: list[str] = []
        self.forms: Counter[Hashable] = Counter()
        self.last_failure: tuple[SeenCall, int, str] | None = None
        """With the id and the text of its error. Holding the error would keep the program's frames alive."""
        self.process = os.getpid()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class _ThreadState(threading.local):
    watchers: list[CallWatcher] | None = None
    """In place of the open blocks, while a recording is judged."""
    in_a_call = False
    jacobian: SeenCall | None = None
    """The call that the next helpers belong to, since a Jacobian calls several in turn."""
    swap: tuple[Any, Any] = (None, None)
    """The function that is to be recorded, and its replacement."""


_open: list[CallWatcher] = []
_thread = _ThreadState()


@contextlib.contextmanager
def watching(watcher: CallWatcher) -> Iterator[None]:
    """Watch every thread."""
    _open.append(watcher)
    try:
        with _hooks.held():
            yield
    finally:
        _open.remove(watcher)


@contextlib.contextmanager
def watched_only_by(*watchers: CallWatcher) -> Iterator[None]:
    """Hide this thread's calls from the open blocks. Backward passes stay in it, also those of other devices."""
    before, _thread.watchers = _thread.watchers, list(watchers)
    try:
        with _hooks.held() if watchers else contextlib.nullcontext(), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _thread.watchers = before


def _watchers() -> list[CallWatcher]:
    return [one for one in (_open if _thread.watchers is None else _thread.watchers) if one.process == os.getpid()]


@entries.run_while_compiling
def _note_compiled() -> None:
    for watcher in _watchers():
        watcher.note(_COMPILED)


def _hook(path: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def helper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _note_compiled()
            return original(*args, **kwargs)
        if _thread.in_a_call or entries.is_inside_a_transform():
            return _inner_call(path, original, args, kwargs, sys._getframe(1))
        seen, call = _identify(path, original, args, kwargs, sys._getframe(1))
        _thread.in_a_call = True
        try:
            with (seen and seen.block) or contextlib.nullcontext():
                if seen and call and not seen.recorder and path != entries.JACOBIAN_START:
                    result = _record(seen, call, original, args, kwargs)
                else:
                    result = original(*args, **kwargs)
            # A Jacobian ends with a vmap, and may fail until then.
            if seen and (seen is not _thread.jacobian or entries.BASIC_HELPERS.get(path) == "vmap"):
                seen.original = None
            return result
        except Exception as error:
            hide_frames(error)
            if seen:
                _note_error(seen, error)
            raise
        finally:
            _thread.in_a_call = False
            if seen and seen.recorder:
                seen.recorder.finish()

    return helper


@contextlib.contextmanager
def _all_hooks() -> Iterator[None]:
    """The polyfill wraps the same helpers, and may catch an error or call one twice. So the hooks stay outside it."""

    def beneath_the_hooks(method: Callable[..., Any]) -> Callable[..., Any]:
        def switching(block: switch.polyfill) -> Any:
            # The polyfill patches when its first block opens, and restores when its last one closes.
            is_first_or_last = polyfill_state.blocks in ((), (block,))
            with _hooks.lifted() if is_first_or_last else contextlib.nullcontext():
                return method(block)

        return switching

    with contextlib.ExitStack() as stack:
        for name in ("enable", "disable"):
            stack.enter_context(patched(switch.polyfill, name, beneath_the_hooks(getattr(switch.polyfill, name))))
        stack.enter_context(entries.hooking(_hook))
        yield


_hooks, _recording_patches = SharedPatches(_all_hooks), SharedPatches(recording.recording_patches)


def _inner_call(path: str, helper: Callable[..., Any], args: Any, kwargs: Any, frame: FrameType) -> Any:
    if path in entries.BASIC_HELPERS and recording.is_recording():
        call = entries.public_call(frame)
        file = call.caller.f_code.co_filename if call else OPMATRIX
        # How a library does its work is no part of the composition that is shown.
        names = [call.transform.shown_name] if call else []
        is_shown = is_own_file(file) or file.startswith(OPMATRIX)
        return recording.record_transform(path, helper, args, kwargs, names if is_shown else None)
    return helper(*_swapped(args), **kwargs)


def _swapped(args: tuple[Any, ...]) -> tuple[Any, ...]:
    function, replacement = _thread.swap
    return (replacement, *args[1:]) if replacement and args and args[0] is function else args


def _identify(
    path: str, helper: Any, args: Any, kwargs: Any, frame: FrameType
) -> tuple[SeenCall | None, TransformCall | None]:
    """The entry for a call that is inside no other. It is added to the open blocks if its form is new to them."""
    if not _watchers():
        return None, None
    if entries.is_being_traced():
        _note_compiled()
        return None, None
    if path in (entries.OLDER_VMAP, entries.FORWARD_AD):
        name, caller = entries.autograd_caller(frame) or ("", frame)
        seen = _entry(caller, name, lambda site: SeenCall([name], site)) if name else None
        if seen and path == entries.FORWARD_AD and isinstance(error := frame.f_locals.get("exc_value"), Exception):
            _note_error(seen, error)
        return seen, None
    call = entries.public_call(frame)
    if frame.f_code is entries.call_helper.__code__:
        call = entries.helper_call(path, helper, args, kwargs, frame)
    if call is None:
        return None, None
    is_jacobian = call.transform.name in ("jacrev", "jacfwd")
    if is_jacobian and not (path == entries.JACOBIAN_START and kwargs.get("is_input")):
        return _thread.jacobian, call
    layers = _layers(call)
    names, levels = [layer.shown_name for layer in layers], tuple(map(_level, layers))
    seen = _entry(call.caller, _form(call, layers), lambda site: SeenCall(names, site, levels))
    _thread.jacobian = seen if is_jacobian else None
    return seen, call


def _entry(caller: FrameType, form: Hashable, make: Callable[[Site], SeenCall]) -> SeenCall | None:
    is_replay = caller.f_code is entries.call_helper.__code__
    line = Places().site(walk_stack(caller)) if is_replay else (caller.f_code, caller.f_lineno)
    key, watchers = (line, form), _watchers()
    seen = next((watcher.calls[key] for watcher in watchers if key in watcher.calls), None)
    for watcher in watchers:
        if key not in watcher.calls and watcher.forms[line] < MAX_FORMS:
            watcher.forms[line] += 1
            seen = watcher.calls[key] = seen or make(Places().site(walk_stack(caller)))
        elif key not in watcher.calls:
            where = Places().site(walk_stack(caller)).line
            watcher.note(f"Only the first {MAX_FORMS} forms of the call at {where} were judged.")
    return seen


def _layers(call: TransformCall) -> list[AppliedTransform]:
    """The outer transforms that can be judged as one. Any further ones are recorded as part of the function."""
    layers = [call.transform]
    while layer := entries.applied_transform(layers[-1].function):
        outer = next((earlier for earlier in reversed(layers) if earlier.name != "vmap"), None)
        if outer and layer.name != "vmap":
            # Unless the outer derivative sets them aside, it is of the inner one's extra results too.
            returns_more = layer.options.get("has_aux") or layer.name == "grad_and_value"
            if _argnums(outer, call.args) != _argnums(layer, call.args) or (
                returns_more and not outer.options.get("has_aux")
            ):
                break
        layers.append(layer)
    return layers


def _argnums(layer: AppliedTransform, args: Any) -> Any:
    argnums = layer.options.get("argnums")
    if argnums is None:
        return tuple(range(len(args))) if isinstance(args, tuple) else ()
    return (argnums,) if isinstance(argnums, int) else argnums


def _level(layer: AppliedTransform) -> Level:
    options = {name: layer.options[name] for name in ("randomness", "chunk_size") if name in layer.options}
    return Level(_STEPS.get(layer.name) or Step(layer.name), **options)


def _form(call: TransformCall, layers: Sequence[AppliedTransform]) -> Hashable:
    """Equal for calls that one judgement serves. Sizes and numbers do not count, since a loop changes them."""
    options = tuple((layer.name, repr(layer.options)) for layer in layers)
    modes = torch.is_grad_enabled(), autocast_for(["cpu", "cuda"]), switch.active_rules()
    return options, _kind(layers[-1].function, 3), _kind((call.args, call.kwargs), 4), modes


def _kind(value: Any, depth: int) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.dim(), value.layout, value.device
    if isinstance(value, bool | str):
        return value
    if isinstance(value, nn.Module):
        return tuple((type(module), module.training) for module in value.modules())
    if isinstance(value, FunctionType):
        # One helper or lambda may serve several models or operators.
        is_searched = depth and (value.__closure__ or is_own_file(value.__code__.co_filename))
        called = filter(callable, variables_of(value).values()) if is_searched else ()
        return value.__code__, tuple(_kind(inner, depth - 1) for inner in called)
    if isinstance(value, MethodType):
        value = (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        value = (value.func, *value.args, *value.keywords.values())
    if isinstance(value, tuple | list | dict) and depth:
        return tuple(_kind(part, depth - 1) for part in (value.values() if isinstance(value, dict) else value))
    return type(value), getattr(value, "__name__", None) if callable(value) else None


def _record(seen: SeenCall, call: TransformCall, helper: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run the program's call, with its innermost function recorded."""
    layers = _layers(call)
    function, derivative = layers[-1].function, next((one for one in reversed(layers) if one.name != "vmap"), None)
    recorder = seen.recorder = Recorder(Places())
    with recorder.bookkeeping():
        recorder.places = places_in(function, call.args, call.kwargs)
    has_aux = bool(derivative and derivative.options.get("has_aux"))
    recorded = recorder.watching(function, recorder.main)

    @functools.wraps(function, updated=())
    def entered(*given: Any, **keywords: Any) -> Any:
        if not recorder.main.output:
            with recorder.bookkeeping():
                _take_inputs(seen, function, given, keywords, _argnums(derivative, given) if derivative else ())
        return call_from(sys._getframe(1), 1, recorded, given, keywords)

    entered.stands_for = function  # type: ignore[attr-defined]  # the polyfill remembers what a function needed
    seen.has_aux, _thread.swap = has_aux, (function, entered)
    try:
        with _recording_patches.held():
            return helper(*_swapped(args), **kwargs)
    finally:
        _thread.swap = (None, None)


def _take_inputs(seen: SeenCall, function: Any, args: Any, kwargs: Any, argnums: Sequence[int]) -> None:
    """The tensors that a function is given inside the transforms still hold their batches and batch dimensions."""
    tensors = distinct_tensors((args, kwargs))
    plain = [dispatch.unwrap(tensor) for tensor in tensors]
    seen.inputs = [recording.snapshot(tensor) for tensor, _ in plain]
    seen.in_dims = [
        tuple(dims.get(level) for _, dims in plain) for level in sorted({n for _, dims in plain for n in dims})
    ]
    chosen = {id(tensor) for number in argnums for tensor in tensors_in(args[number]) if is_inexact(tensor)}
    seen.wrt = tuple(index for index, tensor in enumerate(tensors) if id(tensor) in chosen)
    autocast = autocast_for(["cpu", *(tensor.device.type for tensor in tensors)])
    if len(seen.in_dims) != sum(level.step is Step.VMAP for level in seen.levels) or not all(
        tensor.numel() for tensor, dims in plain if dims
    ):
        raise NotReplayable("its function was not given a batch with values")
    args, kwargs = substituted((args, kwargs), tensors, seen.inputs)
    seen.original = Call(function, args, kwargs, autocast=autocast)


def _note_error(seen: SeenCall, error: Exception) -> None:
    if seen.error is None:
        places = seen.recorder.places if seen.recorder else Places()
        site = places.site(frames_of(error))
        trail = places.trail(error)._replace(site=site if site.line else seen.site)
        seen.error = replace(noting_fast_path(FailedRun.raised(error, place=trail)), error=None)
    for watcher in _watchers():
        if watcher.last_failure and watcher.last_failure[0] is not seen:
            watcher.last_failure[0].original = None
        watcher.last_failure = (seen, id(error), str(error))
