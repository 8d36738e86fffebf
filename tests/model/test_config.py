import json
import os
from pathlib import Path

import pytest

from tests.builders import failed, write_snapshot

BASE = '[tool.opmatrix]\nsnapshot = "s é.json"\n'


@pytest.fixture
def project(cli, tmp_path, monkeypatch):
    """Runs `report` in a subfolder of a project that has the given pyproject.toml."""
    usage = {"cat": 9, "abs": 8, "neg": 1}
    write_snapshot(tmp_path / "s é.json", {"cat": {}, "abs": {"jvp": failed()}, "neg": {}}, usage=usage)
    (tmp_path / "src").mkdir()
    monkeypatch.chdir(tmp_path / "src")

    def run(config, *arguments, encoding="utf-8"):
        (tmp_path / "pyproject.toml").write_bytes(config.encode(encoding))
        return cli("report", "--format", "json", *arguments)

    return run


def rows(result):
    assert result.stderr == ""
    return [each["name"] for each in json.loads(result.stdout)["operators"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_defaults_come_from_the_nearest_file_however_it_was_saved(project, encoding):
    assert rows(project((BASE + "top\t= 2\n").replace("\n", "\r\n"), encoding=encoding)) == ["cat", "abs"]


def test_flags_beat_variables_which_beat_the_file(project, monkeypatch):
    monkeypatch.setenv("OPMATRIX_TOP", "1")
    assert rows(project(BASE + "top = 2")) == ["cat"]
    assert rows(project(BASE + "top = 2", "--top", "3")) == ["cat", "abs", "neg"]


@pytest.mark.parametrize(("sources", "top"), [("my counts.csv", "neg"), (f"my counts.csv{os.pathsep}b.csv", "abs")])
def test_a_variable_names_files_with_spaces(project, monkeypatch, sources, top):
    for name, line in (("my counts.csv", "neg,5"), ("b.csv", "abs,9")):
        Path(name).write_text(f"name,count\n{line}\n", encoding="utf-8")
    monkeypatch.setenv("OPMATRIX_USAGE", sources)
    assert rows(project(BASE + "top = 1")) == [top]


def test_one_way_of_selecting_replaces_another(project):
    assert rows(project(BASE + "top = 1", "--ops", "neg")) == ["neg"]
    assert len(rows(project(BASE + 'ops = ["neg"]', "--all"))) == 3


@pytest.mark.parametrize("line", ['ops = ["neg", "abs"]', 'ops = "neg, abs"'])
def test_lists(project, line):
    assert rows(project(BASE + line)) == ["abs", "neg"]


@pytest.mark.parametrize(("line", "exempt"), [("", 1), ("no-exemptions = true", 0), ("no_exemptions = true", 0)])
def test_paths_start_at_the_file_and_flags_take_either_spelling(project, line, exempt):
    Path("../own.toml").write_text(
        '[[exempt]]\noperators = ["abs"]\ntransforms = ["jvp"]\nreason = "r"', encoding="utf-8"
    )
    result = project(f'{BASE}exemptions = "own.toml"\n{line}')
    assert json.loads(result.stdout)["summary"]["jvp"]["exempt"] == exempt


def test_a_file_that_says_nothing_to_opmatrix_may_be_broken(project):
    assert len(rows(project("[project", "--snapshot", "../s é.json"))) == 3


def test_a_command_ignores_keys_that_it_has_no_option_for(project, cli):
    project(BASE + "top = 1")
    assert cli("explain", "neg").stdout.startswith("neg\n")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (BASE + "tpo = 1", "unknown key 'tpo' in [tool.opmatrix]. Did you mean top?"),
        (BASE + "Top = 1", "Did you mean top"),
        (BASE + "top =", "not valid TOML"),
        (BASE + "top = [1]", "`top` in [tool.opmatrix] is [1]"),
        (BASE + 'download = "yes"', "Write true or false"),
        (BASE + 'evidence = "all"', "`evidence` in [tool.opmatrix]"),
        (BASE + "jobs = 0", "`jobs` in [tool.opmatrix]"),
        ("[tool.OpMatrix]\ntop = 1", "in lower case"),
        ("[tool]\nopmatrix = 1", "must be a table"),
    ],
)
def test_bad_configuration(project, config, message):
    result = project(config)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "pyproject.toml" in result.stderr
    assert message in result.stderr
