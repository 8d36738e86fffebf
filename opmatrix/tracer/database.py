"""The usage database: a SQLite file that any number of processes append to."""

import json
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from opmatrix.system.errors import OpmatrixError, did_you_mean
from opmatrix.system.files import readable, real_path
from opmatrix.tracer.connection import DatabaseLocked, format_version, reading, writing
from opmatrix.tracer.connection import is_database as is_database
from opmatrix.tracer.profiles import Profile, merge_into

_SECONDS_TO_WAIT_AT_THE_START = 0.5
_FIRST_VERSION_WITH_FORMS = 2

Level = Literal["api", "aten"]
Phase = Literal["forward", "backward"]

_PROFILE_COLUMNS = "seen_tensor, seen_none, dtype, device, sizes, requires_grad"


class Callee(NamedTuple):
    """A function in one of the two passes."""

    level: Level
    func: str
    phase: Phase


class Destination(NamedTuple):
    """A database, and what holds for all that one trace adds to it."""

    path: Path
    torch: str
    level: str
    overridable: tuple[str, ...] = ()


class Example(NamedTuple):
    """A form, with the smallest of its calls."""

    func: str
    signature: str
    key: str
    size: int


class Batch(NamedTuple):
    """What one label gathered since it was last saved."""

    label: str
    file: str
    counts: dict[tuple[Callee, str], int]
    """By callee, and by the function within which it was called."""
    profiles: dict[tuple[Callee, str], Profile]
    """By callee and argument."""
    notes: set[str]
    forms: dict[Example, int]


class Calls(Struct, frozen=True, array_like=True, gc=False):
    label: str
    level: Level
    func: str
    phase: Phase
    within: str
    count: Annotated[int, Meta(ge=0)]


class FormCalls(Struct, frozen=True, array_like=True, gc=False):
    label: str
    func: str
    signature: str
    example: str
    size: int
    count: Annotated[int, Meta(ge=0)]


class TraceRun(Struct, frozen=True, array_like=True, gc=False):
    label: str
    torch: str
    level: str


class Usage(Struct, frozen=True):
    """The content of databases. Labels of the same name are one label, whichever file recorded them."""

    calls: list[Calls]
    runs: list[TraceRun]
    profiles: dict[tuple[Callee, str], Profile]
    notes: dict[str, set[str]]
    """What was not seen, and under which labels."""
    overridable: set[str]
    forms: list[FormCalls]

    @property
    def labels(self) -> list[str]:
        return sorted({run.label for run in self.runs})


def prepare(path: Path) -> None:
    """Create the database, or check that it can be added to. One that is locked is checked by the first save."""
    with suppress(DatabaseLocked), writing(path, _SECONDS_TO_WAIT_AT_THE_START):
        pass


def append(destination: Destination, batches: Iterable[Batch], seconds: float) -> None:
    """Add all of the batches, or none. It waits that long for a lock."""
    path, torch_version, level, overridable = destination
    with writing(path, seconds) as connection:
        if not connection.execute("SELECT 1 FROM overridable WHERE torch = ?", (torch_version,)).fetchone():
            rows = ((torch_version, name) for name in overridable)
            connection.executemany("INSERT OR IGNORE INTO overridable VALUES (?, ?)", rows)
        func_ids: dict[tuple[str, str], int] = {}

        def func_id(callee: Callee) -> int:
            if callee[:2] not in func_ids:
                func_ids[callee[:2]] = _intern(connection, "funcs", "level", "func", callee[:2])
            return func_ids[callee[:2]]

        for batch in batches:
            label_id = _intern(connection, "labels", "file", "label", (readable(batch.file), readable(batch.label)))
            connection.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, ?)", (label_id, torch_version, level))
            connection.executemany(
                "INSERT INTO calls VALUES (?, ?, ?, ?, ?) "
                "ON CONFLICT (label_id, func_id, phase, within) DO UPDATE SET count = count + excluded.count",
                [(label_id, func_id(callee), callee.phase, within, n) for (callee, within), n in batch.counts.items()],
            )
            for (callee, argument), profile in batch.profiles.items():
                _merge_profile(connection, (label_id, func_id(callee), callee.phase, argument), profile)
            for example, count in batch.forms.items():
                _add_form(connection, label_id, func_id(Callee("api", example.func, "forward")), example, count)
            notes = [(label_id, readable(note)) for note in batch.notes]
            connection.executemany("INSERT OR IGNORE INTO notes VALUES (?, ?)", notes)


