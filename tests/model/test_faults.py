"""Which failures are one fault, in which order faults come, and that every command agrees on both."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from opmatrix import OperatorSet
from opmatrix.model.causes import Cause, Scope, Severity
from opmatrix.model.faults import all_faults, builds_on, failures_behind
from opmatrix.model.records import Declaration, FoundTest, Measurement, SkipLists
from opmatrix.views.wording import CAUSE_WORDS
from tests.builders import at_edges, failed, issue, passed, write_snapshot


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def matrix(cells, evidence="both", **options):
    """The operators are used less and less, in the order given."""
    usage = {name: len(cells) - position for position, name in enumerate(cells)}
    path = write_snapshot(Path("s.json"), cells, usage=usage, **options)
    return OperatorSet.from_names(cells, snapshot=path, evidence=evidence).matrix()


def faults(cells, **options):
    return all_faults(matrix(cells, **options))


def test_a_fault_is_a_cause_and_a_root_whatever_the_message():
    found = faults(
        {
            "a": {"jvp": failed(message="one", root="lu"), "vjp": failed("wrong_result", root="lu")},
            "b": {"vmapjvp": failed(message="two", root="lu"), "vmap": failed(message="one", root="other")},
        }
    )
    assert [(fault.root, fault.operators, fault.transforms) for fault in found] == [
        (("wrong_result", "lu"), ("a",), ("vjp",)),
        (("raises", "lu"), ("a", "b"), ("jvp", "vmapjvp")),
        (("raises", "other"), ("b",), ("vmap",)),
    ]


def test_the_worst_comes_first_and_then_the_most_used():
    cells = {
        "slow": failed("fallback"),
        "error": failed(),
        "rare_error": failed(),
        "kernel": failed("missing_kernel"),
        "crash": failed("crash"),
        "dtype": failed("wrong_result", severity=Severity.DTYPE),
        "value": failed("wrong_result"),
    }
    found = faults({name: {"vmap": cell} for name, cell in cells.items()})
    expected = ["value", "crash", "error", "rare_error", "kernel", "slow", "dtype"]
    assert [fault.operators[0] for fault in found] == expected


def test_what_hits_a_usual_call_comes_before_any_corner():
    corner = {"scope": Scope.CORNER}
    cells = {
        "dtype": failed("wrong_result", severity=Severity.DTYPE, scope=Scope.ALWAYS),
        "rare_error": failed(**corner),
        "rare_crash": failed("crash", **corner),
        "rare_value": failed("wrong_result", severity=Severity.VALUE, **corner),
        "slow": failed("fallback", scope=Scope.ALWAYS),
        "error": failed(scope=Scope.COMMON),
        "nan": failed("wrong_result", severity=Severity.NAN, scope=Scope.COMMON),
    }
    found = faults({name: {"vmap": cell} for name, cell in cells.items()})
    expected = ["nan", "error", "slow", "rare_value", "rare_crash", "rare_error", "dtype"]
    assert [fault.example.operator for fault in found] == expected
    assert [fault.example.operator for fault in found if fault.is_wrong_result] == ["rare_value"]


def test_the_example_is_an_ordinary_call_under_the_simplest_transform():
    wrong = failed("wrong_result", root="lu")
    [fault] = faults({"a": {"jvp": at_edges(issue(root="lu"))}, "b": {"fast_vmapjvp": wrong, "vmapjvp": wrong}})
    assert (fault.example.operator, fault.example.transform, fault.triggers) == ("b", "vmapjvp", ())


@pytest.mark.parametrize(
    ("with_rule", "expected"),
    [
        (passed(edges=True, rules=("det",)), ("det",)),
        (passed(rules=("det",)), ()),
        (passed(edges=True, rules=("det",), issues=(issue("raises"),)), ()),
        (Measurement(inconclusive=1, edges=True, rules=("det",)), ()),
    ],
)
def test_a_polyfill_helps_only_where_it_was_measured_to(with_rule, expected):
    [fault] = faults({"det": {"jvp": at_edges(issue())}}, polyfilled={"det": {"jvp": with_rule}})
    assert fault.polyfills == expected


def test_what_is_by_design_comes_last_and_hides_no_wrong_value():
    dynamic = failed(reason=Cause.DATA_DEPENDENT)
    cells = {"vmap": replace(dynamic, issues=(issue("wrong_result"), issue("raises", "sparse")))}
    assert [fault.kind for fault in faults({"nonzero": cells})] == ["corner_value", "by_design"]
    assert [fault.cause for fault in faults({"other": cells})] == ["raises", "wrong_result", "raises"]


def test_a_no_waits_for_every_kernel_that_its_cell_lists():
    def lacking(*kernels):
        return failed(kernels=kernels, reason=Cause.NO_FORWARD_AD, kernel="aten::a")

    cells = {"vmapjvp": lacking("aten::a", "aten::b"), "fast_vmapjvp": lacking("aten::a", "aten::b", "aten::slow")}
    [row] = matrix({"x": cells}).rows
    assert list(failures_behind(row, "fast_vmapjvp", row.cells["fast_vmapjvp"])) == [
        ("raises", "no_forward_ad of aten::a"),
        ("raises", "no_forward_ad of aten::b"),
        ("fallback", "fallback of aten::slow"),
    ]


def test_a_declared_no_takes_the_faults_of_what_it_builds_on():
    comments = {"test_vjp": "", "test_vmap_exhaustive": "Batching rule not implemented for aten::x", "test_jvp": ""}
    tests = [*comments, "test_vmapvjp"]
    entries = tuple(Declaration("xfail", "x", test=test, reason=comments.get(test, "")) for test in tests)
    [row] = matrix({"x": {}}, "declared", skip_lists=SkipLists(("t.py",), (), entries)).rows
    roots = {name: [root for _, root in failures_behind(row, name, cell)] for name, cell in row.cells.items()}
    assert {name: found for name, found in roots.items() if found} == {
        "vjp": ["x under vjp"],
        "vmap": ["no_batching_rule of aten::x"],
        "vmapvjp": ["x under vjp", "no_batching_rule of aten::x"],
        "jvp": ["x under jvp"],
    }


@pytest.mark.parametrize(
    ("test", "comment", "reason"),
    [
        ("test_op_has_batch_rule", "", "no_batching_rule"),
        ("test_vmap_exhaustive", "aten::x is flaky", "other"),
        ("test_vmap_exhaustive", "vmap: We do not yet support this", "no_batching_rule"),
    ],
)
def test_a_declared_no_is_the_operators_own_unless_its_comment_says_what_a_kernel_lacks(test, comment, reason):
    skip_lists = SkipLists(
        ("t.py",),
        (FoundTest("test_vmap_exhaustive", "t.py", 1),),
        (Declaration("skip", "x", test=test, reason=comment),),
    )
    [row] = matrix({"x": {}}, "declared", skip_lists=skip_lists).rows
    [failure] = [found for name, cell in row.cells.items() for found in failures_behind(row, name, cell).values()]
    assert (failure.cause, failure.reason, failure.kernel) == ("xfail", reason, "")


@pytest.mark.parametrize(
    ("transform", "simpler", "expected"),
    [
        ("vmap(grad)", "vjp", True),
        ("fast_vmapjvp", "vmap", True),
        ("vmapjvp", "fast_vmap", False),
        ("vjpvmap", "vmapvjp", False),
    ],
)
def test_what_a_transform_builds_on(transform, simpler, expected):
    assert builds_on(transform, simpler) is expected


def test_every_cause_has_its_words():
    assert set(CAUSE_WORDS) == set(Cause)


def test_the_commands_split_an_operator_into_the_same_faults(cli):
    """The messages suggest the opposite grouping, so a command that went by them would show."""
    cells = {
        "vjp": failed(message="alike", repro="one", root="reverse"),
        "jvp": failed(message="alike", repro="one", root="forward"),
        "vmapvjp": failed(message="two", repro="two", root="reverse"),
        "vmapjvp": failed(message="two", repro="two", root="forward"),
    }
    write_snapshot(Path("b.json"), {"x": cells})
    expected = {("vjp", "vmapvjp"), ("jvp", "vmapjvp")}

    def document(*command):
        return json.loads(cli(*command, "--snapshot", "b.json", "--format", "json").stdout)

    assert {tuple(gap["transforms"]) for gap in document("gaps")["gaps"]} == expected
    assert {tuple(found["transforms"]) for found in document("explain", "x")["operator"]["failures"]} == expected
    assert {tuple(fault["transforms"]) for fault in document("summary")["faults"]} == expected
    body = cli("issue", "--body-file", "new.md", "--create", "--snapshot", "b.json").stdout
    assert body.count("- [ ] ") == len(expected)
