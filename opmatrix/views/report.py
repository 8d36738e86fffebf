"""The whole matrix as Markdown, which leads with what fails, or as CSV."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.analysis.document import CellDocument, cell_document
from opmatrix.model.causes import describe_trigger
from opmatrix.model.faults import Fault, known_issues, wrong_results
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Source, Support, Verdict, describe_verdict, verdict_notes
from opmatrix.system.text import csv_text, first_few, plural
from opmatrix.views.page import Bullets, Code, Column, Section, Styled, Table, Text
from opmatrix.views.summary import summary_context
from opmatrix.views.templating import render
from opmatrix.views.wording import (
    CAUSE_WORDS,
    code_list,
    describe_count,
    describe_disagreement,
    name_transforms,
    without_implied,
)

_CSV_HEADER = (
    *("operator", "usage", "transform", "support", "source", "cause"),
    *("partial", "disagrees", "kernels", "conditions", "detail", "by_design", "edges", "issues", "polyfill"),
)
_TRANSFORMS_OF_A_FAULT = 4
_FIRST_COLUMNS = (Column("Operator", "code"), Column("Uses", "number"))
_NOTE_MEANINGS = {
    "partial": "fails for some arguments only",
    "by design": "cannot or will not be supported",
    "conditional": "works on the condition that its reason gives",
    "known issue": "works for ordinary calls, and fails at some edge inputs",
    "derivative silently 0": "autograd takes the result for a constant, which it is not",
}


class ReasonView(Struct, frozen=True):
    transforms: str
    verdict: str
    detail: str
    kernels: tuple[str, ...]
    conditions: tuple[str, ...]
    disagreement: str
    link: str
    polyfills: tuple[str, ...]
    support: Support


class OperatorView(Struct, frozen=True):
    """A row as templates see it."""

    name: str
    usage: float
    share: float
    has_opinfo: bool
    cells: dict[str, CellDocument]
    labels: dict[str, str]
    reasons: list[ReasonView]


def report_markdown(matrix: Matrix, template: Path | None = None) -> str:
    shares = matrix.shares()
    operators = [_view(row, shares[row.name]) for row in matrix.rows]
    causes = {cell.verdict.cause for row in matrix.rows for cell in row.cells.values() if not cell.verdict.support}
    failing = [row for row in matrix.rows if not all(cell.verdict.support for cell in row.cells.values())]
    failing_names = {row.name for row in failing}
    passing = [row for row in matrix.rows if row.name not in failing_names]
    edge_note = "Ordinary calls decide a cell. These failures show only at edge inputs."
    context = summary_context(matrix) | {
        "operators": operators,
        "causes": {str(cause): words.meaning for cause, words in CAUSE_WORDS.items() if cause in causes},
        "failing": [operator for operator in operators if operator.name in failing_names],
        "wrong_results": [Section("Silently wrong results", [_faults(wrong_results(matrix))])],
        "failures": [Section("Operators that are No or Unknown", [_failures(failing, matrix), _legend(failing)])],
        "known_issues": [Section("Other known issues", [_faults(known_issues(matrix), edge_note)])],
        "passing": [Section(f"Yes throughout: {plural(len(passing), 'operator')}", [_passing(passing)], folded=True)],
    }
    return render("report.md.j2", context, override=template)


def _faults(faults: Sequence[Fault], note: str = "") -> Table:
    def row(fault: Fault) -> list[Text]:
        transforms = first_few(without_implied(fault.transforms), _TRANSFORMS_OF_A_FAULT)
        inputs = "; ".join(map(describe_trigger, fault.triggers)) or "ordinary calls"
        failure = fault.example.failure
        example = (Code(failure.call), f": {failure.message}") if failure.call else failure.message
        return [code_list(fault.operators), transforms, inputs, example]

    return Table(["Operators", "Under", "With", Column("Example", "detail")], list(map(row, faults)), note)


def _uses(row: Row) -> str:
    return describe_count(row.usage) if row.usage else "-"


def _failures(rows: Sequence[Row], matrix: Matrix) -> Table:
    def label(verdict: Verdict) -> Text:
        return Styled(describe_verdict(verdict), "" if verdict.support else "bold")

    cells = [[row.name, _uses(row), *(label(cell.verdict) for cell in row.cells.values())] for row in rows]
    return Table([*_FIRST_COLUMNS, *matrix.transforms], cells, "Most used first.")


def _legend(rows: Sequence[Row]) -> Bullets:
    used = {note for row in rows for cell in row.cells.values() for note in verdict_notes(cell.verdict)}
    meanings = {str(cause): words.meaning for cause, words in CAUSE_WORDS.items()} | _NOTE_MEANINGS
    return Bullets([(Code(note), f": {meaning}") for note, meaning in meanings.items() if note in used])


def _passing(rows: Sequence[Row]) -> Table:
    return Table([*_FIRST_COLUMNS, "Remarks"], [[row.name, _uses(row), _remarks(row)] for row in rows])


def _remarks(row: Row) -> str:
    groups: dict[str, list[str]] = {}
    for transform, cell in row.cells.items():
        verdict = cell.verdict
        needs = [f"needs: {condition}" for condition in verdict.conditions]
        notes = (
            [f"exempt: {verdict.detail.rstrip('.')}"]
            if verdict.exempt
            else verdict_notes(replace(verdict, conditions=()))
        )
        for note in notes + needs:
            groups.setdefault(note, []).append(transform)
    derivatives = [name for name in row.cells if transform_named(name).differentiates]
    return "; ".join(
        note if group in (list(row.cells), derivatives) else f"{note} ({name_transforms(group, row.cells)})"
        for note, group in groups.items()
    )


def _view(row: Row, share: float) -> OperatorView:
    cells = {transform: cell_document(cell) for transform, cell in row.cells.items()}
    labels = {
        transform: describe_verdict(cell.verdict) + ("; disputed" if cell.disagrees else "")
        for transform, cell in row.cells.items()
    }
    groups: dict[ReasonView, list[str]] = {}
    for transform, cell in row.cells.items():
        if reason := _reason(cell):
            groups.setdefault(reason, []).append(transform)
    reasons = [replace(reason, transforms=name_transforms(group, cells)) for reason, group in groups.items()]
    return OperatorView(row.name, row.usage, share, row.has_opinfo, cells, labels, reasons)


def _reason(cell: Cell) -> ReasonView | None:
    verdict = cell.verdict
    exempted = verdict.source is Source.EXEMPTION or verdict.by_design
    if verdict.support and not (exempted or verdict.conditions or verdict.drops_derivative or cell.disagrees):
        return None
    link = cell.exemption.link if exempted and cell.exemption else ""
    disagreement = describe_disagreement(cell)
    return ReasonView(
        "",
        describe_verdict(verdict),
        verdict.detail,
        verdict.kernels,
        verdict.conditions,
        disagreement,
        link,
        cell.polyfills,
        verdict.support,
    )


def report_csv(matrix: Matrix) -> str:
    """A line for each cell, which is the shape that filters and pivot tables want."""
    polyfill = str(matrix.basis.settings.polyfill).lower()
    cells = [(row, name, cell) for row in matrix.rows for name, cell in row.cells.items()]
    return csv_text(
        [_CSV_HEADER, *([row.name, row.usage, name, *_fields(cell), polyfill] for row, name, cell in cells)]
    )


def _fields(cell: Cell) -> list[str]:
    def words(*values: object) -> list[str]:
        return [str(value).lower() for value in values]

    verdict = cell.verdict
    return [
        *words(verdict.support, verdict.source, verdict.cause, verdict.partial, cell.disagrees),
        *("; ".join(verdict.kernels), "; ".join(verdict.conditions), verdict.detail),
        *words(verdict.by_design, bool(cell.measurement and cell.measurement.edges)),
        "; ".join(f"{issue.cause}: {issue.trigger}" for issue in verdict.issues),
    ]
