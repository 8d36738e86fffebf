"""What changed between two matrices."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from opmatrix.model.causes import Cause
from opmatrix.model.ranking import Ranking
from opmatrix.model.verdict import Source, Support, Verdict

SCHEMA = 1
Cells = Mapping[str, Mapping[str, Verdict]]
"""By operator, then by transform."""


class Side(Struct, frozen=True):
    source: str
    torch: str
    device: str
    dtype: str
    evidence: str

    def describe(self) -> str:
        dtype = f" in {self.dtype}" if self.dtype and self.evidence != "declared" else ""
        return f"{self.source} (torch {self.torch} on {self.device}{dtype}, evidence: {self.evidence})"


class Change(Struct, frozen=True):
    operator: str
    transform: str
    usage: float
    before: Verdict
    after: Verdict
    new_variant: bool
    """Whether the failure that `after` shows is in a variant that the earlier torch has no OpInfo for."""


class OneSided(Struct, frozen=True):
    """An operator that only one side holds."""

    operator: str
    usage: float
    cells: dict[str, Support]


class Shift(Struct, frozen=True):
    """One transform, over the operators that both sides hold."""

    fixed: int
    regressed: int
    yes_usage_before: float
    yes_usage_after: float


class Diff(Struct, frozen=True):
    schema: int
    before: Side
    after: Side
    compared: int
    """How many operators both sides hold."""
    summary: dict[str, Shift]
    regressed: tuple[Change, ...]
    fixed: tuple[Change, ...]
    changed: tuple[Change, ...]
    """To or from Unknown, and Noes with another cause."""
    added: tuple[OneSided, ...]
    removed: tuple[OneSided, ...]


def kind_of_change(before: Verdict, after: Verdict) -> str | None:
    supports = (before.support, after.support)
    if supports == (Support.NO, Support.YES):
        return "fixed"
    if supports == (Support.YES, Support.NO):
        return "regressed"
    if supports != (Support.NO, Support.NO):
        return None if before.support is after.support else "changed"
    if before.cause is after.cause:
        return None
    # An error or a slow path that turns into a silent wrong result is worse than it was.
    return "regressed" if after.cause is Cause.WRONG_RESULT and before.source is Source.MEASURED else "changed"


def compare(
    before: tuple[Side, Cells],
    after: tuple[Side, Cells],
    transforms: Sequence[str],
    ranking: Ranking,
    in_new_variants: Collection[tuple[str, str]],
) -> Diff:
    old, new = before[1], after[1]
    common = ranking.most_used_first(old.keys() & new.keys())
    changes: dict[str, list[Change]] = {"regressed": [], "fixed": [], "changed": []}
    summary = {}
    for row in common:
        for transform in transforms:
            one, other = old[row].get(transform), new[row].get(transform)
            if one and other and (kind := kind_of_change(one, other)):
                changes[kind].append(
                    Change(row, transform, ranking.count(row), one, other, (row, transform) in in_new_variants)
                )
    for transform in transforms:
        rows = [row for row in common if transform in old[row] and transform in new[row]]
        summary[transform] = Shift(
            sum(change.transform == transform for change in changes["fixed"]),
            sum(change.transform == transform for change in changes["regressed"]),
            _yes_share(old, rows, transform, ranking),
            _yes_share(new, rows, transform, ranking),
        )
    return Diff(
        SCHEMA,
        before[0],
        after[0],
        len(common),
        summary,
        regressed=tuple(changes["regressed"]),
        fixed=tuple(changes["fixed"]),
        changed=tuple(changes["changed"]),
        added=_only_in(new, old, transforms, ranking),
        removed=_only_in(old, new, transforms, ranking),
    )


def _yes_share(cells: Cells, rows: Sequence[str], transform: str, ranking: Ranking) -> float:
    weights = [ranking.weight(row) for row in rows]
    weights = weights if any(weights) else [1] * len(rows)
    yes = sum(weight for row, weight in zip(rows, weights, strict=True) if cells[row][transform].support)
    return yes / (sum(weights) or 1)


def _only_in(cells: Cells, other: Cells, transforms: Sequence[str], ranking: Ranking) -> tuple[OneSided, ...]:
    return tuple(
        OneSided(row, ranking.count(row), {name: cells[row][name].support for name in transforms if name in cells[row]})
        for row in ranking.most_used_first(cells.keys() - other.keys())
    )
