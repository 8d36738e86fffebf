"""`python -m tools.snapshots --ops`, which measures some rows of a shipped snapshot again."""

import sys

from opmatrix.model.snapshot import load_snapshot
from tests.builders import failed, passed, snapshot, write_snapshot
from tools import snapshots


def test_only_the_named_rows_change_and_they_keep_nothing_of_the_earlier_run(tmp_path, monkeypatch):
    shipped = write_snapshot(
        tmp_path / "shipped.json", {"x": {"vmap": failed()}, "y": {"vmap": failed()}}, polyfilled={}
    )
    stored = load_snapshot(str(shipped))
    stored.measurements["x"]["outdated_column"] = failed()
    fresh = snapshot({"x": {"vmap": passed()}, "y": {}}, polyfilled={})
    del fresh.measurements["y"]
    monkeypatch.setattr(snapshots, "shipped_path", lambda release: shipped)
    monkeypatch.setattr(snapshots, "load_snapshot", lambda path: stored)
    monkeypatch.setattr(snapshots, "probe", lambda *options: fresh)
    monkeypatch.setattr(sys, "argv", ["snapshots", "--ops", "x"])
    snapshots.main()
    assert load_snapshot(str(shipped)).measurements == {"x": fresh.measurements["x"], "y": stored.measurements["y"]}
