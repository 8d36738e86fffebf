"""Three broken changes, measured for real, each of which must fail `diff --fail-on-regression`."""

import json
import shutil
from pathlib import Path

import pytest

CASES = Path(__file__).parents[1] / "cases" / "gates"


@pytest.fixture
def gate(cli):
    shutil.copytree(CASES, Path.cwd(), dirs_exist_ok=True)

    def run(before, after):
        for name, options in (("before.json", before), ("after.json", after)):
            probed = cli("probe", *options.split(), "--jobs", "1", "-o", name)
            assert probed.exit_code == 0, probed.stderr
        result = cli("diff", "before.json", "after.json", "--fail-on-regression", "--format", "json")
        assert result.exit_code == 1, result.stderr
        regressed = json.loads(result.stdout)["regressed"]
        return {(change["operator"], change["transform"]): change["after"]["cause"] for change in regressed}

    return run


def test_broken_batching_rules_and_a_wrong_backward(gate):
    """Two changes in one run, since starting a probe costs more than these cells."""
    options = "--ops F.embedding,prod,bincount,cat,cube.cube --transforms vjp,vmap,fast_vmap"
    regressed = gate(f"{options} --opinfos cube:right", f"{options} --opinfos cube:wrong --import broken_rules")
    assert regressed.pop(("cube.cube", "vjp")) == "wrong_result"
    rows = ("nn.functional.embedding", "prod", "bincount")
    assert regressed == {(row, name): "raises" for row in rows for name in ("vmap", "fast_vmap")}


def test_a_backend_with_a_missing_and_a_wrong_kernel(gate, as_json):
    options = "--ops erf,cos,exp --transforms vjp"
    regressed = gate(options, f"{options} --import toy_backend --device toy")
    assert regressed == {("erf", "vjp"): "missing_kernel", ("cos", "vjp"): "wrong_result"}
    gaps = as_json("gaps", "--snapshot", "after.json", "--transforms", "vjp")["gaps"]
    assert [(gap["missing"][0]["need"], gap["missing"][0]["kernel"]) for gap in gaps] == [
        ("wrong_result", None),
        ("kernel", "aten::erf.out"),
    ]
