"""Run the shipped failures' scripts on the other shipped releases, and store the outcomes in the snapshots.

    python -m tools.cross_check 2.13.0=/opt/a/bin/python 2.16.0=/opt/b/bin/python ...

A failure that a later release does not show may have been fixed, or the probe may only have missed it there. Likewise,
one that an earlier release does not show may be no regression. Its script settles both questions. So a script runs on
each release whose own measurement does not show the fault again, and on its own release, to prove that it can fail.

Stored outcomes are kept, so after one release was probed again, only what is new runs. A release that is not named
keeps its stored outcomes, and is never taken to fix anything else.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.causes import Cause, Scope
from opmatrix.model.faults import root_of
from opmatrix.model.records import Failure, Measurement, Measurements
from opmatrix.model.snapshot import Snapshot, laid_over, load_shipped, save_snapshot, shipped_path, shipped_releases
from opmatrix.system.package import PACKAGE

_RUNNER = Path(__file__).with_name("run_scripts.py")
_FIELDS = ("measurements", "forms", "patterns", "polyfilled")
_MUST_PASS = "import torch\ntorch.func.vmap(torch.func.grad(torch.sin))(torch.ones(2))\n"
Outcomes = dict[tuple[str, str], bool]
"""Whether a script passes, by the release and the script."""
Run = Callable[[str, Sequence[str]], Sequence[bool | None]]
"""Runs scripts on a release, and says of each whether it passed. None means that it did not finish."""


class Place(Struct, frozen=True):
    """Where a snapshot keeps a measurement."""

    field: str
    row: str
    column: str


class CrossCheck:
    def __init__(self, snapshots: Mapping[str, Snapshot]) -> None:
        """`snapshots` holds each release's, oldest first."""
        self._snapshots = snapshots
        self._seen: dict[tuple[str, str], Measurements] = {}
        for release, snapshot in snapshots.items():
            plain = snapshot.measurements | snapshot.forms | snapshot.patterns
            self._seen |= {(release, field): plain for field in _FIELDS}
            self._seen[release, "polyfilled"] = laid_over(plain, snapshot.polyfilled or {})
        self.outcomes: Outcomes = {
            (release, failure.repro): release in failure.passes_on
            for _, _, failure in self._failures()
            for release in (*failure.passes_on, *failure.fails_on)
        }

    def _failures(self) -> Iterator[tuple[str, Place, Failure]]:
        for release, snapshot in self._snapshots.items():
            for field in _FIELDS:
                for row, cells in (getattr(snapshot, field) or {}).items():
                    for column, measurement in cells.items():
                        yield from ((release, Place(field, row, column), failure) for failure in measurement.failures)

    def _failures_in(self, release: str, place: Place) -> list[Failure]:
        """What a release has measured in the same cell, or in the whole row if it lacks that column."""
        cells = self._seen[release, place.field].get(place.row, {})
        measurements = [cells[place.column]] if place.column in cells else cells.values()
        return [failure for measurement in measurements for failure in measurement.failures]

    def _releases_to_try(self, home: str, place: Place, failure: Failure) -> list[str]:
        def shows_again(release: str) -> bool:
            return any(
                seen.repro == failure.repro or (root_of(seen), seen.trigger) == (root_of(failure), failure.trigger)
                for seen in self._failures_in(release, place)
            )

        others = [release for release in self._snapshots if not shows_again(release)] if failure.repro else []
        return [release for release in self._snapshots if release == home or release in others] if others else []

    def missing(self, release: str) -> list[str]:
        """The scripts that still have to run on a release."""
        wanted = {found[2].repro for found in self._failures() if release in self._releases_to_try(*found)}
        return sorted(script for script in wanted if (release, script) not in self.outcomes)

    def run(self, release: str, run: Run) -> None:
        """Run what is missing on a release, after two scripts whose outcomes are known."""
        if not (scripts := self.missing(release)):
            return
        # A fallback's script waits for a warning. If this release no longer gave that, every such script would pass.
        own = (failure for home, _, failure in self._failures() if home == release and failure.repro)
        fallback = next((failure.repro for failure in own if failure.cause is Cause.FALLBACK), "assert False")
        works, falls_back, *passed = run(release, [_MUST_PASS, fallback, *scripts])
        if not works:
            sys.exit(f"On torch {release}, even vmap(grad(sin)) fails. Nothing was written.")
        if falls_back is not False:
            sys.exit(f"On torch {release}, the script of its own fallback does not fail:\n\n{fallback}")
        self.outcomes |= {(release, script): ok for script, ok in zip(scripts, passed, strict=True) if ok is not None}

    def annotated(self, home: str) -> Snapshot:
        """A release's snapshot, with the outcomes in its failures."""

        def annotate(place: Place, cell: Measurement) -> Measurement:
            failure = cell.failure and self._annotated_failure(home, place, cell.failure)
            issues = tuple(self._annotated_failure(home, place, issue) for issue in cell.issues)
            return replace(cell, failure=failure, issues=issues)

        snapshot = self._snapshots[home]
        changed = {
            field: {
                row: {column: annotate(Place(field, row, column), cell) for column, cell in cells.items()}
                for row, cells in measurements.items()
            }
            for field in _FIELDS
            if (measurements := getattr(snapshot, field))
        }
        return replace(snapshot, **changed)

    def _annotated_failure(self, home: str, place: Place, failure: Failure) -> Failure:
        tried = {name: self.outcomes.get((name, failure.repro)) for name in self._releases_to_try(home, place, failure)}
        if tried.get(home):  # A script that passes on its own release proves nothing by passing on another.
            return replace(failure, fixed_in="", passes_on=(home,), fails_on=())
        fixed_in = ""
        for release in reversed(list(self._snapshots)):
            if not tried.get(release) or any(_still_fails(failure, seen) for seen in self._failures_in(release, place)):
                break
            fixed_in = release
        passes_on = tuple(release for release, passed in tried.items() if passed)
        fails_on = tuple(release for release, passed in tried.items() if passed is False)
        return replace(failure, fixed_in=fixed_in, passes_on=passes_on, fails_on=fails_on)


