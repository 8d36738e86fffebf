"""Devices as users spell them."""

from opmatrix.model.records import KNOWN_DEVICES
from opmatrix.system.errors import did_you_mean, warn


def warn_about_device_typo(device_type: str, place: str) -> None:
    """Any name can be an out-of-tree backend, so only a likely typo gets a warning."""
    likeness = "cuda" if device_type == "gpu" else device_type
    if device_type not in KNOWN_DEVICES and (hint := did_you_mean(likeness, ["cuda"])):
        warn(f"{place}: torch has no device {device_type!r} of its own.{hint}")
