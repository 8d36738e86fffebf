"""How much of what `audit` calls stale is so, against the results of PyTorch's real tests with each entry removed.

    python benchmarks/keys_audit.py KEY.json TEST_FILE... [-- AUDIT OPTIONS]

The key lists entries by `operator`, `file` and `line`, with the test's outcome for each transform under `results`.
An entry is stale when every one of them is `passes`. An entry that the key lacks counts as wrong.
"""

import json
import subprocess
import sys
from pathlib import Path


def main(arguments: list[str]) -> None:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    (key_file, *test_files), options = arguments[:split], arguments[split + 1 :]
    key = {
        (entry["file"], entry["line"], entry["operator"]): entry for entry in json.loads(Path(key_file).read_bytes())
    }
    stale = {place for place, entry in key.items() if set(entry["results"].values()) == {"passes"}}
    command = [sys.executable, "-m", "opmatrix", "audit", "--format", "json", *options]
    command += [f"--skip-list={file}" for file in test_files]
    document = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    shown = {
        (Path(found["file"]).name, found["line"], found["operator"]): found for found in document["skips_that_pass"]
    }
    right = [
        place
        for place, found in shown.items()
        if place in key and all(key[place]["results"].get(name) == "passes" for name in found["passes"])
    ]
    for place in shown.keys() - right:
        print("wrong:", *place, key[place]["results"] if place in key else f"not in the key ({shown[place]['kind']})")
    for place in sorted(stale - shown.keys()):
        print("missed:", *place)
    print(f"{len(right)} of the {len(shown)} that are shown are right ({len(right) / max(len(shown), 1):.0%}).")
    print(f"{len(stale & shown.keys())} of the {len(stale)} stale entries are shown.")


if __name__ == "__main__":
    main(sys.argv[1:])
