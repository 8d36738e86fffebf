"""Whether a transform's result is right, by a loop, ordinary autograd and finite differences."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opmatrix.checker.problem import Problem, directions, doubled, real_outputs
from opmatrix.checker.transforms import Transform
from opmatrix.engine.compare import (
    DOUBLE,
    SAME,
    Agreement,
    Comparison,
    Tolerance,
    central_difference,
    compare,
    compare_types,
    tolerance_for,
)
from opmatrix.engine.nested import tensors_in
from opmatrix.engine.observe import observe

MAX_LOOPED_SAMPLES = 16
LOOP, AUTOGRAD, DIFFERENCES, PLAIN_RUN = "a loop", "ordinary autograd", "finite differences", "a plain run"
_STEP = 1e-6
# Every miss is settled in float64, against differences that two step sizes agree on, so a smaller one can be believed.
_SETTLED = DOUBLE._replace(miss=1e-3)

Tensors = Sequence[Tensor]


class Judgement(NamedTuple):
    agreed: tuple[str, ...] = ()
    miss: str = ""
    """How the result differs from a reference, beyond rounding."""
    certain: bool = False
    """No reference sides with the result. Otherwise the miss may be meant, as after a `detach`."""
    autograd_agrees: bool = False
    of_types: bool = False
    note: str = ""


def _missed(comparison: Comparison, reference: str) -> str:
    return f"it gives {comparison.detail} (by {reference})"


def looped_samples(size: int) -> list[int]:
    count = min(size, MAX_LOOPED_SAMPLES)
    return [step * (size - 1) // max(count - 1, 1) for step in range(count)]


def _dot(left: Tensors, right: Tensors) -> Tensor:
    pairs = zip(left, right, strict=True)
    return torch.stack([(one.to_dense().double() * other.double()).sum().cpu() for one, other in pairs]).sum()


def _backward(outputs: Tensors, leaves: Tensors, weights: Tensors, keep: bool = False) -> list[Tensor]:
    live = [index for index, each in enumerate(outputs) if each.requires_grad]
    if not live:
        return [torch.zeros_like(leaf) for leaf in leaves]
    chosen = [outputs[index] for index in live], leaves, [weights[index] for index in live]
    return list(torch.autograd.grad(*chosen, create_graph=keep, materialize_grads=True))


def _tracked(problem: Problem, function: Callable[..., Any], primals: Tensors) -> tuple[Any, list[Tensor]]:
    problem.reset()
    leaves = [each.detach().requires_grad_() for each in primals]
    return function(*(leaf.clone() for leaf in leaves)), leaves


def _gradient(problem: Problem, *primals: Tensor) -> list[Tensor]:
    loss, leaves = _tracked(problem, problem.loss_at, primals)
    return _backward([loss], leaves, [torch.ones_like(loss)])


def _pullback(problem: Problem) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The outputs, fixed weights for them, and the gradient of their weighted sum."""
    outputs, leaves = _tracked(problem, problem.outputs_at, problem.primals)
    weights = directions([torch.ones_like(each).reshape(-1) for each in outputs])
    weights = [weight.reshape(each.shape) for weight, each in zip(weights, outputs, strict=True)]
    return outputs, weights, _backward(outputs, leaves, weights)


def _contracted(blocks: Any, tangents: Tensors) -> list[Tensor]:
    """A Jacobian, in blocks by output and input, times the tangents."""
    return [
        torch.stack(
            [
                torch.tensordot(doubled(part), doubled(along), along.dim())
                for part, along in zip(row, tangents, strict=True)
            ]
        ).sum(0)
        for row in blocks
    ]


def _by_autograd(name: str, problem: Problem, result: Any) -> tuple[Tensors, Tensors]:
    """The result and what a loop or ordinary autograd makes of the same problem, in one form."""
    if name in ("vmap", "per_sample_grad"):
        indices = looped_samples(problem.batch_size)
        samples = map(problem.sample, indices)
        rows = [
            [tensor.detach().clone() for tensor in tensors_in(each.run())]
            if name == "vmap"
            else [gradient.to_dense() for gradient in _gradient(each, *each.primals)]
            for each in samples
        ]
        return [each[indices] for each in result], [torch.stack(column) for column in zip(*rows, strict=True)]
    if name == "grad":
        return result, _gradient(problem, *problem.primals)
    if name in ("hvp", "hessian"):
        loss, leaves = _tracked(problem, problem.loss_at, problem.primals)
        gradient = _backward([loss], leaves, [torch.ones_like(loss)], keep=True)
        expected = _backward(gradient, leaves, problem.tangents)
        return _along_tangents(name, problem, result), list(map(doubled, expected))
    _, weights, gradient = _pullback(problem)
    if name == "jvp":
        return [_dot(result[1], weights)], [_dot(gradient, problem.tangents)]
    pulled = [
        torch.stack(
            [torch.tensordot(doubled(by), doubled(part), by.dim()) for by, part in zip(weights, column, strict=True)]
        ).sum(0)
        for column in zip(*result, strict=True)
    ]
    return pulled, list(map(doubled, gradient))


