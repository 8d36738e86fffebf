"""What to do about a failure. `check`, `diagnose`, `explain` and the web page all read this table."""

import re
from functools import cache
from typing import Literal, NamedTuple

import msgspec

from opmatrix.model.causes import Cause
from opmatrix.model.messages import classify, message_of
from opmatrix.model.records import Failure
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import Step, transform_named
from opmatrix.model.verdict import Support
from opmatrix.system.files import parse_toml
from opmatrix.system.package import DATA

UNTRIED = "Advice (not tried on your code)"
"""The label of advice wherever it stands beside fixes, which were run."""
GENERAL = "other"
"""The topic of a failure that the table does not know."""


class Advice(NamedTuple):
    topic: str
    sentences: tuple[str, ...]
    code: str = ""
    """A skeleton to start from, where sentences are not enough."""
    meaning: str = ""
    """What went wrong, in a sentence."""


class _Condition(msgspec.Struct, forbid_unknown_fields=True):
    """The top of data/advice.toml says what each field matches."""

    cause: tuple[Cause, ...] = ()
    message: str = ""
    call: str = ""
    operator: str = ""
    trigger: tuple[str, ...] = ()
    under: Literal["", "batched", "forward", "export"] = ""


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    when: tuple[_Condition, ...]
    advice: tuple[str, ...]
    meaning: str = ""
    code: str = ""


@cache
def advice_table() -> dict[str, _Entry]:
    """By topic, the most specific first."""
    path = DATA / "advice.toml"
    return msgspec.convert(parse_toml(path.read_text(encoding="utf-8"), path), dict[str, _Entry])


def advise(
    message: BaseException | str = "",
    *,
    cause: Cause | None = None,
    operator: str | None = None,
    kernel: str | None = None,
    transform: str | None = None,
    source: str = "",
    polyfills: tuple[str, ...] = (),
    trigger: str = "",
) -> Advice:
    """The most specific advice for a failure. There always is some.

    `message` is torch's error, or its text, whole or cut by `brief`. `source` is the failing code. `polyfills` names
    the rules with which the same call was measured to work. `trigger` is a key of `TRIGGERS`.
    """
    # The words of a wrong result, a crash or a fallback may be opmatrix's own, so only the cause counts there.
    text = "" if cause in (Cause.WRONG_RESULT, Cause.CRASH, Cause.FALLBACK) else message_of(message)
    read = classify(text)
    cause = read.cause if cause in (None, Cause.RAISES, Cause.OTHER) else cause
    call = " ".join(filter(None, [operator, kernel or read.kernel, source]))
    kinds = {"", *_kinds(transform)} if transform else {""}

    def holds(condition: _Condition) -> bool:
        return bool(
            condition.under in kinds
            and (not condition.cause or cause in condition.cause)
            and (not condition.trigger or trigger in condition.trigger)
            and re.search(condition.message, text)
            and re.search(condition.call, call)
            and re.search(condition.operator, operator or "")
        )

    topic, entry = next(pair for pair in advice_table().items() if any(map(holds, pair[1].when)))
    first = (describe_polyfills(polyfills),) if polyfills else ()
    return Advice(topic, (*first, *entry.advice), entry.code.strip("\n"), entry.meaning)


def advise_on(failure: Failure, operator: str, transform: str, polyfills: tuple[str, ...] = ()) -> Advice:
    """For a cell's measured failure, or one of its known issues."""
    return advise(
        failure.message,
        cause=failure.reason or failure.cause if failure.cause is Cause.RAISES else failure.cause,
        operator=operator,
        kernel=failure.kernel,
        transform=failure.origin or transform,
        polyfills=polyfills,
        trigger=failure.trigger,
    )


def advise_on_cell(cell: Cell, operator: str, transform: str) -> Advice | None:
    """For a No, and for a Yes that drops a derivative."""
    verdict, measurement = cell.verdict, cell.measurement
    if measurement and measurement.failure and not verdict.support:
        return advise_on(measurement.failure, operator, transform, cell.polyfills)
    if measurement and measurement.drops_derivative:
        return advise(cause=Cause.NOT_DIFFERENTIABLE)
    if verdict.support is Support.NO and verdict.cause is Cause.NO_FORWARD_AD:
        return advise(cause=verdict.cause, operator=operator, transform=transform)
    return None


def describe_polyfills(rules: tuple[str, ...]) -> str:
    named = f"rule{'s' * (len(rules) > 1)}: {', '.join(rules)}"
    return f"It works with `opmatrix.polyfill()`, as measured ({named})."


def _kinds(name: str) -> list[str]:
    transform = transform_named(name)
    kinds = {"batched": transform.batched, "forward": transform.forward, "export": Step.EXPORT in transform.steps}
    return [kind for kind, holds in kinds.items() if holds]
