import csv
import html
import io
import json
import os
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

torch 2.99.0+cpu on cpu, by float32 measurements from snapshot small.json, then declarations from the OpInfos and test_ops.py.
7 operators (top 7), with 100% of all usage by PyTorch's GitHub count.

| Transform | Meaning | Yes | No | (always) | (some args) | (by design) | Unknown | Yes usage | No usage | (by design) | Unknown usage |
| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: |
| `vmap` | batching, by any means | 4 | 2 | 0 | 1 | 1 | 1 | 82.0% | 16.0% | 10.0% | 2.0% |
| `fast_vmap` | batching without the per-sample fallback | 4 | 2 | 1 | 1 | 0 | 1 | 88.0% | 10.0% | 0% | 2.0% |
| `jvp` | forward mode | 5 | 1 | 1 | 0 | 0 | 1 | 90.0% | 8.0% | 0% | 2.0% |

- Silently wrong results: index_fill.
- Yes under a condition, which opmatrix explain states: nn.functional.gelu.
- Measured without edge inputs: 13 cells. opmatrix probe --edges tries them.
- Declarations and runs disagree on 3 cells; opmatrix audit lists them.
- 3 Unknown cells (no_opinfo): give samples with --opinfos MODULE:NAME, or try your own call with opmatrix check.

## Silently wrong results

| Operators | Under | With | Example |
| --- | --- | --- | --- |
| `index_fill` | vmap | ordinary calls | `torch.op(float32[3])`: differs from a loop by 2.5 |

## Operators that are No or Unknown

Most used first.

| Operator | Uses | vmap | fast_vmap | jvp |
| --- | ---: | --- | --- | --- |
| `nonzero` | 100 | **No (raises, by design)** | Yes | Yes |
| `cdist` | 80 | Yes | Yes | **No (raises)** |
| `index_fill` | 60 | **No (wrong_result, partial)** | **No (wrong_result, partial)** | Yes |
| `histc` | 40 | Yes | **No (fallback)** | Yes |
| `smm` | 20 | **Unknown (no_opinfo)** | **Unknown (no_opinfo)** | **Unknown (no_opinfo)** |

- `wrong_result`: runs, and silently gives a wrong result
- `raises`: raises an error
- `fallback`: works only through the slow per-sample fallback
- `no_opinfo`: has no OpInfo, so no samples
- `partial`: fails for some arguments only
- `by design`: cannot or will not be supported

<details><summary>Yes throughout: 2 operators</summary>

| Operator | Uses | Remarks |
| --- | ---: | --- |
| `cat` | 500 |  |
| `nn.functional.gelu` | 200 | needs: randomness="different" (vmap) |

</details>

## Reasons

### `nonzero`

- **No (raises, by design)** under vmap: torch.nonzero(float32\\[3\\]): RuntimeError: vmap: We do not support batching operators that can output dynamic shape. By design: The output's shape depends on the data, so the results for a batch cannot be stacked.
  - Declared Yes, but measured No: test_vmap_exhaustive runs it, with no skip (test_ops.py:10).

### `cdist`

- **No (raises)** under jvp: torch.cdist(a, b): NotImplementedError: Trying to use forward AD with \\_cdist_forward that does not support it
  - Kernels: `aten::_cdist_forward`

### `index_fill`

- **No (wrong_result, partial)** under vmap: torch.op(float32\\[3\\]): differs from a loop by 2.5
  - Declared Yes, but measured No: test_vmap_exhaustive runs it, with no skip (test_ops.py:10).
- **No (wrong_result, partial)** under fast_vmap: torch.op(float32\\[3\\]): differs from a loop by 2.5
  - Declared Yes, but measured No: test_op_has_batch_rule runs it, with no skip (test_ops.py:10).

### `histc`

- **No (fallback)** under fast_vmap: torch.histc(float32\\[3\\]): fell back for aten::histc
  - Kernels: `aten::histc`

### `smm`

- **Unknown (no_opinfo)** under all 3 transforms: PyTorch has no OpInfo for it, so there are no samples to run.
""",
    )


def test_csv(view):
    assert_expected_inline(
        view("report", "--ops", "histc,index_fill", "--transforms", "fast_vmap", "--format", "csv"),
        """\
operator,usage,transform,support,source,cause,partial,disagrees,kernels,conditions,detail,by_design,edges,issues,polyfill
index_fill,60,fast_vmap,no,measured,wrong_result,true,true,,,torch.op(float32[3]): differs from a loop by 2.5,false,false,,false
histc,40,fast_vmap,no,measured,fallback,false,false,aten::histc,,torch.histc(float32[3]): fell back for aten::histc,false,false,,false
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
        "edges": False,
        "run": {"support": "no", "cause": "fallback"},
    }


@pytest.mark.parametrize("evidence", ["declared", "measured", "both"])
def test_every_no_and_unknown_has_a_reason(view, evidence):
    options = ["--ops", "*", "--evidence", evidence]
    operators = json.loads(view("report", *options, "--format", "json"))["operators"]
    page = html.unescape(cmarkgfm.github_flavored_markdown_to_html(view("report", *options)))
    details = [cell["detail"] for each in operators for cell in each["cells"].values() if cell["support"] != "yes"]
    assert len(details) > 9
    assert all(detail and detail in page for detail in details)


def test_names_and_reasons_stay_text(cli, tmp_path):
    path = write_snapshot(tmp_path / "s.json", {"__add__": {"vmap": failed(message=AWKWARD, call="")}, "=a|b": {}})
    options = ["--snapshot", path, "--ops", "*", "--transforms", "vmap"]
    page = cmarkgfm.github_flavored_markdown_to_html(cli("report", *options).stdout)
    assert "<td><code>__add__</code></td>" in page
    assert "<td><code>=a|b</code></td>" in page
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
        (lambda data: b'{"name": "a package"}', "not an opmatrix report"),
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
