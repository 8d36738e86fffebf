"""What a run reads: the catalog, measurements, exemptions, rankings and test files. Each is read on first use."""

from functools import cached_property

from opmatrix.catalog.load import Installation, load_installation
from opmatrix.model.declared import DeclaredRule
from opmatrix.model.exemptions import Exemption, Exemptions, load_exemptions
from opmatrix.model.names import Funnel, Names, build_funnel
from opmatrix.model.ranking import Ranking, github_ranking
from opmatrix.model.records import Catalog, ProbeSettings, SkipLists
from opmatrix.model.rule import Evidence
from opmatrix.model.snapshot import Snapshot, load_snapshot, merge_snapshots, missing_shards
from opmatrix.model.transforms import transform_names
from opmatrix.project.checkout import Checkout, checkout_files
from opmatrix.project.forms import UsedForms, used_forms
from opmatrix.project.measuring import Measured, Prober, from_snapshot, probe_settings, shipped_for
from opmatrix.project.settings import Settings
from opmatrix.system.cache import Cache, default_directory
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import readable


class Inputs:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.transforms = transform_names(settings.transforms)
        self.evidence = _evidence(settings)
        self.out_of_memory: set[str] = set()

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
    def reads_checkout(self) -> bool:
        return self.settings.download or bool(checkout_files(self.settings))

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
        return Prober(self.settings, self.probe_settings, self.cache, self.installation.key, self.out_of_memory)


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
