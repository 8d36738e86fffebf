"""Reading torch's errors and warnings: what is missing, and in which kernel."""

import re
from typing import NamedTuple

from opmatrix.model.causes import Cause


class Classification(NamedTuple):
    cause: Cause
    kernel: str | None
    """Such as `aten::bincount` or `aten::fill.Scalar`, when the message names one."""


_KERNEL = r"(?P<kernel>(?:\w+::)?\w+(?:\.\w+)?)"
_PATTERNS = (
    (Cause.OUT_OF_MEMORY, r"[Oo]ut of memory|can't allocate memory|std::bad_alloc|\b(?:OutOf)?MemoryError\b"),
    (Cause.MISSING_KERNEL, rf"Could not run '{_KERNEL}' with arguments from the"),
    (Cause.MISSING_KERNEL, rf"operator '{_KERNEL}' is not currently (?:implemented|supported)"),
    (Cause.FALLBACK, rf"not yet implemented the (?:nested )?batching rule for {_KERNEL}"),
    (Cause.FALLBACK, rf"(?<![\w:.]){_KERNEL} hit the vmap fallback"),
    (Cause.NO_BATCHING_RULE, rf"Batching rule not implemented for {_KERNEL}"),
    (Cause.NO_FORWARD_AD, rf"forward AD with {_KERNEL} that does not support it"),
    (Cause.NO_DERIVATIVE, rf"derivative for '?{_KERNEL}(?:: \w+)?'? is not implemented"),
    (Cause.NO_DERIVATIVE, r"no autograd formula was registered|marked with @once_differentiable"),
    (Cause.AUTOGRAD_FUNCTION, r"autograd\.Function|must implement the (?:jvp|backward) "),
    (Cause.RANDOMNESS, r"randomness error mode|random operations? inside of vmap|different inplace randomness"),
    (Cause.MUTATION, rf"in-place operation \({_KERNEL}\) that would mutate a captured Tensor"),
    (Cause.MUTATION, r"would mutate a captured Tensor|running_mean or running_var"),
    (Cause.MUTATION, r"inplace arithmetic\(self, \*extra_args\)|out-of-place operators instead of"),
    (Cause.DATA_DEPENDENT, r"data-dependent|calling \.item\(\)|(?:output|support) dynamic shape"),
    (Cause.DATA_DEPENDENT, r"differently shaped Tensor|DataDependentOutputException|DynamicOutputShapeException"),
    (
        Cause.DATA_DEPENDENT,
        r"data pointer of Tensor that doesn't have storage|numpy\(\) (?:on Tensor|is not supported)",
    ),
    (Cause.MUTATION, r"leaf Variable that requires grad is being (?:used|modified) in"),
    (Cause.MUTATION, r"output with shape \[[\d, ]*\] doesn't match the broadcast shape"),  # in place, unbatched
    (
        Cause.NO_BATCHING_RULE,
        r"vmap over torch\.\w+ isn't supported|vmap: [Ww]e do not yet support|NYI: .* inside of vmap",
    ),
    (Cause.NO_BATCHING_RULE, r"NYI: .* inside vmap"),
)
ANY_KERNEL = r"\baten::\w+(?:\.\w+)?"


def classify(message: str) -> Classification:
    text = " ".join(message.split())  # pasted messages come wrapped
    named = re.search(ANY_KERNEL, text)
    for cause, pattern in _PATTERNS:
        if match := re.search(pattern, text):
            kernel = match.groupdict().get("kernel") or (named[0] if named else None)
            return Classification(cause, f"aten::{kernel}" if kernel and "::" not in kernel else kernel)
    return Classification(Cause.OTHER, named[0] if named else None)


def brief(error: BaseException | str, width: int = 240) -> str:
    """An error on one line, without the requests to file an issue and the source locations that torch appends."""
    text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    text = re.split(r"\s*(?:Please file|\(Triggered internally|Exception raised from|Note that forward AD)", text)[0]
    text = " ".join(re.sub(r'"[^"\s]*/(aten|torch)/', r'"\1/', text).split())
    return text if len(text) <= width else text[: width - 3].rstrip() + "..."
