"""Saving counts from a thread of its own, so that a slow or locked database never holds up the traced program."""

import _thread
import atexit
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from opmatrix.system.errors import OpmatrixError
from opmatrix.tracer import database
from opmatrix.tracer.connection import DatabaseLocked
from opmatrix.tracer.database import Batch, Destination

SECONDS_BETWEEN_SAVES = 1.0
SECONDS_TO_WAIT_AT_EXIT = 30.0
SECONDS_TO_WAIT_WHEN_ENDED = 5.0
"""At a signal, `exec` or `os._exit`, where another process may be waiting for this one."""
_SECONDS_TO_WAIT_IN_THE_BACKGROUND = 0.05  # a fork waits for the save


class _Process:
    """One save runs at a time in a process, and neither a fork nor a signal cuts it short."""

    lock = threading.RLock()
    saving_thread: int | None = None
    after_save: Callable[[], Any] | None = None
    savers: "list[Saver]" = []  # noqa: RUF012 (there are no instances)


class Saver:
    """Adds a counter's batches to its database. It stays registered until it is closed and all of them are saved."""

    def __init__(self, destination: Destination, end_batch: Callable[[], None]) -> None:
        """`end_batch` appends what has been counted to `unsaved`."""
        self.destination = destination
        self.unsaved: list[Batch] = []
        self.before_exit: Callable[[], Any] = lambda: None
        self._end_batch = end_batch
        self._is_closed = False
        _Process.savers.append(self)

    def start(self) -> None:
        # A thread that `threading` does not list, since programs join or count the threads that it does.
        with suppress(RuntimeError):  # Python is shutting down, and `save_everything` is next
            _thread.start_new_thread(self._keep_saving, ())

    def _keep_saving(self) -> None:
        if hasattr(signal, "pthread_sigmask"):  # signals are the program's
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while self in _Process.savers:
            time.sleep(SECONDS_BETWEEN_SAVES)
            # The batch stays open while the database refuses earlier ones, so that memory does not grow meanwhile.
            if not self.unsaved and not self._is_closed:
                self._end_batch()
            if self.unsaved and self in _Process.savers:
                with suppress(OpmatrixError):  # `close` or the exit reports it, if it goes on
                    self._write(self.destination, _SECONDS_TO_WAIT_IN_THE_BACKGROUND)

    def close(self, seconds: float) -> bool:
        """Save the rest. False if the database stays locked for that long; the thread then goes on trying."""
        self._end_batch()
        self._is_closed = True
        try:
            self._write(self.destination, seconds)
        except DatabaseLocked:
            return False
        except OpmatrixError:
            self._unregister()
            raise
        return True

    def save_at_exit(self, seconds: float) -> None:
        """Save now, into a new file beside the database if that stays locked."""
        self.before_exit()
        self._end_batch()
        try:
            if not self._write_within(seconds):
                path = self.destination.path
                handle, spare = tempfile.mkstemp(path.suffix, f"{path.stem}-", path.parent)
                os.close(handle)
                self._write(self.destination._replace(path=Path(spare)), seconds)
                _tell(f"warning: {path} stayed locked, so the last counts are in {spare}. Give --usage both files.")
        except (OpmatrixError, OSError) as error:
            _tell(f"error: {error}")

    def _write_within(self, seconds: float) -> bool:
        """In short tries, since SQLite does not hear Ctrl-C while it waits."""
        deadline = time.monotonic() + seconds
        with suppress(KeyboardInterrupt):
            while time.monotonic() < deadline:
                with suppress(DatabaseLocked):
                    self._write(self.destination, min(seconds, 1))
                    return True
        return not self.unsaved

    def _write(self, destination: Destination, seconds: float) -> None:
        with _uninterrupted():
            if batches := self.unsaved[:]:
                database.append(destination, batches, seconds)
                del self.unsaved[: len(batches)]
            if self._is_closed:
                self._unregister()

    def _unregister(self) -> None:
        with suppress(ValueError):
            _Process.savers.remove(self)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    with _Process.lock:
        _Process.saving_thread = threading.get_ident()
        try:
            yield
        finally:
            _Process.saving_thread = None
            after_save, _Process.after_save = _Process.after_save, None
            if after_save:
                after_save()


def save_everything(then: Callable[[], Any] = lambda: None, seconds: float = SECONDS_TO_WAIT_AT_EXIT) -> None:
    """Save all of a process's counts before `then`, which may end it."""
    if _Process.saving_thread == threading.get_ident():  # a signal's handler, in the middle of a save
        _Process.after_save = lambda: save_everything(then, seconds)
        return
    try:
        for saver in _Process.savers[:]:
            saver.save_at_exit(seconds)
    finally:
        then()


def _tell(message: str) -> None:
    with suppress(OSError, ValueError):  # after SIGHUP the terminal is gone
        print(message, file=sys.stderr, flush=True)


def _forget_the_parents_counts() -> None:
    _Process.lock = threading.RLock()
    _Process.savers = []


atexit.register(save_everything)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _Process.lock.acquire(),
        after_in_parent=lambda: _Process.lock.release(),
        after_in_child=_forget_the_parents_counts,
    )
