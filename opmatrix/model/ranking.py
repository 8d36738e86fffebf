"""How much each operator is used."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Literal, get_args

from msgspec import Struct

from opmatrix.model.records import Catalog
from opmatrix.system.errors import OpmatrixError

Weight = Literal["calls", "labels"]
WEIGHTS = get_args(Weight)
GITHUB = "github"
MODELS = "models"
"""The two sources of `--usage` that are not files."""

_GITHUB_TIERS = ((35, 25), (100, 25), (107, 53))
"""How many `torch` and `nn.functional` operators make the top 60, 125 and 160."""
_INFLATED_ON_GITHUB = frozenset({"t"})  # A text search for `torch.t` also finds `torch.tensor`.
_MISCOUNTED_ON_GITHUB = _INFLATED_ON_GITHUB | {"mode"}
"""The count comes from a text search, and these names are everyday words of PyTorch programs. It puts `torch.mode`,
which none of the shipped models calls, above `cat`. discover_coverage corrects only `t`, and so does `github_ranking`.
"""
_MILLION = 1_000_000


class Ranking(Struct, frozen=True):
    title: str
    counts: dict[str, float]
    """Counts by row, in the order in which `--top` takes them."""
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


def default_ranking(github: Ranking, models: Ranking, ignored: Collection[str]) -> Ranking:
    """The mean of each operator's shares in the two rankings, as a count of uses in a million.

    Neither would do alone. GitHub's count is older than fused attention, and the models call too few operators.
    """
    on_github = {row: count for row, count in github.counts.items() if row not in _MISCOUNTED_ON_GITHUB}
    in_models = {row: count for row, count in models.counts.items() if row not in ignored}
    sources = [(counts, total) for counts in (on_github, in_models) if (total := sum(counts.values()))]
    means = {
        row: _MILLION * sum(counts.get(row, 0) / total for counts, total in sources) / len(sources)
        for counts, _ in sources
        for row in counts
    }
    return Ranking.by_count("the GitHub count and current models", means)
