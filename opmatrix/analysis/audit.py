"""Where declarations, exemptions and runs disagree."""

from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.analysis.phrases import describe_verdict
from opmatrix.analysis.stale import Candidate, StaleEntries
from opmatrix.model.causes import Cause
from opmatrix.model.declared import DeclaredRule
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.names import Names
from opmatrix.model.records import Declaration, SkipLists, with_variant
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Source, Support

SCHEMA = 1
_OTHER_DATABASES = ("AutogradFunction", "CustomOp")
"""How the names in `autograd_function_db` and `custom_op_db` end. The tests run those too; they are not operators."""


class FailingYes(Struct, frozen=True):
    operator: str
    usage: float
    transforms: tuple[str, ...]
    cause: Cause
    detail: str
    accepted: bool = False


class SkipListLine(Struct, frozen=True):
    file: str
    line: int
    operator: str | None
    variant: str | None
    transforms: tuple[str, ...]
    reason: str
    certain: bool
    """False for a variant that the checkout may define in a file that is not at hand."""
    accepted: bool = False


class ExemptCells(Struct, frozen=True):
    operator: str
    usage: float
    transforms: tuple[str, ...]
    place: str
    shipped: bool
    reason: str
    support: Support
    evidence: str
    """The verdict without the exemption."""
    detail: str
    kind: str = "override"
    accepted: bool = False


class Audit(Struct, frozen=True):
    schema: int
    torch: str
    device: str
    evidence: str
    test_files: tuple[str, ...]
    findings: int
    """What `--strict` counts."""
    skips_that_pass: tuple[Candidate, ...]
    yeses_that_fail: tuple[FailingYes, ...]
    entries_without_opinfo: tuple[SkipListLine, ...]
    unresolved_entries: tuple[SkipListLine, ...]
    unneeded_exemptions: tuple[ExemptCells, ...]
    remaining_exemptions: tuple[ExemptCells, ...]
    doubtful_skips: tuple[Candidate, ...] = ()
    """They pass the probe, but PyTorch's test asks for more. They are no findings."""
    judged_as_the_tests: bool = True
    """False when the measurements do not say what else the tests demand, so that more of `skips_that_pass` is wrong."""
    accepted: int = 0
    """The findings that the baseline holds."""


_Record = Candidate | FailingYes | SkipListLine | ExemptCells
R = TypeVar("R", Candidate, FailingYes, SkipListLine, ExemptCells)
_Key = tuple[str, str]


def audit(matrix: Matrix, related: Matrix, rule: DeclaredRule, names: Names, skip_lists: SkipLists | None) -> Audit:
    """`related` holds the rows that PyTorch tests together with those that pass despite a skip."""
    candidates = list(StaleEntries(rule, names, related).among(matrix))
    stale = tuple(candidate for candidate in candidates if not candidate.caveats)
    failing = [found for row in matrix.rows for found in _failing(row)]
    entries = skip_lists.entries if skip_lists else ()
    strays = [
        entry
        for entry in entries
        if entry.operator and not entry.operator.endswith(_OTHER_DATABASES) and not rule.names_an_opinfo(entry)
    ]
    unresolved = [entry for entry in entries if entry.kind == "unresolved" and entry.active]
    knows_variants = skip_lists is not None and skip_lists.extra_variants is not None
    measurements = [cell.measurement for row in related.rows for cell in row.cells.values() if cell.measurement]
    basis = matrix.basis
    found = Audit(
        SCHEMA,
        basis.build.version,
        basis.device,
        basis.evidence,
        basis.test_files,
        findings=0,
        skips_that_pass=stale,
        yeses_that_fail=tuple(sorted(failing, key=lambda found: found.cause is not Cause.WRONG_RESULT)),
        entries_without_opinfo=_by_line(strays, matrix, knows_variants=knows_variants),
        unresolved_entries=_by_line(unresolved, matrix, knows_variants=True),
        unneeded_exemptions=tuple(cells for row in matrix.rows for cells in _exempt_cells(row, needed=False)),
        remaining_exemptions=tuple(cells for row in matrix.rows for cells in _exempt_cells(row, needed=True)),
        doubtful_skips=tuple(candidate for candidate in candidates if candidate.caveats),
        judged_as_the_tests=not stale or any(measurement.suite is not None for measurement in measurements),
    )
    return with_baseline(found, ())


def finding_keys(audit: Audit) -> list[_Key]:
    """What a baseline stores: an operator, and words that stay the same when lines move."""
    return [key for record in _gated(audit) for key in _keys(record)]


