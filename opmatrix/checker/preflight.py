"""Before any transform: does the model run at all, how does it take a sample, and which transforms apply to it?"""

from typing import Any

from torch import Tensor

from opmatrix.checker.findings import ModelError
from opmatrix.checker.places import frames_of
from opmatrix.checker.problem import real_outputs
from opmatrix.checker.recording import Recorder, Recording
from opmatrix.checker.subject import Setup, Subject
from opmatrix.checker.transforms import TRANSFORMS
from opmatrix.engine.nested import tensors_in
from opmatrix.engine.observe import Observation, observe
from opmatrix.model.messages import brief
from opmatrix.system.errors import OpmatrixError


def _try_sample(subject: Subject, setup: Setup) -> Observation:
    return observe(subject.problem(setup, batched=True).sample(0).run)


def run_plainly(subject: Subject, setup: Setup, names: list[str], may_guess: bool) -> tuple[Any, Recording]:
    """The model's output and a recording of its calls. Settles how `subject` is given a sample."""
    # The recording comes first, because it saves the tensors that only a run can find.
    recording = Recorder(subject).record(subject.problem(setup, batched=False))
    whole = observe(subject.problem(setup, batched=False).run)
    batching = [name in TRANSFORMS and TRANSFORMS[name].batched for name in names]
    if any(batching) and any(dim is not None for dim in subject.dims):
        sample = _try_sample(subject, setup)
        if sample.error and may_guess:
            subject.batch_of_one = not subject.batch_of_one
            if (other := _try_sample(subject, setup)).error:
                subject.batch_of_one = not subject.batch_of_one
            else:
                sample = other
                form = "as a batch of one" if subject.batch_of_one else "without a batch dimension"
                subject.notes.append(f"Each sample is passed {form}, since it fails the other way.")
        if whole.error and not sample.error and not subject.is_module:
            subject.takes_one_sample = True
            if not all(batching):
                subject.notes.append("The function takes one sample, so transforms that do not batch get the first.")
            whole, recording = sample, Recorder(subject).record(subject.problem(setup, batched=False))
        elif sample.error and not whole.error:
            subject.notes.append(
                f"One sample alone fails without any transform ({brief(sample.error, 120)}). "
                "If an argument has no batch dimension, say so with in_dims."
            )
    if whole.error:
        where = subject.places.trail(frames_of(whole.error)).site.where
        place = f", at {where}" if where else ""
        raise ModelError(f"{subject.name} fails without any transform{place}: {brief(whole.error)}") from whole.error
    if any(each.is_meta for each in tensors_in(whole.value)):
        raise OpmatrixError(f"{subject.name} returns meta tensors, which have no values to check. Use a real device.")
    if recording.error:
        subject.notes.append(f"Recording the calls failed, so later blockers may be missing: {brief(recording.error)}")
    return whole.value, recording


def why_not(name: str, subject: Subject, setup: Setup, output: Any) -> str:
    """Why a transform does not apply, or nothing."""
    transform = TRANSFORMS.get(name)
    if transform is None:
        return ""
    if not tensors_in(output):
        return "the output holds no tensor"
    if transform.batched and all(dim is None for dim in subject.dims):
        return "no argument is a tensor with a batch dimension"
    if transform.differentiates and not subject.problem(setup, batched=False).wrt:
        return f"there are no floating-point {'inputs or parameters' if subject.wrt == 'all' else subject.wrt}"
    if transform.differentiates and not real_outputs(output):
        return "the output holds no floating-point tensor"
    return ""


def check_loss(subject: Subject, output: Any) -> None:
    seen = observe(lambda: subject.loss(output))
    if seen.error:
        raise ModelError(f"the loss fails without any transform: {brief(seen.error)}") from seen.error
    if not isinstance(seen.value, Tensor) or seen.value.dim() or not seen.value.is_floating_point():
        raise OpmatrixError("the loss must return a floating-point tensor with no dimensions. Sum or average it.")


def check_size(name: str, subject: Subject, setup: Setup, output: Any, limit: int) -> None:
    entries = TRANSFORMS[name].entries if name in TRANSFORMS else None
    if entries is None:
        return
    inputs = sum(each.numel() for each in subject.problem(setup, batched=False).primals)
    outputs = sum(each.numel() for each in real_outputs(output))
    if entries(inputs, outputs) > limit:
        raise OpmatrixError(
            f"{name} of {inputs:,} inputs and {outputs:,} outputs builds a matrix of {entries(inputs, outputs):,} "
            f"entries, above the limit of {limit:,}. Check a smaller model, check grad, jvp and hvp instead, "
            "or raise the limit with --max-jacobian (max_jacobian= in Python)."
        )
