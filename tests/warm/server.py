"""Imports the given modules once, and forks a program for each launcher that connects."""

import contextlib
import gc
import importlib
import io
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types

# The variables that Python and torch read as they start, less those that `become_child` applies by itself.
READ_AT_START = ("PYTHON", "LC_", "LANG", "LD_", "PYTORCH_", "TORCH_", "ATEN_", "CUDA_")
APPLIED = ("PYTHONPATH", "PYTHONUNBUFFERED")


def start_settings(environment):
    return {name: text for name, text in environment.items() if name.startswith(READ_AT_START) and name not in APPLIED}


def can_run(arguments, environment, settings):
    """Whether a fork of this process does what a new interpreter would."""
    has_options = not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-c", "-m"))
    if has_options or start_settings(environment) != settings:
        return False
    # A test may put its own `torch` or `json.py` on the path, in place of a module that is imported here already.
    # opmatrix gives its children their path as arguments.
    path = [*environment.get("PYTHONPATH", "").split(os.pathsep), *filter(os.path.isabs, arguments)]
    folders = {".", os.path.dirname(arguments[0]), *path}
    own_folders = [folder for folder in folders - set(sys.path) if os.path.isdir(folder)]
    entries = [entry for folder in own_folders for entry in os.scandir(folder)]
    names = [entry.name.removesuffix(".py") for entry in entries if entry.is_dir() or entry.name.endswith(".py")]
    return sys.modules.keys().isdisjoint(names)


def fork_for_each_launcher(listener, modules):
    """Returns a launcher's connection in each forked process. The server itself ends when its stdin closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        for module in modules:  # only now, so that a run that starts no child pays nothing
            importlib.import_module(module)
        gc.freeze()
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def supervise(pid, connection):
    """Passes the launcher's signals to the program, and the program's status to the launcher."""

    def pass_signals_on():
        with contextlib.suppress(OSError):
            while number := connection.recv(1):
                os.kill(pid, number[0])
            os.kill(pid, signal.SIGKILL)  # the launcher was killed

    threading.Thread(target=pass_signals_on, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        connection.sendall(marshal.dumps(status))
    os._exit(0)


def become_child(streams, environment):
    """Takes on the launcher's streams and environment."""
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = [os.path.abspath(folder) for folder in environment.get("PYTHONPATH", "").split(os.pathsep) if folder]
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        os.dup2(streams[number], number)
        os.close(streams[number])
        is_unbuffered = name == "stderr" or (name == "stdout" and bool(environment.get("PYTHONUNBUFFERED")))
        file = open(number, "wb" if number else "rb", 0 if is_unbuffered else -1, closefd=False)  # noqa: SIM115
        old = getattr(sys, name)
        stream = io.TextIOWrapper(file, old.encoding, old.errors, "\n", write_through=is_unbuffered)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def run(arguments):
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    if arguments[0] == "-m":
        sys.argv = ["-m", *arguments[2:]]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(arguments[1])
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.path.insert(0, "")
        exec(compile(arguments[1], "<string>", "exec"), vars(program))
    else:
        sys.argv = arguments
        program.__file__ = os.path.abspath(arguments[0])
        sys.path.insert(0, os.path.dirname(program.__file__))
        with open(program.__file__, "rb") as file:
            source = file.read()
        exec(compile(source, program.__file__, "exec"), vars(program))


def main():
    descriptor, launcher, *modules = sys.argv[1:]
    del sys.path[0], sys.argv[1:]
    settings = start_settings(os.environ)
    connection = fork_for_each_launcher(socket.socket(fileno=int(descriptor)), modules)
    *streams, folder = socket.recv_fds(connection, 1, 4)[1]
    with connection.makefile("rb") as request:
        arguments, environment = marshal.load(request)
    os.chdir(folder)
    os.close(folder)
    if arguments[:1] == ["-u"]:  # as xdist starts its workers
        arguments, environment = arguments[1:], {**environment, "PYTHONUNBUFFERED": "1"}
    if not can_run(arguments, environment, settings):
        connection.sendall(marshal.dumps(None))
        os._exit(0)
    if pid := os.fork():
        supervise(pid, connection)
    connection.close()
    become_child(streams, environment)
    sys.executable = launcher  # so that the program's own children start as quickly
    run(arguments)


main()
