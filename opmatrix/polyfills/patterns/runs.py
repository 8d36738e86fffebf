"""How a run of the user's function is stopped, and how its writes are undone before the next.

Each open transform call has a `RunFrame`. A rule that cannot go on raises `Stop` at the frame that must run again. That
is a BaseException, so that `except Exception` in the user's code lets it pass. It is also kept until the frame has seen
it, because a bare `except`, TorchScript and torch's argument parser all swallow or replace it.

A first run must cost almost nothing, so only the in-place methods of Tensor, the norms, custom operators and
TorchScript report their writes. The first write to an input saves a copy. So does the first write to a tensor that no
transform wraps, which may be a module's buffer, a temporary, or a constant that the function builds and caches.
Restoring the last kind would destroy it, and nothing tells them apart yet. The next run does: if it writes the same
memory again, that is state. Such a run is discarded, the state is restored, and the function runs once more. Where a
write cannot be undone, the call is refused.
"""

import dis
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

import opmatrix
from opmatrix.internals import dispatch, levels
from opmatrix.internals.tensors import unwrapped, without_torch_function

LARGEST_BACKUP = 64 * 2**20
"""Bytes. A function that writes to a larger tensor from outside is not run twice."""

_LIBRARY_FOLDERS = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, opmatrix))
_MENDABLE = (RuntimeError, TypeError, ValueError, IndexError, AssertionError, AttributeError, torch.jit.Error)


class Refused(RuntimeError):
    """No other way of running the function could give a right value."""


class Stop(BaseException):
    """Ends a run. The frame splits into `groups`, goes to the last resort for a `reason`, or else just runs again."""

    def __init__(self, frame: "RunFrame", groups: list[list[int]] | None = None, reason: str = "") -> None:
        self.frame, self.groups, self.reason = frame, groups, reason
        self.place = users_line(sys._getframe())


def is_library_file(filename: str) -> bool:
    return filename.startswith(_LIBRARY_FOLDERS)


def is_mendable(error: BaseException) -> bool:
    """Whether the transforms may be to blame, so that another way of running the function is worth a try."""
    if isinstance(error, Refused | RecursionError | torch.OutOfMemoryError) or "randomness error mode" in str(error):
        return False
    *_, last = _entries(error)
    code = last.tb_frame.f_code
    if dis.opname[code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return isinstance(error, _MENDABLE)
    if is_library_file(code.co_filename):  # the transforms' own checks of their arguments and results stand
        return isinstance(error, _MENDABLE) and code.co_filename not in levels.TRANSFORM_FILES
    cause = error.__cause__ or error.__context__  # the user's own exception stands, unless it only rewords torch's
    return cause is not None and cause.__traceback__ is not None and is_mendable(cause)


def _entries(error: BaseException) -> Iterable[Any]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def place_of(error: BaseException) -> tuple[str, int]:
    """The innermost line of the user's that led to the error. For one in a backward pass, that calls the transform."""
    places = [(entry.tb_frame.f_code.co_filename, entry.tb_lineno) for entry in _entries(error)]
    return next((place for place in reversed(places) if not is_library_file(place[0])), users_line(sys._getframe()))


def users_line(frame: Any) -> tuple[str, int]:
    """The innermost line on the stack that is neither torch's nor ours."""
    while frame.f_back is not None and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class RandomState:
    """The default generators of the CPU and of some tensors' devices, and any others that a run turns out to use."""

    _advanced: "RandomState | None" = None

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._saved = {torch.default_generator: torch.default_generator.get_state()}
        devices = {tensor.device for tensor in tensors if not tensor.is_cpu and not tensor.is_meta}
        self._devices = {device: _device_state(device) for device in devices}

    def add(self, generator: torch.Generator) -> None:
        if generator not in self._saved:
            self._saved[generator] = generator.get_state()

    def now(self) -> "RandomState":
        state = RandomState(())
        state._saved = {generator: generator.get_state() for generator in self._saved}
        state._devices = {device: _device_state(device) for device in self._devices}
        return state

    def has_changed(self) -> bool:
        now = self.now()
        pairs = zip(
            (*self._saved.values(), *self._devices.values()),
            (*now._saved.values(), *now._devices.values()),
            strict=True,
        )
        with levels.plainly():
            return any(old is not None and not torch.equal(old, new) for old, new in pairs)

    def restore(self) -> None:
        with levels.plainly():
            for generator, state in self._saved.items():
                generator.set_state(state)
            for device, state in self._devices.items():
                if state is not None:
                    torch.get_device_module(device).set_rng_state(state, device)

    def rewind(self) -> None:
        """Restore the state so that another sample draws the same numbers."""
        if self.has_changed():
            self._advanced = self.now()
            self.restore()

    def move_on(self) -> None:
        """If the last sample drew nothing, skip what an earlier one drew. The next call must not draw it again."""
        if self._advanced is not None and not self.has_changed():
            self._advanced.restore()


def _device_state(device: torch.device) -> Any:
    """None for a device without a generator, and during the capture of a CUDA graph, which forbids reading it."""
    module = getattr(torch, device.type, None)
    if not hasattr(module, "get_rng_state") or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return None
    with levels.plainly():
        return torch.get_device_module(device).get_rng_state(device)


@dataclass
class Needs:
    """What earlier runs have shown that a function needs."""

    watched: bool = False
    """Whether it runs under `fresh.WatchMode`."""
    batched_sites: dict[Any, set[int]] = field(default_factory=dict)
    """For a line that makes a tensor, the levels of vmap at which that must be batched."""
    autograd_levels: set[int] = field(default_factory=set)
    """The levels whose function calls autograd itself."""
    unread: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)
    """The memory of buffers that a watched run did not read before their layer updated them."""
    used: bool = False


