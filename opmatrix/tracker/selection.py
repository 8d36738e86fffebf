"""The operators, transforms and ranking that a block tracks, so that a later run need not name them again."""

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.names import is_glob
from opmatrix.project.settings import Settings
from opmatrix.project.workspace import Workspace
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.text import first_few, one_line

_SHIPPED_RANKINGS = ("github", "models")
_A_FILE = "file"
_MOST = 0.9
"""A block with this much of the default selection was made without one, on this torch or a near one."""


class BlockSelection(Struct, frozen=True, omit_defaults=True):
    top: str | None = None
    all: bool = False
    ops: tuple[str, ...] = ()
    transforms: tuple[str, ...] = ()
    usage: tuple[str, ...] = ()
    """A path is neither published in an issue nor taken from one, so any file is just `file`."""
    weight: str = "calls"
    from_rows: bool = False
    """Format 1 kept no options, so there `ops` are the rows that the block had."""

    @classmethod
    def of(cls, settings: Settings) -> "BlockSelection":
        usage = tuple(source if source in _SHIPPED_RANKINGS else _A_FILE for source in settings.usage)
        return cls(settings.top, settings.all, settings.ops, settings.transforms, usage, settings.weight)

    def complete(self, settings: Settings, place: str) -> Settings:
        """The settings, with whichever of the operators, the transforms and the ranking they leave out."""
        if not settings.usage:
            if not set(self.usage) <= set(_SHIPPED_RANKINGS):
                raise OpmatrixError(
                    f"{place}: this block is ranked by a usage file, whose path it does not keep. "
                    "Give that --usage again, or --usage github. Nothing was written."
                )
            weight = self.weight if settings.weight == "calls" else settings.weight
            settings = replace(settings, usage=self.usage, weight=weight)
        settings = replace(settings, transforms=settings.transforms or self.transforms)
        if settings.top is not None or settings.all or settings.ops:
            return settings
        return self._with_operators(settings) if self.ops else replace(settings, top=self.top, all=self.all)

    def _with_operators(self, settings: Settings) -> Settings:
        workspace = Workspace(settings)
        # This torch may lack an operator that an earlier one had.
        known = tuple(name for name in self.ops if is_glob(name) or workspace.names.resolve(name))
        if self.from_rows and known:
            default = workspace.select(settings).rows
            if len(set(default) & set(known)) >= _MOST * len(default):
                return settings
            if set(workspace.ranking.top(len(known))) == set(known):
                return replace(settings, top=str(len(known)))
        return replace(settings, ops=known or self.ops)

    def flags_beyond(self, given: "BlockSelection") -> str:
        """The flags that `given` lacks, such as `--top 125 --usage models`."""
        flags = []
        for name in self.__struct_fields__:
            if (value := getattr(self, name)) != getattr(given, name):
                shown = first_few(value, 4) if isinstance(value, tuple) else "" if value is True else value
                flags.append(f"--{name} {shown}")
        return one_line(" ".join(flags))
