"""The measurements of the shipped torch releases, decoded an operator at a time."""

from collections.abc import Iterator

import msgspec

from opmatrix.model.records import Measurement, Measurements
from opmatrix.model.snapshot import shipped_path, shipped_releases
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import read_json


class _Skimmed(msgspec.Struct):
    measurements: dict[str, msgspec.Raw]


class Release:
    def __init__(self, version: str) -> None:
        self.version = version
        path = shipped_path(version)
        try:
            self._rows = msgspec.json.decode(read_json(path, "snapshot"), type=_Skimmed).measurements
        except msgspec.MsgspecError as error:
            raise OpmatrixError(f"{path}: this snapshot is damaged ({error}). Install opmatrix again.") from None

    def cells(self, row: str) -> dict[str, Measurement]:
        return msgspec.json.decode(self._rows[row], type=dict[str, Measurement]) if row in self._rows else {}

    def mentioning(self, text: str) -> Measurements:
        """The operators in whose measurements `text` occurs."""
        needle = text.encode(errors="replace")
        return {row: self.cells(row) for row, raw in self._rows.items() if needle in bytes(raw)}


def load_releases() -> Iterator[Release]:
    """Oldest first."""
    return map(Release, shipped_releases())
