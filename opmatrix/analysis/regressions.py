"""What counts as a regression, for `diff` and for a tracking issue's comment.

A call regresses when it worked and now fails, or when its error has become a wrong value or a crash. But the two sides
have not run the same calls: a release adds samples and variants, and accepts inputs that the one before refused. A
failure at a call that the earlier side never saw working is only newly found, and must not fail a gate.

`_works` asks the other side about the very call that failed. Where it cannot say, the cells are compared: a Yes must
not become a No or an Unknown, and neither a No nor a known issue may get worse, unless the variant is new or the probe
is stricter. The same question keeps a failure that the later probe only missed from being called fixed.
"""

from collections.abc import Collection
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.causes import FAILURES_WORST_FIRST, Cause, Scope, Severity, Word
from opmatrix.model.matrix import Basis
from opmatrix.model.records import CHECKSUM_LENGTH, Build, Measurement, ProbeSettings, minor_version
from opmatrix.model.rule import Cell
from opmatrix.model.verdict import Source, Support, Verdict
from opmatrix.system.package import __version__

_LEVELS = {cause: level for level, cause in enumerate(reversed(FAILURES_WORST_FIRST), 1)}
# A missing kernel is an error like any other, so a move between those two is no change.
_LEVELS[Cause.MISSING_KERNEL] = _LEVELS[Cause.RAISES]
_UNUSUAL_CALL = "unusual_call"
"""The one trigger that needs no edge inputs: a corner that is worse than the failure of a usual call."""
_STRICTER_PROBES = ((0, 1), (0, 2), (0, 3))
"""The releases in which the probe began to find more failures. Each other release has the probe of the one before."""


class ChangeKind(Word):
    REGRESSED = "regressed"
    FIXED = "fixed"
    FOUND = "found"
    """Worse than it was, but where the earlier side did not look: in a new variant, or by a stricter probe."""
    CHANGED = "changed"
    """It still fails, but no worse. Or it has moved to or from Unknown."""


_MILDER_KINDS = (ChangeKind.FOUND, ChangeKind.CHANGED, ChangeKind.FIXED)


class Method(Struct, frozen=True):
    """What one side measured, and how hard it looked."""

    build: str = ""
    """Names the code that was measured. It is empty when that is not known, as with a user's own modules."""
    opmatrix: str = "0.1.0"
    """The release whose probe ran."""
    thorough: bool = False
    release: str = ""
    """The torch release, if it was measured as the shipped ones are, so that a script's outcome there holds here."""

    @classmethod
    def of(cls, build: Build, settings: ProbeSettings, opmatrix: str) -> "Method":
        own_code = settings.imports or settings.opinfos
        ran = f"{build.version} {settings.device} {settings.dtype} {settings.polyfill}"
        as_shipped = (settings.device, settings.dtype) == ("cpu", "float32") and not (own_code or settings.polyfill)
        return cls("" if own_code else ran, opmatrix, settings.thorough, build.release if as_shipped else "")

    def stricter_than(self, other: "Method") -> bool:
        return _probe_of(self.opmatrix) > _probe_of(other.opmatrix) or self.thorough > other.thorough


@cache
def _probe_of(opmatrix: str) -> tuple[int, ...]:
    """The release whose probe a version of opmatrix has. One that is newer than ours is taken to have its own."""
    release = minor_version(opmatrix)
    if release > minor_version(__version__):
        return release
    return max((stricter for stricter in _STRICTER_PROBES if stricter <= release), default=())


class FailedCall(Struct, frozen=True, omit_defaults=True):
    """What a comparison needs to know of one `Failure`, whose fields these are."""

    trigger: str = ""
    edge: str = ""
    scope: Scope | None = None
    severity: Severity | None = None
    passes_on: tuple[str, ...] = ()
    fails_on: tuple[str, ...] = ()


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
    edges_passed: str | None = None
    calls: tuple[FailedCall, ...] = ()
    """These two are filled in by `detailed_run_of`."""

    def issue_at(self, trigger: str) -> tuple[Cause | None, str]:
        """The cause and the variant of the known issue at a trigger. The cause is None if there is none."""
        return next(((cause, variant) for at, cause, variant in self.issues if at == trigger), (None, ""))

    def call_at(self, trigger: str) -> FailedCall:
        """The call that fails at a trigger, or with an empty trigger the ordinary one."""
        return next((call for call in self.calls if call.trigger == trigger), FailedCall())


