"""The public name of a torch callable or dtype. `model.names` maps such a name to a row of the matrix.

`torch.overrides.resolve_name` will not do: it looks up by equality, under which `torch.mm` is `torch.spmm`, and it
misses builtins such as the one behind `silu`.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

NAMESPACES: dict[str, Any] = {
    "torch.nn.functional": torch.nn.functional,
    "torch.fft": torch.fft,
    "torch.special": torch.special,
    "torch.linalg": torch.linalg,
    "torch": torch,
    "torch.Tensor": torch.Tensor,
}
_BUILTIN_HOMES = {
    "_nn": "nn.functional",
    "_fft": "fft",
    "_linalg": "linalg",
    "_special": "special",
    "_sparse": "sparse",
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_attribute(dotted: str) -> Any:
    """What `torch.<dotted>` is, or None."""
    found: Any = torch
    for part in dotted.split("."):
        found = getattr(found, part, None)
    return found


def members() -> Iterator[tuple[str, Any]]:
    """Every function, method and property of the six namespaces, by full name."""
    for prefix, namespace in NAMESPACES.items():
        # `vars`, since `dir(torch)` lists lazy attributes whose lookup imports large packages.
        for name in sorted(dir(namespace) if namespace is torch.Tensor else vars(namespace)):
            member = getattr(namespace, name, None)
            is_property = namespace is torch.Tensor and hasattr(member, "__set__")
            if is_property or (callable(member) and not isinstance(member, type)):
                yield f"{prefix}.{name}", member


@cache
def _public_names() -> dict[int, tuple[str, Any]]:
    """By a member's id, its best name: one that ends in its `__name__`, and of those the first in NAMESPACES."""
    found: dict[int, tuple[str, Any]] = {}  # each member is kept alive, so that no other object gets its id
    aliases_first = sorted(members(), key=lambda pair: pair[0].rpartition(".")[2] == getattr(pair[1], "__name__", None))
    for name, member in reversed(aliases_first):
        known = found.get(id(member))
        if known is None or known[0].rpartition(".")[2] == name.rpartition(".")[2]:
            found[id(member)] = (name, member)
    return found


def api_name(function: Any) -> str | None:
    """Such as `torch.mm`, `torch.nn.functional.silu`, `torch.Tensor.add_`, or `torch.Tensor.shape` for a getter."""
    if known := _public_names().get(id(function)):
        return known[0]
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__") and (known := _public_names().get(id(getattr(function, "__self__", None)))):
        return known[0]
    module = getattr(function, "__module__", None) or ""
    if module.startswith(("torch._ops", "torch.ops")):
        return f"torch.ops.{function}"
    if home := _BUILTIN_HOMES.get(module.removeprefix("torch._C.")):
        return f"torch.{home}.{re.sub(f'^_?{home}_', '', name)}"
    if issubclass(torch.Tensor, getattr(function, "__objclass__", type)):
        return f"torch.Tensor.{name}"  # the builtin behind a method that is written in Python
    if name and getattr(function, "__qualname__", "").startswith("_VariableFunctionsClass."):
        return f"torch.{name}"
    return f"{module}.{name}" if name and module.startswith("torch.") else None
