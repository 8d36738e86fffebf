from tests.builders import at_edges, failed, issue, write_snapshot
from tools.wrong_results import PAGE, document


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == document(), "Run `python -m tools.wrong_results`."


def test_a_line_for_each_cause_under_the_release_that_fixes_it(tmp_path, monkeypatch):
    monkeypatch.setattr("opmatrix.model.snapshot.SHIPPED", tmp_path)
    lu = {"jvp": failed("wrong_result", root="lu"), "vmapjvp": failed("wrong_result", root="lu")}
    ties = {"vjp": at_edges(issue(trigger="ties"))}
    releases = {
        "2.9.0": {"det": lu, "solve": lu, "max": ties, "new": {}, "loud": {"jvp": failed()}},
        "2.10.0": {"det": {}, "solve": lu, "max": ties, "new": ties},
        "2.11.0": {"det": {}, "solve": {}, "max": ties, "new": ties},
    }
    for version, cells in releases.items():
        write_snapshot(tmp_path / f"{version}.json.gz", cells, version=version)
    assert [line for line in document().splitlines() if line.startswith(("## ", "- "))] == [
        "## Not fixed in 2.11.0",
        "- `max`: vjp, equal values in the input",
        "- `new`: vjp, equal values in the input (since 2.10.0)",
        "## Fixed in 2.11.0",
        "- `det`, `solve`: jvp",
    ]
