"""The phrases that every view shares, above all those for a fault. All are plain text, for the view to escape."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache

from msgspec import Struct

from opmatrix.model.causes import Cause, Scope, describe_trigger
from opmatrix.model.faults import Fault, Kind, Occurrence, builds_on, complexity
from opmatrix.model.matrix import CHOSEN, Basis, Matrix, remedy_for
from opmatrix.model.records import LAST_RESORT, Failure
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import TRANSFORMS, Step, composition, transform_named
from opmatrix.model.verdict import Source, Support
from opmatrix.system.text import percent, plural
from opmatrix.views.page import Code, with_code

_NOT_IN_THE_SNAPSHOT = "the snapshot lacks these runs; drop --snapshot to measure the installed torch."


class Words(Struct, frozen=True):
    """How a reader is told of one cause."""

    label: str
    """A few words that name it."""
    meaning: str
    """A clause about the operator or the call."""
    need: str = ""
    """What PyTorch needs in order to be rid of it."""


CAUSE_WORDS = {
    Cause.EXEMPT: Words("exempt", "decided by an exemption", "exempted as No"),
    Cause.FACTORY: Words("factory", "a factory, with no tensor to transform"),
    Cause.WRONG_RESULT: Words("wrong result", "runs, and silently gives a wrong result", "correct results"),
    Cause.CRASH: Words("crash", "crashes the process", "no crash"),
    Cause.MISSING_KERNEL: Words("missing kernel", "has no kernel on this device", "device kernel"),
    Cause.RAISES: Words("raises", "raises an error", "no error"),
    Cause.FALLBACK: Words("slow fallback", "works only through the slow per-sample fallback", "batching rule"),
    Cause.NOT_DIFFERENTIABLE: Words("not differentiable", "has nothing to differentiate"),
    Cause.PASSED: Words("passed", "passed on every conclusive sample"),
    Cause.XFAIL: Words("xfail", "PyTorch's test is expected to fail", "passing test"),
    Cause.SKIP: Words("skip", "PyTorch's test is skipped"),
    Cause.NO_FORWARD_AD: Words("no forward AD", "has no forward-mode formula", "forward formula"),
    Cause.NO_BATCHING_RULE: Words("no batching rule", "has no batching rule", "batching rule"),
    Cause.NO_DERIVATIVE: Words("no derivative", "has no derivative formula", "derivative"),
    Cause.RANDOMNESS: Words("randomness", "draws random numbers", "batched randomness"),
    Cause.MUTATION: Words("mutation of captured or unbatched state", "writes to a shared tensor", "no mutation"),
    Cause.DATA_DEPENDENT: Words("data-dependent control flow or shape", "reads tensor values", "no data dependence"),
    Cause.AUTOGRAD_FUNCTION: Words("autograd.Function without transform support", "uses an older autograd.Function"),
    Cause.FAST_PATH: Words("fast path", "takes an inference fast path that transforms do not support"),
    Cause.OUT_OF_MEMORY: Words("out of memory", "ran out of memory"),
    Cause.OTHER: Words("error", "raises an error"),
    Cause.TESTED: Words("tested", "PyTorch's test runs it"),
    Cause.NO_OPINFO: Words("no OpInfo", "has no OpInfo, so no samples"),
    Cause.UNTESTED: Words("untested", "neither a test nor a run decides it"),
    Cause.UNRESOLVED: Words("unresolved", "a skip-list entry could not be evaluated"),
    Cause.TIMEOUT: Words("timeout", "the run timed out"),
}
"""The one table of words for causes. Every command, the page and the tracker read it."""

KIND_HEADINGS = {
    Kind.WRONG_VALUE: "Wrong values",
    Kind.CRASH: "Crashes",
    Kind.NAN: "NaN",
    Kind.FAILS: "Fails",
    Kind.DECLARED: "Declared No",
    Kind.SLOW: "Slow",
    Kind.CORNER_VALUE: "Wrong values in corners",
    Kind.CORNER: "Corners",
    Kind.CONSTANT_INPUT: "Derivatives by constants",
    Kind.DTYPE: "Wrong dtypes",
    Kind.BY_DESIGN: "By design",
}
KIND_MEANINGS = {
    Kind.WRONG_VALUE: "The call returns a wrong number or shape, or a derivative of zero, with no error.",
    Kind.CRASH: "The call ends the process.",
    Kind.NAN: "The call returns NaN, with no error, where the true result is finite.",
    Kind.FAILS: "The call works without the transform, and raises an error under it.",
    Kind.DECLARED: "PyTorch's tests or an exemption say No. No run has shown it.",
    Kind.SLOW: "The result is right, but a kernel has no batching rule, so vmap loops over the batch.",
    Kind.CORNER_VALUE: "An unusual option or input gives a wrong number or shape, with no error.",
    Kind.CORNER: "An unusual option or input raises, crashes, gives NaN or makes vmap loop.",
    Kind.CONSTANT_INPUT: "The derivative by an input that autograd treats as a constant is wrong, with no error.",
    Kind.DTYPE: "The result or its derivative has another dtype than without the transform.",
    Kind.BY_DESIGN: "The transform cannot or will not support the call, and says so with an error.",
}
_VERBS = {
    Kind.WRONG_VALUE: ("gives a wrong value", "give wrong values"),
    Kind.CRASH: ("crashes", "crash"),
    Kind.NAN: ("gives NaN", "give NaN"),
    Kind.FAILS: ("raises", "raise"),
    Kind.DECLARED: ("is declared No", "are declared No"),
    Kind.SLOW: ("falls back to a loop", "fall back to a loop"),
    Kind.CONSTANT_INPUT: ("gives a wrong derivative", "give wrong derivatives"),
    Kind.DTYPE: ("gives another dtype", "give another dtype"),
}
"""For each `Occurrence.effect`, what one operator does, and what several do."""
_NAMES_IN_A_TITLE = 2
NO_LOOP = " with no loop"
"""What follows the name of a `fast_` column where it is not folded into its parent."""
AUTOGRAD_TOO = "ordinary autograd too"
"""The mark of a fault that is no gap of `torch.func`."""

Phrase = tuple[str | Code, ...]
"""Words with code in them. It is a `Text`, and an empty one is false."""


class FaultWords(Struct, frozen=True):
    """What every view says of a fault. `title` and `condition` together make a sentence, without a full stop."""

    operators: tuple[str, ...]
    """The short names of the operators for which all of these words hold, the example's first."""
    verb: str
    """Such as `raises` or `give wrong values`."""
    under: Phrase
    """Such as `in forward mode`, or `under vmap`. It names only the simplest of the selected transforms."""
    condition: Phrase
    """Such as "when `max_norm` is set". It is empty if every call fails."""
    also: tuple[str, ...]
    """The other operators that have the fault, in a milder form or under another condition."""
    transforms: tuple[str, ...]
    """Every transform under which it shows, by torch.func's names."""
    call: str
    message: str
    """The error, or how the result differs from its reference."""
    helps: tuple[str, ...]
    """Some of `fixed in 2.15.0` and `polyfill`."""
    autograd: bool

    @property
    def title(self) -> Phrase:
        """Such as "`F.layer_norm` gives a wrong value under `hessian`"."""
        return (*listed(self.operators, _NAMES_IN_A_TITLE), f" {self.verb} ", *self.under)

    def shared_by(self, most: int) -> Phrase:
        """A sentence that names up to `most` of all its operators, unless the title names them all."""
        names = [*self.operators, *self.also]
        is_cut = self.also or len(self.operators) > _NAMES_IN_A_TITLE + 1
        return (f"Shared by {len(names):,} operators: ", *listed(names, most), ".") if is_cut else ()

    @property
    def sentence(self) -> Phrase:
        """The title, the condition and the mark for ordinary autograd."""
        condition = (" ", *self.condition) if self.condition else ()
        return (*self.title, *condition, *([f" ({AUTOGRAD_TOO})"] if self.autograd else []))


