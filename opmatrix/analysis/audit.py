"""Where declarations, exemptions and runs disagree.

A skip whose operator passes the probe is not always stale, since PyTorch's test asks for more than the probe does. It
also runs aliases and in-place variants, error inputs and other strides. `StaleEntries` looks at those too, and gives
an entry a caveat for each reason why its test would probably still fail.

The reverse holds too. The probe has samples that the test lacks, so a failure needs an entry only if the probe has seen
the test's own samples fail, when they are run as the test runs them.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.causes import Cause
from opmatrix.model.declared import ALIAS_COLUMNS, DEMANDS, INPLACE_COLUMNS, OWN_SAMPLES_PASS, DeclaredRule
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.names import Names
from opmatrix.model.records import Declaration, OpInfo, SkipLists, device_type, with_variant
from opmatrix.model.rule import Cell
from opmatrix.model.transforms import TRANSFORMS, Transform, transform_named
from opmatrix.model.verdict import Source, Support, describe_verdict
from opmatrix.system.text import one_line

_FLAG_CAVEAT = "supports_forward_ad also turns on PyTorch's gradcheck tests, which the probe does not imitate"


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
    """Why PyTorch's test is likely to fail all the same."""
    variant: str = ""
    tests: tuple[str, ...] = ()
    """The ids of the tests to run without the entry, as pytest takes them."""
    accepted: bool = False
    """Whether the baseline holds it."""


class _Origin(Struct, frozen=True):
    """What lies behind a declared No."""

    kind: str
    file: str
    line: int
    text: str
    variant: str | None = None
    """The variant that it concerns, or None for all of them."""


def rows_to_retest(matrix: Matrix, names: Names) -> list[str]:
    """The rows whose entries may be stale or missing, and the aliases and in-place variants tested with them."""
    rows = [
        row
        for row in matrix.rows
        if _passing(row) or (matrix.basis.test_files and any(cell.failure for cell in row.cells.values()))
    ]
    opinfos = [opinfo for row in rows for opinfo in names.op_db_opinfos(row.name)]
    return list(dict.fromkeys(row for opinfo in opinfos for row in opinfo.rows))


def _passing(row: Row) -> list[str]:
    return [name for name, cell in _disputed(row).items() if cell.measured and cell.measured.support]


def _disputed(row: Row) -> dict[str, Cell]:
    """The cells in which a run contradicts what one of PyTorch's tests declares."""
    return {name: cell for name, cell in row.cells.items() if cell.disagrees and transform_named(name).test}


