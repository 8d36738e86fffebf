"""The switches of vmap's fallback, and other global state that a run sets or must clean up."""

import contextlib
import gc
import traceback
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from opmatrix.internals.lookup import require

FALLBACK_SWITCH = "torch._C._functorch._set_vmap_fallback_enabled"
_WARNING_SWITCH = "torch._C._functorch._set_vmap_fallback_warning_enabled"


@cache
def _switch() -> Any:
    return require(_WARNING_SWITCH, feature="seeing vmap's fallback")


def enable_fallback_warnings(enabled: bool = True) -> None:
    """Turn the warnings of vmap's fallback on or off. torch has no way to ask which they are."""
    _switch()(enabled)


def enable_fallback() -> None:
    require(FALLBACK_SWITCH, feature="reproducing a fallback")(True)


@contextlib.contextmanager
def clean_compiler_state(enabled: bool = True) -> Iterator[None]:
    """Reset the compiler's caches first. Afterwards, close any transforms that a failed compile left open."""
    if not enabled:
        yield
        return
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
    except BaseException as error:
        with require("torch._C._PreserveDispatchKeyGuard", feature)():
            _release_guards(error)
        raise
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


def _release_guards(error: BaseException) -> None:
    """Free the dispatch key guards that a failed compile still holds.

    When a guard is freed, it restores the dispatch keys from when it was made. The garbage collector would do that in
    the middle of some later transform, which would then fail or crash.
    """
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        link = pending.pop()
        if link is None or id(link) in seen:
            continue
        seen.add(id(link))
        pending += [link.__cause__, link.__context__, getattr(link, "inner_exception", None)]
        for frame, _ in traceback.walk_tb(link.__traceback__):
            module = str(frame.f_globals.get("__name__"))
            # The frames of the user and of torch.nn are kept, since their locals tell which module failed.
            if module.startswith(("torch.", "contextlib")) and not module.startswith("torch.nn."):
                with contextlib.suppress(RuntimeError):  # A frame that is still running.
                    frame.clear()
    gc.collect()


@contextlib.contextmanager
def filling_new_memory() -> Iterator[None]:
    """Deterministic mode, in which `empty` fills its result with NaN. The public switch imports the whole compiler."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)
