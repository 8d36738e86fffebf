"""The commands for those who maintain operators: `apis`, `probe`, `gaps`, `audit` and `diff`.

Each imports its own view, since start-up is most of a warm run.
"""

import re
from pathlib import Path

import click
from msgspec.structs import replace

from opmatrix.analysis.apis import LISTS
from opmatrix.cli.baseline import Baseline, baseline_options
from opmatrix.cli.options import (
    CACHE,
    EVIDENCE,
    EXEMPTIONS,
    PATH,
    PROBING,
    SELECTION,
    TEST_FILES,
    examples,
    with_settings,
)
from opmatrix.cli.output import emit, emit_page, fail_gate, format_option, guarding_output, output_option, page_options
from opmatrix.maintaining import MaintainerSet, diff_of
from opmatrix.model.snapshot import encode_snapshot, save_snapshot
from opmatrix.model.transforms import TESTED_TRANSFORMS, transform_names
from opmatrix.project.settings import Settings
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import open_descriptor
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import plural
from opmatrix.views.layout import page_text


@click.command(
    epilog=examples(
        "opmatrix apis",
        "opmatrix apis --list method-only",
        "opmatrix apis --list need-opinfo --top 125",
        "opmatrix apis --per-test --pytorch-root ~/pytorch",
    )
)
@with_settings(SELECTION, EVIDENCE)
@click.option(
    "--list",
    "listed",
    type=click.Choice(LISTS, case_sensitive=False),
    help="Print a stage of the funnel; the cared-about APIs that are untested; the methods with no function; "
    "the operators that need an OpInfo, most used first; or the selection by usage count.",
)
@click.option("--per-test", is_flag=True, help="Count Yes, No and Unknown over the OpInfo-tested operators.")
@format_option("text", "markdown", "csv", "json")
@output_option
def apis(settings: Settings, listed: str | None, per_test: bool, output_format: str, output: Path | None) -> None:
    """Show the funnel from public overridable APIs down to the operators that an OpInfo tests.

    --top and --ops narrow it to those operators.
    """
    from opmatrix.views.apis import apis_csv, apis_lines, apis_page

    if listed and per_test:
        raise OpmatrixError("--list and --per-test print different tables. Give one of them.")
    document = MaintainerSet.from_settings(settings).apis(listed, per_test)
    if output_format == "csv":
        emit(apis_csv(document), output)
    elif output_format == "text" and listed:
        emit(apis_lines(document), output)
    else:
        emit_page(document, apis_page(document), output_format, 0, output)


@click.command(
    epilog=examples(
        "opmatrix probe --top 125 -o top.json",
        "opmatrix probe --ops '*' --device cuda --shard 1/4 -o part1.json.gz",
        "opmatrix probe --opinfos mylib.testing:op_db --ops 'mylib.*'",
    )
)
@guarding_output("output")
@with_settings(SELECTION, PROBING, TEST_FILES, ("exemptions",), CACHE)
@click.option("--shard", metavar="K/N", help="Probe only the Kth of N parts of the selection.")
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="FILE",
    help="Write a snapshot, compressed if the name ends in .gz; `-` is stdout.",
)
def probe(settings: Settings, shard: str | None, output: Path | None) -> None:
    """Run the transforms on the installed torch.

    Shipped measurements are never used here. What is finished is cached, so an interrupted run goes on from there.
    """
    from opmatrix.views.totals import probe_page

    part = _parse_shard(shard) if shard else None
    if settings.any_device:
        raise OpmatrixError("--device any goes with declared evidence only. Name a device to probe.")
    snapshot = MaintainerSet.from_settings(settings).probe(part)
    if str(output) == "-" or (output and open_descriptor(output) == 1):
        emit(encode_snapshot(snapshot).decode())
        return
    if output:
        save_snapshot(snapshot, output)
    emit(page_text(probe_page(snapshot, transform_names(settings.transforms)), Terminal.of_stdout()))


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise OpmatrixError(f"--shard {text}: write K/N with K from 1 to N, such as 2/4.")
    return int(match[1]), int(match[2])


