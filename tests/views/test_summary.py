import csv
import json
import subprocess
import sys
from pathlib import Path

import cmarkgfm
import pytest
from expecttest import assert_expected_inline

from tests.builders import failed, write_snapshot

pytestmark = pytest.mark.usefixtures("made_up_usage")


def test_text(view):
    assert_expected_inline(
        view("summary", "--top", "7", "--transforms", "vmap,fast_vmap,jvp", "--forward-ad"),
        """\
torch.func on torch 2.99.0+cpu, measured on the CPU in float32 (snapshot small.json). Cells without
a run follow test_ops.py.
The 7 most used operators: 100% of all usage, ranked by PyTorch's GitHub count.

Transform  Yes  (slow)  No  (by design)  Unknown          Yes by usage
vmap         4       1   2            1        1  82.0% (2.0% unknown)
jvp          5       -   1            0        1  90.0% (2.0% unknown)

Forward AD                                  Operators
OpInfo-tested operators                             6
differentiable                                      5
differentiable, without forward AD                  1
with forward AD                                     4
with forward AD, No under jvp                       0
with forward AD, Unknown under jvp                  0
with forward AD, Yes under jvp                      4
with forward AD, Yes or Unknown (coverage)          4

Wrong values  index_fill under vmap
Fails         cdist in forward mode
Slow          histc under vmap
By design     nonzero under vmap

This evidence does not say whether a No hits usual calls or only rare ones. Slow: vmap loops.
3 Unknown cells (no_opinfo): give samples with --opinfos MODULE:NAME, or try your own call with
opmatrix check.
Yes under a condition, which opmatrix explain states: F.gelu.
Measured without edge inputs: 13 cells. opmatrix probe --edges tries them.
Declarations and runs disagree on 3 cells; opmatrix audit lists them.
Details: opmatrix explain index_fill
""",
    )


def test_markdown(view):
    text = view(
        "summary", "--top", "7", "--transforms", "vmap,jvp", "--format", "markdown", "--forward-ad", "--limit", 2
    )
    assert_expected_inline(
        text,
        """\
## Function transform support

torch.func on torch 2.99.0+cpu, measured on the CPU in float32 (snapshot small.json). Cells without a run follow test_ops.py.

The 7 most used operators: 100% of all usage, ranked by PyTorch's GitHub count.

| Transform | Meaning | Yes | No | (by design) | Unknown | Yes by usage |
| --- | --- | ---: | ---: | ---: | ---: | ---: |
| `vmap` | batching, by any means | 4 | 2 | 1 | 1 | 82.0% (2.0% unknown) |
| `jvp` | forward mode | 5 | 1 | 0 | 1 | 90.0% (2.0% unknown) |

| Forward AD | Operators |
| --- | ---: |
| OpInfo-tested operators | 6 |
| differentiable | 5 |
| differentiable, without forward AD | 1 |
| with forward AD | 4 |
| with forward AD, No under jvp | 0 |
| with forward AD, Unknown under jvp | 0 |
| with forward AD, Yes under jvp | 4 |
| with forward AD, Yes or Unknown (coverage) | 4 |

| Kind | Fault | What helps |
| --- | --- | --- |
| Wrong values | `index_fill` under `vmap` |  |
| Fails | `cdist` in forward mode |  |
| By design | `nonzero` under `vmap` |  |

### Operators that are No or Unknown, most used first

| Operator | Usage | Verdict |
| --- | ---: | --- |
| `nonzero` | 10.0% | No (raises, by design): vmap |
| `cdist` | 8.0% | No (raises): jvp |

(2 of 4 rows; --limit 0 lists all)

- 2 Unknown cells (no_opinfo): give samples with --opinfos MODULE:NAME, or try your own call with opmatrix check.
- Yes under a condition, which opmatrix explain states: F.gelu.
- Measured without edge inputs: 9 cells. opmatrix probe --edges tries them.
- Declarations and runs disagree on 2 cells; opmatrix audit lists them.

This evidence does not say whether a No hits usual calls or only rare ones.

Details: `opmatrix explain index_fill`
""",
    )
    assert cmarkgfm.github_flavored_markdown_to_html(text).count("<table>") == 4


def test_json_is_the_report_without_operators(view):
    summary, report = (json.loads(view(command, "--top", "4", "--format", "json")) for command in ("summary", "report"))
    assert len(report.pop("operators")) == 4
    assert summary == report
    assert summary["usage_share"] == 0.88
    assert summary["summary"]["jvp"]["usage"] == {"yes": 800 / 880, "no": 80 / 880, "unknown": 0}


def test_csv(view):
    lines = csv.DictReader(view("summary", "--top", "7", "--format", "csv", "--forward-ad").splitlines())
    vmap = next(line for line in lines if line["transform"] == "vmap")
    assert [vmap[key] for key in ("yes", "no", "unknown", "by_design", "usage_no")] == ["4", "2", "1", "1", "0.16"]
    assert [vmap[key] for key in ("torch", "device", "forward_ad_without_forward_ad")] == ["2.99.0+cpu", "cpu", "1"]


