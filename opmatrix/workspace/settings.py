"""The options that commands and the Python API share."""

from pathlib import Path

from msgspec import Struct

from opmatrix.core.rule import Evidence


class Settings(Struct, frozen=True, kw_only=True):
    """None, and an empty tuple, stand for the default."""

    top: str | None = None
    all: bool = False
    ops: tuple[str, ...] = ()
    transforms: tuple[str, ...] = ()
    usage: tuple[str, ...] = ()
    weight: str = "calls"

    evidence: Evidence | None = None
    snapshot: tuple[str, ...] = ()
    pytorch_root: Path | None = None
    skip_list: tuple[Path, ...] = ()
    download: bool = False
    exemptions: Path | None = None
    no_exemptions: bool = False

    device: str | None = None
    dtype: str | None = None
    thorough: bool = False
    imports: tuple[str, ...] = ()
    opinfos: tuple[str, ...] = ()
    jobs: int | None = None
    timeout: float | None = None

    cache_dir: Path | None = None
    no_cache: bool = False

    @property
    def gives_test_files(self) -> bool:
        return bool(self.pytorch_root or self.skip_list or self.download)
