import csv
import html
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import cmarkgfm
import pytest
from expecttest import assert_expected_inline

from opmatrix.analysis.document import decode_report, is_report
from opmatrix.model.causes import Cause
from opmatrix.system.errors import OpmatrixError
from opmatrix.views.templating import render
from tests.builders import failed, write_snapshot

FIXTURE = Path(__file__).parents[1] / "fixtures" / "formats" / "report-1.json"
AWKWARD = "=SUM(A1) | a_b_ *c* <script>x</script> @octocat #12 `tick` [l](u) &amp; \\"


def test_markdown(view):
    assert_expected_inline(
        view("report", "--top", "7", "--transforms", "vmap,fast_vmap,jvp"),
        """\
# Function transform support in torch 2.99.0+cpu

torch 2.99.0+cpu, measured on the CPU in float32 (snapshot small.json). Cells without a run follow test_ops.py.
The 7 most used operators: 100% of all usage, ranked by PyTorch's GitHub count.

| Transform | Meaning | Yes | (slow) | No | (by design) | Unknown | Yes by usage |
| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |
| `vmap` | batching, by any means | 4 | 1 | 2 | 1 | 1 | 82.0% (2.0% unknown) |
| `jvp` | forward mode | 5 | - | 1 | 0 | 1 | 90.0% (2.0% unknown) |

This evidence does not say whether a No hits usual calls or only rare ones. Slow: vmap loops.

- 3 Unknown cells (no_opinfo): give samples with --opinfos MODULE:NAME, or try your own call with opmatrix check.
- Yes under a condition, which opmatrix explain states: F.gelu.
- Measured without edge inputs: 13 cells. opmatrix probe --edges tries them.
- Declarations and runs disagree on 3 cells; opmatrix audit lists them.

3 faults, 1 with wrong values, worst and most used first. A fault is one thing to mend in PyTorch. It can show under several operators and transforms, and at an edge input of a Yes, so the table above counts differently.

## Wrong values (1)

The call returns a wrong number or shape, or a derivative of zero, with no error.

- `index_fill` gives a wrong value under `vmap`
  - `torch.op(float32[3])`: differs from a loop by 2.5
  - Script: `opmatrix explain index_fill --transforms vmap --snapshot small.json --fault 9fbcd3 --repro`

## Fails (1)

The call works without the transform, and raises an error under it.

- `cdist` raises in forward mode
  - `torch.cdist(a, b)`: NotImplementedError: Trying to use forward AD with \\_cdist_forward that does not support it
  - Use reverse mode, such as `jacrev` for `jacfwd`, and confirm the result with `opmatrix check`. Or write the operator out with simpler ones.
  - Script: `opmatrix explain cdist --transforms jvp --snapshot small.json --fault 395a68 --repro`

## Slow (1)

The result is right, but a kernel has no batching rule, so vmap loops over the batch.

- `histc` falls back to a loop under `vmap`
  - `torch.histc(float32[3])`: fell back for aten::histc
  - Where this call takes much of the time, compute the same values with other operators, or call it on the whole batch outside vmap.
  - Script: `opmatrix explain histc --transforms fast_vmap --snapshot small.json --fault 98a72e --repro`

## By design

The transform cannot or will not support the call, and says so with an error.

- `nonzero` under `vmap`: The output's shape depends on the data, so the results for a batch cannot be stacked.

## Unknown

- `smm` under `vmap` and `jvp`: PyTorch has no OpInfo for it, so there are no samples to run.

## Operators with a No, an Unknown or a wrong value

Most used first. Usage is the operator's share within this selection.

| Operator | Usage | vmap | jvp |
| --- | ---: | --- | --- |
| `nonzero` | 10.0% | No (by design) | Yes |
| `cdist` | 8.0% | Yes | **No** |
| `index_fill` | 6.0% | **No (wrong value)** | Yes |
| `histc` | 4.0% | Yes (slow) | Yes |
| `smm` | 2.0% | Unknown | Unknown |

<details><summary>Yes throughout: 2 operators</summary>

- Yes: `cat`
- Yes, given randomness="different": `F.gelu`

</details>
""",
    )


