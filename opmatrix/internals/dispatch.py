"""The dispatcher and functorch's stack of transforms, as the polyfills use them."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch import pyfunctorch

from opmatrix.internals.functorch import enable_fallback_warnings
from opmatrix.internals.lookup import find, require
from opmatrix.internals.tensors import without_torch_function

# Only calls under a function transform pass this key, and they pass it once at each level.
_KEY = "FuncTorchDynamicLayerFrontMode"
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_TYPE = _functorch.TransformType
_UNDECLARED_WRITES = ("running_mean", "running_var")
"""Batch and instance norm write to these arguments, although their schemas do not say so."""
_GRAPH_CACHE_KEY = "torch._functorch._aot_autograd.autograd_cache.AOTAutogradCacheDetails"
_COMPILER_TABLES = (
    "torch._dynamo.trace_rules.get_torch_obj_rule_map",
    "torch._dynamo.variables.torch.tracing_state_functions",
    "torch._dynamo.variables.torch.TorchInGraphFunctionVariable._get_handlers",
)

FLAT_VMAP = "torch._functorch.vmap._flat_vmap"
VJP = "torch._functorch.eager_transforms._vjp_with_argnums"
CAUSAL_MASK_DETECTION = "torch.nn.modules.transformer._detect_is_causal_mask"
ATTENTION_PROJECTIONS = "torch.nn.functional._in_projection", "torch.nn.functional._in_projection_packed"
BATCH_NORM_FORWARD = "torch.nn.modules.batchnorm._BatchNorm.forward"
GUARD_ON_TRANSFORMS = "torch._functorch.pyfunctorch.compare_functorch_state"
OPEN_TRANSFORMS = "torch._functorch.pyfunctorch.retrieve_all_functorch_interpreters"

in_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active


class Overload:
    """One overload of an operator, whose kernel under transforms can be covered with another."""

    def __init__(self, operator: Any) -> None:
        self.operator = operator
        arguments = operator._schema.arguments
        positional = [argument for argument in arguments if not argument.kwarg_only]
        self.names = [argument.name for argument in positional]
        self.written = [argument.is_write or argument.name in _UNDECLARED_WRITES for argument in positional]
        self.returns = len(operator._schema.returns)
        self._defaults = tuple(argument.default_value for argument in positional)
        self._keywords = {argument.name: argument.default_value for argument in arguments if argument.kwarg_only}
        self._tensors = [index for index, argument in enumerate(positional) if str(argument.type) == "Tensor"]
        self._replaced: list[Any] = []

    def cover(self, kernel: Callable[..., Any]) -> None:
        """From now on, run `kernel(keyset, *args, **kwargs)` for the operator under transforms."""
        self._kernel = kernel
        self._covered = torch.library.get_kernel(self.operator, _KEY).call_boxed
        # torch.library.Library would also forbid others to register a kernel here.
        library: Any = torch._C._dispatch_library
        self._library = library("IMPL", self.operator.namespace, "")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns when it has a kernel of its own there
            self._library.impl(self.operator.name(), _KEY, kernel, True)

    def call_covered(self, keyset: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the kernel that would have run without ours: torch's, or that of another library."""
        try:
            return self._covered(keyset, *args, **kwargs)
        except RuntimeError as error:
            if "SafeKernelFunction has been invalidated" not in str(error):
                raise
        # The other library has taken its kernel away. To find what lies beneath, ours must step aside for a moment.
        # It is running, so it has to be kept alive.
        self._replaced.append(torch.library.get_kernel(self.operator, _KEY))
        self._library.reset()
        self.cover(self._kernel)
        return self._covered(keyset, *args, **kwargs)

    def with_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A number that torch wrapped in a tensor arrives as a number. Wrap it again, so that it promotes alike."""
        for index in self._tensors:
            if index < len(args) and type(number := args[index]) in _WIDEST:
                tensor = torch.tensor(number, dtype=_WIDEST[type(number)], device="cpu")
                other = next((arg for arg in args if isinstance(arg, Tensor)), None)
                if other is not None and torch.result_type(other, tensor) != torch.result_type(other, number):
                    tensor = tensor.to(torch.result_type(other, number))
                args = (*args[:index], tensor, *args[index + 1 :])
        return args

    def with_defaults(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The dispatcher leaves out arguments that equal their defaults."""
        return args + self._defaults[len(args) :], self._keywords | kwargs

    def run_composite(self, *args: Any, **kwargs: Any) -> Any:
        """Run torch's own definition of a composite operator, so that each call inside it meets the transforms anew."""
        return self.operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@cache
