"""Stands in for `python`: has the server run the program, and ends as the program ends."""

import marshal
import os
import signal
import socket
import sys

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


def has_only_standard_streams():
    """The server is given no other files, so a child that inherits one, as in `multiprocessing`, cannot use it."""
    return sorted(os.listdir("/proc/self/fd")) == ["0", "1", "2", "3"]  # the fourth is this listing's own


def run_in_server(address, arguments):
    """The program's exit status, or None if the server declines to run it."""
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2, os.open(".", os.O_RDONLY)])
        server.sendall(marshal.dumps((arguments, dict(os.environ))))
        for number in PASSED_ON:
            signal.signal(number, lambda received, frame: server.send(bytes([received])))
        return marshal.load(server.makefile("rb"))


def main():
    address, *arguments = sys.argv[1:]
    status = run_in_server(address, arguments) if has_only_standard_streams() else None
    if status is None:
        os.execv(sys.executable, [sys.executable, *arguments])
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


main()
