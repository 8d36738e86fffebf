"""The two modes that count calls, and the recordings that each thread counts for."""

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
from opmatrix.tracer.database import Level, Site
from opmatrix.tracer.metadata import is_metadata
from opmatrix.tracer.profiles import Profile, merge_into
from opmatrix.tracer.recording import Recording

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
    sites: tuple[Site, Site]
    metadata: bool
    in_python: bool
    """Its body makes calls of its own, which a mode does not see unless it asks to."""
    starts_backward: bool


class _Operator(NamedTuple):
    operator: Any
    call: Callable[..., Any]
    schema: Schema
    sites: tuple[Site, Site]


_apis: dict[int, _Api] = {}
_operators: dict[int, _Operator] = {}


def name_of(function: Any) -> str:
    kind = function if hasattr(function, "__qualname__") else type(function)
    return api_name(function) or f"{getattr(kind, '__module__', None) or 'torch'}.{kind.__qualname__}"


def _sites(level: Level, name: str) -> tuple[Site, Site]:
    return Site(level, name, "forward"), Site(level, name, "backward")


def _describe(function: Any) -> _Api:
    # Each read of a property brings a new bound getter.
    owner = function.__self__ if type(function) is _BOUND_GETTER else function
    if known := _apis.get(id(owner)):
        return known
    if len(_apis) > _MOST_CALLABLES_TO_REMEMBER:
        _apis.clear()
    name = name_of(function)
    starts_backward = any(function is each for each in _STARTS_BACKWARD)
    # Tensor's Python methods wrap one builtin each, or print, copy and pickle.
    in_python = starts_backward or (inspect.isfunction(function) and not internals.is_tensor_method(function))
    api = _apis[id(owner)] = _Api(owner, name, _sites("api", name), is_metadata(name), in_python, starts_backward)
    return api


def _describe_operator(operator: Any) -> _Operator:
    schema = internals.schema_of(operator)
    _operators[id(operator)] = _Operator(operator, internals.direct_call(operator), schema, _sites("aten", schema.name))
    return _operators[id(operator)]


class ApiMode(TorchFunctionMode):
    def __init__(self) -> None:
        self.recordings: Sequence[Recording] = ()
        self.shapes = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        api = _apis.get(id(func)) or _describe(func)
        arguments = api_arguments(args, kwargs) if self.shapes and not api.metadata else ()
        site = api.sites[graph_task() >= 0]
        for recording in self.recordings:
            recording.add(site, "", arguments)
        if api.in_python:
            return _InsideMode(self, api, ()).run(types, args, kwargs)
        return func(*args, **kwargs)


class _InsideMode(ApiMode):
    """Watches the body of one call of a Python-level function, such as `multi_head_attention_forward`."""

    def __init__(self, top: ApiMode, api: _Api, callers: tuple[_Api, ...]) -> None:
        self.top = top
        self.api = api
        self.callers = (*callers, api)
        self.task = graph_task()
        self.counts: dict[Site, int] = {}
        self.profiles: dict[Site, dict[str, Profile]] = {}

    def run(self, types: Any, args: Any, kwargs: Any) -> Any:
        # Stepping in skips whoever else would have been asked about this call, which would change the program.
        if _redispatch is None or _function_modes() or not _PLAIN.issuperset(types):
            for recording in self.top.recordings:
                recording.note(unseen.INSIDE_FUNCTIONS if _redispatch else unseen.INSIDE_FUNCTIONS_ON_OLD_TORCH)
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
            site = api.sites[self.task >= 0]
            self.counts[site] = self.counts.get(site, 0) + 1
            if self.top.shapes:
                for argument, profile in api_arguments(args, kwargs):
                    merge_into(self.profiles.setdefault(site, {}), argument, profile)
        if api.in_python and not any(api is caller for caller in self.callers):
            return _InsideMode(self.top, api, self.callers).run(types, args, kwargs)
        return func(*args, **kwargs)

    def _report(self) -> None:
        """Count the inner calls, but not the one that is the outer call under another name, as in `F.relu`."""
        namespace, _, own_name = self.api.name.rpartition(".")
        is_operator = namespace in NAMESPACES
        if is_operator and sum(self.counts.values()) <= 1:
            return
        for site, count in self.counts.items():
            if not (is_operator and site.func.endswith(f".{own_name}")):
                for recording in self.top.recordings:
                    recording.add(site, self.api.name, self.profiles.get(site, {}).items(), count)


class _AtenMode:
    """This runs for every kernel, with the processor's caches cold, so each call and frame in it shows."""

    recordings: Sequence[Recording] = ()
    shapes = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = _NO_KEYWORDS) -> Any:
        _, call, schema, sites = _operators.get(id(func)) or _describe_operator(func)
        arguments = aten_arguments(schema, args, kwargs) if self.shapes else ()
        for recording in self.recordings:
            recording.add(sites[graph_task() >= 0], "", arguments)
            if schema.higher_order:
                recording.note(unseen.inside_higher_order(schema.name))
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
        self.recordings: Sequence[Recording] = ()
        self.api = ApiMode()
        self.aten = _AtenMode()


_watch = _Watch()


def watched_by() -> list[Recording]:
    return [recording for recording in _watch.recordings if recording.is_open]


@contextmanager
def watching(recordings: Sequence[Recording], *, profiled: Recording | None = None) -> Iterator[None]:
    """Count this thread's calls for these recordings. `profiled` gets its ATen operators from the profiler."""
    for_apis = [each for each in recordings if each.plan.level != "aten"]
    # A recording that this thread has already is left as it is, profiled or not.
    for_aten = [
        each
        for each in recordings
        if each.plan.level != "api"
        and each is not profiled
        and (each not in _watch.recordings or each in _watch.aten.recordings)
    ]
    with ExitStack() as undo:
        if for_apis and not _watch.api.recordings:
            FUNCTION_MODES.push(_watch.api)
            undo.callback(FUNCTION_MODES.remove, _watch.api)
        if for_aten and not _watch.aten.recordings:
            _watch.aten = internals.dispatch_mode_class(_AtenMode)()
            internals.dispatch_modes().push(_watch.aten)
            undo.callback(internals.dispatch_modes().remove, _watch.aten)
        undo.callback(_assign, _watch.recordings, _watch.api.recordings, _watch.aten.recordings)
        _assign(recordings, for_apis, for_aten)
        yield


@contextmanager
def paused() -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(FUNCTION_MODES.without(lambda mode: isinstance(mode, ApiMode)))
        if _watch.aten.recordings:
            undo.enter_context(internals.dispatch_modes().without(lambda mode: isinstance(mode, _AtenMode)))
        undo.callback(_assign, _watch.recordings, _watch.api.recordings, _watch.aten.recordings)
        _assign((), (), ())
        yield


def _assign(recordings: Sequence[Recording], for_apis: Sequence[Recording], for_aten: Sequence[Recording]) -> None:
    _watch.recordings, _watch.api.recordings, _watch.aten.recordings = recordings, for_apis, for_aten
    _watch.api.shapes = any(each.plan.shapes for each in for_apis)
    _watch.aten.shapes = any(each.plan.shapes for each in for_aten)
