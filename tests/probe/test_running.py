"""The `probe` command: shards, the cache, interruption and bad input."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from opmatrix.model.records import Measurement, ProbeSettings
from opmatrix.model.rule import measured_verdict
from opmatrix.model.snapshot import SHIPPED, load_shipped, load_snapshot, shipped_releases
from opmatrix.model.transforms import TRANSFORMS
from opmatrix.probe import pool
from opmatrix.probe.measure import measure_row
from opmatrix.probe.protocol import POSITION_BYTES, Task, Watch
from opmatrix.probe.run import Journal, probe
from opmatrix.project.measuring import shipped_for
from opmatrix.system import children
from opmatrix.system.cache import Cache
from tests.conftest import TORCH_RELEASE

OPS = ("--ops", "sin,cos,cat,mm,bincount,nonzero", "--transforms", "vmap,jvp")


def test_shards_merge_into_the_whole_run(cli, tmp_path):
    whole = cli("probe", *OPS, "-o", tmp_path / "whole.json")
    assert (whole.exit_code, whole.stdout.split(" on ")[0]) == (0, "Probed 6 operators")
    parts = [tmp_path / "1.json", tmp_path / "2.json.gz"]
    for number, part in enumerate(parts, 1):
        assert cli("probe", *OPS, "--shard", f"{number}/2", "-o", part).exit_code == 0
    sizes = [len(load_snapshot(str(part)).measurements) for part in parts]
    assert sum(sizes) == 6 and min(sizes) > 0

    def operators(*snapshots):
        flags = [word for each in snapshots for word in ("--snapshot", each)]
        return json.loads(cli("report", *OPS, "--format", "json", *flags).stdout)["operators"]

    assert operators(*parts) == operators(tmp_path / "whole.json")
    assert "lacks shard 2/2" in cli("summary", *OPS, "--snapshot", parts[0]).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--shard", "3/2"), "write K/N"),
        (("--device", "any"), "declared evidence only"),
        (("--device", "no such"), "is not a device"),
        (("--device", "abacus"), "--device abacus does not work"),
        (("--dtype", "flaot32"), "Did you mean float32"),
        (("--import", "no_such_backend"), "--import no_such_backend: the import failed"),
        (("-o", "no/such/folder.json"), "its folder does not exist"),
    ],
)
def test_bad_input(cli, arguments, message):
    result = cli("probe", "--ops", "sin", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_only_what_the_cache_lacks_is_probed(tmp_path, monkeypatch):
    asked = []

    def run(self, tasks):
        for task in tasks:
            asked.append((task.row, task.transforms))
            if task.row == "interrupts":
                raise KeyboardInterrupt
            yield task.row, {name: Measurement(passed=1, timed_out=task.row == "hangs") for name in task.transforms}

    monkeypatch.setattr(pool.Pool, "run", run)
    arguments = (ProbeSettings("cpu", "float32"), Cache(tmp_path), "one build")
    with pytest.raises(KeyboardInterrupt):
        probe({"a": ["vmap"], "hangs": ["vmap"], "interrupts": ["vmap"]}, *arguments)
    asked.clear()
    probe({"a": ["vmap", "jvp"], "hangs": ["vmap"], "b": ["vmap"]}, *arguments)
    probe({"a": ["vmap"], "hangs": ["vmap"]}, *arguments, timeout=999)
    probe({"b": ["vmap"]}, *arguments[:2], "another build")
    assert asked == [("a", ["jvp"]), ("b", ["vmap"]), ("hangs", ["vmap"]), ("b", ["vmap"])]


@pytest.mark.parametrize(("device", "jobs", "expected"), [("cpu", None, 4), ("cuda:1", None, 1), ("cuda", 3, 3)])
def test_an_accelerator_gets_one_worker_unless_more_are_asked_for(monkeypatch, device, jobs, expected):
    def run(self, tasks):
        yield from ((task.row, {"vmap": Measurement(passed=self._jobs)}) for task in tasks)

    monkeypatch.setattr(pool.Pool, "run", run)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(4), raising=False)
    cells = {f"row{number}": ["vmap"] for number in range(100)}
    assert probe(cells, ProbeSettings(device, "float32"), Cache(None), "", jobs)["row0"]["vmap"].passed == expected


def test_an_error_in_the_probe_itself_is_no_crash_and_no_verdict(tmp_path):
    class BrokenSubjects:
        def of(self, row):
            raise AttributeError("module 'torch' has no attribute 'compiler'")

    (tmp_path / "position").write_bytes(bytes(POSITION_BYTES))
    watch = Watch(tmp_path / "position", lambda: None)
    cell = measure_row(BrokenSubjects(), Task("sin", ["vmap"]), ProbeSettings("cpu", "float32"), watch)["vmap"]
    assert (measured_verdict(cell).support, cell.reason) == ("unknown", "probe_failed")
    assert "no attribute 'compiler'" in cell.note


def test_a_torn_or_damaged_line_costs_that_line_alone(tmp_path):
    journal = Journal(tmp_path / "journal")
    for row in "abc":
        journal.add(row, {"vmap": Measurement(passed=1)})
    data = (tmp_path / "journal").read_bytes()
    (tmp_path / "journal").write_bytes(data.replace(b'"passed":1', b'"passed":7', 1)[:-5])
    journal.add("d", {"vmap": Measurement(passed=1)})
    assert sorted(journal.read()) == ["b", "d"]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the workers through /proc")
def test_ctrl_c_keeps_what_is_finished_and_leaves_no_worker_or_file(tmp_path):
    program = f"from opmatrix.system import children; children.PYTHON = {children.PYTHON!r}\n"
    program += "from opmatrix.cli.main import main; main()"
    command = [sys.executable, "-c", program, "probe", "--ops", "*", "--jobs", "1"]
    command += ["--cache-dir", tmp_path / "cache", "-o", tmp_path / "out.json"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, cwd=Path(__file__).parents[2], preexec_fn=restore
    ) as process:
        while not (journals := [path for path in tmp_path.glob("cache/probe-*") if Journal(path).read()]):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.1)
        workers = [stat.parent.name for stat in Path("/proc").glob("[0-9]*/stat") if _parent(stat) == process.pid]
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read().splitlines()[-1]) == (130, b"Interrupted.")
    assert workers and not any(Path("/proc", worker).exists() for worker in workers)
    assert Journal(journals[0]).read()
    assert os.listdir(tmp_path) == ["cache"]


def _parent(stat):
    try:
        return int(stat.read_bytes().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None


def test_shipped_measurements_serve_that_very_build_alone():
    snapshot = load_shipped("2.13.0")
    build, settings = snapshot.catalog.build, snapshot.settings
    assert shipped_for(type(build)("2.13.0+cu130", build.commit, build.platform), settings) == snapshot
    assert shipped_for(type(build)("2.13.0", "another commit", build.platform), settings) is None
    assert shipped_for(type(build)("2.13.1", build.commit, build.platform), settings) is None
    assert shipped_for(build, ProbeSettings("cuda", "float32")) is None
    assert shipped_for(build, ProbeSettings("cpu", "float32", thorough=True)) is None


@pytest.mark.parametrize("release", ["2.13.0", "2.14.1", "2.15.0", "2.16.0"])
def test_shipped_snapshots_are_whole(release):
    snapshot = load_shipped(release)
    assert snapshot.catalog.build.release == release
    assert (SHIPPED / f"{release}.json.gz").stat().st_size <= 1_000_000
    assert set(snapshot.measurements) == {row for opinfo in snapshot.catalog.opinfos for row in opinfo.rows}
    for row, cells in snapshot.measurements.items():
        assert set(cells) - {"compile(vmap(grad))"} == {*TRANSFORMS}
        assert all(cell.failure.repro for cell in cells.values() if cell.failure), row
    assert sum("compile(vmap(grad))" in cells for cells in snapshot.measurements.values()) >= 120


@pytest.mark.torch_release(*shipped_releases())
def test_a_plain_install_answers_from_shipped_measurements(cli):
    assert "shipped" in cli("summary", "--top", "125").stdout
    document = json.loads(cli("summary", "--top", "125", "--format", "json").stdout)
    assert document["torch"].startswith(TORCH_RELEASE)
    assert sum(tally["unknown"] for tally in document["summary"].values()) <= 0.01 * 125 * 12
