"""What `check` needs to look inside a run."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from opmatrix.internals.lookup import require
from opmatrix.internals.tensors import unwrapped
from opmatrix.model.transforms import Step

FAST_PATH_KERNELS = (
    "aten::_transformer_encoder_layer_fwd",
    "aten::_native_multi_head_attention",
    "aten::_nested_tensor_from_mask",
    "aten::_nested_tensor_from_mask_left_aligned",
)
BATCH_REDUCTIONS = frozenset({"_is_all_true", "_is_any_true"})
"""Under vmap these reduce over the batch too, so that argument validation may branch on them."""
_TORCH_FUNC = os.path.join(os.path.dirname(torch.__file__), "_functorch", "")
_DERIVATIVE_STEPS = {"Grad": Step.VJP, "Jvp": Step.JVP}


def storage_key(tensor: torch.Tensor) -> object:
    """Equal for a tensor and its views. While it is held no other storage gets it, yet the memory can be freed."""
    tensor = unwrapped(tensor)
    try:
        return StorageWeakRef(tensor.untyped_storage())
    except (RuntimeError, NotImplementedError):  # sparse and other tensors without one storage
        return _Identity(tensor)


class _Identity:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __hash__(self) -> int:
        return id(self.tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.tensor is self.tensor


def is_transform_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a `torch.func` transform, running or finished, made this tensor."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def depends_on_a_transform(tensor: torch.Tensor) -> bool:
    """Whether a running transform batches or differentiates this tensor. If not, it is a constant to all of them."""
    functorch, wrapper = torch._C._functorch, tensor
    while is_transform_wrapper(wrapper):
        if functorch.is_batchedtensor(wrapper) or (wrapper.requires_grad and functorch.maybe_get_level(wrapper) > 0):
            return True
        wrapper = functorch.get_unwrapped(wrapper)
    return wrapper is not tensor and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def plain_sample(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside a transform's; of a batch, the first sample. Call it in `functorch_disabled`."""
    functorch = torch._C._functorch
    if not is_transform_wrapper(tensor):
        return tensor
    inner = plain_sample(functorch.get_unwrapped(tensor))
    return inner.select(functorch.maybe_get_bdim(tensor), 0) if functorch.is_batchedtensor(tensor) else inner


def functorch_disabled() -> contextlib.AbstractContextManager[Any]:
    guard: contextlib.AbstractContextManager[Any] = torch._C._DisableFuncTorch()
    return guard


def active_derivatives(tensors: list[torch.Tensor]) -> tuple[Step, ...]:
    """The running `torch.func` derivatives that any of these tensors belongs to, outermost first."""
    functorch = torch._C._functorch
    levels = set()
    for tensor in tensors:
        while is_transform_wrapper(tensor):
            levels.add(functorch.maybe_get_level(tensor))
            tensor = functorch.get_unwrapped(tensor)
    running = (functorch.get_interpreter_stack() or ()) if levels else ()
    kinds = [interpreter.key().name for interpreter in running if interpreter.level() in levels]
    return tuple(_DERIVATIVE_STEPS[kind] for kind in kinds if kind in _DERIVATIVE_STEPS)


def is_transform_plumbing(file: str) -> bool:
    """Whether the file is part of the transforms, or of `Function.apply`."""
    return file.startswith(_TORCH_FUNC) or file == torch.autograd.function.__file__


def set_backend_flag(backend: Any, name: str, value: Any) -> None:
    """Works also after importing torch's test utilities, which freezes these flags."""
    with require("torch.backends.__allow_nonbracketed_mutation", feature="setting a backend's flag")():
        setattr(backend, name, value)


@contextlib.contextmanager
def without_compiling() -> Iterator[None]:
    """Compiled code runs eagerly, or the compiler would trace our modes and hooks along with the model."""
    if "torch._dynamo" not in sys.modules or not hasattr(torch.compiler, "set_stance"):
        yield
        return
    with torch.compiler.set_stance("force_eager"):
        yield


@contextlib.contextmanager
def counting_graph_breaks() -> Iterator[list[str]]:
    """Afterwards the list holds the first line of each reason for which torch.compile left its graph."""
    counters = require("torch._dynamo.utils.counters", feature="compile as a transform")
    before, found = counters["graph_break"] + counters["unimplemented"], list[str]()
    yield found
    found += [reason.partition("\n")[0] for reason in counters["graph_break"] + counters["unimplemented"] - before]


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


def is_backward_frame(function_name: str) -> bool:
    return function_name == "_engine_run_backward"
