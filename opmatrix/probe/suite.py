"""Checks that PyTorch's own tests make and the probe does not. They decide no cell, and only `audit` reads them."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch.func import jvp, vjp, vmap

from opmatrix.engine.call import Call
from opmatrix.engine.compare import compare, identical
from opmatrix.engine.judgement import Observation, observe
from opmatrix.internals.tensors import is_inexact, tensors_in
from opmatrix.model.causes import Cause
from opmatrix.model.declared import DEMANDS, OWN_SAMPLES_PASS
from opmatrix.model.messages import classify
from opmatrix.model.records import OP_DB
from opmatrix.model.transforms import TRANSFORMS, Step, Transform
from opmatrix.probe.samples import choose, reseed
from opmatrix.probe.subjects import Subjects

_SAMPLES = 6
_REFERENCE_INPUTS = 8
_SAMPLES_OF_A_NO = 24
_LARGE = 2000
_BATCHED_IN_THEIR_OWN_WAY = ("nn.functional.batch_norm", "nn.functional.instance_norm")
"""PyTorch's tests leave out some ways to batch these, which is not imitated here."""
_Function = Callable[..., Any]


def unmet_demands(
    subjects: Subjects, row: str, columns: Iterable[str], failing: Collection[str] = ()
) -> dict[str, tuple[str, ...]]:
    """`Measurement.suite` for each column. `failing` are the columns in which the probe has found a failure."""
    found: dict[str, tuple[str, ...]] = dict.fromkeys(columns, ())
    for origin, opinfo, dtype in subjects.variants(row):
        if origin == OP_DB and opinfo.name == row:
            with contextlib.suppress(Exception):  # samples that cannot be drawn, which the probe itself reports
                for column in found.keys() & failing:
                    if _test_fails(opinfo, subjects.device, dtype, TRANSFORMS[column]):
                        found[column] += (f"{OWN_SAMPLES_PASS} {opinfo.variant_test_name}".strip(),)
            with contextlib.suppress(Exception):
                for column, code in _unmet(opinfo, subjects.device, dtype, set(found)).items():
                    found[column] += (f"{code} {opinfo.variant_test_name}".strip(),)
    return found


def _unmet(opinfo: Any, device: str, dtype: torch.dtype, columns: set[str]) -> dict[str, str]:
    """For each of these columns, the first key of DEMANDS that the OpInfo does not meet."""
    reseed(device, opinfo.name, opinfo.variant_test_name, "suite")
    drawn = list(opinfo.sample_inputs_func(opinfo, device, dtype, False))
    samples = _few(drawn, _SAMPLES)
    unmet = [code for sample in samples for code in _plain_calls(opinfo, sample)]
    if opinfo.supports_forward_ad and columns.intersection(DEMANDS["all_tangents"].columns):
        unmet += ["all_tangents" for sample in samples if _refuses_a_tangent(opinfo, sample)]
        dense = [tensor for sample in drawn for tensor in _tensors(sample) if tensor.layout is torch.strided]
        unmet += [] if all(tensor.isfinite().all() for tensor in dense) else ["finite_samples"]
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


def _call(function: _Function, sample: Any, *tensors: torch.Tensor) -> Any:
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


def _batched(function: _Function, sample: Any, dims: Sequence[int | None]) -> Observation:
    return _observe_batched(partial(_call, function, sample), _tensors(sample), dims)


def _observe_batched(function: _Function, tensors: Sequence[torch.Tensor], dims: Sequence[int | None]) -> Observation:
    def run() -> Any:
        pairs = zip(tensors, dims, strict=True)
        inputs = [tensor.clone() if dim is None else _last_in_a_batch(tensor) for tensor, dim in pairs]
        return vmap(function, tuple(dims))(*inputs)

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


def _test_fails(opinfo: Any, device: str, dtype: torch.dtype, transform: Transform) -> bool:
    """Whether PyTorch's test would raise on the OpInfo's own samples, or meet a fallback that it forbids.

    The probe's own failure does not tell. It has more samples and more ways to transform them, and its batches hold
    different values, where the test's hold copies. An xfail for such a failure would be an unexpected success.
    """
    is_run = opinfo.supports_forward_ad if transform.needs_forward_ad else opinfo.supports_autograd
    if (transform.differentiates and not is_run) or (transform.batched and opinfo.name in _BATCHED_IN_THEIR_OWN_WAY):
        return False
    reseed(device, opinfo.name, opinfo.variant_test_name, "suite")
    # The tests of vmap(jvp) give a tangent to every floating input. The others follow the sample's `requires_grad`.
    requires_grad = transform.reverse or not transform.batched
    for sample in _few(opinfo.sample_inputs_func(opinfo, device, dtype, requires_grad), _SAMPLES_OF_A_NO):
        function, inputs = _as_tested(opinfo, sample, transform)
        for dims in _every_batching(len(inputs)) if transform.batched else [()]:
            run = _observe_batched(function, inputs, dims) if dims else observe(partial(function, *inputs))
            if run.error is not None or (run.fallbacks and transform.forbids_fallback):
                return True
    return False


def _as_tested(opinfo: Any, sample: Any, transform: Transform) -> tuple[_Function, list[torch.Tensor]]:
    """The function of tensors that the test runs for a sample, inside its vmap if it has one, and those tensors."""
    tensors = [tensor.detach() for tensor in _tensors(sample)]
    if not transform.differentiates:  # This test leaves out a sample whose tensors are all in lists.
        has_tensor = any(isinstance(argument, torch.Tensor) for argument in (sample.input, *sample.args))
        return partial(_call, opinfo.op, sample), tensors if has_tensor else []
    all_floating = transform.batched and not transform.reverse
    varies = [is_inexact(tensor) if all_floating else tensor.requires_grad for tensor in _tensors(sample)]

    def outputs(inputs: Sequence[torch.Tensor], *primals: torch.Tensor) -> list[torch.Tensor]:
        remaining = iter(primals)
        merged = [next(remaining) if vary else tensor for tensor, vary in zip(inputs, varies, strict=True)]
        return [*filter(is_inexact, tensors_in(sample.output_process_fn_grad(_call(opinfo.op, sample, *merged))))]

    def pullback(inputs: Sequence[torch.Tensor], primals: Sequence[torch.Tensor], cotangents: Sequence[Any]) -> Any:
        return vjp(partial(outputs, inputs), *primals)[1](list(cotangents))

    primals = [*compress(tensors, varies)]
    if not transform.reverse:
        count = len(primals)
        return lambda *duals: jvp(partial(outputs, tensors), duals[:count], duals[count:]), primals * 2
    cotangents = [torch.ones_like(output) for output in outputs(tensors, *(primal.clone() for primal in primals))]
    if Step.JVP in transform.steps:
        return lambda: jvp(partial(pullback, tensors), (primals, cotangents), (primals, cotangents)), []
    count = len(tensors)
    return lambda *flat: pullback(flat[:count], [*compress(flat, varies)], flat[count:]), tensors + cotangents


def _every_batching(count: int) -> list[tuple[int | None, ...]]:
    """Those of `_batchings`, and each tensor batched alone. The tests try every subset."""
    alone = [tuple(-1 if index == batched else None for index in range(count)) for batched in range(count)]
    return list(dict.fromkeys([*_batchings(count), *alone]))
