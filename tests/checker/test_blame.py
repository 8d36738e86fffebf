from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from opmatrix import check
from tests.checker.parts import Layer, OldStyleSquare, custom, rows, source


def scale_by_item(x):
    return x * x.sum().item()


def found(model, transform, args=None):
    return check(model, args or rows(), transforms=transform, fixes=False)[transform].blockers


def test_three_blockers_in_three_submodules():
    parts = {"old": Layer(OldStyleSquare.apply), "fine": Layer(), "item": Layer(scale_by_item), "drop": nn.Dropout()}
    report = check(nn.Sequential(OrderedDict(parts)), rows(), transforms="grad,per_sample_grad", fixes=False)
    blockers = report["per_sample_grad"].blockers
    assert [(each.module, each.cause, each.operator, each.evidence) for each in blockers] == [
        ("old", "autograd_function", "OldStyleSquare.apply", "observed"),
        ("item", "data_dependent", "item", "predicted"),
        ("drop", "randomness", "nn.functional.dropout", "predicted"),
    ]
    assert source(blockers[1]) == "return x * x.sum().item()"
    assert {child.name: child.blocks for child in report.tree.children} == {
        "old": {"grad": "raises", "per_sample_grad": "raises"},
        "fine": {},
        "item": {"per_sample_grad": "raises"},
        "drop": {"per_sample_grad": "raises"},
    }


def test_the_same_blocker_in_many_layers_is_one_entry():
    (blocker,) = found(nn.Sequential(*(Layer(scale_by_item) for _ in range(5))), "vmap")
    assert (blocker.evidence, blocker.module, blocker.modules) == ("observed", "0", tuple("01234"))


def test_a_value_that_all_samples_share_may_be_read():
    def reads_a_constant_then_a_sample(x):
        scale = torch.ones(2).sum().item()
        return x * scale * x.max().item()

    (blocker,) = found(reads_a_constant_then_a_sample, "vmap")
    assert "x.max().item()" in source(blocker)


def test_a_backward_kernel_is_blamed_on_its_forward_line():
    def zeta(x):
        return torch.special.zeta(x.abs() + 2, 2.0)

    (blocker,) = found(nn.Sequential(Layer(), Layer(zeta), Layer()), "grad")
    assert (blocker.cause, blocker.backward, blocker.module, blocker.evidence) == (
        "no_derivative",
        True,
        "1",
        "observed",
    )
    assert "torch.special.zeta(" in source(blocker)


def test_a_branch_that_only_a_later_sample_takes():
    def branches(x):
        if x.sum() > 0:
            return x
        return x + torch.rand(4)

    inputs = torch.tensor([[1.0] * 4, [-1.0] * 4])
    assert [each.cause for each in found(branches, "vmap", (inputs,))] == ["data_dependent", "randomness"]


def test_an_error_that_the_model_catches_is_no_blocker():
    def careful(x):
        try:
            x.sum().item()
        except RuntimeError:
            x = x + 0
        return x[x > 0].sum()

    assert [each.operator for each in found(careful, "vmap")] == ["__getitem__"]


@pytest.mark.parametrize("transform", ["grad", "vmap"])
def test_writing_to_captured_state(transform):
    total = torch.zeros(4)

    def accumulates(x):
        scratch = torch.zeros_like(x)
        scratch.add_(x)
        total.add_(scratch.detach().sum())
        return x * total

    (blocker,) = found(accumulates, transform)
    assert (blocker.cause, source(blocker)) == ("mutation", "total.add_(scratch.detach().sum())")


def test_a_wrong_result_behind_an_error_is_predicted():
    bad_tangent = custom(torch.square, lambda g, x: 2 * g * x, jvp=lambda t, x: 3 * t * x)
    blockers = found(nn.Sequential(Layer(OldStyleSquare.apply), Layer(bad_tangent)), "jvp")
    assert [(each.module, each.cause, each.evidence) for each in blockers] == [
        ("0", "autograd_function", "observed"),
        ("1", "wrong_result", "predicted"),
    ]


def test_a_model_that_needs_two_samples_still_shows_later_blockers():
    report = check(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()), rows(), transforms="vmap", fixes=False)
    assert {each.module for each in report["vmap"].blockers} == {"0", "1"}
    assert "One sample alone fails" in report.notes[0]


def test_checkpointing_is_named():
    (blocker,) = found(Layer(lambda x: checkpoint(torch.sin, x, use_reentrant=False)), "grad")
    assert blocker.operator == "utils.checkpoint.checkpoint"


def test_the_fallback_of_a_custom_operator():
    with torch.library._scoped_library("checked", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CPU")
        (blocker,) = found(nn.Sequential(Layer(), Layer(lambda x: torch.ops.checked.twice(x))), "vmap")
    assert (blocker.cause, blocker.kernel, blocker.module) == ("fallback", "checked::twice", "1")


@pytest.mark.torch_release("2.13.0")
def test_every_layer_on_the_fast_path_is_listed():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 3).eval()
    first = found(encoder, "jvp", rows(2, 3, 8))[0]
    assert (first.cause, first.modules) == ("fast_path", ("layers.0", "layers.1", "layers.2"))


def test_the_outcome_comes_from_a_run_without_instruments():
    seen = []

    class Watchful(Layer):
        def forward(self, x):
            if torch._C._are_functorch_transforms_active():
                hooked = bool(
                    self._forward_hooks or self._forward_pre_hooks or nn.modules.module._global_forward_pre_hooks
                )
                seen.append((torch.overrides.has_torch_function((x,)), hooked))
            return F.dropout(super().forward(x))

    assert check(Watchful(), rows(), transforms="vmap", fixes=False)["vmap"].outcome == "raises"
    assert seen == [(False, False)]
