"""What the commands for PyTorch's maintainers ask of a set of operators. None of it is public API.

Each method imports its analysis when it is called, so that no command pays for the start-up of another.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from opmatrix.model.matrix import Matrix
from opmatrix.model.names import Names
from opmatrix.model.patterns import code_patterns
from opmatrix.model.records import device_type
from opmatrix.model.snapshot import Snapshot
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.project.usage import chosen_ranking
from opmatrix.project.workspace import Workspace
from opmatrix.system.errors import OpmatrixError

if TYPE_CHECKING:
    from opmatrix.analysis.apis import ApisDocument
    from opmatrix.analysis.audit import Audit
    from opmatrix.analysis.diff import Compared, Diff
    from opmatrix.analysis.document import ForwardAd
    from opmatrix.skiplists.patch import SkipListPatch
    from opmatrix.views.gaps import WordedGaps


class MaintainerSet(OperatorSet):
    """A set that can also be probed, audited, searched for gaps, and compared with another."""

    def apis(self, listed: str | None, per_test: bool) -> ApisDocument:
        """The funnel from APIs to OpInfos, with one of its lists or with the counts for each of PyTorch's tests."""
        from opmatrix.analysis import apis

        workspace, narrowed_to = self._workspace, self._workspace.settings.narrowed_to
        funnel = apis.narrow(workspace.funnel, self._rows) if narrowed_to else workspace.funnel
        document = apis.funnel_document(funnel, workspace.catalog.build, narrowed_to or "all operators")
        if per_test:
            return apis.with_counts(document, funnel, self.with_rows(api.operator for api in funnel.tested).matrix())
        if listed in ("need-opinfo", "ranking"):
            # The funnel covers the whole catalog, however few operators a snapshot has measured.
            rows: Iterable[str] = self._rows if narrowed_to else self._rows | self._select(Settings(all=True))[0]
            if listed == "need-opinfo":
                rows = apis.needing_opinfo(rows, self.lookup, workspace.exemptions.need_no_opinfo)
            return replace(document, list=listed, names=apis.list_by_count(rows, self.ranking))
        return (
            replace(document, list=listed, names=apis.list_stage(funnel, listed, self.ranking)) if listed else document
        )

    def forward_ad(self) -> ForwardAd:
        """How many of the OpInfo-tested operators claim forward mode, and how many of those have it."""
        from opmatrix.analysis.apis import forward_ad_figures, narrow

        tested = narrow(self._workspace.funnel, self._rows).tested
        return forward_ad_figures(tested, self.lookup, self.matrix("jvp", scripts=False))

    def gaps(self, *, include_fixed: bool = False) -> tuple[WordedGaps, Matrix]:
        """What to implement next, and the matrix that it was read from."""
        from opmatrix.analysis.gaps import find_gaps
        from opmatrix.views.gaps import WordedGaps, worded

        workspace, matrix = self._workspace, self.matrix(scripts=False)
        need_no_opinfo = sorted(workspace.exemptions.need_no_opinfo)

        def find() -> WordedGaps:
            composite = workspace.catalog.composite_kernels
            gaps, faults = find_gaps(matrix, self.lookup, need_no_opinfo, composite, include_fixed=include_fixed)
            return worded(gaps, faults, matrix)

        return workspace.cached_from(matrix, WordedGaps, find, (need_no_opinfo, include_fixed)), matrix

    def audit(self) -> tuple[Audit, Matrix]:
        """Where declarations, exemptions and runs disagree, and the matrix that it was read from."""
        from opmatrix.analysis.audit import audit, rows_to_retest

        workspace, settings, audited = self._workspace, self._workspace.settings, self
        if not (settings.narrowed_to or settings.all):
            entries = workspace.skip_lists.entries if workspace.skip_lists else ()
            rows = {entry.operator for entry in entries if entry.operator and self.lookup.opinfos(entry.operator)}
            rows.update(self._rows, (row for row, _ in workspace.exempt_cells))
            audited = self._of(workspace, rows, "all, and those that entries or exemptions name")
        matrix = audited.matrix()
        # Only a probe with edge inputs tries what PyTorch's tests demand beyond a right result.
        retest = rows_to_retest(matrix, self.lookup)
        is_stored = settings.snapshot or (workspace.stored and workspace.stored.shipped)
        strict = Workspace(replace(settings, edges=True)) if retest and not is_stored else workspace
        related = self._of(strict, retest).matrix()
        return audit(matrix, related, workspace.declarations, self.lookup, workspace.skip_lists_in_evidence), matrix

    def patch(self, audit: Audit, matrix: Matrix) -> SkipListPatch:
        """A diff for the test files, which mends the stale and the missing entries of an audit."""
        from opmatrix.analysis.audit import missing_entries, stale_entries

        workspace = self._workspace
        if not workspace.reads_checkout:
            raise OpmatrixError(
                "--patch needs the test files. Give --pytorch-root DIR, --skip-list FILE or --download."
            )
        if audit.evidence != "both":
            raise OpmatrixError("--patch compares entries with runs, which takes --evidence both, on one device.")
        stale = stale_entries(audit, workspace.declarations)
        missing = missing_entries(audit, matrix, workspace.declarations, self.lookup)
        return workspace.checkout.patch(device_type(audit.device), stale, missing)

    def probe(self, shard: tuple[int, int] | None = None) -> Snapshot:
        """Run the transforms on the installed torch. `shard` picks the Kth of N parts of the set."""
        if not any(map(self.lookup.opinfos, self._rows)):
            raise OpmatrixError("no selected operator has an OpInfo, so there are no samples. Add some with --opinfos.")
        # An operator's shard follows from its name, so that machines agree whatever each has selected or cached.
        rows = [*self.names, *(code_patterns() if self._workspace.settings.with_patterns else ())]
        rows = [row for row in rows if not shard or zlib.crc32(row.encode()) % shard[1] == shard[0] - 1]
        return replace(self._workspace.take_snapshot(rows), shards=(shard,) if shard else ())

    @classmethod
    def side_of(cls, source: str, snapshot: Snapshot, settings: Settings) -> Compared:
        """The set that a snapshot has measured, as one side of a diff. `source` is the name that it was loaded by."""
        from opmatrix.analysis.diff import measured_side

        workspace = Workspace(replace(settings, snapshot=(source,)))
        workspace.snapshot = snapshot
        rule = cls._of(workspace, snapshot.measurements)._rule(workspace.measured((), ()))
        return measured_side(source, snapshot, rule, settings.polyfill, workspace.built_in_ranking)


def diff_of(before: str, after: str, settings: Settings) -> tuple[Diff, list[str]]:
    """Compare the sets of two snapshots, and return the diff and the operators that both have.

    A saved report stands in for the set that wrote it. The installed torch plays no part.
    """
    from opmatrix.analysis import diff

    loaded = [diff.load_side(source) for source in (before, after)]
    # A snapshot is judged by the same kind of evidence as the report beside it.
    evidence = settings.evidence or next(
        (stored.side.evidence for stored in loaded if not isinstance(stored, Snapshot)), None
    )
    options = replace(settings, evidence=evidence)
    old, new = (
        MaintainerSet.side_of(source, stored, options) if isinstance(stored, Snapshot) else stored
        for source, stored in zip((before, after), loaded, strict=True)
    )
    names = Names(new.catalog if new.catalog.apis else old.catalog, also=old.rows | new.rows)
    ranking = chosen_ranking(settings, names, diff.joint_ranking(old, new))
    rows = settings.select(names, ranking) if settings.narrowed_to else diff.default_rows(old, new)
    patterns = new.patterns if settings.with_patterns else ()
    return diff.compare(old, new, {*rows, *patterns}, settings.transforms, ranking)
