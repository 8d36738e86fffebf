"""Checks that PyTorch's own tests make and the probe does not. They decide no cell, and only `audit` reads them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.func import jvp, vmap

from opmatrix.engine.call import Call
from opmatrix.engine.compare import compare, identical
from opmatrix.engine.observe import Observation, observe
from opmatrix.internals.tensors import is_inexact, tensors_in
from opmatrix.model.causes import Cause
from opmatrix.model.declared import DEMANDS
from opmatrix.model.messages import classify
from opmatrix.model.records import OP_DB
from opmatrix.probe.samples import choose, reseed
from opmatrix.probe.subjects import Subjects

_SAMPLES = 6
_REFERENCE_INPUTS = 8
_LARGE = 2000


def unmet_demands(subjects: Subjects, row: str, columns: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """`Measurement.suite` for each column."""
    found: dict[str, tuple[str, ...]] = dict.fromkeys(columns, ())
    for origin, opinfo, dtype in subjects.variants(row):
        if origin == OP_DB and opinfo.name == row:
            with contextlib.suppress(Exception):  # samples that cannot be drawn, which the probe itself reports
                for column, code in _unmet(opinfo, subjects.device, dtype, set(found)).items():
                    found[column] += (f"{code} {opinfo.variant_test_name}".strip(),)
    return found


def _unmet(opinfo: Any, device: str, dtype: torch.dtype, columns: set[str]) -> dict[str, str]:
    """For each of these columns, the first key of DEMANDS that the OpInfo does not meet."""
    reseed(device, opinfo.name, opinfo.variant_test_name, "suite")
    samples = _few(opinfo.sample_inputs_func(opinfo, device, dtype, False), _SAMPLES)
    unmet = [code for sample in samples for code in _plain_calls(opinfo, sample)]
    if opinfo.supports_forward_ad and columns.intersection(DEMANDS["all_tangents"].columns):
        unmet += ["all_tangents" for sample in samples if _refuses_a_tangent(opinfo, sample)]
    if columns.intersection(DEMANDS["reference_inputs"].columns):
        unmet += _error_inputs(opinfo, device)
        if opinfo.reference_inputs_func:
            samples = _few(opinfo.reference_inputs_func(opinfo, device, dtype, False), _REFERENCE_INPUTS)
        unmet += [code for sample in samples for code in _under_vmap(opinfo, sample)]
    return {
        column: code
        for code in reversed(DEMANDS)
        if code in unmet
        for column in columns.intersection(DEMANDS[code].columns)
    }


def _few(samples: Iterable[Any], limit: int) -> list[Any]:
    small = [sample for sample in samples if sum(tensor.numel() for tensor in _tensors(sample)) < _LARGE]
    described = [(((sample.input, *sample.args), sample.kwargs), _tensors(sample)) for sample in small]
    return [small[index] for index in choose(described, limit)]


def _tensors(sample: Any) -> list[torch.Tensor]:
    """The tensors in the positional arguments, which are the only ones that the tests transform."""
    return tensors_in([sample.input, sample.args])


def _call(function: Callable[..., Any], sample: Any, *tensors: torch.Tensor) -> Any:
    return Call(partial(function, **sample.kwargs), (sample.input, *sample.args), tied=False)(tensors)


def _plain_calls(opinfo: Any, sample: Any) -> Iterator[str]:
    """The demands that the operator misses on unbatched inputs."""
    tensors = _tensors(sample)
    copies = [tensor.clone() for tensor in tensors]
    outputs: list[Any] = []

    def unbatched(unused: torch.Tensor) -> torch.Tensor:
        outputs.append(_call(opinfo.op, sample, *copies))
        return unused

    # Inside a vmap that batches none of its inputs, a random operator raises and any other runs as usual.
    plain = observe(lambda: vmap(unbatched)(torch.zeros(1)))
    if plain.error is not None:
        if classify(plain.error).cause is Cause.RANDOMNESS:
            yield "no_randomness"
        return
    if not all(map(identical, copies, tensors)):
        yield "no_writes"
    strided = observe(lambda: _call(opinfo.op, sample, *(_last_in_a_batch(tensor)[..., 0] for tensor in tensors)))
    if strided.error is not None or compare(tensors_in(strided.value), tensors_in(outputs)).different:
        yield "any_strides"


def _refuses_a_tangent(opinfo: Any, sample: Any) -> bool:
    """Whether `jvp` raises when every floating-point input has a tangent, as in the test."""
    tensors = _tensors(sample)
    primals = tuple(tensor.clone() for tensor in tensors if is_inexact(tensor))

    def function(*duals: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(duals)
        inputs = (next(remaining) if is_inexact(tensor) else tensor for tensor in tensors)
        return [*filter(is_inexact, tensors_in(_call(opinfo.op, sample, *inputs))), duals[0]]

    return len(primals) > 1 and observe(lambda: jvp(function, primals, primals)).error is not None


def _last_in_a_batch(tensor: torch.Tensor) -> torch.Tensor:
    return torch.stack([tensor, tensor], dim=-1)


def _batchings(count: int) -> list[tuple[int | None, ...]]:
    """All tensors batched, the first alone, and all but the first."""
    ways = [(-1,) * count, (-1,) + (None,) * (count - 1), (None,) + (-1,) * (count - 1)]
    return ways if count > 1 else ways[:count]


def _batched(function: Callable[..., Any], sample: Any, dims: Sequence[int | None]) -> Observation:
    def run() -> Any:
        pairs = zip(_tensors(sample), dims, strict=True)
        inputs = [tensor.clone() if dim is None else _last_in_a_batch(tensor) for tensor, dim in pairs]
        return vmap(partial(_call, function, sample), tuple(dims))(*inputs)

    return observe(run)


def _error_inputs(opinfo: Any, device: str) -> Iterator[str]:
    """The test demands that an invalid call raises under `vmap` too."""
    for error_input in opinfo.error_inputs(device) if opinfo.error_inputs_func else ():
        sample = error_input.sample_input
        if any(_batched(opinfo.op, sample, dims).error is None for dims in _batchings(len(_tensors(sample)))):
            yield "error_inputs"


def _under_vmap(opinfo: Any, sample: Any) -> Iterator[str]:
    for dims in _batchings(len(_tensors(sample))):
        run = _batched(opinfo.op, sample, dims)
        if run.error is not None:
            yield "reference_inputs"
            return
        if run.fallbacks:
            yield "batched_reference_inputs"
        fits_in_place = isinstance(sample.input, torch.Tensor) and not sample.broadcasts_input
        if opinfo.inplace_variant and fits_in_place and getattr(run.value, "dtype", None) == sample.input.dtype:
            raises = _batched(opinfo.inplace_variant, sample, dims).error is not None
            if raises != (dims[0] is None):  # it must refuse to write a batch into one tensor
                yield "inplace"
