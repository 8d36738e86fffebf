"""The outcome of each transform for one way of running the model."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from opmatrix.checker import remarks
from opmatrix.checker.blame import Blame
from opmatrix.checker.calls import CallRecording
from opmatrix.checker.checked import CheckedModel, Setup
from opmatrix.checker.events import WatchedRun, merged, watch, wrong_result
from opmatrix.checker.exporting import Descent, judge_export, run_export
from opmatrix.checker.findings import Blocker, FallbackCost, Outcome, TransformResult
from opmatrix.checker.invocation import Invocation, Plan, flat_outputs
from opmatrix.checker.limits import EXPORT
from opmatrix.checker.patching import quiet_compiler
from opmatrix.checker.recording import Recorder
from opmatrix.checker.timing import loop_seconds, seconds_of, timed
from opmatrix.engine.compare import compare
from opmatrix.engine.direct import MAX_LOOPED_SAMPLES
from opmatrix.engine.judge import Judge
from opmatrix.engine.judgement import Judgement
from opmatrix.engine.observe import observe
from opmatrix.engine.problem import Problem
from opmatrix.internals.instruments import counting_graph_breaks, without_compiling
from opmatrix.model.causes import Reason, describe_reason
from opmatrix.model.transforms import Step
from opmatrix.polyfills.switch import polyfill

# With these, the whole result can hide a wrong call.
_HIDES_A_CALL = (Reason.DELIBERATE, Reason.MODES_DIFFER, Reason.RANDOM, Reason.TYPES_ONLY, Reason.SLIGHT)


class CheckOptions(NamedTuple):
    plans: Mapping[str, Plan]
    backend: str
    max_jacobian: int


class TransformChecker:
    def __init__(self, checked: CheckedModel, setup: Setup, options: CheckOptions) -> None:
        self.checked = checked
        self.setup = setup
        self.options = options
        self.exports: dict[str, bool] = {}
        self.rules_used: dict[str, None] = {}
        self._recordings: dict[object, CallRecording] = {}
        self._seconds: dict[str, float | None] = {}
        self._original: TransformChecker | None = None
        self._sound: dict[str, set[object]] = defaultdict(set)

    def with_setup(self, setup: Setup) -> "TransformChecker":
        other = TransformChecker(self.checked, setup, self.options)
        # A call that one fix makes sound is not sound under another, so each starts from the model without any.
        other._original = self._original or self
        other._sound.update((name, set(calls)) for name, calls in other._original._sound.items())
        return other

    @contextlib.contextmanager
    def _set_up(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for context in self.setup.contexts:
                stack.enter_context(context())
            block = stack.enter_context(polyfill(*self.setup.rules)) if self.setup.rules else None
            yield
            self.rules_used.update(dict.fromkeys(block.used if block else ()))

    def problem(self, plan: Plan) -> tuple[Invocation, Problem]:
        checked, invocation = self.checked, self.checked.invocation(self.setup, plan)

        def reset() -> None:
            invocation.reset()
            # Under reverse mode attention leaves its fast path, which treats padding differently. So must a reference.
            if plan.differentiates:
                torch.backends.mha.set_fastpath_enabled(False)

        finish = checked.loss_of if plan.of_loss else flat_outputs
        plain = invocation.plain(finish, reset=reset, is_random=checked.is_random)
        with without_compiling():
            if observe(lambda: plain.outputs).error:  # it needs more than one sample, which the real run will show
                plain = dataclasses.replace(plain, output_types=finish(checked.invocation(self.setup).run()))
        return invocation, invocation.transformed(plan, plain, self.setup.randomness, *self.options[1:])

    def _real_run(self, invocation: Invocation, problem: Problem) -> Callable[[], Any]:
        return dataclasses.replace(problem, reset=invocation.reset).run

    def _recording(self, invocation: Invocation, plan: Plan) -> CallRecording:
        key = (plan.batching, plan.differentiates)
        if key not in self._recordings:
            recording = Recorder(self.checked).record(invocation)
            if recording.error and Step.VMAP in plan.batching:
                # A model that needs more than one sample still shows its later blockers on the whole batch.
                whole = self.checked.invocation(self.setup, Plan.named("vjp") if plan.differentiates else None)
                first = len(whole.tensors) - len(self.checked.inputs)
                batched = {index for index, dim in enumerate(self.checked.levels[0], first) if dim is not None}
                recording = Recorder(self.checked).record(whole, batched=batched)
            self._recordings[key] = recording
        return self._recordings[key]

    def result(self, name: str, judged: bool = True) -> TransformResult:
        """Without `judged`, no values are compared."""
        with self._set_up():
            plan = self.options.plans[name]
            with quiet_compiler() if Step.COMPILE in plan.steps else contextlib.nullcontext():
                result = self._export_result() if name == EXPORT else self._result(plan, judged)
        strict = "fast_" in name and result.outcome == "fallback"
        note = "This name forbids the fallback, so it counts as an error."
        return replace(result, outcome="raises", notes=(*result.notes, note)) if strict else result

    def _result(self, plan: Plan, judged: bool) -> TransformResult:
        invocation, problem = self.problem(plan)
        compiles = Step.COMPILE in plan.steps
        with contextlib.ExitStack() as stack:
            breaks = stack.enter_context(counting_graph_breaks()) if compiles else []
            real_run = self._real_run(invocation, problem)
            run, self._seconds[plan.name] = timed(lambda: watch(real_run, self.checked.places), invocation)
        options = (self.setup.randomness, self.options.backend)
        blame = Blame(
            self.checked, invocation, plan, options, lambda: self._recording(invocation, plan), self._sound[plan.name]
        )
        if compiles and run.error:
            eager = self._result(plan.eager(), judged) if plan.eager().planned else TransformResult("works")
            if eager.outcome == "raises":
                return replace(eager, notes=("It raises without compile too.",))
            blockers = [
                blame.of_compiler(run.error),
                *(replace(later, evidence="predicted") for later in eager.blockers),
            ]
            return TransformResult("raises", merged(blockers), notes=("It runs without compile.",))
        with contextlib.nullcontext() if compiles else without_compiling():
            blockers = blame.blockers(run, judged) if run.events else []
            if run.error or not judged:
                return TransformResult(run.outcome, merged(blockers))
            judgement = Judge()(problem, run.value)
            if culprits := self._culprits(plan, blame, judgement):
                miss = judgement.mismatch.describe() if judgement.mismatch else ""
                whole = "" if culprits[0].message.endswith(miss) else f"As a whole, {miss}."
                return TransformResult("wrong", merged(culprits + blockers), notes=(whole,) if whole else ())
            notes = self._notes(invocation, blame, judgement, run)
        if breaks:
            notes.append(f"torch.compile broke the graph, so some or all of it ran eagerly: {breaks[0]}")
        references = tuple(map(str, judgement.references))
        return TransformResult(run.outcome, merged(blockers), compared_with=references, notes=tuple(notes))

    def _culprits(self, plan: Plan, blame: Blame, judgement: Judgement) -> list[Blocker]:
        if judgement.mismatch:
            return blame.culprits(judgement.mismatch) or [self._wrong_as_a_whole(plan.name, judgement)]
        if judgement.reason in _HIDES_A_CALL:
            return blame.culprits(None, only_custom=bool(judgement.references))
        return []

    def _wrong_as_a_whole(self, name: str, judgement: Judgement) -> Blocker:
        assert judgement.mismatch
        places = self.checked.places
        return wrong_result(judgement.mismatch.describe()).blocker(
            places, name, places.definition(self.checked.target), None
        )

    def _notes(self, invocation: Invocation, blame: Blame, judgement: Judgement, run: WatchedRun) -> list[str]:
        notes = []
        if not_finite := remarks.not_finite(self.checked, invocation, run.value.outputs):
            notes.append(not_finite)
        elif judgement.reason:
            detail = judgement.detail
            if judgement.reason in (Reason.DELIBERATE, Reason.MODES_DIFFER):
                detail = remarks.place_of_cut(detail, blame.recording)
            notes.append(_sentence(describe_reason(judgement.reason, detail)))
        if judgement.references and (size := max(invocation.batch_sizes, default=0)) > MAX_LOOPED_SAMPLES:
            notes.append(f"The loop covered {MAX_LOOPED_SAMPLES} of the {size:,} samples.")
        return notes

    def cost(self, name: str, with_loop: bool = True) -> FallbackCost:
        with self._set_up():
            invocation, problem = self.problem(self.options.plans[name])
            seconds = self._seconds.get(name) or seconds_of(self._real_run(invocation, problem), invocation)
            return FallbackCost(seconds, loop_seconds(problem, invocation) if with_loop else None)

    def difference_from(self, original: "TransformChecker") -> str:
        """How the plain outputs differ from those without this setup, if they do beyond rounding."""

        def outputs(checker: TransformChecker) -> Any:
            with checker._set_up(), without_compiling():
                return observe(lambda: self.checked.invocation(checker.setup).plain().outputs).value

        if self.checked.is_random or (new := outputs(self)) is None or (old := outputs(original)) is None:
            return ""
        comparison = compare(new, old)
        differs = comparison.different and compare(outputs(original), old).same
        return f"Without any transform, an output is now {comparison.detail}." if differs else ""

    def outcome(self, name: str) -> Outcome:
        """Of the real run alone, with no blame and no comparison."""
        with self._set_up(), quiet_compiler():
            if name == EXPORT:
                return run_export(self.checked, self.setup).outcome
            return watch(self._real_run(*self.problem(self.options.plans[name])), self.checked.places).outcome

    def _export_result(self) -> TransformResult:
        run = run_export(self.checked, self.setup)
        if run.error:
            descent = Descent(self.checked, self.setup)
            self.exports = descent.exports
            return TransformResult("raises", merged(descent.blockers(run.error)))
        self.exports = {"": True}
        judgement = judge_export(self.checked, self.setup, run.value)
        if judgement.mismatch:
            return TransformResult("wrong", merged([self._wrong_as_a_whole(EXPORT, judgement)]))
        notes = (_sentence(describe_reason(judgement.reason, judgement.detail)),) if judgement.reason else ()
        return TransformResult("works", compared_with=tuple(map(str, judgement.references)), notes=notes)


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
