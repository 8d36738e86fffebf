"""The version of this package, and the files that ship with it."""

from pathlib import Path

__version__ = "0.3.0"

PACKAGE = Path(__file__).parent.parent
DATA = PACKAGE / "data"


def bundled(name: str) -> Path:
    """Locate `templates` or `exemptions.toml`: at the top of a checkout, or where the build put them."""
    in_checkout = PACKAGE.parent / name
    in_wheel = PACKAGE / "bundled" / name
    return in_wheel if in_wheel.exists() else in_checkout
