"""The search for fixes. Each remedy is tried against what blocks the model once the earlier ones are in place."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import NamedTuple

import torch

from opmatrix.checker.checking import TransformChecker
from opmatrix.checker.findings import OUTCOMES_BEST_FIRST, Fix, TransformResult
from opmatrix.checker.limits import EXPORT
from opmatrix.checker.remedies import POLYFILL, Remedy, as_code, as_title, remedies_for
from opmatrix.model.transforms import Step, transform_named
from opmatrix.system.terminal import progress

MAX_TRIALS = 40
_rank = OUTCOMES_BEST_FIRST.index

Results = Mapping[str, TransformResult]


class _Trial(NamedTuple):
    remedies: list[Remedy]
    checker: TransformChecker
    results: Results

    @property
    def key(self) -> frozenset[tuple[str, str]]:
        return _key(self.remedies)

    @property
    def changes_meaning(self) -> bool:
        return any(remedy.changes_meaning for remedy in self.remedies)


def _key(remedies: list[Remedy]) -> frozenset[tuple[str, str]]:
    return frozenset((remedy.name, remedy.code.statements) for remedy in remedies)


def find_fixes(checker: TransformChecker, results: Results) -> list[tuple[Fix, TransformChecker]]:
    """The fixes that remove some blocker, best first, each with the checker that has it in place."""
    start = _Trial([], checker, results)
    # The search compares values only where that is the point. Otherwise only its winners are judged.
    judged = any(result.outcome == "wrong" for result in results.values())
    trials = _search(start, judged)
    candidates = _useful(trials)
    confirmed: dict[object, _Trial] = {}
    # When the comparison rejects a fix, the parts that it had superseded get their turn.
    while waiting := [trial for trial in _best(candidates) if trial.key not in confirmed]:
        with progress("Confirming fixes", len(waiting)) as advance:
            for trial in waiting:
                confirmed[trial.key] = _confirmed(trial, start, judged)
                advance()
        candidates = _useful([confirmed.get(trial.key, trial) for trial in trials])
    best = _best(candidates)
    return sorted(((_as_fix(trial, start, judged), trial.checker) for trial in best), key=lambda pair: _order(pair[0]))


def _order(fix: Fix) -> tuple[int, ...]:
    """Between equals, torch's own switches come before a dependency on opmatrix."""
    left = sum(map(len, fix.remaining.values()))
    return fix.changes_meaning, sum(map(_rank, fix.outcomes.values())), left, bool(fix.rules), len(fix.remedies)


def _search(start: _Trial, judged: bool) -> list[_Trial]:
    trials = {start.key: start}
    # Export is slow, so the search runs it only where a remedy has a chance with it.
    export = any(_extensions(start._replace(results={EXPORT: start.results.get(EXPORT, TransformResult("works"))})))
    pending = [(start, remedies) for remedies in _extensions(start)]
    failing = [name for name, result in start.results.items() if result.blockers and name != EXPORT]
    if failing and not start.checker.setup.rules and hasattr(torch.library, "get_kernel"):  # polyfill() needs it
        pending.append((start, [POLYFILL]))
    while level := pending[: MAX_TRIALS - len(trials)]:
        pending = []
        with progress("Trying fixes", len(level)) as advance:
            for parent, remedies in level:
                key = _key(remedies)
                if key not in trials and not any(part.key < key and _solves(part) for part in trials.values()):
                    setup = reduce(lambda setup, remedy: remedy.apply(setup), remedies, start.checker.setup)
                    checker = start.checker.with_setup(setup)
                    trial = trials[key] = _Trial(remedies, checker, _results(start, checker, judged, export))
                    # These two lead on to stronger forms of themselves even where they changed nothing.
                    leads_on = remedies[-1] is POLYFILL or remedies[-1].group == "randomness"
                    if leads_on or _obstacles(trial.results) != _obstacles(parent.results):
                        pending += [(trial, wider) for wider in _extensions(trial) if _key(wider) not in trials]
                advance()
    return list(trials.values())


def _results(start: _Trial, checker: TransformChecker, judged: bool, export: bool) -> Results:
    results = {name: checker.result(name, judged) for name in start.results if name != EXPORT}
    return {**start.results, **results, **(_export_result(start, checker) if export else {})}


