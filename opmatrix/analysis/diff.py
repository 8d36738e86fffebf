"""What changed between two sets of operators, each from a snapshot or from a saved report."""

from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec import Struct, UnsetType
from msgspec.structs import replace

from opmatrix.analysis.document import CellDocument, decode_report, is_report
from opmatrix.analysis.regressions import (
    CellChange,
    CellRun,
    ChangeKind,
    Method,
    cell_change,
    detailed_run_of,
    run_verdict,
)
from opmatrix.model.causes import Cause
from opmatrix.model.names import Names
from opmatrix.model.ranking import Ranking
from opmatrix.model.records import Build, Catalog, Measurement, ProbeSettings
from opmatrix.model.rule import CellRule, Evidence
from opmatrix.model.snapshot import (
    Snapshot,
    decode_snapshot,
    load_shipped,
    locate_snapshot,
    missing_shards,
    shipped_releases,
)
from opmatrix.model.transforms import TESTED_TRANSFORMS, transform_named, transform_names
from opmatrix.model.verdict import KnownIssue, Source, Support, Verdict
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import read_json, readable
from opmatrix.system.text import plural

SCHEMA = 1


class Side(Struct, frozen=True):
    source: str
    torch: str
    device: str
    dtype: str
    evidence: Evidence
    polyfill: bool
    method: Method


class ComparedCell(Struct, frozen=True):
    verdict: Verdict
    """The verdict that the cell would have without exemptions."""
    run: CellRun


class Compared(Struct, frozen=True):
    """One side of a diff."""

    side: Side
    rows: frozenset[str]
    columns: Sequence[str]
    cell: Callable[[str, str], ComparedCell | None]
    """Gives the cell of a row and a column, or None if this side does not hold it."""
    variants: Mapping[str, Sequence[str]]
    """The variants of each operator that this side's torch has OpInfos for, whether it was measured or not."""
    without_opinfo: frozenset[str]
    ranking: Ranking
    catalog: Catalog
    """The APIs and OpInfos of its torch. A saved report has an empty catalog."""
    patterns: Sequence[str] = ()
    """The code patterns that it has measured. `cell` gives theirs too, but they are in no count of operators."""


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
    """The root of the fault that was fixed, or else of the one that `after` shows."""
    ordinary: ChangeKind | None = None
    """The change for ordinary calls. It is None if only known issues have changed."""
    found_issues: tuple[KnownIssue, ...] = ()
    """The new known issues that are no regression, since their calls were not seen to work before."""
    changed_issues: tuple[KnownIssue, ...] = ()
    """The known issues whose inputs failed before too, in another way."""

    @property
    def baseline_keys(self) -> list[tuple[str, str]]:
        """How a baseline stores a regression. One that gets worse has other keys, and so fails the gate again."""
        found = [f"{self.after.cause} (partial)" if self.after.partial else str(self.after.cause)]
        found += [f"{issue.cause} with {issue.trigger}" for issue in self.new_issues]
        return [(self.operator, f"{self.transform}: {words}") for words in found]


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

    def with_baseline(self, keys: set[tuple[str, str]], *, by_fault: bool = False) -> "Diff":
        """With `by_fault`, a known issue is also accepted if its operator's same fault is, at another edge or column.

        That is for a baseline whose probe tried fewer edge inputs, and so could not list them all.
        """
        faults = {
            (change.operator, issue.cause, issue.root)
            for change in self.regressed
            for issue, key in zip(change.new_issues, change.baseline_keys[1:], strict=True)
            if by_fault and key in keys
        }

        def is_accepted(change: Change) -> bool:
            cell, *edges = change.baseline_keys
            only_issues = by_fault and change.after.cause is Cause.PASSED and edges
            issues = zip(change.new_issues, edges, strict=True)
            return bool(cell in keys or only_issues) and all(
                key in keys or (change.operator, issue.cause, issue.root) in faults for issue, key in issues
            )

        regressed = tuple(change for change in self.regressed if not is_accepted(change))
        return replace(self, regressed=regressed, accepted=tuple(filter(is_accepted, self.regressed)))


def load_side(source: str) -> Snapshot | Compared:
    """Read a saved report, which is a side as it stands, or a snapshot, whose cells are still to be decided."""
    data = read_json(locate_snapshot(source), "snapshot or report")
    if is_report(data):
        return _saved_side(source, data)
    snapshot = decode_snapshot(data, source)
    if missing := missing_shards(snapshot):
        warn(f"{source} lacks shard {', '.join(missing)}, so those operators are not compared.")
    return snapshot


