import json
import subprocess
import sys
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from opmatrix.model.patterns import code_patterns
from opmatrix.model.records import Measurement
from opmatrix.system.package import PACKAGE
from tests.builders import failed, opinfo, passed, write_snapshot

USAGE = {"cat": 50, "solve": 30, "histc": 10, "nn.functional.gelu": 5, "slow": 3, "old": 1, "new": 1}
SLOW = failed("fallback", "vmap loops.", ["aten::histc"])


@pytest.fixture(autouse=True)
def snapshots(in_an_empty_folder):
    before = {"cat": {}, "solve": {"jvp": failed(), "vmapjvp": failed()}, "histc": {"fast_vmap": SLOW}, "slow": {}}
    after = {"cat": {}, "solve": {}, "histc": {}, "slow": {"vjp": Measurement(timed_out=True, note="It hung.")}}
    write_snapshot(Path("a.json"), {**before, "nn.functional.gelu": {}, "old": {}}, usage=USAGE, version="2.98.0")
    after |= {"nn.functional.gelu": {"vmap": failed("wrong_result", "off by one")}, "new": {"jvp": failed()}}
    write_snapshot(Path("b.json.gz"), after, usage=USAGE, device="xpu")


def changes(document):
    cells = {
        kind: [(each["operator"], each["transform"]) for each in document[kind]] for kind in ("fixed", "regressed")
    }
    return cells | {kind: [each["operator"] for each in document[kind]] for kind in ("added", "removed")}


def save_report(cli, snapshot, last, *options):
    operators = ",".join([*list(USAGE)[:5], last])
    assert cli("report", "--snapshot", snapshot, "--ops", operators, *options, "-o", f"{last}.json").exit_code == 0
    return f"{last}.json"


def test_text(cli):
    assert_expected_inline(
        cli("diff", "a.json", "b.json.gz").stdout,
        """\
From torch 2.98.0 (a.json, cpu, float32) to torch 2.99.0 (b.json.gz, xpu, float32).
5 operators compared: 2 regressions, 1 fixed error, 1 fallback removed.

Regressions
  - F.gelu now gives a wrong value under vmap.
    - torch.op(float32[3]): off by one
  - slow under grad: from Yes to Unknown (the run timed out).
    - It hung.

Now working
  - solve no longer raises in forward mode.

Faster under vmap
  - histc no longer falls back to a loop under vmap.

New operators
  - new: No in forward mode

Removed operators
  - old
""",
    )


def test_reports_and_snapshots_compare_alike(cli, as_json):
    expected = as_json("diff", "a.json", "b.json.gz")
    old, new = save_report(cli, "a.json", "old"), save_report(cli, "b.json.gz", "new")
    Path(new).write_text(Path(new).read_text(encoding="utf-8"), encoding="utf-16", newline="\r\n")
    for pair in [(old, new), (old, "b.json.gz"), ("a.json", new)]:
        assert {**as_json("diff", *pair), "before": 0, "after": 0} == {**expected, "before": 0, "after": 0}
        assert changes(as_json("diff", *pair, "--ops", "F.gelu,torch.histc"))["fixed"] == [("histc", "fast_vmap")]


def test_the_gate(cli):
    result = cli("diff", "a.json", "b.json.gz", "--fail-on-regression")
    assert (result.exit_code, result.stderr) == (1, "--fail-on-regression: 2 regressions, in 2 cells.\n")
    assert cli("diff", "a.json", "b.json.gz", "--fail-on-regression", "--ops", "cat,new,old").exit_code == 0
    assert cli("diff", "a.json", "b.json.gz", "--fail-on-regression", "--transforms", "jvp").exit_code == 0
    same = cli("diff", "a.json", "a.json", "--fail-on-regression")
    assert (same.exit_code, same.stdout.splitlines()[-1]) == (0, "No differences.")


def test_an_error_that_turns_into_a_wrong_result_or_a_crash_is_a_regression(as_json):
    write_snapshot(Path("one.json"), {"x": {"vmap": failed(), "jvp": failed()}})
    write_snapshot(Path("two.json"), {"x": {"vmap": failed("wrong_result"), "jvp": failed("crash")}})
    document = as_json("diff", "one.json", "two.json")
    assert [[each["transform"] for each in document[kind]] for kind in ("regressed", "changed")] == [
        ["vmap", "jvp"],
        [],
    ]


def test_declarations_decide_where_a_run_does_not(as_json):
    opinfos = [opinfo("x", supports_forward_ad=False)]
    write_snapshot(Path("one.json"), {"x": {"jvp": Measurement(inconclusive=1)}}, opinfos=opinfos)
    write_snapshot(Path("two.json"), {"x": {}})
    [fixed] = as_json("diff", "one.json", "two.json")["fixed"]
    assert fixed["before"]["cause"] == "no_forward_ad"
    assert as_json("diff", "one.json", "two.json", "--evidence", "measured")["fixed"] == []


def test_forward_mode_of_triangular_solve_was_fixed_between_shipped_releases(as_json):
    fixed = as_json("diff", "2.13.0", "2.16.0", "--transforms", "jvp")["fixed"]
    assert [each["before"]["cause"] for each in fixed if each["operator"] == "triangular_solve"] == ["wrong_result"]


