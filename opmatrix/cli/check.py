"""The commands that judge a user's code: `check` runs a model, and `diagnose` watches a program."""

import contextlib
import re
import sys
from pathlib import Path
from typing import Any

import click

from opmatrix.cli.options import RUNNING, examples, with_settings
from opmatrix.cli.output import emit_page, format_option, output_option
from opmatrix.cli.trace import ProgramCommand
from opmatrix.cli.user_code import Loader, supervised, users_code, wait_for_threads
from opmatrix.model.checks import KINDS, MAX_JACOBIAN, parse_names
from opmatrix.project.settings import Settings
from opmatrix.system.errors import INTERRUPTED, OpmatrixError
from opmatrix.views.checks import report_page


class _KindOrGlob(click.Choice):  # type: ignore[type-arg]
    """The three words complete in a shell, and any other is a glob."""

    def __init__(self) -> None:
        super().__init__(KINDS)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value


def _in_dims(text: str) -> int | dict[str, int | None]:
    """`1` is for every tensor, `0,none` goes by position, and `mask=none` by name."""
    if re.fullmatch(r"\s*-?\d{1,9}\s*", text):
        return int(text)
    dims: dict[str, int | None] = {}
    for position, word in enumerate(text.split(",")):
        match = re.fullmatch(r"\s*(?:([^=]+?)\s*=\s*)?(-?\d{1,9}|none)\s*", word, re.IGNORECASE)
        if not match:
            raise OpmatrixError(f"--in-dims has {word!r}. Write a dimension or none, as in 0,none or mask=none.")
        dims[match[1] or str(position)] = None if match[2].lower() == "none" else int(match[2])
    return dims


@click.command(
    epilog=examples(
        "opmatrix check net.py:build",
        "opmatrix check net.py:build --transforms per_sample_grad,hvp --strict",
        "opmatrix check net.py:build --transforms 'vmap(hessian)' --wrt x --polyfill",
        "opmatrix check my_package.models:small --in-dims mask=none --format json",
    )
)
@click.argument("factory", metavar="FILE.py:FACTORY")
@click.option(
    "--transforms",
    multiple=True,
    metavar="NAME,...",
    help="Names such as jacrev and ensemble, expressions such as vmap(hessian), or `all` "
    "(default: grad, vmap, per_sample_grad, jvp, hvp and export).",
)
@click.option("--strict", is_flag=True, help="Exit with status 1 for a slow fallback too.")
@click.option("--fixes/--no-fixes", default=True, help="Whether to search for fixes (default: yes).")
@click.option(
    "--wrt",
    type=_KindOrGlob(),
    multiple=True,
    metavar="GLOB,...",
    help="What derivatives are by: parameters, inputs, all, or names such as x and '*.lora_*' "
    "(default: a module's parameters, a function's inputs).",
)
@click.option(
    "--in-dims",
    default="0",
    metavar="DIMS",
    help="Batch dimensions: one for all (default: 0), by position (0,none), or by name (mask=none).",
)
@click.option(
    "--batch-of-one/--no-batch-of-one",
    default=None,
    help="Whether a sample keeps its batch dimension (default: for a module only).",
)
@click.option(
    "--loss",
    metavar="FILE.py:FUNCTION",
    help="From the output to a scalar (default: its `loss`, else a nonlinear reduction).",
)
@click.option(
    "--randomness",
    type=click.Choice(["error", "different", "same"], case_sensitive=False),
    default="error",
    show_default=True,
    help="As for torch.func.vmap.",
)
@click.option(
    "--max-jacobian",
    type=click.IntRange(1),
    default=MAX_JACOBIAN,
    show_default=True,
    metavar="N",
    help="The most entries that a transform with a full Jacobian may build.",
)
@with_settings(RUNNING)
@format_option("text", "markdown", "html", "json")
@output_option
def check(
    factory: str,
    transforms: tuple[str, ...],
    strict: bool,
    wrt: tuple[str, ...],
    settings: Settings,
    in_dims: str,
    loss: str | None,
    output_format: str | None,
    output: Path | None,
    **options: Any,
) -> None:
    """Run transforms on your model, and show what blocks each, where, and what fixes it.

    FACTORY is a function without arguments, in a file or an importable module, that returns (callable, args) or
    (callable, args, kwargs). Exit status: 1 if a transform raises or is wrong, 2 if the model fails without one.
    """
    dims = _in_dims(in_dims)
    names = parse_names(transforms) if transforms else None
    with supervised("check") as announce:
        from opmatrix.checker.check import check, on_stage

        on_stage.set(announce)
        with users_code():
            announce(f"while loading {factory}")
            loader = Loader()
            model, args, kwargs = loader.build(factory)
            options |= {"polyfill": settings.polyfill, "compile_backend": settings.compile_backend}
            options |= {"wrt": wrt or None, "in_dims": dims, "loss": loader.function(loss) if loss else None}
            report = check(model, args, kwargs, names, **options)
        emit_page(report, report_page(report), output_format, 0, output)
    if not report.passed(strict):
        click.get_current_context().exit(1)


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
def diagnose(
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
