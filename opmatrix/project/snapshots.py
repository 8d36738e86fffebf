"""Probing the installed torch for all that a snapshot holds."""

import zlib
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from opmatrix.model.records import Measurements
from opmatrix.model.snapshot import Snapshot, columns_for, new_snapshot
from opmatrix.project.measuring import Measured, with_rules
from opmatrix.project.workspace import Workspace


def take_snapshot(workspace: Workspace, rows: Sequence[str], shard: tuple[int, int] | None = None) -> Snapshot:
    """With the forms that `--usage` has of these rows. Under `--polyfill` it holds the plain run too."""
    skip_lists = workspace.skip_lists  # bad input shows before a long probe
    prober, edges = workspace.prober, workspace.settings.edges
    plain = prober._replace(probe_settings=replace(prober.probe_settings, polyfill=False))
    # By name, so that machines agree whatever each has selected or cached.
    rows = [row for row in rows if not shard or zlib.crc32(row.encode()) % shard[1] == shard[0] - 1]
    cells = {row: columns_for(workspace.transforms) for row in rows if workspace.names.opinfos(row)}
    measurements = plain.run(cells, edges=edges)
    forms: Measurements = {}

    def replay(lacking: Mapping[str, Sequence[str]]) -> Measurements:
        forms.update(plain.run(lacking))
        return forms

    workspace.measured_forms(rows, workspace.transforms, Measured({}, {}, ""), replay)
    polyfilled = None
    if workspace.settings.polyfill:
        polyfilled = with_rules(prober.run(cells | {key: list(columns) for key, columns in forms.items()}))
        if edges:  # they cost most of a probe, so only the rows that a rule touches get them again
            polyfilled |= with_rules(prober.run({row: cells[row] for row in polyfilled if row in cells}, edges=True))
    shards = (shard,) if shard else ()
    rest = {"skip_lists": skip_lists, "shards": shards, "polyfilled": polyfilled, "forms": forms}
    return new_snapshot(workspace.catalog, plain.probe_settings, measurements, **rest)
