"""The dispatcher and functorch's stack of transforms, as the polyfills use them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch._C import _functorch
from torch._functorch import pyfunctorch

from opmatrix.internals.functorch import enable_fallback_warnings
from opmatrix.internals.lookup import require

# Only calls under a function transform pass this key, and they pass it once at each level.
_KEY = "FuncTorchDynamicLayerFrontMode"
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_TYPE = _functorch.TransformType

CHECKPOINT_GENERATORS = (
    "torch.utils.checkpoint._checkpoint_without_reentrant_generator",
    "torch.utils.checkpoint._checkpoint_without_reentrant_generator_impl",
)
FUSED_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
CAUSAL_MASK_DETECTION = "torch.nn.modules.transformer._detect_is_causal_mask"
CHUNKED_CROSS_ENTROPY = "torch.nn.modules.linear_cross_entropy._linear_cross_entropy_batch_chunked"
BATCH_NORM_FORWARD = "torch.nn.modules.batchnorm._BatchNorm.forward"


class Overload:
    """One ATen operator, with the kernel that runs it under a transform when nothing overrides it."""

    def __init__(self, operator: Any) -> None:
        self.operator = operator
        arguments = operator._schema.arguments
        self.names = [argument.name for argument in arguments if not argument.kwarg_only]
        self._defaults = tuple(argument.default_value for argument in arguments if not argument.kwarg_only)
        self._keywords = {argument.name: argument.default_value for argument in arguments if argument.kwarg_only}
        self._tensors = [index for index, argument in enumerate(arguments) if str(argument.type) == "Tensor"]
        self.original = current_kernel(operator).call_boxed

    def with_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A number that torch wrapped in a tensor arrives as a number. Wrap it again, so that it promotes alike."""
        for index in self._tensors:
            if index < len(args) and isinstance(number := args[index], int | float | complex):
                tensor = torch.tensor(number, dtype=_WIDEST[type(number)], device="cpu")
                other = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
                if other is not None and torch.result_type(other, tensor) != torch.result_type(other, number):
                    tensor = tensor.to(torch.result_type(other, number))
                args = (*args[:index], tensor, *args[index + 1 :])
        return args

    def with_defaults(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The dispatcher leaves out arguments that equal their defaults."""
        return args + self._defaults[len(args) :], self._keywords | kwargs


@cache
def overload_named(name: str) -> Overload | None:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
    return None if operator is None else Overload(operator)


def current_kernel(operator: Any) -> Any:
    """A handle that also keeps the kernel alive."""
    return require("torch.library.get_kernel", feature="polyfill()")(operator, _KEY)


def override(operator: Any, kernel: Callable[..., Any]) -> Callable[[], None]:
    """Run `kernel(keyset, *args, **kwargs)` for the operator under transforms. Returns what undoes that."""
    library = torch.library.Library("aten", "IMPL")
    # torch has kernels of its own there for a few operators, and warns when one is covered. It comes back afterwards.
    covers = operator.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, _KEY))
    with warnings.catch_warnings() if covers else nullcontext():
        if covers:
            warnings.simplefilter("ignore")
        library.impl(operator, kernel, _KEY, with_keyset=True)
    return library._destroy


def run_composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run torch's own definition of a composite operator, so that each call inside it meets the transforms anew."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def in_transform() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def _levels(kind: Any) -> list[Any]:
    return [level for level in _functorch.get_interpreter_stack() or () if level.key() == kind]


def is_innermost_derivative_forward() -> bool:
    kinds = (level.key() for level in reversed(_functorch.get_interpreter_stack() or ()))
    return next((kind for kind in kinds if kind in (_TYPE.Jvp, _TYPE.Grad)), None) == _TYPE.Jvp


def forward_levels() -> int:
    """Levels of `jvp`. One of `torch.autograd.forward_ad` counts too."""
    return len(_levels(_TYPE.Jvp)) or int(torch.autograd.forward_ad._current_level >= 0)


def reverse_levels() -> int:
    return len(_levels(_TYPE.Grad))


def vmap_sizes() -> dict[int, int]:
    """The batch size of each level of `vmap`, outermost first."""
    return {level.level(): _functorch.CVmapInterpreterPtr(level).batchSize() for level in _levels(_TYPE.Vmap)}


def draws_differ() -> bool:
    """Whether some level of `vmap` has `randomness="different"`."""
    different = _functorch.RandomnessType.Different
    return any(_functorch.CVmapInterpreterPtr(level).randomness() == different for level in _levels(_TYPE.Vmap))


def unwrap(tensor: torch.Tensor) -> tuple[torch.Tensor, dict[int, int]]:
    """The tensor under every wrapper, and its batch dimension by level, outermost first.

    Each dimension is counted with those before it taken out.
    """
    dims = {}
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            dims[_functorch.maybe_get_level(tensor)] = _functorch.maybe_get_bdim(tensor)
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, dict(reversed(dims.items()))


def requires_grad(tensor: torch.Tensor) -> bool:
    """At any level: a wrapper answers only for its own."""
    while not tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def is_finished(tensor: torch.Tensor) -> bool:
    """Whether the transform that wrapped it has returned."""
    return _functorch.unwrap_if_dead(tensor) is not tensor


def innermost_vmap_level() -> int | None:
    """None when the innermost transform is no `vmap`."""
    level = _functorch.peek_interpreter_stack()
    return level.level() if level is not None and level.key() == _TYPE.Vmap else None


def innermost_vmap() -> Any:
    """It has `level()`, `batch_size()`, and `lower()`, a context manager that takes it off the stack."""
    return pyfunctorch.retrieve_current_functorch_interpreter()


def remove_batch(tensor: torch.Tensor, level: int) -> tuple[torch.Tensor, int | None]:
    # What a finished `vjp` saved for its backward is still wrapped.
    while is_finished(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return _functorch._unwrap_batched(tensor, level)


def add_batch(tensor: torch.Tensor, level: int) -> torch.Tensor:
    return _functorch._add_batch_dim(tensor, 0, level)


@contextmanager
def outside_transforms(hidden: bool = False) -> Iterator[None]:
    """Calls in the block run plainly and record no gradient. With `hidden`, no dispatch mode sees them either."""
    with pyfunctorch.temporarily_clear_interpreter_stack(), torch.no_grad():
        if hidden:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                yield
        else:
            yield


def fused_attention(*args: Any, **kwargs: Any) -> Any:
    return torch._scaled_dot_product_flash_attention_for_cpu(*args, **kwargs)


def cdist_backward(*args: Any) -> Any:
    return torch.ops.aten._cdist_backward(*args)


def check_batch_norm_input(module: Any, x: torch.Tensor) -> None:
    module._check_input_dim(x)


def any_autocast() -> bool:
    return bool(torch._C._is_any_autocast_enabled())


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


@contextmanager
def caught_fallbacks() -> Iterator[list[warnings.WarningMessage]]:
    """Record warnings, with those of vmap's fallback on. torch cannot say whether they were, so one is provoked."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.vmap(torch._test_functorch_fallback)(torch.ones(1, 1), torch.ones(1, 1))
        were_on = bool(caught)
        caught.clear()
        enable_fallback_warnings()
        try:
            yield caught
        finally:
            enable_fallback_warnings(were_on)
