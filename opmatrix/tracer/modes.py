"""Seeing a thread's calls: a torch function mode for the API, a dispatch mode for ATen, and the profiler.

torch takes a function mode off the stack while it handles a call, so the calls inside a Python-level function such as
`multi_head_attention_forward` would go unseen. For those, `ApiMode` runs the body under an `_InsideMode`, which counts
the inner calls as made "within" the outer one.

A call belongs to the backward pass if autograd's engine is running a graph task in its thread.
"""

import inspect
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from msgspec import Struct
from torch.overrides import TorchFunctionMode

from opmatrix.engine.naming import NAMESPACES, api_name
from opmatrix.internals import tracing as internals
from opmatrix.internals.tensors import without_torch_function
from opmatrix.internals.tracing import FUNCTION_MODES, Schema, graph_task, kernel_calls
from opmatrix.model.names import is_metadata
from opmatrix.tracer import unseen
from opmatrix.tracer.arguments import FormFinder, api_arguments, aten_arguments
from opmatrix.tracer.database import Callee, Example, Level, Profile, merge_into
from opmatrix.tracer.saving import SECONDS_BETWEEN_SAVES, CallCounter

_MOST_CALLABLES_TO_REMEMBER = 20_000  # a library may pass a new closure with every call
_STARTS_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_BOUND_GETTER = type(vars(type)["__name__"].__get__)
_CALLS_BETWEEN_DRAINS = 1000
_INSIDE_AN_OPERATOR = {("torch.autograd.function", "apply"), (__name__, "inside_torchscript")}
_PLAIN = frozenset({torch.Tensor})
_NO_KEYWORDS: dict[str, Any] = {}
_push_function_mode, _pop_function_mode, _function_modes = FUNCTION_MODES.push, FUNCTION_MODES.pop, FUNCTION_MODES.size
_redispatch = getattr(torch.overrides, "redispatch_function", None)


class _Api(Struct, frozen=True):
    function: Any
    """Kept alive, so that no other object gets the id under which this is stored."""
    name: str
    callees: tuple[Callee, Callee]
    """As counted in the forward pass, and in the backward pass."""
    metadata: bool
    in_python: bool
    """Whether it is written in Python, so that the calls in its body are counted too."""
    starts_backward: bool


class _Operator(Struct, frozen=True):
    operator: Any
    call: Callable[..., Any]
    schema: Schema
    callees: tuple[Callee, Callee]


_apis: dict[int, _Api] = {}
_operators: dict[int, _Operator] = {}


def name_of(function: Any) -> str:
    kind = function if hasattr(function, "__qualname__") else type(function)
    return api_name(function) or f"{getattr(kind, '__module__', None) or 'torch'}.{kind.__qualname__}"


def _callees(level: Level, name: str) -> tuple[Callee, Callee]:
    return Callee(level, name, "forward"), Callee(level, name, "backward")


def _describe(function: Any) -> _Api:
    # Each read of a property brings a new bound getter.
    owner = function.__self__ if type(function) is _BOUND_GETTER else function
    if known := _apis.get(id(owner)):
        return known
    if len(_apis) > _MOST_CALLABLES_TO_REMEMBER:
        _apis.clear()
    name = name_of(function)
    starts_backward = any(function is starter for starter in _STARTS_BACKWARD)
    # Tensor's Python methods wrap one builtin each, or print, copy and pickle.
    in_python = starts_backward or (inspect.isfunction(function) and not internals.is_tensor_method(function))
    api = _apis[id(owner)] = _Api(owner, name, _callees("api", name), is_metadata(name), in_python, starts_backward)
    return api


def _describe_operator(operator: Any) -> _Operator:
    schema = internals.schema_of(operator)
    _operators[id(operator)] = _Operator(
        operator, internals.direct_call(operator), schema, _callees("aten", schema.name)
    )
    return _operators[id(operator)]


class ApiMode(TorchFunctionMode):
    """Counts the API calls that the program makes itself."""

    def __init__(self) -> None:
        self.counters: Sequence[CallCounter] = ()
        self.shapes = False
        self.form_finder: FormFinder | None = None
        self.between_calls: Callable[[], None] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        api = _apis.get(id(func)) or _describe(func)
        arguments = api_arguments(args, kwargs) if self.shapes and not api.metadata else ()
        callee = api.callees[graph_task() >= 0]
        for counter in self.counters:
            counter.add(callee, "", arguments)
        if self.between_calls and not api.metadata:
            self.between_calls()
        finder = None if api.metadata else self.form_finder
        candidate = finder and finder.before_call(api.name, args, kwargs)
        result = _InsideMode(self, api, ()).run(types, args, kwargs) if api.in_python else func(*args, **kwargs)
        if finder and candidate and (example := finder.after_return(candidate)):
            for counter in self.counters:
                counter.add_form(example)
        return result


