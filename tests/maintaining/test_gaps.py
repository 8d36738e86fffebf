import json
from pathlib import Path

import cmarkgfm
import pytest
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from opmatrix import OperatorSet
from opmatrix.analysis.gaps import Blocked, in_order_of_gain
from opmatrix.model.causes import Cause, Scope
from opmatrix.model.faults import all_faults
from opmatrix.model.snapshot import save_snapshot
from tests import builders
from tests.builders import at_edges, failed, issue, opinfo, write_snapshot
from tests.skiplists.support import source


def slow(*kernels):
    return failed("fallback", "vmap loops.", [f"aten::{kernel}" for kernel in kernels])


def no_formula(kernel, *fell_back):
    kernels = [f"aten::{name}" for name in (kernel, *fell_back)]
    return failed(kernels=kernels, reason=Cause.NO_FORWARD_AD, kernel=kernels[0])


@pytest.fixture
def snapshot():
    cells = {
        "cat": {},
        "histc": {"fast_vmap": slow("histc")},
        "take": {"fast_vmap": slow("put_")},
        "put": {"fast_vmap": slow("put_")},
        "ormqr": {"fast_vmap": slow("put_", "ormqr")},
        "cdist": {"jvp": no_formula("_cdist_forward"), "fast_vmapjvp": no_formula("_cdist_forward", "histc")},
        "__rpow__": {"jvp": failed("wrong_result", "got 1 | expected <b>2</b>, ask @someone", call="")},
    }
    usage = {"cat": 400, "histc": 150, "take": 100, "put": 100, "cdist": 100, "ormqr": 49, "__rpow__": 1, "new": 100}
    write_snapshot(Path("s.json"), cells, usage={**usage, "zeros": 0})
    return ["--snapshot", "s.json", "--ops", ",".join([*usage, "zeros"]), "--usage", "github"]


def steps(document):
    return [
        (
            " + ".join(f"{each['need']} {each['kernel'] or each['operator']}" for each in gap["missing"]),
            gap["operators"],
        )
        for gap in document["gaps"]
    ]


def test_text(cli, snapshot):
    assert_expected_inline(
        cli("gaps", *snapshot, "--transforms", "fast_vmap,jvp").stdout,
        """\
5 gaps in torch 2.99.0, worst first.

Wrong values
  - __rpow__ gives a wrong value in forward mode. Unlocks 0.050% of usage.
    - got 1 | expected <b>2</b>, ask @someone
    - Look first in tools/autograd/derivatives.yaml.
    - Test: pytest test/functorch/test_ops.py -k test_jvp___rpow__

Fails
  - cdist raises in forward mode. Unlocks 5.000% of usage.
    - Add a forward formula for aten::_cdist_forward in tools/autograd/derivatives.yaml.
    - Test: pytest test/functorch/test_ops.py -k test_jvp_cdist

Slow
  - put, take and ormqr fall back to a loop under vmap. Unlocks 10.000% of usage.
    - Add a batching rule for aten::put_ in aten/src/ATen/functorch/BatchRules*.cpp.
    - Test: pytest test/functorch/test_vmap.py -k test_op_has_batch_rule_put
  - histc falls back to a loop under vmap. Unlocks 7.500% of usage.
    - Add a batching rule for aten::histc in aten/src/ATen/functorch/BatchRules*.cpp.
    - Test: pytest test/functorch/test_vmap.py -k test_op_has_batch_rule_histc
  - ormqr falls back to a loop under vmap. Unlocks 2.450% of usage.
    - Add a batching rule for aten::ormqr in aten/src/ATen/functorch/BatchRules*.cpp.
    - Test: pytest test/functorch/test_vmap.py -k test_op_has_batch_rule_ormqr

Operators that need an OpInfo
operator  usage  samples
new       10.0%  none

torch 2.99.0+cpu, measured on the CPU in float32 (snapshot s.json).
9 chosen operators: 100% of all usage, ranked by PyTorch's GitHub count.
What a gap unlocks is a share of this usage, as a mean over the 2 columns. It is an upper bound: a fix can uncover
another fault.
Gaps are not the summary's faults one for one: some need several, and some are hidden behind a worse one.
2 Unknown cells (no_opinfo): give samples with --opinfos MODULE:NAME, or try your own call with opmatrix check.
""",
    )


