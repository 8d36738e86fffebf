"""Checks on a reference, made after a result has differed from it and before the result is called wrong.

A loop or a finite difference is evidence only if the function gives one definite answer for its inputs. Many do not:

- `empty_like` returns whatever was in memory, and `as_strided` reads the memory layout (`arbitrary_result`).
- `argmax` at a tie, or the inverse of a nearly singular matrix, jumps when an input moves by a rounding error
  (`is_sensitive`).
- A sum that cancels loses most of its digits in float32 (`loses_precision`, `error_persists`), and a large power
  leaves its range (`without_overflow`).
- `scatter` with a repeated index keeps any one of the writes (`has_repeated_indices`, `overwrites`).

No check knows an operator by name. Each runs an experiment on the function, and most ask whether the noise that they
find is large enough to account for the mismatch (`explains`).
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from opmatrix.engine.call import attempt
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
from opmatrix.engine.problem import Problem, Tensors
from opmatrix.internals.functorch import filling_new_memory
from opmatrix.internals.tensors import is_inexact
from opmatrix.model.causes import Reason

_MOST_ELEMENTS_TRIED = 2000


def explains(noise: float, error: float) -> bool:
    """Whether a reference with a relative error of `noise` could account for `error`, with a margin of six times."""
    return noise * 6 > min(error, 1.0)


def arbitrary_result(problem: Problem) -> Reason | None:
    """Whether the result depends on uninitialised memory or on the inputs' layout. None if on their values alone."""
    experiments = {
        Reason.NOT_REPEATABLE: lambda: _with_filled_memory(problem),
        Reason.LAYOUT: lambda: problem.call([_spread_out(tensor) for tensor in problem.inputs]),
    }
    for reason, experiment in experiments.items():
        again = attempt(experiment)  # an error here is no sign of an arbitrary result
        if again is not None and not _agree(again, problem.outputs):
            return reason
    return None


def _agree(one: Tensors, other: Tensors) -> bool:
    return compare(one, other).same or (len(one) == len(other) and all(map(identical, one, other)))


def is_sensitive(problem: Problem, mismatch: Comparison, compute: Callable[[Tensors], Tensors] | None = None) -> bool:
    """Whether moving the inputs by a rounding error changes the result about as much as the mismatch."""
    outputs = compute(problem.inputs) if compute else problem.outputs
    tolerance = tolerance_for(*problem.inputs, *outputs)
    for inputs in _points_near(problem.inputs, (1, 2)):
        again = attempt(compute or problem.call, inputs)
        if again is not None and not all(map(identical, again, outputs)):
            moved = compare(again, outputs, tolerance)
            if not moved.same and explains(moved.error, mismatch.error):
                return True
    return False


def loses_precision(problem: Problem, mismatch: Comparison) -> bool:
    """Whether the problem's own outputs differ from their float64 values by about as much as the mismatch."""
    float64 = problem.in_double()
    outputs = attempt(lambda: float64 and float64.outputs)
    if not outputs:
        return False
    lost = compare_values(problem.outputs, outputs, tolerance_for(*problem.inputs, *problem.outputs))
    return not lost.same and explains(lost.error, mismatch.error)


WITHOUT_OVERFLOW_SOURCE = [
    "fits = [e.where(a.isfinite(), 32 * e).to(a.dtype).isfinite() for a, e in zip(actual, expected)]  # no overflow",
    "actual, expected = ([t[mask] for t, mask in zip(side, fits)] for side in (actual, expected))",
]


def without_overflow(outputs: Tensors, float64: Tensors) -> tuple[Tensors, Tensors]:
    """Both results, with zeros for the elements that overflow the outputs' dtype, which no formula could give.

    A tangent can be as small as 1/32, and the slope overflows before it is multiplied by that. So an output that is
    not finite also counts as an overflow if 32 times its right value would be one.
    """
    actual, expected = list(outputs), list(float64)
    for index, (output, exact) in enumerate(zip(outputs, float64, strict=True)):
        if not all_finite([(32 * exact).to(output.dtype)]):
            output, exact = output.to_dense(), exact.to_dense()
            fits = exact.where(output.isfinite(), 32 * exact).to(output.dtype).isfinite()
            actual[index], expected[index] = output.where(fits, 0), exact.where(fits, 0)
    return tuple(actual), tuple(expected)


