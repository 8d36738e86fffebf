"""Running one recorded call under a transform by itself, with its real arguments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opmatrix.checker.events import Event, watch
from opmatrix.checker.places import Places, Trail, enter
from opmatrix.checker.problem import Problem, default_loss, directions, real_outputs
from opmatrix.checker.recording import Call, Origin
from opmatrix.checker.references import Judgement, judge
from opmatrix.checker.transforms import Transform
from opmatrix.engine.compare import is_inexact
from opmatrix.engine.nested import tensors_in
from opmatrix.engine.observe import observe
from opmatrix.internals.instruments import kernels_of
from opmatrix.model.causes import Cause

_FULL_JACOBIAN_SIZE = 64
_TAGS_BY_CAUSE = {
    "randomness": {"nondeterministic_seeded"},
    "mutation": {"mutates"},
    "data_dependent": {"data_dependent_output", "dynamic_output_shape"},
}
_BOOKKEEPING = ("aten::empty", "aten::detach", "aten::lift_fresh", "aten::alias")


def _problem(samples: Sequence[Call], transform: Transform, randomness: str) -> Problem:
    """The call as the transform would meet it. `samples` is the same call for each member of a batch."""
    call = samples[0]
    followed = Origin.TANGENT if transform.forward else Origin.GRADIENT if transform.reverse else Origin.NONE
    tensors: list[Tensor] = []
    dims: list[int | None] = []
    wrt = [index for index, origin in enumerate(call.origins) if origin & followed and is_inexact(call.tensors[index])]
    for index, origin in enumerate(call.origins):
        batched = transform.batched and origin & Origin.BATCHED
        tensor = torch.stack([each.tensors[index] for each in samples]) if batched else call.tensors[index].clone()
        tensors.append(torch.view_as_real(tensor) if index in wrt and tensor.is_complex() else tensor)
        dims.append(0 if batched else None)

    def function(given: list[Tensor]) -> Any:
        *values, anchor = given
        for index, origin in enumerate(call.origins):
            if index in wrt and call.tensors[index].is_complex():
                values[index] = torch.view_as_complex(values[index].contiguous())
            if index in wrt or dims[index] is not None or not origin & Origin.CAPTURED:
                values[index] = values[index].clone()  # made inside the transform, as the real one was
        return tensors_in(enter(call.invoke, (values,), {})), anchor

    # The anchor gives every call something to batch and to differentiate, and batches the gradient that reaches it.
    device = call.tensors[0].device if call.tensors else None
    anchor = torch.ones((len(samples), 1) if transform.batched else (1,), device=device)
    problem = Problem(
        function,
        [*tensors, anchor],
        [*wrt, len(tensors)],
        [*dims, 0 if transform.batched else None],
        loss=lambda output: (default_loss(output) * output[1]).sum(),
        randomness=randomness,
    )
    return _projected(problem) if transform.entries else problem


def _projected(problem: Problem) -> Problem:
    """A problem with a small Jacobian, along two directions and onto one sum for each output, if its own is large."""
    sizes = [each.numel() for each in (*problem.primals, *real_outputs(problem.run()))]
    if sum(sizes) <= _FULL_JACOBIAN_SIZE:
        return problem
    count = len(problem.primals)
    ways = directions(problem.primals * 2)

    def function(given: list[Tensor]) -> Any:
        (steps,) = given
        moved = [
            primal + (steps[0] * ways[index] + steps[1] * ways[count + index]).to(primal.dtype)
            for index, primal in enumerate(problem.primals)
        ]
        return [default_loss(each) for each in problem.outputs_at(*moved)]

    start = torch.zeros(2, dtype=problem.primals[0].dtype, device=problem.primals[0].device)
    return replace(problem, function=function, tensors=[start], wrt=[0], dims=[None], loss=default_loss)


def predict(call: Call, transform: Transform, randomness: str, values: bool) -> tuple[Event, ...]:
    """The call's errors and fallbacks, and with `values` its wrong results.

    A call that cannot be repeated without the transform predicts nothing.
    """
    problem = observe(lambda: _problem([call, call], transform, randomness)).value
    if problem is None:
        return ()
    run = watch(lambda: transform.apply(problem), Places())
    if run.error:
        return () if observe(problem.sample(0).run).error else run.events
    # A batch of copies has nothing to mix up, and no_grad is meant to part the two modes.
    if values and transform.forward and call.grad_enabled and len(problem.wrt) > 1:
        own = observe(lambda: judge(transform, problem, run.value, thorough=False)).value
        if own and own.certain and not own.of_types:
            return (*run.events, Event("wrong", Cause.WRONG_RESULT, None, own.miss, Trail()))
    return run.events


def judge_call(samples: Sequence[Call], transform: Transform, randomness: str, thorough: bool) -> Judgement:
    def attempt() -> Judgement:
        problem = _problem(samples, transform, randomness)
        return judge(transform, problem, transform.apply(problem), thorough=thorough)

    return observe(attempt).value or Judgement()


def has_surrogate_gradient(call: Call) -> bool:
    """Whether an `autograd.Function` is of a kind whose gradient is not meant to be its derivative.

    Those return their input (gradient reversal), are steps (quantisers), or pass the gradient straight through.
    """

    def attempt() -> bool:
        leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in call.tensors]
        outputs = real_outputs(call.invoke([each.clone() for each in leaves]))
        nudged = real_outputs(call.invoke([each * 1.0001 if each.is_floating_point() else each for each in leaves]))
        steady = torch.cat([(one == other)[one != 0] for one, other in zip(outputs, nudged, strict=True)])
        returns_input = all(any(torch.equal(output, leaf) for leaf in leaves) for output in outputs)
        if returns_input or not steady.float().mean() < 0.9 or not all(each.requires_grad for each in outputs):
            return True
        weights = directions(outputs[:1])
        tracked = [leaf for leaf in leaves if leaf.requires_grad]
        gradients = torch.autograd.grad(outputs[:1], tracked, weights, materialize_grads=True)
        return any(torch.equal(gradient, weights[0]) for gradient in gradients)

    return observe(attempt).value is not False


def kernel_behind(call: Call, cause: str) -> str | None:
    """The kernel to blame where torch's message names none."""
    if call.custom:
        return None
    copies = [each.clone() for each in call.tensors]
    seen = observe(lambda: kernels_of(lambda: call.invoke(copies))).value or []
    tagged = [name for name, tags in seen if tags & _TAGS_BY_CAUSE.get(cause, set())]
    working = list(dict.fromkeys(name for name, _ in seen if not name.startswith(_BOOKKEEPING)))
    return tagged[0] if tagged else working[0] if len(working) == 1 else None
