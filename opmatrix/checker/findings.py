"""The records in a report of `check` or `diagnose`. They are also its JSON format."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from opmatrix.model.causes import Cause
from opmatrix.system.errors import OpmatrixError

Outcome = Literal["works", "fallback", "raises", "wrong"]
OUTCOMES_BEST_FIRST: tuple[Outcome, ...] = ("works", "fallback", "raises", "wrong")


class ModelError(OpmatrixError):
    """The model fails without any transform. Its own error is the `__cause__`."""


class Blocker(Struct, frozen=True):
    """One reason why a transform does not simply work, with every submodule that has it on the same line."""

    operator: str | None
    kernel: str | None
    module: str | None
    """The first of `modules`. The model itself is the empty name."""
    where: str | None
    """`file:line` of the call; for a backward kernel, of its forward call."""
    cause: Cause
    outcome: Outcome
    """What this blocker alone does to the transform."""
    evidence: Literal["observed", "predicted"]
    """Seen in the real run, or in a replay of a call that the real run did not reach."""
    backward: bool
    message: str
    modules: tuple[str, ...] = ()
    source: str = ""
    """The code at `where`."""
    called_from: str | None = None
    """When `where` is in an installed library: the user's own line that led there."""
    called_from_source: str = ""
    advice: tuple[str, ...] = ()
    """What to try. Unlike a fix, it was not run on this model."""
    advice_code: str = ""


class Fix(Struct, frozen=True):
    """Changes with which every requested transform was run again."""

    remedies: tuple[str, ...]
    title: str
    code: str
    outcomes: dict[str, Outcome]
    mends: tuple[str, ...]
    """The transforms whose outcome it improves."""
    breaks: tuple[str, ...]
    changes: tuple[str, ...]
    """What the model does differently with it."""
    changes_meaning: bool = False
    """Whether the model computes something else with it. Such fixes come last."""
    rules: tuple[str, ...] = ()
    """The rules of `opmatrix.polyfill` that it needs."""
    remaining: dict[str, tuple[Blocker, ...]] = {}
    """For each transform that still does not simply work, its blockers."""
    removes: dict[str, int] = {}
    """For each transform whose outcome stays the same, how many of its blockers are gone."""


class FallbackCost(Struct, frozen=True):
    """Wall time of one run, in seconds."""

    seconds: float
    loop_seconds: float | None
    """Of a Python loop in place of the batching, scaled up from its first iterations."""
    fixed_seconds: float | None = None
    """With the first fix under which the transform works."""


class TransformResult(Struct, frozen=True):
    outcome: Outcome
    blockers: tuple[Blocker, ...] = ()
    fixes: tuple[Fix, ...] = ()
    compared_with: tuple[str, ...] = ()
    """The references that the values agreed with. Empty when they were not compared; `notes` then says why."""
    notes: tuple[str, ...] = ()
    cost: FallbackCost | None = None


class Submodule(Struct, frozen=True):
    name: str
    type: str
    blocks: dict[str, Outcome]
    """For each transform that has blockers in it or below it, their worst outcome."""
    exports: bool | None
    """None when export was not checked, or could not be tried for this submodule."""
    children: tuple["Submodule", ...] = ()

    def walk(self) -> Iterator["Submodule"]:
        yield self
        for child in self.children:
            yield from child.walk()
