"""exemptions.toml: cells that are decided by hand, factories, and the names to ignore."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Struct

from opmatrix.model.causes import Cause
from opmatrix.model.names import expand_prefix, short_name
from opmatrix.model.records import Build, Measurement, device_type, warn_about_device_typo
from opmatrix.model.transforms import TRANSFORMS, Transform, transform_named
from opmatrix.model.verdict import Support
from opmatrix.system.errors import OpmatrixError, suggest_choices, warn
from opmatrix.system.files import TOML_LIMIT, parse_toml, read_text, readable
from opmatrix.system.package import bundled

VERSION = 1
T = TypeVar("T", bound=Struct)
W = TypeVar("W", bound=str)

Kind = Literal["override", "test", "by_design"]
# Expressions such as `vmap(hessian)` cannot all be listed. Their exemptions are kept under these two names: the first
# for every expression that batches, and the second for the others.
_BATCHING, _ALL = "batching", "all"
_GROUPS = {
    _ALL: (*TRANSFORMS, _BATCHING, _ALL),
    _BATCHING: (*(name for name, transform in TRANSFORMS.items() if transform.batched), _BATCHING),
}
_DESIGNED_CAUSES = (
    *(Cause.DATA_DEPENDENT, Cause.RANDOMNESS, Cause.MUTATION, Cause.FALLBACK),
    *(Cause.NO_BATCHING_RULE, Cause.NO_FORWARD_AD, Cause.NO_DERIVATIVE, Cause.MISSING_KERNEL),
)


class _Entry(Struct, forbid_unknown_fields=True):
    operators: list[str]
    transforms: list[str]
    reason: str
    kind: str = "override"
    causes: list[str] = []
    declared: bool = True
    support: str = "yes"
    torch: str = ""
    devices: list[str] = []
    link: str = ""


class _Factories(Struct, forbid_unknown_fields=True):
    exempt: list[str] = []
    need_no_opinfo: list[str] = []
    kind: str = "override"
    reason: str = "It takes no tensor, so a transform has nothing to act on."


class _Ignore(Struct, forbid_unknown_fields=True):
    funnel: list[str] = []
    ranking: list[str] = []


class _Document(Struct, forbid_unknown_fields=True):
    version: int = VERSION
    exempt: list[Any] = []
    factories: dict[str, Any] = {}
    ignore: dict[str, Any] = {}


class Exemption(Struct, frozen=True):
    """One entry of an exemptions file, after it was checked."""

    operators: tuple[str, ...]
    transforms: tuple[str, ...]
    reason: str
    place: str
    shipped: bool
    support: Support = Support.YES
    cause: Cause = Cause.EXEMPT
    torch: str = ""
    devices: tuple[str, ...] = ()
    link: str = ""
    kind: Kind = "override"
    designed_causes: tuple[Cause, ...] = ()
    """For `by_design`: only failures of these causes are meant, since other calls can be supported."""
    declared: bool = True
    """Whether it decides the cell under `--evidence declared`."""

    def covers(self, measurement: Measurement | None) -> bool:
        """Whether this entry marks a cell's No as by design. Without a measurement, the No is a declared one."""
        if self.kind != "by_design" or not self.designed_causes:
            return self.kind == "by_design"
        if not (measurement and (failure := measurement.failure)):
            return False
        if failure.cause in self.designed_causes:
            return True
        # A cell keeps only one error, but lists the kernels of all its failures. A second kernel is a real gap.
        return failure.reason in self.designed_causes and set(measurement.kernels) <= {failure.kernel}

    def applies_to(self, build: Build, device: str) -> bool:
        if self.devices and device_type(device) not in self.devices:
            return False
        if not self.torch:
            return True
        from packaging.specifiers import SpecifierSet

        # A nightly, a source build or a vendor's build of 2.4 counts as 2.4.
        release = re.match(r"[0-9]+(?:\.[0-9]+)*", build.version)
        return release is not None and release[0] in SpecifierSet(self.torch)


