"""`opmatrix audit`."""

from pathlib import Path

import click
from msgspec.structs import replace

from opmatrix.analysis.audit import audit, finding_keys, passing_rows, tested_with, with_baseline
from opmatrix.cli.baseline import Baseline, baseline_options
from opmatrix.cli.options import EVIDENCE, SELECTION, examples, with_settings
from opmatrix.cli.output import emit_page, fail_gate, page_options
from opmatrix.model.matrix import Matrix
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
    operators = OperatorSet.from_settings(settings)
    workspace = operators.workspace
    is_narrowed = bool(settings.narrowed_to or settings.all)
    matrix = operators.matrix() if is_narrowed else _with_listed_rows(operators)
    related = _related(operators, settings, matrix)
    found = audit(matrix, related, workspace.declarations, workspace.names, workspace.skip_lists_in_evidence)
    # Lines of the baseline about other rows or columns than this run's are left alone.
    looked_at = [] if settings.transforms else [row.name for row in matrix.rows] if is_narrowed else None
    found = with_baseline(found, accepted.accept(finding_keys(found), looked_at))
    emit_page(found, audit_page(found, matrix, doubtful=doubtful), output_format, limit, output)
    if strict and found.findings:
        fail_gate(f"--strict: {plural(found.findings, 'finding')}.")


def _with_listed_rows(operators: OperatorSet) -> Matrix:
    workspace = operators.workspace
    entries = workspace.skip_lists.entries if workspace.skip_lists else ()
    listed = [entry.operator for entry in entries if entry.operator and workspace.names.opinfos(entry.operator)]
    matrix = operators.with_rows([*operators.names, *listed, *(row for row, _ in workspace.exempt_cells)]).matrix()
    return replace(matrix, basis=replace(matrix.basis, selection="all, and those that entries or exemptions name"))


def _related(operators: OperatorSet, settings: Settings, matrix: Matrix) -> Matrix:
    """The rows that decide whether a skip is stale. Only a probe with edge inputs tries what PyTorch's tests demand."""
    rows = tested_with(passing_rows(matrix), operators.workspace.names)
    if rows and not settings.snapshot:
        operators = OperatorSet.from_settings(replace(settings, edges=True))
    return operators.with_rows(rows).matrix()
