"""The tables of samples as OpInfos. Where a torch has an OpInfo of its own, that one is used instead."""

from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from opmatrix.catalog.own_samples import factories, layers, tensors
from opmatrix.catalog.own_samples.inputs import Make, MakeCalls
from opmatrix.engine.naming import torch_attribute
from opmatrix.internals import opinfos

FLOATING_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def own_opinfos() -> Iterator[Any]:
    for path, calls in (factories.SAMPLES | tensors.SAMPLES | layers.SAMPLES).items():
        if (function := torch_attribute(path)) is not None:
            wrapper = tensors.GRADCHECK_WRAPPERS.get(path)
            fields = {"gradcheck_wrapper": wrapper} if wrapper else {}
            row = path.removeprefix("Tensor.")
            yield opinfo_for(row, function if callable(function) else attrgetter(row), calls, **fields)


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
    for args, kwargs in calls(Make(device, dtype, requires_grad)):
        yield opinfos.sample_class()(args[0], args=args[1:], kwargs=kwargs)
