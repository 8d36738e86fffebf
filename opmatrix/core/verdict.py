"""What a cell says."""

from enum import Enum

from msgspec import Struct


class _Word(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class Support(_Word):
    YES = "yes"
    NO = "no"
    UNKNOWN = "unknown"

    def __bool__(self) -> bool:
        """Only Yes is true, so that `if operator.supports(...)` cannot take a No for a Yes."""
        return self is Support.YES

    @property
    def label(self) -> str:
        return self.value.capitalize()


class Source(_Word):
    EXEMPTION = "exemption"
    DECLARED = "declared"
    MEASURED = "measured"
    NONE = "none"


class Cause(_Word):
    EXEMPT = "exempt"
    FACTORY = "factory"
    WRONG_RESULT = "wrong_result"
    CRASH = "crash"
    RAISES = "raises"
    FALLBACK = "fallback"
    NOT_DIFFERENTIABLE = "not_differentiable"
    PASSED = "passed"
    XFAIL = "xfail"
    SKIP = "skip"
    NO_FORWARD_AD = "no_forward_ad"
    TESTED = "tested"
    NO_OPINFO = "no_opinfo"
    UNTESTED = "untested"
    UNRESOLVED = "unresolved"
    TIMEOUT = "timeout"


FAILURES_WORST_FIRST = (Cause.WRONG_RESULT, Cause.CRASH, Cause.RAISES, Cause.FALLBACK)


class Verdict(Struct, frozen=True):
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

    @property
    def exempt(self) -> bool:
        return self.source is Source.EXEMPTION and self.support is Support.YES


def unknown(cause: Cause, detail: str) -> Verdict:
    return Verdict(Support.UNKNOWN, Source.NONE, cause, detail)
