"""The options that commands share. Flags come first, then `OPMATRIX_*` variables, then `[tool.opmatrix]`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from opmatrix.cli.config import find_config
from opmatrix.model.ranking import WEIGHTS
from opmatrix.project.settings import SELECTORS, Settings
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.text import comma_separated

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)
_OPTIONS: dict[str, dict[str, Any]] = {
    "top": {"metavar": "N", "help": "The N most used operators, or a split such as 100+25."},
    "all": {"is_flag": True, "help": "Every public out-of-place operator (the default)."},
    "ops": {"multiple": True, "metavar": "NAME,...", "help": "Operators in any spelling, or globs."},
    "transforms": {"multiple": True, "metavar": "NAME,...", "help": "The columns, or `all` (default: the usual nine)."},
    "usage": {
        "multiple": True,
        "metavar": "SOURCE",
        "help": "Weigh by a trace database, a CSV, JSON or list of names, `models` or `github`. Repeatable.",
    },
    "weight": {
        "type": click.Choice(WEIGHTS, case_sensitive=False),
        "default": "calls",
        "help": "Count calls, or the models and tests that use an operator.",
    },
    "evidence": {
        "type": click.Choice(["declared", "measured", "both"], case_sensitive=False),
        "help": "What decides a cell (default: declared when test files are given, else both).",
    },
    "snapshot": {
        "multiple": True,
        "metavar": "FILE|VERSION",
        "help": "Read a snapshot or a shipped release, not the installed torch. Repeat it to merge shards.",
    },
    "pytorch-root": {"type": PATH, "metavar": "DIR", "help": "A PyTorch checkout, for its test files and docs."},
    "skip-list": {"multiple": True, "type": PATH, "metavar": "FILE", "help": "A test file to read. Repeatable."},
    "download": {"is_flag": True, "help": "Fetch the test files of this torch's commit from GitHub."},
    "exemptions": {"type": PATH, "metavar": "FILE", "help": "Exemptions to lay over the shipped ones."},
    "no-exemptions": {"is_flag": True, "help": "Let evidence alone decide every cell."},
    "device": {"metavar": "DEVICE", "help": "Any torch device (default: cpu), or `any` for declared evidence."},
    "dtype": {"metavar": "DTYPE", "help": "The dtype to probe at (default: float32)."},
    "thorough": {"is_flag": True, "help": "Probe every sample, with reference inputs and large magnitudes."},
    "import": {"multiple": True, "metavar": "MODULE", "help": "Import a backend or library first. Repeatable."},
    "opinfos": {"multiple": True, "metavar": "MODULE:NAME", "help": "Add a library's list of OpInfos. Repeatable."},
    "jobs": {
        "type": click.IntRange(1, 1024),
        "metavar": "N",
        "help": "Worker processes (default: one a core, up to 8).",
    },
    "timeout": {
        "type": click.FloatRange(0, 86400, min_open=True),
        "metavar": "SECONDS",
        "help": "How long one sample may run before its cell counts as hung (default: 60).",
    },
    "cache-dir": {"type": PATH, "metavar": "DIR", "help": "Where to cache (default: the user's cache folder)."},
    "no-cache": {"is_flag": True, "help": "Collect and measure afresh, and keep nothing."},
}
_COMMA_SEPARATED = ("ops", "transforms")
_PATHS_OR_WORDS = ("usage", "snapshot")

WEIGHING = ("usage", "weight")
SELECTION = (*SELECTORS, "transforms", *WEIGHING)
CACHE = ("cache-dir", "no-cache")
TEST_FILES = ("pytorch-root", "skip-list", "download")
EXEMPTIONS = ("exemptions", "no-exemptions")
PROBING = ("device", "dtype", "thorough", "import", "opinfos", "jobs", "timeout")
EVIDENCE = ("evidence", "snapshot", *TEST_FILES, *EXEMPTIONS, *PROBING, *CACHE)


def _field(name: str) -> str:
    return "imports" if name == "import" else name.replace("-", "_")


def with_settings(*groups: tuple[str, ...]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Add the named shared options to a command, which receives them as `settings`."""
    names = list(dict.fromkeys(name for group in groups for name in group))

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **values: Any) -> Any:
            given = {name: values.pop(_field(name)) for name in names}
            return function(*args, settings=_settings(given), **values)

        for name in reversed(names):
            variable = "OPMATRIX_" + name.upper().replace("-", "_")
            click.option(f"--{name}", _field(name), envvar=variable, **_OPTIONS[name])(wrapper)
        return wrapper

    return decorate


