import json
from pathlib import Path

import cmarkgfm
import pytest
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st

from opmatrix.analysis.fixes import Blocked, Fix, in_order_of_gain
from tests.builders import failed, opinfo, write_snapshot
from tests.skiplists.support import source


def slow(*kernels):
    return failed("fallback", "vmap loops.", [f"aten::{kernel}" for kernel in kernels])


def no_formula(kernel, *fell_back):
    message = f"NotImplementedError: Trying to use forward AD with {kernel} that does not support it."
    return failed("raises", message, [f"aten::{each}" for each in (kernel, *fell_back)])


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

Silent wrong results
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


FIXES = st.builds(Fix, st.sampled_from(["batching_rule", "wrong_result"]), st.sampled_from("abcd"))


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.frozensets(FIXES, min_size=1, max_size=3)), max_size=12))
def test_each_cell_is_unlocked_once_by_the_step_that_completes_it(cells):
    blocked = [Blocked(None, str(index), share, fixes) for index, (share, fixes) in enumerate(cells)]
    made, wrong = set(), []
    for step, unlocked in in_order_of_gain(blocked):
        assert not step & made
        assert set(unlocked) == {cell for cell in blocked if cell.fixes <= made | step and not cell.fixes <= made}
        made |= step
        wrong.append(any(fix.need == "wrong_result" for fix in step))
    assert all(cell.fixes <= made for cell in blocked)
    assert wrong == sorted(wrong, reverse=True)
