"""The `Problem`: a function of flat tensors at given inputs, which is all that the engine works on.

A plain problem is a call with no transform. A step such as `vmap` turns one problem into another, whose `inner` is
the first, so transforms compose and the judge can look at each level. A step may add inputs: `jvp` makes `f(x0)` into
`g(x0, t1)`. Every problem can be moved to other inputs, run in float64, and written as a script.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opmatrix.engine.call import attempt
from opmatrix.internals.functorch import clean_compiler_state
from opmatrix.internals.tensors import tensors_in, with_tensors

Tensors = tuple[Tensor, ...]
Names = Sequence[str]
Function = Callable[..., Tensors]
Wrapped = Callable[..., tuple[Tensors, Tensors | None]]


@dataclass(frozen=True)
class Result:
    outputs: Tensors
    primals: Tensors | None = None
    """The function's own value, where the outermost step returns it too."""


class BoundStep(ABC):
    """A step of a transform with its arguments, such as `vmap` with a batch."""

    compiles = False

    @abstractmethod
    def apply(self, inner: Problem) -> Problem:
        """The transformed problem. Only the plain function is run, to learn the shapes of its outputs."""

    @abstractmethod
    def wrap(self, inner: Problem) -> Callable[..., tuple[Tensors, Tensors | None]]:
        """The transformed function, which returns the fields of a Result."""

    @abstractmethod
    def source(self, inner: Problem, names: Names) -> list[str]:
        """The body of the transformed function in a script, where its arguments have these names."""

    def inner_inputs(self, inner: Problem, inputs: Tensors) -> Tensors:
        """The inputs of `inner`, given those of the transformed problem."""
        return inputs[: len(inner.inputs)]


