"""Reading torch's errors and warnings: what is missing, and in which kernel."""

import re
import traceback
from collections.abc import Iterable
from typing import NamedTuple

from opmatrix.model.causes import Cause


class Classification(NamedTuple):
    cause: Cause
    kernel: str | None
    """Such as `aten::bincount` or `aten::fill.Scalar`, when the message names one."""


ANY_KERNEL = r"\baten::\w+(?:\.\w+)?"
_KERNEL = r"(?P<kernel>(?:\w+::)?\w+(?:\.\w+)?)"
_NO_STORAGE = "data pointer of Tensor that doesn't have storage"
_CUDNN_FRAME = "flatten_parameters"
# The first match decides. The web page reads a pasted message with these too, so they must be valid in JavaScript.
MESSAGE_PATTERNS = (
    (Cause.OUT_OF_MEMORY, r"[Oo]ut of memory|can't allocate memory|std::bad_alloc|\b(?:OutOf)?MemoryError\b"),
    # SparseCPU and its like are layouts that a transform mishandles, not devices that lack a kernel.
    (Cause.OTHER, rf"Could not run '{_KERNEL}' with arguments from the '\w+CPU'"),
    (Cause.MISSING_KERNEL, rf"Could not run '{_KERNEL}' with arguments from the"),
    (Cause.MISSING_KERNEL, rf"operator '{_KERNEL}' is not currently (?:implemented|supported)"),
    (Cause.FALLBACK, rf"not yet implemented the (?:nested )?batching rule for {_KERNEL}"),
    (Cause.FALLBACK, rf"(?<![\w:.]){_KERNEL} hit the vmap fallback"),
    # These return a Python value, so no batching rule could be written.
    (Cause.DATA_DEPENDENT, r"rule not implemented for aten::(?:item|equal|allclose|is_nonzero|_local_scalar_dense)\b"),
    (Cause.DATA_DEPENDENT, r"vmap over torch\.(?:allclose|equal) isn't supported"),
    (Cause.NO_BATCHING_RULE, rf"Batching rule not implemented for {_KERNEL}"),
    (Cause.NO_FORWARD_AD, rf"forward AD with {_KERNEL} that does not support it"),
    (Cause.NO_DERIVATIVE, rf"derivative for '?(?:inplace version of )?{_KERNEL}(?:: \w+)?'? is not implemented"),
    (Cause.NO_DERIVATIVE, rf"function '{_KERNEL}' is not differentiable with respect to"),
    (Cause.NO_DERIVATIVE, r"no autograd formula was registered|marked with @once_differentiable"),
    (Cause.NO_DERIVATIVE, r"Double backwards is not supported|not currently support double backward"),
    (
        Cause.AUTOGRAD_FUNCTION,
        r"(?:use an?|use|custom) autograd\.Function|must implement (?:the (?:jvp|backward)|either)",
    ),
    (Cause.AUTOGRAD_FUNCTION, r"does not have vmap support|generate_vmap_rule=|autograd\.Function's vmap"),
    (Cause.RANDOMNESS, r"randomness error mode|random operations? inside of vmap|different inplace randomness"),
    (Cause.RANDOMNESS, r"same randomness with a batched tensor"),
    (Cause.MUTATION, rf"in-place operation \({_KERNEL}\) that would mutate a captured Tensor"),
    (Cause.MUTATION, r"would mutate a captured Tensor|running_mean or running_var"),
    (Cause.MUTATION, r"\(self, \*extra_args\) is not possible|out-of-place operators instead of"),
    # With cuDNN, a recurrent layer asks for the addresses of its weights. It reads no values.
    (Cause.OTHER, rf"{_NO_STORAGE} \(in {_CUDNN_FRAME}"),
    (Cause.DATA_DEPENDENT, r"data-dependent|calling \.item\(\)|(?:output|support) dynamic shape"),
    (Cause.DATA_DEPENDENT, r"differently shaped Tensor|DataDependentOutputException|DynamicOutputShapeException"),
    (Cause.DATA_DEPENDENT, rf"{_NO_STORAGE}|numpy\(\) (?:on Tensor|is not supported)"),
    (Cause.DATA_DEPENDENT, r"provide an explicit positive num_classes"),
    (Cause.MUTATION, r"leaf Variable that requires grad is being (?:used|modified) in"),
    (Cause.MUTATION, r"needed for gradient computation has been modified by an inplace"),
    (Cause.MUTATION, r"output with shape \[[\d, ]*\] doesn't match the broadcast shape"),  # in place, unbatched
    (Cause.NO_BATCHING_RULE, r"vmap over torch\.\w+ isn't supported|vmap: [Ww]e do not yet support"),
    (Cause.NO_BATCHING_RULE, r"NYI: .{0,80} inside (?:of )?vmap|does not yet have a batching rule"),
)

