"""What to implement next: the Noes, grouped by what they lack and ranked by the usage that fixing it unlocks."""

from collections.abc import Collection

from msgspec import Struct

from opmatrix.analysis.apis import needing_opinfo
from opmatrix.analysis.fixes import Blocked, Fix, fixes_for, in_order_of_gain
from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Matrix
from opmatrix.model.names import Names
from opmatrix.model.verdict import Support

SCHEMA = 1


class Missing(Struct, frozen=True):
    need: str
    kernel: str | None
    operator: str | None
    """Where the evidence names no kernel."""


class Unlocked(Struct, frozen=True):
    operator: str
    transform: str
    cause: Cause
    detail: str


class Gap(Struct, frozen=True):
    missing: tuple[Missing, ...]
    operators: tuple[str, ...]
    transforms: tuple[str, ...]
    usage: float
    """The summed weight of `operators`."""
    unlocks: float
    """What the Yes share of usage gains, as a mean over the transforms."""
    running_total: float
    cells: tuple[Unlocked, ...]


class WithoutOpInfo(Struct, frozen=True):
    operator: str
    usage: float
    own_samples: bool
    """Whether opmatrix has samples of its own for it."""


class Gaps(Struct, frozen=True):
    schema: int
    torch: str
    device: str
    evidence: str
    transforms: tuple[str, ...]
    gaps: tuple[Gap, ...]
    no_opinfo: tuple[WithoutOpInfo, ...]


def find_gaps(matrix: Matrix, names: Names, need_no_opinfo: Collection[str]) -> Gaps:
    shares = matrix.shares()
    blocked = [
        Blocked(row, transform, shares[row.name] / len(matrix.transforms), fixes_for(row, transform, names))
        for row in matrix.rows
        for transform, cell in row.cells.items()
        if cell.verdict.support is Support.NO
    ]
    position = {(cell.row.name, cell.transform): index for index, cell in enumerate(blocked)}
    gaps: list[Gap] = []
    for fixes, cells in in_order_of_gain(blocked):
        cells.sort(key=lambda cell: position[cell.row.name, cell.transform])
        gaps.append(_gap(fixes, cells, matrix, gaps[-1].running_total if gaps else 0.0))
    usage = {row.name: row.usage for row in matrix.rows}
    lacking = [
        WithoutOpInfo(row, usage[row], bool(names.opinfos(row))) for row in needing_opinfo(usage, names, need_no_opinfo)
    ]
    basis = matrix.basis
    return Gaps(
        SCHEMA, basis.build.version, basis.device, basis.evidence, matrix.transforms, tuple(gaps), tuple(lacking)
    )


def _gap(fixes: frozenset[Fix], cells: list[Blocked], matrix: Matrix, total_before: float) -> Gap:
    weights = {cell.row.name: cell.row.weight for cell in cells}
    transforms = {cell.transform for cell in cells}
    verdicts = [cell.row.cells[cell.transform].verdict for cell in cells]
    unlocks = sum(cell.share for cell in cells)
    return Gap(
        tuple(
            Missing(fix.need, fix.subject if fix.is_kernel else None, None if fix.is_kernel else fix.subject)
            for fix in sorted(fixes)
        ),
        tuple(weights),
        tuple(transform for transform in matrix.transforms if transform in transforms),
        sum(weights.values()),
        min(unlocks, 1.0),
        min(total_before + unlocks, 1.0),
        tuple(
            Unlocked(cell.row.name, cell.transform, verdict.cause, verdict.detail)
            for cell, verdict in zip(cells, verdicts, strict=True)
        ),
    )