@dataclass
class _SavedInput:
    tensor: Tensor
    copy: Tensor | None
    with_history: bool


@dataclass
class _SavedState:
    """Memory, or a module's place for a buffer, as it was before the first write. It may be state, or a temporary."""

    restore: Callable[[Any], None]
    written_in_run: int | None
    is_state: bool = False


class _BufferPlace:
    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name, self.old = module, name, getattr(module, name)

    def restore(self) -> None:
        levels.buffers_of(self.module)[self.name] = self.old


class _OpenFrames(threading.local):
    def __init__(self) -> None:
        self.frames: list[RunFrame] = []


thread = _OpenFrames()


class RunFrame:
    """A call that can run its function again. The outermost, the root, holds what all frames inside it share."""

    size: int | None = None
    """The batch size, while this is a vmap that can split."""
    reruns = True
    may_loop = False
    """Whether the last resort is on."""
    in_loop = False
    returns_pullback = False
    sealed = False
    """Whether this is the code of a Function, which runs in a loop of its own rather than split the call round it."""
    run = 0
    repeated = False
    """Whether this run wrote state that an earlier run had left changed."""
    unwatched_run_failed = False
    randoms: tuple[RandomState, ...] = ()
    state: weakref.WeakKeyDictionary[Any, _SavedState] | None = None
    buffer_places: tuple[_BufferPlace, ...] = ()

    pending: Stop | None = None
    needs: Needs
    watcher: Any = None
    notes_reads = False
    """Whether this call runs under the watcher, which then keeps what memory has been read."""
    has_leaves = False
    """Whether the function has called `requires_grad_()`."""

    def __init__(self, arguments: Any) -> None:
        frames = thread.frames
        self.arguments = arguments
        self.level = dispatch.depth() + 1
        self.outer_root = frames[-1].root if frames and self.level > 1 else None
        self._by_storage: dict[Any, list[Tensor]] | None = None

    @property
    def root(self) -> "RunFrame":
        return self.outer_root or self

    def begin(self, arguments: Any) -> None:
        """Start a run on these arguments."""
        self.arguments, self._by_storage = arguments, None
        self.run += 1
        self.inputs = tensors_of(arguments)
        self._versions = [levels.version_of(tensor) for tensor in self.inputs]
        self._saved: dict[int, _SavedInput] = {}

    def inputs_in(self, storage: torch.UntypedStorage) -> list[Tensor]:
        if self._by_storage is None:
            self._by_storage = {}
            for tensor in tensors_of(self.arguments):
                self._by_storage.setdefault(levels.storage_of(tensor), []).append(tensor)
        return self._by_storage.get(storage, [])

    def save_input(self, tensor: Tensor, target: Tensor) -> None:
        if id(tensor) not in self._saved:
            # The copy is differentiable, because a write changes the history of a tensor as well as its values.
            with levels.below(self.level), without_torch_function(), torch.enable_grad():
                copy = tensor.clone() if unwrapped(tensor).nbytes <= LARGEST_BACKUP else None
            self._saved[id(tensor)] = _SavedInput(tensor, copy, not levels.is_differentiated(tensor))
        self._saved[id(tensor)].with_history |= torch.is_grad_enabled() and levels.is_differentiated(target)

    def save_state(self, key: Any, backup: Callable[[], Callable[[Any], None]]) -> None:
        """Note a write. At the first, `backup` gives the function that undoes it, which must not keep `key` alive."""
        if self.state is None:
            self.state = weakref.WeakKeyDictionary()
        saved = self.state.get(key)
        if saved is None:
            self.state[key] = _SavedState(_leave_to_root if self.outer_root else backup(), self.run)
        elif saved.written_in_run in (None, self.run):
            saved.written_in_run = self.run
        else:
            self.repeated = saved.is_state = True

    def written_inputs(self) -> list[Tensor]:
        pairs = zip(self.inputs, self._versions, strict=True)
        return [
            tensor for tensor, version in pairs if id(tensor) in self._saved or levels.version_of(tensor) != version
        ]

    def has_state(self) -> bool:
        return any(saved.is_state for saved in (self.state or {}).values())

    def undo(self, arguments: Any = None) -> None:
        """Restore the inputs, and what is known to be state. After a group's run, go back to these arguments."""
        arguments = self.arguments if arguments is None else arguments
        kept = {id(tensor) for tensor in tensors_of(arguments)}
        for tensor in (tensor for tensor in self.written_inputs() if id(tensor) in kept):
            saved = self._saved.get(id(tensor))
            if saved is None or saved.copy is None or saved.copy.shape != tensor.shape:
                raise cannot_undo("an input")
            with torch.set_grad_enabled(saved.with_history):
                tensor.copy_(saved.copy)
        self.begin(arguments)
        for key, state in list((self.state or {}).items()):
            if state.is_state and state.written_in_run is not None:
                state.restore(key)
                state.written_in_run = None
        self.repeated = False

    def attempt(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function, and raise the `Stop` that it may have swallowed."""
        root = self.outer_root or self
        try:
            result = function(*args, **kwargs)
        except Exception:
            if root.pending is None:
                raise
        if root.pending is not None:
            raise root.pending
        return result

    def takes(self, stop: Stop) -> bool:
        """Whether the stop is meant for this frame. If so, it is no longer pending."""
        if stop.frame is self:
            self.root.pending = None
        return stop.frame is self


def _back_up_memory(storage: torch.UntypedStorage | None, target: Tensor) -> Callable[[Any], None]:
    owner, copy = weakref.ref(levels.base_of(target)), None
    if storage is not None and storage.nbytes() <= LARGEST_BACKUP and type(unwrapped(target)) in (Tensor, nn.Parameter):
        with levels.plainly():
            copy = storage.clone()

    def restore(storage: torch.UntypedStorage) -> None:
        if copy is None or getattr(owner(), "grad_fn", None) is not None:  # bytes do not restore a history
            raise cannot_undo("a tensor that it did not make")
        with levels.plainly():
            storage.copy_(copy)

    return restore


def _leave_to_root(key: Any) -> NoReturn:
    raise RuntimeError("the function writes to a tensor that its samples share")


def cannot_undo(what: str) -> Refused:
    return Refused(
        f"polyfill() must run this function again, and cannot undo its write to {what}. Write with an in-place method "
        f"of a tensor of at most {LARGEST_BACKUP >> 20} MB, or write to a clone."
    )


def tensors_of(value: Any) -> list[Tensor]:
    """The tensors in a pytree. Every transform call asks, so the usual containers take a short cut."""
    found = []
    for item in value.values() if type(value) is dict else value:
        if isinstance(item, Tensor):
            found.append(item)
        elif type(item) in (tuple, list, dict):
            found += tensors_of(item)
        elif item is not None:
            found += [leaf for leaf in levels.pytree.tree_leaves(item) if isinstance(leaf, Tensor)]
    return found


def stop(frame: RunFrame, groups: list[list[int]] | None = None, reason: str = "", place: Any = None) -> NoReturn:
    if groups or reason:
        inside = thread.frames[thread.frames.index(frame) :]
        frame = next((other for other in reversed(inside) if other.sealed), frame)
    root = frame.root
    if root.pending is None:
        root.pending = Stop(frame, groups, reason)
        root.pending.place = place or root.pending.place
    raise root.pending


def note_write(target: Tensor, *, has_happened: bool = False) -> None:
    """Call this before a write that a second run must not repeat. One that has happened already cannot be undone."""
    storage = levels.storage_of(target)
    if storage is None:
        return
    level = levels.level_of(target)
    for frame in reversed(thread.frames):
        inputs = frame.inputs_in(storage)
        if inputs:
            level = levels.level_of(inputs[0])
            for tensor in inputs if frame.reruns and not has_happened else ():
                frame.save_input(tensor, target)
        elif frame.reruns and level < frame.level:  # what is wrapped at this level and is no input was made here
            frame.save_state(storage, partial(_back_up_memory, None if has_happened else storage, target))


def note_new_buffer(module: nn.Module, name: str) -> None:
    """Call this before a module's buffer is replaced, as in `self.mean = 0.9 * self.mean + ...`."""
    for frame in (frame for frame in thread.frames if frame.reruns):
        place = next((place for place in frame.buffer_places if place.module is module and place.name == name), None)
        if place is None:
            place = _BufferPlace(module, name)
            frame.buffer_places += (place,)
        frame.save_state(place, lambda: _BufferPlace.restore)


def was_read(buffer: Tensor) -> bool:
    """Whether an earlier call in this run took the buffer. If nothing has kept track, the function starts over.

    Watching doubles the time of a small model, so a function is watched only once for each buffer.
    """
    storage = levels.storage_of(buffer)
    if not thread.frames or storage is None:
        return False
    root = thread.frames[-1].root
    root.needs.used = True
    if not root.notes_reads and storage not in root.needs.unread:
        if root.written_inputs():  # as by `ReLU(inplace=True)`, which could not be undone
            return False
        root.notes_reads = True
        stop(root)
    if root.watcher is not None and storage in root.watcher.read:
        return True
    root.needs.unread.add(storage)
    return False


def note_generator(generator: torch.Generator | None) -> None:
    """Call this before a draw from a generator that is not the default."""
    for frame in thread.frames if generator is not None else ():
        for state in frame.randoms:
            state.add(generator)  # type: ignore[arg-type]
