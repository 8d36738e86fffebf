"""The two sides of a diff: snapshots, shipped releases or saved reports. The installed torch plays no part."""

from collections.abc import Collection, Mapping

from msgspec import UnsetType
from msgspec.structs import replace

from opmatrix.analysis.diff import CellRun, Compared, ComparedCell, Diff, Method, Side, compare, run_of, run_verdict
from opmatrix.analysis.document import CellDocument, decode_report, is_report
from opmatrix.model.names import Names
from opmatrix.model.ranking import Ranking
from opmatrix.model.records import Build, Catalog, ProbeSettings
from opmatrix.model.rule import CellRule, Evidence
from opmatrix.model.snapshot import (
    Snapshot,
    decode_snapshot,
    load_shipped,
    locate_snapshot,
    missing_shards,
    shipped_releases,
)
from opmatrix.model.transforms import DEFAULT_TRANSFORMS, transform_named, transform_names
from opmatrix.model.verdict import Source, Verdict
from opmatrix.project.inputs import chosen_ranking
from opmatrix.project.settings import Settings
from opmatrix.project.workspace import Workspace
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import read_json, readable
from opmatrix.system.text import plural


class _SavedReport:
    """Its cells are decided already."""

    def __init__(self, source: str, data: bytes) -> None:
        document, operators = decode_report(data, source)
        build, settings = Build(document.torch, "", ""), ProbeSettings(document.device, document.dtype)
        method = document.method or Method.of(build, settings, "0.1.0")
        self.evidence: Evidence = document.evidence
        self.side = Side(
            readable(source), document.torch, document.device, document.dtype, self.evidence, document.polyfill, method
        )
        self._cells = {
            row.name: {transform_named(name).column: cell for name, cell in row.cells.items()} for row in operators
        }
        self._variants = {row.name: row.variants for row in operators if row.variants is not None}
        if document.method is None and build.release in shipped_releases():  # 0.1 did not list the variants
            names = Names(load_shipped(build.release).catalog)
            self._variants = {row: names.variants(row) for row in self._cells}
        self.rows = set(self._cells)
        self.without_opinfo = {row.name for row in operators if not row.has_opinfo}
        self.columns = list(dict.fromkeys(name for cells in self._cells.values() for name in cells))
        self.catalog = Catalog(build, (), (), {}, (), ())
        by_count = Ranking.by_count(document.ranking, {row.name: row.usage for row in operators})
        self.ranking = replace(by_count, weightless=frozenset(row.name for row in operators if row.weight == 0))

    def left_out(self, rows: set[str]) -> set[str]:
        """A report does not say what else its torch has, so only a far smaller one is taken for a selection."""
        return rows - self.rows if 2 * len(self.rows) < len(rows) else set()

    def compared(self, rows: set[str], transforms: Mapping[str, str]) -> Compared:
        cells = {
            row: {name: _saved(cell) for name, column in transforms.items() if (cell := self._cells[row].get(column))}
            for row in rows & self.rows
        }
        if exempt := sum(cell.run.source is Source.EXEMPTION for row in cells.values() for cell in row.values()):
            warn(
                f"{self.side.source} holds no run for {plural(exempt, 'exempt cell')}. Write it again to compare them."
            )
        return Compared(self.side, cells, self._variants)


def _saved(cell: CellDocument) -> ComparedCell:
    run = cell.run
    if isinstance(run, UnsetType):
        run = CellRun(cell.support, cell.cause, cell.source, cell.partial)
    if isinstance(cell.run_detail, UnsetType):
        return ComparedCell(cell.verdict, run)
    verdict = Verdict(run.support, run.source, run.cause, cell.run_detail, run.partial, issues=cell.issues)
    return ComparedCell(verdict, run)


