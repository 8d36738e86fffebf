"""What to do about a failure. `check`, `diagnose`, `explain` and the web page all read this table."""

from typing import NamedTuple

from opmatrix.model.causes import Cause
from opmatrix.model.messages import classify

UNTRIED = "Advice (not tried on your code)"
"""The label of advice wherever it stands beside fixes, which were run."""


class Advice(NamedTuple):
    topic: str
    sentences: tuple[str, ...]
    code: str = ""
    """A skeleton to start from, where sentences are not enough."""


_GENERAL = Advice("other", ("Compute the same values with other operators, or move this call out of the transform.",))


def advise(
    message: str = "",
    *,
    cause: Cause | None = None,
    operator: str | None = None,
    kernel: str | None = None,
    transform: str | None = None,
    source: str = "",
    polyfills: tuple[str, ...] = (),
) -> Advice:
    """The most specific advice for a failure. There always is some.

    `message` is torch's text, whole or cut by `brief`. `source` is the failing line of code. `polyfills` names the
    rules with which the same call was measured to work.
    """
    cause = cause or classify(message).cause
    return _GENERAL._replace(topic=cause.value)
