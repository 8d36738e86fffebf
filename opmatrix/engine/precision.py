"""Running a function in double precision, where rounding cannot be mistaken for a fault."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opmatrix.engine.nested import with_tensors

T = TypeVar("T")
_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex32: torch.complex128,
    torch.complex64: torch.complex128,
}


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


def at_least_single(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor if tensor.element_size() > 4 else tensor.to(torch.complex64)
    return tensor.float() if tensor.element_size() < 4 and tensor.is_floating_point() else tensor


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
