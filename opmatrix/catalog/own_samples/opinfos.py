"""The tables of samples as OpInfos. Where a torch has an OpInfo of its own, that one is used instead."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from opmatrix.catalog.own_samples import factories, layers, tensors
from opmatrix.catalog.own_samples.inputs import Make, MakeCalls
from opmatrix.engine.naming import torch_attribute
from opmatrix.internals import opinfos

FLOATING_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _on_symmetric_part(function: Callable[..., Any], matrix: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return function((matrix + matrix.mT) / 2, *args, **kwargs)


def _on_log_probabilities(function: Callable[..., Any], scores: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return function(scores.log_softmax(-1), *args, **kwargs)


# These keep finite differences inside an operator's domain.
_GRADCHECK_WRAPPERS = {"lobpcg": _on_symmetric_part, "ctc_loss": _on_log_probabilities}


def own_opinfos() -> Iterator[Any]:
    for path, calls in (factories.SAMPLES | tensors.SAMPLES | layers.SAMPLES).items():
        if (function := torch_attribute(path)) is not None:
            wrapper = _GRADCHECK_WRAPPERS.get(path)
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
