"""The `opmatrix` command: finds the subcommand, and turns errors into exit statuses."""

import contextlib
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import click

from opmatrix.system.errors import INTERRUPTED, OpmatrixError, OpmatrixWarning, did_you_mean
from opmatrix.system.package import __version__

BAD_INPUT = 2
_MOST_WARNINGS_OF_A_KIND = 10
_RUN_USERS_CODE = ("trace", "check", "diagnose")

# Where each command is defined, and what it does. `--help` and completion read this, and import none of them.
COMMANDS = {
    "summary": ("matrix:summary", "Count Yes, No and Unknown for each transform."),
    "report": ("matrix:report", "Write the whole matrix as Markdown, HTML, CSV or JSON."),
    "explain": ("explain:command", "Show all the evidence for an operator, kernel or error."),
    "apis": ("maintaining:apis", "Show the funnel from public APIs to tested operators."),
    "probe": ("maintaining:probe", "Run the transforms, and write a snapshot."),
    "gaps": ("maintaining:gaps", "Rank the missing kernels and formulas by usage."),
    "audit": ("maintaining:audit", "List where declarations, exemptions and runs disagree."),
    "diff": ("maintaining:diff", "Compare two snapshots, reports or torch releases."),
    "issue": ("issue:command", "Update a tracking issue or a Markdown file."),
    "trace": ("trace:trace", "Run a program, and record the operators that it calls."),
    "usage": ("trace:usage", "List what a trace recorded."),
    "oplist": ("oplist:command", "Write PyTorch's selective-build YAML."),
    "check": ("check:check", "Find what blocks a transform in your model."),
    "diagnose": ("check:diagnose", "Run a program, and report on its torch.func calls."),
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        home, short_help = COMMANDS[cmd_name]
        module, _, name = home.partition(":")
        command: click.Command = getattr(import_module(f"opmatrix.cli.{module}"), name)
        command.name, command.short_help = cmd_name, short_help
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in COMMANDS and not ctx.resilient_parsing and (hint := did_you_mean(args[0], COMMANDS)):
            ctx.fail(f"No such command {args[0]!r}.{hint}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, short_help) for name, (_, short_help) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
            return result
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(INTERRUPTED)


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="\b\nExample:\n  opmatrix summary --top 125\n\n"
    "Exit status: 0 done, 1 a gate failed or check found a blocker, 2 bad usage or input, 130 interrupted.",
)
@click.version_option(__version__, prog_name="opmatrix")
def group() -> None:
    """Which PyTorch operators work under which function transform."""


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command, and print opmatrix's own errors and warnings as plain lines on stderr."""
    show_as_usual = warnings.showwarning
    by_origin: dict[object, int] = {}

    def show(message: Warning | str, category: type[Warning], *rest: Any) -> None:
        if not issubclass(category, OpmatrixWarning):
            show_as_usual(message, category, *rest)
            return
        by_origin[rest[:2]] = count = by_origin.get(rest[:2], 0) + 1
        if count <= _MOST_WARNINGS_OF_A_KIND:
            click.echo(f"warning: {message}", err=True)

    with warnings.catch_warnings():
        warnings.simplefilter("default", OpmatrixWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            group.main(arguments, prog_name="opmatrix", windows_expand_args=False)
        except (OpmatrixError, OSError) as error:
            click.echo(f"error: {error}", err=True)
            sys.exit(BAD_INPUT)
        finally:
            if hidden := sum(max(count - _MOST_WARNINGS_OF_A_KIND, 0) for count in by_origin.values()):
                click.echo(f"warning: {hidden} more like these are not shown.", err=True)


def _stand_in_for_closed_streams() -> None:
    """Open the null device for each closed stream, so that no other file gets its descriptor.

    stdout is opened for reading, so that writing a result to it is still an error.
    """
    for name, flags, mode in (("stdin", os.O_RDONLY, "r"), ("stdout", os.O_RDONLY, "w"), ("stderr", os.O_WRONLY, "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))


def main() -> NoReturn:
    _stand_in_for_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] and sys.argv[1] not in _RUN_USERS_CODE:
        gc.disable()  # The other commands make few cycles, and collecting would cost a tenth of a warm run.
    try:
        run()
    finally:
        if not gc.isenabled():
            gc.freeze()  # This also skips the collection at exit.
        try:
            sys.stdout.flush()
        except OSError:
            # Python would try again at exit, and print a traceback.
            with contextlib.suppress(OSError, ValueError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