class CellChange(Struct, frozen=True):
    kind: ChangeKind
    """The gravest of its changes."""
    ordinary: ChangeKind | None
    """The change for ordinary calls."""
    issues: dict[str, ChangeKind]
    """The changes of known issues, by trigger."""
    new_variant: bool

    def triggers(self, *kinds: ChangeKind) -> list[str]:
        return [trigger for trigger, kind in self.issues.items() if kind in kinds]

    @property
    def new_triggers(self) -> list[str]:
        """The triggers of the known issues that are new or worse. Of a regression, only those that are one."""
        return self.triggers(ChangeKind.REGRESSED if self.kind is ChangeKind.REGRESSED else ChangeKind.FOUND)

    @property
    def fixed_triggers(self) -> list[str]:
        return self.triggers(ChangeKind.FIXED)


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


def detailed_run_of(cell: Cell) -> CellRun:
    """The run with what is known of single calls, which a tracking issue has no room to store."""
    measurement = cell.measurement or Measurement()
    calls = tuple(
        FailedCall(one.trigger, one.edge, one.scope, one.severity, one.passes_on, one.fails_on)
        for one in measurement.failures
    )
    return replace(run_of(cell), edges_passed=measurement.edges_passed, calls=calls)


def cell_change(
    old: CellRun, new: CellRun, methods: tuple[Method, Method], new_variants: Collection[str] = ()
) -> CellChange | None:
    """How a cell changed, if it did. `new_variants` are those of its operator that only the later side has."""
    if old == new:
        return None
    comparison = _Comparison(old, new, *methods, new_variants)
    ordinary = comparison.ordinary_change()
    triggers = dict.fromkeys(trigger for run in (new, old) for trigger, _, _ in run.issues)
    issues = {trigger: kind for trigger in triggers if (kind := comparison.issue_change(trigger))}
    if ChangeKind.REGRESSED in (ordinary, *issues.values()):
        kind = ChangeKind.REGRESSED
    elif ordinary in (ChangeKind.FIXED, ChangeKind.FOUND):
        kind = ordinary
    elif others := [kind for kind in _MILDER_KINDS if kind in (ordinary, *issues.values())]:
        kind = others[0]
    else:
        return None
    return CellChange(kind, ordinary, issues, comparison.in_new_variant)


class _Comparison(Struct, frozen=True):
    """One cell on both sides."""

    old: CellRun
    new: CellRun
    before: Method
    after: Method
    new_variants: Collection[str]

    @property
    def stricter(self) -> bool:
        first_run = self.old.source is Source.DECLARED and self.new.source is Source.MEASURED
        return first_run or self.after.stricter_than(self.before)

    @property
    def as_many_pass(self) -> bool:
        """A cell keeps only one failure. If as many samples pass as before, the others are taken to be unharmed."""
        return self.new.passed >= (self.old.passed or int(self.old.support is Support.YES))

    @property
    def in_new_variant(self) -> bool:
        return self.new.support is Support.NO and self.new.variant in self.new_variants and self.as_many_pass

    def ordinary_change(self) -> ChangeKind | None:
        """How the result of ordinary calls has changed, leaving known issues aside."""
        old, new, kind = self.old, self.new, _direction(self.old, self.new)
        worked = self._works(new.call_at(""), on_later_side=False)
        if kind is ChangeKind.FIXED:
            return ChangeKind.CHANGED if self._works(old.call_at(""), on_later_side=True) is False else kind
        if kind and worked and new.support is Support.NO:
            return ChangeKind.REGRESSED
        if kind is not ChangeKind.REGRESSED:
            return kind
        # A stricter probe cannot explain why samples that passed now all fail, unless both sides ran the same code.
        same_code = bool(self.before.build) and self.before.build == self.after.build
        old_ran = old.source is Source.MEASURED and old.cause is not Cause.NOT_DIFFERENTIABLE
        broken = new.support is Support.NO and not new.partial and not same_code and old_ran
        if self.in_new_variant or (self.stricter and not broken):
            return ChangeKind.FOUND
        if old.support is Support.NO and _is_error(old.cause) and new.cause is not old.cause and not _widens(old, new):
            return kind if _is_dangerous(new.cause, new.call_at("")) or (broken and old.partial) else ChangeKind.CHANGED
        return ChangeKind.FOUND if worked is False and self.as_many_pass else kind

    def issue_change(self, trigger: str) -> ChangeKind | None:
        """How the known issue at a trigger has changed. One side at least has one."""
        old, new = self.old, self.new
        (old_cause, _), (new_cause, variant) = old.issue_at(trigger), new.issue_at(trigger)
        old_call, new_call = old.call_at(trigger), new.call_at(trigger)
        if new_cause is None:
            works = self._works(old_call, on_later_side=True)
            looked = (
                (new.edges or trigger == _UNUSUAL_CALL)
                and new.support is not Support.UNKNOWN
                and not _hides(new, old, old_cause)
            )
            return ChangeKind.FIXED if (looked if works is None else works) else None
        worked = self._works(new_call, on_later_side=False)
        if old_cause and _level(old_cause) == _level(new_cause):
            return ChangeKind.REGRESSED if worked and old_call.edge != new_call.edge else None
        if worked:
            return ChangeKind.REGRESSED
        if old_cause and not (_level(new_cause) > _level(old_cause) and _is_dangerous(new_cause, new_call)):
            return ChangeKind.CHANGED
        if not old_cause and _hides(old, new, new_cause):
            return None
        looked = (old.edges or trigger == _UNUSUAL_CALL) and not self.stricter and variant not in self.new_variants
        return ChangeKind.REGRESSED if looked and (old_cause or worked is None) else ChangeKind.FOUND

    def _works(self, call: FailedCall, *, on_later_side: bool) -> bool | None:
        """Whether the other side has seen a failing call work. It is None if that side cannot say."""
        run, method = (self.new, self.after) if on_later_side else (self.old, self.before)
        if self.before.release and self.after.release and method.release in (*call.passes_on, *call.fails_on):
            return method.release in call.passes_on
        # A checksum stands for the same run only within one probe.
        same_probe = not (self.stricter or self.before.stricter_than(self.after))
        if not call.edge or run.edges_passed is None or not same_probe:
            return None
        return not _checksums(call.edge).isdisjoint(_checksums(run.edges_passed))


