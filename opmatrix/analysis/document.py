"""The JSON that `summary` and `report` print, and that `diff` reads back."""

from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from opmatrix.analysis.regressions import CellRun, Method, detailed_run_of, method_of, run_verdict
from opmatrix.model.causes import Cause, Scope, Severity, describe_trigger
from opmatrix.model.faults import Fault, Kind, all_faults
from opmatrix.model.matrix import Matrix, PatternTally, Row, Tally
from opmatrix.model.rule import Cell, Evidence
from opmatrix.model.verdict import Verdict
from opmatrix.system.errors import OpmatrixError
from opmatrix.system.files import refuse_newer

SCHEMA = 1


class CellDocument(Verdict, frozen=True):
    """A verdict, with what a later diff needs to know of the run behind it."""

    # Every release has written these two, so the schema requires them.
    partial: bool
    kernels: tuple[str, ...]
    disagrees: bool = False
    """Whether the declarations say Yes and the run No, or the other way round."""
    edges: bool = False
    """Whether edge inputs were tried. Without them, no known issue could be found."""
    run: CellRun | UnsetType = UNSET
    """What `diff` compares. Left out where it is the declared verdict itself."""
    run_detail: str | UnsetType = UNSET
    """What the run showed, where an exemption or a declaration decides the cell."""

    @property
    def verdict(self) -> Verdict:
        return Verdict(**{field: getattr(self, field) for field in Verdict.__struct_fields__})


class OperatorDocument(Struct, frozen=True, kw_only=True):
    name: str
    usage: float
    """The raw count."""
    weight: float | None = None
    """Its weight in the usage shares. It is None in a document that gives only `usage`."""
    has_opinfo: bool = True
    variants: tuple[str, ...] | None = None
    """The variant of each of its OpInfos. It is None in a document of opmatrix 0.1."""
    cells: dict[str, CellDocument]


class ForwardAd(Struct, frozen=True):
    """Forward mode among the selection's OpInfo-tested operators, by the OpInfos' flags."""

    operators: int
    differentiable: int
    with_forward_ad: int
    without_forward_ad: int
    """Differentiable, but only in reverse mode."""
    coverage: int
    """How many have forward AD and are not No under jvp, which is discover_coverage's figure."""
    jvp_yes: int
    """This and the next two split `with_forward_ad` by the verdict under jvp, exemptions aside."""
    jvp_no: int
    jvp_unknown: int


class FaultDocument(Struct, frozen=True):
    """One fault, with the operators and the columns in which it shows."""

    cause: Cause
    root: str
    operators: tuple[str, ...]
    transforms: tuple[str, ...]
    triggers: tuple[str, ...]
    """The edge inputs that show it. It is empty when an ordinary call shows it too."""
    call: str
    message: str
    """This, `call` and the fields below describe the worst place where it shows: `operator` under `transform`."""
    id: str = ""
    """What `explain --fault` takes."""
    kind: Kind | None = None
    operator: str = ""
    transform: str = ""
    scope: Scope | None = None
    when: str = ""
    severity: Severity | None = None
    autograd: bool = False
    fixed_in: str = ""
    polyfills: tuple[str, ...] = ()


class Document(Struct, frozen=True, kw_only=True):
    """A report. A summary is the same without `operators` and `patterns`."""

    schema: int
    torch: str
    device: str
    dtype: str = ""
    evidence: Evidence
    measured: str = ""
    test_files: tuple[str, ...] = ()
    selection: str = ""
    ranking: str = ""
    polyfill: bool = False
    by_call: bool = False
    """Whether calls weigh by their own forms."""
    method: Method | None = None
    """How it was measured. It is None in a document of opmatrix 0.1."""
    usage_share: float
    summary: dict[str, Tally]
    known_issues: tuple[FaultDocument, ...] = ()
    """Those of `faults` that give no error, or that show at edge inputs."""
    faults: tuple[FaultDocument, ...] = ()
    """Every fault, worst and most used first."""
    pattern_summary: PatternTally | None = None
    patterns: tuple[OperatorDocument, ...] | UnsetType = UNSET
    """The code patterns, which are in no other count."""
    forward_ad: ForwardAd | UnsetType = UNSET
    operators: tuple[OperatorDocument, ...] | UnsetType = UNSET


