"""Wrong results and other known issues as tables, with a row for each root cause."""

from collections.abc import Sequence

from opmatrix.analysis.roots import RootCause
from opmatrix.model.triggers import describe_trigger
from opmatrix.system.text import first_few
from opmatrix.views.page import Code, Column, Table
from opmatrix.views.wording import code_list, without_implied

_OPERATORS_IN_BRIEF = 2
_TRANSFORMS_IN_BRIEF = 3


def describe_triggers(root: RootCause, most: int) -> str:
    return first_few(list(map(describe_trigger, root.triggers)), most) or "ordinary calls"


def describe_example(root: RootCause) -> tuple[str | Code, ...]:
    """The call that shows a root cause best, and what happens."""
    failure = root.example.failure
    return (Code(failure.call), f": {failure.message}") if failure.call else (failure.message,)


def brief_table(roots: Sequence[RootCause]) -> Table:
    rows = [
        [
            code_list(root.operators, _OPERATORS_IN_BRIEF),
            first_few(without_implied(root.transforms), _TRANSFORMS_IN_BRIEF),
            describe_triggers(root, 1),
        ]
        for root in roots
    ]
    return Table(["Operators", "Under", "With"], rows)


def full_table(roots: Sequence[RootCause], note: str = "") -> Table:
    rows = [
        [
            code_list(root.operators),
            ", ".join(without_implied(root.transforms)),
            describe_triggers(root, len(root.triggers)),
            describe_example(root),
        ]
        for root in roots
    ]
    return Table(["Operators", "Under", "With", Column("Example", "detail")], rows, note)
