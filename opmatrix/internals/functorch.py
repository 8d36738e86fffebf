"""The switch that makes vmap's fallback visible."""

from functools import cache
from typing import Any

from opmatrix.internals.lookup import require

FALLBACK_WARNING_SWITCH = "torch._C._functorch._set_vmap_fallback_warning_enabled"


@cache
def _switch() -> Any:
    return require(FALLBACK_WARNING_SWITCH, feature="seeing vmap's fallback")


def enable_fallback_warnings() -> None:
    """They are on by default, and torch has no way to ask whether they were turned off."""
    _switch()(True)
