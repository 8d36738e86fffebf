"""Code that uses ordinary autograd, or a module's hooks and parameters, from inside a transform.

`requires_grad_()` marks a leaf of the innermost level's graph, and `torch.autograd.grad` then works on that graph. Where
the innermost level has no graph, as under vmap, the function starts over with a level of reverse mode added round it.
A wrapper's `requires_grad` speaks only for its own level. Code that detaches what seems to need no gradient would thus
cut an outer derivative, so it runs under the watcher, and goes to the last resort once it has been given such an answer.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, hessian
from torch.utils.checkpoint import checkpoint

from opmatrix.internals import dispatch, levels
from opmatrix.polyfills.cases import Values, expect_equal, try_vmap_grad
from opmatrix.polyfills.patterns import runs
from opmatrix.polyfills.rule import Rule

inner_autograd = Rule(
    "inner_autograd",
    "`requires_grad_()` and a module's backward hooks raise under a transform.",
    lambda values: try_vmap_grad(lambda x: x * x.detach().requires_grad_(), values(2, 3)),
)


def _is_in_graph(tensor: Tensor) -> bool:
    """Whether the innermost level is of reverse mode, and wraps the tensor."""
    return levels.grad_levels()[-1:] == [dispatch.depth()] == [levels.level_of(tensor)]


@inner_autograd.patches("torch.Tensor.requires_grad_")
def requires_grad_(original: Callable[..., Tensor], tensor: Tensor, requires_grad: bool = True) -> Any:
    frames = runs.thread.frames
    if not frames or not requires_grad or frames[-1].sealed or levels.is_requires_grad_allowed():
        return NotImplemented
    frame = frames[-1]
    if _is_in_graph(tensor):
        frame.root.leaves += (tensor,)
        with levels.requires_grad_allowed():
            return original(tensor)
    if (
        frame.level == dispatch.depth() not in levels.grad_levels()
        and frame.level not in frame.root.needs.autograd_levels
    ):
        frame.root.needs.autograd_levels.add(frame.level)
        frame.root.needs.watched = True
        runs.stop(frame.root)
    return NotImplemented


@inner_autograd.patches("torch.autograd.grad")
def autograd_grad(original: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    root = runs.thread.frames[-1].root if runs.thread.frames else None
    if root is None or levels.is_called_by_transform():
        return NotImplemented
    wrapped = [list(map(levels.is_wrapped, runs.tensors_of([part]))) for part in (outputs, inputs)]
    if any(wrapped[0]) and not all(wrapped[1]):  # a captured weight is in no level's graph
        runs.stop(root, reason="it calls torch.autograd.grad")
    if not (root.leaves or root.needs.autograd_levels):
        return NotImplemented
    if root.watcher is None:
        root.needs.watched = True
        runs.stop(root)
    root.needs.used = True
    if root.watcher.misled or not all(map(_is_in_graph, runs.tensors_of([inputs]))):
        runs.stop(root, reason="it calls torch.autograd.grad")
    gradients = original(outputs, inputs, *args, **kwargs)
    if kwargs.get("create_graph", args[2] if len(args) > 2 else False):
        return gradients
    return levels.pytree.tree_map_only(Tensor, Tensor.detach, gradients)  # an outer level of forward mode saw the pass


@inner_autograd.patches(levels.SET_UP_HOOKS)
def set_up_hooks(original: Callable[..., Any], hooks: Any, register: Any, args: Any) -> Any:
    """A module's hooks go on the innermost level's graph. Any other derivative would pass them by without a word."""
    frames, tensors = runs.thread.frames, [arg for arg in args if isinstance(arg, Tensor)]
    if frames and torch.is_grad_enabled() and any(map(levels.is_differentiated, tensors)):
        alone = levels.grad_levels() == levels.derivative_levels() == [dispatch.depth()]
        if not alone or any(frame.in_loop for frame in frames):
            runs.stop(frames[-1].root, reason="a module has a backward hook")
    return NotImplemented


@inner_autograd.patches("torch.autograd.Function.apply")
def backward_hook_node(original: Callable[..., Any], function: Any, /, *tensors: Any, **kwargs: Any) -> Any:
    if not levels.is_hook_function(function) or levels.grad_levels()[-1:] != [dispatch.depth()]:
        return NotImplemented
    return levels.hook_node(*(tensor.view_as(tensor) for tensor in tensors))


def _data_case(values: Values) -> None:
    x = values(2, 1)
    expect_equal(torch.vmap(hessian(lambda x: (x * x.data).sum()))(x), x.new_zeros(2, 1, 1))


data_attribute = Rule("data_attribute", "`.data` raises under vmap, and outer transforms differentiate it.", _data_case)


@data_attribute.patches("torch.Tensor.data")
def data(original: Callable[[Tensor], Tensor], tensor: Tensor) -> Any:
    """torch's `.data` detaches only the top wrapper."""
    if not levels.is_wrapped(tensor):
        return NotImplemented
    detached = tensor.detach()
    return detached if levels.is_batched(detached) else original(detached)


def _hooks_case(values: Values) -> None:
    checkpoint(grad(torch.sum), values(2).requires_grad_(), use_reentrant=False)


saved_tensors_hooks = Rule(
    "saved_tensors_hooks", "grad and vjp raise inside a checkpointed function, or under `save_on_cpu`.", _hooks_case
)


@saved_tensors_hooks.wraps(levels.GRAD, dispatch.VJP)
def without_hooks(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What the transform computes is saved in the usual way."""
    if not levels.has_saved_tensors_hooks():
        return original(*args, **kwargs)
    saved_tensors_hooks.note_use()
    with levels.without_saved_tensors_hooks():
        return original(*args, **kwargs)


def _shared_case(values: Values) -> None:
    block = nn.PReLU()
    weight = block.weight
    grad(lambda trial: functional_call(nn.Sequential(block, block), {"0.weight": trial}, values(1)).sum())(values(1))
    assert block.weight is weight


shared_modules = Rule(
    "shared_modules", "functional_call leaves its tensors in a module that is registered under two names.", _shared_case
)


class _Swaps(threading.local):
    open: tuple[tuple[nn.Module, dict[str, Tensor], bool], ...] = ()
    """The calls of `functional_call` that are under way: the module, its tensors, and whether weights are tied."""


swaps = _Swaps()


@shared_modules.wraps(levels.SWAP_PARAMETERS)
def swap_parameters(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return (
        swapped(original, *args, **kwargs)
        if dispatch.in_transform() or runs.thread.frames
        else original(*args, **kwargs)
    )


@contextmanager
def swapped(
    original: Callable[..., Any],
    module: nn.Module,
    tensors: dict[str, Tensor],
    tie_weights: bool = False,
    **options: Any,
) -> Iterator[None]:
    """`stack_weights` puts the old tensors back in reverse order, which is right for a place that is swapped twice."""
    if levels.has_repeated_module(module):
        shared_modules.note_use()
    before = swaps.open
    swaps.open = (*before, (module, tensors, tie_weights))
    try:
        with original(module, tensors, tie_weights=tie_weights, **options | {"stack_weights": True}):
            yield
    finally:
        swaps.open = before
