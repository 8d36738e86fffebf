import io
import json
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

import opmatrix
from opmatrix.model.causes import Cause
from opmatrix.model.records import Declaration, Failure, Measurement
from tests.builders import failed, opinfo, write_snapshot

pytestmark = pytest.mark.usefixtures("releases")

FALLBACK_WARNING = """
/site-packages/torch/_functorch/vmap.py:619: UserWarning: There is a performance drop because we have not yet
implemented the batching rule for aten::histc. Please file us an issue on GitHub so that we can prioritize its
implementation. (Triggered internally at /pytorch/aten/src/ATen/functorch/BatchedFallback.cpp:81.)
"""
TRACEBACK = """Traceback (most recent call last):
  File "C:\\Users\\Zoë\\net.py", line 3, in forward
    return torch.cdist(x, y)
NotImplementedError: Trying to use forward AD with _cdist_forward that does not support it because it has not been
implemented yet.
"""


@pytest.fixture
def ask(view):
    return lambda *arguments: json.loads(view("explain", *arguments, "--format", "json"))


def test_every_piece_of_evidence_and_each_release(view):
    assert_expected_inline(
        view("explain", "torch.cdist", "--transforms", "vmap,jvp"),
        """\
cdist
  A usual call raises under jvp.
  A usual call works under vmap.

Faults, worst first
  - cdist raises in forward mode
    - Call: torch.cdist(a, b)
    - Result: NotImplementedError: Trying to use forward AD with _cdist_forward that does not support it
    - Use reverse mode, such as `jacrev` for `jacfwd`, and confirm the result with `opmatrix check`.
    - Or write the operator out with simpler ones.
    - For its script, add --fault 395a68 --repro

Evidence
  APIs      torch.cdist
  usage     8.0% of all, ranked by PyTorch's GitHub count
  OpInfo    cdist from op_db; claims supports_autograd
  rests on  torch 2.99.0+cpu, measured on the CPU in float32 (snapshot small.json). Cells without a run follow
            test_ops.py.

vmap (batching, by any means): Yes
  measured  Yes: 3 samples in float32: 3 passed.
  declared  Yes: test_vmap_exhaustive runs it, with no skip (test_ops.py:10).

jvp (forward mode): No (raises)
  samples   1 sample in float32: 1 failed
  kernels   aten::_cdist_forward
  declared  No (no_forward_ad): The OpInfo of cdist has supports_autograd without supports_forward_ad.

The columns that are No in a shipped torch release, measured on the CPU, exemptions aside:
transform  2.9.0        2.10.0  2.11.0
vmap       Yes          Yes     No (crash)
jvp        No (raises)  Yes     Yes

Turns No in 2.11.0: vmap.
Turns Yes in 2.10.0: jvp.
""",
    )


def test_a_pasted_warning(view):
    assert_expected_inline(
        view("explain", FALLBACK_WARNING, "--transforms", "fast_vmap"),
        """\
The kernel is aten::histc. The kernel has no batching rule, so vmap runs it once a sample: slow, but not an error.

Advice (not tried on your code)
  - Where this call takes much of the time, compute the same values with other operators, or call it on the whole batch
    outside vmap.

may come from  why
histc          seen under fast_vmap

histc
  A usual call falls back to a loop under vmap.

Faults, worst first
  - histc falls back to a loop under vmap
    - Call: torch.histc(float32[3])
    - Result: fell back for aten::histc
    - For its script, add --fault 98a72e --repro

Evidence
  APIs      torch.histc
  usage     4.0% of all, ranked by PyTorch's GitHub count
  OpInfo    histc from op_db; claims no autograd
  rests on  torch 2.99.0+cpu, measured on the CPU in float32 (snapshot small.json). Cells without a run follow
            test_ops.py.

fast_vmap (batching without the per-sample fallback): No (fallback)
  samples   1 sample in float32: 1 failed
  kernels   aten::histc
  declared  No (xfail): xfail for histc (test_ops.py:21)

The columns that are No in a shipped torch release, measured on the CPU, exemptions aside:
transform  2.9.0          2.10.0         2.11.0
fast_vmap  No (fallback)  No (fallback)  No (fallback)
""",
    )


def test_inactive_declarations_are_shown_as_such(view):
    assert "  inactive  xfail for cat on cuda (test_ops.py:22): flaky | <b>\n" in view("explain", "cat")


def test_an_exemption_shows_its_place_and_what_it_hides(view):
    text = view("explain", "nonzero", "--transforms", "vmap")
    assert "exemption  by design: " in text
    assert "(exemptions.toml:" in text
    assert "Call: torch.nonzero" in text


