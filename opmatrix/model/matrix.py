"""The decided matrix, from which every view is drawn."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from opmatrix.model.ranking import Ranking
from opmatrix.model.records import Build
from opmatrix.model.rule import Cell, CellRule, Evidence
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support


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
    by_design: int = 0
    partial: int = 0
    """No for some arguments, and not by design."""
    always: int = 0
    """The other No cells. These three add up to `no`."""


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
        refused = [cell.verdict for cell in cells if cell.verdict.support is Support.NO]
        by_design = sum(verdict.by_design for verdict in refused)
        partial = sum(verdict.partial and not verdict.by_design for verdict in refused)
        return Tally(
            yes,
            no,
            unknown,
            exempt=sum(cell.verdict.exempt for cell in cells),
            disagreements=sum(cell.disagrees for cell in cells),
            usage=Shares(*(weight / (sum(weights) or 1) for weight in weights)),
            by_design=by_design,
            partial=partial,
            always=no - by_design - partial,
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
            {transform: rule.cell(name, transform_named(transform)) for transform in transforms},
        )
        for name in ranking.most_used_first(names)
    )
    return Matrix(basis, tuple(transforms), rows, ranking.share(row.name for row in rows))
