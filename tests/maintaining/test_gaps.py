import json
from pathlib import Path

import cmarkgfm
import pytest
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from opmatrix.analysis.gaps import Blocked, in_order_of_gain
from opmatrix.model.causes import Cause
from opmatrix.model.records import Measurement
from opmatrix.model.snapshot import save_snapshot
from tests import builders
from tests.builders import at_edges, failed, issue, opinfo, passed, write_snapshot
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
        "__rpow__": {"jvp": failed("wrong_result", "got 1 | expected <b>2</b>, ask @someone")},
    }
    usage = {"cat": 400, "histc": 150, "take": 100, "put": 100, "cdist": 100, "ormqr": 49, "__rpow__": 1, "new": 100}
    write_snapshot(Path("s.json"), cells, usage={**usage, "zeros": 0})
    return ["--snapshot", "s.json", "--ops", ",".join([*usage, "zeros"])]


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
torch 2.99.0+cpu on cpu, by float32 measurements from snapshot s.json, then declarations from the OpInfos alone.
9 operators (chosen operators), with 100% of all usage by PyTorch's GitHub count.
6 No cells in 5 gaps. A gap unlocks a share of this usage (a mean over 2 transforms).

Silently wrong results
unlocks   total  needs            in
 0.050%  0.050%  correct results  __rpow__
    Unlocks __rpow__ under jvp. torch.op(float32[3]): got 1 | expected <b>2</b>, ask @someone

Gaps, by the usage that closing them unlocks
unlocks    total  needs            in
10.000%  10.050%  batching rule    aten::put_
    Unlocks put, take under fast_vmap.
 7.500%  17.550%  batching rule    aten::histc
    Unlocks histc under fast_vmap.
 5.000%  22.550%  forward formula  aten::_cdist_forward
    Unlocks cdist under jvp.
 2.450%  25.000%  batching rule    aten::ormqr
    Unlocks ormqr under fast_vmap.

Operators with no OpInfo
operator  uses  samples
new        100  none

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
    assert "(1 of 4 rows; --limit 0 lists all)" in cli("gaps", *snapshot, "--limit", "1").stdout
    monkeypatch.setenv("COLUMNS", "40")
    narrow = cli("gaps", *snapshot).stdout
    assert max(map(len, narrow.splitlines())) <= 40 and "aten::_cdist_forward" in narrow
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[" in cli("gaps", *snapshot).stdout
    monkeypatch.setenv("NO_COLOR", "1")
    assert cli("gaps", *snapshot).stdout == narrow


def test_nothing_to_do(cli, snapshot):
    assert "No cell is No." in cli("gaps", *snapshot[:2], "--ops", "cat").stdout


ROOTS = st.tuples(st.sampled_from([Cause.FALLBACK, Cause.WRONG_RESULT]), st.sampled_from("abcd"))


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.frozensets(ROOTS, min_size=1, max_size=3)), max_size=12))
def test_each_cell_is_unlocked_once_by_the_step_that_completes_it(cells):
    blocked = [Blocked(None, str(at), None, share, dict.fromkeys(roots)) for at, (share, roots) in enumerate(cells)]
    mended, wrong = set(), []
    for step, unlocked in in_order_of_gain(blocked):
        assert not step & mended
        assert unlocked == [cell for cell in blocked if set() < cell.failures.keys() - mended <= step]
        mended |= step
        wrong.append(any(cause is Cause.WRONG_RESULT for cause, _ in step))
    assert all(cell.failures.keys() <= mended for cell in blocked)
    assert wrong == sorted(wrong, reverse=True)


def flat(result):
    assert result.exit_code == 0, result.stderr
    return " ".join(result.stdout.split())


def test_what_is_by_design_is_left_out(cli):
    dynamic = failed(reason=Cause.DATA_DEPENDENT)
    write_snapshot(Path("s.json"), {"nonzero": {"vmap": dynamic}})
    assert "No gaps. Left out as by design: 1 No cell." in flat(cli("gaps", "--snapshot", "s.json"))
    assert "1 No cell in 1 gap" in flat(cli("gaps", "--snapshot", "s.json", "--no-exemptions"))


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
    assert [(gap["operators"], gap["also"]) for gap in document["gaps"]] == [(["add", "sub"], ["div", "mul"])]
    assert [gap["issue"]["operators"] for gap in document["known_issues"]] == [["det"], ["div", "mul"]]
    wrong, _, others = flat(cli("gaps", "--snapshot", "s.json")).partition("Other known issues")
    assert "In det under jvpjvp, with a singular matrix." in wrong and "with a sparse input" in others


