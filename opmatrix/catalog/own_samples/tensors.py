"""Factories, random sampling, indexing, views, conversions and linear algebra, by the path below `torch`."""

import torch

from opmatrix.catalog.own_samples import Make, MakeCalls, SampleArguments, call, unary


def _window(make: Make) -> list[SampleArguments]:
    return [call(5, **make.options), call(4, periodic=False, **make.options)]


def _frequencies(make: Make) -> list[SampleArguments]:
    return [call(5, **make.options), call(4, d=0.5, **make.options)]


def _convert(make: Make) -> list[SampleArguments]:
    return [call([1.0, 2.0], **make.options), call(make(2, 3)), call(make(3), dtype=torch.float32)]


def _setitem(make: Make) -> list[SampleArguments]:
    return [
        call(make(4), 1, make()),
        call(make(4), slice(1, 3), make(2)),
        call(make(3, 4), (slice(None), 0), 0.5),
        call(make(3, 4), (Ellipsis, slice(0, 2)), make(2)),
        call(make(4, 2), make.distinct_indices(4, 3), make(3, 2)),
        call(make(3, 4), make.mask(3, 4), 0.0),
    ]


def _one_number(make: Make) -> list[SampleArguments]:
    return [call(make()), call(make(1))]


def _array(make: Make) -> list[SampleArguments]:
    return [call(make(2, 3))]


def _matrices(make: Make) -> list[SampleArguments]:
    return [call(make(2, 3), make(3, 4))]


def _sparse_times_dense(make: Make) -> list[SampleArguments]:
    return [call(make.sparse(2, 3), make(3, 4))]


def _blocks(make: Make) -> list[SampleArguments]:
    return [call(make(2, 4), (1, 2))]


def _lobpcg(make: Make) -> list[SampleArguments]:
    """Well separated eigenvalues and a given first guess, so that every run converges to the same vector."""
    noise = torch.rand(4, 4, device="cpu")
    matrix = torch.diag(torch.tensor([9.0, 3.0, 2.0, 1.0], device="cpu")) + (noise + noise.T) / 4
    return [call(make.variable(matrix), X=make.constant(4, 1), niter=20)]


