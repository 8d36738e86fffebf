"""The operator calls of one plain run, kept so that each can be replayed alone.

A `Collector` watches the model run on one sample, without any transform. For each tensor it follows what that would
have been under the transform: batched, differentiated, or captured from outside. It keeps one copy of each kind of
call, so the twelve layers of a transformer give one set of calls.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from opmatrix.checker.places import Site, is_made_by_torch, live_frames, operator_name
from opmatrix.checker.subject import BatchedCall, CheckedModel
from opmatrix.engine.call import Call
from opmatrix.engine.custom_gradients import call_name, seeing_custom_functions
from opmatrix.internals import dispatch
from opmatrix.internals.instruments import (
    BATCH_REDUCTIONS,
    active_derivatives,
    functorch_disabled,
    is_transform_wrapper,
    plain_sample,
    storage_key,
    without_compiling,
)
from opmatrix.internals.lookup import patched
from opmatrix.internals.tensors import distinct_tensors, is_inexact, substituted, tensors_in
from opmatrix.model.transforms import Step

_METADATA = {"size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "storage_offset", "__len__"}
_METADATA |= {"is_contiguous", "is_floating_point", "is_complex", "get_device", "__hash__", "_set_grad_enabled"}
_TENSOR_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


class Origin(IntFlag):
    """What a tensor depends on."""

    NONE = 0
    BATCHED = 1
    TANGENT = 2
    """Forward mode follows it."""
    GRADIENT = 4
    """Reverse mode follows it."""
    CAPTURED = 8
    """It existed before the call, or is a view of what did."""
    VARIABLE = 16
    """It depends on an argument, a parameter or captured state."""
    INNER = 32
    """A `torch.func` derivative in the model's own code follows it."""


@dataclass(frozen=True, eq=False, kw_only=True)
class OperatorCall(Call):
    """Calls that differ only in their values share one. Parameters are not copied, so clone them for a run."""

    operator: str | None
    origins: Sequence[Origin]
    grad_enabled: bool = True
    custom: bool = False
    """Whether it is an `autograd.Function`."""
    inner_steps: tuple[Step, ...] = ()
    """The derivatives that the model's own code takes of it, outermost first."""
    key: object = None
    """Equal for calls of the same kind, in other runs too. A stand-in has none."""

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        with torch.set_grad_enabled(self.grad_enabled):
            result = super().__call__(tensors)
        return tensors[0] if result is None and tensors else result  # `__setitem__` returns nothing


@dataclass
class CollectedCalls:
    steps: list[tuple[OperatorCall, Site]] = field(default_factory=list)
    error: Exception | None = None
    without_tensors: set[OperatorCall] = field(default_factory=set)
    """The calls that hand a value to Python, such as `item`."""
    off_the_graph: set[int] = field(default_factory=set)
    """The steps that no gradient reaches, because their results are unused, detached or only compared."""


def stand_in(function: Callable[[Tensor], Any], operator: str | None = None) -> OperatorCall:
    """A small call that is not the model's own, and that a transform refuses for the same reason."""
    origins = [Origin.BATCHED | Origin.TANGENT | Origin.GRADIENT]
    return OperatorCall(function, (torch.ones(2, device="cpu"),), operator=operator, origins=origins)


def signature(value: Any) -> Any:
    """Equal for arguments that differ only in the values of their tensors."""
    if isinstance(value, Tensor):
        strided = value.layout == torch.strided and not value.is_nested
        return (value.shape, value.stride(), value.dtype, value.device) if strided else id(value)
    if isinstance(value, tuple | list):
        return tuple(map(signature, value))
    if isinstance(value, dict):
        return tuple((key, signature(held)) for key, held in value.items())
    if isinstance(value, slice):
        return (slice, *map(signature, (value.start, value.stop, value.step)))
    return (type(value), value) if isinstance(value, int | float | str | torch.device) else id(value)


def is_metadata(function: Any) -> bool:
    """Whether a call that a mode was handed only reads a tensor's shape, dtype or the like."""
    name = call_name(function)
    return name not in _TENSOR_PROPERTIES if getattr(function, "__name__", "") == "__get__" else name in _METADATA


def autocast_for(device_types: Sequence[str]) -> tuple[tuple[str, torch.dtype], ...]:
    enabled = (kind for kind in dict.fromkeys(device_types) if torch.amp.is_autocast_available(kind))
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in enabled if torch.is_autocast_enabled(kind))


