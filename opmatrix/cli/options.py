"""The options that commands share. Flags come first, then `OPMATRIX_*` variables, then `[tool.opmatrix]`."""

import functools
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from opmatrix.project.settings import FIELDS, SELECTORS, Field, Settings
from opmatrix.system.errors import OpmatrixError, suggest_choices
from opmatrix.system.files import TOML_LIMIT, parse_toml, read_text
from opmatrix.system.text import comma_separated

PATH = click.Path(path_type=Path)
_COMMA_SEPARATED = ("ops", "transforms")

WEIGHING = ("usage", "weight")
SELECTION = (*SELECTORS, "transforms", *WEIGHING)
CACHE = ("cache-dir", "no-cache")
TEST_FILES = ("pytorch-root", "skip-list", "download")
EXEMPTIONS = ("exemptions", "no-exemptions")
RUNNING = ("polyfill", "compile-backend")
PROBING = (*RUNNING, "device", "dtype", "thorough", "edges", "import", "opinfos", "jobs", "timeout")
EVIDENCE = ("evidence", "snapshot", *TEST_FILES, *EXEMPTIONS, *PROBING, *CACHE)


class _FileOrWord(click.types.StringParamType):
    envvar_list_splitter = os.pathsep  # File names can hold spaces, so a variable is split as PATH is.


def _click_type(field: Field) -> "click.ParamType[Any]":
    option = field.option
    if option.choices:
        return click.Choice(option.choices, case_sensitive=False)
    if field.type is int:
        return click.IntRange(1, option.most)
    if field.type is float:
        return click.FloatRange(0, option.most, min_open=True)
    return PATH if field.type is Path else _FileOrWord() if option.names_files else click.STRING


def with_settings(*groups: tuple[str, ...]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Add the named shared options to a command, which receives them as `settings`."""
    flags = list(dict.fromkeys(flag for group in groups for flag in group))

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **values: Any) -> Any:
            given = {flag: values.pop(FIELDS[flag].name) for flag in flags}
            return function(*args, settings=_settings(given), **values)

        for flag in reversed(flags):
            field = FIELDS[flag]
            shape: dict[str, Any] = {"type": _click_type(field), "multiple": field.repeatable}
            click.option(
                f"--{flag}",
                field.name,
                envvar="OPMATRIX_" + flag.upper().replace("-", "_"),
                help=field.option.help,
                metavar=field.option.metavar,
                **({"is_flag": True} if field.type is bool else shape),
            )(wrapper)
        return wrapper

    return decorate


def _settings(given: dict[str, Any]) -> Settings:
    """Lay the variables over the configuration file, and the flags over both."""
    context = click.get_current_context()
    path, config = find_config(FIELDS)
    by_source = [
        {flag: value for flag, value in given.items() if context.get_parameter_source(FIELDS[flag].name) is source}
        for source in (ParameterSource.ENVIRONMENT, ParameterSource.COMMANDLINE)
    ]
    values: dict[str, Any] = {}
    for layer in ({flag: _from_config(flag, config[flag], path) for flag in given if flag in config}, *by_source):
        if any(layer.get(flag) for flag in SELECTORS):  # One way of selecting replaces another.
            values = {flag: value for flag, value in values.items() if flag not in SELECTORS}
        values.update(layer)
    for flag in values.keys() & _COMMA_SEPARATED:
        words = tuple(comma_separated(values[flag]))
        if values[flag] and not words:
            raise OpmatrixError(f"--{flag} is empty. Give names, separated by commas.")
        values[flag] = words
    return Settings(**{FIELDS[flag].name: value for flag, value in values.items()})


def _from_config(flag: str, value: Any, path: Path) -> Any:
    """Check a value as its flag's would be checked. Relative paths start at the file's folder."""
    field = FIELDS[flag]
    place = f"{path}: `{flag}` in [tool.opmatrix]"
    if field.type is bool:
        if not isinstance(value, bool):
            raise OpmatrixError(f"{place} is {value!r}. Write true or false.")
        return value
    converted = []
    for item in value if isinstance(value, list) and field.repeatable else [value]:
        if isinstance(item, bool) or not isinstance(item, str | int | float):
            raise OpmatrixError(f"{place} is {value!r}. Write it as you would after --{flag}, in quotes.")
        try:
            item = _click_type(field).convert(str(item), None, None)
        except click.BadParameter as error:
            raise OpmatrixError(f"{place}: {error.message}") from None
        if isinstance(item, Path):
            item = path.parent / item.expanduser()
        elif field.option.names_files and (path.parent / item).is_file():
            item = str(path.parent / item)
        converted.append(item)
    return tuple(converted) if field.repeatable else converted[0]


def examples(*lines: str) -> str:
    """An epilog for `--help`."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def find_config(keys: Collection[str]) -> tuple[Path, dict[str, Any]]:
    """The nearest pyproject.toml and its `[tool.opmatrix]` table, whose keys are spelled like the options."""
    try:
        here = Path.cwd()
    except FileNotFoundError:
        raise OpmatrixError("the working folder no longer exists. Change to another one.") from None
    path = next((file for folder in (here, *here.parents) if (file := folder / "pyproject.toml").is_file()), None)
    if path is None:
        return here, {}
    text = read_text(path, "configuration file", TOML_LIMIT)
    # A file that does not mention opmatrix is not parsed, so a mistake in it cannot stop a command.
    tools = parse_toml(text, path).get("tool", {}) if "opmatrix" in text.lower() else {}
    tools = tools if isinstance(tools, dict) else {}
    if misspelt := [name for name in tools if name.lower() == "opmatrix" != name]:
        raise OpmatrixError(f"{path}: write [tool.{misspelt[0]}] in lower case, as [tool.opmatrix].")
    table = tools.get("opmatrix", {})
    if not isinstance(table, dict):
        raise OpmatrixError(f"{path}: tool.opmatrix must be a table. Start it with [tool.opmatrix].")
    table = {key.replace("_", "-"): value for key, value in table.items()}
    for key in table:
        if key not in keys:
            raise OpmatrixError(f"{path}: unknown key {key!r} in [tool.opmatrix].{suggest_choices(key, keys)}")
    return path, table
