"""The matrix as one web page that needs nothing else. The layout of its data is private to templates/page/."""

import base64
import re
import zlib
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from opmatrix.analysis.kernels import AFFIXES, FAMILIES
from opmatrix.analysis.question import FILLERS, PHRASES, SHORTEST_QUOTE, TELLING_START, gist
from opmatrix.model.advice import (
    Advice,
    advice_table,
    advise_on_cell,
    advise_on_fault,
    describe_polyfills,
    polyfill_advice,
)
from opmatrix.model.causes import Cause
from opmatrix.model.checks import OLDEST_TORCH_WITH_POLYFILL
from opmatrix.model.faults import Fault, Kind, Occurrence, all_faults, is_corner, occurrences_in_row
from opmatrix.model.matrix import Matrix, Row, Tally, describe_basis, fold_columns, remedy_for
from opmatrix.model.messages import MESSAGE_PATTERNS
from opmatrix.model.names import Names
from opmatrix.model.patterns import code_patterns
from opmatrix.model.records import LAST_RESORT, minor_version
from opmatrix.model.rule import Cell, describe_samples
from opmatrix.model.transforms import NAMES, transform_named
from opmatrix.model.verdict import Source, Support
from opmatrix.system.files import MEGABYTE, read_text
from opmatrix.system.package import __version__, bundled
from opmatrix.system.text import printable
from opmatrix.views.page import Code, Column
from opmatrix.views.templating import render
from opmatrix.views.totals import describe_patterns, legend, tells_corners, totals_table
from opmatrix.views.wording import (
    CAUSE_WORDS,
    KIND_HEADINGS,
    KIND_MEANINGS,
    NO_LOOP,
    Phrase,
    describe_selection,
    describe_weighing,
    fault_words,
    func_name,
    repro_command,
    short_operator,
)

_SCRIPTS = ("data", "question", "search", "view", "plot", "table", "evidence", "faults", "main")
_OTHERS_NAMED = 5


class PageData(msgspec.Struct, frozen=True):
    columns: tuple[str, ...]
    json: str
    """The data. It holds no `<`, so that no text in it can end the script element or open a comment."""


def render_html(matrix: Matrix, page: PageData, template: Path | None = None) -> str:
    """The whole page. docs/web-page.md lists the variables that a user's own `template` gets."""
    summary = matrix.summary()
    context = {
        "matrix": matrix,
        "basis": matrix.basis,
        "rests_on": describe_basis(matrix.basis),
        "selection": describe_selection(matrix),
        "weighing": describe_weighing(matrix),
        "transforms": [transform_named(name) for name in matrix.transforms],
        "columns": [transform_named(name) for name in page.columns],
        "summary": summary,
        "bars": _bars(summary),
        "patterns": describe_patterns(matrix),
        "version": __version__,
        "data": page.json,
        "style": _asset("style.css"),
        "script": "\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
    }
    return printable(render("report.html.j2", context, override=template, html=True))


def _bars(summary: dict[str, Tally]) -> dict[str, object]:
    """The summary's table of totals, with a bar for its last column."""
    table = totals_table(summary)
    _, *headings, title = (column.name for column in table.columns if isinstance(column, Column))
    rows = []
    for name, (_, *counts, _) in zip(fold_columns(summary), table.rows, strict=True):
        usage, usual = summary[name].usage, summary[name].usage_usual
        works = usual if usual is not None and tells_corners(summary) else usage.yes
        track = {"works": works, "fails": 1 - works - usage.unknown, "unknown": usage.unknown}
        rows.append(_describe_column(name) | {"track": track, "counts": dict(zip(headings, counts, strict=True))})
    return {"title": title, "headings": headings, "rows": rows, "legend": legend(summary)}


def _describe_column(name: str) -> dict[str, object]:
    transform = transform_named(name)
    label = func_name(name) + (NO_LOOP if transform.forbids_fallback else "")
    return {"name": name, "label": label, "meaning": transform.meaning}


def _asset(name: str) -> str:
    return read_text(bundled("templates") / "page" / name, "part of the web page", MEGABYTE)


T = TypeVar("T", bound=Hashable)


