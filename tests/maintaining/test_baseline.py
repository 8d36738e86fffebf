from pathlib import Path

import pytest

from tests.builders import failed, passed, write_snapshot

DIFF = ["diff", "a.json", "b.json", "--fail-on-regression", "--baseline", "ok.txt"]
SUMMARY = ["summary", "--snapshot", "b.json", "--fail-under", "100", "--baseline", "ok.txt"]
BASELINE = Path("ok.txt")


def today(**cells):
    write_snapshot(Path("b.json"), {"cat": {}, "abs": {}, "exp": {}} | cells)


@pytest.fixture(autouse=True)
def snapshots(in_an_empty_folder):
    write_snapshot(Path("a.json"), {"cat": {}, "abs": {}, "exp": {}})
    today(abs={"jvp": failed()})


@pytest.mark.parametrize("gate", [DIFF, SUMMARY], ids=["diff", "summary"])
def test_a_gate_goes_green_and_still_stops_what_is_new_or_worse(cli, gate):
    assert cli(*gate[:-2]).exit_code == 1
    assert cli(*gate, "--update-baseline").exit_code == 0
    assert BASELINE.read_text(encoding="utf-8").splitlines()[1:] == ["# format 2", f"{gate[0]} | abs | jvp: raises"]
    green = cli(*gate)
    assert (green.exit_code, green.stderr) == (0, "")
    for cells in ({"jvp": failed(), "vmap": failed()}, {"jvp": failed("wrong_result")}):
        today(abs=cells)
        assert cli(*gate).exit_code == 1


def test_accepted_regressions_stay_in_the_output(cli, as_json):
    cli(*DIFF, "--update-baseline")
    document = as_json(*DIFF)
    assert (document["regressed"], [change["operator"] for change in document["accepted"]]) == ([], ["abs"])
    assert "Regressions that the baseline accepts\n  - abs now raises" in cli(*DIFF).stdout


def test_an_update_keeps_comments_and_what_it_did_not_look_at(cli):
    kept = [
        "# ours",
        "diff | abs | jvp: raises  # see #12",
        "audit | cat | x",
        "diff | exp | jvp: raises",
        "diff | cat | vjp: raises",
    ]
    BASELINE.write_text("\n".join([*kept, "diff | cat | jvp: raises"]), encoding="utf-8")
    narrow = [*DIFF, "--ops", "cat,abs", "--transforms", "jvp"]
    assert "did not find: cat jvp: raises. " in cli(*narrow).stderr
    assert cli(*narrow, "--update-baseline").stderr == "ok.txt: 0 findings added, 1 removed.\n"
    assert BASELINE.read_text(encoding="utf-8").splitlines() == kept


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_an_editor_saves_it(cli, encoding):
    BASELINE.write_bytes("\r\n\tdiff|abs  |  jvp:\xa0raises \r\n".encode(encoding))
    assert cli(*DIFF).exit_code == 0


def test_bad_baselines(cli):
    assert "no such baseline. Add --update-baseline" in cli(*DIFF).stderr
    assert "needs the file to write" in cli(*DIFF[:-2], "--update-baseline").stderr
    snapshot = Path("a.json").read_bytes()
    result = cli(*DIFF[:-1], "a.json", "--update-baseline")
    assert (result.exit_code, "a.json:1: not a line of a baseline" in result.stderr) == (2, True)
    assert Path("a.json").read_bytes() == snapshot


OLD = "# Findings that opmatrix's gates accept: gate | operator | finding  # your reason\n"


def test_a_baseline_of_0_2_keeps_its_ranking(cli, as_json):
    """`mode` is first on GitHub, and not in the default ranking."""
    write_snapshot(Path("b.json"), {"mode": {"jvp": failed()}, "cat": {"vjp": failed()}}, usage={"mode": 2, "cat": 1})
    BASELINE.write_text(f"{OLD}summary | mode | jvp: raises\n", encoding="utf-8")
    gate = [*SUMMARY, "--top", "1"]
    for extra in ([], ["--update-baseline"], []):
        assert as_json(*gate, *extra)["ranking"] == "PyTorch's GitHub count"
    assert cli(*gate, "--usage", "models").exit_code == 1
    BASELINE.write_text(f"{OLD}# format 2\n", encoding="utf-8")
    assert "under 100%: vjp 0%" in cli(*gate).stderr


def test_a_baseline_of_0_2_keeps_its_columns(cli):
    write_snapshot(Path("a.json"), {"abs": {"jacrev": passed(), "hessian": passed()}})
    write_snapshot(Path("b.json"), {"abs": {"jacrev": failed(), "hessian": failed()}})
    BASELINE.write_text(OLD, encoding="utf-8")
    assert [cli(*DIFF, *extra).exit_code for extra in ([], ["--update-baseline"], ["--transforms=jacrev"])] == [0, 0, 1]
    assert BASELINE.read_text(encoding="utf-8") == OLD
    for line in ("diff | cat | hessian: raises", "# format 2"):
        BASELINE.write_text(OLD + line, encoding="utf-8")
        assert cli(*DIFF).exit_code == 1


def test_fail_under_keeps_its_nine_columns_unless_others_are_named(cli):
    write_snapshot(Path("b.json"), {"abs": {"hessian": failed()}})
    assert [cli(*SUMMARY[:-2], *extra).exit_code for extra in ([], ["--transforms", "vjp,hessian"])] == [0, 1]
