"""Faults that an OpInfo's own samples do not reach, and edge inputs that must not be reported."""

import pytest

from opmatrix.model.records import CHECKSUM_LENGTH, ProbeSettings
from opmatrix.model.rule import measured_verdict
from opmatrix.model.snapshot import load_shipped
from opmatrix.probe.run import probe
from opmatrix.system.cache import Cache
from tests.probe.scripts import error_of

pytestmark = pytest.mark.torch_release("2.13.0")

ORDINARY = [
    ("nn.functional.mse_loss", "jvpvjp", "raises", "`target` is a constant"),
    ("nn.functional.mse_loss", "vmapvmap", "raises", "only `input` is batched"),
    ("nn.functional.layer_norm", "jvpjvp", "wrong_result", "finite differences"),
    ("item", "vmapvjp", "raises", ".item()"),
]
AT_EDGES = [
    ("cumprod", "jvpjvp", "zero"),
    ("sinc", "jvpvjp", "zero"),
    ("cholesky_solve", "jvp", "equal_sizes"),
    ("index_select", "vmap", "zero_dim"),
    ("pow", "jvp", "real_and_complex"),
    ("nn.Linear", "vmap", "autocast"),
    ("nn.functional.linear", "vmap", "autocast"),
    ("linalg.householder_product", "vjp", "whole_numbers"),
    ("all", "vmap", "more_dims"),
    ("ldexp", "jvp", "real_and_integer"),
    ("mul", "jvp", "zero_dim"),
    ("add", "jvp", "zero_dim"),
]
SOUND = {
    "linalg.cholesky": ["vjp", "jvp"],
    "linalg.qr": ["vjp", "jvp"],
    "linalg.eigvals": ["vjp"],
    "lu_unpack": ["vmap"],
    "native_batch_norm": ["vmap"],
    "median": ["vjp", "jvp"],
    "add_": ["vmap"],
    "masked.mean": ["vjpvjp"],
    "nn.functional.normalize": ["vjp", "jvp"],
}


@pytest.fixture(scope="module")
def measured():
    cells = {row: list(columns) for row, columns in SOUND.items()} | {"special.bessel_j0": ["vjp"], "floor": ["vjp"]}
    for row, column, *_ in ORDINARY + AT_EDGES:
        cells.setdefault(row, []).append(column)
    cells["cholesky_solve"] += ["vmapjvp", "vjp"]
    cells["conv2d"] = ["vmap"]
    return probe(cells, ProbeSettings("cpu", "float32"), Cache(None), "", jobs=1, edges=True)


def issue_at(cell, trigger):
    (issue,) = [issue for issue in cell.issues if issue.trigger == trigger]
    return issue


@pytest.mark.parametrize(("row", "column", "cause", "words"), ORDINARY)
def test_ordinary_calls_decide_the_cell(measured, row, column, cause, words):
    verdict = measured_verdict(measured[row][column])
    assert verdict.cause == cause
    assert words in verdict.detail


@pytest.mark.parametrize(("row", "column", "trigger"), AT_EDGES)
def test_an_edge_gives_a_known_issue_with_a_short_script(measured, row, column, trigger):
    issue = issue_at(measured[row][column], trigger)
    assert issue.cause == "wrong_result"
    assert isinstance(error_of(issue.repro), AssertionError)
    assert len(issue.repro) < 4000


def test_a_known_issue_leaves_the_support_alone_and_reaches_the_columns_around_it(measured):
    assert measured_verdict(measured["cholesky_solve"]["jvp"]).support == "yes"
    assert issue_at(measured["cholesky_solve"]["vmapjvp"], "equal_sizes").origin == "jvp"


def test_one_fault_in_type_promotion_has_one_root(measured):
    assert len({issue_at(measured[row]["jvp"], "zero_dim").root for row in ("mul", "add")}) == 1


@pytest.mark.parametrize("row", SOUND)
def test_kinks_domains_and_accidents_are_not_reported(measured, row):
    for cell in measured[row].values():
        assert cell.edges and cell.passed and not (cell.failure and cell.failure.cause == "wrong_result")
        # Results of another dtype, under autocast or mixed precision, are real.
        wrong = [issue for issue in cell.issues if issue.cause != "raises" and not issue.actual.startswith("dtype")]
        assert wrong == []


def test_a_derivative_that_is_silently_zero_is_noted(measured):
    assert [measured[row]["vjp"].drops_derivative for row in ("special.bessel_j0", "floor")] == [True, False]


def test_a_call_that_drops_an_imaginary_part_is_no_edge(measured):
    triggers = {issue.trigger for issue in measured["conv2d"]["vmap"].issues}
    assert "autocast" in triggers and "real_and_complex" not in triggers


def test_the_shipped_measurements_hold_these_faults():
    shipped = load_shipped("2.13.0").measurements
    assert all(issue_at(shipped[row][column], trigger) for row, column, trigger in AT_EDGES)
    assert all(shipped[row][column].failure.cause == cause for row, column, cause, _ in ORDINARY)
    assert shipped["nn.MultiheadAttention"]["jvp"].failure.cause == "raises"


def test_a_cell_keeps_which_edge_inputs_passed(measured):
    forward, batched = (measured["cholesky_solve"][column] for column in ("jvp", "vmapjvp"))
    failing = issue_at(forward, "equal_sizes").edge[:CHECKSUM_LENGTH]
    assert failing and forward.edges_passed and batched.edges_passed
    assert failing not in forward.edges_passed and failing not in batched.edges_passed
    # The same input has the same checksum in a column where it passes.
    assert failing in measured["cholesky_solve"]["vjp"].edges_passed
