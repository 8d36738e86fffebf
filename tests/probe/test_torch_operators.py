"""What the probe finds in torch itself, and what must not fool it."""

import pytest

from opmatrix.model.records import ProbeSettings
from opmatrix.model.rule import measured_verdict
from opmatrix.model.snapshot import load_shipped, shipped_releases
from opmatrix.model.transforms import TESTED_TRANSFORMS, TRANSFORMS
from opmatrix.probe.run import probe
from opmatrix.system.cache import Cache
from tests.conftest import TORCH_RELEASE
from tests.probe.scripts import error_of

SETTINGS = ProbeSettings("cpu", "float32", compile_backend="aot_eager")
TRAPS = [
    *("masked.softmax", "linalg.cholesky", "linalg.eigh", "linalg.eig", "half", "as_strided"),
    *("nn.functional.max_unpool2d", "empty_like", "new_empty", "nn.functional.relu", "sort"),
]
OTHERS = {
    "index_fill": ["vmap", "fast_vmapvjp"],
    "triangular_solve": ["vjp", "jvp", "vmapjvp"],
    "cholesky_inverse": ["vjp", "jvp"],
    "__setitem__": ["vmap", "vjp"],
    "bincount": ["fast_vmap"],
    "argmax": ["vmap", "jvpvjp"],
    "nn.functional.scaled_dot_product_attention": ["jvpvjp"],
    "nn.Linear": ["ensemble", "ensemble(grad)"],
    **{row: ["vjp"] for row in ("nn.functional.silu", "nn.LazyConv1d", "floor_divide")},
    **{row: ["vmap"] for row in ("moveaxis", "movedim", "add_", "repeat_interleave", "view_as_complex")},
    **{row: ["vmap"] for row in ("nn.functional.dropout", "nn.functional.batch_norm", "nn.LSTM", "nn.BatchNorm2d")},
}
EXPRESSIONS = ["jacfwd(jacfwd)", "vmap(vmap(grad))", "grad(grad(grad))", "export", "compile(vmap(grad))"]


@pytest.fixture(scope="module")
def measured():
    cells = {**dict.fromkeys(TRAPS, TESTED_TRANSFORMS), **OTHERS, "sin": (*TRANSFORMS, *EXPRESSIONS)}
    return probe(cells, SETTINGS, Cache(None), "", jobs=2)


@pytest.fixture
def verdict(measured):
    return lambda row, transform: measured_verdict(measured[row][transform])


@pytest.mark.parametrize("row", TRAPS)
def test_no_false_wrong_result(verdict, row):
    causes = {name: verdict(row, name).cause for name in TESTED_TRANSFORMS}
    assert set(causes.values()) <= {"passed", "not_differentiable", "raises", "fallback"}, causes
    assert causes["vjp"] in ("passed", "not_differentiable")


def test_every_column_has_a_runner(verdict):
    assert {verdict("sin", each).cause for each in (*TRANSFORMS, *EXPRESSIONS)} == {"passed"}
    assert {verdict("nn.Linear", each).cause for each in ("ensemble", "ensemble(grad)")} == {"passed"}


@pytest.mark.torch_release("2.13.0")
def test_silently_wrong_results_are_found(verdict):
    assert verdict("index_fill", "vmap").cause == "wrong_result"
    assert verdict("index_fill", "vmap").detail.startswith(
        "torch.index_fill(float32[5, 5], -1, int64[5], float32[]), when `value` is a tensor, and only `value` is batched"
    )
    for row in ("triangular_solve", "cholesky_inverse"):
        assert (verdict(row, "jvp").cause, verdict(row, "vjp").cause) == ("wrong_result", "passed")


@pytest.mark.torch_release("2.13.0")
def test_an_alias_goes_through_its_own_function(verdict):
    assert (verdict("moveaxis", "vmap").kernels, verdict("movedim", "vmap").cause) == (
        ("aten::moveaxis.int",),
        "passed",
    )


@pytest.mark.torch_release("2.13.0")
def test_the_dtype_is_one_that_the_operator_supports(measured):
    cell = measured["bincount"]["fast_vmap"]
    assert (cell.dtype, cell.kernels) == ("int64", ("aten::bincount",))