@dataclass(frozen=True, eq=False)
class Problem:
    function: Function
    inputs: Tensors
    wrt: tuple[int, ...] = ()
    """The inputs that derivatives are by, unless a step names others."""
    written: frozenset[int] = frozenset()
    """The inputs that the function may change in place. Each evaluation gets copies of them."""
    has_values: bool = True
    """False when the outputs are random or uninitialised, so that only shapes and dtypes can be judged."""
    is_random: bool = False
    """Whether it draws random numbers. `reset` lets a reference draw the same ones, but perhaps in another order."""
    reset: Callable[[], None] | None = None
    """Brings back the state that every evaluation starts from."""
    source: Callable[[], list[str]] | None = None
    """Lines that define the plain function as `f(x0, x1, ...)`. A wrong result must then show in a script too."""
    double_function: Function | None = None
    """The function for inputs in double precision. By default a mode widens every tensor that `function` meets."""
    double_source: Callable[[], list[str]] | None = None
    """`source` for such inputs, where that differs. A recorded call holds the dtypes that it was recorded with."""
    in_domain: Callable[[], Problem] | None = None
    """The same call behind a wrapper that keeps its inputs in the function's domain."""

    # Set by the step that made this problem.
    step: BoundStep | None = None
    inner: Problem | None = None
    added: tuple[str, ...] = ()
    """The names of the tangents (`t3`) and cotangents (`u4`) that follow the plain function's inputs."""
    tangent_of: dict[int, int] = field(default_factory=dict)
    """For each tangent among the inputs, the input that it moves."""
    output_types: Tensors | None = None
    """See `templates`."""

    @classmethod
    def of(
        cls, call: Callable[[Sequence[Tensor]], Any], inputs: Sequence[Tensor], finish: Any = tensors_in, **fields: Any
    ) -> Problem:
        """The plain problem of a `Call` at these inputs. `finish` picks the tensors out of its result."""

        def function(*tensors: Tensor) -> Tensors:
            return tuple(finish(call(tensors)))

        return cls(function, tuple(inputs), **fields)

    @property
    def chain(self) -> list[Problem]:
        """The plain problem first, and this one last."""
        return [*self.inner.chain, self] if self.inner else [self]

    @property
    def plain(self) -> Problem:
        return self.inner.plain if self.inner else self

    @property
    def own_inputs(self) -> Tensors:
        """The tangents or cotangents that the outermost step added."""
        return self.inputs[len(self.inner.inputs) :] if self.inner else ()

    @property
    def names(self) -> tuple[str, ...]:
        """What a script calls the inputs."""
        return (*(f"x{index}" for index in range(len(self.inputs) - len(self.added))), *self.added)

    @property
    def entry(self) -> str:
        """What a script calls this problem's function."""
        depth = len(self.chain) - 1
        return "fgh"[depth] if depth < 3 else f"f{depth}"

    @property
    def call_source(self) -> str:
        """How a script calls it, such as `g(x0, t1)`."""
        return f"{self.entry}({', '.join(self.names)})"

    @cached_property
    def outputs(self) -> Tensors:
        return self.call(self.inputs)

    @cached_property
    def templates(self) -> Tensors:
        """Tensors with the shapes and dtypes that the outputs should have. Known without running a transform."""
        return self.outputs if self.output_types is None else self.output_types

    def evaluate(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        """Call a function of this problem's inputs from the state that every evaluation starts in."""
        if self.reset:
            self.reset()
        if self.written:
            inputs = [tensor.clone() if index in self.written else tensor for index, tensor in enumerate(inputs)]
        with clean_compiler_state() if self._compiles else contextlib.nullcontext():
            return function(*inputs)

    def call(self, inputs: Sequence[Tensor]) -> Tensors:
        """The detached outputs at other inputs."""
        outputs = [
            tensor.detach() if tensor.requires_grad else tensor for tensor in self.evaluate(self.function, inputs)
        ]
        # A stateful function may return its state, which the next reset overwrites.
        return tuple(tensor.clone() for tensor in outputs) if self.reset and not self.step else tuple(outputs)

    def run(self) -> Result:
        """Run the outermost step as a user would, with no mode or hook of ours active."""
        assert self.step and self.inner
        return Result(*self.evaluate(self.step.wrap(self.inner), self.inputs))

    @cached_property
    def _compiles(self) -> bool:
        return bool(self.step and self.inner and (self.step.compiles or self.inner._compiles))

    def transformed(self, step: BoundStep, output_types: Sequence[Tensor], **changes: Any) -> Problem:
        function = _outputs_only(step.wrap(self))
        return replace(self, function=function, step=step, inner=self, output_types=tuple(output_types), **changes)

    def at(self, inputs: Sequence[Tensor], plain: Problem | None = None) -> Problem:
        """The same steps at other inputs, and around another plain function if one is given."""
        inputs = tuple(inputs)
        if not (self.step and self.inner):
            return replace(plain or self, inputs=inputs)
        inner = self.inner.at(self.step.inner_inputs(self.inner, inputs), plain)
        function = _outputs_only(self.step.wrap(inner)) if plain else self.function
        return replace(self, function=function, inputs=inputs, inner=inner)

    def in_double(self) -> Problem | None:
        """The same problem in double precision; None where the device or the function has none."""
        plain = self.plain._in_double
        if plain is None or plain is self.plain:
            return plain and self
        widened = {id(old): new for old, new in zip(self.plain.inputs, plain.inputs, strict=True)}
        inputs = [widened[id(tensor)] if id(tensor) in widened else widen(tensor) for tensor in self.inputs]
        return self.at(inputs, plain) if self.step else plain

    @cached_property
    def _in_double(self) -> Problem | None:
        def convert() -> Problem | None:
            inputs = tuple(widen(tensor.detach()) for tensor in self.inputs)
            function = self.double_function or doubling(self.function)
            source = self.source and (self.double_source or self.source)
            float64 = replace(self, function=function, double_function=function, inputs=inputs, source=source)
            if [tensor.shape for tensor in float64.outputs] != [tensor.shape for tensor in self.outputs]:
                return None
            pairs = zip((*inputs, *float64.outputs), (*self.inputs, *self.outputs), strict=True)
            return self if all(one.dtype == other.dtype for one, other in pairs) else float64

        return attempt(convert)


def _outputs_only(both: Callable[..., tuple[Tensors, Tensors | None]]) -> Function:
    return lambda *inputs: both(*inputs)[0]


def merged(inputs: Sequence[Tensor], indices: Sequence[int], values: Sequence[Tensor]) -> Tensors:
    """`inputs` with `values` at `indices`."""
    result = list(inputs)
    for position in range(len(indices)):
        result[indices[position]] = values[position]
    return tuple(result)


def template(shape: Sequence[int], like: Tensor) -> Tensor:
    """A tensor that stands for a shape and a dtype, and takes no memory."""
    return torch.empty((), dtype=like.dtype, device=like.device).expand(tuple(shape))


T = TypeVar("T")
_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}


def widen(tensor: Tensor) -> Tensor:
    """The tensor in double precision, if it is floating-point or complex."""
    return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


def doubling(function: Callable[..., T]) -> Callable[..., T]:
    def in_double(*inputs: Tensor) -> T:
        with _Doubling():
            return function(*inputs)

    return in_double


class _Doubling(TorchFunctionMode):
    """Widens what the arguments cannot: captured tensors, new tensors and explicit casts."""

    def __init__(self) -> None:
        super().__init__()
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        # A pullback holds a graph that was built before the call. Widened copies are no part of it, so with them the
        # pullback would give zeros, and those would pass for a reference that shows the real result to be noise.
        if func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return func(*args)
        if func is torch.autograd.grad and any(tensor.dtype in _WIDER for tensor in tensors_in(args[:2])):
            raise NotImplementedError("a graph that was built before the call cannot run in double precision")
        keywords = {name: self._widen(value) for name, value in kwargs.items()} if kwargs else {}
        result = func(*map(self._widen, args), **keywords)
        return widen(result) if isinstance(result, Tensor) else result

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype not in _WIDER:
                return value
            if id(value) not in self._copies:  # one copy, so that writes to it last
                self._copies[id(value)] = (value, widen(value))
            return self._copies[id(value)][1]
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        return with_tensors(value, self._widen) if isinstance(value, list | tuple) else value
