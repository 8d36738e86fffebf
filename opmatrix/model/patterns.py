"""Code patterns: ways of writing code, such as `if tensor:`, that have rows in the matrix beside the operators'.

They are measured like operators, but have no usage, no declarations and no exemptions, and are in no operator count.
"""

from functools import cache

import msgspec
from msgspec import Struct

from opmatrix.system.files import parse_toml
from opmatrix.system.package import DATA


class Pattern(Struct, frozen=True, forbid_unknown_fields=True):
    """An entry of data/patterns.toml, whose head explains the fields."""

    name: str
    meaning: str
    example: str
    words: tuple[str, ...]
    source: str


@cache
def code_patterns() -> dict[str, Pattern]:
    """Every pattern by its name, in the order in which they are listed."""
    path = DATA / "patterns.toml"
    entries = parse_toml(path.read_text(encoding="utf-8"), path)
    return {name: msgspec.convert({"name": name, **entry}, Pattern) for name, entry in entries.items()}


def find_pattern(text: str, is_operator: bool = False) -> Pattern | None:
    """The pattern that has this name or these words, whatever the case and the spacing.

    If the text also names an operator, as `numpy` does, it has to be the pattern's very name, such as `.numpy()`.
    """
    wanted = _folded(text)
    for pattern in code_patterns().values():
        spellings = [pattern.name] if is_operator else [pattern.name, pattern.example, *pattern.words]
        if wanted in map(_folded, spellings):
            return pattern
    return None


def _folded(text: str) -> str:
    return "".join(text.lower().split()).strip("`'\":")
