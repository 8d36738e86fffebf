"""One real run of a transform, and what went wrong in it."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import nn

from opmatrix.analysis.tracebacks import failing_code
from opmatrix.checker.findings import Blocker, Outcome
from opmatrix.checker.places import Places, Site, Trail, frames_of, live_frames
from opmatrix.engine.observe import observe
from opmatrix.internals.instruments import FAST_PATH_KERNELS
from opmatrix.model.advice import advise
from opmatrix.model.causes import Cause
from opmatrix.model.messages import brief, classify, message_of
from opmatrix.system.files import readable

_HAVE_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_ABOUT_THE_CALL = (Cause.RANDOMNESS, Cause.MUTATION, Cause.DATA_DEPENDENT, Cause.AUTOGRAD_FUNCTION, Cause.WRONG_RESULT)


class Event(NamedTuple):
    """An error, a fallback warning or a wrong result."""

    outcome: Outcome
    cause: Cause
    kernel: str | None
    message: str
    trail: Trail = Trail()
    whole_message: str = ""
    error_type: str = ""
    stack: str = ""
    """The code on the way to an error, by which the advice is chosen."""

    def blocker(
        self,
        places: Places,
        transform: str,
        site: Site,
        operator: str | None,
        observed: bool = True,
        kernel: str | None = None,
        trigger: str = "",
    ) -> Blocker:
        kernel, source = self.kernel or kernel, places.source(site.where)
        layer = "" if site.module is None else type(places.modules[site.module]).__name__
        advice = advise(
            self.whole_message,
            cause=self.cause,
            operator=operator,
            kernel=kernel,
            transform=transform,
            source=f"{source}\n{self.stack}\n{layer}",
            trigger=trigger,
        )
        return Blocker(
            operator=operator,
            kernel=kernel,
            module=site.module,
            where=site.where,
            cause=self.cause,
            outcome=self.outcome,
            evidence="observed" if observed else "predicted",
            backward=self.trail.backward,
            message=self.message,
            source=source,
            called_from=site.caller,
            called_from_source=places.source(site.caller),
            advice=advice.sentences,
            advice_code=advice.code,
        )


class WatchedRun(NamedTuple):
    value: Any
    error: Event | None
    fallbacks: tuple[Event, ...]

    @property
    def events(self) -> tuple[Event, ...]:
        return (self.error, *self.fallbacks) if self.error else self.fallbacks

    @property
    def outcome(self) -> Outcome:
        return "raises" if self.error else "fallback" if self.fallbacks else "works"


def wrong_result(miss: str) -> Event:
    return Event("wrong", Cause.WRONG_RESULT, None, miss)


def error_event(error: BaseException, places: Places) -> Event:
    cause, kernel = classify(error)
    text, trail = message_of(error), places.trail(frames_of(error))
    # On its fast path, an encoder packs a padded batch into a nested tensor, which no transform takes.
    in_encoder = trail.site.module is not None and isinstance(places.modules[trail.site.module], _HAVE_FAST_PATHS)
    if kernel in FAST_PATH_KERNELS or (in_encoder and "NestedTensor" in text):
        cause = Cause.FAST_PATH
    return Event(
        "raises", cause, kernel, readable(brief(error)), trail, text, type(error).__name__, failing_code(error).source
    )


def watch(call: Callable[[], Any], places: Places) -> WatchedRun:
    """Run with no hook or mode. Python shows a warning while the frame that caused it is still on the stack."""
    fallbacks: dict[Event, None] = {}

    def show(message: Warning | str, *rest: Any, **more: Any) -> None:
        cause, kernel = classify(str(message))
        if cause is Cause.FALLBACK:
            summary = f"{kernel} has no batching rule, so it runs once for each sample"
            cause = Cause.FAST_PATH if kernel in FAST_PATH_KERNELS else cause
            fallbacks[Event("fallback", cause, kernel, summary, places.trail(live_frames()))] = None

    def shown() -> Any:
        warnings.showwarning = show  # `observe` puts the old one back
        return call()

    seen = observe(shown)
    return WatchedRun(seen.value, error_event(seen.error, places) if seen.error else None, tuple(fallbacks))


def merged(blockers: Iterable[Blocker]) -> tuple[Blocker, ...]:
    """One entry for a blocker that many layers share. Errors come before fallbacks, and observed before predicted."""
    groups: dict[object, list[Blocker]] = {}
    for blocker in sorted(
        blockers, key=lambda blocker: (blocker.outcome == "fallback", blocker.evidence != "observed")
    ):
        kernel = None if blocker.cause in _ABOUT_THE_CALL else blocker.kernel
        groups.setdefault((blocker.cause, blocker.operator, kernel, blocker.where), []).append(blocker)
    return tuple(
        replace(group[0], modules=tuple(dict.fromkeys(same.module for same in group if same.module is not None)))
        for group in groups.values()
    )
