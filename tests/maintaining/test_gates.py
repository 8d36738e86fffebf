"""Three broken changes, measured for real, each of which must fail `diff --fail-on-regression`."""

import json
import shutil
from pathlib import Path

CASES = Path(__file__).parents[1] / "cases" / "gates"


def probe(cli, output, options):
    probed = cli("probe", *options.split(), "--jobs", "1", "-o", output)
    assert probed.exit_code == 0, probed.stderr


def regressions(cli, after):
    result = cli("diff", "before.json", after, "--fail-on-regression", "--format", "json")
    assert result.exit_code == 1, result.stderr
    regressed = json.loads(result.stdout)["regressed"]
    return {(change["operator"], change["transform"]): change["after"]["cause"] for change in regressed}


def test_broken_batching_rules_a_wrong_backward_and_a_faulty_backend(cli, as_json):
    """The changes share their probes where they can, since starting one costs more than all these cells."""
    shutil.copytree(CASES, Path.cwd(), dirs_exist_ok=True)
    options = "--ops F.embedding,prod,bincount,cat,cube.cube --transforms vjp,vmap,fast_vmap"
    probe(cli, "before.json", f"{options} --ops erf,cos,exp --opinfos cube:right")

    probe(cli, "rules.json", f"{options} --opinfos cube:wrong --import broken_rules")
    regressed = regressions(cli, "rules.json")
    assert regressed.pop(("cube.cube", "vjp")) == "wrong_result"
    rows = ("nn.functional.embedding", "prod", "bincount")
    assert regressed == {(row, name): "raises" for row in rows for name in ("vmap", "fast_vmap")}

    probe(cli, "toy.json", "--ops erf,cos,exp --transforms vjp --import toy_backend --device toy")
    assert regressions(cli, "toy.json") == {("erf", "vjp"): "missing_kernel", ("cos", "vjp"): "wrong_result"}
    gaps = as_json("gaps", "--snapshot", "toy.json", "--transforms", "vjp")["gaps"]
    assert [(gap["missing"][0]["need"], gap["missing"][0]["kernel"]) for gap in gaps] == [
        ("wrong_result", None),
        ("kernel", "aten::erf.out"),
    ]
