"""A diff as tables."""

from collections.abc import Mapping, Sequence

from opmatrix.analysis.diff import Change, Diff, OneSided
from opmatrix.model.verdict import Support
from opmatrix.system.text import percent, plural
from opmatrix.views.sections import Column, Page, Section
from opmatrix.views.wording import describe_count, describe_verdict


def diff_page(diff: Diff) -> Page:
    outcome = (
        f"Of {plural(diff.compared, 'operator')} in both: {plural(len(diff.fixed), 'cell')} fixed, "
        f"{len(diff.regressed)} regressed, {len(diff.changed)} otherwise changed. "
        f"{plural(len(diff.added), 'operator')} added, {len(diff.removed)} removed."
    )
    differs = any((diff.regressed, diff.fixed, diff.changed, diff.added, diff.removed))
    shifts = [
        [name, str(each.fixed), str(each.regressed), percent(each.yes_usage_before), percent(each.yes_usage_after)]
        for name, each in diff.summary.items()
    ]
    numbers = [Column(name, "number") for name in ("fixed", "regressed", "Yes usage before", "Yes usage after")]
    return Page(
        "What changed",
        [f"Before: {diff.before.describe()}", f"After: {diff.after.describe()}", outcome],
        [
            Section("By transform", [Column("transform"), *numbers], shifts if differs else []),
            _changes("Regressed", diff.regressed),
            _changes("Fixed", diff.fixed),
            _changes("Otherwise changed", diff.changed),
            _one_sided("Added", diff.added),
            _one_sided("Removed", diff.removed),
        ],
        [] if differs else ["No differences."],
    )


def _changes(title: str, changes: Sequence[Change]) -> Section:
    groups: dict[tuple[str, str, str, bool], list[Change]] = {}
    for each in changes:
        key = (each.operator, describe_verdict(each.before), describe_verdict(each.after), each.new_variant)
        groups.setdefault(key, []).append(each)
    rows = []
    for (operator, before, after, new_variant), group in groups.items():
        first = group[0]
        why = f"Was: {first.before.detail}" if first.after.support else f"Now: {first.after.detail}"
        transforms = ", ".join(each.transform for each in group)
        new = " The variant that fails is new." if new_variant else ""
        rows.append([operator, describe_count(first.usage), f"{before} -> {after}", f"Under {transforms}.{new} {why}"])
    columns = [Column("operator", "code"), Column("uses", "number"), Column("change"), Column("detail")]
    return Section(title, columns, rows)


def _one_sided(title: str, operators: Sequence[OneSided]) -> Section:
    rows = [[each.operator, describe_count(each.usage), _verdicts(each.cells)] for each in operators]
    return Section(title, [Column("operator", "code"), Column("uses", "number"), Column("detail")], rows)


def _verdicts(cells: Mapping[str, Support]) -> str:
    lacking = {support: [name for name in cells if cells[name] is support] for support in (Support.NO, Support.UNKNOWN)}
    return "; ".join(f"{support.label}: {', '.join(names)}" for support, names in lacking.items() if names) or "all Yes"
