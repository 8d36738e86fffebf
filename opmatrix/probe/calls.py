"""A sample's call, which can also describe itself in one line and write itself as a script."""

import copy
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opmatrix.engine.call import Call
from opmatrix.engine.naming import Argument, api_name, named_arguments, torch_attribute, with_values
from opmatrix.engine.scripts import TensorWriter, arguments_source, tensor_source, tensor_type, to_source
from opmatrix.internals.tensors import named_tensors, tensors_in


def tensor_paths(value: Any) -> list[tuple[str, Tensor]]:
    """Each tensor in a result, with the subscripts that lead to it."""
    return [("".join(f"[{key!r}]" for key in path), tensor) for path, tensor in named_tensors(value)]


def _named_copies(tensors: Sequence[Tensor]) -> tuple[list[Tensor], dict[int, str]]:
    """Copies that are distinct objects, and each one's name in a script, by its id."""
    copies = [tensor.clone() for tensor in tensors]
    return copies, {id(tensor): f"x{index}" for index, tensor in enumerate(copies)}


def _by_name(names: dict[int, str]) -> TensorWriter:
    return lambda tensor: names.get(id(tensor)) or tensor_source(tensor)


def _tensor_names(values: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(name + path for name, value in values.items() for path, _ in tensor_paths(value))


@dataclass(frozen=True, eq=False)
class SampleCall(Call):
    tied: bool = False
    title: str = ""
    """What a description calls the function."""
    api: str | None = None
    """What a script calls the function. None for an OpInfo's lambda, whose torch calls are recorded instead."""
    setup: tuple[str, ...] = ()
    """The lines that a script needs first, such as imports."""
    changes: dict[int, str] = field(default_factory=dict)
    """Expressions to apply to tensors first, by index, such as `{}.conj()`. The same text is run and written."""

    def _changed(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [_evaluator(self.changes[i])(x) if i in self.changes else x for i, x in enumerate(tensors)]

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        return super().__call__(self._changed(tensors) if self.changes else tensors)

    @cached_property
    def arguments(self) -> dict[str, Argument]:
        """By the signature's names, with those that the call leaves out."""
        # An OpInfo's lambda may only pass its arguments on. Its title then names the operator.
        public = [] if self.api else [torch_attribute(path) for path in (self.title, f"Tensor.{self.title}")]
        return {one.name: one for one in named_arguments([self.function, *public], self.args, self.kwargs)}

    @cached_property
    def tensor_names(self) -> tuple[str, ...]:
        """A name for each of `tensors`, such as `weight` or `tensors[1]`."""
        return _tensor_names({name: argument.value for name, argument in self.arguments.items()})

    def with_arguments(self, values: Mapping[str, Any]) -> "SampleCall":
        """The call with other values for some of its `arguments`."""
        args, kwargs = with_values(list(self.arguments.values()), self.args, self.kwargs, values)
        return self._keeping_changes(replace(self, args=args, kwargs=kwargs))

    def _keeping_changes(self, other: "SampleCall") -> "SampleCall":
        """The other call with this one's `changes`, for the tensors that it still has."""
        by_name = {self.tensor_names[index]: text for index, text in self.changes.items()}
        names = enumerate(other.tensor_names) if by_name else ()
        changes = {index: by_name[name] for index, name in names if name in by_name}
        return replace(other, changes=changes, autocast=self.autocast)

    def describe(self, tensors: Sequence[Tensor]) -> str:
        """One line, with each tensor's type in place of its values."""
        changed = enumerate(self._changed(tensors))
        numbers = [f"{value} for {self.tensor_names[index]}" for index, value in changed if isinstance(value, float)]
        return ", with ".join([self._description(tensors), *numbers])

    def source(self, tensors: Sequence[Tensor]) -> list[str]:
        """Statements over the tensors `x0`, `x1`, ..., that leave the result in `out`."""
        body = self._statements(tensors)
        for device_type, dtype in self.autocast:
            body = [f"with torch.autocast({device_type!r}, dtype={dtype}):", *(f"    {line}" for line in body)]
        return [*(f"x{index} = {text.format(f'x{index}')}" for index, text in self.changes.items()), *body]

    def setup_source(self, tensors: Sequence[Tensor]) -> list[str]:
        return list(self.setup)

    def in_double(self) -> "SampleCall":
        """The call for tensors in double precision."""
        return self

    def _description(self, tensors: Sequence[Tensor]) -> str:
        if self.api is None and len(calls := self._recorded(tensors, by_type=True)) == 1:
            return calls[0].partition(" = ")[2]  # the lambda may have put the arguments in another order
        return f"{self.title}({arguments_source(*self.arguments_with(tensors), tensor_type)})"

    def _statements(self, tensors: Sequence[Tensor]) -> list[str]:
        if self.api is None:
            return self._recorded(tensors, by_type=False)
        copies, names = _named_copies(tensors)
        return [f"out = {self.api}({arguments_source(*self.arguments_with(copies), _by_name(names))})"]

    def _recorded(self, tensors: Sequence[Tensor], *, by_type: bool) -> list[str]:
        copies, names = _named_copies(tensors)
        args, kwargs = self.arguments_with(copies)
        with _Recorder(names, tensor_type if by_type else _by_name(names)) as recorder:
            result = self.function(*args, **kwargs)
        if recorder.results and result is recorder.results[-1]:
            return [*recorder.lines[:-1], "out = " + recorder.lines[-1].partition(" = ")[2]]
        return [*recorder.lines, f"out = {to_source(result, _by_name(names))}"]


@cache
def _evaluator(expression: str) -> Callable[[Tensor], Any]:
    function: Callable[[Tensor], Any] = eval(f"lambda x: {expression.format('x')}")
    return function


class _Recorder(TorchFunctionMode):
    """Writes each torch call as a statement, and adds the names of its results to `names`."""

    def __init__(self, names: dict[int, str], write_tensor: TensorWriter) -> None:
        super().__init__()
        self._names = names
        self._write_tensor = write_tensor
        self.lines: list[str] = []
        self.results: list[Any] = []  # kept alive, so that no other object gets their ids

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_getter = getattr(func, "__name__", "") == "__get__"
        if tensors_in(result) or not is_getter:
            target = f"y{len(self.lines)}"
            function = f"{api_name(func)}{'.__get__' if is_getter else ''}"
            self.lines.append(f"{target} = {function}({arguments_source(args, kwargs or {}, self._write_tensor)})")
            self.results.append(result)
            self._names.update({id(tensor): target + path for path, tensor in tensor_paths(result)})
        return result


def _call_module(module: torch.nn.Module, args: Any, kwargs: Any, parameters: dict[str, Tensor]) -> Any:
    return torch.func.functional_call(module, parameters, args, kwargs)


@dataclass(frozen=True, eq=False, kw_only=True)
class ModuleCall(SampleCall):
    """Its tensors are the inputs and then the parameters. Buffers stay in the module, as they do in a user's model."""

    made: Call
    """The call of the constructor."""
    mode: str
    """`train` or `eval`."""
    device: str
    dtype: torch.dtype
    is_lazy: bool

    @classmethod
    def of(cls, kind: Any, made: Any, called: Any, mode: str, device: str, dtype: torch.dtype) -> "ModuleCall":
        """`made` holds the `args` and `kwargs` of the constructor, and `called` those of `forward`."""
        module = kind(*made.args, **made.kwargs).to(device, dtype).train(mode == "train")
        if is_lazy := any(map(torch.nn.parameter.is_lazy, module.parameters())):
            module(*called.args, **called.kwargs)
        parameters = {name: copy.copy(parameter) for name, parameter in module.named_parameters()}
        args = (module, tuple(called.args), dict(called.kwargs), parameters)
        made = Call(kind, tuple(made.args), dict(made.kwargs))
        return cls(_call_module, args, made=made, mode=mode, device=device, dtype=dtype, is_lazy=is_lazy)

    def constructor(self, write_tensor: TensorWriter) -> str:
        made = self.made
        return f"torch.nn.{made.function.__name__}({arguments_source(made.args, made.kwargs, write_tensor)})"

    @cached_property
    def _of_constructor(self) -> list[Argument]:
        initialiser = type(self.args[0]).__init__
        # A recurrent layer takes `*args`, and names them in an overload. Python 3.10 does not keep those.
        versions = (initialiser, *getattr(typing, "get_overloads", lambda function: ())(initialiser))
        return named_arguments([partial(one, None) for one in versions], self.made.args, self.made.kwargs)

    @cached_property
    def _of_forward(self) -> list[Argument]:
        return named_arguments([self.args[0].forward], *self.args[1:3])

    @cached_property
    def arguments(self) -> dict[str, Argument]:
        """Those of the constructor and those of `forward`."""
        return {one.name: one for one in (*self._of_constructor, *self._of_forward)}

    @cached_property
    def tensor_names(self) -> tuple[str, ...]:
        return (*_tensor_names({one.name: one.value for one in self._of_forward}), *self.args[3])

    def with_arguments(self, values: Mapping[str, Any]) -> "SampleCall":
        """A new module is built, with new parameters, only if an argument of the constructor changes."""
        module, args, kwargs, parameters = self.args
        called = Call(module, *with_values(self._of_forward, args, kwargs, values))
        if values.keys() <= {one.name for one in self._of_forward}:
            return self._keeping_changes(replace(self, args=(module, called.args, called.kwargs, parameters)))
        made = Call(type(module), *with_values(self._of_constructor, self.made.args, self.made.kwargs, values))
        return self._keeping_changes(self.of(type(module), made, called, self.mode, self.device, self.dtype))

    def setup_source(self, tensors: Sequence[Tensor]) -> list[str]:
        lines = [f"module = {self.constructor(tensor_source)}.to({self.device!r}, {self.dtype}).{self.mode}()"]
        if self.is_lazy:
            blank = f"torch.zeros({tuple(tensors[0].shape)}, dtype={self.dtype}, device={self.device!r})"
            lines.append(f"module({blank})  # creates the parameters")
        return lines

    def in_double(self) -> "ModuleCall":
        dtype = torch.complex128 if self.dtype.is_complex else torch.float64
        return replace(self, args=(copy.deepcopy(self.args[0]).to(dtype), *self.args[1:]), dtype=dtype)

    def _description(self, tensors: Sequence[Tensor]) -> str:
        _, args, kwargs, _ = self.arguments_with(tensors)[0]
        return f"{self.constructor(tensor_type)}.{self.mode}()({arguments_source(args, kwargs, tensor_type)})"

    def _statements(self, tensors: Sequence[Tensor]) -> list[str]:
        copies, names = _named_copies(tensors)
        _, args, kwargs, parameters = self.arguments_with(copies)[0]
        arguments = arguments_source([parameters, args, kwargs], {}, _by_name(names))
        return [f"out = torch.func.functional_call(module, {arguments})"]
