import os
import sys

import pytest

from opmatrix.tracer.database import read_usage
from tests.usage.helpers import ROOT, counts, query, start_python


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, *lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["import os, sys, torch", "torch.ones(1)", *lines]), encoding="utf-8")
    return path.name


def test_a_script_gets_its_arguments_and_its_neighbours(cli, tmp_path):
    write(tmp_path / "src" / "opmatrix_test_neighbour.py")
    write(
        tmp_path / "src" / "train.py",
        "import opmatrix_test_neighbour",
        "print(__name__, sys.argv, os.path.isabs(__file__))",
        "os.chdir('src')",
    )
    before = sys.argv, sys.path[:], sys.modules["__main__"]
    result = cli("trace", "-o", "u.db", "src/train.py", "-o", "x", "--help", "-m", "--")
    assert result[:2] == (0, "__main__ ['src/train.py', '-o', 'x', '--help', '-m', '--'] True\n")
    assert query(tmp_path / "u.db", "SELECT * FROM calls_view") == [("src/train.py", "src/train.py", "torch.ones")]
    assert counts(tmp_path / "u.db") == {"torch.ones": 2}
    assert (sys.argv, sys.path, sys.modules["__main__"]) == before


def test_a_module_and_runs_that_append(cli, tmp_path):
    write(tmp_path / "opmatrix_test_module.py", "print(__name__, sys.argv[1:])")
    for _ in range(2):
        result = cli("trace", "--label", "net", "-m", "opmatrix_test_module", "--shapes", "-o", "x")
        assert result[:2] == (0, "__main__ ['--shapes', '-o', 'x']\n")
    assert counts(tmp_path / "usage.db", label="net") == {"torch.ones": 2}


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("sys.exit(7)", 7, ""),
        ("sys.exit('no data')", 1, "no data"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
    ],
)
def test_the_ending_is_passed_on_and_the_counts_are_kept(cli, tmp_path, ending, status, said):
    result = cli("trace", write(tmp_path / "p.py", ending))
    assert result.exit_code == status
    assert said in result.stderr
    assert "program.py" not in result.stderr
    assert counts(tmp_path / "usage.db") == {"torch.ones": 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "absent.py: no such file"),
        (["-m", "opmatrix_test_absent"], "no module named 'opmatrix_test_absent'"),
        (["-o", "nowhere/u.db", "p.py"], "cannot write the usage database"),
        (["-o", "p.py", "p.py"], "cannot write the usage database"),
        (["-o", "-", "p.py"], "cannot go to stdout"),
    ],
)
def test_bad_usage_stops_before_the_program_runs(cli, tmp_path, arguments, message):
    write(tmp_path / "p.py", "print('ran')")
    result = cli("trace", *arguments)
    assert result[:2] == (2, "")
    assert message in result.stderr
    assert os.listdir() == ["p.py"]
    assert "print('ran')" in (tmp_path / "p.py").read_text(encoding="utf-8")


def test_threads_that_outlive_the_script_are_counted(tmp_path, warm_python):
    script = write(
        tmp_path / "p.py",
        "import threading, concurrent.futures",
        "idle = concurrent.futures.ThreadPoolExecutor(1)",
        "idle.submit(int)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), torch.zeros(1))).start()",
    )
    process = start_python("-m", "opmatrix", "trace", script, cwd=tmp_path, python=warm_python)
    assert (*process.communicate(timeout=120), process.returncode) == ("", "", 0)
    assert counts(tmp_path / "usage.db") == {"torch.ones": 1, "torch.zeros": 1}


def run_pytest(python, folder, *arguments):
    """With the plugin named, whether or not opmatrix is installed."""
    plugins = ("-p", "opmatrix.pytest_plugin", "-p", "xdist.plugin", "-p", "no:cacheprovider")
    process = start_python(
        "-m", "pytest", *plugins, *arguments, cwd=folder, python=python, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"
    )
    output = "".join(process.communicate(timeout=300))
    return process.returncode, output


