"""Which rows and measurements a run gets, and when a cached matrix may answer for it."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from opmatrix import Operator, OperatorSet
from opmatrix.catalog.load import Installation
from opmatrix.model.causes import Reason
from opmatrix.model.records import Measurement, ProbeSettings
from opmatrix.model.snapshot import load_snapshot, save_snapshot
from opmatrix.project.workspace import Workspace
from opmatrix.system import cache
from tests.builders import failed, issue, opinfo, passed, snapshot, write_snapshot

WITH_RULE = passed(rules=("attention",))
FAILS = failed(root="cat")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report(cli):
    def run(*arguments):
        result = cli("report", "--format", "json", *arguments)
        assert result.exit_code == 0, result.stderr
        return {row["name"]: row["cells"] for row in json.loads(result.stdout)["operators"]}

    return run


@pytest.fixture
def probes(monkeypatch):
    """A made-up torch, where `cat` fails without the polyfill. Lists what is probed: cells, polyfill and edges."""
    calls, catalog = [], snapshot({"cat": {}, "abs": {}}).catalog

    def probe(cells, settings, cache, installation, jobs, timeout, edges=False):
        calls.append((cells, settings.polyfill, edges))
        results = {"cat": WITH_RULE if settings.polyfill else FAILS, "abs": passed()}
        return {row: dict.fromkeys(columns, replace(results[row], edges=edges)) for row, columns in cells.items()}

    monkeypatch.setattr("opmatrix.probe.run.probe", probe)
    monkeypatch.setattr("opmatrix.project.workspace.load_installation", lambda *_: Installation(catalog, "key"))
    monkeypatch.setenv("OPMATRIX_CACHE_DIR", "cache")
    return calls


def test_a_snapshot_of_a_few_operators_selects_those(report):
    opinfos = [opinfo("cat"), opinfo("abs"), opinfo("add", inplace=("add_",))]
    write_snapshot(Path("few.json"), {"cat": {}, "add_": {}}, opinfos=opinfos)
    assert set(report("--snapshot", "few.json")) == {"cat", "add_"}
    assert set(report("--snapshot", "few.json", "--all")) == {"cat", "abs", "add"}


def test_what_a_missing_shard_held_is_unknown(report):
    write_snapshot(Path("part.json"), {"cat": {}}, opinfos=[opinfo("cat"), opinfo("abs")], shards=((1, 2),))
    assert report("--snapshot", "part.json")["abs"]["jvp"]["support"] == "unknown"


def test_the_polyfilled_cells_are_laid_over_the_plain_ones(report):
    cells = {"cat": {"jvp": failed(), "vmap": failed()}}
    write_snapshot(Path("s.json"), cells, polyfilled={"cat": {"jvp": WITH_RULE}})
    for flags, expected in (([], "no"), (["--polyfill"], "yes")):
        found = report("--snapshot", "s.json", *flags)["cat"]
        assert [found[name]["support"] for name in ("jvp", "vmap", "vjp")] == [expected, "no", "yes"]
    [row] = OperatorSet.from_names("cat", snapshot="s.json").matrix().rows
    assert (row.cells["jvp"].polyfills, row.cells["vmap"].polyfills) == (("attention",), ())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--polyfill"], "measured without --polyfill"),
        (["--polyfill", "--evidence", "declared"], "--polyfill needs measurements"),
        (["--compile-backend", "eager"], "with compile_backend 'aot_eager', not 'eager'"),
        (["--device", "cpu"], "with device 'cuda', not 'cpu'"),
    ],
)
def test_a_snapshot_answers_only_for_what_it_measured(cli, arguments, message):
    settings = ProbeSettings("cuda:1", "float32", compile_backend="aot_eager")
    save_snapshot(replace(snapshot({"cat": {"compile": passed()}}), settings=settings), Path("s.json"))
    assert cli("summary", "--snapshot", "s.json", "--device", "cuda").exit_code == 0
    result = cli("summary", "--snapshot", "s.json", *arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_an_expression_is_probed_on_request_under_its_column(report, probes):
    cells = report("--ops", "abs", "--transforms", "grad,vjp,vmap(grad),vmap(hessian)")["abs"]
    assert {name: cell["support"] for name, cell in cells.items()} == dict.fromkeys(
        ["grad", "vjp", "vmap(grad)", "vmap(hessian)"], "yes"
    )
    assert probes == [({"abs": ["vjp", "vmapvjp", "vmap(hessian)"]}, False, False)]


def test_each_option_reaches_the_probe(cli, probes, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "opmatrix.probe.run.probe", lambda *given, edges: seen.append((given[1], *given[4:], edges)) or {}
    )
    options = (
        "--device xpu:1 --dtype half --thorough --import ours --opinfos ours:db --compile-backend eager --polyfill"
    )
    assert cli("summary", "--ops", "abs", *options.split(), "--jobs", 3, "--timeout", 7, "--edges").exit_code == 0
    assert seen == [(ProbeSettings("xpu:1", "float16", True, ("ours",), ("ours:db",), "eager", True), 3, 7, True)]


def test_the_polyfill_is_probed_where_nothing_ships(probes):
    assert [Operator("cat", polyfill=polyfill).supports("hessian") for polyfill in (False, True)] == ["no", "yes"]


def test_running_out_of_memory_is_not_kept(report, probes, monkeypatch):
    def exhausted(cells, *_, **__):
        return {row: dict.fromkeys(columns, Measurement(reason=Reason.OUT_OF_MEMORY)) for row, columns in cells.items()}

    operator = Operator("abs")

    def supports():
        return report("--ops", "abs")["abs"]["jvp"]["support"], operator.supports("jvp")

    with monkeypatch.context() as patch:
        patch.setattr("opmatrix.probe.run.probe", exhausted)
        assert supports() == ("unknown", "unknown")
    assert supports() == ("yes", "yes")


def test_probe_writes_the_plain_and_the_polyfilled_run(cli, probes):
    result = cli("probe", "--ops", "cat,abs", "--transforms", "grad", "--polyfill", "--edges", "-o", "s.json")
    written = load_snapshot("s.json")
    assert (result.exit_code, written.settings.polyfill) == (0, False)
    assert written.measurements == {"cat": {"vjp": replace(FAILS, edges=True)}, "abs": {"vjp": passed(edges=True)}}
    assert written.polyfilled == {"cat": {"vjp": replace(WITH_RULE, edges=True)}}
    assert [cells for cells, polyfill, edges in probes if polyfill and edges] == [{"cat": ["vjp"]}]


def test_the_whole_matrix_holds_all_that_is_at_hand():
    write_snapshot(Path("s.json"), {"cat": {"hessian": passed(edges=True, issues=(issue(),))}, "abs": {}})
    operators = OperatorSet.from_names("abs", snapshot="s.json")
    whole = operators._whole_matrix(operators.matrix("grad"))
    assert [row.name for row in whole.rows] == ["cat", "abs"]
    assert (whole.transforms[:2], whole.transforms[-1]) == (("grad", "vmap"), "hessian")


def test_a_warm_summary_of_a_release_decodes_no_snapshot(cli, monkeypatch):
    arguments = ("summary", "--snapshot", "2.13.0", "--top", "5")
    cold = cli(*arguments)
    monkeypatch.setattr(Workspace, "snapshot", property(lambda self: pytest.fail("decoded")))
    assert cli(*arguments) == cold


@pytest.mark.parametrize(
    ("flag", "before", "after"),
    [
        ("--usage", "name,count\ncat,2\nabs,1\ngone,1\n", "name,count\ncat,1\nabs,2\ngone,1\n"),
        (
            "--exemptions",
            '[factories]\nexempt = ["gone"]\n',
            '[factories]\nexempt = ["gone"]\n[ignore]\nranking = ["t"]',
        ),
    ],
)
def test_a_users_file_is_read_and_warned_of_on_every_run(cli, flag, before, after):
    outputs = []
    for text in (before, before, after):
        Path("own.txt").write_text(text, encoding="utf-8")
        result = cli("report", "--snapshot", "2.13.0", "--top", "1", "--format", "csv", flag, "own.txt")
        assert "gone" in result.stderr
        outputs.append(result.stdout)
    assert outputs[0] == outputs[1] != outputs[2]


def test_cache_keys_cover_files_in_subfolders(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "PACKAGE", tmp_path)
    for name in ("rules/family", "rules/__pycache__"):
        Path(name).mkdir(parents=True)
        Path(name, "file").touch()
    assert [name for name, _, _ in cache.source_stamps("rules")] == ["rules/family/file"]
