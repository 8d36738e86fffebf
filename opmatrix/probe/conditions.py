"""The condition under which a call fails, and whether a usual call does. Both are found by running.

`explain` takes one fact at a time away from a failing trial: an option goes back to its default, a tensor becomes an
ordinary one, everything is batched. If the trial still fails in the same way, the fact did not matter, and the plainer
trial takes its place. If it passes, the fact is a part of the condition. Then the trial is compared with the samples
that passed. So the call that is shown is the plainest that fails, and each clause has a passing call behind it.

`usual_calls` runs the calls that people write: the samples with their options at the defaults and with ordinary
tensors, and the calls of the shipped models, each in the manners of `usual_trials`.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, filterfalse, islice
from operator import itemgetter

from opmatrix.engine.call import OutOfMemory, attempt
from opmatrix.engine.judgement import FailedRun
from opmatrix.engine.naming import REQUIRED
from opmatrix.engine.scripts import tensor_type, to_source
from opmatrix.model.causes import FAILURES_WORST_FIRST, Cause, Severity, describe_trigger
from opmatrix.probe import changes
from opmatrix.probe.changes import Clause, SampleChange, facts, listed
from opmatrix.probe.edges import leaves_domain
from opmatrix.probe.prepare import PreparedSample
from opmatrix.probe.protocol import WorkerDied
from opmatrix.probe.sample_run import COSTLY_STEPS, SampleOutcome, SampleRun
from opmatrix.probe.samples import Sample
from opmatrix.probe.trials import PARAMETERS, Manner, Trial, digest, marked_names, names_of, usual_trials
from opmatrix.probe.ways import Steps

_MOST_TRIALS = 40
_MOST_COSTLY_TRIALS = 4
_MOST_FAILING_CALLS = 8
_MOST_OTHER_CALLS = 2
_MOST_PASSING_SAMPLES = 6
_MOST_CLAUSES = 3
_PLURALS = {"is": "are", "has": "have", "holds": "hold", "spans": "span"}
Neighbour = tuple[Clause, Callable[[], Trial | None]]


def severity_of(failed: FailedRun) -> Severity | None:
    if failed.mismatch is None:
        return None
    comparison = failed.mismatch.comparison
    if comparison.of_dtypes:
        return Severity.DTYPE
    return Severity.VALUE if comparison.of_types or comparison.actual_is_finite else Severity.NAN


def badness(failed: FailedRun) -> tuple[int, int]:
    """A sort key that puts the worst failure first."""
    return FAILURES_WORST_FIRST.index(failed.cause), [*Severity, None].index(severity_of(failed))


def _kind(failed: FailedRun) -> tuple[object, ...]:
    is_about_types = failed.mismatch and failed.mismatch.comparison.of_types
    return badness(failed), is_about_types, failed.steps, failed.reason, failed.kernel, type(failed.error)


def same_failure(trial: Trial, like: FailedRun) -> FailedRun | None:
    """The trial's failure, if it is of the same kind: the same error, fallback, or severity of a wrong result."""
    return next((failed for failed in trial.outcome.failed_runs if _kind(failed) == _kind(like)), None)


@dataclass(frozen=True)
class Edge:
    """Where an edge input comes from."""

    trigger: str
    original: SampleRun


@dataclass(frozen=True)
class PlainestFailure:
    trial: Trial
    """The plainest trial that was found to fail in this way."""
    failed: FailedRun
    clauses: tuple[Clause, ...] = ()
    needless: tuple[Clause, ...] = ()
    """The facts that were taken away, and the trial still failed."""
    is_plain: bool = False
    """Whether every oddity could be taken away, so that the trial is a usual call."""

    @property
    def when(self) -> str:
        """The clauses as a sentence. Names with the same state share one: "`a` and `b` are batched"."""
        named = {clause.name for clause in self.clauses if clause.state != changes.IS_SET}
        by_state: dict[str, list[str]] = {}
        for clause in self.clauses:
            if clause.state != changes.IS_SET or clause.name not in named:
                by_state.setdefault(clause.state, []).append(clause.subject)
        by_subject: dict[str, list[str]] = {}
        for state, names in by_state.items():
            verb, _, rest = state.partition(" ")
            verb = _PLURALS.get(verb, verb) if len(names) > 1 or PARAMETERS in names else verb
            by_subject.setdefault(listed(names) or state, []).extend([f"{verb} {rest}"] if names[0] else [])
        parts = [f"{subject} {listed(states)}" if states else subject for subject, states in by_subject.items()]
        return ", and ".join([", ".join(parts[:-1]), parts[-1]]) if len(parts) > 1 else "".join(parts)


