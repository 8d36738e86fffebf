"""`opmatrix audit`."""

from pathlib import Path

import click
from msgspec.structs import replace

from opmatrix.analysis.audit import audit
from opmatrix.cli.options import EVIDENCE, SELECTION, examples, with_settings
from opmatrix.cli.output import fail_gate
from opmatrix.cli.pages import emit_page, page_options
from opmatrix.model.matrix import Matrix
from opmatrix.project.settings import Settings
from opmatrix.project.workspace import Workspace
from opmatrix.system.text import plural
from opmatrix.views.audit import audit_page


@click.command(
    epilog=examples(
        "opmatrix audit --pytorch-root ~/pytorch",
        "opmatrix audit --snapshot xpu.json.gz --skip-list test_ops_xpu.py --strict",
        "opmatrix audit --exemptions ours.toml --top 125",
    )
)
@with_settings(SELECTION, EVIDENCE)
@click.option("--strict", is_flag=True, help="Exit with status 1 when there is a finding.")
@page_options
def command(
    settings: Settings, strict: bool, limit: int | None, output_format: str | None, output: Path | None
) -> None:
    """List where declarations, exemptions and runs disagree. Nothing is edited.

    It uses both kinds of evidence, also when test files are given. Without a selection it covers the default operators
    and each other that a skip list or an exemption names.
    """
    if settings.evidence is None and not settings.any_device:
        settings = replace(settings, evidence="both")
    workspace = Workspace(settings)
    matrix = _matrix(workspace)
    found = audit(matrix, workspace.declarations, workspace.skip_lists_in_evidence)
    emit_page(found, audit_page(found, matrix), output_format, limit, output)
    if strict and found.findings:
        fail_gate(f"--strict: {plural(found.findings, 'finding')}.")


def _matrix(workspace: Workspace) -> Matrix:
    settings = workspace.settings
    if settings.narrowed_to or settings.all:
        return workspace.matrix()
    entries = workspace.skip_lists.entries if workspace.skip_lists else ()
    listed = [entry.operator for entry in entries if entry.operator and workspace.names.opinfos(entry.operator)]
    rows = dict.fromkeys([*workspace.selection(), *listed, *(row for row, _ in workspace.exempt_cells)])
    matrix = workspace.matrix(list(rows))
    return replace(matrix, basis=replace(matrix.basis, selection="all, and those that entries or exemptions name"))
