"""The JSON files that opmatrix writes and reads back: snapshots and saved reports."""

import zlib
from pathlib import Path

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import MEGABYTE, decode, read_bytes, write_atomically

SIZE_LIMIT = 256 * MEGABYTE
_GZIP = 16 + zlib.MAX_WBITS


def write_json(path: Path, data: bytes) -> None:
    """Compressed when the name ends in `.gz`."""
    if path.suffix.lower() == ".gz":
        packer = zlib.compressobj(9, wbits=_GZIP)
        data = packer.compress(data) + packer.flush()
    write_atomically(path, data)


def read_json(path: Path, what: str) -> bytes:
    """Return a file's JSON as UTF-8, however it was compressed or re-saved."""
    data = read_bytes(path, what, SIZE_LIMIT)
    if data.startswith(b"\x1f\x8b"):
        unpacker = zlib.decompressobj(_GZIP)
        try:
            data = unpacker.decompress(data, SIZE_LIMIT + 1)
        except zlib.error as error:
            raise OpmatrixError(f"{path}: this {what} is damaged ({error}). Write it again.") from None
        if len(data) > SIZE_LIMIT:
            raise OpmatrixError(f"{path}: unpacks to more than the limit of {SIZE_LIMIT // MEGABYTE} MB.")
        if not unpacker.eof:
            raise OpmatrixError(f"{path}: this {what} is truncated. Write it again.")
    return data if data.startswith(b'{"') else decode(data, str(path)).text.encode()


def refuse_newer(schema: object, known: int, place: str, what: str) -> None:
    if isinstance(schema, int) and schema > known:
        raise OpmatrixError(
            f"{place}: {what} schema {schema} is newer than this opmatrix reads ({known}). Upgrade opmatrix."
        )
