"""Write the shipped measurements of the installed torch. Run it in an environment with each shipped release.

An interrupted run goes on from the cache. Further options, such as `--jobs`, go to `opmatrix probe`.
"""

import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from opmatrix import OperatorSet
from opmatrix.cli.main import group
from opmatrix.model.snapshot import Snapshot, load_snapshot, merge_snapshots, save_snapshot, shipped_path

MOST_USED = 125
BACKEND = "aot_eager"
"""It traces as the default backend does, but generates no kernels, which would take hours."""


def probe(*options: str) -> Snapshot:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "part.json"))
        arguments = ["probe", *options, "--polyfill", "--compile-backend", BACKEND, "-o", path, *sys.argv[1:]]
        group.main(arguments, prog_name="python -m tools.snapshots", standalone_mode=False)
        return load_snapshot(path)


def main() -> None:
    eager = probe("--ops", "*", "--transforms", "all", "--usage", "models", "--edges")
    compiled = probe("--ops", ",".join(OperatorSet.top(MOST_USED).names), "--transforms", "compile(vmap(grad))")
    whole = merge_snapshots([("the eager columns", eager), ("the compiled column", compiled)])
    save_snapshot(whole, shipped_path(version("torch").partition("+")[0]))


if __name__ == "__main__":
    main()
