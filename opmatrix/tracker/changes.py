"""From one run to the next: how each cell stands now, what changed, and the comment that says so."""

import os
from collections.abc import Iterator
from itertools import groupby

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.analysis.regressions import (
    CellChange,
    ChangeKind,
    cell_change,
    method_of,
    run_of,
    run_verdict,
)
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.verdict import Support, Verdict
from opmatrix.system.text import code_span, markdown_text, plural
from opmatrix.tracker.items import DASH, cell_reason, group_transforms, issue_reason, names, triggers, unlisted_faults
from opmatrix.tracker.markers import escape_markers
from opmatrix.tracker.state import (
    ABSENT,
    BY_DESIGN,
    FAILING,
    FIXED,
    KNOWN_ISSUES,
    NEVER_KNOWN,
    OPEN,
    REGRESSED,
    WORKS,
    BlockSelection,
    Key,
    State,
    pack_comment,
)
from opmatrix.views.templating import render

_TITLES = _REGRESSED, _FIXED, _NEWLY_LISTED, _UNKNOWN_NOW = ("Regressed", "Fixed", "Newly listed", "Unknown now")


class Changes(Struct, frozen=True):
    before: State
    after: State
    cells: dict[str, dict[Key, CellChange | None]]
    """The cells that changed, by the heading that they get in a comment, most used first."""
    new_issues: list[Key]

    def describe(self) -> str:
        counts = {title.lower(): len(keys) for title, keys in self.cells.items()}
        counts["new among the known issues"] = len(self.new_issues)
        return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def advance(
    before: State, matrix: Matrix, selection: BlockSelection, issues: list[Key], noted: dict[Key, str]
) -> Changes:
    """The block's next state, and how it differs from the last.

    `issues` are the known issues that the matrix has. An item that is not in the matrix is forgotten, unless someone
    has written a note on it. `noted` holds such items, each with the operator that it names.
    """
    method = method_of(matrix.basis)
    variants = {row.name: row.variants for row in matrix.rows if any(row.variants)}
    after = State(matrix.basis.build.version, matrix.basis.device, {}, {}, variants, method, selection)
    cells: dict[str, dict[Key, CellChange | None]] = {title: {} for title in _TITLES}
    for row in matrix.rows:
        new_variants = set(row.variants) - set(before.variants.get(row.name, [""]))
        for transform, cell in row.cells.items():
            key, run = Key(transform, row.name), run_of(cell)
            was, stored = before.item_state(key), replace(run, passed=0)
            old = before.runs.get(key)
            change = cell_change(old, run, (before.method, method), new_variants) if old and old != stored else None
            now = _next_item_state(was, cell.verdict, bool(change and change.kind is ChangeKind.REGRESSED))
            after.item_states[key], after.runs[key] = now, stored
            if title := _title(was, now, change):
                cells[title][key] = change
    after.item_states.update(dict.fromkeys(issues, OPEN))
    with_edges = {key.operator for key, run in after.runs.items() if run.edges}
    for key, operator in noted.items():
        if key not in after.item_states and (was := before.item_state(key)) != ABSENT:
            after.item_states[key] = FIXED if key.transform == KNOWN_ISSUES and operator in with_edges else was
            if key in before.runs:
                after.runs[key] = before.runs[key]
    new_issues = [key for key in issues if before.item_state(key) != OPEN]
    return Changes(before, after, {title: keys for title, keys in cells.items() if keys}, new_issues)


def _next_item_state(before: str, verdict: Verdict, regressed: bool) -> str:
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


_LINES_PER_KIND = 40
_COMMENT_LIMIT = 60_000


def comment_text(changes: Changes, matrix: Matrix, block: str, room: int = _COMMENT_LIMIT) -> str:
    """The comment, or nothing when nothing changed. Packed, it must fit the `room` that the body has left."""
    rows, faults = {row.name: row for row in matrix.rows}, unlisted_faults(matrix)
    kinds = [
        (title, plural(len(cells), "cell"), list(_cell_lines(cells, rows))) for title, cells in changes.cells.items()
    ]
    issues = [code_span(faults[key].example.operator) + DASH + issue_reason(faults[key]) for key in changes.new_issues]
    kinds += [("New known issues", plural(len(issues), "cause"), issues)] if issues else []
    before, after = changes.before, changes.after
    context = {
        "block": block,
        "now": markdown_text(f"torch {after.torch} on {after.device}"),
        "before": markdown_text(f"torch {before.torch} on {before.device}") if before.torch else "",
    }
    most = _LINES_PER_KIND
    while kinds:
        shown = [
            {"title": title, "count": count, "lines": lines[:most], "more": lines[most:]}
            for title, count, lines in kinds
        ]
        text = escape_markers(render("issue-comment.md.j2", {**context, "kinds": shown}))
        if not most or (len(text.encode()) <= _COMMENT_LIMIT and len(pack_comment(text)) <= room):
            return text
        most //= 2
    return ""


def _cell_lines(cells: dict[Key, CellChange | None], rows: dict[str, Row]) -> Iterator[str]:
    for operator, keys in groupby(cells, lambda key: key.operator):
        row = rows[operator]
        for transform, others in group_transforms(row, [key.transform for key in keys]).items():
            cell, change = row.cells[transform], cells[Key(transform, operator)]
            run = run_verdict(cell)
            facts = [
                cell_reason(cell),
                f"the run says {run.support.label}" if run.support is not cell.verdict.support else "",
                f"a known issue with {triggers(change.new_triggers)}" if change and change.new_triggers else "",
                f"works now with {triggers(change.fixed_triggers)}" if change and change.fixed_triggers else "",
                "in a new variant" if change and change.new_variant else "",
                f"also under {names(others, len(others))}" if others else "",
            ]
            why = "; ".join(filter(None, facts))
            yield f"{code_span(operator)} under {code_span(transform)}" + (DASH + why if why else "")


def with_id(comment: str) -> str:
    """The comment with a hidden id, by which a later run sees whether it has arrived."""
    return f"{comment}\n<!-- opmatrix:comment {os.urandom(8).hex()} -->"


def id_of(comment: str) -> str:
    return comment.rpartition("\n")[2]