class _InsideMode(ApiMode):
    """Watches the body of one call of a Python-level function, such as `multi_head_attention_forward`."""

    def __init__(self, top: ApiMode, api: _Api, callers: tuple[_Api, ...]) -> None:
        self.top = top
        self.api = api
        self.callers = (*callers, api)
        self.task = graph_task()
        self.counts: dict[Callee, int] = {}
        self.forms: dict[Example, int] = {}
        self.profiles: dict[Callee, dict[str, Profile]] = {}

    def run(self, types: Any, args: Any, kwargs: Any) -> Any:
        # Redispatching would skip any other function mode or tensor subclass, and so change the program.
        if _redispatch is None or _function_modes() or not _PLAIN.issuperset(types):
            for counter in self.top.counters:
                counter.note(unseen.INSIDE_FUNCTIONS if _redispatch else unseen.INSIDE_FUNCTIONS_ON_OLD_TORCH)
            return self.api.function(*args, **kwargs)
        _push_function_mode(self)
        try:
            return _redispatch(self.api.function, types, args, kwargs)
        finally:
            _pop_function_mode()
            if not self.api.starts_backward:
                self._report()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if graph_task() != self.task:  # a hook, a custom backward or a checkpoint: the program's own code again
            return self.top.__torch_function__(func, types, args, kwargs)
        kwargs = kwargs or {}
        api = _apis.get(id(func)) or _describe(func)
        if not api.metadata:
            callee = api.callees[self.task >= 0]
            self.counts[callee] = self.counts.get(callee, 0) + 1
            if self.top.shapes:
                for argument, profile in api_arguments(args, kwargs):
                    merge_into(self.profiles.setdefault(callee, {}), argument, profile)
        finder = None if api.metadata else self.top.form_finder
        candidate = finder and finder.before_call(api.name, args, kwargs)
        if api.in_python and not any(api is caller for caller in self.callers):
            result = _InsideMode(self.top, api, self.callers).run(types, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if finder and candidate and (example := finder.after_return(candidate)):
            self.forms[example] = self.forms.get(example, 0) + 1
        return result

    def _report(self) -> None:
        """Count the inner calls, but not the one that is the outer call under another name, as in `F.relu`."""
        namespace, _, own_name = self.api.name.rpartition(".")
        is_operator = namespace in NAMESPACES
        if is_operator and sum(self.counts.values()) <= 1:
            return
        own_ending = f".{own_name}" if is_operator else ()
        for counter in self.top.counters:
            for callee, count in self.counts.items():
                if not callee.func.endswith(own_ending):
                    counter.add(callee, self.api.name, self.profiles.get(callee, {}).items(), count)
            for example, count in self.forms.items():
                if not example.func.endswith(own_ending):
                    counter.add_form(example, count)


class _AtenMode:
    """Counts ATen operators. It runs for every one, so it avoids helper calls that would add to the overhead."""

    counters: Sequence[CallCounter] = ()
    shapes = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = _NO_KEYWORDS) -> Any:
        operator = _operators.get(id(func)) or _describe_operator(func)
        call, schema = operator.call, operator.schema
        arguments = aten_arguments(schema, args, kwargs) if self.shapes else ()
        for counter in self.counters:
            counter.add(operator.callees[graph_task() >= 0], "", arguments)
            if schema.higher_order:
                counter.note(unseen.inside_higher_order(schema.name))
        if not _function_modes():
            return call(*args, **kwargs)
        # C++ made this call, in a backward pass or in TorchScript. Passing it on must not look like an API call.
        mode = _pop_function_mode()
        try:
            if isinstance(mode, ApiMode) and not _function_modes():
                return call(*args, **kwargs)
            with without_torch_function():
                return call(*args, **kwargs)
        finally:
            _push_function_mode(mode)


class _ThreadModes(threading.local):
    """A thread's modes. It has one of each kind, however many traces are nested in it."""

    def __init__(self) -> None:
        self.counters: Sequence[CallCounter] = ()
        self.api = ApiMode()
        self.aten = _AtenMode()


_thread_modes = _ThreadModes()


def active_counters() -> list[CallCounter]:
    """The counters of the open traces that this thread's calls go to."""
    return [counter for counter in _thread_modes.counters if counter.is_open]


