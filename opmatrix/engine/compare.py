"""Whether two results agree. Between rounding and a plain miss lies a band in which nothing is claimed."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch


class Agreement(IntEnum):
    SAME = 0
    UNCLEAR = 1
    DIFFERENT = 2


class Comparison(NamedTuple):
    agreement: Agreement
    detail: str = ""
    error: float = 0.0
    """The largest relative error; infinite when the number, shapes or dtypes of the tensors differ."""

    @property
    def same(self) -> bool:
        return self.agreement is Agreement.SAME

    @property
    def different(self) -> bool:
        return self.agreement is Agreement.DIFFERENT


class Tolerance(NamedTuple):
    """Relative errors up to `rounding` are agreement, and those from `miss` on are disagreement."""

    rounding: float
    miss: float
    floor: float
    """The smallest magnitude that an error is measured against, so that noise around zero is no miss."""


DOUBLE = Tolerance(1e-5, 2e-3, 1e-4)
SINGLE = Tolerance(2e-3, 1e-1, 1e-3)
HALF = Tolerance(1e-1, float("inf"), 1e-1)
_SHARE_OF_LARGEST = 1e-2
SAME = Comparison(Agreement.SAME)


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64) if is_inexact(tensor) else tensor


def tolerance_for(*tensors: torch.Tensor) -> Tolerance:
    """The tolerance of the least precise among them."""
    bits = min(
        (tensor.element_size() * (4 if tensor.is_complex() else 8) for tensor in tensors if is_inexact(tensor)),
        default=64,
    )
    return DOUBLE if bits >= 64 else SINGLE if bits >= 32 else HALF


def identical(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Equal to the last bit, with NaN equal to NaN. Of sparse tensors, only the shapes are compared."""
    if one is other or one.shape != other.shape or one.layout != torch.strided:
        return one.shape == other.shape
    return torch.equal(one, other) or bool(((one == other) | ((one != one) & (other != other))).all())


def compare_types(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> Comparison:
    """Compare the number of tensors, their shapes and their dtypes."""
    if len(actual) != len(expected):
        return Comparison(Agreement.DIFFERENT, f"{len(actual)} outputs instead of {len(expected)}", float("inf"))
    for one, other in zip(actual, expected, strict=True):
        if one.shape != other.shape:
            detail = f"shape {tuple(one.shape)} instead of {tuple(other.shape)}"
            return Comparison(Agreement.DIFFERENT, detail, float("inf"))
        if one.dtype != other.dtype:
            return Comparison(Agreement.DIFFERENT, f"dtype {one.dtype} instead of {other.dtype}", float("inf"))
    return SAME


def compare(
    actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerance: Tolerance | None = None
) -> Comparison:
    """Compare shapes, dtypes and values.

    An element's error is relative to its own size plus a share of the largest expected value. A reference that is
    not finite accuses nobody: a mismatch against it is unclear, and so is a match that holds no finite value.
    """
    types = compare_types(actual, expected)
    if not types.same:
        return types
    pairs = [(_plain(one), _plain(other)) for one, other in zip(actual, expected, strict=True) if other.numel()]
    if not pairs:
        return SAME
    tolerance = tolerance or tolerance_for(*expected)
    exact = [pair for pair in pairs if not is_inexact(pair[1])]
    for one, other in exact:
        if not torch.equal(one, other):
            where = int((one != other).nonzero()[0])
            return Comparison(Agreement.DIFFERENT, f"{one[where].item()} instead of {other[where].item()}", 1.0)
    inexact = [pair for pair in pairs if is_inexact(pair[1])]
    if not inexact:
        return SAME
    got, wanted = (torch.cat([widen(pair[side]) for pair in inexact]) for side in (0, 1))
    finite = wanted.isfinite()
    if finite.all():
        return _compare_finite(got, wanted, tolerance)
    same_elsewhere = torch.isclose(got[~finite], wanted[~finite], equal_nan=True).all()
    if same_elsewhere and finite.any() and _compare_finite(got[finite], wanted[finite], tolerance).same:
        return SAME
    return Comparison(Agreement.UNCLEAR, "the reference is not finite")


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    return dense.cpu().reshape(-1)


def _compare_finite(got: torch.Tensor, wanted: torch.Tensor, tolerance: Tolerance) -> Comparison:
    size = wanted.abs()
    floor = max(size.max().item() * _SHARE_OF_LARGEST, tolerance.floor)
    errors = ((got - wanted).abs() / (size + floor)).nan_to_num(nan=1e300, posinf=1e300)
    error, where = (value.item() for value in errors.max(0))
    if error <= tolerance.rounding:
        return Comparison(Agreement.SAME, "", error)
    detail = f"{got[int(where)].item():.4g} instead of {wanted[int(where)].item():.4g}"
    return Comparison(Agreement.DIFFERENT if error >= tolerance.miss else Agreement.UNCLEAR, detail, error)


def central_difference(
    function: Callable[..., Sequence[torch.Tensor]],
    primals: Sequence[torch.Tensor],
    tangents: Sequence[torch.Tensor],
    step: float,
) -> list[torch.Tensor]:
    """The derivative of `function(*primals)` along `tangents`, from two plain calls."""
    ahead, behind = (
        function(*(primal + signed * tangent for primal, tangent in zip(primals, tangents, strict=True)))
        for signed in (step, -step)
    )
    return [(one - other) / (2 * step) for one, other in zip(ahead, behind, strict=True)]
