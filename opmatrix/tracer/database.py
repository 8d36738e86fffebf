"""The usage database: its tables and versions, its records, and the queries that append and read them.

The database is a SQLite file that any number of processes add to. Each save is one transaction that adds to the stored
counts, so the order of saves does not matter, and a save that fails changes nothing.
docs/usage.md describes the tables.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, structs

from opmatrix.system.errors import OpmatrixError, did_you_mean
from opmatrix.system.files import readable, real_path

SQLITE_MARK = b"SQLite format 3\0"
_APPLICATION_ID = int.from_bytes(b"opmx", "big")
_SECONDS_A_READER_WAITS = 120
_REMEDY = "Write one with `opmatrix trace -o FILE script.py`."

_MIGRATIONS = (
    f"""
PRAGMA application_id = {_APPLICATION_ID};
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
""",
    """
CREATE TABLE forms (
    form_id INTEGER PRIMARY KEY, func_id INTEGER NOT NULL REFERENCES funcs, signature TEXT NOT NULL UNIQUE,
    example TEXT NOT NULL, size INTEGER NOT NULL
);
CREATE TABLE form_calls (
    label_id INTEGER REFERENCES labels, form_id INTEGER REFERENCES forms, count INTEGER NOT NULL,
    PRIMARY KEY (label_id, form_id)
) WITHOUT ROWID;
CREATE VIEW forms_view AS
    SELECT file, label, func, signature, example, size, count
    FROM form_calls JOIN labels USING (label_id) JOIN forms USING (form_id) JOIN funcs USING (func_id)
