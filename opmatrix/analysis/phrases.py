"""The phrases that JSON documents hold, and that views repeat."""

from opmatrix.model.causes import Cause
from opmatrix.model.declared import ANY_DEVICE
from opmatrix.model.matrix import Basis
from opmatrix.model.verdict import Source, Verdict


def uses_polyfill(basis: Basis) -> bool:
    return bool(basis.settings and basis.settings.polyfill)


def describe_basis(basis: Basis) -> str:
    """One sentence on what a matrix rests on: torch, device and evidence."""
    device = "any device" if basis.device == ANY_DEVICE else basis.device
    files = f"from the OpInfos and {', '.join(basis.test_files)}" if basis.test_files else "from the OpInfos alone"
    origin = basis.measured if basis.measured.startswith("shipped") else f"from {basis.measured}"
    measured = f"{basis.dtype} measurements {origin if basis.measured else ''}".strip()
    declared = f"declarations {files}"
    evidence = {"declared": declared, "measured": measured, "both": f"{measured}, then {declared}"}[basis.evidence]
    polyfill = " with opmatrix.polyfill()" if uses_polyfill(basis) else ""
    return f"torch {basis.build.version} on {device}{polyfill}, by {evidence}."


def verdict_notes(verdict: Verdict) -> list[str]:
    """What a verdict's label has in brackets."""
    trivial = verdict.cause is Cause.NOT_DIFFERENTIABLE
    notes = {
        str(verdict.cause): not verdict.support and verdict.source is not Source.EXEMPTION,
        "exempt": verdict.source is Source.EXEMPTION,
        "nothing to differentiate": trivial and not verdict.drops_derivative,
        "derivative silently 0": verdict.drops_derivative,
        "partial": verdict.partial,
        "by design": verdict.by_design,
        "conditional": verdict.support and verdict.conditions,
        "known issue": verdict.support and verdict.issues,
    }
    return [note for note, holds in notes.items() if holds]


def describe_verdict(verdict: Verdict) -> str:
    """Such as `Yes`, `Yes (exempt)` or `No (fallback, partial)`."""
    listed = ", ".join(verdict_notes(verdict))
    return f"{verdict.support.label} ({listed})" if listed else verdict.support.label


def remedy_for(cause: Cause, basis: Basis) -> str:
    """How to get an answer for a cell that is Unknown for this cause."""
    measure = "measure with --evidence both" + (" on one --device" if basis.device == ANY_DEVICE else "")
    if cause is Cause.NO_OPINFO:
        own = "give samples with --opinfos MODULE:NAME, or try your own call with opmatrix check"
        return f"{measure}, which has more samples; or {own}." if basis.evidence == "declared" else f"{own}."
    if cause is Cause.UNRESOLVED:
        return f"simplify the skip-list entry that opmatrix explain names, or {measure}."
    if cause is Cause.TIMEOUT:
        return "measure again with --no-cache, on a less busy machine."
    if basis.evidence != "declared":
        return "opmatrix explain NAME says why, and opmatrix probe --thorough tries every sample."
    if basis.test_files:
        return f"the test files do not tell, so {measure}."
    return f"{measure}, or read PyTorch's test files with --pytorch-root DIR, --skip-list FILE or --download."
