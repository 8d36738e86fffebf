"""`opmatrix.diagnose`: from the calls that a program was seen to make to a result for each."""

import contextlib
import io
import logging
import threading
import traceback
from collections.abc import Iterator

import torch
from msgspec import structs
from msgspec.structs import asdict, replace

from opmatrix.checker.blame import blocker_of, merged
from opmatrix.checker.callbacks import NotReplayable
from opmatrix.checker.check import protecting, report_on
from opmatrix.checker.fixes import can_add_polyfill, with_polyfill_advice
from opmatrix.checker.preflight import require_recent_torch
from opmatrix.checker.runs import IN_A_LOOP, TransformRunner
from opmatrix.checker.state import SavedState, using_switches
from opmatrix.checker.subject import CheckedModel, Setup, first_sample
from opmatrix.checker.watching import CallWatcher, SeenCall, watched_only_by, watching
from opmatrix.engine.call import Call
from opmatrix.engine.judgement import FailedRun, observe
from opmatrix.model.causes import Cause
from opmatrix.model.checks import MAX_JACOBIAN, Blocker, DiagnosedCall, TransformResult
from opmatrix.model.messages import brief
from opmatrix.model.transforms import RANDOMNESS, Step, Transform
from opmatrix.polyfills import switch
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.text import first_few
from opmatrix.views.checks import DiagnoseReport

_PRODUCTS = {Step.JACREV: Step.VJP, Step.JACFWD: Step.JVP}
"""What stands in for a Jacobian that is too large to check."""
_LONG = 200
"""Steps of a recording."""
_NO_CALL = "No torch.func call was seen, so nothing was judged. Child processes and functionalize are not watched."
_RAN_AGAIN = "After the error, the function was run again several times, to find later blockers and try fixes."
_NOT_RUN_AGAIN = (
    "The function was not run again, since the program went on. There may be more blockers behind this one."
)
_NOT_TORCH_FUNC = "it goes through torch.autograd's own batching or forward mode, and only torch.func is recorded"


@contextlib.contextmanager
def diagnose(*, fixes: bool = True, polyfill: bool = False) -> Iterator[DiagnoseReport]:
    """Report on each distinct `torch.func` call in the block: its outcome, blockers, advice and fixes.

    The block runs as it would without this: each call is recorded as it runs, and the recording is judged when the
    report is read. An error leaves the block as usual. Only then is the function that failed run again, to find the
    blockers behind the first and to try fixes.

    Example:
        >>> with opmatrix.diagnose() as report:
        ...     _ = torch.func.hessian(lambda x: x.sin().sum())(torch.ones(3))
        >>> report.calls[0].transform, report.calls[0].outcome, report.passed()
        ('hessian', 'works', True)

    Args:
        fixes: Whether to search for fixes.
        polyfill: Whether to run the block under `opmatrix.polyfill()`.

    Yields:
        A report that lists the calls so far, and prints as the command's output.
    """
    diagnosis = Diagnosis(fixes)
    try:
        with diagnosis.watching(polyfill):
            yield diagnosis.report
    except Exception as error:
        diagnosis.ended_with(error)
        raise