def test_forward_ad_figures_do_not_need_the_jvp_column(view):
    document = json.loads(view("summary", "--top", "7", "--transforms", "vmap", "--forward-ad", "--format", "json"))
    assert document["forward_ad"] == {
        "operators": 6,
        "differentiable": 5,
        "with_forward_ad": 4,
        "without_forward_ad": 1,
        "coverage": 4,
        "jvp_yes": 4,
        "jvp_no": 0,
        "jvp_unknown": 0,
    }


def test_limit(view):
    assert "(1 of 5 rows; --limit 0 lists all)" in view("summary", "--top", "7", "--limit", "1")
    assert "smm " in view("summary", "--top", "7", "--limit", "0")


def test_in_place_rows_and_modules_weigh_the_same_when_unranked(view):
    text = view("summary", "--ops", "Tensor.add_,torch.nn.LSTM", "--limit", "0")
    assert "weighted equally" in text
    assert "add_      50.0%  Unknown (untested): jvp" in text
    assert "nn.LSTM   50.0%  No (raises): vmap" in text


@pytest.mark.parametrize(("threshold", "status"), [("0", 0), ("57", 0), ("57%", 0), ("57.01", 1), ("100", 1)])
def test_gate(cli, tmp_path, threshold, status):
    path = write_snapshot(tmp_path / "s.json", {"cat": {}, "abs": {"jvp": failed()}}, usage={"cat": 57, "abs": 43})
    result = cli("summary", "--snapshot", path, "--fail-under", threshold, "--format", "json")
    assert result.exit_code == status
    assert json.loads(result.stdout)["summary"]["jvp"]["no"] == 1
    assert result.stderr.endswith(": jvp 57%.\n") == bool(status)


def test_unknown_does_not_pass_the_gate(cli, small):
    assert cli("summary", "--snapshot", small, "--ops", "smm", "--fail-under", "1").exit_code == 1


@pytest.mark.parametrize("threshold", ["nan", "101", "-1", "most"])
def test_bad_threshold(cli, small, threshold):
    result = cli("summary", "--snapshot", small, "--fail-under", threshold)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "from 0 to 100" in result.stderr


def test_shares_never_round_to_all_or_nothing(cli, tmp_path):
    path = write_snapshot(tmp_path / "s.json", {"cat": {}, "abs": {"jvp": failed()}}, usage={"cat": 10**6, "abs": 1})
    result = cli("summary", "--snapshot", path, "--transforms", "jvp", "--fail-under", "100", "--limit", "0")
    assert "  99.9%\n" in result.stdout
    assert "abs       <0.1%" in result.stdout
    assert "jvp 99.99%" in result.stderr


def test_says_how_to_get_an_answer_without_test_files(cli, tmp_path):
    path = write_snapshot(tmp_path / "s.json", {"cat": {}})
    text = " ".join(cli("summary", "--snapshot", path, "--evidence", "declared").stdout.split())
    assert "9 Unknown cells (untested): measure with --evidence both, or read PyTorch's test files with" in text


@pytest.mark.parametrize("width", [40, 60, 80])
@pytest.mark.parametrize("command", [["summary"], ["apis"], ["explain", "index_fill"]])
def test_narrow_terminals(view, monkeypatch, command, width):
    monkeypatch.setenv("COLUMNS", str(width))
    assert max(map(len, view(*command).splitlines())) <= width


def test_colour_is_for_stdout_alone(view, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[" in view("summary")
    view("summary", "-o", "plain.txt")
    assert "\x1b" not in Path("plain.txt").read_text(encoding="utf-8")
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in view("summary")


def test_views_import_neither_torch_nor_rich(small, pytestconfig):
    program = f"""
import contextlib, sys
sys.path.insert(0, {str(pytestconfig.rootpath)!r})
from opmatrix.cli.main import run
for command in (["summary"], ["apis"], ["explain", "cat"], ["report"]):
    assert "jinja2" not in sys.modules
    try:
        run([*command, "--snapshot", {small!r}, "-o", "out.txt"])
    except SystemExit as stop:
        assert not stop.code
print(sorted({{"torch", "numpy"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], encoding="utf-8") == "[]\n"


def test_labels_are_refused_without_a_source_that_has_them(cli, small):
    result = cli("summary", "--snapshot", small, "--weight", "labels")
    assert (result.exit_code, "Give `--usage models`" in result.stderr) == (2, True)


@pytest.mark.parametrize(("device", "warned"), [("gpu", True), ("cdua:0", True), ("cuda:0", False), ("npu", False)])
def test_a_misspelt_cuda_is_pointed_out(cli, small, device, warned):
    result = cli("summary", "--snapshot", small, "--evidence", "declared", "--device", device)
    assert (result.exit_code, "Did you mean cuda?" in result.stderr) == (0, warned)


def test_a_misspelt_command_gets_a_suggestion(cli):
    result = cli("sumary")
    assert (result.exit_code, "Did you mean summary?" in result.stderr) == (2, True)
