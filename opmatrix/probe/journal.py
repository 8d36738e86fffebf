"""Measurements in the cache, appended as they arrive so that an interrupted run loses none."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from opmatrix.model.records import Measurement, Measurements
from opmatrix.system.cache import decode_if_intact, encode_with_checksum


class _Line(NamedTuple):
    row: str
    cells: dict[str, Measurement]


class Journal:
    """Each line has its own checksum, so a torn write or two runs' mixed lines cost those lines alone."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def read(self) -> Measurements:
        found: Measurements = {}
        with contextlib.suppress(OSError):
            for line in self._path.read_bytes().split(b"\n") if self._path else ():
                if line and (entry := decode_if_intact(line, _Line)):
                    found.setdefault(entry.row, {}).update(entry.cells)
        return found

    def add(self, row: str, cells: dict[str, Measurement]) -> None:
        if self._path:
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("ab", buffering=0) as file:
                    file.write(b"\n" + encode_with_checksum((row, cells)))
