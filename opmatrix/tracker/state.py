"""What a block remembers from one run to the next, in a hidden comment."""

import base64
import zlib
from functools import lru_cache
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from opmatrix.analysis.regressions import CellRun, Method
from opmatrix.model.names import is_glob
from opmatrix.model.ranking import GITHUB, MODELS
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import MEGABYTE
from opmatrix.system.text import first_few, one_line
from opmatrix.tracker.markers import REMEDY

_SHIPPED_RANKINGS = (GITHUB, MODELS)
_A_FILE = "file"


class BlockSelection(Struct, frozen=True, omit_defaults=True):
    """The operators, transforms and ranking that a block tracks, so that a later run need not name them again."""

    top: str | None = None
    all: bool = False
    ops: tuple[str, ...] = ()
    transforms: tuple[str, ...] = ()
    usage: tuple[str, ...] = ()
    """A path is neither published in an issue nor taken from one, so any file is just `file`."""
    weight: str = "calls"

    @classmethod
    def of(cls, settings: Settings) -> "BlockSelection":
        usage = tuple(source if source in _SHIPPED_RANKINGS else _A_FILE for source in settings.usage)
        return cls(settings.top, settings.all, settings.ops, settings.transforms, usage, settings.weight)

    def complete(self, settings: Settings, place: str) -> Settings:
        """The settings, with whichever of the operators, the transforms and the ranking they leave out."""
        if not settings.usage:
            if not set(self.usage) <= set(_SHIPPED_RANKINGS):
                raise OpmatrixError(
                    f"{place}: this block is ranked by a usage file, whose path it does not keep. "
                    "Give that --usage again, or --usage github. Nothing was written."
                )
            weight = self.weight if settings.weight == "calls" else settings.weight
            settings = replace(settings, usage=self.usage, weight=weight)
        settings = replace(settings, transforms=settings.transforms or self.transforms)
        if settings.top is not None or settings.all or settings.ops:
            return settings
        if not self.ops:
            return replace(settings, top=self.top, all=self.all)
        # This torch may lack an operator that an earlier one had.
        lookup = OperatorSet.from_settings(settings).lookup
        known = tuple(name for name in self.ops if is_glob(name) or lookup.resolve(name))
        return replace(settings, ops=known or self.ops)

    def flags_beyond(self, given: "BlockSelection") -> str:
        """The flags that `given` lacks, such as `--top 125 --usage models`."""
        flags = []
        for name in self.__struct_fields__:
            if (value := getattr(self, name)) != getattr(given, name):
                shown = first_few(value, 4) if isinstance(value, tuple) else "" if value is True else value
                flags.append(f"--{name} {shown}")
        return one_line(" ".join(flags))


T = TypeVar("T")

OPEN, FIXED, REGRESSED = "n", "f", "r"
"""The states of an item. One that has got worse stays regressed until it is fixed."""

FAULT = "issues"
"""An item's key has this in place of a transform, and an id in place of an operator."""

_NO_LETTER = "-"
_UNPACKED_LIMIT = 16 * MEGABYTE
_DAMAGE = (ValueError, IndexError, RecursionError, zlib.error, msgspec.DecodeError)


class Key(Struct, frozen=True, order=True):
    """Names a cell, or what a note belongs to: an item, a heading or a part of the block."""

    transform: str
    operator: str


def item_key(*words: str) -> Key:
    return Key(FAULT, checksum(" ".join(words)).hex())


class Place(Struct, frozen=True):
    """Where a fault shows: a cell, and the edge input if it takes one."""

    operator: str
    transform: str
    trigger: str = ""


UNRECOGNISED = "unrecognised"
"""The trigger of a known issue of format 2 that the same torch no longer shows under its id, and so is not fixed."""


class Item(Struct, frozen=True):
    state: str
    place: Place


class State(Struct, frozen=True):
    torch: str = ""
    device: str = ""
    items: dict[Key, Item] = {}
    runs: dict[Key, CellRun] = {}
    """What the regression rule compares."""
    variants: dict[str, tuple[str, ...]] = {}
    """The variants of each operator that has a named one."""
    method: Method = Method()
    selection: BlockSelection | None = BlockSelection()
    """None in a block of format 1, until `upgrade.py` has supplied what that format lacks."""
    letters: dict[Key, str] | None = None
    """Formats 1 and 2 had no `items`, but a letter for each cell and known issue. Only `upgrade.py` reads them."""


