"""Reasons not to trust a reference. They are looked for after a miss, before anything is called wrong."""

from collections.abc import Callable, Sequence

import torch

from opmatrix.engine.compare import DOUBLE, compare, identical, is_inexact, tolerance_for
from opmatrix.probe.problem import Problem, Tensors, directions

_MOST_ELEMENTS_TRIED = 2000
_Function = Callable[..., Tensors]


def doubt_about(function: _Function, inputs: Sequence[torch.Tensor], *, nudge: bool) -> str | None:
    """Why the plain result is no fixed function of the inputs' values, if it is not."""
    expected = function(*inputs)
    trials: dict[str, Callable[[], Tensors]] = {
        "the result holds uninitialised memory, or differs from run to run": lambda: _with_filled_memory(
            function, inputs
        ),
        "the result depends on the inputs' memory layout": lambda: function(*map(_spread_out, inputs)),
    }
    if nudge:
        trials["the result jumps when the inputs move by a rounding error"] = lambda: function(*_nudged(inputs))
    for doubt, trial in trials.items():
        try:
            again = trial()
        except Exception:
            continue  # refusing such inputs is no sign of an arbitrary result
        if not compare(again, expected).same:
            return doubt
    return None


def has_repeated_indices(inputs: Sequence[torch.Tensor]) -> bool:
    """Where two writes meet, which one wins is left open, and derivative formulas assume that they do not meet."""
    indices = [each for each in inputs if each.dtype in (torch.int32, torch.int64) and each.layout == torch.strided]
    return any(each.unique().numel() < each.numel() for each in indices)


def overwrites(problem: Problem, gradients: Tensors) -> bool:
    """Whether reverse mode credits an input element that has no effect, as it does where a later write wins."""
    function = problem.of_primals(problem.first)
    credited = [(place, tuple(where)) for place, each in enumerate(gradients) for where in each.nonzero().tolist()]
    for place, where in credited[:_MOST_ELEMENTS_TRIED]:
        primals = [primal.clone() for primal in problem.primals]
        primals[place][where] += 1
        if all(map(identical, function(*primals), problem.outputs)):
            return True
    return len(credited) > _MOST_ELEMENTS_TRIED


def looks_half_precision(values: Sequence[torch.Tensor]) -> bool:
    """Whether 16 bits hold every value, as when an operator computes in them whatever dtype it is given."""
    floats = [each for each in values if each.is_floating_point()]
    kinds = (torch.bfloat16, torch.float16)
    return bool(floats) and any(all(identical(each.to(kind).to(each.dtype), each) for each in floats) for kind in kinds)


def _with_filled_memory(function: _Function, inputs: Sequence[torch.Tensor]) -> Tensors:
    torch.use_deterministic_algorithms(True, warn_only=True)  # new memory is then filled with NaN
    try:
        return function(*inputs)
    finally:
        torch.use_deterministic_algorithms(False)


def _spread_out(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, at an offset and with gaps between them."""
    if tensor.layout != torch.strided:
        return tensor
    return torch.stack([torch.ones_like(tensor), tensor], dim=-1).contiguous()[..., 1]


def _nudged(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    def nudged(index: int, tensor: torch.Tensor) -> torch.Tensor:
        size = 1e-11 if tolerance_for(tensor) is DOUBLE else 1e-6
        return tensor + directions([tensor], seed=index)[0] * size * (tensor.abs() + 1e-3)

    return [nudged(index, each) if is_inexact(each) else each for index, each in enumerate(inputs)]
