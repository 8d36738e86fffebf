"""How a value that was computed without derivatives gets them, at every open level.

`attach` takes finished values and a `OwnDerivative`, and joins them in a Function that every transform supports. A
derivative needs only its reverse mode. Forward mode is the transpose: a backward pass is linear in its cotangents, so
differentiating it by them gives the Jacobian's product with a tangent. A backward that clips, or that leaves torch, has
no such derivative, which one more call of it shows. The product is then built from the Jacobian's rows, one by one.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from opmatrix.internals import levels
from opmatrix.internals.tensors import is_inexact, unwrapped
from opmatrix.polyfills.rule import switch

ByPosition = dict[int, Tensor]
"""Tangents or cotangents of some inputs or outputs. One that is zero is left out."""


class OwnDerivative(NamedTuple):
    saved: Sequence[int]
    """The tensors that it needs, as positions among the inputs, the outputs and the constants, in that order."""
    pull: Callable[[list[Tensor], ByPosition, Collection[int]], ByPosition]
    """From the saved tensors and the outputs' cotangents, the gradients of the inputs that are asked for."""
    push: Callable[[list[Tensor], ByPosition], ByPosition] | None = None
    """From the saved tensors and the inputs' tangents, those of the outputs."""


def attach(
    derivative: OwnDerivative, inputs: Sequence[Tensor], values: Sequence[Tensor], constants: Sequence[Tensor] = ()
) -> tuple[Tensor, ...]:
    """The values, as outputs that depend on the inputs by this derivative."""
    values = [value.detach() for value in values]
    plan = _Plan(derivative, len(inputs), len(values))
    return tuple(Attached.apply(plan, *inputs, *values, *constants))  # type: ignore[no-untyped-call]


class _Plan:
    """No tuple, because the transforms would look inside one."""

    def __init__(self, derivative: OwnDerivative, inputs: int, outputs: int) -> None:
        self.derivative, self.inputs, self.outputs = derivative, inputs, slice(inputs, inputs + outputs)
        self.blocks = switch.blocks


class Attached(torch.autograd.Function):
    @staticmethod
    def forward(plan: _Plan, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(value.detach() for value in tensors[plan.outputs])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.plan, *tensors = inputs
        tensors[ctx.plan.outputs] = output
        saved = [tensors[position] for position in ctx.plan.derivative.saved]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        ctx.layouts = [Layout.of(tensor) for tensor in output]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = [position for position in range(ctx.plan.inputs) if ctx.needs_input_grad[position + 1]]
        given = by_position(cotangents)
        with ExitStack() as stack:
            for block in () if switch.blocks else ctx.plan.blocks:  # `.backward()` may come after the block
                stack.enter_context(block)
            gradients = ctx.plan.derivative.pull(list(ctx.saved_tensors), given, wanted) if given and wanted else {}
        return None, *(gradients.get(position) for position in range(len(ctx.needs_input_grad) - 1))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        derivative, given = ctx.plan.derivative, by_position(tangents[: ctx.plan.inputs])
        # torch turns forward mode off here at every level, which would make an outer level's derivative zero.
        with levels.forward_ad(True):
            saved = [unpack_dual(tensor).primal if is_inexact(tensor) else tensor for tensor in ctx.saved_tensors]
            if not given:
                pushed = {}
            elif derivative.push is not None:
                pushed = derivative.push(saved, given)
            else:
                pull = lambda cotangents: derivative.pull(saved, cotangents, list(given))  # noqa: E731
                pushed = transposed(pull, dict(enumerate(ctx.layouts)), given, torch.func.vjp)
            return tuple(pushed[at] if at in pushed else layout.zeros() for at, layout in enumerate(ctx.layouts))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], plan: _Plan, *tensors: Tensor) -> tuple[Any, Any]:
        operands, dims = list(tensors), list(in_dims[1:])
        for at in range(plan.outputs.start, plan.outputs.stop):
            if dims[at] is None:  # each sample has a cotangent of its own
                operands[at], dims[at] = operands[at].expand(info.batch_size, *operands[at].shape).clone(), 0
        derivative = _over_a_batch(plan, dims, info.batch_size, info.randomness)
        outputs = attach(derivative, operands[: plan.inputs], operands[plan.outputs], operands[plan.outputs.stop :])
        return outputs, tuple(dims[plan.outputs])


