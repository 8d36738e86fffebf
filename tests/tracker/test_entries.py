"""What gets an item, where, and what counts as a regression."""

import pytest
from expecttest import assert_expected_inline
from msgspec.structs import replace

from opmatrix.model.records import ProbeSettings
from opmatrix.tracker.changes import comment_text
from opmatrix.tracker.merge import Merger
from tests.builders import failed
from tests.tracker.support import (
    BY_DESIGN,
    NO,
    SLOW,
    UNKNOWN,
    WRONG,
    YES,
    checklists,
    edit,
    item,
    matrix,
    merge,
    rendered,
    tick,
    with_failure,
    with_issues,
)

FORWARD = ("vmapjvp", "jvp", "fast_vmapjvp")
SHARED = failed(root="one formula")
BLOCKED = failed(message="RuntimeError: other words", root="one formula", origin="jvp")
ZERO = ("wrong_result", "zero", "divides by the input")
SPARSE = ("raises", "sparse", "no strides")


def items(body):
    return "".join(line + "\n" for line in checklists(body).splitlines() if line.startswith(("#", "- ", "  - ")))


def changes(before, after):
    merged = Merger(after).merge(Merger(before).merge("", "body").body, "body")
    return list(merged.changes.lines), merged


def test_a_fault_has_one_checkbox_whatever_it_shows_in():
    cells = {"cdist": (BLOCKED, SHARED, BLOCKED), "pdist": (BLOCKED, SHARED, BLOCKED), "hides": (WRONG, SHARED, WRONG)}
    body = merge("", cells, FORWARD)
    assert_expected_inline(
        items(body),
        """\
### Wrong values
- [ ] `hides` gives a wrong value under `vmap(jvp)`
### Fails
- [ ] `cdist`, `pdist` and `hides` raise in forward mode
""",
    )
    assert "Shared by" not in body  # The title names them all.


def test_a_note_follows_its_call_to_the_next_fault_and_to_the_fix():
    body = edit(merge("", {"cdist": (NO, YES, YES)}, FORWARD), "cdist", lambda line: line + " @me")
    body = merge(body, {"cdist": (BLOCKED, SHARED, BLOCKED)}, FORWARD)
    assert_expected_inline(
        items(body) + items(merge(body, {"cdist": YES}, FORWARD)),
        """\
### Fails
- [ ] `cdist` raises in forward mode -- **regressed** | @me
### Fixed
- [x] `cdist` under `jvp` | @me
""",
    )


def test_notes_on_items_that_become_one_fault_keep_their_subjects():
    body = edit(merge("", {"a": NO, "b": NO, "c": NO}), "a", lambda line: tick(line) + " done in #1\nSee the log.")
    body = edit(body, "b", lambda line: line.replace("`b`", "~~`b`~~") + " @me")
    assert_expected_inline(
        checklists(merge(body, dict.fromkeys("abc", SHARED))),
        """\
### Fails

- [ ] `a`, `b` and `c` raise under `vmap`
  - [x] `a` under `vmap`: done in #1
See the log.

  - ~~`b`~~ under `vmap`: @me
""",
    )


def test_any_expression_keeps_its_notes():
    transforms = ("grad", "compile(vmap(grad))", "vmap(hessian)")
    cells = {"sort": (YES, NO, SLOW)}
    body = merge(edit(merge("", cells, transforms), "sort", lambda line: line + " @me"), cells, transforms)
    assert_expected_inline(
        items(body),
        """\
### Fails
- [ ] `sort` raises under `compile(vmap(grad))` | @me
### Slow
- [ ] `sort` falls back to a loop under `vmap(hessian)`
""",
    )


def test_by_design_is_named_once_with_no_checkbox_and_is_no_news():
    body = merge("", {"nonzero": BY_DESIGN, "cat": YES}, ("vmap", "fast_vmap", "vmapvjp"))
    assert ("checkbox" in rendered(body), body.count("`nonzero`"), body.count("### ")) == (False, 1, 1)
    noted = edit(merge("", {"nonzero": NO}), "nonzero", lambda line: line + " never")
    assert "\n- `nonzero` raises under `vmap` | never" in checklists(merge(noted, {"nonzero": BY_DESIGN}))
    assert not Merger(matrix({"nonzero": BY_DESIGN})).merge("", "body").changes.lines


def test_wrong_values_come_first_and_are_never_folded():
    cells = {**{f"operator{number}": NO for number in range(200)}, "edge": with_issues(ZERO), "rare": WRONG}
    body = merge("", cells, limit=8000)
    assert " of 200 folded" in body
    assert body.index("] `rare`") < body.index("] `operator0`") < body.index("] `edge` gives a wrong value")


