"""The matrix as one web page that needs nothing else. The layout of its data is private to templates/page/."""

import base64
import zlib
from collections.abc import Hashable
from pathlib import Path
from typing import TypeVar

import msgspec

from opmatrix.analysis.kernels import AFFIXES, FAMILIES
from opmatrix.model.advice import Advice, advise_on, advise_on_cell, describe_polyfills
from opmatrix.model.causes import Cause, describe_trigger
from opmatrix.model.faults import group_faults, occurrences_in, occurrences_of, root_of
from opmatrix.model.matrix import Matrix, Row, describe_basis, remedy_for
from opmatrix.model.names import Names
from opmatrix.model.records import Failure
from opmatrix.model.rule import Cell, describe_samples
from opmatrix.model.transforms import NAMES, transform_named
from opmatrix.model.verdict import Source
from opmatrix.system.files import MEGABYTE, read_text
from opmatrix.system.package import __version__, bundled
from opmatrix.system.text import printable
from opmatrix.views.templating import render
from opmatrix.views.wording import CAUSE_WORDS, describe_selection, describe_weighing

_SCRIPTS = ("data.js", "search.js", "view.js", "plot.js", "table.js", "evidence.js", "main.js")


class PageData(msgspec.Struct, frozen=True):
    columns: tuple[str, ...]
    json: str
    """The data. It holds no `<`, so that no text in it can end the script element or open a comment."""


def render_html(matrix: Matrix, page: PageData, template: Path | None = None) -> str:
    """The whole page. docs/web-page.md lists the variables that a user's own `template` gets."""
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


T = TypeVar("T", bound=Hashable)


class _Numbers(dict[T, int]):
    """Gives each distinct value a number when it is first looked up, so that the page stores it only once."""

    def __missing__(self, value: T) -> int:
        number = self[value] = len(self)
        return number


def page_data(matrix: Matrix, whole: Matrix, names: Names) -> PageData:
    """The JSON for the page's scripts. Totals come from `matrix`, and the search reaches all of `whole`."""
    text = msgspec.json.encode(_document(matrix, whole, names)).decode()
    return PageData(whole.transforms, text.replace("<", "\\u003c"))


def _document(matrix: Matrix, whole: Matrix, names: Names) -> dict[str, object]:
    """What the table needs, as plain JSON, and the evidence, which is unpacked when a cell is first opened."""
    looks, evidence = _Numbers[tuple[object, ...]](), _Evidence(whole)
    selected = {row.name: row for row in matrix.rows}
    shares = whole.shares() if whole.weighted else {}
    rows = [
        (
            row.name,
            row.usage,
            shares.get(row.name, 0) * whole.usage_share,
            [looks[_look(cell)] for cell in row.cells.values()],
            _kernels(row),
            row.name in selected and _yes_fractions(selected[row.name]),
        )
        for row in whole.rows
    ]
    return {
        "torch": matrix.basis.build.version,
        "ranking": matrix.basis.ranking,
        "weighted": matrix.weighted,
        "transforms": [
            (name, transform_named(name).meaning, transform_named(name).column) for name in whole.transforms
        ],
        "selected": len(matrix.transforms),
        "causes": {
            cause.value: (words.meaning, remedy_for(cause, matrix.basis)) for cause, words in CAUSE_WORDS.items()
        },
        "looks": list(looks),
        "rows": rows,
        "search": _search_tables(names),
        "evidence": evidence.packed([selected.get(row.name, row) for row in whole.rows]),
    }


def _look(cell: Cell) -> tuple[object, ...]:
    """All that drawing and filtering need to know of a cell, in the order of `makeLook`."""
    verdict = cell.verdict
    wrong_at_edges = any(issue.cause is Cause.WRONG_RESULT for issue in verdict.issues)
    flags = (
        verdict.partial,
        verdict.support and verdict.conditions,
        cell.disagrees,
        verdict.by_design,
        verdict.drops_derivative,
        cell.polyfills,
        verdict.issues and not wrong_at_edges,
        wrong_at_edges,
    )
    return verdict.support, verdict.source, verdict.cause, *map(bool, flags)


def _yes_fractions(row: Row) -> list[float]:
    """The fraction of an operator's calls that pass, under each selected transform."""
    fractions = (sum(group.fraction for group in row.calls(name) if group.cell.verdict.support) for name in row.cells)
    return [round(fraction, 6) if fraction % 1 else int(fraction) for fraction in fractions]


