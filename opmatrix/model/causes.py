"""The codes for why a cell, an error or a run turned out as it did, and for the edge input that showed it.

`views/wording.py` has the words for a `Cause`.
"""

from collections.abc import Iterable
from enum import Enum

from msgspec import Struct


class Word(str, Enum):
    """An enum that prints, compares and is stored as its value."""

    def __str__(self) -> str:
        return str(self.value)


class Cause(Word):
    """Why a cell has its verdict, why torch raised, or why a line of a model blocks a transform."""

    # What a run showed.
    WRONG_RESULT = "wrong_result"
    CRASH = "crash"
    MISSING_KERNEL = "missing_kernel"
    RAISES = "raises"
    FALLBACK = "fallback"
    NOT_DIFFERENTIABLE = "not_differentiable"
    PASSED = "passed"
    # What lies behind an error.
    NO_BATCHING_RULE = "no_batching_rule"
    NO_FORWARD_AD = "no_forward_ad"
    NO_DERIVATIVE = "no_derivative"
    RANDOMNESS = "randomness"
    MUTATION = "mutation"
    DATA_DEPENDENT = "data_dependent"
    AUTOGRAD_FUNCTION = "autograd_function"
    FAST_PATH = "fast_path"
    OUT_OF_MEMORY = "out_of_memory"
    OTHER = "other"
    # What is declared or exempted.
    EXEMPT = "exempt"
    FACTORY = "factory"
    XFAIL = "xfail"
    SKIP = "skip"
    TESTED = "tested"
    # Why a cell is Unknown.
    NO_OPINFO = "no_opinfo"
    UNTESTED = "untested"
    UNRESOLVED = "unresolved"
    TIMEOUT = "timeout"


FAILURES_WORST_FIRST = (Cause.WRONG_RESULT, Cause.CRASH, Cause.MISSING_KERNEL, Cause.RAISES, Cause.FALLBACK)


class Scope(Word):
    """Which calls of an operator a failure hits, widest first.

    A usual call is one with default options, or one that the shipped models make, transformed as people do.
    """

    ALWAYS = "always"
    COMMON = "common"
    """A usual call fails, though some other call passes."""
    CORNER = "corner"
    """Every usual call passes."""


class Severity(Word):
    """What is wrong with a result that came without an error, worst first."""

    VALUE = "value"
    """A wrong number or shape, or a derivative that is silently zero. Only this counts as a wrong result."""
    NAN = "nan"
    CONSTANT_INPUT = "constant_input"
    """The derivative by an input that autograd treats as a constant."""
    DTYPE = "dtype"


class Reference(Word):
    """What a transform's result was compared with."""

    LOOP = "a loop"
    AUTOGRAD = "ordinary autograd"
    FORWARD_MODE = "forward mode"
    DIFFERENCES = "finite differences"
    PLAIN_RUN = "a plain run"
    DOUBLE = "double precision"
    CPU = "the CPU"


class Reason(Word):
    """Why a run could not be compared with its reference in full."""

    TYPES_ONLY = "types_only"
    ROUNDING = "rounding"
    DELIBERATE = "deliberate"
    MODES_DIFFER = "modes_differ"
    UNSTEADY = "unsteady"
    SLIGHT = "slight"
    NOT_FINITE = "not_finite"
    EMPTY = "empty"
    RANDOM = "random"
    NOT_REPEATABLE = "not_repeatable"
    LAYOUT = "layout"
    SENSITIVE = "sensitive"
    REPEATED_INDICES = "repeated_indices"
    NO_REFERENCE = "no_reference"
    LOOP_FAILS = "loop_fails"
    ALIKE = "alike"
    NOT_REPRODUCED = "not_reproduced"
    PLAIN_FAILS = "plain_fails"
    TOO_LARGE = "too_large"
    REFERENCE_CRASHED = "reference_crashed"
    NO_SAMPLES = "no_samples"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    PROBE_FAILED = "probe_failed"