def overload_named(name: str) -> Overload | None:
    """Takes `[namespace::]name[.overload]`. None where this torch lacks the operator."""
    namespace, _, name = name.rpartition("::")
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(getattr(torch.ops, namespace or "aten"), packet, None), overload or "default", None)
    return None if operator is None else Overload(operator)


def _levels(kind: Any) -> list[Any]:
    return [level for level in _functorch.get_interpreter_stack() or () if level.key() == kind]


def depth() -> int:
    """The number of open transforms, which is also the level of the innermost one."""
    return int(_functorch.get_dynamic_layer_stack_depth())


def is_innermost_derivative_forward() -> bool:
    kinds = (level.key() for level in reversed(_functorch.get_interpreter_stack() or ()))
    return next((kind for kind in kinds if kind in (_TYPE.Jvp, _TYPE.Grad)), None) != _TYPE.Grad


def forward_levels() -> int:
    """Levels of `jvp` that are recording. One of `torch.autograd.forward_ad` counts too."""
    if not torch._C._is_fwd_grad_enabled():
        return 0
    return len(_levels(_TYPE.Jvp)) or int(torch.autograd.forward_ad._current_level >= 0)


def reverse_levels() -> int:
    """Levels of `grad` and `vjp` that are recording."""
    return len(_levels(_TYPE.Grad)) if torch.is_grad_enabled() else 0


def is_functionalizing() -> bool:
    return bool(_levels(_TYPE.Functionalize))


def vmap_sizes() -> dict[int, int]:
    """The batch size of each level of `vmap`, outermost first."""
    return {level.level(): _functorch.CVmapInterpreterPtr(level).batchSize() for level in _levels(_TYPE.Vmap)}


def levels_that_draw_apart() -> list[int]:
    """The levels of `vmap` that have `randomness="different"`."""
    different = _functorch.RandomnessType.Different
    levels = _levels(_TYPE.Vmap)
    return [level.level() for level in levels if _functorch.CVmapInterpreterPtr(level).randomness() == different]