def test_composite_kernels_and_polyfill_rules_are_starting_points(cli):
    made = builders.snapshot({"gru": {"fast_vmap": slow("gru.input")}, "histc": {"fast_vmap": slow("histc")}})
    polyfilled = {"gru": {"fast_vmap": replace(builders.passed(), rules=("recurrent",))}}
    catalog = replace(made.catalog, composite_kernels=("aten::gru.input",))
    save_snapshot(replace(made, catalog=catalog, polyfilled=polyfilled), Path("s.json"))
    gru, _, histc = flat(cli("gaps", "--snapshot", "s.json")).partition("aten::histc")
    assert "decomposition aten::gru.input" in gru and "rule recurrent (opmatrix/polyfills/recurrent.py)" in gru
    assert "composite" not in histc and "polyfill" not in histc
    with_rules = flat(cli("gaps", "--snapshot", "s.json", "--polyfill"))
    assert "on cpu with opmatrix.polyfill()," in with_rules and "gru" not in with_rules


def test_what_a_later_release_fixed_or_removed_is_marked(as_json, tmp_path, monkeypatch):
    (shipped := tmp_path / "shipped").mkdir()
    monkeypatch.setattr("opmatrix.model.snapshot.SHIPPED", shipped)
    bad, wrong, doubt = {"jvp": failed()}, {"jvp": failed("wrong_result")}, {"jvp": Measurement(inconclusive=1)}
    edge = {"jvp": at_edges(issue())}
    history = {
        "fixed": [bad, {}, {}],
        "late": [bad, bad, {}],
        "relapse": [bad, {}, bad],
        "removed": [bad, bad, None],
        "hidden": [wrong, bad, doubt],
        "edge": [edge, edge, {"jvp": passed(edges=True)}],
        "unlooked": [edge, {}, {}],
        "ours": [{}, {}, {}],
        "unsure": [bad, bad, {"jvp": passed(in_doubt=True)}],
        "hung": [bad, bad, {"jvp": passed(timed_out=True)}],
        "only_slow": [bad, bad, {"jvp": slow("x")}],
        "unmeasured": [bad, bad, None],
    }
    for index, version in enumerate(["2.9.0", "2.10.0", "2.11.0"]):
        cells = {name: states[index] for name, states in history.items() if states[index] is not None}
        opinfos = [*map(opinfo, {*cells, "unmeasured"})]
        write_snapshot(shipped / f"{version}.json.gz", cells, version=version, opinfos=opinfos)
    write_snapshot(Path("s.json"), {name: states[0] or bad for name, states in history.items()}, version="2.9.0")
    document = as_json("gaps", "--snapshot", "s.json")
    marks = [later for gap in document["gaps"] + document["known_issues"] for later in gap["later"]]
    assert {later["operator"]: f"{later['status']} {later['release']}" for later in marks} == {
        "fixed": "fixed 2.10.0",
        "late": "fixed 2.11.0",
        "removed": "removed 2.11.0",
        "edge": "fixed 2.11.0",
        "only_slow": "fixed 2.11.0",
    }
    assert not any(gap["later"] for gap in as_json("gaps", "--snapshot", "2.11.0")["gaps"])


def test_a_fault_is_fixed_although_another_one_still_fails_some_of_its_calls(as_json, tmp_path, monkeypatch):
    (shipped := tmp_path / "shipped").mkdir()
    monkeypatch.setattr("opmatrix.model.snapshot.SHIPPED", shipped)
    lu, other, new_name = (failed("wrong_result", root=root) for root in ("lu", "other", "lu_factor"))
    before = {
        "fixed": {"jvp": lu, "vjp": lu},
        "renamed": {"jvp": lu, "vjp": lu},
        "hidden": {"vjp": lu},
        "b": {"vjp": other},
    }
    after = {"fixed": {"vjp": other}, "renamed": {"vjp": new_name}, "hidden": {"vjp": other}, "b": {"vjp": other}}
    write_snapshot(shipped / "2.9.0.json.gz", before, version="2.9.0")
    write_snapshot(shipped / "2.10.0.json.gz", after, version="2.10.0")
    gaps = as_json("gaps", "--snapshot", "2.9.0")["gaps"]
    assert [later["operator"] for gap in gaps for later in gap["later"]] == ["fixed"]
