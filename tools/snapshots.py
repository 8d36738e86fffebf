"""Write the shipped measurements of the installed torch. Run it in an environment with each shipped release.

An interrupted run goes on from the cache. Further options go to `opmatrix probe`.
"""

import argparse
import tempfile
from importlib.metadata import version
from pathlib import Path

from opmatrix import OperatorSet
from opmatrix.cli.main import group
from opmatrix.model.snapshot import load_shipped, load_snapshot, merge_snapshots, save_snapshot, shipped_path


def probe(output: Path, *options: str) -> None:
    arguments = ["probe", "--transforms", "all,hessian", "--usage", "models", "-o", str(output), *options]
    group.main(arguments, prog_name="opmatrix", standalone_mode=False)


def rows_with_wrong_results(release: str) -> set[str]:
    return {
        row
        for row, cells in load_shipped(release).measurements.items()
        for cell in cells.values()
        if cell.has_wrong_result
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.snapshots", description=__doc__)
    parser.add_argument(
        "--follow",
        metavar="RELEASE",
        help="In a third of the time: edge inputs only where that release has a wrong result, and no polyfills.",
    )
    options, rest = parser.parse_known_args()
    path = shipped_path(version("torch").partition("+")[0])
    if not options.follow:
        probe(path, "--ops", "*", "--edges", "--polyfill", *rest)
        return
    rows, wrong = set(OperatorSet.from_names("*").names), rows_with_wrong_results(options.follow)
    with tempfile.TemporaryDirectory() as folder:
        parts = [Path(folder, name) for name in ("edges.json", "rest.json")]
        probe(parts[0], "--ops", ",".join(sorted(rows & wrong)), "--edges", *rest)
        probe(parts[1], "--ops", ",".join(sorted(rows - wrong)), *rest)
        save_snapshot(merge_snapshots([(part.name, load_snapshot(str(part))) for part in parts]), path)


if __name__ == "__main__":
    main()
