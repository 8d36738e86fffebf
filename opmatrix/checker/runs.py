"""The outcome of each transform for one way of running the model, and what a run costs."""

import contextlib
import dataclasses
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from msgspec.structs import replace

from opmatrix.checker import remarks
from opmatrix.checker.blame import Blame, blocker_of, is_custom, merged, outcome_of
from opmatrix.checker.calls import CollectedCalls, Collector
from opmatrix.checker.exporting import Descent, judge_export, quiet_compiler, run_export
from opmatrix.checker.replay import error_of, watch
from opmatrix.checker.subject import PLAIN, BatchedCall, CheckedModel, Setup
from opmatrix.engine.compare import compare
from opmatrix.engine.derivative_steps import Grad, Jacobian, Jvp, Vjp
from opmatrix.engine.direct import MAX_LOOPED_SAMPLES
from opmatrix.engine.judge import Judge
from opmatrix.engine.judgement import Judgement, Observation, observe
from opmatrix.engine.problem import Problem
from opmatrix.engine.references import by_autograd
from opmatrix.engine.steps import Vmap, compose
from opmatrix.internals.instruments import counting_graph_breaks, without_compiling
from opmatrix.internals.tensors import inexact, tensors_in
from opmatrix.model.causes import Reason, describe_reason
from opmatrix.model.checks import EXPORT, LAST_RESORT, FallbackCost, Outcome, TransformResult
from opmatrix.model.transforms import Step, Transform, transform_named
from opmatrix.polyfills.switch import polyfill

_HIDES_A_CALL = (Reason.DELIBERATE, Reason.MODES_DIFFER, Reason.RANDOM, Reason.TYPES_ONLY, Reason.SLIGHT)
"""With these reasons the whole result was not compared closely, so one of its calls may still be wrong."""
_MOST_TIMED_RUNS = 5
_TIMED_SECONDS = 0.2
IN_A_LOOP = "The polyfill could not keep it batched, and ran the whole call as a loop with ordinary autograd."


