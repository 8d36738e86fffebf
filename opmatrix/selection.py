"""From torch's APIs to a matrix. Every command and the Python API take this way.

1. The catalog lists torch's APIs and its OpInfos. An operator is a row of the matrix. It answers for all the APIs that
   are one function (`torch.abs` and `Tensor.abs`), and its OpInfos are those that have its name or alias. `lookup`
   finds the operator for any spelling.
2. `_select` picks operators: by name, by usage, or as all the public ones.
3. `_decide` makes their matrix. It asks the workspace for the evidence, which is the measurements of the OpInfos'
   samples, PyTorch's declarations about the OpInfos, and the exemptions. Then it puts each operator under each
   transform to the cell rule, which is in `model/rule.py`. The code patterns are decided beside them.

The workspace only fetches and caches inputs. Summaries, reports and explanations are read from the matrix.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from opmatrix.model.causes import Cause
from opmatrix.model.matrix import CHOSEN, Basis, Matrix, Row
from opmatrix.model.names import Names
from opmatrix.model.patterns import code_patterns
from opmatrix.model.ranking import Ranking
from opmatrix.model.rule import CellRule, Evidence
from opmatrix.model.snapshot import columns_for, columns_of, missing_shards
from opmatrix.model.transforms import transform_named, transform_names
from opmatrix.project.measuring import Measured, without_scripts
from opmatrix.project.settings import Settings
from opmatrix.project.usage import MeasuredForm, call_groups
from opmatrix.project.workspace import Workspace
from opmatrix.system.files import readable
from opmatrix.system.text import comma_separated

if TYPE_CHECKING:
    from typing_extensions import Self

Transforms = str | Iterable[str]


class Selection:
    """Some operators, and the options by which their cells are decided. `OperatorSet` is its public form."""

    _workspace: Workspace
    _selectors: Settings | None = None
    """The `top`, `all` or `ops` that select the operators. It is None for a set that was given its operators."""

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """What a command's options select. Nothing is read until it is needed, so a cached matrix needs no catalog."""
        made = cls.__new__(cls)
        made._workspace, made._selectors = Workspace(settings), settings
        return made

    @classmethod
    def _selected(cls, workspace: Workspace, selectors: Settings) -> Self:
        made = cls._of(workspace, ())
        made._selectors, made._selection = selectors, made._select(selectors)
        return made

    @classmethod
    def _of(cls, workspace: Workspace, rows: Iterable[str], title: str = CHOSEN) -> Self:
        made = cls.__new__(cls)
        made._workspace, made._selection = workspace, (frozenset(rows), title)
        return made

    # Selecting

    @property
    def lookup(self) -> Names:
        """Every operator of this torch, by any spelling of its APIs, with its OpInfos."""
        return self._workspace.names

    @property
    def ranking(self) -> Ranking:
        """How much each operator is used."""
        return self._workspace.ranking

    @cached_property
    def _selection(self) -> tuple[frozenset[str], str]:
        return self._select(self._selectors or Settings())

    @property
    def _rows(self) -> frozenset[str]:
        return self._selection[0]

    def _select(self, selectors: Settings) -> tuple[frozenset[str], str]:
        """The rows that `top`, `all` or `ops` stands for, or else the default ones, and a few words that name them."""
        workspace = self._workspace
        if selectors.narrowed_to:
            return selectors.select(self.lookup, self.ranking), selectors.narrowed_to
        # The funnel leads from all overridable APIs to the public, out-of-place ones. A library's OpInfos join them.
        rows = {api.operator for api in workspace.funnel.cared_about}
        rows |= {info.name for info in workspace.catalog.opinfos if info.origin in workspace.probe_settings.opinfos}
        title = f"all that are public by {workspace.funnel.public_by}"
        if selectors.all:
            return frozenset(rows), title
        # A snapshot of a few operators selects those. But what a missing shard held is to show as Unknown.
        snapshot = workspace.snapshot
        measured = snapshot.measurements if snapshot and not missing_shards(snapshot) else {}
        if measured and self.evidence != "declared" and any(map(self.lookup.opinfos, rows.difference(measured))):
            rows, title = set(measured), "those in the snapshot"
        # What the user's own programs call is always selected, in-place operators included.
        return frozenset(rows.union(self.ranking.counts if workspace.settings.has_own_usage else ())), title

    @property
    def names(self) -> list[str]:
        """The operators' names, most used first."""
        return self.ranking.most_used_first(self._rows) if self._rows else []

    @property
    def usage_share(self) -> float:
        """The set's share of all usage in the ranking, from 0 to 1."""
        return self.ranking.share(self.names) if self._rows else 0.0

    def with_rows(self, rows: Iterable[str]) -> Self:
        """Another set with the same options."""
        return self._of(self._workspace, rows)

    # Deciding

    @property
    def evidence(self) -> Evidence:
        """Whether measurements, declarations or both decide the cells."""
        return self._workspace.evidence

    def matrix(self, transforms: Transforms = (), *, scripts: bool = True) -> Matrix:
        """Every operator's cell under each transform. What is neither shipped nor cached is probed.

        Reproduction scripts are most of a matrix's size, so a caller that shows none can leave them out.
        """
        workspace, selectors = self._workspace, self._selectors
        named = _named_transforms(transforms) or workspace.named_transforms

        def decide() -> Matrix:
            return self._decide(named or workspace.transforms, scripts=scripts)

        if selectors is None:
            return decide()
        by_docs = workspace.reads_checkout and not selectors.narrowed_to
        public = sorted(workspace.checkout.documented or ()) if by_docs else None
        question = (selectors.top, selectors.all, selectors.ops, public, named, scripts)
        return workspace.cached("matrix", question, Matrix, decide)

    def _decide(self, transforms: Sequence[str], known: Measured | None = None, *, scripts: bool = True) -> Matrix:
        """Fetch the evidence, and apply the cell rule. With `known` measurements, nothing is probed."""
        workspace, rows = self._workspace, self.names
        self._rule(Measured())  # This reads the exemptions and the test files, so a bad one shows before a long probe.
        patterns = list(code_patterns()) if known or (self._selectors and self._selectors.with_patterns) else []
        # Where measurements are stored, the patterns alone are no reason to start a probe.
        measured = known or workspace.measured(rows if workspace.stored else rows + patterns, transforms)
        replay = workspace.prober.run if workspace.may_probe and known is None else None
        forms = workspace.measured_forms(rows, transforms, measured, replay)
        rule = self._rule(measured if scripts else without_scripts(measured, rows + patterns))
        skip_lists, settings = workspace.skip_lists_in_evidence, workspace.probe_settings
        basis = Basis(
            workspace.catalog.build,
            settings.device,
            settings.dtype,
            self.evidence,
            selection=self._selection[1],
            ranking=self.ranking.title,
            measured=measured.origin,
            test_files=skip_lists.files if skip_lists else (),
            settings=settings,
            opmatrix=measured.opmatrix,
            shipped=measured.shipped,
            snapshots=tuple(map(readable, workspace.settings.snapshot)),
        )
        decided = tuple(_decide_row(row, transforms, rule, self.ranking, (forms or {}).get(row, ())) for row in rows)
        beside = tuple(_decide_row(row, transforms, rule, self.ranking) for row in patterns if row in rule.measurements)
        return Matrix(basis, tuple(transforms), decided, self.usage_share, by_call=forms is not None, patterns=beside)

    def _rule(self, measured: Measured) -> CellRule:
        declarations, exemptions = self._workspace.declarations, self._workspace.exempt_cells
        return CellRule(
            self.lookup, self.evidence, declarations, measured.measurements, exemptions, measured.polyfilled
        )

    def _whole_matrix(self, matrix: Matrix) -> Matrix:
        """Every operator, in the columns of `matrix` and all others that are measured already."""
        shown = matrix.rows if self._workspace.stored else matrix.rows + matrix.patterns
        measured = self._workspace.measured([row.name for row in shown], matrix.transforms)
        others = [name for name in columns_of(measured.measurements) if name not in columns_for(matrix.transforms)]
        everything = self._of(self._workspace, self.lookup.rows, "every operator")
        return everything._decide([*matrix.transforms, *others], measured)