def _settings(given: dict[str, Any]) -> Settings:
    context = click.get_current_context()
    path, config = find_config(_OPTIONS)
    by_source = [
        {name: value for name, value in given.items() if context.get_parameter_source(_field(name)) is source}
        for source in (ParameterSource.ENVIRONMENT, ParameterSource.COMMANDLINE)
    ]
    values: dict[str, Any] = {}
    for layer in ({name: _from_config(name, config[name], path) for name in given if name in config}, *by_source):
        if any(layer.get(name) for name in SELECTORS):  # one way of selecting replaces another
            values = {name: value for name, value in values.items() if name not in SELECTORS}
        values.update(layer)
    for name in values.keys() & _COMMA_SEPARATED:
        words = tuple(comma_separated(values[name]))
        if values[name] and not words:
            raise OpmatrixError(f"--{name} is empty. Give names, separated by commas.")
        values[name] = words
    return Settings(**{_field(name): value for name, value in values.items()})


def _from_config(name: str, value: Any, path: Path) -> Any:
    """Check a value as its flag's would be checked. Relative paths start at the file's folder."""
    option = _OPTIONS[name]
    place = f"{path}: `{name}` in [tool.opmatrix]"
    if option.get("is_flag"):
        if not isinstance(value, bool):
            raise OpmatrixError(f"{place} is {value!r}. Write true or false.")
        return value
    converted = []
    for each in value if isinstance(value, list) and option.get("multiple") else [value]:
        if isinstance(each, bool) or not isinstance(each, str | int | float):
            raise OpmatrixError(f"{place} is {value!r}. Write it as you would after --{name}, in quotes.")
        try:
            each = option.get("type", click.STRING).convert(str(each), None, None)
        except click.BadParameter as error:
            raise OpmatrixError(f"{place}: {error.message}") from None
        if isinstance(each, Path):
            each = path.parent / each.expanduser()
        elif name in _PATHS_OR_WORDS and (path.parent / each).is_file():
            each = str(path.parent / each)
        converted.append(each)
    return tuple(converted) if option.get("multiple") else converted[0]


def format_option(*formats: str, default: str | None = None) -> Callable[[F], F]:
    """`--format`, passed as `output_format`. Without it, a command asks `format_of`, and then takes the first."""
    return click.option(
        "--format",
        "output_format",
        type=click.Choice(formats, case_sensitive=False),
        default=default,
        help=f"How to print the result (default: by the ending of the -o file, else {formats[0]}).",
    )


def spare_traces(context: click.Context, option: click.Parameter, output: Path | None) -> Path | None:
    """`trace -o usage.db` makes the same `-o` an easy slip in the next command, which would cost the whole trace."""
    if output is not None and not context.resilient_parsing:
        from opmatrix.tracer.database import is_database

        if is_database(output):
            raise OpmatrixError(f"{output}: this is a database, and the output would replace it. Name another file.")
    return output


def output_option(function: F) -> F:
    """`-o`, passed as `output`."""
    help_text = "Write to this file, atomically; `-` is stdout."
    return click.option("-o", "--output", type=PATH, metavar="FILE", callback=spare_traces, help=help_text)(function)


def examples(*lines: str) -> str:
    """An epilog for `--help`."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)