def test_csv(view):
    assert_expected_inline(
        view("report", "--ops", "histc,index_fill", "--transforms", "fast_vmap", "--format", "csv"),
        """\
operator,usage,transform,support,source,cause,partial,disagrees,kernels,conditions,detail,by_design,edges,issues,polyfill,scope,when,severity,autograd,fixed_in
index_fill,60,fast_vmap,no,measured,wrong_result,true,true,,,torch.op(float32[3]): differs from a loop by 2.5,false,false,,false,,,value,false,
histc,40,fast_vmap,no,measured,fallback,false,false,aten::histc,,torch.histc(float32[3]): fell back for aten::histc,false,false,,false,,,,false,
""",
    )


def test_json_cell(view):
    (operator,) = json.loads(view("report", "--ops", "histc", "--format", "json"))["operators"]
    assert (operator["name"], operator["usage"]) == ("histc", 40)
    assert operator["cells"]["fast_vmap"] == {
        "support": "no",
        "source": "measured",
        "cause": "fallback",
        "partial": False,
        "kernels": ["aten::histc"],
        "detail": "torch.histc(float32[3]): fell back for aten::histc",
        "conditions": [],
        "disagrees": False,
        "by_design": False,
        "issues": [],
        "drops_derivative": False,
        "root": "fallback of aten::histc",
        "scope": None,
        "when": "",
        "severity": None,
        "autograd": False,
        "fixed_in": "",
        "in_a_loop": False,
        "edges": False,
        "run": {"support": "no", "cause": "fallback", "calls": [{}]},
    }


@pytest.mark.parametrize("evidence", ["declared", "measured", "both"])
def test_every_no_and_unknown_has_a_reason(view, evidence):
    options = ["--ops", "*", "--evidence", evidence]
    operators = json.loads(view("report", *options, "--format", "json"))["operators"]
    page = html.unescape(cmarkgfm.github_flavored_markdown_to_html(view("report", *options)))
    cells = [cell for each in operators for cell in each["cells"].values() if cell["support"] != "yes"]
    reasons = [cell["detail"].rpartition("By design: ")[2].replace("torch.nn.functional.", "F.") for cell in cells]
    assert len(reasons) > 9
    assert [reason for reason in reasons if not reason or reason not in re.sub("</?code>", "", page)] == []


def test_names_and_reasons_stay_text(cli, tmp_path):
    path = write_snapshot(tmp_path / "s.json", {"__add__": {"vmap": failed(message=AWKWARD, call="")}, "=a|b": {}})
    options = ["--snapshot", path, "--ops", "*", "--transforms", "vmap"]
    page = cmarkgfm.github_flavored_markdown_to_html(cli("report", *options).stdout)
    assert "<td><code>__add__</code></td>" in page
    assert "<code>=a|b</code>" in page
    assert "<script" not in page
    assert "<a " not in page
    assert AWKWARD in html.unescape(page.replace("<code>", "").replace("</code>", ""))
    lines = list(csv.DictReader(io.StringIO(cli("report", *options, "--format", "csv").stdout)))
    assert [line["operator"] for line in lines] == ["'=a|b", "__add__"]
    assert lines[1]["detail"] == "'" + AWKWARD


