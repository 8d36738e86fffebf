"""Fetches the inputs of a run: the catalog, measurements, exemptions, rankings and test files.

It selects nothing and decides nothing. `Selection` does both, and the import contract keeps commands from here.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from types import GenericAlias
from typing import Any, TypeVar

from msgspec.structs import replace

from opmatrix.catalog.fingerprint import torch_fingerprint
from opmatrix.catalog.load import Installation, load_installation
from opmatrix.model.declared import DeclaredRule
from opmatrix.model.exemptions import Exemption, Exemptions, load_exemptions
from opmatrix.model.matrix import Matrix
from opmatrix.model.names import Funnel, Names, build_funnel
from opmatrix.model.patterns import code_patterns
from opmatrix.model.ranking import Ranking, default_ranking, github_ranking
from opmatrix.model.records import Catalog, Measurements, ProbeSettings, SkipLists
from opmatrix.model.rule import Evidence
from opmatrix.model.snapshot import (
    Snapshot,
    columns_for,
    columns_of,
    load_snapshot,
    merge_snapshots,
    missing_shards,
    new_snapshot,
)
from opmatrix.model.transforms import DEFAULT_TRANSFORMS, TESTED_TRANSFORMS, transform_names
from opmatrix.model.verdict import Verdict
from opmatrix.project.checkout import Checkout, checkout_files
from opmatrix.project.measuring import Measured, Prober, from_snapshot, probe_settings, shipped_for
from opmatrix.project.settings import Settings
from opmatrix.project.usage import MeasuredForm, Replay, UsedForms, chosen_ranking, measured_forms, used_forms
from opmatrix.system.cache import Cache, default_directory, source_stamps
from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.system.files import readable
from opmatrix.system.package import PACKAGE, bundled

T = TypeVar("T")
_DECIDING_FOLDERS = (
    *("model", "project", "probe", "engine", "polyfills", "catalog", "internals", "skiplists", "rankings", "tracer"),
    *("system", "data"),
)


class Workspace:
    """The inputs that one set of options names. Each is read on first use."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.named_transforms = transform_names(settings.transforms) if settings.transforms else ()
        self.evidence = _evidence(settings)
        self.out_of_memory: set[str] = set()
        """The rows and forms whose last run ran out of memory."""
        self.verdicts: dict[tuple[str, str], Verdict] = {}
        """What `Operator.verdict` has answered so far, by row and transform."""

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

    @cached_property
    def installation(self) -> Installation:
        return load_installation(self.cache, self.settings.imports, self.settings.opinfos)

    @cached_property
    def catalog(self) -> Catalog:
        return (self.snapshot or self.installation).catalog

    @cached_property
    def probe_settings(self) -> ProbeSettings:
        return probe_settings(self.settings, self.snapshot, self.evidence)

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
    def built_in_ranking(self) -> Ranking:
        """The default ranking, or with `--usage` the GitHub count, which is one of its sources."""
        from opmatrix.rankings.sources import models_ranking

        if self.settings.usage:
            return self.github_ranking
        return default_ranking(self.github_ranking, models_ranking(self.names), self.exemptions.ignored_in_ranking)

    @cached_property
    def ranking(self) -> Ranking:
        return chosen_ranking(self.settings, self.names, self.built_in_ranking)

    @cached_property
    def forms(self) -> UsedForms | None:
        return used_forms(self.settings, self.names)

    @cached_property
    def reads_checkout(self) -> bool:
        return self.settings.download or bool(checkout_files(self.settings))

    @cached_property
    def checkout(self) -> Checkout:
        return Checkout(self.settings, self.catalog, self.cache, self.probe_settings.device)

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
        return DeclaredRule(self.names, self.skip_lists_in_evidence, self.probe_settings.device)

    @cached_property
    def exempt_cells(self) -> dict[tuple[str, str], Exemption]:
        if self.settings.no_exemptions:
            return {}
        return self.exemptions.cells(self.catalog.build, self.probe_settings.device, self.names.resolve)

    @cached_property
    def stored(self) -> Measured | None:
        """What is known without probing: the snapshot, or the shipped measurements of the installed torch."""
        if self.evidence == "declared":
            return Measured()
        polyfill = self.probe_settings.polyfill
        if self.snapshot:
            return from_snapshot(
                self.snapshot, f"snapshot {', '.join(map(readable, self.settings.snapshot))}", polyfill
            )
        shipped = None if self.settings.no_cache else shipped_for(self.catalog.build, self.probe_settings)
        if shipped is None:
            return None
        build = shipped.catalog.build
        origin = f"shipped with opmatrix (torch {build.version}, {build.platform})"
        return replace(from_snapshot(shipped, origin, polyfill), shipped=True)

    @cached_property
    def transforms(self) -> tuple[str, ...]:
        """The columns that the options name, or else the default ones.

        Those that PyTorch does not test are left out where nothing could decide them: under declared evidence, and if
        the stored measurements were made without them.
        """
        if self.named_transforms or self.stored is None:
            return self.named_transforms or DEFAULT_TRANSFORMS
        known = {*TESTED_TRANSFORMS, *columns_of(self.stored.measurements)}
        return tuple(name for name in DEFAULT_TRANSFORMS if name in known)

    @property
    def may_probe(self) -> bool:
        return not self.settings.snapshot and self.evidence != "declared"

    @cached_property
    def prober(self) -> Prober:
        return Prober(self.settings, self.probe_settings, self.cache, self.installation.key, self.out_of_memory)

    def measured(self, rows: Sequence[str], transforms: Sequence[str]) -> Measured:
        """The measurements of these cells. What is not stored is probed, if the options allow that."""
        if self.stored and not self.may_probe:
            return self.stored
        runnable = [row for row in rows if self.names.opinfos(row) or row in code_patterns()]
        return self.prober.complete(self.stored, runnable, columns_for(transforms))

    def measured_forms(
        self, rows: Sequence[str], transforms: Sequence[str], known: Measured, replay: Replay | None
    ) -> dict[str, list[MeasuredForm]] | None:
        """The traced forms of these rows, with their measurements. It is None unless `--usage` names a trace."""
        if self.forms is None:
            return None
        used = {row: self.forms[row] for row in rows if row in self.forms}
        return measured_forms(used, self.names, columns_for(transforms), known.forms, known.polyfilled, replay)

    def take_snapshot(self, rows: Sequence[str]) -> Snapshot:
        """Probe these rows, and the forms that `--usage` has of them. Under `--polyfill` the plain run is kept too."""
        skip_lists = self.skip_lists  # A bad test file is reported before a long probe.
        plain = replace(self.prober, probe_settings=replace(self.probe_settings, polyfill=False))
        transforms = self.named_transforms or DEFAULT_TRANSFORMS
        cells = {row: columns_for(transforms) for row in rows if self.names.opinfos(row) or row in code_patterns()}
        measurements = plain.run(cells, edges=self.settings.edges)
        patterns = {name: measurements.pop(name) for name in code_patterns() if name in measurements}
        forms: Measurements = {}

        def replay(lacking: Mapping[str, Sequence[str]]) -> Measurements:
            forms.update(plain.run(lacking))
            return forms

        self.measured_forms(rows, transforms, Measured(), replay)
        polyfilled = self.prober.run_with_rules(measurements, forms, patterns) if self.settings.polyfill else None
        snapshot = new_snapshot(self.catalog, plain.probe_settings, measurements, skip_lists=skip_lists)
        return replace(snapshot, polyfilled=polyfilled, forms=forms, patterns=patterns)

    def cached_from(self, matrix: Matrix, kind: type[T], compute: Callable[[], T], also: object = None) -> T:
        """A document that `compute` makes from a matrix. `also` is whatever else decides it."""
        question = (also, [row.name for row in matrix.rows], matrix.transforms, matrix.basis.selection)
        return self.cached(kind.__name__.lower(), question, kind, compute, "analysis", "views")

    def cached(self, topic: str, question: object, kind: type[T], compute: Callable[[], T], *folders: str) -> T:
        """What `compute` makes from these inputs, from the cache if nothing that it depends on has changed.

        `question` tells it from other results of the same topic. `folders` hold the code that makes it, beyond the code
        that decides cells. A result is not used again if a run behind it ran out of memory.
        """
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

        Files that ship with opmatrix count by their size and time. The user's files are read on every run, so that
        their warnings show again.
        """
        settings = self.settings
        files = (*sorted(PACKAGE.glob("*.py")), bundled("exemptions.toml"))
        inputs: list[object] = [source_stamps(*_DECIDING_FOLDERS), *map(_stamp, files)]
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
        if settings.has_own_usage:
            inputs += [self.ranking.title, self.ranking.counts, sorted(self.ranking.weightless)]
        if any(map(os.path.exists, settings.usage)):
            inputs.append(self.forms)
        return inputs


def shared_workspace(settings: Settings) -> Workspace:
    """One workspace for each set of options, so that the objects of the Python API share what they have read."""
    files = [settings.exemptions, *settings.snapshot, *settings.usage, *checkout_files(settings)]
    return _shared(settings, tuple(_stamp(Path(file)) for file in files if file))


@lru_cache(maxsize=8)
def _shared(settings: Settings, stamps: tuple[object, ...]) -> Workspace:
    """`stamps` is only part of the cache's key, so that a notebook gets a new workspace after a file was edited."""
    return Workspace(settings)


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _evidence(settings: Settings) -> Evidence:
    """The kind of evidence that decides, which follows from other options unless `--evidence` names it."""
    if settings.any_device and settings.evidence not in (None, "declared"):
        raise OpmatrixError("--device any goes with declared evidence only. Name a device, or use --evidence declared.")
    if settings.polyfill and (settings.any_device or settings.evidence == "declared"):
        raise OpmatrixError("--polyfill needs measurements, and the evidence here is declared. Drop one of them.")
    declared = (settings.gives_test_files or settings.any_device) and not settings.polyfill
    return settings.evidence or ("declared" if declared else "both")
