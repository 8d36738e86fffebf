"""Where measurements come from: a shipped release, the cache, or a fresh probe."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from opmatrix.model.declared import DTYPES_BY_PREFERENCE
from opmatrix.model.devices import warn_of_slip
from opmatrix.model.records import Build, Measurements, ProbeSettings, canonical_dtype, device_type
from opmatrix.model.rule import Evidence
from opmatrix.model.snapshot import Snapshot, load_shipped, shipped_releases
from opmatrix.project.settings import Settings
from opmatrix.system.errors import OpmatrixError, suggest_choices

if TYPE_CHECKING:
    from opmatrix.project.workspace import Workspace


class Measured(NamedTuple):
    measurements: Measurements
    origin: str


def probe_settings(settings: Settings, snapshot: Snapshot | None, evidence: Evidence) -> ProbeSettings:
    """What the options ask for. A snapshot supplies the defaults, and must have measured what is asked."""
    base = snapshot.settings if snapshot else ProbeSettings("cpu", "float32")
    wanted = ProbeSettings(
        _device(settings.device) if settings.device else base.device,
        _dtype(settings.dtype) if settings.dtype else base.dtype,
        settings.thorough or base.thorough,
        settings.imports or base.imports,
        settings.opinfos or base.opinfos,
    )
    if snapshot and evidence != "declared":
        for field in wanted.__struct_fields__:
            if getattr(wanted, field) != getattr(base, field):
                raise OpmatrixError(
                    f"the snapshot was measured with {field} {getattr(base, field)!r}, not {getattr(wanted, field)!r}. "
                    "Drop that option, or drop --snapshot to measure the installed torch."
                )
    return wanted


def _device(spelling: str) -> str:
    device = spelling.strip().lower()
    if not re.fullmatch(r"[a-z_][a-z0-9_]*(:[0-9]+)?", device):
        raise OpmatrixError(f"--device {spelling!r} is not a device. Write one such as cpu, cuda, cuda:1 or xpu.")
    warn_of_slip(device_type(device), "--device")
    return device


def _dtype(spelling: str) -> str:
    dtype = canonical_dtype(spelling.strip().lower().removeprefix("torch."))
    if dtype not in DTYPES_BY_PREFERENCE:
        raise OpmatrixError(f"--dtype {spelling!r} is not a dtype.{suggest_choices(dtype, DTYPES_BY_PREFERENCE)}")
    return dtype


def shipped_for(build: Build, settings: ProbeSettings) -> Snapshot | None:
    """The shipped snapshot of that very release and commit, measured with these settings."""
    if build.release not in shipped_releases():
        return None
    snapshot = load_shipped(build.release)
    return snapshot if (snapshot.catalog.build.commit, snapshot.settings) == (build.commit, settings) else None


def measure(workspace: "Workspace", rows: Sequence[str], transforms: Sequence[str]) -> Measured:
    settings = workspace.settings
    shipped = None if settings.no_cache else shipped_for(workspace.catalog.build, workspace.probe_settings)
    known = shipped.measurements if shipped else {}
    wanted = {row: transforms for row in rows if workspace.names.opinfos(row)}
    lacking = {
        row: missing for row in wanted if (missing := [name for name in transforms if name not in known.get(row, ())])
    }
    fresh = probe_here(workspace, lacking) if lacking else {}
    if not shipped:
        return Measured(fresh, "this machine")
    build = shipped.catalog.build
    origin = f"shipped with opmatrix (torch {build.version}, {build.platform})" + (" and this machine" if fresh else "")
    return Measured({row: {**fresh.get(row, {}), **known.get(row, {})} for row in wanted}, origin)


def probe_here(workspace: "Workspace", cells: dict[str, list[str]]) -> Measurements:
    """Measure the transforms of each row on the installed torch, going on from what the cache holds."""
    from opmatrix.probe.run import probe

    settings = workspace.settings
    return probe(
        cells, workspace.probe_settings, workspace.cache, workspace.installation.key, settings.jobs, settings.timeout
    )