def _along_tangents(name: str, problem: Problem, result: Any) -> list[Tensor]:
    if name == "grad":
        return [_dot(result, problem.tangents)]
    if name in ("jvp", "hvp"):
        return [doubled(each) for each in (result[1] if name == "jvp" else result)]
    return _contracted(result, problem.tangents)


def _differenced(transform: Transform, problem: Problem, *primals: Tensor) -> list[Tensor]:
    """What the transform's result, along the tangents, is the derivative of."""
    if transform.reverse and transform.forward:
        return [each.to_dense() for each in _gradient(problem, *primals)]
    problem.reset()
    copies = [each.clone() for each in primals]
    values = [problem.loss_at(*copies)] if transform.of_loss else problem.outputs_at(*copies)
    return [each.detach().clone() for each in values]


def _differences(transform: Transform, problem: Problem, step: float = _STEP) -> list[Tensor]:
    return central_difference(partial(_differenced, transform, problem), problem.primals, problem.tangents, step)


def _smooth_differences(transform: Transform, problem: Problem) -> list[Tensor] | None:
    """Differences that do not depend on the step or its side, as they do at a kink or a jump."""
    central = _differences(transform, problem)
    # The point itself counts: a function of labels, which tests `target == 1`, is smooth all around it.
    ahead = [primal + _STEP * tangent for primal, tangent in zip(problem.primals, problem.tangents, strict=True)]
    values = (_differenced(transform, problem, *point) for point in (ahead, problem.primals))
    one_sided = [(there - here) / _STEP for there, here in zip(*values, strict=True)]
    others = (one_sided, _differences(transform, problem, _STEP * 7))
    steady = _SETTLED._replace(rounding=_SETTLED.miss / 4)
    finite = all(each.isfinite().all() for each in central)
    return central if finite and all(compare(other, central, steady).same for other in others) else None


def _dtype_miss(name: str, problem: Problem, result: Any, outputs: Tensors) -> str:
    if name in ("jvp", "hvp"):
        types = compare_types(*((result[1], result[0]) if name == "jvp" else (result, problem.primals)))
        return "" if types.same else f"the tangent has {types.detail}"
    if name in ("jacrev", "jacfwd", "hessian"):
        for row, output in zip(result, problem.primals if name == "hessian" else outputs, strict=True):
            for block, primal in zip(row, problem.primals, strict=True):
                if block.dtype not in (output.dtype, primal.dtype):
                    return f"the derivative has dtype {block.dtype} instead of {output.dtype}"
    return ""


def _compare_large(actual: Tensors, expected: Tensors, tolerance: Tolerance) -> Comparison:
    """`compare` widens every element, which for a model's gradients costs more than computing them."""
    pairs = [(one.detach(), other.detach()) for one, other in zip(actual, expected, strict=False) if other.numel()]
    plain = all(each.is_floating_point() and each.layout == torch.strided for pair in pairs for each in pair)
    if pairs and plain and compare_types(actual, expected).same:
        gap = torch.stack([(one - other).abs_().max().cpu().double() for one, other in pairs]).max()
        largest = max(float(other.abs().max()) for _, other in pairs)
        if gap <= largest * tolerance.rounding / 100 < float("inf"):
            return SAME
    return compare(actual, expected, tolerance)


def _attempt(compute: Callable[[], Any]) -> Any:
    """None where a reference cannot be had, such as a second derivative that autograd lacks."""
    return observe(compute).value


def _repeatable(problem: Problem) -> bool:
    sample = problem.sample(0)
    first, second = ([each.detach().nan_to_num(0, 0, 0) for each in tensors_in(sample.run())] for _ in range(2))
    return compare(first, second).same


def _primal_miss(transform: Transform, problem: Problem, result: Any, outputs: Tensors) -> str:
    """`jvp` returns the function's value too."""
    if transform.name != "jvp" or not compare(result[0], outputs).different or not _repeatable(problem):
        return ""
    wide = problem.in_double
    wide.reset()
    comparison = compare(transform.apply(wide)[0], _differenced(transform, wide, *wide.primals), _SETTLED)
    return f"the value is {comparison.detail} (by {PLAIN_RUN})" if comparison.different else ""


