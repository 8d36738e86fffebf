"""Describing the arguments of a call: its form, and with `--shapes` the profile of each tensor.

A form is a call without its sizes and values (see `model/forms.py`). The smallest call of each form is kept as an
example, which the probe can replay later.
"""

import math
from collections.abc import Hashable, Iterable
from decimal import ROUND_CEILING, ROUND_DOWN, ROUND_FLOOR, Context
from numbers import Integral
from typing import Any

import torch

from opmatrix.engine.naming import dtype_name
from opmatrix.internals.tensors import unwrapped, without_torch_function
from opmatrix.internals.tracing import Schema, is_jit_tracing, unobserved
from opmatrix.model.forms import (
    LONGEST_LIST,
    LONGEST_TEXT,
    NOTABLE_INTEGERS,
    SHORT_LIST,
    Constant,
    Container,
    Form,
    TensorForm,
    Value,
)
from opmatrix.tracer.database import ONLY_NONE, Example, Profile

_MOST_FORMS = 20_000
_EMPTY = 2**40
"""An empty tensor counts as this large. A call on one tests little, so any other call is a better example."""
_MOST_VALUES_TO_READ = 2**14
_VALUES_THAT_SHOW_AN_ORDER = 32
_EXACT_INTEGERS = 1000
_READABLE_DEVICES = ("cpu", "cuda", "mps", "xpu")
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_SEQUENCES = (tuple, list, torch.Size)
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_OPTIONS = frozenset({bool, type(None), type(...), *_CONSTANTS})

_DATA_POSITIONS = {
    "torch.tensor": 0,
    "torch.as_tensor": 0,
    "torch.asarray": 0,
    "torch.Tensor.new_tensor": 1,
    "torch.Tensor.new": 1,
}
"""Where these functions take a tensor's contents as Python lists."""

Candidate = tuple[Hashable, Example]


class FormFinder:
    """The forms that one trace has seen. Only a new form, or a smaller call of a known one, has its values read."""

    def __init__(self) -> None:
        self._examples: dict[Hashable, Example] = {}

    def before_call(self, api: str, args: Any, kwargs: dict[str, Any]) -> Candidate | None:
        """Find the form of a call. This runs first, since the call may change its arguments."""
        # While torch.jit.trace runs, reading a size would add nodes to the program's graph.
        if is_jit_tracing():
            return None
        try:
            with without_torch_function():
                if api in _DATA_POSITIONS or api.startswith("torch.sparse_"):
                    args, kwargs = _without_contents(_DATA_POSITIONS.get(api, 0), args, kwargs)
                sizes: list[int] = []
                kind = api, _kinds(args, sizes), _keyword_kinds(kwargs, sizes) if kwargs else None
                known, size = self._examples.get(kind), sum(sizes)
                if known is not None and (known.size <= size or not known.key):
                    return kind, known
                if known is None and len(self._examples) >= _MOST_FORMS:
                    return None
                return kind, _example(api, args, kwargs, size)
        except Exception:  # never disturb the program; without a form, the call weighs by its operator's cell
            return None

    def after_return(self, candidate: Candidate) -> Example | None:
        """Remember the form, and return its example if it can be replayed. A call that raises never gets here."""
        kind, example = candidate
        self._examples[kind] = example
        return example if example.key else None


