"""Giving torch's own value a derivative that torch lacks, or gets wrong.

NOTE [The value is torch's]

A formula that is equal to an operator on paper is not equal to it in floating point: it cancels, overflows and spreads
NaN in other places, and it has none of the operator's checks. So a rule never returns its formula's value. The kernel
runs first, with no derivative recorded, and raises whatever it raises. Then the formula runs, and the result takes its
numbers, dtype and strides from the kernel, and its derivatives of every order from the formula.

A backward kernel that has no derivative is treated in the same way, with the gradient of a formula as its formula.
Ordinary autograd may or may not go through it later, so there the formula runs only if that backward pass comes.
"""

import threading
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp

from opmatrix.internals import dispatch
from opmatrix.internals.tensors import inexact, is_inexact, tensors_in, unwrapped, with_tensors
from opmatrix.polyfills.batching import as_tuple, run_on_sample, widened, with_batch_of
from opmatrix.polyfills.calls import batched, differentiated, forward_mode


class _Thread(threading.local):
    def __init__(self) -> None:
        self.in_formula: list[dispatch.Overload] = []
        """The operators whose formulas are running. A formula that calls its own operator gets torch's."""


_thread = _Thread()


def run_with_formula(
    formula: Callable[..., Any], overload: dispatch.Overload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A formula may leave out trailing results that have no derivative."""
    if overload in _thread.in_formula:
        return NotImplemented
    _thread.in_formula.append(overload)
    try:
        values = _kernel_value(overload, args, kwargs)
        if not differentiated(args, kwargs):
            return values
        with dispatch.without_autocast():
            results = _formula_results(formula, as_tuple(values), widened(args), widened(kwargs))
    finally:
        _thread.in_formula.pop()
    if results is NotImplemented:
        return NotImplemented
    joined = list(map(_with_derivatives, as_tuple(values), chain(as_tuple(results), repeat(None))))
    return joined[0] if isinstance(values, Tensor) else tuple(joined)


def _formula_results(formula: Callable[..., Any], values: tuple[Any, ...], args: Any, kwargs: Any) -> Any:
    """Formulas need not take empty tensors. An empty result only has to be tied to the inputs."""
    if all(value.numel() == 0 for value in inexact(tensors_in(values))):
        tie = sum(tensor.flatten()[:0].real.sum() for tensor in inexact(tensors_in((args, kwargs))))
        return [torch.zeros_like(value) + tie if value is not None and is_inexact(value) else None for value in values]
    try:
        return formula(*args, **kwargs)
    except (RuntimeError, IndexError):
        if all(unwrapped(tensor).numel() for tensor in tensors_in(args)):
            raise
        return NotImplemented


def _kernel_value(overload: dispatch.Overload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The wrappers that the value does not need come off. That is faster, and suits kernels that read an address."""
    is_batched = batched(args, kwargs)
    if not (is_batched or dispatch.is_functionalizing()):
        with dispatch.outside_transforms():
            args, kwargs = with_tensors((args, kwargs), unwrapped)
            return overload.operator(*args, **kwargs)
    if is_batched and 0 not in dispatch.vmap_sizes().values():
        run_on_sample(overload, args, kwargs)  # a batching rule of torch may check less than its kernel does
    with dispatch.without_derivatives(), dispatch.below_inner_derivatives() as unwrap:
        args, kwargs = with_tensors((args, kwargs), unwrap)
        return overload.operator(*args, **kwargs)


def _with_derivatives(value: Tensor | None, formula: Tensor | None) -> Tensor | None:
    """A tensor with the numbers of `value` and the derivatives of `formula`."""
    if value is None or formula is None:
        return value
    formula = formula.reshape(value.shape).to(value.dtype)
    value = with_batch_of(value, formula)
    if dispatch.is_functionalizing():  # it would turn the write below into a result with no derivative
        return value + torch.where(formula.isfinite(), formula - formula.detach(), 0)
    # Adding `formula - formula.detach()` would spread the formula's NaN. A write through a detached view changes the
    # numbers and nothing else, and costs a fraction of what an autograd.Function does under a transform.
    result = torch.empty_like(value).copy_(formula)
    result.detach().copy_(value)
    return result


def run_backward_with_formula(
    names: Sequence[str],
    formula: Callable[..., Tensor],
    overload: dispatch.Overload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`formula` computes the forward pass from the named arguments. The first argument is the output's gradient."""
    named = dict(zip(overload.names, args, strict=True)) | kwargs
    if not differentiated(args[0], [named.get(name) for name in names]):
        return NotImplemented

    def gradients(*args: Any, **kwargs: Any) -> list[Tensor | None]:
        named = dict(zip(overload.names, args, strict=True)) | kwargs
        return _gradients(formula, [named.get(name) for name in names], [args[0]], overload.returns)

    if forward_mode(args, kwargs) or dispatch.is_functionalizing():
        return run_with_formula(gradients, overload, args, kwargs)
    # The other tensors, such as the saved output, are results of the forward pass, which the formula computes itself.
    used = {overload.names[0], *names}
    values = [value if name in used else with_tensors(value, Tensor.detach) for name, value in named.items()]

    def with_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *values: function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    apply: Callable[..., Any] = _DifferentiatedOnDemand.apply
    return apply(with_arguments(overload.operator), with_arguments(gradients), *values)


def _gradients(
    function: Callable[..., Any], inputs: Sequence[Any], cotangents: Sequence[Tensor | None], count: int | None = None
) -> list[Tensor | None]:
    """The gradients of the first `count` inputs, with None for each that can have none."""
    inputs, cotangents = widened((list(inputs), list(cotangents)))
    positions = [index for index, value in enumerate(inputs[:count]) if isinstance(value, Tensor) and is_inexact(value)]

    def outputs(*tensors: Tensor) -> list[Tensor]:
        given = dict(zip(positions, tensors, strict=True))
        results = as_tuple(function(*(given.get(index, value) for index, value in enumerate(inputs))))
        pairs = zip(results, cotangents, strict=False)
        return [result.reshape(cotangent.shape) for result, cotangent in pairs if cotangent is not None]

    with dispatch.without_autocast():
        pullback = vjp(outputs, *(inputs[index] for index in positions))[1]
        found = dict(zip(positions, pullback(tensors_in(cotangents)), strict=True))
    return [found.get(index) for index in range(len(inputs[:count]))]


class _DifferentiatedOnDemand(torch.autograd.Function):
    """Runs a kernel, and in a backward pass differentiates a formula in its place."""

    generate_vmap_rule = True

    @staticmethod
    def forward(kernel: Callable[..., Any], formula: Callable[..., Any], *args: Any) -> Any:
        return kernel(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _, ctx.formula, *args = inputs
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        args = [other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        return None, None, *_gradients(ctx.formula, args, cotangents)
