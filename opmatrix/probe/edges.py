"""Edge inputs: a sample with its values, shapes, dtypes or layouts changed in one way."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from opmatrix.engine.directions import is_hermitian, structures_of
from opmatrix.engine.observe import attempt
from opmatrix.engine.precision import is_inexact
from opmatrix.probe.calls import ChangedCall
from opmatrix.probe.samples import Sample

Edge = tuple[str, Sample]
"""A key of TRIGGERS, and the changed sample."""
_MOST_INPUTS = 3


def is_well_formed(original: Sample, changed: Sample) -> bool:
    """Whether the meta device accepts the new shapes. It checks what some kernels trust, and would write beyond."""

    def runs(sample: Sample) -> bool:
        return attempt(lambda: sample.call([tensor.to("meta") for tensor in sample.first]) is None) is not None

    return len(original.first) == 1 or runs(changed) or not runs(original)


def _inputs(sample: Sample) -> list[int]:
    """The first few dense arguments. A module's parameters keep their shapes and values."""
    own = range(len(sample.first) - sample.parameter_count)
    return [index for index in own if sample.first[index].layout == torch.strided][:_MOST_INPUTS]


def _floats(sample: Sample) -> list[int]:
    return [index for index in _inputs(sample) if sample.first[index].dtype in (torch.float32, torch.float64)]


def _each_and_all(indices: list[int]) -> list[list[int]]:
    return [[index] for index in indices] + [indices] * (len(indices) > 1)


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


def _spread(tensor: Tensor) -> Tensor:
    scales = torch.tensor([64, 1 / 64, 1], dtype=tensor.dtype, device=tensor.device).repeat(tensor.numel())
    return tensor * scales[: tensor.numel()].reshape(tensor.shape)


