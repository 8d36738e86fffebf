"""The ranking behind `--usage models`. `python -m tools.architectures` writes it."""

import msgspec
from msgspec import Struct

from opmatrix.system.package import DATA

PATH = DATA / "models.json"
SCHEMA = 1


class Architecture(Struct, frozen=True):
    field: str
    calls: dict[str, int]
    """By API, without the metadata calls."""


class ModelsRanking(Struct, frozen=True):
    schema: int
    versions: dict[str, str]
    architectures: dict[str, Architecture]


def load_models_ranking() -> ModelsRanking:
    return msgspec.json.decode(PATH.read_bytes(), type=ModelsRanking)
