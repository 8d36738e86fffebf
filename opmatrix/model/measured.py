"""Measured evidence: what the probe's runs say about a cell."""

from opmatrix.model.causes import Cause
from opmatrix.model.records import Measurement
from opmatrix.model.verdict import Source, Support, Verdict, unknown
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


def measured_verdict(measurement: Measurement) -> Verdict:
    """Lines 2 to 4 of the cell rule, or Unknown."""
    if failure := measurement.failure:
        variant = f" (variant {failure.variant})" if failure.variant else ""
        detail = f"{failure.call}{variant}: {failure.message}" if failure.call else failure.message
        partial = failure.partial or measurement.passed > 0
        return Verdict(
            Support.NO, Source.MEASURED, failure.cause, detail, partial, measurement.kernels, measurement.conditions
        )
    if measurement.timed_out:
        return unknown(Cause.TIMEOUT, measurement.note)
    if measurement.in_doubt:
        return unknown(Cause.UNTESTED, f"{describe_samples(measurement)}, where {measurement.note}")
    if measurement.passed:
        detail = describe_samples(measurement) + (f" ({measurement.note.rstrip('.')})." if measurement.note else ".")
        return Verdict(
            Support.YES, Source.MEASURED, Cause.PASSED, detail, False, measurement.kernels, measurement.conditions
        )
    if measurement.not_differentiable:
        detail = "For autograd, no floating output depends on a floating input."
        return Verdict(
            Support.YES, Source.MEASURED, Cause.NOT_DIFFERENTIABLE, detail, conditions=measurement.conditions
        )
    return unknown(Cause.UNTESTED, f"No sample was conclusive: {measurement.note}")
