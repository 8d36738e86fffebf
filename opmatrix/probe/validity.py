"""Whether a changed sample is still a call that its operator is meant to take."""

import torch
from torch import Tensor

from opmatrix.engine.compare import SINGLE, all_finite, compare, compare_types, compare_values, identical
from opmatrix.engine.observe import attempt
from opmatrix.engine.problem import Problem, Tensors, merged
from opmatrix.internals.tensors import inexact, is_inexact
from opmatrix.probe.prepare import PreparedSample
from opmatrix.probe.samples import Sample


def is_well_formed(original: Sample, changed: Sample) -> bool:
    """Whether the meta device accepts the new types. It checks what some kernels trust, and would write beyond."""

    def runs(sample: Sample) -> bool:
        return attempt(lambda: sample.call([tensor.to("meta") for tensor in sample.first]) is None) is not None

    return len(original.first) == 1 or runs(changed) or not runs(original)


def _has_meant_dtypes(original: PreparedSample, sample: Sample) -> bool:
    """Kernels that do not check a dtype misread an argument, or cast it and drop its imaginary part."""
    pairs = list(zip(original.problem.inputs, sample.first, strict=True))
    floats = [new for old, new in pairs if is_inexact(old)]
    if len({tensor.dtype for tensor in floats}) < 2:
        return True
    if not is_well_formed(original.sample, sample):
        return False
    if not original.problem.has_values or not any(new.is_complex() and not old.is_complex() for old, new in pairs):
        return True
    return not compare(original.problem.call(sample.first), original.problem.outputs).same


def has_meant_arguments(original: PreparedSample, sample: Sample) -> bool:
    """Kernels that do not check a shape ignore part of a larger argument, or read past the end of a smaller one."""
    problem, inputs = original.problem, sample.first
    changed = [index for index, old in enumerate(problem.inputs) if old.shape != inputs[index].shape]
    if not changed or len(inputs) == 1:
        return _has_meant_dtypes(original, sample)
    reranked = [index for index in changed if inputs[index].dim() != problem.inputs[index].dim()]
    if original.written.intersection(reranked if len(changed) > 1 else changed) - {0}:
        return False  # a kernel that trusts its size would write past its end
    if not is_well_formed(original.sample, sample):
        return False
    outputs = problem.call(inputs)

    def with_input(index: int, tensor: Tensor) -> Tensors | None:
        return attempt(problem.call, merged(inputs, [index], [tensor]))

    if grown := [index for index in reranked if inputs[index].dim() > problem.inputs[index].dim()]:
        part = with_input(grown[0], inputs[grown[0]][0])
        if part is None or not compare_types(outputs, part).same:
            return True
        return problem.has_values and not all(map(identical, outputs, part))
    if len(changed) > 1 or [output.shape for output in outputs] != [output.shape for output in problem.outputs]:
        return True
    # With results of the same shapes, the smaller argument has to act as if it were broadcast.
    (index,) = changed
    expanded = with_input(index, inputs[index].expand(problem.inputs[index].shape).contiguous())
    return expanded is not None and not (problem.has_values and compare_values(outputs, expanded, SINGLE).different)


def leaves_domain(original: Problem, changed: Problem) -> bool:
    """Whether the result is no longer finite, or a status such as the `info` of `cholesky_ex` no longer zero."""
    if changed.has_values and not all_finite(inexact(changed.outputs)) and all_finite(inexact(original.outputs)):
        return True
    pairs = zip(original.outputs, changed.outputs, strict=False)
    return len(original.outputs) > 1 and any(
        new.dtype == torch.int32 and new.any() and not old.any() for old, new in pairs
    )


def factors_degenerate_matrix(problem: Problem) -> bool:
    """The factors of a matrix with a zero or a repeated singular value are not unique, and have no derivative."""
    matrix, outputs = problem.inputs[0], inexact(problem.outputs)
    if matrix.dim() < 2 or matrix.layout != torch.strided or not inexact([matrix]) or len(problem.inputs) > 1:
        return False
    if len(outputs) < 2 or all(output.dim() < matrix.dim() for output in outputs):
        return False
    values = torch.linalg.svdvals(matrix.cpu().to(torch.promote_types(matrix.dtype, torch.float32)))
    gaps = torch.cat([-values.diff(), values[..., -1:]], -1)
    return bool((gaps <= 1e-3 * values[..., :1]).any())
