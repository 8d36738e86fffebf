"""Reading TOML that people write."""

import re
from pathlib import Path
from typing import Any

from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import MEGABYTE

SIZE_LIMIT = 4 * MEGABYTE


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    import tomli

    try:
        return tomli.loads(text)
    except ValueError as error:  # a TOMLDecodeError, or a number too long to convert
        raise OpmatrixError(f"{path}: not valid TOML: {error}. {_remedy(text, str(error))}") from None
    except RecursionError:
        raise OpmatrixError(f"{path}: the TOML is nested too deeply. Flatten it.") from None


def _remedy(text: str, message: str) -> str:
    number = re.search(r"at line (\d+)", message)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return "Replace the curly quotes on that line with straight ones."
    if "\N{NO-BREAK SPACE}" in line:
        return "Replace the no-break spaces on that line with plain ones."
    if "\\" in line:
        return "Put text with backslashes, such as a Windows path, in 'single quotes'."
    return f"Fix that line, which starts {line.strip()[:30]!r}." if line.strip() else "Fix the file and run again."
