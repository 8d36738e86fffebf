"""The matrix as one web page that needs nothing else."""

import base64
import zlib
from collections.abc import Hashable
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from opmatrix.core.files import MEGABYTE, read_text
from opmatrix.core.matrix import Matrix
from opmatrix.core.measured import describe_samples
from opmatrix.core.resources import bundled
from opmatrix.core.rule import Cell
from opmatrix.core.transforms import TRANSFORMS
from opmatrix.core.verdict import Verdict
from opmatrix.core.version import __version__
from opmatrix.report.templating import render
from opmatrix.report.wording import CAUSE_MEANINGS, describe_basis, describe_selection, remedy_for

T = TypeVar("T", bound=Hashable)

_SCRIPTS = ("data.js", "view.js", "plot.js", "table.js", "evidence.js", "main.js")


class _Pool(Generic[T]):
    """Numbers each distinct value. Thousands of cells share a few hundred verdicts."""

    def __init__(self) -> None:
        self.numbers: dict[T, int] = {}

    def number(self, value: T) -> int:
        return self.numbers.setdefault(value, len(self.numbers))


def render_html(matrix: Matrix, template: Path | None = None) -> str:
    """docs/web-page.md lists the variables that a user's own `template` gets."""
    context = {
        "matrix": matrix,
        "basis": matrix.basis,
        "rests_on": describe_basis(matrix.basis),
        "selection": describe_selection(matrix),
        "transforms": [TRANSFORMS[name] for name in matrix.transforms],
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
    looks = _Pool[tuple[object, ...]]()
    kernels = _Pool[tuple[str, ...]]()
    verdicts = _Pool[Verdict | None]()
    verdicts.number(None)
    shares = matrix.shares()
    rows, evidence = [], []
    for row in matrix.rows:
        cells = [row.cells[transform] for transform in matrix.transforms]
        shown = [looks.number(_look(cell)) for cell in cells]
        searched = [kernels.number(cell.verdict.kernels) for cell in cells]
        rows.append((row.name, row.usage, shares[row.name], shown, searched))
        evidence.append([_evidence(cell, verdicts) for cell in cells])
    packed = zlib.compress(msgspec.json.encode({"verdicts": list(verdicts.numbers), "cells": evidence}), 4)
    return {
        "torch": matrix.basis.build.version,
        "weighted": matrix.weighted,
        "transforms": [(name, TRANSFORMS[name].meaning) for name in matrix.transforms],
        "causes": {
            cause.value: (meaning, remedy_for(cause, matrix.basis)) for cause, meaning in CAUSE_MEANINGS.items()
        },
        "looks": list(looks.numbers),
        "kernels": list(kernels.numbers),
        "rows": rows,
        "evidence": base64.b64encode(packed).decode(),
    }


def _look(cell: Cell) -> tuple[object, ...]:
    """All that drawing and filtering need to know of a cell."""
    verdict = cell.verdict
    return verdict.support, verdict.source, verdict.cause, verdict.partial, bool(verdict.conditions), cell.disagrees


def _evidence(cell: Cell, verdicts: _Pool[Verdict | None]) -> tuple[object, ...]:
    measurement, exemption = cell.measurement, cell.exemption
    numbers = (verdicts.number(cell.verdict), verdicts.number(cell.measured), verdicts.number(cell.declared))
    if not (exemption or (measurement and (measurement.failure or measurement.note))):
        return numbers
    samples = describe_samples(measurement) if measurement else ""
    exempted = exemption and (exemption.support, exemption.reason, exemption.place, exemption.link)
    return *numbers, samples, measurement.note if measurement else "", cell.repro, exempted
