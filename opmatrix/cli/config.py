"""A project's defaults, from `[tool.opmatrix]` in the nearest pyproject.toml."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from opmatrix.system.errors import OpmatrixError, suggest_choices
from opmatrix.system.files import TOML_LIMIT, parse_toml, read_text


def find_config(keys: Collection[str]) -> tuple[Path, dict[str, Any]]:
    """The file and its table, whose keys are spelled like the options."""
    try:
        here = Path.cwd()
    except FileNotFoundError:
        raise OpmatrixError("the working folder no longer exists. Change to another one.") from None
    path = next((file for folder in (here, *here.parents) if (file := folder / "pyproject.toml").is_file()), None)
    if path is None:
        return here, {}
    text = read_text(path, "configuration file", TOML_LIMIT)
    # Another project's file is not ours to parse, or to find fault with.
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