def test_a_known_issue_keeps_its_notes():
    cells = {"mm": with_issues(SPARSE), "prod": with_issues(ZERO, SPARSE), "cumprod": (YES, with_issues(ZERO))}
    transforms = ("jvpvjp", "jvp")
    body = edit(merge("", cells, transforms), "prod", lambda line: line + " @me")
    assert_expected_inline(
        items(merge(body, cells, transforms)),
        """\
### Wrong values in corners
- [ ] `prod` and `cumprod` give wrong values in forward mode with an exact zero in the input | @me
### Corners
- [ ] `mm` and `prod` raise in forward mode with a sparse input
""",
    )
    body = merge(body, {**cells, "prod": with_issues(SPARSE)}, transforms)
    assert item(body, "cumprod").endswith(" @me")
    place = "`cumprod` under `jvp` with an exact zero in the input | @me\n"
    assert items(merge(body, {"cumprod": YES}, transforms)) == f"### No longer tracked\n- [ ] {place}"
    fixed = merge(body, {"cumprod": with_issues()}, transforms)
    assert items(fixed) == f"### Fixed\n- [x] {place}"
    assert "**regressed**" in item(merge(fixed, {"cumprod": with_issues(ZERO)}, transforms), "cumprod")
    assert "ticked by hand" in item(merge(edit(body, "mm", tick), cells, transforms), "mm")


def test_a_known_issue_that_a_failure_hides_is_not_ticked():
    body = merge(merge("", {"prod": with_issues(ZERO)}), {"prod": replace(NO, edges=True)})
    assert ("[x]" in body, "### Unknown" in body) == (False, True)


def test_wrong_values_of_other_columns_are_listed():
    whole = matrix({"cat": (YES, with_issues(ZERO)), "solve": (YES, WRONG), "det": WRONG}, ("vmap", "jvpjvp"))
    rows = [
        replace(row, cells={"vmap": row.cells["vmap"]}, other_cells={"jvpjvp": row.cells["jvpjvp"]})
        for row in whole.rows
    ]
    body = Merger(replace(whole, transforms=("vmap",), rows=tuple(rows))).merge("", "body").body
    assert_expected_inline(
        items(body),
        """\
### Wrong values
- [ ] `solve` gives a wrong value under `jvp(jvp)`
- [ ] `det` gives a wrong value under `vmap`
### Wrong values in corners
- [ ] `cat` gives a wrong value under `jvp(jvp)` with an exact zero in the input
""",
    )


def test_a_fault_that_spreads_names_only_the_new_operator_as_regressed():
    _, merged = changes(matrix({"a": SHARED, "b": YES}), matrix({"a": SHARED, "b": SHARED}))
    assert (merged.changes.lines, "**regressed**" in merged.body) == ({"Regressed": ["`b` under `vmap`"]}, False)


def test_an_edge_call_that_was_never_seen_to_work_is_no_regression():
    after = with_issues(ZERO)
    after = replace(after, issues=(replace(after.issues[0], edge="abcd"),))
    assert changes(matrix({"sort": with_issues()}), matrix({"sort": after}))[0] == ["Newly listed"]


@pytest.mark.parametrize(
    ("before", "after", "titles"),
    [
        (YES, UNKNOWN, ["Regressed"]),
        (SLOW, NO, ["Regressed"]),
        (with_issues(), with_issues(ZERO), ["Regressed"]),
        (with_issues(ZERO), with_issues(), ["Fixed"]),
        (YES, with_issues(ZERO), ["Newly listed"]),
        (NO, SLOW, []),
        (NO, UNKNOWN, ["Unknown now"]),
        (UNKNOWN, NO, ["Newly listed"]),
    ],
)
def test_the_comment_follows_the_rule_of_diff(before, after, titles):
    assert changes(matrix({"sort": before}), matrix({"sort": after}))[0] == titles


def test_a_new_variant_or_a_stricter_probe_is_no_regression():
    before, after = matrix({"sort": YES}), matrix({"sort": with_failure(failed(passed=3), variant="stable")})
    assert changes(before, after)[0] == ["Regressed"]
    with_variant = replace(after, rows=(replace(after.rows[0], variants=("", "stable")),))
    thorough = replace(after, basis=replace(after.basis, settings=ProbeSettings("cpu", "float32", thorough=True)))
    for later in (with_variant, thorough):
        titles, merged = changes(before, later)
        assert (titles, "regressed" in merged.body) == (["Newly listed"], False)


def test_the_comment_lists_a_fault_once_too():
    after = matrix({"cdist": (BLOCKED, SHARED, BLOCKED), "prod": (YES, with_issues(ZERO), YES)}, FORWARD)
    _, merged = changes(matrix({"cdist": YES, "prod": with_issues()}, FORWARD), after)
    assert_expected_inline(
        comment_text(merged.changes, "default"),
        """\
The list now describes torch 2.99.0 on cpu.

**Regressed** (2)

- `cdist` raises in forward mode
- `prod` gives a wrong value in forward mode with an exact zero in the input
""",
    )


def test_an_unposted_comment_fits_in_the_body():
    cells = {f"operator{number}": failed(message=f"RuntimeError: {hash((number, 1))}") for number in range(200)}
    merged = Merger(matrix(cells), limit=8000).merge("", "body", comment=True)
    assert (len(merged.unposted), len(merged.body) <= 8000) == (1, True)
