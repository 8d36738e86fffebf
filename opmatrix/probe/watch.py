"""Where a worker is, kept in a shared file so that the parent can tell after a crash or a hang."""

import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
SIZE = 512
HANG = "hang"
EDGE = ", edge "
_IN_TRANSFORM = " in a transform"


class WorkerDied(BaseException):
    """An earlier worker died or hung at this very step. It passes through the handlers for torch's errors."""

    def __init__(self, ending: str, script: Callable[[], str] | None) -> None:
        self.ending = ending
        """HANG, or how the process ended."""
        self.script = script
        """None when no transform was running."""


def read_position(path: Path) -> str:
    return path.read_bytes().rstrip(b"\0").decode(errors="replace")


class Watch:
    """Positions repeat from run to run, so the next worker can step round the fatal one."""

    def __init__(self, path: Path, before_step: Callable[[], None]) -> None:
        with path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), SIZE)
        self._before_step = before_step
        self._stage = ""
        self._step = 0
        self.crashed_steps: Mapping[str, str] = {}

    def begin(self, stage: str) -> None:
        self._stage, self._step = stage, 0
        self._reach("", None)

    def transformed(self, call: Callable[[], T], script: Callable[[], str]) -> T:
        """Run the transform under judgement: a crash here, unlike one in a reference, is its fault."""
        self._reach(_IN_TRANSFORM, script)
        result = call()
        self._reach("", None)
        return result

    def _reach(self, suffix: str, script: Callable[[], str] | None) -> None:
        self._before_step()
        self._step += 1
        position = f"{self._stage}, step {self._step}{suffix}"[-SIZE // 4 :]
        if position in self.crashed_steps:
            raise WorkerDied(self.crashed_steps[position], script)
        self._memory[:] = position.encode().ljust(SIZE, b"\0")
