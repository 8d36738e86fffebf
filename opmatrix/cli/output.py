"""Where a command's result goes."""

import sys
from pathlib import Path
from typing import NoReturn

import click

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import write_atomically


def emit(text: str, output: Path | None = None) -> None:
    """Write to a file atomically, or to stdout. Files and pipes get UTF-8, whatever the locale."""
    if text and not text.endswith("\n"):
        text += "\n"
    data = text.encode(errors="backslashreplace")
    if output is not None and str(output) != "-":
        write_atomically(output, data)
        return
    try:
        if sys.stdout.isatty() or not hasattr(sys.stdout, "buffer"):
            sys.stdout.write(text)
        else:
            sys.stdout.flush()
            sys.stdout.buffer.write(data)
        sys.stdout.flush()
    except BrokenPipeError:
        pass  # the reader has what it wanted, and a gate still sets the exit status
    except OSError as error:
        raise OpmatrixError(f"cannot write to stdout: {error.strerror}.") from None


def fail_gate(message: str) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(1)
