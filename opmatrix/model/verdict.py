"""What a cell says."""

from msgspec import Struct

from opmatrix.model.causes import Cause, Word


class Support(Word):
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
    EXEMPTION = "exemption"
    DECLARED = "declared"
    MEASURED = "measured"
    NONE = "none"


class KnownIssue(Struct, frozen=True):
    """A failure at an edge input. It does not decide the support."""

    cause: Cause
    trigger: str
    """Such as `an exact zero in the input`."""
    detail: str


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
    by_design: bool = False
    """A No that cannot or will not be supported."""
    issues: tuple[KnownIssue, ...] = ()
    """Wrong results first."""
    drops_derivative: bool = False
    """There is nothing for autograd to differentiate, although the true derivative is not zero."""

    @property
    def exempt(self) -> bool:
        return self.source is Source.EXEMPTION and self.support is Support.YES


def unknown(cause: Cause, detail: str) -> Verdict:
    return Verdict(Support.UNKNOWN, Source.NONE, cause, detail)