def fault_words(fault: Fault) -> FaultWords:
    example, alike = fault.example, fault.like_example()

    def transforms_of(operator: str) -> list[str]:
        places = [found for found in alike.occurrences if found.operator == operator]
        names = [found.transform for found in places if found.selected] or [found.transform for found in places]
        return simplest_transforms(sorted(names, key=complexity))

    simplest = transforms_of(example.operator)
    others = [name for name in alike.operators if name != example.operator and {*simplest} <= {*transforms_of(name)}]
    named = [example.operator, *others]
    helps = {f"fixed in {fault.fixed_in}": fault.fixed_in, "polyfill": example.polyfills}
    # A test that forbids the fallback says nothing of whether the call works with it.
    only_fast = not example.measured and transform_named(example.transform).forbids_fallback
    return FaultWords(
        operators=tuple(map(short_operator, named)),
        verb=describe_effect(example, several=bool(others)),
        under=(*under(simplest), NO_LOOP) if only_fast else under(simplest),
        condition=describe_condition(example.failure),
        also=tuple(short_operator(name) for name in fault.operators if name not in named),
        transforms=tuple(func_names(fault.transforms)),
        call=example.failure.call.replace("torch.nn.functional.", "F."),
        message=example.failure.message,
        helps=tuple(words for words, holds in helps.items() if holds),
        autograd=fault.autograd,
    )


