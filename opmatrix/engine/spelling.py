"""Values as Python source, for reproductions and for one-line descriptions of calls."""

import math
from collections.abc import Callable
from enum import Enum, IntEnum
from typing import Any

import torch

from opmatrix.engine.compare import DOUBLE, tolerance_for
from opmatrix.engine.naming import api_name, dtype_name
from opmatrix.engine.precision import is_inexact

SpellTensor = Callable[[torch.Tensor], str]
CONSTRUCTOR = "_opmatrix_constructor"
"""The attribute in which a module keeps its constructor's arguments."""
_SHORT_LITERAL = 16


class Fidelity(IntEnum):
    """How closely a script's tensors follow the sample's. The shortest that still shows the failure is kept."""

    RANDOM = 0
    RANDOM_FLOATS = 1
    EXACT = 2


def spell_arguments(args: Any, kwargs: dict[str, Any], tensor: SpellTensor) -> str:
    return ", ".join([*(spell(each, tensor) for each in args), *(f"{k}={spell(v, tensor)}" for k, v in kwargs.items())])


def spell_tuple(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def spell(value: Any, tensor: SpellTensor) -> str:
    if isinstance(value, torch.Tensor):
        return tensor(value)
    if isinstance(value, list):
        return f"[{', '.join(spell(each, tensor) for each in value)}]"
    if isinstance(value, tuple):
        return spell_tuple([spell(each, tensor) for each in value])
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {spell(each, tensor)}" for key, each in value.items()) + "}"
    if isinstance(value, torch.nn.Module):
        args, kwargs = getattr(value, CONSTRUCTOR, ((), {}))
        return f"torch.nn.{type(value).__name__}({spell_arguments(args, kwargs, tensor)})"
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, torch.Generator):
        return "torch.Generator()"
    if isinstance(value, Enum):
        return f"{type(value).__module__}.{type(value).__name__}.{value.name}"
    if type(value).__module__ == "numpy":
        return spell(value.tolist(), tensor)
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if callable(value):
        return api_name(value) or getattr(value, "__name__", type(value).__name__)
    if hasattr(value, "__dataclass_fields__"):
        fields = {name: getattr(value, name) for name in value.__dataclass_fields__}
        return f"{type(value).__module__}.{type(value).__name__}({spell_arguments((), fields, tensor)})"
    text = repr(value)
    return type(value).__name__ if " at 0x" in text else text


def tensor_type(tensor: torch.Tensor) -> str:
    """Such as `float32[3, 4]`."""
    layout = "" if tensor.layout == torch.strided else f"{str(tensor.layout).removeprefix('torch.')} "
    return f"{layout}{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def spell_tensor(tensor: torch.Tensor, fidelity: Fidelity = Fidelity.EXACT) -> str:
    if tensor.layout != torch.strided:
        return f"{spell_tensor(tensor.to_dense(), fidelity)}.{_conversion_to(tensor)}"
    if tensor.is_conj():
        return f"{spell_tensor(tensor.conj(), fidelity)}.conj()"
    shape = tuple(tensor.shape)
    options = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
    options += "" if tensor.device.type == "cpu" else f", device='{tensor.device}'"
    if not tensor.numel():
        return f"torch.zeros({shape}{options})"
    if is_inexact(tensor) and fidelity <= Fidelity.RANDOM_FLOATS:
        values = f"torch.rand({shape}{options})"
    elif fidelity is Fidelity.RANDOM and tensor.numel() > _SHORT_LITERAL:
        values = f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, {shape}{options})"
    else:
        digits = 17 if tolerance_for(tensor) is DOUBLE else 9  # enough to give back every bit
        values = f"torch.tensor({_numbers(tensor.cpu().tolist(), digits)}{options})"
    strides, offset = tensor.stride(), tensor.storage_offset()
    if fidelity is Fidelity.RANDOM or 0 in strides or (tensor.is_contiguous() and not offset):
        return values
    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return f"torch.zeros({length}{options}).as_strided({shape}, {strides}, {offset}).copy_({values})"


def _conversion_to(tensor: torch.Tensor) -> str:
    if tensor.is_mkldnn:
        return "to_mkldnn()"
    if tensor.layout not in (torch.sparse_bsr, torch.sparse_bsc):
        return f"to_sparse(layout={tensor.layout})"
    start = tensor.dim() - tensor.dense_dim() - 1  # past the batch dimensions and the one that counts blocks
    return f"to_sparse(layout={tensor.layout}, blocksize={tuple(tensor.values().shape[start : start + 2])})"


def _numbers(values: Any, digits: int) -> str:
    if isinstance(values, list):
        return f"[{', '.join(_numbers(each, digits) for each in values)}]"
    if isinstance(values, complex):
        return f"complex({_numbers(values.real, digits)}, {_numbers(values.imag, digits)})"
    return spell(float(f"{values:.{digits}g}") if isinstance(values, float) else values, tensor_type)
