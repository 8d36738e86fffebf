import json
from pathlib import Path

import pytest
import torch
import yaml
from torchgen.selective_build.selector import SelectiveBuilder

import opmatrix
from opmatrix.tracer.database import read_usage
from tests.usage.helpers import write_database

INPUTS = Path(__file__).parent / "oplist"
CASES = json.loads((INPUTS / "cases.json").read_text(encoding="utf-8"))
TRACED = (INPUTS / "traced.yaml").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def among_the_inputs(monkeypatch):
    monkeypatch.chdir(INPUTS)


def in_order(value):
    if isinstance(value, dict):
        return {key: in_order(value[key]) for key in sorted(value)}
    return sorted(value) if isinstance(value, list) else value


@pytest.mark.parametrize("joiner", ["-", "_"])
@pytest.mark.parametrize("name", CASES)
def test_matches_gen_operators_yaml(cli, tmp_path, name, joiner):
    output = tmp_path / "operators.yaml"
    arguments = [*CASES[name]["args"], "--output-path", str(output), "--model-backends", "CPU"]
    result = cli("oplist", *("--" + word[2:].replace("-", joiner) if word[:2] == "--" else word for word in arguments))
    if CASES[name]["expected"] == "error":
        assert (result.exit_code, output.exists()) == (2, False)
        assert "rule r: model net lacks version 7. The model files have version 100 with asset a" in result.stderr
        return
    assert result == (0, "", "")
    # As JSON text, so that the order counts too.
    assert json.dumps(yaml.safe_load(output.read_bytes())) == json.dumps(in_order(CASES[name]["expected"]))
    SelectiveBuilder.from_yaml_path(str(output))


