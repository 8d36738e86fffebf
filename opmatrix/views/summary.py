"""The summary: on one screen, the totals of each transform and the worst faults of the most used operators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from opmatrix.model.causes import Cause
from opmatrix.model.faults import STOPS_USUAL_CALLS, Fault, Kind, all_faults, count_faults
from opmatrix.model.matrix import Matrix, Row, describe_basis
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support, describe_verdict
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import first_few, plural
from opmatrix.views.layout import page_text
from opmatrix.views.page import Block, Bullets, Code, Column, Page, Section, Table, Text, lines, with_code
from opmatrix.views.totals import describe_patterns, legend, totals_table
from opmatrix.views.wording import (
    AUTOGRAD_TOO,
    KIND_HEADINGS,
    FaultWords,
    Phrase,
    advice_on_unknowns,
    describe_effect,
    describe_selection,
    describe_usage,
    describe_weighing,
    fault_words,
    listed,
    name_transforms,
    short_operator,
    simplest_transforms,
    under,
)

if TYPE_CHECKING:
    from opmatrix.analysis.document import ForwardAd

SCREEN_WIDTH = 100
SCREEN_LINES = 32
_FEWEST_FAULT_LINES = 8
"""With very many transforms, the summary grows past one screen and still shows this many."""
_NAMES_IN_A_NOTE = 5
_NAMES_IN_A_LINE = 3
_CORNERS = (Kind.CORNER_VALUE, Kind.CORNER, Kind.CONSTANT_INPUT)
"""These share one label, so each of their lines says what happens."""
_POLYFILL_KEY = "Polyfill: works in `with opmatrix.polyfill():`."
_FAULT_COLUMNS = (Column("Kind"), Column("Fault", "prose"), Column("What helps"))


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
    words = (f"{verdict}: {name_transforms(group, row.cells)}" for verdict, group in by_verdict.items())
    return Shortfall(row.name, share * fraction, "; ".join(words))


def remarks(matrix: Matrix) -> list[str]:
    """Sentences on what neither the counts nor the faults show, the most needed first."""
    return [*advice_on_unknowns(matrix), *_remarks_on_operators(matrix), *_remarks_on_cells(matrix)]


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
    found = {
        "Yes by an override, although the run fails": rows_where(lambda cell: cell.overrides_failure),
        "Yes under a condition, which opmatrix explain states": rows_where(
            lambda cell: cell.verdict.conditions and cell.verdict.support
        ),
        "No only for arguments that none of these calls has": unaffected,
        "In the counts, but with no weight in the usage shares": weightless,
    }
    return (
        f"{remark}: {first_few(names, _NAMES_IN_A_NOTE, short_operator)}." for remark, names in found.items() if names
    )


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


def heading(matrix: Matrix, start: str = "") -> Section:
    """The lines that name the torch, the evidence and the selection."""
    return lines(start + describe_basis(matrix.basis), describe_selection(matrix), describe_weighing(matrix))


class _Line(Struct):
    """Faults that differ only in their operators, or only in their transforms, and so share a line."""

    faults: list[Fault]
    words: FaultWords
    operators: list[str]
    under: Phrase

    @property
    def kind(self) -> Kind:
        return self.faults[0].kind

    @property
    def heading(self) -> str:
        return KIND_HEADINGS[Kind.CORNER if self.kind in _CORNERS else self.kind]

    def text(self) -> Text:
        words, example = self.words, self.faults[0].example
        needs_verb = self.kind in _CORNERS or example.failure.reason is Cause.NOT_DIFFERENTIABLE
        verb = f" {describe_effect(example, several=len(self.operators) > 1)}" if needs_verb else ""
        unquoted = (Code(part.text) if isinstance(part, Code) else part for part in words.condition)
        condition = (", ", *unquoted) if words.condition else ()
        mark = f" ({AUTOGRAD_TOO})" if words.autograd else ""
        return (*listed(self.operators, _NAMES_IN_A_LINE), f"{verb} ", *self.under, *condition, mark)

    def take(self, fault: Fault, words: FaultWords) -> bool:
        """Add a fault with the same effect, condition and help, if the line can then still be read as true of all."""
        operators = list(dict.fromkeys([*self.operators, *words.operators]))
        if words.under == self.under and len(operators) <= _NAMES_IN_A_LINE:
            self.operators = operators
        elif list(words.operators) == self.operators and self.under == self.words.under != words.under:
            self.under = (*self.under, " and ", *words.under)
        else:
            return False
        self.faults.append(fault)
        return True


def _fault_lines(faults: Sequence[Fault], most: int) -> list[_Line]:
    """The lines in the order of the faults, up to `most` of each kind. 0 makes them all."""
    found: list[_Line] = []
    alike: dict[object, list[_Line]] = {}
    counts = Counter[Kind]()
    for fault in faults:
        if fault.kind is Kind.BY_DESIGN or 0 < most <= counts[fault.kind]:
            continue
        words = fault_words(fault)
        key = (fault.rank, describe_effect(fault.example), words.condition, words.helps, words.autograd)
        if not any(line.take(fault, words) for line in alike.setdefault(key, [])):
            found.append(_Line([fault], words, list(words.operators), words.under))
            alike[key].append(found[-1])
            counts[fault.kind] += 1
    return found


def _by_claim(candidates: Sequence[_Line], matrix: Matrix) -> list[_Line]:
    """The order in which lines get a place.

    First comes one line under each heading, so that many wrong values do not hide that something fails. Then comes what
    stops a usual call, most used first, and then the rest in its order.
    """
    places = {row.name: place for place, row in enumerate(matrix.rows)}
    firsts = {line.heading: line for line in reversed(candidates) if line.kind is not Kind.DTYPE}

    def claim(line: _Line) -> tuple[int, int]:
        if firsts.get(line.heading) is line:
            return 0, 0
        return (1, places[line.faults[0].example.operator]) if line.kind in STOPS_USUAL_CALLS else (2, 0)

    return sorted(candidates, key=claim)


def _fault_table(shown: Sequence[_Line], last_rows: Sequence[Sequence[Text]]) -> Table:
    rows: list[Sequence[Text]] = []
    previous = ""
    for line in shown:
        rows.append(["" if line.heading == previous else line.heading, line.text(), ", ".join(line.words.helps)])
        previous = line.heading
    return Table(_FAULT_COLUMNS, [*rows, *last_rows], whole=True)


def _last_rows(matrix: Matrix, faults: Sequence[Fault]) -> list[Sequence[Text]]:
    """A line for all that is by design, and one for the code patterns."""
    places = [found for fault in faults if fault.kind is Kind.BY_DESIGN for found in fault.occurrences]
    refusing = {found.operator for found in places}
    rows: list[Sequence[Text]] = []
    if places:
        names = [short_operator(row.name) for row in matrix.rows if row.name in refusing]
        some = ", some for certain arguments" if any(found.failure.partial for found in places) else ""
        where = under(simplest_transforms(found.transform for found in places))
        text = (*listed(names, _NAMES_IN_A_LINE), " ", *where, some if names[1:] else some.replace("some ", "only "))
        rows.append([KIND_HEADINGS[Kind.BY_DESIGN], text, ""])
    if patterns := describe_patterns(matrix):
        rows.append(["Code patterns", f"such as branches and masks: {patterns}", ""])
    return rows


def _footer(faults: Sequence[Fault], shown: Sequence[_Line]) -> Text:
    """How many faults are left out, and where to read on."""
    ids = {fault.id for line in shown for fault in line.faults}
    hidden = [fault for fault in faults if fault.id not in ids]
    if not count_faults(faults):
        return ""
    wrong = sum(fault.is_wrong_result for fault in hidden)
    more = plural(count_faults(hidden), "more fault") + (f" ({wrong:,} with wrong values)" if wrong else "")
    explain = Code(f"opmatrix explain {short_operator(faults[0].example.operator)}")
    return (*((f"{more}: ", Code("opmatrix report"), ". ") if count_faults(hidden) else ()), "Details: ", explain)


def _height(*blocks: Block | None) -> int:
    """How many lines blocks take on the screen, with the blank line before the next."""
    text = page_text(Page("", blocks), Terminal(SCREEN_WIDTH))
    return text.count("\n") + 1 if text.strip() else 0


def _findings(matrix: Matrix, key: str, room: int) -> list[Block]:
    """As many faults as fit in `room` lines, and remarks if there is room left. `key` explains the totals."""
    faults = all_faults(matrix)
    asked_for = [fault for fault in faults if fault.example.selected or fault.is_wrong_result]
    candidates, last_rows = _fault_lines(asked_for, _FEWEST_FAULT_LINES + 4), _last_rows(matrix, faults)
    notes = advice_on_unknowns(matrix)[:1]

    longest_ending = lines(f"{key} {_POLYFILL_KEY}", *notes, _footer(faults, []))
    left = max(room - _height(longest_ending) + 1, _FEWEST_FAULT_LINES)
    chosen: list[_Line] = []
    for line in _by_claim(candidates, matrix):
        with_it = [other for other in candidates if other is line or any(other is kept for kept in chosen)]
        if _height(_fault_table(with_it, last_rows)) > left:
            break
        chosen = with_it
    table = _fault_table(chosen, last_rows)
    left -= _height(table)
    for remark in remarks(matrix)[len(notes) :] if len(chosen) == len(candidates) else ():
        left -= _height(lines(remark)) - 1
        notes += [remark] if left >= 0 else []
    helps = any("polyfill" in line.words.helps for line in chosen)
    return [table, lines(with_code(f"{key} {_POLYFILL_KEY}" if helps else key), *notes, _footer(faults, chosen))]


def _lists(matrix: Matrix, key: str, limit: int) -> list[Block]:
    """The long form: up to `limit` lines of each kind of fault, the operators that lack a Yes, and every remark."""
    faults = all_faults(matrix)
    shown = _fault_lines(faults, limit)
    rows = [[found.name, describe_usage(found.share), found.verdicts] for found in shortfalls(matrix)]
    return [
        _fault_table(shown, _last_rows(matrix, faults)),
        Section(
            f"{'Calls' if matrix.by_call else 'Operators'} that are No or Unknown, most used first",
            [Table([Column("Operator", "code"), Column("Usage", "number"), "Verdict"], rows)],
        ),
        Bullets(remarks(matrix)),
        lines(key, _footer(faults, shown)),
    ]


def summary_page(
    matrix: Matrix, forward_ad: ForwardAd | None = None, *, limit: int | None = None, meanings: bool = False
) -> Page:
    """One screen, or with a `limit` the long form. The figures on forward AD come on top of either."""
    head, summary = heading(matrix, "torch.func on "), matrix.summary()
    if not matrix.rows:
        return Page("Function transform support", [head])
    top: list[Block] = [head, totals_table(summary, meanings=meanings)]
    room = SCREEN_LINES - _height(head, totals_table(summary))
    rest = _findings(matrix, legend(summary), room) if limit is None else _lists(matrix, legend(summary), limit)
    figures = Table(["Forward AD", Column("Operators", "number")], forward_ad_rows(forward_ad), whole=True)
    return Page("Function transform support", [*top, figures, *rest])


def summary_context(matrix: Matrix) -> dict[str, object]:
    """The variables of totals.md.j2 and summary.md.j2, which report.md.j2 has too. docs/commands.md lists them."""
    lacking, summary = shortfalls(matrix), matrix.summary()
    return {
        "basis": matrix.basis,
        "rests_on": describe_basis(matrix.basis),
        "selection": describe_selection(matrix),
        "usage_share": matrix.usage_share,
        "transforms": [transform_named(name) for name in matrix.transforms],
        "summary": summary,
        "shortfalls": lacking,
        "shortfall_count": len(lacking),
        "notes": remarks(matrix),
        "forward_ad": [],  # The manual of 0.1 gave this name to templates. A report has no such figures.
        "weighing": describe_weighing(matrix),
        "findings": _findings(matrix, "", SCREEN_LINES)[:1],
    }
