"""Whether a later shipped torch release has fixed a failure, or removed its operator."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Literal

import msgspec
from msgspec import Struct

from opmatrix.analysis.roots import Occurrence
from opmatrix.model.causes import FAILURES_WORST_FIRST
from opmatrix.model.records import Measurement, Measurements, minor_version
from opmatrix.model.snapshot import load_shipped, shipped_path, shipped_releases
from opmatrix.model.transforms import transform_named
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


class Later(Struct, frozen=True):
    operator: str
    status: Literal["fixed", "removed"]
    release: str
    """The first one from which this holds in every shipped release."""


class History:
    """The shipped releases from that of `version` on."""

    def __init__(self, version: str) -> None:
        self._version = minor_version(version)
        self._operators: dict[str, set[str]] = {}

    @cached_property
    def _releases(self) -> list[Release]:
        releases = list(load_releases())
        earlier = sum(minor_version(release.version) <= self._version for release in releases)
        return releases[max(earlier - 1, 0) :]

    def later(self, occurrences: Iterable[Occurrence]) -> tuple[Later, ...]:
        """An entry for each operator in which all of these failures are gone."""
        by_operator: dict[str, list[Occurrence]] = {}
        for found in occurrences:
            by_operator.setdefault(found.operator, []).append(found)
        return tuple(later for operator, group in by_operator.items() for later in self._later(operator, group))

    def _later(self, operator: str, occurrences: list[Occurrence]) -> Iterator[Later]:
        def states(release: Release) -> set[bool | None]:
            cells = release.cells(operator)
            return {shows(cells.get(transform_named(found.transform).column), found) for found in occurrences}

        # A failure that the shipped CPU run lacks, such as one of another device, cannot be followed.
        if len(self._releases) < 2 or states(self._releases[0]) != {True}:
            return
        later = None
        for release in reversed(self._releases[1:]):
            if states(release) == {False}:
                later = Later(operator, "fixed", release.version)
            elif not release.cells(operator) and operator not in self._operators_of(release.version):
                later = Later(operator, "removed", release.version)
            else:
                break
        if later:
            yield later

    def _operators_of(self, release: str) -> set[str]:
        if release not in self._operators:
            catalog = load_shipped(release).catalog
            self._operators[release] = {row for opinfo in catalog.opinfos for row in opinfo.rows}
        return self._operators[release]


def shows(measurement: Measurement | None, found: Occurrence) -> bool | None:
    """None where a run cannot tell, because it did not look or because a worse failure would hide this one."""
    if measurement is None:
        return None
    wanted, failure = found.failure, measurement.failure
    same_input = [issue for issue in measurement.failures if issue.trigger == wanted.trigger]
    if any(issue.cause is wanted.cause for issue in same_input):
        return True
    if wanted.trigger and not measurement.edges:
        return None
    if failure is None:
        return False if measurement.passed and not (measurement.in_doubt or measurement.timed_out) else None
    milder = FAILURES_WORST_FIRST.index(failure.cause) > FAILURES_WORST_FIRST.index(wanted.cause)
    return False if milder and (measurement.passed or failure.cause is FAILURES_WORST_FIRST[-1]) else None
