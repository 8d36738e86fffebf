"""What changed between two matrices."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from opmatrix.model.causes import Cause, Word
from opmatrix.model.matrix import Basis
from opmatrix.model.ranking import Ranking
from opmatrix.model.records import Build, Measurement, ProbeSettings, minor_version
from opmatrix.model.rule import Cell
from opmatrix.model.triggers import describe_trigger
from opmatrix.model.verdict import KnownIssue, Source, Support, Verdict

# 0.1 filed a missing kernel under `raises`, so the two are equally bad.
_SEVERITY = {Cause.FALLBACK: 1, Cause.MISSING_KERNEL: 2, Cause.RAISES: 2, Cause.CRASH: 3, Cause.WRONG_RESULT: 4}


class ChangeKind(Word):
    REGRESSED = "regressed"
    FIXED = "fixed"
    FOUND = "found"
    """Worse than it was, but where the earlier side did not look: in a new variant, or by a stricter probe."""
    CHANGED = "changed"


class Method(Struct, frozen=True):
    """What one side measured, and how hard it looked."""

    build: str = ""
    """Equal on two sides that ran the same code. Empty when that is not known, as with a user's own modules."""
    opmatrix: str = "0.1.0"
    """The release whose probe ran."""
    thorough: bool = False

    @classmethod
    def of(cls, build: Build, settings: ProbeSettings, opmatrix: str) -> "Method":
        own_code = settings.imports or settings.opinfos
        ran = f"{build.version} {settings.device} {settings.dtype} {settings.polyfill}"
        return cls("" if own_code else ran, opmatrix, settings.thorough)

    def stricter_than(self, other: "Method") -> bool:
        return minor_version(self.opmatrix) > minor_version(other.opmatrix) or self.thorough > other.thorough


class CellRun(Struct, frozen=True, omit_defaults=True):
    """What a comparison needs of a cell, with no exemption over it."""

    support: Support
    cause: Cause
    source: Source = Source.MEASURED
    partial: bool = False
    edges: bool = False
    """Whether edge inputs were tried."""
    issues: tuple[tuple[str, Cause, str], ...] = ()
    """The trigger, cause and variant of each known issue."""
    variant: str = ""
    """The one that fails."""
    passed: int = 0
    """How many samples passed. The earlier side may leave it out."""


class CellChange(NamedTuple):
    kind: ChangeKind
    new_variant: bool = False
    new_triggers: tuple[str, ...] = ()
    """Those of the known issues that are new or worse."""
    fixed_triggers: tuple[str, ...] = ()


def method_of(basis: Basis) -> Method:
    return Method.of(basis.build, basis.settings or ProbeSettings(basis.device, basis.dtype), basis.opmatrix)


def run_verdict(cell: Cell) -> Verdict:
    """The verdict with no exemption, and with no declared Yes to cover for a run that does not decide."""
    return cell.measured if cell.measured and cell.unexempted.support else cell.unexempted


def run_of(cell: Cell) -> CellRun:
    verdict, measurement = run_verdict(cell), cell.measurement or Measurement()
    return CellRun(
        verdict.support,
        verdict.cause,
        verdict.source,
        verdict.partial,
        measurement.edges,
        tuple((issue.trigger, issue.cause, issue.variant) for issue in measurement.issues),
        measurement.failure.variant if measurement.failure else "",
        measurement.passed,
    )


