"""The calls that views/audit.py still makes, on the page model."""

from collections.abc import Sequence

from opmatrix.views import page
from opmatrix.views.page import Column

__all__ = ["Column", "Page", "Section"]


def Section(title: str, columns: Sequence[Column], rows: Sequence[Sequence[str]], note: str = "") -> page.Section:
    marked = [Column("detail", "detail") if column.name == "detail" else column for column in columns]
    return page.Section(title, [page.Table(marked, rows, note)])


def Page(
    title: str, opening: Sequence[str], sections: Sequence[page.Section], closing: Sequence[str] = ()
) -> page.Page:
    return page.Page(title, [page.lines(*opening), *sections, page.lines(*closing)])