def measured_side(source: str, snapshot: Snapshot, rule: CellRule, polyfill: bool, ranking: Ranking) -> Compared:
    """A snapshot as one side. Its cells are decided now, by the same rule as the other side's."""
    build, settings, names = snapshot.catalog.build, replace(snapshot.settings, polyfill=polyfill), rule.names
    method = Method.of(build, settings, snapshot.opmatrix)
    side = Side(readable(source), build.version, settings.device, settings.dtype, rule.evidence, polyfill, method)
    # Reading the declarations takes most of the time, and they matter only where the run does not decide.
    by_runs = replace(rule, evidence="measured") if rule.evidence == "both" else rule

    # Most measurements are only counts of samples that passed, and the same ones come again and again.
    passes: dict[Measurement, ComparedCell] = {}

    def decide(row: str, column: str) -> ComparedCell | None:
        measurement = rule.measurements.get(row, {}).get(column)
        if measurement is None and row in rule.measurements:
            return None
        if measurement and (known := passes.get(measurement)):
            return known
        cell = by_runs.cell(row, transform_named(column))
        if cell.unexempted.source is Source.NONE and row not in snapshot.patterns:
            cell = rule.cell(row, transform_named(column))
        compared = ComparedCell(cell.verdict if cell.verdict.by_design else run_verdict(cell), detailed_run_of(cell))
        if measurement and compared.verdict.source is Source.MEASURED and compared.verdict.support is Support.YES:
            passes[measurement] = compared
        return compared

    rows, variants = frozenset(snapshot.measurements), _variants(names)
    without_opinfo = names.rows.difference(variants)
    rest = (ranking, snapshot.catalog, list(snapshot.patterns))
    return Compared(side, rows, snapshot.columns, decide, variants, without_opinfo, *rest)


def _variants(names: Names) -> dict[str, tuple[str, ...]]:
    return {row: variants for row in names.rows if (variants := names.variants(row))}


def _saved_side(source: str, data: bytes) -> Compared:
    """A saved report as one side. Its cells were decided when it was written.

    A report of 0.1 is upgraded here. It does not say how it was measured or which variants it ran, and it has no run
    for an exempt cell, so those cells are left out.
    """
    report, operators = decode_report(data, source)
    build = Build(report.torch, "", "")
    method = report.method or Method.of(build, ProbeSettings(report.device, report.dtype), "0.1.0")
    side = Side(readable(source), report.torch, report.device, report.dtype, report.evidence, report.polyfill, method)
    variants = {row.name: row.variants for row in operators if row.variants}
    if report.method is None and build.release in shipped_releases():
        names = Names(load_shipped(build.release).catalog)
        variants = {row.name: names.variants(row.name) for row in operators}
    patterns = report.patterns or ()
    saved = {
        (row.name, transform_named(name).column): _saved_cell(cell)
        for row in (*operators, *patterns)
        for name, cell in row.cells.items()
    }
    cells = {key: cell for key, cell in saved.items() if cell.run.source is not Source.EXEMPTION}
    if exempt := len(saved) - len(cells):
        warn(f"{side.source} holds no run for {plural(exempt, 'exempt cell')}. Write it again to compare them.")
    ranking = Ranking.by_count(report.ranking, {row.name: row.usage for row in operators})
    return Compared(
        side,
        rows=frozenset(ranking.counts),
        columns=list(dict.fromkeys(column for _, column in saved)),
        cell=lambda row, column: cells.get((row, column)),
        variants=variants,
        without_opinfo=frozenset(row.name for row in operators if not row.has_opinfo),
        ranking=replace(ranking, weightless=frozenset(row.name for row in operators if row.weight == 0)),
        catalog=Catalog(build, (), (), {}, (), ()),
        patterns=[row.name for row in patterns],
    )


def _saved_cell(cell: CellDocument) -> ComparedCell:
    run = cell.run
    if isinstance(run, UnsetType):
        run = CellRun(cell.support, cell.cause, cell.source, cell.partial)
    if isinstance(cell.run_detail, UnsetType):
        return ComparedCell(cell.verdict, run)
    verdict = Verdict(run.support, run.source, run.cause, cell.run_detail, run.partial, issues=cell.issues)
    return ComparedCell(verdict, run)


def joint_ranking(before: Compared, after: Compared) -> Ranking:
    """The later side's ranking, followed by the operators that only the earlier one ranks."""
    old, new = before.ranking, after.ranking
    counts = new.counts | {row: count for row, count in old.counts.items() if row not in new.counts}
    return Ranking(new.title, counts, new.weightless | (old.weightless - new.counts.keys()))


def default_rows(before: Compared, after: Compared) -> frozenset[str]:
    """The operators of either side, less those that one side has simply not measured, which were not removed."""
    held = rows = before.rows | after.rows
    for side in (before, after):
        lacking = held - _rows_of(side, after if side is before else before)
        # A side that holds only a few operators selects those. Otherwise, its catalog tells what it left out.
        rows -= lacking if 2 * len(lacking) > len(held) else lacking.intersection(side.variants)
    return rows or held


def _rows_of(side: Compared, other: Compared) -> frozenset[str]:
    """A side's rows, and the other side's rows that have no OpInfo on either, for which no run is needed."""
    return side.rows | (side.without_opinfo & other.without_opinfo & other.rows)


