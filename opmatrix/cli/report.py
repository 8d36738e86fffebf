"""`opmatrix report`."""

from pathlib import Path

import click

from opmatrix.analysis.document import report_document
from opmatrix.cli.options import EVIDENCE, SELECTION, examples, format_option, output_option, with_settings
from opmatrix.cli.output import emit
from opmatrix.project.settings import Settings
from opmatrix.project.workspace import Workspace
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.text import json_text
from opmatrix.views.formats import format_of
from opmatrix.views.full import report_csv, report_markdown

_FORMATS = ("markdown", "html", "csv", "json")


@click.command(
    epilog=examples(
        "opmatrix report --top 125 -o support.md",
        "opmatrix report --format html -o support.html",
        "opmatrix report --ops 'fft.*' --format csv",
    )
)
@with_settings(SELECTION, EVIDENCE)
@click.option(
    "--template",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Your own Jinja2 template, for Markdown or HTML.",
)
@format_option(*_FORMATS)
@output_option
def command(settings: Settings, template: Path | None, output_format: str | None, output: Path | None) -> None:
    """Write the whole matrix, with a reason for every No and Unknown."""
    if template and output_format in ("csv", "json"):
        raise OpmatrixError(f"--template goes with --format markdown or html, not {output_format}. Drop one of them.")
    matrix = Workspace(settings).matrix()
    match output_format or format_of(output, ["html"] if template else _FORMATS):
        case "json":
            text = json_text(report_document(matrix))
        case "csv":
            text = report_csv(matrix)
        case "html":
            from opmatrix.views.html import render_html

            text = render_html(matrix, template)
        case _:
            text = report_markdown(matrix, template)
    emit(text, output)
