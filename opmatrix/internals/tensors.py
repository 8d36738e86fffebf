"""What a tensor keeps to itself."""

import torch


def write_count(tensor: torch.Tensor) -> int:
    """Autograd's count of in-place changes, or 0 where a torch does not show it."""
    return int(getattr(tensor, "_version", 0))
