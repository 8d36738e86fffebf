"""What has changed since the last run, by the rule that `diff` has, and the comment that says so."""

import os
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.analysis.regressions import ChangeKind, cell_change, detailed_run_of, method_of, run_of
from opmatrix.model.faults import Kind, builds_on, complexity
from opmatrix.model.matrix import Matrix
from opmatrix.model.verdict import Support
from opmatrix.system.text import markdown_text
from opmatrix.tracker.checklist import title_of
from opmatrix.tracker.items import FIXED_NOW, Items, describe_place
from opmatrix.tracker.markers import escape_markers
from opmatrix.tracker.state import FIXED, REGRESSED, BlockSelection, Key, Place, State, pack_comment
from opmatrix.views.templating import render

_LINES_PER_KIND = 40
_COMMENT_LIMIT = 60_000


class RunComparison:
    """The cells of a matrix beside those that the last run stored."""

    def __init__(self, before: State, matrix: Matrix, selection: BlockSelection) -> None:
        method = method_of(matrix.basis)
        variants = {row.name: row.variants for row in matrix.rows if any(row.variants)}
        self.after = State(matrix.basis.build.version, matrix.basis.device, {}, {}, variants, method, selection)
        """The next state, as yet without its items."""
        self.regressed: dict[Place, None] = {}
        self.fixed: list[Place] = []
        self.unknown: list[Place] = []
        for row in matrix.rows:
            new_variants = set(row.variants) - set(before.variants.get(row.name, [""]))
            for transform, cell in row.cells.items():
                key, place = Key(transform, row.name), Place(row.name, transform)
                old, run = before.runs.get(key), replace(run_of(cell), passed=0)
                self.after.runs[key] = run
                if old is None or old == run:
                    continue
                if run.support is Support.UNKNOWN and old.support is not Support.UNKNOWN:
                    self.unknown.append(place)
                # The block has no room for the edge calls that passed, so it cannot show that a failing one once did.
                old = replace(old, edges_passed="")
                if change := cell_change(old, detailed_run_of(cell), (before.method, method), new_variants):
                    for trigger, kind in {"": change.ordinary, **change.issues}.items():
                        if kind is ChangeKind.REGRESSED:
                            self.regressed[replace(place, trigger=trigger)] = None
                    self.fixed += [place] if change.ordinary is ChangeKind.FIXED else []


class Changes(Struct, frozen=True):
    before: State
    after: State
    lines: dict[str, list[str]]
    """A line of Markdown for each change, by the heading that it gets in a comment, worst and most used first."""

    @classmethod
    def of(cls, before: State, cells: RunComparison, items: Items) -> "Changes":
        regressed, fixed, new = [], [], []
        for key, entry in items.entries.items():
            was = items.was.get(key, set())
            if entry.section == FIXED_NOW:
                fixed += [entry] if was != {FIXED} else []
            elif entry.fault and entry.section != Kind.BY_DESIGN:
                if entry.item.state == REGRESSED and (REGRESSED not in was or entry.item.place in cells.regressed):
                    regressed.append(entry)
                elif was <= {FIXED}:
                    new.append(entry)
        # A cell can change while its fault stays: it gains or loses an operator, or a run no longer decides.
        blamed = {name for entry in regressed if entry.fault for name in entry.fault.operators}
        ticked = {entry.item.place.operator for entry in fixed}
        lost = [place for place in cells.regressed if place.operator not in blamed]
        lines = {
            "Regressed": [*map("".join, map(title_of, regressed)), *_by_operator(lost)],
            "Fixed": [
                *map("".join, map(title_of, fixed)),
                *_by_operator(place for place in cells.fixed if place.operator not in ticked),
            ],
            "Newly listed": [*map("".join, map(title_of, new))],
            "Unknown now": _by_operator(place for place in cells.unknown if place not in cells.regressed),
        }
        after = replace(cells.after, items={key: entry.item for key, entry in items.entries.items()})
        return cls(before, after, {title: found for title, found in lines.items() if found})

    def describe(self) -> str:
        return ", ".join(f"{len(lines):,} {title.lower()}" for title, lines in self.lines.items())


def _by_operator(places: Iterable[Place]) -> list[str]:
    """The places in words, without those whose transform builds on another's."""
    groups: dict[tuple[str, str], list[Place]] = {}
    for place in sorted(places, key=lambda place: complexity(place.transform)):
        simpler = groups.setdefault((place.operator, place.trigger), [])
        if not any(builds_on(place.transform, other.transform) for other in simpler):
            simpler.append(place)
    return ["".join(describe_place(place)) for group in groups.values() for place in group]


def comment_text(changes: Changes, block: str, room: int = _COMMENT_LIMIT) -> str:
    """The comment, or nothing when nothing changed. Packed, it must fit the `room` that the body has left."""
    before, after = changes.before, changes.after
    context = {
        "block": block,
        "now": markdown_text(f"torch {after.torch} on {after.device}"),
        "before": markdown_text(f"torch {before.torch} on {before.device}") if before.torch else "",
    }
    most = _LINES_PER_KIND
    while changes.lines:
        kinds = [
            {"title": title, "count": f"{len(lines):,}", "lines": lines[:most], "more": lines[most:]}
            for title, lines in changes.lines.items()
        ]
        text = escape_markers(render("issue-comment.md.j2", {**context, "kinds": kinds}))
        if not most or (len(text.encode()) <= _COMMENT_LIMIT and len(pack_comment(text)) <= room):
            return text
        most //= 2
    return ""


def with_id(comment: str) -> str:
    """The comment with a hidden id, by which a later run sees whether it has arrived."""
    return f"{comment}\n<!-- opmatrix:comment {os.urandom(8).hex()} -->"


def id_of(comment: str) -> str:
    return comment.rpartition("\n")[2]
