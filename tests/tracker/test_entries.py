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
BLOCKED = failed(message="RuntimeError: other words", root=NO.failure.root, origin="jvp")
ZERO = ("wrong_result", "zero", "divides by the input")
SPARSE = ("raises", "sparse", "no strides")


def items(body):
    return "".join(line + "\n" for line in checklists(body).splitlines() if line.startswith(("#", "- ")))


def changes(before, after):
    merged = Merger(after).merge(Merger(before).merge("", "body").body, "body")
    return list(merged.changes.cells), merged


def test_a_failure_is_listed_once():
    slow_backward = failed("fallback", "fell back", ["aten::slow", "aten::slow_backward"])
    cells = {
        "cdist": (BLOCKED, NO, BLOCKED),
        "own": (failed(message="RuntimeError: its own"), failed(passed=2, call="another call"), YES),
        "hides": (WRONG, NO, WRONG),
    }
    body = merge("", cells, FORWARD)
    assert_expected_inline(
        items(body),
        """\
### `vmapjvp` (jacfwd)
- [ ] `hides` -- **wrong result** (some arguments): `torch.op(float32[3]): off by 3`; also blocks `fast_vmapjvp`
- [ ] `own` -- raises: `RuntimeError: its own`
### `jvp` (forward mode)
- [ ] `cdist` -- raises: `RuntimeError: no rule`; also blocks `vmapjvp`, `fast_vmapjvp`
- [ ] `own` -- raises (some arguments): `RuntimeError: no`
- [ ] `hides` -- raises: `RuntimeError: no rule`
### `fast_vmapjvp` (vmapjvp without the fallback)
""",
    )
    assert "Open under `vmapjvp`: 3 of 3 operators (1 listed under a simpler transform)." in body
    slow = merge("", {"same": SLOW, "more": (SLOW, slow_backward)}, ("fast_vmap", "fast_vmapvjp"))
    assert (slow.count("] `same`"), slow.count("] `more`")) == (1, 2)


def test_a_fix_is_listed_once_and_a_note_stays_where_it_was():
    body = edit(merge("", {"cdist": (NO, YES, YES)}, FORWARD), "cdist", lambda line: line + " @me")
    body = merge(body, {"cdist": (BLOCKED, NO, BLOCKED)}, FORWARD)
    assert_expected_inline(
        items(body) + items(merge(body, {"cdist": YES}, FORWARD)),
        """\
### `vmapjvp` (jacfwd)
- `cdist` -- listed under `jvp` | @me
### `jvp` (forward mode)
- [ ] `cdist` -- **regressed**; raises: `RuntimeError: no rule`; also blocks `vmapjvp`, `fast_vmapjvp`
### `fast_vmapjvp` (vmapjvp without the fallback)
### `vmapjvp` (jacfwd)
- `cdist` -- fixed; listed under `jvp` | @me
### `jvp` (forward mode)
- [x] `cdist` -- fixed; also under `vmapjvp`, `fast_vmapjvp`
### `fast_vmapjvp` (vmapjvp without the fallback)
""",
    )


def test_any_expression_has_a_list_that_keeps_its_notes():
    transforms = ("grad", "compile(vmap(grad))", "vmap(hessian)")
    cells = {"sort": (YES, NO, SLOW)}
    body = merge(edit(merge("", cells, transforms), "sort", lambda line: line + " @me"), cells, transforms)
    assert_expected_inline(
        items(body),
        """\
### `grad` (the gradient of a loss)
### `compile(vmap(grad))`
- [ ] `sort` -- raises: `RuntimeError: no rule` | @me
### `vmap(hessian)`
- [ ] `sort` -- slow fallback: `aten::slow`
""",
    )


def test_by_design_gets_no_checkbox_and_is_no_news():
    body = merge("", {"nonzero": BY_DESIGN, "cat": YES})
    assert ("checkbox" in rendered(body), "0 of 2 operators. By design: `nonzero`." in body) == (False, True)
    noted = edit(merge("", {"nonzero": NO}), "nonzero", lambda line: line + " never")
    assert "\n- `nonzero` -- by design; raises" in checklists(merge(noted, {"nonzero": BY_DESIGN}))
    assert not Merger(matrix({"nonzero": BY_DESIGN})).merge("", "body").changes.cells


def test_wrong_results_come_first_and_are_never_folded():
    cells = {**{f"operator{number}": NO for number in range(200)}, "edge": with_issues(ZERO), "rare": WRONG}
    body = merge("", cells, limit=5000)
    assert "rows folded" in body
    assert body.index("**Silently wrong:** `rare`") < body.index("] `rare`") < body.index("] `operator0`")
    assert "**wrong result**" in item(body, "edge")


