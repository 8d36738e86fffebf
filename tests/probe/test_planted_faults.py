"""The whole probe, workers included, on operators whose faults are known."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from opmatrix.model.records import ProbeSettings
from opmatrix.model.rule import measured_verdict
from opmatrix.probe.run import probe
from opmatrix.system import children
from opmatrix.system.cache import Cache
from tests.engine.faults import CASES

SETTINGS = ProbeSettings("cpu", "float32", opinfos=("tests.probe.planted:opinfos",))
FIRST_ORDER = ["vjp", "jvp", "vmap", "fast_vmap"]
EXPECTED = {
    "sound": ["passed", "passed", "passed", "passed"],
    "swaps_members": ["passed", "passed", "wrong_result", "wrong_result"],
    "assumes_first_dim": ["passed", "passed", "wrong_result", "wrong_result"],
    "wrong_backward": ["wrong_result", "passed", "passed", "passed"],
    "wrong_forward": ["passed", "wrong_result", "passed", "passed"],
    "wrong_in_both_modes": ["wrong_result", "wrong_result", "passed", "passed"],
    "crashes": ["passed", "passed", "crash", "crash"],
    "hangs": ["passed", "passed", "timeout", "timeout"],
    "branches": ["passed", "passed", "raises", "raises"],
    "always_fails": ["untested", "untested", "untested", "untested"],
    "uninitialised": ["not_differentiable", "not_differentiable", "passed", "passed"],
    "noisy": ["passed", "passed", "passed", "passed"],
}


HIDDEN_SWAPS = ["swaps_beside_scratch", "named_like_an_allocator", "swaps_fixed_zeros", "swaps_fixed_integers"]


@pytest.fixture(scope="module")
def measured():
    cells = {f"planted.{name}": FIRST_ORDER for name in EXPECTED}
    cells |= {f"planted.{name}": ["vmap"] for name in HIDDEN_SWAPS}
    cells["planted.lone_wrong_backward"] = ["vjp", "vmapvjp"]
    cells["planted.falls_back"] = ["vmap", "fast_vmap"]
    cells["planted.wrong_forward"] = [*FIRST_ORDER, "vmapjvp", "vmapvjp"]
    cells |= {f"table.{name}": [*case.wrong, *case.works] for name, case in CASES.items()}
    found = probe(cells, SETTINGS, Cache(None), "", jobs=2, timeout=8)
    return {name.removeprefix("planted."): row for name, row in found.items()}


@pytest.mark.parametrize("name", EXPECTED)
def test_each_fault_is_caught_with_its_cause_and_costs_no_other_cell(measured, name):
    assert [str(measured_verdict(measured[name][each]).cause) for each in FIRST_ORDER] == EXPECTED[name]


@pytest.mark.parametrize("name", HIDDEN_SWAPS)
def test_neither_scratch_memory_nor_fixed_samples_hide_a_swap(measured, name):
    assert measured_verdict(measured[name]["vmap"]).cause == "wrong_result"


@pytest.mark.parametrize("name", CASES)
def test_the_table_of_faults(measured, name):
    expected = dict.fromkeys(CASES[name].wrong, "wrong_result") | dict.fromkeys(CASES[name].works, "passed")
    assert {column: measured_verdict(cell).cause for column, cell in measured[f"table.{name}"].items()} == expected


def test_modes_that_differ_on_purpose_are_said_to(measured):
    assert "differ on purpose (no_grad)" in measured_verdict(measured["table.no_grad"]["vjp"]).detail


def test_a_clear_mismatch_needs_no_second_mode(measured):
    cells = measured["lone_wrong_backward"]
    assert cells["vjp"].passed == 1
    assert [measured_verdict(cells[each]).cause for each in ("vjp", "vmapvjp")] == ["wrong_result", "wrong_result"]


def test_running_out_of_memory_is_no_verdict_and_is_not_cached(tmp_path):
    row = "planted.runs_out_of_memory"
    cell = probe({row: ["vmap"]}, SETTINGS, Cache(tmp_path), "", jobs=1)[row]["vmap"]
    assert (measured_verdict(cell).support, cell.reason) == ("unknown", "out_of_memory")
    assert not any(b"vmap" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_fallback_fails_the_fast_column_alone_and_names_its_kernel(measured):
    plain, fast = (measured_verdict(measured["falls_back"][each]) for each in ("vmap", "fast_vmap"))
    assert (plain.cause, fast.cause, fast.kernels) == ("passed", "fallback", ("planted::no_rule",))
    assert measured["falls_back"]["fast_vmap"].failure.repro.endswith("g(x)\n")


def test_a_wrong_derivative_is_wrong_under_vmap_too(measured):
    causes = [measured_verdict(measured["wrong_forward"][each]).cause for each in ("vmapjvp", "vmapvjp")]
    assert causes == ["wrong_result", "passed"]


def test_a_fault_in_one_way_of_batching_is_partial(measured):
    assert measured_verdict(measured["assumes_first_dim"]["vmap"]).partial
    assert not measured_verdict(measured["swaps_members"]["vmap"]).partial


def test_random_operators_carry_their_condition(measured):
    assert measured["noisy"]["vmap"].conditions == ('randomness="different"',)


def test_the_script_of_a_crash_crashes(measured, tmp_path):
    (tmp_path / "crash.py").write_text(measured["crashes"]["vmap"].failure.repro, encoding="utf-8")
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([children.PYTHON, "crash.py"], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == (3 if sys.platform == "win32" else -signal.SIGABRT), done.stderr
