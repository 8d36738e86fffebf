"""`Operator` and `OperatorSet`: the matrix from Python, and what the commands go through."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Matrix, Tally
from opmatrix.model.records import OpInfo
from opmatrix.model.rule import known_issue
from opmatrix.model.transforms import transform_named, transform_names
from opmatrix.model.verdict import KnownIssue, Support, Verdict
from opmatrix.project.settings import Settings
from opmatrix.project.shared import shared_workspace
from opmatrix.project.workspace import Workspace
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import comma_separated
from opmatrix.views.reports import check_report_format, report_text

if TYPE_CHECKING:
    from os import PathLike

    from opmatrix.analysis.explanation import Explanation
    from opmatrix.views.explanation import Explained

Transforms = str | Iterable[str]


def explain(subject: str | BaseException, transforms: Transforms = (), **options: Any) -> Explained:
    """Explain an operator, an ATen kernel, a pasted message or a caught exception, as `opmatrix explain` does."""
    if isinstance(subject, BaseException):
        import traceback

        subject = "".join(traceback.format_exception(subject))
    return OperatorSet._of_rows((), shared_workspace(options))._explained(_checked(subject), transforms)


class Operator:
    """One row of the matrix.

    `Operator("cat").supports("vmap")` needs no set-up. `name` is any spelling (`cat`, `torch.cat`, `F.gelu`, `add_`,
    `nn.LSTM`), and the keywords are the command line's options. An unknown name raises OpmatrixError.
    """

    def __init__(self, name: str, **options: Any) -> None:
        self._workspace = shared_workspace(options)
        self._name = self._workspace.names.require(_checked(name))
        self._neighbours: Sequence[str] = ()

    @classmethod
    def _of_row(cls, row: str, workspace: Workspace, neighbours: Sequence[str]) -> Operator:
        operator = cls.__new__(cls)
        operator._workspace, operator._name, operator._neighbours = workspace, row, neighbours
        return operator

    @property
    def name(self) -> str:
        return self._name

    @property
    def opinfos(self) -> tuple[OpInfo, ...]:
        """Plain records of the OpInfos that have its name or alias."""
        return self._workspace.names.opinfos(self._name)

    @property
    def has_opinfo(self) -> bool:
        """opmatrix's own samples do not count."""
        return self._workspace.names.has_opinfo(self._name)

    @property
    def usage(self) -> float:
        """Its raw count in the ranking; 0 when the ranking lacks it."""
        return self._workspace.ranking.count(self._name)

    def supports(self, transform: str) -> Support:
        """Yes, No or Unknown. Only Yes is true in an `if`."""
        return self.verdict(transform).support

    def verdict(self, transform: str) -> Verdict:
        """The support, with its source, cause and detail."""
        return self._workspace.verdict(self._name, transform_named(transform).name, self._neighbours)

    @property
    def issues(self) -> dict[str, tuple[KnownIssue, ...]]:
        """By column, for all that were measured: a wrong result of an ordinary call, then the known issues."""
        [row] = self._alone().matrix().rows
        found = {}
        for column, cell in (row.cells | row.other_cells).items():
            failure = cell.measurement.failure if cell.measurement else None
            wrong = (known_issue(failure),) if failure and failure.cause is Cause.WRONG_RESULT else ()
            if issues := wrong + cell.verdict.issues:
                found[column] = issues
        return found

    def explain(self, transforms: Transforms = ()) -> Explained:
        """Each transform's verdict with all its evidence, as `opmatrix explain` prints it."""
        return self._alone()._explained(self._name, transforms)

    def repro(self, transforms: Transforms = ()) -> str:
        """A script for each measured failure, which needs only torch, as `opmatrix explain --repro` prints it."""
        return self.explain(transforms).repro()

    def _alone(self) -> OperatorSet:
        return OperatorSet._of_rows([self._name], self._workspace)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Operator):
            return NotImplemented
        return (self._name, self._workspace.settings) == (other._name, other._workspace.settings)

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return f"Operator({self._name!r})"


class Summary(dict[str, Tally]):
    """The counts and usage shares of each transform. It prints as a table."""

    def __str__(self) -> str:
        from opmatrix.views.summary import counts_table

        return counts_table(self, Terminal())


