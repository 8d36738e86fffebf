"""The step that runs the shipped failures' scripts on the other releases."""

import os
import sys
from importlib.metadata import version

import pytest
from msgspec.structs import replace

from opmatrix.model.causes import Scope
from opmatrix.model.snapshot import load_shipped, save_snapshot
from tests.builders import at_edges, failed, issue, snapshot
from tools import cross_check

RELEASES = ("2.9.0", "2.10.0", "2.11.0")


def passing_on(*releases, name="", **fields):
    """A failure whose made-up script lists the releases on which it passes."""
    return failed(repro=f"{name} {' '.join(releases)}", root="ours", **fields)


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """Ships three releases of each row's cell under jvp. Returns the list of the scripts that have run."""
    monkeypatch.setattr("opmatrix.model.snapshot.SHIPPED", tmp_path)
    ran = []

    def run_with(python, release, scripts):
        ran.extend((release, script) for script in scripts[2:])
        return [True, *(None if "hangs" in script else release in script.split() for script in scripts[1:])]

    def write(rows, releases=RELEASES):
        for release in releases:
            states = {name: cells[RELEASES.index(release)] for name, cells in rows.items()}
            cells = {name: {"jvp": cell} if cell else {} for name, cell in states.items()}
            save_snapshot(snapshot(cells, version=release), tmp_path / f"{release}.json.gz")
        return ran

    monkeypatch.setattr(cross_check, "run_with", run_with)
    return write


def check(*releases):
    cross_check.main([f"{release}=python" for release in releases or RELEASES])


def stored(row, release="2.9.0"):
    return load_shipped(release).measurements[row]["jvp"].failures[0]


def test_a_release_fixes_a_fault_only_if_its_script_passes_from_then_on(ship):
    late, relapse = passing_on("2.11.0"), passing_on("2.10.0")
    usual = passing_on("2.11.0", scope=Scope.COMMON)
    rows = {
        "fixed": [passing_on("2.10.0", "2.11.0"), None, None],
        "late": [late, late, None],
        "edge": [at_edges(issue(repro="2.11.0")), None, None],
        "only_slow": [late, late, failed("fallback", repro="slow")],
        "only_a_corner": [usual, usual, failed(repro="corner", scope=Scope.CORNER)],
        "missed": [passing_on(name="missed"), None, None],
        "relapse": [relapse, None, relapse],
        "next_step": [late, late, failed(repro="another", root="another")],
        "cannot_fail": [passing_on(*RELEASES), None, None],
        "hangs": [passing_on("2.10.0", "2.11.0", name="hangs"), None, None],
    }
    ship(rows)
    check()
    assert {row: stored(row).fixed_in for row in rows if stored(row).fixed_in} == {
        "fixed": "2.10.0",
        **dict.fromkeys(["late", "edge", "only_slow", "only_a_corner"], "2.11.0"),
    }
    assert (stored("edge").passes_on, stored("edge").fails_on) == (("2.11.0",), ("2.9.0", "2.10.0"))
    assert stored("relapse", "2.11.0").passes_on == ("2.10.0",) and not stored("relapse", "2.11.0").fixed_in


def test_only_what_is_new_and_not_shown_again_runs(ship, tmp_path):
    rows = {"lasting": [passing_on(name=release) for release in "abc"], "fixed": [passing_on("2.11.0"), None, None]}
    ran = ship(rows)
    check("2.9.0", "2.10.0")
    assert ran == [("2.9.0", " 2.11.0"), ("2.10.0", " 2.11.0")] and not stored("fixed").fixed_in
    check()
    assert ran[2:] == [("2.11.0", " 2.11.0")] and stored("fixed").fixed_in == "2.11.0"
    written = [path.read_bytes() for path in sorted(tmp_path.glob("*.gz"))]
    check()
    assert len(ran) == 3
    cross_check.main(["2.11.0=python", "--again"])
    assert len(ran) == 4 and written == [path.read_bytes() for path in sorted(tmp_path.glob("*.gz"))]
    # A new probe of the last release finds the fault after all.
    ship({"fixed": [None, None, passing_on(name="again")]}, ["2.11.0"])
    check("2.11.0")
    assert not stored("fixed").fixed_in


def test_patterns_and_the_polyfills_failures_are_followed_too(ship, tmp_path):
    ship({"x": [None, None, None]})
    cells = {"jvp": passing_on("2.10.0", "2.11.0")}
    first = replace(load_shipped("2.9.0"), patterns={"if": cells}, polyfilled={"x": cells})
    save_snapshot(first, tmp_path / "2.9.0.json.gz")
    check()
    first = load_shipped("2.9.0")
    assert first.patterns["if"]["jvp"].failure.fixed_in == first.polyfilled["x"]["jvp"].failure.fixed_in == "2.10.0"


def test_a_release_on_which_a_fallback_cannot_fail_is_refused(ship):
    ship({"x": [passing_on("2.11.0"), None, failed("fallback", repro="silent on 2.11.0")]})
    with pytest.raises(SystemExit, match="its own fallback does not fail"):
        check()
    assert not stored("x").passes_on


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the scripts run in forks")
def test_real_scripts_run_apart_and_may_crash():
    release = version("torch").partition("+")[0]
    fallback = load_shipped("2.13.0").measurements["bincount"]["fast_vmap"].failure.repro
    scripts = {
        "import os; os.abort()": False,
        "import torch; print('failed'); torch.ones = None": True,
        "import torch; torch.func.grad(torch.sin)(torch.ones(()))": True,
        "assert 1 == 2": False,
        fallback: False,
        f"{fallback}\n": False,  # torch gives some warnings only once in a process
    }
    assert cross_check.run_with(sys.executable, release, list(scripts)) == list(scripts.values())
