"""Each transform's runner: the problem that it derives from a sample, and the judge that it hands it to."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

from opmatrix.model.causes import Cause
from opmatrix.model.messages import brief
from opmatrix.probe.batching import BY_TYPE, RANDOMNESS, judge_batching
from opmatrix.probe.derivatives import judge_derivative, refusal, run_mode
from opmatrix.probe.outcome import Finding, Outcome, Status, failed, inconclusive
from opmatrix.probe.posing import Posed, pose
from opmatrix.probe.problem import Problem, jvp_of, vjp_of, vmap_of
from opmatrix.probe.samples import Sample, Subject, reseed
from opmatrix.probe.watch import HANG, Casualty, Watch


class Runner(NamedTuple):
    judge: Literal["batching", "forward", "reverse"]
    inner: str | None = None
    """The runner of the transform inside it, whose failure on a sample is this one's too."""
    derive: Callable[[Problem], Problem] = lambda problem: problem


RUNNERS = {
    "vmap": Runner("batching"),
    "vjp": Runner("reverse"),
    "jvp": Runner("forward"),
    "vmapvjp": Runner("batching", "vjp", vjp_of),
    "vmapjvp": Runner("batching", "jvp", jvp_of),
    "jvpvjp": Runner("forward", "vjp", vjp_of),
    "vjpvjp": Runner("reverse", "vjp", vjp_of),
    "jvpjvp": Runner("forward", "jvp", jvp_of),
    "vjpvmap": Runner("reverse", "vjp", vmap_of),
}


class SampleRun:
    """Runs one sample under any runner, once each."""

    def __init__(self, subject: Subject, sample: Sample, place: str, device: str, watch: Watch) -> None:
        self.subject = subject
        self._sample = sample
        self._place = place
        self._device = device
        self._watch = watch
        self._outcomes: dict[str, Outcome] = {}

    @cached_property
    def posed(self) -> Posed | Outcome:
        """The sample ready to run, or the outcome for every transform if it fails without any."""
        try:
            self._begin("the plain call")
            return pose(self._sample, self._device)
        except Exception as error:
            return inconclusive(f"it fails without any transform ({brief(error, 100)})")
        except Casualty as casualty:
            return _after(casualty)

    @property
    def was_differentiated(self) -> bool:
        return bool(vars(self).get("_differentiable"))

    def describe(self) -> str:
        return self._sample.call.describe(self._sample.first)

    def outcome(self, name: str) -> Outcome:
        if name not in self._outcomes:
            self._outcomes[name] = self._run(name, RUNNERS[name])
        return self._outcomes[name]

    def _begin(self, stage: str) -> None:
        reseed(self._place, stage)
        self._watch.begin(f"{self._place}, {stage}")

    def _run(self, name: str, runner: Runner) -> Outcome:
        if isinstance(self.posed, Outcome):
            return self.posed
        inner = self.outcome(runner.inner) if runner.inner else None
        if inner and inner.status not in (Status.PASSED, Status.INCONCLUSIVE):
            return inner
        try:
            self._begin(name)
            outcome = self._judge(self.posed, runner)
        except Exception as error:
            return inconclusive(f"the probe cannot set it up ({brief(error, 100)})")
        except Casualty as casualty:
            return _after(casualty)
        if inner and inner.is_disputed and outcome.status is not Status.FAILED:
            return replace(inner, findings=outcome.findings)
        return outcome

    @cached_property
    def _differentiable(self) -> Posed | None:
        assert isinstance(self.posed, Posed)
        return self.posed.for_derivatives() if self._sample.differentiable else None

    def _judge(self, posed: Posed, runner: Runner) -> Outcome:
        if runner.judge == "batching" and not runner.inner:
            return judge_batching(posed.problem, lambda: posed.in_double.problem, self._watch)
        narrow = self._differentiable
        if narrow is None:
            return self._judge_constant(posed, runner)
        problem = runner.derive(narrow.problem)

        def in_double() -> Problem:
            return runner.derive(narrow.in_double.problem)

        def in_domain() -> Problem:
            assert self.subject.in_domain
            return runner.derive(narrow.in_double.with_call(self.subject.in_domain(self._sample.call)).problem)

        if runner.judge == "batching":
            return judge_batching(problem, in_double, self._watch)
        if runner.derive is vmap_of:
            together = narrow.problem.batching_only(tuple(range(len(problem.first))))
            batching = judge_batching(together, lambda: narrow.in_double.problem, self._watch)
            if batching.status is Status.FAILED:
                return batching
        domain = in_domain if self.subject.in_domain else None
        outcome = judge_derivative(problem, runner.judge, in_double, domain, self._watch)
        if not problem.has_values:
            outcome.conditions = (RANDOMNESS,) if problem.is_random and runner.derive is vmap_of else (BY_TYPE,)
        return outcome

    def _judge_constant(self, posed: Posed, runner: Runner) -> Outcome:
        """Autograd sees no dependence. A transform may still refuse the call."""
        floating = posed.floating_outputs()
        if floating and self._sample.differentiable and runner.judge != "batching":
            problem = posed.keeping(floating).problem
            if error := run_mode(problem, runner.judge, self._watch).error:
                return refusal(problem, runner.judge, error)
        return Outcome(Status.NOT_DIFFERENTIABLE)


def _after(casualty: Casualty) -> Outcome:
    if casualty.fate == HANG:
        return Outcome(Status.TIMED_OUT)
    if casualty.script is None:
        return inconclusive(f"a reference call ended the process ({casualty.fate})")
    return failed(Finding(Cause.CRASH, f"the process ended ({casualty.fate}).", casualty.script))
