"""Factories, constructors and random sampling, by the path below `torch`."""

import torch

from opmatrix.catalog.own_samples.inputs import Make, MakeCalls, SampleArguments, call


def _window(make: Make) -> list[SampleArguments]:
    return [call(5, **make.options), call(4, periodic=False, **make.options)]


def _frequencies(make: Make) -> list[SampleArguments]:
    return [call(5, **make.options), call(4, d=0.5, **make.options)]


def _convert(make: Make) -> list[SampleArguments]:
    return [call([1.0, 2.0], **make.options), call(make(2, 3)), call(make(3), dtype=torch.float32)]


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
}