def test_an_overruled_exemption_says_so(ask):
    entry = '[[exempt]]\noperators = ["index_fill"]\ntransforms = ["vmap", "jvp"]\nreason = "Fine."\n'
    Path("own.toml").write_text(entry, encoding="utf-8")
    cells = ask("index_fill", "--exemptions", "own.toml")["operator"]["cells"]
    assert (cells["vmap"]["verdict"]["cause"], cells["vmap"]["exemption"]["applied"]) == ("wrong_result", False)
    assert (cells["jvp"]["verdict"]["cause"], cells["jvp"]["exemption"]["applied"]) == ("exempt", True)


def test_conditions_and_remedies(view):
    assert 'works under vmap, given randomness="different".' in view("explain", "F.gelu")
    assert "  to decide  give samples with --opinfos" in view("explain", "smm")


@pytest.mark.parametrize(
    ("question", "operator", "kernel"),
    [
        ("Tensor.add_", "add_", None),
        ("nn.LSTM", "nn.LSTM", None),
        ("`cat`", "cat", None),
        ("aten::cat", "cat", "aten::cat"),
        ("torch.ops.aten.add.Tensor", "add", "aten::add.Tensor"),
        ("torch.ops.aten.cat.default", "cat", "aten::cat"),
        ("aten::gelu_backward", "nn.functional.gelu", "aten::gelu_backward"),
        ("GeluBackward0", "nn.functional.gelu", "aten::gelu_backward"),
        ("_cdist_backward", "cdist", "aten::_cdist_backward"),
        ("aten::mkldnn_rnn_layer", "nn.LSTM", "aten::mkldnn_rnn_layer"),
        ("aten::concatenate_backward", "cat", "aten::concatenate_backward"),  # only an old release met it
        (TRACEBACK, "cdist", "aten::_cdist_forward"),
        (
            "RuntimeError: derivative for aten::gelu_backward is not implemented",
            "nn.functional.gelu",
            "aten::gelu_backward",
        ),
        ("vmap: We do not support batching operators that can output dynamic shape. Attempted", "nonzero", None),
    ],
)
def test_what_users_arrive_with(ask, question, operator, kernel):
    answer = ask(question)
    assert (answer["operator"]["name"], answer["kernel"]) == (operator, kernel)


@pytest.mark.parametrize(
    ("question", "operator", "transforms"),
    [
        ("jvp(F.gelu)", "nn.functional.gelu", ["jvp"]),
        ("torch.func.jvp(lambda x: x.add_(1), (x,), (tangent,))", "add_", ["jvp"]),
        ("vmap(grad(cdist), in_dims=(0, None))(x, y)", "cdist", ["vmap(grad)", "fast_vmapvjp"]),
        ("Can I use nn.LSTM with forward mode or grad?", "nn.LSTM", ["jvp", "grad"]),
        ("jvp of grad of index fill", "index_fill", ["jvp(grad)"]),
        ("fill jvp", "index_fill", ["jvp"]),
    ],
)
def test_a_question_may_name_its_transforms(ask, question, operator, transforms):
    answer = ask(question)["operator"]
    assert (answer["name"], list(answer["cells"])) == (operator, transforms)


def test_an_unquoted_message(ask):
    assert ask("Batching", "rule", "not", "implemented", "for", "aten::cat.")["obstacle"] == "no_batching_rule"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "cp1252"])
def test_the_error_that_ends_a_piped_log_comes_first(ask, monkeypatch, encoding):
    log = (FALLBACK_WARNING + TRACEBACK).replace("\n", "\r\n").encode(encoding)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(log), encoding="ascii"))
    answer = ask("-")
    assert (answer["operator"]["name"], answer["other_kernels"]) == ("cdist", ["aten::histc"])


def test_a_message_that_names_no_operator(view):
    text = view("explain", "RuntimeError: vmap: called random operation while in randomness error mode.")
    assert 'randomness="different"' in text
    assert "opmatrix check" in text


def test_a_kernel_of_another_library(view):
    text = view("explain", "we have not yet implemented the batching rule for mylib::blur. Please file")
    assert text.startswith("The kernel is mylib::blur. The kernel has no batching rule")
    assert "register_vmap" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["index_fil"], "Did you mean index_fill?"),
        (["F.gleu"], "nn.functional.gelu"),
        (["jvp(F.gleu)"], "nn.functional.gelu"),
        (["vmap(grad)"], "vmap(grad) is a transform"),
        (["aten::cdsit"], "Did you mean cdist?"),
        (["cat", "add"], "neither one operator's name nor a message"),
        (["x" * 5000], "neither one operator's name nor a message"),
        ([" "], "nothing to explain"),
        (["cat", "--repro", "--evidence", "declared"], "--evidence both"),
        (["called random operation while in randomness error mode", "--repro"], "needs one operator"),
    ],
)
def test_bad_questions(cli, small, arguments, message):
    result = cli("explain", *arguments, "--snapshot", small)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_huge_log_is_refused(cli, small, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"x " * 2**20), encoding="ascii"))
    assert "limit of 1 MB" in cli("explain", "-", "--snapshot", small).stderr


