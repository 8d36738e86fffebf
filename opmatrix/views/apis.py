"""The funnel as text, CSV or Markdown."""

import msgspec
from msgspec import UnsetType

from opmatrix.analysis.apis import STAGES, ApisDocument
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import code_span, csv_text, markdown_table, markdown_text, one_line

_PUBLIC_BY = {
    "docs": "Public means listed in PyTorch's docs.",
    "introspection": "Public means by introspection: a public name with a docstring or an OpInfo. "
    "With --pytorch-root, PyTorch's docs decide.",
}


def _table(document: ApisDocument) -> tuple[list[str], list[list[object]], str]:
    """The header, rows and alignment of whichever of its three tables was asked for."""
    if not isinstance(document.names, UnsetType):
        return ["name", "usage"], [[each.name, each.usage] for each in document.names], "lr"
    if not isinstance(document.per_test, UnsetType):
        rows = [[name, *msgspec.structs.astuple(counts)] for name, counts in document.per_test.items()]
        return ["transform", "test", "yes", "no", "unknown"], rows, "llrrr"
    return ["stage", "count", "holds"], [[name, count, STAGES[name]] for name, count in document.funnel.items()], "lrl"


def _caption(document: ApisDocument) -> str:
    if isinstance(document.rests_on, UnsetType):
        return f"torch {document.torch} ({document.selection}). {_PUBLIC_BY[document.public_by]}"
    return f"{document.rests_on} Over the {document.funnel['tested']} OpInfo-tested operators ({document.selection})."


def apis_text(document: ApisDocument, terminal: Terminal) -> str:
    header, rows, align = _table(document)
    if isinstance(document.names, UnsetType):
        return f"{terminal.wrap(_caption(document))}\n\n{terminal.table(header, rows, align)}\n"
    # A list has a line for each name and nothing else, for `wc -l` and `grep`.
    if document.list not in ("need-opinfo", "ranking"):
        return "".join(f"{one_line(each.name)}\n" for each in document.names)
    width = max((len(each.name) for each in document.names), default=0)
    return "".join(f"{one_line(each.name):{width}}  {round(each.usage, 3)}\n" for each in document.names)


def apis_csv(document: ApisDocument) -> str:
    header, rows, _ = _table(document)
    return csv_text([header, *rows])


def apis_markdown(document: ApisDocument) -> str:
    header, rows, _ = _table(document)
    cells = [
        [code_span(str(first), in_table=True), *(markdown_text(str(cell), in_table=True) for cell in rest)]
        for first, *rest in rows
    ]
    return f"{markdown_text(_caption(document))}\n\n{markdown_table(header, cells)}"
