"""What each No needs, and the order in which meeting the needs unlocks the most usage."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Row
from opmatrix.model.messages import classify
from opmatrix.model.names import Names
from opmatrix.model.records import Failure
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import transform_named

NEEDS = {
    Cause.WRONG_RESULT: ("wrong_result", "correct results"),
    Cause.CRASH: ("crash", "no crash"),
    Cause.MISSING_KERNEL: ("kernel", "device kernel"),
    Cause.NO_BATCHING_RULE: ("batching_rule", "batching rule"),
    Cause.NO_FORWARD_AD: ("forward_formula", "forward formula"),
    Cause.NO_DERIVATIVE: ("derivative", "derivative"),
    Cause.DATA_DEPENDENT: ("data_dependent", "no data dependence"),
    Cause.RANDOMNESS: ("randomness", "batched randomness"),
    Cause.MUTATION: ("mutation", "no mutation"),
    Cause.RAISES: ("error", "no error"),
    Cause.XFAIL: ("passing_test", "passing test"),
    Cause.EXEMPT: ("exemption", "exempted as No"),
}
"""What is needed to remove each cause: the word in JSON, and the one in a table."""
_OF_A_KERNEL = (Cause.MISSING_KERNEL, Cause.NO_BATCHING_RULE, Cause.NO_FORWARD_AD, Cause.NO_DERIVATIVE)


class Need(NamedTuple):
    cause: Cause
    subject: str
    kind: Literal["kernel", "root", "operator"] = "operator"
    """An operator stands in where the evidence names neither a kernel nor a root cause."""


class Blocked(NamedTuple):
    """Calls that are No under a transform, and turn Yes once all of `needs` are met."""

    row: Row
    transform: str
    share: float
    needs: frozenset[Need]
    cell: Cell


def need_of(failure: Failure, operator: str) -> Need:
    cause = failure.reason if failure.cause in (Cause.RAISES, Cause.XFAIL, Cause.SKIP) else failure.cause
    if cause is Cause.FALLBACK:
        cause = Cause.NO_BATCHING_RULE
    if cause is None or cause not in NEEDS:
        cause = Cause.RAISES if failure.cause is Cause.RAISES else Cause.XFAIL
    if failure.kernel and cause in _OF_A_KERNEL:
        return Need(cause, failure.kernel, "kernel")
    return Need(cause, failure.root, "root") if failure.root else Need(cause, operator)


def needs_of(cell: Cell, transform: str, row: Row, names: Names) -> frozenset[Need]:
    verdict, parsed = cell.verdict, transform_named(transform)
    failure = cell.measurement.failure if cell.measurement and verdict.cause is not Cause.EXEMPT else None
    operator = next((opinfo.name for opinfo in names.opinfos(row.name) if row.name in opinfo.aliases), row.name)
    if failure is None:
        reason, kernel = classify(verdict.detail)  # a skip list's comment may quote torch's error
        failure = Failure(verdict.cause, "", reason=reason, kernel=kernel or "")
    worst = need_of(failure, operator)
    plain = row.cells.get(parsed.runner)
    if worst.cause is Cause.XFAIL and plain and plain.unexempted.support:
        # A test that fails only where the fallback is forbidden lacks a batching rule.
        worst = worst._replace(cause=Cause.NO_BATCHING_RULE)
    # A cell tells its worst failure, and lists the kernels of all. Those that only a `fast_` cell lists fell back.
    others = set(verdict.kernels) - {worst.subject}
    fell_back = others - set(plain.unexempted.kernels if plain else ()) if parsed.forbids_fallback else set()
    needs = {Need(Cause.NO_BATCHING_RULE, kernel, "kernel") for kernel in fell_back}
    if worst.cause in _OF_A_KERNEL:
        needs |= {Need(worst.cause, kernel, "kernel") for kernel in others - fell_back}
    if worst.kind == "kernel" or not any(need.cause is worst.cause for need in needs):
        needs.add(worst)
    return frozenset(needs)


def in_order_of_gain(blocked: Sequence[Blocked]) -> Iterator[tuple[frozenset[Need], list[Blocked]]]:
    """Steps that meet needs, each with the cells that it turns Yes after the steps before it.

    A step holds several needs where a cell has them all. Wrong results come first, then the most usage.
    """
    waiting: dict[frozenset[Need], list[Blocked]] = {}
    for cell in blocked:
        waiting.setdefault(cell.needs, []).append(cell)
    wanting: dict[Need, set[frozenset[Need]]] = {}
    for needs in waiting:
        for need in needs:
            wanting.setdefault(need, set()).add(needs)

    def touching(step: frozenset[Need]) -> set[frozenset[Need]]:
        return {needs for need in step for needs in wanting[need] if needs in waiting}

    def own_gain(needs: frozenset[Need]) -> tuple[float, int]:
        return math.fsum(cell.share for cell in waiting[needs]), len(waiting[needs])

    def rank(step: frozenset[Need]) -> tuple[bool, bool, float, int, list[Need]]:
        gains = {needs: own_gain(needs) for needs in touching(step) if needs <= step}
        can_wait = all(need.cause is not Cause.WRONG_RESULT for need in step)
        # A kernel that pays well by itself is not to vanish in a bundle.
        part_pays_better = any(gain >= gains[step] for needs, gain in gains.items() if needs != step)
        shares, counts = zip(*gains.values(), strict=True)
        return can_wait, part_pays_better, -math.fsum(shares), -sum(counts), sorted(step)

    queue = sorted(map(rank, waiting))
    while queue:
        best = heapq.heappop(queue)
        step = frozenset(best[-1])
        if step not in waiting or rank(step) != best:
            continue  # an earlier step changed it, and queued it again
        unlocked: list[Blocked] = []
        for needs, cells in [(needs, waiting.pop(needs)) for needs in touching(step)]:
            rest = needs - step
            (waiting.setdefault(rest, []) if rest else unlocked).extend(cells)
            for need in rest:
                wanting[need].add(rest)
        changed = {need for met in step for needs in wanting[met] for need in needs}
        for needs in touching(frozenset(changed)):
            heapq.heappush(queue, rank(needs))
        yield step, unlocked
