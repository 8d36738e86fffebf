"""A cache that may be missing, damaged or read-only at the cost of time alone."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from opmatrix.core.errors import OpmatrixError
from opmatrix.core.files import write_atomically
from opmatrix.core.version import __version__

T = TypeVar("T")
_CHECKSUM_SIZE = 20


def digest(*parts: object) -> str:
    return hashlib.sha1(msgspec.json.encode(parts), usedforsecurity=False).hexdigest()[:_CHECKSUM_SIZE]


def _checksum(data: bytes) -> bytes:
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()[:_CHECKSUM_SIZE].encode()


def seal(value: object) -> bytes:
    """Encode a value behind a checksum, since damage that still parses would be a wrong cell."""
    data = msgspec.json.encode(value)
    return _checksum(data) + data


def unseal(sealed: bytes, kind: type[T]) -> T | None:
    data = sealed[_CHECKSUM_SIZE:]
    if sealed[:_CHECKSUM_SIZE] != _checksum(data):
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

    def get(self, topic: str, key: object, kind: type[T], compute: Callable[[], T]) -> T:
        path = self.path(topic, key)
        if path is None:
            return compute()
        with contextlib.suppress(OSError):
            if (kept := unseal(path.read_bytes(), kind)) is not None:
                return kept
        value = compute()
        with contextlib.suppress(OSError, OpmatrixError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, seal(value))
        return value
