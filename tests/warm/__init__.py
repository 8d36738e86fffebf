"""Child processes that start with torch imported already.

Importing torch takes four seconds, and its OpInfos three more. Hundreds of tests start a child that needs them, so a
server imports them once and forks for each child:

    test  --Popen-->  launcher.py  --socket-->  server.py  --fork-->  the program

The launcher stands in for `python`. It hands its arguments, environment, folder and standard streams to the server,
passes signals on, and ends with the program's status, so `subprocess` needs no change. Where a forked program would
differ from a new interpreter, as with `-X` options or another locale, the launcher becomes a new interpreter instead.
"""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


@contextlib.contextmanager
def python_with(*modules):
    """Yields the path of a program that acts as `python` does after importing `modules`."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address, launcher = Path(folder, "socket"), Path(folder, "python")
        listener.bind(str(address))
        listener.listen(64)
        launch = shlex.join([sys.executable, "-I", "-S", str(HERE / "launcher.py"), str(address)])
        launcher.write_text(f'#!/bin/sh\nexec {launch} "$@"\n', encoding="utf-8")
        launcher.chmod(0o700)
        # A process that has started threads cannot fork safely.
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        environment.pop("PYTHONPATH", None)
        with subprocess.Popen(
            [sys.executable, HERE / "server.py", str(listener.fileno()), launcher, *modules],
            stdin=subprocess.PIPE,  # the server ends when this closes
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=environment,
            start_new_session=True,
        ):
            listener.close()
            yield str(launcher)
