"""The summary: totals for each transform, the wrong results, and the most used operators that lack a Yes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from opmatrix.model.causes import FAILURES_WORST_FIRST, Cause, Severity, describe_trigger
from opmatrix.model.faults import Fault, known_issues, wrong_results
from opmatrix.model.matrix import Matrix, Row, Tally, describe_basis
from opmatrix.model.rule import Cell, measured_verdict
from opmatrix.model.snapshot import Snapshot
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support, describe_verdict
from opmatrix.system.text import csv_text, first_few, percent, plural
from opmatrix.views.page import Block, Bullets, Column, Page, Section, Table, Text, lines
from opmatrix.views.wording import (
    advice_on_unknowns,
    code_list,
    describe_selection,
    describe_usage,
    describe_weighing,
    name_transforms,
)

if TYPE_CHECKING:
    from opmatrix.analysis.document import ForwardAd

_OUTCOMES = (Support.YES, *FAILURES_WORST_FIRST, Support.UNKNOWN)
_NAMES_IN_A_NOTE = 5
_OPERATORS_OF_A_FAULT = 3


class Shortfall(Struct, frozen=True):
    """An operator that is No or Unknown somewhere. Where calls weigh by their forms, only those that fail count."""

    name: str
    share: float
    """Its share of the selection's usage."""
    verdicts: str
    """Such as `No (fallback): fast_vmap, fast_vmapvjp`."""


def shortfalls(matrix: Matrix) -> list[Shortfall]:
    shares = matrix.shares()
    found = (_shortfall(row, shares[row.name]) for row in matrix.rows)
    return sorted((shortfall for shortfall in found if shortfall.verdicts), key=lambda shortfall: -shortfall.share)


def _shortfall(row: Row, share: float) -> Shortfall:
    by_verdict: dict[str, list[str]] = {}
    fraction = 0.0
    for transform, cell in row.cells.items():
        if cell.verdict.support is Support.YES and not row.groups:
            continue
        lacking = [group for group in row.calls(transform) if not group.cell.verdict.support]
        fraction = max(fraction, sum(group.fraction for group in lacking))
        for verdict in dict.fromkeys(describe_verdict(group.cell.verdict) for group in lacking):
            by_verdict.setdefault(verdict, []).append(transform)
    listed = (f"{verdict}: {name_transforms(group, row.cells)}" for verdict, group in by_verdict.items())
    return Shortfall(row.name, share * fraction, "; ".join(listed))


def remarks(matrix: Matrix) -> list[str]:
    """The sentences under the totals, on what the counts do not show."""
    return [*_remarks_on_operators(matrix), *_remarks_on_cells(matrix), *advice_on_unknowns(matrix)]


def _remarks_on_operators(matrix: Matrix) -> Iterator[str]:
    def rows_where(holds: Callable[[Cell], object]) -> list[str]:
        return [row.name for row in matrix.rows if any(map(holds, row.cells.values()))]

    unaffected = []
    if matrix.by_call:
        failing = {shortfall.name for shortfall in shortfalls(matrix)}
        unaffected = [
            name for name in rows_where(lambda cell: cell.verdict.support is Support.NO) if name not in failing
        ]
    weightless = [row.name for row in matrix.rows if not row.weight] if matrix.weighted else []
    with_issues = {name for fault in known_issues(matrix) for name in fault.operators}
    found = {
        "Autograd silently gives 0, though the true derivative is not zero": rows_where(
            lambda cell: cell.verdict.drops_derivative
        ),
        "Known issues at edge inputs, which opmatrix explain shows": [
            row.name for row in matrix.rows if row.name in with_issues
        ],
        "No only for arguments that none of these calls has": unaffected,
        "No here, and Yes with opmatrix.polyfill()": rows_where(lambda cell: cell.polyfills),
        "Yes by an override, although the run fails": rows_where(lambda cell: cell.overrides_failure),
        "Yes under a condition, which opmatrix explain states": rows_where(
            lambda cell: cell.verdict.conditions and cell.verdict.support
        ),
        "Yes with nothing to differentiate": rows_where(lambda cell: cell.verdict.cause is Cause.NOT_DIFFERENTIABLE),
        "In the counts, but with no weight in the usage shares": weightless,
    }
    return (f"{remark}: {first_few(names, _NAMES_IN_A_NOTE)}." for remark, names in found.items() if names)


