"""An audit as tables."""

from opmatrix.analysis.audit import Audit, Candidate, Entry, ExemptCells
from opmatrix.model.matrix import Matrix
from opmatrix.model.records import with_variant
from opmatrix.system.text import plural
from opmatrix.views.sections import Column, Page, Section
from opmatrix.views.wording import describe_basis, describe_selection

_OPERATOR, _PLACE = Column("operator", "code"), Column("place", "code")
_TRANSFORMS, _DETAIL = Column("transforms"), Column("detail")


def audit_page(audit: Audit, matrix: Matrix) -> Page:
    sections = [
        Section(
            "Declared Yes, and fails when run",
            [_OPERATOR, Column("cause"), _TRANSFORMS, _DETAIL],
            [
                [each.operator, str(each.cause), ", ".join(each.transforms), each.detail]
                for each in audit.yeses_that_fail
            ],
        ),
        Section(
            "Skipped or expected to fail, and passes when run",
            [_OPERATOR, _PLACE, _DETAIL],
            list(map(_candidate_row, audit.skips_that_pass)),
            "These are candidates: PyTorch's test may try more than the probe, so run it before you remove a line.",
        ),
        Section(
            "Entries that name no OpInfo",
            [_OPERATOR, _PLACE, _DETAIL],
            list(map(_stray_row, audit.entries_without_opinfo)),
        ),
        Section(
            "Entries that cannot be evaluated",
            [_PLACE, _OPERATOR, _DETAIL],
            [
                [f"{each.file}:{each.line}", each.operator or "any", f"{', '.join(each.transforms)}: {each.reason}"]
                for each in audit.unresolved_entries
            ],
        ),
        Section(
            "Exemptions that are no longer needed",
            [_OPERATOR, _PLACE, Column("without it"), _DETAIL],
            list(map(_exemption_row, audit.unneeded_exemptions)),
            "Those that ship with opmatrix serve other releases and evidence too, and are not counted as findings."
            if any(each.shipped for each in audit.unneeded_exemptions)
            else "",
        ),
        Section(
            "What the remaining exemptions hide",
            [_OPERATOR, _PLACE, Column("without it"), _DETAIL],
            list(map(_exemption_row, audit.remaining_exemptions)),
        ),
    ]
    closing = [f"{plural(audit.findings, 'finding')}. Nothing was edited." if audit.findings else "No findings."]
    if audit.evidence != "both":
        closing.append("Declarations were not compared with runs; that takes --evidence both, on one device.")
    elif not audit.test_files:
        closing.append(
            "No test files were read. Audit their skip lists with --pytorch-root, --skip-list or --download."
        )
    return Page("Audit", [describe_basis(matrix.basis), describe_selection(matrix)], sections, closing)


def _candidate_row(each: Candidate) -> list[str]:
    caveats = f" ({'; '.join(each.caveats)})" if each.caveats else ""
    keep = f" Keep it for {', '.join(each.still_needed)}." if each.still_needed else ""
    place = (
        f"{each.file}:{each.line}" if each.file else "the test's body" if each.kind == "inplace_skip" else "its OpInfo"
    )
    return [each.operator, place, f"Passes {', '.join(each.passes)}{caveats}.{keep} Declared: {each.declared}"]


def _stray_row(each: Entry) -> list[str]:
    doubt = "" if each.certain else " The checkout may define it in functorch_additional_op_db.py, which is not here."
    name = with_variant(each.operator or "", each.variant or "")
    return [name, f"{each.file}:{each.line}", f"Listed for {', '.join(each.transforms)}.{doubt}"]


def _exemption_row(each: ExemptCells) -> list[str]:
    detail = f"Says {each.support.label} for {', '.join(each.transforms)}. {each.detail}".strip()
    return [each.operator, each.place, each.evidence, detail]
