"""What one transform made of one sample."""

from collections.abc import Callable
from dataclasses import dataclass

from opmatrix.engine import scripts
from opmatrix.engine.judgement import Judgement, Mismatch, Status
from opmatrix.engine.problem import Problem
from opmatrix.model.causes import Cause, Reason
from opmatrix.model.messages import brief, classify
from opmatrix.model.transforms import Step

RANDOMNESS = 'randomness="different"'
SAME_SHAPE = "every member's result has the same shape"
WRITTEN = "the tensors that it writes to are batched"
_MESSAGE_WIDTH = 300


@dataclass(frozen=True)
class Fault:
    cause: Cause
    message: str
    script: Callable[[], str]
    """Writes the script, and runs it to see that it shows the fault. Only a cell's simplest fault needs one."""
    steps: tuple[Step, ...] = ()
    """The transform that it belongs to, which may lie inside the one that was asked for."""
    kernels: tuple[str, ...] = ()
    reason: Cause | None = None
    mismatch: Mismatch | None = None
    error: Exception | None = None


@dataclass(frozen=True)
class SampleOutcome:
    cause: Cause
    """PASSED, NOT_DIFFERENTIABLE, UNTESTED for inconclusive, TIMEOUT, or the cause of the worst fault."""
    reason: Reason | None = None
    detail: str = ""
    faults: tuple[Fault, ...] = ()
    """Fallbacks are among them, though only the `fast_` columns object to those."""
    conditions: tuple[str, ...] = ()
    works_somehow: bool = False
    """Whether some way of applying the transform passed."""
    works_somehow_fast: bool = False
    drops_derivative: bool = False
    rules: frozenset[str] = frozenset()

    @property
    def failures(self) -> tuple[Fault, ...]:
        return tuple(fault for fault in self.faults if fault.cause is not Cause.FALLBACK)


def inconclusive(reason: Reason, detail: str = "") -> SampleOutcome:
    return SampleOutcome(Cause.UNTESTED, reason, detail)


def failed(fault: Fault) -> SampleOutcome:
    return SampleOutcome(fault.cause, faults=(fault,))


def raised(
    error: Exception, script: Callable[[], str], steps: tuple[Step, ...], device: str, context: str = ""
) -> Fault:
    reason, kernel = classify(error)
    cause = Cause.MISSING_KERNEL if reason is Cause.MISSING_KERNEL and device != "cpu" else Cause.RAISES
    message = context + brief(error, _MESSAGE_WIDTH)
    return Fault(cause, message, script, steps, (kernel,) if kernel else (), reason, error=error)


def faults_of(
    judgement: Judgement, problem: Problem, steps: tuple[Step, ...], device: str, context: str
) -> list[Fault]:
    faults = []
    if judgement.status is Status.RAISED and judgement.error:
        faults.append(raised(judgement.error, judgement.script, steps, device, context))
    elif mismatch := judgement.mismatch:
        message = f"{context}{mismatch.describe()}."
        faults.append(Fault(Cause.WRONG_RESULT, message, judgement.script, steps, mismatch=mismatch))
    if kernels := judgement.fallbacks:
        message = f"{context}no batching rule for {', '.join(kernels)}, so vmap loops."
        faults.append(
            Fault(Cause.FALLBACK, message, lambda: scripts.showing_fallback(problem), steps, kernels, Cause.FALLBACK)
        )
    return faults
