"""A library of operators with planted faults, for `--opinfos tests.probe.planted:opinfos`."""

import os
import time

import torch
from torch.testing._internal.common_dtype import floating_types
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from opmatrix.internals.opinfos import dtype_set
from tests.engine.faults import CASES


def cube(batching=None, backward=3.0, forward=3.0):
    """x**3 as an autograd.Function, with the given batching rule and the given factors in its derivatives."""

    class Cube(torch.autograd.Function):
        generate_vmap_rule = batching is None

        @staticmethod
        def forward(x):
            return x**3

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, gradient):
            return backward * ctx.saved_tensors[0] ** 2 * gradient

        @staticmethod
        def jvp(ctx, tangent):
            return forward * ctx.saved_tensors[0] ** 2 * tangent

        if batching:

            @staticmethod
            def vmap(info, in_dims, x):
                return batching(x, in_dims[0])

    return lambda x: Cube.apply(x)


def hang(x, dim):
    time.sleep(600)


library = torch.library.Library("planted", "DEF")
library.define("no_rule(Tensor x) -> Tensor")
library.impl("no_rule", lambda x: x * 2, "CPU")


class OnlyBackward(torch.autograd.Function):
    """Right for vectors alone, and without a forward mode to say so."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 + gradient.dim())


library.define("fill_empty_bins(Tensor x) -> Tensor")
library.impl("fill_empty_bins", lambda x: x + 1, "CPU")
torch.library.register_vmap(
    "planted::fill_empty_bins", lambda info, dims, x: (x.flip(dims[0]) + 1, dims[0]), lib=library
)
swapped_cube = cube(batching=lambda x, dim: (x.flip(dim) ** 3, dim))


def always_fails(x):
    raise ValueError("not today")


def samples(opinfo, device, dtype, requires_grad, **kwargs):
    for shape in [(3,), (2, 4)]:
        yield SampleInput(torch.randn(shape, device=device, dtype=dtype, requires_grad=requires_grad))


OPERATORS = {
    "sound": cube(),
    "swaps_members": swapped_cube,
    "swaps_beside_scratch": lambda x: (swapped_cube(x), torch.empty_like(x)),
    "named_like_an_allocator": lambda x: torch.ops.planted.fill_empty_bins(x),
    "lone_wrong_backward": lambda x: OnlyBackward.apply(x),
    "assumes_first_dim": cube(batching=lambda x, dim: (x**3, 0)),
    "wrong_backward": cube(backward=3.1),
    "wrong_forward": cube(forward=2.0),
    "wrong_in_both_modes": cube(backward=1.0, forward=1.0),
    "falls_back": lambda x: torch.ops.planted.no_rule(x),
    "crashes": cube(batching=lambda x, dim: os.abort()),
    "hangs": cube(batching=hang),
    "branches": lambda x: x.sin() if x.sum() > 0 else x.cos(),
    "always_fails": always_fails,
    "uninitialised": lambda x: torch.empty_like(x),
    "noisy": lambda x: x + torch.randn_like(x),
}


OPERATORS["runs_out_of_memory"] = cube(batching=lambda x, dim: (x + torch.empty(2**60, dtype=torch.uint8).sum(), dim))


def rows(opinfo, device, dtype, requires_grad, **kwargs):
    yield SampleInput(torch.randn(3, 4, device=device, dtype=dtype, requires_grad=requires_grad))


def fixed_samples(opinfo, device, dtype, requires_grad, **kwargs):
    yield SampleInput(torch.zeros(3) if "zeros" in opinfo.name else torch.arange(3))


opinfos = [
    OpInfo(f"planted.{name}", op=function, dtypes=floating_types(), sample_inputs_func=samples, supports_autograd=False)
    for name, function in OPERATORS.items()
]
opinfos += [
    OpInfo(
        f"table.{name}",
        op=case.function,
        dtypes=dtype_set(case.dtype),
        sample_inputs_func=rows,
        supports_autograd=False,
    )
    for name, case in CASES.items()
]
opinfos += [
    OpInfo(f"planted.swaps_fixed_{kind}", op=swapped_cube, dtypes=floating_types(), sample_inputs_func=fixed_samples)
    for kind in ("zeros", "integers")
]
