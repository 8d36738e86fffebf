"""The counts of one trace, held in memory and added to its database every few seconds."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from opmatrix.system.errors import OpmatrixError, warn
from opmatrix.tracer import database, unseen
from opmatrix.tracer.database import Batch, Site
from opmatrix.tracer.profiles import Profile, merge_into

SECONDS_BETWEEN_SAVES = 2.0

Arguments = Iterable[tuple[str, Profile]]


class Plan(NamedTuple):
    """What to record, and where. It is all that a worker process needs to join in."""

    path: Path
    torch: str
    level: str
    shapes: bool
    label: str
    file: str


class Recording:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.notes: dict[str, None] = {}
        """All that it has said it did not see."""
        self.before_exit: Callable[[], Any] = lambda: None
        self._start_afresh()
        _open.append(self)

    def _start_afresh(self) -> None:
        # Re-entrant, since a finaliser or a signal handler may call torch while the lock is held.
        self._lock = threading.RLock()
        self._unsaved: list[Batch] = []
        self._batch = self._new_batch()
        self._next_save = time.monotonic() + SECONDS_BETWEEN_SAVES

    def _new_batch(self) -> Batch:
        return Batch(self.plan.label, self.plan.file, {}, {}, set())

    @property
    def is_open(self) -> bool:
        return self in _open

    def add(self, site: Site, within: str = "", arguments: Arguments = (), count: int = 1) -> None:
        with self._lock:
            batch, key = self._batch, (site, within)
            batch.counts[key] = batch.counts.get(key, 0) + count
            if arguments and self.plan.shapes:
                for argument, profile in arguments:
                    merge_into(batch.profiles, (site, argument), profile)
        if time.monotonic() > self._next_save:
            self._save_if_possible()

    def note(self, text: str) -> None:
        with self._lock:
            self.notes[text] = None
            self._batch.notes.add(text)

    def relabel(self, label: str, file: str) -> None:
        with self._lock:
            self.plan = self.plan._replace(label=label, file=file)
            self._end_batch()

    def close(self) -> None:
        """Save the rest. Threads that outlive the trace may go on counting, but nothing more is saved."""
        try:
            self._save()
        except KeyboardInterrupt:
            self._save()  # a first Ctrl-C was meant for the program
            raise
        finally:
            if self.is_open:
                _open.remove(self)
            self._next_save = float("inf")

    def _end_batch(self) -> None:
        with self._lock:
            batch, self._batch = self._batch, self._new_batch()
            if batch.counts or batch.notes:
                self._unsaved.append(batch)

    def _save_if_possible(self) -> None:
        self._next_save = time.monotonic() + SECONDS_BETWEEN_SAVES
        try:
            self._save()
        except OpmatrixError:
            # The program is not to blame. The counts stay here, and `close` reports it if it goes on failing.
            self._next_save = time.monotonic() + 30 * SECONDS_BETWEEN_SAVES

    def _save(self) -> None:
        with _Saving.lock:
            if _Saving.thread is not None:
                return
            _Saving.thread = threading.get_ident()
            try:
                self._end_batch()
                if batches := self._unsaved[:]:
                    database.append(self.plan.path, self.plan.torch, self.plan.level, batches)
                    del self._unsaved[: len(batches)]
            finally:
                _Saving.thread = None
                then, _Saving.then = _Saving.then, None
                if then:
                    save_everything(then)


_open: list[Recording] = []


class _Saving:
    """One save runs at a time in a process, and neither a fork nor a signal cuts it short."""

    lock = threading.RLock()
    thread: int | None = None
    then: Callable[[], Any] | None = None


def save_everything(then: Callable[[], Any]) -> None:
    """Save every open recording of a process that `then` may end."""
    if _Saving.thread == threading.get_ident():
        _Saving.then = then
        return
    try:
        for recording in _open[:]:
            recording.before_exit()
            try:
                recording._save()
            except OpmatrixError as error:
                warn(str(error))
    finally:
        then()


def _forget_the_parents_counts() -> None:
    _Saving.lock = threading.RLock()
    for recording in _open:
        recording._start_afresh()
        recording.before_exit = lambda: None
        if recording.plan.level == "kernels":
            recording.plan = recording.plan._replace(level="api")
            recording.note(unseen.KERNELS_OF_WORKERS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _Saving.lock.acquire(),
        after_in_parent=lambda: _Saving.lock.release(),
        after_in_child=_forget_the_parents_counts,
    )
