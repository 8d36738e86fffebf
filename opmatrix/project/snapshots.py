"""Probing the installed torch for all that a snapshot holds."""

import zlib
from collections.abc import Sequence

from msgspec.structs import replace

from opmatrix.model.snapshot import Snapshot, new_snapshot
from opmatrix.model.transforms import transform_named
from opmatrix.project.measuring import probe_here, with_rules
from opmatrix.project.workspace import Workspace


def take_snapshot(workspace: Workspace, rows: Sequence[str], shard: tuple[int, int] | None = None) -> Snapshot:
    """Under `--polyfill` it holds the plain run too."""
    skip_lists = workspace.skip_lists  # bad input shows before a long probe
    columns = list(dict.fromkeys(transform_named(name).column for name in workspace.transforms))
    # By name, so that machines agree whatever each has selected or cached.
    cells = {row: columns for row in rows if not shard or zlib.crc32(row.encode()) % shard[1] == shard[0] - 1}
    wanted, edges = workspace.probe_settings, workspace.settings.edges
    plain = replace(wanted, polyfill=False)
    return new_snapshot(
        workspace.catalog,
        plain,
        probe_here(workspace, cells, plain, edges=edges),
        skip_lists=skip_lists,
        shards=(shard,) if shard else (),
        polyfilled=with_rules(probe_here(workspace, cells, wanted, edges=edges)) if wanted.polyfill else None,
    )
