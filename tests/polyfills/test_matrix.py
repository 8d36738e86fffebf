"""The matrix as proof: with the rules on, No cells turn Yes and no Yes is lost."""

import os

import pytest

from opmatrix import OperatorSet
from opmatrix.model.causes import Cause
from opmatrix.model.rule import measured_verdict
from opmatrix.model.snapshot import load_snapshot, shipped_releases
from opmatrix.model.verdict import Support

QUICK_ROWS = "nn.functional.pdist,nn.functional.affine_grid,triangular_solve,take"
ROWS = os.environ.get("OPMATRIX_TEST_POLYFILL_ROWS", QUICK_ROWS)


def changes(snapshot):
    """The cells that the rules turn Yes, and those that they make worse."""
    won, lost = [], []
    plain = {**snapshot.measurements, **snapshot.forms, **snapshot.patterns}
    for row, cells in snapshot.polyfilled.items():
        for column, measurement in cells.items():
            before, after = measured_verdict(plain[row][column]), measured_verdict(measurement)
            newly_wrong = after.cause is Cause.WRONG_RESULT and before.cause is not Cause.WRONG_RESULT
            if newly_wrong or (before.support is Support.YES and after.support is not Support.YES):
                lost.append((row, column, after.detail))
            elif before.support is Support.NO and after.support is Support.YES:
                won.append((row, column))
    return won, lost


@pytest.mark.parametrize("release", shipped_releases())
def test_the_shipped_measurements_lose_no_yes(release):
    won, lost = changes(load_snapshot(release))
    assert won and lost == []


def test_half_of_the_default_matrixs_gaps_turn_yes():
    """What is by design, or fails in ordinary autograd too, is no gap of `torch.func`."""

    def gaps(polyfill):
        rows = OperatorSet.all(snapshot="2.13.0", polyfill=polyfill).matrix().rows
        verdicts = (cell.verdict for row in rows for cell in row.cells.values())
        return sum(one.support is Support.NO and not (one.by_design or one.autograd) for one in verdicts)

    assert 0 < 2 * gaps(polyfill=True) <= gaps(polyfill=False)


def test_a_fresh_probe_loses_no_yes(cli, tmp_path):
    assert cli("probe", "--ops", ROWS, "--polyfill", "-o", tmp_path / "fresh.json").exit_code == 0
    won, lost = changes(load_snapshot(str(tmp_path / "fresh.json")))
    assert won and lost == []