def test_a_shared_kernel_outranks_a_more_used_operator(as_json, snapshot):
    document = as_json("gaps", *snapshot, "--transforms", "fast_vmap")
    assert steps(document) == [
        ("batching_rule aten::put_", ["put", "take"]),
        ("batching_rule aten::histc", ["histc"]),
        ("batching_rule aten::ormqr", ["ormqr"]),
    ]
    assert [gap["usage"] for gap in document["gaps"]] == [200, 150, 49]
    assert [gap["running_total"] for gap in document["gaps"]] == pytest.approx([0.2, 0.35, 0.399])
    assert document["no_opinfo"] == [{"operator": "new", "usage": 100, "own_samples": False}]


def test_a_cached_answer_is_the_fresh_one_and_follows_the_exemptions(cli, as_json, snapshot):
    fresh, cached = (cli("gaps", *snapshot, "--format", "json").stdout for _ in range(2))
    assert cached == fresh and json.loads(fresh)["no_opinfo"]
    for text, expected in (("version = 1", ["new"]), ('[factories]\nneed_no_opinfo = ["new"]', [])):
        Path("ours.toml").write_text(text, encoding="utf-8")
        lacking = as_json("gaps", *snapshot, "--exemptions", "ours.toml")["no_opinfo"]
        assert [entry["operator"] for entry in lacking] == expected


def test_the_total_is_the_summarys_no_share(cli, as_json, snapshot):
    summary = json.loads(cli("summary", *snapshot, "--format", "json").stdout)["summary"]
    document = as_json("gaps", *snapshot)
    assert steps(document)[0] == ("wrong_result __rpow__", ["__rpow__"])
    assert document["gaps"][-1]["running_total"] == pytest.approx(
        sum(each["usage"]["no"] for each in summary.values()) / 9
    )


def test_a_cell_that_needs_two_fixes_counts_only_once_both_are_made(as_json, snapshot):
    assert steps(as_json("gaps", *snapshot[:2], "--ops", "cdist", "--transforms", "fast_vmapjvp")) == [
        ("batching_rule aten::histc + forward_formula aten::_cdist_forward", ["cdist"])
    ]


def test_declared_noes(as_json):
    opinfos = [opinfo("a", aliases=("alias",), supports_forward_ad=False), opinfo("b"), opinfo("c")]
    write_snapshot(Path("s.json"), {}, opinfos=opinfos, usage={"a": 3, "b": 2, "c": 1})
    fails = "fails = {\n xfail('b'),  # Batching rule not implemented for aten::b.Tensor\n skip('c'),\n}"
    Path("t.py").write_text(source("fails", fails, test="test_vmapvjp"), encoding="utf-8")
    assert steps(as_json("gaps", "--snapshot", "s.json", "--skip-list", "t.py")) == [
        ("forward_formula a", ["a", "alias"]),
        ("batching_rule aten::b.Tensor", ["b"]),
        ("passing_test c", ["c"]),
    ]


def test_markdown_keeps_names_and_messages_as_text(cli, snapshot):
    assert cli("gaps", *snapshot, "-o", "gaps.md").stdout == ""
    html = cmarkgfm.github_flavored_markdown_to_html(Path("gaps.md").read_text(encoding="utf-8"))
    assert "<code>__rpow__</code>" in html and "<strong>" not in html
    assert "got 1 | expected &lt;b&gt;2&lt;/b&gt;, ask <code>@someone</code>" in html


def test_limit_colour_and_narrow_terminals(cli, snapshot, monkeypatch):
    assert "(1 of 3 rows; --limit 0 lists all)" in cli("gaps", *snapshot, "--limit", "1").stdout
    monkeypatch.setenv("COLUMNS", "40")
    narrow = cli("gaps", *snapshot).stdout
    assert (
        max(len(line) for line in narrow.splitlines() if " " in line.strip()) <= 40 and "aten::_cdist_forward" in narrow
    )
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[" in cli("gaps", *snapshot).stdout
    monkeypatch.setenv("NO_COLOR", "1")
    assert cli("gaps", *snapshot).stdout == narrow


def test_nothing_to_do(cli, snapshot):
    assert cli("gaps", *snapshot[:2], "--ops", "cat").stdout.startswith("No gaps.\n")


ROOTS = st.tuples(st.sampled_from([Cause.FALLBACK, Cause.WRONG_RESULT]), st.sampled_from("abcd"))


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.frozensets(ROOTS, min_size=1, max_size=3)), max_size=12))
def test_each_cell_is_unlocked_once_by_the_step_that_completes_it(cells):
    blocked = [Blocked(None, str(at), None, share, dict.fromkeys(roots)) for at, (share, roots) in enumerate(cells)]
    mended = set()
    kinds = {root: int(root[0] is Cause.FALLBACK) for _, roots in cells for root in roots}
    for step, unlocked in in_order_of_gain(blocked, kinds):
        assert not step & mended
        assert unlocked == [cell for cell in blocked if set() < cell.faults.keys() - mended <= step]
        mended |= step
        # No step takes a fallback while some cell waits for wrong results alone.
        if any(map(kinds.get, step)):
            assert all(cell.faults.keys() <= mended for cell in blocked if not any(map(kinds.get, cell.faults)))
    assert all(cell.faults.keys() <= mended for cell in blocked)


