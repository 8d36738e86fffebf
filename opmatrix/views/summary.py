"""The summary: counts and usage shares for each transform, and the most used operators that lack a Yes."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from opmatrix.analysis.document import ForwardAd
from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Matrix, Row, Tally
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support
from opmatrix.system.terminal import Terminal
from opmatrix.system.text import csv_text, first_few, percent, plural
from opmatrix.views.wording import (
    advice_on_unknowns,
    describe_basis,
    describe_selection,
    describe_share,
    describe_verdict,
)

_NAMES_IN_A_NOTE = 8


class Shortfall(NamedTuple):
    """An operator that is No or Unknown somewhere."""

    name: str
    share: float
    """Of the selection's usage."""
    verdicts: str
    """Such as `No (fallback): fast_vmap, fast_vmapvjp`."""


def shortfalls(matrix: Matrix) -> list[Shortfall]:
    shares = matrix.shares()
    return [Shortfall(row.name, shares[row.name], listed) for row in matrix.rows if (listed := _lacking(row))]


def _lacking(row: Row) -> str:
    groups: dict[str, list[str]] = {}
    for transform, cell in row.cells.items():
        if cell.verdict.support is not Support.YES:
            groups.setdefault(describe_verdict(cell.verdict), []).append(transform)
    return "; ".join(f"{verdict}: {name_transforms(group, len(row.cells))}" for verdict, group in groups.items())


def name_transforms(transforms: list[str], columns: int) -> str:
    return f"all {columns} transforms" if len(transforms) == columns > 2 else ", ".join(transforms)


def notes(matrix: Matrix) -> list[str]:
    """What the table's figures leave unsaid."""
    cells = [cell for row in matrix.rows for cell in row.cells.values()]
    wrong = [
        row.name for row in matrix.rows if any(cell.verdict.cause is Cause.WRONG_RESULT for cell in row.cells.values())
    ]
    partial = sum(cell.verdict.partial for cell in cells)
    conditional = sum(bool(cell.verdict.support and cell.verdict.conditions) for cell in cells)
    disagreements = sum(cell.disagrees for cell in cells)
    weightless = sum(not row.weight for row in matrix.rows) if matrix.weighted else 0
    found = []
    if wrong:
        found.append(f"Silently wrong results: {first_few(wrong, _NAMES_IN_A_NOTE)}.")
    if partial:
        found.append(f"No for only some samples, variants or arguments (partial): {plural(partial, 'cell')}.")
    if conditional:
        found.append(f"Yes under a condition, which opmatrix explain states: {plural(conditional, 'cell')}.")
    if matrix.basis.evidence == "both":
        hint = "; opmatrix audit lists them" if disagreements else ""
        found.append(f"Declarations and runs disagree on {plural(disagreements, 'cell')}{hint}.")
    if weightless:
        found.append(f"In the counts, but with no weight in the usage shares: {plural(weightless, 'operator')}.")
    return found + advice_on_unknowns(matrix)


def forward_ad_rows(figures: ForwardAd) -> list[tuple[str, int]]:
    return [
        ("OpInfo-tested operators", figures.operators),
        ("differentiable", figures.differentiable),
        ("differentiable, without forward AD", figures.without_forward_ad),
        ("with forward AD", figures.with_forward_ad),
        ("with forward AD, No under jvp", figures.jvp_no),
        ("with forward AD, Unknown under jvp", figures.jvp_unknown),
        ("with forward AD, Yes under jvp", figures.jvp_yes),
        ("with forward AD, Yes or Unknown (coverage)", figures.coverage),
    ]


def counts_table(summary: Mapping[str, Tally], terminal: Terminal) -> str:
    header = ["transform", "Yes", "(exempt)", "No", "Unknown", "Yes usage", "No usage", "Unknown usage"]
    counts = [
        [name, each.yes, each.exempt, each.no, each.unknown, *map(percent, msgspec.structs.astuple(each.usage))]
        for name, each in summary.items()
    ]
    return terminal.table(header, counts, "lrrrrrrr")


def summary_text(matrix: Matrix, terminal: Terminal, limit: int, forward_ad: ForwardAd | None = None) -> str:
    """`limit` bounds the operators listed; 0 lists them all."""
    blocks = [
        f"{terminal.wrap(describe_basis(matrix.basis))}\n{terminal.wrap(describe_selection(matrix))}",
        counts_table(matrix.summary(), terminal),
    ]
    if forward_ad:
        blocks.append(terminal.table(["forward AD", "operators"], forward_ad_rows(forward_ad), "lr"))
    if lacking := shortfalls(matrix):
        shown = lacking[: limit or None]
        title = "Operators that are No or Unknown, most used first"
        title += f" ({len(shown)} of {len(lacking)}; --limit 0 lists all):" if shown != lacking else ":"
        rows = [[each.name, describe_share(each.share), each.verdicts] for each in shown]
        blocks.append(f"{terminal.wrap(title)}\n{terminal.table(['operator', 'usage', 'verdict'], rows, 'lrl')}")
    blocks.append("\n".join(terminal.wrap(note, label="- ") for note in notes(matrix)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def summary_csv(matrix: Matrix, forward_ad: ForwardAd | None = None) -> str:
    """A line for each transform. What holds for the whole summary is repeated on each."""
    basis = matrix.basis
    whole: dict[str, object] = {"torch": basis.build.version, "device": basis.device, "evidence": basis.evidence}
    whole["usage_share"] = matrix.usage_share
    if forward_ad:
        whole |= {f"forward_ad_{name}": count for name, count in msgspec.structs.asdict(forward_ad).items()}
    counts = ["yes", "no", "unknown", "exempt", "disagreements"]
    header = ["transform", *counts, "usage_yes", "usage_no", "usage_unknown", *whole]
    lines = [
        [name, *(getattr(tally, count) for count in counts), *msgspec.structs.astuple(tally.usage), *whole.values()]
        for name, tally in matrix.summary().items()
    ]
    return csv_text([header, *lines])


def summary_context(matrix: Matrix, limit: int = 0, forward_ad: ForwardAd | None = None) -> dict[str, object]:
    """The variables of summary.md.j2, which report.md.j2 has too. docs/commands.md lists them."""
    lacking = shortfalls(matrix)
    return {
        "basis": matrix.basis,
        "rests_on": describe_basis(matrix.basis),
        "selection": describe_selection(matrix),
        "usage_share": matrix.usage_share,
        "transforms": [transform_named(name) for name in matrix.transforms],
        "summary": matrix.summary(),
        "shortfalls": lacking[: limit or None],
        "shortfall_count": len(lacking),
        "notes": notes(matrix),
        "forward_ad": forward_ad_rows(forward_ad) if forward_ad else [],
    }


def below_threshold(matrix: Matrix, threshold: float) -> dict[str, float]:
    """The transforms whose Yes share of usage is under `threshold` percent, with that percentage."""
    shares = {name: tally.usage.yes * 100 for name, tally in matrix.summary().items()}
    # 57 of 100 is 56.99999999999999% in binary.
    return {name: share for name, share in shares.items() if round(share, 12) < threshold}
