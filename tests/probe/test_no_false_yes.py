"""Calls that PyTorch's own samples leave out, and the columns that batch only cotangents or tangents."""

import pytest

from opmatrix.model.records import ProbeSettings
from opmatrix.probe.run import probe
from opmatrix.system.cache import Cache
from tests.probe.scripts import error_of

pytestmark = pytest.mark.torch_release("2.13.0")

SETTINGS = ProbeSettings("cpu", "float32")
FACTORIES = {"tensor": "vmap", "full": "vmap", "arange": "vmap", "full_like": "vmap", "linspace": "jvp"}
ORDINARY = {
    "nn.functional.multi_head_attention_forward": ["jvp"],
    "nn.functional.rrelu": ["jvp"],
    "nn.Embedding": ["jvpvjp"],
    "lu_unpack": ["vmap"],
    "bincount": ["vmap"],
    "zeros": ["vmap"],
    "nonzero": ["vmapvjp", "jacrev", "jacfwd"],
    "nn.functional.nll_loss": ["jacrev", "jacfwd"],
    "masked_select": ["jacrev", "jacfwd"],
    "unsafe_split_with_sizes": ["jvp", "jacfwd"],
    "imag": ["jacfwd", "hessian"],
    "add_": ["functionalize", "vmap(functionalize)", "functionalize(grad)"],
    "as_tensor": ["functionalize"],
    "nn.functional.huber_loss": ["jvpvjp", "hessian"],
    "nn.functional.scaled_dot_product_attention": ["jacrev"],
    "randn_like": ["jacrev", "jacfwd"],
    "masked_scatter": ["jvpvjp"],
    "cdist": ["vmapvjp", "jacrev"],
    "logical_and_": ["vjp"],
    **{factory: [column] for factory, column in FACTORIES.items()},
}
AT_EDGES = [
    ("imag", "vmap", "conjugate_view"),
    ("t", "jvp", "conjugate_view"),
    ("kl_div", "jvp", "zero_target"),
    ("linalg.solve", "vmap", "vector_or_matrix"),
]


@pytest.fixture(scope="module")
def measured():
    return probe(ORDINARY, SETTINGS, Cache(None), "", jobs=1)


@pytest.fixture(scope="module")
def at_edges():
    return probe({row: [column] for row, column, _ in AT_EDGES}, SETTINGS, Cache(None), "", jobs=1, edges=True)


@pytest.mark.parametrize(
    ("row", "column", "option"),
    [
        ("nn.functional.multi_head_attention_forward", "jvp", "need_weights=False"),
        ("nn.functional.rrelu", "jvp", "inplace=True"),
        ("nn.Embedding", "jvpvjp", "sparse=True"),
    ],
)
def test_an_option_that_no_sample_varies_is_flipped(measured, row, column, option):
    cell = measured[row][column]
    assert cell.passed
    assert option in cell.failure.repro
    assert error_of(cell.failure.repro) is not None


def test_a_flip_that_leaves_an_output_empty_accuses_nothing(measured):
    assert measured["lu_unpack"]["vmap"].failure is None


@pytest.mark.parametrize("factory", FACTORIES)
def test_factories_are_judged_by_one_standard(measured, factory):
    failure = measured[factory][FACTORIES[factory]].failure
    assert (failure.cause, failure.scope) == ("raises", "corner")


def test_a_factory_of_sizes_alone_has_nothing_to_fail_on(measured):
    assert measured["zeros"]["vmap"].passed
    assert measured["zeros"]["vmap"].failure is None


def test_results_of_different_shapes_are_a_failure(measured):
    failure = measured["bincount"]["vmap"].failure
    assert (failure.cause, failure.reason) == ("raises", "data_dependent")
    assert "stack expects each tensor to be equal size" in str(error_of(failure.repro))


def test_a_hessian_can_work_where_its_product_with_a_vector_raises(measured):
    cells = measured["nn.functional.huber_loss"]
    assert cells["jvpvjp"].failure.cause == "raises"
    assert cells["hessian"].passed
    assert cells["hessian"].failure is None


def test_the_rows_of_a_jacobian_share_their_random_numbers(measured):
    assert measured["nn.functional.scaled_dot_product_attention"]["jacrev"].failure is None
    assert [cell.failure for cell in measured["randn_like"].values()] == [None, None]


def test_a_jacobian_shares_the_fault_of_the_vmap_inside_it(measured):
    roots = {cell.failure.root for cell in measured["cdist"].values()}
    assert roots == {"batching of aten::_cdist_forward"}


def test_a_flat_function_of_small_whole_numbers_is_not_excused_as_half_precision(measured):
    cell = measured["logical_and_"]["vjp"]
    assert (cell.passed, cell.failure.cause, cell.failure.scope) == (0, "wrong_result", "common")


def test_a_source_of_another_shape_is_tried(measured):
    assert "forward gradient" in measured["masked_scatter"]["jvpvjp"].failure.message


def test_a_condition_uses_the_documented_name(measured):
    assert measured["tensor"]["vmap"].failure.when == "`data` is a tensor"


def test_a_jacobian_does_not_batch_the_inputs(measured):
    assert measured["nonzero"]["vmapvjp"].failure
    for row in ("nonzero", "nn.functional.nll_loss"):
        assert (measured[row]["jacrev"].failure, measured[row]["jacfwd"].failure) == (None, None)
    assert measured["masked_select"]["jacfwd"].failure is None
    assert measured["masked_select"]["jacrev"].failure.scope == "corner"  # the input is broadcast to the mask


def test_a_jacobian_batches_its_tangents(measured):
    cells = measured["unsafe_split_with_sizes"]
    assert (cells["jvp"].failure, cells["jacfwd"].failure.cause) == (None, "raises")


def test_an_empty_input_is_not_held_against_a_jacobian(measured):
    assert all(cell.passed and not cell.failure for cell in measured["imag"].values())


def test_functionalize_is_a_step(measured):
    assert all(cell.passed and not cell.failure for cell in measured["add_"].values())
    script = measured["as_tensor"]["functionalize"].failure.repro
    assert "functionalize(" in script
    assert isinstance(error_of(script), RuntimeError)


@pytest.mark.parametrize(("row", "column", "trigger"), AT_EDGES)
def test_an_edge_input_finds_a_fault(at_edges, row, column, trigger):
    [issue] = [issue for issue in at_edges[row][column].issues if issue.trigger == trigger]
    assert error_of(issue.repro) is not None
