"""Adapted functions: an `autograd.Function` or a `custom_op` that lacks `setup_context`, a vmap rule or a `jvp`.

The function's own backward is the truth. Its forward runs where it is called, without derivatives and with a stand-in
for `ctx`, and `derivatives.attach` then gives the outputs that backward at every level. The tensors that the forward
left on `ctx` travel through the levels as saved tensors, and are put on a new stand-in for each backward.

Forward and backward each run on the whole batch if they can. One that cannot, because it calls NumPy or reads values,
runs on plain tensors for each sample in turn, while the rest of the model stays batched. Samples may then leave
different things on `ctx`. Each gets a ticket, a batched number by which the backward finds its own.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx, once_differentiable
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from opmatrix.internals import dispatch, levels
from opmatrix.internals.tensors import is_inexact, tensors_in, with_tensors
from opmatrix.polyfills.patterns import runs
from opmatrix.polyfills.patterns.autograd_calls import current_weights
from opmatrix.polyfills.patterns.derivatives import ByPosition, Layout, OwnDerivative, attach, without_derivative
from opmatrix.polyfills.patterns.reads import as_batch, for_each_sample, item
from opmatrix.polyfills.rule import Rule, Values, try_vmap_grad


def _case(values: Values) -> None:
    class Double(Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, cotangent: 2 * cotangent)

    try_vmap_grad(Double.apply, values(2, 3))


adapted_functions = Rule(
    "adapted_functions",
    "An autograd.Function or a custom_op without setup_context, vmap and jvp raises, or has a zero tangent.",
    _case,
)

_ONCE = once_differentiable(lambda ctx: None).__code__


class Definition(NamedTuple):
    """A function in the old style, in which each part takes `ctx` first."""

    name: str
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    jvp: Callable[..., Any] | None = None


def backward_of(function: Any) -> Any:
    return function.backward if function.vjp is Function.vjp else function.vjp


def _is_once_wrapper(function: Any) -> bool:
    return getattr(function, "__code__", None) is _ONCE


def is_once_differentiable(backward: Any) -> bool:
    return _is_once_wrapper(inspect.unwrap(backward, stop=_is_once_wrapper))


def holds_objects(attributes: dict[str, Any]) -> bool:
    """Whether `ctx` holds more than tensors and plain values, and so may lead a backward to a module."""
    plain = Tensor | Number | str | slice | torch.dtype | torch.device | None
    return not all(isinstance(leaf, plain | torch.Size) for leaf in levels.pytree.tree_leaves(attributes))


def needs_adapting(function: Any) -> bool:
    """Whether torch would raise for this call, or give a wrong second derivative."""
    if function.setup_context is Function.setup_context:
        return True
    if function.__module__.startswith("opmatrix."):  # the rules' own
        return False
    has_vmap = function.generate_vmap_rule or function.vmap is not Function.vmap
    if not has_vmap and dispatch.vmap_sizes():
        return True
    forward = len(levels.jvp_levels()) or dispatch.forward_levels()
    if forward > 1 or (forward and function.jvp is Function.jvp):
        return True
    return len(levels.derivative_levels()) > 1 and is_once_differentiable(backward_of(function))


def apply_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def forward_then_setup(ctx: Any, *inputs: Any) -> Any:
        output = function.forward(*inputs)
        function.setup_context(ctx, inputs, output)
        return output

    old_style = function.setup_context is Function.setup_context
    if kwargs or not old_style:
        bound = inspect.signature(function.forward).bind(*[None] * old_style, *args, **kwargs)
        bound.apply_defaults()
        args = bound.args[old_style:]
    forward = function.forward if old_style else forward_then_setup
    jvp = None if function.jvp is Function.jvp else function.jvp
    return _Call(Definition(function.__name__, forward, backward_of(function), jvp), args).outputs()


@adapted_functions.patches("torch.autograd.Function.apply")
def function_apply(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    has_own_rule = (
        levels.is_hook_function(function) or levels.is_part_of_an_operator(function) or function is CheckpointFunction
    )
    return NotImplemented if has_own_rule or not needs_adapting(function) else apply_function(function, args, kwargs)


def call_custom_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = levels.custom_operator(operator)
    if found is None or not (levels.derivative_levels() or dispatch.forward_levels()):
        return NotImplemented
    overload, setup_context, backward = found
    inputs, keywords = levels.with_defaults(overload, args, kwargs)
    if backward is None or not any(map(levels.is_differentiated, runs.tensors_of(inputs))):
        return NotImplemented
    schema = levels.schema_of(overload)
    if any(
        str(part.type).startswith("List[") and "Tensor" in str(part.type)
        for part in (*schema.arguments, *schema.returns)
    ):
        return NotImplemented

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = overload(*inputs, **keywords)
        if setup_context is not None:
            setup_context(
                ctx=ctx, inputs=inputs, output=output, **({"keyword_only_inputs": keywords} if keywords else {})
            )
        return output

    adapted_functions.note_use()
    return _Call(Definition(str(overload), forward, backward), inputs).outputs()


@adapted_functions.patches(levels.CUSTOM_OPERATOR_CALL)
def custom_operator(original: Callable[..., Any], operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_custom_operator(operator, args, kwargs)


@adapted_functions.patches(levels.REDISPATCH)
def past_autograd(original: Callable[..., Any], operator: Any, /, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """An operator that is defined in Python drops its tangents here, if it was called by a name that no patch sees."""
    if any(map(levels.drops_tangent, runs.tensors_of(args))):
        message = f"{operator} has no forward mode"
        if runs.thread.frames:
            runs.stop(runs.thread.frames[-1].root, reason=message)
        raise NotImplementedError(message)
    return NotImplemented


@adapted_functions.wraps(levels.TRACE_FOR_LINEARIZE)
def trace_for_linearize(original: Callable[..., Any], step: Callable[..., Any]) -> Any:
    """linearize traces forward mode without opening a transform, so it gets a vmap that maps over nothing."""
    if step.__name__ != "make_fx":
        return original(step)

    def under_vmap(function: Callable[[Any], Any], tangents: Any) -> Any:
        with levels.idle_vmap():
            return function(tangents)

    return lambda function: original(step)(lambda tangents: under_vmap(function, tangents))


class _Context(FunctionCtx):
    """Stands in for `ctx`. Its base class keeps what the forward saves and marks in plain attributes."""

    to_save: Any = ()
    saved_for_forward: Any = ()
    materialize_grads = True
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Any, ...]


@cache
def _slot(position: int) -> Any:
    """An empty tensor that marks the place of a real one, in a value from which the tensors were taken out."""
    with levels.plainly():
        slot: Any = torch.empty(0)
    slot.position = position
    return slot


def _fill(value: Any, tensors: Any) -> Any:
    return with_tensors(value, lambda slot: tensors[vars(slot)["position"]])


class _Truthful(TorchFunctionMode):
    """Answers `requires_grad` as ordinary autograd would, and sees whether code turns autograd off."""

    def __init__(self, tracked: Sequence[Tensor], may_accumulate: bool = True) -> None:
        super().__init__()
        self.may_accumulate = may_accumulate
        self.tracked, self.grad_enabled, self.left_autograd = tracked, torch.is_grad_enabled(), False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__self__", None) is Tensor.requires_grad and function.__name__ == "__get__":
            return any(args[0] is tensor for tensor in self.tracked) or function(*args)
        if function in (Tensor.backward, torch.autograd.backward) and not self.may_accumulate:
            raise RuntimeError("a backward calls .backward(), whose gradients no transform would see")
        result = function(*args, **(kwargs or {}))
        self.left_autograd |= self.grad_enabled and not torch.is_grad_enabled() and isinstance(result, Tensor)
        return result


def _batched_or_looped(function: Callable[..., Any], tensors: Sequence[Tensor]) -> tuple[list[Any], bool]:
    """One result for the whole batch and False, or else one for each sample and True."""
    frame = runs.RunFrame(list(tensors))
    frame.sealed, frame.needs = True, runs.Needs()
    frame.begin(frame.arguments)
    frame.randoms = (runs.RandomState(tensors),)
    runs.thread.frames.append(frame)
    try:
        try:
            return [frame.attempt(function, *tensors)], False
        except runs.Stop as stop:
            if not frame.takes(stop):
                raise
        except Exception as error:
            if not runs.is_mendable(error):
                raise
        frame.undo()
    finally:
        runs.thread.frames.pop()
    frame.randoms[0].restore()
    results = [] if frame.state else for_each_sample(function, tensors)
    if not results or (dispatch.vmap_sizes() and (frame.randoms[0].has_changed() or frame.written_inputs())):
        raise RuntimeError("a Function that needs plain tensors draws random numbers, or writes to other tensors")
    return results, True


class _Outputs(NamedTuple):
    """What a forward returned, with slots for its tensors."""

    parts: list[Any]
    is_tuple: bool
    varying: list[int]
    """The positions of the parts that have a derivative."""


class _Call:
    """One call of an adapted function. It keeps no tensor, so that only autograd decides how long they live.

    Inputs are counted among the arguments that are tensors, and slots among those inputs and then the new tensors.
    """

    def __init__(self, definition: Definition, args: tuple[Any, ...]) -> None:
        self.definition, self.args, self.count = definition, args, len(args)
        self.places = [at for at, arg in enumerate(args) if isinstance(arg, Tensor)]
        self.layouts = [Layout.of(args[at]) for at in self.places]
        self.tracked = [at for at, place in enumerate(self.places) if levels.is_differentiated(args[place])]
        self.may_accumulate = not levels.derivative_levels()

    def _needs_input_grad(self, wanted: Collection[int]) -> tuple[bool, ...]:
        places = {self.places[at] for at in wanted}
        return tuple(place in places for place in range(self.count))

    def _forward(self, *inputs: Tensor) -> tuple[_Outputs, dict[str, Any], list[Tensor]]:
        """The outputs and the attributes of `ctx`, with slots for their tensors, and those tensors that are new."""
        ctx, given = _Context(), dict(zip(self.places, inputs, strict=True))
        ctx.needs_input_grad = self._needs_input_grad(self.tracked)
        with _Truthful([inputs[at] for at in self.tracked]):
            output = self.definition.forward(ctx, *(given.get(at, arg) for at, arg in enumerate(self.args)))
        pool = {id(tensor): tensor for tensor in inputs}

        def slot_of(tensor: Tensor) -> Any:
            pool.setdefault(id(tensor), tensor)
            return _slot(list(pool).index(id(tensor)))

        parts, constant = _as_tuple(output), {id(tensor) for tensor in vars(ctx).pop("non_differentiable", ())}
        varying = [
            at for at, x in enumerate(parts) if isinstance(x, Tensor) and is_inexact(x) and id(x) not in constant
        ]
        # An input that is returned as it is becomes an output of its own.
        slots = with_tensors([x.detach() if id(x) in pool else x for x in parts], slot_of)
        outputs, state = _Outputs(slots, isinstance(output, tuple), varying), with_tensors(vars(ctx), slot_of)
        return outputs, state, list(pool.values())[len(inputs) :]

    def outputs(self) -> Any:
        inputs = [self.args[place] for place in self.places]
        with dispatch.without_derivatives():
            detached = [tensor.detach() for tensor in inputs]
            results, looped = _batched_or_looped(self._forward, detached)
        del self.args
        described, self.states, new = zip(*results, strict=True)
        if not _all_equal(described) or len(set(map(len, new))) > 1 or self.states[0].get("dirty_tensors"):
            raise RuntimeError(f"{self.definition.name} works in place, or gives its samples different kinds of result")
        pool = [*inputs, *([as_batch(column, detached) for column in zip(*new, strict=True)] if looped else new[0])]
        self.weights = current_weights() if holds_objects(self.states[0]) else nullcontext
        self.has_ticket = not _all_equal(self.states)
        if self.has_ticket:
            with levels.plainly():
                tickets = list(torch.arange(len(results)))
            pool.append(as_batch(tickets, detached))

        slots, is_tuple, self.varying = described[0]
        parts = list(_fill(slots, pool))
        self.output_layouts = [Layout.of(part) if isinstance(part, Tensor) else None for part in parts]
        if self.tracked and self.varying:
            *attached, _anchor = self._attach(pool, [slots[at].position for at in self.varying])
            for at, output in zip(self.varying, attached, strict=True):
                parts[at] = output
        return tuple(parts) if is_tuple else parts[0]

    def _attach(self, pool: list[Tensor], varying: list[int]) -> tuple[Tensor, ...]:
        """A last output, the anchor, stands for all the inputs when a second derivative must be refused."""
        count = len(self.places)
        self.slots = sorted({vars(slot)["position"] for slot in tensors_in(self.states)})
        self.slots += [len(pool) - 1] * self.has_ticket
        constants = [at for at in self.slots if at >= count and at not in varying]
        order = [*range(count), *varying, None, *constants]
        saved = [order.index(at) for at in (*self.slots, None)]
        derivative = OwnDerivative(saved, self._pull, self._push if self.definition.jvp else None)
        values = [*(pool[at] for at in varying), torch.zeros(())]
        return attach(derivative, pool[:count], values, [pool[at] for at in constants])

    def _context(self, saved: Sequence[Tensor], wanted: Collection[int]) -> _Context:
        ctx = _Context()
        state = self.states[item(saved[-1]) if self.has_ticket else 0]
        vars(ctx).update(_fill(state, dict(zip(self.slots, saved, strict=True))))
        ctx.needs_input_grad, ctx.saved_tensors = self._needs_input_grad(wanted), tuple(ctx.to_save)
        return ctx

    def _pull(self, saved: list[Tensor], cotangents: ByPosition, wanted: Collection[int]) -> ByPosition:
        *saved, anchor = saved
        cotangents = {at: tensor for at, tensor in cotangents.items() if at < len(self.varying)}
        backward, once = self.definition.backward, is_once_differentiable(self.definition.backward)
        if _is_once_wrapper(backward):  # forward mode needs its derivative by the cotangents
            backward = backward.__wrapped__  # type: ignore[attr-defined]

        def run(*tensors: Tensor) -> tuple[ByPosition, bool]:
            ctx = self._context(tensors[: len(saved)], wanted)
            given = dict(zip((self.varying[at] for at in cotangents), tensors[len(saved) :], strict=True))
            for at, layout in enumerate(self.output_layouts):
                if at not in given and layout is not None and ctx.materialize_grads:
                    given[at] = layout.zeros()
            tracked = [x for at, x in zip(self.slots, tensors, strict=False) if at in self.tracked]
            with self.weights(), _Truthful(tracked, self.may_accumulate) as seen:
                gradients = _as_tuple(backward(ctx, *map(given.get, range(len(self.output_layouts)))))
            if len(gradients) < self.count or any(extra is not None for extra in gradients[self.count :]):
                raise RuntimeError(
                    f"{self.definition.name} returned {len(gradients)} gradients for {self.count} inputs"
                )
            found = {at: gradients[self.places[at]] for at in wanted if gradients[self.places[at]] is not None}
            return {at: _like_input(gradient, self.layouts[at]) for at, gradient in found.items()}, seen.left_autograd

        if not cotangents:
            return {}
        tensors = [*saved, *cotangents.values()]
        results, looped = _batched_or_looped(run, tensors)
        gradients: ByPosition = results[0][0]
        left_autograd = results[0][1]
        if looped:
            with levels.plainly():
                zeros = {at: self.layouts[at].zeros() for at in wanted}
            gradients = {at: as_batch([each.get(at, zeros[at]) for each, _ in results], tensors) for at in wanted}
        if not (once or looped or left_autograd):
            return gradients
        hidden = [anchor, *cotangents.values()] if looped or left_autograd else [anchor]
        guarded = without_derivative(list(gradients.values()), hidden, self.definition.name)
        return dict(zip(gradients, guarded, strict=True))

    def _push(self, saved: list[Tensor], tangents: ByPosition) -> ByPosition:
        assert self.definition.jvp is not None
        ctx = self._context(saved[:-1], tangents)
        ctx.saved_tensors = tuple(ctx.saved_for_forward)
        given = {self.places[at]: tangent for at, tangent in tangents.items()}
        if ctx.materialize_grads:
            given = {place: layout.zeros() for place, layout in zip(self.places, self.layouts, strict=True)} | given
        pushed = _as_tuple(self.definition.jvp(ctx, *map(given.get, range(self.count))))
        return {at: pushed[output] for at, output in enumerate(self.varying) if pushed[output] is not None}


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _like_input(gradient: Tensor, layout: Layout) -> Tensor:
    """Autograd sums a gradient over the dimensions that were broadcast, and casts it."""
    gradient = gradient if gradient.shape == layout.shape else gradient.sum_to_size(layout.shape)
    return (gradient if layout.dtype.is_complex else torch.real(gradient)).to(layout.device, layout.dtype)


def _all_equal(values: Sequence[Any]) -> bool:
    with suppress(ValueError, RuntimeError):  # an array has no truth value
        return all(value == values[0] for value in values[1:])
    return False
