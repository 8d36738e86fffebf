"""Reading text, TOML and JSON files with clear errors, and replacing files atomically."""

import codecs
import contextlib
import os
import re
import zlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from msgspec import Struct

from opmatrix.system.errors import OpmatrixError

MEGABYTE = 2**20
TOML_LIMIT = 4 * MEGABYTE
JSON_LIMIT = 256 * MEGABYTE
_GZIP = 16 + zlib.MAX_WBITS
_output: ContextVar[Path | None] = ContextVar("output", default=None)

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


class Decoded(Struct, frozen=True):
    """A file's text with its own line ends, and the encoding and byte order mark with which to write it back."""

    text: str
    encoding: str
    mark: bytes

    def encode(self, text: str) -> bytes:
        return self.mark + text.encode(self.encoding)


def readable(name: str | Path) -> str:
    """A file name or argument as printable text. Outside a UTF-8 locale, Python gives it with surrogate escapes."""
    return str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")


@contextlib.contextmanager
def reserve_output(output: Path) -> Iterator[None]:
    """Inside this block, reading the file `output` under any name is an error, so no command overwrites its input."""
    token = _output.set(output)
    try:
        yield
    finally:
        _output.reset(token)


def refuse_if_output(path: Path) -> None:
    output = _output.get()
    with contextlib.suppress(OSError, ValueError):
        if output is not None and path.samefile(output):
            raise OpmatrixError(f"{output}: this command reads it, and the output would replace it. Name another file.")


def real_path(path: Path) -> Path:
    """Resolve symbolic links. Unlike `Path.resolve`, this does not raise on a loop of links; opening the file will."""
    return Path(os.path.realpath(path))


def open_descriptor(path: Path) -> int | None:
    """The open descriptor that a name such as /dev/stdout stands for. Such a file is written to, never replaced."""
    name = Path(os.path.normpath(path)).as_posix()
    if numbered := re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,6})", name):
        return int(numbered[1])
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
    return None


def read_bytes(path: Path, what: str, limit: int) -> bytes:
    """Read a file of at most `limit` bytes. `what` names its kind in messages."""
    refuse_if_output(path)
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise OpmatrixError(f"{path}: cannot read this {what}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise OpmatrixError(f"{path}: larger than the limit of {limit / MEGABYTE:g} MB for this kind of file ({what}).")
    return data


def decode(data: bytes, place: str) -> Decoded:
    """Decode UTF-8, or whatever a byte order mark announces. Anything else is refused, never guessed."""
    mark, encoding = next((pair for pair in _MARKS if data.startswith(pair[0])), (b"", "utf-8"))
    data = data[len(mark) :]
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        raise OpmatrixError(f"{place}:{line}: not valid {encoding.upper()} text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise OpmatrixError(f"{place}: binary, or UTF-16 without a byte order mark. Save the file as UTF-8.")
    return Decoded(text, encoding, mark)


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, what: str, limit: int) -> str:
    return unix_lines(decode(read_bytes(path, what, limit), str(path)).text)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` whole or not at all, and leave it alone when it holds `data` already."""
    try:
        if (descriptor := open_descriptor(path)) is not None:
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(data)
        elif path.exists() and not path.is_file():
            path.write_bytes(data)  # a device or a pipe cannot be replaced
        else:
            _replace(real_path(path), data)
    except OSError as error:
        raise OpmatrixError(f"{path}: cannot write: {error.strerror}. Nothing was changed.") from None


def _replace(path: Path, data: bytes) -> None:
    old = path.stat() if path.exists() else None
    if old and old.st_size == len(data) and path.read_bytes() == data:
        return
    draft = path.with_name(f".opmatrix-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if old:
            draft.chmod(old.st_mode)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    import tomli

    try:
        return tomli.loads(text)
    except ValueError as error:  # a TOMLDecodeError, or a number too long to convert
        raise OpmatrixError(f"{path}: not valid TOML: {error}. {_toml_remedy(text, str(error))}") from None
    except RecursionError:
        raise OpmatrixError(f"{path}: the TOML is nested too deeply. Flatten it.") from None


def _toml_remedy(text: str, message: str) -> str:
    number = re.search(r"at line (\d+)", message)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "Replace the curly quotes on that line with straight ones."
    if "\N{NO-BREAK SPACE}" in line:
        return "Replace the no-break spaces on that line with plain ones."
    if "\\" in line:
        return "Put text with backslashes, such as a Windows path, in 'single quotes'."
    return f"Fix that line, which starts {line.strip()[:30]!r}." if line.strip() else "Fix the file and run again."


def write_json(path: Path, data: bytes) -> None:
    """Write encoded JSON atomically, compressed if the name ends in `.gz`."""
    if path.suffix.lower() == ".gz":
        packer = zlib.compressobj(9, wbits=_GZIP)
        data = packer.compress(data) + packer.flush()
    write_atomically(path, data)


def read_json(path: Path, what: str) -> bytes:
    """Return a file's JSON as UTF-8, however it was compressed or re-saved."""
    data = read_bytes(path, what, JSON_LIMIT)
    if data.startswith(b"\x1f\x8b"):
        unpacker = zlib.decompressobj(_GZIP)
        try:
            data = unpacker.decompress(data, JSON_LIMIT + 1)
        except zlib.error as error:
            raise OpmatrixError(f"{path}: this {what} is damaged ({error}). Write it again.") from None
        if len(data) > JSON_LIMIT:
            raise OpmatrixError(f"{path}: unpacks to more than the limit of {JSON_LIMIT // MEGABYTE} MB.")
        if not unpacker.eof:
            raise OpmatrixError(f"{path}: this {what} is truncated. Write it again.")
    return data if data.startswith(b'{"') else decode(data, str(path)).text.encode()


def refuse_newer(schema: object, known: int, place: str, what: str) -> None:
    if isinstance(schema, int) and schema > known:
        raise OpmatrixError(
            f"{place}: {what} schema {schema} is newer than this opmatrix reads ({known}). Upgrade opmatrix."
        )
