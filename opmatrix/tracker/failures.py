"""A block's entries: each failure under the simplest transform that has it, and each known issue's root cause."""

from collections.abc import Iterable

from opmatrix.analysis.roots import Occurrence, RootCause, complexity, group_by_root, occurrences_in
from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.names import without_overload
from opmatrix.model.records import Failure
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import Step, transform_named
from opmatrix.model.verdict import Source, Support
from opmatrix.tracker.state import KNOWN_ISSUES, Key, checksum


def group_transforms(row: Row, transforms: Iterable[str]) -> dict[str, list[str]]:
    """The simplest of the transforms that share a failure, each with the others that the failure blocks."""
    groups: dict[str, list[str]] = {}
    for transform in sorted(transforms, key=complexity):
        for simplest, blocked in groups.items():
            if any(_same_failure(row, member, transform) for member in (simplest, *blocked)):
                blocked.append(transform)
                break
        else:
            groups[transform] = []
    return groups


def _same_failure(row: Row, simple: str, composed: str) -> bool:
    first, second = row.cells[simple].verdict, row.cells[composed].verdict
    if (first.support, first.by_design) != (second.support, second.by_design):
        return False
    if first.support is not Support.NO:
        return _contains(composed, simple)
    one, other = measured_failure(row.cells[simple]), measured_failure(row.cells[composed])
    if not (one and other):
        return Cause.WRONG_RESULT not in (first.cause, second.cause) and _contains(composed, simple)
    if one.cause is not other.cause:
        return False  # a wrong result must not hide behind an error
    if not set(_steps(simple)) & set(_steps(composed)):
        return False  # a batching rule and a derivative formula are two tasks, even for one kernel
    if one.cause is Cause.FALLBACK:
        # A slow backward kernel is work of its own.
        return set(map(without_overload, second.kernels)) <= set(map(without_overload, first.kernels))
    if other.origin in (transform_named(simple).column, transform_named(simple).runner):
        return True
    if (one.root and one.root == other.root) or (one.kernel and one.kernel == other.kernel):
        return True
    if one.cause is not Cause.WRONG_RESULT and one.message == other.message:
        return True
    # A snapshot of 0.1 has no origins. There, what always fails, or fails on this call, blocks what builds on it.
    return not other.origin and _contains(composed, simple) and (not first.partial or one.call == other.call)


def measured_failure(cell: Cell) -> Failure | None:
    """The failure that decides the cell, if a run does."""
    return cell.measurement.failure if cell.measurement and cell.verdict.source is Source.MEASURED else None


def _steps(transform: str) -> tuple[Step, ...]:
    return transform_named(transform_named(transform).column).steps


def _contains(composed: str, simple: str) -> bool:
    """Whether the steps of `simple` are among those of `composed`, in their order."""
    if transform_named(simple).forbids_fallback and not transform_named(composed).forbids_fallback:
        return False
    steps = iter(_steps(composed))
    return all(step in steps for step in _steps(simple))


def unlisted_roots(matrix: Matrix) -> dict[Key, RootCause]:
    """What no checklist holds: failures at edge inputs, and wrong results in other columns or in traced calls."""
    listed = {
        (row.name, Occurrence(row.name, transform, failure).key)
        for row in matrix.rows
        for transform, cell in row.cells.items()
        if (failure := measured_failure(cell))
    }
    roots = group_by_root(
        found
        for found in occurrences_in(matrix)
        if found.failure.trigger
        or (found.failure.cause is Cause.WRONG_RESULT and (found.operator, found.key) not in listed)
    )
    return {Key(KNOWN_ISSUES, checksum(f"{root.cause} {root.name}").hex()): root for root in roots}
