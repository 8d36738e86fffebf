"""What `diagnose` returns. These records are also its JSON format."""

from msgspec import Struct

from opmatrix.checker.findings import Blocker, FallbackCost, Fix, Outcome, TransformResult
from opmatrix.checker.render import result_blocks, result_summary
from opmatrix.checker.reporting import Reporting
from opmatrix.system.text import plural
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


class DiagnoseReport(Reporting, Struct, kw_only=True):
    """It fills as the program runs."""

    schema: int = 1
    torch: str
    calls: list[DiagnosedCall] = []
    notes: list[str] = []
    status: int | None = None
    """The program's own exit status. None for a `with` block."""

    def _outcomes(self) -> list[Outcome]:
        return [call.outcome for call in self.calls]

    def _page(self) -> Page:
        return diagnosis_page(self)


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
