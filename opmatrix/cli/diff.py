"""`opmatrix diff`."""

from pathlib import Path

import click

from opmatrix.cli.options import CACHE, EXEMPTIONS, SELECTION, examples, with_settings
from opmatrix.cli.output import fail_gate
from opmatrix.cli.pages import emit_page, page_options
from opmatrix.project.settings import Settings
from opmatrix.project.sides import diff_of
from opmatrix.system.text import plural
from opmatrix.views.diff import diff_page


@click.command(
    epilog=examples(
        "opmatrix diff 2.13.0 2.16.0",
        "opmatrix diff cpu.json.gz xpu.json.gz --top 125",
        "opmatrix diff baseline.json today.json --fail-on-regression",
    )
)
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@with_settings(SELECTION, ("evidence",), EXEMPTIONS, CACHE)
@click.option("--fail-on-regression", is_flag=True, help="Exit with status 1 when a cell has regressed.")
@page_options
def command(
    before: str,
    after: str,
    settings: Settings,
    fail_on_regression: bool,
    limit: int | None,
    output_format: str | None,
    output: Path | None,
) -> None:
    """Show what was fixed, regressed, added and removed from A to B, most used first.

    Each is a snapshot, a saved `report --format json`, or the version of a shipped torch release. They may be of two
    devices. A new operator is no regression.
    """
    diff = diff_of(before, after, settings)
    emit_page(diff, diff_page(diff), output_format, limit, output)
    if fail_on_regression and diff.regressed:
        fail_gate(f"--fail-on-regression: {plural(len(diff.regressed), 'cell')} regressed.")
