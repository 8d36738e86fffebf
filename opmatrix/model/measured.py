"""Measured evidence: what the probe's runs say about a cell."""

from functools import lru_cache

from opmatrix.model.causes import Cause
from opmatrix.model.records import Failure, Measurement
from opmatrix.model.triggers import describe_trigger
from opmatrix.model.verdict import KnownIssue, Source, Support, Verdict
from opmatrix.system.text import plural


def describe_samples(measurement: Measurement) -> str:
    counts = {
        "passed": measurement.passed,
        "failed": measurement.failed,
        "inconclusive": measurement.inconclusive,
        "not differentiable": measurement.not_differentiable,
    }
    listed = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    return f"{plural(sum(counts.values()), 'sample')} in {measurement.dtype}: {listed}" if listed else "no samples"


def known_issue(failure: Failure) -> KnownIssue:
    trigger = describe_trigger(failure.trigger) if failure.trigger else "an ordinary call"
    return KnownIssue(failure.cause, trigger, _describe_failure(failure))


@lru_cache(maxsize=4096)  # most cells only count their samples, and so repeat
def measured_verdict(measurement: Measurement) -> Verdict:
    """The measured lines of the cell rule, or Unknown."""
    support, cause, detail = _decide(measurement)
    issues = tuple(
        sorted(map(known_issue, measurement.issues), key=lambda issue: issue.cause is not Cause.WRONG_RESULT)
    )
    if support is Support.UNKNOWN:
        return Verdict(support, Source.NONE, cause, detail, issues=issues)
    failure = measurement.failure
    return Verdict(
        support,
        Source.MEASURED,
        cause,
        detail,
        partial=failure is not None and (failure.partial or measurement.passed > 0),
        kernels=measurement.kernels,
        conditions=measurement.conditions,
        issues=issues,
        drops_derivative=measurement.drops_derivative and failure is None,
    )


def _describe_failure(failure: Failure) -> str:
    variant = f" (variant {failure.variant})" if failure.variant else ""
    return f"{failure.call}{variant}: {failure.message}" if failure.call else failure.message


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
