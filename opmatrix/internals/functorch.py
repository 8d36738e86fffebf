"""The switches of vmap's fallback, and the state that transforms keep."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from opmatrix.internals.lookup import require

FALLBACK_SWITCH = "torch._C._functorch._set_vmap_fallback_enabled"
_WARNING_SWITCH = "torch._C._functorch._set_vmap_fallback_warning_enabled"


@cache
def _switch() -> Any:
    return require(_WARNING_SWITCH, feature="seeing vmap's fallback")


def enable_fallback_warnings(enabled: bool = True) -> None:
    """They are on by default, and torch has no way to ask whether they were turned off."""
    _switch()(enabled)


def enable_fallback() -> None:
    require(FALLBACK_SWITCH, feature="reproducing a fallback")(True)


@contextlib.contextmanager
def clean_compiler_state(enabled: bool = True) -> Iterator[None]:
    """Compile afresh, and afterwards close the transforms that a failed compile left open."""
    if not enabled:
        yield
        return
    import torch

    feature = "compile as a transform"
    depth = require("torch._C._functorch.get_dynamic_layer_stack_depth", feature)()
    forward_ad, eager = torch.autograd.forward_ad, require("torch._functorch.eager_transforms", feature)
    dual_level, jvp_nesting = forward_ad._current_level, eager.JVP_NESTING
    hooks_disabled = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    forward_enabled, grad_enabled = torch._C._is_fwd_grad_enabled(), torch.is_grad_enabled()
    inplace_allowed = torch._C._functorch.get_inplace_requires_grad_allowed()
    require("torch._dynamo.reset", feature)()
    try:
        yield
    finally:
        torch._C._functorch.set_inplace_requires_grad_allowed(inplace_allowed)
        require("torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth", feature)(depth)
        while forward_ad._current_level > dual_level:
            forward_ad.exit_dual_level()
        eager.JVP_NESTING = jvp_nesting
        if hooks_disabled is None:
            torch._C._autograd._saved_tensors_hooks_enable()
        torch._C._set_fwd_grad_enabled(forward_enabled)
        torch.set_grad_enabled(grad_enabled)
