"""Everything that is known about one operator, as the document that `explain --format json` prints."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.analysis.document import SCHEMA
from opmatrix.analysis.history import Release
from opmatrix.analysis.question import Question
from opmatrix.model.advice import advise_on, advise_on_cell, describe_polyfills
from opmatrix.model.causes import Cause, Scope, Severity, describe_trigger
from opmatrix.model.declared import ANY_DEVICE, DeclarationMatch, DeclaredRule
from opmatrix.model.faults import Fault, Kind, Occurrence, group_faults, occurrences_in_row
from opmatrix.model.matrix import Basis, Matrix, Row, describe_basis, remedy_for
from opmatrix.model.names import Names
from opmatrix.model.patterns import Pattern, code_patterns
from opmatrix.model.records import Catalog, Measurements, OpInfo, device_type, with_variant
from opmatrix.model.rule import Evidence, describe_samples, measured_verdict
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Source, Support, Verdict
from opmatrix.system.errors import OpmatrixError


class ExemptionNote(Struct, frozen=True):
    support: Support
    reason: str
    place: str
    link: str
    applied: bool
    """False when the run decides the cell."""
    kind: str


class DeclarationNote(Struct, frozen=True):
    kind: str
    active: bool
    place: str
    description: str


class CellEvidence(Struct, frozen=True):
    verdict: Verdict
    disagrees: bool
    exemption: ExemptionNote | None
    measured: Verdict | None
    samples: str
    declared: Verdict | None
    declarations: tuple[DeclarationNote, ...]
    remedy: str
    """How to get an answer for an Unknown."""
    repro: str
    releases: dict[str, Verdict | None]
    """What was measured on the CPU in each shipped release, exemptions aside. None where it was not run."""
    polyfills: tuple[str, ...]
    """The rules of `opmatrix.polyfill()` with which a No was measured to work."""
    advice: tuple[str, ...]
    advice_code: str
    quoted: tuple[DeclarationNote, ...] = ()
    """The declarations that the detail of `declared` quotes."""


class FailureEvidence(Struct, frozen=True):
    """One fault, with its worst call, and every transform that shows it."""

    cause: Cause
    trigger: str
    """The edge input of a known issue, and empty for an ordinary call."""
    call: str
    message: str
    expected: str
    actual: str
    repro: str
    advice: tuple[str, ...]
    transforms: tuple[str, ...] = ()
    """Wrong results and known issues are listed for columns that were not selected too."""
    id: str = ""
    """What `--fault` takes."""
    kind: Kind | None = None
    transform: str = ""
    """The transform that `repro` runs."""
    scope: Scope | None = None
    when: str = ""
    severity: Severity | None = None
    autograd: bool = False
    fixed_in: str = ""
    polyfills: tuple[str, ...] = ()


class OpInfoNote(Struct, frozen=True):
    name: str
    variant: str
    origin: str
    left_out: str
    """Why it cannot run on the device, or empty."""
    dtypes: tuple[str, ...]
    supports_autograd: bool
    supports_forward_ad: bool
    supports_fwgrad_bwgrad: bool


class OperatorEvidence(Struct, frozen=True):
    name: str
    apis: tuple[str, ...]
    namesakes: tuple[str, ...]
    """Other rows that the user may have meant: `nn.functional.dropout` for `dropout`."""
    usage: float
    usage_share: float
    """Its share of the whole ranking."""
    ranking: str
    opinfos: tuple[OpInfoNote, ...]
    cells: dict[str, CellEvidence]
    failures: tuple[FailureEvidence, ...]
    """Worst first."""
    pattern: Pattern | None = None
    """Set if the row is a code pattern, and not an operator."""


class Explanation(Struct, frozen=True):
    schema: int
    torch: str
    device: str
    evidence: Evidence
    rests_on: str
    kernel: str | None
    other_kernels: tuple[str, ...]
    obstacle: Cause | None
    meaning: str
    candidates: dict[str, tuple[str, ...]]
    """The operators that a kernel or message may come from, with the transforms under which their runs met it."""
    operator: OperatorEvidence | None
    where: str | None
    """The user's `file:line` in a traceback."""
    source: str
    advice: tuple[str, ...]
    """For a message, what to do about it. Otherwise, what to do about each of the operator's failures."""
    advice_code: str
    commit: str
    platform: str


