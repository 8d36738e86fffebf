"""Recording one run of a function as a straight-line program of torch calls, and replaying that program.

`diagnose` must not run a program's function again, because the function may read a file or step an optimizer. So the
program's own call runs under a TorchFunctionMode, which writes down each torch call. Every tensor gets a numbered slot.
A step holds the torch function, its other arguments, the slots that it reads and writes, and its line. A tensor that no
step made, such as a weight or the next batch of a loader, is a constant, and is copied when it is first used. Python's
control flow is not recorded, only the path that it took.

The mode sits above the transforms, so the steps are those of one sample. A replay is therefore an ordinary function
that the judge can run as often as it likes, in a loop, at nearby points and under any transform.

Some steps take a function: a transform inside the recorded one, a hook, or a method of an `autograd.Function`. That
function gets a recording of its own, in the same slots, and the step is replayed with that in its place.

The program must not notice any of this. Its warnings name the same lines as before, attention layers keep their fast
path, and no mode or tracer sees the copies being made. Whatever cannot be recorded makes the recorder give up, with a
reason, and the program goes on.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice
from traceback import walk_stack
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opmatrix.checker import callbacks
from opmatrix.checker.callbacks import NotReplayable
from opmatrix.checker.calls import autocast_for, is_metadata
from opmatrix.checker.places import Places, Site, call_as_if_at, call_from, operator_name
from opmatrix.checker.state import read_switches, using_switches
from opmatrix.engine.call import Call
from opmatrix.engine.custom_gradients import call_name
from opmatrix.internals import entries
from opmatrix.internals.instruments import depends_on_a_transform
from opmatrix.internals.lookup import patched
from opmatrix.internals.tensors import distinct_tensors, substituted, tensors_in, unwrapped, without_torch_function
from opmatrix.internals.tracing import FUNCTION_MODES, script_callables, unobserved
from opmatrix.model.messages import brief

_OUTER_FRAMES = 3
"""How far up the stack a warning of torch's Python functions may look for the line to name."""


class _Step(NamedTuple):
    call: Call
    """With placeholders for its tensors, so that the recording keeps no activation alive."""
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    site: Site
    grad_enabled: bool | None
    """None where the function left this as it found it."""
    switches: dict[str, Any]
    """Those that the function had changed."""

    def run(self, values: dict[int, Tensor]) -> Any:
        call: Callable[..., Any] = self.call
        if self.grad_enabled is not None:
            call = (torch.enable_grad() if self.grad_enabled else torch.no_grad())(call)
        if self.switches:
            call = using_switches(self.switches)(call)
        result = call_as_if_at(self.site, call, [values[slot] for slot in self.reads])
        if self.writes:
            values.update(zip(self.writes, tensors_in(result), strict=True))
        return result


class RecordedRun:
    """One run of one function. Calling it replays the run on other tensors."""

    def __init__(self, values: dict[int, Tensor], tensors_of: Callable[[Any], list[Tensor]] = tensors_in) -> None:
        self.tensors_of = tensors_of
        self.inputs: tuple[int, ...] = ()
        self.steps: list[_Step] = []
        self.output: _Step | None = None
        """Builds what the function returned. None until it has."""
        self.last_reads: dict[int, _Step | None] = {}
        """The step after which a slot can be freed."""
        self.grad_enabled, self.is_method = True, False
        self.transforms: list[str] = []
        """The longest nest of transforms that the function applies itself, outermost first."""
        self._values = values

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.output is None:
            raise RuntimeError("the program never ran this function, so there is no recording of it")
        self._values.update(zip(self.inputs, self.tensors_of((args, kwargs)), strict=True))
        for step in self.steps:
            step.run(self._values)
            for slot in step.reads:
                if self.last_reads.get(slot) is step:
                    del self._values[slot]
        return self.output.run(self._values)


