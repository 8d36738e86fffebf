"""Samples for much-used operators that have no OpInfo. Where a torch has one, its own is used instead."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from opmatrix.engine.naming import torch_attribute
from opmatrix.internals import opinfos

_Make = Callable[..., torch.Tensor]
_Calls = Callable[[_Make], list[tuple[Any, ...]]]
"""Each call is its arguments, and may end with a dict of keywords."""


def _indices(like: torch.Tensor, *values: int) -> torch.Tensor:
    return torch.tensor(values, device=like.device)[torch.randperm(len(values))]


def _setitem(make: _Make) -> list[tuple[Any, ...]]:
    return [
        (make(4), 1, make()),
        (make(4), slice(1, 3), make(2)),
        (make(3, 4), (slice(None), 0), 0.5),
        (make(3, 4), (Ellipsis, slice(0, 2)), make(2)),
        (make(4, 2), _indices(make(), 0, 2, 3), make(3, 2)),
        (make(3, 4), make(3, 4) > 0, 0.0),
    ]


def _unary(make: _Make) -> list[tuple[Any, ...]]:
    return [(make(),), (make(3),), (make(2, 3),)]


def _pool(dimensions: int) -> _Calls:
    return lambda make: [(make(2, 2, *[4] * dimensions).abs(), 2.0, 2), (make(2, *[4] * dimensions).abs(), 3.0, 2, 1)]


def _recurrent(gates: int, states: int) -> _Calls:
    def call(make: _Make, train: bool) -> tuple[Any, ...]:
        hidden = [make(1, 2, 3) for _ in range(states)]
        weights = [make(gates * 3, 4), make(gates * 3, 3), make(gates * 3), make(gates * 3)]
        # has_biases, num_layers, dropout, train, bidirectional, batch_first
        return (make(5, 2, 4), hidden if states > 1 else hidden[0], weights, True, 1, 0.0, train, False, False)

    return lambda make: [call(make, train=True), call(make, train=False)]


def _upsample(make: _Make) -> list[tuple[Any, ...]]:
    return [(make(1, 2, 3, 3), {"scale_factor": 2}), (make(2, 1, 3, 4), {"size": (4, 5)})]


_SAMPLES: dict[str, _Calls] = {
    "Tensor.__setitem__": _setitem,
    "Tensor.__bool__": lambda make: [(make(),), (make(1),)],
    "Tensor.copy_": lambda make: [(make(3), make(3)), (make(2, 3), make(3)), (make(2), make())],
    "Tensor.cpu": _unary,
    "Tensor.type": lambda make: [(make(3), torch.float64), (make(2, 3), torch.float32)],
    "Tensor.type_as": lambda make: [(make(3), make(2)), (make(2, 3), make().float())],
    "_grouped_mm": lambda make: [(make(2, 4, 8), make(2, 8, 8))],
    "_weight_norm": lambda make: [(make(3, 4), make(3, 1), 0), (make(2, 3, 4), make(1, 1, 4), 2)],
    "gru": _recurrent(gates=3, states=1),
    "lstm": _recurrent(gates=4, states=2),
    "chain_matmul": lambda make: [(make(2, 3), make(3, 2)), (make(2, 3), make(3, 4), make(4, 2))],
    "conv_tbc": lambda make: [(make(4, 2, 3), make(2, 3, 2), make(2)), (make(3, 1, 2), make(2, 2, 3), make(3), 1)],
    "detach": _unary,
    "slogdet": lambda make: [(make(3, 3),), (make(2, 3, 3),)],
    "nn.functional.dropout1d": lambda make: [(make(2, 3, 4),), (make(3, 4), 0.5, False)],
    "poisson": lambda make: [(make(3).abs(),), (make(2, 3).abs(),)],
    "relu": _unary,
    "relu_": _unary,
    "nn.functional.affine_grid": lambda make: [
        (make(2, 2, 3), [2, 1, 3, 4], {"align_corners": False}),
        (make(1, 3, 4), [1, 1, 2, 2, 3], {"align_corners": True}),
    ],
    "nn.functional.fold": lambda make: [(make(2, 8, 6), (3, 4), 2), (make(4, 4), (4, 4), 2, {"stride": 2})],
    "nn.functional.gumbel_softmax": lambda make: [(make(2, 4),), (make(3), {"hard": True})],
    "nn.functional.lp_pool1d": _pool(1),
    "nn.functional.lp_pool2d": _pool(2),
    "nn.functional.lp_pool3d": _pool(3),
    "nn.functional.upsample": _upsample,
}


def own_opinfos() -> Iterator[Any]:
    for path, calls in _SAMPLES.items():
        function = torch_attribute(path)
        if function is not None:
            yield opinfos.opinfo_class()(
                path.removeprefix("Tensor."),
                op=function,
                method_variant=None,
                inplace_variant=None,
                dtypes=opinfos.dtype_set(torch.float16, torch.bfloat16, torch.float32, torch.float64),
                sample_inputs_func=partial(_sample_inputs, calls),
            )


def _sample_inputs(
    calls: _Calls, opinfo: Any, device: str, dtype: torch.dtype, requires_grad: bool, **unused: Any
) -> Iterator[Any]:
    for first, *rest in calls(lambda *shape: torch.randn(shape, device=device, dtype=dtype)):
        keywords = rest.pop() if rest and isinstance(rest[-1], dict) else {}
        yield opinfos.sample_class()(first, args=tuple(rest), kwargs=keywords)
