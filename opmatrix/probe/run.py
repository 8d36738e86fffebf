"""Probing the cells that the cache lacks. This side of the probe never imports torch."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing

from opmatrix.model.causes import Reason
from opmatrix.model.records import Measurements, ProbeSettings
from opmatrix.probe.journal import Journal
from opmatrix.probe.protocol import Task
from opmatrix.system.cache import Cache, source_stamps
from opmatrix.system.terminal import progress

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
    key = (installation, settings, edges, _deciding_files(settings))
    # A time-out holds for that limit only.
    journal, timeouts = Journal(cache.path("probe", key)), Journal(cache.path("timeouts", (key, timeout)))
    known = timeouts.read()
    for row, measured in journal.read().items():
        known.setdefault(row, {}).update(measured)
    tasks = [
        Task(row, lacking, edges)
        for row in cells
        if (lacking := [name for name in cells[row] if name not in known.get(row, ())])
    ]
    if tasks:
        from opmatrix.probe.pool import Pool

        pool = Pool(settings, jobs or _default_jobs(len(tasks)), timeout)
        with progress("Probing operators", len(tasks)) as advance, closing(pool.run(tasks)) as results:
            for row, measured in results:
                lasting = {name: cell for name, cell in measured.items() if cell.reason is not Reason.OUT_OF_MEMORY}
                journal.add(row, {name: cell for name, cell in lasting.items() if not cell.timed_out})
                if hung := {name: cell for name, cell in measured.items() if cell.timed_out}:
                    timeouts.add(row, hung)
                known.setdefault(row, {}).update(measured)
                advance()
    return {row: {name: known[row][name] for name in transforms} for row, transforms in cells.items()}


def _deciding_files(settings: ProbeSettings) -> list[tuple[str, int, int]]:
    stamps = source_stamps("probe", "engine", "catalog", "internals", "model", "data", "polyfills")
    only_for_rules = () if settings.polyfill else ("polyfills/", "model/polyfills.py", "internals/dispatch.py")
    return [stamp for stamp in stamps if not stamp[0].startswith(("data/snapshots/", "data/schemas/", *only_for_rules))]


def _default_jobs(rows: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_JOBS_BY_DEFAULT, 1 + rows // _ROWS_WORTH_A_WORKER)