@click.command(
    epilog=examples(
        "opmatrix gaps",
        "opmatrix gaps --transforms fast_vmap --usage models",
        "opmatrix gaps --snapshot 2.16.0 -o gaps.md",
    )
)
@with_settings(SELECTION, EVIDENCE)
@click.option("--include-fixed", is_flag=True, help="Also list what a later torch release has fixed or removed.")
@page_options
def gaps(settings: Settings, include_fixed: bool, limit: int | None, output_format: str, output: Path | None) -> None:
    """Say what to implement next, where in PyTorch the work goes, and which test covers it.

    The worst kinds of fault come first, and within a kind those whose fix unlocks the most usage. What is by design is
    left out, and so is what a later release has fixed. As text it shows the first 5 of each kind; --limit changes that.
    """
    from opmatrix.views.gaps import FAULTS_OF_A_KIND, gaps_page

    found, matrix = MaintainerSet.from_settings(settings).gaps(include_fixed=include_fixed)
    if limit is None and output_format == "text":
        limit = FAULTS_OF_A_KIND
    emit_page(found.gaps, gaps_page(found, matrix), output_format, limit, output)


@click.command(
    epilog=examples(
        "opmatrix audit --pytorch-root ~/pytorch",
        "opmatrix audit --pytorch-root ~/pytorch --patch | git -C ~/pytorch apply",
        "opmatrix audit --snapshot xpu.json.gz --skip-list test_ops_xpu.py --strict --baseline accepted.txt",
        "opmatrix audit --exemptions ours.toml --top 125",
    )
)
@with_settings(SELECTION, EVIDENCE)
@click.option("--strict", is_flag=True, help="Exit with status 1 when there is a finding.")
@click.option("--doubtful", is_flag=True, help="Also list skips that pass the probe, but probably not PyTorch's test.")
@click.option("--patch", is_flag=True, help="Print a diff that removes stale entries and adds missing ones.")
@baseline_options("audit")
@page_options
def audit(
    settings: Settings,
    strict: bool,
    doubtful: bool,
    patch: bool,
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
    from opmatrix.views.audit import audit_page, describe_patch

    if patch and output_format != "text":
        raise OpmatrixError(
            f"--patch prints a diff, not {output_format}. Drop --format, or name a file such as a.patch."
        )
    if settings.evidence is None and not settings.any_device:
        settings = replace(settings, evidence="both")
    operators = MaintainerSet.from_settings(replace(settings, transforms=settings.transforms or TESTED_TRANSFORMS))
    found, matrix = operators.audit()
    is_narrowed = settings.narrowed_to or settings.all
    # Lines of the baseline about other rows or columns than this run's are left alone.
    looked_at = [] if settings.transforms else [row.name for row in matrix.rows] if is_narrowed else None
    found = with_baseline(found, baseline.accept(finding_keys(found), looked_at))
    if patch:
        written = operators.patch(found, matrix)
        emit(written.diff, output)
        click.echo(describe_patch(written, found), err=True)
    else:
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
@click.option("--fail-on-regression", is_flag=True, help="Exit with status 1 when there is a regression.")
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
    """Write release notes from A to B: each fault that is new or fixed, worst and most used first.

    Each is a snapshot, a saved `report --format json`, or the version of a shipped torch release. They may be of two
    devices. Runs are compared, whatever exemptions say. A call that failed already, a new operator or variant, and what
    only a stricter probe finds are no regressions. As text, the notes are cut to 100 lines unless --limit is given.
    """
    from opmatrix.views.diff import diff_page, fitting_limit, regressions

    found, operators = diff_of(before, after, settings)
    keys = [key for change in found.regressed for key in change.baseline_keys]
    found = found.with_baseline(baseline.accept(keys, operators, found.summary), by_fault=baseline.is_format_1)
    page = diff_page(found)
    if limit is None and output_format == "text":
        limit = fitting_limit(page, Terminal.for_output(output))
    emit_page(found, page, output_format, limit, output)
    if fail_on_regression and found.regressed:
        fail_gate(f"--fail-on-regression: {regressions(found)}.")
