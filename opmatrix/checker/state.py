"""Running a user's model many times, each time from the same state, and leaving it as it was.

Python state is never restored, because no list of its kinds would be complete. Instead, each run gives every module a
fresh deep copy of its attributes, and the originals, which no run has seen, go back at the end. The module objects
themselves stay, since closures and hooks refer to them. Tensors are too large to copy for each run, so their values are
saved once and written back where they have changed. The same is done for random generators and torch's switches.
"""

import contextlib
import copy
import functools
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import nn

from opmatrix.internals.instruments import is_transform_wrapper, set_backend_flag
from opmatrix.internals.tensors import attributes, write_count

_SEARCH_DEPTH = 6
_SEARCH_WIDTH = 10_000
_ALWAYS_COMPARED = 10_000
"""Elements. Comparing larger tensors before every run would take longer than the runs."""
_ATOMS = (int, float, str, bytes, type, type(None))
_MODULE_FIELDS = frozenset(vars(nn.Module()))

_Accessors = tuple[Callable[[], Any], Callable[[Any], Any]]


def _backend_flag(backend: Any, name: str) -> _Accessors:
    return functools.partial(getattr, backend, name), functools.partial(set_backend_flag, backend, name)


_SWITCHES: dict[str, _Accessors] = {
    "mkldnn": _backend_flag(torch.backends.mkldnn, "enabled"),
    **{
        f"cudnn_{name}": _backend_flag(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")
    },
    "fast_path": (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    **{
        name: (getattr(torch.backends.cuda, f"{name}_enabled"), getattr(torch.backends.cuda, f"enable_{name}"))
        for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
    },
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
}


def read_switches() -> dict[str, Any]:
    """torch's process-wide settings that choose a kernel or a dtype."""
    return {name: read() for name, (read, _) in _SWITCHES.items()}


def set_switches(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        read, write = _SWITCHES[name]
        if read() != value:
            write(value)


@contextlib.contextmanager
def using_switches(values: Mapping[str, Any]) -> Iterator[None]:
    before = read_switches()
    try:
        set_switches(values)
        yield
    finally:
        set_switches(before)


def reachable(start: Any) -> Iterator[tuple[str, Any]]:
    """The objects that `start` holds or closes over, nearest first, with the names that the user's code has for them.

    The search stops at modules and tensors.
    """
    seen: dict[int, Any] = {}
    level = [("", start)]
    for _ in range(_SEARCH_DEPTH):
        below: list[tuple[str, Any]] = []
        for name, value in level[:_SEARCH_WIDTH]:
            if id(value) not in seen and not isinstance(value, _ATOMS):
                seen[id(value)] = value
                yield name, value
                below.extend(_held_by(name, value))
        level = below


def variables_of(function: FunctionType) -> dict[str, Any]:
    """The values in a function's closure, and the globals that it names."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    names = (name for code in nested_code(function.__code__) for name in code.co_names if name not in found)
    return found | {name: function.__globals__[name] for name in names if name in function.__globals__}


def nested_code(code: CodeType) -> list[CodeType]:
    """`code`, and that of the functions and comprehensions that it defines."""
    return [code, *(inner for part in code.co_consts if isinstance(part, CodeType) for inner in nested_code(part))]


def _held_by(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, nn.Module | torch.Tensor) or _package_of(type(value)) == "opmatrix":
        return
    if isinstance(value, FunctionType):
        if _package_of(value) != "torch" or value.__closure__:
            yield from variables_of(value).items()
            yield from ((name, held) for held in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()))
    elif isinstance(value, MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((name, held) for held in (value.func, *value.args))
        yield from value.keywords.items()
    elif isinstance(value, dict):
        yield from ((key if isinstance(key, str) else name, held) for key, held in list(value.items()))
    elif kind := next((kind for kind in (list, tuple, set, deque) if isinstance(value, kind)), None):
        items = list(islice(kind.__iter__(value), _SEARCH_WIDTH))  # a subclass may refuse `len`, or do work to iterate
        yield from ((f"{name}[{index}]" if name else "", held) for index, held in enumerate(items))
    else:
        yield from list((getattr(value, "__dict__", {}) if callable(value) else attributes(value)).items())


def _package_of(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def _keeps_its_identity(value: Any) -> bool:
    """Whether a copy could not stand in for it: a sentinel, the owner of a resource, or a part of torch's machinery."""
    kind = type(value)
    if kind is object or hasattr(kind, "__del__") or isinstance(value, torch.Tensor | nn.Module | ModuleType):
        return True
    is_data = kind.__module__.startswith(("torch.optim", "torch.distributions"))
    return _package_of(kind) in ("torch", "opmatrix") and not is_data


@dataclass
class _SavedTensor:
    tensor: torch.Tensor
    alias: torch.Tensor
    """Its memory and layout. Writing through this does not disturb a graph that the user still holds."""
    values: torch.Tensor
    requires_grad: bool
    grad: torch.Tensor | None
    writes: int
    always_compared: bool
    """Whether its values are compared before every run. Writes through `.data` leave no other trace."""

    def restore(self, thorough: bool) -> None:
        tensor, alias = self.tensor, self.alias
        if _layout(tensor) != _layout(alias):
            tensor.data = alias
        compared = thorough or self.always_compared or _write_count(tensor) != self.writes
        if compared and alias.layout == torch.strided and not alias.is_meta and not torch.equal(alias, self.values):
            self.always_compared = True
            with torch.inference_mode(alias.is_inference()):
                # An expanded tensor refuses `copy_`, since its elements share memory.
                once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in alias.stride())
                alias[once].copy_(self.values[once])
        if tensor.is_leaf:
            if tensor.requires_grad != self.requires_grad:
                tensor.requires_grad_(self.requires_grad)
            if tensor.grad is not self.grad:
                tensor.grad = self.grad
        elif not self.requires_grad:
            tensor.detach_()  # an in-place operation tied it to a graph


def _write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else write_count(tensor)


def _layout(tensor: torch.Tensor) -> object:
    return tensor.layout == torch.strided and (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)


def _generator_accessors(value: Any) -> _Accessors | None:
    if isinstance(value, torch.Generator | numpy.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, numpy.random.Generator):
        bits = value.bit_generator
        return functools.partial(getattr, bits, "state"), functools.partial(setattr, bits, "state")
    return None


class SavedState:
    def __init__(self, python_generators: bool = True) -> None:
        """Without `python_generators`, the global ones of `random` and NumPy are left alone, for other threads."""
        self._tensors: dict[int, _SavedTensor] = {}
        self._shared: dict[int, Any] = {}
        """The objects that copies refer to, in the form of `copy.deepcopy`'s memo."""
        self._dicts: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}
        """Each object's attributes, and each module's tables of parameters and hooks, with their first contents."""
        self._copied: list[tuple[dict[str, Any], str, Any]] = []
        self._switches = read_switches()
        self._generators: list[tuple[Callable[[], Any], Callable[[Any], Any], Any]] = []
        self._watch_generator(torch.get_rng_state, torch.set_rng_state)
        if python_generators:
            self._watch_generator(random.getstate, random.setstate)
            self._watch_generator(numpy.random.get_state, numpy.random.set_state)
        self._devices = {torch.device("cpu")}
        self.watch_device(torch.get_default_device())
        for kind in ("cuda", "xpu"):
            if (module := torch.get_device_module(kind)).is_initialized():
                self._watch_generator(module.get_rng_state_all, module.set_rng_state_all)

    def watch(self, start: Any) -> None:
        """Protect the modules, tensors and random generators that `start` can reach."""
        for _, value in reachable(start):
            generator = _generator_accessors(value)
            if id(value) in self._shared or not (generator or _keeps_its_identity(value)):
                continue
            self._shared[id(value)] = value
            if generator:
                self._watch_generator(*generator)
            elif isinstance(value, torch.Tensor):
                self.watch_tensor(value)
            elif isinstance(value, nn.Module):
                self._watch_module(value)

    def watch_callable(self, target: Any) -> None:
        """Protect a callable object, or the object of a bound method, as if it were a module."""
        owner = getattr(target, "__self__", target)
        if not isinstance(owner, FunctionType) and not _keeps_its_identity(owner):
            self._watch_attributes(owner)

    def _watch_attributes(self, owner: Any) -> None:
        """Give each run copies of an object's attributes."""
        fields = getattr(owner, "__dict__", None)
        if isinstance(fields, dict) and id(fields) not in self._dicts:
            self._shared[id(owner)] = owner
            self._dicts[id(fields)] = (fields, fields.copy())
            own = {name: value for name, value in fields.items() if name not in _MODULE_FIELDS}
            self.watch(own)
            mutable = {name: value for name, value in own.items() if not isinstance(value, _ATOMS)}
            self._copied += [(fields, name, value) for name, value in mutable.items()]
            fields.update(self.copy_of(mutable))  # a module may be found in the middle of a run

    def _watch_module(self, module: nn.Module) -> None:
        # The handle of a hook refers to the table that holds it, so the tables are refilled and not replaced.
        tables = [table for name in _MODULE_FIELDS if isinstance(table := vars(module).get(name), dict)]
        self._dicts.update((id(table), (table, table.copy())) for table in tables)
        self.watch([*module.parameters(recurse=False), *module.buffers(recurse=False), *module.children()])
        if not isinstance(module, torch.jit.ScriptModule):
            self._watch_attributes(module)

    def watch_device(self, device: torch.device) -> None:
        if device not in self._devices:
            self._devices.add(device)
            with contextlib.suppress(RuntimeError, AttributeError):  # a backend need not have a generator
                module = torch.get_device_module(device)
                self._watch_generator(
                    lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device)
                )

    def watch_tensor(self, tensor: torch.Tensor) -> None:
        # What a finished transform left in a module, as in an LSTM's list of weights, has no memory to save.
        if is_transform_wrapper(tensor):
            return
        if id(tensor) in self._tensors or nn.parameter.is_lazy(tensor) or tensor.is_nested:
            return
        self.watch_device(tensor.device)
        grad, alias = tensor.grad if tensor.is_leaf else None, tensor.data
        is_small = tensor.numel() <= _ALWAYS_COMPARED
        self._tensors[id(tensor)] = _SavedTensor(
            tensor, alias, alias.clone(), tensor.requires_grad, grad, _write_count(tensor), is_small
        )
        if grad is not None:
            self.watch_tensor(grad)

    def _watch_generator(self, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        self._generators.append((read, write, read()))

    def drew_random_numbers(self) -> bool:
        """Whether any generator has moved since the last `reset`."""
        return not all(_equal(read(), saved) for read, _, saved in self._generators)

    def copy_of(self, value: Any, memo: dict[int, Any] | None = None) -> Any:
        """A deep copy around the same tensors and modules. What cannot be copied, such as a file, is shared."""
        memo = dict(self._shared) if memo is None else memo
        known = len(memo)
        try:
            return copy.deepcopy(value, memo)
        except Exception:
            while len(memo) > known:  # half-made copies
                memo.popitem()
        if type(value) is dict:
            return {key: self.copy_of(part, memo) for key, part in value.items()}
        return type(value)(self.copy_of(part, memo) for part in value) if type(value) in (list, tuple) else value

    def reset(self, thorough: bool = False) -> None:
        """Get ready for a run. Only `thorough` finds a first write to a large tensor through `.data`."""
        self.restore(thorough)
        memo = dict(self._shared)
        for fields, name, value in self._copied:
            fields[name] = self.copy_of(value, memo)

    def restore(self, thorough: bool = True) -> None:
        """Put everything back as it was."""
        for table, saved in self._dicts.values():
            if table or saved:
                table.clear()
                table.update(saved)
        for tensor in self._tensors.values():
            tensor.restore(thorough)
        set_switches(self._switches)
        for _, write, value in self._generators:
            write(value)


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor | numpy.ndarray):
        return bool((one == other).all())
    if isinstance(one, tuple | list):
        return all(map(_equal, one, other))
    return bool(one == other)