def test_same_bytes_whatever_the_hash_seed_and_locale(small, pytestconfig):
    def report(seed, **more):
        environment = {**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": str(pytestconfig.rootpath), **more}
        command = [sys.executable, "-m", "opmatrix", "report", "--ops", "*", "--snapshot", small]
        return subprocess.check_output(command, env=environment)

    assert report("1") == report("2", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0", COLUMNS="30")


@pytest.mark.parametrize(
    ("name", "start"), [("r.md", "# "), ("r.CSV", "operator,"), ("r.json", "{"), ("r.html", "<!"), ("r", "# ")]
)
def test_the_file_name_picks_the_format(view, name, start):
    assert view("report", "-o", name) == ""
    assert Path(name).read_text(encoding="utf-8").startswith(start)


def test_the_flag_beats_the_file_name(view):
    view("report", "-o", "r.md", "--format", "json")
    assert json.loads(Path("r.md").read_bytes())["schema"] == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_own_template(view, encoding):
    source = (
        "é\r\n{% for each in operators %}\r\n{{ each.name | code }} {{ each.cells.jvp.support }}\r\n{% endfor %}\r\n"
    )
    Path("mine é.j2").write_bytes(source.encode(encoding))
    assert view("report", "--ops", "cat,cdist", "--template", "mine é.j2") == "é\n`cat` yes\n`cdist` no\n"


def test_own_template_extends_the_shipped_one_and_includes_its_neighbours(view):
    Path("title.j2").write_text("# Ours\n", encoding="utf-8")
    source = '{% extends "report.md.j2" %}{% block title %}{% include "title.j2" %}{% endblock %}'
    Path("report.md.j2").write_text(source, encoding="utf-8")
    assert view("report", "--template", "report.md.j2") == "# Ours\n" + view("report").partition("\n")[2]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% for %}", "t.j2:2: not a valid Jinja2 template"),
        ("\n\n{{ rows }}", "t.j2:3: 'rows' is undefined. The variables are basis, causes,"),
        ("{{ operators[0].nam }}", "has no attribute 'nam'"),
        ("{{ 1 | shout }}", "t.j2:1: not a valid Jinja2 template: No filter named 'shout'"),
        ("\n{{ 1 / 0 }}", "t.j2:2: the template failed with ZeroDivisionError"),
        ('{% include "gone.j2" %}', "t.j2:1: there is no template 'gone.j2'"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "nested too deeply"),
        ("{{" + "(" * 5000 + "}}", "nested too deeply"),
        ("caf\xe9", "t.j2:1: not valid UTF-8"),
        ("x" * (4 * 2**20 + 1), "limit of 4 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_template(cli, small, source, message):
    Path("t.j2").write_bytes(source.encode("latin-1"))
    Path("kept.md").write_bytes(b"old")
    result = cli("report", "--snapshot", small, "--template", "t.j2", "-o", "kept.md")
    assert result.exit_code == 2
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert Path("kept.md").read_bytes() == b"old"


def test_template_needs_a_format_that_has_one(cli, small):
    result = cli("report", "--snapshot", small, "--template", small, "--format", "csv")
    assert result.exit_code == 2
    assert "--template goes with" in result.stderr


def test_html_templates_escape(tmp_path):
    (path := tmp_path / "t.j2").write_text("{{ reason }}", encoding="utf-8")
    assert render("unused", {"reason": "<b>"}, override=path, html=True) == "&lt;b&gt;"


def test_the_saved_sample_still_opens():
    document, operators = decode_report(FIXTURE.read_bytes(), "sample")
    cells = {operator.name: operator.cells for operator in operators}
    assert document.torch == "2.99.0+cpu"
    assert cells["histc"]["fast_vmap"].verdict.cause is Cause.FALLBACK
    assert is_report(FIXTURE.read_bytes())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-200], "damaged"),
        (lambda data: data.replace(b'"schema": 1', b'"schema": 2'), "Upgrade opmatrix"),
        (lambda data: data.replace(b'"fallback"', b'"slow"'), "damaged"),
        (lambda data: data.replace(b'"operators"', b'"other"'), "is a summary"),
        (lambda data: b'{"name": "a package"}', "not a report"),
        (lambda data: b"[]", "not a report"),
    ],
)
def test_bad_saved_report(change, message):
    with pytest.raises(OpmatrixError, match=f"^saved: .*{message}"):
        decode_report(change(FIXTURE.read_bytes()), "saved")


@pytest.mark.parametrize("output_format", ["markdown", "csv", "json", "html"])
def test_same_bytes_from_the_cache_as_without_it(view, output_format):
    options = ["report", "--format", output_format, "--cache-dir", "cache"]
    assert view(*options, "--no-cache") == view(*options) == view(*options)