class Diagnosis:
    """The report on one program, and the judging that fills it."""

    def __init__(self, fixes: bool) -> None:
        require_recent_torch("diagnose")
        self._fixes = fixes
        self._watcher = CallWatcher()
        self._judged: dict[SeenCall, TransformResult] = {}
        self.report = DiagnoseReport(torch=str(torch.__version__), notes=self._watcher.notes)
        vars(self.report)["judge"] = self._calls

    @contextlib.contextmanager
    def watching(self, polyfill: bool) -> Iterator[None]:
        try:
            with switch.polyfill() if polyfill else contextlib.nullcontext(), watching(self._watcher):
                yield
        finally:
            if not self._watcher.calls and not self._watcher.notes:
                self._watcher.note(_NO_CALL)

    def ended_with(self, error: BaseException | None) -> None:
        """If this error is that of a call, or was raised from it, that call's function may now run again."""
        seen, *identity = self._watcher.last_failure or (None,)
        while error is not None and [id(error), str(error)] != identity:
            error = error.__cause__ or error.__context__
        if isinstance(seen, SeenCall) and error is not None and (original := seen.original):
            with _silenced():
                result = _checked(seen, original, self._fixes)
            self._judged[seen] = replace(result, notes=(_RAN_AGAIN, *result.notes))

    def _calls(self) -> list[DiagnosedCall]:
        calls = []
        for seen in list(self._watcher.calls.values()):
            if seen not in self._judged:
                self._judged[seen] = _judge_recording(seen, self._fixes)
            result, line = _with_real_outcome(seen, self._judged[seen]), seen.site.line
            where, source = (str(line), line.source) if line else ("", "")
            calls.append(DiagnosedCall(**asdict(result), transform=seen.name, where=where, source=source))
        return calls


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Drop what the further runs print and log, unless another thread of the program still has something to say."""
    with contextlib.ExitStack() as stack:
        if all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()):
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable()
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        yield


def _not_judged(why: str) -> TransformResult:
    return TransformResult("works", notes=(f"It was not judged: {why.rstrip('.')}.",))


def _reason(error: BaseException) -> str:
    if isinstance(error, OpmatrixError | NotReplayable):
        return str(error).partition(". ")[0]  # the rest is about the options of `check`
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{brief(error).rstrip('.: ')}, in {frame.name} at {frame.filename}:{frame.lineno}"


def _judge_recording(seen: SeenCall, fixes: bool) -> TransformResult:
    recorder = seen.recorder
    if seen.in_a_loop:
        return TransformResult("fallback", notes=(IN_A_LOOP,), in_a_loop=True)
    if seen.error and not (recorder and recorder.main.output):
        return TransformResult("raises", notes=(_NOT_RUN_AGAIN,) if recorder and recorder.main.steps else ())
    if not seen.levels or not recorder or not recorder.main.output or recorder.gave_up:
        why = recorder.gave_up if recorder else ""
        return _not_judged(why or ("its function did not return" if seen.levels else _NOT_TORCH_FUNC))
    result = _checked(seen, None, fixes)
    # The program's own call did not raise. But what `vjp` and `linearize` return runs later, and out of sight.
    runs_later = seen.names[0] in ("vjp", "linearize") and not recorder.has_callbacks
    if result.outcome == "raises" and not seen.error and not runs_later:
        return _not_judged(f"a replay of its recording raised {result.blockers[0].message}")
    if recorder.may_have_gaps and (result.outcome == "wrong" or result.notes):
        return _not_judged("an autograd.Function in it may have side effects, and does part of its work outside torch")
    # A wrong transform inside the function spoils the reference too, so each is judged by itself.
    inner = [_judge_recording(call, fixes=False) for call in _inner_calls(seen)] if recorder.has_transforms else []
    wrong = [blocker for found in inner for blocker in found.blockers if blocker.outcome == "wrong"]
    if wrong and result.outcome in ("works", "fallback"):
        return TransformResult("wrong", merged([*wrong, *result.blockers]))
    return result


@contextlib.contextmanager
def _as_when_called(seen: SeenCall, is_recording: bool) -> Iterator[SavedState]:
    grad_enabled = seen.grad_enabled or Transform("", seen.levels).differentiates
    with (
        switch.suspended(),
        using_switches(seen.switches),
        protecting(SavedState(python_generators=not is_recording)) as state,
        torch.set_grad_enabled(grad_enabled),
    ):
        state.watch(seen.recorder.constants if is_recording and seen.recorder else None)
        yield state


def _inner_calls(seen: SeenCall) -> list[SeenCall]:
    """A replay of one sample, without the outer transforms, brings those inside the function to the outside."""
    assert seen.recorder
    watcher, replay = CallWatcher(), seen.recorder.replay
    rules = switch.polyfill(*seen.rules) if seen.rules else contextlib.nullcontext()
    with contextlib.suppress(Exception, NotReplayable), _as_when_called(seen, True), rules, watched_only_by(watcher):
        observe(lambda: replay(*(tensor.clone() for tensor in first_sample(seen.inputs, seen.in_dims))))
    return list(watcher.calls.values())


def _checked(seen: SeenCall, original: Call | None, fixes: bool) -> TransformResult:
    """What `check` finds for the function itself, or without one, for the recording."""
    try:
        return _check(seen, original, Transform(seen.name, seen.levels), fixes)
    except (Exception, NotReplayable) as error:  # whatever it is, the other calls get their results
        why = _reason(error)
    products = tuple(structs.replace(level, step=_PRODUCTS.get(level.step, level.step)) for level in seen.levels)
    with contextlib.suppress(Exception, NotReplayable):
        if products != seen.levels:
            result = _check(seen, original, Transform(seen.name, products), fixes=False)
            note = f"Only products of its Jacobian with a vector were judged: {why}."
            return replace(result, notes=(note, *result.notes))
    return _not_judged(why)


def _check(seen: SeenCall, original: Call | None, transform: Transform, fixes: bool) -> TransformResult:
    assert seen.recorder
    call = original or Call(seen.recorder.replay, tuple(seen.inputs))
    drawing = [level.randomness for level in seen.levels if level.step in (Step.VMAP, Step.JACFWD)]
    setup = Setup(min(drawing, key=RANDOMNESS.index, default="error"), seen.rules)
    with watched_only_by(), _as_when_called(seen, is_recording=not original) as state:
        subject = CheckedModel(call.function, call.args, call.kwargs, state)
        subject.name, subject.home = "the function" if original else "its recording", seen.site
        subject.has_aux, subject.autocast, subject.batch_of_one = seen.has_aux, call.autocast, False
        subject.is_recording = original is None
        subject.wrt_inputs, subject.in_dims = seen.wrt, seen.in_dims or subject.in_dims
        runner = TransformRunner(subject, setup, {transform.name: transform}, MAX_JACOBIAN)
        runner.every_member = len(seen.recorder.main.steps) < _LONG
        report = report_on(runner, fixes, exhaustive=False)
    return replace(report[transform.name], notes=(*report.notes, *report[transform.name].notes))


def _with_real_outcome(seen: SeenCall, result: TransformResult) -> TransformResult:
    """The program's own call has the last word on whether it raises, and on what it left behind."""
    transform, raised = Transform(seen.name, seen.levels), [one for one in result.blockers if one.outcome == "raises"]

    def advised(blockers: list[Blocker]) -> tuple[Blocker, ...]:
        untried = TransformResult("raises", tuple(blockers))
        is_open = seen.levels and can_add_polyfill(Setup(rules=seen.rules))
        return (with_polyfill_advice(seen.name, untried, searched=False) if is_open else untried).blockers

    if error := seen.error:
        operator = seen.recorder.failing_operator if seen.recorder else None
        real = blocker_of(error, transform, error.place.site, error.place.operator or operator)
        if any(one.evidence == "observed" and (one.cause, one.topic) == (real.cause, real.topic) for one in raised):
            return result
        # The error needs something that only the program's own call had, so no fix was tried against it.
        later = [replace(one, evidence="predicted") if one in raised else one for one in result.blockers]
        return TransformResult("raises", merged([*advised([real]), *later]), notes=result.notes)
    leftovers = []
    for site, names in seen.recorder.left_in_modules if seen.recorder else ():
        text = f"it left the tensors that it was given in the module, in place of its own {first_few(names, 3)}."
        leftovers.append(blocker_of(FailedRun(Cause.WRONG_RESULT, text), transform, site, "func.functional_call"))
    return (
        replace(result, outcome="wrong", blockers=merged([*advised(leftovers), *result.blockers]))
        if leftovers
        else result
    )
