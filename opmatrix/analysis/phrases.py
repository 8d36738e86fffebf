"""The phrases that JSON documents hold, and that views repeat."""

from opmatrix.model.causes import Cause
from opmatrix.model.declared import ANY_DEVICE
from opmatrix.model.matrix import Basis
from opmatrix.model.verdict import Source, Support, Verdict


def describe_basis(basis: Basis) -> str:
    """One sentence on what a matrix rests on: torch, device and evidence."""
    device = "any device" if basis.device == ANY_DEVICE else basis.device
    files = f"from the OpInfos and {', '.join(basis.test_files)}" if basis.test_files else "from the OpInfos alone"
    origin = basis.measured if basis.measured.startswith("shipped") else f"from {basis.measured}"
    measured = f"{basis.dtype} measurements {origin if basis.measured else ''}".strip()
    declared = f"declarations {files}"
    evidence = {"declared": declared, "measured": measured, "both": f"{measured}, then {declared}"}[basis.evidence]
    return f"torch {basis.build.version} on {device}, by {evidence}."


def describe_verdict(verdict: Verdict) -> str:
    """Such as `Yes`, `Yes (exempt)` or `No (fallback, partial)`."""
    plain_yes = verdict.support is Support.YES and verdict.source is not Source.EXEMPTION
    notes = [
        "exempt" if verdict.exempt else "" if plain_yes else str(verdict.cause),
        "partial" if verdict.partial else "",
        "conditional" if verdict.conditions and verdict.support is Support.YES else "",
    ]
    listed = ", ".join(filter(None, notes))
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
