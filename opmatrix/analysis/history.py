"""The measurements of the shipped torch releases, and which of them has fixed a fault or removed its operator."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Literal

import msgspec
from msgspec import Struct

from opmatrix.model.causes import Cause
from opmatrix.model.faults import Occurrence, Root, badness, root_of
from opmatrix.model.records import Failure, Measurement, Measurements, minor_version
from opmatrix.model.snapshot import load_shipped, shipped_path, shipped_releases, upgraded
from opmatrix.model.transforms import transform_named
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import read_json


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

    @cached_property
    def roots(self) -> set[Root]:
        """The root of each fault that the release has."""
        failing = self.mentioning('"cause"').values()
        return {root_of(failure) for cells in failing for run in cells.values() for failure in run.failures}

    @cached_property
    def operators(self) -> set[str]:
        """The operators that the release has OpInfos for."""
        return {row for opinfo in load_shipped(self.version).catalog.opinfos for row in opinfo.rows}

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
    """The shipped releases from that of `version` on."""

    def __init__(self, version: str) -> None:
        self._version = minor_version(version)

    @cached_property
    def _releases(self) -> list[Release]:
        releases = list(load_releases())
        earlier = sum(minor_version(release.version) <= self._version for release in releases)
        return releases[max(earlier - 1, 0) :]

    def later(self, occurrences: Iterable[Occurrence]) -> tuple[Later, ...]:
        """An entry for each operator in which a later release has fixed all of these failures, or which it removed."""
        by_operator: dict[str, list[Occurrence]] = {}
        for found in occurrences:
            by_operator.setdefault(found.operator, []).append(found)
        return tuple(later for operator, group in by_operator.items() if (later := self._later(operator, group)))

    def _later(self, operator: str, occurrences: list[Occurrence]) -> Later | None:
        # A failure that the shipped CPU run does not have, such as one on another device, cannot be followed.
        if len(self._releases) < 2:
            return None
        first, *later_releases = self._releases
        if not all(_repeat_of(found, run) for found, run in _runs(first, operator, occurrences)):
            return None
        later = None
        for release in reversed(later_releases):
            if self._is_fixed(release, operator, occurrences):
                later = Later(operator, "fixed", release.version)
            elif not release.cells(operator) and operator not in release.operators:
                later = Later(operator, "removed", release.version)
            else:
                break
        return later

    def _is_fixed(self, release: Release, operator: str, occurrences: list[Occurrence]) -> bool:
        """Whether the release has looked for these failures, and has found none of them.

        Two faults can meet in one call, which goes on failing after one of them is fixed. Such a call is left out.
        A root that the earlier release did not have is no proof of a second fault, since it may only be a new name.
        """
        gone = []
        for found, run in _runs(release, operator, occurrences):
            repeat = _repeat_of(found, run)
            if repeat is None:
                gone.append(_rules_out(found, run))
            elif root_of(repeat) == root_of(found.failure) or root_of(repeat) not in self._releases[0].roots:
                return False
        return bool(gone) and all(gone)


def _runs(release: Release, operator: str, occurrences: list[Occurrence]) -> list[tuple[Occurrence, Measurement]]:
    """Each occurrence with the release's measurement of the same cell, which is empty if there is none."""
    cells = release.cells(operator)
    return [(found, cells.get(transform_named(found.transform).column, Measurement())) for found in occurrences]


def _repeat_of(found: Occurrence, run: Measurement) -> Failure | None:
    """The run's failure of the same kind at the same inputs, if it has one."""
    wanted = found.failure
    return next((seen for seen in run.failures if (seen.cause, seen.trigger) == (wanted.cause, wanted.trigger)), None)


def _rules_out(found: Occurrence, run: Measurement) -> bool:
    """Whether a run would have shown this failure: it tried such inputs, and no failure as bad could hide it."""
    if found.failure.trigger and not run.edges:
        return False
    if run.failure is None:
        return bool(run.passed) and not (run.in_doubt or run.timed_out)
    milder = badness(run.failure.cause) > badness(found.failure.cause)
    return milder and bool(run.passed or run.failure.cause is Cause.FALLBACK)