def _still_fails(failure: Failure, later: Failure) -> bool:
    """Whether a later failure of the same cell would make "fixed in" mislead, although the script passes.

    A Hessian's script may show only that its forward step is missing, and the next step may be missing too. But a call
    that failed is mended even if it is now slow, and a usual call is mended even if a corner still fails.
    """
    only_slow = later.cause is Cause.FALLBACK and failure.cause is not Cause.FALLBACK
    only_a_corner = later.scope is Scope.CORNER and failure.scope in (Scope.ALWAYS, Scope.COMMON)
    return later.trigger == failure.trigger and not (only_slow or only_a_corner)


def run_with(python: str, release: str, scripts: Sequence[str]) -> list[bool | None]:
    """Run scripts with the Python of a release."""
    print(f"torch {release}: running {len(scripts)} scripts", file=sys.stderr)
    environment = {**os.environ, "PYTHONPATH": str(PACKAGE.parent)}  # The scripts of the polyfill import opmatrix.
    try:
        ran = subprocess.run(
            [python, _RUNNER], input=json.dumps(scripts), stdout=subprocess.PIPE, text=True, env=environment, check=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{python} could not run the scripts ({error}). Nothing was written.")
    version, *outcomes = ran.stdout.split()
    if version.partition("+")[0] != release:
        sys.exit(f"{python} has torch {version}, not {release}. Nothing was written.")
    return [{"passed": True, "failed": False}.get(outcome) for outcome in outcomes]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m tools.cross_check", description=__doc__.partition("\n")[0])
    parser.add_argument("pythons", nargs="+", metavar="RELEASE=PYTHON", help="a shipped release, and a Python with it")
    parser.add_argument("--again", action="store_true", help="forget the stored outcomes on the named releases")
    options = parser.parse_args(arguments)
    pythons = dict(pair.partition("=")[::2] for pair in options.pythons)
    snapshots = {release: load_shipped(release) for release in shipped_releases()}
    if wrong := [release for release, python in pythons.items() if release not in snapshots or not python]:
        parser.error(f"{wrong[0]}: write RELEASE=PYTHON, with one of {', '.join(snapshots)}")
    check = CrossCheck(snapshots)
    if options.again:
        check.outcomes = {key: passed for key, passed in check.outcomes.items() if key[0] not in pythons}

    def run(release: str, scripts: Sequence[str]) -> list[bool | None]:
        return run_with(pythons[release], release, scripts)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(partial(check.run, run=run), pythons))
    for release, stored in snapshots.items():
        if (snapshot := check.annotated(release)) != stored:
            save_snapshot(snapshot, shipped_path(release))
        print(f"torch {release}: {_describe(release, snapshot)}, {len(check.missing(release))} with no outcome on it")


def _describe(release: str, snapshot: Snapshot) -> str:
    failures = [found for cells in snapshot.measurements.values() for cell in cells.values() for found in cell.failures]
    fixed = {failure.repro for failure in failures if failure.fixed_in}
    vacuous = {failure.repro for failure in failures if release in failure.passes_on}
    return f"{len(fixed)} scripts are fixed later, {len(vacuous)} do not fail on it as they should"


if __name__ == "__main__":
    main()
