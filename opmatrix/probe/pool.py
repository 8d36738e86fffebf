"""The pool of worker processes, which survives kernels that crash or hang.

`multiprocessing` will not do: its pools either fork, which hangs once torch has run threads, or run the user's main
script again, and neither can tell which call was running when a worker died.

Each worker measures one row at a time. Before every step it writes its position, such as the sample and transform, to
a small shared file. A position that stays the same for `timeout` seconds is a hang, and the worker is killed. When a
worker dies, its row goes to a new worker, with a list of the positions that were fatal. Everything is seeded, so that
worker reaches the same positions. At a fatal one it raises `WorkerDied` instead of making the call, and records a
crash or a time-out. So a crash costs one cell, and the rest of the row is still measured.
"""

import contextlib
import signal
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from queue import Empty, SimpleQueue

import msgspec

from opmatrix.model.causes import Reason
from opmatrix.model.records import Measurement, ProbeSettings
from opmatrix.probe.protocol import EDGE, HANG, POSITION_BYTES, Reply, Start, Task, read_position
from opmatrix.system.children import last_stderr_line, on_termination, start_child
from opmatrix.system.errors import OpmatrixError

_POLL_SECONDS = 0.25
_STARTUP_SECONDS = 600
_MOST_DEATHS_OF_A_ROW = 40


class _Worker:
    def __init__(self, settings: ProbeSettings, folder: Path, events: "SimpleQueue[tuple[_Worker, bytes]]") -> None:
        self.log = tempfile.NamedTemporaryFile(dir=folder, delete=False)  # noqa: SIM115 (closed in `stop`)
        self._position_file = Path(self.log.name + ".position")
        self._position_file.write_bytes(bytes(POSITION_BYTES))
        self._process = start_child("opmatrix.probe.worker", self.log)
        self._last_move = ("", time.monotonic())
        self.task: Task | None = None
        self.is_ready = False
        self.has_hung = False
        threading.Thread(target=self._listen, args=(events,), daemon=True).start()
        self.send(Start(settings, bytes(self._position_file)))

    def _listen(self, events: "SimpleQueue[tuple[_Worker, bytes]]") -> None:
        """In a thread: pass each reply on as an event, and then an empty line when the process has ended."""
        assert self._process.stdout
        with self._process.stdout as replies:
            for line in replies:
                if line.endswith(b"\n"):
                    events.put((self, line))
        events.put((self, b""))

    def send(self, message: Start | Task) -> None:
        assert self._process.stdin
        self._last_move = (self.position, time.monotonic())
        with contextlib.suppress(OSError):  # the worker has died, which `_listen` will report
            self._process.stdin.write(msgspec.json.encode(message) + b"\n")
            self._process.stdin.flush()

    @property
    def position(self) -> str:
        return read_position(self._position_file)

    def kill_if_hung(self, timeout: float) -> None:
        if (position := self.position) != self._last_move[0]:
            self._last_move = (position, time.monotonic())
        elif time.monotonic() - self._last_move[1] > (timeout if self.is_ready else _STARTUP_SECONDS):
            self.has_hung = True
            self._process.kill()

    def ending(self) -> str:
        """How the process ended, such as `SIGSEGV`."""
        status = self._process.wait()
        with contextlib.suppress(ValueError):
            return signal.Signals(-status).name
        return f"exit status {status}"

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for file in (self._process.stdin, self.log):
            with contextlib.suppress(OSError):
                assert file
                file.close()


class Pool:
    def __init__(self, settings: ProbeSettings, jobs: int, timeout: float) -> None:
        self._settings = settings
        self._jobs = jobs
        self._timeout = timeout
        self._events: SimpleQueue[tuple[_Worker, bytes]] = SimpleQueue()
        self._workers: list[_Worker] = []
        self._waiting: deque[Task] = deque()
        self._first_crashes: set[str] = set()

    def run(self, tasks: Sequence[Task]) -> Generator[tuple[str, dict[str, Measurement]], None, None]:
        """Yield each row with its cells, as it is finished. Closing the iterator ends the workers."""
        self._waiting.extend(tasks)
        with (
            # Exit by an exception, so that the workers are killed. One that hangs in C++ cannot end by itself.
            on_termination(lambda number, frame: sys.exit(128 + number)),
            tempfile.TemporaryDirectory(prefix="opmatrix-", ignore_cleanup_errors=True) as folder,
        ):
            try:
                while self._waiting or any(worker.task for worker in self._workers):
                    self._start_workers(Path(folder))
                    yield from self._handle_next_event()
            finally:
                for worker in self._workers:
                    worker.stop()

    def _start_workers(self, folder: Path) -> None:
        """Give each idle worker a row, and start as many new workers as the waiting rows can use."""
        for worker in self._workers:
            if worker.is_ready and not worker.task and self._waiting:
                worker.task = self._waiting.popleft()
                worker.send(worker.task)
        starting = sum(not worker.is_ready for worker in self._workers)
        for _ in range(min(self._jobs - len(self._workers), len(self._waiting) - starting)):
            self._workers.append(_Worker(self._settings, folder, self._events))

    def _handle_next_event(self) -> Iterator[tuple[str, dict[str, Measurement]]]:
        for worker in self._workers:
            if worker.task or not worker.is_ready:
                worker.kill_if_hung(self._timeout)
        try:
            worker, line = self._events.get(timeout=_POLL_SECONDS)
        except Empty:
            return
        if worker not in self._workers:
            return
        if not line:
            yield from self._handle_death(worker)
            return
        reply = msgspec.json.decode(line, type=Reply)
        if reply.error:
            raise OpmatrixError(reply.error)
        if worker.task:
            yield worker.task.row, reply.cells
        worker.task, worker.is_ready = None, True
        if worker.has_hung:  # it answered just as it was killed
            self._remove(worker)

    def _remove(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        worker.stop()

    def _handle_death(self, worker: _Worker) -> Iterator[tuple[str, dict[str, Measurement]]]:
        """Queue the worker's row again, or give it up if another try would end the same way."""
        ending, last_line, position, task = worker.ending(), last_stderr_line(worker.log), worker.position, worker.task
        self._remove(worker)
        if not worker.is_ready:
            raise OpmatrixError(f"a worker ended ({ending}) while loading torch: {last_line} Check that torch imports.")
        if task is None:
            return
        if ending == "SIGKILL" and not worker.has_hung:  # how the system ends a process when memory runs out
            yield task.row, task.unmeasured(Reason.OUT_OF_MEMORY, "its worker was killed")
            return
        if position in task.crashed_steps or len(task.crashed_steps) >= _MOST_DEATHS_OF_A_ROW:
            yield task.row, task.unmeasured(Reason.REFERENCE_CRASHED, f"{ending}, repeatedly")
            return
        # A crash counts once a fresh worker repeats it: an earlier operator may have corrupted this one's memory.
        if worker.has_hung or position in self._first_crashes:
            task.crashed_steps[position] = HANG if worker.has_hung else ending
        self._first_crashes.add(position)
        task.keeps_shapes = task.keeps_shapes or EDGE in position
        self._waiting.appendleft(task)
