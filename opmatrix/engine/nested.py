"""The tensors in what users pass and return.

Models take more than torch's pytrees know: dataclasses, tokenizers' batches and plain objects with tensors inside.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

import torch

from opmatrix.system.errors import OpmatrixError

MAX_DEPTH = 64
_ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size})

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
    found: list[tuple[Path, torch.Tensor]] = []
    _collect(value, (), set(), found)
    return found


def _collect(value: Any, path: Path, above: set[int], found: list[tuple[Path, torch.Tensor]]) -> None:
    if isinstance(value, torch.Tensor):
        found.append((path, value))
    elif type(value) not in _ATOMS and id(value) not in above:
        if len(path) > MAX_DEPTH:
            raise OpmatrixError(f"arguments or outputs are nested more than {MAX_DEPTH} deep. Flatten them.")
        above.add(id(value))
        for key, child in (value if isinstance(value, Mapping) else _children(value)).items():
            _collect(child, (*path, key), above, found)
        above.remove(id(value))


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [value] if isinstance(value, torch.Tensor) else [tensor for _, tensor in named_tensors(value)]


def distinct_tensors(value: Any) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in tensors_in(value)}.values())


def with_tensors(value: Any, replace: Callable[[torch.Tensor], Any], above: tuple[int, ...] = ()) -> Any:
    """A copy with each tensor replaced. Parts that hold no tensor are shared with the original."""
    if isinstance(value, torch.Tensor):
        return replace(value)
    if type(value) in _ATOMS or id(value) in above:
        return value
    old = _children(value)
    new = {key: with_tensors(child, replace, (*above, id(value))) for key, child in old.items()}
    changed = {key: child for key, child in new.items() if child is not old[key]}
    if not changed:
        return value
    if isinstance(value, slice):
        return slice(*new.values())
    if isinstance(value, tuple):
        return type(value)(*new.values()) if hasattr(value, "_fields") else type(value)(tuple(new.values()))
    twin = copy.copy(value)
    for key, child in changed.items():
        if isinstance(value, list | dict):
            twin[key] = child
        else:
            object.__setattr__(twin, key, child)  # a frozen dataclass too
    return twin


def substituted(value: Any, old: list[torch.Tensor], new: list[torch.Tensor]) -> Any:
    """`value` with `new` for `old`. A tensor that occurs twice stays one tensor, which attention layers test for."""
    by_id = {id(before): after for before, after in zip(old, new, strict=True)}
    return with_tensors(value, lambda tensor: by_id.get(id(tensor), tensor))