class TransformRunner:
    """Runs and judges transforms of one subject under one setup."""

    def __init__(
        self, subject: CheckedModel, setup: Setup, transforms: Mapping[str, Transform], max_jacobian: int
    ) -> None:
        self.subject = subject
        self.setup = setup
        self.transforms = transforms
        self.exports: dict[str, bool] = {}
        self.rules_used: dict[str, None] = {}
        self._max_jacobian = max_jacobian
        self.every_member = True
        """As for the judge. A fix's trial and a long recording go without it, since it multiplies the time."""
        self._calls: dict[object, CollectedCalls] = {}
        self._seconds: dict[str, float | None] = {}
        self._sound: dict[str, set[object]] = defaultdict(set)

    def with_setup(self, setup: Setup) -> "TransformRunner":
        """For the trial of a fix. The calls that were sound without it need no second replay."""
        other = TransformRunner(self.subject, setup, self.transforms, self._max_jacobian)
        other.every_member = False
        other._sound.update((name, set(calls)) for name, calls in self._sound.items())
        return other

    @contextlib.contextmanager
    def _rules(self) -> Iterator[polyfill | None]:
        with polyfill(*self.setup.rules) if self.setup.rules else contextlib.nullcontext() as block:
            yield block

    def problem(self, transform: Transform) -> tuple[BatchedCall, Problem]:
        subject, call = self.subject, self.subject.call(self.setup, transform)

        def reset() -> None:
            call.reset()
            # Under reverse mode attention leaves its fast path, which treats padding differently. So must a reference.
            if transform.differentiates:
                torch.backends.mha.set_fastpath_enabled(False)

        finish = subject.loss_of if transform.of_loss else tensors_in
        plain = call.plain(finish, reset=reset, is_random=subject.is_random)
        with without_compiling():
            if observe(lambda: plain.outputs).error:  # it needs more than one sample, which the real run will show
                plain = dataclasses.replace(plain, output_types=tuple(finish(subject.call(self.setup).run())))
        return call, compose(call.transform, plain, call.tensors, self._max_jacobian)

    def _collect(self, call: BatchedCall) -> CollectedCalls:
        transform = call.transform
        key = (tuple(level.step for level in transform.batching), transform.differentiates)
        if key not in self._calls:
            calls = Collector(self.subject).collect(call)
            if calls.error and Step.VMAP in transform.steps:
                # A model that needs more than one sample still shows its later blockers on the whole batch.
                whole = self.subject.call(self.setup, transform_named("vjp") if transform.differentiates else PLAIN)
                first = len(whole.tensors) - len(self.subject.inputs)
                batched = {index for index, dim in enumerate(self.subject.in_dims[0], first) if dim is not None}
                calls = Collector(self.subject).collect(whole, batched=batched)
            self._calls[key] = calls
        return self._calls[key]

    def result(self, name: str) -> TransformResult:
        transform = self.transforms[name]
        with self._rules(), quiet_compiler() if Step.COMPILE in transform.steps else contextlib.nullcontext():
            result = self._export_result() if name == EXPORT else self._result(transform)
        if transform.forbids_fallback and result.outcome == "fallback":
            note = "This name forbids the fallback, so it counts as an error."
            return replace(result, outcome="raises", notes=(*result.notes, note), in_a_loop=False)
        return result

    def _real_run(self, call: BatchedCall, problem: Problem) -> tuple[Observation, bool]:
        """The run that decides the outcome, and whether the polyfill made a loop of it."""
        modules, run = len(sys.modules), dataclasses.replace(problem, reset=call.reset).run
        with self._rules() as block:
            seen, seconds = _timed(lambda: watch(run, self.subject.places), call)
        # A first run's time counts only if it is long, and no import or start of a device was part of it.
        counts = len(sys.modules) == modules and all(tensor.is_cpu for tensor in call.tensors)
        self._seconds[call.transform.name] = seconds if counts and seconds > _TIMED_SECONDS else None
        self.rules_used.update(dict.fromkeys(block.used if block else ()))
        return seen, bool(block and LAST_RESORT in block.used and not seen.error)

    def _result(self, transform: Transform) -> TransformResult:
        call, problem = self.problem(transform)
        compiles = Step.COMPILE in transform.steps
        with counting_graph_breaks() if compiles else contextlib.nullcontext(list[str]()) as breaks:
            run, in_a_loop = self._real_run(call, problem)
        blame = Blame(self.subject, call, lambda: self._collect(call), self._sound[transform.name])
        if compiles and (error := error_of(run)):
            eager = self._result(transform.eager()) if transform.eager().levels else TransformResult("works")
            if eager.outcome == "raises":
                return replace(eager, notes=("It raises without compile too.",))
            blockers = [blame.of_compiler(error), *(replace(later, evidence="predicted") for later in eager.blockers)]
            return TransformResult("raises", merged(blockers), notes=("It runs without compile.",))
        with contextlib.nullcontext() if compiles else without_compiling():
            # What fell back in an attempt that the polyfill gave up is no part of the loop's cost.
            blockers = blame.blockers(run) if run.failures and not in_a_loop else []
            result = TransformResult(
                "fallback" if in_a_loop else outcome_of(run), merged(blockers), in_a_loop=in_a_loop
            )
            if run.error:
                return result
            judgement = Judge(every_member=self.every_member)(problem, run.value)
            whole, culprits = judgement.mismatch, []
            if whole or judgement.reason in _HIDES_A_CALL:
                culprits = blame.culprits(whole, is_custom if judgement.references and not whole else None)
            elif judgement.reason is Reason.NOT_FINITE:
                # A transform inside the function may have made the NaN, and then made it in the reference too.
                culprits = blame.culprits(None, lambda call: bool(call.inner_steps))
            if culprits:
                as_a_whole = (f"As a whole, {whole.describe()}.",) if whole else ()
                return TransformResult("wrong", merged(culprits + blockers), notes=as_a_whole)
            if whole and judgement.failure:
                wrong = blocker_of(judgement.failure, transform, self.subject.home, None)
                return TransformResult("wrong", merged([wrong, *blockers]))
            notes = [*([IN_A_LOOP] if in_a_loop else []), *self._notes(call, blame, judgement, run)]
        if breaks:
            notes.append(f"torch.compile broke the graph, so some or all of it ran eagerly: {breaks[0]}")
        return replace(result, compared_with=tuple(map(str, judgement.references)), notes=tuple(notes))

    def _notes(self, call: BatchedCall, blame: Blame, judgement: Judgement, run: Observation) -> Iterator[str]:
        if not_finite := remarks.not_finite(self.subject, call, run.value.outputs):
            yield not_finite
        elif judgement.reason in (Reason.DELIBERATE, Reason.MODES_DIFFER):
            yield _sentence(judgement.reason, remarks.place_of_cut(judgement.detail, blame.calls))
        elif judgement.reason:
            yield _sentence(judgement.reason, judgement.detail)
        if all_zero := remarks.all_zero(call, run.value.outputs):
            yield all_zero
        if judgement.references and (size := max(call.batch_sizes, default=0)) > MAX_LOOPED_SAMPLES:
            yield f"The loop covered {MAX_LOOPED_SAMPLES} of the {size:,} samples."

    def cost(self, name: str, with_loop: bool = True) -> FallbackCost:
        with self._rules():
            call, problem = self.problem(self.transforms[name])
            seconds = self._seconds.get(name) or _seconds_of(dataclasses.replace(problem, reset=call.reset).run, call)
            return FallbackCost(seconds, _loop_seconds(problem, call) if with_loop else None)

    def difference_from(self, original: "TransformRunner") -> str:
        """How the plain outputs differ from those without this setup's switches, if they do beyond rounding."""

        def outputs(runner: TransformRunner) -> Any:
            with without_compiling():
                return observe(lambda: self.subject.call(runner.setup).plain().outputs).value

        if (
            self.subject.is_random
            or not self.setup.switches_off
            or None in (new := outputs(self), old := outputs(original))
        ):
            return ""
        comparison = compare(new, old)
        differs = comparison.different and compare(outputs(original), old).same
        return f"Without any transform, an output is now {comparison.detail}." if differs else ""

    def export_outcome(self) -> Outcome:
        """With no blame and no comparison."""
        with self._rules():
            return outcome_of(run_export(self.subject, self.setup))

    def _export_result(self) -> TransformResult:
        run = run_export(self.subject, self.setup)
        if error := error_of(run):
            descent = Descent(self.subject, self.setup)
            self.exports = descent.exports
            return TransformResult("raises", merged(descent.blockers(error)))
        self.exports = {"": True}
        judgement = judge_export(self.subject, self.setup, run.value)
        if judgement.mismatch and judgement.failure:
            return TransformResult("wrong", (blocker_of(judgement.failure, EXPORT, self.subject.home, None),))
        notes = (_sentence(judgement.reason, judgement.detail),) if judgement.reason else ()
        return TransformResult("works", compared_with=tuple(map(str, judgement.references)), notes=notes)