class Exemptions(Struct, frozen=True):
    entries: tuple[Exemption, ...]
    need_no_opinfo: frozenset[str]
    ignored_in_funnel: frozenset[str]
    """Full API names, or globs over them."""
    ignored_in_ranking: frozenset[str]

    def cells(
        self, build: Build, device: str, resolve: Callable[[str], str | None]
    ) -> dict[tuple[str, str], Exemption]:
        """The exemption of each (operator, transform) on this build. A user's entry replaces a shipped one."""
        found: dict[tuple[str, str], Exemption] = {}
        for entry in self.entries:
            if not entry.applies_to(build, device):
                continue
            for spelling in entry.operators:
                row = resolve(spelling)
                if row is None:
                    if not entry.shipped:
                        warn(f"{entry.place}: torch {build.version} has no operator {spelling!r}; it is left out.")
                    continue
                for transform in entry.transforms:
                    _refuse_contradiction(found.get((row, transform)), entry, f"{row} under {transform}")
                    found[row, transform] = entry
        return found


def exemption_of(cells: Mapping[tuple[str, str], Exemption], row: str, transform: Transform) -> Exemption | None:
    """The entry for a cell. An expression that has none of its own takes that of `batching` or `all`."""
    column = transform.column
    found = cells.get((row, column))
    return found if found or column in TRANSFORMS else cells.get((row, _BATCHING if transform.batched else _ALL))


def _refuse_contradiction(earlier: Exemption | None, entry: Exemption, cell: str) -> None:
    if earlier is None or earlier.shipped != entry.shipped:
        return
    before, now = (one.support if one.kind == "override" else one.kind for one in (earlier, entry))
    if before != now:
        raise OpmatrixError(
            f"{entry.place}: says {now} for {cell}, which contradicts {earlier.place} "
            f"({before}). Remove one, or keep them apart with `torch` or `devices`."
        )


def load_exemptions(user_file: Path | None = None) -> Exemptions:
    shipped = _read(bundled("exemptions.toml"), "exemptions.toml", shipped=True)
    if user_file is None or (user_file.exists() and user_file.samefile(bundled("exemptions.toml"))):
        return shipped
    own = _read(user_file, readable(user_file), shipped=False)
    return Exemptions(
        shipped.entries + own.entries,
        shipped.need_no_opinfo | own.need_no_opinfo,
        shipped.ignored_in_funnel | own.ignored_in_funnel,
        shipped.ignored_in_ranking | own.ignored_in_ranking,
    )


def _read(path: Path, name: str, *, shipped: bool) -> Exemptions:
    text = read_text(path, "exemptions file", TOML_LIMIT)
    table = parse_toml(text, path)
    if table.get("version", VERSION) != VERSION:
        newer = isinstance(table["version"], int) and table["version"] > VERSION
        remedy = "Upgrade opmatrix" if newer else f"Write `version = {VERSION}`"
        raise OpmatrixError(f"{name}: format version {table['version']!r} is not known; {VERSION} is. {remedy}.")
    if not table:
        warn(f"{name}: this exemptions file is empty.")
    if isinstance(table.get("exempt"), dict):
        raise OpmatrixError(f"{name}: [exempt] is not a list of entries. Write [[exempt]], with two brackets.")
    document = _convert(table, _Document, name)
    factories = _convert(document.factories, _Factories, f"{name}, [factories]")
    ignore = _convert(document.ignore, _Ignore, f"{name}, [ignore]")
    entries = [
        _exemption(_convert(entry, _Entry, place), place, shipped)
        for entry, place in zip(document.exempt, _places(text, name, len(document.exempt)), strict=True)
    ]
    place = f"{name}, [factories]"
    kind = _choice(factories.kind, get_args(Kind), f"{place}: `kind`")
    factory = Exemption(
        tuple(factories.exempt), _GROUPS[_ALL], factories.reason, place, shipped, cause=Cause.FACTORY, kind=kind
    )
    in_funnel = frozenset(api for spelling in ignore.funnel for api in _api_names(spelling))
    in_ranking = frozenset(map(_ranking_name, ignore.ranking))
    return Exemptions((factory, *entries), frozenset(factories.need_no_opinfo), in_funnel, in_ranking)


