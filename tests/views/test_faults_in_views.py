"""What the summary, the report and `explain` say of faults whose scope and condition were measured."""

import json
import re
import shlex
from pathlib import Path

import pytest
from expecttest import assert_expected_inline
from msgspec.structs import replace

from opmatrix import explain
from opmatrix.model.causes import Cause, Scope, Severity
from opmatrix.model.records import LAST_RESORT
from opmatrix.model.transforms import DEFAULT_TRANSFORMS
from opmatrix.views.wording import func_name, simplest_transforms
from tests.builders import at_edges, failed, issue, passed, write_snapshot

pytestmark = pytest.mark.usefixtures("made_up_usage", "releases")

ALWAYS, COMMON, CORNER = ({"scope": scope} for scope in Scope)
ATTENTION = "nn.functional.scaled_dot_product_attention"
SMOOTHING = failed(passed=2, root="smoothing", when="`label_smoothing` is set", repro="print('smoothing')", **CORNER)
HESSIAN = failed("wrong_result", "it is 1, not 2", root="norm", severity=Severity.VALUE, repro="print(1)", **ALWAYS)
NO_FORMULA = failed(root="attention", fixed_in="2.99.1", **ALWAYS)
AUTOCAST = issue(trigger="autocast", root="autocast", severity=Severity.DTYPE, when="autocast is on", **CORNER)
AT_ZERO = issue("raises", root="zero", when="`input` holds a zero", repro="print('zero')", autograd=True, **CORNER)
CELLS = {
    "nn.functional.linear": {"vmap": at_edges(AUTOCAST)},
    "nn.functional.cross_entropy": {"vmap": replace(SMOOTHING, issues=(AT_ZERO,)), "fast_vmap": SMOOTHING},
    ATTENTION: {"jvp": NO_FORMULA, "vmapjvp": NO_FORMULA, "fast_vmap": failed("fallback", root="flash", **ALWAYS)},
    "nn.functional.layer_norm": {"hessian": HESSIAN},
    "nonzero": {"vmap": failed(reason=Cause.DATA_DEPENDENT, **ALWAYS)},
}
POLYFILLED = {"nn.functional.layer_norm": {"hessian": passed(rules=("layer_norm",))}}


def write(cells, **options):
    """The operators are used less and less, and pass in every column that is not given."""
    rows = {name: dict.fromkeys(DEFAULT_TRANSFORMS, passed(edges=True)) | row for name, row in cells.items()}
    usage = {name: len(cells) - position for position, name in enumerate(cells)}
    write_snapshot(Path("s.json"), rows, usage=usage, **options)


