"""Edge inputs: a sample with its values, shapes, dtypes or layouts changed in one way.

OpInfo samples are random and well-behaved, so they miss faults at an exact zero, a tie, or a shape that happens to
broadcast. The first half of this file makes such changes, with no knowledge of the operator. Many of them give a call
that the operator was never meant to take. Most of those raise and are dropped, but some kernels check nothing: they
ignore part of an argument, or read past its end. The second half detects those calls, so that their results are not
reported as faults. `known_issues.py` decides which edges run under which transforms.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from opmatrix.engine.call import attempt
from opmatrix.engine.compare import SINGLE, all_finite, compare, compare_types, identical
from opmatrix.engine.directions import is_hermitian, structures_of
from opmatrix.engine.problem import Problem, Tensors, merged
from opmatrix.internals.tensors import inexact, is_inexact
from opmatrix.probe.calls import SampleCall
from opmatrix.probe.prepare import PreparedSample
from opmatrix.probe.samples import Sample

Edge = tuple[str, Callable[[], Sample | None]]
"""A key of TRIGGERS, and a function that makes the changed sample. Most edges are never tried, so that is lazy."""
_MOST_INPUTS = 3
_FLOATS = (torch.float32, torch.float64)
_RUNS_ON_META: WeakKeyDictionary[SampleCall, bool] = WeakKeyDictionary()
"""Whether the meta device takes a sample's own call. Meta kernels are slow, and each edge of the sample asks."""


def _inputs(sample: Sample) -> list[int]:
    """The indices of the first few dense arguments. A module's parameters are never among them."""
    own = range(len(sample.first) - sample.parameter_count)
    return [index for index in own if sample.first[index].layout == torch.strided][:_MOST_INPUTS]


def _floats(sample: Sample) -> list[int]:
    return [index for index in _inputs(sample) if sample.first[index].dtype in _FLOATS]


def _all_floats(sample: Sample) -> list[int]:
    return [index for index, x in enumerate(sample.first) if x.layout == torch.strided and x.dtype in _FLOATS]


def _each_and_all(indices: list[int]) -> list[list[int]]:
    return [[index] for index in indices] + ([indices] if len(indices) > 1 else [])


def _with_elements(tensor: Tensor, where: slice, value: float | Tensor) -> Tensor:
    elements = tensor.flatten().clone()
    elements[where] = value
    return elements.reshape(tensor.shape)


def _singular(matrix: Tensor) -> Tensor:
    if not matrix.triu(1).any() or not matrix.tril(-1).any():
        return torch.cat([matrix[..., :-1, :], matrix[..., -1:, :] * 0], -2)
    order = [*range(matrix.shape[-1] - 1), 0]  # repeats a row and a column, which keeps a symmetric matrix so
    return matrix[..., order, :][..., order]


def _eye(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device).expand_as(matrix).clone()


def _scaled(tensor: Tensor, scales: list[float]) -> Tensor:
    pattern = torch.tensor(scales, dtype=tensor.dtype, device=tensor.device).repeat(tensor.numel())
    return tensor * pattern[: tensor.numel()].reshape(tensor.shape)


def _whole_numbers(tensor: Tensor) -> Tensor:
    return tensor.abs().ceil().clamp(1, 3) * tensor.sign()


