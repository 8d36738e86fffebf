"""How far the probe agrees with what PyTorch's own test bodies say.

Usage: python benchmarks/keys_measured.py KEY.json [OPTIONS FOR opmatrix report]

The key maps each operator and transform to `{"expect": "yes"}` or `{"expect": "no", "error": ...}`. Without options,
the installed torch is probed afresh.
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from timing import OPMATRIX

TARGETS = {"yes": 0.97, "no": 0.95}


def main(key_path: str, *options: str) -> int:
    key = json.loads(Path(key_path).read_text(encoding="utf-8"))["operators"]
    command = [*OPMATRIX, "report", "--format", "json", "--evidence", "measured", "--no-exemptions"]
    command += ["--ops", ",".join(key), *(options or ["--no-cache"])]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    cells = {operator["name"]: operator["cells"] for operator in report["operators"]}
    agreed, total = Counter(), Counter()
    for name, expectations in key.items():
        for transform, expected in expectations.items():
            cell = cells[name][transform]
            total[expected["expect"]] += 1
            if cell["support"] == expected["expect"]:
                agreed[expected["expect"]] += 1
            else:
                print(f"{name} {transform}: key {expected['expect']}, {cell['cause']}: {cell['detail']}")
    for answer, target in TARGETS.items():
        share = agreed[answer] / total[answer]
        print(f"{answer}: {agreed[answer]} of {total[answer]} agree, {share:.1%} (target {target:.0%})")
    return any(agreed[answer] < target * total[answer] for answer, target in TARGETS.items())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
