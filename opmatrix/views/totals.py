"""The counts of each transform: the table that heads every view, its legend, its CSV, and that of a probe."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec

from opmatrix.model.causes import FAILURES_WORST_FIRST, Cause
from opmatrix.model.matrix import Matrix, Tally, fold_columns
from opmatrix.model.rule import measured_verdict
from opmatrix.model.snapshot import Snapshot
from opmatrix.model.transforms import transform_named
from opmatrix.model.verdict import Support
from opmatrix.system.text import csv_text, percent, plural
from opmatrix.views.page import Code, Column, Page, Table, Text, lines
from opmatrix.views.wording import NO_LOOP, func_name

if TYPE_CHECKING:
    from opmatrix.analysis.document import ForwardAd

_OUTCOMES = (Support.YES, *FAILURES_WORST_FIRST, Support.UNKNOWN)


def tells_corners(summary: Mapping[str, Tally]) -> bool:
    """False for declarations and for older snapshots, which do not say whether a No hits a usual call."""
    return any(tally.no > tally.by_design + tally.unscoped for tally in summary.values()) or not any(
        tally.unscoped for tally in summary.values()
    )


def totals_table(summary: Mapping[str, Tally], *, meanings: bool = False) -> Table:
    """The counts of each transform, and the share that works. A column in brackets is part of the one before it."""
    names = list(fold_columns(summary))
    tallies, has_scope = [summary[name] for name in names], tells_corners(summary)

    def share(tally: Tally) -> str:
        if not (tally.yes or tally.no or tally.unknown):
            return "-"
        works = percent(tally.usage.yes if not has_scope or tally.usage_usual is None else tally.usage_usual)
        return f"{works} ({percent(tally.usage.unknown)} unknown)" if tally.usage.unknown else works

    has_slow = any(tally.slow is not None for tally in tallies)
    columns: dict[Column, Sequence[Text | int]] = {
        Column("Transform"): list(map(_transform_label, names)),
        Column("Meaning"): [transform_named(name).meaning for name in names if meanings],
        Column("Yes", "number"): [tally.yes for tally in tallies],
        Column("(slow)", "number"): ["-" if tally.slow is None else tally.slow for tally in tallies if has_slow],
        Column("No", "number"): [tally.no for tally in tallies],
        Column("(corner)", "number"): [tally.corner for tally in tallies if has_scope],
        Column("(by design)", "number"): [tally.by_design for tally in tallies],
        Column("Unknown", "number"): [tally.unknown for tally in tallies],
        Column("Usual calls that work" if has_scope else "Yes by usage", "number"): list(map(share, tallies)),
    }
    filled = {column: values for column, values in columns.items() if values}
    return Table(list(filled), list(zip(*filled.values(), strict=True)), whole=True, split=len(filled) - 1)


def _transform_label(name: str) -> Text:
    """torch.func's name, and in brackets the one that the JSON and PyTorch's tests use, if that differs."""
    spoken = (Code(func_name(name)), NO_LOOP) if transform_named(name).forbids_fallback else (Code(func_name(name)),)
    return spoken if func_name(name) == name else (*spoken, " (", Code(name), ")")


def legend(summary: Mapping[str, Tally]) -> str:
    """What the totals' words mean, as far as the table uses them."""
    tallies, has_scope = summary.values(), tells_corners(summary)
    sentences = {
        "Usual calls have default options or come from real models. An operator's usage counts if all work.": has_scope,
        "Corner: only unusual calls fail.": any(tally.corner for tally in tallies),
        "This evidence does not say whether a No hits usual calls or only rare ones.": not has_scope,
        "Slow: vmap loops.": any(tally.slow is not None for tally in tallies),
    }
    return " ".join(sentence for sentence, holds in sentences.items() if holds)


def describe_patterns(matrix: Matrix) -> str:
    """Such as `2 of 24 work; 24 with the polyfill`, or nothing if no code pattern was measured."""
    tally = matrix.pattern_tally()
    if tally is None:
        return ""
    loops = f", {tally.in_a_loop} of them in a loop" if tally.in_a_loop else ""
    if tally.with_polyfill is None or matrix.basis.settings.polyfill:
        return f"{tally.work} of {tally.total} work{loops}"
    return f"{tally.work} of {tally.total} work; {tally.with_polyfill} with the polyfill{loops}"


def summary_csv(matrix: Matrix, forward_ad: ForwardAd | None = None) -> str:
    """A line for each transform. What holds for the whole summary is repeated on each."""
    basis = matrix.basis
    whole: dict[str, object] = {"torch": basis.build.version, "device": basis.device, "evidence": basis.evidence}
    whole["usage_share"] = matrix.usage_share
    if forward_ad:
        whole |= {f"forward_ad_{name}": count for name, count in msgspec.structs.asdict(forward_ad).items()}
    first = ["yes", "no", "unknown", "exempt", "disagreements"]
    last = ["always", "partial", "by_design", "usage_by_design", "usage_by_operator"]
    added = ["corner", "unscoped", "slow", "usage_usual"]
    header = ["transform", *first, "usage_yes", "usage_no", "usage_unknown", *whole, *last, "polyfill", *added]
    rows = [
        [
            name,
            *(getattr(tally, field) for field in first),
            *msgspec.structs.astuple(tally.usage),
            *whole.values(),
            *(getattr(tally, field) for field in last),
            str(basis.settings.polyfill).lower(),
            *(getattr(tally, field) for field in added),
        ]
        for name, tally in matrix.summary().items()
    ]
    return csv_text([header, *rows])


def probe_page(snapshot: Snapshot, transforms: Sequence[str]) -> Page:
    """What a probe has found, counted by cause."""
    rows: list[list[Text | int]] = []
    wrong: set[str] = set()
    for transform in transforms:
        column = transform_named(transform).column
        verdicts = {row: measured_verdict(cells[column]) for row, cells in snapshot.measurements.items()}
        counts = Counter[object](
            found.cause if found.support is Support.NO else found.support for found in verdicts.values()
        )
        rows.append([transform, *(counts[outcome] for outcome in _OUTCOMES)])
        wrong |= {row for row, verdict in verdicts.items() if verdict.cause is Cause.WRONG_RESULT}
    title = (
        f"Probed {plural(len(snapshot.measurements), 'operator')} on torch {snapshot.catalog.build.version}, "
        f"{snapshot.settings.device}, {snapshot.settings.dtype}. No exemptions are applied here."
    )
    table = Table(["transform", *(Column(str(outcome), "number") for outcome in _OUTCOMES)], rows)
    note = f"Wrong results: {', '.join(sorted(wrong))}. See `opmatrix explain NAME --repro`." if wrong else ""
    return Page("Probe", [lines(title), table, lines(note)])
