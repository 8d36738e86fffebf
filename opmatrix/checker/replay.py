"""Running one of a model's calls alone under a transform, with its real arguments."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from opmatrix.checker.calls import OperatorCall, Origin
from opmatrix.checker.places import Places, enter
from opmatrix.checker.subject import BatchedCall
from opmatrix.engine.derivative_steps import Vjp, default_loss
from opmatrix.engine.directions import tangents_at
from opmatrix.engine.judge import Judge
from opmatrix.engine.judgement import FailedRun, Judgement, Observation, inconclusive, observe
from opmatrix.engine.problem import Problem, Result, Tensors
from opmatrix.engine.references import by_autograd
from opmatrix.engine.steps import Vmap, bind, compose, jacobian_entries
from opmatrix.internals.instruments import FAST_PATH_KERNELS
from opmatrix.internals.tensors import inexact, is_inexact, tensors_in
from opmatrix.internals.tracing import record_kernels
from opmatrix.model.causes import Cause, Reason
from opmatrix.model.transforms import Level, Transform, transform_named

_HAVE_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_FULL_JACOBIAN_ENTRIES = 4096
_TAGS_BY_CAUSE: dict[Cause | None, set[str]] = {
    Cause.RANDOMNESS: {"nondeterministic_seeded"},
    Cause.MUTATION: {"mutates"},
    Cause.DATA_DEPENDENT: {"data_dependent_output", "dynamic_output_shape"},
}


def watch(call: Callable[[], Any], places: Places) -> Observation:
    """Run with no hook or mode. The `place` of each failure is a `Trail`."""
    seen = observe(call, places.trail)
    return replace(seen, failures=tuple(map(noting_fast_path, seen.failures)))


def error_of(run: Observation) -> FailedRun | None:
    return run.failures[0] if run.error else None


def noting_fast_path(failure: FailedRun) -> FailedRun:
    """On its fast path an encoder also packs a padded batch into a nested tensor, which no transform takes."""
    packs = issubclass(failure.place.site.layer or object, _HAVE_FAST_PATHS) and "NestedTensor" in failure.place.message
    return replace(failure, reason=Cause.FAST_PATH) if packs or failure.kernel in FAST_PATH_KERNELS else failure


def followed(call: OperatorCall, transform: Transform) -> tuple[int, ...]:
    """The call's tensors that the transform differentiates."""
    flag = Origin.TANGENT if transform.forward else Origin.GRADIENT if transform.reverse else Origin.NONE
    return tuple(
        index for index, origin in enumerate(call.origins) if origin & flag and is_inexact(call.tensors[index])
    )


def _alone(samples: Sequence[OperatorCall], transform: Transform) -> BatchedCall:
    """The call as the transform would meet it. `samples` is the same call for each member of a batch.

    One more tensor, the anchor, is added. It gives every call something to batch and to differentiate, and it makes
    the gradient that reaches the call batched, as it would be in the model.
    """
    call, wrt, depth = samples[0], followed(samples[0], transform), len(transform.batching)
    batched = [index for index, origin in enumerate(call.origins) if depth and origin & Origin.BATCHED]
    like = next((tensor for tensor in call.tensors if tensor.is_floating_point()), None)
    device = call.tensors[0].device if call.tensors else "cpu"
    anchor = torch.ones(1, dtype=like.dtype if like is not None and like.element_size() > 1 else None, device=device)
    tensors, batched = [*call.tensors, anchor], [*batched, len(call.tensors)]
    for index in batched if depth else ():
        members = [anchor if tensors[index] is anchor else sample.tensors[index] for sample in samples]
        tensors[index] = torch.stack(members)
        for _ in range(depth - 1):
            tensors[index] = torch.stack([tensors[index], tensors[index].flip(0)])
    # A captured tensor stays captured. Any other is made inside the transform, as the real one was.
    captured = [
        index
        for index, origin in enumerate(call.origins)
        if origin & Origin.CAPTURED and not origin & Origin.INNER and index not in (*wrt, *batched)
    ]
    kept = {index: call.tensors[index].clone() for index in captured}

    def function(*given: Tensor) -> Any:
        values = [kept[index] if index in kept else given[index].clone() for index in range(len(given) - 1)]
        outputs = tensors_in(enter(call, (values,), {}))
        if not call.grad_enabled:
            with torch.no_grad():  # a view that was made there claims to require a gradient, and has none
                outputs = [output.clone() for output in outputs]
        return outputs, given[-1]

    def reset() -> None:
        kept.update((index, call.tensors[index].clone()) for index in captured)

    transform = transform.with_in_dims([[0 if index in batched else None for index in range(len(tensors))]] * depth)
    return BatchedCall(function, tuple(tensors), transform=transform, wrt=(*wrt, len(call.tensors)), reset=reset)


