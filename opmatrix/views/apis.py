"""The funnel as text, CSV or Markdown."""

from typing import Any

import msgspec
from msgspec import UnsetType

from opmatrix.analysis.apis import STAGES, ApisDocument
from opmatrix.system.text import csv_text, one_line
from opmatrix.views.page import Column, Page, Paragraph, Table

_PUBLIC_BY = {
    "docs": "Public means listed in PyTorch's docs.",
    "introspection": "Public means by introspection: a public name with a docstring or an OpInfo. "
    "With --pytorch-root, PyTorch's docs decide.",
}


def _table(document: ApisDocument) -> tuple[list[Column], list[list[Any]]]:
    """Whichever of its three tables was asked for."""
    if not isinstance(document.names, UnsetType):
        return [Column("name", "code"), Column("usage", "number")], [[row.name, row.usage] for row in document.names]
    if not isinstance(document.per_test, UnsetType):
        rows = [[name, *msgspec.structs.astuple(counts)] for name, counts in document.per_test.items()]
        counts = [Column(name, "number") for name in ("yes", "no", "unknown")]
        return [Column("transform", "code"), Column("test"), *counts], rows
    rows = [[name, count, STAGES[name]] for name, count in document.funnel.items()]
    return [Column("stage", "code"), Column("count", "number"), Column("holds")], rows


def apis_page(document: ApisDocument) -> Page:
    if isinstance(document.rests_on, UnsetType):
        caption = f"torch {document.torch} ({document.selection}). {_PUBLIC_BY[document.public_by]}"
    else:
        tested = document.funnel["tested"]
        caption = f"{document.rests_on} Over the {tested} OpInfo-tested operators ({document.selection})."
    columns, rows = _table(document)
    return Page("", [Paragraph(caption), Table(columns, [list(map(str, row)) for row in rows])])


def apis_lines(document: ApisDocument) -> str:
    """A list with a line for each name and nothing else, for `wc -l` and `grep`."""
    assert not isinstance(document.names, UnsetType)
    if document.list not in ("need-opinfo", "ranking"):
        return "".join(f"{one_line(row.name)}\n" for row in document.names)
    width = max((len(row.name) for row in document.names), default=0)
    counts = [(one_line(row.name), round(row.usage, 3 if row.usage < 100 else None)) for row in document.names]
    return "".join(f"{name:{width}}  {count}\n" for name, count in counts)


def apis_csv(document: ApisDocument) -> str:
    columns, rows = _table(document)
    return csv_text([[column.name for column in columns], *rows])
