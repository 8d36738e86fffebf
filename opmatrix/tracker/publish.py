"""Updating a body that others may be editing, in a file or on GitHub."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import MEGABYTE, Decoded, decode, read_bytes, real_path, unix_lines, write_atomically
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import printable
from opmatrix.tracker.changes import id_of
from opmatrix.tracker.issues import IssueBody
from opmatrix.tracker.merge import Merged
from opmatrix.tracker.state import unpack_comment, unposted_field

FILE_LIMIT = 4 * MEGABYTE
_ROUNDS = 12
_LOCK_WAIT = 60
_STATE_DATA = re.compile(r"(?<=opmatrix:state )((?:folded )?[A-Za-z0-9+/]{24})[A-Za-z0-9+/=]+(?: unposted=\S+)*")


class FileBody:
    """A Markdown file, which keeps its encoding and its line ends."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.place = str(path)
        self._path = path
        self._create = create
        self._decoded = Decoded("", "utf-8", b"")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        from filelock import SoftFileLock, Timeout

        # A soft lock leaves no file behind, and holds on a network drive.
        real = real_path(self._path)
        lock = SoftFileLock(real.with_name(f".{real.name[:60]}.opmatrix-lock"))
        try:
            if not real.parent.is_dir():
                raise OpmatrixError(f"{self.place}: cannot write: there is no such folder. Nothing was changed.")
            lock.acquire(timeout=_LOCK_WAIT)
        except Timeout:
            raise OpmatrixError(
                f"{self.place} is locked by another run. If none is running, delete {lock.lock_file}."
            ) from None
        except OSError as error:
            raise OpmatrixError(f"{self.place}: cannot write: {error.strerror}. Nothing was changed.") from None
        try:
            yield
        finally:
            lock.release()

    def read(self) -> str:
        if self._path.exists():
            self._decoded = decode(read_bytes(self._path, "Markdown file", FILE_LIMIT), self.place)
        elif not self._create:
            raise OpmatrixError(f"{self.place}: there is no such file. Check the path, or add --create.")
        return self._decoded.text

    def write(self, text: str) -> bool:
        write_atomically(self._path, self._decoded.encode(text))
        return True


Body = FileBody | IssueBody
"""Each can be `locked` against other runs, `read`, and written. A `write` that returns False asks for another try."""


class Update(Struct, frozen=True):
    before: str
    merged: Merged

    @property
    def changed(self) -> bool:
        return self.merged.body != self.before


def store(body: Body, planned: Update, plan_again: Callable[[str], Update]) -> Update:
    """Write, but only straight after a read that found the body as it was. Otherwise plan again."""
    sent: Update | None = None
    with body.locked():
        for _ in range(_ROUNDS):
            text = body.read()
            if text != planned.before:
                planned = plan_again(text)
            elif body.write(planned.merged.body):
                return planned
            else:
                sent = planned
            if not planned.changed:
                return sent or planned  # a write can take effect although its reply is lost
    raise OpmatrixError(f"{body.place} keeps changing while it is being merged. Run again in a moment.")


def post_comments(issue: IssueBody, done: Update) -> int:
    """Post the comments that the body holds, unless they have arrived, and then drop them from it."""
    posted = 0
    for packed in done.merged.unposted:
        comment = unpack_comment(packed)
        left_over = packed in done.before
        if not (left_over and any(id_of(comment) in found for found in issue.comments())):
            issue.post(comment)
            posted += 1

    def without_comments(text: str) -> Update:
        cleared = text
        for packed in done.merged.unposted:
            cleared = cleared.replace(unposted_field(packed), "")
        return Update(text, replace(done.merged, body=cleared))

    if done.merged.unposted:
        store(issue, without_comments(done.merged.body), without_comments)
    return posted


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