_DETAILS = re.compile(
    r"\(Triggered internally|Exception raised from|Note that forward AD|from user code:|Caused by: \("
    r"|Set TORCHDYNAMO_VERBOSE|Developer debug context"
)
_DYNAMO_CALL = re.compile(r"\w+ when making fake tensor call .*?\): got (\w+)\((['\"])(.*?)\2\)(?= |$)")
_REQUEST = re.compile(r",? please (?:file|report|open) an? (?:issue|bug)(?:(?!\. ).)*", re.IGNORECASE)
_BOILERPLATE = re.compile(
    r"(?:Please|Feel free to) (?:file|open)|If .*(?:file an? (?:issue|bug)|Facebook employee)|This could be because"
    r"|For more (?:details|information)|.*(?:TORCH_LOGS|TORCHDYNAMO_|is only available for these backends)"
)
_ADVISES = re.compile(r"\b(?:please|use|try|consider|instead|hint|did you mean|maybe you|you (?:need|can))\b", re.I)


def message_of(error: BaseException | str, functions: Iterable[str] = ()) -> str:
    """The whole text on one line. `functions` are those of a pasted traceback.

    Only the stack tells cuDNN's failure from that of `.numpy()`, so that is added.
    """
    if not isinstance(error, str):
        functions = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    text = " ".join((error if isinstance(error, str) else f"{type(error).__name__}: {error}").split())
    if _NO_STORAGE in text and _CUDNN_FRAME in functions:
        return text.replace(_NO_STORAGE, f"{_NO_STORAGE} (in {_CUDNN_FRAME}, for cuDNN)")
    return text


def classify(message: BaseException | str) -> Classification:
    """Pass the error itself where you have it."""
    text = message_of(message)
    named = re.search(ANY_KERNEL, text)
    for cause, pattern in MESSAGE_PATTERNS:
        if match := re.search(pattern, text):
            kernel = match.groupdict().get("kernel") or (named[0] if named else None)
            return Classification(cause, f"aten::{kernel}" if kernel and "::" not in kernel else kernel)
    return Classification(Cause.OTHER, named[0] if named else None)


def brief(error: BaseException | str, width: int = 400) -> str:
    """An error in whole sentences on one line: the first, then torch's own advice, then what else fits.

    Requests to file an issue, debugging switches and source locations are left out.
    """
    text = _DYNAMO_CALL.sub(r"\1: \3", message_of(error), count=1)  # it lists the arguments before the real error
    text = re.sub(r'"[^"\s]*/(aten|torch)/', r'"\1/', _DETAILS.split(text[: 20 * width])[0].strip())
    first, *rest = re.split(
        r"(?<=[.?!])(?<!\.\.\.)(?<!\b[Ee]\.g\.)(?<!\bi\.e\.) (?=[A-Z'`]|consider)|(?<=\w\.)(?=If )", text
    )
    sentences = [first, *(sentence for sentence in rest if not _BOILERPLATE.match(sentence))]
    sentences = [_without_request(sentence) for sentence in sentences]
    sentences[1:] = (sentence for sentence in sentences[1:] if not sentence.endswith(":."))  # only its label is left
    if len(sentences[0]) > width:
        start = sentences[0][: width - 3]
        return (start.rpartition(" ")[0] if " " in start[width // 2 :] else start) + "..."
    kept, room = [], width + 1
    for index in sorted(range(len(sentences)), key=lambda index: index > 0 and not _ADVISES.search(sentences[index])):
        if len(sentences[index]) < room:
            kept.append(index)
            room -= len(sentences[index]) + 1
    return " ".join(sentences[index] for index in sorted(kept))


def _without_request(sentence: str) -> str:
    shorter = _REQUEST.sub("", sentence)
    return sentence if shorter == sentence else shorter.rstrip(". ") + "."
