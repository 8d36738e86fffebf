"""Random operators that fill a tensor in place, which vmap refuses when only the noise has a batch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.polyfills.batching import run_on_sample, with_levels
from opmatrix.polyfills.calls import batch_levels
from opmatrix.polyfills.rule import Rule, Values


def with_own_noise(x: Tensor) -> Tensor:
    """The same numbers, with the batch of every level of vmap whose samples draw their own noise."""
    return with_levels(x, dispatch.levels_that_draw_apart())


def shares_input_but_not_noise(x: Tensor) -> bool:
    return not batch_levels(x).issuperset(dispatch.levels_that_draw_apart())


shared_input = Rule(
    "noise_for_shared_input",
    "gumbel_softmax raises when samples share their logits and draw their own noise.",
    lambda values: torch.vmap(lambda x: F.gumbel_softmax(values(0)) * x, randomness="different")(values(2)),
)


@shared_input.patches("torch.nn.functional.gumbel_softmax")
def gumbel_softmax(original: Callable[..., Tensor], logits: Tensor, *args: Any, **kwargs: Any) -> Any:
    return original(with_own_noise(logits), *args, **kwargs) if shares_input_but_not_noise(logits) else NotImplemented


def _rrelu_case(values: Values) -> None:
    torch.vmap(F.rrelu)(values(2, 3))


rrelu = Rule("rrelu", "rrelu raises under vmap.", _rrelu_case)


@rrelu.intercepts("rrelu", when=lambda *args: min(dispatch.vmap_sizes().values(), default=0) > 0)
def random_leaky_relu(overload: dispatch.Overload, x: Tensor, *options: Any) -> Tensor:
    lower, upper, training, generator = options
    run_on_sample(overload, (x, lower, upper, False, None), {})
    if not training:
        return F.leaky_relu(x, (lower + upper) / 2)
    levels = dispatch.levels_that_draw_apart()
    if len(levels) < len(dispatch.vmap_sizes()):  # the samples share their draws, or vmap refuses to make any
        slopes = torch.rand(x.shape, dtype=x.dtype, device=x.device, generator=generator) * (upper - lower) + lower
        return torch.where(x > 0, x, x * slopes)
    # The kernel draws element by element, so on the whole batch it draws what a loop would.
    whole, dims = dispatch.unwrap(with_own_noise(x))
    with dispatch.outside_transforms():
        for position, dim in enumerate(dims.values()):
            whole = whole.movedim(position + dim, position)
        slopes = torch.empty(whole.shape, dtype=x.dtype, device=x.device)
        torch.ops.aten.rrelu_with_noise(whole.contiguous(), slopes, *options)
    for level in levels:
        slopes = dispatch.add_batch(slopes, level)
    return x * slopes
