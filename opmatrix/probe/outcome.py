"""What one transform made of one sample."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from opmatrix.model.causes import Cause
from opmatrix.model.messages import brief, classify


class Status(Enum):
    PASSED = auto()
    FAILED = auto()
    INCONCLUSIVE = auto()
    NOT_DIFFERENTIABLE = auto()
    TIMED_OUT = auto()


@dataclass(frozen=True)
class Finding:
    cause: Cause
    message: str
    repro: Callable[[], str]
    """Writes the script, and runs it to see that it shows the failure. Only a cell's simplest finding needs one."""
    kernels: tuple[str, ...] = ()


@dataclass
class Outcome:
    status: Status
    note: str = ""
    findings: list[Finding] = field(default_factory=list)
    """Fallbacks are among them, though only the `fast_` columns object to those."""
    conditions: tuple[str, ...] = ()
    is_disputed: bool = False
    """Inconclusive after a gross miss, which passes on other samples do not outweigh."""
    works_somehow: bool = False
    """Whether some way of batching passed."""
    works_somehow_fast: bool = False


def inconclusive(note: str) -> Outcome:
    return Outcome(Status.INCONCLUSIVE, note)


def failed(finding: Finding) -> Outcome:
    return Outcome(Status.FAILED, findings=[finding])


def raised(error: Exception, repro: Callable[[], str], context: str = "") -> Finding:
    kernel = classify(str(error)).kernel
    return Finding(Cause.RAISES, context + brief(error), repro, (kernel,) if kernel else ())
