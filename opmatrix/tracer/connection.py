"""Opening a usage database: its tables, its versions and its locks. docs/usage.md describes the tables."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from opmatrix.system.errors import OpmatrixError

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
