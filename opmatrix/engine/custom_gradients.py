"""Finding out whether a function asks for a gradient that is not its derivative.

A `detach`, a `no_grad` block, a straight-through estimator and `padding_idx` all do so on purpose. Finite differences
cannot know that, so their mismatch is then no fault. The function is run once under a mode that notes three things:
calls that are documented to redefine the gradient, custom functions, and "cuts", which are values that depend on the
inputs but that autograd treats as constants. A cut counts only if it is used, and changes when the inputs move.

A value that leaves torch, as by `.item()`, cannot be followed. It may scale the result, or only go to a log. So the
function runs once more with that value nudged, and the value counts if the result changes.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opmatrix.engine.call import Call, attempt
from opmatrix.engine.compare import identical
from opmatrix.engine.directions import directions, tangents_at
from opmatrix.engine.problem import Problem, merged
from opmatrix.internals.lookup import patched
from opmatrix.internals.tensors import inexact, is_inexact, tensors_in

_CUTS = frozenset({"detach", "detach_", "data", "tensor", "new_tensor", "requires_grad_", "__deepcopy__"})
_LEAVES_TORCH = frozenset({"item", "tolist", "numpy", "__float__", "__complex__", "__array__"})
_RESCALING_OPTIONS = ("padding_idx", "scale_grad_by_freq", "max_norm")
CustomForward = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]


def call_name(function: Any) -> str:
    """The name of the function that a mode was given. A property's getter has the name of the property."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def _redefines_gradient(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether a call of torch's own has a gradient that is documented not to be its derivative."""
    rescales = any(kwargs.get(option) is not None and kwargs[option] is not False for option in _RESCALING_OPTIONS)
    return rescales or name == "register_hook" or "fake_quant" in name


@contextlib.contextmanager
def seeing_custom_functions(on_forward: CustomForward) -> Iterator[None]:
    """Hands each `autograd.Function` that runs to `on_forward(cls, args, kwargs, run)`.

    No mode sees `Function.apply`, and callers keep bound copies of it. But `forward` is looked up at every call.
    """

    def reporting(cls: Any, forward: Callable[..., Any]) -> Any:
        @functools.wraps(forward)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            given = args[1:] if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else args
            return on_forward(cls, given, kwargs, lambda: forward(*args, **kwargs))

        return staticmethod(replacement)

    # All are wrapped before any is patched, or a subclass would wrap the patch that it inherits.
    replacements = {cls: reporting(cls, cls.forward) for cls in _subclasses(torch.autograd.Function)}
    with contextlib.ExitStack() as patches:
        for cls, replacement in replacements.items():
            patches.enter_context(patched(cls, "forward", replacement))
        yield


def _subclasses(base: Any) -> Iterator[Any]:
    for cls in base.__subclasses__():
        yield cls
        yield from _subclasses(cls)


def _has_surrogate_gradient(call: Call) -> bool:
    """Whether a custom function is of a kind whose gradient is not meant to be its derivative.

    Those return their input (gradient reversal), are piecewise constant (quantisers), or pass the gradient through.
    """

    def outputs_at(values: list[Tensor]) -> Sequence[Tensor]:
        return inexact(tensors_in(call(values)))

    def test() -> bool:
        leaves = [tensor.detach().requires_grad_(is_inexact(tensor)) for tensor in call.tensors]
        outputs = outputs_at([leaf.clone() for leaf in leaves])
        nudged = outputs_at([leaf * (1 + _nudge(leaf)) if is_inexact(leaf) else leaf for leaf in leaves])
        unchanged = torch.cat([(one == other)[one != 0] for one, other in zip(outputs, nudged, strict=True)])
        returns_input = all(any(identical(output, leaf) for leaf in leaves) for output in outputs)
        if returns_input or not unchanged.float().mean() < 0.9 or not all(output.requires_grad for output in outputs):
            return True
        weights = directions(outputs[:1])
        tracked = [leaf for leaf in leaves if leaf.requires_grad]
        gradients = torch.autograd.grad(outputs[:1], tracked, weights, allow_unused=True)
        return any(gradient is not None and identical(gradient, weights[0]) for gradient in gradients)

    with torch.enable_grad():
        return attempt(test) is True


def _nudge(tensor: Tensor) -> float:
    return max(1e-4, 2 * torch.finfo(tensor.dtype).eps)


@dataclass(frozen=True)
class _Cut:
    """A value that depends on the inputs, and that autograd treats as a constant."""

    name: str
    tensor: Tensor
    value: Tensor


class _Watcher(TorchFunctionMode):
    def __init__(self, nudges_reads: bool) -> None:
        super().__init__()
        self.nudges_reads = nudges_reads
        self.read_by = ""
        """The first call that takes a value which depends on the inputs out of torch."""
        self.outputs: Sequence[Tensor] = ()
        self.redefined = ""
        """The first call that redefines the gradient."""
        self.cuts: list[_Cut] = []
        self.used: set[int] = set()
        """The ids of the cuts' tensors that a later call took, or that the function returned."""
        self.customs: list[tuple[str, Call]] = []
        self.calls = 0
        self._in_custom = False

    def custom(self, cls: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        call = Call(cls.apply, args, kwargs)
        counts = not self._in_custom and any(tensor.requires_grad for tensor in call.tensors)
        return self._run_custom(f"{cls.__name__}.apply", call if counts else None, run)

    def _run_custom(self, name: str, call: Call | None, run: Callable[[], Any]) -> Any:
        """Note a custom function or operator. The calls inside it have no bearing on its gradient."""
        if call:
            self.customs.append((name, call))
        with patched(self, "_in_custom", True):
            return run()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._in_custom:
            return func(*args, **kwargs)
        name, tensors = call_name(func), tensors_in((args, kwargs))
        is_tracked = any(tensor.requires_grad for tensor in tensors)
        if name in _LEAVES_TORCH and (is_tracked or any(cut.tensor is args[0] for cut in self.cuts)):
            self.read_by = self.read_by or name
            if self.nudges_reads:
                args = (args[0] + _nudge(args[0]) * (args[0].abs() + 1), *args[1:])
        elif is_tracked and _redefines_gradient(name, kwargs):
            self.redefined = self.redefined or name
        elif inspect.isfunction(func) and func.__module__ == "torch.nn.functional" and _REDISPATCH:
            with self:  # look inside the Python function, since some of these clamp under no_grad
                return _REDISPATCH(func, types, args, kwargs)
        run = functools.partial(func, *args, **kwargs)
        is_custom = getattr(func, "namespace", "aten") != "aten"
        result = self._run_custom(str(func), Call(func, args, kwargs), run) if is_custom else run()
        outputs = inexact(tensors_in(result))
        if outputs:
            self.used.update(id(cut.tensor) for cut in self.cuts if any(cut.tensor is tensor for tensor in tensors))
        if is_tracked and outputs:
            self.calls += 1
            constants = [output for output in outputs if not output.requires_grad]
            if not torch.is_grad_enabled() and name.endswith("_") and not name.endswith("__"):
                self.redefined = self.redefined or "no_grad"
            # Constant outputs beside tracked ones are cuts too, such as the mean that `native_layer_norm` returns.
            elif not torch.is_grad_enabled() or name in _CUTS or len(constants) < len(outputs):
                label = name if torch.is_grad_enabled() else "no_grad"
                self.cuts += [_Cut(label, output, output.clone()) for output in constants]
        return result


_REDISPATCH = getattr(torch.overrides, "redispatch_function", None)


def _watch(problem: Problem, wrt: Sequence[int], primals: Sequence[Tensor], nudges_reads: bool = False) -> _Watcher:
    watcher = _Watcher(nudges_reads)
    with torch.enable_grad():
        tracked = [primal.detach().requires_grad_().clone() for primal in primals]

        def watched(*inputs: Tensor) -> Any:
            with seeing_custom_functions(watcher.custom), watcher:
                return problem.function(*inputs)

        outputs = problem.evaluate(watched, merged(problem.inputs, wrt, tracked))
    watcher.used.update(map(id, outputs))
    if watcher.read_by:
        watcher.outputs = [output.detach().clone() for output in outputs]
    return watcher


@dataclass(frozen=True)
class GradientScan:
    overridden_by: str = ""
    """The first call that cuts or redefines the gradient, such as `detach`; empty if none does."""
    is_composite: bool = False
    """Whether the function chains several calls."""


def scan_gradients(plain: Problem, wrt: Sequence[int]) -> GradientScan:
    def scan() -> GradientScan:
        primals = [plain.inputs[index] for index in wrt]
        here = _watch(plain, wrt, primals)
        composite = here.calls + len(here.customs) > 1
        surrogates = (name for name, call in here.customs if _has_surrogate_gradient(call))
        if name := here.redefined or next(surrogates, ""):
            return GradientScan(name, composite)
        if here.read_by:
            nudged = attempt(_watch, plain, wrt, primals, True)
            if not nudged or not all(map(identical, here.outputs, nudged.outputs)):
                return GradientScan(here.read_by, composite)
        # A cut matters only if its value is used, and moves with the inputs: the sign of `slogdet` does not.
        used = [index for index, cut in enumerate(here.cuts) if id(cut.tensor) in here.used]
        moved = [x + _nudge(x) * v for x, v in zip(primals, tangents_at(primals), strict=True)]
        there = attempt(_watch, plain, wrt, moved) if used else None
        for index in used:
            if not there or index >= len(there.cuts) or not identical(here.cuts[index].value, there.cuts[index].value):
                return GradientScan(here.cuts[index].name, composite)
        return GradientScan("", composite)

    return attempt(scan) or GradientScan()
