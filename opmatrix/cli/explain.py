"""`opmatrix explain`."""

import sys
from pathlib import Path

import click

from opmatrix.cli.options import EVIDENCE, WEIGHING, examples, with_settings
from opmatrix.cli.output import emit, emit_page, format_option, output_option
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import MEGABYTE, decode, readable
from opmatrix.views.explanation import explanation_page
from opmatrix.views.repro import bug_report, repro_scripts

PASTE_LIMIT = MEGABYTE


@click.command(
    epilog=examples(
        "opmatrix explain F.grid_sample",
        "opmatrix explain aten::_cdist_backward",
        "opmatrix explain 'Batching rule not implemented for aten::item'",
        "python train.py 2>&1 | opmatrix explain -",
        "opmatrix explain 'jvp(sdpa)'",
        "opmatrix explain index_fill --transforms vmap --repro > repro.py",
        "opmatrix explain triangular_solve --transforms jvp --repro --format markdown",
    )
)
@click.argument("words", metavar="NAME", nargs=-1, required=True)
@with_settings(("transforms",), WEIGHING, EVIDENCE)
@click.option(
    "--repro",
    is_flag=True,
    help="Print a script that needs only torch for each fault; with --format markdown, as a bug report.",
)
@click.option("--fault", metavar="ID", help="Keep only the fault with this id, which explain and report print.")
@format_option("text", "markdown", "json")
@output_option
def command(
    words: tuple[str, ...], settings: Settings, repro: bool, fault: str | None, output_format: str, output: Path | None
) -> None:
    """Say what happens to an operator's usual call, list its faults with what helps, and give the evidence.

    NAME is an operator in any spelling, a code pattern, an ATen kernel, a pasted error, warning or traceback, or `-`
    for stdin.
    """
    operators = OperatorSet.from_settings(settings)
    answer = operators.explanation(_read_stdin() if words == ("-",) else readable(" ".join(words)))
    answer = answer if fault is None else answer.only(fault)
    if repro and output_format == "text":
        emit(repro_scripts(answer), output)
    else:
        page = bug_report(answer) if repro and output_format == "markdown" else explanation_page(answer)
        emit_page(answer.explanation, page, output_format, 0, output)


def _read_stdin() -> str:
    data = sys.stdin.buffer.read(PASTE_LIMIT + 1)
    if len(data) > PASTE_LIMIT:
        raise OpmatrixError(f"stdin: over the limit of {PASTE_LIMIT // MEGABYTE} MB. Pass the end of the log alone.")
    try:
        return decode(data, "stdin").text
    except OpmatrixError:
        # A log may be in any code page, and torch's messages are ASCII in all of them.
        return data.replace(b"\0", b"").decode("ascii", errors="replace")
