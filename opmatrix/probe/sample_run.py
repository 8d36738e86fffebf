"""One sample under any transform: every way of applying it goes to the judge, and the judgements are added up."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from opmatrix.engine.judge import Judge
from opmatrix.engine.judgement import FailedRun, Judgement, Status
from opmatrix.engine.observe import attempt, raise_if_out_of_memory
from opmatrix.engine.steps import jacobian_entries
from opmatrix.model.causes import FAILURES_WORST_FIRST, Cause, Reason, Reference
from opmatrix.model.messages import brief
from opmatrix.model.records import ProbeSettings
from opmatrix.model.transforms import BATCHING_STEPS, TRANSFORMS, Step, composition
from opmatrix.probe.devices import against_cpu, plain_call_failed
from opmatrix.probe.outcome import (
    RANDOMNESS,
    SAME_SHAPE,
    WRITTEN,
    SampleOutcome,
    failed,
    faults_of,
    inconclusive,
)
from opmatrix.probe.prepare import PreparedSample, prepare
from opmatrix.probe.samples import Sample, Subject, reseed
from opmatrix.probe.watch import HANG, Watch, WorkerDied
from opmatrix.probe.ways import Steps, Way, Ways, differentiates

_MOST_JACOBIAN_ENTRIES = 500_000
_WRITES_TO_AN_ARGUMENT = "will be updated in place"  # torch's words
_ONE_DIRECTION = {Step.GRAD: Step.VJP, Step.JACREV: Step.VJP, Step.JACFWD: Step.JVP}
_COSTLY_STEPS = {Step.JACREV, Step.JACFWD, Step.COMPILE, Step.EXPORT}
_UNDER_DERIVATIVES = [(Step.VMAP, Step.JVP, Step.VJP), (Step.VJP, Step.JVP)]
_SAYS_NOTHING = (Reason.LOOP_FAILS, Reason.ALIKE)


def column_of(steps: Steps) -> str:
    joined = "".join(step.value for step in steps)
    words = [step.value for step in steps if step is not Step.LOSS]
    return joined if joined in TRANSFORMS else composition(words)


def batching_inside(steps: Steps) -> Steps:
    """The steps inside the innermost derivative, such as the vmap of `vjpvmap`."""
    places = [index for index, step in enumerate(steps) if differentiates(step) or step is Step.LOSS]
    return steps[places[-1] + 1 :] if places else ()


def simpler_than(steps: Steps) -> list[Steps]:
    """The transforms whose failure on a sample is this one's too: a faithful loop over a wrong jvp is no Yes."""
    one_direction = tuple(_ONE_DIRECTION.get(step, step) for step in steps if step is not Step.LOSS)
    unbatched = tuple(step for step in steps if step not in BATCHING_STEPS)
    # Batching inside a derivative is measured on other samples: see `batching_inside`.
    candidates = [one_direction, unbatched if batching_inside(steps) else steps[1:]]
    return [
        simpler for simpler in dict.fromkeys(candidates) if simpler and simpler != steps and simpler[0] is not Step.LOSS
    ]