def _remarks_on_cells(matrix: Matrix) -> Iterator[str]:
    cells = [cell for row in matrix.rows for cell in row.cells.values()]
    if count := sum(cell.without_edges for cell in cells):
        yield f"Measured without edge inputs: {plural(count, 'cell')}. opmatrix probe --edges tries them."
    if count := sum(cell.disagrees for cell in cells):
        yield f"Declarations and runs disagree on {plural(count, 'cell')}; opmatrix audit lists them."


def forward_ad_rows(figures: ForwardAd | None) -> list[tuple[str, int]]:
    if figures is None:
        return []
    return [
        ("OpInfo-tested operators", figures.operators),
        ("differentiable", figures.differentiable),
        ("differentiable, without forward AD", figures.without_forward_ad),
        ("with forward AD", figures.with_forward_ad),
        ("with forward AD, No under jvp", figures.jvp_no),
        ("with forward AD, Unknown under jvp", figures.jvp_unknown),
        ("with forward AD, Yes under jvp", figures.jvp_yes),
        ("with forward AD, Yes or Unknown (coverage)", figures.coverage),
    ]


def totals_table(summary: Mapping[str, Tally], *, meanings: bool = False) -> Table:
    """The counts and shares of each transform. A column in brackets is part of the one before it."""
    tallies = summary.values()
    counts: dict[str, Sequence[str | int]] = {
        "Yes": [tally.yes for tally in tallies],
        "(exempt)": [tally.exempt for tally in tallies],
        "No": [tally.no for tally in tallies],
        "(always)": [tally.always for tally in tallies],
        "(some args)": [tally.partial for tally in tallies],
        "(by design)": [tally.by_design for tally in tallies],
        "Unknown": [tally.unknown for tally in tallies],
    }
    shares = {
        "Yes usage": [tally.usage.yes for tally in tallies],
        "No usage": [tally.usage.no for tally in tallies],
        "(by design)": [tally.usage_by_design for tally in tallies],
        "Unknown usage": [tally.usage.unknown for tally in tallies],
    }
    columns = [(Column("Transform", "code"), list[str | int](summary))]
    if meanings:
        columns.append((Column("Meaning"), [transform_named(name).meaning for name in summary]))
    columns += [(Column(name, "number"), list(row)) for name, row in counts.items() if name != "(exempt)" or any(row)]
    split = len(columns)
    columns += [
        (Column(name, "number"), list(map(percent, row)))
        for name, row in shares.items()
        if name in ("Yes usage", "No usage") or any(row)
    ]
    header, values = zip(*columns, strict=True)
    return Table(header, list(zip(*values, strict=True)), whole=True, split=split)


def heading(matrix: Matrix) -> Section:
    """The lines that name the torch, the evidence and the selection."""
    return lines(describe_basis(matrix.basis), describe_selection(matrix), describe_weighing(matrix))


def _wrong_row(fault: Fault) -> list[Text]:
    """A wrong result, with the simplest transform and one input that show it."""
    example = fault.example
    trigger = f", with {describe_trigger(example.failure.trigger)}" if example.failure.trigger else ""
    operators = code_list(fault.operators, _OPERATORS_OF_A_FAULT)
    return [example.transform, "dtype" if fault.severity is Severity.DTYPE else "result", (*operators, trigger)]


def _findings(matrix: Matrix, forward_ad: ForwardAd | None) -> list[Block]:
    rows = [[found.name, describe_usage(found.share), found.verdicts] for found in shortfalls(matrix)]
    title = "Calls" if matrix.by_call else "Operators"
    return [
        Table(["Forward AD", Column("Operators", "number")], forward_ad_rows(forward_ad), whole=True),
        Section(
            "Silently wrong results", [Table(["Under", "Wrong", "In"], list(map(_wrong_row, wrong_results(matrix))))]
        ),
        Section(
            f"{title} that are No or Unknown, most used first",
            [Table([Column("Operator", "code"), Column("Usage", "number"), "Verdict"], rows)],
        ),
    ]