class StaleEntries:
    def __init__(self, rule: DeclaredRule, names: Names, related: Matrix) -> None:
        """`related` holds the rows that `rows_to_retest` gives."""
        self._rule = rule
        self._names = names
        self._device = device_type(related.basis.device)
        self._cells: Mapping[str, Mapping[str, Cell]] = {row.name: row.cells for row in related.rows}

    def among(self, matrix: Matrix) -> Iterator[Candidate]:
        selected = {row.name for row in matrix.rows}
        for row in matrix.rows:
            # An alias shares its operator's entries, which are listed once.
            operators = {opinfo.name for opinfo in self._names.op_db_opinfos(row.name) if row.name in opinfo.aliases}
            if not operators & selected:
                yield from self._of_row(row)

    def _of_row(self, row: Row) -> Iterator[Candidate]:
        passing = {transform_named(name).column: name for name in _passing(row)}
        covered: dict[_Origin, list[str]] = {}
        # One line of a shared set such as `vmap_fail` can serve several tests, so look at unselected columns too.
        for column, transform in TRANSFORMS.items() if passing else ():
            for origin in self._behind_a_no(row.name, transform):
                covered.setdefault(origin, []).append(column)
        for origin, columns in covered.items():
            opinfos = [
                opinfo for opinfo in self._names.op_db_opinfos(row.name) if origin.variant in (None, opinfo.variant)
            ]
            shared = [_FLAG_CAVEAT] if origin.kind == Cause.NO_FORWARD_AD else []
            caveats = {
                column: [*shared, *self._caveats(row.name, opinfos, passing[column])]
                for column in columns
                if column in passing
            }
            passes = [column for column in caveats if not caveats[column]] or list(caveats)
            if passes:
                yield Candidate(
                    row.name,
                    row.usage,
                    origin.kind,
                    origin.file,
                    origin.line,
                    origin.text,
                    passes=tuple(passing[column] for column in passes),
                    still_needed=tuple(column for column in columns if column not in passes),
                    caveats=tuple(dict.fromkeys(caveat for column in passes for caveat in caveats[column])),
                    variant=origin.variant or "",
                    tests=tuple(test for column in passes for test in self._test_ids(opinfos, TRANSFORMS[column])),
                )

    def _behind_a_no(self, row: str, transform: Transform) -> list[_Origin]:
        verdict = self._rule.verdict(row, transform)
        if verdict.support is not Support.NO:
            return []
        if any(row in opinfo.inplace for opinfo in self._names.op_db_opinfos(row)):
            return [_Origin("inplace_skip", "", 0, verdict.detail)]
        if verdict.cause not in (Cause.XFAIL, Cause.SKIP):
            return [_Origin(str(verdict.cause), "", 0, verdict.detail)]
        entries = [(skip.declaration, skip) for skip in self._rule.matches(row, transform) if skip.is_skip]
        return [
            _Origin(entry.kind, entry.file, entry.line, skip.describe(place=False), entry.variant)
            for entry, skip in entries
        ]

    def _caveats(self, row: str, opinfos: Sequence[OpInfo], name: str) -> Iterator[str]:
        if not opinfos:
            yield "the probe has no samples of this variant"
        if (measured := self._cells[row][name].measured) and measured.cause is Cause.NOT_DIFFERENTIABLE:
            yield "the probe found nothing to differentiate"
        transform = transform_named(name)
        for opinfo in opinfos:
            test, _ = self._rule.test_of(opinfo, transform)
            leaves_out_inplace = test is not None and opinfo.name in test.skipped_inplace_variants
            with_inplace = row in opinfo.inplace or (transform.column in INPLACE_COLUMNS and not leaves_out_inplace)
            yield from self._unmet_demands(opinfo, name, with_inplace)
            others = [
                opinfo.name,
                *(opinfo.aliases if transform.column in ALIAS_COLUMNS else ()),
                *(opinfo.inplace if with_inplace else ()),
            ]
            for other in others:
                if (verdict := self._cells[other][name].measured) is not None and verdict.support is Support.NO:
                    yield f"the test also runs {other}, which fails ({verdict.cause})"

    def _unmet_demands(self, opinfo: OpInfo, name: str, with_inplace: bool) -> Iterator[str]:
        measurement = self._cells[opinfo.name][name].measurement
        if measurement is None:
            return
        if measurement.suite is None:  # The demands were not tried, so judge by the run's conditions.
            yield from (f"on condition: {condition}" for condition in measurement.conditions)
            if measurement.types_only:
                yield "only its shapes and dtypes could be judged"
        for unmet in measurement.suite or ():
            code, _, variant = unmet.partition(" ")
            if variant == opinfo.variant and (code != "inplace" or with_inplace):
                yield DEMANDS[code].unmet if code in DEMANDS else code

    def _test_ids(self, opinfos: Sequence[OpInfo], transform: Transform) -> Iterator[str]:
        """The pytest ids of the tests for these OpInfos, named as `instantiate_device_type_tests` names them."""
        for opinfo in opinfos:
            test, dtypes = self._rule.test_of(opinfo, transform)
            operator = "_".join(filter(None, [opinfo.name, opinfo.variant])).replace(".", "_")
            for dtype in dtypes if test else ():
                assert test
                test_class = (test.test_class or transform.test_classes[0]) + self._device.upper()
                yield f"{test.file}::{test_class}::{test.name}_{operator}_{self._device}_{dtype}"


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
    missing_entries: tuple[str, ...] = ()
    """The variants for which PyTorch's own test fails, and so needs an entry. The unnamed variant is empty."""


class SkipListLine(Struct, frozen=True):
    file: str
    line: int
    operator: str | None
    variant: str | None
    transforms: tuple[str, ...]
    reason: str
    certain: bool
    """Whether it surely names no OpInfo. A variant may be defined in a file of the checkout that was not found."""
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
    """False when the measurements do not say what else the tests demand. Then more of `skips_that_pass` is wrong, and
    no entry is known to be missing."""
    accepted: int = 0
    """The findings that the baseline holds."""


_Record = Candidate | FailingYes | SkipListLine | ExemptCells
R = TypeVar("R", Candidate, FailingYes, SkipListLine, ExemptCells)
_Key = tuple[str, str]


def audit(matrix: Matrix, related: Matrix, rule: DeclaredRule, names: Names, skip_lists: SkipLists | None) -> Audit:
    """`related` holds the rows that PyTorch tests together with those that pass despite a skip."""
    candidates = list(StaleEntries(rule, names, related).among(matrix))
    stale = tuple(candidate for candidate in candidates if not candidate.caveats)
    retested = {row.name: row for row in related.rows}
    failing = [found for row in matrix.rows for found in _failing(row, retested.get(row.name, row), rule, names)]
    entries = skip_lists.entries if skip_lists else ()
    unknown_operators = [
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
        entries_without_opinfo=_by_line(unknown_operators, matrix, knows_variants=knows_variants),
        unresolved_entries=_by_line(unresolved, matrix, knows_variants=True),
        unneeded_exemptions=tuple(cells for row in matrix.rows for cells in _exempt_cells(row, needed=False)),
        remaining_exemptions=tuple(cells for row in matrix.rows for cells in _exempt_cells(row, needed=True)),
        doubtful_skips=tuple(candidate for candidate in candidates if candidate.caveats),
        judged_as_the_tests=not measurements or any(measurement.suite is not None for measurement in measurements),
    )
    return with_baseline(found, ())


