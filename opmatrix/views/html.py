"""The matrix as one web page that needs nothing else."""

from pathlib import Path

import msgspec

from opmatrix.analysis.phrases import describe_basis
from opmatrix.model.matrix import Matrix
from opmatrix.model.names import Names
from opmatrix.model.transforms import transform_named
from opmatrix.system.files import MEGABYTE, read_text
from opmatrix.system.resources import bundled
from opmatrix.system.text import printable
from opmatrix.system.version import __version__
from opmatrix.views.html_data import page_data
from opmatrix.views.templating import render
from opmatrix.views.wording import describe_selection, describe_weighing

_SCRIPTS = ("data.js", "search.js", "view.js", "plot.js", "table.js", "evidence.js", "main.js")


def render_html(
    matrix: Matrix, template: Path | None = None, whole: Matrix | None = None, names: Names | None = None
) -> str:
    """The totals are those of `matrix`, and the search reaches all of `whole`, whose first columns are the same.

    docs/web-page.md lists the variables that a user's own `template` gets.
    """
    whole = whole or matrix
    context = {
        "matrix": matrix,
        "basis": matrix.basis,
        "rests_on": describe_basis(matrix.basis),
        "selection": describe_selection(matrix),
        "weighing": describe_weighing(matrix),
        "transforms": [transform_named(name) for name in matrix.transforms],
        "columns": [transform_named(name) for name in whole.transforms],
        "summary": matrix.summary(),
        "version": __version__,
        "data": _script_safe_json(page_data(matrix, whole, names)),
        "style": _asset("style.css"),
        "script": "\n".join(map(_asset, _SCRIPTS)),
    }
    return printable(render("report.html.j2", context, override=template, html=True))


def _asset(name: str) -> str:
    return read_text(bundled("templates") / "page" / name, "part of the web page", MEGABYTE)


def _script_safe_json(value: object) -> str:
    """JSON without a `<`, so that no text in it can end the script element or open a comment."""
    return msgspec.json.encode(value).decode().replace("<", "\\u003c")
