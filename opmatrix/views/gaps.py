"""The gaps as tables."""

from opmatrix.analysis.fixes import NEEDS
from opmatrix.analysis.gaps import Gap, Gaps
from opmatrix.model.matrix import Matrix
from opmatrix.system.text import first_few, plural
from opmatrix.views.sections import Column, Page, Section
from opmatrix.views.wording import advice_on_unknowns, describe_basis, describe_count, describe_selection

_NAMES_IN_A_CELL = 5


def gaps_page(gaps: Gaps, matrix: Matrix) -> Page:
    columns = [
        Column("unlocks", "number"),
        Column("total", "number"),
        Column("needs"),
        Column("in", "code"),
        Column("detail"),
    ]
    wrong = [gap for gap in gaps.gaps if any(each.need == "wrong_result" for each in gap.missing)]
    over = matrix.transforms[0] if len(matrix.transforms) == 1 else f"a mean over {len(matrix.transforms)} transforms"
    cells = plural(sum(len(gap.cells) for gap in gaps.gaps), "No cell")
    outcome = f"{cells} in {plural(len(gaps.gaps), 'gap')}. A gap unlocks a share of this usage ({over})."
    return Page(
        "What to implement next",
        [describe_basis(matrix.basis), describe_selection(matrix), outcome if gaps.gaps else "No cell is No."],
        [
            Section("Silent wrong results", columns, list(map(_row, wrong))),
            Section("Gaps, by the usage that closing them unlocks", columns, list(map(_row, gaps.gaps[len(wrong) :]))),
            Section(
                "Operators with no OpInfo",
                [Column("operator", "code"), Column("uses", "number"), Column("samples")],
                [
                    [each.operator, describe_count(each.usage), "opmatrix's own" if each.own_samples else "none"]
                    for each in gaps.no_opinfo
                ],
            ),
        ],
        advice_on_unknowns(matrix),
    )


def _row(gap: Gap) -> list[str]:
    first, *others = dict.fromkeys(each.kernel or each.operator or "" for each in gap.missing)
    needs = dict.fromkeys(NEEDS[each.need] for each in gap.missing)
    detail = [f"Together with {', '.join(others)}."] if others else []
    detail.append(f"Unlocks {first_few(gap.operators, _NAMES_IN_A_CELL)} under {', '.join(gap.transforms)}.")
    detail += [] if all(each.kernel for each in gap.missing) else [gap.cells[0].detail]
    return [
        _fine_percent(gap.unlocks),
        _fine_percent(gap.running_total),
        ", ".join(needs),
        first + (f" +{len(others)}" if others else ""),
        " ".join(detail),
    ]


def _fine_percent(share: float) -> str:
    """Most gaps are far below 0.1%, where one decimal would make them all look alike."""
    if 0 < share < 1e-5:
        return "<0.001%"
    return f"{min(share, 0.99999):.3%}" if 0 < share < 1 else f"{share:.0%}"
