"""The comment that says what changed."""

import os
from collections.abc import Iterator
from itertools import groupby

from opmatrix.analysis.diff import CellChange, run_verdict
from opmatrix.model.matrix import Matrix, Row
from opmatrix.system.text import code_span, markdown_text, plural
from opmatrix.tracker.changes import Changes
from opmatrix.tracker.failures import group_transforms, unlisted_roots
from opmatrix.tracker.markers import defuse
from opmatrix.tracker.reasons import DASH, cell_reason, issue_reason, names, triggers
from opmatrix.tracker.state import Key, pack_comment
from opmatrix.views.templating import render

_LINES_PER_KIND = 40
_COMMENT_LIMIT = 60_000


def comment_text(changes: Changes, matrix: Matrix, block: str, room: int = _COMMENT_LIMIT) -> str:
    """The comment, or nothing when nothing changed. Packed, it must fit the `room` that the body has left."""
    rows, roots = {row.name: row for row in matrix.rows}, unlisted_roots(matrix)
    kinds = [
        (title, plural(len(cells), "cell"), list(_cell_lines(cells, rows))) for title, cells in changes.cells.items()
    ]
    issues = [code_span(roots[key].example.operator) + DASH + issue_reason(roots[key]) for key in changes.new_issues]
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
        text = defuse(render("issue-comment.md.j2", {**context, "kinds": shown}))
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
