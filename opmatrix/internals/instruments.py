"""What `check` needs to look inside a run."""

from collections.abc import Callable
from typing import Any

import torch

from opmatrix.internals.lookup import find, require

FAST_PATH_KERNELS = (
    "aten::_transformer_encoder_layer_fwd",
    "aten::_native_multi_head_attention",
    "aten::_nested_tensor_from_mask",
    "aten::_nested_tensor_from_mask_left_aligned",
)
BATCH_NORM_CLASS = "torch.nn.modules.batchnorm._BatchNorm"


def storage_key(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views, as long as one of them lives."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError):  # sparse and other tensors without one storage
        return id(tensor)


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, require(BATCH_NORM_CLASS, feature="trying fixes for batch norm"))


def is_backward_frame(function_name: str) -> bool:
    return function_name == "_engine_run_backward"


def kernels_of(call: Callable[[], Any]) -> list[tuple[str, set[str]]]:
    """The kernels that a plain call runs, such as `aten::add.Tensor`, each with its tags and `mutates` if it does."""
    base = find("torch.utils._python_dispatch.TorchDispatchMode")
    seen: list[tuple[str, set[str]]] = []
    if base is None:
        return seen

    class Listener(base):  # type: ignore[misc, valid-type]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or the first kernel imports torch._dynamo, which takes seconds

        def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            tags = {tag.name for tag in kernel.tags} | ({"mutates"} if kernel._schema.is_mutable else set())
            seen.append((kernel.name(), tags))
            return kernel(*args, **(kwargs or {}))

    with Listener():
        call()
    return seen
