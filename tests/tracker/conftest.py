import os
import types
from pathlib import Path

import pytest

from tests.builders import write_snapshot
from tests.tracker.github_server import TOKEN, GitHub
from tests.tracker.openapi import Description
from tests.tracker.support import NO, SLOW


@pytest.fixture(scope="session")
def description():
    path = os.environ.get("OPMATRIX_TEST_OPENAPI")
    return Description(Path(path)) if path else None


@pytest.fixture(autouse=True)
def github(description, monkeypatch):
    """Every test has one, so that none can reach the real GitHub. It is laid out like an Enterprise Server."""
    server = GitHub(description, prefix="/api/v3")
    monkeypatch.setenv("GITHUB_API_URL", server.url)
    monkeypatch.setenv("GH_TOKEN", TOKEN)
    yield server
    server.close()
    assert server.problems == []


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The client's clock stands still at 1000, and its waits are recorded."""
    recorded = []
    clock = types.SimpleNamespace(sleep=recorded.append, time=lambda: 1000.0, monotonic=lambda: 1000.0)
    monkeypatch.setattr("opmatrix.system.github.time", clock)
    return recorded


@pytest.fixture(scope="session")
def snapshots(tmp_path_factory):
    """Two releases: in the second, `sort` is fixed and `cat` has regressed."""
    folder = tmp_path_factory.mktemp("snapshots")
    usage = {"cat": 900, "sort": 90, "bincount": 10}
    first = {"cat": {}, "sort": {"vmap": NO}, "bincount": {"fast_vmap": SLOW}}
    second = {"cat": {"vmap": NO}, "sort": {}, "bincount": {"fast_vmap": SLOW}}
    return [
        write_snapshot(folder / f"{version}.json", cells, usage=usage, version=version)
        for version, cells in (("2.98.0", first), ("2.99.0", second))
    ]


@pytest.fixture
def issue(cli, snapshots):
    def run(*arguments, release=0):
        result = cli("issue", *arguments, "--snapshot", snapshots[release], "--transforms", "vmap,fast_vmap")
        assert TOKEN not in result.stdout + result.stderr
        return result

    return run
