"""The views on the installed torch and on the shipped measurements."""

import json
import warnings

import pytest

from opmatrix.model.snapshot import shipped_releases


def explained(cli, *arguments):
    result = cli("explain", *arguments, "--format", "json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.torch_release(*shipped_releases())
def test_summary_needs_nothing_prepared_and_says_that_it_was_shipped(cli):
    document = json.loads(cli("summary", "--top", "125", "--usage", "github", "--format", "json").stdout)
    assert document["measured"].startswith("shipped")
    assert round(document["usage_share"], 3) == 0.949
    assert sum(tally["unknown"] for tally in document["summary"].values()) <= 0.01 * 125 * 9
    assert "shipped with opmatrix" in " ".join(cli("summary", "--top", "125").stdout.split())


def test_which_release_has_the_fix(cli):
    cell = explained(cli, "triangular_solve", "--snapshot", "2.13.0")["operator"]["cells"]["jvp"]
    assert cell["releases"]["2.13.0"]["cause"] == "wrong_result"
    assert cell["releases"]["2.16.0"]["support"] == "yes"


@pytest.mark.torch_release("2.13.0")
def test_a_printed_reproduction_shows_the_failure(cli):
    script = cli("explain", "index_fill", "--transforms", "vmap", "--repro").stdout
    with pytest.raises(AssertionError, match="not close"):
        exec(script, {})


@pytest.mark.torch_release("2.13.0")
@pytest.mark.parametrize(
    ("call", "operator"),
    [
        ("vmap(torch.bincount)(x.long())", "bincount"),
        ("jacfwd(lambda x: torch.cdist(x, x))(x)", "cdist"),
        ("jacrev(jacrev(lambda x: torch.cdist(x, x)))(x)", "cdist"),
        (
            "jacfwd(lambda g: torch.nn.functional.grid_sample(x[None, None], g, align_corners=True))(x[None, None])",
            "nn.functional.grid_sample",
        ),
        ("vmap(torch.nn.LSTM(2, 2))(x[None])", "lstm"),
        ("vmap(lambda x: x.sum().item())(x)", "item"),
    ],
)
def test_what_torch_really_prints(cli, call, operator):
    import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            eval(call, {"torch": torch, "x": torch.ones(2, 2), **vars(torch.func)})
            printed = str(caught[-1].message)
        except Exception as error:
            printed = f"{type(error).__name__}: {error}"
    assert explained(cli, printed, "--snapshot", "2.13.0")["operator"]["name"] == operator


@pytest.mark.parametrize(
    ("kernel", "operator"),
    [
        ("aten::convolution_backward", "nn.functional.conv2d"),
        ("aten::_softmax_backward_data", "softmax"),
        ("aten::native_layer_norm_backward", "nn.functional.layer_norm"),
        ("aten::max_pool2d_with_indices_backward", "nn.functional.max_pool2d"),
        ("aten::embedding_dense_backward", "nn.functional.embedding"),
        ("aten::_prelu_kernel_backward", "nn.functional.prelu"),
        ("aten::_scaled_dot_product_flash_attention_for_cpu", "nn.functional.scaled_dot_product_attention"),
        ("UpsampleBilinear2DBackward0", "nn.functional.interpolate"),
        ("aten::_linalg_svd", "linalg.svd"),
        ("aten::index.Tensor", "__getitem__"),
        ("aten::index_copy", "index_copy"),
        ("aten::add_.Tensor", "add_"),
    ],
)
def test_kernels_lead_to_the_operator_that_users_call(cli, kernel, operator):
    assert explained(cli, kernel, "--snapshot", "2.13.0", "--transforms", "vjp")["operator"]["name"] == operator