def test_one_error_under_two_spellings_and_at_two_edges_is_one_note(cli):
    notes = " ".join(cli("diff", "2.13.0", "2.16.0", "--ops", "det,linalg.det").stdout.split())
    assert notes.count("now raises in forward mode") == 1 and "exact zero. Also linalg.det." in notes


def test_the_notes_fit_in_100_lines_unless_a_limit_is_given(cli):
    names = [f"op{number}" for number in range(120)]
    before, after = (
        {name: {"jvp": failed(message=name)} if broken(name) else {} for name in names}
        for broken in (lambda name: name < "op3", lambda name: name >= "op3")
    )
    write_snapshot(Path("one.json"), before)
    write_snapshot(Path("two.json"), after)
    notes = cli("diff", "one.json", "two.json").stdout
    assert 90 < len(notes.splitlines()) <= 100 and "120 operators compared: 77 regressions, 43 fixed errors." in notes
    assert len(cli("diff", "one.json", "two.json", "--limit", "0").stdout.splitlines()) > 200


def test_a_code_pattern_can_regress_but_is_no_operator(cli, as_json):
    name = next(iter(code_patterns()))
    for path, cell in (("one.json", passed()), ("two.json", failed())):
        write_snapshot(Path(path), {"x": {}}, patterns={name: {"vmap": cell}})
    document = as_json("diff", "one.json", "two.json")
    assert (document["compared"], changes(document)["regressed"]) == (1, [(name, "vmap")])
    assert as_json("diff", "one.json", "two.json", "--ops", "x")["regressed"] == []
    write_snapshot(Path("older.json"), {"x": {}})
    assert cli("diff", "older.json", "two.json").stdout.endswith("No differences.\n")


def test_usage_orders_and_selects(as_json):
    Path("mine.csv").write_text("operator,count\nhistc,9\nsolve,1\n", encoding="utf-8")
    assert changes(as_json("diff", "a.json", "b.json.gz", "--usage", "mine.csv"))["fixed"][0] == ("histc", "fast_vmap")
    assert changes(as_json("diff", "a.json", "b.json.gz", "--usage", "mine.csv", "--top", "1")) == {
        "fixed": [("histc", "fast_vmap")],
        "regressed": [],
        "added": [],
        "removed": [],
    }


def test_what_cannot_be_compared_is_said(cli):
    few = save_report(cli, "a.json", "old", "--transforms", "vmap", "--evidence", "declared")
    other = save_report(cli, "b.json.gz", "new", "--transforms", "vmap,jvp")
    stderr = cli("diff", few, other).stderr
    assert "evidence differs (declared, both)" in stderr and "jvp: not in both sides" in stderr
    assert cli("diff", few, other, "--transforms", "jvp").exit_code == 2
    assert cli("diff", few, other, "--ops", "nothing").exit_code == 2


def test_sides_with_little_in_common(cli):
    write_snapshot(Path("part.json"), {"new": {"hessian": failed()}}, shards=((1, 2),))
    result = cli("diff", "part.json", "a.json", "--ops", "new")
    assert "lacks shard 2/2" in result.stderr and "no operator in common" in result.stderr
    assert "hessian" not in result.stderr
    assert result.stdout.split("\n\n")[1] == "Removed operators\n  - new\n"
    assert "hessian: not in both sides" in cli("diff", "part.json", "a.json", "--transforms", "jvp,hessian").stderr


def test_bad_sides(cli):
    report = Path(save_report(cli, "a.json", "old")).read_text(encoding="utf-8")
    snapshot = Path("a.json").read_text(encoding="utf-8")
    for text, message in [
        (snapshot[:500], "truncated"),
        (report[:500], "truncated"),
        ('{"name": "something else"}', "not an opmatrix snapshot"),
        ("[" * 100_000, "not a"),
        (json.dumps({**json.loads(snapshot), "schema": 99}), "Upgrade opmatrix"),
        (json.dumps({**json.loads(report), "schema": 2}), "Upgrade opmatrix"),
        (cli("summary", "--snapshot", "a.json", "--format", "json").stdout, "this is a summary"),
    ]:
        Path("bad.json").write_text(text, encoding="utf-8")
        result = cli("diff", "a.json", "bad.json")
        assert (result.exit_code, result.stdout, "bad.json" in result.stderr, message in result.stderr) == (
            2,
            "",
            True,
            True,
        )
    assert "neither a file nor a shipped torch release" in cli("diff", "1.0.0", "a.json").stderr


def test_no_command_imports_torch():
    script = f"""
import sys
sys.path.insert(0, {str(PACKAGE.parent)!r})
from opmatrix.cli.main import group
for arguments in ("diff a.json b.json.gz", "gaps --snapshot a.json", "audit --snapshot a.json"):
    group.main(arguments.split(), standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_an_operator_without_an_opinfo_is_in_the_snapshot_of_its_report(cli, as_json):
    write_snapshot(Path("c.json"), {"cat": {}}, usage={"cat": 2, "unsampled": 1})
    assert cli("report", "--snapshot", "c.json", "-o", "report.json").exit_code == 0
    for sides in (("report.json", "c.json"), ("c.json", "report.json")):
        document = as_json("diff", *sides)
        assert (document["compared"], document["added"], document["removed"], document["changed"]) == (2, [], [], [])
