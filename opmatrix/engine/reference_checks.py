"""Reasons not to trust a reference. They are looked for after a miss, before anything is called wrong."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opmatrix.engine.compare import (
    DOUBLE,
    SINGLE,
    Comparison,
    all_finite,
    compare,
    compare_values,
    flat,
    identical,
    tolerance_for,
)
from opmatrix.engine.directions import directions
from opmatrix.engine.observe import attempt
from opmatrix.engine.problem import Problem, Tensors
from opmatrix.internals.functorch import set_deterministic
from opmatrix.internals.tensors import is_inexact
from opmatrix.model.causes import Reason

_MOST_ELEMENTS_TRIED = 2000


def explains(noise: float, miss: Comparison) -> bool:
    """Whether a reference that is uncertain by `noise` could account for the miss."""
    return noise * 6 > min(miss.error, 1.0)


def arbitrary_result(problem: Problem) -> Reason | None:
    """Why the result is no fixed function of the inputs' values, if it is not."""
    trials = {
        Reason.NOT_REPEATABLE: lambda: _with_filled_memory(problem),
        Reason.LAYOUT: lambda: problem.call([_spread_out(tensor) for tensor in problem.inputs]),
    }
    for reason, trial in trials.items():
        again = attempt(trial)  # refusing such inputs is no sign of an arbitrary result
        if again is not None and not _agree(again, problem.outputs):
            return reason
    return None


def _agree(one: Tensors, other: Tensors) -> bool:
    return compare(one, other).same or (len(one) == len(other) and all(map(identical, one, other)))


def is_sensitive(problem: Problem, miss: Comparison, compute: Callable[[Tensors], Tensors] | None = None) -> bool:
    """Whether moving the inputs by a rounding error, either way, moves the result about as far as the miss."""
    outputs = compute(problem.inputs) if compute else problem.outputs
    tolerance = tolerance_for(*problem.inputs, *outputs)
    for seed in (1, 2):
        for sign in (1, -1):
            again = attempt(compute or problem.call, _nudged(problem.inputs, seed, sign))
            if again is None or all(map(identical, again, outputs)):
                continue
            moved = compare(again, outputs, tolerance)
            if not moved.same and explains(moved.error, miss):
                return True
    return False


def loses_precision(problem: Problem, miss: Comparison) -> bool:
    """Whether the plain result itself is about as far from its double-precision value as the miss."""
    wide = problem.in_double()
    outputs = attempt(lambda: wide and wide.outputs)
    if not outputs:
        return False
    lost = compare_values(problem.outputs, outputs, tolerance_for(*problem.inputs, *problem.outputs))
    return not lost.same and explains(lost.error, miss)


def overflows(exact: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Whether the right values lie beyond the range of the outputs' dtypes, where no formula could give them."""
    return not all_finite([value.to(output.dtype) for value, output in zip(exact, outputs, strict=True)])


def error_persists(problem: Problem) -> bool:
    """Whether the result's gap to double precision is the same at points nearby, as a fault's is and noise's is not."""

    def gap(inputs: Tensors) -> Tensor:
        narrow = problem.at(inputs)
        wide = narrow.in_double() or narrow
        gaps = [flat(one) - flat(other) for one, other in zip(narrow.outputs, wide.outputs, strict=True)]
        return torch.cat(gaps).nan_to_num(1e30, 1e30, -1e30)

    here = gap(problem.inputs)
    for seed in (3, 4):
        for sign in (1, -1):
            there = attempt(gap, _nudged(problem.inputs, seed, sign, at_least=1e-4))
            if there is not None and (there - here).abs().max() > here.abs().max() / 4:
                return False
    return True


def resolution(outputs: Sequence[Tensor]) -> float:
    """The smallest change that the largest of these values can show."""
    floats = [output for output in outputs if is_inexact(output) and output.numel()]
    return max((float(flat(x).abs().nan_to_num(0, 0).max()) * torch.finfo(x.dtype).eps for x in floats), default=0.0)


def has_repeated_indices(inputs: Sequence[Tensor]) -> bool:
    """Where two writes meet, which one wins is left open, and derivative formulas assume that they do not meet."""
    dense = (tensor for tensor in inputs if tensor.layout == torch.strided)
    indices = [tensor.cpu() for tensor in dense if tensor.dtype in (torch.int32, torch.int64)]
    return any(tensor.unique().numel() < tensor.numel() for tensor in indices)


def overwrites(problem: Problem, wrt: Sequence[int], gradients: Tensors) -> bool:
    """Whether reverse mode credits an input element that has no effect, as it does where a later write wins."""
    pairs = zip(wrt, gradients, strict=True)
    credited = [(index, tuple(where)) for index, gradient in pairs for where in gradient.to_dense().nonzero().tolist()]
    if len(credited) > _MOST_ELEMENTS_TRIED:
        return True
    for index, where in credited:
        inputs = list(problem.inputs)
        inputs[index] = inputs[index].clone()
        inputs[index][where] += 1
        again = attempt(problem.call, inputs)
        if again is not None and all(map(identical, again, problem.outputs)):
            return True
    return False


def looks_half_precision(values: Sequence[Tensor]) -> bool:
    """Whether 16 bits hold every value, as when an operator computes in them whatever dtype it is given."""
    floats = [tensor for tensor in values if tensor.is_floating_point()]
    return bool(floats) and any(
        all(identical(tensor.to(half).to(tensor.dtype), tensor) for tensor in floats)
        for half in (torch.bfloat16, torch.float16)
    )


def _with_filled_memory(problem: Problem) -> Tensors:
    enabled, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    set_deterministic(True, warn_only=True)  # new memory is then filled with NaN
    try:
        return problem.call(problem.inputs)
    finally:
        set_deterministic(enabled, warn_only=warn_only)


def _spread_out(tensor: Tensor) -> Tensor:
    """The same values, at an offset and with gaps between them."""
    if tensor.layout != torch.strided:
        return tensor
    return torch.stack([torch.ones_like(tensor), tensor], dim=-1).contiguous()[..., 1]


def _nudged(inputs: Tensors, seed: int, sign: int, at_least: float = 0.0) -> Tensors:
    """Each moved by a few of its rounding errors, or by `at_least` of its size."""

    def nudged(index: int, tensor: Tensor) -> Tensor:
        if not is_inexact(tensor) or tensor.layout != torch.strided or tensor.element_size() == 1:
            return tensor
        size = {DOUBLE: 1e-11, SINGLE: 1e-6}.get(tolerance_for(tensor)) or torch.finfo(tensor.dtype).eps
        magnitude = tensor.abs() if at_least else tensor.abs() + 1e-3  # a zero that is the trigger stays one
        return tensor + directions([tensor], seed + 8 * index)[0] * (sign * max(size, at_least)) * magnitude

    return tuple(nudged(index, tensor) for index, tensor in enumerate(inputs))
