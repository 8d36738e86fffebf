"""The outcome of each transform for one way of running the model."""

from functools import cached_property

from opmatrix.checker.blame import Blame, wrong_result
from opmatrix.checker.events import Run, merged, watch
from opmatrix.checker.exporting import Descent, judge_export, run_export
from opmatrix.checker.findings import Blocker, TransformResult
from opmatrix.checker.problem import Problem
from opmatrix.checker.recording import Recording
from opmatrix.checker.references import MAX_LOOPED_SAMPLES, Judgement, judge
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
        return problem, Blame(self._subject, problem, self._recording)

    @cached_property
    def _batched(self) -> tuple[Problem, Blame]:
        problem = self._subject.problem(self._setup, batched=True)
        return problem, Blame(self._subject, problem)

    def run(self, name: str) -> Run:
        """The real run, with no hooks or modes."""
        if name == EXPORT:
            return run_export(self._subject, self._setup)
        transform = TRANSFORMS[name]
        problem, _ = self._batched if transform.batched else self._whole
        problem.reset()
        return watch(lambda: transform.apply(problem), self._subject.places)

    def result(self, name: str, *, blame: bool = True) -> TransformResult:
        run = self.run(name)
        random = self._subject.state.drew_random_numbers()
        if name == EXPORT:
            return self._export_result(run, blame)
        transform = TRANSFORMS[name]
        _, blamer = self._batched if transform.batched else self._whole
        blockers = blamer.blockers(transform, run) if blame and run.events else []
        if run.error:
            return TransformResult("raises", merged(blockers))
        judgement, culprits = self._judge(transform, run, random)
        notes = (judgement.note,) if judgement.note else ()
        if culprits:
            return TransformResult("wrong", merged(culprits + blockers), notes=notes)
        return TransformResult(run.outcome, merged(blockers), compared_with=judgement.agreed, notes=notes)

    def _judge(self, transform: Transform, run: Run, random: bool) -> tuple[Judgement, list[Blocker]]:
        problem, blame = self._batched if transform.batched else self._whole
        not_compared = Judgement(note=f"{_RANDOM}, which a reference cannot repeat, so values were not compared.")
        if random and transform.batched and problem.randomness != "error":
            return not_compared, []
        judgement = judge(transform, problem, run.value)
        if not judgement.miss:
            notes = [judgement.note]
            if random and judgement.agreed:
                notes.append(f"{_RANDOM}; the references were given the same ones.")
            if problem.batch_size > MAX_LOOPED_SAMPLES:
                notes.append(f"The loop covered {MAX_LOOPED_SAMPLES} of the {problem.batch_size} samples.")
            return judgement._replace(note=" ".join(filter(None, notes))), []
        if culprits := blame.culprits(transform, judgement):
            return Judgement(note=f"The whole result: {judgement.miss}."), culprits
        if random and not judgement.agreed:
            return not_compared, []
        modes_differ = transform.forward and blame.recording.pauses_autograd
        if judgement.certain and not modes_differ and not random:
            return Judgement(), [wrong_result(self._subject.places.definition(self._subject.target), judgement.miss)]
        if site := blame.recording.bends_gradients:
            note = f"Finite differences do not apply, because the gradient is cut or redefined at {site.where}."
        else:
            note = f"No single call is wrong, but the whole result has {judgement.miss}."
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
