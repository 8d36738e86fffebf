"""What an item or a comment says of a cell or a known issue, as one short line of Markdown."""

import re
from collections.abc import Iterable, Sequence

from opmatrix.analysis.roots import RootCause
from opmatrix.model.causes import Cause
from opmatrix.model.rule import Cell
from opmatrix.model.triggers import describe_trigger
from opmatrix.model.verdict import Support
from opmatrix.system.text import code_span, first_few, markdown_text, one_line
from opmatrix.tracker.failures import measured_failure
from opmatrix.views.wording import without_implied

DASH = " \N{EM DASH} "
_REASON_LENGTH = 160
_NAMES_IN_A_LIST = 5


def names(values: Sequence[str], most: int = _NAMES_IN_A_LIST) -> str:
    return first_few(values, most, code_span)


def triggers(codes: Iterable[str], most: int = 3) -> str:
    return markdown_text(first_few([describe_trigger(code) for code in codes], most))


def cell_reason(cell: Cell, *, terse: bool = False) -> str:
    verdict = cell.verdict
    if verdict.support is Support.YES:
        return "" if not verdict.exempt else "exempt" if terse else f"exempt: {markdown_text(_shorten(verdict.detail))}"
    if terse:
        return _cause(verdict.cause) if verdict.cause is Cause.WRONG_RESULT else ""
    head = _cause(verdict.cause) + (" (some arguments)" if verdict.partial else "")
    kernels = names(verdict.kernels)
    if kernels and verdict.cause is Cause.FALLBACK:
        return f"{head}: {kernels}"
    if failure := measured_failure(cell):
        # An error explains itself; a wrong result means little without its call.
        detail = code_span(_shorten(failure.message if failure.cause is Cause.RAISES else verdict.detail))
    else:
        detail = markdown_text(_shorten(verdict.detail))
    return head + (f": {detail}" if detail else "") + (f" ({kernels})" if kernels else "")


def issue_reason(root: RootCause, *, terse: bool = False) -> str:
    """What follows the name of the example's operator."""
    example = root.example
    when = f" with {triggers(root.triggers, 1 if terse else 3)}" if root.triggers else ""
    text = f"{_cause(root.cause)} under {names(without_implied(root.transforms), 1 if terse else 3)}{when}"
    if not terse:
        failure = example.failure
        detail = f"{failure.call}: {failure.message}" if root.cause is Cause.WRONG_RESULT else failure.message
        text += f": {code_span(_shorten(detail))}"
    others = [operator for operator in root.operators if operator != example.operator]
    return text + (f"; also in {names(others, 1 if terse else _NAMES_IN_A_LIST)}" if others else "")


def _cause(cause: Cause) -> str:
    return "**wrong result**" if cause is Cause.WRONG_RESULT else cause.replace("_", " ")


def _shorten(text: str) -> str:
    text = one_line(text)
    return text if len(text) <= _REASON_LENGTH else re.sub(r"\s+\S{0,30}$", "", text[:_REASON_LENGTH]) + "..."