def flat(result):
    assert result.exit_code == 0, result.stderr
    return " ".join(result.stdout.split())


def test_what_is_by_design_is_left_out(cli):
    dynamic = failed(reason=Cause.DATA_DEPENDENT)
    write_snapshot(Path("s.json"), {"nonzero": {"vmap": dynamic}})
    assert "No gaps. Left out: 1 No cell by design." in flat(cli("gaps", "--snapshot", "s.json"))
    assert "1 gap in torch 2.99.0" in flat(cli("gaps", "--snapshot", "s.json", "--no-exemptions"))


def test_a_kernel_that_the_device_lacks_is_one_gap(as_json):
    lacking = failed("missing_kernel", kernel="aten::erf.out")
    write_snapshot(Path("s.json"), {"erf": {"vjp": lacking, "jvp": lacking}, "gelu": {"vjp": lacking}}, device="toy")
    assert steps(as_json("gaps", "--snapshot", "s.json")) == [("kernel aten::erf.out", ["erf", "gelu"])]


def test_one_root_cause_is_one_entry(cli, as_json):
    promoted = issue(trigger="zero_dim", root="promotion")
    cells = {
        "add": {"jvp": failed("wrong_result", root="promotion")},
        "sub": {"jvp": failed("wrong_result", root="promotion")},
        "mul": {"jvp": at_edges(promoted, issue("raises", "sparse", root="sparse"))},
        "div": {"jvpjvp": at_edges(promoted, issue("raises", "sparse", root="sparse"))},
        "det": {"jvpjvp": at_edges(issue(trigger="singular"))},
    }
    write_snapshot(Path("s.json"), cells)
    document = as_json("gaps", "--snapshot", "s.json")
    assert [(gap["operators"], gap["also"]) for gap in document["gaps"]] == [(["add", "sub"], ["mul", "div"])]
    assert [gap["issue"]["operators"] for gap in document["known_issues"]] == [["det"], ["mul", "div"]]
    usual, _, corners = flat(cli("gaps", "--snapshot", "s.json")).partition("Corners")
    assert "add and sub give wrong values in forward mode. Also mul and div." in usual
    assert corners.index("with a singular matrix") < corners.index("with a sparse input")


def test_a_corner_comes_after_a_usual_call_however_much_its_operator_is_used(as_json):
    corner, usual = failed(scope=Scope.CORNER, passed=2), failed("fallback", scope=Scope.COMMON)
    write_snapshot(
        Path("s.json"), {"cat": {"vmap": corner}, "histc": {"fast_vmap": usual}}, usage={"cat": 99, "histc": 1}
    )
    assert [gap["fault"]["kind"] for gap in as_json("gaps", "--snapshot", "s.json")["gaps"]] == ["slow", "corner"]


FORMULAS, BATCHING = "tools/autograd/derivatives.yaml", "aten/src/ATen/functorch/BatchRules*.cpp"


@pytest.mark.parametrize(
    ("column", "cell", "files", "test", "needs_sample"),
    [
        ("fast_vmap", slow("x"), [BATCHING], "test_vmap.py -k test_op_has_batch_rule_linalg_x", False),
        ("vmapjvp", no_formula("x"), [FORMULAS], "test_ops.py -k test_vmapjvpall_linalg_x", False),
        ("vmapjvp", failed("wrong_result", origin="jvp"), [FORMULAS], "test_ops.py -k test_vmapjvpall_linalg_x", False),
        ("vmapvjp", failed(variant="ours"), [BATCHING, FORMULAS], "test_ops.py -k test_vmapvjp_linalg_x", True),
        ("vmap", at_edges(issue(trigger="sparse")), [], "test_vmap.py -k test_vmap_exhaustive_linalg_x", True),
        ("hessian", failed("wrong_result"), [BATCHING, FORMULAS], None, None),
    ],
)
def test_where_the_work_goes_and_which_test_covers_it(as_json, column, cell, files, test, needs_sample):
    write_snapshot(Path("s.json"), {"linalg.x": {column: cell}})
    document = as_json("gaps", "--snapshot", "s.json")
    [gap] = document["gaps"] + document["known_issues"]
    assert gap["missing"][0]["files"] == files
    assert gap["test"] == (test and {"arguments": f"test/functorch/{test}", "needs_sample": needs_sample})


