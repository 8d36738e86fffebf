"""A backend in Python, on which erf has no kernel and cos is wrong."""

import pytest

from opmatrix.model.records import ProbeSettings
from opmatrix.model.rule import measured_verdict
from opmatrix.probe.run import probe
from opmatrix.system.cache import Cache

pytestmark = pytest.mark.torch_release("2.13.0", "2.14.1", "2.15.0", "2.16.0")


@pytest.fixture(scope="module")
def verdicts():
    settings = ProbeSettings("toy", "float32", imports=("tests.cases.gates.toy_backend",))
    found = probe({row: ["vmap", "vjp"] for row in ("erf", "cos", "exp")}, settings, Cache(None), "", jobs=1)
    return {row: [measured_verdict(cell) for cell in cells.values()] for row, cells in found.items()}


def test_a_missing_kernel_is_a_no_with_its_own_cause(verdicts):
    assert {(each.support, each.cause, each.kernels) for each in verdicts["erf"]} == {
        ("no", "missing_kernel", ("aten::erf.out",))
    }


def test_plain_results_are_compared_with_the_cpu(verdicts):
    assert [(each.cause, "by the CPU" in each.detail) for each in verdicts["cos"]] == [("wrong_result", True)] * 2
    assert [each.cause for each in verdicts["exp"]] == ["passed", "passed"]
