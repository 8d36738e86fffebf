"""From one run to the next: how each cell stands now, and what changed."""

from typing import NamedTuple

from msgspec.structs import replace

from opmatrix.analysis.diff import CellChange, CellRun, ChangeKind, Method, cell_change, method_of, run_of
from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Matrix
from opmatrix.model.rule import Cell
from opmatrix.model.verdict import Source, Support, Verdict
from opmatrix.tracker.state import (
    ABSENT,
    BY_DESIGN,
    FAILING,
    FIXED,
    KNOWN_ISSUES,
    NEVER_KNOWN,
    OPEN,
    REGRESSED,
    TICKED,
    WORKS,
    BlockSelection,
    Key,
    State,
)

_TITLES = _REGRESSED, _FIXED, _NEWLY_LISTED, _UNKNOWN_NOW = ("Regressed", "Fixed", "Newly listed", "Unknown now")


class Changes(NamedTuple):
    before: State
    after: State
    cells: dict[str, dict[Key, CellChange | None]]
    """By the heading that they get in a comment, most used first."""
    new_issues: list[Key]

    def describe(self) -> str:
        counts = {title.lower(): len(keys) for title, keys in self.cells.items()}
        counts["new among the known issues"] = len(self.new_issues)
        return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def advance(
    before: State, matrix: Matrix, selection: BlockSelection, issues: list[Key], noted: dict[Key, str]
) -> Changes:
    """Of what the matrix lacks, only the `noted` items are remembered. Each comes with the operator that it names."""
    method = method_of(matrix.basis)
    same_torch = (before.torch, before.device) == (matrix.basis.build.version, matrix.basis.device)
    methods = (before.method or Method(method.build if same_torch else ""), method)
    variants = {row.name: row.variants for row in matrix.rows if any(row.variants)}
    after = State(matrix.basis.build.version, matrix.basis.device, {}, {}, variants, method, selection)
    cells: dict[str, dict[Key, CellChange | None]] = {title: {} for title in _TITLES}
    for row in matrix.rows:
        new_variants = set(row.variants) - set(before.variants.get(row.name, [""])) if before.method else set()
        for transform, cell in row.cells.items():
            key, run = Key(transform, row.name), run_of(cell)
            was, stored = before.standing(key), replace(run, passed=0)
            old = before.runs.get(key) or _run_from_letter(was, cell, run)
            change = cell_change(old, run, methods, new_variants) if old and old != stored else None
            now = _next_standing(was, cell.verdict, bool(change and change.kind is ChangeKind.REGRESSED))
            after.standings[key], after.runs[key] = now, stored
            if title := _title(was, now, change):
                cells[title][key] = change
    after.standings.update(dict.fromkeys(issues, OPEN))
    with_edges = {key.operator for key, run in after.runs.items() if run.edges}
    for key, operator in noted.items():
        if key not in after.standings and (was := before.standing(key)) != ABSENT:
            after.standings[key] = FIXED if key.transform == KNOWN_ISSUES and operator in with_edges else was
            if key in before.runs:
                after.runs[key] = before.runs[key]
    new_issues = [key for key in issues if before.standing(key) != OPEN]
    return Changes(before, after, {title: keys for title, keys in cells.items() if keys}, new_issues)


def _run_from_letter(standing: str, cell: Cell, run: CellRun) -> CellRun | None:
    """Format 1 kept only the support, so a cell that still has it counts as unchanged."""
    support = Support.YES if standing in TICKED else Support.NO if standing in FAILING else Support.UNKNOWN
    if standing == ABSENT or support is cell.verdict.support:
        return None
    source = Source.EXEMPTION if cell.exemption else run.source
    return CellRun(support, Cause.PASSED if support else Cause.OTHER, source)


def _next_standing(before: str, verdict: Verdict, regressed: bool) -> str:
    last_known = before.lower()
    if verdict.support is Support.YES:
        return FIXED if last_known in (FIXED, *FAILING) else WORKS
    if verdict.support is Support.UNKNOWN:
        return REGRESSED.upper() if regressed else NEVER_KNOWN if before == ABSENT else before.upper()
    return BY_DESIGN if verdict.by_design else REGRESSED if regressed or last_known == REGRESSED else OPEN


def _title(was: str, now: str, change: CellChange | None) -> str:
    kind = change.kind if change else None
    if kind is ChangeKind.REGRESSED:
        return _REGRESSED
    if kind is ChangeKind.FIXED or (now == FIXED and was.lower() in FAILING):
        return _FIXED
    if now in FAILING and was not in FAILING:
        return _NEWLY_LISTED
    return _UNKNOWN_NOW if now.isupper() and was.islower() else ""
