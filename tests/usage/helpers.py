"""Reading a trace back, and the functions that worker processes run."""

import os
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

from opmatrix.model.names import is_metadata
from opmatrix.tracer.database import Batch, Callee, Destination, append, read_usage

ROOT = Path(__file__).parents[2]


def counts(path, level="api", phase="forward", label=None):
    """Calls by name, without the metadata."""
    found = Counter()
    for calls in read_usage([path]).calls:
        if (
            (calls.level, calls.phase) == (level, phase)
            and label in (None, calls.label)
            and not is_metadata(calls.func)
        ):
            found[calls.func] += calls.count
    return dict(found)


def notes(path):
    """What was not seen, apart from threads, which other tests may have left behind."""
    return [note for note in read_usage([path]).notes if not note.startswith("Threads")]


def query(path, sql):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(sql).fetchall()


def write_database(path, by_label, level="both", overridable=()):
    """`by_label` maps labels to counts by name. `<` before a name means backward, and `name@outer` within `outer`."""

    def key(text):
        name, _, within = text.lstrip("<").partition("@")
        return Callee("aten" if "::" in name else "api", name, "backward" if text[0] == "<" else "forward"), within

    batches = [
        Batch(label, "made_up.py", {key(name): count for name, count in calls.items()}, {}, set(), {})
        for label, calls in by_label.items()
    ]
    append(Destination(path, "2.99.0", level, tuple(overridable)), batches, 120)
    return path


def start_python(*arguments, cwd, python=sys.executable, **environment):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **environment}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen([python, *map(str, arguments)], cwd=cwd, env=environment, **pipes)


def cosine(_=None):
    import torch

    torch.ones(2).cos()
