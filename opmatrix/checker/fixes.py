"""The search for fixes. Each remedy is tried against what blocks the model once the earlier ones are in place."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce

from opmatrix.checker.events import merged
from opmatrix.checker.findings import OUTCOMES_BEST_FIRST, Blocker, Fix, Outcome, TransformResult
from opmatrix.checker.remedies import Remedy, as_code, remedies_for
from opmatrix.checker.session import Session
from opmatrix.checker.subject import Setup, Subject
from opmatrix.checker.transforms import EXPORT
from opmatrix.system.progress import progress

MAX_TRIALS = 40
_rank = OUTCOMES_BEST_FIRST.index


@dataclass
class _Trial:
    remedies: list[Remedy]
    setup: Setup
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    blockers: list[Blocker] = field(default_factory=list)

    @property
    def key(self) -> frozenset[tuple[str, str]]:
        return frozenset((remedy.name, remedy.code.statements) for remedy in self.remedies)


def find_fixes(subject: Subject, setup: Setup, results: Mapping[str, TransformResult]) -> list[Fix]:
    """The fixes that help some transform, best first, less those that a part of them does as well as."""
    before = {name: result.outcome for name, result in results.items()}
    start = _Trial([], setup, before, [blocker for result in results.values() for blocker in result.blockers])
    # Export is slow, so the search runs it only where a remedy has a chance with it.
    hopeless = EXPORT in results and not _extensions(subject, setup, start, results[EXPORT].blockers)
    searched = [name for name in results if name != EXPORT or not hopeless]
    trials = {start.key: start}
    level = [start]
    while level:
        wider = (each for trial in level for each in _extensions(subject, setup, trial, trial.blockers))
        level = list({each.key: each for each in wider if each.key not in trials}.values())[: MAX_TRIALS - len(trials)]
        with progress("Trying fixes", len(level) * len(searched)) as advance:
            for trial in level:
                trials[trial.key] = trial
                session = Session(subject, trial.setup)
                trial.outcomes = dict(before)
                for name in searched:
                    run = session.run(name)
                    trial.outcomes[name] = run.outcome
                    trial.blockers += merged(each.blocker(each.trail.site, None, True) for each in run.events)
                    advance()
    # These runs compared no values, so where a result was wrong only the full check can tell.
    any_wrong = "wrong" in before.values()
    promising = [trial for trial in trials.values() if trial.remedies] if any_wrong else _useful(list(trials.values()))
    with progress("Confirming fixes", len(promising) * len(results)) as advance:
        for trial in promising:
            session = Session(subject, trial.setup)
            for name in results:
                trial.outcomes[name] = session.result(name, blame=False).outcome
                advance()
    fixes = [_as_fix(trial, before) for trial in _useful([start, *promising])]
    return sorted(fixes, key=lambda fix: (sum(map(_rank, fix.outcomes.values())), len(fix.remedies)))


def _extensions(subject: Subject, base: Setup, trial: _Trial, blockers: Iterable[Blocker]) -> list[_Trial]:
    jacobians = bool(trial.outcomes.keys() & {"jacfwd", "hessian"})
    subject.state.restore()
    found = []
    for blocker in blockers:
        for remedy in remedies_for(blocker, subject, trial.setup, jacobians):
            remedies = [*(each for each in trial.remedies if each.group != remedy.group), remedy]
            found.append(_Trial(remedies, reduce(lambda setup, each: each.apply(setup), remedies, base)))
    return found


def _improves(old: Outcome, new: Outcome) -> bool:
    return new in ("works", "fallback") and _rank(new) < _rank(old)


def _useful(trials: list[_Trial]) -> list[_Trial]:
    """The trials that improve something on each part of themselves. The first trial changes nothing."""
    return [
        trial
        for trial in trials[1:]
        if all(
            any(_improves(part.outcomes[name], outcome) for name, outcome in trial.outcomes.items())
            for part in trials
            if part.key < trial.key
        )
    ]


def _as_fix(trial: _Trial, before: Mapping[str, Outcome]) -> Fix:
    after = trial.outcomes
    titles = [remedy.title for remedy in trial.remedies]
    title = " and ".join(filter(None, [", ".join(titles[:-1]), titles[-1]]))
    return Fix(
        remedies=tuple(remedy.name for remedy in trial.remedies),
        title=title[0].upper() + title[1:],
        code=as_code(trial.remedies),
        outcomes=after,
        mends=tuple(name for name in after if _improves(before[name], after[name])),
        breaks=tuple(name for name in after if _rank(after[name]) > _rank(before[name])),
        changes=tuple(remedy.changes for remedy in trial.remedies),
    )