def cell_change(
    old: CellRun, new: CellRun, methods: tuple[Method, Method], new_variants: Collection[str] = ()
) -> CellChange | None:
    """How a cell changed, if it did. `new_variants` are those of its operator that only the later side has."""
    if old == new:
        return None
    stricter = methods[1].stricter_than(methods[0]) or (old.source is Source.DECLARED and new.source is Source.MEASURED)
    same_code = bool(methods[0].build) and methods[0].build == methods[1].build
    # A cell keeps one failure, so it is the count of passes that vouches for the older variants.
    old_passes = old.passed or int(old.support is Support.YES)
    in_new_variant = new.support is Support.NO and new.variant in new_variants and new.passed >= old_passes
    old_ran = old.source is Source.MEASURED and old.cause is not Cause.NOT_DIFFERENTIABLE
    kind = _direction(old, new)
    if kind is ChangeKind.REGRESSED:
        # Whatever the probe, a cell in which nothing passes any more is broken, unless the code is the same.
        broken = new.support is Support.NO and not new.partial and not same_code and old_ran
        if in_new_variant or old.source is Source.EXEMPTION or (stricter and not broken):
            kind = ChangeKind.FOUND
    appeared = _worse_issues(old, new)
    fixed = _worse_issues(new, old) if new.edges and new.support is not Support.UNKNOWN else {}
    if old.edges and not stricter and any(variant not in new_variants for variant in appeared.values()):
        kind = ChangeKind.REGRESSED
    elif appeared and kind in (None, ChangeKind.CHANGED):
        kind = ChangeKind.FOUND
    elif fixed and kind is None:
        kind = ChangeKind.FIXED
    return CellChange(kind, in_new_variant, tuple(appeared), tuple(fixed)) if kind else None


def _direction(old: CellRun, new: CellRun) -> ChangeKind | None:
    if old.support is Support.UNKNOWN:
        return {Support.NO: ChangeKind.FOUND, Support.YES: ChangeKind.CHANGED}.get(new.support)
    if old.support is Support.YES:
        lost_derivative = old.cause is Cause.PASSED and new.cause is Cause.NOT_DIFFERENTIABLE
        return ChangeKind.REGRESSED if lost_derivative or not new.support else None
    if new.support is not Support.NO:
        return ChangeKind.FIXED if new.support else ChangeKind.CHANGED
    if old.cause not in _SEVERITY or new.cause not in _SEVERITY:
        return None if old.cause is new.cause else ChangeKind.CHANGED
    was, now = ((_SEVERITY[run.cause], not run.partial) for run in (old, new))
    return None if was == now else ChangeKind.REGRESSED if now > was else ChangeKind.CHANGED


def _worse_issues(one: CellRun, other: CellRun) -> dict[str, str]:
    """The variant for each trigger at which `other` fails worse than `one`. A No hides issues that are no worse."""
    hidden = _SEVERITY.get(one.cause, 0) if one.support is Support.NO and other.cause is not one.cause else 0
    known = {trigger: _SEVERITY.get(cause, 2) for trigger, cause, _ in reversed(one.issues)}
    return {
        trigger: variant
        for trigger, cause, variant in other.issues
        if _SEVERITY.get(cause, 2) > known.get(trigger, hidden)
    }


SCHEMA = 1


class Side(Struct, frozen=True):
    source: str
    torch: str
    device: str
    dtype: str
    evidence: str
    polyfill: bool
    method: Method


class ComparedCell(NamedTuple):
    verdict: Verdict
    """With no exemption over it."""
    run: CellRun
    root: str = ""


class Compared(NamedTuple):
    side: Side
    cells: Mapping[str, Mapping[str, ComparedCell]]
    """By operator, then by transform."""
    variants: Mapping[str, Collection[str]]
    """Of the operators for which they are known."""


class Change(Struct, frozen=True):
    operator: str
    transform: str
    usage: float
    before: Verdict
    after: Verdict
    new_variant: bool
    """Whether the failure that `after` shows is in a variant that the earlier torch has no OpInfo for."""
    newly_found: bool = False
    """Worse than it was, but where the earlier side did not look."""
    new_issues: tuple[KnownIssue, ...] = ()
    fixed_issues: tuple[KnownIssue, ...] = ()
    root: str = ""
    """Equal for changes that share a root cause."""


class OneSided(Struct, frozen=True):
    """An operator that only one side holds."""

    operator: str
    usage: float
    cells: dict[str, Support]


class Shift(Struct, frozen=True):
    """One transform, over the operators that both sides hold."""

    fixed: int
    regressed: int
    yes_usage_before: float
    yes_usage_after: float


