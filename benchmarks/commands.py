"""Time the commands that people run most, as ratios to Y.

    python benchmarks/commands.py [--pytorch-root DIR | --skip-list FILE ...]

The cold figure needs PyTorch's test files, and is left out without them. The installed torch must be a shipped
release, or the first warm-up measures every operator. Exits with status 1 when a target is missed.
"""

import argparse
import compileall
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from timing import OPMATRIX, Cost, cost, median_cost, yardstick

from opmatrix.model.snapshot import shipped_releases
from opmatrix.system.package import PACKAGE

SUMMARY_MEGABYTES = 80
WARNING = "There is a performance drop because we have not yet implemented the batching rule for aten::histc."


class Case(NamedTuple):
    title: str
    arguments: list[object]
    target: float
    """In Y."""
    megabytes: float = float("inf")


def warm_cases(folder: Path, test_files: list[object]) -> list[Case]:
    oldest, *_, newest = shipped_releases()
    (body := folder / "issue.md").write_text("Our tracker.\n", encoding="utf-8")
    top = ["summary", "--top", 125]
    declared = [Case("summary --top 125, test files", [*top, *test_files], 0.03, SUMMARY_MEGABYTES)]
    return [
        Case("summary --top 125", top, 0.03, SUMMARY_MEGABYTES),
        *(declared if test_files else []),
        Case("gaps", ["gaps"], 0.1),
        Case("audit", ["audit"], 0.1),
        Case(f"diff {oldest} {newest}", ["diff", oldest, newest], 0.1),
        Case("explain NAME", ["explain", "triangular_solve"], 0.1),
        Case("explain WARNING", ["explain", WARNING], 0.1),
        Case("issue --body-file", ["issue", "--body-file", body, "--write"], 0.1),
        Case("report --format html", ["report", "--format", "html", "-o", folder / "matrix.html"], 0.1),
    ]


def show(case: Case, spent: Cost, y: float) -> bool:
    met = spent.wall / y <= case.target and spent.megabytes <= case.megabytes
    print(
        f"{case.title:32}{spent.wall:7.3f} s{spent.cpu:7.3f} s{spent.megabytes:6.0f} MB"
        f"{spent.wall / y:8.3f} Y{case.target:7} Y  {'met' if met else 'MISSED'}",
        flush=True,
    )
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pytorch-root", metavar="DIR")
    parser.add_argument("--skip-list", action="append", default=[], metavar="FILE")
    parser.add_argument("--runs", type=int, default=7, help="of each warm command; the median counts")
    options = parser.parse_args()
    test_files = [word for file in options.skip_list for word in ("--skip-list", file)]
    test_files += ["--pytorch-root", options.pytorch_root] if options.pytorch_root else []

    compileall.compile_dir(PACKAGE, quiet=1)  # as an install does, whatever PYTHONDONTWRITEBYTECODE says
    slow_runs = min(options.runs, 3)
    y = yardstick(slow_runs)
    print(f"Y = {y:.2f} s\n{'':32}{'wall':>9}{'CPU':>9}{'memory':>9}{'ratio':>10}{'target':>9}")
    met = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["OPMATRIX_CACHE_DIR"] = str(folder / "cache")
        for case in warm_cases(folder, test_files):
            cost(*OPMATRIX, *case.arguments)
            met.append(show(case, median_cost(*OPMATRIX, *case.arguments, runs=options.runs), y))
        if test_files:
            cold = Case("cold summary, test files", ["summary", "--top", 125, *test_files], 1.3)
            costs = [cost(*OPMATRIX, *cold.arguments, "--cache-dir", folder / f"cold{run}") for run in range(slow_runs)]
            met.append(show(cold, sorted(costs)[slow_runs // 2], y))
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