class _Numbers(dict[T, int]):
    """Gives each distinct value a number when it is first looked up, so that the page stores it only once."""

    def __missing__(self, value: T) -> int:
        number = self[value] = len(self)
        return number


class _FoldedCell(NamedTuple):
    """What the page shows in one cell: a cell of the matrix, and what its `fast_` column adds."""

    transform: str
    cell: Cell
    failures: list[Occurrence]
    """Why it is a No, and why it is slow. What hits a usual call comes first."""
    issues: list[Occurrence]
    """The known issues, worst first."""


def _fold(row: Row, columns: dict[str, str]) -> list[_FoldedCell]:
    """`columns` maps each column of the page to its `fast_` column, or to nothing."""
    found: dict[str, list[Occurrence]] = {}
    for occurrence in occurrences_in_row(row):
        found.setdefault(occurrence.transform, []).append(occurrence)
    cells = []
    for name, fast in columns.items():
        cell, own = row.cells[name], found.get(name, [])
        # A `fast_` test that PyTorch expects to fail, where it expects the plain one to pass, has met the fallback.
        declared_slow = cell.unexempted.support is Support.YES
        slow = [one for one in found.get(fast, ()) if one.effect is Kind.SLOW or (declared_slow and not one.measured)]
        firsts = (next((one for one in ones if not one.failure.trigger), None) for ones in (own, slow))
        failures = sorted(filter(None, firsts), key=lambda one: is_corner(one.failure))
        issues = [one for one in (*own, *slow) if one.failure.trigger]
        cells.append(_FoldedCell(name, cell, failures, sorted(issues, key=lambda one: one.rank)))
    return cells


def page_data(matrix: Matrix, whole: Matrix, names: Names) -> PageData:
    """The JSON for the page's scripts. Totals come from `matrix`, and the search reaches all of `whole`."""
    text = msgspec.json.encode(_document(matrix, whole, names)).decode()
    return PageData(whole.transforms, text.replace("<", "\\u003c"))


def _document(matrix: Matrix, whole: Matrix, names: Names) -> dict[str, object]:
    """What the table needs, as plain JSON, and the faults and evidence, which are compressed."""
    folded = fold_columns(whole.transforms)
    columns = {name: folded.get(name, "") for name in (*fold_columns(matrix.transforms), *folded)}
    looks, messages = _Numbers[bytes](), _Numbers[str]()
    selected = {row.name: row for row in matrix.rows}
    shares = whole.shares() if whole.weighted else {}
    evidence, rows = _Evidence(matrix, whole), []
    for row in (*whole.rows, *whole.patterns):
        cells = _fold(row, columns)
        evidence.add(row, cells, selected.get(row.name, row))
        rows.append(
            (
                row.name,
                row.usage,
                shares.get(row.name, 0) * whole.usage_share,
                [looks[msgspec.json.encode(_look(cell))] for cell in cells],
                _kernels(row),
                [messages[message] for message in _messages(row)],
                row.name in selected and _working_fractions(selected[row.name]),
            )
        )
    return {
        "torch": matrix.basis.build.version,
        "ranking": matrix.basis.ranking,
        "weighted": matrix.weighted,
        "transforms": [
            _describe_column(name)
            | {"spellings": [name, transform_named(name).column, fast], "selected": name in matrix.transforms}
            for name, fast in columns.items()
        ],
        "causes": {
            cause.value: (words.meaning, remedy_for(cause, matrix.basis)) for cause, words in CAUSE_WORDS.items()
        },
        "kinds": [(kind, KIND_HEADINGS[kind], KIND_MEANINGS[kind]) for kind in Kind],
        "looks": list(map(msgspec.Raw, looks)),
        "rows": rows,
        "patterns": [code_patterns()[row.name] for row in whole.patterns],
        "patternsSelected": bool(matrix.patterns),
        "search": _search_tables(names, matrix.basis.build.release) | {"messages": list(messages)},
        "evidence": evidence.packed(),
    }


