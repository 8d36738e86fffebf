"""One sample under any transform: every way of applying it goes to the judge, and the judgements are added up.

Simpler transforms run first, and a sample that fails under one fails under all that are built on it. Only `jacrev` can
get round an error: `hessian` of `huber_loss` works, although `jvp(grad)` raises.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from opmatrix.engine import reference_checks, scripts
from opmatrix.engine.call import attempt, raise_if_out_of_memory
from opmatrix.engine.compare import compare, compare_values, flat, tolerance_for
from opmatrix.engine.direct import wrong_result
from opmatrix.engine.judge import Judge
from opmatrix.engine.judgement import FailedRun, Judgement, Mismatch, Status
from opmatrix.engine.problem import Problem
from opmatrix.engine.scripts import tuple_source
from opmatrix.internals.tracing import KernelCall, record_kernels
from opmatrix.model.causes import FAILURES_WORST_FIRST, Cause, Reason, Reference
from opmatrix.model.messages import brief
from opmatrix.model.records import ProbeSettings, device_type
from opmatrix.model.transforms import BATCHING_STEPS, TRANSFORMS, Step, composition
from opmatrix.probe.prepare import PreparedSample, prepare
from opmatrix.probe.protocol import HANG, POLYFILL_RULES, Watch, WorkerDied, polyfill_rules
from opmatrix.probe.samples import ProbeSubject, Sample, reseed
from opmatrix.probe.ways import Steps, Way, Ways, differentiates

_RANDOMNESS = 'randomness="different"'
_WRITTEN = "the tensors that it writes to are batched"
_MESSAGE_WIDTH = 300
_WRITES_TO_AN_ARGUMENT = "will be updated in place"  # from torch's error message
_ONE_DIRECTION = {Step.GRAD: Step.VJP, Step.JACREV: Step.VJP, Step.JACFWD: Step.JVP}
COSTLY_STEPS = {Step.COMPILE, Step.EXPORT}
_UNDER_DERIVATIVES = [(Step.VMAP, Step.JVP, Step.VJP), (Step.VJP, Step.JVP)]
_UNINFORMATIVE = (Reason.LOOP_FAILS, Reason.ALIKE)


@dataclass(frozen=True)
class SampleOutcome:
    cause: Cause
    """PASSED, NOT_DIFFERENTIABLE, UNTESTED for inconclusive, TIMEOUT, or the cause of the worst failure."""
    reason: Reason | None = None
    detail: str = ""
    failed_runs: tuple[FailedRun, ...] = ()
    """All the failed runs, including the fallbacks that only the `fast_` columns count."""
    conditions: tuple[str, ...] = ()
    works_somehow: bool = False
    """Whether some way of applying the transform passed."""
    works_somehow_fast: bool = False
    """Whether one passed without the fallback."""
    rules: frozenset[str] = frozenset()

    @property
    def failures(self) -> tuple[FailedRun, ...]:
        return tuple(run for run in self.failed_runs if run.cause is not Cause.FALLBACK)

    def without_fallbacks(self) -> "SampleOutcome":
        return replace(self, failed_runs=self.failures)


Choose = Callable[[Ways], Way]


def needs_written_tensors_batched(failed: FailedRun) -> bool:
    return _WRITES_TO_AN_ARGUMENT in str(failed.error)


def column_of(steps: Steps) -> str:
    """The column's name for these steps, or else their expression."""
    joined = "".join(step.value for step in steps)
    words = [step.value for step in steps if step is not Step.LOSS]
    return joined if joined in TRANSFORMS else composition(words)


def batching_inside(steps: Steps) -> Steps:
    """The steps inside the innermost derivative, such as the vmap of `vjpvmap`."""
    places = [index for index, step in enumerate(steps) if differentiates(step) or step is Step.LOSS]
    return steps[places[-1] + 1 :] if places else ()


def simpler_than(steps: Steps) -> list[Steps]:
    """The transforms whose failure is this one's too. `vmap(jvp)` is not right for looping over a wrong `jvp`."""
    one_direction = tuple(_ONE_DIRECTION.get(step, step) for step in steps if step is not Step.LOSS)
    unbatched = tuple(step for step in steps if step not in BATCHING_STEPS)
    # Batching inside a derivative is measured on other samples: see `batching_inside`.
    candidates = [one_direction, unbatched if batching_inside(steps) else steps[1:]]
    if steps[0] in COSTLY_STEPS:
        candidates = [steps[1:]]
    return [
        simpler for simpler in dict.fromkeys(candidates) if simpler and simpler != steps and simpler[0] is not Step.LOSS
    ]


