"""What a cell says."""

from msgspec import Struct

from opmatrix.model.causes import Cause, Scope, Severity, Word


class Support(Word):
    """Whether an operator works under a transform."""

    YES = "yes"
    NO = "no"
    UNKNOWN = "unknown"

    def __bool__(self) -> bool:
        """Only Yes is true, so that `if operator.supports(...)` cannot take a No for a Yes."""
        return self is Support.YES

    @property
    def label(self) -> str:
        return self.value.capitalize()


class Source(Word):
    """The kind of evidence that decided a cell."""

    EXEMPTION = "exemption"
    DECLARED = "declared"
    MEASURED = "measured"
    NONE = "none"


class KnownIssue(Struct, frozen=True):
    """A failure at an edge input, or a corner that is worse than the cell's failure. It does not decide the support."""

    cause: Cause
    trigger: str
    """Such as `an exact zero in the input`."""
    detail: str
    root: str = ""
    """With `cause`, the identity of its fault. The fields below mean what they do in a `Verdict`."""
    scope: Scope | None = None
    when: str = ""
    severity: Severity | None = None
    autograd: bool = False
    fixed_in: str = ""


class Verdict(Struct, frozen=True):
    """What one cell says, and why.

    >>> verdict = Operator("histc", snapshot="2.13.0").verdict("fast_vmap")
    >>> print(verdict.support, verdict.cause, verdict.kernels)
    no fallback ('aten::histc',)
    """

    support: Support
    source: Source
    cause: Cause
    detail: str
    partial: bool = False
    """A No that holds for only some samples, variants or arguments."""
    kernels: tuple[str, ...] = ()
    """The ATen kernels that fell back, or that lack a rule or a formula."""
    conditions: tuple[str, ...] = ()
    """What the caller must do for the verdict to hold, such as `randomness="different"`."""
    by_design: bool = False
    """A No that cannot or will not be supported."""
    issues: tuple[KnownIssue, ...] = ()
    """The failures at edge inputs, wrong results first."""
    drops_derivative: bool = False
    """Autograd takes the result for a constant, although its derivative is not zero."""
    root: str = ""
    """With `cause`, the identity of the fault behind a measured No."""
    scope: Scope | None = None
    """Whether a No holds for every call, for a usual one, or only in a corner. None if that was not measured."""
    when: str = ""
    """The condition under which the call fails, unless it always does."""
    severity: Severity | None = None
    """What is wrong with the result, if the failure gives no error."""
    autograd: bool = False
    """Whether ordinary autograd fails in the same way."""
    fixed_in: str = ""
    """The first shipped torch release on which the failure's script passes."""
    in_a_loop: bool = False
    """A Yes that is owed to the polyfill's last resort, and so is slow. Only a code pattern can have it."""

    @property
    def exempt(self) -> bool:
        return self.source is Source.EXEMPTION and self.support is Support.YES


def unknown(cause: Cause, detail: str) -> Verdict:
    return Verdict(Support.UNKNOWN, Source.NONE, cause, detail)


def verdict_notes(verdict: Verdict) -> list[str]:
    """The words that qualify a verdict, which its label shows in brackets."""
    trivial = verdict.cause is Cause.NOT_DIFFERENTIABLE
    notes = {
        str(verdict.cause): not verdict.support and verdict.source is not Source.EXEMPTION,
        "exempt": verdict.source is Source.EXEMPTION,
        "nothing to differentiate": trivial and not verdict.drops_derivative,
        "derivative silently 0": verdict.drops_derivative,
        "in a loop": verdict.in_a_loop,
        "corner": verdict.scope is Scope.CORNER,
        "partial": verdict.partial and verdict.scope is None,
        "by design": verdict.by_design,
        "conditional": verdict.support and verdict.conditions,
        "known issue": verdict.support and verdict.issues,
    }
    return [note for note, holds in notes.items() if holds]


def describe_verdict(verdict: Verdict) -> str:
    """Such as `Yes`, `Yes (exempt)` or `No (fallback, corner)`."""
    listed = ", ".join(verdict_notes(verdict))
    return f"{verdict.support.label} ({listed})" if listed else verdict.support.label