def test_pytest_records_each_test_under_xdist(tmp_path, warm_python):
    write(
        tmp_path / "test_a.py",
        "import pytest, subprocess",
        "@pytest.mark.parametrize('n', [1, 2, 3])",
        "def test_eye(n):",
        "    [torch.eye(2).neg() for _ in range(n)]",
        "def test_fails():",
        "    subprocess.run([sys.executable, '-S', '-c', ''])",
        "    assert torch.zeros(1) == 1",
    )
    status, output = run_pytest(warm_python, tmp_path, "-n", "2", "--opmatrix-trace=u.db", "--opmatrix-shapes")
    assert (status, "1 failed, 3 passed" in output, "another Python" in output) == (1, True, True), output
    assert query(
        tmp_path / "u.db", "SELECT file, label, count FROM counts_view WHERE func = 'torch.eye' ORDER BY 3"
    ) == [("test_a.py", f"test_a.py::test_eye[{n}]", n) for n in (1, 2, 3)]
    assert counts(tmp_path / "u.db", label="test_a.py::test_fails")["torch.zeros"] == 1
    assert read_usage([tmp_path / "u.db"], labels=["test_a.py::test_eye[1]"], profiles=True).profiles


def recorded(path):
    """The levels in a database, and whether it has shapes and forms."""
    usage = read_usage([path], profiles=True, forms=True)
    # `ones` calls `fill_`, which only the profiler sees.
    has_inner_kernels = any(calls.func.startswith("aten::fill_") for calls in usage.calls)
    levels = sorted({calls.level for calls in usage.calls}) + (["kernels"] if has_inner_kernels else [])
    return levels, bool(usage.profiles), bool(usage.forms)


@pytest.mark.parametrize("way", ["trace", "pytest"])
@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("", (["api", "aten"], False, True)),
        ("level=api", (["api"], False, True)),
        ("level=aten", (["aten"], False, False)),
        ("level=kernels", (["api", "aten", "kernels"], False, True)),
        ("shapes", (["api", "aten"], True, True)),
        ("no-forms", (["api", "aten"], False, False)),
    ],
)
def test_each_option_changes_what_is_recorded(cli, tmp_path, warm_python, way, option, expected):
    script = write(tmp_path / "test_a.py", "def test_neg():", "    torch.ones(2).neg()", "test_neg()")
    if way == "trace":
        assert cli("trace", *([f"--{option}"] if option else []), script).exit_code == 0
    else:
        options = ["--opmatrix-trace=usage.db", *([f"--opmatrix-{option}"] if option else [])]
        assert run_pytest(warm_python, tmp_path, *options)[0] == 0
    assert recorded(tmp_path / "usage.db") == expected


def test_pytest_runs_under_a_trace_where_warnings_are_errors(tmp_path, warm_python):
    """pytest warns of a plugin's package that is imported already, unless the package opts out of rewriting."""
    write(tmp_path / "test_a.py", "def test_zeros():", "    torch.zeros(1)")
    (tmp_path / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n", encoding="utf-8")
    installed = tmp_path / "site" / "opmatrix-0.dist-info"
    files = {
        "METADATA": "Name: opmatrix\nVersion: 0\n",
        "entry_points.txt": "[pytest11]\nopmatrix = opmatrix.pytest_plugin\n",
        "RECORD": "opmatrix/__init__.py,,\n",
    }
    installed.mkdir(parents=True)
    (installed.parent / "opmatrix").mkdir()
    (installed.parent / "opmatrix" / "__init__.py").touch()  # never imported: the checkout comes first
    for name, text in files.items():
        (installed / name).write_text(text, encoding="utf-8")
    path = os.pathsep.join(map(str, (ROOT, installed.parent)))
    process = start_python(
        "-m", "opmatrix", "trace", "-m", "pytest", "-q", "test_a.py", cwd=tmp_path, python=warm_python, PYTHONPATH=path
    )
    output = "".join(process.communicate(timeout=300))
    assert (process.returncode, counts(tmp_path / "usage.db").get("torch.zeros")) == (0, 1), output


def test_the_plugin_loads_nothing_slow_unless_asked(tmp_path):
    source = "import sys\ndef test_light():\n    assert not {'torch', 'msgspec', 'click'} & set(sys.modules)\n"
    (tmp_path / "test_a.py").write_text(source, encoding="utf-8")
    status, output = run_pytest(sys.executable, tmp_path)
    assert status == 0, output
