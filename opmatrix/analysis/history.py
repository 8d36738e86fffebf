"""The measurements of the shipped torch releases, and what a later one has done about a failure."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Literal

import msgspec
from msgspec import Struct

from opmatrix.model.causes import Cause
from opmatrix.model.faults import LACKING_IN_A_KERNEL, Occurrence, Root, root_of
from opmatrix.model.records import Measurement, Measurements, minor_version
from opmatrix.model.snapshot import shipped_path, shipped_releases, upgraded
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import read_json

_OF_ONE_KERNEL = (*LACKING_IN_A_KERNEL, Cause.FALLBACK)


class _Skimmed(msgspec.Struct):
    measurements: dict[str, msgspec.Raw]


class Release:
    """A shipped snapshot, decoded one operator at a time, since most questions are about a few."""

    def __init__(self, version: str) -> None:
        self.version = version
        path = shipped_path(version)
        try:
            self._rows = msgspec.json.decode(read_json(path, "snapshot"), type=_Skimmed).measurements
        except msgspec.MsgspecError as error:
            raise OpmatrixError(f"{path}: this snapshot is damaged ({error}). Install opmatrix again.") from None

    def cells(self, row: str) -> dict[str, Measurement]:
        cells = msgspec.json.decode(self._rows[row], type=dict[str, Measurement]) if row in self._rows else {}
        return upgraded({row: cells})[row]

    def has(self, operator: str) -> bool:
        return operator in self._rows

    def mentioning(self, text: str) -> Measurements:
        """The operators in whose measurements `text` occurs."""
        needle = text.encode(errors="replace")
        return {row: self.cells(row) for row, raw in self._rows.items() if needle in bytes(raw)}


def load_releases() -> Iterator[Release]:
    """The shipped releases, oldest first."""
    return map(Release, shipped_releases())


class Later(Struct, frozen=True):
    operator: str
    status: Literal["fixed", "removed"]
    release: str
    """The first shipped release from which on this holds."""


class History:
    """What the shipped releases after `version` have done about its failures.

    A fix is read from the failure itself, where `python -m tools.cross_check` has stored how its script fared.
    """

    def __init__(self, version: str, occurrences: Iterable[Occurrence]) -> None:
        self._version = minor_version(version)
        # A kernel that has gained a rule or a formula has it in every cell, also in those that have no script for it.
        self._supplied: dict[Root, str] = {
            root_of(found.failure): found.failure.fixed_in
            for found in occurrences
            if found.failure.fixed_in and (found.failure.reason or found.failure.cause) in _OF_ONE_KERNEL
        }

    @cached_property
    def _releases(self) -> list[Release]:
        """The release of `version`, or the last before it, and all that follow."""
        versions = shipped_releases()
        earlier = sum(minor_version(version) <= self._version for version in versions)
        return list(map(Release, versions[max(earlier - 1, 0) :])) if earlier < len(versions) else []

    def of(self, found: Occurrence) -> Later | None:
        """The release that has fixed this failure, or has removed its operator."""
        if fixed_in := found.failure.fixed_in or self._supplied.get(root_of(found.failure)):
            return Later(found.operator, "fixed", fixed_in)
        releases = self._releases
        if not releases or not releases[0].has(found.operator) or releases[-1].has(found.operator):
            return None
        return Later(found.operator, "removed", next(one.version for one in releases if not one.has(found.operator)))

    def later(self, occurrences: Iterable[Occurrence]) -> tuple[Later, ...]:
        """An entry for each operator in which a later release has fixed all of these failures, or which it removed."""
        by_operator: dict[str, list[Later | None]] = {}
        for found in occurrences:
            by_operator.setdefault(found.operator, []).append(self.of(found))
        done = (filter(None, entries) for entries in by_operator.values() if all(entries))
        return tuple(max(entries, key=lambda entry: minor_version(entry.release)) for entries in done)
