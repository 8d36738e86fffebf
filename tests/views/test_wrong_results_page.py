import json

from opmatrix.model.causes import Scope, Severity
from opmatrix.model.snapshot import shipped_releases
from tests.builders import at_edges, failed, issue, write_snapshot
from tests.manual import ROOT
from tools.wrong_results import PAGE, count, document, silent_faults


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == document(), "Run `python -m tools.wrong_results`."


def test_the_readme_the_page_and_the_summary_give_one_count(cli):
    release = shipped_releases()[0]
    words = count(silent_faults(release))
    for path in (ROOT / "README.md", PAGE):
        assert words in " ".join(path.read_text(encoding="utf-8").split()), f"{path.name} should say: {words}"
    faults = json.loads(cli("summary", "--snapshot", release, "--ops", "*", "--format", "json").stdout)["faults"]
    assert words.startswith(f"{sum(fault['severity'] == 'value' for fault in faults)} faults")


def test_wrong_values_are_counted_and_milder_faults_follow(tmp_path, monkeypatch):
    monkeypatch.setattr("opmatrix.model.snapshot.SHIPPED", tmp_path)
    lu = {"jvp": failed("wrong_result", root="lu", scope=Scope.ALWAYS, fixed_in="2.10.0")}
    first = {
        "add": {"jvp": at_edges(issue(severity=Severity.DTYPE))},
        "det": lu,
        "solve": lu,
        "polar": {"vjp": at_edges(issue(autograd=True, when="`abs` is zero"))},
        "pow": {"jvp": at_edges(issue(severity=Severity.NAN))},
        "loud": {"jvp": failed()},
    }
    second = {
        "new": {"vmap": failed("wrong_result", passes_on=("2.9.0",))},
        "missed": {"vmap": failed("wrong_result", fails_on=("2.9.0",))},
    }
    for version, cells in (("2.9.0", first), ("2.10.0", second)):
        write_snapshot(tmp_path / f"{version}.json.gz", cells, version=version)
    page = document()
    assert "2 faults in 3 operators" in page
    assert [line for line in page.splitlines() if line.startswith(("## ", "- "))] == [
        "## In usual calls",
        "- `det` in forward mode (fixed in 2.10.0)",
        "## With unusual options or inputs",
        "- `polar` under `grad` when `abs` is zero†",
        "## New in 2.10.0",
        "- `new` under `vmap`",
        "## Milder, and not counted",
        "- NaN for a finite result: `pow`.",
        "- Other dtypes: `add`.",
    ]
