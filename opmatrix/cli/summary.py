"""`opmatrix summary`."""

import math
from pathlib import Path

import click

from opmatrix.analysis.document import ForwardAd, summary_document
from opmatrix.cli.options import EVIDENCE, SELECTION, examples, format_option, output_option, with_settings
from opmatrix.cli.output import emit, fail_gate
from opmatrix.model.matrix import Matrix
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import json_text
from opmatrix.views.formats import format_of
from opmatrix.views.summary import summary_context, summary_csv, summary_text


def _percentage(text: str) -> float:
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number <= 100:
        raise click.BadParameter(f"{text!r} is not a percentage. Give a number from 0 to 100, such as 95.")
    return number


@click.command(
    epilog=examples(
        "opmatrix summary --top 125",
        "opmatrix summary --ops 'linalg.*,add_,nn.LSTM' --format markdown",
        "opmatrix summary --top 60 --transforms vmap,jvp --fail-under 95",
    )
)
@with_settings(SELECTION, EVIDENCE)
@click.option("--forward-ad", is_flag=True, help="Also count forward AD among the OpInfo-tested operators.")
@click.option(
    "--limit",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    metavar="N",
    help="How many No or Unknown operators to list; 0 lists all.",
)
@click.option(
    "--fail-under",
    type=_percentage,
    metavar="PCT",
    help="Exit with status 1 if any transform's Yes share of usage, leaving out what is by design, is below this.",
)
@format_option("text", "markdown", "csv", "json")
@output_option
def command(
    settings: Settings,
    forward_ad: bool,
    limit: int,
    fail_under: float | None,
    output_format: str | None,
    output: Path | None,
) -> None:
    """Count Yes, No and Unknown for each transform, plainly and weighted by usage."""
    operators = OperatorSet.from_settings(settings)
    matrix = operators.matrix(scripts=False)
    figures = _forward_ad(operators, matrix) if forward_ad else None
    match output_format or format_of(output, ("markdown", "csv", "json")):
        case "json":
            text = json_text(summary_document(matrix, figures))
        case "csv":
            text = summary_csv(matrix, figures)
        case "markdown":
            from opmatrix.views.templating import render

            text = render("summary.md.j2", summary_context(matrix, limit, figures))
        case _:
            text = summary_text(matrix, Terminal.for_output(output), limit, figures)
    emit(text, output)
    if fail_under is not None and (missed := _below_threshold(matrix, fail_under)):
        # Rounded down, so that a share that misses never reads as the threshold itself.
        listed = ", ".join(f"{name} {math.floor(round(share * 100, 9)) / 100:g}%" for name, share in missed.items())
        fail_gate(f"The Yes share of usage is under {fail_under:g}%: {listed}.")


def _below_threshold(matrix: Matrix, threshold: float) -> dict[str, float]:
    """Each transform's Yes percentage of the usage that can be supported, where it is under `threshold`."""
    shares = {}
    for name, tally in matrix.summary().items():
        if (supportable := round(1 - tally.usage_by_design, 12)) > 0:
            shares[name] = 100 * tally.usage.yes / supportable
    # 57 of 100 is 56.99999999999999% in binary.
    return {name: share for name, share in shares.items() if round(share, 9) < threshold}


def _forward_ad(operators: OperatorSet, matrix: Matrix) -> ForwardAd:
    from opmatrix.analysis.apis import forward_ad_figures, narrow

    workspace = operators.workspace
    under_jvp = matrix if "jvp" in matrix.transforms else operators.matrix("jvp")
    return forward_ad_figures(narrow(workspace.funnel, operators.names).tested, workspace.names, under_jvp)
