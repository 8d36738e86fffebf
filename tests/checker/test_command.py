import inspect
import json
import os
import subprocess
import sys

import cmarkgfm
import jsonschema
import pytest
import torch
from expecttest import assert_expected_inline

from opmatrix import OpmatrixError, check
from opmatrix.system.package import DATA

NET = """\
import torch
from torch import nn

class Gate(nn.Module):
    def forward(self, x):
        return x * x.sum().item()

def blocked():
    print("building")
    return nn.Sequential(nn.Linear(4, 4), Gate(), Gate(), nn.Dropout()), (torch.ones(3, 4),)

def random():
    return nn.Dropout(), (), {"input": torch.ones(3, 4)}

def slow():
    return lambda x: torch.histc(x, 3), (torch.rand(3, 4),)

def broken():
    return nn.Linear(5, 5), (torch.ones(3, 4),)

def markup():
    def function(x):
        if torch._C._are_functorch_transforms_active():
            raise ValueError("a | b <script>alert(1)</script> @someone \\x1b[31m")
        return x
    return function, (torch.ones(2),)

def bare():
    return nn.Linear(4, 4)

def crashes():
    return {}["missing"]

def exits():
    raise SystemExit(0)

def vector(output):
    return output
"""
SCHEMA = DATA / "schemas" / "check.schema.json"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(NET, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("net", None)


@pytest.mark.torch_release("2.13.0")
def test_text(cli):
    result = cli("check", "net.py:blocked", "--transforms", "grad,vmap,per_sample_grad")
    assert (result.exit_code, result.stderr) == (1, "building\n")
    assert_expected_inline(
        result.stdout.replace(torch.__version__, "2.13.0"),
        """\
Sequential on torch 2.13.0

transform        outcome  detail
grad             works    agrees with ordinary autograd; see the notes
vmap             raises   2 blockers
per_sample_grad  raises   2 blockers

vmap, per_sample_grad: raises
  1. item: data-dependent control flow or shape (observed)
    line     net.py:6: return x * x.sum().item()
    module   1, 2
    kernel   aten::_local_scalar_dense
    message  RuntimeError: vmap: It looks like you're calling .item() on a Tensor. We don't support vmap over calling
             .item() on a Tensor, please try to rewrite what you're doing with other operations.
    Advice (not tried on your code): Run the transform inside `with opmatrix.polyfill():`, which needs no edit: see the
    fix. Keep the value a tensor: drop `.item()`, `float()`, `.tolist()` and `.numpy()`, and write `torch.stack([a, b])`
    for `torch.tensor([a, b])`. For a slice `x[:n]`, mask with `torch.arange(len(x)) < n`. To log a value, return it and
    read it outside.
  2. nn.functional.dropout: randomness (predicted)
    line     torch/nn/modules/dropout.py:73: return F.dropout(input, self.p, self.training, self.inplace)
    module   3
    kernel   aten::bernoulli_.float
    message  RuntimeError: vmap: called random operation while in randomness error mode. Please either use the 'same' or
             'different' randomness flags on vmap or perform the randomness operation out of vmap
    Advice (not tried on your code): Pass `randomness="different"` to `vmap`, so that each sample draws its own numbers,
    or call `model.eval()` to turn dropout off. `jacfwd` needs `randomness="same"`, and a Hessian is then
    `jacfwd(jacrev(f), randomness="same")`.

Submodules
  - Sequential: vmap, per_sample_grad (raises)
    - 1, 2 (Gate): vmap, per_sample_grad (raises)
    - 3 (Dropout): vmap, per_sample_grad (raises)
    - 0: no blocker found

Fix 1: Use opmatrix.polyfill() and pass randomness="different"
  fixes    vmap (raises -> works), per_sample_grad (raises -> works)
  breaks   nothing that was checked
  rules    read_and_split
  changes  Under a transform its rules run in place of torch's own code, and may call your function more than once. Each
           sample draws its own random numbers.

import functools
import opmatrix
import torch

vmap = functools.partial(torch.func.vmap, randomness="different")  # use this in place of torch.func.vmap

with opmatrix.polyfill():
    ...  # run the transform here

Notes
  - grad: The gradient is cut or redefined on purpose, so finite differences do not apply (item at net.py:6).
""",
    )


def test_a_fix_is_printed_ready_to_paste(cli):
    stdout = cli("check", "net:random", "--transforms", "vmap").stdout
    assert_expected_inline(
        stdout[stdout.index("Fix 1") : stdout.index("Notes")],
        """\
Fix 1: Pass randomness="different"
  fixes    vmap (raises -> works)
  breaks   nothing that was checked
  changes  Each sample draws its own random numbers.

import functools
import torch

vmap = functools.partial(torch.func.vmap, randomness="different")  # use this in place of torch.func.vmap

""",
    )


def test_json_follows_the_published_schema(cli):
    schema = json.loads(SCHEMA.read_bytes())
    for factory, key, expected in (("blocked", "where", "net.py:6"), ("random", "cause", "randomness")):
        document = json.loads(cli("check", f"net.py:{factory}", "--transforms", "vmap", "--format", "json").stdout)
        jsonschema.validate(document, schema)
        assert (document["schema"], document["results"]["vmap"]["blockers"][0][key]) == (1, expected)


def test_markdown_keeps_a_users_text_as_text(cli, tmp_path):
    assert cli("check", "net.py:markup", "--transforms", "vmap", "-o", "report.md")[:2] == (1, "")
    page = cmarkgfm.github_flavored_markdown_to_html((tmp_path / "report.md").read_text(encoding="utf-8"))
    assert "a | b &lt;script&gt;alert(1)&lt;/script&gt; <code>@someone</code>" in page
    text = cli("check", "net.py:markup", "--transforms", "vmap").stdout
    assert ("@someone" in text, "\x1b" in text) == (True, False)


def test_a_narrow_terminal(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    lines = cli("check", "net.py:blocked", "--transforms", "vmap", "--no-fixes").stdout.splitlines()
    assert max(map(len, lines)) <= 50


@pytest.mark.torch_release("2.13.0")
def test_a_fallback_fails_only_when_strict(cli):
    assert [cli("check", "net.py:slow", "--transforms", "vmap", *flag).exit_code for flag in ([], ["--strict"])] == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("flags", "keyword", "value"),
    [
        (["--transforms", "vmap", "--transforms", "JVP"], "transforms", ["vmap", "jvp"]),
        (["--randomness", "same"], "randomness", "same"),
        (["--in-dims", "input=1"], "in_dims", {"input": 1}),
        (["--in-dims", "1,none"], "in_dims", {"0": 1, "1": None}),
        (["--no-fixes"], "fixes", False),
        (["--wrt", "inp*"], "wrt", ("inp*",)),
        (["--polyfill"], "polyfill", True),
        (["--no-batch-of-one"], "batch_of_one", False),
        (["--max-jacobian", "7"], "max_jacobian", 7),
        (["--compile-backend", "eager"], "compile_backend", "eager"),
    ],
)
def test_each_option_reaches_the_check(cli, monkeypatch, flags, keyword, value):
    given, signature = [], inspect.signature(check)

    def noting(*args, **kwargs):
        given.append(signature.bind(*args, **kwargs).arguments[keyword])
        raise OpmatrixError("that is far enough.")

    monkeypatch.setattr("opmatrix.checker.check.check", noting)
    cli("check", "net.py:random")
    cli("check", "net.py:random", *flags)
    assert given[0] != given[1] == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_files_as_people_save_them(cli, tmp_path, encoding):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    header = "# coding: latin-1\n" if encoding == "latin-1" else "\n"
    (folder / "my net.py").write_bytes(f"{header}{NET}# é\n".replace("\n", "\r\n").encode(encoding))
    result = cli("check", f"{folder / 'my net.py'}:blocked", "--transforms", "vmap")
    assert (result.exit_code, "mes modèles/my net.py:7" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["net.py:broken"], "Linear fails without any transform"),
        (["net.py"], "Write FILE.py:FUNCTION"),
        (["absent.py:build"], "absent.py: cannot read"),
        (["absent:build"], "no module 'absent'"),
        (["net.py:bloked"], "Did you mean blocked"),
        (["net.py:bare"], "returned Linear. Return (callable, args)"),
        (["net.py:crashes"], "net.py:32: KeyError"),
        (["net.py:vector"], "A factory takes no arguments"),
        (["net.py:exits"], "called exit(0)"),
        (["syntax.py:build"], "SyntaxError"),
        (["net.py:random", "--in-dims", "first"], "--in-dims has 'first'"),
        (["net.py:random", "--transforms", "vmap(grad"], "expected ')' here"),
        (["net.py:random", "--loss", "net.py:vector"], "the loss must return"),
    ],
)
def test_bad_input(cli, tmp_path, arguments, message):
    (tmp_path / "syntax.py").write_text("def build(:\n", encoding="utf-8")
    result = cli("check", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX's ways to end a process")
def test_a_model_that_ends_the_process(tmp_path):
    (tmp_path / "ends.py").write_text(
        "import ctypes\n\ndef build():\n    ctypes.CDLL(None)._exit(0)\n", encoding="utf-8"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-m", "opmatrix", "check", "ends.py:build"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stdout) == (2, "")
    assert "the process ended while loading ends.py:build" in result.stderr and "exit status 0" in result.stderr
