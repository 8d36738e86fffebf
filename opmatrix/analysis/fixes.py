"""What each No needs, and the order in which the fixes unlock the most usage."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Row
from opmatrix.model.messages import classify
from opmatrix.model.names import Names
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Source, Verdict

NEEDS = {
    "wrong_result": "correct results",
    "crash": "no crash",
    "batching_rule": "batching rule",
    "forward_formula": "forward formula",
    "derivative": "derivative",
    "data_dependent": "no data dependence",
    "randomness": "batched randomness",
    "mutation": "no mutation",
    "error": "no error",
    "passing_test": "passing test",
    "exemption": "exempted as No",
}
_NEED_OF_CAUSE = {
    Cause.WRONG_RESULT: "wrong_result",
    Cause.CRASH: "crash",
    Cause.FALLBACK: "batching_rule",
    Cause.NO_FORWARD_AD: "forward_formula",
    Cause.EXEMPT: "exemption",
}
_NEED_OF_OBSTACLE = {
    Cause.FALLBACK: "batching_rule",
    Cause.NO_BATCHING_RULE: "batching_rule",
    Cause.NO_FORWARD_AD: "forward_formula",
    Cause.NO_DERIVATIVE: "derivative",
    Cause.DATA_DEPENDENT: "data_dependent",
    Cause.RANDOMNESS: "randomness",
    Cause.MUTATION: "mutation",
}
_OF_A_KERNEL = ("batching_rule", "forward_formula", "derivative")


class Fix(NamedTuple):
    need: str
    subject: str
    """A kernel, or the operator where the evidence names none."""
    is_kernel: bool = False


class Blocked(NamedTuple):
    """A cell that is No, and turns Yes once all of `fixes` are made."""

    row: Row
    transform: str
    share: float
    fixes: frozenset[Fix]


def fixes_for(row: Row, transform: str, names: Names) -> frozenset[Fix]:
    verdict = row.cells[transform].verdict
    plain = row.cells.get(transform_named(transform).runner)
    need, named = _NEED_OF_CAUSE.get(verdict.cause), None
    if need is None:
        obstacle, named = classify(verdict.detail)
        need = _NEED_OF_OBSTACLE.get(obstacle) or _unexplained(verdict, plain)
    # A cell tells its worst failure, and lists the kernels of all. Those that only a `fast_` cell lists fell back.
    others = set(verdict.kernels) - {named}
    fell_back = (
        others - set(plain.unexempted.kernels if plain else ())
        if transform_named(transform).forbids_fallback
        else set()
    )
    fixes = {Fix("batching_rule", kernel, is_kernel=True) for kernel in fell_back}
    fixes |= {Fix(need if need in _OF_A_KERNEL else "error", kernel, is_kernel=True) for kernel in others - fell_back}
    if named and need in _OF_A_KERNEL:
        fixes.add(Fix(need, named, is_kernel=True))
    if not any(fix.need == need for fix in fixes):
        operator = next((each.name for each in names.opinfos(row.name) if row.name in each.aliases), row.name)
        fixes.add(Fix(need, operator))
    return frozenset(fixes)


def _unexplained(verdict: Verdict, plain: Cell | None) -> str:
    if verdict.source is Source.MEASURED:
        return "error"
    # A test that fails only where the fallback is forbidden lacks a batching rule.
    return "batching_rule" if plain and plain.unexempted.support else "passing_test"


def in_order_of_gain(blocked: Sequence[Blocked]) -> Iterator[tuple[frozenset[Fix], list[Blocked]]]:
    """Steps of fixes, each with the cells that it turns Yes after the steps before it.

    A step holds several fixes where a cell needs them all. Wrong results come first, then the most usage.
    """
    waiting: dict[frozenset[Fix], list[Blocked]] = {}
    for cell in blocked:
        waiting.setdefault(cell.fixes, []).append(cell)
    wanting: dict[Fix, set[frozenset[Fix]]] = {}
    for fixes in waiting:
        for fix in fixes:
            wanting.setdefault(fix, set()).add(fixes)

    def touching(step: frozenset[Fix]) -> set[frozenset[Fix]]:
        return {fixes for fix in step for fixes in wanting[fix] if fixes in waiting}

    def own_gain(fixes: frozenset[Fix]) -> tuple[float, int]:
        return math.fsum(cell.share for cell in waiting[fixes]), len(waiting[fixes])

    def rank(step: frozenset[Fix]) -> tuple[bool, bool, float, int, list[Fix]]:
        gains = {fixes: own_gain(fixes) for fixes in touching(step) if fixes <= step}
        can_wait = all(fix.need != "wrong_result" for fix in step)
        # A kernel that pays well by itself is not to vanish in a bundle.
        part_pays_better = any(gain >= gains[step] for fixes, gain in gains.items() if fixes != step)
        shares, counts = zip(*gains.values(), strict=True)
        return can_wait, part_pays_better, -math.fsum(shares), -sum(counts), sorted(step)

    queue = sorted(map(rank, waiting))
    while queue:
        best = heapq.heappop(queue)
        step = frozenset(best[-1])
        if step not in waiting or rank(step) != best:
            continue  # an earlier step changed it, and queued it again
        unlocked: list[Blocked] = []
        for fixes, cells in [(fixes, waiting.pop(fixes)) for fixes in touching(step)]:
            rest = fixes - step
            (waiting.setdefault(rest, []) if rest else unlocked).extend(cells)
            for fix in rest:
                wanting[fix].add(rest)
        changed = {fix for each in step for fixes in wanting[each] for fix in fixes}
        for fixes in touching(frozenset(changed)):
            heapq.heappush(queue, rank(fixes))
        yield step, unlocked
