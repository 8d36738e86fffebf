"""What `check` returns. These records are also its JSON format."""

import sys
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from opmatrix.checker.render import report_page
from opmatrix.model.causes import Cause
from opmatrix.system.errors import OpmatrixError, did_you_mean
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import json_text
from opmatrix.views.layout import page_html, page_markdown, page_text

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


class CheckReport(Struct, frozen=True, kw_only=True):
    schema: int = 1
    torch: str
    subject: str
    results: dict[str, TransformResult]
    skipped: dict[str, str]
    """Transforms that do not apply to this model, with the reason."""
    fixes: tuple[Fix, ...]
    tree: Submodule
    notes: tuple[str, ...]

    def __getitem__(self, transform: str) -> TransformResult:
        return self.results[transform]

    def passed(self, strict: bool = False) -> bool:
        """Whether nothing raises or is wrong; with `strict`, also whether nothing falls back."""
        allowed = ("works",) if strict else ("works", "fallback")
        return all(result.outcome in allowed for result in self.results.values())

    def __bool__(self) -> bool:
        """`passed()`. A failing report also prints itself to stderr, since `assert` would not show it."""
        if not self.passed():
            print(self, file=sys.stderr)
        return self.passed()

    def submodule(self, name: str) -> Submodule:
        nodes = {node.name: node for node in self.tree.walk()}
        if name not in nodes:
            raise OpmatrixError(f"{self.subject} has no submodule {name!r}.{did_you_mean(name, nodes)}")
        return nodes[name]

    def to_json(self) -> str:
        return json_text(self)

    def to_markdown(self) -> str:
        return page_markdown(report_page(self))

    def __str__(self) -> str:
        return page_text(report_page(self), Terminal()).rstrip("\n")

    def _repr_html_(self) -> str:
        return page_html(report_page(self))

    __repr__ = __str__
    _repr_markdown_ = to_markdown
