"""From a `torch.func` call that a program is about to make to `check`'s result for it."""

import contextlib
import functools
import itertools
import traceback
from collections.abc import Hashable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from opmatrix.checker.captured import CapturedStep, check_call
from opmatrix.checker.diagnose_isolation import variables_of
from opmatrix.checker.events import error_event, merged, watch
from opmatrix.checker.findings import Blocker, TransformResult
from opmatrix.checker.places import Places, Site, enter, frames_of
from opmatrix.checker.run import saved_state
from opmatrix.internals.entries import AppliedTransform, TransformCall, applied_transform, first_sample, leaves
from opmatrix.internals.tensors import with_tensors
from opmatrix.model.causes import Cause
from opmatrix.model.messages import brief
from opmatrix.model.transforms import MAX_STEPS
from opmatrix.system.errors import OpmatrixError

_STEP_NAMES = {"grad_and_value": "grad", "linearize": "jvp"}
_PRODUCTS = {"jacrev": "vjp", "jacfwd": "jvp"}
"""What stands in for a Jacobian that is too large to check."""
_STEP_OPTIONS = ("in_dims", "argnums", "has_aux", "randomness", "chunk_size")


def layers_of(call: TransformCall) -> list[AppliedTransform]:
    """The transforms that are applied directly to one another, outermost first."""
    layers = [call.transform]
    while inner := applied_transform(layers[-1].function):
        layers.append(inner)
    return layers


def names_of(layers: Sequence[AppliedTransform]) -> list[str]:
    return [
        "hessian" if layer.is_hessian else layer.name
        for outer, layer in itertools.pairwise([None, *layers])
        if layer and not (outer and outer.is_hessian)
    ]


def form_of(call: TransformCall) -> Hashable:
    """Equal for calls that one judgement serves. Sizes and numbers do not count, since a loop changes them."""
    layers = layers_of(call)
    options = tuple((layer.name, repr(layer.options)) for layer in layers)
    arguments = tuple(_kind(leaf, 1) for leaf in leaves((call.args, call.kwargs)))
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled(), torch.is_autocast_enabled("cpu")
    return options, _kind(layers[-1].function, 3), arguments, modes


def _kind(value: Any, depth: int) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.dim(), value.layout, value.device
    if isinstance(value, bool | str):
        return value
    if isinstance(value, nn.Module):
        return tuple((type(module), module.training) for module in value.modules())
    if isinstance(value, functools.partial | MethodType) and depth:
        held = (value.__func__, value.__self__) if isinstance(value, MethodType) else (value.func, *value.args)
        keywords = value.keywords.values() if isinstance(value, functools.partial) else ()
        return tuple(_kind(part, depth - 1) for part in (*held, *keywords))
    if isinstance(value, FunctionType):
        # One helper or lambda may serve several models or operators.
        called = filter(callable, variables_of(value) if depth else ())
        return value.__code__, tuple(_kind(inner, depth - 1) for inner in called)
    return type(value), getattr(value, "__name__", None) if callable(value) else None


def checked_layers(call: TransformCall) -> list[AppliedTransform]:
    """The outer layers that `check` takes as one transform. The others stay inside the function that it is given."""
    layers: list[AppliedTransform] = []
    for layer in layers_of(call)[:MAX_STEPS]:
        outer = [earlier for earlier in layers if earlier.name != "vmap"]
        if outer and layer.name != "vmap":
            if _argnums(outer[-1], call) != _argnums(layer, call):
                break
            # The outer derivative would then be of the inner one's extra results too.
            if (layer.options.get("has_aux") or layer.name == "grad_and_value") and not outer[-1].options.get(
                "has_aux"
            ):
                break
        layers.append(layer)
    return layers


def _argnums(layer: AppliedTransform, call: TransformCall) -> object:
    argnums = layer.options.get("argnums", tuple(range(len(call.args))))
    return (argnums,) if isinstance(argnums, int) else argnums


@contextlib.contextmanager
def _restoring(call: TransformCall) -> Iterator[None]:
    with saved_state() as state:
        state.watch(layers_of(call)[-1].function)
        state.watch([call.args, call.kwargs], containers=True)
        yield


