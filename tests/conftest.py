import os
from importlib.metadata import version
from typing import NamedTuple

import pytest

from opmatrix.cli.main import run

TORCH_RELEASE = version("torch").partition("+")[0]


class Result(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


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
        patch.setenv(
            "OPMATRIX_CACHE_DIR", str((shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared) / "cache")
        )
        yield


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def invoke(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            run([str(argument) for argument in arguments])
        return Result(stop.value.code or 0, *capsys.readouterr())

    return invoke