_VALUES: list[tuple[str, Callable[[Tensor], Tensor]]] = [
    ("zero", lambda x: _with_elements(x, slice(x.numel() // 2, x.numel() // 2 + 1), 0)),
    ("all_zero", torch.zeros_like),
    ("ties", lambda x: _with_elements(x, slice(None), x.flatten()[0])),
    ("whole_numbers", lambda x: x.abs().ceil().clamp(1, 3) * x.sign()),
    ("wide_range", lambda x: x * 64),
    ("zero", lambda x: _with_elements(x, slice(0, 2), 0)),
    ("whole_numbers", torch.ones_like),
    ("wide_range", _spread),
]


def value_edges(sample: Sample, is_pointwise: bool) -> Iterator[Edge]:
    floats = _floats(sample)
    matrices = [
        index for index in floats if len(set(sample.first[index].shape[-2:])) == 1 and sample.first[index].dim() > 1
    ]
    changes = [(trigger, change, indices) for trigger, change in _VALUES for indices in _each_and_all(floats)]
    for index in [] if is_pointwise else matrices:
        if sample.first[index].shape[-1] > 1:
            changes += [("identity", _eye, [index]), ("singular", _singular, [index])]
    for trigger, change, indices in changes:
        edge = sample.mapped(change, indices)
        # Outside its structure, a matrix is outside the domain of an operator that expects one.
        if trigger == "identity" or all(
            structures_of(sample.first[i]) <= structures_of(edge.first[i]) for i in indices
        ):
            yield trigger, edge
    twins = [index for index in floats[1:] if sample.first[index].shape[-1:] == sample.first[floats[0]].shape[-1:]]
    if twins:
        yield "ties", sample.mapped(lambda _: sample.first[floats[0]].clone(), twins[:1])


def _resized(tensor: Tensor, size: int) -> Tensor:
    """Every dimension but those of one element cut, or repeated, to `size`."""
    if tensor.layout != torch.strided:
        return tensor
    for dim, length in enumerate(tensor.shape):
        if length > 1:
            tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % length)
    return tensor if is_inexact(tensor) or tensor.dtype == torch.bool else tensor % size


def with_leading_dim(sample: Sample, index: int, size: int) -> Sample:
    draws = (sample.first[index], sample.second[index])
    first, second = (torch.stack([draws[(start + min(row, 1)) % 2] for row in range(size)]) for start in (0, 1))
    return sample.with_input(index, first, second)


def _element(tensor: Tensor) -> Tensor:
    return tensor[(0,) * tensor.dim()]


def shape_edges(sample: Sample) -> Iterator[Edge]:
    """Smaller arguments are views, so that a kernel that misreads their size stays within their memory."""
    inputs = _inputs(sample)
    for index in inputs:
        shape = sample.first[index].shape
        yield "more_dims", with_leading_dim(sample, index, 2)
        if len(shape) > 1:
            yield "fewer_dims", sample.mapped(lambda x: x[0], [index])
            yield "fewer_dims", sample.mapped(lambda x: x[..., 0], [index])
        if shape:
            yield "zero_dim", sample.mapped(_element, [index])
        for dim in {0, len(shape) - 1} if len(sample.first) > 1 and shape else ():
            if shape[dim] > 1:
                yield "broadcast", sample.mapped(lambda x, dim=dim: x.narrow(dim, 0, 1), [index])
    if len(inputs) == 2 and _floats(sample) == inputs:
        scalars = sample.mapped(_element, inputs)
        yield "zero_dim", _changed(replace(scalars, differentiable=(0,)), {1: "0.25"})
    for size in () if sample.parameter_count else (2, 3):
        square = sample.mapped(lambda x, size=size: _resized(x, size))
        yield "equal_sizes", square
        for index in inputs if len(inputs) > 1 else ():
            yield "equal_sizes", with_leading_dim(square, index, size)


def _complex(sample: Sample, indices: list[int]) -> Sample:
    def with_phase(real: Tensor, other: Tensor) -> Tensor:
        imaginary = other.roll(1) / 2 if other.dim() == 1 else other / 2 + 0.125 * (real != 0)
        if is_hermitian(real) and real.triu(1).any():
            imaginary = (imaginary.triu(1) - imaginary.triu(1).mT) / 8  # Hermitian, and still definite
        elif structures_of(real):
            imaginary = imaginary - imaginary * _eye(real) if real.shape[-2:-1] == real.shape[-1:] else imaginary
        return torch.complex(real, imaginary)

    for index in indices:
        first, second = sample.first[index], sample.second[index]
        sample = sample.with_input(index, with_phase(first, second), with_phase(second, first))
    return sample


def _all_floats(sample: Sample) -> list[int]:
    pairs = enumerate(sample.first)
    return [index for index, x in pairs if x.layout == torch.strided and x.dtype in (torch.float32, torch.float64)]


def dtype_edges(sample: Sample) -> Iterator[Edge]:
    floats = _floats(sample)
    # With a dtype among the options, a complex input would be cast to a real one.
    if not floats or "dtype" in getattr(sample.call, "kwargs", ()):
        return
    yield "complex", _complex(sample, _all_floats(sample))
    yield "autocast", replace(sample, call=ChangedCall(sample.call, {}, sample.first[0].device.type), has_values=False)
    for index in floats if len(_all_floats(sample)) > 1 else ():
        other = torch.float64 if sample.first[index].dtype == torch.float32 else torch.float32
        mixed = sample.mapped(lambda x, other=other: x.to(other), [index])
        yield "mixed_precision", mixed
        yield "real_and_complex", _complex(sample, [index])
        if sample.first[index].dim():
            yield "zero_dim_promotion", mixed.mapped(_element, [index])
    if sample.parameter_count or len(floats) > 2:
        yield "mixed_precision", replace(sample.mapped(Tensor.bfloat16, floats[:1]), has_values=False)


def _changed(sample: Sample, changes: dict[int, str]) -> Sample:
    return replace(sample, call=ChangedCall(sample.call, changes))


def layout_edges(sample: Sample) -> Iterator[Edge]:
    """The layout is made inside the transformed function, since stacking a batch would undo it."""
    floats = _floats(sample)
    matrices = [index for index in _inputs(sample) if min(sample.first[index].shape[-2:], default=0) > 1]
    if matrices := [index for index in matrices if sample.first[index].dim() > 1]:
        yield "transposed", _changed(sample, dict.fromkeys(matrices, "{}.mT.contiguous().mT"))
    if images := [
        index for index in floats if sample.first[index].dim() in (4, 5) and sample.first[index].shape[1] > 1
    ]:
        yield "channels_last", _changed(sample, {images[0]: "{}.movedim(1, -1).contiguous().movedim(-1, 1)"})
    for indices in [] if "dtype" in getattr(sample.call, "kwargs", ()) else _each_and_all(floats):
        yield "conjugated", _changed(_complex(sample, _all_floats(sample)), dict.fromkeys(indices, "{}.conj()"))
    for index in floats[:2]:
        if sample.first[index].dim() == 2:
            yield "sparse", sample.mapped(Tensor.to_sparse, [index])
