"""The two modes that count calls, and the counters that each thread counts for."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from opmatrix.engine.naming import NAMESPACES, api_name
from opmatrix.internals import tracing as internals
from opmatrix.internals.tracing import FUNCTION_MODES, Schema, graph_task
from opmatrix.tracer import unseen
from opmatrix.tracer.arguments import api_arguments, aten_arguments
from opmatrix.tracer.counter import CallCounter
from opmatrix.tracer.database import Callee, Example, Level
from opmatrix.tracer.forms import FormBook
from opmatrix.tracer.metadata import is_metadata
from opmatrix.tracer.profiles import Profile, merge_into

_MOST_CALLABLES_TO_REMEMBER = 20_000  # a library may pass a new closure with every call
_STARTS_BACKWARD = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_BOUND_GETTER = type(vars(type)["__name__"].__get__)
_PLAIN = frozenset({torch.Tensor})
_NO_KEYWORDS: dict[str, Any] = {}
_push_function_mode, _pop_function_mode, _function_modes, _ = FUNCTION_MODES
_redispatch = getattr(torch.overrides, "redispatch_function", None)


class _Api(NamedTuple):
    function: Any
    """Held so that its id stays its own."""
    name: str
    callees: tuple[Callee, Callee]
    metadata: bool
    in_python: bool
    """Its body makes calls of its own, which a mode does not see unless it asks to."""
    starts_backward: bool


class _Operator(NamedTuple):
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
    def __init__(self) -> None:
        self.counters: Sequence[CallCounter] = ()
        self.shapes = False
        self.book: FormBook | None = None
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
        book = None if api.metadata else self.book
        sighting = book and book.look(api.name, args, kwargs)
        result = _InsideMode(self, api, ()).run(types, args, kwargs) if api.in_python else func(*args, **kwargs)
        if book and sighting and (example := book.keep(sighting)):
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
        # Stepping in skips whoever else would have been asked about this call, which would change the program.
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
        book = None if api.metadata else self.top.book
        sighting = book and book.look(api.name, args, kwargs)
        if api.in_python and not any(api is caller for caller in self.callers):
            result = _InsideMode(self.top, api, self.callers).run(types, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if book and sighting and (example := book.keep(sighting)):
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
    """This runs for every kernel, with the processor's caches cold, so each call and frame in it shows."""

    counters: Sequence[CallCounter] = ()
    shapes = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = _NO_KEYWORDS) -> Any:
        _, call, schema, callees = _operators.get(id(func)) or _describe_operator(func)
        arguments = aten_arguments(schema, args, kwargs) if self.shapes else ()
        for counter in self.counters:
            counter.add(callees[graph_task() >= 0], "", arguments)
            if schema.higher_order:
                counter.note(unseen.inside_higher_order(schema.name))
        if not _function_modes():
            return call(*args, **kwargs)
        # C++ made this call, in a backward pass or in TorchScript. Passing it on must not look like an API call.
        mode = _pop_function_mode()
        try:
            if isinstance(mode, ApiMode) and not _function_modes():
                return call(*args, **kwargs)
            with internals.without_torch_function():
                return call(*args, **kwargs)
        finally:
            _push_function_mode(mode)


class _Watch(threading.local):
    """A thread has one mode of each kind, however many traces are nested in it."""

    def __init__(self) -> None:
        self.counters: Sequence[CallCounter] = ()
        self.api = ApiMode()
        self.aten = _AtenMode()


_watch = _Watch()


def watched_by() -> list[CallCounter]:
    return [counter for counter in _watch.counters if counter.is_open]


@contextmanager
def watching(counters: Sequence[CallCounter], *, profiled: CallCounter | None = None) -> Iterator[None]:
    """Count this thread's calls for these counters. `profiled` gets its ATen operators from the profiler."""
    for_apis = [counter for counter in counters if counter.plan.level != "aten"]
    # A counter that this thread has already is left as it is, profiled or not.
    for_aten = [
        counter
        for counter in counters
        if counter.plan.level != "api"
        and counter is not profiled
        and (counter not in _watch.counters or counter in _watch.aten.counters)
    ]
    with ExitStack() as undo:
        if for_apis and not _watch.api.counters:
            FUNCTION_MODES.push(_watch.api)
            undo.callback(FUNCTION_MODES.remove, _watch.api)
        if for_aten and not _watch.aten.counters:
            _watch.aten = internals.dispatch_mode_class(_AtenMode)()
            internals.dispatch_modes().push(_watch.aten)
            undo.callback(internals.dispatch_modes().remove, _watch.aten)
        undo.callback(_assign, _watch.counters, _watch.api.counters, _watch.aten.counters)
        _assign(counters, for_apis, for_aten)
        yield


@contextmanager
def paused() -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(FUNCTION_MODES.without(lambda mode: isinstance(mode, ApiMode)))
        if _watch.aten.counters:
            undo.enter_context(internals.dispatch_modes().without(lambda mode: isinstance(mode, _AtenMode)))
        undo.callback(_assign, _watch.counters, _watch.api.counters, _watch.aten.counters)
        _assign((), (), ())
        yield


def _assign(counters: Sequence[CallCounter], for_apis: Sequence[CallCounter], for_aten: Sequence[CallCounter]) -> None:
    _watch.counters, _watch.api.counters, _watch.aten.counters = counters, for_apis, for_aten
    _watch.api.shapes = any(counter.plan.shapes for counter in for_apis)
    _watch.aten.shapes = any(counter.plan.shapes for counter in for_aten)
    _watch.api.book = next((counter.book for counter in reversed(for_apis) if counter.book), None)


@contextmanager
def calling_between_calls(callback: Callable[[], None]) -> Iterator[None]:
    """Run `callback` before each API call that this thread's program makes itself."""
    before, _watch.api.between_calls = _watch.api.between_calls, callback
    try:
        yield
    finally:
        _watch.api.between_calls = before


def run_between_calls() -> None:
    """For a call that no mode sees."""
    if _watch.api.between_calls and FUNCTION_MODES.top() is _watch.api:
        _watch.api.between_calls()