def test_a_damaged_shipped_release(cli, small, releases):
    (releases / "2.10.0.json.gz").write_bytes(b'{"a": 1}')
    result = cli("explain", "cat", "--snapshot", small)
    assert result.exit_code == 2
    assert "Install opmatrix again" in result.stderr


def test_repro_prints_only_python(view):
    assert_expected_inline(
        view("explain", "index_fill", "--repro"),
        """\
# index_fill gives a wrong value under vmap
# Seen on torch 2.99.0+cpu, device cpu.
import torch
print('wrong')
""",
    )


def test_repro_of_an_exempt_no_a_missing_script_and_no_failure(view):
    assert view("explain", "nonzero", "--repro").endswith("\nimport torch\n")
    assert "# The probe could not write a script" in view("explain", "nn.LSTM", "--repro")
    assert view("explain", "cat", "--repro").startswith("# cat has no measured fault under grad,")


def test_a_variant_for_another_device_is_named_once(cli, tmp_path):
    only_cuda = Declaration("only", "bmm", "triton", devices=("cpu",), reason="Only runs on cuda")
    opinfos = [opinfo("bmm"), opinfo("bmm", variant="triton", decorators=(only_cuda,))]
    text = cli("explain", "bmm", "--snapshot", write_snapshot(tmp_path / "s.json", {"bmm": {}}, opinfos=opinfos)).stdout
    assert "bmm (triton) from op_db; left out on cpu: Only runs on cuda" in text
    assert text.count("triton") == 1


def test_what_holds_for_every_transform_is_said_once(cli, tmp_path):
    opinfos = [opinfo("cat", decorators=(Declaration("other", "cat", "", reason="skipCPUIfNoLapack"),))]
    text = cli("explain", "cat", "--snapshot", write_snapshot(tmp_path / "s.json", {"cat": {}}, opinfos=opinfos)).stdout
    assert text.count("No test files were read") == text.count("skipCPUIfNoLapack") == 1
    assert "  no skip   other for cat" in text


ITEM = "RuntimeError: vmap: It looks like you're calling .item() on a Tensor. We don't support vmap over calling .item() on a Tensor"
PYTHON_STYLE = f"""Traceback (most recent call last):
  File "/home/a b/train.py", line 30, in <module>
    vmap(step)(x.narrow(0, 0, 2))
  File "/env/lib/python3.11/site-packages/torch/_functorch/apis.py", line 208, in wrapped
    return vmap_impl(
  File "/home/a b/train.py", line 12, in step
    return model(x)
           ^^^^^^^^
  File "/env/lib/python3.11/site-packages/nets/layers.py", line 7, in forward
    return x / float(x.max())
{ITEM}
"""
IPYTHON_STYLE = f"""\x1b[0;31mRuntimeError\x1b[0m                              Traceback (most recent call last)
Cell In[3], line 5
----> 5 vmap(step)(x)

File /env/site-packages/torch/_functorch/apis.py:208, in vmap.<locals>.wrapped(*args, **kwargs)
--> 208     return vmap_impl(

Cell In[2], line 12, in step(x)
     11 def step(x):
---> 12     return model(x)

{ITEM}
"""
PYTEST_STYLE = f"""tests/test_net.py:12: in step
    return model(x)
/env/site-packages/torch/nn/modules/module.py:1775: in _call_impl
    return forward_call(*args, **kwargs)
E   {ITEM}
"""


@pytest.fixture
def ask_about(cli, tmp_path):
    def ask(cells, *arguments, **snapshot):
        return cli("explain", *arguments, "--snapshot", write_snapshot(tmp_path / "s.json", cells, **snapshot)).stdout

    return ask


@pytest.mark.parametrize(
    ("log", "where"),
    [
        (PYTHON_STYLE, "/home/a b/train.py:12"),
        ("".join(f"[rank0]: {line}\n" for line in PYTHON_STYLE.splitlines()), "/home/a b/train.py:12"),
        (IPYTHON_STYLE, "In[2]:12"),
        (PYTEST_STYLE, "tests/test_net.py:12"),
    ],
)
def test_a_traceback_names_the_users_line_and_no_operator_that_shares_its_text(ask_about, log, where):
    answer = json.loads(ask_about({"narrow": {"vmap": failed(message=ITEM)}}, log, "--format", "json"))
    assert (answer["where"], answer["source"]) == (where, "return model(x)")
    assert (answer["operator"], answer["candidates"]) == (None, {})
    assert ("in an installed library" if "nets/layers.py" in log else "Keep the value a tensor") in " ".join(
        answer["advice"]
    )


