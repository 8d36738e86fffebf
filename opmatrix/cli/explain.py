"""`opmatrix explain`."""

import sys
from pathlib import Path

import click

from opmatrix.analysis.explanation import build_explanation
from opmatrix.analysis.question import Reader
from opmatrix.analysis.releases import load_releases
from opmatrix.cli.options import EVIDENCE, WEIGHING, examples, format_option, output_option, with_settings
from opmatrix.cli.output import emit
from opmatrix.project.settings import Settings
from opmatrix.project.workspace import Workspace
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import MEGABYTE, decode, readable
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import json_text
from opmatrix.views.explanation import explanation_text, repro_scripts
from opmatrix.views.formats import format_of

PASTE_LIMIT = MEGABYTE


@click.command(
    epilog=examples(
        "opmatrix explain F.grid_sample",
        "opmatrix explain aten::_cdist_backward",
        "opmatrix explain 'Batching rule not implemented for aten::item'",
        "python train.py 2>&1 | opmatrix explain -",
        "opmatrix explain index_fill --transforms vmap --repro > repro.py",
    )
)
@click.argument("words", metavar="NAME", nargs=-1, required=True)
@with_settings(("transforms",), WEIGHING, EVIDENCE)
@click.option("--repro", is_flag=True, help="Print, for each measured No, a script that needs only torch.")
@format_option("text", "json")
@output_option
def command(
    words: tuple[str, ...], settings: Settings, repro: bool, output_format: str | None, output: Path | None
) -> None:
    """Show each transform's verdict, all its evidence, and the verdict in each shipped torch release.

    NAME is an operator in any spelling, an ATen kernel, a pasted error or warning, or `-` to read one from stdin.
    """
    workspace = Workspace(settings)
    if repro and workspace.evidence == "declared":
        raise OpmatrixError("--repro needs measurements, and the evidence here is declared. Add --evidence both.")
    releases = list(load_releases())
    at_hand = workspace.snapshot.measurements if workspace.snapshot else {}
    reader = Reader(workspace.names, workspace.ranking, at_hand, releases, workspace.catalog.build.release)
    question = reader.read(_read_stdin() if words == ("-",) else readable(" ".join(words)))
    matrix = workspace.matrix([question.subject] if question.subject else [])
    explanation = build_explanation(
        question, matrix, workspace.catalog, workspace.names, workspace.declarations, releases
    )
    if (output_format or format_of(output, ["json"])) == "json":
        emit(json_text(explanation), output)
    elif not repro:
        emit(explanation_text(explanation, Terminal.for_output(output)), output)
    elif explanation.operator:
        emit(repro_scripts(explanation, explanation.operator), output)
    else:
        raise OpmatrixError("--repro needs one operator, and this message names none. Run it without --repro first.")


def _read_stdin() -> str:
    data = sys.stdin.buffer.read(PASTE_LIMIT + 1)
    if len(data) > PASTE_LIMIT:
        raise OpmatrixError(f"stdin: over the limit of {PASTE_LIMIT // MEGABYTE} MB. Pass the end of the log alone.")
    try:
        return decode(data, "stdin").text
    except OpmatrixError:
        # A log may be in any code page, and torch's messages are ASCII in all of them.
        return data.replace(b"\0", b"").decode("ascii", errors="replace")
