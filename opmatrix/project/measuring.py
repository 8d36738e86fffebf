"""Where measurements come from: a shipped release, the cache, or a fresh probe."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.causes import Reason
from opmatrix.model.declared import DTYPES_BY_PREFERENCE
from opmatrix.model.patterns import code_patterns
from opmatrix.model.records import (
    Build,
    Measurement,
    Measurements,
    ProbeSettings,
    canonical_dtype,
    device_type,
    warn_about_device_typo,
)
from opmatrix.model.rule import Evidence
from opmatrix.model.snapshot import Snapshot, laid_over, load_shipped, shipped_releases, without_device_index
from opmatrix.model.transforms import Step, transform_named
from opmatrix.project.settings import Settings
from opmatrix.system.cache import Cache
from opmatrix.system.errors import OpmatrixError, suggest_choices
from opmatrix.system.package import __version__


class Measured(Struct, frozen=True):
    """The measurements that a matrix rests on."""

    measurements: Measurements = {}
    """Of operators and code patterns. Under `--polyfill`, `polyfilled` is laid over them."""
    polyfilled: Measurements = {}
    origin: str = ""
    opmatrix: str = __version__
    """The version of opmatrix that made them."""
    forms: Measurements = {}
    shipped: bool = False


def probe_settings(settings: Settings, snapshot: Snapshot | None, evidence: Evidence) -> ProbeSettings:
    """What the options ask for. A snapshot supplies the defaults, and must have measured what is asked."""
    base = snapshot.settings if snapshot else ProbeSettings("cpu", "float32")
    wanted = ProbeSettings(
        _device(settings.device) if settings.device else base.device,
        _dtype(settings.dtype) if settings.dtype else base.dtype,
        settings.thorough or base.thorough,
        settings.imports or base.imports,
        settings.opinfos or base.opinfos,
        settings.compile_backend or base.compile_backend,
        settings.polyfill,
    )
    if snapshot and evidence != "declared" and (mismatch := _mismatch(snapshot, wanted)):
        raise OpmatrixError(
            f"the snapshot was measured {mismatch}. "
            "Drop that option, or drop --snapshot to measure the installed torch."
        )
    return wanted


def _mismatch(snapshot: Snapshot, wanted: ProbeSettings) -> str:
    """How the snapshot was measured differently from these settings, or an empty string."""
    held, wanted = without_device_index(snapshot.settings), without_device_index(wanted)
    for field in wanted.__struct_fields__:
        if getattr(wanted, field) == getattr(held, field) or field == "polyfill":
            continue
        if field != "compile_backend" or any(map(_compiles, snapshot.columns)):
            return f"with {field} {getattr(held, field)!r}, not {getattr(wanted, field)!r}"
    return "without --polyfill" if wanted.polyfill and snapshot.polyfilled is None else ""


def _compiles(column: str) -> bool:
    return Step.COMPILE in transform_named(column).steps


def _device(spelling: str) -> str:
    device = spelling.strip().lower()
    if not re.fullmatch(r"[a-z_][a-z0-9_]*(:[0-9]+)?", device):
        raise OpmatrixError(f"--device {spelling!r} is not a device. Write one such as cpu, cuda, cuda:1 or xpu.")
    warn_about_device_typo(device_type(device), "--device")
    return device


def _dtype(spelling: str) -> str:
    dtype = canonical_dtype(spelling.strip().lower().removeprefix("torch."))
    if dtype not in DTYPES_BY_PREFERENCE:
        raise OpmatrixError(f"--dtype {spelling!r} is not a dtype.{suggest_choices(dtype, DTYPES_BY_PREFERENCE)}")
    return dtype


def shipped_for(build: Build, settings: ProbeSettings) -> Snapshot | None:
    """The shipped snapshot of that very release and commit, measured with these settings.

    Its compiled columns serve unless the settings name another backend. Each of their cells says which one it had.
    """
    if build.release not in shipped_releases():
        return None
    snapshot = load_shipped(build.release)
    backend = snapshot.settings.compile_backend
    if settings.compile_backend not in ("", backend):
        measurements, polyfilled = map(_without_compile, (snapshot.measurements, snapshot.polyfilled or {}))
        snapshot = replace(snapshot, measurements=measurements, polyfilled=polyfilled)
    settings = replace(settings, compile_backend=backend)
    return snapshot if snapshot.catalog.build.commit == build.commit and not _mismatch(snapshot, settings) else None


def _without_compile(measurements: Measurements) -> Measurements:
    return {row: {name: cells[name] for name in cells if not _compiles(name)} for row, cells in measurements.items()}


def from_snapshot(snapshot: Snapshot, origin: str, polyfill: bool) -> Measured:
    polyfilled = snapshot.polyfilled or {}
    measurements, forms = (
        {key: cells | polyfilled.get(key, {}) for key, cells in plain.items()} if polyfill else plain
        for plain in (snapshot.measurements | snapshot.patterns, snapshot.forms)
    )
    return Measured(measurements, polyfilled, origin, snapshot.opmatrix, forms)


class Prober(Struct, frozen=True):
    """Measures on the installed torch, going on from what the cache holds."""

    settings: Settings
    probe_settings: ProbeSettings
    cache: Cache
    installation: str
    out_of_memory: set[str]
    """The rows and forms whose last run ran out of memory. Nothing that rests on such a run may be kept."""

    def run(self, cells: Mapping[str, Sequence[str]], *, edges: bool = False) -> Measurements:
        """Measure the given columns of each row or form."""
        from opmatrix.probe.run import probe

        jobs, timeout = self.settings.jobs, self.settings.timeout
        found = probe(cells, self.probe_settings, self.cache, self.installation, jobs, timeout, edges=edges)
        self.out_of_memory.difference_update(found)
        self.out_of_memory.update(
            row for row, measured in found.items() for cell in measured.values() if cell.reason is Reason.OUT_OF_MEMORY
        )
        return found

    def complete(self, known: Measured | None, rows: Sequence[str], columns: Sequence[str]) -> Measured:
        """Add to what is `known` the cells that it lacks."""
        base, edges = known or Measured(), self.settings.edges

        def lacks(row: str, column: str) -> bool:
            measurement = base.measurements.get(row, {}).get(column)
            return measurement is None or (edges and not measurement.edges and row not in code_patterns())

        lacking = {row: missing for row in rows if (missing := [column for column in columns if lacks(row, column)])}
        if known and not lacking:
            return known
        fresh = self.run(lacking, edges=edges) if lacking else {}
        return replace(
            base,
            measurements=laid_over(base.measurements, fresh),
            polyfilled=laid_over(base.polyfilled, with_rules(fresh)),
            origin=f"{known.origin} and this machine" if known else "this machine",
        )

    def run_with_rules(self, measurements: Measurements, forms: Measurements, patterns: Measurements) -> Measurements:
        """Measure again with the polyfill on, and return the cells in which a rule ran.

        Probing everything twice would double the cost, so a quick pass first finds the operators that a rule reaches.
        """
        from opmatrix.probe.protocol import RULES_REACHED

        reached = with_rules(self.run({key: [RULES_REACHED] for key in (*measurements, *forms)}))
        found: Measurements = {}
        for plain, edges in ((measurements, self.settings.edges), (forms, False)):
            # A rule may act only at the input or the choice of batched arguments that fails, which that pass lacks.
            touched = {
                key: [name for name, cell in cells.items() if key in reached or cell.failure or cell.has_wrong_result]
                for key, cells in plain.items()
            }
            found |= with_rules(self.run({key: names for key, names in touched.items() if names}, edges=edges))
        return found | with_rules(self.run({name: list(cells) for name, cells in patterns.items()}))


def with_rules(measurements: Measurements) -> Measurements:
    """The cells in which a polyfill rule ran."""
    kept = {row: {name: cell for name, cell in cells.items() if cell.rules} for row, cells in measurements.items()}
    return {row: cells for row, cells in kept.items() if cells}


def without_scripts(measured: Measured, rows: Sequence[str]) -> Measured:
    """The measurements of these rows alone, without their reproduction scripts."""

    def stripped(measurement: Measurement) -> Measurement:
        failure, issues = measurement.failure, tuple(replace(issue, repro="") for issue in measurement.issues)
        return replace(measurement, failure=failure and replace(failure, repro=""), issues=issues)

    measurements, polyfilled = (
        {row: {column: stripped(cell) for column, cell in found[row].items()} for row in rows if row in found}
        for found in (measured.measurements, measured.polyfilled)
    )
    return replace(measured, measurements=measurements, polyfilled=polyfilled)
