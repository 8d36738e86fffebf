"""Timing whole commands, and the yardstick Y: the time to import `op_db` in a fresh interpreter."""

import os
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

OPMATRIX = (sys.executable, "-m", "opmatrix")


class Cost(NamedTuple):
    wall: float
    cpu: float
    """Seconds, child processes included."""
    megabytes: float
    """The peak resident size of the largest process."""


def cost(*command: object, statuses: tuple[int, ...] = (0,), quiet: bool = False) -> Cost:
    """Run a command once. It needs `os.wait4`, so benchmarks run on Linux and macOS."""
    start = time.perf_counter()
    warnings = subprocess.DEVNULL if quiet else None
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL, stderr=warnings)
    _, status, usage = os.wait4(process.pid, 0)
    wall = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in statuses:
        raise SystemExit(f"{command} ended with status {process.returncode}")
    return Cost(wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def median_cost(*command: object, runs: int = 5, statuses: tuple[int, ...] = (0,)) -> Cost:
    costs = [cost(*command, statuses=statuses) for _ in range(runs)]
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def yardstick(runs: int = 3) -> float:
    statement = "from torch.testing._internal.common_methods_invocations import op_db"
    return median_cost(sys.executable, "-c", statement, runs=runs).wall
