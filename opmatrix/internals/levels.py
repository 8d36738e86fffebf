"""The levels of open transforms and the wrappers that they put round tensors, as the rules for code patterns use them.

Levels count from 1, outermost first. A tensor has at most one wrapper for each level, the innermost level's on top.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
import torch.utils._pytree as pytree
import torch.utils.checkpoint
from torch import Tensor
from torch._C import _functorch
from torch._functorch import apis, eager_transforms, pyfunctorch, vmap
from torch._functorch.utils import enable_single_level_autograd_function
from torch.utils._python_dispatch import TorchDispatchMode

from opmatrix.internals.dispatch import depth, layers_of, outside_transforms, requires_grad, unwrap
from opmatrix.internals.tensors import unwrapped, without_torch_function

__all__ = ["TorchDispatchMode", "pytree"]

# The public transforms look these up at each call, so a patch reaches `from torch.func import vmap` too.
GRAD = "torch._functorch.eager_transforms.grad_and_value_impl"
JVP = "torch._functorch.eager_transforms._jvp_with_argnums"
SWAP_PARAMETERS = "torch.nn.utils.stateless._reparametrize_module"
CUSTOM_OPERATOR_CALL = "torch._library.custom_ops.CustomOpDef.__call__"
SCRIPT_CALLS = ("torch._C.ScriptFunction.__call__", "torch._C.ScriptMethod.__call__")
SET_UP_HOOKS = "torch.utils.hooks.BackwardHook._apply_on_tensors"
COMPILED_DATA = "torch._C._autograd._get_data_attr"
TRACE_FOR_LINEARIZE = "torch._functorch.eager_transforms.lazy_dynamo_disallow"
"""`linearize` passes `make_fx` through it, and calls what it returns."""
REDISPATCH = "torch._ops.OpOverload.redispatch"
CHECKPOINT = "torch.utils.checkpoint.checkpoint.__wrapped__.__dynamo_disable"
UNIQUE = ("_unique2", "unique_dim", "unique_consecutive")
READS = ("item", "_local_scalar_dense")
GAMMA_DRAWS = ("_standard_gamma", "_sample_dirichlet")
TRANSFORM_FILES = (vmap.__file__, eager_transforms.__file__)

_DERIVATIVES = {(apis.__file__, "wrapper"), *((eager_transforms.__file__, name) for name in ("wrapper_fn", "push_jvp"))}
_TYPE = _functorch.TransformType

level_of: Callable[[Tensor], int] = _functorch.maybe_get_level
"""The level of the top wrapper, or a negative number if there is none."""
is_wrapped: Callable[[Tensor], bool] = _functorch.is_functorch_wrapped_tensor
is_batched: Callable[[Tensor], bool] = _functorch.is_batchedtensor
"""Whether the top wrapper is vmap's."""


def _levels(*kinds: Any) -> list[int]:
    return [level.level() for level in _functorch.get_interpreter_stack() or () if level.key() in kinds]


def grad_levels() -> list[int]:
    return _levels(_TYPE.Grad)


def jvp_levels() -> list[int]:
    return _levels(_TYPE.Jvp)


def derivative_levels() -> list[int]:
    return _levels(_TYPE.Grad, _TYPE.Jvp)


@contextmanager
def below(level: int) -> Iterator[None]:
    """Close that level and those inside it, for the length of the block."""
    closed = [_functorch.pop_dynamic_layer_stack() for _ in range(depth() - level + 1)]
    try:
        yield
    finally:
        for layer in reversed(closed):
            _functorch.push_dynamic_layer_stack(layer)


@contextmanager
def plainly() -> Iterator[None]:
    """No transform, no autograd and no function mode sees the calls in the block."""
    with without_torch_function(), outside_transforms():
        yield


def by_sample(tensor: Tensor, levels: list[int]) -> Tensor:
    """Under `plainly`: the plain tensor with a leading dimension for each level, of size 1 where it is not batched."""
    plain, dims = unwrap(tensor)
    plain = plain.detach()
    for position, level in enumerate(levels):
        plain = plain.movedim(position + dims[level], position) if level in dims else plain.unsqueeze(position)
    return plain


def with_batches(plain: Tensor, levels: list[int]) -> Tensor:
    """The inverse of `by_sample`."""
    for level in levels:
        plain = _functorch._add_batch_dim(plain, 0, level)
    return plain


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """One object for all views of the same memory. A sparse tensor has none."""
    plain = unwrapped(tensor)
    return torch._C.TensorBase.untyped_storage(plain) if torch._C._has_storage(plain) else None


