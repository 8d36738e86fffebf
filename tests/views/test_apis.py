import json

import msgspec
import pytest
from expecttest import assert_expected_inline

from opmatrix.model.records import Api
from opmatrix.model.snapshot import save_snapshot
from tests import builders


@pytest.fixture
def apis(cli, tmp_path, made_up_usage):
    opinfos = [builders.opinfo("abs", inplace=("abs_",)), builders.opinfo("view"), builders.opinfo("t")]
    opinfos.append(builders.opinfo("own", origin="opmatrix"))
    usage = {"t": 900, "zeros": 70, "rare": 1, "abs": 50, "own": 20, "load": 99}
    made = builders.snapshot({"abs": {"vmap": builders.failed()}, "view": {}, "t": {}}, usage, opinfos=opinfos)
    listed = (
        *(
            Api(f"torch.{name}", name.rpartition(".")[2], opinfos=("abs",))
            for name in ("abs", "Tensor.abs", "Tensor.abs_")
        ),
        Api("torch.t", "t", opinfos=("t",)),
        Api("torch.Tensor.view", "view", opinfos=("view",)),
        *(Api(f"torch.{name}", name, has_docstring=True) for name in ("rare", "own", "is_thing", "_private")),
        Api("torch.Tensor.size", "size", has_docstring=True),
        Api("torch.zeros", "zeros", overridable=False, has_docstring=True),
        Api("torch.undocumented", "undocumented"),
    )
    catalog = msgspec.structs.replace(made.catalog, apis=listed)
    save_snapshot(msgspec.structs.replace(made, catalog=catalog), tmp_path / "s.json")
    return lambda *arguments: cli("apis", "--snapshot", tmp_path / "s.json", "--usage", "github", *arguments)


def test_funnel(apis):
    assert_expected_inline(
        apis().stdout,
        """\
torch 2.99.0+cpu (all operators). Public means by introspection: a public name with a docstring or an OpInfo. With
--pytorch-root, PyTorch's docs decide.

stage         count  holds
apis              9  public overridable APIs
operators         8  less the methods that have a function of the same name
out-of-place      7  less the in-place ones
cared-about       5  less those that exemptions.toml ignores
tested            3  those that an OpInfo tests
""",
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["cared-about"], "torch.Tensor.view torch.abs torch.own torch.rare torch.t"),
        (["tested"], "torch.Tensor.view torch.abs torch.t"),
        (["untested"], "torch.own torch.rare"),
        (["method-only"], "torch.Tensor.view"),
        (["apis", "--ops", "abs"], "torch.Tensor.abs torch.abs"),
        (["need-opinfo"], "own 20 rare 1"),
        (["need-opinfo", "--top", "4"], "own 20"),
        (["ranking", "--top", "3"], "t 900 zeros 70 abs 50"),
    ],
)
def test_lists(apis, arguments, words):
    assert apis("--list", *arguments).stdout.split() == words.split()


def test_every_stage_lists_as_many_as_it_counts(apis):
    funnel = json.loads(apis("--format", "json").stdout)["funnel"]
    assert list(funnel.values()) == [9, 8, 7, 5, 3]
    assert {stage: len(apis("--list", stage).stdout.splitlines()) for stage in funnel} == funnel


def test_per_test_counts(apis):
    assert apis("--per-test", "--transforms", "vmap,jvp", "--format", "csv").stdout.splitlines() == [
        "transform,test,yes,no,unknown",
        "vmap,test_vmap_exhaustive,2,1,0",
        "jvp,test_jvp,3,0,0",
    ]
    assert "Over the 3 OpInfo-tested operators" in " ".join(apis("--per-test").stdout.split())


def test_markdown(apis):
    assert apis("--list", "method-only", "--format", "markdown").stdout.endswith("| `torch.Tensor.view` | 0 |\n")


def test_one_table_at_a_time(apis):
    assert apis("--list", "apis", "--per-test").exit_code == 2