def error_persists(problem: Problem) -> bool:
    """Whether the gap to float64 stays the same at points nearby. A wrong formula's does, and rounding noise varies."""

    def gap(inputs: Tensors) -> Tensor:
        moved = problem.at(inputs)
        actual, expected = without_overflow(moved.outputs, (moved.in_double() or moved).outputs)
        gaps = [flat(one) - flat(other) for one, other in zip(actual, expected, strict=True)]
        return torch.cat(gaps).nan_to_num(1e30, 1e30, -1e30)

    here = gap(problem.inputs)
    nearby = (attempt(gap, inputs) for inputs in _points_near(problem.inputs, (3, 4), at_least=1e-4))
    return not any(there is not None and (there - here).abs().max() > here.abs().max() / 4 for there in nearby)


def resolution(outputs: Sequence[Tensor]) -> float:
    """The gap between neighbouring floats at the largest of these values."""
    floats = [output for output in outputs if is_inexact(output) and output.numel()]
    return max((float(flat(x).abs().nan_to_num(0, 0).max()) * torch.finfo(x.dtype).eps for x in floats), default=0.0)


def has_repeated_indices(inputs: Sequence[Tensor]) -> bool:
    """Whether an integer input repeats a value. If it is an index, torch does not say which write to it wins."""
    dense = (tensor for tensor in inputs if tensor.layout == torch.strided)
    indices = [tensor.cpu() for tensor in dense if tensor.dtype in (torch.int32, torch.int64)]
    return any(tensor.unique().numel() < tensor.numel() for tensor in indices)


def overwrites(problem: Problem, wrt: Sequence[int], gradients: Tensors) -> bool:
    """Whether an input element has a gradient but no effect on the outputs, as when a later write replaces it."""
    pairs = zip(wrt, gradients, strict=True)
    nonzero = [(index, tuple(where)) for index, gradient in pairs for where in gradient.to_dense().nonzero().tolist()]
    if len(nonzero) > _MOST_ELEMENTS_TRIED:
        return True
    for index, where in nonzero:
        inputs = list(problem.inputs)
        inputs[index] = inputs[index].clone()
        inputs[index][where] += 1
        again = attempt(problem.call, inputs)
        if again is not None and all(map(identical, again, problem.outputs)):
            return True
    return False


def looks_half_precision(values: Sequence[Tensor]) -> bool:
    """Whether every value fits 16 bits exactly, as when an operator computes in half precision inside."""
    floats = [tensor for tensor in values if tensor.is_floating_point()]
    return bool(floats) and any(
        all(identical(tensor.to(half).to(tensor.dtype), tensor) for tensor in floats)
        for half in (torch.bfloat16, torch.float16)
    )


def _with_filled_memory(problem: Problem) -> Tensors:
    with filling_new_memory():
        return problem.call(problem.inputs)


def _spread_out(tensor: Tensor) -> Tensor:
    """The same values in another layout: at an offset, and with gaps between them."""
    if tensor.layout != torch.strided:
        return tensor
    return torch.stack([torch.ones_like(tensor), tensor], dim=-1).contiguous()[..., 1]


def _points_near(inputs: Tensors, seeds: Sequence[int], at_least: float = 0.0) -> Iterator[Tensors]:
    """The inputs, moved both ways along random directions by a few rounding errors, or by `at_least` of their size."""

    def moved(tensor: Tensor, seed: int, sign: int) -> Tensor:
        if not is_inexact(tensor) or tensor.layout != torch.strided or tensor.element_size() == 1:
            return tensor
        size = {DOUBLE: 1e-11, SINGLE: 1e-6}.get(tolerance_for(tensor)) or torch.finfo(tensor.dtype).eps
        # The larger move leaves zeros where they are, since a zero may be what causes the fault.
        magnitude = tensor.abs() if at_least else tensor.abs() + 1e-3
        return tensor + directions([tensor], seed)[0] * (sign * max(size, at_least)) * magnitude

    for seed, sign in product(seeds, (1, -1)):
        yield tuple(moved(tensor, seed + 8 * index, sign) for index, tensor in enumerate(inputs))
