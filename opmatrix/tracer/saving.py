"""Holding a trace's counts in memory, and saving them without holding up the program or losing any.

The program's threads only add to the current `Batch` of a `CallCounter`. Once a second, the `Saver`'s own thread closes
that batch and appends it to the database. A batch stays in `unsaved` until its transaction has committed, so a locked
database only delays it, and nothing is counted twice.

When the process is about to end (at exit, on SIGTERM or SIGHUP, before `exec` or `os._exit`), `save_everything` writes
the rest. If the database stays locked even then, the rest goes into a new file beside it.

A forked child inherits the parent's counts, which the parent will save, so the child starts again from zero.
"""

import _thread
import atexit
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.system.errors import OpmatrixError
from opmatrix.tracer import database, unseen
from opmatrix.tracer.arguments import FormFinder
from opmatrix.tracer.database import Batch, Callee, DatabaseLocked, Destination, Example, Profile, merge_into

SECONDS_BETWEEN_SAVES = 1.0
SECONDS_TO_WAIT_AT_THE_END = 2.0
SECONDS_TO_WAIT_AT_EXIT = 30.0
SECONDS_TO_WAIT_WHEN_ENDED = 5.0
"""At a signal, `exec` or `os._exit`, where another process may be waiting for this one."""
_SECONDS_TO_WAIT_IN_THE_BACKGROUND = 0.05  # a fork waits for the save

Arguments = Iterable[tuple[str, Profile]]


class _Process:
    """What the traces of a process share. The lock lets one save run at a time, and makes a fork wait for it."""

    lock = threading.RLock()
    saving_thread: int | None = None
    after_save: Callable[[], Any] | None = None
    savers: "list[Saver]" = []  # noqa: RUF012 (there are no instances)
    counters: "list[CallCounter]" = []  # noqa: RUF012


class TracePlan(Struct, frozen=True):
    """What to record, and where. It is all that a worker process needs to join in."""

    destination: Destination
    shapes: bool
    forms: bool
    label: str
    file: str

    @property
    def level(self) -> str:
        return self.destination.level


class CallCounter:
    """The counts of one trace, in memory. Any number of threads may add to it."""

    def __init__(self, plan: TracePlan) -> None:
        self.plan = plan
        self.notes: dict[str, None] = {}
        """What the trace did not see, in the order in which that was noticed."""
        self.form_finder = FormFinder() if plan.forms else None
        self.start_afresh()
        _Process.counters.append(self)

    def start_afresh(self) -> None:
        # Re-entrant, since a finaliser or a signal handler may call torch while the lock is held.
        self._lock = threading.RLock()
        self._batch = self._new_batch()
        self.saver = Saver(self.plan.destination, self._end_batch)
        self._is_saving = False

    def _new_batch(self) -> Batch:
        return Batch(self.plan.label, self.plan.file, {}, {}, set(), {})

    @property
    def is_open(self) -> bool:
        return self in _Process.counters

    def add(self, callee: Callee, within: str = "", arguments: Arguments = (), count: int = 1) -> None:
        with self._lock:
            batch, key = self._batch, (callee, within)
            batch.counts[key] = batch.counts.get(key, 0) + count
            if arguments and self.plan.shapes:
                for argument, profile in arguments:
                    merge_into(batch.profiles, (callee, argument), profile)
            if not self._is_saving:
                self._is_saving = True
                self.saver.start()

    def add_form(self, example: Example, count: int = 1) -> None:
        if self.form_finder is not None:
            with self._lock:
                forms = self._batch.forms
                forms[example] = forms.get(example, 0) + count

    def note(self, text: str) -> None:
        with self._lock:
            self.notes[text] = None
            self._batch.notes.add(text)

    def relabel(self, label: str, file: str) -> None:
        with self._lock:
            self.plan = replace(self.plan, label=label, file=file)
            self._end_batch()

    def close(self) -> None:
        """Save the rest. Threads that outlive the trace may go on counting, but nothing more is saved."""
        if self.is_open:
            _Process.counters.remove(self)
        try:
            is_saved = self.saver.close(SECONDS_TO_WAIT_AT_THE_END)
        except KeyboardInterrupt:
            self.saver.close(SECONDS_TO_WAIT_AT_THE_END)  # a first Ctrl-C was meant for the program
            raise
        if not is_saved:
            self.notes[unseen.not_saved_yet(self.plan.destination.path)] = None

    def _end_batch(self) -> None:
        with self._lock:
            batch, self._batch = self._batch, self._new_batch()
            if batch.counts or batch.notes or batch.forms:
                self.saver.unsaved.append(batch)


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
        # `_thread` keeps it out of `threading.enumerate()`, whose threads a program may join or count.
        with suppress(RuntimeError):  # Python is shutting down, and `save_everything` is next
            _thread.start_new_thread(self._keep_saving, ())

    def _keep_saving(self) -> None:
        if hasattr(signal, "pthread_sigmask"):  # leave all signals to the program's threads
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while self in _Process.savers:
            time.sleep(SECONDS_BETWEEN_SAVES)
            # The batch stays open while the database refuses earlier ones, so that memory does not grow meanwhile.
            if not self.unsaved and not self._is_closed:
                self._end_batch()
            if self.unsaved and self in _Process.savers:
                with suppress(OpmatrixError):  # if the error lasts, `close` or the exit reports it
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
                self._write(replace(self.destination, path=Path(spare)), seconds)
                _print_to_stderr(
                    f"warning: {path} stayed locked, so the last counts are in {spare}. Give --usage both files."
                )
        except (OpmatrixError, OSError) as error:
            _print_to_stderr(f"error: {error}")

    def _write_within(self, seconds: float) -> bool:
        """Try to save until the time is up. Each try is short, since Ctrl-C cannot interrupt SQLite's wait."""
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
    """Hold the lock for a save. A signal that asks to end the process meanwhile is obeyed once the save is done."""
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


def _print_to_stderr(message: str) -> None:
    with suppress(OSError, ValueError):  # after SIGHUP the terminal is gone
        print(message, file=sys.stderr, flush=True)


def _forget_the_parents_counts() -> None:
    _Process.lock = threading.RLock()
    _Process.savers = []
    for counter in _Process.counters:
        counter.start_afresh()
        if counter.plan.level == "kernels":  # the profiler does not survive a fork
            counter.plan = replace(counter.plan, destination=replace(counter.plan.destination, level="api"))
            counter.saver.destination = counter.plan.destination
            counter.note(unseen.KERNELS_OF_WORKERS)


atexit.register(save_everything)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _Process.lock.acquire(),
        after_in_parent=lambda: _Process.lock.release(),
        after_in_child=_forget_the_parents_counts,
    )
