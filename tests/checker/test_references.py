"""What is wrong must be called wrong, and nothing else."""

import itertools

import pytest
import torch
from torch import nn

from opmatrix import check
from tests.checker.parts import Layer, custom, outcomes, rows
from tests.engine.faults import CASES

FUNCTION_TRANSFORMS = "grad,vmap,per_sample_grad,jvp,hvp,jacrev,jacfwd,hessian"


def run(model, args=None, transforms=FUNCTION_TRANSFORMS, **options):
    return check(model, args or rows(), transforms=transforms, fixes=False, **options)


def wrong(report):
    return {name for name, outcome in outcomes(report).items() if outcome == "wrong"}


def right(gradient, x):
    return 2 * gradient * x


def too_large(gradient, x):
    return 2.1 * gradient * x


@pytest.mark.parametrize(
    ("backward", "jvp", "expected"),
    [
        (right, right, set()),
        (right, too_large, {"jvp", "hvp", "jacfwd", "hessian"}),
        (too_large, right, {"grad", "per_sample_grad", "hvp", "jacrev", "hessian"}),
        (too_large, too_large, set(FUNCTION_TRANSFORMS.split(",")) - {"vmap"}),
    ],
)
def test_a_wrong_formula_spoils_the_transforms_that_use_it(backward, jvp, expected):
    report = run(nn.Sequential(Layer(), Layer(custom(torch.square, backward, jvp))))
    assert wrong(report) == expected
    blame = {(each.operator, each.module) for name in expected for each in report[name].blockers}
    assert blame == ({("Custom.apply", "1")} if expected else set())


def test_a_batching_rule_that_mixes_samples():
    mixing = custom(torch.sin, lambda g, x: g * x.cos(), vmap=lambda info, dims, x: (x.sin().flip(0), 0))
    (blocker,) = run(Layer(mixing), transforms="vmap")["vmap"].blockers
    assert (blocker.cause, blocker.operator) == ("wrong_result", "Custom.apply")


def test_a_wrong_formula_is_found_despite_dropout():
    model = nn.Sequential(nn.Dropout(), Layer(custom(torch.square, right, too_large)))
    assert wrong(run(model, transforms="grad,jvp")) == {"jvp"}


def test_a_result_that_is_wrong_with_no_wrong_call():
    def asks_for_the_transform(x):
        return x + float(torch._C._are_functorch_transforms_active())

    report = run(asks_for_the_transform, transforms="vmap,jvp")
    assert wrong(report) == {"vmap", "jvp"}
    assert report["vmap"].blockers[0].operator is None


@pytest.mark.torch_release("2.13.0")
def test_a_batching_rule_of_torchs_that_gives_the_wrong_shape():
    matrix, columns = torch.eye(4) + 1, torch.randn(3, 1, 4, 1)
    assert torch.func.vmap(lambda b: torch.linalg.solve(matrix, b))(columns).shape != columns.shape
    (blocker,) = run(lambda b: torch.linalg.solve(matrix, b) + 1, (columns,), "vmap")["vmap"].blockers
    assert (blocker.cause, blocker.operator) == ("wrong_result", "linalg.solve")


def variance_by_cancellation(x):
    return (x + 1e4).square().mean(-1) - (x + 1e4).mean(-1).square()


def ill_conditioned(x):
    hilbert = 1 / (torch.arange(4.0)[:, None] + torch.arange(4.0) + 1)
    return (x @ hilbert @ hilbert) @ torch.linalg.inv(hilbert @ hilbert)


def scaled_without_gradient(x):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True)
    return x / scale + x.detach()


HONEST = {
    "cancellation": variance_by_cancellation,
    "ill-conditioned": ill_conditioned,
    "large": lambda x: (x * 1e4).sin(),
    "kinks": lambda x: (x - x.detach()).relu() + (x * 0).abs() + x.clamp(0, 1),
    "detach": lambda x: x + (x.round() - x).detach(),
    "no_grad": scaled_without_gradient,
    "straight-through": custom(torch.round, lambda g, x: g * (x.abs() < 1), lambda t, x: t * (x.abs() < 1)),
    "clamp-through": custom(lambda x: x.clamp(-0.3, 0.3), lambda g, x: g, lambda t, x: t),
    "gradient reversal": custom(torch.clone, lambda g, x: -g, lambda t, x: -t),
    "masked nan": lambda x: torch.where(x > 0, x.sqrt(), 0.0),
    "statistics": lambda x: torch.native_layer_norm(x, (4,), None, None, 1e-5),
    "no spread": lambda x: (x, x[..., :1].std(-1)),
    "complex": torch.fft.rfft,
}


