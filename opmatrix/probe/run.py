"""Probing the cells that the cache lacks. This side of the probe never imports torch."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from opmatrix.model.causes import Reason
from opmatrix.model.records import Measurement, Measurements, ProbeSettings, device_type
from opmatrix.probe.protocol import Task
from opmatrix.system.cache import Cache, decode_if_intact, encode_with_checksum, source_stamps
from opmatrix.system.terminal import progress


class Journal:
    """A cache file to which rows are appended as they finish, so that an interrupted run loses none.

    Each line has its own checksum. A torn write, or a line that two runs mixed up, loses only that line.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def read(self) -> Measurements:
        found: Measurements = {}
        with contextlib.suppress(OSError):
            for line in self._path.read_bytes().split(b"\n") if self._path else ():
                if line and (entry := decode_if_intact(line, tuple[str, dict[str, Measurement]])):
                    row, cells = entry
                    found.setdefault(row, {}).update(cells)
        return found

    def add(self, row: str, cells: dict[str, Measurement]) -> None:
        if self._path:
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("ab", buffering=0) as file:
                    file.write(b"\n" + encode_with_checksum((row, cells)))


DEFAULT_TIMEOUT = 60.0
_MOST_JOBS_BY_DEFAULT = 8
_ROWS_WORTH_A_WORKER = 8


def probe(
    cells: Mapping[str, Sequence[str]],
    settings: ProbeSettings,
    cache: Cache,
    installation: str,
    jobs: int | None = None,
    timeout: float | None = None,
    edges: bool = False,
) -> Measurements:
    """`cells` holds the transforms to measure for each row. With `edges`, known issues are looked for too."""
    timeout = timeout or DEFAULT_TIMEOUT
    key = (installation, settings, edges, _source_stamps_for(settings))
    # A cell that timed out may finish under another limit, so those are cached by limit.
    journal, timeouts = Journal(cache.path("probe", key)), Journal(cache.path("timeouts", (key, timeout)))
    known = timeouts.read()
    for row, measured in journal.read().items():
        known.setdefault(row, {}).update(measured)
    tasks = [
        Task(row, missing, edges)
        for row in cells
        if (missing := [name for name in cells[row] if name not in known.get(row, ())])
    ]
    if tasks:
        from opmatrix.probe.pool import Pool

        pool = Pool(settings, jobs or _default_jobs(len(tasks), settings.device), timeout)
        with progress("Probing operators", len(tasks)) as advance, closing(pool.run(tasks)) as results:
            for row, measured in results:
                cacheable = {name: cell for name, cell in measured.items() if cell.reason is not Reason.OUT_OF_MEMORY}
                journal.add(row, {name: cell for name, cell in cacheable.items() if not cell.timed_out})
                if hung := {name: cell for name, cell in measured.items() if cell.timed_out}:
                    timeouts.add(row, hung)
                known.setdefault(row, {}).update(measured)
                advance()
    return {row: {name: known[row][name] for name in transforms} for row, transforms in cells.items()}


def _source_stamps_for(settings: ProbeSettings) -> list[tuple[str, int, int]]:
    """Stamps of the files of opmatrix that can change a measurement."""
    stamps = source_stamps("probe", "engine", "catalog", "internals", "model", "data", "polyfills")
    only_for_rules = () if settings.polyfill else ("polyfills/", "internals/dispatch.py")
    return [stamp for stamp in stamps if not stamp[0].startswith(("data/snapshots/", "data/schemas/", *only_for_rules))]


def _default_jobs(rows: int, device: str) -> int:
    if device_type(device) != "cpu":
        return 1  # each worker would hold its own context, and memory, on the one device
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_JOBS_BY_DEFAULT, 1 + rows // _ROWS_WORTH_A_WORKER)
