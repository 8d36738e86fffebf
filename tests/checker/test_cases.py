"""Public bug reports and small real architectures: the outcome, and who is to blame."""

import pytest

from opmatrix import check
from tests.cases import compositions, own_code, reported

pytestmark = pytest.mark.torch_release("2.13.0")

ATTENTION = "nn.functional.scaled_dot_product_attention"
FLASH = "aten::_scaled_dot_product_flash_attention_for_cpu"

REPORTED_BLAME = {
    "histogram_per_row": ("fallback", "bincount", "aten::bincount", "torch.bincount("),
    "write_into_fresh_buffer": ("mutation", "__setitem__", "aten::copy_", "buffer[1:3] = row"),
    "recurrent_gru": ("no_batching_rule", "gru", "aten::gru.input", "gru(sequence)"),
    "branch_on_values": ("data_dependent", "__bool__", "aten::_local_scalar_dense", "if row.sum() < 0"),
    "warp_image": ("no_forward_ad", "nn.functional.grid_sample", "aten::grid_sampler_2d", "F.grid_sample("),
    "attention": ("no_forward_ad", ATTENTION, FLASH, "F.scaled_dot_product_attention("),
    "attention_jacobian": ("fallback", ATTENTION, f"{FLASH}_backward", "F.scaled_dot_product_attention("),
    "training_batch_norm": ("mutation", "add_", "aten::add_.Tensor", "norm(x)"),
    "inverse_from_factor": ("wrong_result", "cholesky_inverse", "aten::cholesky_inverse", "torch.cholesky_inverse("),
    "determinant_at_scaled_identity": ("wrong_result", "linalg.det", "aten::_linalg_det", None),
    "scaled_scalar": ("wrong_result", "mul", "aten::mul.Tensor", "s * 0.25"),
}
OPERATORS = {
    "solve_from_factor": "cholesky_solve",
    "real_base_complex_power": "pow",
    "bell_at_its_centre": "linalg.norm",
    "aperture_at_zero": "sinc",
    "affine_in_half": "nn.functional.linear",
    "registered_operator": "ops.reported.triple.default",
    "registered_operator_forward": "ops.reported.triple.default",
    "regression_curvature": "nn.functional.mse_loss",
    "recomputed_block": "utils.checkpoint.checkpoint",
    "halve_until_small": "ops.while_loop",
    "compressed_rows": "matmul",
    "old_jacobian_inside": "requires_grad_",
    "padded_encoder": "__bool__",
    "masked_attention": ATTENTION,
    "survival_through_zero": "cumprod",
    "log_volume": "linalg.slogdet",
    "batch_statistics": "nn.functional.batch_norm",
    "layer_statistics": "nn.functional.layer_norm",
    "batched_curvature": "compile",
    "residual_in_place": "add_",
    "inner_forward_mode": "linalg.slogdet",
    "complex_weight": "_TooSteep.apply",
    "wrong_in_bfloat16": "_ZeroInHalf.apply",
    "hidden_checkpoint": "item",
    "two_blockers": "__bool__",
    "reparameterised": "normal_",
}
CASES = {name: module for module in (reported, compositions, own_code) for name in module.EXPECTED}


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:Sparse CSR")
@pytest.mark.parametrize("name", CASES)
def test_outcome_and_blame(name):
    if name == "padded_encoder":
        pytest.importorskip("transformers")
    transform, outcome, _ = CASES[name].EXPECTED[name]
    report = check(*getattr(CASES[name], name)(), transforms=transform, fixes=False, compile_backend="aot_eager")
    result = report[transform]
    assert result.outcome == outcome
    if outcome == "works":
        assert (result.blockers, bool(result.compared_with)) == ((), True)
        return
    blocker = result.blockers[0]
    assert (blocker.evidence, all(blocker.advice for blocker in result.blockers)) == ("observed", True)
    if name in OPERATORS:
        assert blocker.operator == OPERATORS[name]
        assert blocker.source or blocker.called_from_source
        return
    *blame, line = REPORTED_BLAME[name]
    assert [blocker.cause, blocker.operator, blocker.kernel, len(result.blockers)] == [*blame, 1]
    assert line in blocker.source if line else blocker.where is None


