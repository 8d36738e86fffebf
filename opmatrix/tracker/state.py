"""What a block remembers from one run to the next, in a hidden comment."""

import base64
import zlib
from functools import lru_cache
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from opmatrix.analysis.regressions import CellRun, Method
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import MEGABYTE
from opmatrix.tracker.markers import REMEDY
from opmatrix.tracker.selection import BlockSelection

T = TypeVar("T")

# A cell's standing is one letter. While the cell is Unknown, the letter that it last had is kept as a capital.
WORKS, FIXED, OPEN, REGRESSED, BY_DESIGN, NEVER_KNOWN, ABSENT = "y", "f", "n", "r", "d", "U", "-"
TICKED = (WORKS, FIXED)
FAILING = (OPEN, REGRESSED)
LISTED = (FIXED, *FAILING, FIXED.upper(), OPEN.upper(), REGRESSED.upper())
"""A cell is on its checklist from the first time that it is No."""

KNOWN_ISSUES = "issues"
"""Stands in a key for the list of known issues, whose items have an id in place of an operator."""

_UNPACKED_LIMIT = 16 * MEGABYTE
_DAMAGE = (ValueError, IndexError, RecursionError, zlib.error, msgspec.DecodeError)


class Key(NamedTuple):
    transform: str
    operator: str


class State(Struct, frozen=True):
    torch: str = ""
    device: str = ""
    standings: dict[Key, str] = {}
    runs: dict[Key, CellRun] = {}
    """What the regression rule compares. Format 1 has none."""
    variants: dict[str, tuple[str, ...]] = {}
    """For the operators that have named ones."""
    method: Method | None = None
    selection: BlockSelection = BlockSelection()

    def standing(self, key: Key) -> str:
        return self.standings.get(key, ABSENT)


class _Stored(Struct, array_like=True):
    """Format 1 has the first four fields."""

    torch: str
    device: str
    transforms: list[str]
    operators: dict[str, list[str]]
    """By a letter for each transform, then the numbers of their runs. Most rows are alike, so this is small."""
    runs: list[CellRun | None] = []
    issues: dict[str, list[str]] = {}
    """Their ids, by letter."""
    variants: dict[str, tuple[str, ...]] = {}
    method: Method | None = None
    selection: BlockSelection | None = None


def pack(state: State) -> bytes:
    cells = [key for key in state.standings if key.transform != KNOWN_ISSUES]
    transforms = sorted({key.transform for key in cells})
    numbers: dict[CellRun | None, int] = {}
    operators: dict[str, list[str]] = {}
    for operator in sorted({key.operator for key in cells}):
        keys = [Key(transform, operator) for transform in transforms]
        runs = [str(numbers.setdefault(state.runs.get(key), len(numbers))) for key in keys]
        operators.setdefault(" ".join(["".join(map(state.standing, keys)), *runs]), []).append(operator)
    issues: dict[str, list[str]] = {}
    for key in sorted(state.standings.keys() - cells):
        issues.setdefault(state.standings[key], []).append(key.operator)
    rest = (list(numbers), issues, state.variants, state.method, state.selection)
    return _compress(_Stored(state.torch, state.device, transforms, operators, *rest))


def unpack(packed: bytes) -> State:
    stored = _decompress(packed, _Stored)
    if len(stored.transforms) * sum(map(len, stored.operators.values())) > _UNPACKED_LIMIT // 16:
        raise ValueError("too many cells")
    standings = {Key(KNOWN_ISSUES, name): letter for letter, names in stored.issues.items() for name in names}
    runs: dict[Key, CellRun] = {}
    for row, operators in stored.operators.items():
        letters, *numbers = row.split()
        for column, (transform, letter) in enumerate(zip(stored.transforms, letters, strict=True)):
            keys = [Key(transform, operator) for operator in operators if letter != ABSENT]
            standings.update(dict.fromkeys(keys, letter))
            if numbers and (run := stored.runs[int(numbers[column])]):
                runs.update(dict.fromkeys(keys, run))
    names = tuple(sorted(name for names in stored.operators.values() for name in names))
    selection = stored.selection or BlockSelection(ops=names, transforms=tuple(stored.transforms), from_rows=True)
    return State(stored.torch, stored.device, standings, runs, stored.variants, stored.method, selection)


def _compress(value: object) -> bytes:
    return zlib.compress(msgspec.json.encode(value), 9)


def _decompress(packed: bytes, kind: type[T]) -> T:
    unpacker = zlib.decompressobj()
    data = unpacker.decompress(packed, _UNPACKED_LIMIT)
    if not unpacker.eof:
        raise ValueError("cut short")
    return msgspec.json.decode(data, type=kind)


class Memory(NamedTuple):
    """The content of the state comment."""

    state: State
    packed: bytes
    """`state` as it was stored. Builds of zlib pack differently, so an unchanged state keeps its bytes."""
    fixed_lines: tuple[bytes, ...] = ()
    """The checksums of the generated lines that carry no mark: the summary, and each checklist's last line."""
    unposted: tuple[str, ...] = ()
    """The comments that are still to be posted, oldest first, each as `pack_comment` gives it."""

    def comment(self, *, folded: bool) -> str:
        data = bytes([len(self.fixed_lines)]) + b"".join(self.fixed_lines) + self.packed
        unposted = "".join(map(unposted_field, self.unposted))
        return f"<!-- opmatrix:state {'folded ' if folded else ''}{base64.b64encode(data).decode()}{unposted} -->"


def unposted_field(packed: str) -> str:
    return f" unposted={packed}"


def pack_comment(text: str) -> str:
    return base64.b64encode(_compress(text)).decode()


def unpack_comment(packed: str) -> str:
    return _decompress(base64.b64decode(packed, validate=True), str)


def checksum(text: str) -> bytes:
    """Four bytes that stand for the words of `text`, however an editor has spaced them."""
    return zlib.crc32(" ".join(text.split()).encode()).to_bytes(4, "big")


@lru_cache(maxsize=1)
def read_memory(encoded: str, unposted_fields: str, place: str) -> Memory:
    unposted = tuple(field.partition("=")[2] for field in unposted_fields.split())
    try:
        for packed in unposted:
            unpack_comment(packed)
        data = base64.b64decode(encoded, validate=True)
        end = 1 + 4 * data[0]
        return Memory(unpack(data[end:]), data[end:], tuple(data[at : at + 4] for at in range(1, end, 4)), unposted)
    except _DAMAGE:
        raise OpmatrixError(f"{place}: broken markers: the opmatrix:state comment is damaged. {REMEDY}") from None
