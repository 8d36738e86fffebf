"""What changed between two runs, and the comment that says so."""

from typing import NamedTuple

from opmatrix.model.matrix import Matrix
from opmatrix.system.text import code_span, markdown_text, plural
from opmatrix.tracker.checklist import reason
from opmatrix.tracker.state import ABSENT, FAILING, FIXED, OPEN, REGRESSED, Key, State
from opmatrix.views.templating import render

_TITLES = ("Regressed", "Fixed", "Newly listed", "Unknown now")
_LINES_PER_KIND = 40
_COMMENT_LIMIT = 60_000


class Changes(NamedTuple):
    """Cells by the kind of their change, most used first."""

    before: State
    cells: dict[str, list[Key]]

    def describe(self) -> str:
        return ", ".join(f"{len(keys):,} {title.lower()}" for title, keys in self.cells.items())


def find_changes(before: State, after: State, matrix: Matrix) -> Changes:
    cells: dict[str, list[Key]] = {title: [] for title in _TITLES}
    columns = [(name, before.standings.get(name, {}), after.standings[name]) for name in matrix.transforms]
    for row in matrix.rows:
        for transform, old, new in columns:
            was, now = old.get(row.name, ABSENT), new[row.name]
            if was != now and (title := _kind(was, now)):
                cells[title].append(Key(transform, row.name))
    return Changes(before, {title: keys for title, keys in cells.items() if keys})


def _kind(was: str, now: str) -> str:
    regressed, fixed, newly_listed, unknown_now = _TITLES
    if now == FIXED:
        return fixed if was.lower() in FAILING else ""
    if now == REGRESSED and was.lower() != REGRESSED:
        return regressed
    if now in (OPEN, REGRESSED):
        return newly_listed
    return unknown_now if now.isupper() and was != ABSENT else ""


def comment_text(changes: Changes, matrix: Matrix, block: str) -> str:
    """The comment for these changes, or nothing when no cell changed."""
    lines = _LINES_PER_KIND
    while len((text := _comment(changes, matrix, block, lines)).encode()) > _COMMENT_LIMIT and lines:
        lines //= 2
    return text if changes.cells else ""


def _comment(changes: Changes, matrix: Matrix, block: str, lines: int) -> str:
    rows = {row.name: row for row in matrix.rows}

    def line(key: Key) -> str:
        why = reason(rows[key.operator].cells[key.transform])
        return f"{code_span(key.operator)} under {code_span(key.transform)}" + (f" \N{EM DASH} {why}" if why else "")

    kinds = [
        {
            "title": title,
            "count": plural(len(keys), "cell"),
            "lines": list(map(line, keys[:lines])),
            "more": keys[lines:],
        }
        for title, keys in changes.cells.items()
    ]
    before, basis = changes.before, matrix.basis
    context = {
        "block": block,
        "now": markdown_text(f"torch {basis.build.version} on {basis.device}"),
        "before": markdown_text(f"torch {before.torch} on {before.device}") if before.torch else "",
        "kinds": kinds,
    }
    return render("issue-comment.md.j2", context)