class Diff(Struct, frozen=True):
    schema: int
    before: Side
    after: Side
    compared: int
    """How many operators both sides hold."""
    summary: dict[str, Shift]
    regressed: tuple[Change, ...]
    fixed: tuple[Change, ...]
    changed: tuple[Change, ...]
    """Failures that are newly found or milder than they were, and other moves to or from Unknown."""
    added: tuple[OneSided, ...]
    removed: tuple[OneSided, ...]
    accepted: tuple[Change, ...] = ()
    """Regressions that the baseline holds. They are not in `regressed`."""


def compare(before: Compared, after: Compared, transforms: Sequence[str], ranking: Ranking) -> Diff:
    old, new = before.cells, after.cells
    common = ranking.most_used_first(old.keys() & new.keys())
    changes: dict[ChangeKind, list[Change]] = {kind: [] for kind in ChangeKind}
    compared: dict[str, list[str]] = {transform: [] for transform in transforms}
    for row in common:
        variants = set(after.variants.get(row, ())) - set(before.variants[row]) if row in before.variants else set()
        for transform in transforms:
            one, other = old[row].get(transform), new[row].get(transform)
            if one is None or other is None or not _comparable(one.run, other.run):
                continue
            compared[transform].append(row)
            if change := cell_change(one.run, other.run, (before.side.method, after.side.method), variants):
                changes[change.kind].append(_change(row, transform, ranking.count(row), one, other, change))
    fixed, regressed = changes[ChangeKind.FIXED], changes[ChangeKind.REGRESSED]
    counts = [Counter(change.transform for change in group) for group in (fixed, regressed)]
    weights = {row: ranking.weight(row) for row in common}
    return Diff(
        SCHEMA,
        before.side,
        after.side,
        len(common),
        {
            name: Shift(
                counts[0][name], counts[1][name], *(_yes_share(side, rows, name, weights) for side in (before, after))
            )
            for name, rows in compared.items()
        },
        regressed=tuple(regressed),
        fixed=tuple(fixed),
        changed=(*changes[ChangeKind.FOUND], *changes[ChangeKind.CHANGED]),
        added=_only_in(after, before, transforms, ranking),
        removed=_only_in(before, after, transforms, ranking),
    )


def _comparable(one: CellRun, other: CellRun) -> bool:
    """A report of 0.1 kept no run under an exemption. It never exempted a wrong result or a crash."""
    exempted = [run.source is Source.EXEMPTION for run in (one, other)]
    return exempted[0] == exempted[1] or bool({one.cause, other.cause} & {Cause.WRONG_RESULT, Cause.CRASH})


def _change(
    row: str, transform: str, usage: float, one: ComparedCell, other: ComparedCell, change: CellChange
) -> Change:
    def issues(cell: ComparedCell, triggers: Collection[str]) -> tuple[KnownIssue, ...]:
        described = set(map(describe_trigger, triggers))
        return tuple(issue for issue in cell.verdict.issues if issue.trigger in described)

    return Change(
        row,
        transform,
        usage,
        one.verdict,
        other.verdict,
        change.new_variant,
        change.kind is ChangeKind.FOUND,
        issues(other, change.new_triggers),
        issues(one, change.fixed_triggers),
        one.root if change.kind is ChangeKind.FIXED else other.root,
    )


def _yes_share(side: Compared, rows: Sequence[str], transform: str, by_row: Mapping[str, float]) -> float:
    weights = [by_row[row] for row in rows]
    weights = weights if any(weights) else [1] * len(rows)
    yes = sum(weight for row, weight in zip(rows, weights, strict=True) if side.cells[row][transform].run.support)
    return yes / (sum(weights) or 1)


def _only_in(side: Compared, other: Compared, transforms: Sequence[str], ranking: Ranking) -> tuple[OneSided, ...]:
    def supports(cells: Mapping[str, ComparedCell]) -> dict[str, Support]:
        return {name: cells[name].run.support for name in transforms if name in cells}

    rows = ranking.most_used_first(side.cells.keys() - other.cells.keys())
    return tuple(OneSided(row, ranking.count(row), supports(side.cells[row])) for row in rows)
