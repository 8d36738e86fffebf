"""The counts of one trace, held in memory until they are saved."""

import os
import threading
from collections.abc import Iterable
from typing import NamedTuple

from opmatrix.tracer import unseen
from opmatrix.tracer.database import Batch, Callee, Destination, Example
from opmatrix.tracer.forms import FormBook
from opmatrix.tracer.profiles import Profile, merge_into
from opmatrix.tracer.saving import Saver

SECONDS_TO_WAIT_AT_THE_END = 2.0

Arguments = Iterable[tuple[str, Profile]]


class TracePlan(NamedTuple):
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
    def __init__(self, plan: TracePlan) -> None:
        self.plan = plan
        self.notes: dict[str, None] = {}
        """All that it has said it did not see."""
        self.book = FormBook() if plan.forms else None
        self._start_afresh()
        _open.append(self)

    def _start_afresh(self) -> None:
        # Re-entrant, since a finaliser or a signal handler may call torch while the lock is held.
        self._lock = threading.RLock()
        self._batch = self._new_batch()
        self.saver = Saver(self.plan.destination, self._end_batch)
        self._is_saving = False

    def _new_batch(self) -> Batch:
        return Batch(self.plan.label, self.plan.file, {}, {}, set(), {})

    @property
    def is_open(self) -> bool:
        return self in _open

    def add(self, callee: Callee, within: str = "", arguments: Arguments = (), count: int = 1) -> None:
        with self._lock:
            batch, key = self._batch, (callee, within)
            batch.counts[key] = batch.counts.get(key, 0) + count
            if arguments and self.plan.shapes:
                for argument, profile in arguments:
                    merge_into(batch.profiles, (callee, argument), profile)
            if not self._is_saving:
                self._start_saving()

    def add_form(self, example: Example, count: int = 1) -> None:
        if self.book is not None:
            with self._lock:
                forms = self._batch.forms
                forms[example] = forms.get(example, 0) + count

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
        if self.is_open:
            _open.remove(self)
        try:
            is_saved = self.saver.close(SECONDS_TO_WAIT_AT_THE_END)
        except KeyboardInterrupt:
            self.saver.close(SECONDS_TO_WAIT_AT_THE_END)  # a first Ctrl-C was meant for the program
            raise
        if not is_saved:
            self.notes[unseen.not_saved_yet(self.plan.destination.path)] = None

    def _start_saving(self) -> None:
        self._is_saving = True
        self.saver.start()

    def _end_batch(self) -> None:
        with self._lock:
            batch, self._batch = self._batch, self._new_batch()
            if batch.counts or batch.notes or batch.forms:
                self.saver.unsaved.append(batch)


_open: list[CallCounter] = []


def _forget_the_parents_counts() -> None:
    for counter in _open:
        was_profiled = counter.plan.level == "kernels"
        if was_profiled:
            counter.plan = counter.plan._replace(destination=counter.plan.destination._replace(level="api"))
        counter._start_afresh()
        if was_profiled:
            counter.note(unseen.KERNELS_OF_WORKERS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_counts)
