"""Failures grouped by root cause, so that one fault in many operators is one entry."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from opmatrix.model.causes import FAILURES_WORST_FIRST, Cause
from opmatrix.model.matrix import Matrix
from opmatrix.model.records import Failure, Measurement
from opmatrix.model.transforms import transform_named


class Occurrence(NamedTuple):
    """A cell's failure, or one of its known issues, which have a trigger."""

    operator: str
    transform: str
    failure: Failure

    @property
    def key(self) -> tuple[Cause, str]:
        """Where the probe names no root, an operator's failures of one cause and trigger stay together."""
        return self.failure.cause, self.failure.root or f"{self.operator} {self.failure.trigger}".strip()


class RootCause(NamedTuple):
    cause: Cause
    name: str
    """With `cause`, the `key` of its occurrences."""
    occurrences: tuple[Occurrence, ...]

    @property
    def operators(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(found.operator for found in self.occurrences))

    @property
    def transforms(self) -> tuple[str, ...]:
        """Simplest first."""
        return tuple(sorted(dict.fromkeys(found.transform for found in self.occurrences), key=complexity))

    @property
    def triggers(self) -> tuple[str, ...]:
        """Keys of `TRIGGERS`. Empty when an ordinary call shows it."""
        triggers = tuple(dict.fromkeys(found.failure.trigger for found in self.occurrences))
        return triggers if all(triggers) else ()

    @property
    def only_dtype(self) -> bool:
        """Whether what was expected is a dtype in each case, and not a number or a shape."""
        return all(found.failure.expected.startswith("torch.") for found in self.occurrences)

    @property
    def example(self) -> Occurrence:
        """An ordinary call if there is one, under the simplest transform, of the first operator."""
        return min(self.occurrences, key=lambda found: (bool(found.failure.trigger), complexity(found.transform)))


def complexity(transform: str) -> tuple[int, bool]:
    parsed = transform_named(transform)
    return len(parsed.steps), parsed.forbids_fallback


def occurrences_of(operator: str, cells: Mapping[str, Measurement | None]) -> Iterator[Occurrence]:
    for transform, measurement in cells.items():
        for failure in measurement.failures if measurement else ():
            yield Occurrence(operator, transform, failure)


def occurrences_in(matrix: Matrix) -> Iterator[Occurrence]:
    """Most used operator first, with the columns that were not selected. What is by design is left out."""
    for row in matrix.rows:
        replayed = [(name, group.cell) for name, groups in row.groups.items() for group in groups]
        for name, cell in (*row.cells.items(), *row.other_cells.items(), *replayed):
            for found in occurrences_of(row.name, {name: cell.measurement}):
                if found.failure.cause is Cause.WRONG_RESULT or not cell.verdict.by_design:
                    yield found


def wrong_results(matrix: Matrix) -> list[RootCause]:
    """At ordinary calls and at edge inputs alike."""
    return group_by_root(found for found in occurrences_in(matrix) if found.failure.cause is Cause.WRONG_RESULT)


def known_issues(matrix: Matrix) -> list[RootCause]:
    """The failures at edge inputs that are not silent."""
    at_edges = (found for found in occurrences_in(matrix) if found.failure.trigger)
    return group_by_root(found for found in at_edges if found.failure.cause is not Cause.WRONG_RESULT)


def group_by_root(occurrences: Iterable[Occurrence]) -> list[RootCause]:
    """Worst cause first, wrong numbers before wrong dtypes, and otherwise in the order given."""
    groups: dict[tuple[Cause, str], list[Occurrence]] = {}
    for found in occurrences:
        groups.setdefault(found.key, []).append(found)
    roots = [RootCause(cause, name, tuple(group)) for (cause, name), group in groups.items()]
    return sorted(roots, key=lambda root: (FAILURES_WORST_FIRST.index(root.cause), root.only_dtype))