class Answer(Struct, frozen=True):
    """An explanation, with the matrix and the faults that it was made from, which the views put into words."""

    explanation: Explanation
    matrix: Matrix
    faults: tuple[Fault, ...]
    """Those that a run has shown, one for each of the operator's `failures`."""
    is_one_fault: bool = False

    @property
    def operator(self) -> OperatorEvidence | None:
        return self.explanation.operator

    def only(self, fault_id: str) -> "Answer":
        """The same with one fault alone."""
        operator, wanted = self.operator, fault_id.strip().lower()
        if operator is None:
            raise OpmatrixError("--fault needs one operator, and this message names none. Run it without --fault.")
        faults = tuple(fault for fault in self.faults if fault.id == wanted)
        if not faults:
            others = f"It has {', '.join(fault.id for fault in self.faults)}" if self.faults else "It has none here"
            raise OpmatrixError(
                f"{operator.name} has no fault {fault_id!r} on torch {self.explanation.torch}. {others}. "
                "The fault may show under other --transforms, with --edges, or in another release's --snapshot."
            )
        operator = replace(operator, failures=tuple(failure for failure in operator.failures if failure.id == wanted))
        return Answer(replace(self.explanation, operator=operator), self.matrix, faults, is_one_fault=True)


def build_explanation(
    question: Question,
    matrix: Matrix,
    catalog: Catalog,
    names: Names,
    declarations: DeclaredRule,
    releases: Sequence[Release],
) -> Answer:
    """`matrix` holds the question's subject alone, or no row."""
    basis = matrix.basis
    operator = None
    faults: tuple[Fault, ...] = ()
    for row in matrix.rows:
        notes = tuple(_opinfo_note(opinfo, basis.device) for opinfo in names.opinfos(row.name))
        history = {release.version: release.cells(row.name) for release in releases}
        cells = {name: _cell_evidence(row, name, basis, history, declarations, notes) for name in row.cells}
        apis = tuple(api.name for api in catalog.apis if api.operator == row.name)
        faults = _measured_faults(row)
        operator = OperatorEvidence(
            row.name,
            apis,
            _namesakes(row.name, names),
            row.usage,
            matrix.usage_share,
            basis.ranking,
            notes,
            cells,
            tuple(_failure_evidence(fault, row) for fault in faults),
            pattern=code_patterns().get(row.name),
        )
    asked_by_name = question.kernel is None and question.obstacle is None
    explanation = Explanation(
        SCHEMA,
        basis.build.version,
        basis.device,
        basis.evidence,
        describe_basis(basis),
        question.kernel,
        question.other_kernels,
        question.obstacle,
        question.advice.meaning if question.advice else "",
        {} if asked_by_name else {row: question.seen_in.get(row, ()) for row in question.operators},
        operator,
        question.where,
        question.source,
        _advice(question, operator),
        question.advice.code if question.advice else "",
        basis.build.commit,
        basis.build.platform,
    )
    return Answer(explanation, matrix, faults)


def _advice(question: Question, operator: OperatorEvidence | None) -> tuple[str, ...]:
    if question.advice is None:
        parts: list[CellEvidence | FailureEvidence] = [*operator.cells.values(), *operator.failures] if operator else []
        return tuple(dict.fromkeys(sentence for part in parts for sentence in part.advice))
    if operator is None:
        return question.advice.sentences
    # The polyfill is offered only if it helped wherever the operator's runs met this message.
    met = question.seen_in.get(operator.name, ())
    rules = [cell.polyfills for name, cell in operator.cells.items() if transform_named(name).column in met]
    polyfills = (describe_polyfills(rules[0]),) if rules and all(rules) else ()
    return (*polyfills, *question.advice.sentences)