def read_usage(
    paths: Sequence[Path], *, labels: Sequence[str] = (), profiles: bool = False, forms: bool = False
) -> Usage:
    """Read the labels that match any of the names or globs in `labels`, or all of them."""
    usage = Usage([], [], {}, {}, set(), [])
    labels = [readable(label) for label in labels]
    wanted = " WHERE wanted(label)" if labels else ""
    for path in {real_path(path): path for path in paths}.values():
        with reading(path) as connection:
            connection.create_function(
                "wanted", 1, cache(lambda known: any(_matches(known, label) for label in labels))
            )

            def select(columns: str, tables: str) -> list[Any]:
                return connection.execute(f"SELECT {columns} FROM {tables}{wanted}").fetchall()

            runs = msgspec.convert(select("label, torch, level", "runs JOIN labels USING (label_id)"), list[TraceRun])
            usage.runs.extend(runs)
            usage.calls.extend(msgspec.convert(select(", ".join(Calls.__struct_fields__), "counts_view"), list[Calls]))
            for label, note in select("label, note", "notes JOIN labels USING (label_id)"):
                usage.notes.setdefault(str(note), set()).add(str(label))
            for version in {run.torch for run in runs}:
                names = connection.execute("SELECT func FROM overridable WHERE torch = ?", (version,))
                usage.overridable.update(str(name) for (name,) in names)
            if forms and format_version(connection) >= _FIRST_VERSION_WITH_FORMS:
                rows = select(", ".join(FormCalls.__struct_fields__), "forms_view")
                usage.forms.extend(msgspec.convert(rows, list[FormCalls]))
            if profiles:
                tables = "profiles JOIN labels USING (label_id) JOIN funcs USING (func_id)"
                for row in select(f"level, func, phase, argument, {_PROFILE_COLUMNS}", tables):
                    merge_into(usage.profiles, (Callee(*row[:3]), str(row[3])), _profile(row[4:]))
    for label in labels:
        if not any(_matches(known, label) for known in usage.labels):
            hint = did_you_mean(label, read_usage(paths).labels) or " `opmatrix usage` lists the labels."
            raise OpmatrixError(f"no label in {', '.join(map(str, paths))} matches {label!r}.{hint}")
    return usage


def _matches(label: str, pattern: str) -> bool:
    return label == pattern or fnmatchcase(label, pattern)  # a test's id may hold brackets


def _intern(connection: sqlite3.Connection, table: str, first: str, second: str, values: tuple[str, str]) -> int:
    connection.execute(f"INSERT OR IGNORE INTO {table} ({first}, {second}) VALUES (?, ?)", values)
    (row_id,) = connection.execute(f"SELECT rowid FROM {table} WHERE {first} = ? AND {second} = ?", values).fetchone()
    return int(row_id)


def _profile(row: tuple[Any, ...]) -> Profile:
    fields = dict(zip(Profile.__struct_fields__, row, strict=True))
    fields["sizes"] = fields["sizes"] and msgspec.json.decode(str(fields["sizes"]))
    return msgspec.convert(fields, Profile, strict=False)


def _merge_profile(connection: sqlite3.Connection, key: tuple[int, int, str, str], profile: Profile) -> None:
    where = "label_id = ? AND func_id = ? AND phase = ? AND argument = ?"
    if stored := connection.execute(f"SELECT {_PROFILE_COLUMNS} FROM profiles WHERE {where}", key).fetchone():
        profile = profile.merge(_profile(stored))
    sizes = None if profile.sizes is None else json.dumps(profile.sizes)
    row = (*key, profile.seen_tensor, profile.seen_none, profile.dtype, profile.device, sizes, profile.requires_grad)
    connection.execute("INSERT OR REPLACE INTO profiles VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


def _add_form(connection: sqlite3.Connection, label_id: int, func_id: int, example: Example, count: int) -> None:
    connection.execute(
        "INSERT INTO forms VALUES (NULL, ?, ?, ?, ?) ON CONFLICT (signature) "
        "DO UPDATE SET example = excluded.example, size = excluded.size WHERE excluded.size < size",
        (func_id, example.signature, example.key, example.size),
    )
    connection.execute(
        "INSERT INTO form_calls SELECT ?, form_id, ? FROM forms WHERE signature = ? "
        "ON CONFLICT (label_id, form_id) DO UPDATE SET count = count + excluded.count",
        (label_id, count, example.signature),
    )
