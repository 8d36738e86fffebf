"""A function of flat tensors, which is all that transforms and references see of a model or of one of its calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opmatrix.engine.compare import is_inexact
from opmatrix.engine.nested import tensors_in, with_tensors


def real_outputs(output: Any) -> list[Tensor]:
    """The tensors that have derivatives, with a complex one as its two parts."""
    tensors = (each for each in tensors_in(output) if is_inexact(each))
    return [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in tensors]


def default_loss(output: Any) -> Tensor:
    own = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
    if isinstance(own, Tensor) and own.is_floating_point():
        return own.sum() if own.dim() else own
    return reduce(torch.add, map(_weighted_squares, real_outputs(output)))


def _weighted_squares(tensor: Tensor) -> Tensor:
    # Without weights, the result would be constant after a softmax or a normalisation, and its gradient mere noise.
    flat = tensor.reshape(-1).to(torch.promote_types(tensor.dtype, torch.float32))
    weights = torch.linspace(0.5, 1.5, flat.shape[0], dtype=flat.dtype, device=flat.device)
    return (weights * (flat * flat + flat)).sum()


@dataclass(frozen=True)
class Problem:
    function: Callable[[list[Tensor]], Any]
    """Of one sample, when `dims` names any dimension."""
    tensors: list[Tensor]
    wrt: list[int]
    """Which of `tensors` the derivatives are by."""
    dims: list[int | None]
    """The batch dimension of each of `tensors`."""
    loss: Callable[[Any], Tensor] = default_loss
    reset: Callable[[], None] = lambda: None
    """Brings back the state that every evaluation starts from."""
    randomness: Any = "error"

    @property
    def batch_size(self) -> int:
        return next((each.shape[dim] for each, dim in zip(self.tensors, self.dims, strict=True) if dim is not None), 0)

    @cached_property
    def primals(self) -> tuple[Tensor, ...]:
        return tuple(self.tensors[index].detach() for index in self.wrt)

    @cached_property
    def tangents(self) -> tuple[Tensor, ...]:
        return tuple(directions(self.primals))

    def run(self) -> Any:
        self.reset()
        return self.function(self.tensors)

    def at(self, primals: Sequence[Tensor], others: Sequence[Tensor] | None = None) -> Any:
        tensors = list(self.tensors if others is None else others)
        for index, primal in zip(self.wrt, primals, strict=True):
            tensors[index] = primal
        return self.function(tensors)

    def outputs_at(self, *primals: Tensor) -> list[Tensor]:
        return real_outputs(self.at(primals))

    def loss_at(self, *primals: Tensor) -> Tensor:
        return self.loss(self.at(primals))

    def sample(self, index: int) -> "Problem":
        if not self.batch_size:
            return self
        pairs = zip(self.tensors, self.dims, strict=True)
        tensors = [each if dim is None else each.select(dim, index) for each, dim in pairs]
        return replace(self, tensors=tensors, dims=[None] * len(tensors))

    @cached_property
    def in_double(self) -> "Problem":
        """The same computation in float64, where rounding cannot be mistaken for a fault."""

        def function(tensors: list[Tensor]) -> Any:
            with _Doubling():
                return self.function(tensors)

        def loss(output: Any) -> Tensor:
            with _Doubling():
                return self.loss(output)

        widened = replace(self, function=function, loss=loss, tensors=[doubled(each.detach()) for each in self.tensors])
        if self.wrt and not self.batch_size:
            vars(widened)["tangents"] = tuple(map(doubled, self.tangents))
        return widened


def directions(points: Sequence[Tensor]) -> list[Tensor]:
    """A fixed random direction at each point, of the point's magnitude."""
    generator = torch.Generator().manual_seed(0)
    found = []
    for point in points:
        noise = torch.randn(point.shape, generator=generator).to(point.device)
        if point.layout == torch.strided and point.numel() > 1:
            noise = _keeping_structure(point, noise)
        size = float(point.abs().mean()) if point.numel() and point.layout == torch.strided else 1.0
        found.append(noise.to(point.dtype) * (size if 0 < size < float("inf") else 1.0))
    return found


def _keeping_structure(point: Tensor, noise: Tensor) -> Tensor:
    """A symmetric or triangular matrix stays so, and log-probabilities still sum to one.

    Operators that expect such an input define no derivative across.
    """
    if point.dim() >= 2 and point.shape[-1] == point.shape[-2] > 1:
        if torch.allclose(point[..., 0, :], point[..., 0]) and torch.allclose(point, point.mT):
            return (noise + noise.mT) / 2
        if not point[..., 0, 1:].any() and not point.triu(1).any():
            return noise.tril()
        if not point[..., 1:, 0].any() and not point.tril(-1).any():
            return noise.triu()
    first_row = point[(0,) * (point.dim() - 1)]
    if len(first_row) > 1 and point.is_floating_point() and _sums_to_one(first_row) and _sums_to_one(point):
        return noise - (noise * point.exp()).sum(-1, keepdim=True)
    return noise


def _sums_to_one(logarithms: Tensor) -> bool:
    return float(logarithms.detach().logsumexp(-1).abs().max()) < 1e-4


_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}


def doubled(tensor: Tensor) -> Tensor:
    return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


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
        return doubled(result) if isinstance(result, Tensor) else result

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype not in _WIDER:
                return value
            if id(value) not in self._copies:  # one copy, so that writes to it last
                self._copies[id(value)] = (value, doubled(value))
            return self._copies[id(value)][1]
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        return with_tensors(value, self._widen) if isinstance(value, list | tuple) else value