class Conditions:
    """For the samples of one row, as drawn either for derivatives or for batching."""

    def __init__(self, runs: Sequence[SampleRun], of_models: Callable[[], Sequence[SampleRun]]) -> None:
        self._runs = runs
        self._of_models = of_models
        self._derived: dict[tuple[SampleRun, str], SampleRun | None] = {}

    @cached_property
    def _is_factory(self) -> bool:
        return any(not run.sample.first for run in self._runs)

    def _is_telling(self, run: SampleRun) -> bool:
        """False for an empty tensor or a single number, which take short cuts, unless the operator takes no other."""
        return not _is_degenerate(run.sample) or all(_is_degenerate(other.sample) for other in self._runs)

    def _changed(self, run: SampleRun, key: str, make: Callable[[], Sample | None]) -> SampleRun | None:
        """The run of a changed sample, or None if that is no valid call. `key` tells it from the run's others."""
        if (run, key) not in self._derived:
            self._derived[run, key] = None
            with contextlib.suppress(WorkerDied, OutOfMemory):
                run.begin(digest(key))
                if sample := attempt(make):
                    other = replace(run, sample=sample, place=f"{run.place}, {digest(key)}", deep=True)
                    self._derived[run, key] = other if _is_valid(run, other) else None
        return self._derived[run, key]

    def _neighbours(self, trial: Trial, listed: Iterable[SampleChange], kind: str) -> Iterator[Neighbour]:
        def make(key: str, change: Callable[[], Sample | None]) -> Trial | None:
            run = self._changed(trial.run, key, change)
            return replace(trial, run=run) if run else None

        seen: list[Clause] = []
        for clause, change in listed:
            yield clause, partial(make, f"{kind} {seen.count(clause)} {clause.name} {clause.state}", change)
            seen.append(clause)

    def _plainer(self, trial: Trial, failed: FailedRun, edge: Edge | None) -> Iterator[Neighbour]:
        sample = trial.sample
        # An error seldom depends on the values, unless a value is what the edge changed.
        of_values = bool(failed.mismatch or edge) and not (edge and edge.trigger in ("identity", "singular"))
        own = chain(
            changes.option_changes(sample, changes.options_of(sample)),
            changes.tensor_changes(sample, is_factory=self._is_factory, of_values=of_values),
        )
        yield from self._neighbours(trial, own, "without")
        if edge:
            yield from self._neighbours(trial, changes.edge_changes(sample, edge.original.sample, edge.trigger), "undo")
        yield from ((clause, partial(replace, other)) for clause, other in changes.manner_changes(trial))

    def explain(self, trial: Trial, failed: FailedRun, edge: Edge | None = None) -> PlainestFailure:
        found = PlainestFailure(trial, failed)
        if failed.cause is not Cause.CRASH:  # each further crash would cost a worker
            found = self._with_contrasts(self._simplified(found, edge), edge)
        if not edge:
            return self.set_apart(found, self._passing_runs(found))
        if edge.trigger == "constant_input":
            return replace(
                found, clauses=tuple(Clause(name, "is differentiated") for name in marked_names(trial.sample))
            )
        if found.clauses:
            return found
        # No part could be undone by itself. The original sample passed, so together they are the condition.
        parts = changes.edge_changes(found.trial.sample, edge.original.sample, edge.trigger)
        clauses = tuple(islice(dict.fromkeys(clause for clause, _ in parts), _MOST_CLAUSES))
        return replace(found, clauses=clauses or (Clause("", f"the call has {describe_trigger(edge.trigger)}"),))

    def _simplified(self, found: PlainestFailure, edge: Edge | None) -> PlainestFailure:
        """Take facts away until each that is left matters. After each success, those that mattered are tried again."""
        trial, failed = found.trial, found.failed
        budget = _MOST_TRIALS if COSTLY_STEPS.isdisjoint(trial.steps) else _MOST_COSTLY_TRIALS
        if len(options := changes.options_of(trial.sample)) > 1:
            run = self._changed(trial.run, "defaults", partial(changes.without_options, trial.sample, options))
            if run and (again := same_failure(replace(trial, run=run), failed)):
                trial, failed = replace(trial, run=run), again
        taken: dict[Clause, Trial] = {}
        clauses: list[Clause] = []
        has_changed = is_plain = True
        while has_changed and budget:
            has_changed, is_plain, clauses = False, True, []
            for clause, make in self._plainer(trial, failed, edge):
                if not budget or clause in taken or clause in clauses or not (other := make()):
                    continue
                budget -= 1
                if again := same_failure(other, failed):
                    taken[clause], trial, failed, has_changed = trial, other, again, True
                    break
                is_plain = False
                # An error in place of a wrong result means that only this option lets the call get so far.
                is_needed = failed.mismatch and clause.aspect == "option" and other.outcome.cause is Cause.RAISES
                if (is_needed or _passes(other, failed)) and not clause.is_covered_by(clauses):
                    clauses.append(clause)
        clauses = [self._with_alternatives(clause, trial, taken, failed, edge) for clause in clauses]
        is_plain = is_plain and budget > 0 and self._is_telling(trial.run) and not changes.options_of(trial.sample)
        return PlainestFailure(trial, failed, tuple(clauses), tuple(taken), is_plain)

    def _with_alternatives(
        self, clause: Clause, trial: Trial, taken: dict[Clause, Trial], failed: FailedRun, edge: Edge | None
    ) -> Clause:
        """The clause, or "`start` or `end` is a tensor" if the same fact about another argument suffices too."""
        if not clause.name or clause.aspect == "option":
            return clause
        # Other trials that fail with that fact about another argument: earlier ones, and other samples.
        others = {other.name: before for other, before in taken.items() if other.state == clause.state}
        own = facts(trial.sample)
        for run in () if edge else self._failing_runs(trial, failed):
            alike = (fact for fact in facts(run.sample) if fact.state == clause.state and fact not in own)
            others = {fact.name: replace(trial, run=run) for fact in alike} | others
        for name, change in changes.numbers_as_tensors(trial.sample, clause) if self._is_factory else ():
            if changed := self._changed(trial.run, f"{name} as a tensor", change):
                others[name] = replace(trial, run=changed)
        names = [clause.name]
        for name, other in islice(others.items(), _MOST_CLAUSES):
            without = [make() for fact, make in self._plainer(other, failed, edge) if fact == clause] or [other]
            names += [name] if any(one and _fails_as_badly(one.outcome, failed) for one in without) else []
        order = [*trial.sample.call.arguments, *names]
        whole = [name for name in names if "[" not in name or name.partition("[")[0] not in names]
        return replace(clause, alternatives=tuple(sorted(whole, key=order.index))) if names[1:] else clause

    def _failing_runs(self, trial: Trial, like: FailedRun) -> list[SampleRun]:
        """The samples that fail in the same way."""
        runs = (run for run in self._runs if run.covers(trial.steps))
        return [run for run in runs if _fails_as_badly(run.outcome(trial.steps), like)]

    def _passing_runs(self, found: PlainestFailure) -> list[SampleRun]:
        """The samples that passed the transform, those most like the failing one first."""
        forbids_fallback = found.failed.cause is Cause.FALLBACK
        outcomes = ((run, run.outcome(found.trial.steps)) for run in self._runs if run.covers(found.trial.steps))
        passing = [
            run
            for run, outcome in outcomes
            if outcome.cause is Cause.PASSED and not (forbids_fallback and outcome.failed_runs)
        ]
        own = set(facts(found.trial.sample)) if passing else set()
        return sorted(passing, key=lambda run: (_is_degenerate(run.sample), len(own - set(facts(run.sample)))))

    def _with_contrasts(self, found: PlainestFailure, edge: Edge | None) -> PlainestFailure:
        """Add the facts that matter although they are not unusual, such as that a mask is batched."""
        trial, failed, clauses = found.trial, found.failed, list(found.clauses)
        if not COSTLY_STEPS.isdisjoint(trial.steps) or not trial.steps:
            return found
        clauses += self._choices(found, edge)
        neighbours: list[Neighbour] = []
        if not edge:
            neighbours += [(clause, partial(replace, other)) for clause, other in changes.manner_contrasts(trial)]
        if failed.reason is Cause.DATA_DEPENDENT and trial.batches:
            alike = partial(replace, trial.sample, second=trial.sample.first)
            neighbours += self._neighbours(trial, [(changes.RAGGED, alike)], "alike")
        for clause, make in neighbours[:_MOST_TRIALS]:
            if not clause.is_covered_by(clauses) and (other := make()) and _passes(other, failed):
                clauses.append(clause)
        return replace(found, clauses=tuple(clauses))

    def _choices(self, found: PlainestFailure, edge: Edge | None) -> Iterator[Clause]:
        """Clauses for the arguments that make the call pass when they take a value from another sample."""
        trial, samples = found.trial, [run.sample for run in self._runs]
        has_passing = edge or self._passing_runs(found)
        is_corner = edge or any(clause.aspect or not clause.name for clause in found.clauses)
        for name, argument in trial.sample.call.arguments.items() if has_passing else ():
            # An option that is set has been tried already. In a corner, one at its default is not worth a clause.
            is_open = argument.default is REQUIRED or not (argument.is_set or is_corner)
            if is_open and (not is_corner or isinstance(argument.value, str)):
                failing_values, passing_values = [], []
                for value in changes.other_values(trial.sample, name, samples):
                    change = partial(changes.with_arguments, trial.sample, {name: value})
                    if run := self._changed(trial.run, f"{name}={to_source(value, tensor_type)}", change):
                        other = replace(trial, run=run)
                        passing_values += [value] if _passes(other, found.failed) else []
                        failing_values += [value] if other.outcome.failures or same_failure(other, found.failed) else []
                if passing_values:
                    yield changes.choice_clause(argument, failing_values, passing_values)

    def set_apart(self, found: PlainestFailure, passing: Sequence[SampleRun]) -> PlainestFailure:
        """Add facts that set the trial apart from the samples that pass although the clauses hold for them too."""
        trial, failed, clauses = found.trial, found.failed, list(found.clauses)
        if not passing or changes.RAGGED in clauses or (clauses and not found.is_plain):
            return found
        own = facts(trial.sample)
        failing = [facts(run.sample) for run in self._failing_runs(trial, failed)]
        theirs = {run: facts(run.sample) for run in passing}

        def is_explained(run: SampleRun) -> bool:
            missing = [fact for fact in own if fact not in theirs[run]]
            names = {fact.name for fact in missing if fact.aspect == "option"}
            names |= set(names_of(trial.sample)) - set(names_of(run.sample))
            return any(clause in missing or clause.name in names for clause in clauses)

        def still_passes(run: SampleRun) -> bool:
            return trial.manner == Manner() or _passes(replace(trial, run=run), failed)

        # An empty tensor or a single number takes a short cut, so its passing says little.
        telling = [run for run in passing if not _is_degenerate(run.sample)] or ([] if clauses else passing)
        # An option has been changed by itself already, which is better evidence than another sample.
        untried = [fact for fact in own if not (clauses and fact.aspect == "option")]
        left = list(filter(still_passes, islice(filterfalse(is_explained, telling), _MOST_PASSING_SAMPLES)))
        while left and len(clauses) < _MOST_CLAUSES:
            differing = [fact for fact in untried if any(fact not in theirs[run] for run in left)]
            shared = [fact for fact in differing if all(fact in one for one in failing)]
            # Best is a fact of every failing sample. Otherwise, one that sets this call apart from the nearest.
            candidates = shared or [fact for fact in differing if not clauses and fact not in theirs[left[0]]]
            if not candidates:
                break
            scores = (sum(fact in x for x in failing) + sum(fact not in theirs[x] for x in left) for fact in candidates)
            clauses.append(max(zip(scores, candidates, strict=True), key=itemgetter(0))[1])
            left = list(filterfalse(is_explained, left))
        values = Clause("", "the inputs have certain shapes or values, such as those in the script")
        return replace(found, clauses=tuple(clauses) or (values,))

    def usual_calls(self, steps: Steps, counts_fallback: bool, found: "UsualCalls") -> "UsualCalls":
        """Add to `found` what the usual calls do. After a failure, only samples that failed worse are tried."""
        is_costly = not COSTLY_STEPS.isdisjoint(steps)

        def worst_of(outcome: SampleOutcome) -> FailedRun | None:
            failures = outcome.failed_runs if counts_fallback else outcome.failures
            return min((failed for failed in failures if failed.steps == steps), key=badness, default=None)

        def rank(run: SampleRun) -> tuple[object, ...]:
            failed = worst_of(run.outcome(steps))
            if failed:
                return False, badness(failed), not failed.kernels, oddness(run)
            return True, not run.outcome(steps).failures, oddness(run)  # one that inherits a failure has not run

        def may_be_worse(failed: FailedRun | None) -> bool:
            return found.failed is None or (failed is not None and badness(failed) < badness(found.failed))

        ranked = sorted((run for run in self._runs if run.covers(steps)), key=rank)
        has_own_failures = any(worst_of(run.outcome(steps)) for run in ranked)
        seen: set[object] = set()
        for run in chain(ranked, _lazily(self._of_models) if has_own_failures and not is_costly else ()):
            known = worst_of(run.outcome(steps)) if run in ranked else None
            if not may_be_worse(known):
                break
            if run in ranked and len(seen) >= (_MOST_FAILING_CALLS if known else _MOST_OTHER_CALLS):
                continue
            usual = self._usual_version(run)
            if not usual or not self._is_telling(usual) or (key := (_outline(usual.sample), bool(known))) in seen:
                continue
            seen.add(key)
            # The ordinary probe has run the others in many manners already.
            manners = 1 if is_costly else None if known and len(seen) <= _MOST_OTHER_CALLS else 2
            for trial in islice(usual_trials(usual, steps), manners):
                if found.passing is None and trial.passes(without_fallback=counts_fallback):
                    found = replace(found, passing=usual)
                if (failed := worst_of(trial.outcome)) and may_be_worse(failed):
                    found = replace(found, conditions=self, trial=trial, failed=failed)
                if not may_be_worse(known):
                    break
        return found

    @cached_property
    def _inherent(self) -> set[Clause]:
        """What is odd about the tensors of every sample, and so is usual for this operator, as sparsity can be."""
        listed = (changes.tensor_changes(run.sample, is_factory=False, of_values=True) for run in self._runs)
        return set.intersection(*({clause for clause, _ in one} for one in listed))

    def _usual_version(self, run: SampleRun) -> SampleRun | None:
        """The sample with every option and oddity removed that the call can do without."""
        if run.subject.is_traced and not run.sample.is_variation:
            return run
        if not isinstance(run.prepared, PreparedSample) and not run.prepared.failures:
            return None
        keeps_options = run.subject.has_usual_options and not run.sample.is_variation
        tried: set[Clause] = set()
        while True:
            trial, sample = Trial(run, ()), run.sample
            options = [
                one for one in changes.options_of(sample) if not (keeps_options or changes.is_operand(one, sample))
            ]
            oddities = changes.tensor_changes(sample, is_factory=self._is_factory, of_values=True)
            own = chain(
                changes.option_changes(sample, options), (one for one in oddities if one[0] not in self._inherent)
            )
            plainer = (
                (clause, make()) for clause, make in self._neighbours(trial, own, "without") if clause not in tried
            )
            if len(options) > 1 and (
                together := self._changed(run, "usual", partial(changes.without_options, sample, options))
            ):
                run = together
            elif step := next(((clause, other) for clause, other in plainer if other), None):
                tried.add(step[0])
                run = step[1].run
            else:
                return run


