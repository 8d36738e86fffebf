"""What the parent and its workers say to each other."""

from msgspec import Struct

from opmatrix.model.records import Measurement, ProbeSettings


class Start(Struct):
    settings: ProbeSettings
    position_file: bytes


class Task(Struct):
    row: str
    transforms: list[str]
    fates: dict[str, str] = {}
    """The positions at which earlier workers died or hung."""


class Reply(Struct):
    cells: dict[str, Measurement] = {}
    error: str = ""