def version_of(tensor: Tensor) -> int:
    """Autograd's count of writes to the plain tensor. It keeps none in inference mode."""
    try:
        return unwrapped(tensor)._version
    except RuntimeError:
        return 0


def base_of(tensor: Tensor) -> Tensor:
    plain = unwrapped(tensor)
    return plain if plain._base is None else plain._base


def forward_ad(enabled: bool) -> AbstractContextManager[Any]:
    return torch.autograd.forward_ad._set_fwd_grad_enabled(enabled)


def has_tangent(tensor: Tensor) -> bool:
    """At any level of forward mode."""
    if torch.autograd.forward_ad._current_level < 0:
        return False
    forward = jvp_levels()
    for layer in layers_of(tensor):
        if level_of(layer) in forward or not is_wrapped(layer):
            with below(max(level_of(layer), 0) + 1), without_torch_function():
                if torch.autograd.forward_ad.unpack_dual(layer).tangent is not None:
                    return True
    return False


def drops_tangent(tensor: Tensor) -> bool:
    """In an operator's autograd kernel that is passing the call on: whether the tensor has a tangent at this level."""
    autograd = torch._C.DispatchKey.AutogradFunctionality
    if not (torch._C._dispatch_tls_is_dispatch_key_excluded(autograd) and torch._C._is_fwd_grad_enabled()):
        return False
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False):
        return level_of(tensor) in jvp_levels() and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def is_differentiated(tensor: Tensor) -> bool:
    """Whether any level, or ordinary autograd, tracks it. `requires_grad` answers only for the top wrapper."""
    with without_torch_function():
        return requires_grad(tensor) or has_tangent(tensor)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def graph_clock() -> int:
    """A number that grows with each node that this thread adds to a graph."""
    return int(torch._C._autograd._get_sequence_nr())


def was_computed_since(tensor: Tensor, clock: int) -> bool:
    return any(layer.grad_fn is not None and layer.grad_fn._sequence_nr() >= clock for layer in layers_of(tensor))


def top_function_mode() -> Any:
    return torch.overrides._get_current_function_mode()


def dispatch_modes() -> list[TorchDispatchMode]:
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()


def flat_out_dims(out_dims: Any, spec: Any) -> list[Any]:
    """vmap's `out_dims`, one for each leaf of the output."""
    if spec.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1:
        return list(out_dims)
    dims = pytree._broadcast_to_and_flatten(out_dims, spec)
    if dims is None:
        raise ValueError(f"vmap: out_dims={out_dims} is not compatible with the structure of the outputs, {spec}.")
    return dims


def is_column_of_jacfwd(function: Any) -> bool:
    """Whether this is the function that `jacfwd` maps over a basis of tangents."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and code.co_name == "push_jvp" and code.co_filename == eager_transforms.__file__


def is_derivative(function: Any) -> bool:
    """Whether all of it runs under a level that differentiates, which refuses writes to tensors from outside."""
    code = getattr(function, "__code__", None)
    return code is not None and (code.co_filename, code.co_name) in _DERIVATIVES


def random_draws_refused() -> AbstractContextManager[Any]:
    """Random operators raise in the block, as they do in the vmap that ordinary autograd has."""
    guard: AbstractContextManager[Any] = torch._C._IncludeDispatchKeyGuard(torch._C._dispatch_key_parse("VmapMode"))
    return guard


def has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextmanager
def without_saved_tensors_hooks() -> Iterator[None]:
    with ExitStack() as restore:
        while (hooks := torch._C._autograd._top_saved_tensors_default_hooks(True)) is not None:
            torch._C._autograd._pop_saved_tensors_default_hooks()
            restore.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def requires_grad_allowed() -> AbstractContextManager[None]:
    return eager_transforms.enable_inplace_requires_grad(True)


is_requires_grad_allowed: Callable[[], bool] = _functorch.get_inplace_requires_grad_allowed
"""True while a transform marks its own inputs."""


def is_called_by_transform() -> bool:
    """Whether the code that called the running rule is a transform's own."""
    names = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return (
        next(name for name in names if not name.startswith(("opmatrix.", "torch.autograd", "torch.overrides")))
        == eager_transforms.__name__
    )


def function_inside(function: Any) -> Any:
    """The function that a transform or a decorator was given, or None."""
    if inspect.isfunction(function) and function.__code__.co_name == "push_jvp":
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        return cells["func"].cell_contents if "func" in cells else None
    return vars(function).get("__wrapped__") if inspect.isfunction(function) else None


