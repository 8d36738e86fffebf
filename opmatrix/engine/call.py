"""A call whose tensors can be swapped for others, and attempting a call that may raise."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from opmatrix.internals.tensors import distinct_tensors, substituted, tensors_in
from opmatrix.model.causes import Cause
from opmatrix.model.messages import brief, classify
from opmatrix.system.errors import OpmatrixError

T = TypeVar("T")
Filler = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True, eq=False)
class Call:
    """`function(*args, **kwargs)`, as a function of the flat list of the tensors in its arguments.

    >>> call = Call(torch.cat, ([a, b],), {"dim": 1})
    >>> call.tensors  # (a, b)
    >>> call([x, y])  # torch.cat([x, y], dim=1)
    """

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    tied: bool = True
    """Whether a tensor that occurs twice stays one tensor, which attention layers test for. If not, it counts twice."""
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    """The device types for which the call runs under autocast, each with its dtype."""

    @functools.cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple((distinct_tensors if self.tied else tensors_in)((self.args, self.kwargs)))

    @functools.cached_property
    def arguments_with(self) -> Callable[[Sequence[Tensor]], tuple[Any, Any]]:
        """From new tensors to `(args, kwargs)`. torch.compile can trace it for tuples, lists and dicts."""
        by_id, in_order = {id(tensor): index for index, tensor in enumerate(self.tensors)}, itertools.count()
        return _filler((self.args, self.kwargs), lambda tensor: by_id[id(tensor)] if self.tied else next(in_order))

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        args, kwargs = self.arguments_with(tensors)
        function = self.function
        for device_type, dtype in self.autocast:
            function = torch.autocast(device_type, dtype)(function)
        return function(*args, **kwargs)


def _filler(value: Any, position_of: Callable[[Tensor], Any], depth: int = 8) -> Filler:
    """A function that rebuilds `value` around new tensors. `depth` keeps a cyclic value from recursing."""
    if isinstance(value, Tensor):
        position = position_of(value)
        return lambda new: new[position]
    if not (held := tensors_in(value)):
        return lambda new: value
    if depth and type(value) is dict:
        fillers = {key: _filler(part, position_of, depth - 1) for key, part in value.items()}
        return lambda new: {key: fill(new) for key, fill in fillers.items()}
    if depth and (kind := type(value)) in (tuple, list):
        parts = [_filler(part, position_of, depth - 1) for part in value]
        return lambda new: kind([fill(new) for fill in parts])
    positions = list(map(position_of, held))
    return lambda new: substituted(value, held, [new[position] for position in positions])


class OutOfMemory(OpmatrixError):
    """Running out of memory says nothing about a transform, so `attempt` and `observe` let this error through."""


def raise_if_out_of_memory(error: Exception) -> None:
    if isinstance(error, OutOfMemory):
        raise error
    if isinstance(error, MemoryError) or classify(str(error)).cause is Cause.OUT_OF_MEMORY:
        raise OutOfMemory(f"memory ran out: {brief(error)}") from error


def attempt(function: Callable[..., T], *args: Any) -> T | None:
    """The function's result, or None if it raises, as for a second derivative that autograd lacks."""
    try:
        return function(*args)
    except Exception as error:
        raise_if_out_of_memory(error)
        return None
