import json
import subprocess
from pathlib import Path

import pytest
import torch

from opmatrix.catalog.sources import import_library
from opmatrix.system.errors import OpmatrixError

LIBRARY = """\
import torch
from torch.testing._internal.common_dtype import floating_types
from torch.testing._internal.opinfo.core import OpInfo, SampleInput


@torch.library.custom_op("mine::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float, bias: torch.Tensor | None = None, *, flip: bool = False) -> torch.Tensor:
    return x * factor


def samples(opinfo, device, dtype, requires_grad, **kwargs):
    yield SampleInput(torch.randn(3, requires_grad=requires_grad), 2.0)


def misspelt(opinfo, device, dtype, requires_grad, **kwargs):
    yield SampleInput(torch.randn(3, requires_grad=needs_grad), 2.0)


held = [
    OpInfo(name, op=scale, dtypes=floating_types(), sample_inputs_func=function)
    for name, function in [("mine.held", samples), ("mine.misspelt", misspelt)]
]
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="this torch has no custom_op")
def test_a_custom_op_is_taken_alone_and_inside_an_opinfo(cli, warm_python):
    Path("mine.py").write_text(LIBRARY, encoding="utf-8")
    options = ["--opinfos", "mine:scale", "--opinfos", "mine:held", "--transforms", "vmap,fast_vmap,vjp"]
    report = cli("report", *options, "--ops", "mine.*", "--format", "json")
    cells = {operator["name"]: operator["cells"] for operator in json.loads(report.stdout)["operators"]}
    for name in ("mine.scale", "mine.held"):
        assert [cell["cause"] for cell in cells[name].values()] == ["passed", "fallback", "raises"]
    assert "mine.py:16" in cells["mine.misspelt"]["vmap"]["detail"]
    script = cli("explain", "mine.held", *options[:-1], "vjp", "--repro").stdout
    run = subprocess.run([warm_python, "-c", script], capture_output=True, encoding="utf-8")
    assert "torch.func.vjp" in script or "import vjp" in script
    assert "autograd" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch\ntorch.ones(2) @ torch.ones(3)\n", r"broken.py:2, `torch.ones\(2\) @ .*`: RuntimeError"),
        ("import json\n\njson.loads('{')\n", r"broken.py:3, `json.loads"),
        ("x = 1\ndef f(:\n", r"broken.py:2, `def f\(:`: SyntaxError"),
        ("import no_such_dependency\n", r"broken.py:1, .*no_such_dependency"),
        ("raise SystemExit(3)\n", r"broken.py:1"),
        (None, r"No module named 'broken'.* Give a module that Python finds"),
    ],
)
def test_an_error_in_the_module_is_shown_with_its_line(source, expected):
    if source:
        Path("broken.py").write_text(source, encoding="utf-8")
    with pytest.raises(OpmatrixError, match=expected):
        import_library("broken", "--opinfos")
