"""The ATen kernels that a plain call runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from opmatrix.internals.lookup import require

_BOOKKEEPING = ("aten::empty", "aten::detach", "aten::lift_fresh", "aten::alias", "aten::clone", "aten::_unsafe_view")


class KernelCall(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    """With copies of the tensors, as they were before the call."""
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """Such as `aten::add.Tensor`."""
        return str(self.kernel.name())

    @property
    def tags(self) -> set[str]:
        """Its tags, and `mutates` if it does."""
        return {tag.name for tag in self.kernel.tags} | ({"mutates"} if self.kernel._schema.is_mutable else set())

    @property
    def is_pointwise(self) -> bool:
        return "pointwise" in self.tags

    @property
    def is_bookkeeping(self) -> bool:
        """Whether it only allocates, copies or views."""
        return self.name.startswith(_BOOKKEEPING) or bool(getattr(self.kernel, "is_view", False))


def record_kernels(call: Callable[[], Any]) -> list[KernelCall]:
    base = require("torch.utils._python_dispatch.TorchDispatchMode", feature="naming kernels")
    seen: list[KernelCall] = []

    class Listener(base):  # type: ignore[misc, valid-type]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or the first kernel imports torch._dynamo, which takes seconds

        def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            mutates = kernel._schema.is_mutable
            kept = tuple(arg.clone() if mutates and isinstance(arg, torch.Tensor) else arg for arg in args)
            seen.append(KernelCall(kernel, kept, kwargs or {}))
            return kernel(*args, **(kwargs or {}))

    with Listener():
        call()
    return seen
