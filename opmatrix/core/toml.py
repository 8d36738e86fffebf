"""Reading TOML that people write."""

from pathlib import Path
from typing import Any

from opmatrix.core.errors import OpmatrixError
from opmatrix.core.files import MEGABYTE

SIZE_LIMIT = 4 * MEGABYTE


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    import tomli

    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise OpmatrixError(f"{path}: not valid TOML: {error}. Mend the file and run again.") from None
    except RecursionError:
        raise OpmatrixError(f"{path}: the TOML is nested too deeply. Flatten it.") from None
