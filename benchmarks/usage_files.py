"""The time that `summary --usage` takes on tables of 15 MB, just under the limit on their size.

    python benchmarks/usage_files.py

The yardstick is a loop that only adds up the same file with Python's `csv` module.
"""

import os
import sys
import tempfile
from pathlib import Path

from timing import OPMATRIX, cost

SIZE = 15 * 2**20
SUMMARY = (*OPMATRIX, "summary", "--ops", "cat,add", "--snapshot", "2.13.0")
KNOWN = ("torch.add", "torch.nn.functional.gelu", "Tensor.view", "aten::cat", "F.linear", "torch.matmul")
LINES = {
    "repeated names": lambda n: f"{KNOWN[n % len(KNOWN)]},{n + 1}\n",
    "distinct, unknown names": lambda n: f"torch.op{n},{n + 1}\n",
    "one unknown name": lambda n: f"my_kernel,{n + 1}\n",
    "thousands in quotes": lambda n: f'{KNOWN[n % len(KNOWN)]},"{n + 1000:,}"\n',
    "the shortest lines": lambda n: f"add,{n % 9 + 1}\n",
}
PLAIN_LOOP = """
import collections, csv, sys
totals = collections.Counter()
for name, count in list(csv.reader(open(sys.argv[1], newline="")))[1:]:
    totals[name] += int(count.replace(",", ""))
"""


def write_table(path: Path, line_for) -> int:
    """Returns the number of lines."""
    with path.open("w", encoding="utf-8") as file:
        size = file.write("name,count\ncat,1\n")
        lines = 0
        while size < SIZE:
            size += file.write(line_for(lines))
            lines += 1
    return lines


def main() -> None:
    print(f"{'table':26}{'lines':>11}{'CPU':>9}{'memory':>10}{'of the plain loop':>19}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OPMATRIX_CACHE_DIR"] = os.path.join(folder, "cache")
        cost(*SUMMARY)
        path = Path(folder, "usage.csv")
        for title, line_for in LINES.items():
            lines = write_table(path, line_for)
            ours, plain = cost(*SUMMARY, "--usage", path, quiet=True), cost(sys.executable, "-c", PLAIN_LOOP, path)
            print(f"{title:26}{lines:11,}{ours.cpu:7.1f} s{ours.megabytes:7.0f} MB{ours.cpu / plain.cpu:18.1f}x")


if __name__ == "__main__":
    main()
