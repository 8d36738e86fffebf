"""What one transform made of one sample."""

from dataclasses import dataclass, replace

from opmatrix.engine.judgement import FailedRun, Judgement
from opmatrix.model.causes import Cause, Reason
from opmatrix.model.messages import brief
from opmatrix.model.transforms import Step

RANDOMNESS = 'randomness="different"'
SAME_SHAPE = "every member's result has the same shape"
WRITTEN = "the tensors that it writes to are batched"
_MESSAGE_WIDTH = 300


@dataclass(frozen=True)
class SampleOutcome:
    cause: Cause
    """PASSED, NOT_DIFFERENTIABLE, UNTESTED for inconclusive, TIMEOUT, or the cause of the worst fault."""
    reason: Reason | None = None
    detail: str = ""
    faults: tuple[FailedRun, ...] = ()
    """Fallbacks are among them, though only the `fast_` columns object to those."""
    conditions: tuple[str, ...] = ()
    works_somehow: bool = False
    """Whether some way of applying the transform passed."""
    works_somehow_fast: bool = False
    drops_derivative: bool = False
    rules: frozenset[str] = frozenset()

    @property
    def failures(self) -> tuple[FailedRun, ...]:
        return tuple(fault for fault in self.faults if fault.cause is not Cause.FALLBACK)


def inconclusive(reason: Reason, detail: str = "") -> SampleOutcome:
    return SampleOutcome(Cause.UNTESTED, reason, detail)


def failed(fault: FailedRun) -> SampleOutcome:
    return SampleOutcome(fault.cause, faults=(fault,))


def faults_of(judgement: Judgement, steps: tuple[Step, ...], device: str, context: str = "") -> list[FailedRun]:
    return [in_context(run, steps, device, context) for run in (judgement.failure, judgement.fallback) if run]


def in_context(run: FailedRun, steps: tuple[Step, ...], device: str, context: str = "") -> FailedRun:
    """A failure as the probe keeps it. `context` starts its message, and says how the transform was applied."""
    cause = Cause.MISSING_KERNEL if run.reason is Cause.MISSING_KERNEL and device != "cpu" else run.cause
    message = run.message if run.error is None else brief(run.error, _MESSAGE_WIDTH)
    return replace(run, cause=cause, message=context + message, steps=steps)