@dataclass(eq=False)
class SampleRun:
    subject: ProbeSubject
    sample: Sample
    place: str
    """Identifies the sample in the worker's position, and seeds its runs."""
    settings: ProbeSettings
    watch: Watch
    deep: bool = False
    """Whether it is one of the few samples that are transformed in every way."""
    turn: int = 0
    compiles: bool = True
    """Whether a deep sample also goes through `compile` and `export`, which take a second each."""
    edge: str = ""
    """For an edge input, a checksum that is the same in every torch release."""

    def __post_init__(self) -> None:
        self._outcomes: dict[Steps, SampleOutcome] = {}
        self._single_ways: dict[tuple[Steps, str], SampleOutcome] = {}
        self.failed_ways: dict[FailedRun, Way] = {}
        self._judge = Judge(search=True, guard=self.watch.transformed)
        self._ways: dict[PreparedSample, Ways] = {}

    @cached_property
    def prepared(self) -> PreparedSample | SampleOutcome:
        """The sample ready to run, or the outcome for every transform if it fails without any."""
        device = self.settings.device
        try:
            self.begin("the plain call")
            prepared = prepare(self.sample, device, self.subject.in_domain)
            judgement = _against_cpu(prepared.problem) if device_type(device) != "cpu" else None
            if judgement is None:
                return prepared
            if judgement.failure:
                return _failed(judgement.failure)
            return SampleOutcome(Cause.UNTESTED, judgement.reason, judgement.detail)
        except Exception as error:
            raise_if_out_of_memory(error)
            script = scripts.showing_error(PreparedSample(self.sample).problem, error)
            failure = self._kept(FailedRun.raised(error, script=script), ())
            if failure.cause is Cause.MISSING_KERNEL:
                return _failed(failure)
            return SampleOutcome(Cause.UNTESTED, Reason.PLAIN_FAILS, brief(error, 100))
        except WorkerDied as death:
            return _outcome_of_death(death, ())

    @cached_property
    def differentiable(self) -> PreparedSample | None:
        return self.prepared.for_derivatives() if isinstance(self.prepared, PreparedSample) else None

    def kernels(self, stage: str) -> list[KernelCall]:
        """The ATen kernels that the plain call runs."""
        self.begin(stage)
        copies = [tensor.clone() for tensor in self.sample.first]
        return attempt(record_kernels, lambda: self.sample.call(copies)) or []

    def begin(self, stage: str) -> None:
        reseed(self.settings.device, self.place, stage)
        self.watch.begin(f"{self.place}, {stage}")

    def covers(self, steps: Steps) -> bool:
        """Whether this sample runs under these steps. Compilers are slow, so few do."""
        return (self.deep and self.compiles) or COSTLY_STEPS.isdisjoint(steps)

    def outcome(self, steps: Steps) -> SampleOutcome:
        """With no steps, that of the plain call, which can fail on a device other than the CPU."""
        if not steps:
            return self.prepared if isinstance(self.prepared, SampleOutcome) else SampleOutcome(Cause.PASSED)
        if steps not in self._outcomes:
            self._outcomes[steps] = self._with_rules(steps) if self.settings.polyfill else self._run(steps)
        return self._outcomes[steps]

    def outcome_in_one_way(self, steps: Steps, name: str, choose: Choose) -> SampleOutcome:
        """The outcome of the way with this name, whether or not simpler transforms fail."""
        if isinstance(self.prepared, SampleOutcome) or not steps:
            return self.outcome(())
        if (steps, name) not in self._single_ways:
            self._single_ways[steps, name] = self._attempt(self.prepared, steps, f"{column_of(steps)}, {name}", choose)
        return self._single_ways[steps, name]

    def rules_used(self, steps: Steps) -> frozenset[str]:
        return self._outcomes[steps].rules if steps in self._outcomes else frozenset()

    def rules_reached(self, with_derivatives: bool) -> tuple[str, ...]:
        """The polyfill rules that unjudged runs reach. They nest enough steps to meet any rule's condition."""
        from opmatrix.polyfills.switch import polyfill

        prepared = self.differentiable or self.prepared if with_derivatives else self.prepared
        if not isinstance(prepared, PreparedSample):
            return ()
        with polyfill(*POLYFILL_RULES) as block, contextlib.suppress(WorkerDied):
            for steps in _UNDER_DERIVATIVES if with_derivatives else [(Step.VMAP, Step.VMAP)]:
                self.begin(f"{column_of(steps)}, rules")
                attempt(lambda steps: Ways(prepared, deep=False).everything(steps).run(), steps)
        return block.used

    def _with_rules(self, steps: Steps) -> SampleOutcome:
        from opmatrix.polyfills.switch import polyfill

        inner = [rule for simpler in simpler_than(steps) for rule in self.outcome(simpler).rules]
        with polyfill(*polyfill_rules(self.subject.row)) as block:
            outcome = self._run(steps)
        return replace(outcome, rules=frozenset((*inner, *block.used, *outcome.rules)))

    def _run(self, steps: Steps) -> SampleOutcome:
        if isinstance(self.prepared, SampleOutcome):
            return self.prepared
        for simpler in simpler_than(steps):
            inner = self.outcome(simpler)
            if inner.cause is Cause.RAISES and Step.JACREV in steps and Step.JACREV not in simpler:
                # `jacrev` runs the backward pass under vmap, which may replace the very kernel that raised.
                own = self._attempt(self.prepared, steps, column_of(steps)) if self.covers(steps) else inner
                if own.cause is Cause.PASSED:
                    return own
            if inner.failures or inner.cause is Cause.TIMEOUT:
                return inner.without_fallbacks()
        if not self.covers(steps):
            return SampleOutcome(Cause.UNTESTED, Reason.TOO_LARGE)
        return self._attempt(self.prepared, steps, column_of(steps))

    def _attempt(
        self, prepared: PreparedSample, steps: Steps, stage: str, choose: Choose | None = None
    ) -> SampleOutcome:
        try:
            self.begin(stage)
            if not any(map(differentiates, steps)):
                return self._apply(prepared, steps, choose)
            if self.differentiable:
                return self._apply(self.differentiable, steps, choose)
            return self._constant(prepared, steps)
        except Exception as error:
            raise_if_out_of_memory(error)
            return SampleOutcome(Cause.UNTESTED, Reason.NO_REFERENCE, brief(error, 100))
        except WorkerDied as death:
            return _outcome_of_death(death, steps)

    def _failures(self, judgement: Judgement, steps: Steps) -> list[FailedRun]:
        return [self._kept(run, steps) for run in (judgement.failure, judgement.fallback) if run]

    def _kept(self, run: FailedRun, steps: Steps) -> FailedRun:
        """A failure as the probe keeps it."""
        is_missing = run.reason is Cause.MISSING_KERNEL and self.settings.device != "cpu"
        message = run.message if run.error is None else brief(run.error, _MESSAGE_WIDTH)
        return replace(run, cause=Cause.MISSING_KERNEL if is_missing else run.cause, message=message, steps=steps)

    def _ways_of(self, prepared: PreparedSample) -> Ways:
        return self._ways.setdefault(prepared, Ways(prepared, self.deep, self.settings.compile_backend, self.turn))

    def _judged(self, prepared: PreparedSample, steps: Steps) -> Iterator[tuple[Way, Judgement]]:
        for way in islice(self._ways_of(prepared).of(steps), None if COSTLY_STEPS.isdisjoint(steps) else 1):
            yield way, self._judge(way.problem)

    def _apply(self, prepared: PreparedSample, steps: Steps, choose: Choose | None) -> SampleOutcome:
        batches = not BATCHING_STEPS.isdisjoint(steps)
        conditions = {_RANDOMNESS: prepared.is_random, _WRITTEN: prepared.written and len(prepared.groups) > 1}
        judgements: list[Judgement] = []
        failed_runs: list[FailedRun] = []
        chosen = choose and choose(self._ways_of(prepared))
        for way, judgement in [(chosen, self._judge(chosen.problem))] if chosen else self._judged(prepared, steps):
            failure = judgement.failure
            if failure and failure.reason is Cause.RANDOMNESS and not prepared.is_random:
                # The call drew no numbers, as with p=0, but vmap still demands a `randomness`.
                return self._apply(replace(prepared, is_random=True), steps, choose)
            first_way_passed = judgements and judgements[0].status is Status.PASSED
            if failure and first_way_passed and needs_written_tensors_batched(failure):
                conditions[_WRITTEN] = True  # `prepare` missed this write, since it changed no value
                continue
            if failure and way.is_ragged and failure.reason is Cause.OTHER:  # the results could not be stacked
                judgement = replace(judgement, failure=replace(failure, reason=Cause.DATA_DEPENDENT), fallback=None)
            judgements.append(judgement)
            failed_runs += (own := self._failures(judgement, steps))
            self.failed_ways.update(dict.fromkeys(own, way))
        if not judgements:
            return SampleOutcome(Cause.UNTESTED, Reason.NO_REFERENCE)
        held = tuple(condition for condition, holds in conditions.items() if holds and batches)
        if Step.COMPILE in steps and self.settings.compile_backend:
            held += (f'backend="{self.settings.compile_backend}"',)
        return _added_up(judgements, failed_runs, held)

    def _constant(self, prepared: PreparedSample, steps: Steps) -> SampleOutcome:
        """The outcome where autograd sees no dependence. A step may still raise, and the derivative may not be zero."""
        others = tuple(step for step in steps if not differentiates(step) and step is not Step.LOSS)
        outer = self.outcome(others) if others else SampleOutcome(Cause.PASSED)
        if outer.failures or outer.cause is Cause.TIMEOUT:
            return outer
        # Where ordinary autograd refuses an input, as for a cast to integers, nobody differentiates by it.
        if len(steps) == 1 and self.sample.differentiable and prepared.linked_outputs(prepared.problem.wrt) is not None:
            constant = replace(prepared, kept=prepared.floating_outputs(), has_values=prepared.has_values and self.deep)
            problem = Ways(constant, deep=False).everything(steps)
            judgement = self._judge(problem)
            if failed_runs := self._failures(judgement, steps):
                is_dropped = judgement.mismatch and judgement.mismatch.reference is Reference.DIFFERENCES
                return _failed(
                    replace(failed_runs[0], reason=Cause.NOT_DIFFERENTIABLE) if is_dropped else failed_runs[0]
                )
        return replace(outer, cause=Cause.NOT_DIFFERENTIABLE, reason=None, detail="")