def layers_of(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and what each of its wrappers holds, down to the plain tensor."""
    yield tensor
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_functionaltensor(tensor):
            torch._functionalize_sync(tensor)
        tensor = _functorch.get_unwrapped(tensor)
        yield tensor


def unwrap(tensor: Tensor) -> tuple[Tensor, dict[int, int]]:
    """The tensor under every wrapper, and its batch dimension by level, outermost first.

    Each dimension is counted with those before it taken out.
    """
    layers = list(layers_of(tensor))
    batches = filter(_functorch.is_batchedtensor, reversed(layers))
    return layers[-1], {_functorch.maybe_get_level(batch): _functorch.maybe_get_bdim(batch) for batch in batches}


def requires_grad(tensor: Tensor) -> bool:
    """At any level: a wrapper answers only for its own."""
    return any(layer.requires_grad for layer in layers_of(tensor))


def may_have_tangent(tensor: Tensor) -> bool:
    """torch does not show whether it has one, but a tensor that no level of `jvp` has wrapped has none."""
    levels = {level.level() for level in _levels(_TYPE.Jvp)}
    return not levels or any(_functorch.maybe_get_level(layer) in levels for layer in layers_of(tensor))


def is_finished(tensor: Tensor) -> bool:
    """Whether the transform that wrapped it has returned."""
    return _functorch.unwrap_if_dead(tensor) is not tensor


def shares_memory(a: Tensor, b: Tensor) -> bool:
    return bool(torch._C._is_alias_of(unwrap(a)[0], unwrap(b)[0]))  # type: ignore[attr-defined]


def innermost_vmap_level() -> int | None:
    """None when the innermost transform is no `vmap`."""
    level = _functorch.peek_interpreter_stack()
    return level.level() if level is not None and level.key() == _TYPE.Vmap else None


def innermost_vmap() -> Any:
    """It has `level()`, `batch_size()`, and `lower()`, a context manager that takes it off the stack."""
    return pyfunctorch.retrieve_current_functorch_interpreter()


def remove_batch(tensor: Tensor, level: int) -> tuple[Tensor, int | None]:
    # What a finished `vjp` saved for its backward is still wrapped.
    while is_finished(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return _functorch._unwrap_batched(tensor, level)


def add_batch(tensor: Tensor, level: int) -> Tensor:
    return _functorch._add_batch_dim(tensor, 0, level)


def batched_true(levels: Iterable[int], device: torch.device) -> Tensor:
    """A 0-d tensor that holds True, and that these levels of `vmap` map over."""
    sizes, levels = vmap_sizes(), sorted(levels)
    with outside_transforms():
        tensor = torch.ones([sizes[level] for level in levels], dtype=torch.bool, device=device)
    for level in levels:
        tensor = add_batch(tensor, level)
    return tensor


@contextmanager
def without_derivatives() -> Iterator[None]:
    """No level records a gradient or a tangent in the block."""
    with torch.no_grad(), torch.autograd.forward_ad._set_fwd_grad_enabled(False):
        yield


@contextmanager
def below_inner_derivatives() -> Iterator[Callable[[Tensor], Tensor]]:
    """Take the innermost levels of `grad` and `jvp` off the stack. Gives a function that removes their wrappers."""
    with ExitStack() as stack:
        while (level := _functorch.peek_interpreter_stack()) is not None and level.key() in (_TYPE.Grad, _TYPE.Jvp):
            stack.enter_context(pyfunctorch.temporarily_pop_interpreter_stack())

        def is_open(tensor: Tensor) -> bool:
            return not is_finished(tensor) and _functorch.maybe_get_level(tensor) <= depth()

        yield lambda tensor: next(filter(is_open, layers_of(tensor)))


@contextmanager
def outside_transforms(hidden: bool = False) -> Iterator[None]:
    """Calls in the block run plainly and record no derivative. With `hidden`, no dispatch mode sees them either."""
    with pyfunctorch.temporarily_clear_interpreter_stack(), without_derivatives():
        if hidden:
            with torch._C._DisableTorchDispatch(), without_torch_function():
                yield
        else:
            yield


def unfused_attention(*args: Any, **kwargs: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_attention_math(*args, **kwargs)[0]


def cdist_backward(*args: Any) -> Any:
    return torch.ops.aten._cdist_backward(*args)


def check_batch_norm_input(module: Any, x: Tensor) -> None:
    module._check_input_dim(x)


def any_autocast() -> bool:
    return bool(torch._C._is_any_autocast_enabled())


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


def without_subclass_overrides() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


def falls_back(run: Callable[[], object]) -> bool:
    """Whether vmap's fallback takes part in a run. Nothing is printed, and its warnings stay on or off as they were."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # torch cannot say whether the warnings are on, so one is provoked.
        torch.vmap(torch._test_functorch_fallback)(torch.ones(1, 1), torch.ones(1, 1))
        were_on = bool(caught)
        caught.clear()
        enable_fallback_warnings()
        try:
            run()
        finally:
            enable_fallback_warnings(were_on)
    return any("performance drop" in str(warning.message) for warning in caught)


def never_compile(code: CodeType, callees_too: bool) -> None:
    """Keep Dynamo from compiling calls of this code that it meets in eager execution."""
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip if callees_too else default))


def open_transforms_match(states: list[Any]) -> bool:
    """What Dynamo's guard on transforms checks: that those which are open were open when it compiled."""
    levels = _functorch.get_interpreter_stack() or ()
    return [pyfunctorch.coerce_cinterpreter(level).get_state() for level in levels] == states


@cache
def load_compiler(tag: Callable[[], str]) -> None:
    """Have Dynamo build its tables of torch's functions, and add the tag, unless empty, to the disk cache's keys."""
    for table in _COMPILER_TABLES:
        if build := find(table):
            build()
    details = require(_GRAPH_CACHE_KEY, feature="polyfill()")
    original = details.__init__

    @wraps(original)
    def with_tag(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if text := tag():
            self.opmatrix_tag = text  # the key is a hash of all attributes

    details.__init__ = with_tag
