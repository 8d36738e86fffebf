"""The profiles of one call's tensor arguments."""

from collections.abc import Iterable
from typing import Any

import torch

from opmatrix.engine.naming import dtype_name
from opmatrix.internals.tracing import Schema, is_jit_tracing, without_torch_function
from opmatrix.tracer.profiles import ONLY_NONE, Profile


def api_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Profile]]:
    """Builtins have no signature to read, so arguments go by position or by keyword, as they were passed."""
    return _profiles([*((str(position), value) for position, value in enumerate(args)), *kwargs.items()])


def aten_arguments(schema: Schema, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Profile]]:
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
