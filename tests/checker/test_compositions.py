"""Names, expressions, `ensemble`, `compile` and `wrt`."""

import pytest
import torch
from torch import nn

from opmatrix import OpmatrixError, check
from opmatrix.model.transforms import NAMES
from tests.checker.parts import Layer, custom, outcomes, rows

EXPRESSIONS = ("grad(grad)", "grad(vmap)", "jvp(ensemble)", "ensemble(vmap(grad))", "vmap(vmap(jacrev(grad)))")


def test_every_name_works_on_a_sound_model():
    names = [*(name for name in NAMES if name not in ("compile", "export")), *EXPRESSIONS]
    report = check(nn.Sequential(nn.Linear(2, 1), nn.Tanh()), rows(2, 2), transforms=names)
    assert outcomes(report) == dict.fromkeys(names, "works")
    assert all(result.compared_with for result in report.results.values())


@pytest.mark.torch_release("2.13.0")
def test_a_fast_name_forbids_the_fallback():
    report = check(lambda x: x.histc(3), rows(), transforms="vmap,fast_vmap", fixes=False)
    assert (outcomes(report), report.passed()) == ({"vmap": "fallback", "fast_vmap": "raises"}, False)


def test_functionalize_is_compared_with_a_plain_run():
    def writes(x):
        y = x.clone()
        y[:, 0].mul_(2)
        return y.sin()

    names = ["functionalize", "grad(functionalize)", "functionalize(grad)"]
    assert outcomes(check(writes, rows(), transforms=names)) == dict.fromkeys(names, "works")
    assert outcomes(check(lambda x: x * x.tolist()[0][0], rows(), transforms="functionalize", fixes=False)) == {
        "functionalize": "raises"
    }


def test_nested_vmaps_take_further_dimensions_where_there_are_any():
    seen = set()

    def norm(vector):
        seen.add(vector.dim() if torch._C._are_functorch_transforms_active() else None)
        return vector.dot(vector)

    assert check(norm, rows(2, 3, 4), transforms="vmap(vmap)").notes == ()
    assert "two orders of the batch" in check(norm, rows(), transforms="vmap(vmap)").notes[0]
    assert seen == {1, None}


def test_an_ensemble_has_members_that_differ():
    mixing = custom(torch.sin, lambda g, x: g * x.cos(), vmap=lambda info, dims, x: (x.sin().flip(dims[0]), dims[0]))
    (blocker,) = check(Layer(mixing), rows(), transforms="ensemble")["ensemble"].blockers
    assert (blocker.cause, blocker.operator) == ("wrong_result", "Custom.apply")
    with pytest.raises(OpmatrixError, match="no parameters to stack"):
        check(torch.sin, rows(), transforms="ensemble")


def test_compile_is_compared_with_the_eager_run():
    def drifts(x):
        return x + float(torch.compiler.is_compiling())

    assert outcomes(check(drifts, rows(), transforms="compile", compile_backend="eager", fixes=False)) == {
        "compile": "wrong"
    }
    with pytest.raises(OpmatrixError, match=r"no backend 'aot_eagre'. Did you mean aot_eager"):
        check(drifts, rows(), transforms="compile", compile_backend="aot_eagre")


def test_only_the_models_own_graph_break_is_reported():
    def notes(model, *args):
        return check(model, *args, "compile(vmap)", compile_backend="eager")["compile(vmap)"].notes

    assert notes(lambda batch, *, scale: {"y": [batch["x"].sin() * scale]}, ({"x": rows()[0]},), {"scale": 2}) == ()
    assert "broke the graph" in notes(lambda x: torch._dynamo.graph_break() or x.sin(), rows(), None)[0]


class Adapted(nn.Module):
    """Only `base` and `y` lead to an operator that has no derivative."""

    def __init__(self):
        super().__init__()
        self.base, self.lora_a = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)

    def forward(self, x, y, steps):
        return self.lora_a(x) + torch.special.zeta(self.base(y).abs() + 2, 2.0)


@pytest.mark.parametrize(
    ("wrt", "passes"),
    [("lora_*", True), ("x", True), ("0,*_a.bias", True), ("y", False), (["x", "base"], False), ("*.weight", False)],
)
def test_wrt_by_glob(wrt, passes):
    args = (*rows(), *rows(), torch.ones(3, dtype=torch.long))
    assert check(Adapted(), args, transforms="grad", wrt=wrt, fixes=False).passed() is passes


@pytest.mark.parametrize(
    ("wrt", "message"), [("lora_b.weight", "Did you mean lora_a.weight"), ("steps", "no derivative")]
)
def test_wrt_that_names_nothing_to_differentiate(wrt, message):
    with pytest.raises(OpmatrixError, match=message):
        check(Adapted(), (*rows(), *rows(), torch.ones(3, dtype=torch.long)), transforms="grad", wrt=wrt)


def test_the_size_limit_counts_the_batch():
    with pytest.raises(OpmatrixError, match="400 entries, above the limit of 399"):
        check(lambda point: point.sin().sum(), rows(100, 2), transforms="vmap(hessian)", max_jacobian=399)
