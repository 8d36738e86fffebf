"""Random arguments that have a form's dtypes, shapes and layouts, with values in the domain that its ranges show."""

import math
import random
import re
from typing import Any

import torch
from msgspec.structs import replace

from opmatrix.model.forms import Constant, Container, Form, TensorForm, Value

_CONSTANTS = {"Ellipsis": ..., "inf": math.inf, "minus_inf": -math.inf, "nan": math.nan}
_LARGEST_NUMBER = 100.0
"""Beside a number such as 1e38, a tensor's values would be lost to rounding."""
_FACTORISES = re.compile(r"\.(linalg|lu_|cholesky)")


def draw_arguments(form: Form, device: str, *, strict: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Each tensor has the `requires_grad` of the traced one.

    `strict` keeps closer to the traced call, for those that need it: numbers keep their range, and a
    mask selects as many entries as the last tensor has rows, as in `x[mask] = values`.
    """
    tensors = form.tensors()
    if _FACTORISES.search(form.api) and any("int" in tensor.dtype for tensor in tensors):
        raise ValueError("pivots cannot be made up")
    strict = strict or "ctc_loss" in form.api  # a wider range would put blanks among its targets
    selected = tensors[-1].shape[0] if strict and tensors and tensors[-1].shape else None
    is_indexing = form.api.endswith(("__getitem__", "__setitem__"))

    def draw(value: Value, may_be_size: bool = False) -> Any:
        if isinstance(value, TensorForm):
            is_integer = "int" in value.dtype
            if is_integer and may_be_size and not value.shape and not strict:
                return int(value.high)  # a size that was computed with tensors, which nobody batches
            if is_integer and not strict:
                value = _widened(value)
            if is_integer and len(value.shape) > 1 and "sorted" not in form.api:
                value = replace(value, ascending=False)  # sorted rows would repeat indices down the columns
            tensor = _laid_out(_values(value, selected, form.api).to(device), value)
            return tensor.detach().requires_grad_(value.requires_grad)
        if isinstance(value, Container):
            items = [draw(item, value.kind == "slice" or not is_indexing) for item in value.items]
            return slice(*items) if value.kind == "slice" else tuple(items) if value.kind == "tuple" else items
        if type(value) is float and abs(value) > _LARGEST_NUMBER and not strict:
            return math.copysign(_LARGEST_NUMBER, value)
        return _constant(value.name, device) if isinstance(value, Constant) else value

    return tuple(map(draw, form.args)), {name: draw(value) for name, value in form.kwargs.items()}


def _widened(form: TensorForm) -> TensorForm:
    """A range in which the members of a batch can differ, and indices need not repeat."""
    if form.low == form.high <= 1:
        return replace(form, high=form.high + 1)
    return replace(form, low=min(form.low, max(form.high - max(math.prod(form.shape) - 1, 1), 0)))


def _constant(name: str, device: str) -> Any:
    if name == "device":
        return torch.device(device)
    constant = _CONSTANTS.get(name, vars(torch).get(name))
    if name not in _CONSTANTS and not isinstance(constant, torch.dtype | torch.layout | torch.memory_format):
        raise ValueError(f"torch has no constant {name}")
    return constant


def _values(form: TensorForm, selected: int | None, api: str) -> torch.Tensor:
    dtype = _constant(form.dtype, "cpu")
    if dtype is torch.bool:
        return _mask(form.shape, selected)
    if not (dtype.is_floating_point or dtype.is_complex):
        return _integers(form).to(dtype)
    low, high = _interval(form.low, form.high)
    values = torch.rand(form.shape, dtype=torch.float32, device="cpu") * (high - low) + low
    if _FACTORISES.search(api) and len(form.shape) > 1 and form.shape[-1] == form.shape[-2]:
        # Positive definite and well conditioned, which suits every factorisation.
        values = values @ values.mT / max(form.shape[-1], 1) + torch.eye(form.shape[-1], device="cpu")
    elif "ctc_loss" in api:
        values = values.log_softmax(-1)  # its gradient holds for log-probabilities only
    elif form.ascending:
        values = values.sort().values
    elif dtype.is_complex:
        values = torch.complex(values, torch.rand_like(values) - 0.5)
    return values.to(dtype)


def _interval(low: float, high: float) -> tuple[float, float]:
    """The same signs, on the same side of 1, at a scale where finite differences can judge."""
    if high <= 0 and low < 0:
        mirrored = _interval(-high, -low)
        return -mirrored[1], -mirrored[0]
    bottom = -2.0 if low < -1 else -0.9 if low < 0 else 0.1 if low < 1 else 1.1
    return bottom, 0.9 if high <= 1 and low < 1 else 2.0


def _integers(form: TensorForm) -> torch.Tensor:
    """Distinct where the range allows it, since writes to a repeated index have no order."""
    count, low, high = math.prod(form.shape), int(form.low), int(form.high)
    # A negative bound may be a marker, such as `ignore_index`, with no valid value between it and zero.
    between = range(0 if low < 0 <= high else low + 1, high)
    generator = random.Random(int(torch.randint(2**31, (), device="cpu")))  # so that torch's seed decides
    # With both bounds in every draw, a range that is too wide fails at once.
    pool = [*dict.fromkeys((high, low)), *generator.sample(between, min(len(between), max(count - 2, 0)))]
    if form.shape:
        generator.shuffle(pool)
    places = torch.arange(count, device="cpu").view(form.shape)
    if count > len(pool):  # a Latin square, which is still distinct along each dimension that is short enough
        ranges = (torch.arange(size, device="cpu") for size in form.shape)
        places = torch.stack(torch.meshgrid(*ranges, indexing="ij")).sum(0) % len(pool)
    values = torch.tensor(pool, device="cpu")[places]
    return values.sort().values if form.ascending and form.shape else values


def _mask(shape: tuple[int, ...], selected: int | None) -> torch.Tensor:
    if selected is not None:
        return (torch.randperm(math.prod(shape), device="cpu") < selected).view(shape)
    mask = torch.rand(shape, device="cpu") < 0.5
    if shape and shape[-1] > 1:
        mask[..., 0], mask[..., -1] = False, True  # no row of an attention mask hides everything
    elif mask.numel():
        mask.view(-1)[0] = True
    return mask


def _laid_out(values: torch.Tensor, form: TensorForm) -> torch.Tensor:
    if form.layout == "contiguous":
        return values
    if form.layout not in ("channels_last", "noncontiguous"):
        return values.to_sparse(layout=_constant(form.layout, "cpu"))
    if order := form.dim_order:
        return values.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
    return torch.stack((values, values), -1)[..., 0]
