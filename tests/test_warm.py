"""The tests' own plumbing: a forked child must behave as a new interpreter does."""

import os
import signal
import subprocess
import sys

import pytest

from tests.warm import python_with

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere every child is a new interpreter")
IS_FORKED = "import sys; print('colorsys' in sys.modules)"


@pytest.fixture(scope="module")
def python():
    with python_with("colorsys") as launcher:
        yield launcher


@pytest.mark.parametrize("arguments", [["-c", "import program", "a"], ["-m", "program", "a b"], ["program.py", "-x"]])
@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "1 / 0", "sys.stdout.flush(); os.kill(os.getpid(), 9)"])
def test_a_program_cannot_tell_the_difference(python, tmp_path, arguments, ending):
    source = "import atexit, os, sys\natexit.register(print, 'bye')\n"
    source += f"print(__name__, sys.argv, sys.path, os.getcwd(), os.environ['WORD'], input())\n{ending}"
    (tmp_path / "program.py").write_text(source, encoding="utf-8")

    def outcome(interpreter):
        options = {"cwd": tmp_path, "env": {**os.environ, "WORD": "w"}, "input": b"typed", "capture_output": True}
        done = subprocess.run([interpreter, *arguments], **options)
        return done.returncode, done.stdout, done.stderr.splitlines()[-1:]

    assert outcome(python) == outcome(sys.executable)


def test_it_forks_only_where_that_makes_no_difference(python, tmp_path):
    def is_forked(*options, **environment):
        command = [python, *options, "-c", IS_FORKED]
        return subprocess.check_output(command, cwd=tmp_path, env={**os.environ, **environment}) == b"True\n"

    (tmp_path / "colorsys").touch()  # a program of that name, as in a venv's `bin`, shadows nothing
    assert is_forked()
    assert is_forked("-u")
    assert not is_forked("-W", "error")
    assert not is_forked(PYTORCH_TEST_WITH_ROCM="1")
    (tmp_path / "colorsys.py").touch()
    assert not is_forked()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_signal_ends_the_program_itself(python, name):
    program = "import time; print(flush=True); time.sleep(600)"
    with subprocess.Popen([python, "-c", program], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(getattr(signal, name))
        assert (child.communicate(timeout=60)[0], child.returncode) == (b"", -getattr(signal, name))
