"""The workspaces behind the Python API: one for each set of options, built on first use."""

import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from opmatrix.project.checkout import checkout_files
from opmatrix.project.settings import FIELDS, SELECTORS, Field, Settings
from opmatrix.project.workspace import Workspace
from opmatrix.system.errors import OpmatrixError, suggest_choices

KEYWORDS = {field.name: field for field in FIELDS.values() if field.name not in (*SELECTORS, "transforms")}
"""The API takes the operators and the transforms as arguments of their own."""


def shared_workspace(options: Mapping[str, Any]) -> Workspace:
    settings = _settings(options)
    files = [settings.exemptions, *settings.snapshot, *settings.usage, *checkout_files(settings)]
    return _shared(settings, tuple(_stamp(Path(file)) for file in files if file))


@lru_cache(maxsize=8)
def _shared(settings: Settings, stamps: tuple[object, ...]) -> Workspace:
    """`stamps` is in the key, so that a notebook sees a file that was edited."""
    return Workspace(settings)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _settings(options: Mapping[str, Any]) -> Settings:
    values = {"cache_dir": os.environ.get("OPMATRIX_CACHE_DIR") or None}
    for name, value in options.items():
        if name not in KEYWORDS:
            raise TypeError(f"unknown option {name!r}.{suggest_choices(name, KEYWORDS)}")
        if value is not None:
            values[name] = _plain(KEYWORDS[name], value)
    try:
        return msgspec.convert(values, Settings, dec_hook=lambda kind, value: kind(value).expanduser().absolute())
    except msgspec.ValidationError as error:
        raise OpmatrixError(f"bad option: {error}. docs/python-api.md lists what each takes.") from None


def _plain(field: Field, value: Any) -> Any:
    if field.name in ("device", "dtype"):
        return str(value)  # a torch.device or torch.dtype prints as the options spell it
    if not field.repeatable:
        return value
    several = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in several]
