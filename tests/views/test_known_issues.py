"""What `summary` and `report` say beyond Yes and No."""

import csv
import json
from pathlib import Path

import pytest

from opmatrix import OperatorSet
from opmatrix.analysis.document import summary_document
from opmatrix.analysis.gaps import find_gaps
from opmatrix.model.records import Measurement
from opmatrix.project.usage import MeasuredForm
from opmatrix.project.workspace import Workspace
from opmatrix.system.terminal import Terminal
from opmatrix.views.layout import page_text
from opmatrix.views.summary import summary_page
from tests.builders import at_edges, failed, issue, passed, write_snapshot

PROMOTED = issue(trigger="zero_dim", root="promotion", expected="torch.float32")
CELLS = {
    "add": {"jvp": at_edges(PROMOTED)},
    "mul": {"jvp": at_edges(PROMOTED, issue("raises", "sparse"))},
    "det": {"jvpjvp": failed("wrong_result")},
    "argmax": {"jvp": Measurement(not_differentiable=2)},
    "bessel": {"jvp": Measurement(not_differentiable=2, drops_derivative=True)},
    "histc": {"jvp": failed(message="RuntimeError: \x1b[31mno")},
}


@pytest.fixture
def show(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_snapshot(Path("s.json"), CELLS, usage={"add": 9, "mul": 5, "det": 3, "argmax": 2, "bessel": 1})
    return lambda *arguments: cli(*arguments, "--snapshot", "s.json", "--transforms", "jvp").stdout


def test_the_summary_has_a_row_for_each_cause_also_from_other_columns(show):
    text = " ".join(show("summary").split())
    assert "Silently wrong results Under Wrong In jvpjvp result det jvp dtype add, mul, with a 0-d tensor" in text
    assert text.index("Silently wrong") < text.index("No or Unknown")
    assert "at edge inputs, which opmatrix explain shows: mul." in text
    assert "though the true derivative is not zero: bessel." in text
    assert "Measured without edge inputs: 1 cell." in text


def test_the_report_leads_with_what_fails_and_folds_the_rest(show):
    text = show("report")
    headings = [line for line in text.splitlines() if line.startswith(("## ", "<details>"))]
    assert headings == [
        "## Silently wrong results",
        "## Operators that are No or Unknown",
        "<details><summary>Yes throughout: 5 operators</summary>",
        "## Reasons",
        "## Other known issues",
    ]
    for line in ("| `argmax` | 2 | nothing to differentiate |", "| `bessel` | 1 | derivative silently 0 |"):
        assert line in text


def test_lines_that_say_nothing_are_dropped(cli, tmp_path):
    path = write_snapshot(tmp_path / "s.json", {"cat": {"jvp": passed(edges=True)}}, usage={"cat": 1})
    text = cli("report", "--snapshot", path, "--transforms", "jvp").stdout
    assert [line for line in text.splitlines() if line.startswith(("## ", "- "))] == []


def test_missing_usage_is_not_zero(show):
    assert "histc - No (raises)" in " ".join(show("summary").split())
    assert "| `histc` | - |" in show("report")


def test_json_and_csv(show):
    report = json.loads(show("report", "--format", "json"))
    cell = report["operators"][0]["cells"]["jvp"]
    assert (cell["support"], cell["by_design"], cell["edges"]) == ("yes", False, True)
    detail = "torch.op(float32[3]): differs by 1"
    assert cell["issues"] == [
        {"cause": "wrong_result", "trigger": "a 0-d tensor", "detail": detail, "root": "promotion"}
    ]
    assert [root["operators"] for root in report["known_issues"]] == [["det"], ["add", "mul"], ["mul"]]
    lines = list(csv.DictReader(show("report", "--format", "csv").splitlines()))
    assert lines[1]["issues"] == "wrong_result: a 0-d tensor; raises: a sparse input"


@pytest.mark.parametrize(("command", "output_format"), [("report", "markdown"), ("gaps", "markdown"), ("gaps", "html")])
def test_no_raw_escape_characters(show, command, output_format):
    text = show(command, "--format", output_format)
    assert "[31mno" in text and "\x1b" not in text


def test_none_in_csv_either(show):
    text = show("report", "--format", "csv")
    assert "[31mno" in text and "\x1b" not in text


def test_calls_weigh_by_their_own_forms(tmp_path, monkeypatch):
    cells = {"index": {"vmap": failed(passed=1)}, "to": {"vmap": failed(passed=1)}, "histc": {"vmap": failed()}}
    path = write_snapshot(tmp_path / "s.json", cells, usage={"index": 50, "to": 30, "histc": 20})
    forms = {
        "index": [MeasuredForm("x[1]", 40, {"vmap": passed()}), MeasuredForm("x[mask]", 10, {"vmap": failed()})],
        "to": [MeasuredForm("x.to(int64)", 30, {"vmap": passed()})],
    }
    monkeypatch.setattr(Workspace, "measured_forms", lambda *_: forms)
    operators = OperatorSet.from_names(cells, snapshot=path)
    matrix = operators.matrix("vmap")
    gaps = find_gaps(matrix, operators.lookup, ())
    assert [(gap.operators, gap.unlocks) for gap in gaps.gaps] == [(("histc",), 0.2), (("index",), 0.1)]
    assert gaps.usage_by_operator == summary_document(matrix).summary["vmap"].usage_by_operator == 0.2
    text = " ".join(page_text(summary_page(matrix), Terminal()).split())
    assert "20.0% could not be replayed" in text
    assert "histc 20.0% No (raises): vmap index 10.0% No (raises): vmap -" in text
    assert "No only for arguments that none of these calls has: to." in text
