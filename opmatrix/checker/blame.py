"""Joining what a real run showed with what replays of its calls predict."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch

from opmatrix.checker.events import Event, Run
from opmatrix.checker.findings import Blocker
from opmatrix.checker.places import Site
from opmatrix.checker.problem import Problem
from opmatrix.checker.recording import Call, Recorder, Recording
from opmatrix.checker.references import Judgement, looped_samples
from opmatrix.checker.replay import has_surrogate_gradient, judge_call, kernel_behind, predict
from opmatrix.checker.subject import Subject
from opmatrix.checker.transforms import Transform
from opmatrix.internals.instruments import FAST_PATH_KERNELS
from opmatrix.model.causes import Cause
from opmatrix.model.names import aten_base_name


class _Prediction(NamedTuple):
    step: int
    call: Call
    site: Site
    event: Event


class Blame:
    """The blockers of one problem, under any transform."""

    def __init__(self, subject: Subject, problem: Problem, record: Callable[[], Recording]) -> None:
        self._subject = subject
        self._problem = problem
        self._record = record
        self._kernels: dict[tuple[Call, str], str | None] = {}

    @cached_property
    def recording(self) -> Recording:
        return self._record()

    def blockers(self, transform: Transform, run: Run) -> list[Blocker]:
        """The real run has the last word: what it passed without trouble is not predicted."""
        steps = self.recording.steps
        predictions = self._predict(transform, steps, values=run.error is not None)
        if transform.batched and run.error and any(each.event.cause == "data_dependent" for each in predictions):
            predictions += self._predict(transform, self._other_branches(), start=len(steps))
        found: list[Blocker] = []
        confirmed: set[int] = set()
        for event in run.events:
            matches = [each for each in predictions if _explains(each, event)]
            if event is run.error:
                matches = matches[-1:] if event.trail.backward else matches[:1]
            confirmed.update(map(id, matches))
            found += [self._blocker(each, observed=True) for each in matches] or [self._unexplained(event)]
        if run.error is None:
            return found
        passed = self._steps_passed(run.error)
        found += self._on_fast_path(run.error)
        found += [
            self._blocker(each, observed=False)
            for each in predictions
            if id(each) not in confirmed
            and (each.event.trail.backward or each.event.outcome == "wrong" or each.step >= passed)
        ]
        return found

    def _predict(
        self, transform: Transform, steps: list[tuple[Call, Site]], start: int = 0, values: bool = False
    ) -> list[_Prediction]:
        self._problem.reset()
        calls = dict.fromkeys(call for call, _ in steps)
        events = {call: predict(call, transform, self._problem.randomness, values) for call in calls}
        return [
            _Prediction(step, call, site, event)
            for step, (call, site) in enumerate(steps, start)
            for event in events[call]
        ]

    def _other_branches(self) -> list[tuple[Call, Site]]:
        """Calls on lines that only other samples reach."""
        known = {site for _, site in self.recording.steps}
        recorder = Recorder(self._subject)
        for sample in looped_samples(self._problem.batch_size)[1:]:
            recorder.record(self._problem, sample)
        return [step for step in recorder.recording.steps if step[1] not in known]

    def _steps_passed(self, error: Event) -> int:
        steps = self.recording.steps
        if error.trail.backward:
            return len(steps)
        return next((index for index, (_, site) in enumerate(steps) if site == error.trail.site), 0)

    def _blocker(self, prediction: _Prediction, observed: bool) -> Blocker:
        call, event = prediction.call, prediction.event
        if not event.kernel and not event.trail.backward and (call, event.cause) not in self._kernels:
            self._kernels[call, event.cause] = kernel_behind(call, event.cause)
        operator = self._layer_at(prediction.site) if event.cause == "fast_path" else call.operator
        return event.blocker(prediction.site, operator, observed, self._kernels.get((call, event.cause)))

    def _layer_at(self, site: Site) -> str | None:
        """The public name for a fast path, whose own function is private."""
        classes = () if site.module is None else type(self._subject.places.modules[site.module]).__mro__
        return next((f"nn.{each.__name__}" for each in classes if each.__module__.startswith("torch.nn.")), None)

    def _unexplained(self, event: Event) -> Blocker:
        """A blocker from the stack alone."""
        site = event.trail.site if event.trail.site.where else self._subject.places.definition(self._subject.target)
        operator = self._layer_at(site) if event.cause == "fast_path" else operator_at(event, self.recording)
        return event.blocker(site, operator, observed=True)

    def _on_fast_path(self, error: Event) -> list[Blocker]:
        """The other layers that take the fast path on which the run stopped."""
        if error.cause != "fast_path":
            return []
        with _hidden_modes():
            steps = Recorder(self._subject).record(self._problem, track=False).steps
        sites = [site for call, site in steps if f"aten::{call.operator}" == error.kernel in FAST_PATH_KERNELS]
        return [error.blocker(site, self._layer_at(site), observed=False) for site in sites]

    def culprits(self, transform: Transform, whole: Judgement, random: bool = False) -> list[Blocker]:
        """The calls that are wrong by themselves, once the whole result has missed a reference.

        When that may be down to `random` numbers alone, one call of each kind is tried.
        """
        bent = self.recording.bends_gradients is not None
        only_custom = whole.autograd_agrees and bent
        if only_custom and not any(call.custom for call, _ in self.recording.steps):
            return []
        indices = looped_samples(self._problem.batch_size) or [0]
        runs = [Recorder(self._subject, every_value=not random).record(self._problem, index).steps for index in indices]
        self._problem.reset()
        found = []
        judged: dict[Call, Judgement] = {}
        for same_step in zip(*runs, strict=False):
            call, site = same_step[0]
            if (only_custom and not call.custom) or not call.tensors:
                continue
            if call not in judged:
                samples = [each for each, _ in same_step]
                judged[call] = judge_call(samples, transform, self._problem.randomness, call.custom or not random)
            own = judged[call]
            # Where the model bends gradients on purpose, the whole was bound to miss its finite differences.
            if own.miss and (own.certain or (not has_surrogate_gradient(call) if call.custom else not bent)):
                found.append(wrong_result(site, own.miss, call.operator, kernel_behind(call, "wrong_result")))
        return found


def wrong_result(site: Site, miss: str, operator: str | None = None, kernel: str | None = None) -> Blocker:
    return Blocker(operator, kernel, site.module, site.where, Cause.WRONG_RESULT, "wrong", "observed", False, miss)


def operator_at(event: Event, recording: Recording) -> str | None:
    """The operator behind an event that no replay explains, if the stack, the kernel or the line tells."""
    base = aten_base_name(event.kernel) if event.kernel else None
    on_line = {call.operator for call, site in recording.steps if site == event.trail.site and call.operator}
    named = [each for each in on_line if each.rpartition(".")[2] == base]
    if event.cause == "mutation" and not named:
        named = sorted(each for each in on_line if each.endswith("_"))
    return event.trail.operator or (named[0] if named else on_line.pop() if len(on_line) == 1 else None)


def _explains(prediction: _Prediction, event: Event) -> bool:
    guess, trail = prediction.event, event.trail
    if (guess.outcome, guess.cause, guess.kernel) != (event.outcome, event.cause, event.kernel):
        return False
    if trail.backward or guess.trail.backward:
        return trail.backward == guess.trail.backward
    if trail.site == Site():  # the fallback of a custom operator is announced only when the run is over
        return True
    # Inside an autograd.Function, the stack goes on below the line that called it.
    return prediction.site == trail.site or (prediction.call.custom and prediction.site.where in trail.lines)


@contextlib.contextmanager
def _hidden_modes() -> Iterator[None]:
    """torch's attention layers leave their fast path when they notice a mode."""
    original = torch.overrides.has_torch_function
    torch.overrides.has_torch_function = lambda args: False
    try:
        yield
    finally:
        torch.overrides.has_torch_function = original
