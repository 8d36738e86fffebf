"""Probing the installed torch for all that a snapshot holds."""

import zlib
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from opmatrix.model.records import Measurements
from opmatrix.model.snapshot import Snapshot, columns_for, new_snapshot
from opmatrix.probe.protocol import RULES_REACHED
from opmatrix.project.measuring import Measured, Prober, with_rules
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
    polyfilled = _polyfilled(prober, measurements, forms) if workspace.settings.polyfill else None
    shards = (shard,) if shard else ()
    rest = {"skip_lists": skip_lists, "shards": shards, "polyfilled": polyfilled, "forms": forms}
    return new_snapshot(workspace.catalog, plain.probe_settings, measurements, **rest)


def _polyfilled(prober: Prober, measurements: Measurements, forms: Measurements) -> Measurements:
    """A second probe of everything would double the cost, so a quick pass first finds what the rules reach."""
    reached = with_rules(prober.run({key: [RULES_REACHED] for key in (*measurements, *forms)}))
    found: Measurements = {}
    for plain, edges in ((measurements, prober.settings.edges), (forms, False)):
        # A rule for a wrong result may act only at the edge input that shows it.
        touched = {
            key: list(cells)
            for key, cells in plain.items()
            if key in reached or any(cell.has_wrong_result for cell in cells.values())
        }
        found |= with_rules(prober.run(touched, edges=edges))
    return found
