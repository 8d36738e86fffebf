"""Run scripts on the installed torch, each in a fork of one process, so that torch is imported only once.

`tools/cross_check.py` starts this file with each release's Python. It reads a JSON list of scripts from stdin. It
prints torch's version, and then a line for each script: `passed`, `failed`, or `unknown` if it hung or was killed.
"""

import json
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

_SECONDS = 180


def outcome(script: str, path: Path) -> str:
    """Run a script as `python FILE` would. A crash ends only the fork, and counts as a failure."""
    path.write_text(script, encoding="utf-8")
    if not (child := os.fork()):
        status = 1
        try:
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            signal.alarm(_SECONDS)
            runpy.run_path(str(path), run_name="__main__")
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {0: "passed", -signal.SIGALRM: "unknown", -signal.SIGKILL: "unknown"}.get(status, "failed")


def main() -> None:
    scripts = json.load(sys.stdin)
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")  # A fork hangs once torch has run threads.
    import torch
    import torch._dynamo

    # These load modules on their first call, which each fork would otherwise do again.
    ones = torch.ones(1)
    torch.testing.assert_close(torch.func.vmap(torch.sin)(ones), torch.func.jvp(torch.sin, (ones,), (ones,))[0])
    print(torch.__version__, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for script in scripts:
            print(outcome(script, Path(folder, "script.py")), flush=True)


if __name__ == "__main__":
    main()
