"""Finding every blocker of a transform, and the line of each.

torch stops at its first error, and the stack of a backward pass holds none of the user's lines. So blame has two
sources. The real run, which has no instruments, says what is true: its error and its fallbacks are the *observed*
blockers. Then the calls of a plain run are collected, and each kind of call is replayed alone under the transform.
A replay that fails in the same way as the real run tells which operator and line were behind it. A replay of a call
that the real run never reached gives a *predicted* blocker. A replay can fail for reasons of its own, so a prediction
is shown only if the failure arose in the call itself, or in a backward pass that the model's gradient goes through.

A wrong result has no stack at all. There each call is judged alone, at the values that it had in the model.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import msgspec
import torch

from opmatrix.checker.calls import CollectedCalls, Collector, OperatorCall, stand_in
from opmatrix.checker.places import Site, Trail, is_own_file
from opmatrix.checker.replay import error_of, followed, judge_call, kernel_behind, predict
from opmatrix.checker.subject import BatchedCall, CheckedModel
from opmatrix.engine.direct import looped_samples
from opmatrix.engine.judgement import FailedRun, Mismatch, Observation
from opmatrix.internals.instruments import FAST_PATH_KERNELS
from opmatrix.internals.lookup import patched
from opmatrix.model.advice import advise, routes_for
from opmatrix.model.causes import Cause, Reason, Reference
from opmatrix.model.checks import BlockedLine, Blocker, Outcome
from opmatrix.model.names import aten_base_name
from opmatrix.model.transforms import Transform, transform_named
from opmatrix.system.files import readable

_LARGE = 1_000_000
"""Elements. A call with more is replayed only where an error, a warning or a wrong result asks for it."""
_MOST_COMPILED = 12
_MOST_STEPS_SEARCHED = 600
"""How far the search for branches that only other samples take goes. A long run has seen most of its lines."""
_OUTCOMES: dict[Cause, Outcome] = {Cause.RAISES: "raises", Cause.FALLBACK: "fallback", Cause.WRONG_RESULT: "wrong"}
_CODE_PATTERNS = (Cause.RANDOMNESS, Cause.MUTATION, Cause.DATA_DEPENDENT, Cause.AUTOGRAD_FUNCTION)
"""The causes that lie in how code is written, whichever operator shows them."""


def outcome_of(run: Observation) -> Outcome:
    return _OUTCOMES[run.failures[0].cause] if run.failures else "works"


def blocker_of(
    failure: FailedRun,
    transform: Transform | str,
    site: Site,
    operator: str | None,
    observed: bool = True,
    kernel: str | None = None,
    trigger: str = "",
    routes: tuple[str, ...] = (),
) -> Blocker:
    """A failure at one line, with its advice."""
    trail, cause = failure.place or Trail(), failure.reason or failure.cause
    kernel, source = failure.kernel or kernel, site.line.source if site.line else ""
    if cause is Cause.FAST_PATH:  # the layer is its public name
        classes = site.layer.__mro__ if site.layer else ()
        operator = next((f"nn.{cls.__name__}" for cls in classes if cls.__module__.startswith("torch.nn.")), operator)
    advice = advise(
        trail.message,
        cause=cause,
        operator=operator,
        kernel=kernel,
        transform=transform,
        source="\n".join([source, trail.code, site.layer.__name__ if site.layer else ""]),
        trigger=trigger,
        routes=routes,
        in_library=site.line is not None and not is_own_file(site.line.file),
    )
    where = str(site.line) if site.line else None
    line = BlockedLine(where, operator, site.module, source, "observed" if observed else "predicted")
    return Blocker(
        operator=operator,
        kernel=kernel,
        module=site.module,
        where=where,
        cause=cause,
        outcome=_OUTCOMES[failure.cause],
        evidence=line.evidence,
        backward=trail.backward,
        message=readable(failure.message),
        modules=() if site.module is None else (site.module,),
        source=source,
        called_from=str(site.caller) if site.caller else None,
        called_from_source=site.caller.source if site.caller else "",
        advice=advice.sentences,
        advice_code=advice.code,
        topic=advice.topic,
        lines=(line,),
    )


def merged(blockers: Iterable[Blocker]) -> tuple[Blocker, ...]:
    """One entry for each cause, with all its lines. Errors come before fallbacks, and observed before predicted."""
    groups: dict[object, list[Blocker]] = {}
    for blocker in sorted(blockers, key=lambda one: (one.outcome == "fallback", one.evidence != "observed")):
        culprit = blocker.operator if blocker.cause is Cause.WRONG_RESULT else (blocker.operator, blocker.kernel)
        groups.setdefault((blocker.cause, None if blocker.cause in _CODE_PATTERNS else culprit), []).append(blocker)
    return tuple(map(_as_one, groups.values()))


def _as_one(group: list[Blocker]) -> Blocker:
    lines: dict[str | None, BlockedLine] = {}
    for line in (line for blocker in group for line in blocker.lines):
        lines.setdefault(line.where, line)
    return msgspec.structs.replace(
        group[0],
        modules=tuple(dict.fromkeys(name for blocker in group for name in blocker.modules)),
        advice=tuple(dict.fromkeys(sentence for blocker in group for sentence in blocker.advice)),
        lines=tuple(lines.values()),
    )


class _Prediction(NamedTuple):
    step: int
    call: OperatorCall
    site: Site
    failure: FailedRun


class Blame:
    """The blockers of one transform."""

    def __init__(
        self, subject: CheckedModel, call: BatchedCall, collect: Callable[[], CollectedCalls], sound: set[object]
    ) -> None:
        """`sound` holds the kinds of call that were replayed without trouble, which a fix's trial need not repeat."""
        self._subject = subject
        self._call = call
        self._transform = call.transform
        self._collect = collect
        self._sound = sound
        self._judged_operators: set[str | None] = set()
        self._kernels: dict[tuple[OperatorCall, Cause | None], str | None] = {}
        self._replayed: dict[OperatorCall, tuple[FailedRun, ...]] = {}

    @cached_property
    def calls(self) -> CollectedCalls:
        return self._collect()

    def blockers(self, run: Observation) -> list[Blocker]:
        """The real run has the last word: what it passed without trouble is not predicted."""
        predictions, error = self._predictions(run), error_of(run)
        found: list[Blocker] = []
        confirmed: set[int] = set()
        for failure in run.failures:
            matches = [prediction for prediction in predictions if _explains(prediction, failure)]
            if failure is error:
                matches = matches[-1:] if failure.place.backward else matches[:1]
            confirmed.update(map(id, matches))
            explained = [self._blocker(match._replace(failure=failure), observed=True) for match in matches]
            found += explained or [self._unexplained(failure)]
        if error is None:
            return found
        passed = self._steps_passed(error)
        later = [one for one in predictions if id(one) not in confirmed and self._is_established(one, passed)]
        return found + self._on_fast_path(error) + [self._blocker(one, observed=False) for one in later]

    def _is_established(self, prediction: _Prediction, passed: int) -> bool:
        """Whether the real run would meet this failure once its own error is gone."""
        step, _, _, failure = prediction
        if failure.mismatch or failure.place.backward:
            return step not in self.calls.off_the_graph
        return step >= passed and (failure.place.entered or failure.cause is Cause.FALLBACK)

    def _predictions(self, run: Observation) -> list[_Prediction]:
        steps = self.calls.steps
        if run.error is None:
            sites = {failure.place.site for failure in run.failures}
            few = self._predict(steps, lambda call, site: site in sites or _size(call) <= _LARGE)
            explained = all(any(_explains(prediction, failure) for prediction in few) for failure in run.failures)
            return few if explained else self._predict(steps)
        found = self._predict(steps, values=True)
        if self._transform.batched and any(one.failure.reason is Cause.DATA_DEPENDENT for one in found):
            found += self._predict(self._other_branches(), start=len(steps))
        return found

    def _predict(
        self,
        steps: list[tuple[OperatorCall, Site]],
        wanted: Callable[[OperatorCall, Site], bool] = lambda call, site: True,
        start: int = 0,
        values: bool = False,
    ) -> list[_Prediction]:
        self._call.reset()
        found = []
        for step, (call, site) in enumerate(steps, start):
            if call.key in self._sound or not wanted(call, site):
                continue
            if call not in self._replayed:
                # Judging costs many runs. Behind an error, one call of each of torch's operators is enough.
                is_first = call.operator not in self._judged_operators or is_custom(call)
                self._replayed[call] = predict(call, self._transform.eager(), values and is_first)
                if followed(call, self._transform):
                    self._judged_operators.add(call.operator)
            if call.key and not self._replayed[call]:
                self._sound.add(call.key)
            found += [_Prediction(step, call, site, failure) for failure in self._replayed[call]]
        return found

    def _samples(self) -> list[int]:
        return looped_samples(max(self._call.batch_sizes, default=1))

    def _other_branches(self) -> list[tuple[OperatorCall, Site]]:
        """Calls on lines that only other samples reach."""
        known = {site for _, site in self.calls.steps}
        collector = Collector(self._subject)
        for sample in self._samples()[1 : 1 + _MOST_STEPS_SEARCHED // max(len(self.calls.steps), 1)]:
            collector.collect(self._call, sample)
        return [step for step in collector.calls.steps if step[1] not in known]

    def _steps_passed(self, error: FailedRun) -> int:
        if error.place.backward:
            return len(self.calls.steps)
        return next((index for index, (_, site) in enumerate(self.calls.steps) if site == error.place.site), 0)

    def _blocker(self, prediction: _Prediction, observed: bool, routes: tuple[str, ...] = ()) -> Blocker:
        _, call, site, failure = prediction
        key, backward = (call, failure.reason), failure.place and failure.place.backward
        if not failure.kernel and not backward and key not in self._kernels:
            self._kernels[key] = kernel_behind(*key)
        site, trigger = site if site.line else self._subject.home, "autocast" if call.autocast else ""
        kernel = self._kernels.get(key)
        return blocker_of(failure, self._transform, site, call.operator, observed, kernel, trigger, routes)

    def _unexplained(self, failure: FailedRun) -> Blocker:
        """A blocker from the stack alone."""
        site = failure.place.site if failure.place.site.line else self._subject.home
        return blocker_of(failure, self._transform, site, operator_at(failure, self.calls))

    def of_compiler(self, error: FailedRun) -> Blocker:
        """For an error that the eager run does not have: the first call that fails alone when it is compiled."""
        # The stack is the compiler's, so only the text is kept.
        error = replace(error, place=Trail(message=error.place.message, code=error.place.code))

        def fails(call: OperatorCall) -> bool:
            return any(failure.place.kind is type(error.error) for failure in predict(call, self._transform, False))

        first_sites = dict(reversed(self.calls.steps))
        self._call.reset()
        if not fails(stand_in(torch.sin)):
            for call in list(dict(self.calls.steps))[:_MOST_COMPILED]:
                if fails(call):
                    return self._blocker(_Prediction(0, call, first_sites[call], error), observed=True)
        return blocker_of(error, self._transform, self._subject.home, "compile")

    def _on_fast_path(self, error: FailedRun) -> list[Blocker]:
        """The other layers that take the fast path on which the run stopped."""
        if error.reason is not Cause.FAST_PATH:
            return []
        # torch's attention layers leave their fast path when they notice a mode.
        with patched(torch.overrides, "has_torch_function", lambda args: False):
            steps = Collector(self._subject).collect(self._call, track=False).steps
        sites = [site for call, site in steps if f"aten::{call.operator}" == error.kernel in FAST_PATH_KERNELS]
        return [blocker_of(error, self._transform, site, None, observed=False) for site in sites]

    def culprits(self, whole: Mismatch | None, only: Callable[[OperatorCall], bool] | None) -> list[Blocker]:
        """The calls that are wrong by themselves. Unless the `whole` result is wrong, one of each kind is tried."""
        if only and not any(map(only, dict(self.calls.steps))):
            return []
        samples = self._samples() if whole else self._samples()[:2]
        runs = [Collector(self._subject, bool(whole)).collect(self._call, index).steps for index in samples]
        self._call.reset()
        found, kinks, judged, routes = [], [], {}, {}
        for same_step in zip(*runs, strict=False):
            (call, site), members = same_step[0], [member for member, _ in same_step]
            touched = self._transform.batched or call.inner_steps or followed(call, self._transform)
            worth_it = only(call) if only else whole or is_custom(call) or _size(call) <= _LARGE
            if not call.tensors or call.key is None or not touched or not worth_it:
                continue
            if call not in judged:
                judged[call] = judge_call(members, self._transform.eager())
            if judged[call].mismatch and (failure := judged[call].failure):
                if call.operator not in routes:
                    routes[call.operator] = self._right_routes(members)
                found.append(self._blocker(_Prediction(0, call, site, failure), True, routes[call.operator]))
            elif whole and judged[call].reason in (Reason.UNSTEADY, Reason.NOT_FINITE):
                text = f"it has no derivative at these values, which the function around it hides: {whole.describe()}."
                kinks.append(_Prediction(0, call, site, FailedRun(Cause.WRONG_RESULT, text)))
        return found or [self._blocker(kink, observed=True) for kink in kinks]

    def _right_routes(self, members: Sequence[OperatorCall]) -> tuple[str, ...]:
        """The other ways to the same derivative that give the right values for this call, in the same batches."""

        def is_right(route: str) -> bool:
            levels = self._transform.batching + transform_named(route).levels
            judgement = judge_call(members, Transform(route, levels))
            reference = Reference.LOOP if self._transform.batched else Reference.DIFFERENCES
            first = judge_call(members[:1], transform_named(route)) if self._transform.batched else judgement
            return reference in judgement.references and Reference.DIFFERENCES in first.references and not first.reason

        return () if members[0].inner_steps else tuple(filter(is_right, routes_for(self._transform)))


def _size(call: OperatorCall) -> int:
    return sum(tensor.numel() for tensor in call.tensors)


def is_custom(call: OperatorCall) -> bool:
    return call.custom or (call.operator or "").startswith("ops.")


def operator_at(failure: FailedRun, calls: CollectedCalls) -> str | None:
    """The operator behind a failure that no replay explains, if the stack, the kernel or the line tells."""
    base = aten_base_name(failure.kernel) if failure.kernel else None
    on_line = {call.operator for call, site in calls.steps if site == failure.place.site and call.operator}
    named = [operator for operator in on_line if operator.rpartition(".")[2] == base]
    if failure.reason is Cause.MUTATION and not named:
        named = sorted(operator for operator in on_line if operator.endswith("_"))
    return failure.place.operator or (named[0] if named else on_line.pop() if len(on_line) == 1 else None)


def _explains(prediction: _Prediction, failure: FailedRun) -> bool:
    guess, trail = prediction.failure, failure.place
    if (guess.cause, guess.reason, guess.kernel) != (failure.cause, failure.reason, failure.kernel):
        return False
    if trail.backward or guess.place.backward:
        return bool(trail.backward == guess.place.backward)
    if trail.site == Site():  # the fallback of a custom operator is announced only when the run is over
        return True
    # Inside an autograd.Function, the stack goes on below the line that called it.
    return prediction.site == trail.site or (prediction.call.custom and prediction.site.line in trail.lines)
