"""The whole matrix as Markdown or CSV, with a reason for every cell that is not a plain Yes."""

from pathlib import Path
from typing import NamedTuple

from opmatrix.analysis.document import CellDocument, cell_document
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.rule import Cell
from opmatrix.model.verdict import Source, Support
from opmatrix.system.text import csv_text
from opmatrix.views.summary import name_transforms, summary_context
from opmatrix.views.templating import render
from opmatrix.views.wording import CAUSE_MEANINGS, describe_disagreement, describe_verdict

_CSV_HEADER = (
    *("operator", "usage", "transform", "support", "source", "cause"),
    *("partial", "disagrees", "kernels", "conditions", "detail"),
)


class Reason(NamedTuple):
    transforms: str
    verdict: str
    detail: str
    kernels: tuple[str, ...]
    conditions: tuple[str, ...]
    disagreement: str
    link: str


class OperatorView(NamedTuple):
    """A row as templates see it."""

    name: str
    usage: float
    share: float
    has_opinfo: bool
    cells: dict[str, CellDocument]
    labels: dict[str, str]
    reasons: list[Reason]


def report_markdown(matrix: Matrix, template: Path | None = None) -> str:
    shares = matrix.shares()
    causes = {cell.verdict.cause for row in matrix.rows for cell in row.cells.values() if not cell.verdict.support}
    context = summary_context(matrix) | {
        "operators": [_view(row, shares[row.name]) for row in matrix.rows],
        "causes": {str(cause): meaning for cause, meaning in CAUSE_MEANINGS.items() if cause in causes},
    }
    return render("report.md.j2", context, override=template)


def _view(row: Row, share: float) -> OperatorView:
    cells = {transform: cell_document(cell) for transform, cell in row.cells.items()}
    labels = {
        transform: describe_verdict(cell.verdict) + ("; disputed" if cell.disagrees else "")
        for transform, cell in row.cells.items()
    }
    groups: dict[Reason, list[str]] = {}
    for transform, cell in row.cells.items():
        if reason := _reason(cell):
            groups.setdefault(reason, []).append(transform)
    reasons = [reason._replace(transforms=name_transforms(group, len(cells))) for reason, group in groups.items()]
    return OperatorView(row.name, row.usage, share, row.has_opinfo, cells, labels, reasons)


def _reason(cell: Cell) -> Reason | None:
    verdict = cell.verdict
    exempted = verdict.source is Source.EXEMPTION
    if verdict.support is Support.YES and not (exempted or verdict.conditions or cell.disagrees):
        return None
    link = cell.exemption.link if exempted and cell.exemption else ""
    disagreement = describe_disagreement(cell)
    return Reason(
        "", describe_verdict(verdict), verdict.detail, verdict.kernels, verdict.conditions, disagreement, link
    )


def report_csv(matrix: Matrix) -> str:
    """A line for each cell, which is the shape that filters and pivot tables want."""
    lines = [[row.name, row.usage, name, *_columns(cell)] for row in matrix.rows for name, cell in row.cells.items()]
    return csv_text([_CSV_HEADER, *lines])


def _columns(cell: Cell) -> list[str]:
    verdict = cell.verdict
    words = [verdict.support, verdict.source, verdict.cause, verdict.partial, cell.disagrees]
    lists = ["; ".join(verdict.kernels), "; ".join(verdict.conditions)]
    return [*(str(word).lower() for word in words), *lists, verdict.detail]
