"""A report in each format. Each imports only what it needs, since start-up is most of a warm run."""

from pathlib import Path

from opmatrix.model.matrix import Matrix
from opmatrix.project.workspace import Workspace
from opmatrix.system.errors import OpmatrixError, suggest_choices
from opmatrix.system.text import json_text

REPORT_FORMATS = ("markdown", "html", "csv", "json")


def check_report_format(output_format: str, template: Path | None) -> None:
    if output_format not in REPORT_FORMATS:
        raise OpmatrixError(
            f"a report has no format {output_format!r}.{suggest_choices(output_format, REPORT_FORMATS)}"
        )
    if template and output_format in ("csv", "json"):
        raise OpmatrixError(f"--template goes with --format markdown or html, not {output_format}. Drop one of them.")


def report_text(matrix: Matrix, workspace: Workspace, output_format: str, template: Path | None) -> str:
    if output_format == "json":
        from opmatrix.analysis.document import report_document

        return json_text(report_document(matrix))
    if output_format == "html":
        return _web_page(matrix, workspace, template)
    from opmatrix.views.report import report_csv, report_markdown

    return report_csv(matrix) if output_format == "csv" else report_markdown(matrix, template)


def _web_page(matrix: Matrix, workspace: Workspace, template: Path | None) -> str:
    from opmatrix.views.html import PageData, page_data, render_html

    def collect() -> PageData:
        return page_data(matrix, workspace.whole_matrix(matrix), workspace.names)

    return render_html(matrix, template, workspace.cached_from(matrix, PageData, collect))
