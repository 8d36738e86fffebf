"""The Python API: `Operator`, `OperatorSet` and `explain`. The commands go through them too.

`selection.py` has the way from torch's APIs to a matrix. This file adds the questions that are put to a matrix, and the
set operations. `maintaining.py` adds gaps, audits and diffs.

Methods import their views when called, since start-up is most of the time that a warm command takes. The public members
are those that docs/python-api.md lists.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opmatrix.model.causes import Cause
from opmatrix.model.matrix import CHOSEN, Tally
from opmatrix.model.patterns import find_pattern
from opmatrix.model.records import OpInfo
from opmatrix.model.rule import known_issue
from opmatrix.model.transforms import TESTED_TRANSFORMS, transform_named
from opmatrix.model.verdict import KnownIssue, Support, Verdict
from opmatrix.project.settings import Options, Settings, settings_from
from opmatrix.project.workspace import Workspace, shared_workspace
from opmatrix.selection import Selection, Transforms
from opmatrix.system.errors import OpmatrixError, suggest_choices
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import comma_separated, json_text

if TYPE_CHECKING:
    from os import PathLike

    from typing_extensions import Unpack

    from opmatrix.analysis.explanation import Answer
    from opmatrix.views.explanation import Explained

REPORT_FORMATS = ("markdown", "html", "csv", "json")


class Operator:
    """One row of the matrix.

    `name` is any spelling, such as `cat`, `torch.cat`, `F.gelu`, `add_` or `nn.LSTM`, or a code pattern such as
    `if tensor`. An unknown name raises OpmatrixError. The keywords are the command line's options. Without them, the
    answers are for the installed torch.

    >>> cdist = Operator("torch.cdist", snapshot="2.13.0")
    >>> print(cdist.supports("vmap"), cdist.supports("jvp"))
    yes no
    >>> cdist.verdict("jvp").kernels[0]
    'aten::_cdist_forward'
    """

    def __init__(self, name: str, **options: Unpack[Options]) -> None:
        self._workspace = shared_workspace(settings_from(options))
        names = self._workspace.names
        pattern = find_pattern(_checked(name), is_operator=bool(names.resolve(name)))
        self._name = pattern.name if pattern else names.require(name)
        self._owner: OperatorSet | None = None

    @classmethod
    def _member(cls, row: str, owner: OperatorSet) -> Operator:
        operator = cls.__new__(cls)
        operator._workspace, operator._name, operator._owner = owner._workspace, row, owner
        return operator

    @property
    def name(self) -> str:
        """The name of its row, such as `nn.functional.gelu`."""
        return self._name

    @property
    def opinfos(self) -> tuple[OpInfo, ...]:
        """Plain records of the OpInfos that have its name or alias."""
        return self._workspace.names.opinfos(self._name)

    @property
    def has_opinfo(self) -> bool:
        """Whether PyTorch, or a library that the options name, has an OpInfo for it. opmatrix's own do not count."""
        return self._workspace.names.has_opinfo(self._name)

    @property
    def usage(self) -> float:
        """Its count in the ranking, or 0. The default ranking counts uses in a million."""
        return self._workspace.ranking.count(self._name)

    def supports(self, transform: str) -> Support:
        """Yes, No or Unknown. Only Yes is true in an `if`."""
        return self.verdict(transform).support

    def verdict(self, transform: str) -> Verdict:
        """The support, with its source, cause and detail."""
        workspace, column = self._workspace, transform_named(transform).name
        if (self._name, column) not in workspace.verdicts or self._name in workspace.out_of_memory:
            # A probe is slow to start, so decide what is likely to be asked next as well. For a member of a set that
            # is the rest of the column, and otherwise the rest of the row.
            columns = TESTED_TRANSFORMS if column in TESTED_TRANSFORMS and not self._owner else [column]
            for row in (self._owner or self._alone()).matrix(columns).rows:
                workspace.verdicts.update(((row.name, name), cell.verdict) for name, cell in row.cells.items())
        return workspace.verdicts[self._name, column]

    @property
    def issues(self) -> dict[str, tuple[KnownIssue, ...]]:
        """Its wrong results at ordinary calls and its known issues, for each measured column that has any."""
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
        return _explained(self._alone(), self._name, transforms)

    def repro(self, transforms: Transforms = ()) -> str:
        """A script for each measured failure, which needs only torch, as `opmatrix explain --repro` prints it."""
        return self.explain(transforms).repro()

    def _alone(self) -> OperatorSet:
        return OperatorSet._of(self._workspace, [self._name])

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
        from opmatrix.views.layout import page_text
        from opmatrix.views.page import Page
        from opmatrix.views.totals import totals_table

        return page_text(Page("", [totals_table(self)]), Terminal()).rstrip("\n")


