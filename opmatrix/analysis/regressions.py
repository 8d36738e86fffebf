"""What counts as a regression, for `diff` and for a tracking issue's comment.

A cell regresses when a Yes becomes a No or an Unknown, when a No gets worse, or when a known issue appears or gets
worse. But a failure that the earlier side never looked for is only newly found, and must not fail a gate. That is so in
a variant that the earlier torch lacked, at edge inputs that it did not try, and under a stricter probe.
"""

from collections.abc import Collection

from msgspec import Struct

from opmatrix.model.causes import FAILURES_WORST_FIRST, Cause, Word
from opmatrix.model.matrix import Basis
from opmatrix.model.records import Build, Measurement, ProbeSettings, minor_version
from opmatrix.model.rule import Cell
from opmatrix.model.verdict import Source, Support, Verdict
from opmatrix.system.package import __version__

_SEVERITY = {cause: level for level, cause in enumerate(reversed(FAILURES_WORST_FIRST), 1)}
# A missing kernel is an error like any other, so a move between those two is no change.
_ERROR = _SEVERITY[Cause.MISSING_KERNEL] = _SEVERITY[Cause.RAISES]
_STRICTER_PROBES = ((0, 1), (0, 2), (0, 3))
"""The releases in which the probe began to find more failures. Each other release has the probe of the one before."""


class ChangeKind(Word):
    REGRESSED = "regressed"
    FIXED = "fixed"
    FOUND = "found"
    """Worse than it was, but where the earlier side did not look: in a new variant, or by a stricter probe."""
    CHANGED = "changed"


class Method(Struct, frozen=True):
    """What one side measured, and how hard it looked."""

    build: str = ""
    """Names the code that was measured. It is empty when that is not known, as with a user's own modules."""
    opmatrix: str = "0.1.0"
    """The release whose probe ran."""
    thorough: bool = False

    @classmethod
    def of(cls, build: Build, settings: ProbeSettings, opmatrix: str) -> "Method":
        own_code = settings.imports or settings.opinfos
        ran = f"{build.version} {settings.device} {settings.dtype} {settings.polyfill}"
        return cls("" if own_code else ran, opmatrix, settings.thorough)

    def stricter_than(self, other: "Method") -> bool:
        return _probe_of(self.opmatrix) > _probe_of(other.opmatrix) or self.thorough > other.thorough


def _probe_of(opmatrix: str) -> tuple[int, ...]:
    """The release whose probe a version of opmatrix has. One that is newer than ours is taken to have its own."""
    release = minor_version(opmatrix)
    if release > minor_version(__version__):
        return release
    return max((stricter for stricter in _STRICTER_PROBES if stricter <= release), default=())


class CellRun(Struct, frozen=True, omit_defaults=True):
    """What a comparison needs to know of a cell, leaving exemptions aside."""

    support: Support
    cause: Cause
    source: Source = Source.MEASURED
    partial: bool = False
    edges: bool = False
    """Whether edge inputs were tried."""
    issues: tuple[tuple[str, Cause, str], ...] = ()
    """The trigger, cause and variant of each known issue."""
    variant: str = ""
    """The variant that fails."""
    passed: int = 0
    """How many samples passed. The earlier side may leave it out."""


class CellChange(Struct, frozen=True):
    kind: ChangeKind
    new_variant: bool = False
    new_triggers: tuple[str, ...] = ()
    """The triggers of the known issues that are new or worse."""
    fixed_triggers: tuple[str, ...] = ()


def method_of(basis: Basis) -> Method:
    return Method.of(basis.build, basis.settings, basis.opmatrix)


def run_verdict(cell: Cell) -> Verdict:
    """The verdict with no exemption, and with no declared Yes to cover for a run that does not decide."""
    return cell.measured if cell.measured and cell.unexempted.support else cell.unexempted


def run_of(cell: Cell) -> CellRun:
    verdict, measurement = run_verdict(cell), cell.measurement or Measurement()
    return CellRun(
        verdict.support,
        verdict.cause,
        verdict.source,
        verdict.partial,
        measurement.edges,
        tuple((issue.trigger, issue.cause, issue.variant) for issue in measurement.issues),
        measurement.failure.variant if measurement.failure else "",
        measurement.passed,
    )


def cell_change(
    old: CellRun, new: CellRun, methods: tuple[Method, Method], new_variants: Collection[str] = ()
) -> CellChange | None:
    """How a cell changed, if it did. `new_variants` are those of its operator that only the later side has."""
    if old == new:
        return None
    stricter = methods[1].stricter_than(methods[0]) or (old.source is Source.DECLARED and new.source is Source.MEASURED)
    same_code = bool(methods[0].build) and methods[0].build == methods[1].build
    # A cell keeps only one failure. If as many samples pass as before, the older variants are taken to be unharmed.
    old_passes = old.passed or int(old.support is Support.YES)
    in_new_variant = new.support is Support.NO and new.variant in new_variants and new.passed >= old_passes
    old_ran = old.source is Source.MEASURED and old.cause is not Cause.NOT_DIFFERENTIABLE
    kind = _direction(old, new)
    if kind is ChangeKind.REGRESSED:
        # A stricter probe cannot explain why samples that passed now all fail, unless both sides ran the same code.
        broken = new.support is Support.NO and not new.partial and not same_code and old_ran
        if in_new_variant or (stricter and not broken):
            kind = ChangeKind.FOUND
    appeared = _worse_issues(old, new)
    fixed = _worse_issues(new, old) if new.edges and new.support is not Support.UNKNOWN else {}
    if old.edges and not stricter and any(variant not in new_variants for variant in appeared.values()):
        kind = ChangeKind.REGRESSED
    elif appeared and kind in (None, ChangeKind.CHANGED):
        kind = ChangeKind.FOUND
    elif fixed and kind is None:
        kind = ChangeKind.FIXED
    return CellChange(kind, in_new_variant, tuple(appeared), tuple(fixed)) if kind else None


def _direction(old: CellRun, new: CellRun) -> ChangeKind | None:
    """How the result of ordinary calls has changed, leaving known issues aside."""
    if old.support is Support.UNKNOWN:
        return {Support.NO: ChangeKind.FOUND, Support.YES: ChangeKind.CHANGED}.get(new.support)
    if old.support is Support.YES:
        lost_derivative = old.cause is Cause.PASSED and new.cause is Cause.NOT_DIFFERENTIABLE
        return ChangeKind.REGRESSED if lost_derivative or not new.support else None
    if new.support is not Support.NO:
        return ChangeKind.FIXED if new.support else ChangeKind.CHANGED
    if old.cause not in _SEVERITY or new.cause not in _SEVERITY:
        return None if old.cause is new.cause else ChangeKind.CHANGED
    was, now = ((_SEVERITY[run.cause], not run.partial) for run in (old, new))
    return None if was == now else ChangeKind.REGRESSED if now > was else ChangeKind.CHANGED


def _worse_issues(one: CellRun, other: CellRun) -> dict[str, str]:
    """The triggers at which `other` fails worse than `one`, each with the variant that fails.

    Where `one` is a No, its failure may have hidden any known issue that is no worse, so such an issue is not new.
    """
    hidden = _SEVERITY.get(one.cause, 0) if one.support is Support.NO and other.cause is not one.cause else 0
    known = {trigger: _SEVERITY.get(cause, _ERROR) for trigger, cause, _ in reversed(one.issues)}
    return {
        trigger: variant
        for trigger, cause, variant in other.issues
        if _SEVERITY.get(cause, _ERROR) > known.get(trigger, hidden)
    }
