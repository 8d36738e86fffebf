"""Before any transform: does the model run at all, how does it take a sample, and which transforms apply and fit?"""

import contextlib
import ctypes
import gc
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from opmatrix.checker import remarks
from opmatrix.checker.calls import Collector
from opmatrix.checker.runs import TransformRunner
from opmatrix.checker.subject import BatchedCall, CheckedModel, Setup, first_sample
from opmatrix.engine.call import OutOfMemory, raise_if_out_of_memory
from opmatrix.engine.judgement import Observation, observe
from opmatrix.internals.tensors import inexact, tensors_in, with_tensors
from opmatrix.model.checks import OLDEST_TORCH, ModelError
from opmatrix.model.messages import brief
from opmatrix.model.records import minor_version
from opmatrix.model.transforms import BATCHING_STEPS, REVERSE_STEPS, Level, Step, Transform
from opmatrix.system.errors import OpmatrixError, warn

_WORKING_COPIES = 6
"""How many copies of the differentiated tensors the judge holds: a direction, a reference, and two in float64."""
_ADVICE = "Check fewer samples or a smaller configuration, or differentiate fewer parameters with --wrt."


def require_recent_torch(command: str) -> None:
    if minor_version(torch.__version__) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise OpmatrixError(f"{command} needs torch {oldest} or later, and this is {torch.__version__}.")


def _detached_run(call: BatchedCall) -> Observation:
    return observe(lambda: with_tensors(call.run(), lambda tensor: tensor.detach().clone()))


def _try_sample(subject: CheckedModel, setup: Setup, vmaps: int = 1) -> Observation:
    return _detached_run(subject.call(setup, Transform("vmap", (Level(Step.VMAP),) * vmaps)))


def run_plainly(subject: CheckedModel, setup: Setup, transforms: list[Transform], may_guess: bool) -> tuple[Any, str]:
    """The model's output, and a note if it mixes samples. Decides how the model is given a sample."""
    vmaps = [transform.steps.count(Step.VMAP) for transform in transforms]
    if subject.is_recording:  # it is of one sample, and all its state is known
        return _output_of(subject, _noting_randomness(subject, _try_sample(subject, setup, vmaps[0]))), ""
    # Collecting the calls comes first, because it saves the tensors that only a run can find.
    failure = Collector(subject, keep=False).collect(subject.call(setup)).error
    subject.state.reset(thorough=True)
    whole, mixing = _noting_randomness(subject, _detached_run(subject.call(setup))), ""
    if any(vmaps) and subject.has_batch:
        _find_nested_batches(subject, setup, max(vmaps))
        sample = _try_sample(subject, setup, len(subject.in_dims))
        if sample.error and may_guess:
            sample = _other_way(subject, setup) or sample
        if whole.error and not sample.error:
            subject.takes_one_sample = True
            if not all(vmaps):
                subject.notes.append("It takes one sample, so transforms without a vmap get the first.")
            deepest = transforms[vmaps.index(max(vmaps))]
            failure = Collector(subject, keep=False).collect(subject.call(setup, deepest)).error
            subject.state.reset(thorough=True)
            whole = _noting_randomness(subject, _try_sample(subject, setup, len(subject.in_dims)))
        elif sample.error and not whole.error:
            subject.notes.append(
                f"One sample alone fails without any transform ({brief(sample.error, 120)}). "
                "If an argument has no batch dimension, say so with in_dims."
            )
        if subject.batch_of_one and not whole.error and not subject.takes_one_sample:
            mixing = remarks.mixes_samples(subject, subject.call(setup), whole.value, sample.value)
    output = _output_of(subject, whole)
    if failure:
        subject.notes.append(f"Collecting the calls failed, so later blockers may be missing: {brief(failure)}")
    subject.notes += filter(None, [remarks.lazy_output(output), remarks.shared_module(subject)])
    return output, mixing


def _noting_randomness(subject: CheckedModel, run: Observation) -> Observation:
    subject.is_random = subject.state.drew_random_numbers()
    return run


def _output_of(subject: CheckedModel, run: Observation) -> Any:
    if run.error:
        where = subject.places.trail(run.error).site.line
        place = f", at {where}" if where else ""
        raise ModelError(f"{subject.name} fails without any transform{place}: {brief(run.error)}") from run.error
    if any(tensor.is_meta for tensor in tensors_in(run.value)):
        raise OpmatrixError(f"{subject.name} returns meta tensors, which have no values to check. Use a real device.")
    return run.value


def _other_way(subject: CheckedModel, setup: Setup) -> Observation | None:
    subject.batch_of_one = not subject.batch_of_one
    if (sample := _try_sample(subject, setup, len(subject.in_dims))).error:
        subject.batch_of_one = not subject.batch_of_one
        return None
    form = "as a batch of one" if subject.batch_of_one else "without a batch dimension"
    subject.notes.append(f"Each sample is passed {form}, since it fails the other way.")
    return sample


