"""The format that an output file's name asks for."""

from collections.abc import Collection
from pathlib import Path

_BY_ENDING = {
    ".md": "markdown",
    ".markdown": "markdown",
    ".html": "html",
    ".htm": "html",
    ".csv": "csv",
    ".json": "json",
}


def format_of(output: Path | None, formats: Collection[str]) -> str | None:
    wanted = _BY_ENDING.get(output.suffix.lower()) if output else None
    return wanted if wanted in formats else None
