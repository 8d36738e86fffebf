"""The phrases that every view shares. All are plain text, for the view to escape."""

from collections import Counter
from collections.abc import Collection, Sequence

from msgspec import Struct

from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Matrix, remedy_for
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Source, Support
from opmatrix.system.text import percent, plural
from opmatrix.views.page import Code

_NOT_IN_THE_SNAPSHOT = "the snapshot lacks these runs; drop --snapshot to measure the installed torch."


class Words(Struct, frozen=True):
    """How a reader is told of one cause."""

    label: str
    """A few words that name it."""
    meaning: str
    """A clause about the operator or the call."""
    need: str = ""
    """What PyTorch needs in order to be rid of it."""


CAUSE_WORDS = {
    Cause.EXEMPT: Words("exempt", "decided by an exemption", "exempted as No"),
    Cause.FACTORY: Words("factory", "a factory, with no tensor to transform"),
    Cause.WRONG_RESULT: Words("wrong result", "runs, and silently gives a wrong result", "correct results"),
    Cause.CRASH: Words("crash", "crashes the process", "no crash"),
    Cause.MISSING_KERNEL: Words("missing kernel", "has no kernel on this device", "device kernel"),
    Cause.RAISES: Words("raises", "raises an error", "no error"),
    Cause.FALLBACK: Words("slow fallback", "works only through the slow per-sample fallback", "batching rule"),
    Cause.NOT_DIFFERENTIABLE: Words("not differentiable", "has nothing to differentiate"),
    Cause.PASSED: Words("passed", "passed on every conclusive sample"),
    Cause.XFAIL: Words("xfail", "PyTorch's test is expected to fail", "passing test"),
    Cause.SKIP: Words("skip", "PyTorch's test is skipped"),
    Cause.NO_FORWARD_AD: Words("no forward AD", "has no forward-mode formula", "forward formula"),
    Cause.NO_BATCHING_RULE: Words("no batching rule", "has no batching rule", "batching rule"),
    Cause.NO_DERIVATIVE: Words("no derivative", "has no derivative formula", "derivative"),
    Cause.RANDOMNESS: Words("randomness", "draws random numbers", "batched randomness"),
    Cause.MUTATION: Words("mutation of captured or unbatched state", "writes to a shared tensor", "no mutation"),
    Cause.DATA_DEPENDENT: Words("data-dependent control flow or shape", "reads tensor values", "no data dependence"),
    Cause.AUTOGRAD_FUNCTION: Words("autograd.Function without transform support", "uses an older autograd.Function"),
    Cause.FAST_PATH: Words("fast path", "takes an inference fast path that transforms do not support"),
    Cause.OUT_OF_MEMORY: Words("out of memory", "ran out of memory"),
    Cause.OTHER: Words("error", "raises an error"),
    Cause.TESTED: Words("tested", "PyTorch's test runs it"),
    Cause.NO_OPINFO: Words("no OpInfo", "has no OpInfo, so no samples"),
    Cause.UNTESTED: Words("untested", "neither a test nor a run decides it"),
    Cause.UNRESOLVED: Words("unresolved", "a skip-list entry could not be evaluated"),
    Cause.TIMEOUT: Words("timeout", "the run timed out"),
}
"""The one table of words for causes. Every command, the page and the tracker read it."""


def describe_selection(matrix: Matrix) -> str:
    """One sentence on which operators a matrix holds, and how much of all usage they are."""
    operators = f"{plural(len(matrix.rows), 'operator')} ({matrix.basis.selection})"
    if not matrix.weighted:
        return f"{operators}, weighted equally, since {matrix.basis.ranking} gives them no weight."
    return f"{operators}, with {percent(matrix.usage_share)} of all usage by {matrix.basis.ranking}."


def describe_call(call: str, message: str) -> str:
    """A failing call, if it is known, and what went wrong in it."""
    return f"{call}: {message}" if call else message


def describe_count(usage: float) -> str:
    """An operator's raw count, which a user's file may give as a fraction."""
    return f"{usage:,.0f}" if usage == int(usage) or usage >= 100 else f"{usage:.3g}"


def describe_weighing(matrix: Matrix) -> str:
    """One sentence on how far the usage shares go by each call's own form, or nothing."""
    if not matrix.by_call:
        return ""
    fell_back = max(tally.usage_by_operator for tally in matrix.summary().values())
    if fell_back >= 1:
        return "No call could be replayed, so 100% of usage takes its operator's cell."
    rest = f"up to {percent(fell_back)} could not be replayed, and take their operator's cell" if fell_back else ""
    return f"Calls weigh by the verdict of their own form; {rest or 'all were replayed'}."


def describe_usage(share: float) -> str:
    """An operator's share, or a dash if the ranking lacks it, which does not mean that it is unused."""
    return describe_share(share) if share else "-"


def name_transforms(transforms: Sequence[str], columns: Collection[str]) -> str:
    """A list of transforms, or a short phrase where they are all the columns or all those with vmap."""
    if len(transforms) == len(columns) > 2:
        return f"all {len(columns)} transforms"
    if len(transforms) > 3 and list(transforms) == [name for name in columns if "vmap" in name]:
        return f"all {len(transforms)} with vmap"
    return ", ".join(transforms)


def without_implied(transforms: Sequence[str]) -> list[str]:
    """Leave out each `fast_` column whose plain one is listed, since it fails wherever that does."""
    parsed = list(map(transform_named, transforms))
    plain = {transform.column for transform in parsed if not transform.forbids_fallback}
    return [transform.name for transform in parsed if not (transform.forbids_fallback and transform.runner in plain)]


def code_list(names: Sequence[str], most: int = 0) -> tuple[str | Code, ...]:
    """The first `most` names as code, and a count of the rest. 0 lists all."""
    shown = names[: most or None]
    parts = tuple(part for name in shown for part in (", ", Code(name)))[1:]
    return (*parts, f" and {len(names) - len(shown):,} more") if len(shown) < len(names) else parts


def describe_share(share: float) -> str:
    """One operator's share of usage. Most are far below the 0.1% at which `percent` stops."""
    return "<0.1%" if 0 < share < 0.0005 else percent(share)


def describe_disagreement(cell: Cell) -> str:
    """One sentence on a cell whose declarations and run disagree, or nothing."""
    if not (cell.disagrees and cell.declared and cell.measured):
        return ""
    return f"Declared {cell.declared.support.label}, but measured {cell.measured.support.label}: {cell.declared.detail}"


def advice_on_unknowns(matrix: Matrix) -> list[str]:
    """How to get an answer for the Unknown cells: a sentence for each of their causes."""
    counts: Counter[tuple[Cause, str]] = Counter()
    for row in matrix.rows:
        for cell in row.cells.values():
            cause = cell.verdict.cause
            if cell.verdict.support is Support.UNKNOWN and cell.verdict.source is Source.NONE:
                not_run = cause is Cause.UNTESTED and cell.measurement is None and matrix.basis.evidence != "declared"
                counts[cause, _NOT_IN_THE_SNAPSHOT if not_run else remedy_for(cause, matrix.basis)] += 1
    return [f"{plural(count, 'Unknown cell')} ({cause}): {remedy}" for (cause, remedy), count in counts.most_common()]
