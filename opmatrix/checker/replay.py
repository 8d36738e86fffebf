"""Running one recorded call under a transform by itself, with its real arguments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opmatrix.checker.calls import Origin, RecordedCall
from opmatrix.checker.events import Event, watch, wrong_result
from opmatrix.checker.invocation import Invocation, Plan, flat_outputs
from opmatrix.checker.places import Places, enter
from opmatrix.engine.derivative_steps import Vjp, default_loss
from opmatrix.engine.directions import tangents_at
from opmatrix.engine.judge import Judge
from opmatrix.engine.judgement import Judgement, Mismatch, inconclusive
from opmatrix.engine.observe import observe
from opmatrix.engine.problem import Problem, Result, Tensors
from opmatrix.engine.references import by_autograd
from opmatrix.engine.steps import bind, jacobian_entries
from opmatrix.internals.tensors import inexact, is_inexact
from opmatrix.internals.tracing import record_kernels
from opmatrix.model.causes import Cause, Reason
from opmatrix.model.transforms import Level

_FULL_JACOBIAN_ENTRIES = 4096
_TAGS_BY_CAUSE = {
    Cause.RANDOMNESS: {"nondeterministic_seeded"},
    Cause.MUTATION: {"mutates"},
    Cause.DATA_DEPENDENT: {"data_dependent_output", "dynamic_output_shape"},
}


def followed(call: RecordedCall, plan: Plan) -> tuple[int, ...]:
    """The call's tensors that the transform differentiates."""
    flag = Origin.TANGENT if plan.forward else Origin.GRADIENT if plan.reverse else Origin.NONE
    return tuple(
        index for index, origin in enumerate(call.origins) if origin & flag and is_inexact(call.tensors[index])
    )


def _invocation(samples: Sequence[RecordedCall], plan: Plan) -> Invocation:
    """The call as the transform would meet it. `samples` is the same call for each member of a batch."""
    call, wrt, depth = samples[0], followed(samples[0], plan), len(plan.batching)
    batched = [index for index, origin in enumerate(call.origins) if depth and origin & Origin.BATCHED]
    # The anchor gives every call something to batch and to differentiate, and batches the gradient that reaches it.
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

    def function(given: list[Tensor]) -> Any:
        values = [kept[index] if index in kept else given[index].clone() for index in range(len(given) - 1)]
        return flat_outputs(enter(call.invoke, (values,), {})), given[-1]

    def reset() -> None:
        kept.update((index, call.tensors[index].clone()) for index in captured)

    dims = [0 if index in batched else None for index in range(len(tensors))]
    return Invocation(function, tensors, (*wrt, len(call.tensors)), [dims] * depth, reset=reset)


def _with_inner_steps(call: RecordedCall, plain: Problem) -> Problem:
    inner = tuple(index for index, origin in enumerate(call.origins) if origin & Origin.INNER)
    for step in reversed(call.inner_steps):
        plain = bind(Level(step, wrt=(*inner, len(call.tensors)))).apply(plain)
    return plain


def _anchored_loss(output: Any) -> Tensors:
    return ((default_loss([*output[0], output[1]]) * output[1]).sum(),)


def _projected(invocation: Invocation) -> Invocation:
    """The call along two directions, and onto one sum for each output, so that its Jacobian is small."""
    sample = invocation.sample()
    primals = [sample[index] for index in invocation.wrt]
    ways = dict(zip(invocation.wrt, zip(tangents_at(primals), tangents_at(primals, 1), strict=True), strict=True))

    def function(given: list[Tensor]) -> Any:
        *tensors, steps = given
        for index, (first, second) in ways.items():
            tensors[index] = tensors[index] + (steps[0] * first + steps[1] * second).to(first.dtype)
        outputs, anchor = invocation.function(tensors)
        return [default_loss([output]) for output in inexact(outputs)], anchor

    start = torch.zeros(2, dtype=primals[0].real.dtype, device=primals[0].device)
    levels = [[*dims, None] for dims in invocation.levels]
    return replace(
        invocation, function=function, tensors=[*invocation.tensors, start], wrt=(len(sample),), levels=levels
    )


def _problem(samples: Sequence[RecordedCall], plan: Plan, randomness: str, backend: str = "") -> Problem:
    call, invocation = samples[0], _invocation(samples, plan)

    def transformed(invocation: Invocation) -> Problem:
        plain = invocation.plain(_anchored_loss if plan.of_loss else flat_outputs)
        _ = plain.outputs  # a call that fails alone predicts nothing
        return invocation.transformed(plan, _with_inner_steps(call, plain), randomness, backend)

    problem = transformed(invocation)
    return transformed(_projected(invocation)) if jacobian_entries(problem) > _FULL_JACOBIAN_ENTRIES else problem


def predict(call: RecordedCall, plan: Plan, randomness: str, values: bool, backend: str = "") -> tuple[Event, ...]:
    """The call's errors and fallbacks, and with `values` its wrong derivatives."""
    problem = observe(lambda: _problem([call, call], plan, randomness, backend)).value
    if problem is None:
        return ()
    run = watch(problem.run, Places())
    if not values or not call.grad_enabled or not followed(call, plan):
        return run.events
    miss = None
    if run.error and call.custom and plan.reverse:
        miss = observe(lambda: _wrong_backward(call, plan)).value
    elif not run.error and (plan.forward or call.custom):  # torch's own first-order gradients are autograd's
        miss = Judge()(problem, run.value).mismatch
    return (*run.events, wrong_result(miss.describe())) if miss and not miss.comparison.of_types else run.events


def _wrong_backward(call: RecordedCall, plan: Plan) -> Mismatch | None:
    """Of a custom function that torch.func refuses, and ordinary autograd takes."""
    plain = _invocation([call], Plan.named("vjp")).plain()
    problem = Vjp().apply(plain)
    gradients = by_autograd(plain, plain.wrt, problem.inputs[len(plain.inputs) :])
    return Judge()(problem, Result(gradients, inexact(plain.outputs))).mismatch


def judge_call(samples: Sequence[RecordedCall], plan: Plan, randomness: str) -> Judgement:
    judged: Judgement | None = observe(lambda: Judge()(_problem(samples, plan, randomness))).value
    return judged or inconclusive(Reason.NO_REFERENCE)


def kernel_behind(call: RecordedCall, cause: Cause) -> str | None:
    """The kernel to blame where torch's message names none."""
    if call.custom or call.stands_in:
        return None
    copies = [tensor.clone() for tensor in call.tensors]
    seen = observe(lambda: record_kernels(lambda: call.invoke(copies))).value or []
    tagged = [kernel.name for kernel in seen if kernel.tags & _TAGS_BY_CAUSE.get(cause, set())]
    working = [kernel for kernel in seen if not kernel.is_bookkeeping] or seen
    names = list(dict.fromkeys(kernel.name for kernel in working))
    return tagged[0] if tagged else names[0] if len(names) == 1 else None
