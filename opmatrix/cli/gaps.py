"""`opmatrix gaps`."""

from pathlib import Path

import click

from opmatrix.analysis.gaps import Gaps, find_gaps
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
    operators = OperatorSet.from_settings(settings)
    workspace, matrix = operators.workspace, operators.matrix(scripts=False)
    need_no_opinfo = sorted(workspace.exemptions.need_no_opinfo)

    def find() -> Gaps:
        return find_gaps(matrix, workspace.names, need_no_opinfo, workspace.catalog.composite_kernels)

    gaps = workspace.cached_from(matrix, Gaps, find, need_no_opinfo)
    emit_page(gaps, gaps_page(gaps, matrix), output_format, limit, output)
