"""Text laid out for a terminal of any width, and progress on stderr."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from opmatrix.system.text import one_line

_CODES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33"}
_WIDTH_IN_A_PIPE = 120
_SECONDS_BETWEEN_LINES = 15


def _window_width() -> int:
    try:
        return os.get_terminal_size().columns
    except OSError:  # Windows calls NUL a terminal
        return 0


class Terminal(Struct, frozen=True):
    width: int = _WIDTH_IN_A_PIPE
    colour: bool = False

    @classmethod
    def of_stdout(cls) -> "Terminal":
        attached = sys.stdout.isatty()
        columns = os.environ.get("COLUMNS", "")
        width = int(columns) if columns.isdecimal() else _window_width() if attached else 0
        wanted = bool(os.environ.get("FORCE_COLOR")) or (attached and os.environ.get("TERM") != "dumb")
        return cls(max(width or _WIDTH_IN_A_PIPE, 20), wanted and not os.environ.get("NO_COLOR"))

    @classmethod
    def for_output(cls, output: Path | None) -> "Terminal":
        """The terminal for stdout, or for a file a plain one, so that its bytes do not depend on the window."""
        return cls.of_stdout() if output is None or str(output) == "-" else cls()

    def paint(self, text: str, style: str) -> str:
        return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if self.colour and style else text

    def wrap(self, text: str, indent: int = 0, label: str = "") -> str:
        """Fill `text` after `label`, with later lines under its first word. Long words such as paths stay whole."""
        head = " " * indent + label
        hanging = len(head) if len(head) <= self.width // 2 else indent + 2
        lines, fresh = [head], True
        for word in one_line(text).split(" "):
            if not fresh and len(lines[-1]) + 1 + len(word) > self.width:
                fits_further_left = indent + len(word) <= self.width < hanging + len(word)
                lines.append(word.rjust(self.width) if fits_further_left else " " * hanging + word)
            else:
                lines[-1] += word if fresh else " " + word
            fresh = False
        return "\n".join(lines).rstrip()

    def table(self, header: Sequence[str], rows: Sequence[Sequence[object]], align: str = "") -> str:
        """Aligned columns (`align` has `l` or `r` for each), or a paragraph a row where they do not fit."""
        cells = [[one_line(str(cell)) for cell in row] for row in (header, *rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        align = align.ljust(len(header), "l")
        before_last = sum(widths[:-1]) + 2 * len(widths[:-1])
        room_needed = widths[-1] if align[-1] == "r" else min(widths[-1], 24)
        if before_last + room_needed > self.width:
            return "\n".join(self.paragraph(cells[0], row) for row in cells[1:])
        lines = []
        for row in cells:
            padded = [
                cell.rjust(width) if side == "r" else cell.ljust(width)
                for cell, width, side in zip(row, widths, align, strict=True)
            ]
            line = "  ".join(padded).rstrip()
            lines.append(line if len(line) <= self.width else self.wrap(row[-1], label=line[:before_last]))
        return "\n".join([self.paint(lines[0], "bold"), *lines[1:]])

    def paragraph(self, header: Sequence[str], row: Sequence[str]) -> str:
        """One row of a table that does not fit."""
        rest = ", ".join(f"{name} {cell}" for name, cell in zip(header[1:], row[1:], strict=True) if cell)
        return f"{self.paint(one_line(row[0]), 'bold')}\n{self.wrap(rest, indent=2)}".rstrip()


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step: a bar on a terminal, and a line now and then elsewhere."""
    if not sys.stderr.isatty():
        yield _line_reporter(title, total)
        return
    import click

    with click.progressbar(length=total, label=title, show_pos=True, file=sys.stderr) as bar:
        yield lambda: bar.update(1)


def _line_reporter(title: str, total: int) -> Callable[[], None]:
    start = last_line = time.monotonic()
    done = 0

    def advance() -> None:
        nonlocal done, last_line
        done += 1
        now = time.monotonic()
        if now - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = now
            left = (now - start) / done * max(total - done, 0)
            print(f"{title}: {done}/{total}, about {left:.0f} s left", file=sys.stderr, flush=True)

    return advance
