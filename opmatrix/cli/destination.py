"""Checking `-o` before any work is done: that it can be written, and that it would destroy nothing."""

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import (
    MEGABYTE,
    decode,
    open_descriptor,
    read_bytes,
    real_path,
    refuse_if_output,
    reserve_output,
)

_LARGEST_TRACKER = 16 * MEGABYTE
_WORDS = ("ops", "transforms", "output_format", "words", "labels")
"""Parameters that name no file: `explain cat --repro -o cat.py` reads nothing."""


def guarding_output(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a command whose parameter `name` is the file that it replaces."""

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
    """`trace -o usage.db` and `issue --body-file` make the same name an easy slip in the next command."""
    from opmatrix.tracer.database import is_database

    if is_database(output):
        raise OpmatrixError(f"{output}: this is a database, and the output would replace it. Name another file.")
    text = ""
    with contextlib.suppress(OpmatrixError):  # a tracker is text, and not this large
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
        return True  # its markers are damaged, and its notes are still there


def _files_named(value: Any) -> Iterator[Path]:
    """The files that options name, also as `FILE.py:NAME` or `module:name`. Python reads those, and not opmatrix."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _files_named(item)
    elif isinstance(value, str):
        word = value.rpartition(":")[0] or value
        yield from (Path(word), Path(word.replace(".", os.sep) + ".py"))
