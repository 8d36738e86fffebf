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

pytestmark = pytest.mark.usefixtures("made_up_usage")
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


def test_the_summary_has_a_line_for_each_fault_and_for_wrong_values_of_other_columns(show):
    assert show("summary").split("\n\n")[2].splitlines() == [
        "Wrong values  det under jvp(jvp)",
        "              bessel silently has a zero derivative in forward mode (ordinary autograd too)",
        "Fails         histc in forward mode",
        "Corners       mul raises in forward mode, with a sparse input",
        "Wrong dtypes  add and mul in forward mode, with a 0-d tensor",
    ]
    assert "Measured without edge inputs: 1 cell." in show("summary")


def test_an_operator_with_a_wrong_value_is_not_yes_throughout(show):
    failing, _, passing = show("report").partition("<details><summary>Yes throughout: 3 operators")
    assert "| `det` | 15.0% | Yes | jvp(jvp) |" in failing
    assert "| `bessel` | 5.0% | **Yes (wrong value)** |  |" in failing
    assert [line for line in passing.splitlines() if line.startswith("- ")] == [
        "- Yes, apart from a fault above: `add`, `mul`",
        "- Yes, with nothing to differentiate: `argmax`",
    ]


def test_sections_that_say_nothing_are_dropped(cli, tmp_path):
    path = write_snapshot(tmp_path / "s.json", {"cat": {"jvp": passed(edges=True)}}, usage={"cat": 1})
    text = cli("report", "--snapshot", path, "--transforms", "jvp").stdout
    assert [line for line in text.splitlines() if line.startswith(("## ", "- "))] == ["- Yes: `cat`"]


def test_missing_usage_is_not_zero(show):
    assert "histc - No (raises)" in " ".join(show("summary", "--limit", "0").split())
    assert "| `histc` | - |" in show("report")


def test_json_and_csv(show):
    report = json.loads(show("report", "--format", "json"))
    cell = report["operators"][0]["cells"]["jvp"]
    assert (cell["support"], cell["by_design"], cell["edges"]) == ("yes", False, True)
    detail = "torch.op(float32[3]): differs by 1"
    [found] = cell["issues"]
    assert (found["trigger"], found["detail"], found["root"]) == ("a 0-d tensor", detail, "promotion")
    assert [(fault["kind"], fault["operator"]) for fault in report["faults"]] == [
        ("wrong_value", "det"),
        ("wrong_value", "bessel"),
        ("fails", "histc"),
        ("corner", "mul"),
        ("dtype", "add"),
    ]
    assert [root["operators"] for root in report["known_issues"]] == [["det"], ["bessel"], ["mul"], ["add", "mul"]]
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
    operators = OperatorSet.from_names(cells, snapshot=path, usage="github")
    matrix = operators.matrix("vmap")
    gaps, _ = find_gaps(matrix, operators.lookup, (), (), include_fixed=False)
    assert [(gap.operators, gap.unlocks) for gap in gaps.gaps] == [(("histc",), 0.2), (("index",), 0.1)]
    assert gaps.usage_by_operator == summary_document(matrix).summary["vmap"].usage_by_operator == 0.2
    text = " ".join(page_text(summary_page(matrix, limit=0), Terminal()).split())
    assert "20.0% could not be replayed" in text
    assert "histc 20.0% No (raises): vmap index 10.0% No (raises): vmap -" in text
    assert "No only for arguments that none of these calls has: to." in text
