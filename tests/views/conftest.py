import pytest

from opmatrix.model.records import Declaration, FoundTest, Measurement, SkipLists
from opmatrix.model.snapshot import save_snapshot
from opmatrix.model.transforms import TRANSFORMS
from tests import builders
from tests.builders import failed, opinfo

NO_FORMULA = "NotImplementedError: Trying to use forward AD with _cdist_forward that does not support it"
DYNAMIC = "RuntimeError: vmap: We do not support batching operators that can output dynamic shape."
USAGE = {"cat": 500, "nn.functional.gelu": 200, "nonzero": 100, "cdist": 80, "index_fill": 60, "histc": 40, "smm": 20}


def small_snapshot(version="2.99.0+cpu", **changes):
    """Seven ranked operators, an in-place row and a module, with one cell of every kind."""
    fallback = failed("fallback", "fell back for aten::histc", ["aten::histc"], call="torch.histc(float32[3])")
    wrong = failed("wrong_result", "differs from a loop by 2.5", passed=2, repro="import torch\nprint('wrong')\n")
    cells = {
        "cat": {},
        "nn.functional.gelu": {"vmap": Measurement(passed=2, dtype="float32", conditions=('randomness="different"',))},
        "nonzero": {"vmap": failed(message=DYNAMIC, call="torch.nonzero(float32[3])")},
        "cdist": {"jvp": failed(message=NO_FORMULA, kernels=["aten::_cdist_forward"], call="torch.cdist(a, b)")},
        "index_fill": {"vmap": wrong, "fast_vmap": wrong},
        "histc": {"fast_vmap": fallback},
        "add": {},
        "add_": {"jvp": Measurement(inconclusive=2, dtype="float32", note="the output is not finite")},
        "nn.LSTM": {"vmap": failed(kernels=["aten::mkldnn_rnn_layer"], repro="")},
        **changes,
    }
    opinfos = [
        *map(opinfo, ["cat", "nn.functional.gelu", "nonzero", "index_fill"]),
        opinfo("cdist", supports_forward_ad=False),
        opinfo("histc", supports_autograd=False, supports_forward_ad=False),
        opinfo("add", inplace=("add_",)),
        opinfo("nn.LSTM", origin="module_db"),
    ]
    tests = tuple(FoundTest(each.test, "test_ops.py", 10) for each in TRANSFORMS.values() if each.test)
    entry = {"variant": "", "file": "test_ops.py"}
    entries = (
        Declaration("xfail", "histc", test="test_op_has_batch_rule", line=21, **entry),
        Declaration("xfail", "cat", test="test_jvp", devices=("cuda",), reason="flaky | <b>", line=22, **entry),
    )
    return builders.snapshot(
        cells, USAGE, version, opinfos=opinfos, skip_lists=SkipLists(("test_ops.py",), tests, entries)
    )


@pytest.fixture
def made_up_usage(monkeypatch):
    """Ranks by the made-up snapshot's counts alone. The default would blend the shipped models in."""
    monkeypatch.setenv("OPMATRIX_USAGE", "github")


@pytest.fixture
def small(tmp_path, monkeypatch, made_up_usage):
    """Makes an empty folder current, and returns the name of the small snapshot in it."""
    monkeypatch.chdir(tmp_path)
    save_snapshot(small_snapshot(), tmp_path / "small.json")
    return "small.json"


@pytest.fixture
def view(cli, small):
    """Runs a command on the small snapshot, and returns what it printed."""

    def run(*arguments):
        result = cli(*arguments, "--snapshot", small)
        assert (result.exit_code, result.stderr) == (0, "")
        return result.stdout

    return run


@pytest.fixture
def releases(tmp_path, monkeypatch):
    """Puts three made-up releases in place of the shipped ones."""
    folder = tmp_path / "shipped"
    folder.mkdir()
    old_warning = failed("fallback", "fell back", ["aten::concatenate_backward.out"])
    save_snapshot(small_snapshot("2.9.0", cat={"fast_vmapvjp": old_warning}), folder / "2.9.0.json.gz")
    save_snapshot(small_snapshot("2.10.0", cdist={}), folder / "2.10.0.json.gz")
    save_snapshot(small_snapshot("2.11.0", cdist={"vmap": failed("crash")}), folder / "2.11.0.json.gz")
    monkeypatch.setattr("opmatrix.model.snapshot.SHIPPED", folder)
    return folder
