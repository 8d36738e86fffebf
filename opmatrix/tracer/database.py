"""The usage database: a SQLite file that any number of processes append to. docs/usage.md describes its tables."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from opmatrix.system.errors import OpmatrixError, did_you_mean
from opmatrix.system.files import readable
from opmatrix.tracer.profiles import Profile, merge_into

FORMAT_VERSION = 1
SQLITE_MARK = b"SQLite format 3\0"
_APPLICATION_ID = int.from_bytes(b"opmx", "big")
_SECONDS_TO_WAIT_FOR_A_LOCK = 120
_REMEDY = "Write one with `opmatrix trace -o FILE script.py`."

Level = Literal["api", "aten"]
Phase = Literal["forward", "backward"]

_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE labels (label_id INTEGER PRIMARY KEY, file TEXT NOT NULL, label TEXT NOT NULL, UNIQUE (file, label));
CREATE TABLE funcs (func_id INTEGER PRIMARY KEY, level TEXT NOT NULL, func TEXT NOT NULL, UNIQUE (level, func));
CREATE TABLE runs (
    label_id INTEGER REFERENCES labels, torch TEXT, level TEXT, PRIMARY KEY (label_id, torch, level)
) WITHOUT ROWID;
CREATE TABLE calls (
    label_id INTEGER REFERENCES labels, func_id INTEGER REFERENCES funcs, phase TEXT, within TEXT,
    count INTEGER NOT NULL, PRIMARY KEY (label_id, func_id, phase, within)
) WITHOUT ROWID;
CREATE TABLE profiles (
    label_id INTEGER REFERENCES labels, func_id INTEGER REFERENCES funcs, phase TEXT, argument TEXT,
    seen_tensor INTEGER NOT NULL, seen_none INTEGER NOT NULL, dtype TEXT, device TEXT, sizes TEXT,
    requires_grad INTEGER, PRIMARY KEY (label_id, func_id, phase, argument)
) WITHOUT ROWID;
CREATE TABLE notes (label_id INTEGER REFERENCES labels, note TEXT, PRIMARY KEY (label_id, note)) WITHOUT ROWID;
CREATE TABLE overridable (torch TEXT, func TEXT, PRIMARY KEY (torch, func)) WITHOUT ROWID;
CREATE VIEW counts_view AS
    SELECT file, label, level, func, phase, within, count
    FROM calls JOIN labels USING (label_id) JOIN funcs USING (func_id);
CREATE VIEW calls_view AS SELECT DISTINCT file, label AS test, func FROM counts_view WHERE level = 'api'
"""
_PROFILE_COLUMNS = "seen_tensor, seen_none, dtype, device, sizes, requires_grad"


class Site(NamedTuple):
    """A function in one of the two passes."""

    level: Level
    func: str
    phase: Phase


class Batch(NamedTuple):
    """What one label gathered since it was last saved."""

    label: str
    file: str
    counts: dict[tuple[Site, str], int]
    """By site, and by the function within which it was called."""
    profiles: dict[tuple[Site, str], Profile]
    """By site and argument."""
    notes: set[str]


class Calls(Struct, frozen=True, array_like=True, gc=False):
    label: str
    level: Level
    func: str
    phase: Phase
    within: str
    count: Annotated[int, Meta(ge=0)]


class Run(Struct, frozen=True, array_like=True, gc=False):
    label: str
    torch: str
    level: str


class Usage(Struct, frozen=True):
    """The content of databases. Labels of the same name are one label, whichever file recorded them."""

    calls: list[Calls]
    runs: list[Run]
    profiles: dict[tuple[Site, str], Profile]
    notes: dict[str, set[str]]
    """What was not seen, and under which labels."""
    overridable: set[str]

    @property
    def labels(self) -> list[str]:
        return sorted({run.label for run in self.runs})


def is_database(path: Path) -> bool:
    try:
        if not path.is_file():  # looking into a pipe would use it up
            return False
        with path.open("rb") as file:
            return file.read(len(SQLITE_MARK)) == SQLITE_MARK
    except OSError:
        return False


def prepare(path: Path, torch_version: str = "", overridable: Iterable[str] = ()) -> None:
    """Create the database, or check that it can be added to. `overridable` is read once for each torch version."""
    with _writing(path) as connection:
        if not connection.execute("SELECT 1 FROM overridable WHERE torch = ?", (torch_version,)).fetchone():
            rows = ((torch_version, name) for name in overridable)
            connection.executemany("INSERT OR IGNORE INTO overridable VALUES (?, ?)", rows)


