"""`opmatrix gaps`."""

from pathlib import Path

import click

from opmatrix.cli.options import EVIDENCE, SELECTION, examples, with_settings
from opmatrix.cli.output import emit_page, page_options
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.views.gaps import gaps_page


@click.command(
    epilog=examples(
        "opmatrix gaps",
        "opmatrix gaps --transforms fast_vmap --usage models",
        "opmatrix gaps --snapshot 2.16.0 -o gaps.md",
    )
)
@with_settings(SELECTION, EVIDENCE)
@page_options
def command(settings: Settings, limit: int | None, output_format: str | None, output: Path | None) -> None:
    """Say what to implement next.

    Groups the No cells by the missing kernel or formula, and ranks each by the usage that fixing it would unlock.
    Wrong results come first. What is by design is left out, and what a later release has fixed is marked.
    """
    gaps, matrix = OperatorSet.from_settings(settings).gaps()
    emit_page(gaps, gaps_page(gaps, matrix), output_format, limit, output)
