"""Activation checkpointing under transforms, and an opt-in rule that asks libraries for their static path.

torch's `checkpoint` works by hooks on saved tensors, which the transforms refuse. Here the function runs once as usual,
while `_Capture` notes every tensor that it uses and did not make: its arguments, and the weights in its closure. Its
outputs are then detached, which frees the activations, and given a backward that calls the function again.
`_Substitute` hands that call the saved tensors in place of the captured ones, and any `functional_call` round it is
entered again. `torch.func.grad` records its backward pass, so that pass is checkpointed too, or it would keep what it
recomputed.

Where a second call might not repeat the first, the outputs keep their graph. That is right, and saves no memory.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils.checkpoint import CheckpointFunction, noop_context_fn

from opmatrix.internals import dispatch, levels
from opmatrix.internals.tensors import distinct_tensors, substituted, with_tensors
from opmatrix.polyfills.patterns import last_resort, runs
from opmatrix.polyfills.patterns.autograd_calls import current_weights, swap_parameters
from opmatrix.polyfills.patterns.derivatives import ByPosition, OwnDerivative, attach
from opmatrix.polyfills.patterns.fresh import written_by
from opmatrix.polyfills.patterns.reads import is_replaying_draws
from opmatrix.polyfills.rule import Rule, Values, try_vmap, try_vmap_grad


def _checkpoint_case(values: Values) -> None:
    try_vmap_grad(lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False), values(2, 3))


checkpoint = Rule("checkpoint", "Activation checkpointing raises under torch.func's transforms.", _checkpoint_case)
checkpoint.wraps(levels.SWAP_PARAMETERS)(swap_parameters)
levels.make_checkpoint_patchable()


class _Capture(TorchFunctionMode):
    """Notes the tensors from outside that a function uses, and whether a second call could repeat this one."""

    def __init__(self) -> None:
        super().__init__()
        self.captured: dict[int, Tensor] = {}
        self.made: dict[int, weakref.ref[Tensor]] = {}
        self.versions: list[int] = []
        self.depth, self.clock, self.repeatable = dispatch.depth(), levels.graph_clock(), True

    def has_made(self, tensor: Tensor) -> bool:
        return id(tensor) in self.made and self.made[id(tensor)]() is tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in runs.tensors_of([args, kwargs]):
            if id(tensor) not in self.captured and not self.has_made(tensor):
                self.captured[id(tensor)] = tensor
                self.versions.append(levels.version_of(tensor))
                # TorchScript, or a transform inside the function, makes tensors where no mode sees it.
                self.repeatable &= not levels.was_computed_since(tensor, self.clock)
        for target in written_by(function, args, kwargs):
            self.repeatable &= all(
                levels.storage_of(target) is not levels.storage_of(x) for x in self.captured.values()
            )
        self.repeatable &= dispatch.depth() == self.depth and kwargs.get("generator") is None
        result = function(*args, **kwargs)
        for tensor in runs.tensors_of([result]):
            if id(tensor) not in self.captured:
                self.made[id(tensor)] = weakref.ref(tensor)
        return result


class _Substitute(TorchFunctionMode):
    """Gives each call the new tensors for the old. A differentiable one that stays unused would lose its gradient."""

    def __init__(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        super().__init__()
        self.new = {id(before): after for before, after in zip(old, new, strict=True)}
        self.unused = {id(tensor) for tensor in old if dispatch.requires_grad(tensor)}

    def replacement(self, tensor: Tensor) -> Tensor:
        self.unused.discard(id(tensor))
        return self.new.get(id(tensor), tensor)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = levels.pytree.tree_map_only(Tensor, self.replacement, (args, kwargs or {}))
        return function(*args, **kwargs)


@checkpoint.wraps("torch.autograd.Function.apply")
def function_apply(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Show a Function to the two modes as one call."""
    if issubclass(function, CheckpointFunction) and (dispatch.depth() or last_resort.is_running()):
        return _checkpointed(args[0], args[2:], {}, noop_context_fn, args[1])
    if isinstance(levels.top_function_mode(), _Capture | _Substitute):
        return handle_torch_function(partial(function_apply, original, function), (), *args, **kwargs)
    return original(function, *args, **kwargs)


