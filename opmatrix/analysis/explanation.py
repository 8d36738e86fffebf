"""Everything that is known about one operator, as the document that `explain --format json` prints."""

from collections.abc import Sequence

from msgspec import Struct

from opmatrix.analysis.document import SCHEMA
from opmatrix.analysis.question import Question
from opmatrix.analysis.releases import Release
from opmatrix.model.causes import Cause
from opmatrix.model.declared import ANY_DEVICE, DeclaredRule
from opmatrix.model.matrix import Matrix
from opmatrix.model.measured import describe_samples, measured_verdict
from opmatrix.model.names import Names
from opmatrix.model.records import Catalog, OpInfo, device_type, with_variant
from opmatrix.model.rule import Cell, Evidence
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support, Verdict
from opmatrix.views.wording import describe_basis, remedy_for


class ExemptionNote(Struct, frozen=True):
    support: Support
    reason: str
    place: str
    link: str
    applied: bool
    """False when a measured wrong result or crash overrules it."""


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
    """Of the whole ranking."""
    ranking: str
    opinfos: tuple[OpInfoNote, ...]
    cells: dict[str, CellEvidence]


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


def build_explanation(
    question: Question,
    matrix: Matrix,
    catalog: Catalog,
    names: Names,
    declarations: DeclaredRule,
    releases: Sequence[Release],
) -> Explanation:
    """`matrix` holds the question's subject alone, or no row."""
    basis = matrix.basis
    operator = None
    for row in matrix.rows:
        notes = tuple(_opinfo_note(opinfo, basis.device) for opinfo in names.opinfos(row.name))
        history = {release.version: release.cells(row.name) for release in releases}
        cells = {
            transform: _cell_evidence(
                cell,
                _declarations(declarations, row.name, transform, notes) if cell.declared else (),
                remedy_for(cell.verdict.cause, basis) if cell.verdict is cell.unexempted else "",
                {
                    version: measured_verdict(runs[transform]) if transform in runs else None
                    for version, runs in history.items()
                },
            )
            for transform, cell in row.cells.items()
        }
        apis = tuple(api.name for api in catalog.apis if api.operator == row.name)
        namesakes = _namesakes(row.name, names)
        operator = OperatorEvidence(
            row.name, apis, namesakes, row.usage, matrix.usage_share, basis.ranking, notes, cells
        )
    asked_by_name = question.kernel is None and question.obstacle is None
    return Explanation(
        SCHEMA,
        basis.build.version,
        basis.device,
        basis.evidence,
        describe_basis(basis),
        question.kernel,
        question.other_kernels,
        question.obstacle,
        question.meaning,
        {} if asked_by_name else {row: question.seen_in.get(row, ()) for row in question.operators},
        operator,
    )


def _namesakes(row: str, names: Names) -> tuple[str, ...]:
    last = row.rpartition(".")[2].lower()
    return tuple(sorted(each for each in names.rows if each != row and each.rpartition(".")[2].lower() == last))


def _declarations(
    rule: DeclaredRule, row: str, transform: str, opinfos: Sequence[OpInfoNote]
) -> tuple[DeclarationNote, ...]:
    # What holds in every test of a variant that is left out anyway would only repeat under each transform.
    left_out = {with_variant(each.name, each.variant) for each in opinfos if each.left_out}
    notes = (
        DeclarationNote(each.declaration.kind, each.active, each.declaration.place, each.describe())
        for each in rule.findings(row, transform_named(transform))
        if each.active or each.declaration.test or each.subject not in left_out
    )
    return tuple(dict.fromkeys(notes))


def _cell_evidence(
    cell: Cell, declarations: tuple[DeclarationNote, ...], remedy: str, releases: dict[str, Verdict | None]
) -> CellEvidence:
    entry = cell.exemption
    applied = cell.verdict != cell.unexempted
    return CellEvidence(
        cell.verdict,
        cell.disagrees,
        ExemptionNote(entry.support, entry.reason, entry.place, entry.link, applied) if entry else None,
        cell.measured,
        describe_samples(cell.measurement) if cell.measurement else "",
        cell.declared,
        declarations,
        remedy if cell.verdict.support is Support.UNKNOWN else "",
        cell.repro,
        releases,
    )


def _left_out(opinfo: OpInfo, device: str) -> str:
    if device == ANY_DEVICE or opinfo.runs_on(device):
        return ""
    limits = (each.reason for each in opinfo.decorators if each.kind == "only" and each.applies_on(device))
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