class _Stored(Struct, array_like=True):
    """A `State` as it is stored. A block of format 1 has only the first four fields, and one of format 2 no `items`."""

    torch: str
    device: str
    transforms: list[str]
    operators: dict[str, list[str]]
    """The operators, grouped by a key that has their letter under each transform and then their indices into `runs`,
    as in `-- 0 1`. Most operators are alike, so there are few groups."""
    runs: list[CellRun | None] = []
    issues: dict[str, list[str]] = {}
    """The ids of the known issues of format 2, by their letter."""
    variants: dict[str, tuple[str, ...]] = {}
    method: Method = Method()
    selection: BlockSelection | None = None
    items: dict[str, list[tuple[str, str, str, str]]] | None = None
    """For each operator, the id, state, transform and trigger of its items."""


def pack(state: State) -> bytes:
    transforms = sorted({key.transform for key in state.runs})
    numbers: dict[CellRun | None, int] = {}
    operators: dict[str, list[str]] = {}
    for operator in sorted({key.operator for key in state.runs}):
        runs = [numbers.setdefault(state.runs.get(Key(transform, operator)), len(numbers)) for transform in transforms]
        operators.setdefault(" ".join([_NO_LETTER * len(runs), *map(str, runs)]), []).append(operator)
    items: dict[str, list[tuple[str, str, str, str]]] = {}
    for key, item in sorted(state.items.items()):
        place = item.place
        items.setdefault(place.operator, []).append((key.operator, item.state, place.transform, place.trigger))
    rest = (state.variants, state.method, state.selection, dict(sorted(items.items())))
    return _compress(_Stored(state.torch, state.device, transforms, operators, list(numbers), {}, *rest))


def unpack(packed: bytes) -> State:
    stored = _decompress(packed, _Stored)
    if len(stored.transforms) * sum(map(len, stored.operators.values())) > _UNPACKED_LIMIT // 16:
        raise ValueError("too many cells")
    letters = {Key(FAULT, name): letter for letter, names in stored.issues.items() for name in names}
    runs: dict[Key, CellRun] = {}
    for row, operators in stored.operators.items():
        row_letters, *numbers = row.split()
        for column, (transform, letter) in enumerate(zip(stored.transforms, row_letters, strict=True)):
            keys = [Key(transform, operator) for operator in operators]
            letters.update(dict.fromkeys(keys if letter != _NO_LETTER else (), letter))
            if numbers and (run := stored.runs[int(numbers[column])]):
                runs.update(dict.fromkeys(keys, run))
    items = {
        Key(FAULT, name): Item(state, Place(operator, transform, trigger))
        for operator, found in (stored.items or {}).items()
        for name, state, transform, trigger in found
    }
    state = State(stored.torch, stored.device, items, runs, stored.variants, stored.method, stored.selection)
    return replace(state, letters=letters) if stored.items is None else state


def _compress(value: object) -> bytes:
    return zlib.compress(msgspec.json.encode(value), 9)


def _decompress(packed: bytes, kind: type[T]) -> T:
    unpacker = zlib.decompressobj()
    data = unpacker.decompress(packed, _UNPACKED_LIMIT)
    if not unpacker.eof:
        raise ValueError("cut short")
    return msgspec.json.decode(data, type=kind)


class StateComment(Struct, frozen=True):
    """The hidden comment at the end of a block."""

    state: State
    packed: bytes
    """`state` as it was stored. Builds of zlib pack differently, so an unchanged state keeps its bytes."""
    unmarked_lines: tuple[bytes, ...] = ()
    """The checksums of the generated lines that carry no mark: the summary, and each section's last line."""
    unposted: tuple[str, ...] = ()
    """The comments that are still to be posted, oldest first, each as `pack_comment` gives it."""

    def text(self, *, folded: bool) -> str:
        data = bytes([len(self.unmarked_lines)]) + b"".join(self.unmarked_lines) + self.packed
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
def read_state_comment(encoded: str, unposted_fields: str, place: str) -> StateComment:
    unposted = tuple(field.partition("=")[2] for field in unposted_fields.split())
    try:
        for packed in unposted:
            unpack_comment(packed)
        data = base64.b64decode(encoded, validate=True)
        end = 1 + 4 * data[0]
        return StateComment(
            unpack(data[end:]), data[end:], tuple(data[at : at + 4] for at in range(1, end, 4)), unposted
        )
    except _DAMAGE:
        raise OpmatrixError(f"{place}: broken markers: the opmatrix:state comment is damaged. {REMEDY}") from None
