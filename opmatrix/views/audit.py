"""An audit as a page."""

from collections.abc import Iterable

from opmatrix.analysis.audit import Audit, Candidate, ExemptCells, SkipListLine
from opmatrix.model.matrix import Matrix, describe_basis
from opmatrix.model.records import with_variant
from opmatrix.system.text import plural
from opmatrix.views.page import Code, Column, Page, Section, Table, Text, lines
from opmatrix.views.wording import describe_selection

_OPERATOR, _PLACE, _DETAIL = Column("operator", "code"), Column("place", "code"), Column("detail", "detail")
_EFFECTS = {"test": "Sets PyTorch's test aside", "by_design": "Calls a No by design"}


def audit_page(audit: Audit, matrix: Matrix, *, doubtful: bool = False) -> Page:
    failing = [
        [found.operator, str(found.cause), ", ".join(found.transforms), found.detail]
        for found in audit.yeses_that_fail
        if not found.accepted
    ]
    unresolved = [
        [line.operator or "any", f"{line.file}:{line.line}", f"{', '.join(line.transforms)}: {line.reason}"]
        for line in audit.unresolved_entries
        if not line.accepted
    ]
    unknown = [_unknown_row(line) for line in audit.entries_without_opinfo if not line.accepted]
    unneeded = [cells for cells in audit.unneeded_exemptions if not cells.accepted]
    shipped = "Those that ship with opmatrix serve other releases and evidence too, and are not counted as findings."
    tables = {
        "Declared Yes, and fails when run": Table([_OPERATOR, "cause", "transforms", _DETAIL], failing),
        "Skipped or expected to fail, and passes when run": _candidates(
            audit.skips_that_pass, "Remove the entry, and run its test to confirm."
        ),
        "Passes the probe, but probably not PyTorch's test": _candidates(audit.doubtful_skips if doubtful else (), ""),
        "Entries that name no OpInfo": Table([_OPERATOR, _PLACE, _DETAIL], unknown),
        "Entries that cannot be evaluated": Table([_OPERATOR, _PLACE, _DETAIL], unresolved),
        "Exemptions that are no longer needed": _exemptions(
            unneeded, shipped if any(cells.shipped for cells in unneeded) else ""
        ),
        "What the remaining exemptions hide": _exemptions(audit.remaining_exemptions, ""),
    }
    return Page(
        "Audit",
        [
            lines(describe_basis(matrix.basis), describe_selection(matrix)),
            *(Section(title, [table]) for title, table in tables.items()),
            lines(*_closing(audit, doubtful)),
        ],
    )


def _closing(audit: Audit, doubtful: bool) -> Iterable[str]:
    accepted = f" The baseline accepts {audit.accepted}." if audit.accepted else ""
    yield (f"{plural(audit.findings, 'finding')}. Nothing was edited." if audit.findings else "No findings.") + accepted
    if audit.doubtful_skips and not doubtful:
        yield f"--doubtful lists {len(audit.doubtful_skips)} more, which PyTorch's tests probably still need."
    if not audit.judged_as_the_tests:
        yield (
            "These measurements lack error inputs, reference inputs and strides, which PyTorch's tests try, "
            "so some of those skips may still be needed. Measure with opmatrix probe --edges."
        )
    if audit.evidence != "both":
        yield "Declarations were not compared with runs; that takes --evidence both, on one device."
    elif not audit.test_files:
        yield "No test files were read. Audit their skip lists with --pytorch-root, --skip-list or --download."


def _candidates(candidates: Iterable[Candidate], note: str) -> Table:
    rows = [_candidate_row(candidate) for candidate in candidates if not candidate.accepted]
    return Table([_OPERATOR, _PLACE, _DETAIL], rows, note)


def _candidate_row(candidate: Candidate) -> list[Text]:
    caveats = f", but {'; '.join(candidate.caveats)}" if candidate.caveats else ""
    keep = f" Keep it for {', '.join(candidate.still_needed)}." if candidate.still_needed else ""
    unplaced = "the test's body" if candidate.kind == "inplace_skip" else "its OpInfo"
    detail = f"Passes {', '.join(candidate.passes)}{caveats}.{keep} Declared: {candidate.declared.rstrip('.')}."
    tests = [part for test in candidate.tests for part in (" ", Code(test))]
    return [
        candidate.operator,
        f"{candidate.file}:{candidate.line}" if candidate.file else unplaced,
        (detail, " Run:", *tests) if tests else detail,
    ]


def _unknown_row(line: SkipListLine) -> list[str]:
    doubt = "" if line.certain else " The checkout may define it in functorch_additional_op_db.py, which is not here."
    name = with_variant(line.operator or "", line.variant or "")
    return [name, f"{line.file}:{line.line}", f"Listed for {', '.join(line.transforms)}.{doubt}"]


def _exemptions(exempt: Iterable[ExemptCells], note: str) -> Table:
    def detail(cells: ExemptCells) -> str:
        effect = _EFFECTS.get(cells.kind, f"Says {cells.support.label}")
        return f"{effect} for {', '.join(cells.transforms)}. {cells.detail}".strip()

    rows = [[cells.operator, cells.place, cells.evidence, detail(cells)] for cells in exempt]
    return Table([_OPERATOR, _PLACE, "without it", _DETAIL], rows, note)
