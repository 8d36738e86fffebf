"""Calls weigh by the verdict of their own form."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import opmatrix
from opmatrix.model.forms import parse_form
from opmatrix.model.transforms import TESTED_TRANSFORMS
from opmatrix.operators import OperatorSet
from opmatrix.project.settings import Settings
from opmatrix.tracer.database import read_usage
from tests import builders
from tests.usage.helpers import query, start_python

pytestmark = pytest.mark.filterwarnings("ignore:Threads that began", "ignore:.*no operator matches")
FORMATS = Path(__file__).parents[1] / "fixtures" / "formats"
NEEDS_VALUES = "RuntimeError: vmap: It looks like you're calling .item() on a Tensor."


def trace_indexing(path, label, plain, masked, rows=4):
    x = torch.randn(rows, 3)
    mask = x > 0
    with opmatrix.trace(path, label):
        [x[1] for _ in range(plain)], [x[mask] for _ in range(masked)]
    return path


@pytest.fixture
def weigh(db, tmp_path):
    """80 plain calls and 20 with a mask, and a snapshot that has measured smaller calls of some of those forms."""
    keys = [
        calls.example for calls in read_usage([trace_indexing(tmp_path / "small.db", "a", 1, 1, 2)], forms=True).forms
    ]
    plain_key, masked_key = sorted(keys, key=lambda key: len(parse_form(key).tensors()))
    trace_indexing(db, "net", 80, 20)
    refusal = builders.failed()

    def weigh(*, plain=None, masked=refusal, usage=(db,), exemption="", polyfilled=None, **options):
        measured = {plain_key: plain or builders.passed(), masked_key: masked}
        forms = {key: dict.fromkeys(TESTED_TRANSFORMS, cell) for key, cell in measured.items() if cell}
        snapshot = builders.write_snapshot(
            tmp_path / "snapshot.json",
            {"__getitem__": {"vmap": refusal}},
            forms=forms,
            polyfilled=polyfilled and {masked_key: {"vmap": polyfilled}},
        )
        entry = f'[[exempt]]\noperators = ["__getitem__"]\ntransforms = ["vmap"]\nreason = "Why."\n{exemption}\n'
        (tmp_path / "exemptions.toml").write_text("version = 1\n" + entry * bool(exemption), encoding="utf-8")
        settings = Settings(
            ops=("__getitem__",),
            transforms=("vmap",),
            usage=tuple(map(str, usage)),
            snapshot=(str(snapshot),),
            exemptions=tmp_path / "exemptions.toml",
            **options,
        )
        return OperatorSet.from_settings(settings).matrix()

    return weigh


def shares(matrix):
    tally = matrix.summary()["vmap"]
    return tuple(round(share, 3) for share in (tally.usage.yes, tally.usage_by_design, tally.usage_by_operator))


def test_each_form_takes_its_own_verdict_and_the_cell_stays_the_operators(weigh):
    matrix = weigh()
    assert (matrix.by_call, matrix.summary()["vmap"].no, shares(matrix)) == (True, 1, (0.8, 0, 0))
    assert [(group.fraction, group.call) for group in matrix.rows[0].calls("vmap")] == [
        (0.8, "torch.Tensor.__getitem__(float32[4, 3], 1)"),
        (0.2, "torch.Tensor.__getitem__(float32[4, 3], bool[4, 3])"),
    ]


def test_what_no_replay_decides_takes_the_operators_cell(weigh, db):
    assert shares(weigh(masked=None)) == (0.8, 0, 0.2)
    assert shares(weigh(plain=builders.passed(0, inconclusive=1))) == (0, 0, 0.8)
    assert shares(weigh(evidence="declared"))[2] == 1
    query(db, "UPDATE forms SET example = 'form:nonsense' WHERE signature LIKE '%int)'")
    assert shares(weigh()) == (0, 0, 0.8)


def test_counts_without_forms_are_mixed_in(weigh, db, tmp_path):
    (tmp_path / "counts.csv").write_text("__getitem__,100\n", encoding="utf-8")
    assert shares(weigh(usage=(db, tmp_path / "counts.csv"))) == (0.4, 0, 0.5)
    assert not weigh(usage=(tmp_path / "counts.csv",)).by_call


def test_a_database_from_before_forms(tmp_path):
    shutil.copy(FORMATS / "usage-1.db", tmp_path)
    matrix = OperatorSet.from_settings(
        Settings(usage=(str(tmp_path / "usage-1.db"),), top="3", snapshot=("2.13.0",))
    ).matrix()
    assert (matrix.by_call, matrix.summary()["vmap"].usage_by_operator) == (True, 1)


def test_by_labels_each_model_splits_its_one_say(weigh, db):
    trace_indexing(db, "masks only", 0, 1)
    assert shares(weigh(weight="labels")) == (0.4, 0, 0)


@pytest.mark.parametrize(
    ("exemption", "expected"),
    [('kind = "by_design"', (0.8, 0.2)), ('kind = "test"', (0.8, 0)), ('kind = "override"', (1, 0))],
)
def test_an_operators_exemption_applies_to_its_forms(weigh, exemption, expected):
    assert shares(weigh(exemption=exemption))[:2] == expected


def test_a_mask_is_by_design_and_another_failure_of_that_operator_is_not(weigh):
    assert shares(weigh(plain=builders.failed(), masked=builders.failed(message=NEEDS_VALUES))) == (0, 0.2, 0)


def test_polyfills_apply_to_forms(weigh):
    mended = builders.passed(rules=("masks",))
    assert weigh(polyfilled=mended).rows[0].calls("vmap")[1].cell.polyfills == ("masks",)
    assert shares(weigh(polyfilled=mended, polyfill=True)) == (1, 0, 0)


def test_forms_are_replayed_once_and_a_warm_summary_loads_no_torch(db, cli, tmp_path):
    arguments = ("summary", "--usage", trace_indexing(db, "net", 80, 20, rows=5000), "--ops", "__getitem__")
    options = ("--transforms", "vmap", "--format", "json")
    tally = json.loads(cli(*arguments, *options).stdout)["summary"]["vmap"]
    assert (tally["usage"]["yes"], tally["usage_by_operator"]) == (pytest.approx(0.8), 0)
    # Other counts make another matrix, from the same replays.
    trace_indexing(db, "net", 0, 100, rows=5000)
    process = start_python("-X", "importtime", "-m", "opmatrix", *arguments, *options, cwd=tmp_path)
    output, imports = process.communicate(timeout=300)
    assert json.loads(output)["summary"]["vmap"]["usage"]["yes"] == pytest.approx(0.4)
    assert " torch\n" not in imports and "probe.pool" not in imports