def _without_contents(position: int, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Replace the numbers given to `torch.tensor` and the like, so that a trace stores none of the user's data."""

    def blank(data: Any) -> Any:
        if isinstance(data, list | tuple):
            return [blank(item) for item in data[:2]]
        return type(data)(1) if isinstance(data, int | float) else data

    keywords = {name: value if isinstance(value, bool) else blank(value) for name, value in kwargs.items()}
    return (*args[:position], *map(blank, args[position:])), keywords


def _keyword_kinds(kwargs: dict[str, Any], sizes: list[int]) -> Hashable:
    notable = [value if type(value) is int and value in NOTABLE_INTEGERS else None for value in kwargs.values()]
    return (*kwargs, *notable, _kinds(kwargs.values(), sizes))


def _kinds(values: Any, sizes: list[int]) -> tuple[Hashable, ...]:
    """A cheap key for the form of these arguments. The size of each tensor is appended to `sizes`.

    This runs for every call, where `Form.signature` would be too slow. Calls with different signatures must get
    different keys.
    """
    kinds: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _TENSORS:
            sizes.append(value.numel() or _EMPTY)
            kinds.append((value.dtype, value.dim(), _layout(value), value.requires_grad))
        elif kind is int:
            kinds.append(int)
        elif kind in _OPTIONS:
            kinds.append(value)
        elif isinstance(value, float):
            kinds.append((float, bool(value) if math.isfinite(value) else str(value)))
        elif kind is slice:
            kinds.append((slice, _kinds((value.start, value.stop, value.step), sizes)))
        elif isinstance(value, _SEQUENCES) and len(value) <= LONGEST_LIST:
            items = _kinds(value, sizes)
            kinds.append((kind, items if len(items) <= SHORT_LIST else frozenset(items)))
        else:
            kinds.append(value if kind is str and len(value) <= LONGEST_TEXT else kind)
    return tuple(kinds)


def _layout(tensor: torch.Tensor) -> str:
    if tensor.is_nested:
        return "nested"
    if tensor.layout is not torch.strided:
        return str(tensor.layout).removeprefix("torch.")
    if tensor.is_contiguous():
        return "contiguous"
    # Read from the strides, since vmap refuses `is_contiguous` for other memory formats.
    rank = tensor.dim()
    is_channels_last = rank in (4, 5) and tensor.stride(1) == 1 and tensor.stride(-1) == tensor.size(1) > 1
    return "channels_last" if is_channels_last else "noncontiguous"


def _example(api: str, args: Any, kwargs: dict[str, Any], size: int) -> Example:
    """Describe a call. The key is empty if an argument, such as a function or a subclass, cannot be rebuilt."""
    if api == "torch.Tensor.to":
        args = [Constant("device") if isinstance(value, str) or type(value) is int else value for value in args]
    if kwargs.get("device") is not None:
        kwargs = {**kwargs, "device": Constant("device")}
    try:
        with unobserved():
            form = Form(api, tuple(map(_value, args)), {name: _value(value) for name, value in kwargs.items()})
    except TypeError:
        return Example(api, "", "", size)
    return Example(api, form.signature, form.key, size)


def _value(value: Any) -> Value:
    if type(value) in _TENSORS and not (value.is_nested or value.is_quantized):
        return _tensor_form(value)
    if value is None or isinstance(value, bool | Constant) or (type(value) is str and len(value) <= LONGEST_TEXT):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else Constant(str(float(value)).replace("-", "minus_"))
    if isinstance(value, slice):
        return Container("slice", tuple(map(_value, (value.start, value.stop, value.step))))
    if isinstance(value, _SEQUENCES) and len(value) <= LONGEST_LIST:
        return Container("list" if isinstance(value, list) else "tuple", tuple(map(_value, value)))
    if value is ... or isinstance(value, _CONSTANTS):
        return Constant(str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return Constant("device")
    if isinstance(value, Integral):
        return int(value)
    raise TypeError(type(value))


def _tensor_form(tensor: torch.Tensor) -> TensorForm:
    layout = _layout(tensor)
    order = dims = tuple(range(tensor.dim()))
    if layout in ("channels_last", "noncontiguous"):
        strides = tensor.stride()
        order = tuple(sorted(dims, key=lambda dim: -(strides[dim] or math.inf)))
    try:
        low, high, ascending = _value_range(unwrapped(tensor))
    except (RuntimeError, TypeError):  # a dtype or a layout without these reductions
        low, high, ascending = 0, 0, False
    dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
    return TensorForm(dtype, shape, layout, tensor.requires_grad, low, high, ascending, order if order != dims else ())


def _value_range(tensor: torch.Tensor) -> tuple[float, float, bool]:
    if tensor.dtype is torch.bool or not tensor.numel() or not _can_be_read(tensor):
        return 0, 0, False
    values = tensor.detach()
    while (excess := values.numel() // _MOST_VALUES_TO_READ) > 1:  # estimate the range from a leading slice
        longest = max(values.shape)
        values = values.narrow(values.shape.index(longest), 0, max(longest // excess, 1))
    values = values.real if values.is_complex() else values
    low, high = (bound.item() for bound in values.aminmax())
    first_row = values[(0,) * (values.dim() - 1)].reshape(-1)[:_VALUES_THAT_SHOW_AN_ORDER].tolist()
    ascending = low < high and len(first_row) > 1 and first_row == sorted(first_row)
    if isinstance(low, int):
        # Towards zero, so that indices stay in range.
        low, high = (
            bound if abs(bound) <= _EXACT_INTEGERS else int(_one_digit(bound, ROUND_DOWN)) for bound in (low, high)
        )
        return low, high, ascending
    return _one_digit(low, ROUND_FLOOR), _one_digit(high, ROUND_CEILING), ascending


def _can_be_read(tensor: torch.Tensor) -> bool:
    """Whether reading the values is harmless. It would end the capture of a CUDA graph, or a lazy device's graph."""
    return tensor.device.type in _READABLE_DEVICES and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _one_digit(number: float, rounding: str) -> float:
    finite = 0.0 if math.isnan(number) else min(max(number, -1e38), 1e38)
    return float(Context(prec=1, rounding=rounding, traps=[]).create_decimal(repr(finite)))


def api_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Profile]]:
    """The profiles of an API call's tensors, named by position or keyword, since builtins have no signature."""
    return _profiles([*((str(position), value) for position, value in enumerate(args)), *kwargs.items()])


def aten_arguments(schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Profile]]:
    """The profiles of an operator's tensor arguments, under the names in its schema."""
    given = {**dict(zip(schema.arguments, args, strict=False)), **kwargs}
    # An optional tensor that is left out is None.
    return _profiles((name, given.get(name)) for name in schema.tensor_arguments)


def _profiles(arguments: Iterable[tuple[str, Any]]) -> list[tuple[str, Profile]]:
    found = []
    with without_torch_function():
        for name, value in arguments:
            if value is None or isinstance(value, torch.Tensor):
                found.append((name, _profile(value)))
            elif isinstance(value, list | tuple) and any(isinstance(item, torch.Tensor) for item in value):
                items = (item for item in value if item is None or isinstance(item, torch.Tensor))
                found += [(f"{name}[]", _profile(item)) for item in items]
    return found


def _profile(tensor: torch.Tensor | None) -> Profile:
    if tensor is None:
        return ONLY_NONE
    sizes = None
    # While torch.jit.trace runs, reading a size would add nodes to the program's graph.
    if tensor.layout == torch.strided and not tensor.is_nested and not is_jit_tracing():
        sizes = tuple(size if type(size) is int else None for size in tensor.shape)
    dtype = dtype_name(tensor.dtype)
    return Profile(True, False, dtype, str(tensor.device), sizes, tensor.requires_grad and torch.is_grad_enabled())
