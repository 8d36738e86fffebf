"""What each kind of exemption makes of a run, and what the shipped ones make of the shipped measurements."""

import json
from pathlib import Path

import pytest

from opmatrix import Operator, OperatorSet, Support
from opmatrix.model.records import Declaration, FoundTest, Measurement, SkipLists
from opmatrix.model.snapshot import shipped_releases
from tests.builders import failed, passed, write_snapshot

DYNAMIC = "RuntimeError: vmap: We do not support batching operators that can output dynamic shape."
XFAILED = SkipLists(("t.py",), (FoundTest("test_jvp", "t.py", 1),), (Declaration("xfail", "cat", "", test="test_jvp"),))


@pytest.fixture
def decide(tmp_path, monkeypatch):
    """The verdict of `cat` with one entry, which `keys` completes. The skip lists xfail it under jvp."""
    monkeypatch.chdir(tmp_path)

    def run(keys, measurement, transform="jvp", exempted="jvp", **options):
        entry = f'[[exempt]]\noperators = ["cat"]\ntransforms = ["{exempted}"]\nreason = "Why."\n{keys}'
        Path("own.toml").write_text(entry, encoding="utf-8")
        write_snapshot(Path("s.json"), {"cat": {transform: measurement} if measurement else {}}, skip_lists=XFAILED)
        return Operator("cat", snapshot="s.json", exemptions="own.toml", **options).verdict(transform)

    return run


def words(verdict):
    return f"{verdict.support} {verdict.cause}" + " by design" * verdict.by_design


@pytest.mark.parametrize(
    ("measurement", "override", "test", "by_design"),
    [
        (passed(), "yes exempt", "yes passed", "yes passed"),
        (failed(), "yes exempt", "no raises", "no raises by design"),
        (failed("fallback"), "yes exempt", "no fallback", "no fallback by design"),
        (failed("wrong_result"), "no wrong_result", "no wrong_result", "no wrong_result"),
        (failed("crash"), "no crash", "no crash", "no crash"),
        (Measurement(inconclusive=1), "yes exempt", "unknown untested", "no xfail by design"),
    ],
)
def test_each_kind_with_a_run(decide, measurement, override, test, by_design):
    for keys, expected in (("", override), ('kind = "test"', test), ('kind = "by_design"', by_design)):
        assert words(decide(keys, measurement)) == expected


@pytest.mark.parametrize("kind", ["override", "test", "by_design"])
def test_declared_evidence_gives_an_exempt_yes(decide, kind):
    assert decide(f'kind = "{kind}"', failed(), evidence="declared").exempt


@pytest.mark.parametrize(
    ("kind", "expected"), [("override", "no xfail"), ("test", "no xfail"), ("by_design", "no xfail by design")]
)
def test_an_entry_can_stay_out_of_declared_evidence(decide, kind, expected):
    assert words(decide(f'kind = "{kind}"\ndeclared = false', failed(), evidence="declared")) == expected


@pytest.mark.parametrize(
    ("measurement", "by_design"),
    [
        (failed(message=DYNAMIC), True),
        (failed(message="RuntimeError: something else"), False),
        (failed("fallback", kernels=["aten::cat"]), False),
        (failed(message=DYNAMIC, kernels=["aten::falls_back_too"]), False),
    ],
)
def test_a_failure_of_another_cause_is_not_by_design(decide, measurement, by_design):
    assert decide('kind = "by_design"\ncauses = ["data_dependent"]', measurement).by_design == by_design


@pytest.mark.parametrize(
    ("exempted", "transform", "applies"),
    [
        *(("batching", name, True) for name in ("vmap", "fast_vmapjvp", "vjpvmap", "vmap(hessian)", "ensemble")),
        *(("batching", name, False) for name in ("jvp", "hessian", "compile")),
        ("all", "compile(grad)", True),
        ("all", "vmap(hessian)", True),
        ("per_sample_grad", "vmapvjp", True),
        ("vmap( hessian )", "vmap(hessian)", True),
        ("vmap(hessian)", "hessian", False),
    ],
)
def test_the_columns_that_an_entry_covers(decide, exempted, transform, applies):
    assert decide('kind = "by_design"', failed(), transform, exempted).by_design == applies


@pytest.mark.parametrize("kind", ["test", "by_design"])
def test_an_expression_that_the_snapshot_lacks_stays_unknown(decide, kind):
    assert words(decide(f'kind = "{kind}"', None, "vmap(hessian)", "all")) == "unknown untested"


def test_a_stored_list_of_factories_still_overrides(tmp_path):
    (own := tmp_path / "own.toml").write_text('[factories]\nexempt = ["cat"]', encoding="utf-8")
    path = write_snapshot(tmp_path / "s.json", {"cat": {"jvp": failed()}, "linspace": {"jvp": failed()}})
    found = [words(Operator(name, snapshot=path, exemptions=own).verdict("jvp")) for name in ("cat", "linspace")]
    assert found == ["yes factory", "no raises"]


def test_what_has_no_samples_takes_the_exemptions_word(tmp_path):
    path = write_snapshot(tmp_path / "s.json", {"cat": {}}, usage={"ipu": 1, "data_ptr": 1})
    ipu, data_ptr = (Operator(name, snapshot=path).verdict("vmap") for name in ("ipu", "data_ptr"))
    assert (words(ipu), words(data_ptr)) == ("yes exempt", "no exempt by design")
    assert "no operator" in ipu.detail


@pytest.mark.parametrize(("threshold", "status"), [(75, 0), (76, 1)])
def test_the_gate_leaves_out_what_is_by_design(cli, tmp_path, threshold, status):
    cells = {"cat": {}, "abs": {"vmap": failed()}, "nonzero": {"vmap": failed(message=DYNAMIC)}}
    path = write_snapshot(tmp_path / "s.json", cells, usage={"cat": 3, "abs": 1, "nonzero": 6})
    assert cli("summary", "--snapshot", path, "--usage", "github", "--fail-under", threshold).exit_code == status
    assert cli("summary", "--snapshot", path, "--ops", "nonzero", "--fail-under", 100).exit_code == 0


@pytest.mark.parametrize("release", [shipped_releases()[0], shipped_releases()[-1]])
def test_no_shipped_exemption_turns_a_failed_run_into_a_yes(release):
    operators = OperatorSet.top(1, snapshot=release)
    exempted = operators.with_rows(row for row, _ in operators._workspace.exempt_cells)
    cells = [cell for row in exempted.matrix("all").rows for cell in row.cells.values()]
    failing = [cell for cell in cells if cell.measured and cell.measured.support is Support.NO]
    assert len(failing) > 20
    assert {cell.verdict.support for cell in failing} == {Support.NO}


def test_values_in_python_and_dynamic_shapes_are_by_design(cli):
    names = "nonzero,unique,unique_consecutive,masked_select,allclose,equal,item"
    report = cli("summary", "--snapshot", "2.13.0", "--ops", names, "--transforms", "all", "--format", "json")
    tallies = json.loads(report.stdout)["summary"]
    for name, tally in tallies.items():
        assert tally["by_design"] == (tally["no"] if "vmap" in name else 0), name
    assert tallies["vmap"]["by_design"] == 7
