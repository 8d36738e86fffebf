"""The one vocabulary of causes: of a cell's verdict, of an error of torch's, and of a model's blocker."""

from enum import Enum


class Word(str, Enum):
    """An enum that prints, compares and is stored as its value."""

    def __str__(self) -> str:
        return str(self.value)


class Cause(Word):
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