def _ranking_name(spelling: str) -> str:
    return expand_prefix(short_name(spelling.strip()))


def _api_names(spelling: str) -> list[str]:
    """The APIs that an entry of `[ignore] funnel` means. A bare name stands for both the function and the method."""
    spelling = spelling.strip()
    if spelling.startswith(("torch.", "*")):
        return [spelling]
    name = _ranking_name(spelling)
    return [f"torch.Tensor.{name}"] + ([] if spelling.startswith("Tensor.") else [f"torch.{name}"])


def _places(text: str, name: str, count: int) -> list[str]:
    """The file and line of each entry. TOML parsers keep no positions, so the headers are found in the text."""
    header = re.compile(r"\s*\[\[\s*exempt\s*\]\]")
    lines = [number for number, line in enumerate(text.split("\n"), 1) if header.match(line)]
    if len(lines) == count:
        return [f"{name}:{line}" for line in lines]
    return [f"{name}, entry {number}" for number in range(1, count + 1)]


def _convert(table: Any, kind: type[T], place: str) -> T:
    keys = kind.__struct_fields__
    for key in table if isinstance(table, dict) else ():
        if key not in keys:
            raise OpmatrixError(f"{place}: unknown key {key!r}.{suggest_choices(key, keys, 'The keys here are')}")
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise OpmatrixError(f"{place}: {error}. docs/formats.md shows an example to follow.") from None


def _exemption(entry: _Entry, place: str, shipped: bool) -> Exemption:
    try:
        for key in ("operators", "transforms", "reason"):
            if not "".join(getattr(entry, key)).strip():
                raise OpmatrixError(f"`{key}` is empty. Fill it in.")
        support = _choice(entry.support, Support, "`support`")
        kind = _choice(entry.kind, get_args(Kind), "`kind`")
        causes = tuple(_choice(cause, _DESIGNED_CAUSES, "one of `causes`") for cause in entry.causes)
        if kind != "override" and support is not Support.YES:
            raise OpmatrixError(f'with kind = "{kind}" the run decides the support. Remove `support` or `kind`.')
        if causes and kind != "by_design":
            raise OpmatrixError('`causes` says which failures are by design. Add kind = "by_design", or remove it.')
        if entry.link and not entry.link.lower().startswith(("https://", "http://")):
            raise OpmatrixError(f"`link` is {entry.link!r}. Give an address that starts with https://.")
        _check_range(entry.torch)
        columns = [_GROUPS.get(name.strip().lower()) or [transform_named(name).column] for name in entry.transforms]
    except OpmatrixError as error:
        raise OpmatrixError(f"{place}: {error}") from None
    devices = tuple(device_type(device.strip().lower()) for device in entry.devices)
    for device in devices:
        warn_about_device_typo(device, place)
    return Exemption(
        tuple(entry.operators),
        tuple(dict.fromkeys(column for group in columns for column in group)),
        " ".join(entry.reason.split()),
        place,
        shipped,
        support,
        torch=entry.torch,
        devices=devices,
        link=entry.link,
        kind=kind,
        designed_causes=causes,
        declared=entry.declared,
    )


def _choice(word: str, choices: Iterable[W], key: str) -> W:
    by_word = {str(choice): choice for choice in choices}
    if (found := by_word.get(word.strip().lower().replace("-", "_").replace(" ", "_"))) is None:
        *others, last = (f'"{choice}"' for choice in by_word)
        raise OpmatrixError(f"{key} is {word!r}. Write {', '.join(others)} or {last}.")
    return found


def _check_range(versions: str) -> None:
    if versions:
        from packaging.specifiers import InvalidSpecifier, SpecifierSet

        try:
            SpecifierSet(versions)
        except InvalidSpecifier:
            raise OpmatrixError(f'`torch` is {versions!r}. Write a range such as ">=2.4,<2.15".') from None
