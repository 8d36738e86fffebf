"""Joining what a real run showed with what replays of its calls predict."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch

from opmatrix.checker.calls import CallRecording, RecordedCall, stand_in
from opmatrix.checker.checked import CheckedModel
from opmatrix.checker.events import Event, WatchedRun, wrong_result
from opmatrix.checker.findings import Blocker
from opmatrix.checker.invocation import Invocation, Plan
from opmatrix.checker.patching import patched
from opmatrix.checker.places import Site, Trail
from opmatrix.checker.recording import Recorder
from opmatrix.checker.replay import followed, judge_call, kernel_behind, predict
from opmatrix.engine.direct import looped_samples
from opmatrix.engine.judgement import Mismatch
from opmatrix.internals.instruments import FAST_PATH_KERNELS
from opmatrix.model.causes import Cause, Reason
from opmatrix.model.names import aten_base_name

_LARGE = 1_000_000
"""Elements. A call with more is replayed only where an error, a warning or a wrong result asks for it."""
_MOST_COMPILED = 12


class _Prediction(NamedTuple):
    step: int
    call: RecordedCall
    site: Site
    event: Event


class Blame:
    """The blockers of one transform."""

    def __init__(
        self,
        checked: CheckedModel,
        invocation: Invocation,
        plan: Plan,
        options: tuple[str, str],
        record: Callable[[], CallRecording],
        sound: set[object],
    ) -> None:
        """`sound` holds the kinds of call that were replayed without trouble, which a fix's trial need not repeat."""
        self._sound = sound
        self._checked = checked
        self._invocation = invocation
        self._plan = plan
        self._randomness, self._backend = options
        self._record = record
        self._kernels: dict[tuple[RecordedCall, Cause], str | None] = {}
        self._replayed: dict[RecordedCall, tuple[Event, ...]] = {}

    @cached_property
    def recording(self) -> CallRecording:
        return self._record()

    def blockers(self, run: WatchedRun, values: bool) -> list[Blocker]:
        """The real run has the last word: what it passed without trouble is not predicted."""
        predictions = self._predictions(run, values)
        found: list[Blocker] = []
        confirmed: set[int] = set()
        for event in run.events:
            matches = [prediction for prediction in predictions if _explains(prediction, event)]
            if event is run.error:
                matches = matches[-1:] if event.trail.backward else matches[:1]
            confirmed.update(map(id, matches))
            found += [self._blocker(match._replace(event=event), True) for match in matches] or [
                self._unexplained(event)
            ]
        if run.error is None:
            return found
        passed = self._steps_passed(run.error)
        found += self._on_fast_path(run.error)
        found += [
            self._blocker(later, observed=False)
            for later in predictions
            if id(later) not in confirmed
            and (later.event.trail.backward or later.event.outcome == "wrong" or later.step >= passed)
        ]
        return found

    def _predictions(self, run: WatchedRun, values: bool) -> list[_Prediction]:
        steps = self.recording.steps
        if run.error is None:
            sites = {event.trail.site for event in run.events}
            few = self._predict([step for step in steps if step[1] in sites or _size(step[0]) <= _LARGE])
            explained = all(any(_explains(prediction, event) for prediction in few) for event in run.events)
            return few if explained else self._predict(steps)
        found = self._predict(steps, values=values)
        if self._plan.batching and any(prediction.event.cause is Cause.DATA_DEPENDENT for prediction in found):
            found += self._predict(self._other_branches(), start=len(steps))
        return found

    def _predict(
        self, steps: list[tuple[RecordedCall, Site]], start: int = 0, values: bool = False
    ) -> list[_Prediction]:
        self._invocation.reset()
        for call, _ in steps:
            if call not in self._replayed:
                known = call.key in self._sound
                self._replayed[call] = () if known else predict(call, self._plan.eager(), self._randomness, values)
                if call.key and not self._replayed[call]:
                    self._sound.add(call.key)
        return [
            _Prediction(step, call, site, event)
            for step, (call, site) in enumerate(steps, start)
            for event in self._replayed[call]
        ]

    def _samples(self) -> list[int]:
        return looped_samples(max(self._invocation.batch_sizes, default=1))

    def _other_branches(self) -> list[tuple[RecordedCall, Site]]:
        """Calls on lines that only other samples reach."""
        known = {site for _, site in self.recording.steps}
        recorder = Recorder(self._checked)
        for sample in self._samples()[1:]:
            recorder.record(self._invocation, sample)
        return [step for step in recorder.recording.steps if step[1] not in known]

    def _steps_passed(self, error: Event) -> int:
        steps = self.recording.steps
        if error.trail.backward:
            return len(steps)
        return next((index for index, (_, site) in enumerate(steps) if site == error.trail.site), 0)

    def _blocker(self, prediction: _Prediction, observed: bool) -> Blocker:
        _, call, site, event = prediction
        if not event.kernel and not event.trail.backward and (call, event.cause) not in self._kernels:
            self._kernels[call, event.cause] = kernel_behind(call, event.cause)
        operator = self._layer_at(site) if event.cause is Cause.FAST_PATH else call.operator
        kernel, trigger = self._kernels.get((call, event.cause)), "autocast" * bool(call.autocast)
        return event.blocker(self._checked.places, self._plan.name, site, operator, observed, kernel, trigger)

    def _layer_at(self, site: Site) -> str | None:
        """The public name for a fast path, whose own function is private."""
        classes = () if site.module is None else type(self._checked.places.modules[site.module]).__mro__
        return next((f"nn.{cls.__name__}" for cls in classes if cls.__module__.startswith("torch.nn.")), None)

    def _unexplained(self, event: Event) -> Blocker:
        """A blocker from the stack alone."""
        places = self._checked.places
        site = event.trail.site if event.trail.site.where else places.definition(self._checked.target)
        operator = self._layer_at(site) if event.cause is Cause.FAST_PATH else operator_at(event, self.recording)
        return event.blocker(places, self._plan.name, site, operator)

    def of_compiler(self, error: Event) -> Blocker:
        """For an error that the eager run does not have: the first call that fails alone when it is compiled."""
        error = error._replace(trail=Trail())  # it is the compiler's stack

        def fails(call: RecordedCall) -> bool:
            events = predict(call, self._plan, self._randomness, False, self._backend)
            return any(event.error_type == error.error_type for event in events)

        places, first_sites = self._checked.places, dict(reversed(self.recording.steps))
        self._invocation.reset()
        if not fails(stand_in(torch.sin)):
            for call in list(dict(self.recording.steps))[:_MOST_COMPILED]:
                if fails(call):
                    return self._blocker(_Prediction(0, call, first_sites[call], error), observed=True)
        return error.blocker(places, self._plan.name, places.definition(self._checked.target), "compile")

    def _on_fast_path(self, error: Event) -> list[Blocker]:
        """The other layers that take the fast path on which the run stopped."""
        if error.cause is not Cause.FAST_PATH:
            return []
        # torch's attention layers leave their fast path when they notice a mode.
        with patched(torch.overrides, "has_torch_function", lambda args: False):
            steps = Recorder(self._checked).record(self._invocation, track=False).steps
        sites = [site for call, site in steps if f"aten::{call.operator}" == error.kernel in FAST_PATH_KERNELS]
        return [
            error.blocker(self._checked.places, self._plan.name, site, self._layer_at(site), False) for site in sites
        ]

    def culprits(self, whole: Mismatch | None, only_custom: bool = False) -> list[Blocker]:
        """The calls that are wrong by themselves. Unless the `whole` result is wrong, one of each kind is tried."""
        if only_custom and not any(map(_is_custom, dict(self.recording.steps))):
            return []
        samples = self._samples() if whole else self._samples()[:2]
        runs = [Recorder(self._checked, bool(whole)).record(self._invocation, index).steps for index in samples]
        self._invocation.reset()
        found, kinks, judged = [], [], {}
        for same_step in zip(*runs, strict=False):
            call, site = same_step[0]
            touched = self._plan.batching or call.inner_steps or followed(call, self._plan)
            worth_it = whole or _is_custom(call) or (not only_custom and _size(call) <= _LARGE)
            if not call.tensors or call.stands_in or not touched or not worth_it:
                continue
            if call not in judged:
                judged[call] = judge_call([same for same, _ in same_step], self._plan.eager(), self._randomness)
            if miss := judged[call].mismatch:
                found.append(self._blocker(_Prediction(0, call, site, wrong_result(miss.describe())), observed=True))
            elif whole and judged[call].reason in (Reason.UNSTEADY, Reason.NOT_FINITE):
                event = wrong_result(
                    f"it has no derivative at these values, which the function around it hides: {whole.describe()}"
                )
                kinks.append(_Prediction(0, call, site, event))
        return found or [self._blocker(kink, observed=True) for kink in kinks]


def _size(call: RecordedCall) -> int:
    return sum(tensor.numel() for tensor in call.tensors)


def _is_custom(call: RecordedCall) -> bool:
    return call.custom or (call.operator or "").startswith("ops.")


def operator_at(event: Event, recording: CallRecording) -> str | None:
    """The operator behind an event that no replay explains, if the stack, the kernel or the line tells."""
    base = aten_base_name(event.kernel) if event.kernel else None
    on_line = {call.operator for call, site in recording.steps if site == event.trail.site and call.operator}
    named = [operator for operator in on_line if operator.rpartition(".")[2] == base]
    if event.cause is Cause.MUTATION and not named:
        named = sorted(operator for operator in on_line if operator.endswith("_"))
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
