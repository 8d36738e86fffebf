"""What changed between two matrices."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from opmatrix.analysis.regressions import CellChange, CellRun, ChangeKind, Method, cell_change
from opmatrix.model.causes import Cause
from opmatrix.model.ranking import Ranking
from opmatrix.model.triggers import describe_trigger
from opmatrix.model.verdict import KnownIssue, Source, Support, Verdict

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