SAMPLES: dict[str, MakeCalls] = {
    "rand": lambda make: [call(2, 3, **make.options), call((), **make.options)],
    "randperm": lambda make: [call(5, device=make.device)],
    "range": lambda make: [call(0, 3, **make.options), call(1, 2, 0.5, **make.options)],
    "tensor": lambda make: [
        call(0.5, **make.options),
        call([[1.0, 2.0], [3.0, 4.0]], **make.options),
        call([1, 2], device=make.device),
    ],
    "as_tensor": _convert,
    "asarray": _convert,
    "Tensor.new_tensor": lambda make: [call(make(3), [1.0, 2.0]), call(make(2, 3), 2, dtype=torch.int64)],
    "Tensor.new": lambda make: [call(make(3), [1.0, 2.0])],
    **{f"{name}_window": _window for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")},
    "fft.fftfreq": _frequencies,
    "fft.rfftfreq": _frequencies,
    "poisson": lambda make: [call(make.uniform(3, high=4)), call(make.uniform(2, 3, high=4))],
    "binomial": lambda make: [call(make.exactly([3, 5, 8], make.dtype), make.constant(3))],
    "Tensor.bernoulli_": lambda make: [call(make(2, 3), 0.3), call(make(2, 3), make.constant(3))],
    "Tensor.random_": lambda make: [call(make(3)), call(make(2, 3), 5), call(make(3), 2, 7)],
    # Indexing and writing
    "Tensor.__setitem__": _setitem,
    "Tensor.__reversed__": lambda make: [call(make(3)), call(make(2, 3))],
    "Tensor.index": lambda make: [call(make(3, 4), 1, 2), call(make(3, 4), 0, slice(0, 2))],
    "Tensor.copy_": lambda make: [call(make(3), make(3)), call(make(2, 3), make(3)), call(make(2), make())],
    "Tensor.module_load": lambda make: [call(make(2, 3), make(2, 3)), call(make(3), make(3), assign=True)],
    "Tensor.set_": lambda make: [call(make(2, 3), make(2, 3))],
    "Tensor.fill_diagonal_": lambda make: [call(make(3, 3), 0.5), call(make(5, 2), 0.0, wrap=True)],
    "Tensor.apply_": lambda make: [call(make(3), abs)],
    "Tensor.map_": lambda make: [call(make(3), make(3), max)],
    "Tensor.map2_": lambda make: [call(make(3), make(3), make(3), max)],
    # Views and their copies
    "detach": unary,
    "detach_copy": _array,
    "Tensor.data": _array,
    "select_copy": lambda make: [call(make(2, 3), 1, 2), call(make(3), 0, -1)],
    "slice_copy": lambda make: [call(make(2, 5), 1, 1, 5, 2), call(make(4), 0, None, -1)],
    "split_copy": lambda make: [call(make(5), 2), call(make(2, 4), 2, -1)],
    "unsafe_split_with_sizes": lambda make: [call(make(5), [2, 3]), call(make(2, 4), [1, 3], -1)],
    "view_as_complex_copy": lambda make: [call(make(3, 2))],
    "view_as_real_copy": lambda make: [call(torch.view_as_complex(make(3, 2)))],
    "Tensor.resize": lambda make: [call(make(2, 3), 3, 2)],
    "Tensor.resize_as": lambda make: [call(make(2, 3), make.constant(6))],
    # Other dtypes and layouts
    "Tensor.cpu": unary,
    "Tensor.type": lambda make: [call(make(3), torch.float64), call(make(2, 3), torch.float32)],
    "Tensor.type_as": lambda make: [call(make(3), make(2)), call(make(2, 3), make().float())],
    "Tensor.to_dense": _array,
    "dequantize": _array,
    "Tensor.to_mkldnn": _array,
    **{f"Tensor.to_sparse_{layout}": _array for layout in ("coo", "csr", "csc")},
    **{f"Tensor.to_sparse_{layout}": _blocks for layout in ("bsr", "bsc")},
    "Tensor.coalesce": lambda make: [call(make.sparse(2, 3))],
    # Values in Python
    **{f"Tensor.__{kind}__": _one_number for kind in ("bool", "nonzero", "int", "long", "float", "complex")},
    "is_nonzero": _one_number,
    "Tensor.__index__": lambda make: [call(make.indices(5))],
    "Tensor.__contains__": lambda make: [call(make(3), 0.5), call(make(3), make())],
    "Tensor.__array__": _array,
    "Tensor.numpy": _array,
    "Tensor.tolist": _array,
    # Linear algebra
    "chain_matmul": lambda make: [call(make(2, 3), make(3, 2)), call(make(2, 3), make(3, 4), make(4, 2))],
    "_grouped_mm": lambda make: [call(make(2, 4, 8), make(2, 8, 8))],
    "spmm": _matrices,
    "dsmm": _matrices,
    "hsmm": _sparse_times_dense,
    "hspmm": _sparse_times_dense,
    "smm": _sparse_times_dense,
    "sspaddmm": lambda make: [call(make.sparse(2, 4), make.sparse(2, 3), make(3, 4))],
    "slogdet": lambda make: [call(make(3, 3)), call(make(2, 3, 3))],
    "lobpcg": _lobpcg,
    "vander": lambda make: [call(make(3)), call(make(3), N=4, increasing=True)],
    "frobenius_norm": lambda make: [call(make(2, 3), [0, 1]), call(make(2, 3), [1], keepdim=True)],
    "nuclear_norm": lambda make: [call(make(2, 3)), call(make(2, 2, 3), [1, 2], keepdim=True)],
    "norm_except_dim": lambda make: [call(make(3, 4)), call(make(2, 3, 2), 2, 1)],
}