class _Header(Struct):
    schema: Any = None
    summary: Any = None


def summary_document(matrix: Matrix, forward_ad: ForwardAd | None = None) -> Document:
    basis, faults = matrix.basis, all_faults(matrix)
    return Document(
        schema=SCHEMA,
        torch=basis.build.version,
        device=basis.device,
        dtype=basis.dtype,
        evidence=basis.evidence,
        measured=basis.measured,
        test_files=basis.test_files,
        selection=basis.selection,
        ranking=basis.ranking,
        polyfill=basis.settings.polyfill,
        by_call=matrix.by_call,
        method=method_of(basis),
        usage_share=matrix.usage_share,
        summary=matrix.summary(),
        known_issues=tuple(map(fault_document, filter(_is_known_issue, faults))),
        faults=tuple(map(fault_document, faults)),
        pattern_summary=matrix.pattern_tally(),
        forward_ad=forward_ad or UNSET,
    )


def _is_known_issue(fault: Fault) -> bool:
    return fault.cause is Cause.WRONG_RESULT or any(found.failure.trigger for found in fault.occurrences)


def fault_document(fault: Fault) -> FaultDocument:
    example = fault.example
    return FaultDocument(
        *fault.root,
        fault.operators,
        fault.transforms,
        tuple(map(describe_trigger, fault.triggers)),
        example.failure.call,
        example.failure.message,
        id=fault.id,
        kind=fault.kind,
        operator=example.operator,
        transform=example.transform,
        scope=fault.scope,
        when=fault.when,
        severity=fault.severity,
        autograd=fault.autograd,
        fixed_in=fault.fixed_in,
        polyfills=example.polyfills,
    )


def report_document(matrix: Matrix) -> Document:
    operators, patterns = (tuple(map(_operator_document, rows)) for rows in (matrix.rows, matrix.patterns))
    return msgspec.structs.replace(summary_document(matrix), operators=operators, patterns=patterns or UNSET)


def _operator_document(row: Row) -> OperatorDocument:
    cells = {transform: cell_document(cell) for transform, cell in row.cells.items()}
    return OperatorDocument(
        name=row.name, usage=row.usage, weight=row.weight, has_opinfo=row.has_opinfo, variants=row.variants, cells=cells
    )


def cell_document(cell: Cell) -> CellDocument:
    run, below = detailed_run_of(cell), run_verdict(cell)
    covered = below.source is not cell.verdict.source
    return CellDocument(
        **msgspec.structs.asdict(cell.verdict),
        disagrees=cell.disagrees,
        edges=run.edges,
        run=run if cell.measurement or covered else UNSET,
        run_detail=below.detail if covered else UNSET,
    )


def is_report(data: bytes) -> bool:
    """Whether JSON is a report or a summary, as opposed to a snapshot or something foreign."""
    try:
        return msgspec.json.decode(data, type=_Header).summary is not None
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError):
        return False


def decode_report(data: bytes, place: str) -> tuple[Document, tuple[OperatorDocument, ...]]:
    """Decode JSON for which `is_report` is true, and return the document and its operators."""
    remedy = "Write one with `opmatrix report --format json -o FILE`."
    try:
        refuse_newer(msgspec.json.decode(data, type=_Header).schema, SCHEMA, place, "report")
        document = msgspec.json.decode(data, type=Document)
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError) as error:
        raise OpmatrixError(f"{place}: not a report, or a damaged one ({error}). {remedy}") from None
    if isinstance(document.operators, UnsetType):
        raise OpmatrixError(f"{place}: this is a summary, which lists no operators. {remedy}")
    return document, document.operators
