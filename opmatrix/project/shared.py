"""The workspaces behind the Python API: one for each set of options, built on first use."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from opmatrix.model.matrix import Matrix
from opmatrix.model.ranking import Weight
from opmatrix.model.rule import Evidence
from opmatrix.model.verdict import Verdict
from opmatrix.project.settings import Settings
from opmatrix.project.workspace import Workspace
from opmatrix.system.errors import OpmatrixError, suggest_choices

AnyPath = str | os.PathLike[str]
_REPEATABLE = ("usage", "snapshot", "skip_list", "imports", "opinfos")


class Options(TypedDict, total=False):
    """The command line's shared options, as keywords."""

    evidence: Evidence | None
    snapshot: AnyPath | Sequence[AnyPath] | None
    pytorch_root: AnyPath | None
    skip_list: AnyPath | Sequence[AnyPath] | None
    download: bool
    exemptions: AnyPath | None
    no_exemptions: bool
    usage: AnyPath | Sequence[AnyPath] | None
    weight: Weight
    device: str | None
    dtype: str | None
    thorough: bool
    imports: str | Sequence[str] | None
    opinfos: str | Sequence[str] | None
    jobs: int | None
    timeout: float | None
    cache_dir: AnyPath | None
    no_cache: bool


class SharedWorkspace:
    def __init__(self, settings: Settings) -> None:
        self.key = settings
        self.workspace = Workspace(settings)
        self.verdicts: dict[tuple[str, str], Verdict] = {}

    def matrix(self, rows: Sequence[str], transforms: Sequence[str]) -> Matrix:
        matrix = self.workspace.matrix(rows, transforms)
        self.verdicts.update(
            ((row.name, name), cell.verdict) for row in matrix.rows for name, cell in row.cells.items()
        )
        return matrix


def shared_workspace(options: Options) -> SharedWorkspace:
    settings = _settings(dict(options))
    files = [settings.exemptions, *settings.skip_list, *settings.snapshot, *settings.usage]
    return _shared(settings, tuple(_stamp(Path(file)) for file in files if file))


@lru_cache(maxsize=8)
def _shared(settings: Settings, stamps: tuple[object, ...]) -> SharedWorkspace:
    """`stamps` is in the key, so that a notebook sees a file that was edited."""
    return SharedWorkspace(settings)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _settings(options: dict[str, Any]) -> Settings:
    values = {"cache_dir": os.environ.get("OPMATRIX_CACHE_DIR") or None}
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"unknown option {name!r}.{suggest_choices(name, Options.__annotations__)}")
        if value is not None:
            values[name] = _plain(name, value)
    try:
        settings = msgspec.convert(values, Settings, dec_hook=lambda kind, value: kind(value).expanduser().absolute())
    except msgspec.ValidationError as error:
        raise OpmatrixError(f"bad option: {error}. docs/python-api.md lists what each takes.") from None
    if any(number is not None and not number > 0 for number in (settings.jobs, settings.timeout)):
        raise OpmatrixError("jobs and timeout must be above 0.")
    return settings


def _plain(name: str, value: Any) -> Any:
    if name in ("device", "dtype"):
        return str(value)  # a torch.device or torch.dtype prints as the options spell it
    if name not in _REPEATABLE:
        return value
    several = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(each) if isinstance(each, os.PathLike) else each for each in several]
