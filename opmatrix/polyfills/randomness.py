"""Random operators that fill a tensor in place, which vmap refuses when only the noise has a batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import called_from
from opmatrix.polyfills.cases import Values
from opmatrix.polyfills.rule import Rule


def dropout(x: Tensor, p: float) -> Tensor:
    if 0 < p < 1 and dispatch.draws_differ():
        return x * (torch.rand(x.shape, device=x.device) >= p) / (1 - p)
    return F.dropout(x, p) if p else x


def _gumbel_case(values: Values) -> None:
    torch.vmap(lambda scale: F.gumbel_softmax(values(0)) * scale, randomness="different")(values(2))


shared_input = Rule("noise_for_shared_input", _gumbel_case)


def _in_gumbel_softmax(x: Tensor, **options: Any) -> bool:
    return dispatch.draws_differ() and called_from(F.gumbel_softmax)


@shared_input.redirects("empty_like", "zeros_like", when=_in_gumbel_softmax)
def noise_buffer(x: Tensor, **options: Any) -> Any:
    """Give the buffer the batch of every level whose samples draw their own numbers."""
    return torch.rand((), dtype=x.dtype, device=x.device).new_zeros(x.shape)


def _rrelu_case(values: Values) -> None:
    torch.vmap(F.rrelu)(values(2, 3))


rrelu = Rule("rrelu", _rrelu_case)


@rrelu.replaces("rrelu", when=lambda *args: bool(dispatch.vmap_sizes()), quiet={"training": False})
def random_leaky_relu(x: Tensor, lower: float, upper: float, training: bool, generator: Any) -> Any:
    if not training:
        return F.leaky_relu(x, (lower + upper) / 2)
    slopes = torch.rand(x.shape, dtype=x.dtype, device=x.device, generator=generator) * (upper - lower) + lower
    return torch.where(x > 0, x, x * slopes)
