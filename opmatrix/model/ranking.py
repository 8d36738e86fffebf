"""How much each operator is used."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Literal, get_args

from msgspec import Struct

from opmatrix.model.records import Catalog
from opmatrix.system.errors import OpmatrixError

Weight = Literal["calls", "labels"]
WEIGHTS = get_args(Weight)

_GITHUB_TIERS = ((35, 25), (100, 25), (107, 53))
"""How many `torch` and `nn.functional` operators make the top 60, 125 and 160."""
_INFLATED_ON_GITHUB = frozenset({"t"})  # A text search for `torch.t` also finds `torch.tensor`.


class Ranking(Struct, frozen=True):
    title: str
    counts: dict[str, float]
    """Raw counts by row, in the order in which `--top` takes them."""
    weightless: frozenset[str] = frozenset()
    """The rows whose count is known to be wrong. They keep their place, and count for nothing in a share."""

    @classmethod
    def by_count(cls, title: str, counts: Mapping[str, float]) -> "Ranking":
        return cls(title, dict(sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))))

    def count(self, row: str) -> float:
        return self.counts.get(row, 0)

    def weight(self, row: str) -> float:
        return 0 if row in self.weightless else self.count(row)

    def share(self, rows: Iterable[str]) -> float:
        total = sum(map(self.weight, self.counts))
        return sum(map(self.weight, rows)) / total if total else 0.0

    def most_used_first(self, rows: Iterable[str]) -> list[str]:
        return sorted(rows, key=lambda row: (-self.weight(row), row))

    def top(self, size: int | str) -> list[str]:
        """The first N rows, or for `100+25` the first 100 of `torch` and the first 25 of `nn.functional`."""
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:\+\s*([0-9]{1,9})\s*)?", str(size))
        if not match or not any(int(number or 0) for number in match.groups()):
            raise OpmatrixError(f"--top takes a positive number such as 125, or a split such as 100+25, not {size!r}.")
        if match[2] is None:
            return list(self.counts)[: int(match[1])]
        return _split(self.counts, int(match[1]), int(match[2]))


def _split(counts: Mapping[str, float], torch_size: int, functional_size: int) -> list[str]:
    by_count = sorted(counts, key=lambda row: -counts[row])
    functional = [row for row in by_count if row.startswith("nn.functional.")]
    others = [row for row in by_count if not row.startswith("nn.functional.")]
    chosen = {*others[:torch_size], *functional[:functional_size]}
    return [row for row in by_count if row in chosen]


def github_ranking(catalog: Catalog, ignored: Collection[str]) -> Ranking:
    """PyTorch's count of uses on GitHub, ordered by tier and then by count, so that a larger top holds a smaller."""
    counts = {name: count for name, count in catalog.github_torch + catalog.github_functional if name not in ignored}
    tiers = [*_GITHUB_TIERS, (len(counts), len(counts))]
    order = [row for tier in tiers for row in _split(counts, *tier)]
    return Ranking("PyTorch's GitHub count", {row: counts[row] for row in order}, _INFLATED_ON_GITHUB)
