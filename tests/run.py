"""Make an environment with the reference torch, and run the tests in it.

Usage: python tests/run.py [PYTEST OPTIONS]

OPMATRIX_TEST_TORCH picks another torch release, and OPMATRIX_TEST_VENV another folder than `.venv`.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

REFERENCE_TORCH = "2.13.0"
ROOT = Path(__file__).resolve().parent.parent


def main():
    folder = Path(os.environ.get("OPMATRIX_TEST_VENV", ROOT / ".venv"))
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    torch = f"torch=={os.environ.get('OPMATRIX_TEST_TORCH', REFERENCE_TORCH)}"
    install = [python, "-m", "pip", "install", "--quiet", torch, "--editable", ".[test]"]
    test = [python, "-m", "pytest", "--numprocesses=2", "--dist=loadfile", *sys.argv[1:]]
    return subprocess.call(install, cwd=ROOT) or subprocess.call(test, cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