def run_one_sample(call: TransformCall) -> None:
    """Run the function without its transforms, which brings the `torch.func` calls inside it to the outside."""
    layers = checked_layers(call)
    with contextlib.suppress(Exception), _restoring(call):  # `check` reports a function that fails
        args, kwargs = with_tensors((call.args, call.kwargs), torch.Tensor.detach)
        for layer in layers:
            args = first_sample(args, layer.options["in_dims"]) if layer.name == "vmap" else args
        enter(layers[-1].function, args, kwargs)


def judge_call(call: TransformCall, *, fixes: bool, polyfill: bool) -> TransformResult:
    layers = checked_layers(call)

    def check(renamed: dict[str, str]) -> TransformResult:
        steps = [
            CapturedStep(
                renamed.get(layer.name, layer.name),
                **{option: value for option, value in layer.options.items() if option in _STEP_OPTIONS},
            )
            for layer in layers
        ]
        report = check_call(layers[-1].function, call.args, call.kwargs, steps, fixes=fixes, polyfill=polyfill)
        (result,) = report.results.values()
        here = site_of(call, places := Places()).where
        blockers = tuple(
            blocker if blocker.where else replace(blocker, where=here, source=places.source(here))
            for blocker in result.blockers
        )
        return replace(result, blockers=blockers, fixes=report.fixes, notes=(*report.notes, *result.notes))

    try:
        return check(_STEP_NAMES)
    except Exception as error:  # whatever it is, the program must go on
        # What follows the first sentence is about the options of `check`.
        why = str(error).partition(". ")[0] if isinstance(error, OpmatrixError) else brief(error)
    bare = _repeated(call)
    if any(layer.name in _PRODUCTS for layer in layers):
        with contextlib.suppress(Exception):
            product = check(_STEP_NAMES | _PRODUCTS)
            if product.outcome != "raises":
                wrong = tuple(blocker for blocker in product.blockers if blocker.outcome == "wrong")
                note = f"Only products of its Jacobian with a vector were compared: {why}."
                outcome = "wrong" if wrong else bare.outcome
                return TransformResult(
                    outcome, wrong + bare.blockers, (), product.compared_with, (note, *product.notes)
                )
    return replace(bare, notes=(f"Its values were not compared: {why.rstrip('.')}.",))


def _repeated(call: TransformCall) -> TransformResult:
    """What the call itself shows, where `check` cannot run."""
    places, function = Places(), call.transform.function

    def entered(*args: Any, **kwargs: Any) -> Any:
        return enter(function, args, kwargs)

    try:
        with _restoring(call):
            fallbacks = watch(lambda: call.repeat(entered), places).fallbacks
    except Exception:  # out of memory, which the program's own call will meet too
        fallbacks = ()
    here = site_of(call, places)
    blockers = [
        event.blocker(places, "vmap", event.trail.site if event.trail.site.where else here, event.trail.operator)
        for event in fallbacks
    ]
    return TransformResult("fallback" if blockers else "works", merged(blockers))


def site_of(call: TransformCall, places: Places) -> Site:
    return places.site(traceback.walk_stack(call.caller))


def blocker_of(error: Exception, call: TransformCall) -> Blocker:
    """For an error of the program's own call."""
    places = Places()
    site = places.site(frames_of(error))
    site = site if site.where else site_of(call, places)
    name = call.transform.name
    return error_event(error, places).blocker(places, _STEP_NAMES.get(name, name), site, None)


def with_real_outcome(result: TransformResult, error: Blocker | None, name: str) -> TransformResult:
    """The program's own call has the last word on whether it raises."""
    if error:
        observed = [found for found in result.blockers if (found.outcome, found.evidence) == ("raises", "observed")]
        if any(
            found.message == error.message
            or found.cause is error.cause is not Cause.OTHER
            or found.cause is Cause.FAST_PATH
            for found in observed
        ):
            return result
        # No fix was tried against this error.
        return TransformResult("raises", (error, *result.blockers), notes=result.notes)
    # What `vjp` and `linearize` return runs later, and out of sight.
    if result.outcome != "raises" or name in ("vjp", "linearize"):
        return result
    kept = tuple(
        blocker for blocker in result.blockers if (blocker.outcome, blocker.evidence) == ("fallback", "observed")
    )
    why = next((blocker.message for blocker in result.blockers if blocker.outcome == "raises"), "")
    return TransformResult(
        "fallback" if kept else "works", kept, notes=(f"Its values were not compared: a repeat raised {why}",)
    )
