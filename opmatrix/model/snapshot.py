"""The snapshot file: a catalog, and what was measured on that build."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from opmatrix.model.causes import Cause, Severity
from opmatrix.model.records import (
    Catalog,
    Failure,
    Measurement,
    Measurements,
    ProbeSettings,
    Record,
    SkipLists,
    device_type,
    kernel_root,
)
from opmatrix.model.transforms import TRANSFORMS, transform_named
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import read_json, refuse_newer, write_json
from opmatrix.system.package import DATA, __version__

FORMAT = "opmatrix-snapshot"
SCHEMA = 2
SHIPPED = DATA / "snapshots"
_TYPES_ONLY = "judged by shape and dtype alone"


class Snapshot(Record, frozen=True):
    format: str
    schema: int
    opmatrix: str
    catalog: Catalog
    settings: ProbeSettings
    measurements: Measurements
    skip_lists: SkipLists | None = None
    shards: tuple[tuple[int, int], ...] = ()
    """The parts K of N that it holds; empty for a whole run."""
    polyfilled: Measurements | None = None
    """The cells in which a polyfill rule ran, measured with the rules on. None when that was not measured."""
    forms: Measurements = {}  # noqa: RUF012 (msgspec copies it)
    """The measurements of call forms, by a form's key."""
    patterns: Measurements = {}  # noqa: RUF012
    """The measurements of code patterns, by name. Like the forms, they have their polyfilled cells in `polyfilled`."""

    @property
    def columns(self) -> list[str]:
        return columns_of(self.measurements)


def columns_for(transforms: Iterable[str]) -> list[str]:
    """The keys under which these transforms are measured."""
    return list(dict.fromkeys(transform_named(name).column for name in transforms))


def columns_of(measurements: Measurements) -> list[str]:
    """The columns that hold a measurement: the named ones in their usual order, and then the expressions."""
    held = {column for cells in measurements.values() for column in cells}
    return [column for column in TRANSFORMS if column in held] + sorted(held - TRANSFORMS.keys())


class _Header(msgspec.Struct):
    format: Any = None
    schema: Any = None


def new_snapshot(catalog: Catalog, settings: ProbeSettings, measurements: Measurements, **rest: Any) -> Snapshot:
    return Snapshot(FORMAT, SCHEMA, __version__, catalog, settings, measurements, **rest)


def encode_snapshot(snapshot: Snapshot) -> bytes:
    return msgspec.json.encode(snapshot, order="deterministic") + b"\n"


def save_snapshot(snapshot: Snapshot, path: Path) -> None:
    """Write JSON, compressed when the name ends in `.gz`."""
    write_json(path, encode_snapshot(snapshot))


def decode_snapshot(data: bytes, place: str) -> Snapshot:
    remedy = "Write one with `opmatrix probe -o FILE`."
    snapshot: Snapshot | _Header
    problem = ""
    try:
        try:
            snapshot = msgspec.json.decode(data, type=Snapshot)
        except msgspec.ValidationError as error:  # The header tells a foreign or a newer file from a damaged one.
            problem = str(error)
            snapshot = msgspec.json.decode(data, type=_Header)
    except msgspec.ValidationError:
        snapshot = _Header()
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise OpmatrixError(f"{place}: not a snapshot, or a truncated one ({error}). {remedy}") from None
    if snapshot.format != FORMAT:
        raise OpmatrixError(f"{place}: this JSON is not an opmatrix snapshot. {remedy}")
    refuse_newer(snapshot.schema, SCHEMA, place, "snapshot")
    if not isinstance(snapshot, Snapshot):
        raise OpmatrixError(f"{place}: this snapshot is damaged ({problem}). {remedy}")
    return replace(
        snapshot,
        schema=SCHEMA,
        measurements=upgraded(snapshot.measurements),
        polyfilled=snapshot.polyfilled and upgraded(snapshot.polyfilled),
        forms=upgraded(snapshot.forms),
        patterns=upgraded(snapshot.patterns),
    )


def upgraded(measurements: Measurements) -> Measurements:
    """Fill in the codes that earlier releases did not store, so that the rules need to know only one version.

    This is the only place that takes a fact from stored text: 0.1 has sentences in place of all its codes, and 0.2 has
    no severity.
    """
    return {
        row: {
            column: _upgraded_measurement(row, measurement)
            if measurement.failure or measurement.issues or measurement.conditions
            else measurement
            for column, measurement in cells.items()
        }
        for row, cells in measurements.items()
    }


def _upgraded_measurement(row: str, measurement: Measurement) -> Measurement:
    failure = measurement.failure
    if failure and failure.cause is Cause.FALLBACK and not failure.kernel and measurement.kernels:
        failure = replace(failure, reason=Cause.FALLBACK, kernel=measurement.kernels[0])
    return replace(
        measurement,
        failure=failure and _upgraded_failure(row, failure),
        issues=tuple(_upgraded_failure(row, issue) for issue in measurement.issues),
        conditions=tuple(condition for condition in measurement.conditions if condition != _TYPES_ONLY),
        types_only=measurement.types_only or _TYPES_ONLY in measurement.conditions,
    )


