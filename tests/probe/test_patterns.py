"""The code patterns on the installed torch."""

import subprocess

import pytest

from opmatrix.cli.main import group
from opmatrix.model.causes import Cause
from opmatrix.model.patterns import code_patterns
from opmatrix.model.rule import measured_verdict
from opmatrix.model.snapshot import load_snapshot
from opmatrix.model.verdict import Support

COLUMNS = ("vmap", "fast_vmap", "vmapvjp", "jvp")


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    path = tmp_path_factory.mktemp("patterns") / "s.json"
    options = ["--top", "1", "--transforms", ",".join(COLUMNS), "--polyfill", "--jobs", "1"]
    group.main(["probe", *options, "-o", str(path)], standalone_mode=False)
    return load_snapshot(str(path))


def test_every_cell_is_decided_and_every_no_has_a_script(probed):
    assert (probed.patterns.keys(), len(probed.measurements)) == (code_patterns().keys(), 1)
    for name, cells in probed.patterns.items():
        for column, cell in cells.items():
            assert measured_verdict(cell).support is not Support.UNKNOWN, (name, column)
            assert cell.failure is None or "import torch" in cell.failure.repro, (name, column)
            assert cell.failure is None or "opmatrix" not in cell.failure.repro, (name, column)


def test_the_polyfill_serves_them_all(probed):
    for name, cells in probed.patterns.items():
        for column in ("vmap", "vmapvjp", "jvp"):
            assert measured_verdict((cells | probed.polyfilled.get(name, {}))[column]).support, (name, column)


@pytest.mark.parametrize(("name", "loops"), [("if tensor", False), ("x[mask]", False), (".item()", True)])
def test_a_value_that_differs_in_every_sample_takes_a_loop(probed, name, loops):
    plain, cells = probed.patterns[name], probed.polyfilled[name]
    assert [measured_verdict(plain[column]).partial for column in ("vmap", "vmapvjp")] == [False, False]
    assert [measured_verdict(cells[column]).in_a_loop for column in ("vmap", "vmapvjp")] == [loops, loops]
    assert measured_verdict(cells["fast_vmap"]).cause is (Cause.FALLBACK if loops else Cause.PASSED)


@pytest.mark.torch_release("2.13.0")
@pytest.mark.parametrize(
    ("name", "column", "error"), [("if tensor", "vmap", "control flow"), ("custom_op", "jvp", "AssertionError")]
)
def test_a_script_shows_the_failure_by_itself(probed, warm_python, tmp_path, name, column, error):
    (tmp_path / "script.py").write_text(probed.patterns[name][column].failure.repro, encoding="utf-8")
    done = subprocess.run([warm_python, tmp_path / "script.py"], capture_output=True, encoding="utf-8", check=False)
    assert error in done.stderr
