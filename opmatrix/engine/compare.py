"""Whether two results agree. An error between rounding and a clear difference is unclear, and proves nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from opmatrix.internals.tensors import is_inexact

_CHUNK = 1 << 18


class Agreement(IntEnum):
    SAME = 0
    UNCLEAR = 1
    DIFFERENT = 2


@dataclass(frozen=True)
class Comparison:
    agreement: Agreement
    error: float = 0.0
    """The largest relative error. It is infinite when the number, shapes or dtypes of the tensors differ."""
    actual: str = ""
    """The worst element, or the shape or dtype that differs."""
    expected: str = ""
    floor: float = 0.0
    """An element's error is `|actual - expected| / (|expected| + floor)`."""
    reference_is_finite: bool = True
    of_dtypes: bool = False
    """Whether it is a dtype that differs."""

    @property
    def same(self) -> bool:
        return self.agreement is Agreement.SAME

    @property
    def different(self) -> bool:
        return self.agreement is Agreement.DIFFERENT

    @property
    def of_types(self) -> bool:
        """Whether the number, shapes or dtypes of the tensors differ, so that values were not compared."""
        return self.error == math.inf

    @property
    def actual_is_finite(self) -> bool:
        """False if the worst element is NaN or infinite, where the reference has a number."""
        return self.error != 1e30

    @property
    def detail(self) -> str:
        return f"{self.actual} instead of {self.expected}"


@dataclass(frozen=True)
class Tolerance:
    """The limits for one precision."""

    rounding: float
    """Relative errors up to this are agreement."""
    wrong: float
    """Relative errors from this on are a clear difference."""
    floor: float
    """The smallest magnitude that an error is measured against, so that noise around zero is no difference."""
    epsilons: tuple[float, float]
    """For finite differences: the usual one, and a larger one for functions that lose digits."""
    share: float = 1e-2
    """The floor is at least this share of the largest expected value."""


DOUBLE = Tolerance(1e-5, 1e-3, 1e-4, epsilons=(1e-6, 1e-4))
SINGLE = Tolerance(2e-3, 1e-1, 1e-3, epsilons=(4e-3, 3e-2))
HALF = Tolerance(1e-1, 5e-1, 2e-2, epsilons=(0.125, 0.5), share=0.25)
SAME = Comparison(Agreement.SAME)
NO_REFERENCE = Comparison(Agreement.UNCLEAR, 1.0, reference_is_finite=False)


def tolerance_for(*tensors: Tensor) -> Tolerance:
    """The tolerance for the least precise of these tensors."""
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


def is_zero(tensors: Sequence[Tensor]) -> bool:
    return not any(flat(tensor).any() for tensor in tensors)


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
    if not types.same or all(map(_exactly_equal, actual, expected)):
        return types
    return compare_values(actual, expected, tolerance or tolerance_for(*expected))


def _exactly_equal(one: Tensor, other: Tensor) -> bool:
    """A shortcut for equal dtypes. It is False for the layouts, devices and dtypes that `torch.equal` may refuse."""
    is_plain = all(tensor.layout == torch.strided and tensor.is_cpu for tensor in (one, other))
    return is_plain and one.element_size() > 1 and one.dtype != torch.complex32 and torch.equal(one, other)


def compare_values(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: Tolerance) -> Comparison:
    """Compare values of equal shapes. Integers must be equal, and floats are held to the tolerance.

    Where the expected values are not all finite, the result is never DIFFERENT. It is SAME if the infinities and NaNs
    match exactly, and some finite values remain and agree.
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
    """A dense vector on the CPU, in at least single precision."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return at_least_single(tensor.cpu().reshape(-1))


def _chunks(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    """The pairs in pieces that fit the CPU's cache. For a large model, whole temporaries are slow and costly."""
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
        if not error <= worst:  # true for NaN too
            worst, place = (error if error < 1e30 else 1e30), (got, wanted, errors)
    if place is None or worst <= tolerance.rounding:
        return Comparison(Agreement.SAME, worst, floor=floor)
    got, wanted, errors = place
    where = int(errors.nan_to_num(1e30).argmax())
    return _graded(worst, tolerance, got[where].item(), wanted[where].item(), floor)


def _graded(error: float, tolerance: Tolerance, actual: complex, expected: complex, floor: float) -> Comparison:
    error = error if error < 1e30 else 1e30  # NaN is capped too, and infinity is kept for `of_types`
    agreement = Agreement((error > tolerance.rounding) + (error >= tolerance.wrong))
    return Comparison(agreement, error, f"{actual:.4g}", f"{expected:.4g}", floor)


def at_least_single(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor if tensor.element_size() > 4 else tensor.to(torch.complex64)
    return tensor.float() if tensor.element_size() < 4 and tensor.is_floating_point() else tensor


def dot(left: Sequence[Tensor], right: Sequence[Tensor]) -> tuple[float, float]:
    """The real inner product, and the norm of its terms. The sum may cancel, so errors are measured against that."""
    total = squares = 0.0
    for one, other in zip(left, right, strict=True):
        terms = (flat(one).conj() * flat(other)).real
        total += terms.sum().item()
        squares += torch.linalg.vector_norm(terms).item() ** 2
    return total, squares**0.5


def compare_products(actual: tuple[float, float], expected: tuple[float, float], tolerance: Tolerance) -> Comparison:
    """Compare two results of `dot`."""
    (got, got_norm), (wanted, wanted_norm) = actual, expected
    if not math.isfinite(wanted + wanted_norm):
        return NO_REFERENCE
    floor = max(wanted_norm, got_norm if math.isfinite(got_norm) else 0, tolerance.floor)
    return _graded(abs(got - wanted) / (abs(wanted) + floor), tolerance, got, wanted, floor)