def _upgraded_failure(row: str, failure: Failure) -> Failure:
    if failure.cause is Cause.WRONG_RESULT and failure.severity is None:
        failure = replace(failure, severity=Severity.DTYPE if failure.expected.startswith("torch.") else Severity.VALUE)
    if failure.root:
        return failure
    if failure.cause is Cause.RAISES and failure.reason is None:
        from opmatrix.model.messages import classify

        reason, kernel = classify(failure.message)
        failure = replace(failure, reason=reason, kernel=kernel or "")
    # Tracking issues know a wrong result and a known issue by these very words.
    if failure.trigger or failure.cause in (Cause.WRONG_RESULT, Cause.CRASH):
        return replace(failure, root=f"{row} {failure.trigger}".strip())
    if failure.kernel:
        return replace(failure, root=kernel_root(failure.reason or failure.cause, failure.kernel))
    return replace(failure, root=f"{row}, {failure.message}")


def laid_over(base: Measurements, top: Measurements) -> Measurements:
    """All the cells of both, with those of `top` winning."""
    return base | {row: base.get(row, {}) | cells for row, cells in top.items()}


def shipped_releases() -> list[str]:
    """The torch releases whose measurements ship with opmatrix, oldest first."""
    releases = [path.name.removesuffix(".json.gz") for path in SHIPPED.glob("*.json.gz")]
    return sorted(releases, key=lambda release: [int(part) for part in release.split(".")])


def shipped_path(release: str) -> Path:
    return SHIPPED / f"{release}.json.gz"


def locate_snapshot(source: str) -> Path:
    """Find a file, or the shipped snapshot of a release."""
    if Path(source).exists():
        return Path(source)
    release = source.removeprefix("v").partition("+")[0]
    if release in shipped_releases():
        return shipped_path(release)
    raise OpmatrixError(
        f"{source}: neither a file nor a shipped torch release ({', '.join(shipped_releases())}). "
        "Write a snapshot with `opmatrix probe -o FILE`."
    )


def load_snapshot(source: str) -> Snapshot:
    return decode_snapshot(read_json(locate_snapshot(source), "snapshot"), source)


def merge_snapshots(parts: Sequence[tuple[str, Snapshot]]) -> Snapshot:
    """Join the named parts of one run, and refuse parts that do not belong together."""
    first_name, first = parts[0]
    if len(parts) == 1:
        return first
    for name, part in parts:
        if difference := _difference(first, part):
            raise OpmatrixError(f"{first_name} and {name} do not belong together: {difference}. Try `opmatrix diff`.")
    shards = sorted({shard for _, part in parts for shard in part.shards})
    if len({total for _, total in shards}) > 1:
        listed = ", ".join(f"{index}/{total}" for index, total in shards)
        raise OpmatrixError(f"the shards {listed} come from different splits. Give the parts of one run.")
    fields = ["measurements", "forms", "patterns", *([] if first.polyfilled is None else ["polyfilled"])]
    merged = {field: _merge_cells([(name, getattr(part, field)) for name, part in parts]) for field in fields}
    one_device = all(part.settings == first.settings for _, part in parts)
    settings = first.settings if one_device else without_device_index(first.settings)
    return replace(first, settings=settings, shards=tuple(shards), **merged)


def without_device_index(settings: ProbeSettings) -> ProbeSettings:
    """The settings with `cuda` for `cuda:1`, since two GPUs of one machine give the same results."""
    return replace(settings, device=device_type(settings.device))


def _merge_cells(parts: Sequence[tuple[str, Measurements]]) -> Measurements:
    merged: Measurements = {}
    for name, measurements in parts:
        for row, cells in measurements.items():
            known = merged.setdefault(row, {})
            for column, measurement in cells.items():
                if known.setdefault(column, measurement) != measurement:
                    raise OpmatrixError(
                        f"{name} and an earlier part disagree about {row} under {column}, "
                        "so they are not parts of one run. Try `opmatrix diff`."
                    )
    return merged


def _difference(first: Snapshot, second: Snapshot) -> str:
    settings = without_device_index(first.settings), without_device_index(second.settings)
    for one, other in ((first.catalog.build, second.catalog.build), settings):
        for field in one.__struct_fields__:
            if getattr(one, field) != getattr(other, field):
                return f"{field} is {getattr(one, field)!r} in one and {getattr(other, field)!r} in the other"
    if first.opmatrix != second.opmatrix:
        return f"they were written by opmatrix {first.opmatrix} and {second.opmatrix}"
    if (first.polyfilled is None) != (second.polyfilled is None):
        return "only one was made with --polyfill"
    return "they were made with different test files" if first.skip_lists != second.skip_lists else ""


def missing_shards(snapshot: Snapshot) -> list[str]:
    total = snapshot.shards[0][1] if snapshot.shards else 0
    return [f"{index}/{total}" for index in range(1, total + 1) if (index, total) not in snapshot.shards]


def load_shipped(release: str) -> Snapshot:
    return load_snapshot(str(shipped_path(release)))
