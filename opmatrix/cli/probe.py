"""`opmatrix probe`."""

import re
from pathlib import Path

import click

from opmatrix.cli import options
from opmatrix.cli.output import emit, guarding_output
from opmatrix.maintaining import MaintainerSet
from opmatrix.model.snapshot import encode_snapshot, save_snapshot
from opmatrix.model.transforms import transform_names
from opmatrix.project.settings import Settings
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import open_descriptor
from opmatrix.system.terminal import Terminal
from opmatrix.views.layout import page_text
from opmatrix.views.summary import probe_page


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
