"""The last resort: vmap as a loop, and the transforms that differentiate as ordinary autograd.

These take the arguments of torch's own implementations, and give what those would. Their results need a gradient only
if they depend on a tensor from outside that does. Forward mode is the transpose of the backward pass.

Ordinary autograd takes a backward that is `once_differentiable`, or that calls NumPy, for a constant, and so gives a
second derivative of zero without a word. While the last resort runs, such a backward is made to raise instead.
"""

import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opmatrix.internals import dispatch, levels
from opmatrix.internals.levels import pytree
from opmatrix.internals.tensors import is_inexact
from opmatrix.polyfills.patterns import runs
from opmatrix.polyfills.patterns.autograd_calls import current_weights
from opmatrix.polyfills.patterns.derivatives import Attached, ByPosition, Layout, transposed, without_derivative
from opmatrix.polyfills.patterns.functions import backward_of, holds_objects, is_once_differentiable
from opmatrix.polyfills.patterns.reads import check_shapes, combined
from opmatrix.polyfills.rule import Rule, switch, try_vmap
from opmatrix.system.errors import OpmatrixWarning

last_resort = Rule(
    "last_resort",
    "Code that runs in a loop with ordinary autograd, such as a call of NumPy, raises under a transform.",
    lambda values: try_vmap(lambda x: torch.from_numpy(x.cpu().numpy()), values(2, 3)),
)

_warned: weakref.WeakKeyDictionary[Any, set[tuple[str, int]]] = weakref.WeakKeyDictionary()
_RANDOMNESS_ERROR = (
    "vmap: called random operation while in randomness error mode. Please either use the 'same' or 'different' "
    "randomness flags on vmap or perform the randomness operation out of vmap"
)


def is_running() -> bool:
    """Whether the caller is code that the last resort runs, with no transform open."""
    return bool(runs.thread.frames) and runs.thread.frames[-1].in_loop and not dispatch.depth()


def warn(place: tuple[str, int], reason: str, cost: str) -> None:
    """Once for each line in each block."""
    if all(place in _warned.get(block, ()) for block in switch.blocks):
        return
    for block in switch.blocks:
        _warned.setdefault(block, set()).add(place)
    filename, line = place
    message = f"polyfill() fell to its last resort at {filename}:{line}, because {reason}. That cost {cost}."
    warnings.warn_explicit(message, OpmatrixWarning, filename, line, module=__name__)


def loop(
    frame: runs.RunFrame,
    call: Callable[[list[Any]], Any],
    size: int,
    in_dims: list[Any],
    out_dims: Any,
    randomness: str,
) -> Any:
    """vmap. An empty batch runs on one sample of zeros, to learn the shapes of the results."""
    arguments = frame.arguments
    if size == 0:
        arguments = [
            x if dim is None else x.sum(dim, keepdim=True).to(x.dtype)
            for x, dim in zip(arguments, in_dims, strict=True)
        ]
    frame.randoms = frame.randoms or (runs.RandomState(frame.inputs),)
    random, results = frame.randoms[0], []
    try:
        with levels.random_draws_refused() if randomness == "error" else nullcontext():
            for row in range(max(size, 1)):
                if randomness == "same":
                    random.rewind()
                results.append(
                    call([x if dim is None else x.select(dim, row) for x, dim in zip(arguments, in_dims, strict=True)])
                )
    except RuntimeError as error:
        if "calling random operations inside of vmap" in str(error):
            raise RuntimeError(_RANDOMNESS_ERROR) from error
        raise
    if randomness == "error" and random.has_changed():
        raise RuntimeError(_RANDOMNESS_ERROR)
    random.move_on()

    def stack(parts: list[Tensor], dim: int) -> Tensor:
        check_shapes({tuple(part.shape) for part in parts})
        return torch.stack(parts, dim).narrow(dim, 0, size) if size == 0 else torch.stack(parts, dim)

    return combined(results, out_dims, stack)


