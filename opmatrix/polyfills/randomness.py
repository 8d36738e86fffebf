"""Random operators that fill a tensor in place, which vmap refuses when only the noise has a batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.internals import dispatch


def dropout(x: Tensor, p: float) -> Tensor:
    if 0 < p < 1 and dispatch.draws_differ():
        return x * (torch.rand(x.shape, device=x.device) >= p) / (1 - p)
    return F.dropout(x, p) if p else x