def _anchored_loss(output: Any) -> Tensors:
    return ((default_loss([*output[0], output[1]]) * output[1]).sum(),)


def _projected(call: BatchedCall) -> BatchedCall:
    """The call along two directions, and onto one sum for each output, so that its Jacobian is small."""
    sample = call.sample()
    primals = [sample[index] for index in call.wrt]
    ways = dict(zip(call.wrt, zip(tangents_at(primals), tangents_at(primals, 1), strict=True), strict=True))

    def function(*given: Tensor) -> Any:
        *tensors, steps = given
        for index, (first, second) in ways.items():
            tensors[index] = tensors[index] + (steps[0] * first + steps[1] * second).to(first.dtype)
        outputs, anchor = call(tensors)
        return [default_loss([output]) for output in inexact(outputs)], anchor

    start = torch.zeros(2, dtype=primals[0].real.dtype, device=primals[0].device)
    transform = call.transform.with_in_dims([(*level.in_dims, None) for level in call.transform.batching])
    return replace(call, function=function, args=(*call.tensors, start), wrt=(len(sample),), transform=transform)


def _problem(samples: Sequence[OperatorCall], transform: Transform) -> Problem:
    call, alone = samples[0], _alone(samples, transform)
    inner = (*(index for index, origin in enumerate(call.origins) if origin & Origin.INNER), len(call.tensors))

    def transformed(alone: BatchedCall) -> Problem:
        problem = alone.plain(_anchored_loss if transform.of_loss else tensors_in)
        _ = problem.outputs  # a call that fails alone predicts nothing
        for step in reversed(call.inner_steps):
            problem = bind(Level(step, wrt=inner)).apply(problem)
        return compose(alone.transform, problem, alone.tensors)

    problem = transformed(alone)
    return transformed(_projected(alone)) if jacobian_entries(problem) > _FULL_JACOBIAN_ENTRIES else problem


def predict(call: OperatorCall, transform: Transform, values: bool) -> tuple[FailedRun, ...]:
    """The call's errors and fallbacks, and with `values` its wrong derivatives."""
    problem = observe(lambda: _problem([call, call], transform)).value
    if problem is None:
        return ()
    run = watch(problem.run, Places())
    failures = tuple(replace(failure, error=None) for failure in run.failures)  # an error holds its frames' tensors
    if not values or not call.grad_enabled or not followed(call, transform):
        return failures
    judgement = None
    if run.error and call.custom and transform.reverse:
        judgement = observe(lambda: _judge_backward(call)).value
    elif not run.error and (transform.forward or call.custom):  # torch's own first-order gradients are autograd's
        # Both members of the batch are the same call, so there is nothing to learn from a loop over them.
        while isinstance(problem.step, Vmap) and problem.inner and not call.custom:
            problem = problem.inner
        judgement = Judge(every_member=False)(problem)
    if judgement and judgement.failure and judgement.mismatch and not judgement.mismatch.comparison.of_types:
        return (*failures, judgement.failure)
    return failures


def _judge_backward(call: OperatorCall) -> Judgement:
    """For a custom function that torch.func refuses, and ordinary autograd takes."""
    plain = _alone([call], transform_named("vjp")).plain()
    problem = Vjp().apply(plain)
    gradients = by_autograd(plain, plain.wrt, problem.inputs[len(plain.inputs) :])
    return Judge()(problem, Result(gradients, inexact(plain.outputs)))


def judge_call(samples: Sequence[OperatorCall], transform: Transform) -> Judgement:
    judged: Judgement | None = observe(lambda: Judge()(_problem(samples, transform))).value
    return judged or inconclusive(Reason.NO_REFERENCE)


def kernel_behind(call: OperatorCall, cause: Cause | None) -> str | None:
    """The kernel to blame where torch's message names none."""
    if call.custom or call.key is None:
        return None
    copies = [tensor.clone() for tensor in call.tensors]
    seen = observe(lambda: record_kernels(lambda: call(copies))).value or []
    tagged = [kernel.name for kernel in seen if kernel.tags & _TAGS_BY_CAUSE.get(cause, set())]
    working = [kernel for kernel in seen if not kernel.is_bookkeeping] or seen
    names = list(dict.fromkeys(kernel.name for kernel in working))
    return tagged[0] if tagged else names[0] if len(names) == 1 else None