@dataclass(frozen=True)
class UsualCalls:
    """What became of the usual calls. The last three fields are those of the worst failure, if there was one."""

    passing: SampleRun | None = None
    """One that passed."""
    conditions: Conditions | None = None
    trial: Trial | None = None
    failed: FailedRun | None = None


def oddness(run: SampleRun) -> tuple[int, ...]:
    """A sort key that puts first the samples that make the most convincing example: ordinary, and then small."""
    sample = run.sample
    outputs = run.prepared.problem.outputs if isinstance(run.prepared, PreparedSample) else ()
    degeneracy = _is_degenerate(sample) + any(output.numel() < 2 for output in outputs if output.dim())
    has_unit = any(1 in tensor.shape for tensor in sample.first)
    return degeneracy, has_unit, len(changes.options_of(sample)), sum(tensor.numel() for tensor in sample.first)


def _lazily(make: Callable[[], Sequence[SampleRun]]) -> Iterator[SampleRun]:
    yield from make()


def _is_degenerate(sample: Sample) -> bool:
    return not all(tensor.numel() for tensor in sample.first) or any(tensor.numel() == 1 for tensor in sample.first[:1])


def _outline(sample: Sample) -> tuple[object, ...]:
    """What two samples share if they very likely run the same code."""
    values = (one.value for one in sample.call.arguments.values())
    options = (value if isinstance(value, str | bool) else type(value) for value in values)
    return getattr(sample.call, "mode", ""), *options, *((tensor.dim(), tensor.dtype) for tensor in sample.first)


def _is_valid(run: SampleRun, changed: SampleRun) -> bool:
    if isinstance(changed.prepared, SampleOutcome):
        return bool(changed.prepared.failures)  # as for a kernel that the device lacks
    if isinstance(run.prepared, SampleOutcome):
        return True
    return not attempt(leaves_domain, run.prepared.problem, changed.prepared.problem)


def _fails_as_badly(outcome: SampleOutcome, like: FailedRun) -> bool:
    """Unlike `same_failure`, this allows another kernel, such as that of another overload."""
    return any((badness(one), one.steps) == (badness(like), like.steps) for one in outcome.failed_runs)


def _passes(trial: Trial, like: FailedRun) -> bool:
    return trial.passes(without_fallback=like.cause is Cause.FALLBACK)