def _look(folded: _FoldedCell) -> dict[str, object]:
    """All that drawing and filtering need to know of a cell. `makeLook` in data.js gives it its words."""
    verdict, run = folded.cell.verdict, folded.cell.measurement
    wrong_issues = [one for one in folded.issues if one.effect is Kind.WRONG_VALUE]
    worst = next(iter(folded.failures or wrong_issues), None)
    fields = {
        "support": verdict.support,
        "source": verdict.source,
        "causes": [verdict.cause, *(one.failure.cause for one in folded.failures)],
        "failures": [(_effect(folded, one), one.failure.scope) for one in folded.failures],
        "issues": sorted({one.effect for one in folded.issues}),
        "partial": verdict.partial or any(one.failure.partial for one in folded.failures[:1]),
        "conditional": bool(verdict.support and verdict.conditions),
        "disagrees": folded.cell.disagrees,
        "inALoop": verdict.in_a_loop,
        "fixedIn": worst and worst.failure.fixed_in,
        "polyfill": worst and worst.polyfills and ("in a loop" if LAST_RESORT in worst.polyfills else "works"),
        "polyfilled": bool(verdict.support and run and run.rules),
    }
    return {name: value for name, value in fields.items() if value or name == "support"}


def _effect(folded: _FoldedCell, found: Occurrence) -> Kind:
    if found.transform != folded.transform:
        return Kind.SLOW
    return Kind.BY_DESIGN if found.by_design else found.effect


def _working_fractions(row: Row) -> list[float]:
    """The fraction of an operator's usage whose usual calls work, under each selected transform."""
    calls = map(row.calls, fold_columns(row.cells))
    fractions = (sum(group.fraction for group in groups if group.usually_works) for groups in calls)
    return [round(fraction, 6) if fraction % 1 else int(fraction) for fraction in fractions]


def _kernels(row: Row) -> list[str]:
    """The kernels that its runs met, whatever decides the cells."""
    kernels = [kernel for cell in row.cells.values() for kernel in cell.verdict.kernels]
    for run in filter(None, (cell.measurement for cell in row.cells.values())):
        kernels += [*run.kernels, *(failure.kernel for failure in run.failures)]
    return list(dict.fromkeys(filter(None, kernels)))


def _messages(row: Row) -> list[str]:
    """The errors of its runs, for a pasted one to be found by."""
    failures = (failure for cell in row.cells.values() if cell.measurement for failure in cell.measurement.failures)
    return list(dict.fromkeys(gist(failure.message) for failure in failures if failure.cause is Cause.RAISES))


def _search_tables(names: Names, torch: str) -> dict[str, object]:
    """The tables with which `explain` reads a question, but for the spellings that are part of a row's own name."""
    spellings: dict[str, str] = {}
    for spelling in names.spellings:
        word = spelling.rpartition(".")[2].lower()
        row = names.resolve(spelling) or names.resolve(f"aten::{spelling}")
        if row and row.rpartition(".")[2].lower() != word:
            spellings.setdefault(word, row)
    # A pasted message comes with no operator, transform or edge input, so conditions that need one cannot hold.
    topics = [
        (
            [
                (one.cause, one.message, one.call)
                for one in entry.when
                if not (one.trigger or one.under) and re.search(one.operator, "")
            ],
            (entry.meaning, (*entry.advice, *entry.edit), entry.code.strip("\n")),
            polyfill_advice(topic) if minor_version(torch) >= OLDEST_TORCH_WITH_POLYFILL else (),
        )
        for topic, entry in advice_table().items()
    ]
    return {
        "spellings": sorted(spellings.items()),
        "families": [(pattern, list(map(names.resolve, members))) for pattern, members in FAMILIES.items()],
        "affixes": [pattern.pattern for pattern in AFFIXES],
        "transforms": [(name, transform_named(name).column) for name in NAMES],
        "phrases": list(PHRASES.items()),
        "fillers": sorted(FILLERS),
        "causes": MESSAGE_PATTERNS,
        "topics": topics,
        "quote": (SHORTEST_QUOTE, TELLING_START),
    }


def _phrase(phrase: Phrase) -> list[str | list[str]]:
    """Code stands in a list of its own."""
    return [[part.text] if isinstance(part, Code) else part for part in phrase]


