"""Replaying the form of a traced call: small arguments that are valid for it, as a subject for the probe."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from opmatrix.engine.naming import torch_attribute
from opmatrix.internals.tensors import is_inexact, tensors_in
from opmatrix.model.forms import Form, parse_form, shipped_forms
from opmatrix.model.forms import is_form as is_form
from opmatrix.model.names import short_name
from opmatrix.model.shrinking import small_versions
from opmatrix.probe.calls import SampleCall
from opmatrix.probe.form_arguments import draw_arguments
from opmatrix.probe.samples import Draw, Subject

MOST_ELEMENTS = 2**17
MODELS_VARIANT = "models"
_OVERWRITES = re.compile(r"\.(__setitem__|index_put_?|index_copy_?|put_?|max_unpool.d)$")
_OPERATOR_HOMES = re.compile(r"torch\.(_C\._(nn|fft|linalg|special|sparse)|nn\.functional)")


def form_subject(key: str, device: str) -> Subject | None:
    """None for a key that names no operator of this torch."""
    form = parse_form(key)
    if form is None or _function(form) is None:
        return None
    dtypes = [dtype for tensor in form.tensors() if isinstance(dtype := torch_attribute(tensor.dtype), torch.dtype)]
    inexact = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    dtype = (*inexact, *dtypes, torch.float32)[0]
    return Subject(short_name(form.api), "", dtype, partial(_draws, [key], device), 1)


def model_subject(row: str, dtype: torch.dtype, device: str) -> Subject | None:
    """The forms in which the shipped models call a row's operator. They ran in float32."""
    keys = [form.key for form in shipped_forms() if form.row == row]
    if not keys or dtype != torch.float32:
        return None
    return Subject(row, MODELS_VARIANT, dtype, partial(_draws, keys, device), len(keys))


def _function(form: Form) -> Callable[..., Any] | None:
    """Only operators are called, since a form comes from a file and `torch.load` is an attribute of torch too."""
    function = torch_attribute(form.api.removeprefix("torch."))
    if form.api.startswith("torch.Tensor.") and hasattr(function, "__set__"):
        function = function.__get__
    if not callable(function) or form.api.endswith(".from_file"):
        return None
    if form.api.startswith("torch.ops."):
        takes_text = any(isinstance(leaf, str) for leaf in form.leaves())  # which may be a file's name
        is_operator = bool(re.fullmatch(r"torch\.ops(\.[A-Za-z_]\w*){2,3}", form.api)) and not takes_text
        is_operator = is_operator and type(function).__name__ in ("OpOverload", "OpOverloadPacket")
    else:
        is_operator = (
            function in torch.overrides.get_testing_overrides()
            or getattr(function, "__qualname__", "").startswith("_VariableFunctionsClass.")
            or bool(_OPERATOR_HOMES.fullmatch(getattr(function, "__module__", None) or ""))
            or getattr(function, "__objclass__", None) is torch.Tensor.__base__
            or form.api.removeprefix("torch.Tensor.") in vars(torch.Tensor)
        )
    return function if is_operator else None


def _draws(keys: Sequence[str], device: str, requires_grad: bool) -> Iterator[Draw]:
    for key in keys:
        if valid := _valid_version(key, device, requires_grad):
            yield Draw.of(_call(*valid, device, requires_grad))


def _call(form: Form, strict: bool, device: str, requires_grad: bool) -> SampleCall:
    function = _function(form)
    assert function is not None
    args, kwargs = draw_arguments(form, device, strict=strict)
    for index, tensor in enumerate(filter(is_inexact, tensors_in((args, kwargs)))):
        # Without grad mode only parameters are marked, and a user may differentiate by a model's input anyway.
        tensor.requires_grad_(requires_grad and (tensor.requires_grad or index == 0))
    spelling = form.api + ".__get__" * (getattr(function, "__name__", "") == "__get__")
    return SampleCall(function, args, kwargs, title=form.api, api=spelling)


@cache
def _valid_version(key: str, device: str, requires_grad: bool) -> tuple[Form, bool] | None:
    """The smallest version of a form that runs without any transform, and whether its arguments have to be strict."""
    form = parse_form(key)
    if form is None or _function(form) is None:
        return None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for version in small_versions(form, MOST_ELEMENTS):
            for strict in (False, True):
                if _runs(version, strict, device, requires_grad):
                    return version, strict
    # Autograd's refusal counts only against a call that the program differentiated.
    was_differentiated = any(tensor.requires_grad for tensor in form.tensors())
    return _valid_version(key, device, False) if requires_grad and was_differentiated else None


def _repeats_indices(tensors: Sequence[torch.Tensor]) -> bool:
    """Of two writes to one place, torch promises neither, and its gradient counts both."""
    indices = [tensor for tensor in tensors if tensor.dtype in (torch.int32, torch.int64)]
    return bool(indices) and all(len(index.unique()) < index.numel() for index in indices)


def _runs(form: Form, strict: bool, device: str, requires_grad: bool) -> bool:
    try:
        call = _call(form, strict, device, requires_grad)
        if _OVERWRITES.search(form.api) and _repeats_indices(tensors_in((call.args[1:], call.kwargs))):
            return False
        outputs = tensors_in(call([tensor.clone() if tensor.requires_grad else tensor for tensor in call.tensors]))
        if outputs and not 0 < sum(math.prod(output.shape) for output in outputs) <= MOST_ELEMENTS:
            return False
        if linked := [output for output in outputs if output.requires_grad]:
            torch.autograd.backward(linked, [torch.ones_like(output) for output in linked])
    except Exception:
        return False
    return True
