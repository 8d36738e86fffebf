"""What the judge makes of one run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from opmatrix.engine.compare import Comparison
from opmatrix.engine.problem import Problem
from opmatrix.model.causes import Reason, Reference


class Status(Enum):
    PASSED = auto()
    WRONG = auto()
    RAISED = auto()
    INCONCLUSIVE = auto()


@dataclass(frozen=True)
class Mismatch:
    problem: Problem
    """Its outermost step is the one at fault. It may be an inner part of what was judged, or in double precision."""
    reference: Reference
    comparison: Comparison
    subject: str = "result"
    """What differs: the `result`, the function's `value` that a derivative returns too, or the `derivative`."""
    projected: bool = False
    """Whether the numbers are those of a gradient times a random direction."""

    def describe(self) -> str:
        along = " along a random direction" if self.projected else ""
        verb = "has" if self.comparison.of_types else "is"
        return f"the {self.subject}{along} {verb} {self.comparison.detail} (by {self.reference})"


@dataclass(frozen=True)
class Judgement:
    status: Status
    reason: Reason | None = None
    """Why it is inconclusive, or what a reader should know about a pass."""
    detail: str = ""
    """Goes with the reason: an error's text, or the call that overrides the gradient."""
    references: tuple[Reference, ...] = ()
    """Those that the values agreed with."""
    mismatch: Mismatch | None = None
    error: Exception | None = None
    fallbacks: tuple[str, ...] = ()
    script: Callable[[], str] = field(default=str, repr=False)
    """For a wrong result or an error of a problem that has a source: a script that was run, and showed it."""


def passed(*references: Reference, reason: Reason | None = None, detail: str = "") -> Judgement:
    return Judgement(Status.PASSED, reason, detail, references)


def inconclusive(reason: Reason, detail: str = "", references: tuple[Reference, ...] = ()) -> Judgement:
    return Judgement(Status.INCONCLUSIVE, reason, detail, references)
