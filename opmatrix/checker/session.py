"""The outcome of each transform for one way of running the model."""

from functools import cached_property

from msgspec.structs import replace

from opmatrix.checker.blame import Blame, wrong_result
from opmatrix.checker.events import Run, merged, watch
from opmatrix.checker.exporting import Descent, judge_export, run_export
from opmatrix.checker.findings import Blocker, TransformResult
from opmatrix.checker.problem import Problem
from opmatrix.checker.recording import Recorder, Recording
from opmatrix.checker.references import MAX_LOOPED_SAMPLES, Judgement, gradient_by_autograd, judge
from opmatrix.checker.subject import Setup, Subject
from opmatrix.checker.transforms import EXPORT, TRANSFORMS, Transform

_RANDOM = "The model draws random numbers"


class Session:
    def __init__(self, subject: Subject, setup: Setup, recording: Recording | None = None) -> None:
        self._subject = subject
        self._setup = setup
        self._recording = recording
        self.exports: dict[str, bool] = {}

    @cached_property
    def _whole(self) -> tuple[Problem, Blame]:
        problem = self._subject.problem(self._setup, batched=False)
        return problem, Blame(
            self._subject, problem, lambda: self._recording or Recorder(self._subject).record(problem)
        )

    @cached_property
    def _batched(self) -> tuple[Problem, Blame]:
        problem = self._subject.problem(self._setup, batched=True)

        def record() -> Recording:
            recording = Recorder(self._subject).record(problem)
            # A model that needs more than one sample still shows its later blockers on the whole batch.
            return Recorder(self._subject).record(self._whole[0], dims=problem.dims) if recording.error else recording

        return problem, Blame(self._subject, problem, record)

    @cached_property
    def _wrong_backwards(self) -> list[Blocker]:
        """Custom backward formulas that are wrong. A reference that is built on autograd shares their fault."""
        problem, blame = self._whole
        if not any(call.custom for call, _ in blame.recording.steps):
            return []
        gradient = gradient_by_autograd(problem)
        judgement = judge(TRANSFORMS["grad"], problem, gradient) if gradient else Judgement()
        return blame.culprits(TRANSFORMS["grad"], judgement) if judgement.miss else []

    def _posed_for(self, transform: Transform) -> tuple[Problem, Blame]:
        return self._batched if transform.batched else self._whole

    def run(self, name: str) -> Run:
        """The real run, with no hooks or modes."""
        if name == EXPORT:
            return run_export(self._subject, self._setup)
        transform = TRANSFORMS[name]
        problem, _ = self._posed_for(transform)
        problem.reset()
        return watch(lambda: transform.apply(problem), self._subject.places)

    def result(self, name: str, *, blame: bool = True) -> TransformResult:
        run = self.run(name)
        random = self._subject.state.drew_random_numbers()
        if name == EXPORT:
            return self._export_result(run, blame)
        transform = TRANSFORMS[name]
        _, blamer = self._posed_for(transform)
        blockers = blamer.blockers(transform, run) if blame and run.events else []
        if run.error:
            later = self._wrong_backwards if blame and transform.reverse else []
            return TransformResult("raises", merged(blockers + [replace(each, evidence="predicted") for each in later]))
        judgement, culprits = self._judge(transform, run, random)
        if transform.reverse and not culprits and self._wrong_backwards:
            judgement, culprits = Judgement(), self._wrong_backwards
        notes = (judgement.note,) if judgement.note else ()
        if culprits:
            return TransformResult("wrong", merged(culprits + blockers), notes=notes)
        return TransformResult(run.outcome, merged(blockers), compared_with=judgement.agreed, notes=notes)

    def _judge(self, transform: Transform, run: Run, random: bool) -> tuple[Judgement, list[Blocker]]:
        problem, blame = self._posed_for(transform)
        not_compared = Judgement(note=f"{_RANDOM}, which a reference cannot repeat, so values were not compared.")
        if random and transform.batched and problem.randomness != "error":
            return not_compared, []
        judgement = judge(transform, problem, run.value, random=random)
        if not judgement.miss:
            notes = [judgement.note]
            if random and judgement.agreed:
                notes.append(f"{_RANDOM}; the references were given the same ones.")
            if problem.batch_size > MAX_LOOPED_SAMPLES:
                notes.append(f"The loop covered {MAX_LOOPED_SAMPLES} of the {problem.batch_size} samples.")
            return judgement._replace(note=" ".join(filter(None, notes))), []
        if culprits := blame.culprits(transform, judgement, random and not judgement.agreed):
            return Judgement(note=f"In the whole result, {judgement.miss}."), culprits
        if random and not judgement.agreed:
            return not_compared, []
        modes_differ = transform.forward and blame.recording.pauses_autograd
        if judgement.certain and not modes_differ and not random:
            return Judgement(), [wrong_result(self._subject.places.definition(self._subject.target), judgement.miss)]
        if modes_differ and not judgement.agreed:
            note = "Forward mode passes through torch.no_grad and reverse mode does not, so no reference applies."
        elif site := blame.recording.bends_gradients:
            note = f"Finite differences do not apply, because the gradient is cut or redefined at {site.where}."
        else:
            note = f"No single call is wrong, but in the whole result, {judgement.miss}."
        return judgement._replace(note=note), []

    def _export_result(self, run: Run, blame: bool) -> TransformResult:
        subject = self._subject
        if run.error:
            descent = Descent(subject, self._setup)
            self.exports = descent.exports
            return TransformResult("raises", merged(descent.blockers(run.error)) if blame else ())
        self.exports = {"": True}
        judgement = judge_export(subject, self._setup, run.value)
        if judgement.miss and subject.state.drew_random_numbers():
            judgement = Judgement(note=f"{_RANDOM}, so values were not compared.")
        if judgement.miss:
            return TransformResult(
                "wrong", merged([wrong_result(subject.places.definition(subject.target), judgement.miss)])
            )
        return TransformResult("works", compared_with=judgement.agreed, notes=(judgement.note,) * bool(judgement.note))
