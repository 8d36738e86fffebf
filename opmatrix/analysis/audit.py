"""Where declarations, exemptions and runs disagree."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from opmatrix.model.causes import Cause
from opmatrix.model.declared import DeclaredRule
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.records import Declaration, SkipLists
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import TRANSFORMS, transform_named
from opmatrix.model.verdict import Source, Support, Verdict
from opmatrix.views.wording import describe_verdict

SCHEMA = 1
_OTHER_DATABASES = ("AutogradFunction", "CustomOp")
"""How the names in `autograd_function_db` and `custom_op_db` end. The tests run those too; they are not operators."""


class Candidate(Struct, frozen=True):
    """A declared No whose operator passes when run."""

    operator: str
    usage: float
    kind: str
    """`xfail`, `skip`, `no_forward_ad`, or `inplace_skip` for a test's own list of in-place failures."""
    file: str
    line: int
    """The file is empty, and the line 0, where no entry of a test file is behind the No."""
    declared: str
    passes: tuple[str, ...]
    still_needed: tuple[str, ...]
    """The other transforms that this very line covers."""
    caveats: tuple[str, ...]


class FailingYes(Struct, frozen=True):
    operator: str
    usage: float
    transforms: tuple[str, ...]
    cause: Cause
    detail: str


class Entry(Struct, frozen=True):
    file: str
    line: int
    operator: str | None
    variant: str | None
    transforms: tuple[str, ...]
    reason: str
    certain: bool
    """False for a variant that the checkout may define in a file that is not at hand."""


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
    entries_without_opinfo: tuple[Entry, ...]
    unresolved_entries: tuple[Entry, ...]
    unneeded_exemptions: tuple[ExemptCells, ...]
    remaining_exemptions: tuple[ExemptCells, ...]


def audit(matrix: Matrix, rule: DeclaredRule, skip_lists: SkipLists | None) -> Audit:
    candidates = [each for row in matrix.rows for each in _candidates(row, rule)]
    candidates.sort(key=lambda each: bool(each.caveats))
    failing = [each for row in matrix.rows for each in _failing(row)]
    failing.sort(key=lambda each: each.cause is not Cause.WRONG_RESULT)
    entries = skip_lists.entries if skip_lists else ()
    doubts = [each for each in entries if each.kind == "unresolved"]
    strays = [
        each
        for each in entries
        if each.operator and not each.operator.endswith(_OTHER_DATABASES) and not rule.names_an_opinfo(each)
    ]
    knows_variants = skip_lists is not None and skip_lists.extra_variants is not None
    without_opinfo = _by_line(strays, matrix, knows_variants=knows_variants)
    unresolved = _by_line([each for each in doubts if each.active], matrix, knows_variants=True)
    unneeded = [each for row in matrix.rows for each in _exempt_cells(row, needed=False)]
    remaining = [each for row in matrix.rows for each in _exempt_cells(row, needed=True)]
    findings = len(candidates) + len(failing) + len(unresolved)
    findings += sum(each.certain for each in without_opinfo) + sum(not each.shipped for each in unneeded)
    basis = matrix.basis
    return Audit(
        SCHEMA,
        basis.build.version,
        basis.device,
        basis.evidence,
        basis.test_files,
        findings,
        skips_that_pass=tuple(candidates),
        yeses_that_fail=tuple(failing),
        entries_without_opinfo=without_opinfo,
        unresolved_entries=unresolved,
        unneeded_exemptions=tuple(unneeded),
        remaining_exemptions=tuple(remaining),
    )


class _Declared(NamedTuple):
    kind: str
    file: str
    line: int
    text: str
    sampled: bool = True


