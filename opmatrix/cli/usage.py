"""`opmatrix usage`."""

from pathlib import Path

import click

from opmatrix.cli.options import CACHE, examples, format_option, output_option, with_settings
from opmatrix.cli.output import emit
from opmatrix.workspace.settings import Settings


@click.command(
    epilog=examples("opmatrix usage usage.db", "opmatrix usage usage.db --label 'tests/test_bert*' --missed")
)
@click.argument("databases", metavar="DATABASE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--label", "labels", multiple=True, metavar="NAME", help="Only this model or test, or a glob. Repeatable."
)
@click.option("--missed", is_flag=True, help="Also list the overridable APIs that were not used.")
@click.option("--shapes/--no-shapes", default=True, help="List the arguments' profiles, if any (the default).")
@format_option("text", "json", "csv")
@output_option
@with_settings(("snapshot", "import", "opinfos"), CACHE)
def command(
    databases: tuple[Path, ...],
    labels: tuple[str, ...],
    missed: bool,
    shapes: bool,
    output_format: str,
    output: Path | None,
    settings: Settings,
) -> None:
    """List the APIs, ATen operators and shapes that a trace recorded, and how much of torch's API that covers."""
    from opmatrix.core.terminal import Terminal
    from opmatrix.core.text import json_text
    from opmatrix.usage.database import read_usage, refuse_to_overwrite
    from opmatrix.usage.listing import overview_csv, overview_text
    from opmatrix.usage.overview import build_overview
    from opmatrix.workspace.workspace import Workspace

    refuse_to_overwrite(output)
    usage = read_usage(databases, labels=labels, profiles=shapes)
    overview = build_overview(usage, Workspace(settings).names, missed=missed)
    if output_format == "text":
        emit(overview_text(overview, Terminal.for_output(output)), output)
    else:
        emit(json_text(overview) if output_format == "json" else overview_csv(overview), output)