_VALUES: list[tuple[str, Callable[[Tensor], Tensor]]] = [
    ("zero", lambda x: _with_elements(x, slice(x.numel() // 2, x.numel() // 2 + 1), 0)),
    ("all_zero", torch.zeros_like),
    ("ties", lambda x: _with_elements(x, slice(None), x.flatten()[0])),
    ("whole_numbers", _whole_numbers),
    ("wide_range", lambda x: x * 64),
    ("zero", lambda x: _with_elements(x, slice(0, 2), 0)),
    ("whole_numbers", torch.ones_like),
    ("wide_range", lambda x: _scaled(x, [64, 1 / 64, 1])),
]


def _in_structure(sample: Sample, change: Callable[[Tensor], Tensor], indices: list[int]) -> Sample | None:
    """The changed sample, or None if a tensor has lost its structure."""
    edge = sample.mapped(change, indices)
    return edge if keeps_structure(sample, edge) else None


def _with_lasting_zeros(sample: Sample, index: int) -> Sample:
    """Zeros in every other place of one input, as in a one-hot target.

    They come from a `relu` inside the function, so no direction moves them. A target's domain ends at zero, where
    finite differences of a plain zero would step outside it and prove nothing.
    """
    signed = sample.mapped(lambda x: _scaled(x.abs(), [1, -1]), [index])
    return _changed_inside(signed, {index: "{}.relu()"})


def value_edges(sample: Sample) -> Iterator[Edge]:
    floats = _floats(sample)
    for index in floats[1:2]:
        own, other = sample.first[index], sample.first[floats[0]]
        if own.shape[-1:] == other.shape[-1:] and (own.min() < 0 or other.min() >= 0):  # keep a positive input positive
            yield "ties", partial(sample.with_input, index, sample.first[floats[0]], sample.second[floats[0]])
        yield "zero_target", partial(_with_lasting_zeros, sample, index)
    for trigger, change in _VALUES:
        for indices in _each_and_all(floats):
            yield trigger, partial(_in_structure, sample, change, indices)
    for index in floats:
        shape = sample.first[index].shape
        if len(shape) > 1 and shape[-1] == shape[-2] > 1:
            yield "identity", partial(sample.mapped, _eye, [index])
            yield "singular", partial(_in_structure, sample, _singular, [index])


def _resized(size: int, tensor: Tensor) -> Tensor:
    """The tensor with each dimension cut or repeated to `size`. Sizes of 1 stay, and indices stay in range."""
    if tensor.layout != torch.strided:
        return tensor
    repeats = any(1 < length < size for length in tensor.shape)
    for dim, length in enumerate(tensor.shape):
        if length > 1:
            tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % length)
    if is_inexact(tensor):
        return _scaled(tensor, [1, 0.75, 0.5, 0.875, 0.625]) if repeats else tensor  # repeated rows must differ
    return tensor if tensor.dtype == torch.bool else tensor.clamp(1 - size, size - 1)


def _with_leading_dim(sample: Sample, index: int, size: int) -> Sample:
    draws = (sample.first[index], sample.second[index])
    first, second = (torch.stack([draws[(start + min(row, 1)) % 2] for row in range(size)]) for start in (0, 1))
    return sample.with_input(index, first, second)


def _equal_sizes(sample: Sample, size: int, longer: int | None) -> Sample:
    """A sample whose sizes are all equal. The input at `longer`, if any, also gets another dimension."""
    square = sample.mapped(partial(_resized, size))
    return square if longer is None else _with_leading_dim(square, longer, size)


def _vectors_beside_matrices(sample: Sample, size: int, index: int) -> Sample:
    """Equal sizes, with one dimension less at `index`.

    Some operators tell vectors from a matrix by comparing shapes, and a batch dimension then changes what they read.
    """
    return _equal_sizes(sample, size, None).mapped(lambda x: x[..., 0], [index])


def _first_element(tensor: Tensor) -> Tensor:
    return tensor[(0,) * tensor.dim()]


def shape_edges(sample: Sample) -> Iterator[Edge]:
    """Other shapes. A smaller argument is a view, so a kernel that reads past its end stays in valid memory."""
    if any(tensor.dtype == torch.int32 for tensor in sample.first):
        return  # pivots and offsets, which kernels trust to fit the other arguments
    inputs = _inputs(sample)
    if len(inputs) == 2 and _floats(sample) == inputs:
        yield (
            "zero_dim",
            lambda: _changed_inside(replace(sample.mapped(_first_element, inputs), differentiable=(0,)), {1: "0.25"}),
        )
    for index in reversed(inputs):
        shape = sample.first[index].shape
        yield "more_dims", partial(_with_leading_dim, sample, index, 2)
        if shape:
            yield "zero_dim", partial(sample.mapped, _first_element, [index])
        for dim in (0, -1) if len(shape) > 1 else ():
            yield "fewer_dims", partial(sample.mapped, partial(torch.select, dim=dim, index=0), [index])
        for dim in sorted({0, len(shape) - 1}) if len(sample.first) > 1 and shape else ():
            if shape[dim] > 1:
                yield "broadcast", partial(sample.mapped, partial(torch.narrow, dim=dim, start=0, length=1), [index])
    for size in () if sample.parameter_count else (2, 3):
        for longer in [*(inputs[::-1] if len(inputs) > 1 else ()), None]:
            yield "equal_sizes", partial(_equal_sizes, sample, size, longer)
        if len(inputs) > 1 and sample.first[inputs[0]].dim() > 1:
            yield "vector_or_matrix", partial(_vectors_beside_matrices, sample, size, inputs[1])


def _complex(sample: Sample, indices: list[int]) -> Sample:
    def with_phase(real: Tensor, other: Tensor) -> Tensor:
        imaginary = other / 2 + 0.125 * (real != 0)
        if is_hermitian(real) and real.triu(1).any():
            imaginary = (imaginary.triu(1) - imaginary.triu(1).mT) / 8  # Hermitian, and still definite
        elif real.shape[-2:-1] == real.shape[-1:] and structures_of(real):
            imaginary = imaginary - imaginary * _eye(real)  # a factor's diagonal is real
        return torch.complex(real, imaginary)

    for index in indices:
        first, second = sample.first[index], sample.second[index]
        sample = sample.with_input(index, with_phase(first, second), with_phase(second, first))
    return sample


def _ignores_dtypes(sample: Sample) -> bool:
    """Whether other dtypes would show nothing: a `dtype` option casts the input, and scalars may take a shortcut."""
    return "dtype" in sample.call.kwargs or all(tensor.numel() == 1 for tensor in sample.first)


def _other_precision(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.dtype == torch.float32 else tensor.float()


def _in_integers(sample: Sample, index: int) -> Sample:
    whole = sample.mapped(lambda x: _whole_numbers(x).long(), [index])
    return replace(whole, differentiable=tuple(other for other in sample.differentiable if other != index))


def _conjugate_views(sample: Sample, indices: list[int]) -> Sample:
    """Complex inputs that are conjugate views before the transform sees them. Their tangents are not."""
    return _complex(sample, _all_floats(sample)).mapped(lambda x: x.conj_physical().conj(), indices)


def dtype_edges(sample: Sample) -> Iterator[Edge]:
    floats, everything = _floats(sample), _all_floats(sample)
    inexact_inputs = [index for index in _inputs(sample) if index in floats or sample.first[index].is_complex()]
    if inexact_inputs and not _ignores_dtypes(sample):
        yield "conjugate_view", partial(_conjugate_views, sample, inexact_inputs)
    if not floats or _ignores_dtypes(sample):
        return
    autocast = replace(sample.call, autocast=((sample.first[0].device.type, torch.bfloat16),))
    yield "complex", partial(_complex, sample, everything)
    yield "autocast", partial(replace, sample, call=autocast, has_values=False)
    for index in floats if len(everything) > 1 else ():
        yield "mixed_precision", partial(sample.mapped, _other_precision, [index])
        yield "real_and_complex", partial(_complex, sample, [index])
        if index != floats[0]:
            yield "real_and_integer", partial(_in_integers, sample, index)
        if any(sample.first[other].dim() for other in everything if other != index):
            yield "zero_dim_promotion", partial(sample.mapped, lambda x: _other_precision(_first_element(x)), [index])
    if sample.parameter_count or len(floats) > 2:
        yield "mixed_precision", lambda: replace(sample.mapped(Tensor.bfloat16, floats[:1]), has_values=False)


def _changed_inside(sample: Sample, changes: dict[int, str]) -> Sample:
    return replace(sample, call=replace(sample.call, changes=changes))


def _conjugated(sample: Sample, indices: list[int]) -> Sample:
    return _changed_inside(_complex(sample, _all_floats(sample)), dict.fromkeys(indices, "{}.conj()"))


def layout_edges(sample: Sample) -> Iterator[Edge]:
    """Other layouts. Strides are changed inside the transformed function, since stacking a batch would undo them."""
    floats, shapes = _floats(sample), {index: sample.first[index].shape for index in _inputs(sample)}
    if matrices := [index for index, shape in shapes.items() if len(shape) > 1 and min(shape[-2:]) > 1]:
        yield "transposed", partial(_changed_inside, sample, dict.fromkeys(matrices, "{}.mT.contiguous().mT"))
    if images := [index for index in floats if len(shapes[index]) in (4, 5) and shapes[index][1] > 1]:
        yield (
            "channels_last",
            partial(_changed_inside, sample, {images[0]: "{}.movedim(1, -1).contiguous().movedim(-1, 1)"}),
        )
    for indices in [] if _ignores_dtypes(sample) else _each_and_all(floats):
        yield "conjugated", partial(_conjugated, sample, indices)
    for index in floats[:2]:
        if len(shapes[index]) == 2:
            yield "sparse", partial(sample.mapped, Tensor.to_sparse, [index])


def keeps_structure(original: Sample, changed: Sample) -> bool:
    """Whether symmetric matrices are still symmetric, and so on. An operator such as `cholesky` expects that."""
    pairs = zip(original.first, changed.first, strict=True)
    return all(old is new or structures_of(old) <= structures_of(new) for old, new in pairs)


def is_well_formed(original: Sample, changed: Sample) -> bool:
    """Whether the meta device accepts the new shapes and dtypes. It makes checks that some real kernels skip."""

    def runs(sample: Sample) -> bool:
        return attempt(lambda: sample.call([tensor.to("meta") for tensor in sample.first]) is None) is not None

    if len(original.first) == 1:
        return True
    if original.call not in _RUNS_ON_META:
        _RUNS_ON_META[original.call] = runs(original)
    return not _RUNS_ON_META[original.call] or runs(changed)


def _respects_dtypes(original: PreparedSample, sample: Sample) -> bool:
    """Whether mixed dtypes are valid here. A kernel may misread an argument, or drop its imaginary part."""
    pairs = list(zip(original.problem.inputs, sample.first, strict=True))
    floats = [new for old, new in pairs if is_inexact(old)]
    if len({tensor.dtype for tensor in floats}) < 2:
        return True
    if not is_well_formed(original.sample, sample):
        return False
    if not original.problem.has_values or not any(new.is_complex() and not old.is_complex() for old, new in pairs):
        return True
    return not compare(original.problem.call(sample.first), original.problem.outputs).same


def uses_its_arguments(original: PreparedSample, sample: Sample) -> bool:
    """Whether the call reads each changed argument properly, neither ignoring a part nor reading past its end."""
    problem, inputs = original.problem, sample.first
    changed = [index for index, old in enumerate(problem.inputs) if old.shape != inputs[index].shape]
    if not changed or len(inputs) == 1:
        return _respects_dtypes(original, sample)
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
    if len(changed) > 1 and len(reranked) != 1:
        return True
    # With results of the same shapes, the smaller argument has to act as if it were broadcast.
    (index,) = reranked or changed
    shape = problem.inputs[index].shape
    if len(changed) > 1:  # all sizes were made equal
        shape = torch.Size(min(length, max(inputs[0].shape, default=1)) for length in shape)
    elif [output.shape for output in outputs] != [output.shape for output in problem.outputs]:
        return True
    expanded = attempt(lambda: with_input(index, inputs[index].expand(shape).contiguous()))
    if expanded is not None and not compare_types(outputs, expanded).same:
        return True
    return expanded is not None and (not problem.has_values or compare(outputs, expanded, SINGLE).same)


def loses_outputs(original: Problem, changed: Problem) -> bool:
    """Whether nothing is left to judge, or less than before. Some outputs are always empty, as in `lstsq`."""
    before, after = (sum(not output.numel() for output in problem.outputs) for problem in (original, changed))
    return after > before or after == len(changed.outputs)


def leaves_domain(original: Problem, changed: Problem) -> bool:
    """Whether the result is no longer finite, or a status such as the `info` of `cholesky_ex` no longer zero."""
    if changed.has_values and not all_finite(inexact(changed.outputs)) and all_finite(inexact(original.outputs)):
        return True
    pairs = zip(original.outputs, changed.outputs, strict=False)
    return len(original.outputs) > 1 and any(
        new.dtype == torch.int32 and new.any() and not old.any() for old, new in pairs
    )


def factors_degenerate_matrix(problem: Problem) -> bool:
    """Whether the call factors a matrix with a zero or repeated singular value. Such factors have no derivative."""
    matrix, outputs = problem.inputs[0], inexact(problem.outputs)
    if matrix.dim() < 2 or matrix.layout != torch.strided or not inexact([matrix]) or len(problem.inputs) > 1:
        return False
    if len(outputs) < 2 or all(output.dim() < matrix.dim() for output in outputs):
        return False
    values = torch.linalg.svdvals(matrix.cpu().to(torch.promote_types(matrix.dtype, torch.float32)))
    gaps = torch.cat([-values.diff(), values[..., -1:]], -1)
    return bool((gaps <= 1e-3 * values[..., :1]).any())
