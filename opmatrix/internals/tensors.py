"""Finding and replacing the tensors in nested values, and asking a tensor what it is.

torch's pytrees will not do for the search, since models also take dataclasses, tokenizers' batches and plain objects
with tensors inside.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import Enum
from types import ModuleType
from typing import Any

import torch

from opmatrix.internals.lookup import find
from opmatrix.system.errors import OpmatrixError

MAX_DEPTH = 64
_SHORT_CUT_DEPTH = 4
_NUMBERS = int, float, bool, complex, torch.SymInt, torch.SymFloat, torch.SymBool
_ATOMS = frozenset({*_NUMBERS, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_is_dynamo_compiling = find("torch.compiler.is_dynamo_compiling") or (lambda: False)  # It came in torch 2.3.
without_torch_function: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunction
"""No function mode and no subclass sees the calls in the block."""

Path = tuple[Any, ...]


def attributes(value: Any) -> dict[str, Any]:
    """The fields of an object that holds data. Code, such as a module or a function, has none."""
    if callable(value) or isinstance(value, ModuleType | Enum):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", {})


def _children(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if isinstance(value, slice):
        return dict(enumerate((value.start, value.stop, value.step)))
    return attributes(value)


def named_tensors(value: Any) -> list[tuple[Path, torch.Tensor]]:
    """Every occurrence of a tensor, with the keys, indices and attribute names that lead to it."""
    found: list[tuple[Path, torch.Tensor]] = []
    _collect(value, (), set(), found)
    return found


def _collect(value: Any, path: Path, ancestors: set[int], found: list[tuple[Path, torch.Tensor]]) -> None:
    if isinstance(value, torch.Tensor):
        found.append((path, value))
    elif type(value) not in _ATOMS and id(value) not in ancestors:
        if len(path) > MAX_DEPTH:
            raise OpmatrixError(f"arguments or outputs are nested more than {MAX_DEPTH} deep. Flatten them.")
        ancestors.add(id(value))
        is_mapping = not isinstance(value, (tuple, list)) and isinstance(value, Mapping)
        for key, child in (value if is_mapping else _children(value)).items():
            if type(child) not in _ATOMS:
                _collect(child, (*path, key), ancestors, found)
        ancestors.remove(id(value))


def tensors_in(value: Any, depth: int = 0) -> list[torch.Tensor]:
    """Every occurrence of a tensor, in order."""
    if isinstance(value, torch.Tensor):
        return [value]
    # Plain containers take a short cut, which is several times as fast, and which torch.compile can trace.
    is_plain = type(value) in (tuple, list, dict) and depth < _SHORT_CUT_DEPTH
    if not (is_plain or (_is_dynamo_compiling() and isinstance(value, (tuple, list, dict)))):
        return [] if value is None else [tensor for _, tensor in named_tensors(value)]
    found = []
    for part in value.values() if isinstance(value, dict) else value:
        if isinstance(part, torch.Tensor):
            found.append(part)
        elif type(part) not in _ATOMS:
            found += tensors_in(part, depth + 1)
    return found


def distinct_tensors(value: Any) -> list[torch.Tensor]:
    """Each tensor once, in order of first occurrence."""
    return list({id(tensor): tensor for tensor in tensors_in(value)}.values())


def with_tensors(value: Any, replace: Callable[[torch.Tensor], Any], ancestors: tuple[int, ...] = ()) -> Any:
    """A copy with each tensor replaced. Parts that hold no tensor are shared with the original."""
    if isinstance(value, torch.Tensor):
        return replace(value)
    if type(value) in _ATOMS or id(value) in ancestors:
        return value
    old = _children(value)
    new = {key: with_tensors(child, replace, (*ancestors, id(value))) for key, child in old.items()}
    changed = {key: child for key, child in new.items() if child is not old[key]}
    if not changed:
        return value
    if isinstance(value, slice):
        return slice(*new.values())
    if isinstance(value, tuple):
        return type(value)(*new.values()) if hasattr(value, "_fields") else type(value)(tuple(new.values()))
    result = copy.copy(value)
    for key, child in changed.items():
        if isinstance(value, list | dict):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # this works for a frozen dataclass too
    return result


def substituted(value: Any, old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> Any:
    """`value` with `new` for `old`. A tensor that occurs twice stays one tensor, which attention layers test for."""
    by_id = {id(before): after for before, after in zip(old, new, strict=True)}
    return with_tensors(value, lambda tensor: by_id.get(id(tensor), tensor))


def write_count(tensor: torch.Tensor) -> int:
    """Autograd's count of in-place changes, or 0 where a torch does not show it."""
    return int(getattr(tensor, "_version", 0))


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside the wrappers of function transforms."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_inexact(tensor: torch.Tensor) -> bool:
    """Whether it is floating-point or complex, and so can have a derivative."""
    return tensor.is_floating_point() or tensor.is_complex()


def inexact(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    return tuple([tensor for tensor in tensors if is_inexact(tensor)])
