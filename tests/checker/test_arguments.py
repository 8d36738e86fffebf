from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from opmatrix import OpmatrixError, check
from opmatrix.model.checks import ModelError
from tests.checker.parts import Layer, OldStyleSquare, outcomes, rows


def shapes_under_vmap(wrap, args, kwargs=None, **options):
    seen = []

    def function(*args, **kwargs):
        if torch._C._are_functorch_transforms_active():
            seen.append([tuple(each.shape) for each in (*args, *kwargs.values())])
        return args[0] * 2

    check(wrap(function), args, kwargs, "vmap", **options)
    return seen[0]


def as_module(function):
    return type("Module", (nn.Module,), {"forward": staticmethod(function)})()


def test_a_module_sees_a_batch_of_one_and_a_function_a_sample():
    assert shapes_under_vmap(as_module, rows()) == [(1, 4)]
    assert shapes_under_vmap(lambda function: function, rows()) == [(4,)]
    assert shapes_under_vmap(as_module, rows(), batch_of_one=False) == [(4,)]


@pytest.mark.parametrize(
    ("in_dims", "expected"),
    [
        (0, [(1, 4), (1, 4), (5, 4)]),
        (-1, [(3, 1), (3, 1), (5, 1)]),
        ((0, None), [(1, 4), (3, 4), (5, 4)]),
        ({0: 1, 1: None, "mask": 1}, [(3, 1), (3, 4), (5, 1)]),
    ],
)
def test_in_dims(in_dims, expected):
    assert shapes_under_vmap(as_module, (*rows(), *rows()), {"mask": torch.ones(5, 4)}, in_dims=in_dims) == expected


@dataclass(frozen=True)
class Batch:
    features: torch.Tensor
    extras: dict


def test_nested_inputs_and_outputs():
    def function(batch, *, more):
        total = batch.features * batch.extras["weights"][0] + more["offset"]
        return {"total": (total, None), "object": SimpleNamespace(count=(total > 0).sum(), text="x")}

    args, kwargs = (Batch(*rows(), {"weights": list(rows())}),), {"more": UserDict(offset=rows()[0])}
    report = check(function, args, kwargs, "grad,vmap,per_sample_grad,jvp,hessian")
    assert all(result.outcome == "works" and result.compared_with for result in report.results.values())


def test_the_loss_is_the_outputs_own_or_the_given_one():
    def function(x):
        return {"loss": x.sum(), "other": torch.special.zeta(x.abs() + 2, 2.0)}  # which has no derivative

    assert check(function, rows(), transforms="grad").passed()
    assert not check(function, rows(), transforms="grad", loss=lambda output: output["other"].sum()).passed()


def test_wrt():
    model = nn.Sequential(Layer(), nn.Identity())
    model.register_forward_pre_hook(lambda module, args: torch.special.zeta(args[0].abs() + 2, 2.0))
    found = [check(model, rows(), transforms="grad", wrt=wrt).passed() for wrt in (None, "inputs", "all")]
    assert found == [True, False, False]


def test_a_function_of_integers_is_differentiated_by_the_modules_that_it_uses():
    table = nn.Embedding(5, 4)
    report = check(lambda ids: table(ids), torch.tensor([[1], [2]]), transforms="per_sample_grad,jvp")
    assert all(result.compared_with for result in report.results.values())
    assert "by the parameters" in report.notes[0]


def test_transforms_that_do_not_apply_are_listed():
    report = check(lambda row: row.sum(), (torch.ones(2, 3, dtype=torch.long),))
    assert outcomes(report) == {"vmap": "works", "export": "works"}
    assert report.skipped == dict.fromkeys(
        ("grad", "per_sample_grad", "jvp", "hvp"), "there are no floating-point inputs"
    )


def test_a_model_that_fails_by_itself():
    with pytest.raises(ModelError, match=r"Layer fails without any transform, at .*parts.py:\d+: .*shapes") as caught:
        check(Layer(OldStyleSquare.apply), rows(3, 5))
    assert isinstance(caught.value.__cause__, RuntimeError)


def nested(depth):
    value = rows()
    for _ in range(depth):
        value = (value,)
    return value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transforms": "jpv"}, "Did you mean .*jvp"),
        ({"transforms": []}, "no transform to check"),
        ({"model": Layer}, "Pass an instance"),
        ({"args": {"x": 1}}, "args must be a tuple"),
        ({"args": nested(2000)}, "nested more than 64 deep"),
        ({"kwargs": ["grad"]}, "kwargs must be a dict"),
        ({"model": lambda x: x.to("meta")}, "Use a real device"),
        ({"wrt": "weights"}, "parameters, inputs and all"),
        ({"randomness": "any"}, "error, different and same"),
        ({"in_dims": {"mask": None}}, "'mask', which holds no tensor"),
        ({"in_dims": (2,)}, "along dimension 2"),
        ({"in_dims": "0"}, "Give a dimension"),
        ({"in_dims": (None,), "transforms": "vmap"}, "vmap does not apply"),
        ({"loss": lambda output: output}, "no dimensions"),
        ({"loss": lambda output: output.missing}, "the loss fails without any transform"),
        ({"transforms": "jacfwd", "max_jacobian": 399}, "400 entries, above the limit of 399"),
        ({"model": nn.Linear(4, 1000), "transforms": "hessian"}, "25,000,000 entries, above the limit of 10,000,000"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(OpmatrixError, match=message):
        check(**{"model": Layer(), "args": rows(), **options})