class Recorder:
    """Makes the recording of one `torch.func` call."""

    def __init__(self, places: Places) -> None:
        self.places = places
        self._values: dict[int, Tensor] = {}
        self.main = RecordedRun(self._values, distinct_tensors)
        self.constants: dict[int, Any] = {}
        """Copies of tensors by their slots, and copies of random generators."""
        self.gave_up = ""
        """Why the recording cannot be replayed, as a clause."""
        self.failing_operator: str | None = None
        self.has_transforms = self.has_callbacks = False
        self.may_have_gaps = False
        """Whether a method of an `autograd.Function` may have done part of its work outside torch, as in NumPy."""
        self.left_in_modules: list[tuple[Site, list[str]]] = []
        """Each `functional_call` that did not put a module's own tensors back, with their names."""
        self._slots: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._numbers = count()
        self._switches = read_switches()

    def replay(self, *tensors: Tensor) -> Any:
        self._values.clear()
        self._values.update(self.constants)
        return self.main(*tensors)

    @contextlib.contextmanager
    def bookkeeping(self) -> Iterator[None]:
        """The recorder's own work, which no mode sees and whose errors never reach the program."""
        try:
            with without_torch_function():
                yield
        except (Exception, NotReplayable) as error:
            self.give_up(str(error) if isinstance(error, NotReplayable) else brief(error))

    def give_up(self, why: str) -> None:
        self.gave_up = self.gave_up or why

    def watching(self, function: Callable[..., Any], recording: RecordedRun) -> Callable[..., Any]:
        """`function`, recorded until one of its runs returns. `vmap` runs it again for each further chunk."""

        @functools.wraps(function, updated=())
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if recording.output or self.gave_up:
                return call_from(sys._getframe(1), 1, function, args, kwargs)
            with self.bookkeeping():
                given = recording.tensors_of((args, kwargs))
                shadowed = {id(tensor): self._slots[id(tensor)] for tensor in given if id(tensor) in self._slots}
                recording.inputs, recording.steps = self._new_slots(given), []
                recording.grad_enabled = torch.is_grad_enabled()
            with _Mode(self, recording):
                result = call_from(sys._getframe(1), 1, function, args, kwargs)
            with self.bookkeeping():
                recording.output = self.step(recording, lambda value: value, (result,), {}, keep=True)
                self._slots.update(shadowed)
            return result

        return recorded

    def _new_slots(self, tensors: Sequence[Tensor]) -> tuple[int, ...]:
        slots = tuple(islice(self._numbers, len(tensors)))
        self._slots.update(
            (id(tensor), (weakref.ref(tensor), slot)) for tensor, slot in zip(tensors, slots, strict=True)
        )
        return slots

    def _known_slot(self, tensor: Tensor) -> int | None:
        reference, slot = self._slots.get(id(tensor), (None, None))
        return slot if reference and reference() is tensor else None

    def _slot(self, tensor: Tensor) -> int:
        if (slot := self._known_slot(tensor)) is not None:
            return slot
        if depends_on_a_transform(tensor):
            line = self.places.site(walk_stack(sys._getframe())).line
            raise NotReplayable(f"a tensor at {line} comes from code that cannot be recorded, such as an extension")
        (slot,) = self._new_slots([tensor])
        self.constants[slot] = snapshot(unwrapped(tensor), unwrapped(tensor).requires_grad)
        return slot

    def _detached_from_program(self, value: Any) -> Any:
        """An argument as it is now, since the program may change a list, an array or a generator later."""
        if type(value) in (tuple, list):
            return type(value)(map(self._detached_from_program, value))
        if type(value) is dict:
            return {key: self._detached_from_program(part) for key, part in value.items()}
        if isinstance(value, torch.Generator):
            value = self.constants[next(self._numbers)] = value.clone_state()
        return value.copy() if isinstance(value, numpy.ndarray) else value

    def step(self, recording: RecordedRun, function: Any, args: Any, kwargs: Any, keep: bool = False) -> _Step:
        """A call that is about to run. With `keep`, no later step frees the slots that it reads."""
        tensors = distinct_tensors((args, kwargs))
        self.may_have_gaps |= recording.is_method and None in map(self._known_slot, tensors)
        reads = tuple(map(self._slot, tensors))
        placeholders = list(map(_placeholder, range(len(tensors))))
        args, kwargs = self._detached_from_program(substituted((tuple(args), kwargs), tensors, placeholders))
        autocast = autocast_for(["cpu", *(tensor.device.type for tensor in tensors)])
        grad_enabled = None if torch.is_grad_enabled() == recording.grad_enabled else torch.is_grad_enabled()
        switches = dict(read_switches().items() - self._switches.items())
        if keep or recording is not self.main:
            self.main.last_reads.update(dict.fromkeys(reads))
        site = self.places.site(walk_stack(sys._getframe()))
        return _Step(Call(function, args, kwargs, autocast=autocast), reads, (), site, grad_enabled, switches)

    def add(self, recording: RecordedRun, step: _Step, result: Any) -> None:
        """A call that has run."""
        step = step._replace(writes=self._new_slots(tensors_in(result)))
        recording.steps.append(step)
        last_reads = self.main.last_reads
        last_reads.update((slot, step) for slot in step.reads if last_reads.get(slot, step) is not None)

    def replayable(self, function: Any, args: Any) -> tuple[Any, Any, Any]:
        """What a replay calls and with which arguments, and the arguments for the program's own call."""
        name = call_name(function)
        if entries.is_custom_function_call(function):
            if not callbacks.function_if_self_contained(args[0], args[1:]):
                watched, twin = callbacks.recorded_function(
                    args[0], functools.partial(self._callback, is_method=True), self.give_up
                )
                return functools.partial(callbacks.apply_function, twin), args[1:], (watched, *args[1:])
            return functools.partial(callbacks.apply_function, args[0]), args[1:], args
        if name == "register_hook":
            watched, hook = self._callback(args[1])
            return callbacks.register_hook, (args[0], hook), (args[0], watched)
        if name in ("backward", "register_post_accumulate_grad_hook"):
            raise NotReplayable(f"it calls {name}(), which changes the program's gradients")
        if function is torch.autograd.grad and any(self._is_constant(tensor) for tensor in tensors_in(args[1])):
            if not all(self._is_constant(tensor) for tensor in tensors_in(args[0])):
                raise NotReplayable("it differentiates by a tensor from outside the transform")
            # A copy would be no part of the graph, so the pullback runs on the program's own. It writes no gradient.
            return functools.partial(callbacks.pull_back, *args[:2]), args[2:], args
        if getattr(function, "__module__", "") and function.__module__.startswith(("torch._ops", "torch.ops")):
            return callbacks.custom_operator(function, args), args, args
        return function, args, args

    def _callback(self, function: Any, is_method: bool = False) -> tuple[Any, RecordedRun]:
        self.has_callbacks, recording = True, RecordedRun(self._values)
        recording.is_method = is_method
        return self.watching(function, recording), recording

    def _is_constant(self, tensor: Tensor) -> bool:
        slot = self._known_slot(tensor)
        return slot is None or slot in self.constants

    def nested(self) -> RecordedRun:
        self.has_transforms = True
        return RecordedRun(self._values)

    def finish(self) -> None:
        """Let go of the program's modules and tensors."""
        self.places, self._slots = Places(), {}


