import contextlib
import os
import sys
from importlib.metadata import version
from typing import NamedTuple

import pytest

from opmatrix.cli.main import run
from opmatrix.system import children
from tests.warm import python_with

TORCH_RELEASE = version("torch").partition("+")[0]


class Result(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


def pytest_addoption(parser):
    parser.addoption("--fresh-children", action="store_true", help="start a new interpreter for every child process")


def pytest_configure(config):
    config.addinivalue_line("markers", "torch_release(*releases): the test holds for these torch releases only")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("torch_release"):
        if TORCH_RELEASE not in marker.args:
            pytest.skip(f"holds for torch {', '.join(marker.args)}")


@pytest.fixture(scope="session", autouse=True)
def plain_environment(tmp_path_factory):
    """One fresh cache for the whole run, and none of the developer's settings or tokens."""
    shared = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            own = name.startswith("OPMATRIX_") and not name.startswith("OPMATRIX_TEST_")
            if own or name.startswith(("GH_", "GITHUB_")) or name in ("COLUMNS", "FORCE_COLOR", "NO_COLOR"):
                patch.delenv(name)
        os.unsetenv("COLUMNS")  # `readline` sets it for child processes, unseen by `os.environ`
        patch.setenv(
            "OPMATRIX_CACHE_DIR", str((shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared) / "cache")
        )
        yield


def _python_with(config, *modules):
    can_fork = sys.platform == "linux" and not config.getoption("--fresh-children")
    return python_with(*modules) if can_fork else contextlib.nullcontext(sys.executable)


@pytest.fixture(scope="session")
def warm_python(pytestconfig, plain_environment):
    """Use it in place of `sys.executable` to start a child that has torch imported already."""
    with _python_with(pytestconfig, "torch", "torch._dynamo") as python:
        yield python


@pytest.fixture(scope="session", autouse=True)
def warm_children(pytestconfig, plain_environment):
    """The children that read the catalog and run the probe start with torch's OpInfos imported already.

    Its value is like `warm_python`, for a command that is run as a program and starts such children.
    """
    opinfos = ["torch.testing._internal.common_methods_invocations", "torch.testing._internal.common_modules"]
    with _python_with(pytestconfig, *opinfos) as python, pytest.MonkeyPatch.context() as patch:
        patch.setattr(children, "PYTHON", python)
        yield python


@pytest.fixture
def fresh_children(monkeypatch):
    """For a test that depends on what those children import first."""
    monkeypatch.setattr(children, "PYTHON", sys.executable)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def invoke(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            run([str(argument) for argument in arguments])
        return Result(stop.value.code or 0, *capsys.readouterr())

    return invoke
