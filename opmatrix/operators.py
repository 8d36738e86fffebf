"""The matrix from Python: `Operator` and `OperatorSet`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from opmatrix.model.matrix import Matrix, Tally
from opmatrix.model.records import OpInfo
from opmatrix.model.transforms import DEFAULT_TRANSFORMS, transform_named, transform_names
from opmatrix.model.verdict import Support, Verdict
from opmatrix.project.shared import Options, SharedWorkspace, shared_workspace
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import comma_separated
from opmatrix.views.summary import counts_table

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Operator:
    """One row of the matrix.

    `Operator("cat").supports("vmap")` needs no set-up. `name` is any spelling (`cat`, `torch.cat`, `F.gelu`, `add_`,
    `nn.LSTM`), and the keywords are the command line's options. An unknown name raises OpmatrixError.
    """

    def __init__(self, name: str, **options: Unpack[Options]) -> None:
        self._shared = shared_workspace(options)
        self._name = self._shared.workspace.names.require(_checked(name))
        self._neighbours: Sequence[str] = ()

    @classmethod
    def _of_row(cls, row: str, shared: SharedWorkspace, neighbours: Sequence[str]) -> Operator:
        operator = cls.__new__(cls)
        operator._shared, operator._name, operator._neighbours = shared, row, neighbours
        return operator

    @property
    def name(self) -> str:
        return self._name

    @property
    def opinfos(self) -> tuple[OpInfo, ...]:
        """Plain records of the OpInfos that have its name or alias."""
        return self._shared.workspace.names.opinfos(self._name)

    @property
    def has_opinfo(self) -> bool:
        return bool(self.opinfos)

    @property
    def usage(self) -> float:
        """Its raw count in the ranking; 0 when the ranking lacks it."""
        return self._shared.workspace.ranking.count(self._name)

    def supports(self, transform: str) -> Support:
        """Yes, No or Unknown. Only Yes is true in an `if`."""
        return self.verdict(transform).support

    def verdict(self, transform: str) -> Verdict:
        """The support, with its source, cause and detail."""
        name = transform_named(transform).name
        if (self._name, name) not in self._shared.verdicts:
            # A probe is slow to start, so fetch what is likely to be asked next: the column of a set, or this row.
            if self._neighbours:
                self._shared.matrix(self._neighbours, [name])
            else:
                self._shared.matrix([self._name], DEFAULT_TRANSFORMS if name in DEFAULT_TRANSFORMS else [name])
        return self._shared.verdicts[self._name, name]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Operator):
            return NotImplemented
        return (self._name, self._shared.key) == (other._name, other._shared.key)

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return f"Operator({self._name!r})"


class Summary(dict[str, Tally]):
    """The counts and usage shares of each transform. It prints as a table."""

    def __str__(self) -> str:
        return counts_table(self, Terminal())


class OperatorSet:
    """An immutable set of operators that were made with the same options. It iterates most used first."""

    def __init__(self, operators: Iterable[Operator] = ()) -> None:
        members = list(operators)
        if not all(isinstance(member, Operator) for member in members):
            raise TypeError("OperatorSet takes Operators. For names, use OperatorSet.from_names().")
        self._shared = _common([member._shared for member in members])
        self._rows = frozenset(member.name for member in members)

    @classmethod
    def _of_rows(cls, rows: Iterable[str], shared: SharedWorkspace) -> OperatorSet:
        made = cls.__new__(cls)
        made._shared, made._rows = shared, frozenset(rows)
        return made

    @classmethod
    def all(cls, **options: Unpack[Options]) -> OperatorSet:
        """The public overridable out-of-place operators, as `--all` selects them."""
        shared = shared_workspace(options)
        return cls._of_rows(shared.workspace.selection(), shared)

    @classmethod
    def top(cls, n: int | str, **options: Unpack[Options]) -> OperatorSet:
        """The `n` most used operators. `"100+25"` splits them between `torch` and `nn.functional`."""
        shared = shared_workspace(options)
        return cls._of_rows(shared.workspace.ranking.top(n), shared)

    @classmethod
    def from_names(cls, names: str | Iterable[str], **options: Unpack[Options]) -> OperatorSet:
        """Operators in any spelling, and globs such as `linalg.*`."""
        shared = shared_workspace(options)
        patterns = comma_separated([names]) if isinstance(names, str) else map(_checked, names)
        return cls._of_rows(shared.workspace.names.select(patterns), shared)

    @property
    def names(self) -> list[str]:
        """Most used first."""
        return self._shared.workspace.ranking.most_used_first(self._rows) if self._rows else []

    @property
    def usage_share(self) -> float:
        """The set's share of all usage in the ranking, from 0 to 1."""
        return self._shared.workspace.ranking.share(self.names) if self._rows else 0.0

    def query(
        self, transform: str, supports: Support | str | Iterable[Support | str] = tuple(Support)
    ) -> dict[Support, OperatorSet]:
        """Split the set by its support for a transform. `supports` picks the groups to return."""
        name = transform_named(transform).name
        wanted = [_support(each) for each in ([supports] if isinstance(supports, str) else supports)]
        matrix = self._matrix([name])
        return {each: self._with(row.name for row in matrix.rows_with(name, each)) for each in wanted}

    def filter(self, predicate: Callable[[Operator], object]) -> OperatorSet:
        """The operators for which `predicate` is true."""
        return self._with(operator.name for operator in self if predicate(operator))

    def summary(self, transforms: str | Iterable[str] = ()) -> Summary:
        """What `opmatrix summary` counts, for these transforms or the usual nine."""
        names = transform_names(comma_separated([transforms]) if isinstance(transforms, str) else transforms)
        return Summary(self._matrix(names).summary())

    def _matrix(self, transforms: Sequence[str]) -> Matrix:
        return self._shared.matrix(self.names, transforms)

    def _with(self, rows: Iterable[str]) -> OperatorSet:
        return self._of_rows(rows, self._shared)

    def _combine(
        self, other: OperatorSet, how: Callable[[frozenset[str], frozenset[str]], Iterable[str]]
    ) -> OperatorSet:
        shared = _common([each._shared for each in (self, other) if each] or [self._shared])
        return self._of_rows(how(self._rows, other._rows), shared)

    def __or__(self, other: OperatorSet) -> OperatorSet:
        return self._combine(other, frozenset.union) if isinstance(other, OperatorSet) else NotImplemented

    def __and__(self, other: OperatorSet) -> OperatorSet:
        return self._combine(other, frozenset.intersection) if isinstance(other, OperatorSet) else NotImplemented

    def __sub__(self, other: OperatorSet) -> OperatorSet:
        return self._combine(other, frozenset.difference) if isinstance(other, OperatorSet) else NotImplemented

    def __xor__(self, other: OperatorSet) -> OperatorSet:
        return (
            self._combine(other, frozenset.symmetric_difference) if isinstance(other, OperatorSet) else NotImplemented
        )

    def __le__(self, other: OperatorSet) -> bool:
        return not self - other if isinstance(other, OperatorSet) else NotImplemented

    def __lt__(self, other: OperatorSet) -> bool:
        return self <= other and len(self) < len(other) if isinstance(other, OperatorSet) else NotImplemented

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, OperatorSet):
            return NotImplemented
        return self._rows == other._rows and (not self._rows or self._shared.key == other._shared.key)

    def __hash__(self) -> int:
        return hash(self._rows)

    def __contains__(self, operator: object) -> bool:
        """Takes an Operator, or a name in any spelling."""
        if isinstance(operator, Operator):
            return operator.name in self._rows and operator._shared.key == self._shared.key
        if not (isinstance(operator, str) and self._rows):
            return False
        return operator in self._rows or self._shared.workspace.names.resolve(operator) in self._rows

    def __iter__(self) -> Iterator[Operator]:
        names = self.names
        return (Operator._of_row(row, self._shared, names) for row in names)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"OperatorSet.from_names({self.names!r})"


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f'an operator\'s name is a string such as "cat" or "F.gelu", not a {type(name).__name__}')
    return name


def _support(word: Support | str) -> Support:
    try:
        return Support(word.lower())
    except ValueError:
        raise OpmatrixError(f"{word!r} is not a support. Give Support.YES, Support.NO or Support.UNKNOWN.") from None


def _common(workspaces: Sequence[SharedWorkspace]) -> SharedWorkspace:
    if len({each.key for each in workspaces}) > 1:
        raise OpmatrixError(
            "these operators were made with different options, so one set cannot answer for them. "
            "Give the same options, or compare their names."
        )
    return workspaces[0] if workspaces else shared_workspace({})
