"""The decided matrix, from which every view is drawn."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

from msgspec import Struct, structs

from opmatrix.model.causes import Cause
from opmatrix.model.ranking import Ranking
from opmatrix.model.records import Build, Measurement, ProbeSettings
from opmatrix.model.rule import Cell, CellRule, Evidence
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support

_ROUNDING = 1e-12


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
    settings: ProbeSettings | None = None
    opmatrix: str = ""
    """The version that measured."""


class MeasuredForm(Struct, frozen=True):
    """One way of calling a row's operator, as a trace saw it."""

    call: str
    weight: float
    measurements: dict[str, Measurement]
    polyfilled: dict[str, Measurement] = {}


class CallGroup(Struct, frozen=True):
    """Those of a row's calls that fare alike under one transform."""

    fraction: float
    """Of the row's weight."""
    cell: Cell
    call: str = ""
    """The most used form among them. Empty for the calls that were not replayed, which take the operator's cell."""


class Row(Struct, frozen=True):
    name: str
    usage: int | float
    """The raw count."""
    weight: int | float
    has_opinfo: bool
    cells: dict[str, Cell]
    groups: dict[str, tuple[CallGroup, ...]] = {}
    """By transform, the calls that their own forms decide."""
    other_cells: dict[str, Cell] = {}
    """The measured columns that were not selected and hold a wrong result, a crash or a known issue."""
    variants: tuple[str, ...] = ()
    """Of its OpInfos."""

    def calls(self, transform: str) -> list[CallGroup]:
        """All of the row's usage under a transform: the fractions add up to 1."""
        groups = list(self.groups.get(transform, ()))
        rest = 1 - sum(group.fraction for group in groups)
        return [*groups, CallGroup(rest, self.cells[transform])] if rest > _ROUNDING else groups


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
    usage_by_design: float = 0.0
    """The part of `usage.no` that is by design."""
    usage_by_operator: float = 1.0
    """The share of usage that took its operator's cell, because no replay of its form decided it."""


class Matrix(Struct, frozen=True):
    basis: Basis
    transforms: tuple[str, ...]
    rows: tuple[Row, ...]
    """Most used first."""
    usage_share: float
    """The selection's share of the whole ranking."""
    by_call: bool = False
    """Whether the ranking comes from traces, so that calls weigh by their own forms where those were replayed."""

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
        cells = [row.cells[transform] for row in self.rows]
        counts = Counter(cell.verdict.support for cell in cells)
        refused = [cell.verdict for cell in cells if cell.verdict.support is Support.NO]
        by_design = sum(verdict.by_design for verdict in refused)
        partial = sum(verdict.partial and not verdict.by_design for verdict in refused)
        weighted = self.weighted
        usage = dict.fromkeys(Support, 0.0)
        total = usage_by_design = usage_by_operator = 0.0
        for row in self.rows:
            for group in row.calls(transform):
                weight, verdict = group.fraction * (row.weight if weighted else 1), group.cell.verdict
                total += weight
                usage[verdict.support] += weight
                usage_by_design += weight * verdict.by_design
                usage_by_operator += weight * (not group.call)
        total = total or 1
        return Tally(
            counts[Support.YES],
            counts[Support.NO],
            counts[Support.UNKNOWN],
            exempt=sum(cell.verdict.exempt for cell in cells),
            disagreements=sum(cell.disagrees for cell in cells),
            usage=Shares(*(weight / total for weight in usage.values())),
            by_design=by_design,
            partial=partial,
            always=len(refused) - by_design - partial,
            usage_by_design=usage_by_design / total,
            usage_by_operator=usage_by_operator / total,
        )


def build_matrix(
    basis: Basis,
    rule: CellRule,
    ranking: Ranking,
    names: Iterable[str],
    transforms: Sequence[str],
    forms: Mapping[str, Sequence[MeasuredForm]] | None = None,
) -> Matrix:
    """`forms` holds each row's replayed forms, and is None for a ranking that does not come from traces."""
    rows = tuple(
        Row(
            name,
            ranking.count(name),
            ranking.weight(name),
            rule.names.has_opinfo(name),
            {transform: rule.cell(name, transform_named(transform)) for transform in transforms},
            _call_groups(rule, name, ranking.weight(name), (forms or {}).get(name, ()), transforms),
            _other_cells(rule, name, transforms),
            rule.names.variants(name),
        )
        for name in ranking.most_used_first(names)
    )
    return Matrix(basis, tuple(transforms), rows, ranking.share(row.name for row in rows), forms is not None)


def _call_groups(
    rule: CellRule, row: str, weight: float, forms: Sequence[MeasuredForm], transforms: Sequence[str]
) -> dict[str, tuple[CallGroup, ...]]:
    """The cell rule decides a form as it decides its row, so the row's exemptions apply."""
    found: dict[str, dict[Hashable, CallGroup]] = {}
    total = max(weight, sum(form.weight for form in forms))
    for form in sorted(forms, key=lambda form: -form.weight) if weight else ():
        form_rule = structs.replace(
            rule, evidence="measured", measurements={row: form.measurements}, polyfilled={row: form.polyfilled}
        )
        for transform in transforms:
            cell = form_rule.cell(row, transform_named(transform))
            if cell.measurement and cell.verdict.support is not Support.UNKNOWN:
                groups, outcome = found.setdefault(transform, {}), _outcome(cell)
                group = groups.get(outcome) or CallGroup(0, cell, form.call)
                groups[outcome] = structs.replace(group, fraction=group.fraction + form.weight / total)
    return {transform: tuple(groups.values()) for transform, groups in found.items()}


def _outcome(cell: Cell) -> Hashable:
    """Equal for cells that one fix would serve."""
    verdict, failure = cell.verdict, cell.measurement and cell.measurement.failure
    if verdict.support is Support.YES:
        return None
    root = (failure.reason, failure.kernel, failure.origin, failure.root) if failure else None
    return verdict.cause, verdict.kernels, verdict.by_design, cell.polyfills, root


def _other_cells(rule: CellRule, row: str, transforms: Sequence[str]) -> dict[str, Cell]:
    selected = {transform_named(transform).column for transform in transforms}
    return {
        column: rule.cell(row, transform_named(column))
        for column, measurement in rule.measurements.get(row, {}).items()
        if column not in selected
        and (
            measurement.issues
            or (measurement.failure and measurement.failure.cause in (Cause.WRONG_RESULT, Cause.CRASH))
        )
    }
