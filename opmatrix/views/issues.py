"""Wrong results and other known issues as tables, with a row for each root cause."""

from collections.abc import Sequence

from opmatrix.analysis.roots import RootCause
from opmatrix.model.triggers import describe_trigger
from opmatrix.system.text import first_few
from opmatrix.views.page import Code, Column, Table, Text
from opmatrix.views.wording import code_list, without_implied

_OPERATORS_IN_BRIEF = 3
_TRANSFORMS_IN_FULL = 4


def _triggers(root: RootCause) -> list[str]:
    return list(map(describe_trigger, root.triggers)) or ["ordinary calls"]


def _example(root: RootCause) -> Text:
    failure = root.example.failure
    return (Code(failure.call), f": {failure.message}") if failure.call else failure.message


def brief_table(roots: Sequence[RootCause]) -> Table:
    """Wrong results, each with the simplest transform and one input that show it."""

    def row(root: RootCause) -> list[Text]:
        example = root.example
        trigger = f", with {describe_trigger(example.failure.trigger)}" if example.failure.trigger else ""
        operators = code_list(root.operators, _OPERATORS_IN_BRIEF)
        return [example.transform, "dtype" if root.only_dtype else "result", (*operators, trigger)]

    return Table(["Under", "Wrong", "In"], list(map(row, roots)))


def full_table(roots: Sequence[RootCause], note: str = "") -> Table:
    def row(root: RootCause) -> list[Text]:
        transforms = first_few(without_implied(root.transforms), _TRANSFORMS_IN_FULL)
        return [code_list(root.operators), transforms, "; ".join(_triggers(root)), _example(root)]

    return Table(["Operators", "Under", "With", Column("Example", "detail")], list(map(row, roots)), note)
