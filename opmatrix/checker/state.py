"""Everything that running a model may change, saved once and put back before each run and at the end."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType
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


def reachable(start: Any) -> Iterator[tuple[str, Any]]:
    """The objects that `start` holds or closes over, nearest first, with the names that the user's code has for them.

    The search stops at modules and tensors.
    """
    seen: dict[int, Any] = {}
    level = [("", start)]
    for _ in range(_SEARCH_DEPTH):
        below: list[tuple[str, Any]] = []
        for name, value in level[:_SEARCH_WIDTH]:
            if id(value) not in seen and not isinstance(value, int | float | str | bytes | type | None):
                seen[id(value)] = value
                yield name, value
                below.extend(_held_by(name, value))
        level = below


def _held_by(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, nn.Module | torch.Tensor):
        return
    if isinstance(value, FunctionType):
        if (value.__module__ or "").partition(".")[0] == "torch" and not value.__closure__:
            return
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            try:
                yield variable, cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        yield from ((key, value.__globals__[key]) for key in _names_in(value.__code__) if key in value.__globals__)
        yield from ((name, held) for held in (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()))
    elif isinstance(value, MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((name, held) for held in (value.func, *value.args))
        yield from value.keywords.items()
    elif isinstance(value, dict):
        yield from ((key if isinstance(key, str) else name, held) for key, held in list(value.items()))
    elif isinstance(value, list | tuple):
        yield from ((f"{name}[{index}]" if name else "", held) for index, held in enumerate(value[:_SEARCH_WIDTH]))
    else:
        yield from list((getattr(value, "__dict__", {}) if callable(value) else attributes(value)).items())


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


@dataclass
class _SavedTensor:
    tensor: torch.Tensor
    alias: torch.Tensor
    """Its memory and layout. Writing through this does not disturb a graph that the user still holds."""
    values: torch.Tensor
    requires_grad: bool
    grad: torch.Tensor | None
    writes: int
    suspect: bool
    """Whether its values are compared before every run. Writes through `.data` leave no other trace."""

    def restore(self, thorough: bool) -> None:
        tensor, alias = self.tensor, self.alias
        if _layout(tensor) != _layout(alias):
            tensor.data = alias
        compared = thorough or self.suspect or _write_count(tensor) != self.writes
        if compared and alias.layout == torch.strided and not alias.is_meta and not torch.equal(alias, self.values):
            self.suspect = True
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


_Accessors = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: Any, name: str) -> _Accessors:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _backend_flag(backend: Any, name: str) -> _Accessors:
    return functools.partial(getattr, backend, name), functools.partial(set_backend_flag, backend, name)


def _switches() -> list[_Accessors]:
    backends = torch.backends
    return [
        _backend_flag(backends.mkldnn, "enabled"),
        *(_backend_flag(backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
        (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
        *(
            (getattr(backends.cuda, f"{name}_sdp_enabled"), getattr(backends.cuda, f"enable_{name}_sdp"))
            for name in ("flash", "mem_efficient", "math", "cudnn")
        ),
        (torch.get_default_dtype, torch.set_default_dtype),
    ]


class SavedState:
    def __init__(self) -> None:
        self._tensors: dict[int, _SavedTensor] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._modules: dict[int, nn.Module] = {}
        self._switches = [(read, write, read()) for read, write in _switches()]
        self._generators: list[tuple[Callable[[], Any], Callable[[Any], Any], Any]] = []
        self._watch_generator(torch.get_rng_state, torch.set_rng_state)
        self._watch_generator(random.getstate, random.setstate)
        self._watch_generator(numpy.random.get_state, numpy.random.set_state)
        self._devices = {torch.device("cpu")}
        self.watch_device(torch.get_default_device())
        for kind in ("cuda", "xpu"):
            if (module := torch.get_device_module(kind)).is_initialized():
                self._watch_generator(module.get_rng_state_all, module.set_rng_state_all)

    def watch(self, start: Any, *, containers: bool = False) -> None:
        """Save the modules, tensors and generators in reach; with `containers`, also what lists and objects hold."""
        for _, value in reachable(start):
            if isinstance(value, torch.Tensor):
                self.watch_tensor(value)
            elif isinstance(value, nn.Module):
                self._watch_module(value)
            elif isinstance(value, torch.Generator):
                self._watch_generator(value.get_state, value.set_state)
            elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
                self._watch_generator(value.getstate, value.setstate)
            elif isinstance(value, numpy.random.Generator):
                self._watch_generator(*_attribute(value.bit_generator, "state"))
            elif containers and (held := value if isinstance(value, dict | list) else attributes(value)) is not None:
                self._containers.setdefault(id(held), (held, held.copy()))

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
        grad = tensor.grad if tensor.is_leaf else None
        alias = tensor.data
        self._tensors[id(tensor)] = _SavedTensor(
            tensor,
            alias,
            alias.clone(),
            tensor.requires_grad,
            grad,
            _write_count(tensor),
            suspect=tensor.numel() <= _ALWAYS_COMPARED,
        )
        if grad is not None:
            self.watch_tensor(grad)

    def _watch_module(self, root: nn.Module) -> None:
        for module in root.modules():
            if id(module) in self._modules:
                continue
            self._modules[id(module)] = module
            fields = vars(module)
            self._containers[id(fields)] = (fields, fields.copy())
            for value in fields.values():
                if isinstance(value, dict | list):
                    self._containers.setdefault(id(value), (value, value.copy()))
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                self.watch_tensor(tensor)
            self.watch([value for name, value in fields.items() if name not in _MODULE_FIELDS])

    def _watch_generator(self, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        self._generators.append((read, write, read()))

    def drew_random_numbers(self) -> bool:
        """Whether any generator has moved since the last `restore`."""
        return not all(_equal(read(), saved) for read, _, saved in self._generators)

    def restore(self, thorough: bool = False) -> None:
        """Only `thorough` finds a first write to a large tensor through `.data`. Later ones are always found."""
        for held, saved in self._containers.values():
            if not held and not saved:
                continue
            if isinstance(held, list):
                held[:] = saved
            elif list(held) != list(saved) or any(held[key] is not value for key, value in saved.items()):
                held.clear()
                held.update(saved)
        for tensor in self._tensors.values():
            tensor.restore(thorough)
        for read, write, value in self._switches:
            if read() != value:
                write(value)
        for _, write, value in self._generators:
            write(value)


_MODULE_FIELDS = frozenset(vars(nn.Module()))


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor | numpy.ndarray):
        return bool((one == other).all())
    if isinstance(one, tuple | list):
        return all(map(_equal, one, other))
    return bool(one == other)
