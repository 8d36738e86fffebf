"""The names, limits and records of `check` and `diagnose`. The records are also their JSON format."""

from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from opmatrix.model.causes import Cause
from opmatrix.model.transforms import transform_named
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.text import comma_separated

Outcome = Literal["works", "fallback", "raises", "wrong"]
OUTCOMES_BEST_FIRST: tuple[Outcome, ...] = ("works", "fallback", "raises", "wrong")
Evidence = Literal["observed", "predicted"]
"""Whether the real run showed a blocker, or a replay of a call that the real run did not reach."""

MAX_JACOBIAN = 10_000_000
OLDEST_TORCH = (2, 5)
OLDEST_TORCH_WITH_POLYFILL = (2, 9)
EXPORT = "export"
LAST_RESORT = "last_resort"
"""The rule of the polyfill that runs a whole call as a loop."""
KINDS = ("parameters", "inputs", "all")
"""The words that `wrt` takes besides globs."""
_CHEAP = ("grad", "vmap", "per_sample_grad", "jvp", "hvp")
_GROUPS = {"default": (*_CHEAP, EXPORT), "all": (*_CHEAP, "jacrev", "jacfwd", "hessian", EXPORT)}


def parse_names(given: str | Iterable[str]) -> list[str]:
    words = comma_separated(map(str, [given] if isinstance(given, str) else given))
    names = [name for word in words for name in _GROUPS.get(word.lower()) or [transform_named(word).name]]
    if not names:
        raise OpmatrixError("no transform to check. Give names such as grad and vmap(grad), default or all.")
    return list(dict.fromkeys(names))


class ModelError(OpmatrixError):
    """The model fails without any transform. Its own error is the `__cause__`."""


class BlockedLine(Struct, frozen=True):
    where: str | None
    operator: str | None
    module: str | None
    source: str
    evidence: Evidence


class Blocker(Struct, frozen=True):
    """One cause that keeps a transform from simply working. The fields describe the first place that has it."""

    operator: str | None
    kernel: str | None
    module: str | None
    """The first of `modules`. The model itself is the empty name."""
    where: str | None
    """`file:line` of the call; for a backward kernel, of its forward call."""
    cause: Cause
    outcome: Outcome
    """What this blocker alone does to the transform."""
    evidence: Evidence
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
    topic: str = ""
    """The entry of the advice table that the advice begins with."""
    lines: tuple[BlockedLine, ...] = ()
    """Every line that has this cause, the first included."""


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
    """The rules of `opmatrix.polyfill` that ran."""
    remaining: dict[str, tuple[Blocker, ...]] = {}
    """For each transform that still does not simply work, its blockers."""
    removes: dict[str, int] = {}
    """For each transform whose outcome stays the same, how many of its blockers are gone."""
    in_a_loop: tuple[str, ...] = ()
    """The transforms that the polyfill runs only as a loop. Their outcome is `fallback`."""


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
    in_a_loop: bool = False
    """Whether it works only because the polyfill runs the whole call as a loop. The outcome is then `fallback`."""


class DiagnosedCall(TransformResult, frozen=True, kw_only=True):
    """The calls that one line makes with one function and one form of arguments."""

    transform: str
    """The composition, outermost first, such as `vmap(grad)`."""
    where: str
    source: str = ""
    """The code at `where`."""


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
