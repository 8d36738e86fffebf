"""Adapted functions: an `autograd.Function` or a `custom_op` that lacks `setup_context`, a vmap rule or a `jvp`.

The function's own backward is the truth. Its forward runs where it is called, without derivatives and with a stand-in
for `ctx`, and `derivatives.attach` then gives the outputs that backward at every level. The tensors that the forward left
on `ctx` travel through the levels as saved tensors, and are put on a new stand-in for each backward.

Forward and backward each run on the whole batch if they can. One that cannot, because it calls NumPy or reads values,
runs on plain tensors for each sample in turn, while the rest of the model stays batched. Samples may then leave
different things on `ctx`. Each gets a ticket, a batched number by which the backward finds its own.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx, once_differentiable
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from opmatrix.internals import dispatch, levels
from opmatrix.internals.tensors import is_inexact, tensors_in, with_tensors
from opmatrix.polyfills.calls import batched
from opmatrix.polyfills.cases import Values, try_vmap_grad
from opmatrix.polyfills.patterns import runs
from opmatrix.polyfills.patterns.derivatives import ByPosition, Derivative, Layout, attach, without_derivative
from opmatrix.polyfills.patterns.reads import as_batch, for_each_sample, item
from opmatrix.polyfills.rule import Rule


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


def is_once_differentiable(backward: Any) -> bool:
    marked = lambda function: getattr(function, "__code__", None) is _ONCE  # noqa: E731
    return marked(inspect.unwrap(backward, stop=marked))


def needs_adapting(function: Any, args: tuple[Any, ...]) -> bool:
    """Whether torch would raise for this call, or give a wrong second derivative."""
    if function.setup_context is Function.setup_context:
        return True
    if function.__module__.startswith("opmatrix."):  # the rules' own
        return False
    has_vmap = function.generate_vmap_rule or function.vmap is not Function.vmap
    if not has_vmap and batched(runs.tensors_of(args)):
        return True
    forward = len(levels.jvp_levels())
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
    return (
        NotImplemented if has_own_rule or not needs_adapting(function, args) else apply_function(function, args, kwargs)
    )


def call_custom_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = levels.custom_operator(operator)
    if found is None or not levels.derivative_levels():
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


class _Context(FunctionCtx):
    """Stands in for `ctx`. Its base class keeps what the forward saves and marks in plain attributes."""

    to_save: Any = ()
    saved_for_forward: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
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
    return with_tensors(value, lambda slot: tensors[slot.position])  # type: ignore[attr-defined]


class _Truthful(TorchFunctionMode):
    """Answers `requires_grad` as ordinary autograd would, and sees whether code turns autograd off."""

    def __init__(self, tracked: Sequence[Tensor]) -> None:
        super().__init__()
        self.tracked, self.grad_enabled, self.left_autograd = tracked, torch.is_grad_enabled(), False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__self__", None) is Tensor.requires_grad and function.__name__ == "__get__":
            return any(args[0] is tensor for tensor in self.tracked) or function(*args)
        result = function(*args, **(kwargs or {}))
        self.left_autograd |= self.grad_enabled and not torch.is_grad_enabled() and isinstance(result, Tensor)
        return result


def _batched_or_looped(function: Callable[..., Any], tensors: Sequence[Tensor]) -> tuple[list[Any], bool]:
    """One result for the whole batch and False, or else one for each sample and True."""
    frame = runs.Frame(list(tensors))
    frame.sealed, frame.needs = True, runs.Needs()
    frame.begin(frame.arguments)
    frame.randoms = (runs.RandomState(tensors),)
    runs.thread.frames.append(frame)
    try:
        try:
            return [frame.attempt(function, *tensors)], False
        except runs.Stop as stop:
            frame.catch(stop)
        except Exception as error:
            if not runs.is_mendable(error):
                raise
        frame.undo()
    finally:
        runs.thread.frames.pop()
    frame.randoms[0].restore()
    results = [] if frame.memory else for_each_sample(function, tensors)
    if not results or (dispatch.vmap_sizes() and (frame.randoms[0].has_changed() or frame.written_inputs())):
        raise RuntimeError("a Function that needs plain tensors draws random numbers, or writes to other tensors")
    return results, True


class _Call:
    """One call of an adapted function. It keeps no tensor, so that only autograd decides how long they live."""

    def __init__(self, definition: Definition, args: tuple[Any, ...]) -> None:
        self.definition, self.args = definition, args
        self.places = [at for at, arg in enumerate(args) if isinstance(arg, Tensor)]
        self.layouts = [Layout.of(args[at]) for at in self.places]
        self.tracked = [at for at, place in enumerate(self.places) if levels.is_differentiated(args[place])]
        self.count = len(args)

    def _needs_input_grad(self, wanted: Collection[int]) -> tuple[bool, ...]:
        places = {self.places[at] for at in wanted}
        return tuple(place in places for place in range(self.count))

    def _forward(self, *inputs: Tensor) -> tuple[Any, list[Tensor]]:
        """The output and the attributes of `ctx` with slots for their tensors, and those tensors that are new."""
        ctx, args = _Context(), list(self.args)
        for place, tensor in zip(self.places, inputs, strict=True):
            args[place] = tensor
        ctx.needs_input_grad = self._needs_input_grad(self.tracked)
        with _Truthful([inputs[at] for at in self.tracked]):
            output = self.definition.forward(ctx, *args)
        # An input that is returned as it is becomes an output of its own, unless it was changed in place.
        parts = [
            x.detach() if any(x is y for y in inputs) and not any(x is y for y in ctx.dirty_tensors) else x
            for x in _as_tuple(output)
        ]
        marked = [any(x is y for y in ctx.non_differentiable) for x in _as_tuple(output)]
        dirty = [next((at for at, y in enumerate(inputs) if x is y), None) for x in parts]
        parts = [x if at is None else x.clone() for x, at in zip(parts, dirty, strict=True)]
        state = {
            name: value for name, value in vars(ctx).items() if name not in ("dirty_tensors", "non_differentiable")
        }
        pool = list(inputs)

        def slot_of(tensor: Tensor) -> Any:
            tensor = next(
                (x for x, at in zip(parts, dirty, strict=True) if at is not None and inputs[at] is tensor), tensor
            )
            if not any(tensor is known for known in pool):
                pool.append(tensor)
            return _slot(next(at for at, known in enumerate(pool) if tensor is known))

        shape = (isinstance(output, tuple), marked, dirty, with_tensors(parts, slot_of))
        return (shape, with_tensors(state, slot_of)), pool[len(inputs) :]

    def outputs(self) -> Any:
        inputs = [self.args[place] for place in self.places]
        with torch.no_grad(), levels.forward_ad(False):
            detached = [tensor.detach() for tensor in inputs]
            results, looped = _batched_or_looped(self._forward, detached)
        del self.args
        shapes, self.states = zip(*(described for described, _ in results), strict=True)
        if not _all_equal(shapes) or len({len(new) for _, new in results}) > 1:
            raise RuntimeError(f"the samples get results of different kinds from {self.definition.name}")
        is_tuple, marked, dirty, parts = shapes[0]
        columns = zip(*(new for _, new in results), strict=True)
        pool = [*inputs, *([as_batch(column, detached) for column in columns] if looped else results[0][1])]
        for at in (at for at in dirty if at is not None):
            pool[at] = pool[at].clone()  # the derivative needs its history and its tangent from before the write
        self.has_ticket = not _all_equal(self.states)
        if self.has_ticket:
            with levels.plainly():
                tickets = list(torch.arange(len(results)))
            pool.append(as_batch(tickets, detached))

        self.output_layouts = [Layout.of(pool[x.position]) if isinstance(x, Tensor) else None for x in parts]
        self.varying = [
            at
            for at, x in enumerate(parts)
            if isinstance(x, Tensor) and is_inexact(pool[x.position]) and not marked[at]
        ]
        outputs = list(_fill(parts, pool))
        if self.tracked and self.varying:
            for at, output in zip(
                self.varying, self._attach(pool, [parts[at].position for at in self.varying]), strict=False
            ):
                outputs[at] = output
        outputs = [x if at is None else inputs[at].copy_(x) for x, at in zip(outputs, dirty, strict=True)]
        return tuple(outputs) if is_tuple else outputs[0]

    def _attach(self, pool: list[Tensor], varying: list[int]) -> tuple[Tensor, ...]:
        """A last output, the anchor, stands for all the inputs when a second derivative must be refused."""
        count = len(self.places)
        self.slots = sorted({slot.position for state in self.states for slot in tensors_in(state)})
        self.slots += [len(pool) - 1] * self.has_ticket
        constants = [at for at in self.slots if at >= count and at not in varying]
        order = [*range(count), *varying, None, *constants]
        saved = [order.index(at) for at in (*self.slots, None)]
        derivative = Derivative(saved, self._pull, self._push if self.definition.jvp else None)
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
        if getattr(backward, "__code__", None) is _ONCE:  # forward mode needs its derivative by the cotangents
            backward = backward.__wrapped__  # type: ignore[attr-defined]

        def run(*tensors: Tensor) -> tuple[ByPosition, bool]:
            ctx = self._context(tensors[: len(saved)], wanted)
            given = dict(zip((self.varying[at] for at in cotangents), tensors[len(saved) :], strict=True))
            for at, layout in enumerate(self.output_layouts):
                if at not in given and layout is not None and ctx.materialize_grads:
                    given[at] = layout.zeros()
            tracked = [x for at, x in zip(self.slots, tensors, strict=False) if at in self.tracked]
            with _Truthful(tracked) as seen:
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
        gradients, left_autograd = results[0]
        if looped:
            with levels.plainly():
                zeros = {at: self.layouts[at].zeros() for at in wanted}
            gradients = {at: as_batch([each.get(at, zeros[at]) for each, _ in results], tensors) for at in wanted}
        if not (once or looped or left_autograd):
            return gradients
        hidden = [anchor, *cotangents.values()] if looped or left_autograd else [anchor]
        return dict(
            zip(gradients, without_derivative(list(gradients.values()), hidden, self.definition.name), strict=True)
        )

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
