"""The options that commands and the Python API share."""

from pathlib import Path

from msgspec import Struct

from opmatrix.model.declared import ANY_DEVICE
from opmatrix.model.ranking import WEIGHTS
from opmatrix.model.rule import Evidence
from opmatrix.system.errors import OpmatrixError

SELECTORS = ("top", "all", "ops")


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

    def __post_init__(self) -> None:
        chosen = [flag for flag in SELECTORS if getattr(self, flag)]
        if len(chosen) > 1:
            raise OpmatrixError(f"--{chosen[0]} and --{chosen[1]} both select operators. Give one of them.")
        if self.weight not in WEIGHTS:
            raise OpmatrixError(f'weight is {self.weight!r}. Give "calls" or "labels".')

    @property
    def narrowed_to(self) -> str:
        """What `--top` or `--ops` selects, such as `top 125`. Empty without them."""
        return f"top {self.top}" if self.top is not None else "chosen operators" if self.ops else ""

    @property
    def any_device(self) -> bool:
        return (self.device or "").strip().lower() == ANY_DEVICE

    @property
    def gives_test_files(self) -> bool:
        return bool(self.pytorch_root or self.skip_list or self.download)
