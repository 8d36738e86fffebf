"""What the parent and its workers say to each other."""

from msgspec import Struct

from opmatrix.model.causes import Reason, describe_reason
from opmatrix.model.records import Measurement, ProbeSettings

RULES_REACHED = "rules reached"
"""In place of a column: no verdict, and only the polyfill rules that the row's samples reach. It costs far less."""


class Start(Struct):
    settings: ProbeSettings
    position_file: bytes


class Task(Struct):
    row: str
    transforms: list[str]
    edges: bool = False
    keeps_shapes: bool = False
    """Set once an edge input has ended a worker: a kernel that trusts its arguments' shapes corrupts memory."""
    crashed_steps: dict[str, str] = {}
    """The positions at which earlier workers died or hung, and how."""


class Reply(Struct):
    cells: dict[str, Measurement] = {}
    error: str = ""


def unmeasured(reason: Reason, detail: str = "") -> Measurement:
    return Measurement(note=f"{describe_reason(reason, detail)}.", reason=reason)
