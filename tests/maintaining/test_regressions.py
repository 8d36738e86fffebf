"""What fails `diff --fail-on-regression`, and what does not."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from opmatrix.analysis.regressions import CellRun, Method, cell_change
from opmatrix.model.causes import Cause, Scope, Severity
from opmatrix.model.records import Measurement, ProbeSettings
from opmatrix.model.snapshot import save_snapshot
from opmatrix.model.verdict import Source, Support
from tests.builders import at_edges, catalog, failed, issue, opinfo, passed, snapshot, write_snapshot

SLOW, SOMETIMES = failed("fallback", kernels=["aten::x"]), failed(passed=2)
DOUBT, CONSTANT = Measurement(inconclusive=3), Measurement(not_differentiable=3)
ZERO_RAISES = issue(cause="raises")
DECLARED_YES = CellRun(Support.YES, Cause.TESTED, Source.DECLARED)
DECLARED_NO = CellRun(Support.NO, Cause.XFAIL, Source.DECLARED)


def save(name, measurement, *, version="2.98.0", variants=("",), opmatrix="0.2.0", row="x", **settings):
    opinfos = [opinfo(row, variant=variant) for variant in variants]
    made = snapshot({row: {"vmap": measurement}}, {row: 1}, version, opinfos=opinfos)
    save_snapshot(replace(made, opmatrix=opmatrix, settings=ProbeSettings("cpu", "float32", **settings)), Path(name))


@pytest.fixture(params=["snapshots", "reports"])
def outcome(request, cli):
    def run(*options):
        sides = ["a.json", "b.json"]
        if request.param == "reports":
            for side in sides:
                assert cli("report", "--snapshot", side, *options, "-o", f"report-{side}").exit_code == 0
            sides = [f"report-{side}" for side in sides]
        result = cli("diff", *sides, *options, "--fail-on-regression", "--format", "json")
        document = json.loads(result.stdout)
        assert result.exit_code == bool(document["regressed"])
        found = [(kind, change) for kind in ("regressed", "fixed", "changed") for change in document[kind]]
        return " ".join("found" if change["newly_found"] else kind for kind, change in found)

    return run


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (passed(), SOMETIMES, "regressed"),
        (passed(), DOUBT, "regressed"),
        (passed(), CONSTANT, "regressed"),
        (SLOW, failed(), "regressed"),
        (SOMETIMES, failed(), "regressed"),
        (failed(), failed("missing_kernel"), ""),
        (failed(), SLOW, "changed"),
        (DOUBT, failed(), "found"),
        (passed(edges=True), at_edges(issue()), "regressed"),
        (at_edges(ZERO_RAISES), at_edges(issue()), "regressed"),
        (at_edges(issue()), at_edges(issue(), issue(trigger="ties")), "regressed"),
        (at_edges(issue()), at_edges(issue()), ""),
        (at_edges(issue()), passed(edges=True), "fixed"),
        (at_edges(issue()), passed(), ""),
        (passed(), at_edges(issue()), "found"),
        (replace(failed(), edges=True), at_edges(ZERO_RAISES), "fixed"),
        (replace(failed(), edges=True), at_edges(issue()), "regressed"),
    ],
)
def test_kinds_of_change(outcome, before, after, expected):
    save("a.json", before)
    save("b.json", after, version="2.99.0")
    assert outcome() == expected


USUAL = failed(passed=1, scope=Scope.COMMON)
WITH_A_CORNER = replace(USUAL, issues=(issue(trigger="unusual_call"),))


def edges(*issues, passing=""):
    return replace(at_edges(*issues), edges_passed=passing)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (edges(passing="aaabbb"), edges(issue("raises", edge="bbb")), "regressed"),
        (edges(passing="aaa"), edges(issue("raises", edge="bbb")), "found"),
        (edges(passing="abbbba"), edges(issue(edge="bbb")), "found"),
        (edges(passing="bbb"), edges(issue(edge="aaabbb")), "regressed"),
        (edges(issue("raises", edge="aaa")), edges(issue(edge="aaa")), "regressed"),
        (edges(issue("raises", edge="aaa")), edges(issue(edge="aaa", severity=Severity.DTYPE)), "changed"),
        (edges(issue(edge="aaa")), edges(issue("raises", edge="aaa")), "changed"),
        (edges(issue(edge="aaa"), passing="bbb"), edges(issue("raises", edge="bbb")), "regressed"),
        (edges(issue(edge="aaa"), passing="bbb"), edges(issue(edge="bbb")), "regressed"),
        (edges(issue(edge="aaa")), edges(passing="aaa"), "fixed"),
        (edges(issue(edge="aaa")), edges(passing="bbb"), ""),
        (failed(passed=2, scope=Scope.CORNER), failed(passed=1, scope=Scope.COMMON), "regressed"),
        (failed(passed=1, scope=Scope.COMMON), failed(passed=2, scope=Scope.CORNER), "changed"),
        (failed(passed=2, scope=Scope.CORNER), failed("fallback", passed=2, scope=Scope.COMMON), "regressed"),
        (WITH_A_CORNER, failed("wrong_result", passed=2, scope=Scope.CORNER), "changed"),
        (USUAL, failed("wrong_result", passed=2, scope=Scope.CORNER), "regressed"),
        (USUAL, WITH_A_CORNER, "regressed"),
        (failed(), failed("wrong_result", severity=Severity.DTYPE), "changed"),
    ],
)
def test_only_a_call_that_worked_can_regress(outcome, before, after, expected):
    save("a.json", before, opmatrix="0.3.0")
    save("b.json", after, opmatrix="0.3.0", version="2.99.0")
    assert outcome() == expected


@pytest.mark.parametrize(
    ("before", "after", "settings", "expected"),
    [
        (passed(edges=True), at_edges(issue(fails_on=("2.98.0",))), {}, "found"),
        (passed(edges=True), at_edges(issue(fails_on=("2.98.0",))), {"imports": ("ours",)}, "regressed"),
        (edges(), edges(issue(edge="aaa", passes_on=("2.98.0",))), {}, "regressed"),
        (passed(), failed(passed=3, fails_on=("2.98.0",)), {}, "found"),
        (passed(), failed(passed=1, fails_on=("2.98.0",)), {}, "regressed"),
        (DOUBT, failed(passes_on=("2.98.0",)), {}, "regressed"),
        (failed(passes_on=("2.99.0",)), passed(), {}, "fixed"),
        (failed(fails_on=("2.99.0",)), passed(), {}, "changed"),
        (at_edges(issue(fails_on=("2.99.0",))), passed(edges=True), {}, ""),
    ],
)
def test_a_script_that_was_run_on_the_other_release_decides(outcome, before, after, settings, expected):
    save("a.json", before, **settings)
    save("b.json", after, version="2.99.0")
    assert outcome() == expected


@pytest.mark.parametrize("kind", ["override", "test", "by_design"])
def test_no_exemption_hides_a_regression(outcome, kind):
    entry = f'[[exempt]]\noperators = ["x"]\ntransforms = ["vmap"]\nkind = "{kind}"\nreason = "Ours."\n'
    Path("ours.toml").write_text(entry, encoding="utf-8")
    save("a.json", passed())
    save("b.json", failed())
    assert outcome("--exemptions", "ours.toml") == "regressed"


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (failed(passed=3, variant="area"), "found"),
        (failed(passed=1, variant="area"), "regressed"),
        (failed(passed=3), "regressed"),
        (at_edges(issue(variant="area")), "found"),
    ],
)
def test_a_new_variant_is_no_regression_while_the_old_ones_pass(outcome, after, expected):
    save("a.json", passed(edges=True))
    save("b.json", after, version="2.99.0", variants=("", "area"))
    assert outcome() == expected


@pytest.mark.parametrize("stricter", [{"thorough": True}, {"opmatrix": "99.0.0"}])
@pytest.mark.parametrize(
    ("after", "code", "expected"),
    [
        (failed(), {}, "found"),
        (DOUBT, {}, "found"),
        (at_edges(issue()), {}, "found"),
        (SOMETIMES, {"version": "2.99.0"}, "found"),
        (failed(), {"version": "2.99.0"}, "regressed"),
        (failed(), {"imports": ("ours",)}, "regressed"),
    ],
)
def test_a_stricter_probe_is_no_regression_unless_other_code_fails_throughout(outcome, stricter, after, code, expected):
    save("a.json", passed(edges=True))
    save("b.json", after, **stricter, **code)
    assert outcome() == expected


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (DECLARED_YES, CellRun(Support.NO, Cause.RAISES), "found"),
        (DECLARED_YES, DECLARED_NO, "regressed"),
        (DECLARED_NO, CellRun(Support.NO, Cause.RAISES), "changed"),
        (CellRun(Support.NO, Cause.RAISES), DECLARED_NO, "changed"),
        (CellRun(Support.YES, Cause.PASSED), CellRun(Support.NO, Cause.RAISES, variant="new"), "regressed"),
    ],
)
def test_a_side_without_a_run_or_without_a_count_of_samples(before, after, expected):
    assert cell_change(before, after, (Method("old"), Method("new")), ["new"]).kind == expected


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("0.1.0", "0.2.0", "found"),
        ("0.1.0", "0.3.0", "found"),
        ("0.2.0", "0.3.0", "found"),
        ("0.3.0", "0.3.1", "regressed"),
    ],
)
def test_a_later_release_is_stricter_only_if_its_probe_changed(outcome, before, after, expected):
    save("a.json", passed(), opmatrix=before)
    save("b.json", SOMETIMES, opmatrix=after, version="2.99.0")
    assert outcome() == expected


def test_a_stricter_probe_is_pointed_out(cli):
    save("a.json", passed())
    save("b.json", SOMETIMES, thorough=True)
    assert "b.json comes from a stricter probe" in cli("diff", "a.json", "b.json").stderr
    assert cli("diff", "b.json", "b.json").stderr == ""


def test_the_exempt_cells_of_a_report_of_the_first_release_are_left_out(cli):
    report = Path(__file__).parents[1] / "fixtures" / "formats" / "report-1.json"
    write_snapshot(Path("b.json"), {"nonzero": {"vmap": failed()}}, version="3.0.0")
    for sides in ((report, "b.json"), ("b.json", report)):
        result = cli("diff", *sides, "--ops", "nonzero", "--transforms", "vmap")
        assert "holds no run for 2 exempt cells" in result.stderr
        assert result.stdout.endswith("1 operator compared.\n\nNo differences.\n")


def test_a_report_of_the_first_release_is_compared(cli):
    report = Path(__file__).parents[1] / "fixtures" / "formats" / "report-1.json"
    write_snapshot(Path("b.json"), {"histc": {"fast_vmap": failed()}}, version="3.0.0")
    result = cli("diff", report, "b.json", "--fail-on-regression")
    assert result.exit_code == 1
    assert "Regressions\n  - histc now raises under vmap." in result.stdout


def test_a_report_of_the_first_release_takes_its_variants_from_the_shipped_one(cli, tmp_path, monkeypatch):
    report = Path(__file__).parents[1] / "fixtures" / "formats" / "report-1.json"
    write_snapshot(tmp_path / "2.99.0.json.gz", {"histc": {}})
    monkeypatch.setattr("opmatrix.model.snapshot.SHIPPED", tmp_path)
    after = {"histc": {"fast_vmap": failed(variant="area")}}
    write_snapshot(Path("b.json"), after, version="3.0.0", opinfos=[opinfo("histc"), opinfo("histc", variant="area")])
    assert cli("diff", report, "b.json", "--fail-on-regression").exit_code == 0


def test_a_snapshot_of_a_few_operators_selects_those(as_json):
    whole = snapshot({name: {} for name in ("a", "b", "c", "gone")})
    save_snapshot(whole, Path("whole.json"))
    few = replace(whole, catalog=catalog([*map(opinfo, "abc")]), measurements={"a": whole.measurements["a"]})
    save_snapshot(few, Path("few.json"))
    for sides in (("whole.json", "few.json"), ("few.json", "whole.json")):
        document = as_json("diff", *sides)
        assert (document["compared"], document["added"], document["removed"]) == (1, [], [])


def test_any_transform_is_a_column(as_json):
    write_snapshot(Path("a.json"), {"x": {"vmap(hessian)": passed()}})
    write_snapshot(Path("b.json"), {"x": {"vmap(hessian)": failed(), "vjp": failed()}})

    def regressed(*options):
        return [change["transform"] for change in as_json("diff", "a.json", "b.json", *options)["regressed"]]

    assert regressed() == ["vjp", "vmap(hessian)"]
    assert regressed("--transforms", "grad") == ["grad"]


def test_release_notes_lead_with_regressions_and_state_a_fault_once(cli):
    wrong, singular = failed("wrong_result", root="lu"), issue(trigger="singular", root="lu")
    det = {"jvp": replace(wrong, edges=True, issues=(singular,))}
    before = {"cat": {}, "det": det, "solve": {"jvp": wrong}, "take": {}}
    after = {
        "cat": {"vmap": failed(root="batching, no, cat"), "vmapjvp": failed(root="derivative, no, cat")},
        "det": {"jvp": at_edges(issue("raises", "singular"))},
        "solve": {},
        "take": {"jvp": failed("wrong_result")},
    }
    write_snapshot(Path("a.json"), before, version="2.98.0")
    write_snapshot(Path("b.json"), after)
    notes = cli("diff", "a.json", "b.json", "--format", "markdown").stdout.splitlines()
    assert [line for line in notes if line.startswith(("#", "-"))] == [
        "# What changed from torch 2.98.0 to torch 2.99.0",
        "## Regressions",
        "- `take` now gives a wrong value in forward mode.",
        "- `cat` now raises under `vmap`.",
        "## Corrected results",
        "- `det` and `solve` no longer give wrong values in forward mode. Other inputs now fail in another way.",
        "## Still failing, in another way",
        "- `det` now raises in forward mode with a singular matrix.",
    ]
