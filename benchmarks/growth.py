"""How time and memory grow with the size of each file that users write.

    python benchmarks/growth.py [--runs N]

Each command runs on a file of one entry, of a large size, and of ten times that. The time of the first is taken off the
other two, or start-up would hide any growth. Peaks of memory do not add up in that way, so they are compared whole.
Exits with status 1 when growth is clearly faster than linear.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from timing import OPMATRIX, Cost, cost

LIMIT = 15  # linear is 10 and quadratic 100; the rest allows for noise and the processor's caches
SUMMARY = ("summary", "--ops", "cat,add")
OPLIST = ("oplist", "--model-name", "net", "--model-versions", "1")
SKIP_OPS = "class TestOperators(TestCase):\n    @ops(op_db)\n    @skipOps('TestOperators', 'test_vjp', {\n"
MODEL = "model: {name: net, version: 1, asset: a, md5_hash: b}\ntrain: false\nroot_operators: []\ntraced_operators:\n"


class Input(NamedTuple):
    file: str
    size: int
    entry: Callable[[int], str]
    command: tuple[str, ...]
    """The file's path is its last argument."""
    head: str = ""
    tail: str = ""

    def text(self, size: int) -> str:
        return self.head + "".join(map(self.entry, range(size))) + self.tail


INPUTS = (
    Input(
        "exemptions.toml",
        2_000,
        lambda n: f'[[exempt]]\noperators = ["op{n}"]\ntransforms = ["vmap"]\nreason = "Reason {n}."\n',
        (*SUMMARY, "--exemptions"),
    ),
    Input(
        "test_ops.py",
        5_000,
        lambda n: f"        xfail('op{n}'),  # reason {n}\n",
        (*SUMMARY, "--skip-list"),
        SKIP_OPS,
        "    })\n    def test_vjp(self, device, dtype, op): pass\n",
    ),
    Input("usage.csv", 20_000, lambda n: f"torch.op{n},{n + 1}\n", (*SUMMARY, "--usage"), "name,count\ncat,1\n"),
    Input("usage.json", 20_000, lambda n: f', "torch.op{n}": {n + 1}', (*SUMMARY, "--usage"), '{"cat": 1', "}"),
    Input("model.yaml", 2_000, lambda n: f"- aten::op{n}\n", (*OPLIST, "--models-yaml-path"), MODEL),
    Input(
        "graph.yaml",
        2_000,
        lambda n: f"- name: aten::op{n}\n  depends:\n" + "".join(f"  - name: aten::op{n + k}\n" for k in range(10)),
        ("oplist", "--root-ops", "aten::op0", "--dep-graph-yaml-path"),
    ),
    Input(
        "issue.md",
        9_000,  # ten times this just fits the limit on the file's size
        lambda n: f"- [ ] A note on `op{n}`\n\n```\ncode\n```\n",
        ("issue", "--ops", "cat,add", "--limit", "0", "--body-file"),
    ),
)


def least_cost(given: Input, size: int, folder: Path, runs: int) -> Cost:
    """Each run gets a file of its own, which the cache has not seen."""
    costs = []
    for run in range(runs):
        path = folder / f"{size}-{run}-{given.file}"
        path.write_text(given.text(size), encoding="utf-8")
        costs.append(cost(*OPMATRIX, *given.command, path, quiet=True))
    return min(costs, key=lambda each: each.cpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=7)
    runs = parser.parse_args().runs
    growths = []
    print(f"{'file':16}{'entries':>9}{'at ten times':>22}{'time':>8}{'memory':>8}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OPMATRIX_CACHE_DIR"] = os.path.join(folder, "cache")
        cost(*OPMATRIX, *SUMMARY)
        for given in INPUTS:
            least, large, tenfold = (least_cost(given, n, Path(folder), runs) for n in (1, given.size, 10 * given.size))
            time = (tenfold.cpu - least.cpu) / (large.cpu - least.cpu)
            memory = tenfold.megabytes / large.megabytes
            spent = f"{tenfold.cpu:.2f} s {tenfold.megabytes:5.0f} MB"
            print(f"{given.file:16}{given.size:9,}{spent:>22}{time:7.1f}x{memory:7.1f}x", flush=True)
            growths += [time, memory]
    raise SystemExit(max(growths) > LIMIT)


if __name__ == "__main__":
    main()
