"""The matrix as one web page that needs nothing else."""

import base64
import zlib
from collections.abc import Hashable
from pathlib import Path
from typing import TypeVar

import msgspec

from opmatrix.model.matrix import Matrix
from opmatrix.model.measured import describe_samples
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Source
from opmatrix.system.files import MEGABYTE, read_text
from opmatrix.system.resources import bundled
from opmatrix.system.version import __version__
from opmatrix.views.templating import render
from opmatrix.views.wording import CAUSE_MEANINGS, describe_basis, describe_selection, remedy_for

T = TypeVar("T", bound=Hashable)

_SCRIPTS = ("data.js", "view.js", "plot.js", "table.js", "evidence.js", "main.js")


class _Numbers(dict[T, int]):
    """Numbers each distinct value as it is first looked up. Most cells are alike."""

    def __missing__(self, value: T) -> int:
        number = self[value] = len(self)
        return number


def render_html(matrix: Matrix, template: Path | None = None) -> str:
    """docs/web-page.md lists the variables that a user's own `template` gets."""
    context = {
        "matrix": matrix,
        "basis": matrix.basis,
        "rests_on": describe_basis(matrix.basis),
        "selection": describe_selection(matrix),
        "transforms": [transform_named(name) for name in matrix.transforms],
        "summary": matrix.summary(),
        "version": __version__,
        "data": _script_safe_json(_page_data(matrix)),
        "style": _asset("style.css"),
        "script": "\n".join(map(_asset, _SCRIPTS)),
    }
    return render("report.html.j2", context, override=template, html=True)


def _asset(name: str) -> str:
    return read_text(bundled("templates") / "page" / name, "part of the web page", MEGABYTE)


def _script_safe_json(value: object) -> str:
    """JSON without a `<`, so that no text in it can end the script element or open a comment."""
    return msgspec.json.encode(value).decode().replace("<", "\\u003c")


def _page_data(matrix: Matrix) -> dict[str, object]:
    """What the table needs, as plain JSON, and the evidence, which is unpacked when a cell is first opened."""
    cells, looks, shares = _Numbers[Cell](), _Numbers[tuple[object, ...]](), matrix.shares()
    rows = [
        (row.name, row.usage, shares[row.name], [cells[row.cells[transform]] for transform in matrix.transforms])
        for row in matrix.rows
    ]
    shown = [(looks[_look(cell)], " ".join(cell.verdict.kernels)) for cell in cells]
    evidence = zlib.compress(msgspec.json.encode(list(map(_evidence, cells))), 3)
    return {
        "torch": matrix.basis.build.version,
        "weighted": matrix.weighted,
        "transforms": [(name, transform_named(name).meaning) for name in matrix.transforms],
        "causes": {cause.value: (text, remedy_for(cause, matrix.basis)) for cause, text in CAUSE_MEANINGS.items()},
        "looks": list(looks),
        "cells": shown,
        "rows": rows,
        "evidence": base64.b64encode(evidence).decode(),
    }


def _look(cell: Cell) -> tuple[object, ...]:
    """All that drawing and filtering need to know of a cell."""
    verdict = cell.verdict
    return verdict.support, verdict.source, verdict.cause, verdict.partial, bool(verdict.conditions), cell.disagrees


def _evidence(cell: Cell) -> dict[str, object]:
    measurement, exemption = cell.measurement, cell.exemption
    undecided = cell.verdict.source is Source.NONE and cell.verdict not in (cell.measured, cell.declared)
    decided = cell.measured is not None and cell.measured.source is Source.MEASURED
    return {
        "undecided": cell.verdict.detail if undecided else "",
        "exemption": exemption and (exemption.support, exemption.reason, exemption.place, exemption.link),
        "measured": cell.measured,
        # In the other cases, the verdict's own detail holds these two.
        "samples": describe_samples(measurement) if measurement and measurement.failure else "",
        "doubt": measurement.note if measurement and measurement.inconclusive and decided else "",
        "repro": cell.repro,
        "declared": cell.declared,
    }