def test_a_shared_message_needs_the_call_to_name_an_operator(ask_about):
    cells = {name: {"vmap": failed(message=ITEM)} for name in ("narrow", "index_reduce")}
    assert json.loads(ask_about(cells, ITEM, "--format", "json"))["candidates"] == {}
    log = PYTHON_STYLE.replace("x / float(x.max())", "x.exp().narrow(0, start, 2)")
    assert json.loads(ask_about(cells, log, "--format", "json"))["candidates"] == {"narrow": ["vmap"]}


def test_a_captured_write_does_not_point_to_others_that_use_the_kernel(ask_about):
    message = (
        "RuntimeError: attempted to call in-place operation (aten::add_.Tensor) that would mutate a captured Tensor."
    )
    text = ask_about({"nn.BatchNorm1d": {"vjp": failed(message=message, kernels=["aten::add_.Tensor"])}}, message)
    assert "BatchNorm" not in text
    assert "an argument of the function" in text


def test_an_unknown_error_under_a_transform_still_gets_its_line(view):
    text = view("explain", PYTHON_STYLE.replace(ITEM, "KeyError: 'bias'"))
    assert "train.py:12" in text
    assert "no particular advice" in text


def test_the_api_takes_an_exception(small):
    def step():
        raise RuntimeError(ITEM)

    with pytest.raises(RuntimeError) as caught:
        step()
    explanation = opmatrix.explain(caught.value, snapshot=small)
    assert "raise RuntimeError(ITEM)" in explanation
    assert "Keep the value a tensor" in " ".join(explanation.advice)


def with_issues():
    wrong = Failure(
        Cause.WRONG_RESULT, "misses", "cat(a)", repro="print(1)", trigger="zero", expected="1.0", actual="nan"
    )
    raises = Failure(Cause.RAISES, "RuntimeError: no", "cat(b)", repro="print(2)", trigger="zero_dim")
    return {
        "cat": {
            "vmap": Measurement(passed=1, edges=True, issues=(raises,)),
            "jvp": Measurement(passed=1, edges=True, issues=(wrong,)),
            "jvpjvp": failed("wrong_result", "is off", call="cat(c)"),
        }
    }


def test_faults_come_worst_first_from_any_column(ask_about):
    text = ask_about(with_issues(), "cat", "--transforms", "vmap")
    assert [line for line in text.splitlines() if line.startswith("  - ")] == [
        "  - cat gives a wrong value under jvp(jvp)",
        "  - cat gives a wrong value in forward mode with an exact zero in the input",
        "  - cat raises under vmap with a 0-d tensor",
    ]


def test_a_bug_report(ask_about):
    assert_expected_inline(
        ask_about(with_issues(), "cat", "--transforms", "jvp", "--repro", "--format", "markdown"),
        """\
# `cat` gives a wrong value in forward mode with an exact zero in the input

```python
print(1)
```

- Call: `cat(a)`
- Expected: `1.0`
- Actual: `nan` (misses)

## Versions

- Torch: `2.99.0+cpu`
- Commit: `c0ffeec0ffeec0ffeec0ffeec0ffeec0ffeec0de`
- Platform: Linux x86_64
- Device: cpu
""",
    )
    assert "# Expected: 1.0\n# Actual: nan\nprint(1)" in ask_about(with_issues(), "cat", "--repro")
    assert "give --transforms jvpjvp,jvp,vmap" in ask_about(with_issues(), "cat", "--transforms", "grad", "--repro")


def test_a_polyfill_is_offered_only_where_it_was_measured_to_work(ask_about):
    no_formula = failed(
        message="Trying to use forward AD with _cdist_forward that does not support it",
        kernels=["aten::_cdist_forward"],
    )
    cells = {"cdist": {"jvp": no_formula, "vmap": failed()}}
    polyfilled = {"cdist": {"jvp": Measurement(passed=1, rules=("cdist",)), "vmap": failed()}}
    answer = json.loads(ask_about(cells, TRACEBACK, "--format", "json", polyfilled=polyfilled))
    assert "`opmatrix.polyfill()`" in answer["advice"][0]
    assert [name for name, cell in answer["operator"]["cells"].items() if cell["polyfills"]] == ["jvp"]
    assert ask_about(cells, "cdist", polyfilled=polyfilled).count("works with opmatrix.polyfill()") >= 1
    assert "polyfill()" not in ask_about(cells, "cdist")


def test_a_dropped_derivative_warns(ask_about):
    cells = {"special.bessel_j0": {"vjp": Measurement(not_differentiable=1, drops_derivative=True)}}
    text = " ".join(ask_about(cells, "special.bessel_j0", "--transforms", "grad").split())
    assert "silently gives 0" in text
    assert "supply it with an" in text