def _kernels(row: Row) -> dict[str, list[int]]:
    """The columns in which each kernel was met, whatever decides the cell."""
    found: dict[str, list[int]] = {}
    for column, cell in enumerate(row.cells.values()):
        kernels = list(cell.verdict.kernels)
        if run := cell.measurement:
            kernels += [*run.kernels, *(failure.kernel for failure in run.failures)]
        for kernel in dict.fromkeys(filter(None, kernels)):
            found.setdefault(kernel, []).append(column)
    return found


def _search_tables(names: Names) -> dict[str, object]:
    """The spellings that `explain` accepts, but for those that the search finds in a row's own name."""
    spellings: dict[str, str] = {}
    for spelling in names.spellings:
        word = spelling.rpartition(".")[2].lower()
        row = names.resolve(spelling) or names.resolve(f"aten::{spelling}")
        if row and row.rpartition(".")[2].lower() != word:
            spellings.setdefault(word, row)
    return {
        "spellings": sorted(spellings.items()),
        "families": [(pattern, list(map(names.resolve, members))) for pattern, members in FAMILIES.items()],
        "affixes": [pattern.pattern for pattern in AFFIXES],
        "transforms": [(name, transform_named(name).column) for name in NAMES],
    }


class _Evidence:
    def __init__(self, whole: Matrix) -> None:
        self._whole = whole
        self._advice = _Numbers[Advice | None]()
        self._scripts = _Numbers[str]()
        self._operators = {fault.root: fault.operators for fault in group_faults(occurrences_in(whole))}

    def packed(self, replayed: list[Row]) -> str:
        """`replayed` are the rows again, with the forms of their calls where the selection has them."""
        cells = _Numbers[bytes]()
        rows = [
            [cells[msgspec.json.encode(self._cell(row, name, forms))] for name in self._whole.transforms]
            for row, forms in zip(self._whole.rows, replayed, strict=True)
        ]
        document = {
            "rows": rows,
            "cells": list(map(msgspec.Raw, cells)),
            "advice": [advice and (advice.meaning, advice.sentences, advice.code) for advice in self._advice],
            "scripts": list(self._scripts),
        }
        return base64.b64encode(zlib.compress(msgspec.json.encode(document), 6)).decode()

    def _cell(self, row: Row, transform: str, forms: Row) -> dict[str, object]:
        cell = row.cells[transform]
        run, exemption = cell.measurement, cell.exemption
        advice = advise_on_cell(cell, row, transform)
        if run and run.failure and not advice:  # An exemption says Yes, but the call fails all the same.
            advice = advise_on(run.failure, row, transform)
        decided = cell.measured is not None and cell.measured.source is Source.MEASURED
        fields = {
            "detail": "" if run and run.failure else (cell.measured if decided else cell.verdict).detail,  # type: ignore[union-attr]
            "failure": run and run.failure and self._failure(run.failure, row.name, advice),
            "advice": advice and [self._advice[advice]],
            "kernels": (cell.measured or cell.verdict).kernels,
            "conditions": (cell.measured or cell.verdict).conditions,
            "issues": [
                self._failure(issue, row.name, advise_on(issue, row, transform))
                for issue in (run.issues if run else ())
            ],
            "polyfill": _polyfill_for_issues(row.name, transform, cell),
            "withoutEdges": cell.without_edges,
            "calls": [
                (group.call, group.fraction, group.cell.verdict.support, group.cell.verdict.cause)
                for group in forms.groups.get(transform, ())
            ],
            "exemption": exemption
            and (exemption.support, exemption.kind, exemption.reason, exemption.place, exemption.link),
            "measured": cell.measured and (cell.measured.support, cell.measured.cause),
            "samples": run and describe_samples(run),
            "doubt": run.note if run and run.inconclusive and decided else "",
            "declared": cell.declared and (cell.declared.support, cell.declared.cause, cell.declared.detail),
        }
        return {name: value for name, value in fields.items() if value}

    def _failure(self, failure: Failure, operator: str, advice: Advice | None) -> dict[str, object]:
        others = [name for name in self._operators.get(root_of(failure), ()) if name != operator]
        return {
            "cause": failure.cause,
            "call": failure.call + (f" (variant {failure.variant})" if failure.variant else ""),
            "message": failure.message,
            "trigger": describe_trigger(failure.trigger),
            "origin": failure.origin,
            "advice": self._advice[advice],
            "script": self._scripts[failure.repro],
            "others": others[:5],
            "more": len(others[5:]),
        }


def _polyfill_for_issues(operator: str, transform: str, cell: Cell) -> str:
    """For a Yes, a sentence if the polyfill mends all its known issues."""
    rules = [found.polyfills for found in occurrences_of(operator, transform, cell)] if cell.verdict.support else []
    return describe_polyfills(rules[0]) if rules and all(rules) else ""
