"""The two sides of a diff: snapshots, shipped releases or saved reports. The installed torch plays no part."""

from msgspec.structs import replace

from opmatrix.analysis.diff import Cells, Diff, Side, compare
from opmatrix.analysis.document import decode_report, is_report
from opmatrix.model.matrix import Row
from opmatrix.model.names import Names
from opmatrix.model.ranking import Ranking
from opmatrix.model.records import Build, Catalog
from opmatrix.model.rule import Cell, Evidence
from opmatrix.model.snapshot import Snapshot, decode_snapshot, locate_snapshot, missing_shards
from opmatrix.model.transforms import TRANSFORMS, transform_names
from opmatrix.model.verdict import Source
from opmatrix.project.settings import Settings
from opmatrix.project.workspace import Workspace, chosen_ranking
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import readable
from opmatrix.system.json_files import read_json


class _SavedReport:
    """Its cells are decided already."""

    def __init__(self, source: str, data: bytes) -> None:
        document, operators = decode_report(data, source)
        self.evidence: Evidence = document.evidence
        self.side = Side(readable(source), document.torch, document.device, document.dtype, document.evidence)
        self._cells = {each.name: {name: cell.verdict for name, cell in each.cells.items()} for each in operators}
        self.rows = set(self._cells)
        self.without_opinfo = {each.name for each in operators if not each.has_opinfo}
        self.transforms = {name for cells in self._cells.values() for name in cells}
        self.catalog = Catalog(Build(document.torch, "", ""), (), (), {}, (), ())
        by_count = Ranking.by_count(document.ranking, {each.name: each.usage for each in operators})
        self.ranking = replace(by_count, weightless=frozenset(each.name for each in operators if each.weight == 0))

    def cells(self, rows: set[str], transforms: list[str]) -> Cells:
        return {row: self._cells[row] for row in rows & self.rows}


class _Measured:
    """Its cells are decided now, by the same rule and exemptions as the other side's."""

    def __init__(self, source: str, snapshot: Snapshot, settings: Settings) -> None:
        if missing := missing_shards(snapshot):
            warn(f"{source} lacks shard {', '.join(missing)}, so those operators are not compared.")
        self._snapshot = snapshot
        self._workspace = workspace = self._open(replace(settings, snapshot=(source,)))
        self.catalog = snapshot.catalog
        self.ranking = workspace.github_ranking
        probed = snapshot.settings
        self.side = Side(readable(source), self.catalog.build.version, probed.device, probed.dtype, workspace.evidence)
        self.rows = set(snapshot.measurements)
        self.transforms = {name for cells in snapshot.measurements.values() for name in cells}

    def add_unmeasurable(self, rows: set[str]) -> None:
        """A report lists operators without an OpInfo too. This torch may have them, though no run can."""
        names = self._workspace.names
        self.rows |= {row for row in rows if row in names.rows and not names.opinfos(row)}

    def cells(self, rows: set[str], transforms: list[str]) -> Cells:
        workspace, open_rows = self._workspace, sorted(rows & self.rows)
        decided: list[Row] = []
        if workspace.evidence == "both":
            # Declarations cost most of the time, and decide only where a run does not.
            by_runs = self._open(replace(workspace.settings, evidence="measured")).matrix(open_rows, transforms).rows
            decided = [row for row in by_runs if all(map(_is_measured, row.cells.values()))]
            open_rows = sorted(set(open_rows) - {row.name for row in decided})
        decided += workspace.matrix(open_rows, transforms).rows
        return {row.name: {name: cell.verdict for name, cell in row.cells.items()} for row in decided}

    def _open(self, settings: Settings) -> Workspace:
        workspace = Workspace(settings)
        workspace.snapshot = self._snapshot
        return workspace


def _is_measured(cell: Cell) -> bool:
    return cell.unexempted.source is Source.MEASURED


def diff_of(before: str, after: str, settings: Settings) -> Diff:
    loaded = [_load(before), _load(after)]
    reports = [each for each in loaded if isinstance(each, _SavedReport)]
    if reports and (settings.exemptions or settings.no_exemptions):
        warn("a saved report keeps the exemptions that it was written with.")
    # A snapshot is judged as the report beside it was.
    for_snapshots = replace(
        settings, evidence=settings.evidence or (reports[0].evidence if reports else None), usage=(), weight="calls"
    )
    old, new = (
        each if isinstance(each, _SavedReport) else _Measured(source, each, for_snapshots)
        for source, each in zip((before, after), loaded, strict=True)
    )
    for side in (old, new):
        if reports and isinstance(side, _Measured):
            side.add_unmeasurable(reports[0].without_opinfo)
    if old.side.evidence != new.side.evidence:
        warn(f"the sides' evidence differs ({old.side.evidence}, {new.side.evidence}), which alone can change cells.")
    transforms = _transforms(settings, old, new)
    names = Names(new.catalog if new.catalog.apis else old.catalog, also=old.rows | new.rows)
    ranking = _ranking(settings, names, old, new)
    rows = _selection(settings, names, ranking, old.rows | new.rows)
    if not rows & (old.rows | new.rows):
        raise OpmatrixError(f"neither {before} nor {after} holds any of the selected operators. Select others.")
    if not rows & old.rows & new.rows:
        warn(f"{before} and {after} have no operator in common, so no cell was compared.")
    sides = [(each.side, each.cells(rows, transforms)) for each in (old, new)]
    return compare(sides[0], sides[1], transforms, ranking, _failing_in_new_variants(*loaded))


def _failing_in_new_variants(old: _SavedReport | Snapshot, new: _SavedReport | Snapshot) -> set[tuple[str, str]]:
    if not (isinstance(old, Snapshot) and isinstance(new, Snapshot)):
        return set()
    known = {(row, opinfo.variant) for opinfo in old.catalog.opinfos for row in opinfo.rows}
    added = {(row, opinfo.variant) for opinfo in new.catalog.opinfos for row in opinfo.rows} - known
    return {
        (row, transform)
        for row, cells in new.measurements.items()
        for transform, measurement in cells.items()
        if measurement.failure and (row, measurement.failure.variant) in added
    }


def _load(source: str) -> _SavedReport | Snapshot:
    data = read_json(locate_snapshot(source), "snapshot or report")
    return _SavedReport(source, data) if is_report(data) else decode_snapshot(data, source)


def _transforms(settings: Settings, old: _SavedReport | _Measured, new: _SavedReport | _Measured) -> list[str]:
    wanted = transform_names(settings.transforms) if settings.transforms else tuple(TRANSFORMS)
    common = [name for name in wanted if name in old.transforms and name in new.transforms]
    if not common:
        raise OpmatrixError(
            f"{old.side.source} and {new.side.source} share none of the transforms to compare. "
            "Write both with the same --transforms."
        )
    held = old.transforms | new.transforms
    expected = wanted if settings.transforms else [name for name in transform_names(()) if name in held]
    if missing := [name for name in expected if name not in common]:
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
