"""What `torch.profiler` writes: the table of `key_averages()`, and a Chrome trace."""

import gzip
import re
import zlib
from collections import Counter
from itertools import pairwise
from pathlib import Path

import msgspec

from opmatrix.model.names import parse_kernel
from opmatrix.rankings.columns import Entry
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import read_json

_CALLS = "# of Calls"
_RULE = re.compile(r"\s*-{4,}(?: +-{4,})+\s*")
_TRACE = re.compile(rb'"traceEvents"\s*:|"ph"\s*:')
_HEAD = 1 << 16


class _Event(msgspec.Struct):
    name: str = ""
    ph: str = ""
    cat: str = "cpu_op"


class _Trace(msgspec.Struct):
    events: list[_Event] = msgspec.field(name="traceEvents")


def _is_operator(name: str) -> bool:
    """The others are autograd's nodes, device kernels and the user's own ranges."""
    kernel = parse_kernel(name.removesuffix("...")) if "::" in name else None
    return kernel is not None and kernel.namespace not in ("autograd", "torch", "profiler")


def is_profiler_table(text: str) -> bool:
    return any(_CALLS in title and _RULE.fullmatch(rule) for title, rule in pairwise(text.split("\n")))


def read_profiler_table(text: str, place: str) -> list[Entry]:
    """Cells hold single spaces, and have at least two between them. Columns after the calls may hold anything."""
    entries, column = [], None
    for number, line in enumerate(text.split("\n"), 1):
        cells = re.split(r"\s{2,}", line.strip())
        if _CALLS in cells:
            column = cells.index(_CALLS)
        elif column is not None and _is_operator(cells[0]):
            calls = cells[column] if column < len(cells) else ""
            if not re.fullmatch(r"[0-9]{1,18}", calls):
                raise OpmatrixError(
                    f"{place}:{number}: `{_CALLS}` is missing. Save the table without wrapping its lines."
                )
            entries.append(Entry(cells[0], int(calls)))
    return entries


def is_chrome_trace(path: Path) -> bool:
    if not path.is_file():
        return False  # a look into a pipe would use it up
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            return bool(_TRACE.search(file.read(_HEAD)))
    except (OSError, EOFError, zlib.error):
        return False  # reading it as text will say what is wrong


def read_chrome_trace(path: Path) -> list[Entry]:
    try:
        trace = msgspec.json.decode(read_json(path, "Chrome trace"), type=_Trace | list[_Event])
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise OpmatrixError(f"{path}: not a whole Chrome trace ({error}). Export it again.") from None
    events = trace.events if isinstance(trace, _Trace) else trace
    counts = Counter(event.name for event in events if event.ph == "X" and event.cat in ("cpu_op", "Operator"))
    return [Entry(name, calls) for name, calls in counts.items() if _is_operator(name)]
