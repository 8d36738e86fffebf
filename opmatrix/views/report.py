"""The whole matrix as Markdown, which states each fault once, or as CSV."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.analysis.document import CellDocument, cell_document, fault_document
from opmatrix.model.causes import Cause, Scope
from opmatrix.model.faults import (
    STOPS_USUAL_CALLS,
    Fault,
    Kind,
    Occurrence,
    all_faults,
    count_faults,
    occurrences_in_row,
    worst_in,
)
from opmatrix.model.matrix import Matrix, Row, fold_columns
from opmatrix.model.records import LAST_RESORT
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Source, Support, Verdict, describe_verdict
from opmatrix.system.text import csv_text, plural
from opmatrix.views.page import (
    Block,
    Bullets,
    Code,
    Column,
    NestedBullet,
    Paragraph,
    Section,
    Styled,
    Table,
    Text,
    parts,
    with_code,
)
from opmatrix.views.summary import summary_context
from opmatrix.views.templating import render
from opmatrix.views.totals import describe_patterns
from opmatrix.views.wording import (
    CAUSE_WORDS,
    KIND_HEADINGS,
    KIND_MEANINGS,
    NO_LOOP,
    code_list,
    describe_condition,
    describe_disagreement,
    describe_help,
    describe_usage,
    fault_advice,
    fault_words,
    func_name,
    func_names,
    listed,
    name_transforms,
    repro_command,
    short_operator,
    simplest_transforms,
)

_CSV_HEADER = (
    *("operator", "usage", "transform", "support", "source", "cause"),
    *("partial", "disagrees", "kernels", "conditions", "detail", "by_design", "edges", "issues", "polyfill"),
    *("scope", "when", "severity", "autograd", "fixed_in"),
)
_OPERATORS_NAMED = 8
_WRONG = (Kind.WRONG_VALUE, Kind.CORNER_VALUE)
_FOLDED = (Kind.CORNER, Kind.CONSTANT_INPUT, Kind.DTYPE)
"""These are many, and few readers meet one, so each gets a line of a closed table."""
_CALLS: dict[Scope | None, str] = {Scope.ALWAYS: "Every call, such as ", Scope.COMMON: "A usual call, such as "}
_QUALIFIERS = {
    Kind.WRONG_VALUE: "wrong value",
    Kind.CRASH: "crash",
    Kind.NAN: "NaN",
    Kind.DECLARED: "declared",
    Kind.SLOW: "slow",
    Kind.CORNER_VALUE: "wrong in a corner",
    Kind.BY_DESIGN: "by design",
}


class ReasonView(Struct, frozen=True):
    transforms: str
    verdict: str
    detail: str
    kernels: tuple[str, ...]
    conditions: tuple[str, ...]
    disagreement: str
    link: str
    polyfills: tuple[str, ...]
    support: Support


class OperatorView(Struct, frozen=True):
    """A row as templates see it."""

    name: str
    usage: float
    share: float
    has_opinfo: bool
    cells: dict[str, CellDocument]
    labels: dict[str, str]
    reasons: list[ReasonView]


def report_markdown(matrix: Matrix, template: Path | None = None) -> str:
    shares, faults = matrix.shares(), all_faults(matrix)
    operators = [_view(row, shares[row.name]) for row in matrix.rows]
    causes = {cell.verdict.cause for row in matrix.rows for cell in row.cells.values() if not cell.verdict.support}
    failing = {row.name for row in matrix.rows if not all(cell.verdict.support for cell in row.cells.values())}
    wrong = {found.operator for fault in faults for found in fault.occurrences if found.effect is Kind.WRONG_VALUE}
    passing = [row for row in matrix.rows if row.name not in failing and row.name not in wrong]
    sections = {kind: _section(kind, [fault for fault in faults if fault.kind is kind], matrix) for kind in Kind}
    table = _matrix_table([row for row in matrix.rows if row.name in failing or row.name in wrong], matrix)
    context = summary_context(matrix) | {
        "operators": operators,
        "causes": {str(cause): words.meaning for cause, words in CAUSE_WORDS.items() if cause in causes},
        "failing": [operator for operator in operators if operator.name in failing],
        "faults": list(map(fault_document, faults)),
        "fault_sections": [_overview(faults), *sections.values(), _unknowns(matrix)],
        "wrong_results": [sections[kind] for kind in _WRONG],
        "known_issues": [sections[kind] for kind in _FOLDED],
        "failures": [Section("Operators with a No, an Unknown or a wrong value", [table])],
        "passing": [Section(f"Yes throughout: {plural(len(passing), 'operator')}", [_passing(passing)], folded=True)],
        "patterns": [_patterns(matrix)],
    }
    return render("report.md.j2", context, override=template)


def _overview(faults: Sequence[Fault]) -> Block:
    if not (count := count_faults(faults)):
        return Paragraph("")
    wrong = sum(fault.is_wrong_result for fault in faults)
    return Paragraph(
        f"{plural(count, 'fault')}, {wrong or 'none'} with wrong values, worst and most used first. A fault is one "
        "thing to mend in PyTorch. It can show under several operators and transforms, and at an edge input of a "
        "Yes, so the table above counts differently."
    )


def _section(kind: Kind, faults: Sequence[Fault], matrix: Matrix) -> Section:
    if not faults:
        return Section("", [])
    if kind is Kind.BY_DESIGN:
        return Section(KIND_HEADINGS[kind], [Paragraph(KIND_MEANINGS[kind]), _by_design(faults, matrix)])
    title, meaning = f"{KIND_HEADINGS[kind]} ({len(faults):,})", Paragraph(KIND_MEANINGS[kind])
    if kind not in _FOLDED:
        return Section(title, [meaning, Bullets([_fault_item(fault, matrix) for fault in faults])])
    how = Paragraph(with_code("`opmatrix explain OPERATOR --fault ID --repro` prints a fault's script."))
    columns: list[Column | str] = ["Fault", Column("Call", "code"), "What helps", Column("ID", "code")]
    rows: list[list[Text]] = []
    for fault in faults:
        words = fault_words(fault)
        shared = words.shared_by(_OPERATORS_NAMED)
        helps = ", ".join(words.helps) or next(iter(fault_advice(fault, matrix)), "")
        sentences = (*words.sentence, ". ", *shared) if shared else words.sentence
        rows.append([sentences, words.call, with_code(helps), fault.id])
    return Section(title, [Section("Show them", [meaning, Table(columns, rows), how], folded=True)])


def _fault_item(fault: Fault, matrix: Matrix) -> NestedBullet:
    words, command = fault_words(fault), repro_command(fault, matrix.basis)
    # Advice is a way around the fault, which nobody needs who can upgrade or switch the polyfill on.
    helps = describe_help(fault) or fault_advice(fault, matrix)
    facts: list[Text] = [
        (_CALLS.get(fault.scope, ""), Code(words.call), f": {words.message}") if words.call else words.message,
        words.shared_by(_OPERATORS_NAMED),
        with_code(" ".join(helps)) if helps else "",
        ("Script: ", Code(command)) if command else "",
    ]
    return NestedBullet(words.sentence, list(filter(None, facts)))


def _grouped(places: Iterable[tuple[str, str, Text]]) -> Bullets:
    """From operator, transform and reason, a line for each reason and set of transforms, with its operators."""
    transforms: dict[tuple[Text, str], list[str]] = {}
    for operator, transform, reason in places:
        transforms.setdefault((reason, operator), []).append(transform)
    operators: dict[tuple[Text, tuple[str, ...]], list[str]] = {}
    for (reason, operator), names in transforms.items():
        operators.setdefault((reason, tuple(func_names(names))), []).append(short_operator(operator))
    return Bullets(
        [
            (*listed(names), " under ", *listed(where), ": ", *parts(reason))
            for (reason, where), names in operators.items()
        ]
    )


def _by_design(faults: Sequence[Fault], matrix: Matrix) -> Bullets:
    rows = {row.name: row for row in matrix.rows}

    def reason(found: Occurrence) -> Text:
        exemption = rows[found.operator].cells[found.transform].exemption
        condition = describe_condition(found.failure)
        link = (" See ", Code(exemption.link)) if exemption and exemption.link else ()
        only = (" Only ", *condition, ".") if condition else ()
        return (exemption.reason if exemption else found.failure.message, *only, *link)

    positions = {name: position for position, name in enumerate(rows)}
    places = [found for fault in faults for found in fault.occurrences]
    places.sort(key=lambda found: (positions[found.operator], matrix.transforms.index(found.transform)))
    return _grouped((found.operator, found.transform, reason(found)) for found in places)


def _unknowns(matrix: Matrix) -> Section:
    cells = ((row.name, name, cell.verdict) for row in matrix.rows for name, cell in row.cells.items())
    places = ((row, name, verdict.detail) for row, name, verdict in cells if verdict.support is Support.UNKNOWN)
    return Section("Unknown", [_grouped(places)])


def _cell_label(row: Row, transform: str, fast: str) -> Text:
    """Yes, No or Unknown, as the totals count the cell, and in brackets the worst that it holds."""
    verdict, worst = row.cells[transform].verdict, worst_in(row, transform)
    notes = [_QUALIFIERS[worst.kind]] if worst and worst.kind in _QUALIFIERS else []
    if verdict.scope is Scope.CORNER and not notes:
        notes.append("corner")
    without_loop = row.cells[fast or transform].verdict
    if fast and without_loop.support is Support.NO and (verdict.support or without_loop.cause is Cause.FALLBACK):
        notes.append("slow in a corner" if without_loop.scope is Scope.CORNER else "slow")
    label = verdict.support.label + (f" ({', '.join(notes)})" if notes else "")
    return Styled(label, "bold" if worst and worst.kind in STOPS_USUAL_CALLS else "")


def _matrix_table(rows: Sequence[Row], matrix: Matrix) -> Table:
    columns = fold_columns(matrix.transforms)
    header: list[Column | str] = [Column("Operator", "code"), Column("Usage", "number"), *map(_column_name, columns)]
    shares = matrix.shares()
    cells: list[list[Text]] = [
        [
            short_operator(row.name),
            describe_usage(shares[row.name]),
            *(_cell_label(row, *pair) for pair in columns.items()),
        ]
        for row in rows
    ]
    elsewhere = [_wrong_elsewhere(row) for row in rows]
    if any(elsewhere):
        header.append("Wrong value also under")
        cells = [[*line, names] for line, names in zip(cells, elsewhere, strict=True)]
    return Table(header, cells, "Most used first. Usage is the operator's share within this selection.")


def _column_name(transform: str) -> str:
    return func_name(transform) + (NO_LOOP if transform_named(transform).forbids_fallback else "")


def _wrong_elsewhere(row: Row) -> str:
    """Where a row has a wrong value that its cells in the table do not show."""
    wrong = [found for found in occurrences_in_row(row) if found.effect is Kind.WRONG_VALUE]
    if any(found.selected and not found.traced for found in wrong):
        return ""
    return ", ".join(simplest_transforms(found.transform for found in wrong))


def _passing(rows: Sequence[Row]) -> Bullets:
    """The operators that are Yes in every column, grouped by what qualifies that."""
    groups: dict[str, list[str]] = {}
    for row in rows:
        verdicts = [cell.verdict for cell in row.cells.values()]
        notes = [
            *(f"given {condition}" for verdict in verdicts for condition in verdict.conditions),
            *(f"by an exemption ({verdict.detail.rstrip('.')})" for verdict in verdicts if verdict.exempt),
            *("with nothing to differentiate" for verdict in verdicts if verdict.cause is Cause.NOT_DIFFERENTIABLE),
            *("apart from a fault above" for _ in occurrences_in_row(row)),
        ]
        groups.setdefault(", ".join(dict.fromkeys(notes)), []).append(short_operator(row.name))
    return Bullets(
        [(f"Yes, {notes}: " if notes else "Yes: ", *code_list(names)) for notes, names in sorted(groups.items())]
    )


def _patterns(matrix: Matrix) -> Section:
    if not (tally := describe_patterns(matrix)):
        return Section("", [])
    rows: list[list[Text]] = []
    for row in matrix.patterns:
        cells = {name: row.cells[name] for name in fold_columns(row.cells) if row.cells[name].measurement}
        failing = {name: cell for name, cell in cells.items() if not cell.verdict.support}
        rows.append([row.name, ", ".join(simplest_transforms(failing)) or "-", _with_polyfill([*cells.values()])])
    note = f"Ways of writing code, which are in no count above: {tally}. opmatrix explain takes their names."
    return Section(
        "Code patterns", [Table([Column("Pattern", "code"), "Fails under", "With the polyfill"], rows, note)]
    )


def _with_polyfill(cells: Sequence[Cell]) -> str:
    """What the polyfill does for a pattern, or nothing if the pattern needs no help."""
    failing = [cell for cell in cells if not cell.verdict.support]
    if any(cell.polyfilled is None for cell in failing):
        return "not measured"
    if not all(cell.polyfills for cell in failing):
        return "still fails"
    if any(LAST_RESORT in cell.polyfills or cell.verdict.in_a_loop for cell in cells):
        return "works in a loop"
    return "works" if failing else ""


def _view(row: Row, share: float) -> OperatorView:
    cells = {transform: cell_document(cell) for transform, cell in row.cells.items()}
    labels = {
        transform: describe_verdict(cell.verdict) + ("; disputed" if cell.disagrees else "")
        for transform, cell in row.cells.items()
    }
    groups: dict[ReasonView, list[str]] = {}
    for transform, cell in row.cells.items():
        if reason := _reason(cell):
            groups.setdefault(reason, []).append(transform)
    reasons = [replace(reason, transforms=name_transforms(group, cells)) for reason, group in groups.items()]
    return OperatorView(row.name, row.usage, share, row.has_opinfo, cells, labels, reasons)


def _reason(cell: Cell) -> ReasonView | None:
    verdict = cell.verdict
    exempted = verdict.source is Source.EXEMPTION or verdict.by_design
    if verdict.support and not (exempted or verdict.conditions or verdict.drops_derivative or cell.disagrees):
        return None
    link = cell.exemption.link if exempted and cell.exemption else ""
    disagreement = describe_disagreement(cell)
    return ReasonView(
        "",
        describe_verdict(verdict),
        verdict.detail,
        verdict.kernels,
        verdict.conditions,
        disagreement,
        link,
        cell.polyfills,
        verdict.support,
    )


def report_csv(matrix: Matrix) -> str:
    """A line for each cell, which is the shape that filters and pivot tables want."""
    polyfill = str(matrix.basis.settings.polyfill).lower()
    cells = [(row, name, cell) for row in matrix.rows for name, cell in row.cells.items()]
    lines = ([row.name, row.usage, name, *_fields(cell), polyfill, *_traits(cell.verdict)] for row, name, cell in cells)
    return csv_text([_CSV_HEADER, *lines])


def _traits(verdict: Verdict) -> list[str]:
    return [verdict.scope or "", verdict.when, verdict.severity or "", str(verdict.autograd).lower(), verdict.fixed_in]


def _fields(cell: Cell) -> list[str]:
    def words(*values: object) -> list[str]:
        return [str(value).lower() for value in values]

    verdict = cell.verdict
    return [
        *words(verdict.support, verdict.source, verdict.cause, verdict.partial, cell.disagrees),
        *("; ".join(verdict.kernels), "; ".join(verdict.conditions), verdict.detail),
        *words(verdict.by_design, bool(cell.measurement and cell.measurement.edges)),
        "; ".join(f"{issue.cause}: {issue.trigger}" for issue in verdict.issues),
    ]
