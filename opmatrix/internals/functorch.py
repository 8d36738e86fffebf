"""The switches of vmap's fallback."""

from functools import cache
from typing import Any

from opmatrix.internals.lookup import require

FALLBACK_SWITCH = "torch._C._functorch._set_vmap_fallback_enabled"
_WARNING_SWITCH = "torch._C._functorch._set_vmap_fallback_warning_enabled"


@cache
def _switch() -> Any:
    return require(_WARNING_SWITCH, feature="seeing vmap's fallback")


def enable_fallback_warnings() -> None:
    """They are on by default, and torch has no way to ask whether they were turned off."""
    _switch()(True)


def enable_fallback() -> None:
    require(FALLBACK_SWITCH, feature="reproducing a fallback")(True)
