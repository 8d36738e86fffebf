"""Output paths, closed streams and odd working folders."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from opmatrix.system.children import start_child
from tests.builders import failed, write_snapshot

ROOT = Path(__file__).parents[2]
TRACKER = ROOT / "tests" / "fixtures" / "formats" / "issue-block-1.md"
posix = pytest.mark.skipif(os.name != "posix", reason="uses a POSIX shell")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_snapshot(tmp_path / "snapshot.json", {"cat": {"vmap": failed()}})
    (tmp_path / "counts.csv").write_text("cat,3\n", encoding="utf-8")
    (tmp_path / "mine.toml").write_text("", encoding="utf-8")
    (tmp_path / "net.py").write_text("def build(): raise SystemExit('ran')\n", encoding="utf-8")
    (tmp_path / "tracker.md").write_bytes(TRACKER.read_bytes())
    (tmp_path / "pyproject.toml").write_text('[tool.opmatrix]\nexemptions = "mine.toml"\n', encoding="utf-8")
    return tmp_path


def shell(folder, line):
    command = line.replace("OPMATRIX", f"'{sys.executable}' -m opmatrix")
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, encoding="utf-8")


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("report --snapshot snapshot.json", "snapshot.json"),
        ("report --snapshot snapshot.json --usage counts.csv", "./counts.csv"),
        ("summary --snapshot snapshot.json", "mine.toml"),
        ("summary --snapshot snapshot.json", "pyproject.toml"),
        ("diff snapshot.json snapshot.json", "snapshot.json"),
        ("report --snapshot snapshot.json", "tracker.md"),
        ("check net.py:build", "net.py"),
        ("check net:build", "net.py"),
        ("probe --import net", "net.py"),
        ("oplist --root-ops aten::add --dep-graph-yaml-path counts.csv", "counts.csv"),
    ],
)
def test_the_output_never_replaces_an_input_or_a_tracker(cli, folder, command, output):
    before = (folder / output).read_bytes()
    result = cli(*command.split(), "-o", output)
    assert (result.exit_code, "would replace" in result.stderr) == (2, True), result.stderr
    assert (folder / output).read_bytes() == before


def test_an_earlier_output_is_replaced(cli, folder):
    for _ in range(2):
        assert cli("explain", "cat", "--snapshot", "snapshot.json", "-o", "cat.py").exit_code == 0


@posix
@pytest.mark.parametrize(("output", "words"), [("no/out.md", "does not exist"), (".", "a folder"), ("loop", "levels")])
def test_a_path_that_cannot_be_written_is_refused_before_the_work(cli, folder, output, words):
    (folder / "loop").symlink_to("loop")
    result = cli("check", "net.py:build", "-o", output)
    assert (result.exit_code, words in result.stderr, "ran" in result.stderr) == (2, True, False)


@posix
def test_dev_stdout_adds_to_a_redirected_log(folder):
    shell(folder, "(echo before; OPMATRIX summary --snapshot snapshot.json -o /dev/stdout; echo after) > log")
    lines = (folder / "log").read_text(encoding="utf-8").splitlines()
    assert (lines[0], lines[-1], any("vmap" in line for line in lines)) == ("before", "after", True)


@posix
@pytest.mark.parametrize(
    "line",
    [
        "OPMATRIX explain - --snapshot snapshot.json <&-",
        "OPMATRIX summary --snapshot snapshot.json >&-",
        "mkdir gone; cd gone; rmdir ../gone; OPMATRIX summary --snapshot 2.13.0",
        "ln -s loop loop; OPMATRIX summary --snapshot snapshot.json --usage loop",
        "ln -s loop loop; OPMATRIX summary --snapshot snapshot.json --pytorch-root loop",
        "ln -s loop loop; OPMATRIX summary --snapshot snapshot.json --skip-list loop",
        "ln -s loop loop; OPMATRIX usage loop",
        "ln -s loop loop; OPMATRIX trace loop",
        "ln -s loop loop; OPMATRIX issue --snapshot snapshot.json --body-file loop --write",
    ],
)
def test_odd_surroundings_get_a_message(folder, line):
    done = shell(folder, line)
    assert (done.returncode, "rror: " in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


def test_modules_in_the_working_folder_shadow_nothing(folder, monkeypatch):
    for name in ("json", "types", "msgspec"):
        (folder / f"{name}.py").write_text("raise SystemExit('shadowed')\n", encoding="utf-8")
    (folder / "mine.py").write_text("import json, msgspec\ndef main(): print(json.dumps([1]))\n", encoding="utf-8")
    monkeypatch.setattr(sys, "path", ["", str(folder), *sys.path])
    with open(folder / "log", "wb") as log, start_child("mine", log) as child:
        assert child.communicate()[0].strip() == b"[1]"


@posix
def test_python_m_is_not_shadowed_either(folder):
    (folder / "json.py").write_text("raise SystemExit('shadowed')\n", encoding="utf-8")
    assert shell(folder, "OPMATRIX report --snapshot snapshot.json --format html").returncode == 0


def test_repeated_warnings_are_capped(cli, folder):
    entries = (f'[[exempt]]\noperators = ["no_such_{n}"]\ntransforms = ["vmap"]\nreason = "x"\n' for n in range(40))
    (folder / "mine.toml").write_text("".join(entries), encoding="utf-8")
    assert 0 < cli("summary", "--snapshot", "snapshot.json").stderr.count("warning: ") <= 11


def test_an_empty_dependency_graph_is_an_error(cli, folder):
    result = cli("oplist", "--root-ops", "aten::add", "--dep-graph-yaml-path", "mine.toml")
    assert (result.exit_code, "graph is empty" in result.stderr) == (2, True)
