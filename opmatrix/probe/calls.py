"""A sample's call, as a function of its tensors alone that can also write itself down."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from opmatrix.engine.naming import api_name
from opmatrix.engine.nested import named_tensors, tensors_in, with_tensors
from opmatrix.engine.spelling import SpellTensor, spell, spell_arguments, spell_tensor, tensor_type


class CallSource(NamedTuple):
    setup: list[str]
    body: list[str]
    """Statements over the tensors `x0`, `x1`, ..., that leave the result in `out`."""


class Call(Protocol):
    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any: ...

    def describe(self, tensors: Sequence[torch.Tensor]) -> str: ...

    def source(self, tensors: Sequence[torch.Tensor]) -> CallSource: ...

    def in_double(self) -> "Call": ...


def tensor_paths(value: Any) -> list[tuple[str, torch.Tensor]]:
    """Each tensor in a result, with the subscripts that lead to it."""
    return [("".join(f"[{key!r}]" for key in path), tensor) for path, tensor in named_tensors(value)]


def _refilled(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    return with_tensors(value, lambda _: next(tensors))


def _by_name(tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], dict[int, str]]:
    """Copies that are distinct objects, and the name of each by its id."""
    copies = [tensor.clone() for tensor in tensors]
    return copies, {id(each): f"x{index}" for index, each in enumerate(copies)}


def _lookup(names: dict[int, str]) -> SpellTensor:
    return lambda tensor: names.get(id(tensor)) or spell_tensor(tensor)


@dataclass(frozen=True)
class FunctionCall:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    title: str
    spelling: str | None
    """How a script names the function; None for an OpInfo's lambda, whose calls are recorded instead."""
    setup: tuple[str, ...] = ()

    def _arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, Any]:
        remaining = iter(tensors)
        return _refilled(self.args, remaining), _refilled(self.kwargs, remaining)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = self._arguments(tensors)
        return self.function(*args, **kwargs)

    def describe(self, tensors: Sequence[torch.Tensor]) -> str:
        if self.spelling is None and (calls := self._recorded(tensors, by_type=True)) and len(calls) == 1:
            return calls[0].partition(" = ")[2]  # the lambda may have put the arguments in another order
        return f"{self.title}({spell_arguments(*self._arguments(tensors), tensor_type)})"

    def source(self, tensors: Sequence[torch.Tensor]) -> CallSource:
        if self.spelling is None:
            return CallSource([*self.setup], self._recorded(tensors, by_type=False))
        copies, names = _by_name(tensors)
        arguments = spell_arguments(*self._arguments(copies), _lookup(names))
        return CallSource([*self.setup], [f"out = {self.spelling}({arguments})"])

    def _recorded(self, tensors: Sequence[torch.Tensor], *, by_type: bool) -> list[str]:
        copies, names = _by_name(tensors)
        with _Recorder(names, tensor_type if by_type else _lookup(names)) as recorder:
            result = self(copies)
        if recorder.results and result is recorder.results[-1]:
            return [*recorder.lines[:-1], "out = " + recorder.lines[-1].partition(" = ")[2]]
        return [*recorder.lines, f"out = {spell(result, _lookup(names))}"]

    def in_double(self) -> "FunctionCall":
        return self


class _Recorder(TorchFunctionMode):
    def __init__(self, names: dict[int, str], tensor: SpellTensor) -> None:
        super().__init__()
        self._names = names
        self._tensor = tensor
        self.lines: list[str] = []
        self.results: list[Any] = []  # kept alive, so that their ids stay theirs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_getter = getattr(func, "__name__", "") == "__get__"
        if tensors_in(result) or not is_getter:
            target = f"y{len(self.lines)}"
            function = f"{api_name(func)}{'.__get__' if is_getter else ''}"
            self.lines.append(f"{target} = {function}({spell_arguments(args, kwargs or {}, self._tensor)})")
            self.results.append(result)
            self._names.update({id(tensor): target + path for path, tensor in tensor_paths(result)})
        return result


@dataclass(frozen=True)
class ModuleCall:
    """Its tensors are the inputs and then the parameters. Buffers stay in the module, as they do in a user's model."""

    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    parameters: tuple[str, ...]
    constructor: Callable[[SpellTensor], str]
    dtype: torch.dtype
    device: str
    is_lazy: bool

    def _arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[dict[str, torch.Tensor], Any, Any]:
        remaining = iter(tensors)
        args, kwargs = _refilled(self.args, remaining), _refilled(self.kwargs, remaining)
        return dict(zip(self.parameters, remaining, strict=True)), args, kwargs

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        return functional_call(self.module, *self._arguments(tensors))

    def _mode(self) -> str:
        return "train" if self.module.training else "eval"

    def describe(self, tensors: Sequence[torch.Tensor]) -> str:
        _, args, kwargs = self._arguments(tensors)
        return f"{self.constructor(tensor_type)}.{self._mode()}()({spell_arguments(args, kwargs, tensor_type)})"

    def source(self, tensors: Sequence[torch.Tensor]) -> CallSource:
        copies, names = _by_name(tensors)
        parameters, args, kwargs = self._arguments(copies)
        setup = [f"module = {self.constructor(spell_tensor)}.to({self.device!r}, {self.dtype}).{self._mode()}()"]
        if self.is_lazy:
            blank = f"torch.zeros({tuple(tensors[0].shape)}, dtype={self.dtype}, device={self.device!r})"
            setup.append(f"module({blank})  # creates the parameters")
        arguments = spell_arguments([parameters, args, kwargs], {}, _lookup(names))
        return CallSource(setup, [f"out = torch.func.functional_call(module, {arguments})"])

    def in_double(self) -> "ModuleCall":
        dtype = torch.complex128 if self.dtype.is_complex else torch.float64
        return replace(self, module=copy.deepcopy(self.module).to(dtype), dtype=dtype)


@dataclass(frozen=True)
class ChangedCall:
    """A call whose tensors are changed first, or that runs under autocast."""

    call: Call
    changes: dict[int, str]
    """For a tensor's index, an expression in which `{}` stands for it. Running it and writing it are then one thing."""
    autocast_device: str = ""

    def _changed(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return [_expression(self.changes[i])(x) if i in self.changes else x for i, x in enumerate(tensors)]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        if not self.autocast_device:
            return self.call(self._changed(tensors))
        with torch.autocast(self.autocast_device, dtype=torch.bfloat16):
            return self.call(self._changed(tensors))

    def describe(self, tensors: Sequence[torch.Tensor]) -> str:
        changed = self._changed(tensors)
        numbers = [f"{value} for tensor {index + 1}" for index, value in enumerate(changed) if isinstance(value, float)]
        return ", with ".join([self.call.describe(tensors), *numbers])

    def source(self, tensors: Sequence[torch.Tensor]) -> CallSource:
        setup, body = self.call.source(tensors)
        if self.autocast_device:
            context = f"with torch.autocast({self.autocast_device!r}, dtype=torch.bfloat16):"
            body = [context, *(f"    {line}" for line in body)]
        return CallSource(
            setup, [*(f"x{index} = {text.format(f'x{index}')}" for index, text in self.changes.items()), *body]
        )

    def in_double(self) -> "ChangedCall":
        return replace(self, call=self.call.in_double())


@cache
def _expression(text: str) -> Callable[[torch.Tensor], Any]:
    function: Callable[[torch.Tensor], Any] = eval(f"lambda x: {text.format('x')}")
    return function
