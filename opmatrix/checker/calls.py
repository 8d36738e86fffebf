"""The operator calls of a plain run, kept so that each can be replayed alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntFlag
from typing import Any

import torch
from torch import Tensor

from opmatrix.checker.places import Site
from opmatrix.internals.tensors import substituted
from opmatrix.model.transforms import Step


class Origin(IntFlag):
    """What a tensor depends on."""

    NONE = 0
    BATCHED = 1
    TANGENT = 2
    """Forward mode follows it."""
    GRADIENT = 4
    """Reverse mode follows it."""
    CAPTURED = 8
    """It existed before the call, or is a view of what did."""
    VARIABLE = 16
    """It depends on an argument, a parameter or captured state."""
    INNER = 32
    """A `torch.func` derivative in the model's own code follows it."""


@dataclass(eq=False)
class RecordedCall:
    """A function with its arguments. Calls that differ only in their tensors' values share one."""

    function: Callable[..., Any]
    operator: str | None
    arguments: tuple[Any, Any]
    tensors: list[Tensor]
    """Copies, except for parameters: clone them before a replay."""
    origins: list[Origin]
    grad_enabled: bool
    custom: bool = False
    """An `autograd.Function`."""
    inner_steps: tuple[Step, ...] = ()
    """The derivatives that the model's own code takes of it, outermost first."""
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    key: object = None
    """Equal for calls of the same kind, in other recordings too."""
    stands_in: bool = False
    """It is not the model's own call, but a small one that a transform refuses for the same reason."""
    returns_tensors: bool = True

    def invoke(self, tensors: list[Tensor]) -> Any:
        args, kwargs = substituted(self.arguments, self.tensors, tensors)
        function = self.function
        for device_type, dtype in self.autocast:
            function = torch.autocast(device_type, dtype)(function)
        with torch.set_grad_enabled(self.grad_enabled):
            result = function(*args, **kwargs)
        return args[0] if result is None and args else result  # `__setitem__` returns nothing


def stand_in(function: Callable[[Tensor], Any], operator: str | None = None) -> RecordedCall:
    tensor = torch.ones(2, device="cpu")
    origins = [Origin.BATCHED | Origin.TANGENT | Origin.GRADIENT]
    return RecordedCall(function, operator, ((tensor,), {}), [tensor], origins, grad_enabled=True, stands_in=True)


@dataclass
class CallRecording:
    steps: list[tuple[RecordedCall, Site]] = field(default_factory=list)
    error: Exception | None = None


def signature(value: Any) -> Any:
    """Equal for arguments that differ only in the values of their tensors."""
    if isinstance(value, Tensor):
        strided = value.layout == torch.strided and not value.is_nested
        return (value.shape, value.stride(), value.dtype, value.device) if strided else id(value)
    if isinstance(value, tuple | list):
        return tuple(map(signature, value))
    if isinstance(value, dict):
        return tuple((key, signature(held)) for key, held in value.items())
    if isinstance(value, slice):
        return (slice, *map(signature, (value.start, value.stop, value.step)))
    return (type(value), value) if isinstance(value, int | float | str | torch.device) else id(value)