def _find_nested_batches(subject: CheckedModel, setup: Setup, vmaps: int) -> None:
    """Give each further vmap the next dimension, as torch does, as long as the function runs without it."""
    while len(subject.in_dims) < vmaps:
        dims = subject.in_dims[-1]
        sample = first_sample(subject.inputs, subject.in_dims)
        sizes = {
            tuple(tensor.shape[dim : dim + 1]) for tensor, dim in zip(sample, dims, strict=True) if dim is not None
        }
        subject.in_dims.append(dims)
        if (
            subject.batch_of_one
            or len(sizes) > 1
            or sizes & {(), (0,)}
            or _try_sample(subject, setup, len(subject.in_dims)).error
        ):
            subject.in_dims.pop()
            subject.notes.append(
                "The inputs have no dimension for an outer vmap, so it maps over two orders of the batch."
            )
            return


def why_not(transform: Transform, subject: CheckedModel, output: Any) -> str:
    """Why a transform does not apply, or nothing."""
    if Step.EXPORT in transform.steps:
        return ""
    if not tensors_in(output):
        return "the output holds no tensor"
    if Step.VMAP in transform.steps and not subject.has_batch:
        return "no argument is a tensor with a batch dimension"
    if Step.ENSEMBLE in transform.steps and not any(True for _ in subject.module.parameters()):
        return "there are no parameters to stack"
    if transform.differentiates and not subject.differentiated():
        return f"there are no floating-point {' or '.join(subject.wrt).lower().replace('all', 'inputs or parameters')}"
    if transform.differentiates and not inexact(tensors_in(output)):
        return "the output holds no floating-point tensor"
    return ""


def check_loss(subject: CheckedModel, output: Any) -> None:
    seen = observe(lambda: subject.loss_of(output)[0])
    if seen.error:
        raise ModelError(f"the loss fails without any transform: {brief(seen.error)}") from seen.error
    if not isinstance(seen.value, Tensor) or seen.value.dim() or not seen.value.is_floating_point():
        raise OpmatrixError("the loss must return a floating-point tensor with no dimensions. Sum or average it.")


def check_room_for_copy(model: Any) -> None:
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    if tensors := [held for held in parameters if not nn.parameter.is_lazy(held)]:
        _require_room("a copy of the model", _size_of(tensors), _size_of(tensors), tensors[0].device)


def check_size(runner: TransformRunner, transform: Transform) -> None:
    """Refuse a Jacobian above the limit, and a result that cannot fit in memory."""
    if not transform.differentiates:
        return
    call = runner.subject.call(runner.setup, transform)
    sample = call.sample()
    one = _size_of([sample[index] for index in call.wrt])
    if Step.JACREV in transform.steps or Step.JACFWD in transform.steps:
        least = _size_of(runner.problem(transform)[1].templates)
    else:
        # Each batch around the last reverse step multiplies the gradients.
        last = max((index for index, step in enumerate(transform.steps) if step in REVERSE_STEPS), default=0)
        around = sum(step in BATCHING_STEPS for step in transform.steps[:last])
        least = one * math.prod(call.batch_sizes[:around])
    _require_room(transform.name, least, least + _WORKING_COPIES * one, sample[call.wrt[0]].device)


def _size_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


@contextlib.contextmanager
def explaining_out_of_memory(stage: str) -> Iterator[None]:
    try:
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            raise_if_out_of_memory(error)
            raise
    except OutOfMemory as error:
        detail = brief(error.__cause__ or error, 200)
        raise OpmatrixError(f"out of memory {stage}, so there is no verdict ({detail}). {_ADVICE}") from error


def release_memory() -> None:
    """Between transforms, since each frees blocks of other sizes than the next one needs, and glibc keeps them."""
    gc.collect(1)
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def _number(file: str, pattern: str) -> int:
    return int(re.findall(pattern, Path(file).read_text(encoding="ascii", errors="replace"), re.MULTILINE)[0])


def free_bytes(device: torch.device) -> int | None:
    """None where the system does not say. For the CPU, only Linux does."""
    if device.type in ("cuda", "xpu"):
        module = torch.get_device_module(device)
        return int(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))
    limits: tuple[Callable[[], int], ...] = (
        lambda: 1024 * _number("/proc/meminfo", r"^MemAvailable:\s*(\d+)"),
        lambda: _number("/sys/fs/cgroup/memory.max", r"^\d+") - _number("/sys/fs/cgroup/memory.stat", r"^anon (\d+)"),
        lambda: (
            _number("/proc/self/limits", r"^Max address space\s+(\d+)")
            - 1024 * _number("/proc/self/status", r"^VmSize:\s*(\d+)")
        ),
    )
    found = []
    for limit in limits if device.type == "cpu" else ():
        with contextlib.suppress(OSError, IndexError):
            found.append(limit())
    return min(found, default=None)


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{max(count, 0) / 1e6:,.0f} MB"


def _require_room(what: str, least: int, likely: int, device: torch.device) -> None:
    """Refuse when `least` bytes are not free, and warn when `likely` bytes are not."""
    free = free_bytes(device)
    if free is None or likely <= free:
        return
    if least > free:
        raise OpmatrixError(
            f"{what} will not fit: it needs at least {_size(least)}, and {_size(free)} is free. {_ADVICE}"
        )
    warn(f"{what} may not fit: it needs about {_size(likely)}, and {_size(free)} is free. {_ADVICE}")
