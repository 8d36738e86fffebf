"""`opmatrix report`."""

from pathlib import Path

import click

from opmatrix.cli.options import EVIDENCE, SELECTION, examples, with_settings
from opmatrix.cli.output import emit, format_option, output_option
from opmatrix.operators import REPORT_FORMATS, OperatorSet
from opmatrix.project.settings import Settings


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
@format_option(*REPORT_FORMATS)
@output_option
def command(settings: Settings, template: Path | None, output_format: str, output: Path | None) -> None:
    """Write the whole matrix, with a reason for every No and Unknown."""
    if template and output_format != "html" and not click.get_current_context().params["output_format"]:
        output_format = "markdown"  # A template may write any kind of file, so the ending of -o does not count.
    emit(OperatorSet.from_settings(settings).report(output_format, template=template), output)
