"""From a run's inputs to its selection and its decided matrix."""

import os
import sys
from collections.abc import Callable, Sequence
from types import GenericAlias
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from opmatrix.catalog.fingerprint import torch_fingerprint
from opmatrix.model.matrix import Basis, Matrix, MeasuredForm, build_matrix
from opmatrix.model.rule import CellRule
from opmatrix.model.snapshot import columns_for, columns_of, missing_shards
from opmatrix.model.transforms import DEFAULT_TRANSFORMS
from opmatrix.model.verdict import Verdict
from opmatrix.project.forms import Replay, measured_forms
from opmatrix.project.inputs import Inputs
from opmatrix.project.measuring import Measured, without_scripts
from opmatrix.project.settings import Settings
from opmatrix.system.cache import source_stamps
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.package import bundled

T = TypeVar("T")
_DECIDING_FOLDERS = (
    *("model", "project", "probe", "engine", "polyfills", "catalog", "internals", "skiplists", "rankings", "tracer"),
    *("system", "data"),
)


class Selection(NamedTuple):
    rows: list[str]
    title: str


class Workspace(Inputs):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._verdicts: dict[tuple[str, str], Verdict] = {}

    def select(self, selectors: Settings) -> Selection:
        """The rows that the `top`, `all` or `ops` of `selectors` stands for, or else the default ones."""
        if selectors.ops:
            return Selection(self.names.select(selectors.ops), selectors.narrowed_to)
        if selectors.top is not None:
            if not self.ranking.counts:
                raise OpmatrixError("--top needs a ranking, and this one is empty. Give one with --usage.")
            return Selection(self.ranking.top(selectors.top), selectors.narrowed_to)
        rows = [api.operator for api in self.funnel.cared_about]
        rows += [opinfo.name for opinfo in self.catalog.opinfos if opinfo.origin in self.probe_settings.opinfos]
        title = f"all that are public by {self.funnel.public_by}"
        if not selectors.all:
            if self._snapshot_lacks(rows) and self.snapshot:
                rows, title = list(self.snapshot.measurements), "those in the snapshot"
            # What a user's programs call belongs to the default selection, in-place operators included.
            rows += self.ranking.counts if self.settings.usage else ()
        return Selection(list(dict.fromkeys(rows)), title)

    def _snapshot_lacks(self, rows: Sequence[str]) -> bool:
        """Whether the snapshot is of a few operators. What a missing shard held is to show as Unknown."""
        snapshot = self.snapshot
        if not (snapshot and snapshot.measurements) or self.evidence == "declared" or missing_shards(snapshot):
            return False
        return any(row not in snapshot.measurements and self.names.opinfos(row) for row in rows)

    def selection(self) -> list[str]:
        return self.select(self.settings).rows

    def measured(self, rows: Sequence[str], transforms: Sequence[str]) -> Measured:
        if self.at_hand and not self.may_probe:
            return self.at_hand
        return self.prober.complete(self.at_hand, list(filter(self.names.opinfos, rows)), columns_for(transforms))

    def measured_forms(
        self, rows: Sequence[str], transforms: Sequence[str], known: Measured, replay: Replay | None
    ) -> dict[str, list[MeasuredForm]] | None:
        """None unless `--usage` names a trace."""
        if self.forms is None:
            return None
        used = {row: self.forms[row] for row in rows if row in self.forms}
        return measured_forms(used, self.names, columns_for(transforms), known.forms, known.polyfilled, replay)

    def matrix(self, rows: Sequence[str] | None = None, transforms: Sequence[str] | None = None) -> Matrix:
        """The matrix of the given rows, or else of the selection. It probes what it lacks."""
        if rows is None:
            return self.selected_matrix(self.settings, transforms)
        return self._decide(Selection(list(rows), "chosen operators"), transforms or self.transforms)

    def verdict(self, row: str, transform: str, neighbours: Sequence[str] = ()) -> Verdict:
        """A probe is slow to start, so it also decides what is likely to be asked next: the column, or the row."""
        if (row, transform) not in self._verdicts or row in self.out_of_memory:
            columns = DEFAULT_TRANSFORMS if transform in DEFAULT_TRANSFORMS and not neighbours else [transform]
            for decided in self.matrix(neighbours or [row], columns).rows:
                self._verdicts.update(((decided.name, name), cell.verdict) for name, cell in decided.cells.items())
        return self._verdicts[row, transform]

    def selected_matrix(
        self, selectors: Settings, transforms: Sequence[str] | None = None, *, scripts: bool = True
    ) -> Matrix:
        """Cached. Scripts are most of its size, so a view that shows none starts sooner without them."""
        names = transforms or self.transforms

        def decide() -> Matrix:
            return self._decide(self.select(selectors), names, scripts=scripts)

        public = None if selectors.narrowed_to or not self.reads_checkout else sorted(self.checkout.documented or ())
        return self._cached(
            "matrix", (selectors.top, selectors.all, selectors.ops, public, names, scripts), Matrix, decide
        )

    def whole_matrix(self, matrix: Matrix) -> Matrix:
        """`matrix`, with every other row and column that is at hand. It probes nothing that `matrix` did not."""
        measured = self.measured([row.name for row in matrix.rows], matrix.transforms)
        shown = columns_for(matrix.transforms)
        columns = [*matrix.transforms, *(name for name in columns_of(measured.measurements) if name not in shown)]
        return self._decide(Selection(sorted(self.names.rows), "every operator"), columns, measured)

    def cached_from(self, matrix: Matrix, kind: type[T], compute: Callable[[], T], also: object = None) -> T:
        """Keep a document that is made from `matrix`. `also` is whatever else decides it."""
        question = (also, [row.name for row in matrix.rows], matrix.transforms, matrix.basis.selection)
        return self._cached(kind.__name__.lower(), question, kind, compute, "analysis", "views")

    def _cached(self, topic: str, question: object, kind: type[T], compute: Callable[[], T], *folders: str) -> T:
        """Keep what is made from this workspace's cells. `folders` hold the other code that makes it."""
        options = replace(self.settings, top=None, all=False, ops=(), transforms=(), jobs=None, cache_dir=None)
        key = (question, ascii(options), None if options.snapshot else ascii(sys.prefix))
        inputs = (self._cache_inputs(), source_stamps(*folders)) if self.cache.directory else None
        entry: Any = GenericAlias(tuple, (kind, bool))
        kept: tuple[T, bool] = self.cache.get(
            topic, key, entry, lambda: (compute(), not self.out_of_memory), inputs, is_fresh=lambda pair: pair[1]
        )
        return kept[0]

    def _cache_inputs(self) -> list[object]:
        """All that decides a matrix, besides the options.

        What ships with opmatrix is only stamped. What the user gave is read on every run, so its warnings show too.
        """
        settings = self.settings
        inputs: list[object] = [source_stamps(*_DECIDING_FOLDERS), bundled("exemptions.toml").read_bytes()]
        if not settings.snapshot:
            inputs.append(self.installation.key if settings.imports or settings.opinfos else torch_fingerprint())
        elif any(map(os.path.exists, settings.snapshot)):
            inputs.append(self.snapshot)
        if settings.device:
            inputs.append(self.probe_settings)
        if settings.exemptions:
            exemptions = self.exemptions
            ignored = sorted(exemptions.ignored_in_funnel), sorted(exemptions.ignored_in_ranking)
            inputs += [exemptions.entries, ignored, list(self.exempt_cells)]
        if self.reads_checkout:
            inputs.append(self.skip_lists)
        if settings.usage:
            inputs += [self.ranking.title, self.ranking.counts, sorted(self.ranking.weightless)]
        if any(map(os.path.exists, settings.usage)):
            inputs.append(self.forms)
        return inputs

    def _decide(
        self, selection: Selection, transforms: Sequence[str], measured: Measured | None = None, *, scripts: bool = True
    ) -> Matrix:
        exempt_cells, declarations = self.exempt_cells, self.declarations  # bad input shows before a long probe
        replay = self.prober.run if self.may_probe and measured is None else None
        measured = measured or self.measured(selection.rows, transforms)
        forms = self.measured_forms(selection.rows, transforms, measured, replay)
        if not scripts:
            measured = without_scripts(measured, selection.rows)
        skip_lists = self.skip_lists_in_evidence
        basis = Basis(
            self.catalog.build,
            self.device,
            self.probe_settings.dtype,
            self.evidence,
            selection.title,
            self.ranking.title,
            measured.origin,
            skip_lists.files if skip_lists else (),
            self.probe_settings,
            measured.opmatrix,
        )
        rule = CellRule(
            self.names, self.evidence, declarations, measured.measurements, exempt_cells, measured.polyfilled
        )
        return build_matrix(basis, rule, self.ranking, selection.rows, transforms, forms)
