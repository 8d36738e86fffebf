"""What the parent and a worker tell each other: messages through pipes, and the worker's position in a shared file."""

import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from opmatrix.model.causes import Reason, describe_reason
from opmatrix.model.patterns import code_patterns
from opmatrix.model.records import LAST_RESORT, Measurement, ProbeSettings

RULES_REACHED = "rules reached"
"""Ask for this in place of a column to learn only which polyfill rules a row reaches. It is far quicker."""
POLYFILL_RULES = ("default", f"-{LAST_RESORT}")
"""The last resort runs any call in a loop, so with it a cell would say nothing about its operator."""


def polyfill_rules(row: str) -> tuple[str, ...]:
    """The arguments of `polyfill` for a row. A code pattern gets none, and its cell says if it needed the loop."""
    return () if row in code_patterns() else POLYFILL_RULES


class Start(Struct):
    settings: ProbeSettings
    position_file: bytes


class Task(Struct):
    row: str
    transforms: list[str]
    edges: bool = False
    keeps_shapes: bool = False
    """Set once an edge input has crashed a worker. The kernel may not check shapes, so they are no longer changed."""
    crashed_steps: dict[str, str] = {}
    """The positions at which earlier workers died or hung, and how."""

    def unmeasured(self, reason: Reason, detail: str = "") -> dict[str, Measurement]:
        return dict.fromkeys(self.transforms, unmeasured(reason, detail))


class Reply(Struct):
    cells: dict[str, Measurement] = {}
    error: str = ""


def unmeasured(reason: Reason, detail: str = "") -> Measurement:
    return Measurement(note=f"{describe_reason(reason, detail)}.", reason=reason)


T = TypeVar("T")
POSITION_BYTES = 512
HANG = "hang"
EDGE = ", edge "
"""Part of every position at an edge input."""
_IN_TRANSFORM = " in a transform"


class WorkerDied(BaseException):
    """An earlier worker died or hung at this very step. It must not be caught as one of torch's errors."""

    def __init__(self, ending: str, script: Callable[[], str] | None) -> None:
        self.ending = ending
        """HANG, or how the process ended."""
        self.script = script
        """Writes a script of the transform that was running. It is None if none was."""


def read_position(path: Path) -> str:
    return path.read_bytes().rstrip(b"\0").decode(errors="replace")


class Watch:
    """Writes the worker's position before each step, and raises WorkerDied at one that killed an earlier worker."""

    def __init__(self, path: Path, before_step: Callable[[], None]) -> None:
        with path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), POSITION_BYTES)
        self._before_step = before_step
        self._stage = ""
        self._step = 0
        self.crashed_steps: Mapping[str, str] = {}

    def begin(self, stage: str) -> None:
        self._stage, self._step = stage, 0
        self._reach("", None)

    def transformed(self, call: Callable[[], T], script: Callable[[], str]) -> T:
        """Run a transform. A crash here is the transform's failure, which a crash in a reference is not."""
        self._reach(_IN_TRANSFORM, script)
        result = call()
        self._reach("", None)
        return result

    def _reach(self, suffix: str, script: Callable[[], str] | None) -> None:
        self._before_step()
        self._step += 1
        position = f"{self._stage}, step {self._step}{suffix}"[-POSITION_BYTES // 4 :]
        if position in self.crashed_steps:
            raise WorkerDied(self.crashed_steps[position], script)
        self._memory[:] = position.encode().ljust(POSITION_BYTES, b"\0")
