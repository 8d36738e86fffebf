"""An audit as a page."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from opmatrix.analysis.audit import Audit, Candidate, ExemptCells, FailingYes, SkipListLine
from opmatrix.model.matrix import Basis, Matrix, describe_basis
from opmatrix.model.records import with_variant
from opmatrix.system.files import readable
from opmatrix.system.text import plural, printable
from opmatrix.views.page import Code, Column, Page, Section, Table, Text, lines
from opmatrix.views.wording import describe_selection

if TYPE_CHECKING:
    from opmatrix.skiplists.patch import SkipListPatch

_OPERATOR, _PLACE, _DETAIL = Column("operator", "code"), Column("place", "code"), Column("detail", "detail")
_EFFECTS = {"test": "Sets PyTorch's test aside", "by_design": "Calls a No by design"}
_NO_TEST_FILES = (
    "No test files were read, so no skip list was audited: only torch's own OpInfos and the exemptions. "
    "Give PyTorch's with --pytorch-root DIR, --skip-list FILE or --download."
)
_NO_EDGES = (
    "These measurements lack what PyTorch's tests try beyond a right result, such as error inputs and strides. "
    "So some stale entries may still be needed, and missing ones are not found. Measure with opmatrix probe --edges."
)


def audit_page(audit: Audit, matrix: Matrix, *, doubtful: bool = False) -> Page:
    failing = [found for found in audit.yeses_that_fail if not found.accepted]
    unresolved = [
        [line.operator or "any", f"{line.file}:{line.line}", f"{', '.join(line.transforms)}: {line.reason}"]
        for line in audit.unresolved_entries
        if not line.accepted
    ]
    unknown = [_unknown_row(line) for line in audit.entries_without_opinfo if not line.accepted]
    unneeded = [cells for cells in audit.unneeded_exemptions if not cells.accepted]
    shipped = "Those that ship with opmatrix serve other releases and evidence too, and are not counted as findings."
    tables = {
        "Stale entries: skipped or expected to fail, and passes when run": _candidates(
            audit.skips_that_pass, "Remove the entry, and run its test to confirm."
        ),
        "Missing entries: PyTorch's test fails, and is expected to pass": _failures(
            [found for found in failing if found.missing_entries], "Add an xfail, or mend the operator."
        ),
        "Declared Yes, and fails in a call that PyTorch's test does not check": _failures(
            [found for found in failing if not found.missing_entries],
            "The test needs a sample or a stricter check. An xfail would probably be an unexpected success.",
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
            lines(_NO_TEST_FILES if audit.evidence != "measured" and not audit.test_files else ""),
            lines(*_sources(matrix.basis), describe_selection(matrix)),
            *(Section(title, [table]) for title, table in tables.items()),
            lines(*_closing(audit, doubtful)),
        ],
    )


def _sources(basis: Basis) -> list[str]:
    """What is compared. Elsewhere declarations only stand in for a run, but here they are what is audited."""
    if basis.evidence != "both":
        return [describe_basis(basis)]
    files = f"Test files: {', '.join(basis.test_files)}." if basis.test_files else ""
    return [describe_basis(replace(basis, evidence="measured")), files]


def _closing(audit: Audit, doubtful: bool) -> Iterable[str]:
    accepted = f" The baseline accepts {audit.accepted}." if audit.accepted else ""
    yield (f"{plural(audit.findings, 'finding')}. Nothing was edited." if audit.findings else "No findings.") + accepted
    if audit.doubtful_skips and not doubtful:
        yield f"--doubtful lists {len(audit.doubtful_skips)} more, which PyTorch's tests probably still need."
    open_entries: list[Candidate | FailingYes] = [
        *audit.skips_that_pass,
        *(found for found in audit.yeses_that_fail if found.missing_entries),
    ]
    if audit.test_files and not all(found.accepted for found in open_entries):
        yield "--patch prints a diff that mends the entries."
    if not audit.judged_as_the_tests:
        yield _NO_EDGES
    if audit.evidence != "both":
        yield "Declarations were not compared with runs; that takes --evidence both, on one device."


def describe_patch(patch: "SkipListPatch", audit: Audit) -> str:
    """What the diff does, what it leaves alone, and how to go on."""
    unplaced = [
        f"{_place(stale)}: the entry for {stale.operator} stays, since it is not in a skip list."
        for stale in audit.skips_that_pass
        if not (stale.file or stale.accepted)
    ]
    changes = {
        "Removes {}.": (patch.removed, "stale"),
        "Moves {} to the tests that still need them.": (patch.moved, "shared"),
        "Adds {}.": (patch.added, "missing"),
    }
    done = [
        sentence.format(f"{count:,} {kind} {'entry' if count == 1 else 'entries'}")
        for sentence, (count, kind) in changes.items()
        if count
    ]
    how = (
        f"Apply it with git apply in {readable(patch.folder)}. It rests on torch {audit.torch} on {audit.device}, "
        "so run the changed tests wherever else they run."
    )
    said = [*patch.left, *unplaced, "" if audit.judged_as_the_tests else _NO_EDGES]
    said += [" ".join(done), how] if patch.diff else ["There is nothing to patch."]
    return "\n".join(map(printable, filter(None, said)))


def _failures(failing: Iterable[FailingYes], note: str) -> Table:
    def name(found: FailingYes) -> str:
        return with_variant(found.operator, ", ".join(filter(None, found.missing_entries)))

    rows = [[name(found), ", ".join(found.transforms), found.detail] for found in failing]
    return Table([_OPERATOR, "transforms", _DETAIL], rows, note)


def _place(candidate: Candidate) -> str:
    if candidate.file:
        return f"{candidate.file}:{candidate.line}"
    return "the test's body" if candidate.kind == "inplace_skip" else "torch's OpInfo"


def _candidates(candidates: Iterable[Candidate], note: str) -> Table:
    rows = [_candidate_row(candidate) for candidate in candidates if not candidate.accepted]
    return Table([_OPERATOR, _PLACE, _DETAIL], rows, note)


def _candidate_row(candidate: Candidate) -> list[Text]:
    caveats = f", but {'; '.join(candidate.caveats)}" if candidate.caveats else ""
    keep = f" Keep it for {', '.join(candidate.still_needed)}." if candidate.still_needed else ""
    detail = f"Passes {', '.join(candidate.passes)}{caveats}.{keep} Declared: {candidate.declared.rstrip('.')}."
    tests = [part for test in candidate.tests for part in (" ", Code(test))]
    return [candidate.operator, _place(candidate), (detail, " Run:", *tests) if tests else detail]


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
