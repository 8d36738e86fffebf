"""What each No needs, and the order in which the fixes unlock the most usage."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opmatrix.core.matrix import Row
from opmatrix.core.messages import Obstacle, diagnose
from opmatrix.core.names import Names
from opmatrix.core.transforms import TRANSFORMS
from opmatrix.core.verdict import Cause, Source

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
    Obstacle.FALLBACK: "batching_rule",
    Obstacle.NO_BATCHING_RULE: "batching_rule",
    Obstacle.NO_FORWARD_AD: "forward_formula",
    Obstacle.NO_DERIVATIVE: "derivative",
    Obstacle.DATA_DEPENDENT: "data_dependent",
    Obstacle.RANDOMNESS: "randomness",
    Obstacle.MUTATION: "mutation",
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
    operator = next((each.name for each in names.opinfos(row.name) if row.name in each.aliases), row.name)
    need, kernels = _NEED_OF_CAUSE.get(verdict.cause), verdict.kernels
    if need is None:
        diagnosis = diagnose(verdict.detail)
        need = _NEED_OF_OBSTACLE.get(diagnosis.obstacle) or _unexplained(row, transform)
        kernels = (diagnosis.kernel,) if diagnosis.kernel else kernels
    if need in _OF_A_KERNEL and kernels:
        return frozenset(Fix(need, kernel, is_kernel=True) for kernel in kernels)
    return frozenset({Fix(need, operator)})


def _unexplained(row: Row, transform: str) -> str:
    if row.cells[transform].verdict.source is Source.MEASURED:
        return "error"
    # A test that fails only where the fallback is forbidden lacks a batching rule.
    plain = row.cells.get(TRANSFORMS[transform].runner)
    return "batching_rule" if plain and plain.unexempted.support else "passing_test"


def in_order_of_gain(blocked: Sequence[Blocked]) -> Iterator[tuple[frozenset[Fix], list[Blocked]]]:
    """Steps of fixes, each with the cells that it turns Yes after the steps before it.

    A step holds several fixes where a cell needs them all. Wrong results come first, then the most usage per fix.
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

    def rank(step: frozenset[Fix]) -> tuple[bool, float, float, list[Fix]]:
        shares = sorted(cell.share for fixes in touching(step) if fixes <= step for cell in waiting[fixes])
        later = all(fix.need != "wrong_result" for fix in step)
        return later, -sum(shares) / len(step), -len(shares) / len(step), sorted(step)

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
