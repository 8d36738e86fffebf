"""`opmatrix audit`."""

from pathlib import Path

import click
from msgspec.structs import replace

from opmatrix.analysis.audit import finding_keys, with_baseline
from opmatrix.cli.baseline import Baseline, baseline_options
from opmatrix.cli.options import EVIDENCE, SELECTION, examples, with_settings
from opmatrix.cli.output import emit_page, fail_gate, page_options
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.system.text import plural
from opmatrix.views.audit import audit_page


@click.command(
    epilog=examples(
        "opmatrix audit --pytorch-root ~/pytorch",
        "opmatrix audit --snapshot xpu.json.gz --skip-list test_ops_xpu.py --strict --baseline accepted.txt",
        "opmatrix audit --exemptions ours.toml --top 125",
    )
)
@with_settings(SELECTION, EVIDENCE)
@click.option("--strict", is_flag=True, help="Exit with status 1 when there is a finding.")
@click.option("--doubtful", is_flag=True, help="Also list skips that pass the probe, but probably not PyTorch's test.")
@baseline_options
@page_options
def command(
    settings: Settings,
    strict: bool,
    doubtful: bool,
    baseline: Path | None,
    update_baseline: bool,
    limit: int | None,
    output_format: str | None,
    output: Path | None,
) -> None:
    """List where declarations, exemptions and runs disagree. Nothing is edited.

    It uses both kinds of evidence, also when test files are given. Without a selection it covers the default operators
    and each other that a skip list or an exemption names.
    """
    accepted = Baseline("audit", baseline, update_baseline)
    if settings.evidence is None and not settings.any_device:
        settings = replace(settings, evidence="both")
    found, matrix = OperatorSet.from_settings(settings).audit()
    is_narrowed = settings.narrowed_to or settings.all
    # Lines of the baseline about other rows or columns than this run's are left alone.
    looked_at = [] if settings.transforms else [row.name for row in matrix.rows] if is_narrowed else None
    found = with_baseline(found, accepted.accept(finding_keys(found), looked_at))
    emit_page(found, audit_page(found, matrix, doubtful=doubtful), output_format, limit, output)
    if strict and found.findings:
        fail_gate(f"--strict: {plural(found.findings, 'finding')}.")
