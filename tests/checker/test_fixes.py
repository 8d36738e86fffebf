"""Each printed fix is pasted here as a user would paste it."""

import pytest
import torch
from torch import nn

from opmatrix import check, diagnose
from tests.checker.parts import Layer, rows


def paste(fix, model, statement):
    hole = "...  # run the transform here"
    code = fix.code.replace(hole, statement) if hole in fix.code else f"{fix.code}\n{statement}"
    namespace = {"__name__": "pasted", "model": model}
    exec(code, namespace)
    return namespace["result"]


def test_randomness():
    model = nn.Sequential(Layer(), nn.Dropout())
    (fix,) = check(model, rows(), transforms="vmap,jacfwd,hessian").fixes
    assert (fix.remedies, set(fix.outcomes.values())) == (("randomness_different",), {"works"})
    statement = "result = vmap(model)(torch.ones(3, 4)), jacfwd(model)(torch.ones(4))"
    assert [each.shape for each in paste(fix, model, statement)] == [(3, 4), (4, 4)]


def test_shared_randomness_comes_last():
    fixes = check(lambda x: x + torch.empty(4).normal_(), rows(), transforms="vmap").fixes
    assert [fix.remedies for fix in fixes] == [("polyfill", "randomness_different"), ("randomness_same",)]


def test_batch_norm():
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2))
    (fix,) = check(model, rows(3, 2, 4), transforms="grad,per_sample_grad").fixes
    assert (fix.remedies, set(fix.outcomes.values())) == (("polyfill",), {"works"})
    per_sample = "result = torch.func.vmap(torch.func.grad(lambda x: model(x).sum()))(torch.randn(3, 1, 2, 4))"
    assert paste(fix, model, per_sample).shape == (3, 1, 2, 4)


@pytest.mark.torch_release("2.13.0")
def test_a_combination():
    model = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    report = check(model, rows(2, 3, 8), transforms="grad,jvp")
    first, fix = report["jvp"].fixes
    assert first.remedies == ("polyfill",)
    assert (set(fix.remedies), report["grad"].fixes) == ({"no_fast_path", "math_attention"}, ())
    statement = "result = torch.func.jvp(model.requires_grad_(False), (torch.ones(2, 3, 8),), (torch.ones(2, 3, 8),))"
    try:
        assert paste(fix, model, statement)[1].shape == (2, 3, 8)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def test_a_fix_that_does_not_help_is_not_offered():
    report = check(lambda row: row[row > 0], torch.ones(3, 4).tril(), transforms="vmap")  # the lengths differ
    assert (report["vmap"].outcome, report.fixes) == ("raises", ())
    assert "polyfill" not in str(report)


def test_the_polyfill_comes_first_in_the_fixes_and_the_advice():
    report = check(Layer(lambda x: x if x.sum() > 0 else -x), rows(), transforms="vmap")
    assert (report.fixes[0].remedies, report.fixes[0].outcomes) == (("polyfill",), {"vmap": "works"})
    assert "opmatrix.polyfill()" in report["vmap"].blockers[0].advice[0]


@pytest.mark.filterwarnings("ignore::opmatrix.system.errors.OpmatrixWarning")
def test_what_works_only_in_a_loop_is_told_apart():
    def through_numpy(row):
        return torch.from_numpy(row.numpy().cumsum())

    report = check(through_numpy, rows(), transforms="vmap")
    assert (report.fixes[0].in_a_loop, "vmap (raises -> works, in a loop)" in str(report)) == (("vmap",), True)
    checked = check(through_numpy, rows(), transforms="vmap", polyfill=True)
    with diagnose(polyfill=True) as diagnosed:
        torch.vmap(through_numpy)(*rows())
    for report, result in ((checked, checked["vmap"]), (diagnosed, diagnosed.calls[0])):
        assert (result.in_a_loop, report.passed(), report.passed(strict=True)) == (True, True, False)
        assert "works, in a loop" in str(report)


@pytest.mark.torch_release("2.13.0")
def test_a_fallback_has_its_cost_and_the_polyfill_its_rules():
    model, args = nn.LSTM(2, 2, batch_first=True), rows(2, 3, 2)
    report = check(model, args, transforms="per_sample_grad")
    cost = report["per_sample_grad"].cost
    assert min(cost.seconds, cost.loop_seconds, cost.fixed_seconds) > 0
    assert ("the time of a loop" in str(report), report.fixes[0].rules) == (True, ("recurrent",))
    assert check(model, args, transforms="per_sample_grad", polyfill=True).passed(strict=True)


@pytest.mark.torch_release("2.13.0")
def test_a_fix_is_judged_against_the_model_without_it():
    def attend(q):
        return nn.functional.scaled_dot_product_attention(q, q, q) + torch.backends.cuda.flash_sdp_enabled()

    first, last = check(attend, rows(1, 2, 3, 4), transforms="jvp").fixes
    assert (first.remedies, last.remedies, last.changes_meaning) == (("polyfill",), ("math_attention",), True)
    assert "an output is now" in last.changes[-1]
