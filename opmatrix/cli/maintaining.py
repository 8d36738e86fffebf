"""`opmatrix gaps`, `audit` and `diff`. Each imports its own view, since start-up is most of a warm run."""

from pathlib import Path

import click
from msgspec.structs import replace

from opmatrix.cli.baseline import Baseline, baseline_options
from opmatrix.cli.options import CACHE, EVIDENCE, EXEMPTIONS, SELECTION, examples, with_settings
from opmatrix.cli.output import emit_page, fail_gate, page_options
from opmatrix.maintaining import MaintainerSet, diff_of
from opmatrix.project.settings import Settings
from opmatrix.system.text import plural


@click.command(
    epilog=examples(
        "opmatrix gaps",
        "opmatrix gaps --transforms fast_vmap --usage models",
        "opmatrix gaps --snapshot 2.16.0 -o gaps.md",
    )
)
@with_settings(SELECTION, EVIDENCE)
@page_options
def gaps(settings: Settings, limit: int | None, output_format: str, output: Path | None) -> None:
    """Say what to implement next.

    Groups the No cells by the missing kernel or formula, and ranks each by the usage that fixing it would unlock.
    Wrong results come first. What is by design is left out, and what a later release has fixed is marked.
    """
    from opmatrix.views.gaps import gaps_page

    found, matrix = MaintainerSet.from_settings(settings).gaps()
    emit_page(found, gaps_page(found, matrix), output_format, limit, output)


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
@baseline_options("audit")
@page_options
def audit(
    settings: Settings,
    strict: bool,
    doubtful: bool,
    baseline: Baseline,
    limit: int | None,
    output_format: str,
    output: Path | None,
) -> None:
    """List where declarations, exemptions and runs disagree. Nothing is edited.

    It uses both kinds of evidence, also when test files are given. Without a selection it covers the default operators
    and each other that a skip list or an exemption names.
    """
    from opmatrix.analysis.audit import finding_keys, with_baseline
    from opmatrix.views.audit import audit_page

    if settings.evidence is None and not settings.any_device:
        settings = replace(settings, evidence="both")
    found, matrix = MaintainerSet.from_settings(settings).audit()
    is_narrowed = settings.narrowed_to or settings.all
    # Lines of the baseline about other rows or columns than this run's are left alone.
    looked_at = [] if settings.transforms else [row.name for row in matrix.rows] if is_narrowed else None
    found = with_baseline(found, baseline.accept(finding_keys(found), looked_at))
    emit_page(found, audit_page(found, matrix, doubtful=doubtful), output_format, limit, output)
    if strict and found.findings:
        fail_gate(f"--strict: {plural(found.findings, 'finding')}.")


@click.command(
    epilog=examples(
        "opmatrix diff 2.13.0 2.16.0",
        "opmatrix diff cpu.json.gz xpu.json.gz --top 125",
        "opmatrix diff before.json.gz today.json.gz --fail-on-regression",
    )
)
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@with_settings(SELECTION, ("evidence", "polyfill"), EXEMPTIONS, CACHE)
@click.option("--fail-on-regression", is_flag=True, help="Exit with status 1 when a cell has regressed.")
@baseline_options("diff")
@page_options
def diff(
    before: str,
    after: str,
    settings: Settings,
    fail_on_regression: bool,
    baseline: Baseline,
    limit: int | None,
    output_format: str,
    output: Path | None,
) -> None:
    """Show what was fixed, regressed, added and removed from A to B, most used first.

    Each is a snapshot, a saved `report --format json`, or the version of a shipped torch release. They may be of two
    devices. Runs are compared, whatever exemptions say. A new operator, a new variant or a stricter probe is no
    regression.
    """
    from opmatrix.views.diff import diff_page

    found, operators = diff_of(before, after, settings)
    keys = [key for change in found.regressed for key in change.baseline_keys]
    found = found.with_baseline(baseline.accept(keys, operators, found.summary))
    emit_page(found, diff_page(found), output_format, limit, output)
    if fail_on_regression and found.regressed:
        fail_gate(f"--fail-on-regression: {plural(len(found.regressed), 'cell')} regressed.")
