"""Probing the installed torch for all that a snapshot holds."""

import zlib
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from opmatrix.model.records import Measurements
from opmatrix.model.snapshot import Snapshot, columns_for, new_snapshot
from opmatrix.project.measuring import Prober, with_rules
from opmatrix.project.workspace import Workspace


def take_snapshot(workspace: Workspace, rows: Sequence[str], shard: tuple[int, int] | None = None) -> Snapshot:
    """Under `--polyfill` it holds the plain run too."""
    skip_lists = workspace.skip_lists  # bad input shows before a long probe
    columns, prober = columns_for(workspace.transforms), workspace.prober
    # By name, so that machines agree whatever each has selected or cached.
    cells = {row: columns for row in rows if not shard or zlib.crc32(row.encode()) % shard[1] == shard[0] - 1}
    plain = prober._replace(probe_settings=replace(prober.probe_settings, polyfill=False))
    return new_snapshot(
        workspace.catalog,
        plain.probe_settings,
        plain.run(cells, edges=workspace.settings.edges),
        skip_lists=skip_lists,
        shards=(shard,) if shard else (),
        polyfilled=_polyfilled(prober, cells) if workspace.settings.polyfill else None,
    )


def _polyfilled(prober: Prober, cells: Mapping[str, Sequence[str]]) -> Measurements:
    """Edge inputs cost most of a probe, so only the rows that a rule touches get them again."""
    touched = with_rules(prober.run(cells))
    if prober.settings.edges:
        return with_rules(prober.run({row: cells[row] for row in touched}, edges=True))
    return touched
