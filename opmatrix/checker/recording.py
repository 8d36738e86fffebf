"""One plain run, with each operator call noted: its line, its arguments, and what they depend on."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntFlag
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from opmatrix.checker.places import Site, live_frames, operator_name
from opmatrix.checker.problem import Problem
from opmatrix.checker.subject import Subject
from opmatrix.engine.compare import is_inexact
from opmatrix.engine.nested import distinct_tensors, substituted, tensors_in
from opmatrix.internals.instruments import storage_key

_METADATA = {"size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "storage_offset", "__len__"}
_METADATA |= {"is_contiguous", "is_floating_point", "is_complex", "get_device", "__hash__", "_set_grad_enabled"}
_TENSOR_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
_LEAVE_THE_GRAPH = {"detach", "detach_", "data", "item", "tolist", "numpy", "__float__", "__array__", "__deepcopy__"}
_LEAVE_THE_GRAPH |= {"tensor", "new_tensor", "requires_grad_", "register_hook"}
# A whole layer behind one call, in which several things may be to blame.
_LAYERS = (nn.functional.multi_head_attention_forward,)


class Origin(IntFlag):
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


_INHERITED = Origin.BATCHED | Origin.TANGENT | Origin.VARIABLE


@dataclass(eq=False)
class Call:
    """A function with copies of its arguments. Calls that differ only in their tensors' values share one."""

    function: Callable[..., Any]
    operator: str | None
    arguments: tuple[Any, Any]
    tensors: list[Tensor]
    origins: list[Origin]
    grad_enabled: bool
    custom: bool
    """An `autograd.Function`."""
    returns_tensors: bool = True

    def invoke(self, tensors: list[Tensor]) -> Any:
        args, kwargs = substituted(self.arguments, self.tensors, tensors)
        with torch.set_grad_enabled(self.grad_enabled):
            result = self.function(*args, **kwargs)
        return args[0] if result is None and args else result  # `__setitem__` returns nothing


@dataclass
class Recording:
    steps: list[tuple[Call, Site]] = field(default_factory=list)
    error: Exception | None = None
    bends_gradients: Site | None = None
    """The first place where autograd is told not to follow the function, as by `detach`."""
    pauses_autograd: bool = False
    """Whether there is a `no_grad` block that forward mode passes through and reverse mode does not."""