def _failed(failure: FailedRun) -> SampleOutcome:
    return SampleOutcome(failure.cause, failed_runs=(failure,))


def _added_up(judgements: list[Judgement], failed_runs: list[FailedRun], conditions: tuple[str, ...]) -> SampleOutcome:
    passes = [judgement for judgement in judgements if judgement.status is Status.PASSED]
    failures = [run.cause for run in failed_runs if run.cause is not Cause.FALLBACK]
    informative = [judgement for judgement in judgements if judgement.reason not in _UNINFORMATIVE] or judgements
    # The first way transforms everything. It decides, unless another found a mismatch that did not reproduce.
    shown = next((judgement for judgement in informative if judgement.reason is Reason.NOT_REPRODUCED), informative[0])
    cause = Cause.PASSED if shown.status is Status.PASSED else Cause.UNTESTED
    return SampleOutcome(
        min(failures, key=FAILURES_WORST_FIRST.index) if failures else cause,
        shown.reason,
        shown.detail,
        tuple(failed_runs),
        conditions,
        works_somehow=bool(passes),
        works_somehow_fast=any(not judgement.fallback for judgement in passes),
    )


def _outcome_of_death(death: WorkerDied, steps: Steps) -> SampleOutcome:
    if death.ending == HANG:
        return SampleOutcome(Cause.TIMEOUT, Reason.TIMEOUT)
    if death.script is None:
        return SampleOutcome(Cause.UNTESTED, Reason.REFERENCE_CRASHED, death.ending)
    return _failed(FailedRun(Cause.CRASH, f"the process ended ({death.ending}).", steps=steps, script=death.script))


