"""`opmatrix usage`."""

from pathlib import Path

import click

from opmatrix.cli.options import CACHE, PATH, examples, format_option, output_option, with_settings
from opmatrix.cli.output import emit
from opmatrix.project.settings import Settings
from opmatrix.views.formats import format_of

_FORMATS = ("text", "json", "csv")


@click.command(
    epilog=examples("opmatrix usage usage.db", "opmatrix usage usage.db --label 'tests/test_bert*' --missed")
)
@click.argument("databases", metavar="DATABASE...", nargs=-1, required=True, type=PATH)
@click.option(
    "--label", "labels", multiple=True, metavar="NAME", help="Only this model or test, or a glob. Repeatable."
)
@click.option("--missed", is_flag=True, help="Also list the overridable APIs that were not used.")
@click.option("--shapes/--no-shapes", default=True, help="List the arguments' profiles, if any (the default).")
@format_option(*_FORMATS)
@output_option
@with_settings(("snapshot", "import", "opinfos"), CACHE)
def command(
    databases: tuple[Path, ...],
    labels: tuple[str, ...],
    missed: bool,
    shapes: bool,
    output_format: str | None,
    output: Path | None,
    settings: Settings,
) -> None:
    """List the APIs, ATen operators and shapes that a trace recorded, and how much of torch's API that covers."""
    from opmatrix.analysis.usage import build_overview
    from opmatrix.project.workspace import Workspace
    from opmatrix.system.terminal import Terminal
    from opmatrix.system.text import json_text
    from opmatrix.tracer.database import read_usage
    from opmatrix.views.usage import overview_csv, overview_text

    usage = read_usage(databases, labels=labels, profiles=shapes)
    overview = build_overview(usage, Workspace(settings).names, missed=missed)
    match output_format or format_of(output, _FORMATS):
        case "json":
            text = json_text(overview)
        case "csv":
            text = overview_csv(overview)
        case _:
            text = overview_text(overview, Terminal.for_output(output))
    emit(text, output)
