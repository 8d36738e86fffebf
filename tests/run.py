"""Make an environment with the reference torch, and run the tests in it.

Usage: python tests/run.py [--quick] [PYTEST OPTIONS]

`--quick` runs only the files in tests/quick.txt, which reach every package. OPMATRIX_TEST_TORCH picks another torch
release, and OPMATRIX_TEST_VENV another folder than `.venv`.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

REFERENCE_TORCH = "2.13.0"
ROOT = Path(__file__).resolve().parent.parent


def pytest_arguments(arguments):
    quick = (ROOT / "tests" / "quick.txt").read_text(encoding="utf-8").split() if "--quick" in arguments else []
    return ["--numprocesses=2", "--dist=loadfile", *quick, *(word for word in arguments if word != "--quick")]


def install(folder, python):
    """Returns pip's exit status. pip takes seconds even with nothing to do, so it runs only when its input changes."""
    torch = f"torch=={os.environ.get('OPMATRIX_TEST_TORCH', REFERENCE_TORCH)}"
    wanted = f"{torch}\n{ROOT}\n{(ROOT / 'pyproject.toml').read_text(encoding='utf-8')}"
    installed = folder / "installed-for-tests.txt"
    if installed.exists() and installed.read_text(encoding="utf-8") == wanted:
        return 0
    installed.unlink(missing_ok=True)
    status = subprocess.call([python, "-m", "pip", "install", "--quiet", torch, "--editable", ".[test]"], cwd=ROOT)
    if status == 0:
        installed.write_text(wanted, encoding="utf-8")
    return status


def main():
    folder = Path(os.environ.get("OPMATRIX_TEST_VENV", ROOT / ".venv"))
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    test = [python, "-m", "pytest", *pytest_arguments(sys.argv[1:])]
    return install(folder, python) or subprocess.call(test, cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
