"""Write the shipped measurements of the installed torch. Run it in an environment with each shipped release.

An interrupted run goes on from the cache. Further options go to `opmatrix probe`.
"""

import sys
from importlib.metadata import version

from opmatrix.cli.main import group
from opmatrix.model.snapshot import shipped_path


def main() -> None:
    path = shipped_path(version("torch").partition("+")[0])
    everything = ["--ops", "*", "--transforms", "all,hessian", "--usage", "models", "--edges", "--polyfill"]
    group.main(["probe", *everything, "-o", str(path), *sys.argv[1:]], prog_name="python -m tools.snapshots")


if __name__ == "__main__":
    main()