def append(path: Path, torch_version: str, level: str, batches: Iterable[Batch]) -> None:
    """Add all of the batches, or none."""
    with _writing(path) as connection:
        func_ids: dict[tuple[str, str], int] = {}

        def func_id(site: Site) -> int:
            if site[:2] not in func_ids:
                func_ids[site[:2]] = _intern(connection, "funcs", "level", "func", site[:2])
            return func_ids[site[:2]]

        for batch in batches:
            label_id = _intern(connection, "labels", "file", "label", (readable(batch.file), readable(batch.label)))
            connection.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, ?)", (label_id, torch_version, level))
            connection.executemany(
                "INSERT INTO calls VALUES (?, ?, ?, ?, ?) "
                "ON CONFLICT (label_id, func_id, phase, within) DO UPDATE SET count = count + excluded.count",
                [(label_id, func_id(site), site.phase, within, n) for (site, within), n in batch.counts.items()],
            )
            for (site, argument), profile in batch.profiles.items():
                _merge_profile(connection, (label_id, func_id(site), site.phase, argument), profile)
            notes = [(label_id, readable(note)) for note in batch.notes]
            connection.executemany("INSERT OR IGNORE INTO notes VALUES (?, ?)", notes)


def read_usage(paths: Sequence[Path], *, labels: Sequence[str] = (), profiles: bool = False) -> Usage:
    """Read the labels that match any of the names or globs in `labels`, or all of them."""
    usage = Usage([], [], {}, {}, set())
    labels = [readable(label) for label in labels]
    wanted = " WHERE wanted(label)" if labels else ""
    for path in {path.resolve(): path for path in paths}.values():
        with _reading(path) as connection:
            connection.create_function("wanted", 1, cache(lambda known: any(_matches(known, each) for each in labels)))

            def select(columns: str, tables: str) -> list[Any]:
                return connection.execute(f"SELECT {columns} FROM {tables}{wanted}").fetchall()

            runs = msgspec.convert(select("label, torch, level", "runs JOIN labels USING (label_id)"), list[Run])
            usage.runs.extend(runs)
            usage.calls.extend(msgspec.convert(select(", ".join(Calls.__struct_fields__), "counts_view"), list[Calls]))
            for label, note in select("label, note", "notes JOIN labels USING (label_id)"):
                usage.notes.setdefault(str(note), set()).add(str(label))
            for version in {run.torch for run in runs}:
                names = connection.execute("SELECT func FROM overridable WHERE torch = ?", (version,))
                usage.overridable.update(str(name) for (name,) in names)
            if profiles:
                tables = "profiles JOIN labels USING (label_id) JOIN funcs USING (func_id)"
                for row in select(f"level, func, phase, argument, {_PROFILE_COLUMNS}", tables):
                    merge_into(usage.profiles, (Site(*row[:3]), str(row[3])), _profile(row[4:]))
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


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    address = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(address, uri=True, isolation_level=None, timeout=_SECONDS_TO_WAIT_FOR_A_LOCK)


def _check_format(connection: sqlite3.Connection, path: Path, remedy: str) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise OpmatrixError(f"{path}: this SQLite file is not an opmatrix usage database. {remedy}")
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version != FORMAT_VERSION:
        raise OpmatrixError(
            f"{path}: this usage database has format {version}, and this opmatrix reads {FORMAT_VERSION}. "
            "Upgrade opmatrix, or trace into a new file."
        )


@contextmanager
def _writing(path: Path) -> Iterator[sqlite3.Connection]:
    """One transaction. Closing the connection before its end rolls it back."""
    try:
        with closing(_connect(path, "rwc")) as connection:
            connection.execute("BEGIN IMMEDIATE")
            # SQLite takes a file of one byte for an empty one.
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone() and path.stat().st_size != 1:
                for statement in _SCHEMA.split(";"):
                    connection.execute(statement)
            _check_format(connection, path, "It was left as it is. Choose another file.")
            yield connection
            connection.execute("COMMIT")
    except (sqlite3.Error, OSError, msgspec.MsgspecError) as error:
        raise OpmatrixError(
            f"{path}: cannot write the usage database: {error}. Nothing in it was changed. "
            "Check the folder and the free space, or choose another file."
        ) from None


@contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    if not is_database(path):
        problem = "not a usage database" if path.exists() else "no such file"
        raise OpmatrixError(f"{path}: {problem}. {_REMEDY}")
    try:
        # Opened for writing where that is allowed, so that SQLite can undo the last step of a writer that was killed.
        with closing(_connect(path, "rw")) as connection:
            connection.execute("BEGIN")
            _check_format(connection, path, _REMEDY)
            yield connection
    except (sqlite3.Error, msgspec.MsgspecError) as error:
        raise OpmatrixError(f"{path}: cannot read this usage database: {error}. Trace into a new file.") from None
