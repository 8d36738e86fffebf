"""Where a command's result goes."""

import errno
import sys
from pathlib import Path
from typing import NoReturn

import click

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import open_descriptor, write_atomically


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
            return  # the reader has what it wanted, and a gate still sets the exit status
        raise OpmatrixError(f"cannot write to stdout: {error.strerror}.") from None


def fail_gate(message: str) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(1)
