"""`opmatrix diagnose`."""

import contextlib
import sys
from pathlib import Path

import click

from opmatrix.cli.options import examples, with_settings
from opmatrix.cli.output import emit_page, format_option, output_option
from opmatrix.cli.trace import ProgramCommand
from opmatrix.cli.user_code import supervised, users_code, wait_for_threads
from opmatrix.project.settings import Settings
from opmatrix.system.errors import INTERRUPTED, OpmatrixError


@click.command(
    cls=ProgramCommand,
    context_settings={"allow_interspersed_args": False},
    epilog=examples(
        "opmatrix diagnose train.py --epochs 1",
        "opmatrix diagnose --polyfill --strict train.py",
        "opmatrix diagnose -o report.json -m my_package.train",
    ),
)
@click.option("--strict", is_flag=True, help="Exit with status 1 for a slow fallback too.")
@click.option("--fixes/--no-fixes", default=True, help="Whether to search for fixes (default: yes).")
@with_settings(("polyfill",))
@format_option("text", "markdown", "html", "json")
@output_option
@click.option("-m", "--module", "is_module", is_flag=True, help="PROGRAM is a module, as with `python -m`.")
@click.argument("program", type=click.Path(readable=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(
    strict: bool,
    fixes: bool,
    settings: Settings,
    output_format: str | None,
    output: Path | None,
    is_module: bool,
    program: str,
    arguments: tuple[str, ...],
) -> None:
    """Run an unchanged Python program, and report on each distinct torch.func call that it makes.

    Options of opmatrix come before the program. Exit status: 1 if a call raises or is wrong, 2 if the program fails
    for another reason.
    """
    to_stdout = output is None or str(output) == "-"
    output = output if output is None or to_stdout else output.absolute()  # the program may change its folder
    with supervised("diagnose") as announce:
        from opmatrix.checker.diagnose import Diagnosis
        from opmatrix.tracer.program import Program, run_program
        from opmatrix.views.checks import diagnosis_page

        announce(f"while running {program}")
        streams = sys.stdout, sys.stderr
        # A document has stdout to itself.
        diverted = users_code() if to_stdout and output_format not in (None, "text") else contextlib.nullcontext()
        diagnosis, errors = Diagnosis(fixes), list[BaseException]()
        report = diagnosis.report
        with diverted:
            with diagnosis.watching(settings.polyfill):
                report.status = run_program(Program(program, is_module, arguments), errors.append)
                wait_for_threads()
            announce(f"while judging the calls of {program}")
            if errors and report.status != INTERRUPTED:
                diagnosis.ended_with(errors[0])
            report.passed()  # judges
        sys.stdout, sys.stderr = streams
        if report.status:
            report.notes.append(f"The program ended with exit status {report.status}, so it may have more calls.")
        if to_stdout and output_format in (None, "text"):
            click.echo()
        emit_page(report, diagnosis_page(report), output_format, 0, output)
    if report.status == INTERRUPTED:
        raise KeyboardInterrupt
    if not report.passed(strict):
        click.get_current_context().exit(1)
    if report.status:
        raise OpmatrixError(f"{program} failed with exit status {report.status}, and no torch.func call is to blame.")
