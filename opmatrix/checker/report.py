"""What `check` returns, and its page."""

import sys
from collections.abc import Iterator

from msgspec import Struct

from opmatrix.checker.findings import Fix, Submodule, TransformResult
from opmatrix.checker.render import (
    COLOURS,
    blocker_blocks,
    blocker_title,
    fix_blocks,
    result_notes,
    result_summary,
    tree_item,
)
from opmatrix.system.errors import OpmatrixError, did_you_mean
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import json_text
from opmatrix.views.layout import page_html, page_markdown, page_text
from opmatrix.views.page import Bullets, Code, Column, Page, Paragraph, Section, Styled, Table


class CheckReport(Struct, frozen=True, kw_only=True):
    schema: int = 1
    torch: str
    subject: str
    results: dict[str, TransformResult]
    skipped: dict[str, str]
    """Transforms that do not apply to this model, with the reason."""
    fixes: tuple[Fix, ...]
    tree: Submodule
    notes: tuple[str, ...]

    def __getitem__(self, transform: str) -> TransformResult:
        return self.results[transform]

    def passed(self, strict: bool = False) -> bool:
        """Whether nothing raises or is wrong; with `strict`, also whether nothing falls back."""
        allowed = ("works",) if strict else ("works", "fallback")
        return all(result.outcome in allowed for result in self.results.values())

    def __bool__(self) -> bool:
        """`passed()`. A failing report also prints itself to stderr, since `assert` would not show it."""
        if not self.passed():
            print(self, file=sys.stderr)
        return self.passed()

    def submodule(self, name: str) -> Submodule:
        nodes = {node.name: node for node in self.tree.walk()}
        if name not in nodes:
            raise OpmatrixError(f"{self.subject} has no submodule {name!r}.{did_you_mean(name, nodes)}")
        return nodes[name]

    def to_json(self) -> str:
        return json_text(self)

    def to_markdown(self) -> str:
        return page_markdown(report_page(self))

    def __str__(self) -> str:
        return page_text(report_page(self), Terminal()).rstrip("\n")

    def _repr_html_(self) -> str:
        return page_html(report_page(self))

    __repr__ = __str__
    _repr_markdown_ = to_markdown


def report_page(report: CheckReport) -> Page:
    rows = [(name, str(result.outcome), result_summary(result)) for name, result in report.results.items()]
    rows += [(name, "skipped", why) for name, why in report.skipped.items()]
    tree = [tree_item(report.tree, report.subject)] if report.tree.children and report.tree.blocks else []
    shown: set[object] = set()
    sections = [
        Section((Code(names), ": ", Styled(result.outcome, COLOURS[result.outcome])), blocker_blocks(result, shown))
        for names, result in _alike(report)
    ]
    subject = (Code(report.subject), f" on torch {report.torch}")
    table = Table([Column("transform", "code"), "outcome", "detail"], rows)
    return Page(
        "opmatrix check",
        [
            Paragraph(subject),
            table,
            *sections,
            Section("Submodules", [Bullets(tree)]),
            *fix_blocks(report.fixes, report.results),
            _all_notes(report),
        ],
    )


def _alike(report: CheckReport) -> Iterator[tuple[str, TransformResult]]:
    """Transforms with the same blockers share a section. Only the wording of torch's errors may differ."""
    sections: dict[object, list[str]] = {}
    for name, result in report.results.items():
        key = tuple(
            (blocker_title(blocker), blocker.where, blocker.kernel, blocker.evidence, blocker.modules, blocker.outcome)
            + (blocker.message,) * (blocker.outcome != "raises")
            for blocker in result.blockers
        )
        if key:
            sections.setdefault(key, []).append(name)
    for names in sections.values():
        yield ", ".join(names), report[names[0]]


def _all_notes(report: CheckReport) -> Section:
    owners: dict[str, list[str]] = {}
    for name, result in report.results.items():
        for note in result_notes(result):
            owners.setdefault(note, []).append(name)
    return Section(
        "Notes", [Bullets([*report.notes, *(f"{', '.join(names)}: {note}" for note, names in owners.items())])]
    )
