"""Samples that opmatrix adds to PyTorch's: for operators without an OpInfo, and calls that models make.

The other files here are tables of sample calls. This one has what they are written with, and makes an OpInfo of a row.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from msgspec import Struct

from opmatrix.internals import opinfos

FLOATING_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class SampleArguments(Struct, frozen=True):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def call(*args: Any, **kwargs: Any) -> SampleArguments:
    return SampleArguments(args, kwargs)


class Make(Struct, frozen=True):
    """Makes a sample's tensors: `make(2, 3)` is normal noise that can be differentiated.

    Values are drawn on the CPU and then moved, so a backend needs no random kernels to be probed.
    """

    device: str
    dtype: torch.dtype
    requires_grad: bool

    def __call__(self, *shape: int) -> torch.Tensor:
        return self.variable(torch.randn(shape, device="cpu"))

    def variable(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.device, self.dtype).requires_grad_(self.requires_grad)

    def uniform(self, *shape: int, low: float = 0.1, high: float = 0.9) -> torch.Tensor:
        return self.variable(low + (high - low) * torch.rand(shape, device="cpu"))

    def constant(self, *shape: int) -> torch.Tensor:
        """Values between 0.1 and 0.9 without a gradient, such as running statistics and class weights."""
        return self.uniform(*shape).detach()

    def signs(self, *shape: int) -> torch.Tensor:
        return self.variable(torch.randn(shape, device="cpu").sign()).detach()

    def channels_last(self, *shape: int) -> torch.Tensor:
        batch, channels, *sizes = shape
        return self(batch, *sizes, channels).movedim(-1, 1)

    def sparse(self, *shape: int) -> torch.Tensor:
        return self(*shape).to_sparse()

    def exactly(self, values: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device="cpu").to(self.device)

    def indices(self, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(high, shape, device="cpu").to(self.device)

    def distinct_indices(self, high: int, count: int) -> torch.Tensor:
        return torch.randperm(high, device="cpu")[:count].to(self.device)

    def mask(self, *shape: int) -> torch.Tensor:
        return (torch.rand(shape, device="cpu") > 0.5).to(self.device)

    def padding(self, batch: int, length: int) -> torch.Tensor:
        """True past the end of each sequence. Each has at least one token, and at least one place of padding."""
        lengths = torch.randint(1, length, (batch, 1), device="cpu")
        return (torch.arange(length, device="cpu") >= lengths).to(self.device)

    def causal(self, length: int) -> torch.Tensor:
        """True where a token would look ahead."""
        return torch.ones(length, length, dtype=torch.bool, device="cpu").triu(1).to(self.device)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of a factory."""
        return {"device": self.device, "dtype": self.dtype}


MakeCalls = Callable[[Make], list[SampleArguments]]


def unary(make: Make) -> list[SampleArguments]:
    return [call(make()), call(make(3)), call(make(2, 3))]


def opinfo_for(row: str, function: Any, calls: MakeCalls, **fields: Any) -> Any:
    return opinfos.opinfo_class()(
        row,
        op=function,
        method_variant=None,
        inplace_variant=None,
        dtypes=opinfos.dtype_set(*FLOATING_DTYPES),
        sample_inputs_func=partial(_sample_inputs, calls),
        **fields,
    )


def _sample_inputs(
    calls: MakeCalls, opinfo: Any, device: str, dtype: torch.dtype, requires_grad: bool, **unused: Any
) -> Iterator[Any]:
    for sample in calls(Make(device, dtype, requires_grad)):
        yield opinfos.sample_class()(sample.args[0], args=sample.args[1:], kwargs=sample.kwargs)
