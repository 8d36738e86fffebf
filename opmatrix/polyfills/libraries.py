"""Python code around the operators that takes a path which no transform can follow."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
import torch.utils.checkpoint

from opmatrix.internals import dispatch
from opmatrix.polyfills.cases import Values, try_vmap, try_vmap_grad
from opmatrix.polyfills.rule import Rule
from opmatrix.system.errors import warn


def _checkpoint_case(values: Values) -> None:
    try_vmap_grad(lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False), values(2, 3))


# Programs import `checkpoint` by name, so the rule replaces the two things that it calls.
checkpoint = Rule("checkpoint", "Activation checkpointing raises under torch.func's transforms.", _checkpoint_case)


@cache
def _warn_once() -> None:
    warn("under a function transform, polyfill() runs checkpointed functions plainly, which saves no memory.")


@checkpoint.patches("torch.utils.checkpoint.CheckpointFunction.apply")
def reentrant(original: Any, cls: type, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    _warn_once()
    return function(*args)


@checkpoint.patches(*dispatch.CHECKPOINT_GENERATORS)
def not_reentrant(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """`checkpoint` runs its function at the yield."""
    _warn_once()
    yield


def _branch_case(values: Values) -> None:
    try_vmap(lambda x: x if torch.compiler.is_compiling() or (x > 0).all() else -x, values(2, 3))


static_branches = Rule(
    "static_branches",
    "Libraries branch on tensors' values unless torch.compiler.is_compiling() is true.",
    _branch_case,
    opt_in=True,
)


@static_branches.patches("torch.compiler.is_compiling")
def is_compiling(original: Callable[[], bool]) -> bool:
    return True