class _Evidence:
    """The lists of faults, and what each cell shows when it is opened."""

    def __init__(self, matrix: Matrix, whole: Matrix) -> None:
        self._basis = matrix.basis
        self._faults = {"selected": all_faults(matrix), "all": all_faults(whole)}
        self._operators = {fault.id: fault.operators for fault in self._faults["all"]}
        self._advice, self._scripts, self._cells = _Numbers[Advice | None](), _Numbers[str](), _Numbers[bytes]()
        self._rows: list[list[int]] = []

    def add(self, row: Row, cells: list[_FoldedCell], replayed: Row) -> None:
        """`replayed` is the row again, with the forms of its calls if the selection has them."""
        self._rows.append([self._cells[msgspec.json.encode(self._cell(row, cell, replayed))] for cell in cells])

    def packed(self) -> str:
        document = {
            "faults": {rows: list(map(self._fault, faults)) for rows, faults in self._faults.items()},
            "rows": self._rows,
            "cells": list(map(msgspec.Raw, self._cells)),
            "advice": [advice and (advice.meaning, advice.sentences, advice.code) for advice in self._advice],
            "scripts": list(self._scripts),
        }
        return base64.b64encode(zlib.compress(msgspec.json.encode(document), 6)).decode()

    @staticmethod
    def _fault(fault: Fault) -> dict[str, object]:
        words = fault_words(fault)
        return {
            "id": fault.id,
            "kind": fault.kind,
            "sentence": _phrase(words.sentence),
            "helps": words.helps,
            "operators": fault.operators,
            "example": (fault.example.operator, fault.example.transform),
        }

    def _cell(self, row: Row, folded: _FoldedCell, replayed: Row) -> dict[str, object]:
        transform, cell, failures, issues = folded
        run, exemption = cell.measurement, cell.exemption
        if run and run.failure and cell.verdict.exempt:  # An exemption says Yes, but the call fails all the same.
            failures = [Occurrence(row.name, transform, run.failure), *failures]
        advice = None if run and run.failure else advise_on_cell(cell, row, transform)  # A failure brings its own.
        shown = [cell, *(row.cells[one.transform] for one in failures)]
        decided = cell.measured is not None and cell.measured.source is Source.MEASURED
        fields = {
            "detail": (cell.measured if cell.measured and decided else cell.verdict).detail,
            "failures": [self._failure(row, folded, one) for one in failures if one.measured],
            "issues": [self._failure(row, folded, one) for one in issues],
            "advice": advice and [self._advice[advice]],
            "kernels": list(dict.fromkeys(kernel for one in shown for kernel in (one.measured or one.verdict).kernels)),
            "conditions": (cell.measured or cell.verdict).conditions,
            "withoutEdges": cell.without_edges,
            "calls": [
                (group.call, group.fraction, group.cell.verdict.support, group.cell.verdict.cause)
                for group in replayed.groups.get(transform, ())
            ],
            "exemption": exemption
            and (exemption.support, exemption.kind, exemption.reason, exemption.place, exemption.link),
            "measured": cell.measured and (cell.measured.support, cell.measured.cause),
            "samples": run and describe_samples(run),
            "doubt": run.note if run and run.inconclusive and decided else "",
            "declared": cell.declared and (cell.declared.support, cell.declared.cause, cell.declared.detail),
        }
        return {name: value for name, value in fields.items() if value}

    def _failure(self, row: Row, folded: _FoldedCell, found: Occurrence) -> dict[str, object]:
        failure, fault = found.failure, Fault.of([found])
        words, origin = fault_words(fault), func_name(failure.origin or folded.transform)
        others = [short_operator(name) for name in self._operators.get(fault.id, ()) if name != row.name]
        fields = {
            "id": fault.id,
            "effect": found.effect,
            "scope": failure.scope,
            "verb": words.verb,
            "condition": _phrase(words.condition),
            "call": failure.call + (f" (variant {failure.variant})" if failure.variant else ""),
            "message": failure.message,
            "origin": origin != func_name(folded.transform) and origin,
            "autograd": failure.autograd,
            "fixedIn": failure.fixed_in,
            "polyfill": found.polyfills and describe_polyfills(found.polyfills),
            "command": repro_command(fault, self._basis),
            "others": others[:_OTHERS_NAMED],
            "more": len(others[_OTHERS_NAMED:]),
        }
        numbers = {"advice": self._advice[advise_on_fault(fault, row)], "script": self._scripts[failure.repro]}
        return {**{name: value for name, value in fields.items() if value}, **numbers}