GPT2_ATTENTION = ("transformer.h.0.attn", "transformer.h.1.attn")
# The first blocker of per_sample_grad and of jvp (cause, operator, submodule), and the best fix.
MODEL_BLAME = {
    "gpt2_train": (("randomness", "nn.functional.dropout", "transformer.drop"), None, {"randomness_different"}),
    "gpt2_eval": (
        ("fallback", ATTENTION, GPT2_ATTENTION[0]),
        ("no_forward_ad", ATTENTION, GPT2_ATTENTION[0]),
        {"polyfill"},
    ),
    "gpt2_masked": (
        ("data_dependent", "__bool__", "transformer"),
        ("no_forward_ad", ATTENTION, GPT2_ATTENTION[0]),
        {"polyfill"},
    ),
    "vit": (
        ("fallback", ATTENTION, "vit.layers.0.attention"),
        ("no_forward_ad", ATTENTION, "vit.layers.0.attention"),
        {"polyfill"},
    ),
    "resnet_train": (*[("mutation", "add_", "resnet.embedder.embedder.normalization")] * 2, {"polyfill"}),
    "resnet_eval": (None, None, None),
    "lstm": (("fallback", "lstm", ""), ("no_forward_ad", "lstm", ""), {"polyfill"}),
    "encoder_layer": (
        ("fallback", ATTENTION, "self_attn"),
        ("fast_path", "nn.TransformerEncoderLayer", ""),
        {"polyfill"},
    ),
}


@pytest.fixture
def models():
    pytest.importorskip("transformers")
    from tests.cases import models

    return models


@pytest.mark.parametrize("name", MODEL_BLAME)
def test_architecture(name, models):
    assert MODEL_BLAME.keys() == models.EXPECTED.keys()
    report = check(*getattr(models, name)(), transforms=["per_sample_grad", "jvp", "hvp"])
    assert tuple(result.outcome for result in report.results.values()) == models.EXPECTED[name]
    *first_blockers, remedies = MODEL_BLAME[name]
    for transform, expected in zip(("per_sample_grad", "jvp"), first_blockers, strict=True):
        found = [(each.cause, each.operator, each.module) for each in report[transform].blockers[:1]]
        assert found == ([expected] if expected else [])
    assert (set(report.fixes[0].remedies) if report.fixes else None) == remedies
    for fix in report.fixes[:1]:
        assert (set(fix.outcomes.values()), fix.changes_meaning) == ({"works"}, False)
        assert bool(fix.rules) == ("polyfill" in fix.remedies)


def test_a_blocker_behind_the_first_is_predicted_once_for_all_layers(models):
    blockers = check(*models.gpt2_masked(), transforms="vmap", fixes=False)["vmap"].blockers
    (attention,) = [each for each in blockers if each.operator == ATTENTION]
    assert (attention.evidence, attention.modules) == ("predicted", GPT2_ATTENTION)


def test_a_fix_says_what_it_breaks(models):
    _, fix = check(*models.lstm(), transforms="per_sample_grad,jvp").fixes
    assert (fix.mends, fix.breaks) == (("jvp",), ("per_sample_grad",))
    assert fix.outcomes == {"per_sample_grad": "raises", "jvp": "works"}


def test_an_output_that_export_cannot_return_is_the_models_fault_alone(models):
    report = check(*models.gpt2_eval(), transforms="export")
    (blocker,) = report["export"].blockers
    assert "DynamicCache" in blocker.message
    assert blocker.where.startswith("transformers/models/gpt2/modeling_gpt2.py:")
    assert [node.name for node in report.tree.walk() if node.exports is False] == [""]