def _decide_row(
    name: str, transforms: Sequence[str], rule: CellRule, ranking: Ranking, forms: Sequence[MeasuredForm] = ()
) -> Row:
    """One operator's cells. `forms` are the ways in which a trace saw it called."""
    from opmatrix.model.advice import right_columns

    if name in code_patterns() and rule.evidence == "both":
        rule = replace(rule, evidence="measured")  # PyTorch declares nothing about a pattern.
    selected = columns_for(transforms)
    row = Row(
        name,
        ranking.count(name),
        ranking.weight(name),
        rule.names.has_opinfo(name),
        cells={transform: rule.cell(name, transform_named(transform)) for transform in transforms},
        other_cells={
            column: rule.cell(name, transform_named(column))
            for column, run in rule.measurements.get(name, {}).items()
            if column not in selected
            and (run.issues or (run.failure and run.failure.cause in (Cause.WRONG_RESULT, Cause.CRASH)))
        },
        right_columns=right_columns(rule.measurements.get(name, {})),
        variants=rule.names.variants(name),
        alias_of=next((opinfo.name for opinfo in rule.names.opinfos(name) if name in opinfo.aliases), ""),
    )
    return replace(row, groups=call_groups(row, rule, forms)) if forms and row.weight else row


def _named_transforms(transforms: Transforms) -> tuple[str, ...]:
    words = comma_separated([transforms]) if isinstance(transforms, str) else list(transforms)
    return transform_names(words) if words else ()