class Recorder(TorchFunctionMode):
    def __init__(self, subject: Subject, every_value: bool = False) -> None:
        super().__init__()
        self.recording = Recording()
        self._subject = subject
        self._every_value = every_value
        self._calls: dict[Any, Call] = {}
        self._origins: dict[int, Origin] = {}
        self._alive: list[Tensor] = []  # or a new tensor could get the key of a dead one
        self._outside_autograd: set[int] = set()
        self._busy = False

    def record(
        self, problem: Problem, sample: int = 0, track: bool = True, dims: list[int | None] | None = None
    ) -> Recording:
        """Run `problem`, or one sample of it.

        Without `track`, nothing requires a gradient, as under `jvp`. `dims` says which tensors count as batched.
        """
        one = problem.sample(sample)
        one.reset()
        tensors = [each.detach() for each in one.tensors]
        for index, dim in enumerate(dims or problem.dims):
            origin = Origin.VARIABLE | (Origin.NONE if dim is None else Origin.BATCHED)
            if index in problem.wrt:
                origin |= Origin.TANGENT
                tensors[index] = tensors[index].requires_grad_(track).clone()
            self._mark(tensors[index], origin)
        hook = nn.modules.module.register_module_forward_pre_hook(self._meet_module)
        try:
            with warnings.catch_warnings(), self._seeing_custom_functions(), self:
                warnings.simplefilter("ignore")
                one.function(tensors)
        except Exception as error:
            self.recording.error = error
        finally:
            hook.remove()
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
        if origin & Origin.CAPTURED and not tensor.grad_fn:
            self._subject.state.watch_tensor(tensor)
        if origin & Origin.TANGENT and tensor.requires_grad:
            return origin | Origin.GRADIENT
        return origin if id(tensor) in self._outside_autograd else origin & ~Origin.TANGENT

    def _mark(self, tensor: Tensor, origin: Origin) -> None:
        key = storage_key(tensor)
        self._origins[key] = self._origins.get(key, Origin.NONE) | origin
        self._alive.append(tensor)

    def _meet_module(self, module: nn.Module, args: Any) -> None:
        """A module that the search of closures and globals did not find."""
        if self._subject.places.name_of(module) is None and not type(module).__module__.startswith(__package__):
            with self.paused():
                self._subject.places.adopt(module, type(module).__name__)
                self._subject.state.watch(module)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name not in _TENSOR_PROPERTIES:
                return func(*args, **kwargs)
        if self._busy or name in _METADATA:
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
            origins = [self.origin(each) for each in tensors]
            grad_enabled = custom or torch.is_grad_enabled()
            key = (function, grad_enabled, signature((args, kwargs)), *origins)
            call = None if self._every_value else self._calls.get(key)
            if call is None:
                copies = [each.detach().clone() for each in tensors]
                arguments = substituted((args, kwargs), tensors, copies)
                operator = name if custom else operator_name(function)
                if name.startswith("_") and not name.endswith("__"):  # a public function may have called it
                    operator = self._subject.places.trail(live_frames()).operator or operator
                call = self._calls[key] = Call(function, operator, arguments, copies, origins, grad_enabled, custom)
            site = self._subject.places.site(live_frames())
            self.recording.steps.append((call, site))
            result = run()
            outputs = tensors_in(result)
            call.returns_tensors = bool(outputs)
            inherited = functools.reduce(Origin.__or__, origins, Origin.NONE) & _INHERITED
            for output in tensors[:1] if name == "__setitem__" else outputs:
                # A view of one argument, such as `expand_as` makes, owes nothing to the others.
                written = any(output is each for each in tensors) and (name.endswith("_") or "out" in kwargs)
                if written or storage_key(output) not in self._origins:
                    self._mark(output, inherited)
            if inherited & Origin.TANGENT:
                self._note_autograd(name, call, outputs, site)
            return result

    def _note_autograd(self, name: str, call: Call, outputs: list[Tensor], site: Site) -> None:
        followed = [each for each in outputs if is_inexact(each)]
        pauses = bool(followed) and not call.grad_enabled and name not in _LEAVE_THE_GRAPH
        if pauses:
            self._outside_autograd.update(map(id, followed))
            self._alive.extend(followed)
            self.recording.pauses_autograd = True
        kwargs = call.arguments[1]
        rescales = kwargs.get("padding_idx") is not None or kwargs.get("scale_grad_by_freq")
        has_statistics = len({each.requires_grad for each in followed}) > 1  # outputs that have no derivative
        if (
            pauses
            or rescales
            or has_statistics
            or call.custom
            or name in _LEAVE_THE_GRAPH
            or name.startswith("fake_quantize")
        ):
            self.recording.bends_gradients = self.recording.bends_gradients or site

    @contextlib.contextmanager
    def _seeing_custom_functions(self) -> Iterator[None]:
        """No mode sees `Function.apply`, and callers keep bound copies of it. But `forward` is looked up anew."""
        classes = list(dict.fromkeys(_subclasses(torch.autograd.Function)))
        own = [vars(each).get("forward") for each in classes]
        replacements = [staticmethod(self._noting_forward(each, each.forward)) for each in classes]
        try:
            for each, replacement in zip(classes, replacements, strict=True):
                each.forward = replacement
            yield
        finally:
            for each, original in zip(classes, own, strict=True):
                if original is not None:
                    each.forward = original
                elif "forward" in vars(each):
                    del each.forward

    def _noting_forward(self, function: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def noting(*args: Any, **kwargs: Any) -> Any:
            if self._busy:
                return forward(*args, **kwargs)
            given = args[1:] if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else args
            name = f"{function.__name__}.apply"
            return self._note(function.apply, name, given, kwargs, lambda: forward(*args, **kwargs), custom=True)

        return noting


def _subclasses(base: Any) -> Iterator[Any]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)


def signature(value: Any) -> Any:
    """Equal for arguments that differ only in the values of their tensors."""
    if isinstance(value, Tensor):
        strided = value.layout == torch.strided and not value.is_nested
        return (value.shape, value.stride(), value.dtype, value.device) if strided else id(value)
    if isinstance(value, tuple | list):
        return tuple(map(signature, value))
    if isinstance(value, dict):
        return tuple((key, signature(each)) for key, each in value.items())
    if isinstance(value, slice):
        return (slice, *map(signature, (value.start, value.stop, value.step)))
    return (type(value), value) if isinstance(value, int | float | str | torch.device) else id(value)
