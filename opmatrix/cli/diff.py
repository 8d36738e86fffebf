"""`opmatrix diff`."""

from pathlib import Path

import click
from msgspec.structs import replace

from opmatrix.analysis.diff import Change
from opmatrix.cli.baseline import Baseline, FindingKey, baseline_options
from opmatrix.cli.options import CACHE, EXEMPTIONS, SELECTION, examples, with_settings
from opmatrix.cli.output import emit_page, fail_gate, page_options
from opmatrix.operators import diff_of
from opmatrix.project.settings import Settings
from opmatrix.system.text import plural
from opmatrix.views.diff import diff_page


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
@baseline_options
@page_options
def command(
    before: str,
    after: str,
    settings: Settings,
    fail_on_regression: bool,
    baseline: Path | None,
    update_baseline: bool,
    limit: int | None,
    output_format: str | None,
    output: Path | None,
) -> None:
    """Show what was fixed, regressed, added and removed from A to B, most used first.

    Each is a snapshot, a saved `report --format json`, or the version of a shipped torch release. They may be of two
    devices. Runs are compared, whatever exemptions say. A new operator, a new variant or a stricter probe is no
    regression.
    """
    accepted = Baseline("diff", baseline, update_baseline)
    diff, operators = diff_of(before, after, settings)
    known = accepted.accept([key for change in diff.regressed for key in _keys(change)], operators, diff.summary)
    diff = replace(
        diff,
        regressed=tuple(change for change in diff.regressed if not known.issuperset(_keys(change))),
        accepted=tuple(change for change in diff.regressed if known.issuperset(_keys(change))),
    )
    emit_page(diff, diff_page(diff), output_format, limit, output)
    if fail_on_regression and diff.regressed:
        fail_gate(f"--fail-on-regression: {plural(len(diff.regressed), 'cell')} regressed.")


def _keys(change: Change) -> list[FindingKey]:
    """A regression that gets worse has other keys, and so fails the gate again."""
    after = change.after
    found = [f"{after.cause}{' (partial)' * after.partial}"]
    found += [f"{issue.cause} with {issue.trigger}" for issue in change.new_issues]
    return [(change.operator, f"{change.transform}: {words}") for words in found]