def _candidates(row: Row, rule: DeclaredRule) -> Iterator[Candidate]:
    disputed = {name: cell.measured for name, cell in row.cells.items() if cell.disagrees}
    passing = {name: measured for name, measured in disputed.items() if measured and measured.support}
    covered: dict[_Declared, list[str]] = {}
    # A shared set puts one line under several tests, also under those that were not selected.
    for name in TRANSFORMS if passing else ():
        for declared in _behind_a_no(row.name, name, rule):
            covered.setdefault(declared, []).append(name)
    for declared, transforms in covered.items():
        if passes := tuple(name for name in transforms if name in passing):
            caveats = [caveat for name in passes for caveat in _caveats(passing[name])]
            caveats += [] if declared.sampled else ["the probe has no samples of this variant"]
            others = tuple(name for name in transforms if name not in passing)
            yield Candidate(row.name, row.usage, *declared[:4], passes, others, tuple(dict.fromkeys(caveats)))


def _behind_a_no(row: str, transform: str, rule: DeclaredRule) -> list[_Declared]:
    verdict = rule.verdict(row, transform_named(transform))
    if verdict.support is not Support.NO:
        return []
    found = []
    for finding in rule.findings(row, transform_named(transform)):
        if finding.is_skip and finding.describe() in verdict.detail:
            entry, text = finding.declaration, finding.describe(place=False)
            found.append(_Declared(entry.kind, entry.file, entry.line, text, rule.names_an_opinfo_of_torch(entry)))
    kind = "inplace_skip" if verdict.cause is Cause.SKIP else str(verdict.cause)
    return found or [_Declared(kind, "", 0, verdict.detail)]


def _caveats(measured: Verdict) -> list[str]:
    trivial = ["the probe found nothing to differentiate"] if measured.cause is Cause.NOT_DIFFERENTIABLE else []
    return trivial + [f"on condition: {condition}" for condition in measured.conditions]


def _failing(row: Row) -> Iterator[FailingYes]:
    groups: dict[Cause, dict[str, str]] = {}
    for name, cell in row.cells.items():
        if cell.disagrees and cell.measured and not cell.measured.support:
            groups.setdefault(cell.measured.cause, {})[name] = cell.measured.detail
    for cause, details in groups.items():
        yield FailingYes(row.name, row.usage, tuple(details), cause, next(iter(details.values())))


def _by_line(entries: list[Declaration], matrix: Matrix, *, knows_variants: bool) -> tuple[Entry, ...]:
    groups: dict[tuple[str, int, str | None, str | None, str], set[str | None]] = {}
    for each in entries:
        groups.setdefault((each.file, each.line, each.operator, each.variant, each.reason), set()).add(each.test)
    found = []
    for (file, line, operator, variant, reason), tests in sorted(groups.items(), key=lambda pair: pair[0][:2]):
        if transforms := tuple(name for name in matrix.transforms if transform_named(name).test in tests):
            found.append(Entry(file, line, operator, variant, transforms, reason, knows_variants or not variant))
    return tuple(found)


def _exempt_cells(row: Row, *, needed: bool) -> Iterator[ExemptCells]:
    groups: dict[tuple[int, str], list[tuple[str, Cell]]] = {}
    for name, cell in row.cells.items():
        exemption, evidence = cell.exemption, cell.unexempted
        if exemption is None or (evidence.support is not exemption.support) != needed:
            continue
        # That a factory is exempt is a rule, and of interest only where it hides a No.
        if exemption.cause is not Cause.FACTORY or evidence.support is Support.NO:
            groups.setdefault((id(exemption), describe_verdict(evidence)), []).append((name, cell))
    for (_, evidence_said), cells in groups.items():
        first = cells[0][1]
        assert first.exemption
        yield ExemptCells(
            row.name,
            row.usage,
            tuple(name for name, _ in cells),
            first.exemption.place,
            first.exemption.shipped,
            first.exemption.reason,
            first.exemption.support,
            evidence_said,
            _hidden(first) if needed else _why_keep([cell for _, cell in cells]),
        )


def _hidden(cell: Cell) -> str:
    overruled = cell.verdict.source is not Source.EXEMPTION
    return ("Not hidden, since no exemption covers this: " if overruled else "") + cell.unexempted.detail


def _why_keep(cells: list[Cell]) -> str:
    decides = any(cell.declared and cell.declared.support is not cell.verdict.support for cell in cells)
    return "It still decides under --evidence declared." if decides else ""
