"""The matrix as one web page that needs nothing else."""

from pathlib import Path

from opmatrix.analysis.phrases import describe_basis
from opmatrix.model.matrix import Matrix
from opmatrix.model.transforms import transform_named
from opmatrix.system.files import MEGABYTE, read_text
from opmatrix.system.package import __version__, bundled
from opmatrix.system.text import printable
from opmatrix.views.html_data import PageData, page_data
from opmatrix.views.templating import render
from opmatrix.views.wording import describe_selection, describe_weighing

_SCRIPTS = ("data.js", "search.js", "view.js", "plot.js", "table.js", "evidence.js", "main.js")


def render_html(matrix: Matrix, template: Path | None = None, page: PageData | None = None) -> str:
    """docs/web-page.md lists the variables that a user's own `template` gets."""
    page = page or page_data(matrix, matrix)
    context = {
        "matrix": matrix,
        "basis": matrix.basis,
        "rests_on": describe_basis(matrix.basis),
        "selection": describe_selection(matrix),
        "weighing": describe_weighing(matrix),
        "transforms": [transform_named(name) for name in matrix.transforms],
        "columns": [transform_named(name) for name in page.columns],
        "summary": matrix.summary(),
        "version": __version__,
        "data": page.json,
        "style": _asset("style.css"),
        "script": "\n".join(map(_asset, _SCRIPTS)),
    }
    return printable(render("report.html.j2", context, override=template, html=True))


def _asset(name: str) -> str:
    return read_text(bundled("templates") / "page" / name, "part of the web page", MEGABYTE)
