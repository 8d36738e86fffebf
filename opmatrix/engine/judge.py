"""The judge, which decides whether a transform's result is right.

It runs the outermost step, judges the levels inside it, and then compares the result with that step's reference: a
loop for `vmap`, finite differences for a derivative, and the eager run for anything else. Inner levels come first,
since a reference is computed from them: a loop over a wrong gradient would confirm a wrong `vmap(grad)`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from opmatrix.engine import scripts
from opmatrix.engine.call import attempt
from opmatrix.engine.compare import compare, compare_types, identical, tolerance_for
from opmatrix.engine.derivative_steps import Derivative, Loss
from opmatrix.engine.derivatives import judge_derivative
from opmatrix.engine.direct import EAGER, LOOP, is_close_enough, judge_directly, loop_source, members_of, wrong_result
from opmatrix.engine.judgement import FailedRun, Judgement, Mismatch, Observation, Status, inconclusive, observe, passed
from opmatrix.engine.problem import Problem, Result
from opmatrix.engine.steps import Vmap
from opmatrix.model.causes import Reason, Reference
from opmatrix.model.messages import brief

Guard = Callable[[Callable[[], Any], Callable[[], str]], Any]
_SMALL = 2000
"""Up to this many input elements, the inner steps are judged at every member of a batch, and beyond at the first."""
_NO_DERIVATIVE = (Reason.UNSTEADY, Reason.NOT_FINITE, Reason.REPEATED_INDICES, Reason.LAYOUT)


class Judge:
    """Call it on a transformed problem to get a `Judgement`. Running out of memory raises OutOfMemory.

    With `search`, the inputs are samples in a search for faults, so the judge follows up small errors and may try
    other points. Without it they are a user's own, and ordinary autograd is consulted too. `guard(run, script)` wraps
    each run of a transform, which lets the probe tell a crash in a transform from one in a reference. Without
    `every_member`, the transforms inside a vmap are judged at its first sample only. The loop covers the others.
    """

    def __init__(self, search: bool = False, guard: Guard | None = None, every_member: bool = True) -> None:
        self.search = search
        self._every_member = every_member and not search
        self._guard = guard
        self._judged: WeakKeyDictionary[Problem, Judgement] = WeakKeyDictionary()

    def __call__(self, problem: Problem, result: Result | None = None) -> Judgement:
        """`result` is that of `problem.run()`, if the caller has run it."""
        if result is not None:
            return self._judge(problem, Observation(result))
        if problem not in self._judged:
            self._judged[problem] = self._judge(problem, self._run(problem))
        return self._judged[problem]

    def result_of(self, problem: Problem) -> Result | None:
        """Run a transform without judging it. None if it raises."""
        result: Result | None = self._run(problem).value
        return result

    def _run(self, problem: Problem) -> Observation:
        if self._guard is None:
            return observe(problem.run)
        run: Observation = self._guard(
            lambda: observe(problem.run), lambda: scripts.write_script(problem, [problem.call_source])
        )
        return run

    def _judge(self, problem: Problem, run: Observation) -> Judgement:
        # An error while judging comes from a reference, and says nothing about the transform.
        seen = observe(lambda: self._raised(problem, run.error) if run.error else self._returned(problem, run.value))
        judgement: Judgement = seen.value or inconclusive(Reason.NO_REFERENCE, brief(seen.error or "", 100))
        if not run.fallbacks:
            return judgement
        script = partial(scripts.showing_fallback, problem) if problem.plain.source else str
        return replace(judgement, fallback=FailedRun.fell_back(run.fallbacks, script=script))

    def _raised(self, problem: Problem, error: Exception) -> Judgement:
        """An error counts against `vmap` only if a loop over the same batch works."""
        assert problem.inner
        before = [f"{problem.inner.call_source}  # works"]
        if isinstance(problem.step, Vmap):
            if attempt(lambda: [member.outputs for _, member in members_of(problem)]) is None:
                return inconclusive(Reason.LOOP_FAILS)
            before = [loop_source(problem)]
        elif problem.inner.step:
            before = []
        script = scripts.showing_error(problem, error, before) if problem.plain.source else str
        return Judgement(Status.RAISED, failure=FailedRun.raised(error, script=script))

    def _returned(self, problem: Problem, result: Result) -> Judgement:
        inner = self._judge_inner(problem)
        if inner and inner.status is Status.WRONG:
            return inner
        if isinstance(problem.step, Derivative):
            judgement = judge_derivative(problem, result, self)
            if inner and inner.reason in _NO_DERIVATIVE and judgement.mismatch:
                # Where the inner derivative does not exist, neither does this one.
                return judgement if judgement.mismatch.comparison.of_types else inconclusive(inner.reason)
        elif isinstance(problem.step, Vmap):
            judgement = self._against_loop(problem, problem.step, result)
        else:
            judgement = judge_directly(problem, result, EAGER, self)
        if inner and judgement.status is Status.PASSED:
            if inner.reason is Reason.NOT_REPRODUCED:
                return inner
            if judgement.reason is None and inner.reason in (Reason.DELIBERATE, Reason.MODES_DIFFER):
                return replace(judgement, reason=inner.reason, detail=inner.detail)
        return judgement

    def _judge_inner(self, problem: Problem) -> Judgement | None:
        """Judge the next transform inside the outermost one. None if only the plain function is left."""
        inner = problem.inner
        while inner and isinstance(inner.step, Loss):
            inner = inner.inner
        if inner is None or inner.step is None:
            return None
        judgement = self(inner)
        is_small = sum(tensor.numel() for tensor in inner.inputs) <= _SMALL
        if isinstance(problem.step, Vmap) and is_small and self._every_member and judgement.status is not Status.WRONG:
            others = (self(member) for position, member in members_of(problem) if position)
            return next((other for other in others if other.status is Status.WRONG), judgement)
        return judgement

    def _against_loop(self, problem: Problem, step: Vmap, result: Result) -> Judgement:
        assert problem.inner
        if not (sizes := [output.shape[0] for output in result.outputs]) or set(sizes) != {step.size}:
            types = compare_types(result.outputs, problem.templates)
            return wrong_result(Mismatch(problem, Reference.LOOP, types), LOOP.ending(problem), tolerance_for())
        judgement = self._against_members(problem, step, result) or judge_directly(problem, result, LOOP, self)
        if judgement.status is not Status.PASSED:
            return judgement
        if not any(output.numel() for output in result.outputs):
            return inconclusive(Reason.EMPTY)
        first, *others = step.members or (None,)
        if first and problem.has_values and all(all(map(identical, first.inputs, o.inputs)) for o in others):
            return inconclusive(Reason.ALIKE)  # a rule that mixed up equal members would pass too
        return judgement

    def _against_members(self, problem: Problem, step: Vmap, result: Result) -> Judgement | None:
        """Pass if the result matches the cached outputs of the step's `members`. None means that a loop must decide."""
        if not step.members or not problem.has_values:
            return None
        expected = [torch.stack(outputs) for outputs in zip(*(member.outputs for member in step.members), strict=True)]
        return passed(Reference.LOOP) if is_close_enough(compare(result.outputs, expected), self) else None