class OperatorSet:
    """An immutable set of operators that were made with the same options. It iterates most used first."""

    _selectors: Settings | None = None
    """What selected the rows, unless they were listed. Such a set's matrix is cached."""

    def __init__(self, operators: Iterable[Operator] = ()) -> None:
        members = list(operators)
        if not all(isinstance(member, Operator) for member in members):
            raise TypeError("OperatorSet takes Operators. For names, use OperatorSet.from_names().")
        self.workspace = _common([member._workspace for member in members])
        self._rows = frozenset(member.name for member in members)

    @cached_property
    def _rows(self) -> frozenset[str]:
        return frozenset(self.workspace.select(self._selectors).rows if self._selectors else ())

    @classmethod
    def _of_rows(cls, rows: Iterable[str], workspace: Workspace) -> OperatorSet:
        made = cls.__new__(cls)
        made.workspace, made._rows = workspace, frozenset(rows)
        return made

    @classmethod
    def _selected(cls, selectors: Settings, options: dict[str, Any]) -> OperatorSet:
        workspace = shared_workspace(options)
        made = cls._of_rows(workspace.select(selectors).rows, workspace)
        made._selectors = selectors
        return made

    @classmethod
    def from_settings(cls, settings: Settings) -> OperatorSet:
        """For commands: what their options select. Nothing is read before it is needed."""
        made = cls.__new__(cls)
        made.workspace, made._selectors = Workspace(settings), settings
        return made

    @classmethod
    def all(cls, **options: Any) -> OperatorSet:
        """The public overridable out-of-place operators, as `--all` selects them."""
        return cls._selected(Settings(all=True), options)

    @classmethod
    def top(cls, n: int | str, **options: Any) -> OperatorSet:
        """The `n` most used operators. `"100+25"` splits them between `torch` and `nn.functional`."""
        return cls._selected(Settings(top=str(n)), options)

    @classmethod
    def from_names(cls, names: str | Iterable[str], **options: Any) -> OperatorSet:
        """Operators in any spelling, and globs such as `linalg.*`."""
        workspace = shared_workspace(options)
        patterns = comma_separated([names]) if isinstance(names, str) else map(_checked, names)
        return cls._of_rows(workspace.names.select(patterns), workspace)

    @property
    def names(self) -> list[str]:
        """Most used first."""
        return self.workspace.ranking.most_used_first(self._rows) if self._rows else []

    @property
    def usage_share(self) -> float:
        """The set's share of all usage in the ranking, from 0 to 1."""
        return self.workspace.ranking.share(self.names) if self._rows else 0.0

    def query(
        self, transform: str, supports: Support | str | Iterable[Support | str] = tuple(Support)
    ) -> dict[Support, OperatorSet]:
        """Split the set by its support for a transform. `supports` picks the groups to return."""
        name = transform_named(transform).name
        wanted = list(map(_support, [supports] if isinstance(supports, str) else supports))
        matrix = self.matrix(name, scripts=False)
        return {support: self.with_rows(row.name for row in matrix.rows_with(name, support)) for support in wanted}

    def filter(self, predicate: Callable[[Operator], object]) -> OperatorSet:
        """The operators for which `predicate` is true."""
        return self.with_rows(operator.name for operator in self if predicate(operator))

    def summary(self, transforms: Transforms = ()) -> Summary:
        """What `opmatrix summary` counts, for these transforms or the usual nine."""
        return Summary(self.matrix(transforms, scripts=False).summary())

    def report(
        self, format: str = "markdown", transforms: Transforms = (), template: str | PathLike[str] | None = None
    ) -> str:
        """What `opmatrix report` writes, as markdown, html, csv or json. `template` is your own Jinja2 file."""
        path = Path(template) if template else None
        check_report_format(format, path)
        return report_text(self.matrix(transforms, scripts=bool(path)), self.workspace, format, path)

    # The commands also use the next three, `workspace` and `from_settings`. They are not part of the public API.

    def matrix(self, transforms: Transforms = (), *, scripts: bool = True) -> Matrix:
        """The decided cells. It probes what it lacks. Without `scripts`, a `repro` may be left out."""
        if self._selectors:
            return self.workspace.selected_matrix(self._selectors, _names(transforms), scripts=scripts)
        return self.workspace.matrix(self.names, _names(transforms))

    def explanation(self, text: str, transforms: Transforms = ()) -> Explanation:
        """Of any operator, kernel or message, under this set's options."""
        from opmatrix.project import explaining

        return explaining.explain(self.workspace, text, _names(transforms))

    def with_rows(self, rows: Iterable[str]) -> OperatorSet:
        """Another set with the same options."""
        return self._of_rows(rows, self.workspace)

    def _explained(self, text: str, transforms: Transforms) -> Explained:
        from opmatrix.views.explanation import Explained

        return Explained.of(self.explanation(text, transforms))

    def _combine(
        self, other: OperatorSet, how: Callable[[frozenset[str], frozenset[str]], Iterable[str]]
    ) -> OperatorSet:
        workspace = _common([side.workspace for side in (self, other) if side] or [self.workspace])
        return self._of_rows(how(self._rows, other._rows), workspace)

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
        return self._rows == other._rows and (not self._rows or self.workspace.settings == other.workspace.settings)

    def __hash__(self) -> int:
        return hash(self._rows)

    def __contains__(self, operator: object) -> bool:
        """Takes an Operator, or a name in any spelling."""
        if isinstance(operator, Operator):
            return operator.name in self._rows and operator._workspace.settings == self.workspace.settings
        if not (isinstance(operator, str) and self._rows):
            return False
        return operator in self._rows or self.workspace.names.resolve(operator) in self._rows

    def __iter__(self) -> Iterator[Operator]:
        names = self.names
        return (Operator._of_row(row, self.workspace, names) for row in names)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"OperatorSet.from_names({self.names!r})"


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f'an operator\'s name is a string such as "cat" or "F.gelu", not a {type(name).__name__}')
    return name


def _names(transforms: Transforms) -> tuple[str, ...] | None:
    words = comma_separated([transforms]) if isinstance(transforms, str) else list(transforms)
    return transform_names(words) if words else None


def _support(word: Support | str) -> Support:
    try:
        return Support(word.lower())
    except ValueError:
        raise OpmatrixError(f"{word!r} is not a support. Give Support.YES, Support.NO or Support.UNKNOWN.") from None


def _common(workspaces: Sequence[Workspace]) -> Workspace:
    if len({workspace.settings for workspace in workspaces}) > 1:
        raise OpmatrixError(
            "these operators were made with different options, so one set cannot answer for them. "
            "Give the same options, or compare their names."
        )
    return workspaces[0] if workspaces else shared_workspace({})
