"""Replaying a traced call from its form, which has the arguments' types and ranges but not their values.

The form is shrunk, random arguments are drawn within its ranges, and the smallest version that runs without any
transform becomes a subject for the probe.
"""

import math
import random
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from msgspec.structs import replace

from opmatrix.engine.naming import torch_attribute
from opmatrix.internals.tensors import is_inexact, tensors_in
from opmatrix.model.forms import Constant, Container, Form, TensorForm, Value, parse_form, shipped_forms, small_versions
from opmatrix.model.names import short_name
from opmatrix.probe.calls import SampleCall
from opmatrix.probe.samples import Draw, ProbeSubject

_MOST_ELEMENTS = 2**17
_OVERWRITES = re.compile(r"\.(__setitem__|index_put_?|index_copy_?|put_?|max_unpool.d)$")
_OPERATOR_HOMES = re.compile(r"torch\.(_C\._(nn|fft|linalg|special|sparse)|nn\.functional)")
_CONSTANTS = {"Ellipsis": ..., "inf": math.inf, "minus_inf": -math.inf, "nan": math.nan}
_LARGEST_NUMBER = 100.0
"""Beside a number such as 1e38, a tensor's values would be lost to rounding."""
_FACTORISES = re.compile(r"\.(linalg|lu_|cholesky)")


def form_subject(key: str, device: str) -> ProbeSubject | None:
    """The subject that replays a form's call, or None if the key names no operator of this torch."""
    form = parse_form(key)
    if form is None or _function(form) is None:
        return None
    dtypes = [dtype for tensor in form.tensors() if isinstance(dtype := torch_attribute(tensor.dtype), torch.dtype)]
    inexact = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    dtype = (*inexact, *dtypes, torch.float32)[0]
    return ProbeSubject(short_name(form.api), "", dtype, partial(_draws, [key], device), 1, is_traced=True)


def model_subject(row: str, dtype: torch.dtype, device: str) -> ProbeSubject | None:
    """The forms in which the shipped models call a row's operator. They ran in float32."""
    keys = [form.key for form in shipped_forms() if form.row == row]
    if not keys or dtype != torch.float32:
        return None
    return ProbeSubject(row, "models", dtype, partial(_draws, keys, device), len(keys), is_traced=True)


def _function(form: Form) -> Callable[..., Any] | None:
    """The operator that a form names, or None. A form comes from a file, so it must not reach `torch.load`."""
    function = torch_attribute(form.api.removeprefix("torch."))
    if form.api.startswith("torch.Tensor.") and hasattr(function, "__set__"):
        function = function.__get__
    if not callable(function) or form.api.endswith(".from_file"):
        return None
    if form.api.startswith("torch.ops."):
        takes_text = any(isinstance(leaf, str) for leaf in form.leaves())  # which may be a file's name
        is_operator = bool(re.fullmatch(r"torch\.ops(\.[A-Za-z_]\w*){2,3}", form.api)) and not takes_text
        is_operator = is_operator and type(function).__name__ in ("OpOverload", "OpOverloadPacket")
    else:
        is_operator = (
            function in torch.overrides.get_testing_overrides()
            or getattr(function, "__qualname__", "").startswith("_VariableFunctionsClass.")
            or bool(_OPERATOR_HOMES.fullmatch(getattr(function, "__module__", None) or ""))
            or getattr(function, "__objclass__", None) is torch.Tensor.__base__
            or form.api.removeprefix("torch.Tensor.") in vars(torch.Tensor)
        )
    return function if is_operator else None


def _draws(keys: Sequence[str], device: str, requires_grad: bool) -> Iterator[Draw]:
    for key in keys:
        if valid := _valid_version(key, device, requires_grad):
            yield Draw.of(_call(*valid, device, requires_grad))


def _call(form: Form, strict: bool, device: str, requires_grad: bool) -> SampleCall:
    function = _function(form)
    assert function is not None
    args, kwargs = _draw_arguments(form, device, strict=strict)
    for index, tensor in enumerate(filter(is_inexact, tensors_in((args, kwargs)))):
        # The first input always counts: under no_grad nothing marks it, but a user may still differentiate by it.
        tensor.requires_grad_(requires_grad and (tensor.requires_grad or index == 0))
    api = f"{form.api}.__get__" if getattr(function, "__name__", "") == "__get__" else form.api
    return SampleCall(function, args, kwargs, title=form.api, api=api)


@cache
def _valid_version(key: str, device: str, requires_grad: bool) -> tuple[Form, bool] | None:
    """The smallest version of a form that runs without any transform, and whether its arguments have to be strict."""
    form = parse_form(key)
    if form is None or _function(form) is None:
        return None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for version in small_versions(form, _MOST_ELEMENTS):
            for strict in (False, True):
                if _runs(version, strict, device, requires_grad):
                    return version, strict
    # If the program differentiated this call and autograd refuses it, draw it without `requires_grad`.
    was_differentiated = any(tensor.requires_grad for tensor in form.tensors())
    return _valid_version(key, device, False) if requires_grad and was_differentiated else None


def _repeats_indices(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether every index tensor repeats a value. torch does not say which of two writes to one place wins."""
    indices = [tensor for tensor in tensors if tensor.dtype in (torch.int32, torch.int64)]
    return bool(indices) and all(len(index.unique()) < index.numel() for index in indices)


def _runs(form: Form, strict: bool, device: str, requires_grad: bool) -> bool:
    """Whether the call and its backward pass run without any transform, and give a result of a usable size."""
    try:
        call = _call(form, strict, device, requires_grad)
        if _OVERWRITES.search(form.api) and _repeats_indices(tensors_in((call.args[1:], call.kwargs))):
            return False
        outputs = tensors_in(call([tensor.clone() if tensor.requires_grad else tensor for tensor in call.tensors]))
        if outputs and not 0 < sum(math.prod(output.shape) for output in outputs) <= _MOST_ELEMENTS:
            return False
        if linked := [output for output in outputs if output.requires_grad]:
            torch.autograd.backward(linked, [torch.ones_like(output) for output in linked])
    except Exception:
        return False
    return True


def _draw_arguments(form: Form, device: str, *, strict: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Random `args` and `kwargs`. Each tensor has the `requires_grad` of the traced one.

    `strict` keeps closer to the traced call, for calls that need it: numbers keep their range, and a mask selects as
    many entries as the last tensor has rows, as in `x[mask] = values`.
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
    """An integer form with a wider range, so that the members of a batch can differ and indices need not repeat."""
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
    """A range with the same signs, on the same side of 1, and small enough for finite differences."""
    if high <= 0 and low < 0:
        mirrored = _interval(-high, -low)
        return -mirrored[1], -mirrored[0]
    bottom = -2.0 if low < -1 else -0.9 if low < 0 else 0.1 if low < 1 else 1.1
    return bottom, 0.9 if high <= 1 and low < 1 else 2.0


def _integers(form: TensorForm) -> torch.Tensor:
    """Integers in the form's range. They are distinct if it allows, since writes to a repeated index have no order."""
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
