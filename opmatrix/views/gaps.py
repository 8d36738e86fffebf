"""The gaps as a page."""

import json
from collections.abc import Sequence
from functools import cache

from opmatrix.analysis.gaps import Gap, Gaps, IssueGap
from opmatrix.analysis.history import Later
from opmatrix.model.causes import Cause
from opmatrix.model.matrix import Matrix
from opmatrix.system.package import DATA
from opmatrix.system.text import first_few, plural
from opmatrix.views.page import Column, Page, Section, Table, lines
from opmatrix.views.summary import heading
from opmatrix.views.wording import CAUSE_WORDS, advice_on_unknowns, describe_call, describe_count, without_implied

_NAMES_IN_A_CELL = 5
_SHARES = (Column("unlocks", "number"), Column("total", "number"))
_COLUMNS = (Column("needs"), Column("in", "code"), Column("detail", "detail"))


def gaps_page(gaps: Gaps, matrix: Matrix) -> Page:
    wrong = [gap for gap in gaps.gaps if any(missing.cause is Cause.WRONG_RESULT for missing in gap.missing)]
    wrong_rows = list(map(_gap_row, wrong))
    other_rows = []
    for gap in gaps.known_issues:
        if gap.issue.cause is Cause.WRONG_RESULT:
            wrong_rows.append(["-", "-", *_issue_row(gap)])
        else:
            other_rows.append(_issue_row(gap))
    lacking = [
        [row.operator, describe_count(row.usage) if row.usage else "-", "opmatrix's own" if row.own_samples else "none"]
        for row in gaps.no_opinfo
    ]
    ranked = Table(_SHARES + _COLUMNS, list(map(_gap_row, gaps.gaps[len(wrong) :])))
    return Page(
        "What to implement next",
        [
            Section("", [heading(matrix), lines(_outcome(gaps))]),
            Section("Silently wrong results", [Table(_SHARES + _COLUMNS, wrong_rows)]),
            Section("Gaps, by the usage that closing them unlocks", [ranked]),
            Section("Other known issues, at edge inputs", [Table(_COLUMNS, other_rows)]),
            Section(
                "Operators with no OpInfo",
                [Table([Column("operator", "code"), Column("uses", "number"), "samples"], lacking)],
            ),
            lines(*advice_on_unknowns(matrix)),
        ],
    )


def _outcome(gaps: Gaps) -> str:
    cells = {(cell.operator, cell.transform) for gap in gaps.gaps for cell in gap.cells}
    left_out = f" Left out as by design: {plural(gaps.by_design, 'No cell')}." if gaps.by_design else ""
    if not cells:
        return f"No gaps.{left_out}" if left_out else "No cell is No."
    over = gaps.transforms[0] if len(gaps.transforms) == 1 else f"a mean over {len(gaps.transforms)} transforms"
    found = f"{plural(len(cells), 'No cell')} in {plural(len(gaps.gaps), 'gap')}"
    return f"{found}. A gap unlocks a share of this usage ({over}).{left_out}"


def _gap_row(gap: Gap) -> list[str]:
    first, *others = dict.fromkeys(missing.kernel or missing.operator or "" for missing in gap.missing)
    needs = dict.fromkeys(
        "decomposition" if found.composite else CAUSE_WORDS[found.cause].need for found in gap.missing
    )
    composite = [missing.kernel for missing in gap.missing if missing.composite]
    detail = [
        f"Together with {', '.join(others)}." if others else "",
        f"Unlocks {_names(gap.operators)} under {', '.join(gap.transforms)}.",
        f"The same fault shows in {_names(gap.also)}." if gap.also else "",
        "A composite kernel, which often needs only its decomposition registered." if composite else "",
        _what_helps(gap.later, gap.operators, gap.polyfills),
        "" if all(missing.kernel for missing in gap.missing) else gap.cells[0].detail,
    ]
    return [
        _fine_percent(gap.unlocks) if gap.unlocks else "-",
        _fine_percent(gap.running_total),
        ", ".join(needs),
        first + (f" +{len(others)}" if others else ""),
        " ".join(filter(None, detail)),
    ]


def _issue_row(gap: IssueGap) -> list[str]:
    issue = gap.issue
    inputs = f", with {first_few(issue.triggers, 2)}" if issue.triggers else ""
    detail = [
        f"In {_names(issue.operators)} under {_names(without_implied(issue.transforms))}{inputs}.",
        _what_helps(gap.later, issue.operators, gap.polyfills),
        describe_call(issue.call, issue.message),
    ]
    more = f" +{len(issue.operators) - 1}" if issue.operators[1:] else ""
    need = CAUSE_WORDS[issue.cause].need
    return [need, issue.operators[0] + more, " ".join(filter(None, detail))]


def _names(names: Sequence[str]) -> str:
    return first_few(names, _NAMES_IN_A_CELL)


@cache
def _polyfill_sources() -> dict[str, str]:
    """The file that defines each rule. The rules themselves need torch, so they are read from a generated list."""
    return {rule["name"]: rule["source"] for rule in json.loads((DATA / "polyfills.json").read_bytes())}


def _what_helps(later: Sequence[Later], operators: Sequence[str], polyfills: Sequence[str]) -> str:
    """The release that has fixed it already, and the polyfill rules that a fix could start from."""
    sources = _polyfill_sources()
    rules = [f"{name} ({sources[name]})" if name in sources else name for name in polyfills]
    start = f"Start from the polyfill rule {', '.join(rules)}." if rules else ""
    return " ".join(filter(None, [_describe_later(later, operators), start]))


def _describe_later(later: Sequence[Later], operators: Sequence[str]) -> str:
    """Such as `Fixed in 2.15.0.`, or `Fixed in 2.15.0: det.` when that is only one of `operators`."""
    groups: dict[str, list[str]] = {}
    for entry in later:
        groups.setdefault(f"{entry.status.capitalize()} in {entry.release}", []).append(entry.operator)
    return " ".join(
        f"{what}." if len(names) == len(operators) else f"{what}: {first_few(names, 3)}."
        for what, names in groups.items()
    )


def _fine_percent(share: float) -> str:
    """A share with three decimals, since most gaps are far below 0.1%."""
    if 0 < share < 1e-5:
        return "<0.001%"
    return f"{min(share, 0.99999):.3%}" if 0 < share < 1 else f"{share:.0%}"