def gradient_by_autograd(problem: Problem) -> Any:
    return _attempt(lambda: _gradient(problem, *problem.primals))


def judge(
    transform: Transform, problem: Problem, result: Any, *, thorough: bool = True, random: bool = False
) -> Judgement:
    """Without `thorough`, a result that agrees with the loop or with autograd is looked at no further.

    With `random`, one that does not agree is only suspect: a transform may draw its numbers in another order.
    """
    name = transform.name
    ordinary = LOOP if transform.batched else AUTOGRAD
    if thorough:
        needs_outputs = transform.differentiates and not transform.of_loss
        outputs = _attempt(lambda: _differenced(transform, problem, *problem.primals)) if needs_outputs else []
        if miss := _attempt(lambda: _dtype_miss(name, problem, result, outputs)):
            return Judgement(miss=miss, certain=True, of_types=True)
        if not random and (miss := _attempt(lambda: _primal_miss(transform, problem, result, outputs))):
            return Judgement(miss=miss, certain=True)
    tolerance = tolerance_for(*problem.tensors, *tensors_in(result))
    first = {ordinary: _attempt(lambda: _compare_large(*_by_autograd(name, problem, result), tolerance))}
    if first[ordinary] and first[ordinary].error == float("inf"):
        return Judgement(miss=_missed(first[ordinary], ordinary), certain=True, of_types=True)
    if random and first[ordinary] and not first[ordinary].same:
        return Judgement(miss=_missed(first[ordinary], ordinary))
    if thorough and not transform.batched:
        first[DIFFERENCES] = _attempt(
            lambda: compare(
                _along_tangents(name, problem, result), _differences(transform, problem.in_double), tolerance
            )
        )
    agreed = tuple(reference for reference, comparison in first.items() if comparison and comparison.same)
    if len(agreed) == sum(comparison is not None for comparison in first.values()):
        return Judgement(agreed, note="" if agreed else "No reference could be computed, so values were not compared.")
    if not _attempt(lambda: _repeatable(problem)):
        note = "Two plain runs differ, as with randomness from outside torch, so values were not compared."
        return Judgement(note=note)
    settled = _settle(transform, problem, first[ordinary])
    return settled._replace(agreed=tuple(each for each in first if each in agreed + settled.agreed))


def _settle(transform: Transform, problem: Problem, first: Comparison | None) -> Judgement:
    """Look at a disagreement again with the transform and its references all in float64."""
    name, wide = transform.name, problem.in_double
    ordinary = LOOP if transform.batched else AUTOGRAD
    problem.reset()
    again = _attempt(lambda: transform.apply(wide))
    if again is None:
        if first and first.different:
            return Judgement(miss=_missed(first, ordinary), certain=not transform.forward)
        return Judgement(note="" if first and first.same else "Rounding may explain a difference; float64 did not run.")
    direct = _attempt(lambda: compare(*_by_autograd(name, wide, again), _SETTLED)) or Comparison(Agreement.UNCLEAR)
    differences = None if transform.batched else _attempt(lambda: _smooth_differences(transform, wide))
    claimed = _along_tangents(name, wide, again) if differences else []
    numeric = compare(claimed, differences, _SETTLED) if differences else Comparison(Agreement.UNCLEAR)
    finite = all(each.to_dense().isfinite().all() for each in tensors_in(again))
    # The difference of a loss is one number, too coarse to overrule autograd's whole gradient.
    if direct.different and (transform.batched or name == "grad"):
        return Judgement(miss=_missed(direct, ordinary), certain=True)
    agreed = (ordinary,) * direct.same + (DIFFERENCES,) * numeric.same
    if numeric.different:
        return Judgement(agreed, _missed(numeric, DIFFERENCES), direct.different, direct.same)
    if not finite and not _attempt(lambda: all(each.isfinite().all() for each in real_outputs(wide.run()))):
        return Judgement(note="The function's own value is not finite, so its derivative was not compared.")
    if direct.different and not numeric.same:
        return Judgement(miss=_missed(direct, ordinary), certain=not finite)
    if not finite:
        return Judgement(agreed, note=f"The result is not finite, and {ordinary} does no better.")
    if not agreed:
        return Judgement(note="No reference is conclusive at these inputs, as happens at a kink or a singularity.")
    if first and not first.same and direct.same:
        return Judgement(agreed, note=f"It differs from {ordinary} by rounding only: in float64 they agree.")
    return Judgement(agreed)