def _measured_faults(row: Row) -> tuple[Fault, ...]:
    """The row's faults that a run has shown, and also those that an exemption keeps off every list."""
    exempted = [
        Occurrence(row.name, name, cell.measurement.failure)
        for name, cell in row.cells.items()
        if cell.verdict.source is Source.EXEMPTION and cell.measurement and cell.measurement.failure
    ]
    faults = []
    for fault in group_faults(found for found in (*occurrences_in_row(row), *exempted) if found.measured):
        # The script is to be one of a selected transform, if the fault shows under any.
        selected = [found for found in fault.occurrences if found.selected]
        faults.append(Fault(fault.occurrences, Fault.of(selected).example) if selected else fault)
    return tuple(sorted(faults, key=lambda fault: fault.rank))


def _failure_evidence(fault: Fault, row: Row) -> FailureEvidence:
    example, failure = fault.example, fault.example.failure
    return FailureEvidence(
        failure.cause,
        describe_trigger(failure.trigger),
        failure.call,
        failure.message,
        failure.expected,
        failure.actual,
        failure.repro,
        advise_on(failure, row, example.transform, example.polyfills).sentences,
        tuple(dict.fromkeys(found.transform for found in fault.occurrences)),
        id=fault.id,
        kind=fault.kind,
        transform=example.transform,
        scope=fault.scope,
        when=fault.when,
        severity=fault.severity,
        autograd=fault.autograd,
        fixed_in=fault.fixed_in,
        polyfills=example.polyfills,
    )


def _namesakes(row: str, names: Names) -> tuple[str, ...]:
    last = row.rpartition(".")[2].lower()
    return tuple(sorted(other for other in names.rows if other != row and other.rpartition(".")[2].lower() == last))


def _note(found: DeclarationMatch) -> DeclarationNote:
    return DeclarationNote(found.declaration.kind, found.active, found.declaration.place, found.describe())


def _declarations(
    rule: DeclaredRule, row: str, transform: str, opinfos: Sequence[OpInfoNote]
) -> tuple[DeclarationNote, ...]:
    # A variant that cannot run on the device is described once, with its OpInfo, and not again under each transform.
    left_out = {with_variant(opinfo.name, opinfo.variant) for opinfo in opinfos if opinfo.left_out}
    notes = (
        _note(found)
        for found in rule.matches(row, transform_named(transform))
        if found.active or found.declaration.test or found.subject not in left_out
    )
    return tuple(dict.fromkeys(notes))


def _cell_evidence(
    row: Row, transform: str, basis: Basis, history: Measurements, rule: DeclaredRule, opinfos: Sequence[OpInfoNote]
) -> CellEvidence:
    """`history` holds the operator's measurements in each shipped release."""
    cell, column = row.cells[transform], transform_named(transform).column
    advice = advise_on_cell(cell, row, transform)
    entry = cell.exemption
    applied = cell.verdict != cell.unexempted
    return CellEvidence(
        cell.verdict,
        cell.disagrees,
        ExemptionNote(entry.support, entry.reason, entry.place, entry.link, applied, entry.kind) if entry else None,
        cell.measured,
        describe_samples(cell.measurement) if cell.measurement else "",
        cell.declared,
        _declarations(rule, row.name, transform, opinfos) if cell.declared else (),
        remedy_for(cell.verdict.cause, basis) if cell.verdict.source is Source.NONE else "",
        cell.repro,
        {version: measured_verdict(runs[column]) if column in runs else None for version, runs in history.items()},
        cell.polyfills,
        advice.sentences if advice else (),
        advice.code if advice else "",
        tuple(map(_note, rule.decide(row.name, transform_named(transform)).quoted)) if cell.declared else (),
    )


def _left_out(opinfo: OpInfo, device: str) -> str:
    if device == ANY_DEVICE or opinfo.runs_on(device):
        return ""
    limits = (limit.reason for limit in opinfo.decorators if limit.kind == "only" and limit.applies_on(device))
    return next(limits, "it has no dtype there") or "it is for other devices"


def _opinfo_note(opinfo: OpInfo, device: str) -> OpInfoNote:
    device = device_type(device)
    return OpInfoNote(
        opinfo.name,
        opinfo.variant,
        opinfo.origin,
        _left_out(opinfo, device),
        opinfo.dtypes_on(device),
        opinfo.supports_autograd,
        opinfo.supports_forward_ad,
        opinfo.supports_fwgrad_bwgrad,
    )