""",
)
"""The statements that take a database from each version to the next. An empty file has version 0."""
FORMAT_VERSION = len(_MIGRATIONS)


class DatabaseLocked(OpmatrixError):
    """Another connection holds the database."""


def is_database(path: Path) -> bool:
    try:
        if not path.is_file():  # reading the start of a pipe would consume it
            return False
        with path.open("rb") as file:
            return file.read(len(SQLITE_MARK)) == SQLITE_MARK
    except OSError:
        return False


def format_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


@contextmanager
def writing(path: Path, seconds: float) -> Iterator[sqlite3.Connection]:
    """One transaction, which also brings an older database up to date. It waits up to `seconds` for a lock."""
    try:
        with _connect(path, seconds) as connection:
            connection.execute("BEGIN IMMEDIATE")
            # SQLite takes a file of one byte for an empty one.
            is_new = not connection.execute("SELECT 1 FROM sqlite_master").fetchone() and path.stat().st_size != 1
            if not is_new:
                _check_format(connection, path, "It was left as it is. Choose another file.")
            for version in range(0 if is_new else format_version(connection), FORMAT_VERSION):
                for statement in (*_MIGRATIONS[version].split(";"), f"PRAGMA user_version = {version + 1}"):
                    connection.execute(statement)
            yield connection
            connection.execute("COMMIT")
    except (sqlite3.Error, OSError, msgspec.MsgspecError) as error:
        # Python 3.10 has no `sqlite_errorcode`.
        raise (DatabaseLocked if str(error) == "database is locked" else OpmatrixError)(
            f"{path}: cannot write the usage database: {error}. Nothing in it was changed. "
            "Check the folder and the free space, or choose another file on a local disk."
        ) from None


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """One read transaction. An older database is read as it is, without an upgrade."""
    if not is_database(path):
        problem = "not a usage database" if path.exists() else "no such file"
        raise OpmatrixError(f"{path}: {problem}. {_REMEDY}")
    try:
        with _connect(path, _SECONDS_A_READER_WAITS) as connection:
            connection.execute("BEGIN")
            _check_format(connection, path, _REMEDY)
            yield connection
    except (sqlite3.Error, msgspec.MsgspecError) as error:
        raise OpmatrixError(f"{path}: cannot read this usage database: {error}. Trace into a new file.") from None


def _connect(path: Path, seconds: float) -> "closing[sqlite3.Connection]":
    """Open the database. Closing it rolls back a transaction that has not ended.

    The path is no URI, since SQLite refuses `file://server/share`. The journal stays a rollback journal: a write-ahead
    log needs shared memory, which network file systems and read-only folders lack.
    """
    return closing(sqlite3.connect(path.absolute(), isolation_level=None, timeout=seconds))


def _check_format(connection: sqlite3.Connection, path: Path, remedy: str) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise OpmatrixError(f"{path}: this SQLite file is not an opmatrix usage database. {remedy}")
    if not 1 <= (version := format_version(connection)) <= FORMAT_VERSION:
        raise OpmatrixError(
            f"{path}: this usage database has format {version}, and this opmatrix reads up to {FORMAT_VERSION}. "
            "Upgrade opmatrix, or trace into a new file."
        )


_SECONDS_TO_WAIT_AT_THE_START = 0.5
_FIRST_VERSION_WITH_FORMS = 2

T = TypeVar("T")
Level = Literal["api", "aten"]
Phase = Literal["forward", "backward"]

_PROFILE_COLUMNS = "seen_tensor, seen_none, dtype, device, sizes, requires_grad"


class Profile(Struct, frozen=True, gc=False):
    """What was seen in one argument of one function, merged over its calls as the JIT's profiler does.

    A field is None if two calls disagreed on it, and no later call makes it known again.
    """

    seen_tensor: bool = False
    seen_none: bool = False
    dtype: str | None = None
    device: str | None = None
    sizes: tuple[int | None, ...] | None = None
    requires_grad: bool | None = None

    @property
    def rank(self) -> int | None:
        return None if self.sizes is None else len(self.sizes)

    def merge(self, other: "Profile") -> "Profile":
        if self == other:
            return self
        seen_none = self.seen_none or other.seen_none
        if not (self.seen_tensor and other.seen_tensor):
            return structs.replace(self if self.seen_tensor else other, seen_none=seen_none)
        sizes = None
        if self.sizes is not None and other.sizes is not None and self.rank == other.rank:
            sizes = tuple(map(_if_equal, self.sizes, other.sizes))
        return Profile(
            True,
            seen_none,
            _if_equal(self.dtype, other.dtype),
            _if_equal(self.device, other.device),
            sizes,
            _if_equal(self.requires_grad, other.requires_grad),
        )

    def describe(self) -> str:
        """For example `float32[?, 3] cpu requires_grad, or None`."""
        if not self.seen_tensor:
            return "None"
        sizes = "..." if self.sizes is None else ", ".join("?" if size is None else str(size) for size in self.sizes)
        grad = {True: " requires_grad", False: "", None: " requires_grad?"}[self.requires_grad]
        return f"{self.dtype or '?'}[{sizes}] {self.device or '?'}{grad}{', or None' if self.seen_none else ''}"


ONLY_NONE = Profile(seen_none=True)


def _if_equal(one: T, other: T) -> T | None:
    return one if one == other else None


def merge_into(profiles: dict[T, Profile], key: T, profile: Profile) -> None:
    known = profiles.get(key)
    profiles[key] = profile if known is None else known.merge(profile)


class Callee(Struct, frozen=True, gc=False, cache_hash=True):
    """A function or an operator, as called in the forward or in the backward pass."""

    level: Level
    func: str
    phase: Phase


class Destination(Struct, frozen=True):
    """The database that a trace adds to, with the torch version and the level that it records there."""

    path: Path
    torch: str
    level: str
    overridable: tuple[str, ...] = ()


class Example(Struct, frozen=True, gc=False, cache_hash=True):
    """The smallest call seen of one form. `signature` names the form, and `key` holds that call, encoded."""

    func: str
    signature: str
    key: str
    size: int


class Batch(Struct, frozen=True):
    """The counts of one label since the last save."""

    label: str
    file: str
    counts: dict[tuple[Callee, str], int]
    """The number of calls, by callee and by the function within which it was called."""
    profiles: dict[tuple[Callee, str], Profile]
    """What was seen in each argument, by callee and argument."""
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
    """Add all of the batches, or none. It waits up to `seconds` for a lock."""
    torch_version = destination.torch
    with writing(destination.path, seconds) as connection:
        if not connection.execute("SELECT 1 FROM overridable WHERE torch = ?", (torch_version,)).fetchone():
            rows = ((torch_version, name) for name in destination.overridable)
            connection.executemany("INSERT OR IGNORE INTO overridable VALUES (?, ?)", rows)

        @cache
        def func_id(callee: Callee) -> int:
            return _row_id(connection, "funcs", "level", "func", (callee.level, callee.func))

        for batch in batches:
            label_id = _row_id(connection, "labels", "file", "label", (readable(batch.file), readable(batch.label)))
            connection.execute(
                "INSERT OR IGNORE INTO runs VALUES (?, ?, ?)", (label_id, torch_version, destination.level)
            )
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


def _row_id(connection: sqlite3.Connection, table: str, first: str, second: str, values: tuple[str, str]) -> int:
    """The id of the row that has these values in the two columns. It is inserted if there is none."""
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
