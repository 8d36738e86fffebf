"""The decided matrix, from which every view is drawn."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from opmatrix.core.ranking import Ranking
from opmatrix.core.records import Build
from opmatrix.core.rule import Cell, CellRule, Evidence
from opmatrix.core.transforms import TRANSFORMS
from opmatrix.core.verdict import Support


class Basis(Struct, frozen=True):
    """What a matrix rests on."""

    build: Build
    device: str
    dtype: str
    evidence: Evidence
    selection: str
    """Such as `top 125`."""
    ranking: str
    measured: str
    """Where the measurements come from, or empty."""
    test_files: tuple[str, ...]


class Row(Struct, frozen=True):
    name: str
    usage: int | float
    """The raw count."""
    weight: int | float
    has_opinfo: bool
    cells: dict[str, Cell]


class Shares(Struct, frozen=True):
    yes: float
    no: float
    unknown: float


class Tally(Struct, frozen=True):
    """One column, counted. `exempt` is part of `yes`."""

    yes: int
    no: int
    unknown: int
    exempt: int
    disagreements: int
    usage: Shares


class Matrix(Struct, frozen=True):
    basis: Basis
    transforms: tuple[str, ...]
    rows: tuple[Row, ...]
    """Most used first."""
    usage_share: float
    """The selection's share of the whole ranking."""

    @property
    def weighted(self) -> bool:
        """False when the ranking knows none of the rows; then they weigh the same."""
        return any(row.weight for row in self.rows)

    def shares(self) -> dict[str, float]:
        """Each row's share of the selection's usage."""
        total = sum(row.weight for row in self.rows)
        return {row.name: row.weight / total if total else 1 / len(self.rows) for row in self.rows}

    def rows_with(self, transform: str, support: Support) -> list[Row]:
        return [row for row in self.rows if row.cells[transform].verdict.support is support]

    def summary(self) -> dict[str, Tally]:
        return {transform: self._tally(transform) for transform in self.transforms}

    def _tally(self, transform: str) -> Tally:
        groups = [self.rows_with(transform, support) for support in (Support.YES, Support.NO, Support.UNKNOWN)]
        weighted = self.weighted
        weights = [sum(row.weight for row in group) if weighted else len(group) for group in groups]
        cells = [row.cells[transform] for row in self.rows]
        yes, no, unknown = map(len, groups)
        return Tally(
            yes,
            no,
            unknown,
            exempt=sum(cell.verdict.exempt for cell in cells),
            disagreements=sum(cell.disagrees for cell in cells),
            usage=Shares(*(weight / (sum(weights) or 1) for weight in weights)),
        )


def build_matrix(
    basis: Basis, rule: CellRule, ranking: Ranking, names: Iterable[str], transforms: Sequence[str]
) -> Matrix:
    rows = tuple(
        Row(
            name,
            ranking.count(name),
            ranking.weight(name),
            bool(rule.names.opinfos(name)),
            {transform: rule.cell(name, TRANSFORMS[transform]) for transform in transforms},
        )
        for name in ranking.most_used_first(names)
    )
    return Matrix(basis, tuple(transforms), rows, ranking.share(row.name for row in rows))
