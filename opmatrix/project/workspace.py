"""One run's view of the world: everything is collected on first use."""

from collections.abc import Sequence
from functools import cached_property

from opmatrix.catalog.load import Installation, load_installation
from opmatrix.model.declared import DeclaredRule
from opmatrix.model.exemptions import Exemption, Exemptions, load_exemptions
from opmatrix.model.funnel import Funnel, build_funnel
from opmatrix.model.matrix import Basis, Matrix, build_matrix
from opmatrix.model.names import Names
from opmatrix.model.ranking import Ranking, github_ranking
from opmatrix.model.records import Catalog, ProbeSettings, SkipLists
from opmatrix.model.rule import CellRule, Evidence
from opmatrix.model.snapshot import Snapshot, load_snapshot, merge_snapshots, missing_shards
from opmatrix.model.transforms import transform_names
from opmatrix.project.checkout import Checkout
from opmatrix.project.measuring import Measured, measure, probe_settings
from opmatrix.project.settings import Settings
from opmatrix.system.cache import Cache, default_directory, own_files
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import readable


class Workspace:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.transforms = transform_names(settings.transforms)
        self.evidence = _evidence(settings)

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

    def selection(self) -> list[str]:
        settings = self.settings
        if settings.ops:
            return self.names.select(settings.ops)
        if settings.top is not None:
            if not self.ranking.counts:
                raise OpmatrixError("--top needs a ranking, and this one is empty. Give one with --usage.")
            return self.ranking.top(settings.top)
        rows = [api.operator for api in self.funnel.cared_about]
        rows += [opinfo.name for opinfo in self.catalog.opinfos if opinfo.origin in self.probe_settings.opinfos]
        # What a user's programs call belongs to the default selection, in-place operators included.
        return list(dict.fromkeys(rows + (list(self.ranking.counts) if settings.usage and not settings.all else [])))

    def measured(self, rows: Sequence[str], transforms: Sequence[str]) -> Measured:
        if self.evidence == "declared":
            return Measured({}, "")
        if self.snapshot:
            return Measured(self.snapshot.measurements, f"snapshot {self._snapshot_names}")
        return measure(self, rows, transforms)

    def matrix(self, rows: Sequence[str] | None = None, transforms: Sequence[str] | None = None) -> Matrix:
        """The matrix of the given rows, or else of the selection. It probes what it lacks."""
        transforms = transforms or self.transforms
        if rows is not None:
            return self._decide(rows, transforms, "chosen operators")
        selected = self.selection()
        title = self.settings.narrowed_to or f"all that are public by {self.funnel.public_by}"
        question = (selected, transforms, title, self.evidence, self.probe_settings)
        inputs = (
            (self.snapshot, self._snapshot_names) if self.snapshot else self.installation.key,
            (self.exemptions.entries, list(self.exempt_cells)),
            self.skip_lists,
            (self.ranking.title, self.ranking.counts, sorted(self.ranking.weightless)),
            self.settings.timeout,
            own_files("model", "probe", "engine", "project", "data/snapshots"),
        )
        key = (question, self.catalog.build)
        return self.cache.get("matrix", key, Matrix, lambda: self._decide(selected, transforms, title), inputs)

    def _decide(self, rows: Sequence[str], transforms: Sequence[str], title: str) -> Matrix:
        exempt_cells, declarations = self.exempt_cells, self.declarations  # bad input shows before a long probe
        measured = self.measured(rows, transforms)
        skip_lists = self.skip_lists_in_evidence
        basis = Basis(
            self.catalog.build,
            self.device,
            self.probe_settings.dtype,
            self.evidence,
            title,
            self.ranking.title,
            measured.origin,
            skip_lists.files if skip_lists else (),
        )
        rule = CellRule(self.names, self.evidence, declarations, measured.measurements, exempt_cells)
        return build_matrix(basis, rule, self.ranking, rows, transforms)


def chosen_ranking(settings: Settings, names: Names, default: Ranking) -> Ranking:
    if not settings.usage and settings.weight == "calls":
        return default
    from opmatrix.rankings.sources import load_ranking

    return load_ranking(settings.usage, settings.weight, names, default)


def _evidence(settings: Settings) -> Evidence:
    if settings.any_device and settings.evidence not in (None, "declared"):
        raise OpmatrixError("--device any goes with declared evidence only. Name a device, or use --evidence declared.")
    return settings.evidence or ("declared" if settings.gives_test_files or settings.any_device else "both")
