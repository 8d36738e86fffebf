"""`python tests/run.py`, short of running pip or pytest."""

from tests import run


def test_the_quick_subset_has_a_file_from_each_folder_of_tests():
    arguments = run.pytest_arguments(["-x", "--quick"])
    files = [run.ROOT / word for word in arguments if word.endswith(".py")]
    assert ("-x" in arguments, "--quick" in arguments) == (True, False)
    assert [file for file in files if not file.is_file()] == []
    assert {file.parent for file in files} == {file.parent for file in (run.ROOT / "tests").rglob("test_*.py")}
    assert not any(word.endswith(".py") for word in run.pytest_arguments(["-x"]))


def test_pip_runs_again_only_after_a_failure_or_a_change(tmp_path, monkeypatch):
    statuses = [1, 0, 0]
    monkeypatch.setattr(run.subprocess, "call", lambda command, cwd: statuses.pop(0))
    assert ([run.install(tmp_path, "python") for _ in range(3)], statuses) == ([1, 0, 0], [0])
    monkeypatch.setenv("OPMATRIX_TEST_TORCH", "2.0.1")
    assert (run.install(tmp_path, "python"), statuses) == (0, [])
