"""Skips and expected failures that are no longer needed, judged as PyTorch's own test would judge them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from opmatrix.model.causes import Cause
from opmatrix.model.declared import DeclaredRule
from opmatrix.model.matrix import Matrix, Row
from opmatrix.model.names import Names
from opmatrix.model.records import OpInfo, device_type
from opmatrix.model.rule import Cell
from opmatrix.model.suite import ALIAS_COLUMNS, DEMANDS, INPLACE_COLUMNS
from opmatrix.model.transforms import TRANSFORMS, Transform, transform_named
from opmatrix.model.verdict import Support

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


class _Origin(NamedTuple):
    """What lies behind a declared No."""

    kind: str
    file: str
    line: int
    text: str
    variant: str | None = None
    """None is every variant."""


def passing_rows(matrix: Matrix) -> list[str]:
    """The rows with a declared No that passes when run."""
    return [row.name for row in matrix.rows if _passing(row)]


def tested_with(rows: Sequence[str], names: Names) -> list[str]:
    """Those rows with their OpInfos' aliases and in-place variants, which PyTorch runs in the same test."""
    return list(dict.fromkeys(other for row in rows for opinfo in names.op_db_opinfos(row) for other in opinfo.rows))


def _passing(row: Row) -> list[str]:
    return [name for name, cell in row.cells.items() if cell.disagrees and cell.measured and cell.measured.support]


class StaleEntries:
    def __init__(self, rule: DeclaredRule, names: Names, related: Matrix) -> None:
        """`related` holds the rows that `tested_with` gives."""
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
        # A shared set puts one line under several tests, also under those that were not selected.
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
                    *origin[:4],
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
        entries = [(skip.declaration, skip) for skip in self._rule.findings(row, transform) if skip.is_skip]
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
                *opinfo.aliases * (transform.column in ALIAS_COLUMNS),
                *opinfo.inplace * with_inplace,
            ]
            for other in others:
                if (verdict := self._cells[other][name].measured) is not None and verdict.support is Support.NO:
                    yield f"the test also runs {other}, which fails ({verdict.cause})"

    def _unmet_demands(self, opinfo: OpInfo, name: str, with_inplace: bool) -> Iterator[str]:
        measurement = self._cells[opinfo.name][name].measurement
        if measurement is None:
            return
        if measurement.suite is None:  # without a record for each variant, the row's conditions speak for all
            yield from (f"on condition: {condition}" for condition in measurement.conditions)
            yield from ["only its shapes and dtypes could be judged"] * measurement.types_only
        for unmet in measurement.suite or ():
            code, _, variant = unmet.partition(" ")
            if variant == opinfo.variant and (code != "inplace" or with_inplace):
                yield DEMANDS[code].unmet if code in DEMANDS else code

    def _test_ids(self, opinfos: Sequence[OpInfo], transform: Transform) -> Iterator[str]:
        """As `instantiate_device_type_tests` names the classes and their methods."""
        for opinfo in opinfos:
            test, dtypes = self._rule.test_of(opinfo, transform)
            operator = "_".join(filter(None, [opinfo.name, opinfo.variant])).replace(".", "_")
            for dtype in dtypes if test else ():
                assert test
                test_class = (test.test_class or transform.test_classes[0]) + self._device.upper()
                yield f"{test.file}::{test_class}::{test.name}_{operator}_{self._device}_{dtype}"