def summary_page(matrix: Matrix, forward_ad: ForwardAd | None = None, *, meanings: bool = False) -> Page:
    totals = totals_table(matrix.summary(), meanings=meanings)
    blocks = [heading(matrix), totals, *_findings(matrix, forward_ad), Bullets(remarks(matrix))]
    return Page("Function transform support", blocks)


def summary_csv(matrix: Matrix, forward_ad: ForwardAd | None = None) -> str:
    """A line for each transform. What holds for the whole summary is repeated on each."""
    basis = matrix.basis
    whole: dict[str, object] = {"torch": basis.build.version, "device": basis.device, "evidence": basis.evidence}
    whole["usage_share"] = matrix.usage_share
    if forward_ad:
        whole |= {f"forward_ad_{name}": count for name, count in msgspec.structs.asdict(forward_ad).items()}
    first = ["yes", "no", "unknown", "exempt", "disagreements"]
    last = ["always", "partial", "by_design", "usage_by_design", "usage_by_operator"]
    header = ["transform", *first, "usage_yes", "usage_no", "usage_unknown", *whole, *last, "polyfill"]
    rows = [
        [
            name,
            *(getattr(tally, field) for field in first),
            *msgspec.structs.astuple(tally.usage),
            *whole.values(),
            *(getattr(tally, field) for field in last),
            str(basis.settings.polyfill).lower(),
        ]
        for name, tally in matrix.summary().items()
    ]
    return csv_text([header, *rows])


def summary_context(matrix: Matrix) -> dict[str, object]:
    """The variables of totals.md.j2 and summary.md.j2, which report.md.j2 has too. docs/commands.md lists them."""
    lacking, summary, notes = shortfalls(matrix), matrix.summary(), remarks(matrix)
    wrong = list(dict.fromkeys(name for fault in wrong_results(matrix) for name in fault.operators))
    return {
        "basis": matrix.basis,
        "rests_on": describe_basis(matrix.basis),
        "selection": describe_selection(matrix),
        "usage_share": matrix.usage_share,
        "transforms": [transform_named(name) for name in matrix.transforms],
        "summary": summary,
        "shortfalls": lacking,
        "shortfall_count": len(lacking),
        "notes": [f"Silently wrong results: {first_few(wrong, _NAMES_IN_A_NOTE)}.", *notes] if wrong else notes,
        "forward_ad": [],  # The manual of 0.1 gave this name to templates. A report has no such figures.
        "weighing": describe_weighing(matrix),
        "findings": _findings(matrix, None),
    }


def probe_page(snapshot: Snapshot, transforms: Sequence[str]) -> Page:
    """What a probe has found, counted by cause."""
    rows: list[list[Text | int]] = []
    wrong: set[str] = set()
    for transform in transforms:
        column = transform_named(transform).column
        verdicts = {row: measured_verdict(cells[column]) for row, cells in snapshot.measurements.items()}
        counts = Counter[object](
            found.cause if found.support is Support.NO else found.support for found in verdicts.values()
        )
        rows.append([transform, *(counts[outcome] for outcome in _OUTCOMES)])
        wrong |= {row for row, verdict in verdicts.items() if verdict.cause is Cause.WRONG_RESULT}
    title = (
        f"Probed {plural(len(snapshot.measurements), 'operator')} on torch {snapshot.catalog.build.version}, "
        f"{snapshot.settings.device}, {snapshot.settings.dtype}. No exemptions are applied here."
    )
    table = Table(["transform", *(Column(str(outcome), "number") for outcome in _OUTCOMES)], rows)
    note = f"Wrong results: {', '.join(sorted(wrong))}. See `opmatrix explain NAME --repro`." if wrong else ""
    return Page("Probe", [lines(title), table, lines(note)])
