"""What to do about a failure. `check`, `diagnose`, `explain` and the web page all read this table."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Literal, NamedTuple

import msgspec

from opmatrix.model.causes import Cause
from opmatrix.model.faults import Fault
from opmatrix.model.matrix import Row
from opmatrix.model.messages import classify, message_of
from opmatrix.model.patterns import code_patterns
from opmatrix.model.records import LAST_RESORT, Failure, Measurement
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import FORWARD_STEPS, REVERSE_STEPS, Step, Transform, transform_named
from opmatrix.model.verdict import Support
from opmatrix.system.files import parse_toml
from opmatrix.system.package import DATA

UNTRIED = "Advice (not tried on your code)"
"""The label of advice wherever it stands beside fixes, which were run."""
GENERAL = "other"
"""The topic of a failure that the table does not know."""
_IN_A_LIBRARY = (
    "The line is in an installed library. You can call that part outside the transform, or report this to the "
    "library's authors."
)
_ROUTES: dict[int, dict[str, tuple[str, ...]]] = {
    1: {"jacrev": ("vjp", "vmapvjp"), "jacfwd": ("jvp", "vmapjvp")},
    2: {"jacfwd(grad)": ("jvpvjp", "vmapjvp"), "jacrev(grad)": ("vjpvjp", "vmapvjp")},
}
"""By the order of a derivative, other ways to take it, each with the columns that measure it."""
_OF_COMPLEX = ("complex", "conjugated", "conjugate_view")
"""`jacrev` and `jacfwd` refuse complex tensors, so they are no way round a fault at these edges."""
_OF_DTYPES = ("mixed_precision", "real_and_complex", "autocast")


class Advice(NamedTuple):
    topic: str
    sentences: tuple[str, ...]
    code: str = ""
    """A skeleton to start from, where sentences are not enough."""
    meaning: str = ""
    """What went wrong, in a sentence."""

    @property
    def particulars(self) -> tuple[str, ...]:
        """The sentences without those that hold for any error or any wrong result, which a list would repeat."""
        entry = advice_table()[self.topic]
        general = (*entry.advice, *entry.edit) if self.topic in (GENERAL, "wrong_result") else ()
        return tuple(sentence for sentence in self.sentences if sentence not in general)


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
    advice: tuple[str, ...] = ()
    edit: tuple[str, ...] = ()
    polyfill: bool = False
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
    transform: Transform | str | None = None,
    source: str = "",
    polyfills: tuple[str, ...] = (),
    trigger: str = "",
    routes: tuple[str, ...] = (),
    in_library: bool = False,
) -> Advice:
    """The most specific advice for a failure. There always is some.

    `message` is torch's error, or its text, whole or cut by `brief`. `source` is the failing code. `polyfills` names
    the rules with which the same call was measured to work. `trigger` is a key of `TRIGGERS`. `routes` are the
    other transforms that were measured to give the right derivative. With `in_library`, no edit of the line is advised.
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
    sentences = [*([describe_polyfills(polyfills)] if polyfills else []), *entry.advice]
    if routes:
        spelled = " or ".join(f"`{route.rstrip(')')}(f){')' * route.count('(')}`" for route in routes)
        sentences.append(f"For this operator, {spelled} was measured to be right.")
    sentences += [_IN_A_LIBRARY] if in_library and entry.edit else entry.edit
    return Advice(topic, tuple(sentences), "" if in_library else entry.code.strip("\n"), entry.meaning)


def polyfill_advice(topic: str, tried: bool = False) -> tuple[str, ...]:
    """The sentence that goes before a topic's advice, if the polyfill was `tried` with success or is known to help."""
    if tried:
        return ("Run the transform inside `with opmatrix.polyfill():`, which needs no edit: see the fix.",)
    return (
        ("Run the transform inside `with opmatrix.polyfill():`, which handles code of this kind with no edit.",)
        if advice_table()[topic].polyfill
        else ()
    )


def routes_for(transform: Transform) -> dict[str, tuple[str, ...]]:
    """The candidates for taking the same derivative another way. One may share the fault, so each must be measured."""
    return _ROUTES.get(sum(step in REVERSE_STEPS | FORWARD_STEPS for step in transform.steps), {})


def right_columns(runs: Mapping[str, Measurement]) -> tuple[str, ...]:
    """The columns that passed, at edge inputs too. A fallback is slow but right, and mixed dtypes test no formula."""
    return tuple(
        column
        for column, run in runs.items()
        if run.passed and run.edges and not run.in_doubt
        if all(failure.cause is Cause.FALLBACK or failure.trigger in _OF_DTYPES for failure in run.failures)
    )


def _measured_routes(failure: Failure, row: Row, transform: str) -> tuple[str, ...]:
    if failure.cause is not Cause.WRONG_RESULT or failure.trigger in (*_OF_DTYPES, *_OF_COMPLEX):
        return ()
    routes = routes_for(transform_named(transform))
    return tuple(route for route, columns in routes.items() if set(columns) <= set(row.right_columns))


def advise_on(failure: Failure, row: Row, transform: str, polyfills: tuple[str, ...] = ()) -> Advice:
    """For a cell's measured failure, or one of its known issues."""
    pattern = code_patterns().get(row.name)  # A pattern is the user's own code, which advice may tell them to edit.
    if failure.reason is Cause.NOT_DIFFERENTIABLE:
        return advise(cause=Cause.NOT_DIFFERENTIABLE)
    return advise(
        failure.message,
        cause=failure.reason or failure.cause if failure.cause is Cause.RAISES else failure.cause,
        operator=None if pattern else row.name,
        kernel=failure.kernel,
        transform=failure.origin or transform,
        source=pattern.example if pattern else "",
        polyfills=polyfills,
        trigger=failure.trigger,
        routes=_measured_routes(failure, row, transform),
    )


def advise_on_fault(fault: Fault, row: Row) -> Advice | None:
    """For a fault's example, which lies in `row`. Of what is only declared, a missing formula alone has any."""
    example, reverse = fault.example, row.cells.get("vjp")
    if example.failure.reason is Cause.NO_FORWARD_AD and reverse and reverse.verdict.support is Support.NO:
        return advise(cause=Cause.NO_DERIVATIVE, operator=row.name)  # Reverse mode is no way out here.
    if example.measured or fault.cause is Cause.NO_FORWARD_AD:
        return advise_on(example.failure, row, example.transform)
    return None


def advise_on_cell(cell: Cell, row: Row, transform: str) -> Advice | None:
    """For a No, and for a Yes that drops a derivative."""
    verdict, measurement = cell.verdict, cell.measurement
    if measurement and measurement.failure and not verdict.support:
        return advise_on(measurement.failure, row, transform, cell.polyfills)
    if measurement and measurement.drops_derivative:
        return advise(cause=Cause.NOT_DIFFERENTIABLE)
    if verdict.support is Support.NO and verdict.cause is Cause.NO_FORWARD_AD:
        return advise(cause=verdict.cause, operator=row.name, transform=transform)
    return None


def describe_polyfills(rules: tuple[str, ...]) -> str:
    named = f"rule{'s' * (len(rules) > 1)}: {', '.join(rules)}"
    slowly = " but in a loop," if LAST_RESORT in rules else ""
    return f"It works with `opmatrix.polyfill()`,{slowly} as measured ({named})."


def _kinds(transform: Transform | str) -> list[str]:
    transform = transform_named(transform) if isinstance(transform, str) else transform
    kinds = {"batched": transform.batched, "forward": transform.forward, "export": Step.EXPORT in transform.steps}
    return [kind for kind, holds in kinds.items() if holds]
