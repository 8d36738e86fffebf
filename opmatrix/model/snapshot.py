"""The snapshot file: a catalog, and what was measured on that build."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from opmatrix.model.causes import Cause
from opmatrix.model.records import Catalog, Measurement, Measurements, ProbeSettings, Record, SkipLists, device_type
from opmatrix.model.transforms import TRANSFORMS, transform_named
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import read_json, refuse_newer, write_json
from opmatrix.system.package import DATA, __version__

FORMAT = "opmatrix-snapshot"
SCHEMA = 2
SHIPPED = DATA / "snapshots"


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

    @property
    def columns(self) -> list[str]:
        return columns_of(self.measurements)


def columns_for(transforms: Iterable[str]) -> list[str]:
    """The keys under which these transforms are measured."""
    return list(dict.fromkeys(transform_named(name).column for name in transforms))


def columns_of(measurements: Measurements) -> list[str]:
    """In the usual order, then the expressions."""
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
    header: _Header | Snapshot
    problem = ""
    try:
        try:
            header = msgspec.json.decode(data, type=Snapshot)
        except msgspec.ValidationError as error:
            problem = str(error)
            header = msgspec.json.decode(data, type=_Header)
    except msgspec.ValidationError:
        header = _Header()
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise OpmatrixError(f"{place}: not a snapshot, or a truncated one ({error}). {remedy}") from None
    if header.format != FORMAT:
        raise OpmatrixError(f"{place}: this JSON is not an opmatrix snapshot. {remedy}")
    refuse_newer(header.schema, SCHEMA, place, "snapshot")
    if not isinstance(header, Snapshot):
        raise OpmatrixError(f"{place}: this snapshot is damaged ({problem}). {remedy}")
    return header if header.schema >= SCHEMA else _upgraded(header)


def _upgraded(snapshot: Snapshot) -> Snapshot:
    """Schema 1 has sentences where later ones have codes. This is the only place that reads them."""
    from opmatrix.model.messages import classify

    classified = cache(classify)
    method = "judged by shape and dtype alone"

    def upgrade(measurement: Measurement) -> Measurement:
        failure = measurement.failure
        if failure and failure.cause is Cause.RAISES and failure.reason is None:
            reason, kernel = classified(failure.message)
            measurement = replace(measurement, failure=replace(failure, reason=reason, kernel=kernel or ""))
        if method in measurement.conditions:
            conditions = tuple(condition for condition in measurement.conditions if condition != method)
            measurement = replace(measurement, conditions=conditions, types_only=True)
        return measurement

    measurements = {
        row: {column: upgrade(measurement) for column, measurement in cells.items()}
        for row, cells in snapshot.measurements.items()
    }
    return replace(snapshot, schema=SCHEMA, measurements=measurements)


def laid_over(base: Measurements, top: Measurements) -> Measurements:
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
    fields = ["measurements", "forms"] + ["polyfilled"] * (first.polyfilled is not None)
    merged = {field: _merge_cells([(name, getattr(part, field)) for name, part in parts]) for field in fields}
    one_device = all(part.settings == first.settings for _, part in parts)
    settings = first.settings if one_device else without_device_index(first.settings)
    return replace(first, settings=settings, shards=tuple(shards), **merged)


def without_device_index(settings: ProbeSettings) -> ProbeSettings:
    """Two GPUs of one machine measure the same thing."""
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
