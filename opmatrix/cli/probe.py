"""`opmatrix probe`."""

import re
from collections import Counter
from pathlib import Path

import click

from opmatrix.cli import options
from opmatrix.cli.output import emit, guarding_output
from opmatrix.model.causes import FAILURES_WORST_FIRST, Cause
from opmatrix.model.rule import measured_verdict
from opmatrix.model.snapshot import Snapshot, encode_snapshot, save_snapshot
from opmatrix.model.transforms import transform_named, transform_names
from opmatrix.model.verdict import Support
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import open_descriptor
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import plural


@click.command(
    epilog=options.examples(
        "opmatrix probe --top 125 -o top.json",
        "opmatrix probe --ops '*' --device cuda --shard 1/4 -o part1.json.gz",
        "opmatrix probe --opinfos mylib.testing:op_db --ops 'mylib.*'",
    )
)
@guarding_output("output")
@options.with_settings(options.SELECTION, options.PROBING, options.TEST_FILES, ("exemptions",), options.CACHE)
@click.option("--shard", metavar="K/N", help="Probe only the Kth of N parts of the selection.")
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    metavar="FILE",
    help="Write a snapshot, compressed if the name ends in .gz; `-` is stdout.",
)
def command(settings: Settings, shard: str | None, output: Path | None) -> None:
    """Run the transforms on the installed torch.

    Shipped measurements are never used here. What is finished is cached, so an interrupted run goes on from there.
    """
    part = _parse_shard(shard) if shard else None
    if settings.any_device:
        raise OpmatrixError("--device any goes with declared evidence only. Name a device to probe.")
    snapshot = OperatorSet.from_settings(settings).probe(part)
    if str(output) == "-" or (output and open_descriptor(output) == 1):
        emit(encode_snapshot(snapshot).decode())
        return
    if output:
        save_snapshot(snapshot, output)
    emit(_overview(snapshot, transform_names(settings.transforms), Terminal.of_stdout()))


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise OpmatrixError(f"--shard {text}: write K/N with K from 1 to N, such as 2/4.")
    return int(match[1]), int(match[2])


def _overview(snapshot: Snapshot, transforms: tuple[str, ...], terminal: Terminal) -> str:
    rows, wrong = [], set()
    for transform in transforms:
        column = transform_named(transform).column
        verdicts = {row: measured_verdict(cells[column]) for row, cells in snapshot.measurements.items()}
        supports = Counter(verdict.support for verdict in verdicts.values())
        causes = Counter(verdict.cause for verdict in verdicts.values())
        rows.append(
            [
                transform,
                supports[Support.YES],
                *map(causes.__getitem__, FAILURES_WORST_FIRST),
                supports[Support.UNKNOWN],
            ]
        )
        wrong |= {row for row, verdict in verdicts.items() if verdict.cause is Cause.WRONG_RESULT}
    title = (
        f"Probed {plural(len(snapshot.measurements), 'operator')} on torch {snapshot.catalog.build.version}, "
        f"{snapshot.settings.device}, {snapshot.settings.dtype}. No exemptions are applied here."
    )
    header = ["transform", "yes", *map(str, FAILURES_WORST_FIRST), "unknown"]
    parts = [terminal.wrap(title), terminal.table(header, rows, "l" + "r" * (len(header) - 1))]
    if wrong:
        parts.append(terminal.wrap(f"Wrong results: {', '.join(sorted(wrong))}. See `opmatrix explain NAME --repro`."))
    return "\n\n".join(parts)