def _over_a_batch(plan: _Plan, dims: list[int | None], size: int, randomness: str) -> OwnDerivative:
    positions, pull_one, push_one = plan.derivative
    out_dims: list[Any] = dims[plan.outputs]

    def mapped(function: Callable[..., ByPosition], saved: list[Tensor], given: ByPosition, given_dims: Any) -> Any:
        in_dims = ([dims[at] for at in positions], {at: given_dims[at] for at in given}, 0)
        batched = torch.vmap(lambda saved, given, _: function(saved, given), in_dims, randomness=randomness)
        return batched(saved, given, torch.empty(size))  # the last tells the size when nothing else is batched

    def pull(saved: list[Tensor], cotangents: ByPosition, wanted: Collection[int]) -> ByPosition:
        gradients = mapped(lambda saved, given: pull_one(saved, given, wanted), saved, cotangents, out_dims)
        return {at: each.sum(0) if dims[at] is None else each.movedim(0, dims[at]) for at, each in gradients.items()}

    def push(saved: list[Tensor], tangents: ByPosition) -> ByPosition:
        assert push_one is not None
        return {at: each.movedim(0, out_dims[at]) for at, each in mapped(push_one, saved, tangents, dims).items()}

    return OwnDerivative(positions, pull, push if push_one else None)


def by_position(tensors: Sequence[Tensor | None]) -> ByPosition:
    return {position: tensor for position, tensor in enumerate(tensors) if tensor is not None}


class Layout(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tensor.shape, tensor.dtype, tensor.device)

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    def uneven(self, step: float) -> Tensor:
        """Numbers of both signs with no pattern, which take nothing from a generator."""
        angles = torch.arange(1, self.shape.numel() + 1, device=self.device).reshape(self.shape) * step
        return (3 * (torch.complex(angles.sin(), angles.cos()) if self.dtype.is_complex else angles.sin())).to(
            self.dtype
        )


def transposed(
    pull: Callable[[ByPosition], ByPosition], outputs: Mapping[int, Layout], tangents: ByPosition, vjp: Any
) -> ByPosition:
    """The outputs' tangents, from the function that gives the inputs' gradients. `vjp` is like `torch.func.vjp`."""

    def gradients_for(cotangents: ByPosition) -> ByPosition:
        gradients = pull(cotangents)
        return {at: gradients[at] if at in gradients else torch.zeros_like(tangents[at]) for at in tangents}

    try:
        _, transpose = vjp(gradients_for, {at: layout.uneven(0.7) for at, layout in outputs.items()})
        (pushed,) = transpose(dict(tangents))
        probe = {at: layout.uneven(1.9) for at, layout in outputs.items()}
        with torch.no_grad():
            if _products_agree((probe, pushed), (gradients_for(probe), tangents)):
                return dict(pushed)
    except RuntimeError:
        pass  # The backward has no derivative of its own. If it cannot run at all, it raises again below.
    return {at: _row_by_row(gradients_for, at, layout, tangents) for at, layout in outputs.items()}


def _products(left: ByPosition, right: ByPosition) -> Tensor:
    return torch.cat([torch.real(left[at].conj() * right[at]).flatten() for at in left])


def _products_agree(*pairs: tuple[ByPosition, ByPosition]) -> bool:
    """Whether two inner products are finite and equal in every sample, to the precision of the coarsest tensor."""
    first, second = (_products(*pair) for pair in pairs)
    epsilon = max(torch.finfo(tensor.dtype).eps for pair in pairs for tensor in pair[0].values())
    agrees = (first.sum() - second.sum()).abs() <= 32 * epsilon * (first.abs().sum() + second.abs().sum())
    with levels.plainly():
        return bool(unwrapped(agrees).all())


def _row_by_row(pull: Callable[[ByPosition], ByPosition], output: int, layout: Layout, tangents: ByPosition) -> Tensor:
    def entries(unit: complex) -> Tensor:
        positions = torch.arange(layout.shape.numel(), device=layout.device).reshape(layout.shape)
        rows = (pull({output: (positions == at).to(layout.dtype) * unit}) for at in range(positions.numel()))
        return torch.stack([_products(row, tangents).sum() for row in rows]).reshape(layout.shape)

    if layout.shape.numel() == 0:
        return layout.zeros()
    return (entries(1) + 1j * entries(1j) if layout.dtype.is_complex else entries(1)).to(layout.dtype)


def without_derivative(values: Sequence[Any], inputs: Sequence[Tensor], name: str) -> list[Any]:
    """The values, made to raise if anything differentiates them by the inputs. Left alone, that would give zero."""

    def refuse(*_: Any) -> NoReturn:
        raise RuntimeError(
            f"{name} offers no second derivative: its backward is marked once_differentiable, or it leaves autograd."
        )

    tensors = {at: value for at, value in enumerate(values) if isinstance(value, Tensor) and is_inexact(value)}
    if not tensors or not any(map(levels.is_differentiated, inputs)):
        return list(values)
    guards = attach(OwnDerivative((), refuse, refuse), inputs, [torch.ones(())])
    return [value * guards[0].to(value.dtype) if at in tensors else value for at, value in enumerate(values)]
