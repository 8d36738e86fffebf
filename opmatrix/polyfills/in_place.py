"""In-place operators that fail where their out-of-place forms work, by themselves or through another rule."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opmatrix.internals import dispatch
from opmatrix.polyfills.calls import batched_innermost, differentiated, map_tensors, tensors_in
from opmatrix.polyfills.cases import try_vmap
from opmatrix.polyfills.rule import Rule

_WITHOUT_BATCHING_RULE = (
    *("acosh_", "asinh_", "atanh_", "fix_", "negative_", "square_", "conj_physical_", "clamp_", "clamp_.Tensor"),
    *("addbmm_", "addcdiv_", "addcmul_", "addmm_", "addmv_", "addr_", "baddbmm_", "lerp_.Scalar", "lerp_.Tensor"),
    *(f"{name}_.Tensor" for name in ("eq", "ne", "ge", "gt", "le", "lt", "fmod", "remainder", "xlogy")),
    *("hypot_", "igamma_", "igammac_", "nextafter_", "cumsum_", "tril_", "triu_", "renorm_", "put_", "index_copy_"),
    *("scatter_.src", "scatter_.value", "masked_fill_.Tensor"),
)
_WITHOUT_DERIVATIVE = (
    *("cumprod_", "heaviside_", "hardsigmoid_", "index_reduce_", "masked_scatter_", "scatter_reduce_.two", "sinc_"),
    "index_fill_.int_Tensor",
)

in_place = Rule("in_place", lambda values: try_vmap(lambda x: x.clone().tril_(), values(2, 3, 3)))


def through_a_copy(out_of_place: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    tensors = list(tensors_in(args))
    levels = dispatch.unwrap(x)[1].keys()
    if any(dispatch.unwrap(tensor)[1].keys() - levels for tensor in tensors):
        return NotImplemented  # no batch fits into a tensor that lacks it
    # A backward formula may need the old values, which other arguments can share.
    old = map_tensors(Tensor.clone, (x, *args)) if differentiated(x, *args) else (x, *args)
    result = out_of_place(*old, **kwargs)
    return x.copy_(result) if result.shape == x.shape and torch.can_cast(result.dtype, x.dtype) else NotImplemented


def _writes_to_batch(x: Tensor, *args: Any, **kwargs: Any) -> bool:
    return batched_innermost(x)


def _is_transformed(x: Tensor, *args: Any, **kwargs: Any) -> bool:
    return batched_innermost(x) or (x.is_floating_point() and differentiated(x, *args))


for _names, _when in ((_WITHOUT_BATCHING_RULE, _writes_to_batch), (_WITHOUT_DERIVATIVE, _is_transformed)):
    for _name in _names:
        _plain = _name.partition(".")[0].removesuffix("_")
        in_place.redirects(_name, when=_when)(
            partial(through_a_copy, getattr(torch, _plain, None) or getattr(F, _plain))
        )