@pytest.fixture
def show(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(CELLS, polyfilled=POLYFILLED)
    return lambda *arguments: cli(*arguments, "--snapshot", "s.json").stdout


def test_what_hits_a_usual_call_comes_before_any_corner(show):
    assert_expected_inline(
        show("summary", "--top", "5"),
        """\
torch.func on torch 2.99.0+cpu, measured on the CPU in float32 (snapshot s.json).
The 5 most used operators: 100% of all usage, ranked by PyTorch's GitHub count.

Transform             Yes  (slow)  No  (corner)  (by design)  Unknown  Usual calls that work
grad (vjp)              5       -   0         0            0        0                   100%
vmap                    3       1   2         1            1        0                  93.3%
vmap(grad) (vmapvjp)    5       0   0         0            0        0                   100%
jvp                     4       -   1         0            0        0                  80.0%
vmap(jvp) (vmapjvp)     4       0   1         0            0        0                  80.0%
jvp(grad) (jvpvjp)      5       -   0         0            0        0                   100%
jacrev                  5       -   0         0            0        0                   100%
jacfwd                  5       -   0         0            0        0                   100%
hessian                 4       -   1         0            0        0                  86.7%

Wrong values  F.layer_norm under hessian                                                  polyfill
Fails         F.scaled_dot_product_attention in forward mode                       fixed in 2.99.1
Slow          F.scaled_dot_product_attention under vmap
Corners       F.cross_entropy raises under vmap, when label_smoothing is set
              F.cross_entropy raises under vmap, when input holds a zero (ordinary autograd too)
Wrong dtypes  F.linear under vmap, when autocast is on
By design     nonzero under vmap

Usual calls have default options or come from real models. An operator's usage counts if all work.
Corner: only unusual calls fail. Slow: vmap loops. Polyfill: works in `with opmatrix.polyfill():`.
Details: opmatrix explain F.layer_norm
""",
    )


def test_the_polyfill_is_named_and_its_faults_are_gone(show):
    text = show("summary", "--polyfill")
    assert "with opmatrix.polyfill()" in text.splitlines()[0]
    assert "layer_norm" not in text


def test_any_number_of_faults_fits_one_screen_and_each_is_counted(show):
    kinds = {"wrong_result": "hessian", "raises": "jvp", "fallback": "fast_vmap"}
    condition = "`an_argument_with_a_long_name` is set to %d, and only `another_argument` is batched"
    cells = {
        f"{cause}_{number}": {column: failed(cause, root=f"{number}", when=condition % number, **COMMON)}
        for cause, column in kinds.items()
        for number in range(40)
    }
    write(cells)
    lines = show("summary").splitlines()
    assert len(lines) <= 32 and max(map(len, lines)) <= 100
    shown = set(re.findall(r"\b(?:wrong_result|raises|fallback)_\d+", "\n".join(lines)))
    assert {"wrong_result_0", "raises_0", "fallback_0"} <= shown
    assert f"{120 - len(shown)} more faults" in "\n".join(lines)
    assert "120 faults, 40 with wrong values" in show("report")
    assert set(cells) <= set(show("summary", "--limit", "0").split())


def test_a_corner_is_a_no_whose_usual_calls_work(show):
    vmap = json.loads(show("summary", "--format", "json"))["summary"]["vmap"]
    assert [vmap[key] for key in ("yes", "slow", "no", "corner", "by_design")] == [3, 1, 2, 1, 1]
    assert (vmap["usage"]["yes"], vmap["usage_usual"]) == (10 / 15, 14 / 15)


def test_the_report_states_each_fault_once(show):
    assert_expected_inline(
        show("report", "--transforms", "vmap,fast_vmap,jvp,hessian").partition("\n## ")[2],
        """\
Wrong values (1)

The call returns a wrong number or shape, or a derivative of zero, with no error.

- `F.layer_norm` gives a wrong value under `hessian`
  - Every call, such as `torch.op(float32[3])`: it is 1, not 2
  - It works inside `with opmatrix.polyfill():`.
  - Script: `opmatrix explain F.layer_norm --transforms hessian --snapshot s.json --fault ae9298 --repro`

## Fails (1)

The call works without the transform, and raises an error under it.

- `F.scaled_dot_product_attention` raises in forward mode
  - Every call, such as `torch.op(float32[3])`: RuntimeError: no
  - Fixed in torch 2.99.1.
  - Script: `opmatrix explain F.scaled_dot_product_attention --transforms jvp --snapshot s.json --fault 1c4b5a --repro`

## Slow (1)

The result is right, but a kernel has no batching rule, so vmap loops over the batch.

- `F.scaled_dot_product_attention` falls back to a loop under `vmap`
  - Every call, such as `torch.op(float32[3])`: RuntimeError: no
  - Run the transform inside `with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):`, which builds the whole score matrix.
  - Script: `opmatrix explain F.scaled_dot_product_attention --transforms fast_vmap --snapshot s.json --fault 26c8c8 --repro`

## Corners (2)

<details><summary>Show them</summary>

An unusual option or input raises, crashes, gives NaN or makes vmap loop.

| Fault | Call | What helps | ID |
| --- | --- | --- | --- |
| `F.cross_entropy` raises under `vmap` when `label_smoothing` is set | `torch.op(float32[3])` |  | `69931f` |
| `F.cross_entropy` raises under `vmap` when `input` holds a zero (ordinary autograd too) | `torch.op(float32[3])` |  | `3e9089` |

`opmatrix explain OPERATOR --fault ID --repro` prints a fault's script.

</details>

## Wrong dtypes (1)

<details><summary>Show them</summary>

The result or its derivative has another dtype than without the transform.

| Fault | Call | What helps | ID |
| --- | --- | --- | --- |
| `F.linear` gives another dtype under `vmap` when autocast is on | `torch.op(float32[3])` | Leave autocast out, and cast the parameters and the inputs yourself inside the function, as in `x.to(torch.bfloat16)`. Gradients come back in the parameters' own dtype. | `e6c11f` |

`opmatrix explain OPERATOR --fault ID --repro` prints a fault's script.

</details>

## By design

The transform cannot or will not support the call, and says so with an error.

- `nonzero` under `vmap`: The output's shape depends on the data, so the results for a batch cannot be stacked.

## Operators with a No, an Unknown or a wrong value

Most used first. Usage is the operator's share within this selection.

| Operator | Usage | vmap | jvp | hessian |
| --- | ---: | --- | --- | --- |
| `F.cross_entropy` | 26.7% | No (corner) | Yes | Yes |
| `F.scaled_dot_product_attention` | 20.0% | Yes (slow) | **No** | Yes |
| `F.layer_norm` | 13.3% | Yes | Yes | **No (wrong value)** |
| `nonzero` | 6.7% | No (by design) | Yes | Yes |

<details><summary>Yes throughout: 1 operator</summary>

- Yes, apart from a fault above: `F.linear`

</details>
""",
    )


def test_explain_leads_with_the_usual_call(show):
    text = show("explain", "F.cross_entropy", "--transforms", "grad,vmap")
    assert_expected_inline(
        text.partition("\nEvidence")[0],
        """\
nn.functional.cross_entropy
  A usual call works under grad.
  A usual call works under vmap, but some other call does not.

Faults, worst first
  - F.cross_entropy raises under vmap when `label_smoothing` is set
    - Scope: corner (no usual call).
    - Call: torch.op(float32[3])
    - Result: RuntimeError: no
    - In place of vmap, a loop over the samples always serves.
    - Compute the same values with other operators, or move this call out of the transform.
    - For its script, add --fault 69931f --repro
  - F.cross_entropy raises under vmap when `input` holds a zero (ordinary autograd too)
    - Scope: corner (no usual call). Ordinary autograd fails in the same way, so it is no gap of torch.func.
    - Call: torch.op(float32[3])
    - Result: differs by 1
    - In place of vmap, a loop over the samples always serves.
    - Compute the same values with other operators, or move this call out of the transform.
    - For its script, add --fault 3e9089 --repro
""",
    )
    assert "Fixed in torch 2.99.1." in show("explain", "sdpa")


def test_each_command_in_the_report_prints_that_script_alone(cli, show):
    commands = re.findall(r"Script: `opmatrix (.*)`", show("report"))
    scripts = [cli(*shlex.split(command)).stdout for command in commands]
    assert [script.count("# Seen on") for script in scripts] == [1, 1, 1]
    assert scripts[0].endswith("\nprint(1)\n")


def test_two_faults_of_one_cell_are_told_apart_by_their_ids(cli, show, capsys):
    failures = json.loads(show("explain", "F.cross_entropy", "--format", "json"))["operator"]["failures"]
    for failure in failures:
        exec(show("explain", "F.cross_entropy", "--fault", failure["id"], "--repro"), {})
        assert capsys.readouterr().out == f"{'zero' if failure['trigger'] else 'smoothing'}\n"
    assert explain("F.cross_entropy", snapshot="s.json").repro(failures[1]["id"]).endswith("print('zero')\n")
    refused = cli("explain", "F.cross_entropy", "--snapshot", "s.json", "--fault", "nope", "--repro")
    assert (refused.exit_code, refused.stdout) == (2, "")
    assert f"It has {failures[0]['id']}, {failures[1]['id']}." in refused.stderr


def test_a_title_holds_for_every_operator_that_it_names(show):
    write(
        {"rare": {"jvp": failed(root="lu", when="it is odd", **CORNER)}, "usual": {"jvp": failed(root="lu", **ALWAYS)}}
    )
    assert "- `usual` raises in forward mode\n" in show("report")
    assert "Shared by 2 operators: `usual` and `rare`." in show("report")


def test_code_patterns(show):
    branch = dict.fromkeys(DEFAULT_TRANSFORMS, passed()) | {"vmap": failed(root="branch", **ALWAYS)}
    write({"cat": {}}, patterns={"if tensor": branch}, polyfilled={"if tensor": {"vmap": passed(rules=(LAST_RESORT,))}})
    assert "0 of 1 work; 1 with the polyfill, 1 of them in a loop" in " ".join(show("summary").split())
    assert "| `if tensor` | vmap | works in a loop |" in show("report")
    text = show("explain", "if tensor")
    assert "This code raises under vmap." in text
    assert "It works inside `with opmatrix.polyfill():`, in a loop." in text


@pytest.mark.parametrize(
    ("column", "name"),
    [("vjp", "grad"), ("fast_vmapvjp", "vmap(grad)"), ("jvpvjp", "jvp(grad)"), ("hvp", "hvp"), ("jacrev", "jacrev")],
)
def test_columns_have_the_names_of_torch_func(column, name):
    assert func_name(column) == name


def test_a_transform_stands_for_those_that_build_on_it():
    assert simplest_transforms(["jvp", "fast_vmapjvp", "jacfwd", "hessian", "vmapvjp"]) == ["jvp", "vmap(grad)"]