class AutogradRun:
    """One run of a function under ordinary autograd, by the arguments at `argnums` or else by all."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], argnums: Any, has_aux: bool, kwargs: Any = None
    ) -> None:
        args = list(args)
        positions = range(len(args)) if argnums is None else [argnums] if isinstance(argnums, int) else argnums
        chosen = [args[position] for position in positions]
        originals, self.input_spec = pytree.tree_flatten(chosen[0] if isinstance(argnums, int) else tuple(chosen))
        keeps_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            self.inputs = [_tracked(tensor, keeps_graph) for tensor in originals]
            chosen = pytree.tree_unflatten(self.inputs, self.input_spec)
            for position, argument in zip(positions, [chosen] if isinstance(argnums, int) else chosen, strict=True):
                args[position] = argument
            result = function(*args, **(kwargs or {}))
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise RuntimeError("with has_aux, the function must return a tuple: (output, aux).")
        self.output: Any = result[0] if has_aux else result
        self.aux: Any = result[1] if has_aux else None
        self.outputs, self.output_spec = pytree.tree_flatten(self.output)
        own = {id(tensor) for tensor in self.inputs if tensor.is_leaf}
        self.is_connected = keeps_graph and _reaches_other_leaves(runs.tensors_of([result]), own)

    def released(self, value: Any) -> Any:
        return value if self.is_connected else pytree.tree_map_only(Tensor, Tensor.detach, value)

    def pull(self, cotangents: ByPosition, retain_graph: bool = True, create_graph: bool | None = None) -> ByPosition:
        cotangents = {at: cotangent for at, cotangent in cotangents.items() if self.outputs[at].requires_grad}
        if create_graph is None:
            create_graph = torch.is_grad_enabled()
        create_graph = create_graph and (self.is_connected or any(map(levels.is_differentiated, cotangents.values())))
        gradients: Sequence[Tensor | None] = [None] * len(self.inputs)
        leaves = {at: tensor for at, tensor in enumerate(self.inputs) if tensor.is_leaf}
        for leaf in leaves.values():
            leaf.grad = None
        if cotangents:
            outputs, keep = [self.outputs[at] for at in cotangents], retain_graph or create_graph
            gradients = torch.autograd.grad(
                outputs, self.inputs, [*cotangents.values()], keep, create_graph, allow_unused=True
            )
        found = {at: torch.zeros_like(self.inputs[at]) if each is None else each for at, each in enumerate(gradients)}
        # A backward that calls `.backward()` itself, as reversible layers do, leaves its weights' gradients there.
        return found | {at: found[at] + leaf.grad for at, leaf in leaves.items() if leaf.grad is not None}

    def pullback(self, cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        flat, spec = pytree.tree_flatten(cotangents)
        if spec != self.output_spec:
            raise RuntimeError(f"the cotangents have the structure {spec}, and the outputs {self.output_spec}.")
        gradients = self.pull(dict(enumerate(flat)), retain_graph, create_graph)
        return pytree.tree_unflatten(list(gradients.values()), self.input_spec)

    def push(self, tangents: Any, strict: bool) -> Any:
        given = dict(enumerate(pytree.tree_leaves(tangents)))
        if [tangent.shape for tangent in given.values()] != [tensor.shape for tensor in self.inputs]:
            raise RuntimeError("jvp: each tangent must have the shape of its primal.")
        varying = {at: Layout.of(output) for at, output in enumerate(self.outputs) if output.requires_grad}
        if strict and len(varying) < len(self.outputs):
            raise RuntimeError("jvp: an output is independent of the inputs, which strict=True does not allow.")
        pushed = transposed(self.pull, varying, given, vjp) if varying else {}
        flat = [pushed[at] if at in pushed else torch.zeros_like(output) for at, output in enumerate(self.outputs)]
        result = pytree.tree_unflatten(flat, self.output_spec)
        return result if any(tangent.requires_grad for tangent in given.values()) else self.released(result)


def _tracked(tensor: Tensor, keeps_graph: bool) -> Tensor:
    if tensor.is_inference():
        tensor = tensor.clone()
    return tensor.view_as(tensor) if keeps_graph and tensor.requires_grad else tensor.detach().requires_grad_()


def _reaches_other_leaves(tensors: list[Tensor], own: Collection[int]) -> bool:
    if any(tensor.requires_grad and tensor.is_leaf and id(tensor) not in own for tensor in tensors):
        return True
    waiting = [tensor.grad_fn for tensor in tensors]
    seen: set[Any] = {None}
    while waiting:
        node: Any = waiting.pop()
        if node not in seen:
            seen.add(node)
            edges = node.next_functions
            if not edges and id(getattr(node, "variable", None)) not in own:
                return True
            waiting += [child for child, _ in edges]
    return False


def grad_and_value(function: Callable[..., Any], argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
    run = AutogradRun(function, args, argnums, has_aux, kwargs)
    if not isinstance(run.output, Tensor) or run.output.dim() or run.output.is_complex():
        raise RuntimeError("grad: the function must return a real scalar Tensor. For others, use vjp or jacrev.")
    gradients = run.pull({0: torch.ones_like(run.output)}, retain_graph=False)
    value = run.released((run.output, run.aux) if has_aux else run.output)
    return pytree.tree_unflatten(list(gradients.values()), run.input_spec), value


def vjp(function: Callable[..., Any], *primals: Any, argnums: Any = None, has_aux: bool = False) -> Any:
    run = AutogradRun(function, primals, argnums, has_aux)
    if not all(isinstance(output, Tensor) and is_inexact(output) for output in run.outputs):
        raise RuntimeError("vjp: all outputs of the function must be floating-point or complex Tensors.")
    return (run.released(run.output), run.pullback, *([run.released(run.aux)] if has_aux else []))


def jvp(run: AutogradRun, tangents: Any, strict: bool, has_aux: bool) -> Any:
    return (run.released(run.output), run.push(tangents, strict), *([run.released(run.aux)] if has_aux else []))


class _LeftAutograd(BaseException):
    pass


class _InTorchOnly(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("numpy", "__array__", "__dlpack__", "data_ptr"):
            raise _LeftAutograd
        return function(*args, **(kwargs or {}))


def _checked_backward(function: Any, ctx: Any, cotangents: Sequence[Any], anchors: list[Tensor]) -> Any:
    backward = backward_of(function)
    if not torch.is_grad_enabled():
        return backward(ctx, *cotangents)
    if not is_once_differentiable(backward):
        # The gradients of a backward that autograd can follow depend on the cotangents.
        tracked = pytree.tree_map_only(Tensor, lambda x: _tracked(x, True).clone() if is_inexact(x) else x, cotangents)
        try:
            with _InTorchOnly():
                gradients = backward(ctx, *tracked)
            if all(each.requires_grad or not each.any() for each in runs.tensors_of([gradients])):
                return gradients
        except _LeftAutograd:
            pass
    with torch.no_grad():
        gradients = backward(ctx, *cotangents)
    inputs = [*anchors, *runs.tensors_of(cotangents)]
    return tuple(
        without_derivative(gradients if isinstance(gradients, tuple) else [gradients], inputs, function.__name__)
    )


def _checked(function: Any) -> Any:
    """A subclass with the same name and a checked backward. It is kept on the class, and so lives no longer."""

    def backward(ctx: Any, *cotangents: Any) -> Any:
        weights, anchors = getattr(ctx, "opmatrix_forward", (nullcontext, []))
        with weights():
            return _checked_backward(function, ctx, cotangents, anchors)

    if "opmatrix_checked" not in vars(function):
        members = {"backward": staticmethod(backward), "vjp": staticmethod(torch.autograd.Function.vjp)}
        function.opmatrix_checked = type(function)(function.__name__, (function,), members)
    return function.opmatrix_checked


@last_resort.wraps("torch.Tensor.data.__set__")
def assign_data(original: Callable[..., None], tensor: Tensor, value: Tensor) -> None:
    """As in `self.mean.data = 0.9 * self.mean + ...`. A wrapper in a plain tensor's place crashes the process."""
    if runs.thread.frames and dispatch.depth() and levels.level_of(tensor) < levels.level_of(value):
        runs.stop(runs.thread.frames[-1].root, reason="it assigns to the `.data` of a tensor from outside")
    original(tensor, value)


