"""Write the shipped measurements of the installed torch: `python -m tools.snapshots [more options of probe]`.

Run it in an environment with each shipped release. An interrupted run goes on from the cache.
"""

import sys
from importlib.metadata import version

from opmatrix.cli.main import run
from opmatrix.model.snapshot import shipped_path

ARGUMENTS = ["--ops", "*", "--transforms", "all,hessian", "--edges", "--polyfill", "--usage", "models"]

if __name__ == "__main__":
    release = version("torch").partition("+")[0]
    run(["probe", *ARGUMENTS, "-o", str(shipped_path(release)), *sys.argv[1:]])
