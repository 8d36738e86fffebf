"""A cache on disk. If it is missing, damaged or read-only, commands are slower but give the same results."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import write_atomically
from opmatrix.system.package import PACKAGE, __version__

T = TypeVar("T")
_CHECKSUM_SIZE = 20


def digest(*parts: object) -> str:
    return _checksum(msgspec.json.encode(parts), "").decode()


def source_stamps(*folders: str) -> list[tuple[str, int, int]]:
    """The name, size and time of each of opmatrix's files in these folders. In a key, an edit outdates the entry."""
    stamps = []
    for folder in folders:
        with os.scandir(PACKAGE / folder) as entries:
            for entry in entries:
                if entry.is_file():
                    stamps.append((f"{folder}/{entry.name}", entry.stat().st_size, entry.stat().st_mtime_ns))
                elif entry.name != "__pycache__":
                    stamps += source_stamps(f"{folder}/{entry.name}")
    return sorted(stamps)


def _checksum(data: bytes, salt: str) -> bytes:
    checksum = hashlib.sha1(salt.encode(), usedforsecurity=False)
    checksum.update(data)
    return checksum.hexdigest()[:_CHECKSUM_SIZE].encode()


def encode_with_checksum(value: object, salt: str = "") -> bytes:
    """Encode a value as JSON after a checksum. Damaged JSON may still parse, and would then give a wrong cell."""
    data = msgspec.json.encode(value)
    return _checksum(data, salt) + data


def decode_if_intact(stored: bytes, kind: type[T], salt: str = "") -> T | None:
    """The value that `encode_with_checksum` stored with this salt, or None if anything differs."""
    data = stored[_CHECKSUM_SIZE:]
    if stored[:_CHECKSUM_SIZE] != _checksum(data, salt):
        return None
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.MsgspecError:
        return None


def default_directory() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("opmatrix", appauthor=False)


class Cache:
    """Entries are written atomically, so runs can share a directory. With no directory, nothing is kept."""

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory

    def path(self, topic: str, key: object) -> Path | None:
        return self.directory / f"{topic}-{digest(__version__, key)}" if self.directory else None

    def get(
        self,
        topic: str,
        key: object,
        kind: type[T],
        compute: Callable[[], T],
        inputs: object = None,
        is_fresh: Callable[[T], bool] = lambda kept: True,
    ) -> T:
        """Return the cached value, or compute and store it.

        Each `key` has one file. The entry is valid only for the `inputs` that it was computed from, and other inputs
        overwrite it, so files that users edit often do not make the cache grow.
        """
        path = self.path(topic, key)
        if path is None:
            return compute()
        salt = digest(inputs)
        with contextlib.suppress(OSError):
            if (kept := decode_if_intact(path.read_bytes(), kind, salt)) is not None and is_fresh(kept):
                return kept
        value = compute()
        with contextlib.suppress(OSError, OpmatrixError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, encode_with_checksum(value, salt))
        return value