def _checksums(joined: str) -> set[str]:
    return {joined[start : start + CHECKSUM_LENGTH] for start in range(0, len(joined), CHECKSUM_LENGTH)}


def _direction(old: CellRun, new: CellRun) -> ChangeKind | None:
    """How the verdict on ordinary calls has moved."""
    if old.support is Support.UNKNOWN:
        return {Support.NO: ChangeKind.FOUND, Support.YES: ChangeKind.CHANGED}.get(new.support)
    if old.support is Support.YES:
        lost_derivative = old.cause is Cause.PASSED and new.cause is Cause.NOT_DIFFERENTIABLE
        return ChangeKind.REGRESSED if lost_derivative or not new.support else None
    if new.support is not Support.NO:
        return ChangeKind.FIXED if new.support else ChangeKind.CHANGED
    if old.cause not in _LEVELS or new.cause not in _LEVELS:
        return None if old.cause is new.cause else ChangeKind.CHANGED
    if _widens(old, new):
        return ChangeKind.REGRESSED
    if _widens(new, old):  # The corner that shows now was hidden before, unless it is worse than all that was known.
        known = max(_level(old.cause), _level(old.issue_at(_UNUSUAL_CALL)[0]))
        return ChangeKind.REGRESSED if _level(new.cause) > known else ChangeKind.CHANGED
    was, now = ((_LEVELS[run.cause], not run.partial) for run in (old, new))
    return None if was == now else ChangeKind.REGRESSED if now > was else ChangeKind.CHANGED


def _widens(one: CellRun, other: CellRun) -> bool:
    """Whether every usual call works on one side, and some fail on the other."""
    return one.call_at("").scope is Scope.CORNER and other.call_at("").scope in (Scope.COMMON, Scope.ALWAYS)


def _level(cause: Cause | None) -> int:
    return _LEVELS.get(cause, _LEVELS[Cause.RAISES]) if cause else 0


def _is_error(cause: Cause) -> bool:
    return cause in (Cause.RAISES, Cause.MISSING_KERNEL)


def _is_dangerous(cause: Cause, call: FailedCall) -> bool:
    """Whether a failure is worse than an error. A right value in another dtype is not."""
    return _level(cause) > _LEVELS[Cause.RAISES] and call.severity is not Severity.DTYPE


def _hides(run: CellRun, other: CellRun, issue: Cause | None) -> bool:
    """Whether a No may hide a known issue that the other side has. It hides any that is no worse than itself."""
    return run.support is Support.NO and other.cause is not run.cause and _LEVELS.get(run.cause, 0) >= _level(issue)
