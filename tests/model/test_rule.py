"""Overrides and measurements in the cell rule, and how they give way to the declared lines."""

import pytest

from opmatrix.model.declared import DeclaredRule
from opmatrix.model.exemptions import Exemption
from opmatrix.model.names import Names
from opmatrix.model.records import Declaration, FoundTest, Measurement, SkipLists
from opmatrix.model.rule import CellRule
from opmatrix.model.transforms import TRANSFORMS
from opmatrix.model.verdict import Support
from tests.builders import catalog, failed, issue, opinfo, passed

NAMES = Names(catalog([opinfo("op")], {"bare": 1}))
TESTED = SkipLists(("t.py",), (FoundTest("test_jvp", "t.py", 1),), ())
XFAILED = SkipLists(TESTED.files, TESTED.tests, (Declaration("xfail", "op", "", test="test_jvp"),))


def cell(measurement=None, skip_lists=None, exempt=None, evidence="both", row="op", polyfilled=None):
    exemptions = {(row, "jvp"): Exemption((row,), ("jvp",), "Why.", "f:1", False, Support(exempt))} if exempt else {}
    measurements = {row: {"jvp": measurement}} if measurement else {}
    with_rules = {row: {"jvp": polyfilled}} if polyfilled else {}
    rule = CellRule(NAMES, evidence, DeclaredRule(NAMES, skip_lists, "cpu"), measurements, exemptions, with_rules)
    return rule.cell(row, TRANSFORMS["jvp"])


def words(verdict):
    return f"{verdict.support} {verdict.source} {verdict.cause}"


@pytest.mark.parametrize(
    ("measurement", "expected"),
    [
        *((failed(cause), f"no measured {cause}") for cause in ("wrong_result", "crash", "raises", "fallback")),
        (Measurement(not_differentiable=2), "yes measured not_differentiable"),
        (Measurement(passed=1, inconclusive=5, not_differentiable=1), "yes measured passed"),
        (Measurement(inconclusive=3), "unknown none untested"),
        (Measurement(), "unknown none untested"),
        (Measurement(passed=2, timed_out=True), "unknown none timeout"),
        (None, "unknown none untested"),
    ],
)
def test_measured_lines(measurement, expected):
    assert words(cell(measurement).verdict) == expected


def test_a_no_is_partial_when_some_samples_passed():
    assert not cell(failed()).verdict.partial
    verdict = cell(failed(passed=2, kernels=["aten::op"], call="op(x)", message="boom")).verdict
    assert (verdict.support, verdict.partial, verdict.kernels, verdict.detail) == (
        "no",
        True,
        ("aten::op",),
        "op(x): boom",
    )


def test_conditions_reach_the_verdict():
    assert cell(Measurement(passed=1, conditions=("c",))).verdict.conditions == ("c",)


def test_a_note_on_method_is_no_condition():
    verdict = cell(passed(types_only=True)).verdict
    assert (verdict.conditions, verdict.detail) == (
        (),
        "3 samples in float32: 3 passed. Judged by shape and dtype alone.",
    )


@pytest.mark.parametrize("drops", [False, True])
def test_nothing_to_differentiate_warns_where_the_true_derivative_is_not_zero(drops):
    verdict = cell(Measurement(not_differentiable=2, drops_derivative=drops)).verdict
    assert (verdict.support, verdict.drops_derivative, "silently gives 0" in verdict.detail) == ("yes", drops, drops)


@pytest.mark.parametrize("exempt", [None, "yes"])
def test_known_issues_leave_the_support_alone(exempt):
    decided = cell(passed(edges=True, issues=(issue(), issue("raises", "sparse", "boom"))), exempt=exempt)
    assert decided.verdict.support is Support.YES
    assert [(found.cause, found.trigger, found.detail) for found in decided.verdict.issues] == [
        ("wrong_result", "an exact zero in the input", "torch.op(float32[3]): differs by 1"),
        ("raises", "a sparse input", "torch.op(float32[3]): boom"),
    ]


def test_a_cell_knows_that_it_was_measured_without_edges():
    assert [cell(passed(edges=edges)).without_edges for edges in (False, True)] == [True, False]


def test_an_override_says_so_when_the_run_fails():
    hiding, needless = cell(failed(message="boom"), exempt="yes"), cell(passed(), exempt="yes")
    assert (hiding.overrides_failure, needless.overrides_failure) == (True, False)
    assert hiding.verdict.detail == "Why. This overrides a run that fails (raises): torch.op(float32[3]): boom"
    assert needless.verdict.detail == "Why."


@pytest.mark.parametrize("support", ["yes", "no", "unknown"])
@pytest.mark.parametrize("measurement", [None, passed(), failed("raises"), failed("fallback")])
def test_an_exemption_comes_first(measurement, support):
    decided = cell(measurement, XFAILED, exempt=support)
    assert words(decided.verdict) == f"{support} exemption exempt"
    assert decided.verdict.exempt == (support == "yes")
    assert decided.unexempted == cell(measurement, XFAILED).verdict


@pytest.mark.parametrize("support", ["yes", "unknown"])
@pytest.mark.parametrize("cause", ["wrong_result", "crash"])
def test_no_exemption_hides_a_wrong_result_or_a_crash(cause, support):
    assert words(cell(failed(cause), exempt=support).verdict) == f"no measured {cause}"


@pytest.mark.parametrize(
    ("evidence", "expected", "disagrees"),
    [
        ("both", "yes measured passed", True),
        ("measured", "yes measured passed", False),
        ("declared", "no declared xfail", False),
    ],
)
def test_evidence_drops_lines(evidence, expected, disagrees):
    decided = cell(passed(), XFAILED, evidence=evidence)
    assert (words(decided.verdict), decided.disagrees) == (expected, disagrees)


def test_declarations_answer_where_the_run_cannot():
    unclear = Measurement(inconclusive=1)
    assert words(cell(unclear, TESTED).verdict) == "yes declared tested"
    assert words(cell(unclear, TESTED, evidence="measured").verdict) == "unknown none untested"
    assert not cell(unclear, XFAILED).disagrees


def test_silence_is_no_disagreement():
    assert cell(failed(), TESTED).disagrees
    assert not cell(failed()).disagrees


@pytest.mark.parametrize("evidence", ["declared", "measured", "both"])
def test_no_opinfo(evidence):
    assert words(cell(None, TESTED, evidence=evidence, row="bare").verdict) == "unknown none no_opinfo"


def test_a_polyfill_is_named_only_where_it_turns_a_no_into_a_yes():
    works, fails = passed(rules=("r",)), Measurement(inconclusive=1, rules=("r",))
    pairs = [(failed(), works), (failed(), fails), (passed(), works)]
    assert [cell(plain, polyfilled=with_rule).polyfills for plain, with_rule in pairs] == [("r",), (), ()]


def test_a_run_with_the_polyfill_does_not_contradict_pytorchs_tests():
    assert [cell(passed(rules=rules), XFAILED).disagrees for rules in ((), ("r",))] == [True, False]


@pytest.mark.parametrize(
    ("evidence", "detail"),
    [("declared", "No test files were read."), ("both", "The snapshot holds no measurement of it.")],
)
def test_an_unknown_names_the_evidence_that_is_missing(evidence, detail):
    assert cell(evidence=evidence).verdict.detail == detail
