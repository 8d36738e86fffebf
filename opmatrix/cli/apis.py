"""`opmatrix apis`."""

from pathlib import Path

import click

from opmatrix.analysis import apis
from opmatrix.cli.options import EVIDENCE, SELECTION, examples, with_settings
from opmatrix.cli.output import emit, format_option, output_option
from opmatrix.maintaining import MaintainerSet
from opmatrix.project.settings import Settings
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import json_text
from opmatrix.views.apis import apis_csv, apis_page, apis_text
from opmatrix.views.layout import page_markdown


@click.command(
    epilog=examples(
        "opmatrix apis",
        "opmatrix apis --list method-only",
        "opmatrix apis --list need-opinfo --top 125",
        "opmatrix apis --per-test --pytorch-root ~/pytorch",
    )
)
@with_settings(SELECTION, EVIDENCE)
@click.option(
    "--list",
    "listed",
    type=click.Choice(apis.LISTS, case_sensitive=False),
    help="Print a stage of the funnel; the cared-about APIs that are untested; the methods with no function; "
    "the operators that need an OpInfo, most used first; or the selection by usage count.",
)
@click.option("--per-test", is_flag=True, help="Count Yes, No and Unknown over the OpInfo-tested operators.")
@format_option("text", "markdown", "csv", "json")
@output_option
def command(settings: Settings, listed: str | None, per_test: bool, output_format: str, output: Path | None) -> None:
    """Show the funnel from public overridable APIs down to the operators that an OpInfo tests.

    --top and --ops narrow it to those operators.
    """
    if listed and per_test:
        raise OpmatrixError("--list and --per-test print different tables. Give one of them.")
    document = MaintainerSet.from_settings(settings).apis(listed, per_test)
    match output_format:
        case "json":
            text = json_text(document)
        case "csv":
            text = apis_csv(document)
        case "markdown":
            text = page_markdown(apis_page(document))
        case _:
            text = apis_text(document, Terminal.for_output(output))
    emit(text, output)
