"""Transforms as values: a name such as `vmap(hessian)` stands for steps, outermost first, and for a column."""

import re
from collections.abc import Iterable, Sequence
from enum import Enum
from functools import cache
from typing import Any, NoReturn

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.system.errors import OpmatrixError, suggest_choices
from opmatrix.system.text import printable

MAX_STEPS = 4
_VMAP_CLASSES = ("TestVmapOperatorsOpInfo", "TestVmapOperatorsOpInfoDevice")
_OPS_CLASSES = ("TestOperators", "TestOperatorsDevice")


class Step(Enum):
    VMAP = "vmap"
    ENSEMBLE = "ensemble"
    VJP = "vjp"
    GRAD = "grad"
    JACREV = "jacrev"
    JVP = "jvp"
    JACFWD = "jacfwd"
    LOSS = "loss"
    """Reduces the outputs to one number, as `grad` does by itself."""
    FUNCTIONALIZE = "functionalize"
    COMPILE = "compile"
    EXPORT = "export"


BATCHING_STEPS = frozenset({Step.VMAP, Step.ENSEMBLE})
REVERSE_STEPS = frozenset({Step.VJP, Step.GRAD, Step.JACREV})
FORWARD_STEPS = frozenset({Step.JVP, Step.JACFWD})


RANDOMNESS = ("error", "different", "same")
"""The values of vmap's `randomness`, strictest first."""


class Level(Struct, frozen=True):
    """One step of a transform, with its options. They count the flat tensors of the call that is transformed."""

    step: Step
    in_dims: tuple[int | None, ...] = ()
    """For a batching step, each tensor's batch dimension once the outer levels' dimensions are taken off."""
    wrt: tuple[int, ...] | None = None
    """For a derivative, the tensors to differentiate by. The default is the problem's own."""
    randomness: str = "error"
    chunk_size: int | None = None
    backend: str = ""
    """For `compile`. Empty for torch's default."""


class Transform(Struct, frozen=True):
    name: str
    """As it was asked for, in lower case and without spaces."""
    levels: tuple[Level, ...]
    """Outermost first."""
    meaning: str = ""
    test: str = ""
    """PyTorch's test. A transform without one is measured only."""
    test_classes: tuple[str, ...] = _OPS_CLASSES
    needs_forward_ad: bool = False
    """Whether PyTorch's test asks for `supports_forward_ad`."""
    implied_by: str = ""
    """A stricter column that PyTorch tests. Its declared Yes holds for this transform too, but its No does not."""

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(level.step for level in self.levels)

    @property
    def column(self) -> str:
        """The name under which it is measured, declared and exempted: `vmapvjp` for `vmap(grad)`."""
        return _column(self.name)

    @property
    def runner(self) -> str:
        """The name without `fast_`. Both columns come from one run, in which `fast_` also fails for a fallback."""
        return self.name.replace("fast_", "")

    @property
    def forbids_fallback(self) -> bool:
        return self.name != self.runner

    @property
    def batched(self) -> bool:
        """Whether it maps over a batch of inputs or of models. The vmap inside a Jacobian does not count."""
        return bool(self.batching)

    @property
    def batching(self) -> tuple[Level, ...]:
        return tuple(level for level in self.levels if level.step in BATCHING_STEPS)

    @property
    def reverse(self) -> bool:
        return not REVERSE_STEPS.isdisjoint(self.steps)

    @property
    def forward(self) -> bool:
        return not FORWARD_STEPS.isdisjoint(self.steps)

    @property
    def differentiates(self) -> bool:
        return self.reverse or self.forward

    @property
    def of_loss(self) -> bool:
        """Whether the innermost derivative is that of a loss."""
        derivatives = [step for step in self.steps if step not in (*BATCHING_STEPS, Step.FUNCTIONALIZE, Step.COMPILE)]
        return derivatives[-1:] in ([Step.GRAD], [Step.LOSS])

    def eager(self) -> "Transform":
        """The same without `compile`. It keeps its name."""
        return replace(self, levels=tuple(level for level in self.levels if level.step is not Step.COMPILE))

    def with_options(self, **options: Any) -> "Transform":
        """Set fields of `Level`, such as `randomness`, at every level. A step ignores those that it does not take."""
        return replace(self, levels=tuple(replace(level, **options) for level in self.levels))

    def with_in_dims(self, in_dims: Sequence[Sequence[int | None]]) -> "Transform":
        """`in_dims` has an entry for each batching level, outermost first."""
        remaining = map(tuple, in_dims)
        levels = [replace(one, in_dims=next(remaining)) if one.step in BATCHING_STEPS else one for one in self.levels]
        return replace(self, levels=tuple(levels))


_SPELLED_OUT = {
    "grad": ((Step.GRAD,), "the gradient of a loss"),
    "jacrev": ((Step.JACREV,), "a Jacobian by reverse mode"),
    "jacfwd": ((Step.JACFWD,), "a Jacobian by forward mode"),
    "hessian": ((Step.JACFWD, Step.JACREV, Step.LOSS), "the Hessian of a loss"),
    "per_sample_grad": ((Step.VMAP, Step.GRAD), "per-sample gradients"),
    "hvp": ((Step.JVP, Step.GRAD), "Hessian-vector products"),
    "ensemble": ((Step.ENSEMBLE,), "batching over stacked parameters"),
    "functionalize": ((Step.FUNCTIONALIZE,), "the same without mutations"),
    "compile": ((Step.COMPILE,), "torch.compile"),
    "export": ((Step.EXPORT,), "torch.export"),
}
"""The steps and the meaning of each name that does not consist of `vmap`, `vjp` and `jvp`."""