@dataclass(eq=False)
class SampleRun:
    subject: Subject
    sample: Sample
    place: str
    """Names it to the watch, and seeds it."""
    settings: ProbeSettings
    watch: Watch
    deep: bool = False
    turn: int = 0

    def __post_init__(self) -> None:
        self._outcomes: dict[Steps, SampleOutcome] = {}
        self._judge = Judge(search=True, guard=self.watch.transformed)
        self._ways: dict[PreparedSample, Ways] = {}

    @cached_property
    def prepared(self) -> PreparedSample | SampleOutcome:
        """The sample ready to run, or the outcome for every transform if it fails without any."""
        device = self.settings.device
        try:
            self.begin("the plain call")
            prepared = prepare(self.sample, device, self.subject.in_domain)
            return against_cpu(prepared, device) or prepared
        except Exception as error:
            raise_if_out_of_memory(error)
            return plain_call_failed(self.sample, error, device)
        except WorkerDied as death:
            return _after(death, ())

    @cached_property
    def differentiable(self) -> PreparedSample | None:
        return self.prepared.for_derivatives() if isinstance(self.prepared, PreparedSample) else None

    def describe(self) -> str:
        return self.sample.call.describe(self.sample.first)

    def begin(self, stage: str) -> None:
        reseed(self.place, stage)
        self.watch.begin(f"{self.place}, {stage}")

    def covers(self, steps: Steps) -> bool:
        """Full Jacobians and compilers take long, so only a few samples of an operator go through them."""
        return self.deep or _COSTLY_STEPS.isdisjoint(steps)

    def outcome(self, steps: Steps) -> SampleOutcome:
        if steps not in self._outcomes:
            self._outcomes[steps] = self._with_rules(steps) if self.settings.polyfill else self._run(steps)
        return self._outcomes[steps]

    def rules_used(self, steps: Steps) -> frozenset[str]:
        return self._outcomes[steps].rules if steps in self._outcomes else frozenset()

    def rules_reached(self, with_derivatives: bool) -> tuple[str, ...]:
        """Runs that are not judged, under so many steps at once that any rule's condition holds."""
        from opmatrix.polyfills.switch import polyfill

        prepared = self.differentiable or self.prepared if with_derivatives else self.prepared
        if not isinstance(prepared, PreparedSample):
            return ()
        with polyfill() as block, contextlib.suppress(WorkerDied):
            for steps in _UNDER_DERIVATIVES if with_derivatives else [(Step.VMAP, Step.VMAP)]:
                self.begin(f"{column_of(steps)}, rules")
                attempt(lambda steps: Ways(prepared, deep=False).everything(steps).run(), steps)
        return block.used

    def _with_rules(self, steps: Steps) -> SampleOutcome:
        from opmatrix.polyfills.switch import polyfill

        inner = [rule for simpler in simpler_than(steps) for rule in self.outcome(simpler).rules]
        with polyfill() as block:
            outcome = self._run(steps)
        return replace(outcome, rules=frozenset((*inner, *block.used, *outcome.rules)))

    def _run(self, steps: Steps) -> SampleOutcome:
        if isinstance(self.prepared, SampleOutcome):
            return self.prepared
        for inner in map(self.outcome, simpler_than(steps)):
            if inner.failures or inner.cause is Cause.TIMEOUT:
                return replace(inner, faults=inner.failures)
        if not self.covers(steps):
            return inconclusive(Reason.TOO_LARGE)
        try:
            self.begin(column_of(steps))
            if not any(map(differentiates, steps)):
                return self._apply(self.prepared, steps)
            return (
                self._apply(self.differentiable, steps) if self.differentiable else self._constant(self.prepared, steps)
            )
        except Exception as error:
            raise_if_out_of_memory(error)
            return inconclusive(Reason.NO_REFERENCE, brief(error, 100))
        except WorkerDied as death:
            return _after(death, steps)

    def _judged(self, prepared: PreparedSample, steps: Steps) -> Iterator[tuple[Way, Judgement]]:
        ways = self._ways.setdefault(prepared, Ways(prepared, self.deep, self.settings.compile_backend, self.turn))
        is_costly = not _COSTLY_STEPS.isdisjoint(steps)
        for way in ways.of(steps):
            if jacobian_entries(way.problem) <= _MOST_JACOBIAN_ENTRIES:
                yield way, self._judge(way.problem)
                if is_costly:
                    return

    def _apply(self, prepared: PreparedSample, steps: Steps) -> SampleOutcome:
        batches = not BATCHING_STEPS.isdisjoint(steps)
        conditions = {RANDOMNESS: prepared.is_random, WRITTEN: prepared.written and len(prepared.groups) > 1}
        judgements: list[Judgement] = []
        faults: list[FailedRun] = []
        for way, judgement in self._judged(prepared, steps):
            failure = judgement.failure
            if failure and failure.reason is Cause.RANDOMNESS and not prepared.is_random:
                # It drew no numbers this time, as with p=0, and vmap asks all the same.
                return self._apply(replace(prepared, is_random=True), steps)
            if (
                _WRITES_TO_AN_ARGUMENT in str(failure and failure.error)
                and judgements
                and judgements[0].status is Status.PASSED
            ):
                conditions[WRITTEN] = True  # a write that changed no value, and so went unseen
                continue
            conditions[SAME_SHAPE] = conditions.get(SAME_SHAPE) or way.is_ragged
            judgements.append(judgement)
            faults += faults_of(judgement, steps, self.settings.device, way.context)
        if not judgements:
            return inconclusive(Reason.NO_REFERENCE if _COSTLY_STEPS.isdisjoint(steps) else Reason.TOO_LARGE)
        held = tuple(condition for condition, holds in conditions.items() if holds and batches)
        return _added_up(judgements, faults, held)

    def _constant(self, prepared: PreparedSample, steps: Steps) -> SampleOutcome:
        """Autograd sees no dependence. A step may still refuse the call, and the true derivative may not be zero."""
        others = tuple(step for step in steps if not differentiates(step) and step is not Step.LOSS)
        outer = self.outcome(others) if others else SampleOutcome(Cause.PASSED)
        if outer.failures or outer.cause is Cause.TIMEOUT:
            return outer
        drops = any(self.outcome(simpler).drops_derivative for simpler in simpler_than(steps))
        # Where ordinary autograd refuses an input, as for a cast to integers, nobody differentiates by it.
        if len(steps) == 1 and self.sample.differentiable and prepared.linked_outputs(prepared.problem.wrt) is not None:
            constant = replace(prepared, kept=prepared.floating_outputs(), has_values=prepared.has_values and self.deep)
            problem = Ways(constant, deep=False).everything(steps)
            judgement = self._judge(problem)
            drops = judgement.mismatch is not None and judgement.mismatch.reference is Reference.DIFFERENCES
            if not drops and (faults := faults_of(judgement, steps, self.settings.device)):
                return failed(faults[0])
        return replace(outer, cause=Cause.NOT_DIFFERENTIABLE, reason=None, detail="", drops_derivative=drops)


def _added_up(judgements: list[Judgement], faults: list[FailedRun], conditions: tuple[str, ...]) -> SampleOutcome:
    passes = [judgement for judgement in judgements if judgement.status is Status.PASSED]
    failures = [fault.cause for fault in faults if fault.cause is not Cause.FALLBACK]
    telling = [judgement for judgement in judgements if judgement.reason not in _SAYS_NOTHING] or judgements
    # The first way transforms everything, and speaks for the sample unless another shows a miss.
    shown = next((judgement for judgement in telling if judgement.reason is Reason.NOT_REPRODUCED), telling[0])
    cause = Cause.PASSED if shown.status is Status.PASSED else Cause.UNTESTED
    return SampleOutcome(
        min(failures, key=FAILURES_WORST_FIRST.index) if failures else cause,
        shown.reason,
        shown.detail,
        tuple(faults),
        conditions,
        works_somehow=bool(passes),
        works_somehow_fast=any(not judgement.fallback for judgement in passes),
    )


def _after(death: WorkerDied, steps: Steps) -> SampleOutcome:
    if death.ending == HANG:
        return SampleOutcome(Cause.TIMEOUT, Reason.TIMEOUT)
    if death.script is None:
        return inconclusive(Reason.REFERENCE_CRASHED, death.ending)
    return failed(FailedRun(Cause.CRASH, f"the process ended ({death.ending}).", steps=steps, script=death.script))