def test_a_librarys_operator_is_not_sent_to_pytorchs_files(as_json):
    write_snapshot(Path("s.json"), {"ours": {"fast_vmap": slow("x")}}, opinfos=[opinfo("ours", origin="lib:op_db")])
    [gap] = as_json("gaps", "--snapshot", "s.json", "--ops", "ours")["gaps"]
    assert (gap["missing"][0]["files"], gap["test"]) == ([], None)


def test_composite_kernels_and_polyfill_rules_are_starting_points(cli):
    made = builders.snapshot({"gru": {"fast_vmap": slow("gru.input")}, "histc": {"fast_vmap": slow("histc")}})
    polyfilled = {"gru": {"fast_vmap": replace(builders.passed(), rules=("recurrent",))}}
    catalog = replace(made.catalog, composite_kernels=("aten::gru.input",))
    save_snapshot(replace(made, catalog=catalog, polyfilled=polyfilled), Path("s.json"))
    histc, _, gru = flat(cli("gaps", "--snapshot", "s.json")).partition("gru falls back")
    assert "decomposition of aten::gru.input in aten/src/ATen/functorch/BatchRulesDecompositions.cpp" in gru
    assert "opmatrix/polyfills/recurrent.py" in gru
    assert "decomposition" not in histc and "polyfill" not in histc
    with_rules = flat(cli("gaps", "--snapshot", "s.json", "--polyfill"))
    assert "with opmatrix.polyfill()" in with_rules and "gru" not in with_rules


def test_what_a_later_release_fixed_or_removed_is_left_out_unless_asked(cli, as_json, tmp_path, monkeypatch):
    (shipped := tmp_path / "shipped").mkdir()
    monkeypatch.setattr("opmatrix.model.snapshot.SHIPPED", shipped)
    formula = no_formula("cdist")
    cells = {
        "fixed": {"jvp": failed(fixed_in="2.10.0"), "vmapjvp": failed(fixed_in="2.11.0")},
        "edge": {"jvp": at_edges(issue(fixed_in="2.11.0"))},
        "removed": {"jvp": failed()},
        # The formula is there, although this cell goes on to fail for want of another.
        "cdist": {"jvp": replace(formula, failure=replace(formula.failure, fixed_in="2.10.0")), "jvpvjp": formula},
        "in_part": {"jvp": failed(fixed_in="2.10.0"), "jvpvjp": failed()},
        "unproven": {"jvp": failed()},
    }
    write_snapshot(shipped / "2.9.0.json.gz", cells, version="2.9.0")
    write_snapshot(shipped / "2.10.0.json.gz", {name: {} for name in cells}, version="2.10.0")
    write_snapshot(shipped / "2.11.0.json.gz", {name: {} for name in cells if name != "removed"}, version="2.11.0")
    document = as_json("gaps", "--snapshot", "2.9.0")
    left = {(cell["operator"], cell["transform"]) for gap in document["gaps"] for cell in gap["cells"]}
    assert (left, document["known_issues"]) == ({("in_part", "jvpvjp"), ("unproven", "jvp")}, [])
    assert "Left out: 4 that a later release has fixed or removed" in flat(cli("gaps", "--snapshot", "2.9.0"))
    document = as_json("gaps", "--snapshot", "2.9.0", "--include-fixed")
    marks = [later for gap in document["gaps"] + document["known_issues"] for later in gap["later"]]
    assert {later["operator"]: f"{later['status']} {later['release']}" for later in marks} == {
        "fixed": "fixed 2.11.0",
        "edge": "fixed 2.11.0",
        "removed": "removed 2.11.0",
        "cdist": "fixed 2.10.0",
    }
    assert "Removed in 2.11.0." in cli("gaps", "--snapshot", "2.9.0", "--include-fixed").stdout


def test_a_fallback_is_a_gap_beside_an_error_that_is_by_design():
    matrix = OperatorSet.from_names(["bincount"], snapshot="2.13.0").matrix(["vmap", "fast_vmap"])
    assert [(fault.kind, fault.cause) for fault in all_faults(matrix)] == [
        ("slow", "fallback"),
        ("by_design", "raises"),
    ]
