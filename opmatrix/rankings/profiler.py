"""What `torch.profiler` writes: the table of `key_averages()`, and a Chrome trace."""

import gzip
import re
import zlib
from functools import cache
from itertools import pairwise
from pathlib import Path

import msgspec

from opmatrix.model.names import parse_kernel
from opmatrix.rankings.counts import Counts
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import read_json
from opmatrix.system.text import percent, plural

_CALLS = "# of Calls"
_SHARE = "Self CPU %"
_OVERLOAD = "Overload Name"
_DEFAULT_ROW_LIMIT = 100
_RULE = re.compile(r"\s*-{4,}(?: +-{4,})+\s*")
_TRACE = re.compile(rb'"traceEvents"\s*:|"ph"\s*:')
_HEAD = 1 << 16


class _Event(msgspec.Struct):
    name: str = ""
    ph: str = ""
    cat: str = "cpu_op"


class _Trace(msgspec.Struct):
    events: list[_Event] = msgspec.field(name="traceEvents")


@cache
def _is_operator(name: str) -> bool:
    """Whether an event is an operator, and not an autograd node, a device kernel or a range that the user named."""
    kernel = parse_kernel(name.removesuffix("...")) if "::" in name else None
    return kernel is not None and kernel.namespace not in ("autograd", "torch", "profiler")


def is_profiler_table(text: str) -> bool:
    return _CALLS in text and any(
        _CALLS in line and _RULE.fullmatch(below) for line, below in pairwise(text.split("\n"))
    )


def read_profiler_table(text: str, place: str) -> Counts:
    """Add up the calls in each table of the text. Cells have at least two spaces between them, and one inside."""
    counts = Counts()
    titles: list[str] = []
    tables: list[list[float]] = []  # for each table, each row's share of the time
    for number, line in enumerate(text.split("\n"), 1):
        cells = re.split(r"\s{2,}", line.strip())
        if _CALLS in cells:
            titles = cells
            tables.append([])
        if not titles:
            continue
        if _OVERLOAD in titles and len(cells) > 1 and cells[1].endswith("%"):
            cells.insert(1, "")  # the default overload has no name, so its cell is blank
        row = dict(zip(titles, cells, strict=False))
        if share := re.fullmatch(r"([0-9]+\.[0-9]+)%", row.get(_SHARE, "")):
            tables[-1].append(float(share[1]))
        if _is_operator(cells[0]):
            if not re.fullmatch(r"[0-9]{1,18}", row.get(_CALLS, "")):
                remedy = "Save the table without wrapping its lines."
                raise OpmatrixError(f"{place}:{number}: `{_CALLS}` is missing. {remedy}")
            counts.add(cells[0], int(row[_CALLS]))
    if not tables:
        raise OpmatrixError(f"{place}: the title `{_CALLS}` runs into other text. Save the table as it was printed.")
    for shares in tables:
        _check_rows_are_complete(shares, place)
    return counts


def _check_rows_are_complete(shares: list[float], place: str) -> None:
    """`table()` stops at `row_limit` rows and does not say so, but the shares of a whole table add up to 100%.

    A table that the default limit cut is refused. Any other limit was the user's choice, and gets a warning.
    """
    is_cut = bool(shares) and 0 < sum(shares) < 100 - 0.005 * len(shares) - 1e-6  # each share is rounded to 0.01
    rows = f"{place}: the table has {plural(len(shares), 'row')}"
    remedy = "Write all of them with `table(row_limit=-1)`."
    if is_cut and len(shares) == _DEFAULT_ROW_LIMIT:
        raise OpmatrixError(f"{rows}, since `table()` stops there by default, so operators are missing. {remedy}")
    if is_cut:
        warn(f"{rows}, with {percent(sum(shares) / 100)} of the time, so operators are missing. {remedy}")
    elif len(shares) == _DEFAULT_ROW_LIMIT:
        warn(f"{rows}, and `table()` stops there by default, so operators may be missing. {remedy}")


def is_chrome_trace(path: Path) -> bool:
    if not path.is_file():
        return False  # reading the start of a pipe would consume it
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            return bool(_TRACE.search(file.read(_HEAD)))
    except (OSError, EOFError, zlib.error):
        return False  # reading it as text will say what is wrong


def read_chrome_traces(path: Path) -> Counts:
    """Add up one trace, or the folder of them that `tensorboard_trace_handler` writes."""
    files = sorted([*path.rglob("*.pt.trace.json"), *path.rglob("*.pt.trace.json.gz")]) if path.is_dir() else [path]
    if not files:
        raise OpmatrixError(f"{path}: this folder holds no *.pt.trace.json of torch.profiler. Name a usage file.")
    counts = Counts()
    for file in files:
        try:
            trace = msgspec.json.decode(read_json(file, "Chrome trace"), type=_Trace | list[_Event])
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise OpmatrixError(f"{file}: not a whole Chrome trace ({error}). Export it again.") from None
        for event in trace.events if isinstance(trace, _Trace) else trace:
            if event.ph == "X" and event.cat in ("cpu_op", "Operator") and _is_operator(event.name):
                counts.add(event.name, 1)
    return counts