def compare(
    before: Compared, after: Compared, rows: Collection[str], transforms: Sequence[str], ranking: Ranking
) -> tuple[Diff, list[str]]:
    """The diff of these rows, and those of them that both sides hold. No `transforms` means all that both hold.

    A code pattern among the rows is compared if both sides have measured it.
    """
    first, second = before.side, after.side
    if first.evidence != second.evidence:
        warn(f"the sides' evidence differs ({first.evidence}, {second.evidence}), which alone can change cells.")
    columns = _common_columns(before, after, transforms)
    old_rows, new_rows = _rows_of(before, after).intersection(rows), _rows_of(after, before).intersection(rows)
    if not (old_rows or new_rows):
        raise OpmatrixError(
            f"neither {first.source} nor {second.source} holds any of the selected operators. Select others."
        )
    if not (common := ranking.most_used_first(old_rows & new_rows)):
        warn(f"{first.source} and {second.source} have no operator in common, so no cell was compared.")

    changes: dict[ChangeKind, list[Change]] = {kind: [] for kind in ChangeKind}
    supports: dict[str, list[tuple[float, Support, Support]]] = {transform: [] for transform in columns}
    patterns = [name for name in after.patterns if name in before.patterns and name in rows]
    for row in (*common, *patterns):
        old_variants = before.variants.get(row)
        new_variants = set(after.variants.get(row, ())).difference(old_variants) if old_variants else set()
        for transform, column in columns.items():
            old, new = before.cell(row, column), after.cell(row, column)
            if old and new:
                if row not in patterns:
                    supports[transform].append((ranking.weight(row), old.run.support, new.run.support))
                if change := cell_change(old.run, new.run, (first.method, second.method), new_variants):
                    changes[change.kind].append(_change(row, transform, ranking.count(row), old, new, change))
    if second.method.stricter_than(first.method) and changes[ChangeKind.FOUND]:
        warn(
            f"{second.source} comes from a stricter probe, which can hide a regression. "
            f"Measure {first.source} again in that way."
        )
    return Diff(
        SCHEMA,
        first,
        second,
        len(common),
        {transform: _shift(transform, changes, weighed) for transform, weighed in supports.items()},
        regressed=tuple(changes[ChangeKind.REGRESSED]),
        fixed=tuple(changes[ChangeKind.FIXED]),
        changed=(*changes[ChangeKind.FOUND], *changes[ChangeKind.CHANGED]),
        added=_one_sided(after, new_rows - old_rows, columns, ranking),
        removed=_one_sided(before, old_rows - new_rows, columns, ranking),
    ), [*common, *patterns]


def _common_columns(before: Compared, after: Compared, transforms: Sequence[str]) -> dict[str, str]:
    """The transforms to compare, each with the column under which it is stored."""
    names = transform_names(transforms or [*after.columns, *before.columns])
    wanted = {name: transform_named(name).column for name in names}
    common = {name: column for name, column in wanted.items() if column in before.columns and column in after.columns}
    if not common:
        raise OpmatrixError(
            f"{before.side.source} and {after.side.source} share none of the transforms to compare. "
            "Write both with the same --transforms."
        )
    if missing := [name for name in wanted if name not in common and (transforms or name in TESTED_TRANSFORMS)]:
        warn(f"{', '.join(missing)}: not in both sides, so not compared.")
    return common


def _change(row: str, transform: str, usage: float, old: ComparedCell, new: ComparedCell, change: CellChange) -> Change:
    def issues(cell: ComparedCell, triggers: Collection[str]) -> tuple[KnownIssue, ...]:
        # The run lists the same issues as the verdict, by their codes. A declared verdict lists none.
        pairs = zip(cell.run.issues, cell.verdict.issues, strict=False)
        return tuple(issue for (trigger, _, _), issue in pairs if trigger in triggers)

    return Change(
        row,
        transform,
        usage,
        old.verdict,
        new.verdict,
        change.new_variant,
        change.kind is ChangeKind.FOUND,
        issues(new, change.new_triggers),
        issues(old, change.fixed_triggers),
        old.verdict.root if change.kind is ChangeKind.FIXED else new.verdict.root,
        change.ordinary,
        issues(new, change.triggers(ChangeKind.FOUND)),
        issues(new, change.triggers(ChangeKind.CHANGED)),
    )


def _shift(
    transform: str, changes: Mapping[ChangeKind, Sequence[Change]], weighed: Sequence[tuple[float, Support, Support]]
) -> Shift:
    """`weighed` holds each operator's weight, and its support before and after."""
    if not any(weight for weight, _, _ in weighed):
        weighed = [(1, old, new) for _, old, new in weighed]
    total = sum(weight for weight, _, _ in weighed) or 1
    return Shift(
        fixed=sum(change.transform == transform for change in changes[ChangeKind.FIXED]),
        regressed=sum(change.transform == transform for change in changes[ChangeKind.REGRESSED]),
        yes_usage_before=sum(weight for weight, old, _ in weighed if old) / total,
        yes_usage_after=sum(weight for weight, _, new in weighed if new) / total,
    )


def _one_sided(
    side: Compared, rows: Collection[str], columns: Mapping[str, str], ranking: Ranking
) -> tuple[OneSided, ...]:
    def supports(row: str) -> dict[str, Support]:
        return {name: cell.run.support for name, column in columns.items() if (cell := side.cell(row, column))}

    return tuple(OneSided(row, ranking.count(row), supports(row)) for row in ranking.most_used_first(rows))
