"""`opmatrix trace` and `opmatrix usage`."""

import sys
from pathlib import Path

import click

from opmatrix.cli.options import CACHE, PATH, examples, with_settings
from opmatrix.cli.output import emit, emit_page, format_option, output_option
from opmatrix.project.settings import Settings
from opmatrix.tracer import FORMS_HELP, LEVEL_HELP, LEVELS, SHAPES_HELP


class ProgramCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # As with python, all that follows `-m MODULE` is the module's, even if it looks like an option of ours.
        takes_value = {name for option in self.params if not getattr(option, "is_flag", True) for name in option.opts}
        index = 0
        while index < len(args) and args[index].startswith("-") and args[index] != "--":
            if args[index] in ("-m", "--module"):
                args = [*args[: index + 1], "--", *args[index + 1 :]]
                break
            index += 2 if args[index] in takes_value else 1
        return super().parse_args(ctx, args)


@click.command(
    cls=ProgramCommand,
    context_settings={"allow_interspersed_args": False},
    epilog=examples(
        "opmatrix trace -o usage.db train.py --epochs 1",
        "opmatrix trace -o usage.db --label bert --shapes -m my_package.train",
    ),
)
@click.option(
    "-o",
    "--output",
    type=PATH,
    default="usage.db",
    show_default=True,
    metavar="FILE",
    help="The usage database to add to.",
)
@click.option("--label", metavar="NAME", help="The model's name (default: the script's or the module's).")
@click.option("--level", type=click.Choice(LEVELS, case_sensitive=False), default=LEVELS[0], help=LEVEL_HELP)
@click.option("--shapes", is_flag=True, help=SHAPES_HELP)
@click.option("--forms/--no-forms", default=True, help=FORMS_HELP)
@click.option("-m", "--module", "is_module", is_flag=True, help="PROGRAM is a module, as with `python -m`.")
@click.argument("program", type=click.Path(readable=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def trace(
    output: Path,
    label: str | None,
    level: str,
    shapes: bool,
    forms: bool,
    is_module: bool,
    program: str,
    arguments: tuple[str, ...],
) -> None:
    """Run an unchanged Python program, and record the torch APIs and ATen operators that it calls.

    Its output and its exit status are passed on. Options of opmatrix come before the program.
    """
    from opmatrix.tracer.program import Program, run_traced

    if str(output) == "-":
        raise click.BadParameter("a database cannot go to stdout. Name a file.", param_hint="-o")
    sys.exit(run_traced(Program(program, is_module, arguments), output, label, level, shapes, forms))


@click.command(
    epilog=examples("opmatrix usage usage.db", "opmatrix usage usage.db --label 'tests/test_bert*' --missed")
)
@click.argument("databases", metavar="DATABASE...", nargs=-1, required=True, type=PATH)
@click.option(
    "--label", "labels", multiple=True, metavar="NAME", help="Only this model or test, or a glob. Repeatable."
)
@click.option("--missed", is_flag=True, help="Also list the overridable APIs that were not used.")
@click.option("--shapes/--no-shapes", default=True, help="List the arguments' profiles, if any (the default).")
@click.option("--forms", is_flag=True, help="Also list the forms of the API calls.")
@format_option("text", "markdown", "html", "json", "csv")
@output_option
@with_settings(("snapshot", "import", "opinfos"), CACHE)
def usage(
    databases: tuple[Path, ...],
    labels: tuple[str, ...],
    missed: bool,
    shapes: bool,
    forms: bool,
    output_format: str,
    output: Path | None,
    settings: Settings,
) -> None:
    """List the APIs, ATen operators and shapes that a trace recorded, and how much of torch's API that covers."""
    from opmatrix.analysis.usage import build_overview
    from opmatrix.operators import OperatorSet
    from opmatrix.tracer.database import read_usage
    from opmatrix.views.usage import overview_csv, overview_page

    usage = read_usage(databases, labels=labels, profiles=shapes, forms=forms)
    overview = build_overview(usage, OperatorSet.from_settings(settings).lookup, missed=missed)
    if output_format == "csv":
        emit(overview_csv(overview), output)
    else:
        emit_page(overview, overview_page(overview), output_format, 0, output)