_CLAUSES = {
    Reason.TYPES_ONLY: "its values are random or uninitialised, so shapes and dtypes alone were compared",
    Reason.ROUNDING: "it differs from its reference by rounding only, and in double precision they agree",
    Reason.DELIBERATE: "the gradient is cut or redefined on purpose, so finite differences do not apply",
    Reason.MODES_DIFFER: "forward and reverse mode differ on purpose",
    Reason.UNSTEADY: "finite differences are unsteady here, as at a kink or a singularity",
    Reason.SLIGHT: "it differs from its reference by little more than rounding",
    Reason.NOT_FINITE: "the result is not finite, and its reference does no better",
    Reason.EMPTY: "the result has no elements",
    Reason.RANDOM: "it draws random numbers, which a reference cannot repeat",
    Reason.NOT_REPEATABLE: "two plain runs differ, as with uninitialised memory or randomness from outside torch",
    Reason.LAYOUT: "the result depends on the inputs' memory layout",
    Reason.SENSITIVE: "the result jumps when the inputs move by a rounding error",
    Reason.REPEATED_INDICES: "its indices repeat, so one write may hide another",
    Reason.NO_REFERENCE: "no reference could be computed",
    Reason.LOOP_FAILS: "a loop over the batch's slices fails too",
    Reason.ALIKE: "the members of its batch could not be made to differ",
    Reason.NOT_REPRODUCED: "a miss did not reproduce in a script",
    Reason.PLAIN_FAILS: "it fails without any transform",
    Reason.TOO_LARGE: "its Jacobian is too large to build",
    Reason.REFERENCE_CRASHED: "a reference call ended the process",
    Reason.NO_SAMPLES: "it has no samples that can be drawn",
    Reason.TIMEOUT: "a sample ran past the time limit, which --timeout raises",
    Reason.OUT_OF_MEMORY: "memory ran out, which says nothing of the operator; try fewer --jobs",
    Reason.PROBE_FAILED: "opmatrix itself raised an error, which says nothing of the operator",
}


def describe_reason(reason: Reason, detail: str = "") -> str:
    """A clause, without a capital or a full stop."""
    return _CLAUSES[reason] + (f" ({detail})" if detail else "")


class Family(Word):
    VALUES = "values"
    SHAPES = "shapes"
    DTYPES = "dtypes"
    LAYOUTS = "layouts"
    ARGUMENTS = "arguments"


class Trigger(Struct, frozen=True):
    """One way in which the probe changes a sample to look for known issues, and how a reader is told of it."""

    family: Family
    words: str


TRIGGERS = {
    "zero": Trigger(Family.VALUES, "an exact zero in the input"),
    "all_zero": Trigger(Family.VALUES, "an input of zeros"),
    "zero_target": Trigger(Family.VALUES, "exact zeros in a second argument, such as a target"),
    "ties": Trigger(Family.VALUES, "equal values in the input"),
    "whole_numbers": Trigger(Family.VALUES, "whole numbers in the input"),
    "identity": Trigger(Family.VALUES, "an identity matrix"),
    "singular": Trigger(Family.VALUES, "a singular matrix"),
    "wide_range": Trigger(Family.VALUES, "very large or very small values"),
    "more_dims": Trigger(Family.SHAPES, "an argument with one more dimension"),
    "fewer_dims": Trigger(Family.SHAPES, "an argument with one dimension less"),
    "zero_dim": Trigger(Family.SHAPES, "a 0-d tensor"),
    "equal_sizes": Trigger(Family.SHAPES, "sizes that coincide"),
    "vector_or_matrix": Trigger(Family.SHAPES, "equal sizes, and one dimension less in an argument"),
    "broadcast": Trigger(Family.SHAPES, "an argument that broadcasts"),
    "mixed_precision": Trigger(Family.DTYPES, "arguments of different precision"),
    "zero_dim_promotion": Trigger(Family.DTYPES, "a 0-d tensor of another precision"),
    "real_and_complex": Trigger(Family.DTYPES, "a real argument beside a complex one"),
    "real_and_integer": Trigger(Family.DTYPES, "an integer argument beside a floating one"),
    "complex": Trigger(Family.DTYPES, "complex inputs"),
    "conjugate_view": Trigger(Family.DTYPES, "a conjugate view passed to the transform"),
    "autocast": Trigger(Family.DTYPES, "autocast"),
    "transposed": Trigger(Family.LAYOUTS, "a transposed input"),
    "channels_last": Trigger(Family.LAYOUTS, "a channels-last input"),
    "conjugated": Trigger(Family.LAYOUTS, "a lazily conjugated input"),
    "sparse": Trigger(Family.LAYOUTS, "a sparse input"),
    "constant_input": Trigger(Family.ARGUMENTS, "a derivative by an input that autograd takes for a constant"),
    # No edge has this one. It marks a sample that fails in a worse way than the usual calls do.
    "unusual_call": Trigger(Family.ARGUMENTS, "an unusual call"),
}


def describe_trigger(code: str) -> str:
    """The words for a trigger. One that a later release added is shown by its code."""
    return TRIGGERS[code].words if code in TRIGGERS else code.replace("_", " ")


def describe_fallback(kernels: Iterable[str]) -> str:
    return f"no batching rule for {', '.join(kernels)}, so vmap loops."