def _checkpointed(tensor: Tensor) -> Any:
    return checkpoint(torch.sin, tensor, use_reentrant=False)


def _with_saved_tensor_hooks(tensor: Tensor) -> Tensor:
    with saved_tensors_hooks(Tensor.detach, Tensor.detach):
        return tensor.sin()


def flatten_parameters(weight: Tensor) -> int:
    """Fails as the method of that name does, with which a recurrent layer prepares for cuDNN."""
    return weight.data_ptr()


def _before(owner: type, name: str, notify: Callable[[Any], object]) -> contextlib.AbstractContextManager[None]:
    """Call `notify(self)` whenever the method starts."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        notify(self)
        return original(self, *args, **kwargs)

    return patched(owner, name, method)


class Collector(TorchFunctionMode):
    def __init__(self, subject: CheckedModel, every_value: bool = False, keep: bool = True) -> None:
        """With `every_value` no two steps share a call. Without `keep` the run only finds modules and tensors."""
        super().__init__()
        self.calls = CollectedCalls()
        self._subject = subject
        self._every_value = every_value
        self._keep = keep
        self._kinds: dict[Any, OperatorCall] = {}
        self._origins: dict[object, Origin] = {}
        self._nodes: dict[int, list[Any]] = {}
        """For each step, the autograd nodes of its results."""
        self._parameters = {storage_key(parameter) for parameter in subject.module.parameters()}
        self._outside_autograd: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._temporary_modules: list[nn.Module] = []
        self._busy = False

    def collect(
        self, call: BatchedCall, sample: int = 0, track: bool = True, batched: set[int] | None = None
    ) -> CollectedCalls:
        """Run one sample. Without `track`, nothing requires a gradient, as under `jvp`."""
        call.reset()
        tensors = [tensor.detach() for tensor in call.sample(sample)]
        batched = batched or call.batched
        for index, tensor in enumerate(tensors):
            origin = Origin.VARIABLE | (Origin.BATCHED if index in batched else Origin.NONE)
            if index in call.wrt:
                origin |= Origin.TANGENT
                tensor.requires_grad_(track)
            if index in call.written:
                tensors[index] = tensor.clone()  # a leaf refuses to be written to
            self._mark(tensors[index], origin)
        try:
            with (
                warnings.catch_warnings(),
                without_compiling(),
                patched(dispatch, "in_transform", lambda: True),  # polyfills that change Python code apply here too
                nn.modules.module.register_module_forward_pre_hook(self._meet_module),
                _before(nn.Module, "__init__", self._temporary_modules.append),
                _before(saved_tensors_hooks, "__enter__", self._meet_saved_tensor_hooks),
                seeing_custom_functions(self._meet_custom_function),
                self,
            ):
                warnings.simplefilter("ignore")
                output = call(tensors)
            reached = _graph_of(tensors_in(output))
            self.calls.off_the_graph |= {step for step, nodes in self._nodes.items() if reached.isdisjoint(nodes)}
        except Exception as error:
            self.calls.error = error
        self._nodes.clear()
        return self.calls

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        busy, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = busy

    def origin(self, tensor: Tensor) -> Origin:
        key = storage_key(tensor)
        if key not in self._origins:
            self._mark(tensor, Origin.CAPTURED | Origin.VARIABLE)
        origin = self._origins[key]
        with functorch_disabled():
            if is_transform_wrapper(tensor):
                # A derivative wraps every tensor that it meets, also those that it does not follow.
                steps = active_derivatives([tensor]) if is_inexact(tensor) else ()
                if Step.JVP in steps or (steps and dispatch.requires_grad(tensor)):
                    origin |= Origin.INNER
                tensor = plain_sample(tensor)
            if origin & Origin.CAPTURED and not tensor.grad_fn:
                self._subject.state.watch_tensor(tensor)
        if origin & Origin.TANGENT and tensor.requires_grad:
            return origin | Origin.GRADIENT
        return origin if id(tensor) in self._outside_autograd else origin & ~Origin.TANGENT

    def _mark(self, tensor: Tensor, origin: Origin) -> None:
        key = storage_key(tensor)
        self._origins[key] = self._origins.get(key, Origin.NONE) | origin

    def _meet_module(self, module: nn.Module, args: Any) -> None:
        """Take in a module with state that the search of closures and globals did not find."""
        places = self._subject.places
        if places.name_of(module) is not None or type(module).__module__.startswith(__package__):
            return
        is_temporary = any(module is made for made in self._temporary_modules)  # as in `nn.NLLLoss(weight)(y, target)`
        if not is_temporary and next(chain(module.parameters(), module.buffers()), None) is not None:
            with self.paused(), functorch_disabled():
                places.adopt(module, type(module).__name__)
                self._subject.state.watch(module)

    def _meet_saved_tensor_hooks(self, hooks: object) -> None:
        """Reverse mode refuses the hooks themselves, so a small call with the same hooks stands in for the block."""
        if self._busy:
            return
        trail = self._subject.places.trail()
        function = _checkpointed if trail.operator == "utils.checkpoint.checkpoint" else _with_saved_tensor_hooks
        if function not in self._kinds:
            with self.paused(), functorch_disabled():
                self._kinds[function] = stand_in(function, trail.operator)
        self.calls.steps.append((self._kinds[function], trail.site))

    def _meet_custom_function(self, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        if self._busy:
            return run()
        return self._note(function.apply, f"{function.__name__}.apply", args, kwargs, run, custom=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._busy or is_metadata(func):
            return func(*args, **kwargs)
        # This is a whole layer behind one call, in which several things may be to blame.
        if func is nn.functional.multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function"):
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        return self._note(func, call_name(func), args, kwargs, lambda: func(*args, **kwargs))

    def _note(
        self, function: Any, name: str, args: Any, kwargs: Any, run: Callable[[], Any], custom: bool = False
    ) -> Any:
        with self.paused():
            tensors = distinct_tensors((args, kwargs))
            origins = [self.origin(tensor) for tensor in tensors]
            call = None
            if self._keep and (custom or not is_made_by_torch(function, live_frames())):
                call = self._kind(function, name, (args, kwargs), tensors, origins, custom)
                self.calls.steps.append((call, self._subject.places.site(live_frames())))
            result = run()
            outputs = tensors_in(result)
            inherited = functools.reduce(Origin.__or__, origins, Origin.NONE)
            inherited &= Origin.TANGENT | Origin.VARIABLE | (0 if name in BATCH_REDUCTIONS else Origin.BATCHED)
            for output in tensors[:1] if name == "__setitem__" else outputs:
                # A view of one argument, such as `expand_as` makes, owes nothing to the others.
                written = any(output is tensor for tensor in tensors) and (name.endswith("_") or "out" in kwargs)
                if written or storage_key(output) not in self._origins:
                    self._mark(output, inherited)
            if call and not outputs:
                self.calls.without_tensors.add(call)
            if call and outputs and not custom and not call.inner_steps:
                self._nodes[len(self.calls.steps) - 1] = [output.grad_fn for output in outputs]
            if call and not call.grad_enabled and name not in ("detach", "data"):  # forward mode ignores no_grad
                self._outside_autograd.update((id(output), output) for output in outputs)
            return result

    def _kind(
        self, function: Any, name: str, arguments: Any, tensors: list[Tensor], origins: list[Origin], custom: bool
    ) -> OperatorCall:
        grad_enabled, inner_steps = custom or torch.is_grad_enabled(), active_derivatives(tensors)
        autocast = autocast_for([tensor.device.type for tensor in tensors])
        key = (function, grad_enabled, inner_steps, autocast, signature(arguments), *origins)
        if self._every_value or key not in self._kinds:
            with functorch_disabled():
                plain = [plain_sample(tensor).detach() for tensor in tensors]
                copies = [tensor if storage_key(tensor) in self._parameters else tensor.clone() for tensor in plain]
            operator = name if custom else operator_name(function)
            if name.startswith("_") and not name.endswith("__"):  # a public function may have called it
                operator = self._subject.places.trail().operator or operator
            if name == "data_ptr" and any(frame.f_code.co_name == "flatten_parameters" for frame, _ in live_frames()):
                function, operator = flatten_parameters, "nn.RNNBase.flatten_parameters"
            args, kwargs = substituted(arguments, tensors, copies)
            self._kinds[key] = OperatorCall(
                function,
                args,
                kwargs,
                autocast=autocast,
                operator=operator,
                origins=origins,
                grad_enabled=grad_enabled,
                custom=custom,
                inner_steps=inner_steps,
                key=key,
            )
        return self._kinds[key]


def _graph_of(tensors: Sequence[Tensor]) -> set[Any]:
    """The autograd nodes that a backward pass from these tensors would run."""
    found, waiting = set(), [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [following for following, _ in node.next_functions]
    return found