def with_baseline(audit: Audit, accepted: Collection[_Key]) -> Audit:
    def marked(records: Sequence[R]) -> tuple[R, ...]:
        return tuple(replace(record, accepted=all(key in accepted for key in _keys(record))) for record in records)

    audit = replace(
        audit,
        skips_that_pass=marked(audit.skips_that_pass),
        yeses_that_fail=marked(audit.yeses_that_fail),
        entries_without_opinfo=marked(audit.entries_without_opinfo),
        unresolved_entries=marked(audit.unresolved_entries),
        unneeded_exemptions=marked(audit.unneeded_exemptions),
    )
    flags = [record.accepted for record in _gated(audit)]
    return replace(audit, findings=flags.count(False), accepted=flags.count(True))


def _gated(audit: Audit) -> list[_Record]:
    return [
        *audit.skips_that_pass,
        *audit.yeses_that_fail,
        *(line for line in audit.entries_without_opinfo if line.certain),
        *audit.unresolved_entries,
        *(cells for cells in audit.unneeded_exemptions if not cells.shipped),
    ]


def _keys(record: _Record) -> list[_Key]:
    match record:
        case Candidate():
            return [
                (record.operator, f"stale {with_variant(record.kind, record.variant)} under {name}")
                for name in record.passes
            ]
        case FailingYes():
            words = f"declared Yes, {record.cause}"
        case SkipListLine():
            words = with_variant("entry without effect", record.variant or "")
        case ExemptCells():
            words = "unneeded exemption"
    return [(record.operator or "any", f"{words} under {name}") for name in record.transforms]


def _failing(row: Row) -> Iterator[FailingYes]:
    groups: dict[Cause, dict[str, str]] = {}
    for name, cell in row.cells.items():
        if cell.disagrees and cell.measured is not None and not (cell.measured.support or cell.verdict.by_design):
            groups.setdefault(cell.measured.cause, {})[name] = cell.measured.detail
    for cause, details in groups.items():
        yield FailingYes(row.name, row.usage, tuple(details), cause, next(iter(details.values())))


def _by_line(entries: list[Declaration], matrix: Matrix, *, knows_variants: bool) -> tuple[SkipListLine, ...]:
    groups: dict[tuple[str, int, str | None, str | None, str], set[str | None]] = {}
    for entry in entries:
        groups.setdefault((entry.file, entry.line, entry.operator, entry.variant, entry.reason), set()).add(entry.test)
    found = []
    for (file, line, operator, variant, reason), tests in sorted(groups.items(), key=lambda pair: pair[0][:2]):
        if transforms := tuple(name for name in matrix.transforms if transform_named(name).test in tests):
            found.append(SkipListLine(file, line, operator, variant, transforms, reason, knows_variants or not variant))
    return tuple(found)


def _changes_the_cell(cell: Cell) -> bool:
    assert cell.exemption
    if cell.exemption.kind == "override":
        return cell.unexempted.support is not cell.exemption.support
    return cell.verdict.by_design or cell.verdict.support is not cell.unexempted.support


def _is_unneeded(cell: Cell, row: Row) -> bool:
    assert cell.exemption
    if _changes_the_cell(cell):
        return False
    if cell.exemption.kind == "by_design":  # such an entry often names every column, of which a few pass trivially
        siblings = [other for other in row.cells.values() if other.exemption == cell.exemption]
        return all(other.unexempted.support for other in siblings)
    if cell.exemption.kind == "test":  # it is there for the declarations, since a run decides anyway
        return cell.declared is not None and cell.declared.support is Support.YES
    return True


def _exempt_cells(row: Row, *, needed: bool) -> Iterator[ExemptCells]:
    groups: dict[tuple[str, str], dict[str, Cell]] = {}
    for name, cell in row.cells.items():
        # That a factory is exempt is a rule, and of interest only where it hides a No.
        if not cell.exemption or (cell.exemption.cause is Cause.FACTORY and cell.unexempted.support is not Support.NO):
            continue
        if _changes_the_cell(cell) if needed else _is_unneeded(cell, row):
            groups.setdefault((cell.exemption.place, describe_verdict(cell.unexempted)), {})[name] = cell
    for (place, evidence), cells in groups.items():
        first = next(iter(cells.values()))
        exemption = first.exemption
        assert exemption
        detail = _hidden(first) if needed else _why_keep(cells.values())
        yield ExemptCells(
            row.name,
            row.usage,
            tuple(cells),
            place,
            exemption.shipped,
            exemption.reason,
            exemption.support,
            evidence,
            detail,
            exemption.kind,
        )


def _hidden(cell: Cell) -> str:
    assert cell.exemption
    overruled = cell.exemption.kind == "override" and cell.verdict.source is not Source.EXEMPTION
    return ("Not hidden, since no exemption covers this: " if overruled else "") + cell.unexempted.detail


def _why_keep(cells: Collection[Cell]) -> str:
    decides = any(
        cell.exemption
        and cell.exemption.declared
        and cell.declared
        and cell.declared.support is not cell.verdict.support
        for cell in cells
    )
    return "It still decides under --evidence declared." if decides else ""
