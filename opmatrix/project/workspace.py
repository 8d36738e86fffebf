"""One run's view of the world: everything is collected on first use."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from opmatrix.catalog.fingerprint import torch_fingerprint
from opmatrix.catalog.load import Installation, load_installation
from opmatrix.model.declared import DeclaredRule
from opmatrix.model.exemptions import Exemption, Exemptions, load_exemptions
from opmatrix.model.funnel import Funnel, build_funnel
from opmatrix.model.matrix import Basis, Matrix, MeasuredForm, build_matrix
from opmatrix.model.names import Names
from opmatrix.model.ranking import Ranking, github_ranking
from opmatrix.model.records import Catalog, ProbeSettings, SkipLists
from opmatrix.model.rule import CellRule, Evidence
from opmatrix.model.snapshot import Snapshot, columns_for, columns_of, load_snapshot, merge_snapshots, missing_shards
from opmatrix.model.transforms import transform_names
from opmatrix.model.verdict import Verdict
from opmatrix.project.checkout import Checkout, checkout_files
from opmatrix.project.forms import Replay, UsedForms, measured_forms, used_forms
from opmatrix.project.measuring import Measured, Prober, from_snapshot, probe_settings, shipped_for, without_scripts
from opmatrix.project.settings import Settings
from opmatrix.system.cache import Cache, default_directory, own_files
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import readable
from opmatrix.system.resources import bundled

_DECIDING_FOLDERS = (
    *("model", "project", "probe", "engine", "polyfills", "catalog", "internals", "skiplists", "rankings", "tracer"),
    *("system", "data"),
)


class Selection(NamedTuple):
    rows: list[str]
    title: str


class Workspace:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.transforms = transform_names(settings.transforms)
        self.evidence = _evidence(settings)
        self.verdicts: dict[tuple[str, str], Verdict] = {}
        """By row and transform, what the API has asked for so far."""

    @cached_property
    def cache(self) -> Cache:
        return Cache(None if self.settings.no_cache else self.settings.cache_dir or default_directory())

    @cached_property
    def snapshot(self) -> Snapshot | None:
        """What `--snapshot` names. With one, the installed torch is never looked at."""
        if not self.settings.snapshot:
            return None
        snapshot = merge_snapshots([(source, load_snapshot(source)) for source in self.settings.snapshot])
        if missing := missing_shards(snapshot):
            warn(f"the snapshot lacks shard {', '.join(missing)}, so those operators are not measured.")
        return snapshot

    @property
    def _snapshot_names(self) -> str:
        return ", ".join(map(readable, self.settings.snapshot))

    @cached_property
    def installation(self) -> Installation:
        return load_installation(self.cache, self.settings.imports, self.settings.opinfos)

    @cached_property
    def catalog(self) -> Catalog:
        if self.snapshot:
            return self.snapshot.catalog
        return self.installation.catalog

    @cached_property
    def probe_settings(self) -> ProbeSettings:
        return probe_settings(self.settings, self.snapshot, self.evidence)

    @property
    def device(self) -> str:
        return self.probe_settings.device

    @cached_property
    def exemptions(self) -> Exemptions:
        return load_exemptions(self.settings.exemptions)

    @cached_property
    def github_ranking(self) -> Ranking:
        return github_ranking(self.catalog, self.exemptions.ignored_in_ranking)

    @cached_property
    def names(self) -> Names:
        return Names(self.catalog, also=self.github_ranking.counts)

    @cached_property
    def ranking(self) -> Ranking:
        return chosen_ranking(self.settings, self.names, self.github_ranking)

    @cached_property
    def forms(self) -> UsedForms | None:
        return used_forms(self.settings, self.names)

    @cached_property
    def checkout(self) -> Checkout:
        return Checkout(self.settings, self.catalog, self.cache, self.device)

    @cached_property
    def skip_lists(self) -> SkipLists | None:
        if self.snapshot and not self.settings.gives_test_files:
            return self.snapshot.skip_lists
        return self.checkout.skip_lists

    @property
    def skip_lists_in_evidence(self) -> SkipLists | None:
        return None if self.evidence == "measured" else self.skip_lists

    @cached_property
    def funnel(self) -> Funnel:
        documented = None if self.snapshot and not self.settings.gives_test_files else self.checkout.documented
        return build_funnel(self.catalog, documented, self.exemptions.ignored_in_funnel)

    @cached_property
    def declarations(self) -> DeclaredRule:
        return DeclaredRule(self.names, self.skip_lists_in_evidence, self.device)

    @cached_property
    def exempt_cells(self) -> dict[tuple[str, str], Exemption]:
        if self.settings.no_exemptions:
            return {}
        return self.exemptions.cells(self.catalog.build, self.device, self.names.resolve)

    @cached_property
    def at_hand(self) -> Measured | None:
        """What is known without probing: the snapshot, or the shipped measurements of the installed torch."""
        if self.evidence == "declared":
            return Measured({}, {}, "")
        polyfill = self.probe_settings.polyfill
        if self.snapshot:
            return from_snapshot(self.snapshot, f"snapshot {self._snapshot_names}", polyfill)
        shipped = None if self.settings.no_cache else shipped_for(self.catalog.build, self.probe_settings)
        if shipped is None:
            return None
        build = shipped.catalog.build
        return from_snapshot(shipped, f"shipped with opmatrix (torch {build.version}, {build.platform})", polyfill)

    @property
    def may_probe(self) -> bool:
        return not self.settings.snapshot and self.evidence != "declared"

    @cached_property
    def prober(self) -> Prober:
        return Prober(self.settings, self.probe_settings, self.cache, self.installation.key)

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

    def selected_matrix(
        self, selectors: Settings, transforms: Sequence[str] | None = None, *, scripts: bool = True
    ) -> Matrix:
        """Cached. Scripts are most of its size, so a view that shows none starts sooner without them."""
        names = transforms or self.transforms

        def decide() -> Matrix:
            return self._decide(self.select(selectors), names, scripts=scripts)

        return self._cached((selectors.top, selectors.all, selectors.ops, names, scripts), decide)

    def whole_matrix(self, matrix: Matrix) -> Matrix:
        """`matrix`, with every other row and column that is at hand. It probes nothing that `matrix` did not."""
        names = [row.name for row in matrix.rows]

        def decide() -> Matrix:
            measured = self.measured(names, matrix.transforms)
            rows = sorted(self.names.rows)
            shown = columns_for(matrix.transforms)
            columns = [*matrix.transforms, *(name for name in columns_of(measured.measurements) if name not in shown)]
            return self._decide(Selection(rows, "every operator"), columns, measured)

        return self._cached(("whole", names, matrix.transforms), decide)

    def _cached(self, question: object, decide: Callable[[], Matrix]) -> Matrix:
        options = replace(self.settings, top=None, all=False, ops=(), transforms=(), jobs=None, cache_dir=None)
        key = (question, ascii(options), None if options.snapshot else ascii(sys.prefix))
        return self.cache.get("matrix", key, Matrix, decide, self._inputs() if self.cache.directory else None)

    def _inputs(self) -> list[object]:
        """All that decides a matrix, besides the options.

        What ships with opmatrix is only stamped. What the user gave is read on every run, so its warnings show too.
        """
        settings = self.settings
        inputs: list[object] = [own_files(*_DECIDING_FOLDERS), bundled("exemptions.toml").read_bytes()]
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
        if settings.download or checkout_files(settings):
            inputs += [self.skip_lists, None if settings.narrowed_to else sorted(self.checkout.documented or ())]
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


def chosen_ranking(settings: Settings, names: Names, default: Ranking) -> Ranking:
    if not settings.usage and settings.weight == "calls":
        return default
    from opmatrix.rankings.sources import load_ranking

    return load_ranking(settings.usage, settings.weight, names, default)


def _evidence(settings: Settings) -> Evidence:
    if settings.any_device and settings.evidence not in (None, "declared"):
        raise OpmatrixError("--device any goes with declared evidence only. Name a device, or use --evidence declared.")
    if settings.polyfill and (settings.any_device or settings.evidence == "declared"):
        raise OpmatrixError("--polyfill needs measurements, and the evidence here is declared. Drop one of them.")
    declared = (settings.gives_test_files or settings.any_device) and not settings.polyfill
    return settings.evidence or ("declared" if declared else "both")
