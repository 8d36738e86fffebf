"""The shared options, declared once for flags, `OPMATRIX_*` variables, `[tool.opmatrix]` and the API's keywords."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, get_args, get_origin

import msgspec
from msgspec import Struct

from opmatrix.model.declared import ANY_DEVICE
from opmatrix.model.names import Names
from opmatrix.model.ranking import GITHUB, WEIGHTS, Ranking, Weight
from opmatrix.model.rule import Evidence
from opmatrix.system.errors import OpmatrixError, suggest_choices

if TYPE_CHECKING:
    import torch

SELECTORS = ("top", "all", "ops")


class Option(Struct, frozen=True):
    help: str
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    most: int = 0
    """For a number, the largest value. It must also be above 0."""
    names_files: bool = False
    """Each value is a file, or a word such as `models`."""


Words = tuple[str, ...]


class Settings(Struct, frozen=True, kw_only=True):
    """The options of one run. None, and an empty tuple, stand for the default."""

    top: Annotated[str | None, Option("The N most used operators, or a split such as 100+25.", "N")] = None
    all: Annotated[bool, Option("Every public out-of-place operator (the default).")] = False
    ops: Annotated[Words, Option("Operators in any spelling, or globs.", "NAME,...")] = ()
    transforms: Annotated[
        Words, Option("Names, expressions such as 'vmap(hessian)', or `all` (default: the usual twelve).", "NAME,...")
    ] = ()
    usage: Annotated[
        Words,
        Option(
            "Weigh by a trace, a file of counts, `models` or `github` (default: the mean of those two). Repeatable.",
            "SOURCE",
            names_files=True,
        ),
    ] = ()
    weight: Annotated[str, Option("Count calls, or the models and tests that use an operator.", None, WEIGHTS)] = (
        "calls"
    )

    evidence: Annotated[
        Evidence | None,
        Option(
            "What decides a cell (default: declared when test files are given, else both).", None, get_args(Evidence)
        ),
    ] = None
    snapshot: Annotated[
        Words,
        Option("Read a snapshot or a shipped release. Repeat it to merge shards.", "FILE|VERSION", names_files=True),
    ] = ()
    pytorch_root: Annotated[Path | None, Option("A PyTorch checkout, for its test files and docs.", "DIR")] = None
    skip_list: Annotated[tuple[Path, ...], Option("A test file to read. Repeatable.", "FILE")] = ()
    download: Annotated[bool, Option("Fetch the test files of this torch's commit from GitHub.")] = False
    exemptions: Annotated[Path | None, Option("Exemptions to lay over the shipped ones.", "FILE")] = None
    no_exemptions: Annotated[bool, Option("Let evidence alone decide every cell.")] = False

    polyfill: Annotated[bool, Option("Answer as if opmatrix.polyfill() were on.")] = False
    compile_backend: Annotated[str | None, Option("The backend of `compile` (default: torch's own).", "NAME")] = None
    device: Annotated[str | None, Option("Any torch device (default: cpu), or `any` when declared.", "DEVICE")] = None
    dtype: Annotated[str | None, Option("The dtype to probe at (default: float32).", "DTYPE")] = None
    thorough: Annotated[bool, Option("Probe every sample, with reference inputs and large magnitudes.")] = False
    edges: Annotated[bool, Option("Also probe edge inputs, whose failures are known issues.")] = False
    imports: Annotated[Words, Option("Import a backend or library first. Repeatable.", "MODULE")] = ()
    opinfos: Annotated[Words, Option("Add a library's OpInfos, or a custom_op. Repeatable.", "MODULE:NAME")] = ()
    jobs: Annotated[
        int | None, Option("Worker processes (default: one a core, up to 8; 1 on an accelerator).", "N", most=1024)
    ] = None
    timeout: Annotated[
        float | None,
        Option("How long one sample may run before it counts as hung (default: 60).", "SECONDS", most=86400),
    ] = None

    cache_dir: Annotated[Path | None, Option("Where to cache (default: the user's cache folder).", "DIR")] = None
    no_cache: Annotated[bool, Option("Collect and measure afresh, and keep nothing.")] = False

    def __post_init__(self) -> None:
        chosen = [flag for flag in SELECTORS if getattr(self, flag)]
        if len(chosen) > 1:
            raise OpmatrixError(f"--{chosen[0]} and --{chosen[1]} both select operators. Give one of them.")
        for field in FIELDS.values():
            value, option = getattr(self, field.name), field.option
            if value is not None and option.choices and value not in option.choices:
                raise OpmatrixError(f"{field.name} is {value!r}. Give one of {', '.join(option.choices)}.")
            if value is not None and option.most and not 0 < value <= option.most:
                raise OpmatrixError(f"{field.name} is {value!r}. Give a number above 0, and up to {option.most}.")

    @property
    def narrowed_to(self) -> str:
        """What `--top` or `--ops` selects, such as `top 125`. Empty without them."""
        return f"top {self.top}" if self.top is not None else "chosen operators" if self.ops else ""

    @property
    def has_own_usage(self) -> bool:
        """Whether `--usage` names programs, and not only PyTorch's count of all that is on GitHub."""
        return any(source != GITHUB for source in self.usage)

    @property
    def with_patterns(self) -> bool:
        """Whether the code patterns go with the selection. They do unless `--ops` picks some operators."""
        return not self.ops or "*" in self.ops

    def select(self, names: Names, ranking: Ranking) -> frozenset[str]:
        """The rows that `--ops` or `--top` stands for."""
        if self.top is None:
            return frozenset(names.select(self.ops))
        if not ranking.counts:
            raise OpmatrixError("--top needs a ranking, and this one is empty. Give one with --usage.")
        return frozenset(ranking.top(self.top))

    @property
    def any_device(self) -> bool:
        return (self.device or "").strip().lower() == ANY_DEVICE

    @property
    def gives_test_files(self) -> bool:
        return bool(self.pytorch_root or self.skip_list or self.download)


class Field(Struct, frozen=True):
    name: str
    type: Any
    """The type of one value, even if the option can be repeated."""
    repeatable: bool
    option: Option


def _field(name: str, annotation: Any) -> Field:
    declared, option = get_args(annotation)
    return Field(name, (get_args(declared) or [declared])[0], get_origin(declared) is tuple, option)


FIELDS = {
    "import" if name == "imports" else name.replace("_", "-"): _field(name, annotation)
    for name, annotation in Settings.__annotations__.items()
}
"""Each shared option, by its flag without the dashes."""


_File = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keywords of the Python API: the fields of `Settings` that select no operators and no transforms."""

    usage: _File | Sequence[_File] | None
    weight: Weight | None
    evidence: Evidence | None
    snapshot: _File | Sequence[_File] | None
    pytorch_root: _File | None
    skip_list: _File | Sequence[_File] | None
    download: bool
    exemptions: _File | None
    no_exemptions: bool
    polyfill: bool
    compile_backend: str | None
    device: "str | torch.device | None"
    dtype: "str | torch.dtype | None"
    thorough: bool
    edges: bool
    imports: str | Sequence[str] | None
    opinfos: str | Sequence[str] | None
    jobs: int | None
    timeout: float | None
    cache_dir: _File | None
    no_cache: bool


KEYWORDS = {field.name: field for field in FIELDS.values() if field.name in Options.__annotations__}


def settings_from(options: Options) -> Settings:
    """Check the keywords of the Python API, and make settings of them."""
    values: dict[str, Any] = {"cache_dir": os.environ.get("OPMATRIX_CACHE_DIR") or None}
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