def test_many_wrong_known_issues_leave_room_for_the_checklists():
    cells = {f"operator{number}": (NO, with_issues(("wrong_result", "zero", f"root {number}"))) for number in range(60)}
    body = merge("", cells, ("vmap", "jvp"), limit=13_000)
    assert body.count("**wrong result**") == 60
    assert (body.count("RuntimeError") > 10, body.count("off by 1") < 60) == (True, True)


def test_one_root_cause_is_one_known_issue_and_keeps_its_notes():
    cells = {"mm": with_issues(SPARSE), "prod": with_issues(ZERO, SPARSE), "cumprod": (YES, with_issues(ZERO))}
    transforms = ("jvpvjp", "jvp")
    body = edit(merge("", cells, transforms), "prod", lambda line: line + " @me")
    assert_expected_inline(
        items(merge(body, cells, transforms)),
        """\
### `jvpvjp` (Hessian-vector products)
### `jvp` (forward mode)
### Known issues (at edge inputs, or under other transforms)
- [ ] `prod` -- **wrong result** under `jvp`, `jvpvjp` with an exact zero in the input: `torch.op(float32[]): off by 1`; also in `cumprod` | @me
- [ ] `mm` -- raises under `jvp`, `jvpvjp` with a sparse input: `off by 1`; also in `prod`
""",
    )
    body = merge(body, {**cells, "prod": with_issues(SPARSE)}, transforms)
    assert item(body, "cumprod").endswith(" @me")
    assert "- [ ] `cumprod` -- not tried in this run | @me" in items(merge(body, {"cumprod": YES}))
    fixed = merge(body, {"cumprod": with_issues()})
    assert "- [x] `cumprod` -- no longer seen | @me" in items(fixed)
    assert item(merge(fixed, {"cumprod": with_issues(ZERO)}), "cumprod").startswith("- [ ]")
    assert "ticked by hand" in item(merge(edit(body, "mm", tick), cells, transforms), "mm")


def test_wrong_results_of_other_columns_are_known_issues():
    whole = matrix({"cat": (YES, with_issues(ZERO)), "solve": (YES, WRONG), "det": WRONG}, ("vmap", "jvpjvp"))
    rows = [
        replace(row, cells={"vmap": row.cells["vmap"]}, other_cells={"jvpjvp": row.cells["jvpjvp"]})
        for row in whole.rows
    ]
    body = Merger(replace(whole, transforms=("vmap",), rows=tuple(rows))).merge("", "body").body
    assert_expected_inline(
        items(body),
        """\
### `vmap` (batching, by any means)
- [ ] `det` -- **wrong result** (some arguments): `torch.op(float32[3]): off by 3`
### Known issues (at edge inputs, or under other transforms)
- [ ] `cat` -- **wrong result** under `jvpjvp` with an exact zero in the input: `torch.op(float32[]): off by 1`
- [ ] `solve` -- **wrong result** under `jvpjvp`: `torch.op(float32[3]): off by 3`
""",
    )


@pytest.mark.parametrize(
    ("before", "after", "titles"),
    [
        (YES, UNKNOWN, ["Regressed"]),
        (SLOW, NO, ["Regressed"]),
        (with_issues(), with_issues(ZERO), ["Regressed"]),
        (with_issues(ZERO), with_issues(), ["Fixed"]),
        (YES, with_issues(ZERO), []),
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


def test_the_comment_lists_a_failure_once_too():
    after = matrix({"cdist": (BLOCKED, NO, BLOCKED), "prod": (YES, with_issues(ZERO), YES)}, FORWARD)
    _, merged = changes(matrix({"cdist": YES, "prod": with_issues()}, FORWARD), after)
    assert_expected_inline(
        comment_text(merged.changes, after, "default").replace("\N{EM DASH}", "--"),
        """\
The checklists now describe torch 2.99.0 on cpu.

**Regressed** (4 cells)

- `cdist` under `jvp` -- raises: `RuntimeError: no rule`; also under `vmapjvp`, `fast_vmapjvp`
- `prod` under `jvp` -- a known issue with an exact zero in the input

**New known issues** (1 cause)

- `prod` -- **wrong result** under `jvp` with an exact zero in the input: `torch.op(float32[]): off by 1`
""",
    )


def test_an_unposted_comment_fits_in_the_body():
    cells = {f"operator{number}": failed(message=f"RuntimeError: {hash((number, 1))}") for number in range(200)}
    merged = Merger(matrix(cells), limit=6000).merge("", "body", comment=True)
    assert (len(merged.unposted), len(merged.body) <= 6000) == (1, True)