@checkpoint.wraps(levels.CHECKPOINT)
def checkpoint_body(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The reentrant kind goes on to `CheckpointFunction`."""
    if kwargs.get("use_reentrant") is not False or not args or not (dispatch.depth() or last_resort.is_running()):
        return original(*args, **kwargs)
    contexts, preserve = kwargs.pop("context_fn", noop_context_fn), kwargs.pop("preserve_rng_state", True)
    for option in ("use_reentrant", "determinism_check", "debug", "early_stop"):
        kwargs.pop(option, None)
    return _checkpointed(args[0], args[1:], kwargs, contexts, preserve)


def _checkpointed(function: Any, args: Any, kwargs: Any, contexts: Callable[[], Any], preserve_rng_state: bool) -> Any:
    checkpoint.note_use()
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    forward_context = contexts()[0]
    # torch's own recomputation would come after a `functional_call` has put the old weights back.
    if last_resort.is_running() or isinstance(forward_context, levels.TorchDispatchMode):
        with forward_context:
            return function(*args, **kwargs)

    random, weights, autocasts = runs.RandomState(runs.tensors_of(args)), current_weights(), _autocasts(args)
    with forward_context, _Capture() as capture:
        result = function(*args, **kwargs)
    captured, outputs = list(capture.captured.values()), distinct_tensors(result)
    varying = [at for at, x in enumerate(outputs) if capture.has_made(x) and dispatch.requires_grad(x)]
    unchanged = capture.versions == [levels.version_of(tensor) for tensor in captured]
    if not (varying and capture.repeatable and unchanged) or (random.has_changed() and not _draws_repeat()):
        return result

    def again(*tensors: Tensor) -> list[Tensor]:
        substitute = _Substitute(captured, tensors)
        with ExitStack() as stack:
            stack.callback(random.now().restore)
            random.restore()
            stack.enter_context(weights())
            for autocast in set(autocasts) - set(_autocasts(tensors)):
                stack.enter_context(torch.autocast(*autocast))
            if runs.thread.frames and runs.thread.frames[-1].root.watcher:  # a backward pass runs without modes
                stack.enter_context(runs.thread.frames[-1].root.watcher)
            new_args, new_kwargs = with_tensors((args, kwargs), substitute.replacement)
            with contexts()[1], substitute:
                results = distinct_tensors(function(*new_args, **new_kwargs))
        if substitute.unused or len(results) != count:
            raise RuntimeError("checkpoint: the function used other tensors when it ran again for the backward pass.")
        return [results[at] for at in varying]

    count, old = len(outputs), [outputs[at] for at in varying]
    return substituted(result, old, _recomputed(again, captured, old))


def _autocasts(args: Any) -> list[tuple[str, torch.dtype, bool]]:
    types = {"cpu", *(tensor.device.type for tensor in runs.tensors_of(args))}
    devices = [device for device in types if torch.amp.is_autocast_available(device)]
    return [(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)) for device in devices]


def _draws_repeat() -> bool:
    """Not in the pullback of vjp, which jacrev calls under a vmap that refuses them."""
    return not is_replaying_draws() and not any(frame.returns_pullback for frame in runs.thread.frames)


def _recomputed(function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], values: Sequence[Tensor]) -> Any:
    """`values`, which are `function(*inputs)`, with derivatives that save only the inputs."""

    def by(positions: Collection[int], saved: Sequence[Tensor], outputs: Collection[int]) -> Callable[..., Any]:
        def restricted(*chosen: Tensor) -> list[Tensor]:
            new = dict(zip(positions, chosen, strict=True))
            results = function(*(new.get(at, tensor) for at, tensor in enumerate(saved)))
            return [results[at] for at in outputs]

        return restricted

    def pull(saved: list[Tensor], cotangents: ByPosition, wanted: Collection[int]) -> ByPosition:
        outputs = list(cotangents)

        def gradients(*tensors: Tensor) -> list[Tensor]:
            pullback = torch.func.vjp(by(wanted, tensors[:count], outputs), *(tensors[at] for at in wanted))[1]
            return list(pullback(list(tensors[count:]), retain_graph=torch.is_grad_enabled()))

        tensors = [*saved, *cotangents.values()]
        with torch.no_grad():
            found = gradients(*(tensor.detach() for tensor in tensors))
        return dict(zip(wanted, _recomputed(gradients, tensors, found), strict=True))

    def push(saved: list[Tensor], tangents: ByPosition) -> ByPosition:
        primals = tuple(saved[at].clone() for at in tangents)  # an expanded tensor cannot take a tangent
        return dict(enumerate(torch.func.jvp(by(tangents, saved, every_output), primals, (*tangents.values(),))[1]))

    count, every_output = len(inputs), range(len(values))
    return attach(OwnDerivative(range(count), pull, push), inputs, values)


def _branch_case(values: Values) -> None:
    try_vmap(lambda x: x if torch.compiler.is_compiling() or (x > 0).all() else -x, values(2, 3))


static_branches = Rule(
    "static_branches",
    "Libraries branch on tensors' values unless torch.compiler.is_compiling() is true.",
    _branch_case,
    opt_in=True,
)


@static_branches.patches("torch.compiler.is_compiling")
def is_compiling(original: Callable[[], bool]) -> bool:
    return True