def _against_cpu(problem: Problem) -> Judgement | None:
    """Compare a plain call on another device with the CPU's. None if they agree, or if the CPU's is no reference."""
    if not problem.has_values or reference_checks.has_repeated_indices(problem.inputs):
        return None
    on_cpu = problem.at([tensor.cpu() for tensor in problem.inputs])
    tolerance = tolerance_for(*problem.inputs, *problem.outputs)
    mismatch = attempt(lambda: compare(problem.outputs, on_cpu.outputs, tolerance))
    if not (mismatch and mismatch.different) or mismatch.of_types:
        return None
    # The outputs of a factorisation or of `topk` are unique only up to their signs and their order.
    actual, expected = ([flat(y).mul(1.0).abs().sort().values for y in one.outputs] for one in (problem, on_cpu))
    if len(expected) > 1 and not compare_values(actual, expected, tolerance).different:
        return None
    is_noisy = (check(on_cpu, mismatch) for check in (reference_checks.is_sensitive, reference_checks.loses_precision))
    if reference_checks.arbitrary_result(on_cpu) or any(is_noisy):
        return None
    ending = [
        f"actual = [t.cpu() for t in {problem.call_source}]",
        f"expected = [t.cpu() for t in f(*(x.cpu() for x in {tuple_source(problem.names)}))]",
    ]
    return wrong_result(Mismatch(problem, Reference.CPU, mismatch, "plain result"), ending, tolerance)