def _sentence(reason: Reason, detail: str) -> str:
    clause = describe_reason(reason, detail)
    return f"{clause[0].upper()}{clause[1:]}."


def _timed(work: Callable[[], Any], call: BatchedCall) -> tuple[Any, float]:
    start = time.perf_counter()
    value = work()
    for device in {tensor.device for tensor in call.tensors if tensor.device.type != "cpu"}:
        getattr(torch.get_device_module(device), "synchronize", int)()
    return value, time.perf_counter() - start


def _seconds_of(work: Callable[[], Any], call: BatchedCall) -> float:
    """The least wall time of a few runs, less that of resetting the model, with which each run starts."""

    def least(work: Callable[[], Any]) -> float:
        times: list[float] = []
        while len(times) < _MOST_TIMED_RUNS and sum(times) < _TIMED_SECONDS:
            times.append(_timed(lambda: observe(work), call)[1])
        return min(times)

    total = least(work)
    return max(total - least(call.reset), total / 10)


def _loop_seconds(problem: Problem, call: BatchedCall) -> float | None:
    """The time of one iteration, times their number. None where the outermost step batches nothing."""
    step, inner = problem.step, problem.inner
    assert inner
    if isinstance(step, Vmap):
        count, one = step.size, inner
    elif isinstance(step, Jacobian):
        count = sum(tensor.numel() for tensor in (step.primals(inner) if step.is_forward else inexact(inner.templates)))
        one = (Jvp if step.is_forward else Vjp)(step.wrt).apply(inner)
    else:
        return None

    def iteration() -> Any:
        has_vmap = any(isinstance(level.step, Vmap) for level in one.chain)
        if isinstance(one.step, Grad | Vjp) and one.inner and not has_vmap:
            return by_autograd(one.inner, one.step.indices(one.inner), one.step.cotangents(one))
        return one.call(one.inputs)

    return count * _seconds_of(iteration, call)