class OperatorSet(Selection):
    """An immutable set of operators that were made with the same options. It iterates most used first.

    >>> operators = OperatorSet.from_names("cat, nonzero, cdist", snapshot="2.13.0")
    >>> operators.query("jvp")[Support.NO].names
    ['cdist']
    >>> operators.summary("vmap")["vmap"].yes
    2
    """

    def __init__(self, operators: Iterable[Operator] = ()) -> None:
        members = list(operators)
        if not all(isinstance(member, Operator) for member in members):
            raise TypeError("OperatorSet takes Operators. For names, use OperatorSet.from_names().")
        self._workspace = _common([member._workspace for member in members])
        self._selection = frozenset(member.name for member in members), CHOSEN

    @classmethod
    def all(cls, **options: Unpack[Options]) -> OperatorSet:
        """The public overridable out-of-place operators, as `--all` selects them.

        >>> "cat" in OperatorSet.all(snapshot="2.13.0")
        True
        """
        return cls._selected(shared_workspace(settings_from(options)), Settings(all=True))

    @classmethod
    def top(cls, n: int | str, **options: Unpack[Options]) -> OperatorSet:
        """The `n` most used operators. `"100+25"` splits them between `torch` and `nn.functional`.

        >>> "torch.cat" in OperatorSet.top(60, snapshot="2.13.0")
        True
        """
        return cls._selected(shared_workspace(settings_from(options)), Settings(top=str(n)))

    @classmethod
    def from_names(cls, names: str | Iterable[str], **options: Unpack[Options]) -> OperatorSet:
        """The operators with these names, in any spelling. A name may be a glob.

        >>> OperatorSet.from_names(["F.gelu", "linalg.eigh*"], snapshot="2.13.0")
        OperatorSet.from_names(['nn.functional.gelu', 'linalg.eigh'])
        """
        workspace = shared_workspace(settings_from(options))
        patterns = comma_separated([names]) if isinstance(names, str) else map(_checked, names)
        return cls._of(workspace, workspace.names.select(patterns))

    def filter(self, predicate: Callable[[Operator], object]) -> OperatorSet:
        """The operators for which `predicate` is true.

        >>> OperatorSet.from_names("cat, cdist", snapshot="2.13.0").filter(lambda op: op.supports("jvp")).names
        ['cat']
        """
        return self.with_rows(operator.name for operator in self if predicate(operator))

    def query(
        self, transform: str, supports: Support | str | Iterable[Support | str] = tuple(Support)
    ) -> dict[Support, OperatorSet]:
        """Split the set by its support for a transform. `supports` picks the groups to return.

        >>> OperatorSet.from_names("cat, nonzero", snapshot="2.13.0").query("vmap", "no")["no"]
        OperatorSet.from_names(['nonzero'])
        """
        name = transform_named(transform).name
        wanted = list(map(_support, [supports] if isinstance(supports, str) else supports))
        matrix = self.matrix(name, scripts=False)
        return {support: self.with_rows(row.name for row in matrix.rows_with(name, support)) for support in wanted}

    # Reading the matrix

    def summary(self, transforms: Transforms = ()) -> Summary:
        """What `opmatrix summary` counts, for these transforms or the default ones.

        >>> vmap = OperatorSet.from_names("cat, nonzero", snapshot="2.13.0").summary()["vmap"]
        >>> vmap.yes, vmap.no, vmap.by_design
        (1, 1, 1)
        """
        return Summary(self.matrix(transforms, scripts=False).summary())

    def report(
        self, format: str = "markdown", transforms: Transforms = (), template: str | PathLike[str] | None = None
    ) -> str:
        """What `opmatrix report` writes, as markdown, html, csv or json. `template` is your own Jinja2 file.

        >>> OperatorSet.from_names("cat", snapshot="2.13.0").report("csv", "vmap").splitlines()[1]
        'cat,...,vmap,yes,measured,passed,...'
        """
        path = Path(template) if template else None
        if format not in REPORT_FORMATS:
            raise OpmatrixError(f"a report has no format {format!r}.{suggest_choices(format, REPORT_FORMATS)}")
        if path and format in ("csv", "json"):
            raise OpmatrixError(f"--template goes with --format markdown or html, not {format}. Drop one of them.")
        matrix = self.matrix(transforms, scripts=bool(path))
        if format == "json":
            from opmatrix.analysis.document import report_document

            return json_text(report_document(matrix))
        if format == "html":
            from opmatrix.views.html import PageData, page_data, render_html

            page = self._workspace.cached_from(
                matrix, PageData, lambda: page_data(matrix, self._whole_matrix(matrix), self.lookup)
            )
            return render_html(matrix, page, path)
        from opmatrix.views.report import report_csv, report_markdown

        return report_csv(matrix) if format == "csv" else report_markdown(matrix, path)

    def explanation(self, text: str, transforms: Transforms = ()) -> Answer:
        """All the evidence for any operator, kernel or message, under this set's options."""
        from opmatrix.analysis.explanation import build_explanation
        from opmatrix.analysis.history import load_releases
        from opmatrix.analysis.question import Reader

        workspace, releases = self._workspace, list(load_releases())
        stored = workspace.snapshot.measurements if workspace.snapshot else {}
        question = Reader(self.lookup, self.ranking, stored, releases, workspace.catalog.build.release).read(text)
        matrix = self.with_rows([question.subject] if question.subject else []).matrix(
            question.transforms or transforms
        )
        return build_explanation(question, matrix, workspace.catalog, self.lookup, workspace.declarations, releases)

    # Set operations

    def _combine(self, other: object, how: Callable[[frozenset[str], frozenset[str]], Iterable[str]]) -> OperatorSet:
        if not isinstance(other, OperatorSet):
            return NotImplemented  # type: ignore[no-any-return]
        workspace = _common([side._workspace for side in (self, other) if side] or [self._workspace])
        return self._of(workspace, how(self._rows, other._rows))

    def __or__(self, other: OperatorSet) -> OperatorSet:
        return self._combine(other, frozenset.union)

    def __and__(self, other: OperatorSet) -> OperatorSet:
        return self._combine(other, frozenset.intersection)

    def __sub__(self, other: OperatorSet) -> OperatorSet:
        return self._combine(other, frozenset.difference)

    def __xor__(self, other: OperatorSet) -> OperatorSet:
        return self._combine(other, frozenset.symmetric_difference)

    def __le__(self, other: OperatorSet) -> bool:
        return not self - other if isinstance(other, OperatorSet) else NotImplemented

    def __lt__(self, other: OperatorSet) -> bool:
        return self <= other and len(self) < len(other) if isinstance(other, OperatorSet) else NotImplemented

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, OperatorSet):
            return NotImplemented
        return self._rows == other._rows and (not self._rows or self._workspace.settings == other._workspace.settings)

    def __hash__(self) -> int:
        return hash(self._rows)

    def __contains__(self, operator: object) -> bool:
        """Takes an Operator, or a name in any spelling."""
        if isinstance(operator, Operator):
            return operator.name in self._rows and operator._workspace.settings == self._workspace.settings
        if not (isinstance(operator, str) and self._rows):
            return False
        return operator in self._rows or self._workspace.names.resolve(operator) in self._rows

    def __iter__(self) -> Iterator[Operator]:
        return (Operator._member(row, self) for row in self.names)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"OperatorSet.from_names({self.names!r})"


def explain(subject: str | BaseException, transforms: Transforms = (), **options: Unpack[Options]) -> Explained:
    """Explain an operator, an ATen kernel, a pasted message or a caught exception, as `opmatrix explain` does.

    >>> print(explain("aten::_cdist_forward", "jvp", snapshot="2.13.0"))
    The kernel is aten::_cdist_forward.
    ...
      - cdist raises in forward mode...
    ...
    """
    if isinstance(subject, BaseException):
        import traceback

        subject = "".join(traceback.format_exception(subject))
    return _explained(OperatorSet._of(shared_workspace(settings_from(options)), ()), _checked(subject), transforms)


def _explained(operators: OperatorSet, text: str, transforms: Transforms) -> Explained:
    from opmatrix.views.explanation import Explained

    return Explained.of(operators.explanation(text, transforms))


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f'an operator\'s name is a string such as "cat" or "F.gelu", not a {type(name).__name__}')
    return name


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
    return workspaces[0] if workspaces else shared_workspace(settings_from({}))