@pytest.mark.torch_release("2.13.0")
def test_flags_are_claims_to_test(verdict):
    assert verdict("floor_divide", "vjp").cause == "raises"  # its OpInfo has supports_autograd=False


@pytest.mark.torch_release("2.13.0")
def test_a_kernel_that_needs_two_arguments_together_is_reached(verdict):
    kernels = verdict("nn.functional.scaled_dot_product_attention", "jvpvjp").kernels
    assert "aten::_scaled_dot_product_flash_attention_for_cpu" in kernels


def test_variants_without_the_dtype_stay_out(verdict):
    assert verdict("nn.functional.silu", "vjp").cause == "passed"


def test_a_layout_that_the_loop_refuses_too_is_no_failure(verdict):
    assert verdict("view_as_complex", "vmap").cause == "passed"


def test_integer_results_are_not_differentiable(verdict):
    assert (verdict("argmax", "jvpvjp").cause, verdict("argmax", "vmap").cause) == ("not_differentiable", "passed")


def test_conditions(verdict):
    assert verdict("nn.functional.dropout", "vmap").conditions == ('randomness="different"',)
    for row in ("add_", "nn.functional.batch_norm"):
        assert verdict(row, "vmap").cause == "passed"
        assert verdict(row, "vmap").conditions == ("the tensors that it writes to are batched",)


@pytest.mark.torch_release("2.13.0")
def test_a_shape_that_depends_on_the_data_is_a_failure(measured):
    assert measured["repeat_interleave"]["vmap"].failure.reason == "data_dependent"


def test_modules_run_in_both_modes(measured, verdict):
    assert ".train()" in measured["nn.BatchNorm2d"]["vmap"].failure.call
    assert verdict("nn.BatchNorm2d", "vmap").partial
    assert verdict("nn.LazyConv1d", "vjp").cause == "passed"


def test_own_samples(verdict):
    assert verdict("__setitem__", "vjp").cause == "passed"


@pytest.mark.torch_release("2.13.0", "2.14.1")
def test_writing_through_a_batched_mask_raises(verdict):
    assert "bool[3, 4]" in verdict("__setitem__", "vmap").detail


def test_every_no_has_a_script_that_needs_only_torch_and_fails(measured):
    failures = {cell.failure for row in measured.values() for cell in row.values() if cell.failure}
    assert len(failures) > 10
    for failure in failures:
        imported = {line.split()[1] for line in failure.repro.splitlines() if line.startswith(("import ", "from "))}
        assert {"torch"} <= imported <= {"torch", "torch.func", "warnings"}
        error = error_of(failure.repro)
        kind = {"wrong_result": "AssertionError", "fallback": "UserWarning"}.get(failure.cause)
        assert type(error).__name__ == kind if kind else f"{type(error).__name__}: " in failure.message


def test_thorough_takes_reference_inputs_without_blaming_their_layout():
    cells = {"clone": ["vmap"], "erf": ["jvp"]}
    found = probe(cells, ProbeSettings("cpu", "float32", thorough=True), Cache(None), "", jobs=1)
    assert "channels_last" in found["clone"]["vmap"].failure.call
    assert (found["erf"]["jvp"].failure, found["erf"]["jvp"].passed > 5) == (None, True)


def test_results_do_not_depend_on_order_columns_or_workers(measured):
    cells = {
        "triangular_solve": ["vmapjvp"],
        "nn.LSTM": ["vmap"],
        "index_fill": ["fast_vmapvjp", "vmap"],
        "new_empty": ["vmap"],
    }
    again = probe(cells, SETTINGS, Cache(None), "", jobs=1)
    assert again == {row: {name: measured[row][name] for name in names} for row, names in cells.items()}


@pytest.mark.torch_release(*shipped_releases())
def test_every_shipped_wrong_result_reproduces():
    cells = [cell for row in load_shipped(TORCH_RELEASE).measurements.values() for cell in row.values()]
    failures = [failure for cell in cells for failure in (cell.failure, *cell.issues) if failure]
    scripts = {failure.repro for failure in failures if failure.cause == "wrong_result"}
    assert scripts
    assert {type(error_of(script)) for script in scripts} == {AssertionError}
