"""Before any transform: does the model run at all, how does it take a sample, and which transforms apply to it?"""

import math
from typing import Any

import torch
from torch import Tensor

from opmatrix.checker import remarks
from opmatrix.checker.checked import CheckedModel, Setup
from opmatrix.checker.checking import TransformChecker
from opmatrix.checker.findings import ModelError
from opmatrix.checker.invocation import Invocation, Plan, sample_of
from opmatrix.checker.limits import OLDEST_TORCH
from opmatrix.checker.memory import require_room, size_of
from opmatrix.checker.places import frames_of
from opmatrix.checker.recording import Recorder
from opmatrix.engine.observe import Observation, observe
from opmatrix.internals.tensors import inexact, tensors_in, with_tensors
from opmatrix.model.messages import brief
from opmatrix.model.records import minor_version
from opmatrix.model.transforms import REVERSE_STEPS, Step, composition
from opmatrix.system.errors import OpmatrixError

_WORKING_COPIES = 6
"""Of the differentiated tensors: a direction, a reference, and two points in double precision."""


def require_recent_torch(command: str) -> None:
    if minor_version(torch.__version__) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise OpmatrixError(f"{command} needs torch {oldest} or later, and this is {torch.__version__}.")


def _detached_run(invocation: Invocation) -> Observation:
    return observe(lambda: with_tensors(invocation.run(), lambda tensor: tensor.detach().clone()))


def _try_sample(checked: CheckedModel, setup: Setup, vmaps: int = 1) -> Observation:
    return _detached_run(checked.invocation(setup, Plan.named(composition(["vmap"] * vmaps))))


def run_plainly(checked: CheckedModel, setup: Setup, plans: list[Plan], may_guess: bool) -> tuple[Any, str]:
    """The model's output, and a note if it mixes samples. Settles how `checked` is given a sample."""
    vmaps = [plan.batching.count(Step.VMAP) for plan in plans]
    # The recording comes first, because it saves the tensors that only a run can find.
    failure = Recorder(checked, keep=False).record(checked.invocation(setup)).error
    checked.state.restore(thorough=True)
    whole, mixing = _detached_run(checked.invocation(setup)), ""
    checked.is_random = checked.state.drew_random_numbers()
    if any(vmaps) and checked.has_batch:
        _find_nested_batches(checked, setup, max(vmaps))
        sample = _try_sample(checked, setup, len(checked.levels))
        if sample.error and may_guess:
            sample = _other_way(checked, setup) or sample
        if whole.error and not sample.error:
            checked.takes_one_sample = True
            if not all(vmaps):
                checked.notes.append("It takes one sample, so transforms without a vmap get the first.")
            failure = (
                Recorder(checked, keep=False).record(checked.invocation(setup, plans[vmaps.index(max(vmaps))])).error
            )
            checked.state.restore(thorough=True)
            whole = _try_sample(checked, setup, len(checked.levels))
            checked.is_random = checked.state.drew_random_numbers()
        elif sample.error and not whole.error:
            checked.notes.append(
                f"One sample alone fails without any transform ({brief(sample.error, 120)}). "
                "If an argument has no batch dimension, say so with in_dims."
            )
        if checked.batch_of_one and not whole.error and not checked.takes_one_sample:
            mixing = remarks.mixes_samples(checked, checked.invocation(setup), whole.value, sample.value)
    if whole.error:
        where = checked.places.trail(frames_of(whole.error)).site.where
        place = f", at {where}" if where else ""
        raise ModelError(f"{checked.name} fails without any transform{place}: {brief(whole.error)}") from whole.error
    if any(tensor.is_meta for tensor in tensors_in(whole.value)):
        raise OpmatrixError(f"{checked.name} returns meta tensors, which have no values to check. Use a real device.")
    if failure:
        checked.notes.append(f"Recording the calls failed, so later blockers may be missing: {brief(failure)}")
    checked.notes += filter(None, [remarks.lazy_output(whole.value)])
    return whole.value, mixing


def _other_way(checked: CheckedModel, setup: Setup) -> Observation | None:
    checked.batch_of_one = not checked.batch_of_one
    if (sample := _try_sample(checked, setup, len(checked.levels))).error:
        checked.batch_of_one = not checked.batch_of_one
        return None
    form = "as a batch of one" if checked.batch_of_one else "without a batch dimension"
    checked.notes.append(f"Each sample is passed {form}, since it fails the other way.")
    return sample


def _find_nested_batches(checked: CheckedModel, setup: Setup, vmaps: int) -> None:
    """Give each further vmap the next dimension, as torch does, as long as the function runs without it."""
    while len(checked.levels) < vmaps:
        dims = checked.levels[-1]
        sample = sample_of(checked.inputs, checked.levels)
        sizes = {
            tuple(tensor.shape[dim : dim + 1]) for tensor, dim in zip(sample, dims, strict=True) if dim is not None
        }
        checked.levels.append(dims)
        if (
            checked.batch_of_one
            or len(sizes) > 1
            or sizes & {(), (0,)}
            or _try_sample(checked, setup, len(checked.levels)).error
        ):
            checked.levels.pop()
            checked.notes.append(
                "The inputs have no dimension for an outer vmap, so it maps over two orders of the batch."
            )
            return


def why_not(plan: Plan, checked: CheckedModel, output: Any) -> str:
    """Why a transform does not apply, or nothing."""
    if Step.EXPORT in plan.steps:
        return ""
    if not tensors_in(output):
        return "the output holds no tensor"
    if Step.VMAP in plan.steps and not checked.has_batch:
        return "no argument is a tensor with a batch dimension"
    if Step.ENSEMBLE in plan.steps and not any(True for _ in checked.module.parameters()):
        return "there are no parameters to stack"
    if plan.differentiates and not checked.differentiated():
        return f"there are no floating-point {' or '.join(checked.wrt).lower().replace('all', 'inputs or parameters')}"
    if plan.differentiates and not inexact(tensors_in(output)):
        return "the output holds no floating-point tensor"
    return ""


def check_loss(checked: CheckedModel, output: Any) -> None:
    seen = observe(lambda: checked.loss_of(output)[0])
    if seen.error:
        raise ModelError(f"the loss fails without any transform: {brief(seen.error)}") from seen.error
    if not isinstance(seen.value, Tensor) or seen.value.dim() or not seen.value.is_floating_point():
        raise OpmatrixError("the loss must return a floating-point tensor with no dimensions. Sum or average it.")


def check_size(checker: TransformChecker, plan: Plan) -> None:
    """Refuse a Jacobian above the limit, and a result that cannot fit in memory."""
    if not plan.differentiates:
        return
    invocation = checker.checked.invocation(checker.setup, plan)
    sample = invocation.sample()
    one = size_of([sample[index] for index in invocation.wrt])
    if Step.JACREV in plan.steps or Step.JACFWD in plan.steps:
        least = size_of(checker.problem(plan)[1].templates)
    else:
        # Each batch around the last reverse step multiplies the gradients.
        last = max((index for index, step in enumerate(plan.steps) if step in REVERSE_STEPS), default=0)
        around = sum(step in plan.batching for step in plan.steps[:last])
        least = one * math.prod(invocation.batch_sizes[:around])
    require_room(plan.name, least, least + _WORKING_COPIES * one, sample[invocation.wrt[0]].device)
