"""Nested arguments and outputs, as torch.func sees them."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from opmatrix.internals.lookup import require


@cache
def _pytree() -> Any:
    return require("torch.utils._pytree", feature="reading nested arguments")


def flatten(tree: Any) -> tuple[list[Any], Any]:
    leaves, structure = _pytree().tree_flatten(tree)
    return leaves, structure


def unflatten(leaves: Iterable[Any], structure: Any) -> Any:
    return _pytree().tree_unflatten(list(leaves), structure)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, torch.Tensor)]