@last_resort.wraps("torch.linalg.LinAlgError.__init__")
def linalg_error(original: Callable[..., None], error: Exception, /, *args: Any) -> None:
    """Code catches this error to retry with jitter. In a loop, only the samples whose matrices fail would do that.

    It is watched here, where it is made, because a kernel on each factorization would slow down those that succeed.
    """
    original(error, *args)
    if runs.thread.frames and dispatch.vmap_sizes() and "Batch element" in str(error):
        runs.stop(runs.thread.frames[-1].root, reason="a matrix of some sample cannot be factorized")


@last_resort.wraps("torch.autograd.Function.apply")
def function_apply(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_running() or function is Attached or levels.is_hook_function(function):
        return original(function, *args, **kwargs)
    # Empty tensors that depend on the inputs, by which a second derivative is refused.
    anchors = [x.unsqueeze(0)[:0].sum() for x in runs.tensors_of(args) if x.requires_grad and x.layout is torch.strided]
    checked = _checked(function)
    result = original(checked, *args, **kwargs)
    nodes: list[Any] = [output.grad_fn for output in runs.tensors_of([result])]
    for ctx in {node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)}:
        vars(ctx)["opmatrix_forward"] = current_weights() if holds_objects(vars(ctx)) else nullcontext, anchors
    return result