@cache
def _levels(name: str) -> tuple[Level, ...]:
    steps: list[Step] = []
    for word in re.findall(r"\w+", name):
        steps += _SPELLED_OUT[word][0] if word in _SPELLED_OUT else map(Step, re.findall("vmap|vjp|jvp", word))
    return tuple(map(Level, steps))


def _from_name(name: str, *fields: Any, **more: Any) -> Transform:
    return Transform(name, _levels(name), *fields, **more)


TRANSFORMS = {
    transform.name: transform
    for transform in (
        _from_name("vjp", "reverse mode", "test_vjp"),
        _from_name("vmap", "batching, by any means", "test_vmap_exhaustive", _VMAP_CLASSES),
        _from_name("fast_vmap", "batching without the per-sample fallback", "test_op_has_batch_rule", _VMAP_CLASSES),
        _from_name("vmapvjp", "per-sample gradients", "test_vmapvjp"),
        _from_name("fast_vmapvjp", "vmapvjp without the fallback", "test_vmapvjp_has_batch_rule"),
        _from_name("jvp", "forward mode", "test_jvp", needs_forward_ad=True),
        _from_name("vmapjvp", "forward mode, batched", "test_vmapjvpall", needs_forward_ad=True),
        _from_name(
            "fast_vmapjvp", "vmapjvp without the fallback", "test_vmapjvpall_has_batch_rule", needs_forward_ad=True
        ),
        _from_name("jvpvjp", "Hessian-vector products", "test_jvpvjp"),
        _from_name("jacrev", _SPELLED_OUT["jacrev"][1], implied_by="vmapvjp"),
        _from_name("jacfwd", _SPELLED_OUT["jacfwd"][1], implied_by="vmapjvp"),
        _from_name("hessian", _SPELLED_OUT["hessian"][1]),
        _from_name("vjpvjp", "reverse mode, twice"),
        _from_name("vjpvmap", "reverse mode through a batched call"),
        _from_name("jvpjvp", "forward mode, twice"),
        _from_name("vmapvmap", "batching, twice"),
        _from_name("vjpjvp", "reverse mode over forward mode"),
    )
}
"""The columns that `all` stands for."""
TESTED_TRANSFORMS = tuple(name for name, transform in TRANSFORMS.items() if transform.test)
"""The nine columns that PyTorch tests."""
DEFAULT_TRANSFORMS = (*TESTED_TRANSFORMS, "jacrev", "jacfwd", "hessian")

NAMES = tuple(TRANSFORMS | _SPELLED_OUT)
"""Every name that an expression can hold."""


def composition(names: Sequence[str]) -> str:
    """`vmap(grad)` for `vmap` and `grad`."""
    return "(".join(names) + ")" * (len(names) - 1)


@cache
def _column(name: str) -> str:
    prefix = "fast_" if "fast_" in name else ""
    joined = prefix + "".join("vjp" if level.step is Step.GRAD else level.step.value for level in _levels(name))
    return joined if joined in TRANSFORMS else name


@cache
def transform_named(name: str) -> Transform:
    """Takes a column's name, a `torch.func` name, or an expression such as `compile(vmap(grad))`."""
    words = _parse(name)
    expression = composition(words)
    meaning = _SPELLED_OUT[expression][1] if expression in _SPELLED_OUT else " of ".join(words)
    if column := TRANSFORMS.get(_column(expression)):  # it shares that column's test
        return TRANSFORMS.get(expression) or replace(
            column, name=expression, levels=_levels(expression), meaning=meaning
        )
    return _from_name(expression, meaning)


def _parse(text: str) -> list[str]:
    """The names in an expression, outermost first."""

    def refuse(position: int, problem: str) -> NoReturn:
        if re.fullmatch(r"\s*[\w-]*\s*", text):
            raise OpmatrixError(problem)
        start = max(position - 60, 0)
        shown = printable(re.sub(r"\s", " ", text[start : position + 60]))
        raise OpmatrixError(f"{problem}\n  {shown}\n  {' ' * (position - start)}^")

    tokens = [(match.start(), match[0]) for match in re.finditer(r"[\w-]+|\S", text)] + [(len(text), "")]
    words: list[str] = []
    while True:
        position, token = tokens[2 * len(words)]
        word = token.lower().replace("-", "_")
        if not re.fullmatch(r"\w+", word):
            refuse(position, "a transform's name is missing. Write one such as vmap, or vmap(grad).")
        if word not in NAMES:
            refuse(position, f"unknown transform {token!r}.{suggest_choices(word, NAMES)}")
        if len(words) == MAX_STEPS:
            refuse(position, f"a transform has at most {MAX_STEPS} steps.")
        if words and "export" in (word, *words):
            refuse(position, "export does not compose with other transforms. Give it by itself.")
        words.append(word)
        if tokens[2 * len(words) - 1][1] != "(":
            break
    expected = [")"] * (len(words) - 1) + [""]
    for (position, token), wanted in zip(tokens[2 * len(words) - 1 :], expected, strict=False):
        if token != wanted:
            problem = "expected ')' here." if wanted else f"unexpected {token!r}."
            refuse(position, f"{problem} Nest transforms as in vmap(grad), and put commas between them.")
    return words


def transform_names(names: Iterable[str]) -> tuple[str, ...]:
    """Check a user's list, in which `all` stands for every column. An empty list means the default ones."""
    found: list[str] = []
    for name in names:
        found += TRANSFORMS if name.strip().lower() == "all" else [transform_named(name).name]
    return tuple(dict.fromkeys(found)) or DEFAULT_TRANSFORMS
