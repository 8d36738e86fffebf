"""What a block remembers from one run to the next, in a hidden comment: how each cell stood."""

import base64
import zlib
from functools import cache
from typing import NamedTuple

import msgspec
from msgspec import Struct

from opmatrix.model.matrix import Matrix
from opmatrix.model.verdict import Support
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import MEGABYTE
from opmatrix.tracker.markers import REMEDY

# A cell's standing is one letter. While the cell is Unknown, the letter that it last had is kept as a capital.
WORKS, FIXED, OPEN, REGRESSED, NEVER_KNOWN, ABSENT = "y", "f", "n", "r", "U", "-"
TICKED = (WORKS, FIXED)
FAILING = (OPEN, REGRESSED)
LISTED = (FIXED, *FAILING, FIXED.upper(), OPEN.upper(), REGRESSED.upper())
"""A cell is on its checklist from the first time that it is No."""

_UNPACKED_LIMIT = 16 * MEGABYTE


class Key(NamedTuple):
    transform: str
    operator: str


Standings = dict[str, dict[str, str]]
"""By transform, then by operator."""


class State(NamedTuple):
    torch: str
    device: str
    standings: Standings

    def standing(self, transform: str, operator: str) -> str:
        return self.standings.get(transform, {}).get(operator, ABSENT)


NO_STATE = State("", "", {})


class _Stored(Struct, array_like=True):
    torch: str
    device: str
    transforms: list[str]
    operators: dict[str, list[str]]
    """By their letters, one for each transform. Most rows are alike, so this is small."""


@cache
def _next_standing(before: str, support: Support) -> str:
    if support is Support.UNKNOWN:
        return NEVER_KNOWN if before == ABSENT else before.upper()
    last_known = before.lower()
    if support is Support.YES:
        return FIXED if last_known in (FIXED, *FAILING) else WORKS
    return REGRESSED if last_known in (REGRESSED, *TICKED) else OPEN


def advance(before: State, matrix: Matrix, kept: list[Key]) -> State:
    """The state after this matrix. Of the cells that it lacks, only those in `kept` are remembered."""
    standings: Standings = {}
    for transform in matrix.transforms:
        old = before.standings.get(transform, {})
        standings[transform] = {
            row.name: _next_standing(old.get(row.name, ABSENT), row.cells[transform].verdict.support)
            for row in matrix.rows
        }
    for key in kept:
        if (standing := before.standing(*key)) != ABSENT:
            standings.setdefault(key.transform, {}).setdefault(key.operator, standing)
    return State(matrix.basis.build.version, matrix.basis.device, standings)


def pack(state: State) -> bytes:
    columns = list(state.standings.values())
    groups: dict[str, list[str]] = {}
    for operator in sorted(set().union(*columns)):
        groups.setdefault("".join([column.get(operator, ABSENT) for column in columns]), []).append(operator)
    return zlib.compress(msgspec.json.encode(_Stored(state.torch, state.device, list(state.standings), groups)), 9)


def unpack(packed: bytes) -> State:
    unpacker = zlib.decompressobj()
    stored = msgspec.json.decode(unpacker.decompress(packed, _UNPACKED_LIMIT), type=_Stored)
    if not unpacker.eof:
        raise ValueError("cut short")
    standings: Standings = {transform: {} for transform in stored.transforms}
    for letters, operators in stored.operators.items():
        for transform, letter in zip(stored.transforms, letters, strict=True):
            if letter != ABSENT:
                standings[transform].update(dict.fromkeys(operators, letter))
    return State(stored.torch, stored.device, standings)


class Memory(NamedTuple):
    """The content of the state comment."""

    state: State
    packed: bytes
    """`state` as it was stored. Builds of zlib pack differently, so an unchanged state keeps its bytes."""
    fixed_lines: tuple[bytes, ...]
    """The checksums of the generated lines that carry no mark: the summary, and each checklist's last line."""

    def comment(self, *, folded: bool) -> str:
        data = bytes([len(self.fixed_lines)]) + b"".join(self.fixed_lines) + self.packed
        return f"<!-- opmatrix:state {'folded ' if folded else ''}{base64.b64encode(data).decode()} -->"


NO_MEMORY = Memory(NO_STATE, b"", ())


def checksum(text: str) -> bytes:
    """Four bytes that stand for the words of `text`, however an editor has spaced them."""
    return zlib.crc32(" ".join(text.split()).encode()).to_bytes(4, "big")


def read_memory(encoded: str, place: str) -> Memory:
    try:
        data = base64.b64decode(encoded, validate=True)
        end = 1 + 4 * data[0]
        return Memory(unpack(data[end:]), data[end:], tuple(data[at : at + 4] for at in range(1, end, 4)))
    except (ValueError, IndexError, zlib.error, msgspec.DecodeError):
        raise OpmatrixError(f"{place}: broken markers: the opmatrix:state comment is damaged. {REMEDY}") from None