def idle_vmap() -> AbstractContextManager[Any]:
    return vmap.vmap_increment_nesting(1, "same")


def call_with_autograd(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call under a level of reverse mode that differentiates nothing itself, so that the function can use autograd."""
    with eager_transforms.grad_increment_nesting() as level:
        args, kwargs = eager_transforms._wrap_all_tensors((args, kwargs), level)
        result = function(*args, **kwargs)
        return pytree.tree_map_only(Tensor, lambda tensor: _functorch._unwrap_for_grad(tensor, level), result)


class BackwardHookFunction(torch.autograd.function._SingleLevelFunction):
    """The identity, as a node of the innermost level's graph. Modules find the node for their hooks by this name."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        level = depth()
        with torch.enable_grad(), pyfunctorch.retrieve_current_functorch_interpreter().lower():
            views = [_functorch._unwrap_for_grad(tensor, level).view_as(tensor) for tensor in tensors]
        outputs = tuple(_functorch._wrap_for_grad(view, level) for view in views)
        ctx.mark_non_differentiable(*(out for out, x in zip(outputs, tensors, strict=True) if not x.requires_grad))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def is_hook_function(function: type) -> bool:
    return function is torch.nn.modules._functions.BackwardHookFunction


def is_part_of_an_operator(function: type) -> bool:
    """Whether the dispatcher calls this Function for a custom operator. No transform can be entered from there."""
    return function.__name__.startswith("GeneratedBackwardFor_")


def hook_node(*tensors: Tensor) -> Any:
    with enable_single_level_autograd_function():
        return BackwardHookFunction.apply(*tensors)  # type: ignore[attr-defined]


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    buffers: dict[str, Any] = vars(module).get("_buffers", {})
    return buffers


def buffers_of_script(script: Any) -> list[Tensor]:
    """The buffers of the module that a TorchScript method belongs to, and of its submodules. A function has none."""
    owners = [script.owner] if isinstance(script, torch._C.ScriptMethod) else []
    modules = [owner for owner in owners if isinstance(owner, torch._C.ScriptModule)]
    for parent in modules:
        modules += [child for _, child in torch._C.ModuleDict(parent).items()]
    return [buffer for module in modules for _, buffer in torch._C.BufferDict(module).items()]  # type: ignore[attr-defined]


def has_repeated_module(module: torch.nn.Module) -> bool:
    """Whether a submodule with tensors of its own is registered under two names."""
    modules = [module]
    for parent in modules:
        modules += [child for child in parent._modules.values() if child is not None]
    owners = [id(each) for each in modules if each._parameters or each._buffers]
    return len(set(owners)) < len(owners)


def custom_operator(operator: Any) -> tuple[Any, Any, Any] | None:
    """For an operator made by `torch.library.custom_op`, however it is spelled: overload, setup_context, backward."""
    operators = torch._library.custom_ops
    if isinstance(operator, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        name = getattr(operator, "_qualified_op_name", None) or operator._name
        operator = operators.OPDEFS.get(name)
    if not isinstance(operator, operators.CustomOpDef):
        return None
    return operator._opoverload, operator._setup_context_fn, operator._backward_fn


def declared_writes(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator's schema says it writes to, however it is spelled. Other functions have none."""
    if isinstance(operator, torch._library.custom_ops.CustomOpDef):
        operator = operator._opoverload
    elif isinstance(operator, torch._ops.OpOverloadPacket):
        operator = getattr(operator, "default", None)
    if not (isinstance(operator, torch._ops.OpOverload) and operator._schema.is_mutable):
        return []
    arguments = operator._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return [given.get(argument.name) for argument in arguments if argument.is_write]


def schema_of(overload: Any) -> Any:
    return overload._schema


def with_defaults(overload: Any, args: Any, kwargs: Any) -> Any:
    return torch._library.utils.fill_defaults(overload._schema, args, kwargs)


def make_checkpoint_patchable() -> None:
    """Programs import `checkpoint` by name, and it looks up one thing at each call: its body, hidden from Dynamo.

    torch puts that in place on first use. This does so now, but leaves the slow import of Dynamo until then.
    """
    body = torch.utils.checkpoint.checkpoint.__wrapped__  # type: ignore[attr-defined]
    hidden = cache(lambda: torch.compiler.disable(lambda *args, **kwargs: body(*args, **kwargs)))
    vars(body).setdefault("__dynamo_disable", lambda *args, **kwargs: hidden()(*args, **kwargs))