class _Measured:
    """Its cells are decided now, by the same rule as the other side's."""

    def __init__(self, source: str, snapshot: Snapshot, settings: Settings) -> None:
        if missing := missing_shards(snapshot):
            warn(f"{source} lacks shard {', '.join(missing)}, so those operators are not compared.")
        self._workspace = workspace = Workspace(replace(settings, snapshot=(source,)))
        workspace.snapshot = snapshot
        self.catalog = snapshot.catalog
        self.ranking = workspace.github_ranking
        build, probed = self.catalog.build, workspace.probe_settings
        method = Method.of(build, probed, snapshot.opmatrix)
        self.side = Side(
            readable(source), build.version, probed.device, probed.dtype, workspace.evidence, probed.polyfill, method
        )
        self.rows = set(snapshot.measurements)
        self.columns = list(snapshot.columns)

    def add_unmeasurable(self, rows: set[str]) -> None:
        """A report lists operators without an OpInfo too. This torch may have them, though no run can."""
        names = self._workspace.names
        self.rows |= {row for row in rows if row in names.rows and not names.opinfos(row)}

    def left_out(self, rows: set[str]) -> set[str]:
        """Those that were not probed, as opposed to those that this torch lacks."""
        lacking = rows - self.rows
        not_probed = {row for row in lacking if self._workspace.names.opinfos(row)}
        return lacking if not_probed and 2 * len(self.rows) <= len(rows) else not_probed

    def compared(self, rows: set[str], transforms: Mapping[str, str]) -> Compared:
        workspace, names = self._workspace, self._workspace.names
        measurements = workspace.measured((), ()).measurements
        rule = CellRule(names, workspace.evidence, workspace.declarations, measurements, workspace.exempt_cells)
        # Declarations cost most of the time, and decide only where a run does not.
        by_runs = replace(rule, evidence="measured") if rule.evidence == "both" else rule

        def decide(row: str, column: str) -> ComparedCell:
            cell = by_runs.cell(row, transform_named(column))
            if cell.unexempted.source is Source.NONE:
                cell = rule.cell(row, transform_named(column))
            failure = cell.measurement.failure if cell.measurement else None
            verdict = cell.verdict if cell.verdict.by_design else run_verdict(cell)
            return ComparedCell(verdict, run_of(cell), failure.root if failure else "")

        cells = {
            row: {
                name: decide(row, column)
                for name, column in transforms.items()
                if row not in measurements or column in measurements[row]
            }
            for row in rows & self.rows
        }
        return Compared(self.side, cells, {row: names.variants(row) for row in cells})


def diff_of(before: str, after: str, settings: Settings) -> tuple[Diff, Collection[str]]:
    """The diff, and the operators that it compares."""
    loaded = [_load(before), _load(after)]
    reports = [side for side in loaded if isinstance(side, _SavedReport)]
    # A snapshot is judged as the report beside it was.
    for_snapshots = replace(
        settings, evidence=settings.evidence or (reports[0].evidence if reports else None), usage=(), weight="calls"
    )
    old, new = (
        side if isinstance(side, _SavedReport) else _Measured(source, side, for_snapshots)
        for source, side in zip((before, after), loaded, strict=True)
    )
    for side in (old, new):
        if reports and isinstance(side, _Measured):
            side.add_unmeasurable(reports[0].without_opinfo)
    if old.side.evidence != new.side.evidence:
        warn(f"the sides' evidence differs ({old.side.evidence}, {new.side.evidence}), which alone can change cells.")
    transforms = _transforms(settings, old, new)
    held = old.rows | new.rows
    names = Names(new.catalog if new.catalog.apis else old.catalog, also=held)
    ranking = _ranking(settings, names, old, new)
    rows = _selection(settings, names, ranking, held - old.left_out(held) - new.left_out(held) or held)
    if not rows & held:
        raise OpmatrixError(f"neither {before} nor {after} holds any of the selected operators. Select others.")
    if not (common := rows & old.rows & new.rows):
        warn(f"{before} and {after} have no operator in common, so no cell was compared.")
    diff = compare(old.compared(rows, transforms), new.compared(rows, transforms), list(transforms), ranking)
    if new.side.method.stricter_than(old.side.method) and any(change.newly_found for change in diff.changed):
        warn(f"{after} comes from a stricter probe, which can hide a regression. Measure {before} again in that way.")
    return diff, common


def _load(source: str) -> _SavedReport | Snapshot:
    data = read_json(locate_snapshot(source), "snapshot or report")
    return _SavedReport(source, data) if is_report(data) else decode_snapshot(data, source)


def _transforms(settings: Settings, old: _SavedReport | _Measured, new: _SavedReport | _Measured) -> dict[str, str]:
    """The column of each name to compare."""
    held = list(dict.fromkeys([*new.columns, *old.columns]))
    wanted = {name: transform_named(name).column for name in transform_names(settings.transforms or held)}
    common = {name: column for name, column in wanted.items() if column in old.columns and column in new.columns}
    if not common:
        raise OpmatrixError(
            f"{old.side.source} and {new.side.source} share none of the transforms to compare. "
            "Write both with the same --transforms."
        )
    if missing := [
        name for name in wanted if name not in common and (settings.transforms or name in DEFAULT_TRANSFORMS)
    ]:
        warn(f"{', '.join(missing)}: not in both sides, so not compared.")
    return common


def _ranking(settings: Settings, names: Names, old: _SavedReport | _Measured, new: _SavedReport | _Measured) -> Ranking:
    counts = new.ranking.counts | {
        row: count for row, count in old.ranking.counts.items() if row not in new.ranking.counts
    }
    own = Ranking(
        new.ranking.title, counts, new.ranking.weightless | (old.ranking.weightless - new.ranking.counts.keys())
    )
    return chosen_ranking(settings, names, own)


def _selection(settings: Settings, names: Names, ranking: Ranking, held: set[str]) -> set[str]:
    if settings.ops:
        return set(names.select(settings.ops))
    return held if settings.top is None else set(ranking.top(settings.top))
