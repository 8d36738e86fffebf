"""`opmatrix usage`."""

from pathlib import Path

import click

from opmatrix.cli.options import CACHE, PATH, examples, with_settings
from opmatrix.cli.output import emit, format_of, format_option, output_option
from opmatrix.project.settings import Settings

_FORMATS = ("text", "markdown", "html", "json", "csv")


@click.command(
    epilog=examples("opmatrix usage usage.db", "opmatrix usage usage.db --label 'tests/test_bert*' --missed")
)
@click.argument("databases", metavar="DATABASE...", nargs=-1, required=True, type=PATH)
@click.option(
    "--label", "labels", multiple=True, metavar="NAME", help="Only this model or test, or a glob. Repeatable."
)
@click.option("--missed", is_flag=True, help="Also list the overridable APIs that were not used.")
@click.option("--shapes/--no-shapes", default=True, help="List the arguments' profiles, if any (the default).")
@click.option("--forms", is_flag=True, help="Also list the forms of the API calls.")
@format_option(*_FORMATS)
@output_option
@with_settings(("snapshot", "import", "opinfos"), CACHE)
def command(
    databases: tuple[Path, ...],
    labels: tuple[str, ...],
    missed: bool,
    shapes: bool,
    forms: bool,
    output_format: str | None,
    output: Path | None,
    settings: Settings,
) -> None:
    """List the APIs, ATen operators and shapes that a trace recorded, and how much of torch's API that covers."""
    from opmatrix.analysis.usage import build_overview
    from opmatrix.cli.output import emit_page
    from opmatrix.operators import OperatorSet
    from opmatrix.tracer.database import read_usage
    from opmatrix.views.usage import overview_csv, overview_page

    usage = read_usage(databases, labels=labels, profiles=shapes, forms=forms)
    overview = build_overview(usage, OperatorSet.from_settings(settings).lookup, missed=missed)
    output_format = output_format or format_of(output, _FORMATS)
    if output_format == "csv":
        emit(overview_csv(overview), output)
    else:
        emit_page(overview, overview_page(overview), output_format, 0, output)
