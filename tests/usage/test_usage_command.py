import json

import jsonschema
import pytest
from expecttest import assert_expected_inline

from opmatrix.system.package import DATA
from opmatrix.tracer.database import Batch, Callee, Destination, Profile, append
from tests import builders
from tests.usage.helpers import write_database

SCHEMA = DATA / "schemas" / "usage.schema.json"


@pytest.fixture
def snapshot(tmp_path):
    cells = {"add": {}, "cat": {}, "bincount": {"vmap": builders.failed()}}
    return builders.write_snapshot(tmp_path / "snapshot.json", cells, usage={"cat": 9, "lstm": 1})


@pytest.fixture
def usage(cli, db, snapshot):
    calls = {
        "bert": {"torch.Tensor.add": 1200, "<torch.Tensor.add": 300, "torch.Tensor.size": 7, "aten::add.Tensor": 1200},
        "rnn": {"torch.Tensor.add": 1500, "torch.lstm": 2, "torch.bincount": 1000, "<aten::mm": 4},
    }
    write_database(db, calls, overridable=["torch.Tensor.add", "torch.Tensor.size", "torch.lstm", "torch.cat"])
    profiles = {(Callee("api", "torch.lstm", "forward"), "0"): Profile(True, True, "float32", "cpu", (None, 8), True)}
    append(Destination(db, "2.99.0", "both"), [Batch("rnn", "made_up.py", {}, profiles, {"TorchScript ran."}, {})], 0)
    return lambda *arguments: cli("usage", db, "--snapshot", snapshot, *arguments)


def test_text(usage):
    assert_expected_inline(
        usage("--missed").stdout,
        """\
torch 2.99.0; 2 labels: bert, rnn.

3 APIs (4,002 calls)
API               forward  backward  labels  operator
torch.Tensor.add    2,700       300       2  add
torch.bincount      1,000         0       1  bincount
torch.lstm              2         0       1  lstm

1 metadata API (7 calls), without weight
  torch.Tensor.size

2 ATen operators (1,204 calls)
operator          forward  backward  labels
aten::add.Tensor    1,200         0       1
aten::mm                0         4       1

Shapes (? varied; ... varied in rank)
name        pass     argument  seen
torch.lstm  forward  0         float32[?, 8] cpu requires_grad, or None

1 used API without an OpInfo
  torch.lstm

1 missed API
  torch.cat

Coverage: 3 of 4 overridable APIs (75.0%).

Not seen
  - TorchScript ran. In 1 label: rnn.
""",
    )


def test_a_narrow_terminal(usage, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    assert max(map(len, usage().stdout.splitlines())) <= 40


def test_json_follows_its_schema(usage):
    schema = json.loads(SCHEMA.read_bytes())
    document = json.loads(usage("--format", "json", "--label", "r*").stdout)
    jsonschema.validate(document, schema)
    assert document["coverage"] == {"used": 2, "overridable": 4, "rate": 0.5}
    assert (document["labels"], document["without_opinfo"], document["shapes"][0]["rank"]) == (
        ["rnn"],
        ["torch.lstm"],
        2,
    )


@pytest.mark.parametrize("exported_as", [None, "csv", "json"])
@pytest.mark.parametrize(("weight", "share"), [("calls", 1 / 4), ("labels", 1 / 3)])
def test_summary_weighs_by_a_trace_or_its_export(cli, usage, db, snapshot, tmp_path, exported_as, weight, share):
    source = tmp_path / "export" if exported_as else db
    if exported_as:
        usage("--format", exported_as, "-o", source)
    options = ("--snapshot", snapshot, "--ops", "add,cat,bincount", "--format", "json")
    document = json.loads(cli("summary", *options, "--usage", source, "--weight", weight).stdout)
    assert document["summary"]["vmap"]["usage"]["no"] == pytest.approx(share, abs=1e-4)


def test_an_empty_trace_and_a_missing_one(cli, db, snapshot):
    assert "no such file" in cli("usage", db, "--snapshot", snapshot).stderr
    assert not db.exists()
    assert cli("usage", write_database(db, {}), "--snapshot", snapshot).stdout.startswith("Nothing was recorded")


def test_the_ending_of_the_output_picks_the_format(usage, tmp_path):
    for name in ("json", "csv"):
        usage("-o", tmp_path / f"out.{name}")
        assert (tmp_path / f"out.{name}").read_text(encoding="utf-8") == usage("--format", name).stdout


def test_no_view_replaces_the_trace_that_it_weighs_by(usage, cli, db, snapshot):
    before = db.read_bytes()
    result = cli("summary", "--snapshot", snapshot, "--usage", db, "-o", db)
    assert (result.exit_code, "this is a database" in result.stderr, db.read_bytes()) == (2, True, before)
