"""What `check` returns, and its page."""

from collections.abc import Iterator

from msgspec import Struct

from opmatrix.checker.findings import Fix, Outcome, Submodule, TransformResult
from opmatrix.checker.render import (
    COLOURS,
    blocker_blocks,
    blocker_title,
    fix_blocks,
    result_notes,
    result_summary,
    tree_item,
)
from opmatrix.checker.reporting import Reporting
from opmatrix.system.errors import OpmatrixError, did_you_mean
from opmatrix.views.page import Bullets, Code, Column, Page, Paragraph, Section, Styled, Table


class CheckReport(Reporting, Struct, frozen=True, kw_only=True):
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

    def submodule(self, name: str) -> Submodule:
        nodes = {node.name: node for node in self.tree.walk()}
        if name not in nodes:
            raise OpmatrixError(f"{self.subject} has no submodule {name!r}.{did_you_mean(name, nodes)}")
        return nodes[name]

    def _outcomes(self) -> list[Outcome]:
        return [result.outcome for result in self.results.values()]

    def _page(self) -> Page:
        return report_page(self)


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
