"""The version of this package, the files that ship with it, and the lock under which its parts are loaded."""

import logging  # noqa: F401  (see LOADING)
import os
import threading
from pathlib import Path

__version__ = "0.3.0"

PACKAGE = Path(__file__).parent.parent
DATA = PACKAGE / "data"

LOADING = threading.RLock()
"""Held while a public name is imported, and while the polyfills are installed or switched.

A fork waits for it, or the child would inherit a half-finished import or a lock that nobody releases. A fork also takes
the lock of `logging`, which those imports need. Importing `logging` first makes it take that lock after this one.
"""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOADING.acquire, after_in_parent=LOADING.release, after_in_child=LOADING.release)


def bundled(name: str) -> Path:
    """Locate `templates` or `exemptions.toml`: at the top of a checkout, or where the build put them."""
    in_checkout = PACKAGE.parent / name
    in_wheel = PACKAGE / "bundled" / name
    return in_wheel if in_wheel.exists() else in_checkout
