import pytest
import torch

from opmatrix import polyfill


@pytest.fixture
def block():
    torch.manual_seed(0)
    with polyfill() as block:
        yield block
