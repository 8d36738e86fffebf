"""Code that uses ordinary autograd, or a module's hooks and parameters, from inside a transform.

`requires_grad_()` marks a leaf of the innermost level's graph, and `torch.autograd.grad` then works on that graph.
Where the innermost level has no graph, as under vmap, the function starts over with a level of reverse mode added round
it. A wrapper's `requires_grad` speaks only for its own level. Code that detaches what seems to need no gradient would
thus cut an outer derivative, so it runs under the watcher, and goes to the last resort once it has been given such an
answer.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, hessian
from torch.utils.checkpoint import checkpoint

from opmatrix.internals import dispatch, levels
from opmatrix.polyfills.calls import batched
from opmatrix.polyfills.patterns import runs
from opmatrix.polyfills.rule import Rule, Values, expect_equal, try_vmap_grad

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
        frame.root.has_leaves = True
        frame.root.needs.used |= bool(frame.root.needs.autograd_levels)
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
    if root is None:
        return NotImplemented
    sources = runs.tensors_of([inputs])
    # A captured weight is in no level's graph.
    is_captured = not all(map(levels.is_wrapped, sources)) and any(map(levels.is_wrapped, runs.tensors_of([outputs])))
    if not (is_captured or root.has_leaves or root.needs.autograd_levels) or levels.is_called_by_transform():
        return NotImplemented
    if root.watcher is None:
        root.needs.watched = True
        runs.stop(root)
    root.needs.used = True
    if root.watcher.misled or not all(map(_is_in_graph, sources)):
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


@data_attribute.patches("torch.Tensor.data", levels.COMPILED_DATA)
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
    open: tuple[tuple[dict[str, Tensor], Callable[[], Any]], ...] = ()
    """For each `functional_call` that is under way: its tensors, and what puts them into its module again."""


_swaps = _Swaps()
_has_repeats: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
"""It decides only whether the rule counts as used, so a module is searched once."""


@shared_modules.wraps(levels.SWAP_PARAMETERS)
def swap_parameters(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (runs.thread.frames or dispatch.in_transform()):
        return original(*args, **kwargs)
    return _swapped(original, *args, **kwargs)


@contextmanager
def _swapped(
    original: Any, module: nn.Module, tensors: dict[str, Tensor], *args: Any, **options: Any
) -> Iterator[None]:
    if module not in _has_repeats:
        _has_repeats[module] = levels.has_repeated_module(module)
    if _has_repeats[module]:
        shared_modules.note_use()
    # This puts the old tensors back in reverse order, which is right for a place that is swapped twice.
    options["stack_weights"] = True
    before, given = _swaps.open, dict(tensors)
    _swaps.open = (*before, (given, lambda: _swapped(original, module, dict(given), *args, **options)))
    try:
        with original(module, tensors, *args, **options):
            yield
    finally:
        _swaps.open = before


def register_buffer(
    original: Callable[..., None], module: nn.Module, /, name: str, tensor: Any, *args: Any, **kwargs: Any
) -> None:
    """An assignment to a buffer comes here. One that `functional_call` has put in is taken out again anyway."""
    old = levels.buffers_of(module).get(name, tensor) if runs.thread.frames else tensor
    if old is not tensor and not any(old is swapped for given, _ in _swaps.open for swapped in given.values()):
        root = runs.thread.frames[-1].root
        if root.may_loop and batched(tensor):  # The module would keep a batch, which is of no use outside vmap.
            runs.stop(root, reason="each sample assigns its own value to a buffer")
        runs.note_new_buffer(module, name)
    original(module, name, tensor, *args, **kwargs)


def current_weights() -> Callable[[], AbstractContextManager[None]]:
    """A context in which modules hold the tensors that `functional_call` has given them now.

    A backward pass runs after that call has put the old ones back. One that calls a module needs this, or it would
    differentiate other weights than the forward pass used.
    """
    swaps = _swaps.open

    @contextmanager
    def restored() -> Iterator[None]:
        with ExitStack() as stack:
            for _, swap in swaps:
                stack.enter_context(swap())
            yield

    return restored