def finding_keys(audit: Audit) -> list[_Key]:
    """What a baseline stores: an operator, and words that stay the same when lines move."""
    return [key for record in _findings(audit) for key in _keys(record)]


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
    flags = [record.accepted for record in _findings(audit)]
    return replace(audit, findings=flags.count(False), accepted=flags.count(True))


def _findings(audit: Audit) -> list[_Record]:
    """The records that `--strict` counts."""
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


def _failing(row: Row, retested: Row, rule: DeclaredRule, names: Names) -> Iterator[FailingYes]:
    groups: dict[tuple[Cause, tuple[str, ...]], dict[str, str]] = {}
    for name, cell in row.cells.items():
        if cell.measured is None or cell.measured.support is not Support.NO:
            continue
        measurement = retested.cells[name].measurement
        missing = tuple(
            opinfo.variant
            for opinfo in names.op_db_opinfos(row.name)
            if f"{OWN_SAMPLES_PASS} {opinfo.variant}".strip() in ((measurement and measurement.suite) or ())
            and rule.runs_without_entry(opinfo, transform_named(name))
        )
        if missing or (name in _disputed(row) and not cell.verdict.by_design):
            groups.setdefault((cell.measured.cause, missing), {})[name] = cell.measured.detail
    for (cause, missing), details in groups.items():
        yield FailingYes(row.name, row.usage, tuple(details), cause, next(iter(details.values())), False, missing)


def stale_entries(audit: Audit, rule: DeclaredRule) -> list[Declaration]:
    """The entries behind `skips_that_pass`, once for each test that passes. What the baseline accepts is left out."""
    return [
        entry
        for candidate in audit.skips_that_pass
        for name in ([] if candidate.accepted else candidate.passes)
        for entry in (
            match.declaration for match in rule.matches(candidate.operator, transform_named(name)) if match.is_skip
        )
        if (entry.file, entry.line, entry.kind, entry.variant or "")
        == (candidate.file, candidate.line, candidate.kind, candidate.variant)
    ]


def missing_entries(audit: Audit, matrix: Matrix, rule: DeclaredRule, names: Names) -> list[Declaration]:
    """An xfail for each test that fails. The CPU speaks for every device, and any other device only for itself."""
    rows, device = {row.name: row for row in matrix.rows}, device_type(audit.device)
    entries = []
    for found in audit.yeses_that_fail:
        opinfos = [opinfo for opinfo in names.op_db_opinfos(found.operator) if opinfo.variant in found.missing_entries]
        for opinfo, name in product([] if found.accepted else opinfos, found.transforms):
            test, _ = rule.test_of(opinfo, transform_named(name))
            measurement = rows[found.operator].cells[name].measurement
            assert test and measurement and measurement.failure
            # The cell keeps its worst failure, which need not be the one that the test meets.
            failure = measurement.failure
            explains = failure.variant == opinfo.variant and failure.cause is not Cause.WRONG_RESULT
            entries.append(
                Declaration(
                    "xfail",
                    opinfo.name,
                    opinfo.variant,
                    test=test.name,
                    devices=None if device == "cpu" else (device,),
                    reason=one_line(failure.message).partition(". ")[0].rstrip(".") if explains else "",
                    file=test.file,
                )
            )
    return entries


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
    if cell.exemption.kind == "by_design":  # It often names every column, and is needed while any of them fails.
        siblings = [other for other in row.cells.values() if other.exemption == cell.exemption]
        return all(other.unexempted.support for other in siblings)
    if cell.exemption.kind == "test":  # A run decides anyway, so it matters only while the test is skipped.
        return cell.declared is not None and cell.declared.support is Support.YES
    return True


def _exempt_cells(row: Row, *, needed: bool) -> Iterator[ExemptCells]:
    groups: dict[tuple[str, str], dict[str, Cell]] = {}
    for name, cell in row.cells.items():
        # Every factory is exempt, so that is worth listing only where it hides a No.
        if not cell.exemption or (cell.exemption.cause is Cause.FACTORY and cell.unexempted.support is not Support.NO):
            continue
        if _changes_the_cell(cell) if needed else _is_unneeded(cell, row):
            groups.setdefault((cell.exemption.place, describe_verdict(cell.unexempted)), {})[name] = cell
    for (place, evidence), cells in groups.items():
        first = next(iter(cells.values()))
        exemption = first.exemption
        assert exemption
        detail = _what_it_hides(first) if needed else _why_keep(cells.values())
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


def _what_it_hides(cell: Cell) -> str:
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