@contextmanager
def counting_for(counters: Sequence[CallCounter], *, profiled: CallCounter | None = None) -> Iterator[None]:
    """Count this thread's calls for these counters. `profiled` gets its ATen operators from the profiler."""
    for_apis = [counter for counter in counters if counter.plan.level != "aten"]
    # An outer trace's counter that gets its ATen operators from the profiler must not get them from the mode too.
    for_aten = [
        counter
        for counter in counters
        if counter.plan.level != "api"
        and counter is not profiled
        and (counter not in _thread_modes.counters or counter in _thread_modes.aten.counters)
    ]
    with ExitStack() as undo:
        if for_apis and not _thread_modes.api.counters:
            FUNCTION_MODES.push(_thread_modes.api)
            undo.callback(FUNCTION_MODES.remove, _thread_modes.api)
        if for_aten and not _thread_modes.aten.counters:
            _thread_modes.aten = internals.dispatch_mode_class(_AtenMode)()
            internals.dispatch_modes().push(_thread_modes.aten)
            undo.callback(internals.dispatch_modes().remove, _thread_modes.aten)
        undo.callback(_assign, _thread_modes.counters, _thread_modes.api.counters, _thread_modes.aten.counters)
        _assign(counters, for_apis, for_aten)
        yield


@contextmanager
def paused() -> Iterator[None]:
    """Take our modes off this thread's stacks for a while."""
    with ExitStack() as undo:
        undo.enter_context(FUNCTION_MODES.without(lambda mode: isinstance(mode, ApiMode)))
        if _thread_modes.aten.counters:
            undo.enter_context(internals.dispatch_modes().without(lambda mode: isinstance(mode, _AtenMode)))
        undo.callback(_assign, _thread_modes.counters, _thread_modes.api.counters, _thread_modes.aten.counters)
        _assign((), (), ())
        yield


def _assign(counters: Sequence[CallCounter], for_apis: Sequence[CallCounter], for_aten: Sequence[CallCounter]) -> None:
    _thread_modes.counters, _thread_modes.api.counters, _thread_modes.aten.counters = counters, for_apis, for_aten
    _thread_modes.api.shapes = any(counter.plan.shapes for counter in for_apis)
    _thread_modes.aten.shapes = any(counter.plan.shapes for counter in for_aten)
    _thread_modes.api.form_finder = next(filter(None, (counter.form_finder for counter in reversed(for_apis))), None)


@contextmanager
def calling_between_calls(callback: Callable[[], None]) -> Iterator[None]:
    """Run `callback` before each API call that this thread's program makes itself."""
    before, _thread_modes.api.between_calls = _thread_modes.api.between_calls, callback
    try:
        yield
    finally:
        _thread_modes.api.between_calls = before


def run_between_calls() -> None:
    """Run that callback before a call that no mode sees, such as one into TorchScript."""
    if _thread_modes.api.between_calls and FUNCTION_MODES.top() is _thread_modes.api:
        _thread_modes.api.between_calls()


class KernelProfiler:
    """Runs torch's profiler in the thread that enters it, for the level `kernels`.

    The profiler keeps an event for each call until it is stopped. So that memory does not grow, it is drained (stopped,
    counted and started again) every so often, at a moment when no operator is running.
    """

    def __init__(self, counter: CallCounter) -> None:
        self._counter = counter
        self._running = ExitStack()
        self._is_draining = False
        self._owner = os.getpid(), threading.get_ident()
        counter.saver.before_exit = self._drain_if_possible

    def __enter__(self) -> "KernelProfiler":
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._counter.saver.before_exit = lambda: None
        self._running.close()

    def drain(self) -> None:
        """Count what has run so far."""
        self._is_draining = True
        try:
            self._running.close()
            self._start()
        finally:
            self._is_draining = False

    def drain_if_due(self) -> None:
        self._calls += 1
        if self._calls > _CALLS_BETWEEN_DRAINS or time.monotonic() > self._due:
            self._drain_if_possible()

    def _drain_if_possible(self) -> None:
        if self._is_draining or (os.getpid(), threading.get_ident()) != self._owner:
            return
        # An operator that is still running would write its end into the stopped profiler's freed events.
        if graph_task() < 0 and not _is_inside_an_operator():
            self.drain()

    def _start(self) -> None:
        self._calls, self._due = 0, time.monotonic() + SECONDS_BETWEEN_SAVES
        self._running.enter_context(kernel_calls(self._count))

    def _count(self, name: str, backward: bool, within: str) -> None:
        self._counter.add(Callee("aten", name, "backward" if backward else "forward"), within)


def inside_torchscript(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call TorchScript under a frame that `_is_inside_an_operator` finds, since an operator may call back to Python."""
    return call(*args, **kwargs)


def _is_inside_an_operator() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) not in _INSIDE_AN_OPERATOR:
        frame = frame.f_back
    return frame is not None