def describe_effect(found: Occurrence, several: bool = False) -> str:
    """What one operator does there, such as `raises`, or what several do."""
    if found.measured and found.failure.reason is Cause.NOT_DIFFERENTIABLE:
        return f"silently {'have' if several else 'has'} a zero derivative"
    return _VERBS[found.effect][several]


def describe_condition(failure: Failure) -> Phrase:
    """When a call fails. A run that established no condition gives only the edge input, or that some call passed."""
    if failure.when:
        return ("when ", *with_code(failure.when))
    if failure.trigger == "constant_input":
        return ("by an input that autograd treats as a constant",)
    if failure.trigger:
        return (f"with {describe_trigger(failure.trigger)}",)
    if failure.scope is Scope.CORNER:
        return ("for some unusual arguments",)
    return ("for some arguments",) if failure.partial and failure.scope is None else ()


def fault_advice(fault: Fault, matrix: Matrix) -> tuple[str, ...]:
    """Sentences on how to get around a fault, with code in backticks, unless the table has only general advice."""
    from opmatrix.model.advice import advise_on_fault  # Its table is slow to read, and a summary needs none.

    advice = advise_on_fault(fault, next(row for row in matrix.rows if row.name == fault.example.operator))
    return advice.particulars if advice else ()


def describe_help(fault: Fault) -> list[str]:
    """Sentences on the release and the polyfill, with code in backticks. Each says only what a run has shown."""
    rules = fault.example.polyfills
    slowly = ", in a loop" if LAST_RESORT in rules else ""
    return [
        *([f"Fixed in torch {fault.fixed_in}."] if fault.fixed_in else []),
        *([f"It works inside `with opmatrix.polyfill():`{slowly}."] if rules else []),
    ]


def repro_command(fault: Fault, basis: Basis | None = None) -> str:
    """The command that prints this fault's script alone, or nothing if the operator's samples have not shown it."""
    example = fault.example
    if example.traced or not example.failure.call:
        return ""
    words = ["opmatrix", "explain", short_operator(example.operator), "--transforms", example.transform]
    return shlex.join([*words, *(_evidence_options(basis, example) if basis else []), "--fault", fault.id, "--repro"])


def _evidence_options(basis: Basis, example: Occurrence) -> list[str]:
    """The options with which another command finds the same measurement. A shipped one needs no torch."""
    settings = basis.settings
    polyfill = ["--polyfill"] if settings.polyfill else []
    is_shipped = basis.shipped and transform_named(example.transform).column in TRANSFORMS
    if snapshots := basis.snapshots or ([basis.build.release] if is_shipped else []):
        return [*(word for snapshot in snapshots for word in ("--snapshot", snapshot)), *polyfill]
    options = [
        ("--device", "" if basis.device == "cpu" else basis.device),
        ("--dtype", "" if basis.dtype == "float32" else basis.dtype),
        ("--compile-backend", settings.compile_backend),
        *(("--import", module) for module in settings.imports),
        *(("--opinfos", source) for source in settings.opinfos),
    ]
    flags = [flag for flag, holds in (("--thorough", settings.thorough), ("--edges", example.failure.trigger)) if holds]
    return [*(word for option, value in options if value for word in (option, value)), *flags, *polyfill]


def short_operator(name: str) -> str:
    """`F.layer_norm` for `nn.functional.layer_norm`. Every command takes both."""
    return f"F.{name.removeprefix('nn.functional.')}" if name.startswith("nn.functional.") else name


@cache
def func_name(transform: str) -> str:
    """torch.func's name for a column: `vmap(grad)` for `vmapvjp` and for `fast_vmapvjp`. Every command takes it."""
    name = transform_named(transform).runner
    steps = transform_named(name).steps
    if name != "".join(step.value for step in steps):  # It is written in torch.func's names already.
        return name
    return composition(["grad" if step is Step.VJP else step.value for step in steps])


def func_names(transforms: Iterable[str]) -> list[str]:
    """Each name once, so that a `fast_` column is folded into its parent."""
    return list(dict.fromkeys(map(func_name, transforms)))


