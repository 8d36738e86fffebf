"""The commands that print the matrix: `summary` counts it, and `report` writes all of it."""

import math
from collections.abc import Sequence
from pathlib import Path

import click
from msgspec.structs import replace

from opmatrix.cli.baseline import Baseline, baseline_options
from opmatrix.cli.options import EVIDENCE, SELECTION, examples, with_settings
from opmatrix.cli.output import emit, fail_gate, format_option, output_option
from opmatrix.maintaining import MaintainerSet
from opmatrix.model.faults import failures_behind
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import TESTED_TRANSFORMS
from opmatrix.operators import REPORT_FORMATS, OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import json_text
from opmatrix.views.layout import lay_out
from opmatrix.views.summary import SCREEN_WIDTH, summary_page
from opmatrix.views.totals import summary_csv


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
    metavar="N",
    help="In place of one screen, list N faults of each kind and N operators that lack a Yes; 0 is all.",
)
@click.option(
    "--fail-under",
    type=_percentage,
    metavar="PCT",
    help="Exit with status 1 if any transform's Yes share of usage, leaving out what is by design, is below this. "
    "It looks at the nine that PyTorch tests, unless --transforms names others.",
)
@baseline_options("summary")
@format_option("text", "markdown", "html", "csv", "json")
@output_option
def summary(
    settings: Settings,
    forward_ad: bool,
    limit: int | None,
    fail_under: float | None,
    baseline: Baseline,
    output_format: str,
    output: Path | None,
) -> None:
    """Count Yes, No and Unknown for each transform, and name the worst faults, on one screen."""
    operators = MaintainerSet.from_settings(settings)
    matrix = operators.matrix(scripts=False)
    figures = operators.forward_ad() if forward_ad else None
    match output_format:
        case "json":
            from opmatrix.analysis.document import summary_document

            text = json_text(summary_document(matrix, figures))
        case "csv":
            text = summary_csv(matrix, figures)
        case layout:
            page = summary_page(matrix, figures, limit=limit, meanings=layout in ("markdown", "html"))
            terminal = Terminal.for_output(output)
            text = lay_out(
                page, layout, replace(terminal, width=min(terminal.width, SCREEN_WIDTH)), limit or 0, level=2
            )
    emit(text, output)
    gated = matrix.transforms if settings.transforms else TESTED_TRANSFORMS
    shares = _yes_percentages(matrix, gated, baseline) if baseline.path or fail_under else {}
    # Round first, since 57 of 100 comes to 56.99999999999999% in floating point.
    if fail_under and (missed := {name: share for name, share in shares.items() if round(share, 9) < fail_under}):
        # Rounded down, so that a share that misses never reads as the threshold itself.
        listed = ", ".join(f"{name} {math.floor(round(share * 100, 9)) / 100:g}%" for name, share in missed.items())
        counted = "The Yes share of usage, with corners as No and without what is by design or in a baseline,"
        fail_gate(f"{counted} is under {fail_under:g}%: {listed}.")


def _finding(row: Row, transform: str, cell: Cell) -> tuple[str, str]:
    """A No as a baseline names it: by its worst failure that is not by design."""
    failures = list(failures_behind(row, transform, cell).values()) if cell.failure else []
    return row.name, f"{transform}: {failures[0].cause if failures else cell.verdict.cause}"


def _yes_percentages(matrix: Matrix, transforms: Sequence[str], baseline: Baseline) -> dict[str, float]:
    """Each transform's Yes share of the usage that is neither by design nor accepted."""
    shares = matrix.shares()
    calls = [
        (name, _finding(row, name, group.cell), verdict.support, shares[row.name] * group.fraction)
        for row in matrix.rows
        for name in transforms
        for group in row.calls(name)
        if not (verdict := group.cell.verdict).by_design
    ]
    accepted = baseline.accept([key for _, key, support, _ in calls if not support], shares, transforms)
    yes, counted = dict.fromkeys(transforms, 0.0), dict.fromkeys(transforms, 0.0)
    for name, key, support, share in calls:
        yes[name] += share if support else 0
        counted[name] += 0 if key in accepted else share
    return {name: 100 * yes[name] / total for name, total in counted.items() if total}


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
def report(settings: Settings, template: Path | None, output_format: str, output: Path | None) -> None:
    """Write every fault, with its call, its condition and what helps, and the whole matrix."""
    if template and output_format != "html" and not click.get_current_context().params["output_format"]:
        output_format = "markdown"  # A template may write any kind of file, so the ending of -o does not count.
    emit(OperatorSet.from_settings(settings).report(output_format, template=template), output)
