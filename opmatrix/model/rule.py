"""The cell rule: how one operator under one transform becomes Yes, No or Unknown.

There are three kinds of evidence, and the first that gives an answer decides.

1. An exemption of the kind `override` says what the cell is. It can never hide a wrong result or a crash.
2. A measurement says No if any sample failed, and Yes if every conclusive sample passed (`measured_verdict`).
3. PyTorch's declarations say No if its test is skipped or expected to fail, and Yes if the test runs (`declared.py`).

When none of them answers, the cell is Unknown. A test that did not run is never taken for a Yes.

The other two kinds of exemption let a run decide. A `by_design` entry marks a No as intended. A `test` entry says that
PyTorch's test fails for reasons of its own, so the declared No is set aside. Either decides the cell only where there
can be no run. docs/cells.md gives the same rule as a table.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from opmatrix.model.causes import Cause, describe_trigger
from opmatrix.model.declared import DeclaredRule
from opmatrix.model.exemptions import Exemption, exemption_of
from opmatrix.model.names import Names
from opmatrix.model.patterns import code_patterns
from opmatrix.model.records import LAST_RESORT, Failure, Measurement, Measurements
from opmatrix.model.transforms import Transform
from opmatrix.model.verdict import KnownIssue, Source, Support, Verdict, unknown
from opmatrix.system.text import plural

Evidence = Literal["declared", "measured", "both"]
_NEVER_EXEMPT = (Cause.WRONG_RESULT, Cause.CRASH)


class Cell(Struct, frozen=True, omit_defaults=True, gc=False):
    """A verdict with all the evidence that went into it. A kind of evidence that `--evidence` leaves out is None."""

    verdict: Verdict
    unexempted: Verdict
    """The verdict under `--no-exemptions`."""
    exemption: Exemption | None
    measured: Verdict | None
    measurement: Measurement | None
    declared: Verdict | None
    polyfilled: Measurement | None = None
    """The run with the polyfill on, if a rule took part. Under `--polyfill` it is `measurement` too."""
    comments: tuple[str, ...] = ()
    """What the skip lists give as their reasons, when a skip or an xfail decides the cell."""

    @property
    def disagrees(self) -> bool:
        """Whether the declarations say Yes and the run No, or the other way round."""
        if self.measured is None or self.declared is None or (self.measurement and self.measurement.rules):
            return False
        if self.declared.cause is Cause.NOT_DIFFERENTIABLE:  # PyTorch's test skips it, and so declares nothing.
            return False
        return {self.measured.support, self.declared.support} == {Support.YES, Support.NO}

    @property
    def overrides_failure(self) -> bool:
        """Whether an override says Yes where the run failed."""
        return self.verdict.exempt and self.measured is not None and self.measured.support is Support.NO

    @property
    def polyfills(self) -> tuple[str, ...]:
        """The rules with which a No was measured to work."""
        if self.verdict.support is Support.NO and self.polyfilled and measured_verdict(self.polyfilled).support:
            return self.polyfilled.rules
        return ()

    @property
    def without_edges(self) -> bool:
        """Whether it passed a run that did not look for known issues."""
        return self.verdict.cause is Cause.PASSED and self.measurement is not None and not self.measurement.edges

    @property
    def failure(self) -> Failure | None:
        """The measured failure that makes the cell a No, if one does."""
        return self.measurement.failure if self.measurement and self.verdict.source is Source.MEASURED else None

    @property
    def repro(self) -> str:
        return self.measurement.failure.repro if self.measurement and self.measurement.failure else ""


class CellRule(Struct, frozen=True):
    """All the evidence of one run, from which it decides any cell."""

    names: Names
    evidence: Evidence
    declarations: DeclaredRule
    measurements: Measurements
    exemptions: Mapping[tuple[str, str], Exemption]
    polyfilled: Measurements = {}

    def cell(self, row: str, transform: Transform) -> Cell:
        measurement, polyfilled = (
            None if self.evidence == "declared" else found.get(row, {}).get(transform.column)
            for found in (self.measurements, self.polyfilled)
        )
        measured = measured_verdict(measurement) if measurement else None
        declared = None if self.evidence == "measured" else self.declarations.verdict(row, transform)
        undecided = self._undecided(row, measured, declared)
        unexempted = _first_decided(measured, declared) or undecided
        exemption = exemption_of(self.exemptions, row, transform)
        if exemption is None:
            verdict = unexempted
        elif exemption.kind == "override" and (exemption.declared or self.evidence != "declared"):
            verdict = _overridden(exemption, unexempted)
        elif measurement is None and (without_run := self._without_run(exemption, row)):
            verdict = without_run
        elif unexempted.support is not Support.NO or unexempted.cause in _NEVER_EXEMPT:
            verdict = unexempted
        elif exemption.covers(measurement):
            verdict = replace(unexempted, by_design=True, detail=f"{unexempted.detail} By design: {exemption.reason}")
        elif exemption.kind == "test" and unexempted is declared and self.evidence == "both":
            verdict = undecided  # the test's No is set aside, and the run did not decide
        else:
            verdict = unexempted
        comments = self.declarations.comments(row, transform) if verdict.cause in (Cause.XFAIL, Cause.SKIP) else ()
        return Cell(verdict, unexempted, exemption, measured, measurement, declared, polyfilled, comments)

    def _without_run(self, exemption: Exemption, row: str) -> Verdict | None:
        """The verdict of a `test` or `by_design` entry for a cell that cannot be run, and otherwise None."""
        exempt = Verdict(Support.YES, Source.EXEMPTION, exemption.cause, exemption.reason)
        if self.evidence == "declared":
            return exempt if exemption.declared else None
        if self.names.opinfos(row):
            return None
        if exemption.kind == "test":
            return exempt
        return replace(exempt, support=Support.NO, by_design=True) if exemption.covers(None) else None

    def _undecided(self, row: str, measured: Verdict | None, declared: Verdict | None) -> Verdict:
        """The Unknown that best says why nothing decides the cell."""
        if measured:
            return measured
        if declared and (self.evidence == "declared" or declared.cause is Cause.UNRESOLVED):
            return declared
        if self.names.opinfos(row) or row in code_patterns():
            return unknown(Cause.UNTESTED, "The snapshot holds no measurement of it.")
        return unknown(Cause.NO_OPINFO, "PyTorch has no OpInfo for it, so there are no samples to run.")


def _overridden(exemption: Exemption, unexempted: Verdict) -> Verdict:
    detail = exemption.reason
    if exemption.support is not Support.NO and unexempted.source is Source.MEASURED and not unexempted.support:
        if unexempted.cause in _NEVER_EXEMPT:
            return unexempted
        detail += f" This overrides a run that fails ({unexempted.cause}): {unexempted.detail}"
    return Verdict(exemption.support, Source.EXEMPTION, exemption.cause, detail, issues=unexempted.issues)


def _first_decided(*verdicts: Verdict | None) -> Verdict | None:
    return next((verdict for verdict in verdicts if verdict and verdict.support is not Support.UNKNOWN), None)


def describe_samples(measurement: Measurement) -> str:
    counts = {
        "passed": measurement.passed,
        "failed": measurement.failed,
        "inconclusive": measurement.inconclusive,
        "not differentiable": measurement.not_differentiable,
    }
    listed = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    return f"{plural(sum(counts.values()), 'sample')} in {measurement.dtype}: {listed}" if listed else "no samples"


def _traits(failure: Failure | None) -> dict[str, Any]:
    """The fields that a verdict and a known issue take from their failure."""
    names = ("root", "scope", "when", "severity", "autograd", "fixed_in")
    return {name: getattr(failure, name) for name in names} if failure else {}


def known_issue(failure: Failure) -> KnownIssue:
    trigger = describe_trigger(failure.trigger) if failure.trigger else "an ordinary call"
    return KnownIssue(failure.cause, trigger, _describe_failure(failure), **_traits(failure))


@lru_cache(maxsize=4096)  # Most measurements are only counts of samples, so the same ones come again and again.
def measured_verdict(measurement: Measurement) -> Verdict:
    """What a measurement says by itself: No if a sample failed, Yes if the rest passed, and otherwise Unknown."""
    support, cause, detail = _decide(measurement)
    issues = tuple(map(known_issue, measurement.issues))
    if support is Support.UNKNOWN:
        return Verdict(support, Source.NONE, cause, detail, issues=issues)
    failure = measurement.failure
    return Verdict(
        support,
        Source.MEASURED,
        cause,
        detail,
        partial=failure is not None and (failure.partial or measurement.passed > 0 or bool(failure.when)),
        kernels=measurement.kernels,
        conditions=measurement.conditions,
        issues=issues,
        drops_derivative=measurement.drops_derivative and (not failure or failure.reason is Cause.NOT_DIFFERENTIABLE),
        in_a_loop=LAST_RESORT in measurement.rules and failure is None,
        **_traits(failure),
    )


def _describe_failure(failure: Failure) -> str:
    variant = f" (variant {failure.variant})" if failure.variant else ""
    when = f", when {failure.when}" if failure.when else ""
    return f"{failure.call}{variant}{when}: {failure.message}" if failure.call else failure.message


def _decide(measurement: Measurement) -> tuple[Support, Cause, str]:
    if failure := measurement.failure:
        return Support.NO, failure.cause, _describe_failure(failure)
    if measurement.timed_out:
        return Support.UNKNOWN, Cause.TIMEOUT, measurement.note
    if measurement.in_doubt:
        return Support.UNKNOWN, Cause.UNTESTED, f"{describe_samples(measurement)}, where {measurement.note}"
    if measurement.passed:
        note = f" ({measurement.note.rstrip('.')})" if measurement.note else ""
        method = " Judged by shape and dtype alone." if measurement.types_only else ""
        rules = f" With the polyfill: {', '.join(measurement.rules)}." if measurement.rules else ""
        return Support.YES, Cause.PASSED, f"{describe_samples(measurement)}{note}.{method}{rules}"
    if not measurement.not_differentiable:
        return Support.UNKNOWN, Cause.UNTESTED, f"No sample was conclusive: {measurement.note}"
    detail = "Nothing to differentiate: for autograd, no floating output depends on a floating input."
    if measurement.drops_derivative:
        detail += " Warning: the true derivative is not zero, so the transform silently gives 0."
    return Support.YES, Cause.NOT_DIFFERENTIABLE, detail
