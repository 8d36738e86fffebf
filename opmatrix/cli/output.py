"""Where a command's result goes, in which format, and the checks that keep `-o` from destroying anything."""

import contextlib
import errno
import functools
import os
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import click

from opmatrix.cli.options import PATH
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import (
    MEGABYTE,
    decode,
    open_descriptor,
    read_bytes,
    real_path,
    refuse_if_output,
    reserve_output,
    write_atomically,
)
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import json_text
from opmatrix.views.layout import lay_out
from opmatrix.views.page import Page

_BY_ENDING = {
    ".md": "markdown",
    ".markdown": "markdown",
    ".html": "html",
    ".htm": "html",
    ".csv": "csv",
    ".json": "json",
}
_LARGEST_TRACKER = 16 * MEGABYTE
_WORDS = ("ops", "transforms", "output_format", "words", "labels")
"""Parameters that name no file: `explain cat --repro -o cat.py` reads nothing."""
_ROWS_AS_TEXT = 25


def format_option(*formats: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Add `--format` to a command, which receives it as `output_format`. The first of `formats` is the default."""
    help_text = f"How to print the result (default: by the ending of the -o file, else {formats[0]})."

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @click.option("--format", "output_format", type=click.Choice(formats, case_sensitive=False), help=help_text)
        @functools.wraps(function)
        def wrapper(output_format: str | None, **values: Any) -> Any:
            by_ending = _BY_ENDING.get(values["output"].suffix.lower()) if values["output"] else None
            return function(
                output_format=output_format or (by_ending if by_ending in formats else formats[0]), **values
            )

        return wrapper

    return decorate


def output_option(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `-o` to a command, which receives it as `output`."""
    help_text = "Write to this file, atomically; `-` is stdout."
    return click.option("-o", "--output", type=PATH, metavar="FILE", help=help_text)(
        guarding_output("output")(function)
    )


def emit(text: str, output: Path | None = None) -> None:
    """Write to a file atomically, or to stdout. Files and pipes get UTF-8, whatever the locale."""
    if text and not text.endswith("\n"):
        text += "\n"
    data = text.encode(errors="backslashreplace")
    if output is not None and str(output) != "-" and open_descriptor(output) != 1:
        write_atomically(output, data)
        return
    try:
        if sys.stdout.isatty() or not hasattr(sys.stdout, "buffer"):
            sys.stdout.write(text)
        else:
            sys.stdout.flush()
            sys.stdout.buffer.write(data)
        sys.stdout.flush()
    except OSError as error:
        if error.errno == errno.EPIPE or (error.errno == errno.EINVAL and sys.platform == "win32"):
            return  # The reader has closed the pipe. Go on, so that a gate still sets the exit status.
        raise OpmatrixError(f"cannot write to stdout: {error.strerror}.") from None


def fail_gate(message: str) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(1)


def guarding_output(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Check, before a command does any work, that the file in its parameter `name` can safely be replaced."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(*args: Any, **values: Any) -> Any:
            output: Path | None = values[name]
            if output is None or str(output) == "-" or open_descriptor(output) is not None or not _exists(output):
                return function(*args, **values)
            _refuse_stored_work(output)
            given = [value for key, value in click.get_current_context().params.items() if key not in (name, *_WORDS)]
            with reserve_output(output):
                for path in _files_named([*given, output.with_name("pyproject.toml")]):
                    refuse_if_output(path)
                return function(*args, **values)

        return guarded

    return decorate


def _exists(output: Path) -> bool:
    """Whether a file would be replaced. Raises where none can be written."""
    try:
        mode = output.stat().st_mode
    except FileNotFoundError:
        mode = 0
    except OSError as error:
        raise OpmatrixError(f"{output}: cannot write: {error.strerror}. Nothing was changed.") from None
    folder = real_path(output).parent
    if stat.S_ISDIR(mode):
        raise OpmatrixError(f"{output}: cannot write: it is a folder. Name a file.")
    if not folder.is_dir():
        raise OpmatrixError(f"{output}: cannot write: its folder does not exist. Create it first.")
    if (stat.S_ISREG(mode) or not mode) and not os.access(folder, os.W_OK):
        raise OpmatrixError(f"{output}: cannot write: its folder is read-only. Name another file.")
    return stat.S_ISREG(mode)


def _refuse_stored_work(output: Path) -> None:
    """Refuse a usage database or a tracker, whose name is easily given to `-o` by mistake."""
    from opmatrix.tracer.database import is_database

    if is_database(output):
        raise OpmatrixError(f"{output}: this is a database, and the output would replace it. Name another file.")
    text = ""
    with contextlib.suppress(OpmatrixError):  # A file that is binary or this large is no tracker.
        text = decode(read_bytes(output, "output", _LARGEST_TRACKER), str(output)).text
    if "<!--" in text and _holds_tracker(text):
        raise OpmatrixError(
            f"{output}: it holds a tracker, and the output would replace its notes. "
            "Name another file, or update it with `opmatrix issue --body-file`."
        )


def _holds_tracker(text: str) -> bool:
    from opmatrix.tracker.markers import find_blocks

    try:
        return bool(find_blocks(text, "").blocks)
    except OpmatrixError:
        return True  # Its markers are damaged, but its notes are still there.


def _files_named(value: Any) -> Iterator[Path]:
    """The files that an option's value may name, also as `FILE.py:NAME` or `module:name`, which Python imports."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _files_named(item)
    elif isinstance(value, str):
        word = value.rpartition(":")[0] or value
        yield from (Path(word), Path(word.replace(".", os.sep) + ".py"))


def page_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--limit`, `--format` and `-o` to a command."""
    limit_help = f"Rows in each table; 0 is all (default: {_ROWS_AS_TEXT} as text, all in Markdown). JSON holds all."
    function = format_option("text", "markdown", "html", "json")(output_option(function))
    return click.option("--limit", type=click.IntRange(0), metavar="N", help=limit_help)(function)


def emit_page(document: object, page: Page, output_format: str | None, limit: int | None, output: Path | None) -> None:
    """Print a page, or in JSON the document that it was made from. `limit=0` shows every row."""
    if limit is None:
        limit = _ROWS_AS_TEXT if output_format == "text" else 0
    if output_format == "json":
        emit(json_text(document), output)
    else:
        emit(lay_out(page, output_format, Terminal.for_output(output), limit), output)
