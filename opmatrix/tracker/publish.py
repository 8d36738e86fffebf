"""Updating a body that others may be editing, in a file or on GitHub."""

import re
from pathlib import Path
from typing import NamedTuple, Protocol

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import MEGABYTE, Decoded, decode, read_bytes, unix_lines, write_atomically
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import printable
from opmatrix.tracker.merge import Merged, Merger

FILE_LIMIT = 4 * MEGABYTE
_ROUNDS = 12
_STATE_DATA = re.compile(r"(?<=opmatrix:state )((?:folded )?[A-Za-z0-9+/]{24})[A-Za-z0-9+/=]+")


class Body(Protocol):
    place: str

    def read(self) -> str: ...

    def write(self, text: str) -> bool:
        """Replace the body. False asks for another read and another try."""


class FileBody:
    """A Markdown file, which keeps its encoding and its line ends."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.place = str(path)
        self._path = path
        self._create = create
        self._decoded = Decoded("", "utf-8", b"")

    def read(self) -> str:
        if self._path.exists():
            self._decoded = decode(read_bytes(self._path, "Markdown file", FILE_LIMIT), self.place)
        elif not self._create:
            raise OpmatrixError(f"{self.place}: there is no such file. Check the path, or add --create.")
        return self._decoded.text

    def write(self, text: str) -> bool:
        write_atomically(self._path, self._decoded.encode(text))
        return True


class Update(NamedTuple):
    before: str
    merged: Merged

    @property
    def changed(self) -> bool:
        return self.merged.body != self.before


def update(body: Body, merger: Merger, *, write: bool) -> Update:
    """Merge, and with `write` store the result, but only straight after a read that found the body as it was."""
    text = body.read()
    planned = Update(text, merger.merge(text, body.place))
    if not (write and planned.changed):
        return planned
    sent: Update | None = None
    for _ in range(_ROUNDS):
        text = body.read()
        if text == planned.before:
            if body.write(planned.merged.body):
                return planned
            sent = planned
            continue
        planned = Update(text, merger.merge(text, body.place))
        if not planned.changed:
            return sent or planned  # a write can take effect although its reply is lost
    raise OpmatrixError(f"{body.place} keeps changing while it is being merged. Run again in a moment.")


def diff_text(update: Update, place: str, terminal: Terminal) -> str:
    """A unified diff to read. The state comment is cut short, and control characters cannot reach the terminal."""
    from difflib import unified_diff

    before, after = (
        unix_lines(text).removesuffix("\n").split("\n") if text else [] for text in (update.before, update.merged.body)
    )
    styles = {"+": "green", "-": "red", "@": "dim"}
    return "".join(
        terminal.paint(printable(_STATE_DATA.sub(r"\1...", line)), styles.get(line[0], "")) + "\n"
        for line in unified_diff(before, after, place, f"{place} (updated)", n=2, lineterm="")
    )