def snapshot(tensor: Tensor, requires_grad: bool = False) -> Tensor:
    """A copy of a plain tensor, made where no mode, transform or profiler sees it."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise NotReplayable(f"it uses a {type(tensor).__name__}, which runs code of its own for each operator")
    with torch.inference_mode(False), without_torch_function(), unobserved():
        copy = tensor.detach().clone()
        copy.requires_grad = requires_grad  # a transform refuses the method
        return copy


@functools.cache
def _placeholder(position: int) -> Tensor:
    with unobserved():
        return torch.empty(0)


class _Mode(TorchFunctionMode):
    """Writes the torch calls of this thread into one recording."""

    def __init__(self, recorder: Recorder, recording: RecordedRun) -> None:
        super().__init__()
        self.recorder = recorder
        self.recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or is_metadata(func):
            return func(*args, **kwargs)
        caller, depth, recorder, step = sys._getframe(1), 1, self.recorder, None
        if caller.f_code is torch.overrides.handle_torch_function.__code__:
            caller, depth = sys._getframe(3), _OUTER_FRAMES  # past the function, which is about to start again
        if not recorder.gave_up and call_name(func) != "__deepcopy__":
            with recorder.bookkeeping():
                replayed, replayed_args, args = recorder.replayable(func, args)
                step = recorder.step(self.recording, replayed, replayed_args, kwargs)
        try:
            result = call_from(caller, depth, func, args, kwargs)
        except Exception:
            is_custom = entries.is_custom_function_call(func)
            recorder.failing_operator = f"{args[0].__name__}.apply" if is_custom else operator_name(func)
            raise
        with recorder.bookkeeping():
            # A call that only hands a value to Python has done its work by choosing the path.
            if step and (tensors_in(result) or (step.reads and (result is None or call_name(func) == "register_hook"))):
                recorder.add(self.recording, step, result)
            if self.recording.is_method and (not tensors_in(result) or "empty" in call_name(func)):
                recorder.may_have_gaps |= call_name(func) not in ("__bool__", "__setitem__", "__repr__", "__format__")
        return result


def is_recording() -> bool:
    return _innermost_mode() is not None


def _innermost_mode() -> _Mode | None:
    modes = (FUNCTION_MODES.at(index) for index in reversed(range(FUNCTION_MODES.size())))
    return next((mode for mode in modes if isinstance(mode, _Mode)), None)


def _not_recording() -> contextlib.AbstractContextManager[None]:
    return FUNCTION_MODES.without(lambda mode: isinstance(mode, _Mode))


def record_transform(path: str, helper: Any, args: Any, kwargs: Any, names: list[str] | None) -> Any:
    """Run a transform inside a recorded function as one step. `names` is its part in the composition that is shown."""
    mode = _innermost_mode()
    assert mode
    recorder, inner, step = mode.recorder, mode.recorder.nested(), None
    with _not_recording():
        with recorder.bookkeeping():
            step = recorder.step(mode.recording, entries.call_helper, (path, inner, *args[1:]), kwargs)
        try:
            result = helper(recorder.watching(args[0], inner), *args[1:], **kwargs)
        finally:
            if names is not None:
                mode.recording.transforms = max(mode.recording.transforms, names + inner.transforms, key=len)
        with recorder.bookkeeping():
            assert step
            recorder.add(mode.recording, step, result)
    return result


@contextlib.contextmanager
def recording_patches() -> Iterator[None]:
    """What a mode cannot see or must not change. Each patch leaves threads that do not record alone."""

    def has_torch_function(original: Any) -> Any:
        def without_the_recorder(tensors: Any) -> bool:
            # Attention layers leave their fast path if they see a mode. An operator asks in order to call the mode.
            with contextlib.nullcontext() if entries.is_operator_frame(sys._getframe(1)) else _not_recording():
                return bool(original(tensors))

        return without_the_recorder

    with contextlib.ExitStack() as stack:
        stack.enter_context(entries.wrapping("torch.overrides.has_torch_function", has_torch_function))
        stack.enter_context(entries.wrapping(entries.FUNCTIONAL_CALL, _noting_leftovers))
        for owner, name, replayed_as in (
            *((kind, "__call__", callbacks.script_copy) for kind in script_callables()),
            # These two are seen here, before the polyfill can turn them into calls of its own.
            (torch.autograd.Function, "apply", callbacks.function_if_self_contained),
            (entries.custom_operator_class(), "__call__", callbacks.custom_operator),
        ):
            stack.enter_context(patched(owner, name, _as_one_step(vars(owner)[name], name, replayed_as)))
        yield


def _as_one_step(method: Any, name: str, replayed_as: Callable[[Any, Any], Any]) -> Any:
    """A method whose call is one step. `replayed_as(owner, args)` gives the function for it, or None to look inside."""

    def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = method.__get__(None, owner) if name == "apply" else method.__get__(owner, type(owner))
        mode, step = _innermost_mode(), None
        if mode and not mode.recorder.gave_up:
            with _not_recording(), mode.recorder.bookkeeping():
                replayed = replayed_as(owner, args)
                step = replayed and mode.recorder.step(mode.recording, replayed, args, kwargs)
        if not (mode and step):
            return bound(*args, **kwargs)
        mode.recorder.failing_operator = f"{owner.__name__}.apply" if name == "apply" else None
        with _not_recording():
            result = bound(*args, **kwargs)
        with mode.recorder.bookkeeping():
            mode.recorder.failing_operator = None
            mode.recorder.add(mode.recording, step, result)
        return result

    return classmethod(call) if name == "apply" else call


def _noting_leftovers(original: Any) -> Any:
    def functional_call(module: torch.nn.Module, tensors: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        if (mode := _innermost_mode()) is None or not isinstance(module, torch.nn.Module):
            return original(module, tensors, *args, **kwargs)
        foreign = set(map(id, tensors.values())) - set(map(id, chain(module.parameters(), module.buffers())))
        result = original(module, tensors, *args, **kwargs)
        if left := [
            name for name, held in chain(module.named_parameters(), module.named_buffers()) if id(held) in foreign
        ]:
            mode.recorder.left_in_modules.append((mode.recorder.places.site(walk_stack(sys._getframe())), left))
        return result

    return functional_call
