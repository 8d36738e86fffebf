"""Reading torch's errors and warnings: what is missing, and in which kernel."""

import re
from enum import Enum
from typing import NamedTuple


class Obstacle(str, Enum):
    FALLBACK = "fallback"
    NO_BATCHING_RULE = "no_batching_rule"
    NO_FORWARD_AD = "no_forward_ad"
    NO_DERIVATIVE = "no_derivative"
    RANDOMNESS = "randomness"
    MUTATION = "mutation"
    DATA_DEPENDENT = "data_dependent"
    AUTOGRAD_FUNCTION = "autograd_function"
    OTHER = "other"


class Diagnosis(NamedTuple):
    obstacle: Obstacle
    kernel: str | None
    """Such as `aten::bincount` or `aten::fill.Scalar`, when the message names one."""


_KERNEL = r"(?P<kernel>(?:\w+::)?\w+(?:\.\w+)?)"
_PATTERNS = (
    (Obstacle.FALLBACK, rf"not yet implemented the (?:nested )?batching rule for {_KERNEL}"),
    (Obstacle.FALLBACK, rf"(?<![\w:.]){_KERNEL} hit the vmap fallback"),
    (Obstacle.NO_BATCHING_RULE, rf"Batching rule not implemented for {_KERNEL}"),
    (Obstacle.NO_FORWARD_AD, rf"forward AD with {_KERNEL} that does not support it"),
    (Obstacle.NO_DERIVATIVE, rf"derivative for '?{_KERNEL}(?:: \w+)?'? is not implemented"),
    (Obstacle.NO_DERIVATIVE, r"no autograd formula was registered|marked with @once_differentiable"),
    (Obstacle.AUTOGRAD_FUNCTION, r"autograd\.Function|must implement the (?:jvp|backward) "),
    (Obstacle.RANDOMNESS, r"randomness error mode|random operations? inside of vmap|different inplace randomness"),
    (Obstacle.MUTATION, rf"in-place operation \({_KERNEL}\) that would mutate a captured Tensor"),
    (Obstacle.MUTATION, r"would mutate a captured Tensor|running_mean or running_var"),
    (Obstacle.MUTATION, r"inplace arithmetic\(self, \*extra_args\)|out-of-place operators instead of"),
    (Obstacle.DATA_DEPENDENT, r"data-dependent|calling \.item\(\)|(?:output|support) dynamic shape"),
    (Obstacle.DATA_DEPENDENT, r"differently shaped Tensor|DataDependentOutputException|DynamicOutputShapeException"),
    (
        Obstacle.DATA_DEPENDENT,
        r"data pointer of Tensor that doesn't have storage|numpy\(\) (?:on Tensor|is not supported)",
    ),
    (Obstacle.MUTATION, r"leaf Variable that requires grad is being (?:used|modified) in"),
    (Obstacle.MUTATION, r"output with shape \[[\d, ]*\] doesn't match the broadcast shape"),  # in place, unbatched
    (
        Obstacle.NO_BATCHING_RULE,
        r"vmap over torch\.\w+ isn't supported|vmap: [Ww]e do not yet support|NYI: .* inside of vmap",
    ),
    (Obstacle.NO_BATCHING_RULE, r"NYI: .* inside vmap"),
)
ANY_KERNEL = r"\baten::\w+(?:\.\w+)?"


def diagnose(message: str) -> Diagnosis:
    text = " ".join(message.split())  # pasted messages come wrapped
    named = re.search(ANY_KERNEL, text)
    for obstacle, pattern in _PATTERNS:
        if match := re.search(pattern, text):
            kernel = match.groupdict().get("kernel") or (named[0] if named else None)
            return Diagnosis(obstacle, f"aten::{kernel}" if kernel and "::" not in kernel else kernel)
    return Diagnosis(Obstacle.OTHER, named[0] if named else None)


def brief(error: BaseException | str, width: int = 240) -> str:
    """An error on one line, without the requests to file an issue and the source locations that torch appends."""
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    text = re.split(r"\s*(?:Please file|\(Triggered internally|Exception raised from|Note that forward AD)", text)[0]
    text = " ".join(re.sub(r'"[^"\s]*/(aten|torch)/', r'"\1/', text).split())
    return text if len(text) <= width else text[: width - 3].rstrip() + "..."