@pytest.mark.parametrize("name", HONEST)
def test_rounding_and_deliberate_gradients_are_not_wrong(name):
    assert set(outcomes(run(Layer(HONEST[name]), transforms="grad,per_sample_grad,jvp,hvp,hessian")).values()) == {
        "works"
    }


def test_padding_rows_and_shared_weights_are_not_wrong():
    model = nn.Sequential(nn.Embedding(5, 4, padding_idx=0), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    assert set(outcomes(run(model, (torch.tensor([[0, 1], [2, 0]]),))).values()) == {"works"}


def test_operators_for_symmetric_matrices_are_not_wrong():
    factor = torch.randn(2, 3, 3)
    report = run(lambda a: (torch.linalg.cholesky(a), torch.linalg.eigvalsh(a)), (factor @ factor.mT + torch.eye(3),))
    assert not wrong(report)


def test_an_operator_for_log_probabilities_is_not_wrong():
    targets = torch.tensor([[1, 2], [3, 1]])
    log_probabilities = torch.randn(6, 2, 4).log_softmax(-1)
    lengths = torch.tensor([6, 6]), torch.tensor([2, 2])
    result = run(lambda x: nn.functional.ctc_loss(x, targets, *lengths), (log_probabilities,), "grad")["grad"]
    assert (result.outcome, result.compared_with) == ("works", ("ordinary autograd", "finite differences"))


def test_a_wrong_formula_is_found_at_log_probabilities():
    report = run(
        Layer(custom(torch.square, too_large, right)), (torch.randn(3, 4).log_softmax(-1),), "grad", wrt="inputs"
    )
    assert wrong(report) == {"grad"}


def test_floating_point_labels_are_not_wrong():
    assert not wrong(run(nn.HingeEmbeddingLoss(), (torch.rand(3, 4), torch.randn(3, 4).sign())))


def test_a_result_that_is_nan_throughout_is_not_judged():
    result = run(lambda x: x * torch.nan, transforms="grad")["grad"]
    assert (result.outcome, result.compared_with) == ("works", ())
    assert "not finite" in result.notes[0]


def test_a_tangent_that_is_nan_where_the_derivative_exists():
    loses_its_tangent = custom(torch.square, right, lambda t, x: t * torch.nan)
    assert wrong(run(Layer(loses_its_tangent), transforms="grad,jvp")) == {"jvp"}


def test_half_precision_is_not_wrong():
    assert not wrong(run(Layer().bfloat16(), (torch.randn(3, 4).bfloat16(),)))


def test_a_function_that_writes_to_its_argument_is_not_wrong():
    assert outcomes(run(lambda x: x.mul_(2).sin(), transforms="vmap,jvp")) == {"vmap": "works", "jvp": "works"}


def test_a_sound_model_is_compared_with_every_reference():
    report = run(Layer())
    assert {name: result.compared_with for name, result in report.results.items()} == {
        name: ("a loop",) if name in ("vmap", "per_sample_grad") else ("ordinary autograd", "finite differences")
        for name in FUNCTION_TRANSFORMS.split(",")
    }


def test_randomness_that_prevents_a_comparison_is_said():
    result = run(nn.Sequential(Layer(), nn.Dropout()), transforms="vmap", randomness="different")["vmap"]
    assert (result.outcome, result.compared_with) == ("works", ())
    assert "random" in result.notes[0]


def test_a_model_that_never_repeats_itself_is_not_judged():
    counter = itertools.count(1)
    result = run(lambda x: x * next(counter), transforms="grad")["grad"]
    assert (result.outcome, result.compared_with) == ("works", ())
    assert "Two plain runs differ" in result.notes[0]


@pytest.mark.parametrize("name", CASES)
def test_the_engines_table(name):
    case = CASES[name]
    x = torch.randn(3, 4, dtype=case.dtype)
    expected = dict.fromkeys(case.wrong, "wrong") | dict.fromkeys(case.works, "works")
    assert outcomes(run(case.function, (x,), list(expected))) == expected


def test_a_pullback_that_mixes_samples_is_not_excused_as_rounding():
    mixing = custom(torch.sin, None, vmap=lambda info, dims, x: (x.sin().flip(0), 0))
    _, pullback = torch.func.vjp(custom(torch.cos, lambda g, x: mixing(g) * x), torch.randn(4))
    assert wrong(run(pullback, transforms="vmap")) == {"vmap"}


def test_a_value_that_loses_its_digits_only_under_a_derivative_is_wrong():
    def area(m):
        if not torch._C._are_functorch_transforms_active():
            return torch.linalg.det(m)
        return (m[0] * torch.linalg.cross(m[1], m[2])).sum()  # which cancels

    triangle = torch.tensor([[10000.1, 20000.2, 1], [10001.3, 20000.9, 1], [10000.4, 20001.7, 1]])
    assert wrong(run(area, (triangle,), "jvp,grad")) == {"jvp", "grad"}
