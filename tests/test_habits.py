"""The command line in awkward surroundings: other locales, closed pipes, full disks and shared caches."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.builders import failed, write_snapshot

ROOT = Path(__file__).parent.parent
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def start(*arguments, env=(), python=sys.executable, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    command = [python, "-m", "opmatrix", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env={**os.environ, **dict(env)}, **options)


@pytest.mark.parametrize(
    "command",
    [
        ("summary",),
        ("report", "--format", "json"),
        ("report", "--format", "html"),
        ("gaps",),
        ("audit", "--format", "json"),
        ("explain", "cat", "--format", "json"),
    ],
)
def test_accents_in_files_and_paths_need_no_utf8_locale(tmp_path, command):
    folder = tmp_path / "mes données"
    folder.mkdir()
    write_snapshot(folder / "été.json", {"cat": {"vmap": failed()}, "mm": {}})
    exempt = '[[exempt]]\noperators = ["cat"]\ntransforms = ["jvp"]\nsupport = "no"\nreason = "Déjà vu"\n'
    (folder / "à part.toml").write_text(exempt, encoding="utf-8")
    tests = (
        "class TestOperators:\n    @ops(op_db)\n    @skipOps({xfail('mm')})  # naïve\n    def test_vjp(self): pass\n"
    )
    (folder / "test_ö.py").write_text(tests, encoding="utf-8")
    flags = ["--snapshot", folder / "été.json", "--exemptions", folder / "à part.toml", "--cache-dir", folder]
    flags += ["--skip-list", folder / "test_ö.py", "--evidence", "both"]
    in_ascii, in_utf8 = (start(*command, *flags, env=env).communicate() for env in (ASCII_LOCALE, {"PYTHONUTF8": "1"}))
    assert in_ascii[0] == in_utf8[0] != b"", in_ascii[1].decode(errors="replace")


def test_a_closed_pipe_is_quiet():
    with start("report", "--snapshot", "2.13.0") as process:
        process.stdout.read(10)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_stdout_is_an_error():
    with (
        open("/dev/full", "wb") as full,
        start("summary", "--snapshot", "2.13.0", "--top", "5", stdout=full) as process,
    ):
        assert (process.stderr.read(), process.wait()) == (
            b"error: cannot write to stdout: No space left on device.\n",
            2,
        )


def test_a_full_disk_leaves_the_old_file_whole(tmp_path):
    resource = pytest.importorskip("resource")
    (tmp_path / "report.md").write_text("the last report")
    arguments = ["report", "--snapshot", "2.13.0", "-o", tmp_path / "report.md", "--cache-dir", tmp_path / "cache"]
    with start(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))) as process:
        assert b"cannot write" in process.stderr.read()
    assert (process.returncode, (tmp_path / "report.md").read_text()) == (2, "the last report")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["report.md"]


def test_two_runs_share_an_empty_cache(tmp_path, warm_children):
    arguments = ["report", "--ops", "sin,histc", "--dtype", "float64", "--format", "json", "--cache-dir", tmp_path]
    processes = [start(*arguments, python=warm_children) for _ in range(2)]
    outputs = [process.communicate()[0] for process in processes]
    assert outputs[0] == outputs[1] == start(*arguments).communicate()[0]
    assert json.loads(outputs[0])["summary"]["vmap"]["yes"] == 2


def test_a_cached_matrix_follows_its_inputs(cli, tmp_path):
    def verdict():
        flags = ["--snapshot", tmp_path / "run.json", "--exemptions", tmp_path / "own.toml", "--format", "json"]
        return json.loads(cli("report", *flags).stdout)["operators"][0]["cells"]["vmap"]["cause"]

    (tmp_path / "own.toml").write_text("")
    write_snapshot(tmp_path / "run.json", {"cat": {}})
    assert [verdict(), verdict()] == ["passed", "passed"]
    write_snapshot(tmp_path / "run.json", {"cat": {"vmap": failed()}})
    assert verdict() == "raises"
    (tmp_path / "own.toml").write_text('[[exempt]]\noperators = ["cat"]\ntransforms = ["vmap"]\nreason = "Known."')
    assert verdict() == "exempt"


@pytest.mark.parametrize(("words", "expected"), [("opmatrix su", "summary"), ("opmatrix report --format h", "html")])
def test_shell_completion(words, expected):
    env = {"_OPMATRIX_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    assert start(env=env).communicate()[0].split() == [f"plain,{expected}".encode()]


def test_torchs_private_names_stay_in_internals():
    import ast

    def private_uses(path):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute):
                yield ast.unparse(node)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                yield from (f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".") for alias in node.names)

    outside = [path for path in ROOT.glob("opmatrix/**/*.py") if path.parent.name != "internals"]
    found = [
        (path.name, name) for path in outside for name in private_uses(path) if re.match(r"torch(\.\w+)*\._[^_]", name)
    ]
    assert outside and found == []


def test_no_class_name_has_two_meanings():
    sources = (path.read_text(encoding="utf-8") for path in (ROOT / "opmatrix").rglob("*.py"))
    names = Counter(name for source in sources for name in re.findall(r"^class ([A-Z]\w*)", source, flags=re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []
