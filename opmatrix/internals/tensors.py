"""What tensors and autograd keep to themselves."""

import torch


def write_count(tensor: torch.Tensor) -> int:
    """Autograd's count of in-place changes, or 0 where a torch does not show it."""
    return int(getattr(tensor, "_version", 0))


def set_deterministic(mode: bool, *, warn_only: bool) -> None:
    """The public switch imports the compiler, which takes seconds."""
    torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside the wrappers of function transforms."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor
