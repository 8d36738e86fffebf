"""Build the sdist, and the wheel from it. Install the wheel in a new environment, and use it from another folder.

The new environment borrows this one's dependencies, which saves installing torch again.
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

SNAPSHOT_LIMIT = 1_000_000


def output_of(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    output_of(sys.executable, "-m", "build", "--outdir", folder)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        sizes = {each.filename: each.file_size for each in archive.infolist() if "/snapshots/" in each.filename}
    assert len(sizes) >= 4, sizes
    assert max(sizes.values()) <= SNAPSHOT_LIMIT, sizes

    venv.create(folder / "env", with_pip=True)
    python, script = folder / "env/bin/python", folder / "env/bin/opmatrix"
    output_of(python, "-m", "pip", "install", "--quiet", "--no-deps", wheel)
    (site,) = (folder / "env").glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"), encoding="utf-8")
    assert output_of(python, "-c", "import opmatrix; print(opmatrix.__file__)", cwd=folder).startswith(str(site))

    top = ("--top", "125", "--cache-dir", "cache")
    assert "vmap(jvp) (vmapjvp)" in output_of(python, "-m", "opmatrix", "summary", *top, cwd=folder)
    assert "`F.conv2d`" in output_of(script, "report", *top, cwd=folder)
    assert "</html>" in output_of(script, "report", *top, "--format", "html", cwd=folder)
    assert len(json.loads(output_of(script, "report", *top, "--format", "json", cwd=folder))["operators"]) == 125
    assert "triangular_solve" in output_of(script, "diff", "2.13.0", "2.16.0", cwd=folder)
    program = (
        "import opmatrix, torch\nwith opmatrix.polyfill(): print(torch.func.jacfwd(torch.pdist)(torch.eye(3)).shape)"
    )
    assert "[3, 3, 3]" in output_of(python, "-c", program, cwd=folder)
print(f"The wheel works: {wheel.name}")