@pytest.fixture
def list_model(cli, tmp_path):
    def run(*contents, versions="101"):
        paths = [tmp_path / f"model {number}.yaml" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("oplist", "--model-name", "net", "--model-versions", versions, "--models-yaml-path", *paths)

    return run


@pytest.mark.parametrize(
    "content",
    [
        TRACED.encode("utf-8-sig"),
        TRACED.replace("\n", "\r\n").encode("utf-16"),
        TRACED.replace("traced_operators", "Traced_Operators").replace("true", "Yes"),
        TRACED.replace("101", '"101"').replace('"aten::relu"', "torch.ops.aten.relu.default"),
        "base: &base {name: net, asset: b}\n" + TRACED.replace("name: net,", "<<: *base,").replace("asset: b, ", ""),
        TRACED.replace("[profiler]", "!!set {profiler}"),
    ],
)
def test_model_files_as_people_save_them(list_model, content):
    assert list_model(content) == list_model(TRACED)
    assert "aten::threshold_backward" in list_model(content).stdout


def test_versions_are_text_and_metadata_merges(list_model):
    other = (
        TRACED.replace("101", "1.10").replace("h2", "0123").replace("[Float, Int]", "[Half, Int], mul_kernel: [Int]")
    )
    document = yaml.safe_load(list_model(TRACED, other, versions="101,1.10").stdout)
    assert document["kernel_metadata"] == {"add_kernel": ["Float", "Half", "Int"], "mul_kernel": ["Int"]}
    assert json.loads(document["debug_info"][0])["asset_info"] == {"b": {"md5_hash": ["0123", "h2"]}}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", ":1: a model file should be a mapping"),
        (TRACED.replace("train: true\n", ""), ":1: with `traced_operators`, `train` must be"),
        (TRACED.replace("md5_hash: h2, ", ""), ":1: `model` lacks `md5_hash`"),
        (TRACED + "train: false\n", ":8: `train` comes twice"),
        (TRACED.replace("traced_operators", "traced_operator"), ":4: unknown key `traced_operator`"),
        (TRACED.replace('["aten::relu", "aten::add.Tensor"]', "aten::relu"), ":3: `root_operators` should be a list"),
        (TRACED.replace('"aten::add.Scalar"', "a b"), ":4: 'a b' is not an operator's name"),
        ("model:\n\tname: net", ":2: not valid YAML"),
        (TRACED.replace("name: net", "name: nett"), "No model file has that name. Did you mean nett?"),
        pytest.param(BOMB, "past the limit", id="aliases"),
        ("[" * 21 + "]" * 21, "past the limit"),
        ("model: &a {<<: *a}", "past the limit"),
        pytest.param("[" * 100_000, "nesting", id="deep"),
    ],
)
def test_bad_model_files(list_model, content, message):
    result = list_model(content)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to list"),
        ("--root-ops aten::mul", "Add --dep-graph-yaml-path"),
        ("--models-yaml-path traced.yaml", "Add --model-name"),
        (
            "--model-name net --model-versions 101 --model-assets a --models-yaml-path static.yaml traced.yaml",
            "asset a",
        ),
        (
            "--root-ops aten::mul --dep-graph-yaml-path static.yaml",
            "static.yaml:1: the dependency graph should be a list",
        ),
        ("--usage dep.yaml", "not a usage database"),
    ],
)
def test_bad_usage(cli, arguments, message):
    result = cli("oplist", *arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr


def test_no_versions_select_no_model_and_say_so(cli):
    result = cli("oplist", "--model-name", "net", "--models-yaml-path", "traced.yaml")
    assert yaml.safe_load(result.stdout)["operators"] == {}
    assert "--model-versions is not given" in result.stderr


@pytest.mark.filterwarnings("ignore:Threads that began")
@pytest.mark.parametrize(("level", "root"), [("both", "aten::addmm"), ("kernels", "aten::linear")])
def test_a_trace_becomes_a_list_that_torchgen_loads(cli, db, level, root):
    layer, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
    with opmatrix.trace(db, "trained", level=level):
        layer(x).relu().sum().backward()
    with opmatrix.trace(db, "served", level=level):
        x.tanh().relu()
    result = cli("oplist", "--usage", db)
    builder = SelectiveBuilder.from_yaml_str(result.stdout)
    assert all(builder.is_operator_selected(each.func) for each in read_usage([db]).calls if each.level == "aten")
    assert not builder.is_operator_selected("aten::tanh.out")
    assert builder.is_kernel_dtype_selected("any_kernel", "Float")
    assert builder.is_root_operator(root)
    assert not builder.is_root_operator("aten::threshold_backward")
    assert builder.is_operator_selected_for_training("aten::relu")
    assert not builder.is_operator_selected_for_training("aten::tanh")
    assert yaml.safe_load(result.stdout)["operators"]["aten::relu"]["debug_info"] == ["served", "trained"]
    assert ("--level kernels" in result.stderr) == (level == "both")
    assert "aten::tanh" not in cli("oplist", "--usage", db, "--label", "train*").stdout


def test_a_graph_adds_what_a_dispatch_mode_missed(cli, db):
    write_database(db, {"net": {"aten::t": 1}})
    operators = yaml.safe_load(cli("oplist", "--usage", db, "--dep-graph-yaml-path", "dep.yaml").stdout)["operators"]
    assert list(operators) == ["aten::as_strided", "aten::empty", "aten::t", "aten::transpose"]


def test_a_trace_of_apis_is_not_enough_and_is_never_overwritten(cli, db):
    write_database(db, {"net": {"torch.add": 1}}, level="api")
    assert "holds no ATen operators" in cli("oplist", "--usage", db).stderr
    assert "the output would replace it" in cli("oplist", "--usage", db, "-o", db).stderr
    assert read_usage([db]).labels == ["net"]


def test_model_assets_choose_among_the_files_of_one_version(cli, tmp_path):
    for asset, operator in [("a", "aten::add"), ("b", "aten::mul")]:
        model = f"model: {{name: net, version: 1, asset: {asset}, md5_hash: x}}\nroot_operators: [{operator!r}]\n"
        (tmp_path / f"{asset}.yaml").write_text(model, encoding="utf-8")

    def operators(*options):
        files = [word for asset in "ab" for word in ("--models-yaml-path", tmp_path / f"{asset}.yaml")]
        files += ["--dep-graph-yaml-path", "dep.yaml"]
        result = cli("oplist", "--model-name", "net", "--model-versions", "1", *files, *options)
        return {name for name, entry in yaml.safe_load(result.stdout)["operators"].items() if entry["is_root_operator"]}

    assert operators() == {"aten::add", "aten::mul"}
    assert operators("--model-assets", "b") == {"aten::mul"}
