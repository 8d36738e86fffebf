"""What `diagnose` returns. These records are also its JSON format."""

import sys

from msgspec import Struct

from opmatrix.checker.findings import Blocker, FallbackCost, Fix, Outcome, TransformResult
from opmatrix.checker.render import result_blocks, result_summary
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import json_text, plural
from opmatrix.views.layout import page_html, page_markdown, page_text
from opmatrix.views.page import Block, Bullets, Code, Column, Page, Paragraph, Section, Table


class DiagnosedCall(Struct, frozen=True):
    """The calls that one line makes with one function and one form of arguments."""

    transform: str
    """The composition, outermost first, such as `vmap(grad)`."""
    where: str
    outcome: Outcome
    blockers: tuple[Blocker, ...] = ()
    fixes: tuple[Fix, ...] = ()
    compared_with: tuple[str, ...] = ()
    """The references that the values agreed with. Empty when they were not compared; `notes` then says why."""
    notes: tuple[str, ...] = ()
    cost: FallbackCost | None = None
    source: str = ""
    """The code at `where`."""

    @property
    def result(self) -> TransformResult:
        return TransformResult(self.outcome, self.blockers, self.fixes, self.compared_with, self.notes, self.cost)


class DiagnoseReport(Struct, kw_only=True):
    """It fills as the program runs."""

    schema: int = 1
    torch: str
    calls: list[DiagnosedCall] = []
    notes: list[str] = []
    status: int | None = None
    """The program's own exit status. None for a `with` block."""

    def passed(self, strict: bool = False) -> bool:
        """Whether no call raises or is wrong; with `strict`, also whether none falls back."""
        allowed = ("works",) if strict else ("works", "fallback")
        return all(call.outcome in allowed for call in self.calls)

    def __bool__(self) -> bool:
        """`passed()`. A failing report also prints itself to stderr, since `assert` would not show it."""
        if not self.passed():
            print(self, file=sys.stderr)
        return self.passed()

    def to_json(self) -> str:
        return json_text(self)

    def to_markdown(self) -> str:
        return page_markdown(diagnosis_page(self))

    def __str__(self) -> str:
        return page_text(diagnosis_page(self), Terminal()).rstrip("\n")

    def _repr_html_(self) -> str:
        return page_html(diagnosis_page(self))

    __repr__ = __str__
    _repr_markdown_ = to_markdown


def diagnosis_page(report: DiagnoseReport) -> Page:
    rows = [(call.transform, call.where, call.outcome, result_summary(call.result)) for call in report.calls]
    blocks: list[Block] = [
        Paragraph(f"{plural(len(rows), 'distinct torch.func call')} on torch {report.torch}"),
        Table([Column("transform", "code"), Column("line", "code"), "outcome", "detail"], rows, whole=True),
    ]
    advised: set[object] = set()
    for call in report.calls:
        title = (Code(call.transform), " at ", Code(call.where), f": {call.outcome}")
        blocks.append(Section(title, result_blocks(call.transform, call.result, advised)))
    return Page("Diagnosis", [*blocks, Section("Notes", [Bullets(report.notes)])])
