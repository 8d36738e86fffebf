"""One plain run, with each operator call noted: its line, its arguments, and what they depend on."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from opmatrix.checker.calls import CallRecording, Origin, RecordedCall, signature, stand_in
from opmatrix.checker.checked import CheckedModel
from opmatrix.checker.invocation import Invocation
from opmatrix.checker.patching import before_method, patched
from opmatrix.checker.places import is_torch_func_plumbing, live_frames, operator_name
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
from opmatrix.internals.tensors import distinct_tensors, substituted, tensors_in

_METADATA = {"size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "storage_offset", "__len__"}
_METADATA |= {"is_contiguous", "is_floating_point", "is_complex", "get_device", "__hash__", "_set_grad_enabled"}
_TENSOR_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
# A whole layer behind one call, in which several things may be to blame.
_LAYERS = (nn.functional.multi_head_attention_forward,)
_INHERITED = Origin.BATCHED | Origin.TANGENT | Origin.VARIABLE
_CHECKPOINT = "utils.checkpoint.checkpoint"


def _checkpointed(tensor: Tensor) -> Any:
    return checkpoint(torch.sin, tensor, use_reentrant=False)


def _with_saved_tensor_hooks(tensor: Tensor) -> Tensor:
    with saved_tensors_hooks(Tensor.detach, Tensor.detach):
        return tensor.sin()


def flatten_parameters(weight: Tensor) -> int:
    """Fails as the method of that name does, with which a recurrent layer prepares for cuDNN."""
    return weight.data_ptr()


class Recorder(TorchFunctionMode):
    def __init__(self, checked: CheckedModel, every_value: bool = False, keep: bool = True) -> None:
        """Without `keep` no call is kept, and the run only finds the modules and tensors that it uses."""
        super().__init__()
        self.recording = CallRecording()
        self._checked = checked
        self._every_value = every_value
        self._keep = keep
        self._calls: dict[Any, RecordedCall] = {}
        self._origins: dict[object, Origin] = {}
        self._parameters = {storage_key(parameter) for parameter in checked.module.parameters()}
        self._outside_autograd: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._temporary_modules: list[nn.Module] = []
        self._busy = False

    def record(
        self, invocation: Invocation, sample: int = 0, track: bool = True, batched: set[int] | None = None
    ) -> CallRecording:
        """Run one sample. Without `track`, nothing requires a gradient, as under `jvp`."""
        invocation.reset()
        tensors = [tensor.detach() for tensor in invocation.sample(sample)]
        batched = batched or invocation.batched
        for index, tensor in enumerate(tensors):
            origin = Origin.VARIABLE | (Origin.BATCHED if index in batched else Origin.NONE)
            if index in invocation.wrt:
                origin |= Origin.TANGENT
                tensor.requires_grad_(track)
            if index in invocation.written:
                tensors[index] = tensor.clone()  # a leaf refuses to be written to
            self._mark(tensors[index], origin)
        try:
            with (
                warnings.catch_warnings(),
                without_compiling(),
                patched(dispatch, "in_transform", lambda: True),  # polyfills that change Python code apply here too
                nn.modules.module.register_module_forward_pre_hook(self._meet_module),
                before_method(nn.Module, "__init__", self._temporary_modules.append),
                before_method(saved_tensors_hooks, "__enter__", self._meet_saved_tensor_hooks),
                seeing_custom_functions(self._meet_custom_function),
                self,
            ):
                warnings.simplefilter("ignore")
                invocation.function(tensors)
        except Exception as error:
            self.recording.error = error
        return self.recording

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
                origin |= Origin.INNER if active_derivatives([tensor]) else Origin.NONE
                tensor = plain_sample(tensor)
            if origin & Origin.CAPTURED and not tensor.grad_fn:
                self._checked.state.watch_tensor(tensor)
        if origin & Origin.TANGENT and tensor.requires_grad:
            return origin | Origin.GRADIENT
        return origin if id(tensor) in self._outside_autograd else origin & ~Origin.TANGENT

    def _mark(self, tensor: Tensor, origin: Origin) -> None:
        key = storage_key(tensor)
        self._origins[key] = self._origins.get(key, Origin.NONE) | origin

    def _meet_module(self, module: nn.Module, args: Any) -> None:
        """A module with state that the search of closures and globals did not find."""
        places = self._checked.places
        if places.name_of(module) is not None or type(module).__module__.startswith(__package__):
            return
        is_temporary = any(module is made for made in self._temporary_modules)  # as in `nn.NLLLoss(weight)(y, target)`
        if not is_temporary and next(chain(module.parameters(), module.buffers()), None) is not None:
            with self.paused(), functorch_disabled():
                places.adopt(module, type(module).__name__)
                self._checked.state.watch(module)

    def _meet_saved_tensor_hooks(self, hooks: object) -> None:
        """Reverse mode refuses the hooks themselves, so a small call with the same hooks stands in for the block."""
        if self._busy:
            return
        trail = self._checked.places.trail(live_frames())
        function = _checkpointed if trail.operator == _CHECKPOINT else _with_saved_tensor_hooks
        if function not in self._calls:
            with self.paused(), functorch_disabled():
                self._calls[function] = stand_in(function, trail.operator)
        self.recording.steps.append((self._calls[function], trail.site))

    def _meet_custom_function(self, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        if self._busy:
            return run()
        return self._note(function.apply, f"{function.__name__}.apply", args, kwargs, run, custom=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = call_name(func)
        is_metadata = (
            name not in _TENSOR_PROPERTIES if getattr(func, "__name__", "") == "__get__" else name in _METADATA
        )
        if self._busy or is_metadata:
            return func(*args, **kwargs)
        if func in _LAYERS and hasattr(torch.overrides, "redispatch_function"):
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        return self._note(func, name, args, kwargs, lambda: func(*args, **kwargs))

    def _note(
        self, function: Any, name: str, args: Any, kwargs: Any, run: Callable[[], Any], custom: bool = False
    ) -> Any:
        with self.paused():
            tensors = distinct_tensors((args, kwargs))
            origins = [self.origin(tensor) for tensor in tensors]
            call = None
            if self._keep and (custom or not is_torch_func_plumbing(function, live_frames())):
                call = self._call(function, name, (args, kwargs), tensors, origins, custom)
                self.recording.steps.append((call, self._checked.places.site(live_frames())))
            result = run()
            outputs = tensors_in(result)
            inherited = functools.reduce(Origin.__or__, origins, Origin.NONE) & _INHERITED
            if name in BATCH_REDUCTIONS:
                inherited &= ~Origin.BATCHED
            for output in tensors[:1] if name == "__setitem__" else outputs:
                # A view of one argument, such as `expand_as` makes, owes nothing to the others.
                written = any(output is tensor for tensor in tensors) and (name.endswith("_") or "out" in kwargs)
                if written or storage_key(output) not in self._origins:
                    self._mark(output, inherited)
            if call:
                call.returns_tensors = bool(outputs)
                if not call.grad_enabled and name not in ("detach", "data"):  # forward mode passes through no_grad
                    self._outside_autograd.update((id(output), output) for output in outputs)
            return result

    def _call(
        self, function: Any, name: str, arguments: Any, tensors: list[Tensor], origins: list[Origin], custom: bool
    ) -> RecordedCall:
        grad_enabled = custom or torch.is_grad_enabled()
        inner_steps = active_derivatives(tensors)
        kinds = {tensor.device.type for tensor in tensors}
        autocast = tuple(
            (kind, torch.get_autocast_dtype(kind))
            for kind in kinds
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        )
        key = (function, grad_enabled, inner_steps, autocast, signature(arguments), *origins)
        if self._every_value or key not in self._calls:
            with functorch_disabled():
                plain = [plain_sample(tensor).detach() for tensor in tensors]
                copies = [tensor if storage_key(tensor) in self._parameters else tensor.clone() for tensor in plain]
            operator = name if custom else operator_name(function)
            if name.startswith("_") and not name.endswith("__"):  # a public function may have called it
                operator = self._checked.places.trail(live_frames()).operator or operator
            if name == "data_ptr" and any(frame.f_code.co_name == "flatten_parameters" for frame, _ in live_frames()):
                function, operator = flatten_parameters, "nn.RNNBase.flatten_parameters"
            arguments = substituted(arguments, tensors, copies)
            self._calls[key] = RecordedCall(
                function, operator, arguments, copies, origins, grad_enabled, custom, inner_steps, autocast, key
            )
        return self._calls[key]