def _export_result(start: _Trial, checker: TransformChecker) -> Results:
    """Nothing, unless it differs from that without the fix."""
    setup, base = checker.setup, start.checker.setup
    reaches_export = EXPORT in start.results and (setup.prepare, setup.contexts) != (base.prepare, base.contexts)
    differs = reaches_export and checker.outcome(EXPORT) != start.results[EXPORT].outcome
    return {EXPORT: checker.result(EXPORT)} if differs else {}


def _confirmed(trial: _Trial, start: _Trial, judged: bool) -> _Trial:
    unjudged = [name for name, result in trial.results.items() if name != EXPORT and result.outcome != "raises"]
    results = {} if judged else {name: trial.checker.result(name) for name in unjudged}
    return trial._replace(results={**trial.results, **results, **_export_result(start, trial.checker)})


def _extensions(trial: _Trial) -> Iterator[list[Remedy]]:
    checked, setup = trial.checker.checked, trial.checker.setup
    jacobians = any(Step.JACFWD in transform_named(name).steps for name in trial.results)
    checked.state.restore()
    for result in trial.results.values():
        for blocker in result.blockers:
            for remedy in remedies_for(blocker, checked, setup, jacobians):
                yield [*(kept for kept in trial.remedies if kept.group != remedy.group), remedy]


def _solves(trial: _Trial) -> bool:
    return not trial.changes_meaning and not any(result.blockers for result in trial.results.values())


def _obstacles(results: Results) -> object:
    return {
        name: {(blocker.operator, blocker.where, blocker.modules, blocker.message) for blocker in result.blockers}
        for name, result in results.items()
    }


def _mends(old: TransformResult, new: TransformResult) -> bool:
    return new.outcome in ("works", "fallback") and _rank(new.outcome) < _rank(old.outcome)


def _removes(old: TransformResult, new: TransformResult) -> int:
    return max(len(old.blockers) - len(new.blockers), 0) if old.outcome == new.outcome else 0


def _improves(old: Results, new: Results) -> bool:
    return any(_mends(old[name], new[name]) or _removes(old[name], new[name]) for name in old)


def _useful(trials: list[_Trial]) -> list[_Trial]:
    """The trials that improve on each part of themselves. The first trial changes nothing."""
    return [
        trial
        for trial in trials[1:]
        if all(_improves(part.results, trial.results) for part in trials if part.key < trial.key)
    ]


def _best(trials: list[_Trial]) -> list[_Trial]:
    """Those that are no part of another one which does as well everywhere."""

    def supersedes(whole: _Trial, part: _Trial) -> bool:
        no_worse = not _improves(whole.results, part.results) and whole.changes_meaning <= part.changes_meaning
        return part.key < whole.key and no_worse

    return [trial for trial in trials if not any(supersedes(other, trial) for other in trials)]


def _needed_rules(trial: _Trial, start: _Trial, judged: bool) -> tuple[str, ...]:
    """The rules that ran, less those without which the results are as good."""
    setup = trial.checker.setup
    if setup.rules == start.checker.setup.rules:
        return ()

    def as_good(checker: TransformChecker, name: str, own: TransformResult) -> bool:
        if not own.blockers and not judged:
            return checker.outcome(name) == "works"
        new = checker.result(name, judged)
        return new.outcome == own.outcome and not _removes(new, own)

    needed = list(trial.checker.rules_used)
    for rule in needed.copy():
        if rest := tuple(other for other in needed if other != rule):
            checker = trial.checker.with_setup(dataclasses.replace(setup, rules=rest))
            if all(as_good(checker, name, own) for name, own in trial.results.items() if name != EXPORT):
                needed.remove(rule)
    return tuple(needed)


def _as_fix(trial: _Trial, start: _Trial, judged: bool) -> Fix:
    before, after = start.results, trial.results
    drift = "" if trial.changes_meaning else trial.checker.difference_from(start.checker)
    return Fix(
        remedies=tuple(remedy.name for remedy in trial.remedies),
        title=as_title(trial.remedies),
        code=as_code(trial.remedies),
        outcomes={name: result.outcome for name, result in after.items()},
        mends=tuple(name for name in after if _mends(before[name], after[name])),
        breaks=tuple(name for name in after if _rank(after[name].outcome) > _rank(before[name].outcome)),
        changes=(*(remedy.changes for remedy in trial.remedies), *filter(None, [drift])),
        changes_meaning=trial.changes_meaning or bool(drift),
        rules=_needed_rules(trial, start, judged),
        remaining={name: result.blockers for name, result in after.items() if result.blockers},
        removes={name: count for name in after if (count := _removes(before[name], after[name]))},
    )
