"""Whether two results agree. Between rounding and a gross miss lies a band in which nothing is claimed."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from opmatrix.internals.tensors import is_inexact

_CHUNK = 1 << 18


class Agreement(IntEnum):
    SAME = 0
    UNCLEAR = 1
    DIFFERENT = 2


class Comparison(NamedTuple):
    agreement: Agreement
    error: float = 0.0
    """The largest relative error; infinite when the number, shapes or dtypes of the tensors differ."""
    actual: str = ""
    expected: str = ""
    floor: float = 0.0
    """The magnitude that was added to each element's own, to measure its error against."""
    reference_is_finite: bool = True
    of_dtypes: bool = False

    @property
    def same(self) -> bool:
        return self.agreement is Agreement.SAME

    @property
    def different(self) -> bool:
        return self.agreement is Agreement.DIFFERENT

    @property
    def of_types(self) -> bool:
        return self.error == math.inf

    @property
    def detail(self) -> str:
        return f"{self.actual} instead of {self.expected}"


class Tolerance(NamedTuple):
    """Relative errors up to `rounding` are agreement, and those from `miss` on are disagreement."""

    rounding: float
    miss: float
    floor: float
    """The smallest magnitude that an error is measured against, so that noise around zero is no miss."""
    share: float = 1e-2
    """The share of the largest expected value that an error is measured against."""


DOUBLE = Tolerance(1e-5, 1e-3, 1e-4)
SINGLE = Tolerance(2e-3, 1e-1, 1e-3)
HALF = Tolerance(1e-1, 5e-1, 2e-2, share=0.25)
SAME = Comparison(Agreement.SAME)
NO_REFERENCE = Comparison(Agreement.UNCLEAR, 1.0, reference_is_finite=False)


def tolerance_for(*tensors: Tensor) -> Tolerance:
    """The tolerance of the least precise among them."""
    bits = min(
        (tensor.element_size() * (4 if tensor.is_complex() else 8) for tensor in tensors if is_inexact(tensor)),
        default=64,
    )
    return DOUBLE if bits >= 64 else SINGLE if bits >= 32 else HALF


def identical(one: Tensor, other: Tensor) -> bool:
    """Equal to the last bit, with NaN equal to NaN. Of sparse tensors, only the shapes are compared."""
    if one is other or one.shape != other.shape or one.layout != torch.strided:
        return one.shape == other.shape
    return torch.equal(one, other) or bool(((one == other) | ((one != one) & (other != other))).all())


def all_finite(tensors: Sequence[Tensor]) -> bool:
    return all(bool(flat(tensor).isfinite().all()) for tensor in tensors)


def compare_types(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Comparison:
    """Compare the number of tensors, their shapes and their dtypes."""
    if len(actual) != len(expected):
        return Comparison(Agreement.DIFFERENT, math.inf, f"{len(actual)} outputs", str(len(expected)))
    for one, other in zip(actual, expected, strict=True):
        if one.shape != other.shape:
            return Comparison(Agreement.DIFFERENT, math.inf, f"shape {tuple(one.shape)}", str(tuple(other.shape)))
        if one.dtype != other.dtype:
            return Comparison(Agreement.DIFFERENT, math.inf, f"dtype {one.dtype}", str(other.dtype), of_dtypes=True)
    return SAME


def compare(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: Tolerance | None = None) -> Comparison:
    """Compare shapes, dtypes and values."""
    types = compare_types(actual, expected)
    if not types.same or all(map(_equal, actual, expected)):
        return types
    return compare_values(actual, expected, tolerance or tolerance_for(*expected))


def _equal(one: Tensor, other: Tensor) -> bool:
    dense = one.layout == other.layout == torch.strided
    return (
        dense
        and one.is_cpu
        and other.is_cpu
        and one.element_size() > 1
        and one.dtype != torch.complex32
        and torch.equal(one, other)
    )


def compare_values(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: Tolerance) -> Comparison:
    """An element's error is relative to its own size plus a share of the largest expected value.

    A mismatch against a reference that is not finite is unclear, and so is a match that holds no finite value.
    """
    pairs = []
    for one, other in zip(actual, expected, strict=True):
        got, wanted = flat(one), flat(other)
        if is_inexact(wanted):
            pairs.append((got, wanted))
        elif not torch.equal(got, wanted):
            where = int((got != wanted).nonzero()[0])
            return Comparison(Agreement.DIFFERENT, 1.0, str(got[where].item()), str(wanted[where].item()))
    largest = [wanted.abs().max().item() for _, wanted in _chunks(pairs)]
    if all(map(math.isfinite, largest)):
        return _compare_finite(pairs, max(largest, default=0.0), tolerance)
    finite = [(got[wanted.isfinite()], wanted[wanted.isfinite()]) for got, wanted in pairs]
    others = [(got[~wanted.isfinite()].to(wanted.dtype), wanted[~wanted.isfinite()]) for got, wanted in pairs]
    if any(wanted.numel() for _, wanted in finite) and all(identical(*pair) for pair in others):
        size = max(wanted.abs().nan_to_num(0, 0).max().item() for _, wanted in _chunks(finite))
        if (rest := _compare_finite(finite, size, tolerance)).same:
            return rest
    return NO_REFERENCE


def flat(tensor: Tensor) -> Tensor:
    """Dense, on the CPU, and in at least single precision."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return at_least_single(tensor.cpu().reshape(-1))


def _chunks(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Pieces that fit the cache, since whole temporaries of a model's gradients cost more than the gradients."""
    for got, wanted in pairs:
        if wanted.numel() > _CHUNK:
            yield from zip(got.split(_CHUNK), wanted.split(_CHUNK), strict=True)
        elif wanted.numel():
            yield got, wanted


def _compare_finite(pairs: Sequence[tuple[Tensor, Tensor]], largest: float, tolerance: Tolerance) -> Comparison:
    floor = max(largest * tolerance.share, tolerance.floor)
    worst, place = 0.0, None
    for got, wanted in _chunks(pairs):
        errors = (got - wanted).abs() / (wanted.abs() + floor)
        error = errors.max().item()
        if not error <= worst:  # NaN too
            worst, place = (error if error < 1e30 else 1e30), (got, wanted, errors)
    if place is None or worst <= tolerance.rounding:
        return Comparison(Agreement.SAME, worst, floor=floor)
    got, wanted, errors = place
    where = int(errors.nan_to_num(1e30).argmax())
    return graded(worst, tolerance, got[where].item(), wanted[where].item(), floor)


def graded(error: float, tolerance: Tolerance, actual: complex, expected: complex, floor: float) -> Comparison:
    error = error if error < 1e30 else 1e30  # NaN too
    agreement = Agreement((error > tolerance.rounding) + (error >= tolerance.miss))
    return Comparison(agreement, error, f"{actual:.4g}", f"{expected:.4g}", floor)


def at_least_single(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor if tensor.element_size() > 4 else tensor.to(torch.complex64)
    return tensor.float() if tensor.element_size() < 4 and tensor.is_floating_point() else tensor
