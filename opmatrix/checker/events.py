"""One real run of a transform, and what went wrong in it."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import nn

from opmatrix.checker.findings import Blocker, Outcome
from opmatrix.checker.places import Places, Site, Trail, frames_of, live_frames
from opmatrix.engine.observe import observe
from opmatrix.internals.instruments import FAST_PATH_KERNELS
from opmatrix.model.causes import Cause
from opmatrix.model.messages import brief, classify
from opmatrix.system.files import readable

_HAVE_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_ABOUT_THE_CALL = ("randomness", "mutation", "data_dependent", "autograd_function", "wrong_result")


class Event(NamedTuple):
    """An error or a fallback warning."""

    outcome: Outcome
    cause: Cause
    kernel: str | None
    message: str
    trail: Trail

    def blocker(self, site: Site, operator: str | None, observed: bool, kernel: str | None = None) -> Blocker:
        return Blocker(
            operator=operator,
            kernel=self.kernel or kernel,
            module=site.module,
            where=site.where,
            cause=self.cause,
            outcome=self.outcome,
            evidence="observed" if observed else "predicted",
            backward=self.trail.backward,
            message=self.message,
        )


class Run(NamedTuple):
    value: Any
    error: Event | None
    fallbacks: tuple[Event, ...]

    @property
    def events(self) -> tuple[Event, ...]:
        return (self.error, *self.fallbacks) if self.error else self.fallbacks

    @property
    def outcome(self) -> Outcome:
        return "raises" if self.error else "fallback" if self.fallbacks else "works"


def _event(outcome: Outcome, text: str, message: str, trail: Trail, places: Places) -> Event:
    obstacle, kernel = classify(text)
    # On its fast path, an encoder packs a padded batch into a nested tensor, which no transform takes.
    in_encoder = trail.site.module is not None and isinstance(places.modules[trail.site.module], _HAVE_FAST_PATHS)
    fast_path = kernel in FAST_PATH_KERNELS or (in_encoder and "NestedTensor" in text)
    return Event(outcome, Cause.FAST_PATH if fast_path else obstacle, kernel, message, trail)


def watch(call: Callable[[], Any], places: Places) -> Run:
    """Run with no hook or mode. Python shows a warning while the frame that caused it is still on the stack."""
    fallbacks: dict[Event, None] = {}

    def show(message: Warning | str, *rest: Any, **more: Any) -> None:
        obstacle, kernel = classify(str(message))
        if obstacle is Cause.FALLBACK:
            summary = f"{kernel} has no batching rule, so it runs once for each sample"
            fallbacks[_event("fallback", str(message), summary, places.trail(live_frames()), places)] = None

    def shown() -> Any:
        warnings.showwarning = show  # `observe` puts the old one back
        return call()

    observation = observe(shown)
    error = observation.error
    if error is None:
        return Run(observation.value, None, tuple(fallbacks))
    text = f"{type(error).__name__}: {error}"
    return Run(
        None, _event("raises", text, readable(brief(error)), places.trail(frames_of(error)), places), tuple(fallbacks)
    )


def merged(blockers: Iterable[Blocker]) -> tuple[Blocker, ...]:
    """One entry for a blocker that many layers share. Errors come before fallbacks, and observed before predicted."""
    groups: dict[object, list[Blocker]] = {}
    for each in sorted(blockers, key=lambda each: (each.outcome == "fallback", each.evidence != "observed")):
        kernel = None if each.cause in _ABOUT_THE_CALL else each.kernel
        groups.setdefault((each.cause, each.operator, kernel, each.where), []).append(each)
    return tuple(
        replace(group[0], modules=tuple(dict.fromkeys(each.module for each in group if each.module is not None)))
        for group in groups.values()
    )
