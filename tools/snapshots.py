"""Write the shipped measurements of the installed torch. Run it in an environment with each shipped release.

An interrupted run goes on from the cache. After a change that touches a few operators, `--ops NAME,...` measures only
those again. Further options, such as `--jobs`, go to `opmatrix probe`.
"""

import argparse
import tempfile
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from opmatrix import OperatorSet
from opmatrix.cli.main import group
from opmatrix.model.snapshot import Snapshot, load_snapshot, merge_snapshots, save_snapshot, shipped_path

MOST_USED = 125
EAGER = ("--transforms", "all", "--usage", "models", "--edges")
BACKEND = "aot_eager"
"""It traces as the default backend does, but generates no kernels, which would take hours."""


def probe(*options: str) -> Snapshot:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "part.json"))
        arguments = ["probe", *options, "--polyfill", "--compile-backend", BACKEND, "-o", path]
        group.main(arguments, prog_name="python -m tools.snapshots", standalone_mode=False)
        return load_snapshot(path)


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.snapshots", description=__doc__.partition("\n")[0])
    parser.add_argument("--ops", default="*", help="measure only these again, and keep the other rows")
    parser.add_argument("--patterns", action="store_true", help="with --ops, measure the code patterns again too")
    chosen, options = parser.parse_known_args()
    path = shipped_path(version("torch").partition("+")[0])
    # The code patterns go with any selection but a list of operators, so the smallest top stands for them.
    selections = [("--ops", chosen.ops), *([("--top", "1")] if chosen.patterns else [])]
    eager = merge_snapshots([(words[0], probe(*words, *EAGER, *options)) for words in selections])
    parts = [("the eager columns", eager)]
    if top := ",".join(name for name in OperatorSet.top(MOST_USED).names if name in eager.measurements):
        parts.append(("the compiled column", probe("--ops", top, "--transforms", "compile(vmap(grad))", *options)))
    if chosen.ops != "*":
        parts.append(("the shipped snapshot", without_rows_of(eager, load_snapshot(str(path)))))
    save_snapshot(merge_snapshots(parts), path)


def without_rows_of(fresh: Snapshot, stored: Snapshot) -> Snapshot:
    outdated = {*fresh.measurements, *fresh.forms, *fresh.patterns}
    kept = {
        field: {row: cells for row, cells in getattr(stored, field).items() if row not in outdated}
        for field in ("measurements", "forms", "patterns", "polyfilled")
    }
    return replace(stored, **kept)


if __name__ == "__main__":
    main()
