"""No count is lost, and the traced program never waits for the database."""

import os
import signal
import sqlite3
import time
from contextlib import closing, contextmanager
from pathlib import PureWindowsPath

import pytest
import torch

import opmatrix
from opmatrix.system.errors import OpmatrixError, OpmatrixWarning
from opmatrix.tracer import database, modes, saving
from tests.usage.helpers import counts, start_python, write_database

pytestmark = pytest.mark.filterwarnings("ignore:Threads that began")


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(saving, "SECONDS_BETWEEN_SAVES", 0.01)
    monkeypatch.setattr(saving, "SECONDS_TO_WAIT_AT_THE_END", 0.01)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def locked(path, how):
    with closing(sqlite3.connect(path, isolation_level=None, timeout=60)) as other:
        other.execute("BEGIN IMMEDIATE" if how == "writer" else "BEGIN")
        other.execute("SELECT * FROM calls").fetchall()
        yield


def test_an_idle_program_is_saved_and_a_failed_save_is_repeated(db, quick, monkeypatch):
    refusals = []

    def full_disk(*arguments):
        refusals.append(arguments)
        raise OpmatrixError("the disk is full")

    with opmatrix.trace(db, level="api"):
        with monkeypatch.context() as patch:
            patch.setattr(database, "append", full_disk)
            torch.ones(1)
            wait_until(lambda: refusals)
        torch.ones(1)
        wait_until(lambda: counts(db) == {"torch.ones": 2})
    assert counts(db) == {"torch.ones": 2}


@pytest.mark.parametrize("how", ["reader", "writer"])
def test_a_whole_trace_runs_while_the_database_is_locked(db, quick, how):
    write_database(db, {})
    with locked(db, how), pytest.warns(OpmatrixWarning, match="once it is free"), opmatrix.trace(db):
        for _ in range(5):
            torch.ones(1)
            time.sleep(0.02)
    wait_until(lambda: counts(db) == {"torch.ones": 5})


def test_a_database_that_is_still_locked_at_exit_gets_a_neighbour(db, capsys):
    write_database(db, {})
    with opmatrix.trace(db), locked(db, "reader"):
        torch.ones(1)
        saving.save_everything(seconds=0.01)
    (spare,) = set(db.parent.iterdir()) - {db}
    assert (counts(db), counts(spare)) == ({}, {"torch.ones": 1})
    assert str(spare) in capsys.readouterr().err


_ENDINGS = """
import os, signal, sys, time, torch, opmatrix
endings = {
    "SIGTERM": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "SIGHUP": lambda: os.kill(os.getpid(), signal.SIGHUP),
    "SIGKILL": lambda: (wait_for_the_save(), os.kill(os.getpid(), signal.SIGKILL)),
    "execl": lambda: os.execl("/bin/sh", "sh", "-c", "exit 7"),
    "execvpe": lambda: os.execvpe("sh", ["sh", "-c", "exit 7"], os.environ),
}
def wait_for_the_save():
    from tests.usage.helpers import Path, counts
    for _ in range(600):
        if counts(Path("SIGKILL.db")):
            break
        time.sleep(0.1)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
with opmatrix.trace("first.db", level="api"):
    pass
for name, end in endings.items():
    if not (child := os.fork()):
        with opmatrix.trace(f"{name}.db", level="api"):
            torch.ones(1)
            end()
            time.sleep(60)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.skipif(os.name != "posix", reason="Windows ends a process without telling it")
def test_every_ending_keeps_the_counts_and_the_status(tmp_path, warm_python):
    output, errors = start_python("-c", _ENDINGS, cwd=tmp_path, python=warm_python).communicate(timeout=300)
    assert list(map(int, output.split())) == [-signal.SIGTERM, -signal.SIGHUP, -signal.SIGKILL, 7, 7], errors
    for name in ("SIGTERM", "SIGHUP", "SIGKILL", "execl", "execvpe"):
        assert counts(tmp_path / f"{name}.db") == {"torch.ones": 1}, name


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:TorchScript ran")
def test_the_profiler_is_emptied_between_calls_of_torchscript(db, quick, monkeypatch):
    monkeypatch.setattr(modes, "_CALLS_BETWEEN_DRAINS", 0)
    x = torch.ones(2)
    script = torch.jit.trace(torch.erf, x)
    with opmatrix.trace(db, level="kernels"):
        script(x), script(x)
        wait_until(lambda: counts(db, "aten") == {"aten::erf": 1})
    assert counts(db, "aten") == {"aten::erf": 2}


def test_a_network_share_reaches_sqlite_as_a_path_that_it_takes(monkeypatch):
    class Share(PureWindowsPath):
        def absolute(self):
            return self

    monkeypatch.setattr(sqlite3, "connect", lambda *args, **kwargs: (args, kwargs.get("uri", False)))
    (address,), is_uri = database._connect(Share(r"\\server\share\usage.db"), 0).thing
    assert (str(address), is_uri) == (r"\\server\share\usage.db", False)


def test_the_profiler_is_emptied_on_the_way_but_never_inside_an_operator(db, quick, monkeypatch):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.add(x).abs().abs()

        @staticmethod
        def backward(ctx, grad):
            return grad.add(grad).abs().abs()

    monkeypatch.setattr(modes, "_CALLS_BETWEEN_DRAINS", 1)
    x = torch.ones(2, requires_grad=True)
    with opmatrix.trace(db, level="kernels"), torch.profiler.record_function("step"):
        for _ in range(10):
            Double.apply(x).sum().backward()
        wait_until(lambda: counts(db, "aten").get("aten::add.Tensor", 0) >= 8)
    assert counts(db, "aten")["aten::add.Tensor"] == counts(db, "aten", "backward")["aten::add.Tensor"] == 10