def simplest_transforms(transforms: Iterable[str]) -> list[str]:
    """torch.func's names, without those that build on another: `vmap` stands for `vmap(grad)` too."""
    names = list(dict.fromkeys(transform_named(name).runner for name in transforms))

    def is_implied(name: str) -> bool:
        return any(builds_on(name, other) and not builds_on(other, name) for other in names)

    return func_names(name for name in names if not is_implied(name))


def under(simplest: Sequence[str]) -> Phrase:
    """`in forward mode`, or `under vmap and jacrev`, for what `simplest_transforms` gives."""
    return ("in forward mode",) if list(simplest) == ["jvp"] else ("under ", *listed(simplest))


def listed(names: Sequence[str], most: int = 0) -> Phrase:
    """Names as code, as in `a, b and c` or `a, b and 3 more`. One more is named too, and 0 lists all."""
    if 0 < most < len(names) - 1:
        return code_list(names, most)
    if len(names) < 2:
        return code_list(names)
    return (*code_list(names[:-1]), " and ", Code(names[-1]))


def describe_selection(matrix: Matrix) -> str:
    """One sentence on which operators a matrix holds, and how much of all usage they are."""
    basis, count = matrix.basis, len(matrix.rows)
    operators = f"{plural(count, 'operator')} ({basis.selection})"
    if basis.selection == f"top {count}":
        operators = f"The {count:,} most used operators" if count > 1 else "The most used operator"
    elif basis.selection == CHOSEN:
        operators = plural(count, "chosen operator")
    if not count:
        return f"{operators}."
    if not matrix.weighted:
        return f"{operators}, weighted equally, since {basis.ranking} gives them no weight."
    return f"{operators}: {percent(matrix.usage_share)} of all usage, ranked by {basis.ranking}."


def describe_weighing(matrix: Matrix) -> str:
    """One sentence on how far the usage shares go by each call's own form, or nothing."""
    if not matrix.by_call:
        return ""
    fell_back = max(tally.usage_by_operator for tally in matrix.summary().values())
    if fell_back >= 1:
        return "No call could be replayed, so 100% of usage takes its operator's cell."
    rest = f"up to {percent(fell_back)} could not be replayed, and take their operator's cell" if fell_back else ""
    return f"Calls weigh by the verdict of their own form; {rest or 'all were replayed'}."


def describe_usage(share: float) -> str:
    """An operator's share, or a dash if the ranking lacks it, which does not mean that it is unused."""
    return describe_share(share) if share else "-"


def name_transforms(transforms: Sequence[str], columns: Collection[str]) -> str:
    """A list of transforms, or a short phrase where they are all the columns or all those with vmap."""
    if len(transforms) == len(columns) > 2:
        return f"all {len(columns)} transforms"
    if len(transforms) > 3 and list(transforms) == [name for name in columns if "vmap" in name]:
        return f"all {len(transforms)} with vmap"
    return ", ".join(transforms)


def code_list(names: Sequence[str], most: int = 0) -> tuple[str | Code, ...]:
    """The first `most` names as code, and a count of the rest. 0 lists all."""
    shown = names[: most or None]
    parts = tuple(part for name in shown for part in (", ", Code(name)))[1:]
    return (*parts, f" and {len(names) - len(shown):,} more") if len(shown) < len(names) else parts


def describe_share(share: float) -> str:
    """One operator's share of usage. Most are far below the 0.1% at which `percent` stops."""
    return "<0.1%" if 0 < share < 0.0005 else percent(share)


def describe_disagreement(cell: Cell) -> str:
    """One sentence on a cell whose declarations and run disagree, or nothing."""
    if not (cell.disagrees and cell.declared and cell.measured):
        return ""
    return f"Declared {cell.declared.support.label}, but measured {cell.measured.support.label}: {cell.declared.detail}"


def advice_on_unknowns(matrix: Matrix) -> list[str]:
    """How to get an answer for the Unknown cells: a sentence for each of their causes."""
    counts: Counter[tuple[Cause, str]] = Counter()
    for row in matrix.rows:
        for cell in row.cells.values():
            cause = cell.verdict.cause
            if cell.verdict.support is Support.UNKNOWN and cell.verdict.source is Source.NONE:
                not_run = cause is Cause.UNTESTED and cell.measurement is None and matrix.basis.evidence != "declared"
                counts[cause, _NOT_IN_THE_SNAPSHOT if not_run else remedy_for(cause, matrix.basis)] += 1
    return [f"{plural(count, 'Unknown cell')} ({cause}): {remedy}" for (cause, remedy), count in counts.most_common()]
