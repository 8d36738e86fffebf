import re
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from opmatrix.model.records import Measurement
from opmatrix.system.errors import OpmatrixError
from opmatrix.tracker.changes import comment_text
from opmatrix.tracker.merge import Merger
from opmatrix.tracker.state import Key
from tests.builders import failed
from tests.tracker.support import NO, SLOW, UNKNOWN, YES, checklists, edit, item, matrix, merge, rendered, tick

CELLS = {"cat": YES, "sort": NO, "bincount": SLOW}
BEGIN, END = "<!-- opmatrix:begin name=default version=2 -->", "<!-- opmatrix:end name=default -->"
THREE = ("vmap", "jvp", "vjp")
APART = tuple(failed("raises", f"RuntimeError: no {name} rule") for name in ("vmap", "jvp", "vjp"))
MANY = {f"operator{number}": APART for number in range(600)}


def test_a_new_block():
    cells = {**CELLS, "odd": UNKNOWN, "solve": (YES, failed("wrong_result", "off by 3", passed=2))}
    cells |= {"sort": (NO, failed(message="RuntimeError: no formula")), "bincount": (SLOW, YES)}
    assert_expected_inline(
        checklists(merge("", cells, ("vmap", "jvp"))),
        """\
### `vmap` (batching, by any means)

- [ ] `sort` -- raises: `RuntimeError: no rule`
- [ ] `bincount` -- slow fallback: `aten::slow`

Open under `vmap`: 2 of 5 operators. Unknown: `odd`.

### `jvp` (forward mode)

- [ ] `solve` -- **wrong result** (some arguments): `torch.op(float32[3]): off by 3`
- [ ] `sort` -- raises: `RuntimeError: no formula`

Open under `jvp`: 2 of 5 operators. Unknown: `odd`.
""",
    )


def test_the_life_of_an_item():
    body = edit(merge("", CELLS), "sort", lambda line: line + " @me")
    lines = []
    for step in (YES, YES, NO, NO, tick, UNKNOWN, YES, UNKNOWN, SLOW):
        body, now = (edit(body, "sort", tick), NO) if step is tick else (body, step)
        body = merge(body, {**CELLS, "sort": now})
        lines.append(item(checklists(body), "sort"))
    assert_expected_inline(
        "\n".join(lines),
        """\
- [x] `sort` -- fixed | @me
- [x] `sort` -- fixed | @me
- [ ] `sort` -- **regressed**; raises: `RuntimeError: no rule` | @me
- [ ] `sort` -- **regressed**; raises: `RuntimeError: no rule` | @me
- [x] `sort` -- **ticked by hand, but the evidence says No**; **regressed**; raises: `RuntimeError: no rule` | @me
- [x] `sort` -- **ticked by hand, but the evidence says Unknown**; **regressed**; untested: No sample was conclusive: not finite | @me
- [x] `sort` -- fixed | @me
- [ ] `sort` -- **regressed**; Unknown now; untested: No sample was conclusive: not finite | @me
- [ ] `sort` -- **regressed**; slow fallback: `aten::slow` | @me""",
    )


def test_an_operator_that_was_never_listed_can_regress_but_a_new_one_cannot():
    body = merge(merge("", CELLS), {**CELLS, "cat": NO, "new": NO})
    assert "**regressed**" in item(body, "cat")
    assert "regressed" not in item(body, "new")


def test_notes_follow_their_item():
    body = edit(
        merge("", CELLS), "sort", lambda line: line + " @me, o/r#5\n  - [x] stable\n  - [ ] dim\n\n  See *this*."
    )
    body = edit(body, "bincount", lambda line: line + "\nLazy line.")
    assert_expected_inline(
        checklists(merge(body, {"bincount": NO, "new": NO, "sort": YES})),
        """\
### `vmap` (batching, by any means)

- [ ] `bincount` -- **regressed**; raises: `RuntimeError: no rule`
Lazy line.

- [ ] `new` -- raises: `RuntimeError: no rule`
- [x] `sort` -- fixed | @me, o/r#5
  - [x] stable
  - [ ] dim

  See *this*.

Open under `vmap`: 2 of 3 operators.
""",
    )


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda line: line.replace("`sort`", "`sort` (@me,  #5)"), "(@me,  #5)"),
        (lambda line: line.replace("] ", "] see `cat`: ", 1), "see `cat`:"),
        (lambda line: line.replace(" <!--", " mine <!--") + " too", "mine too"),
        (lambda line: line.replace("] ", "] WIP ", 1).replace(" <!--", " by me <!--"), "WIP by me"),
        (lambda line: line.replace("no rule", "a hard rule"), "\N{EM DASH} raises: `RuntimeError: a hard rule`"),
        (lambda line: line.replace("- [ ]", "  * [ ]\t") + "\tok  ", "ok"),
        (lambda line: "- [ ] `sort` retyped", "retyped"),
    ],
)
def test_words_anywhere_on_the_line_are_kept(change, note):
    body = merge(edit(merge("", CELLS), "sort", change), {**CELLS, "sort": SLOW})
    assert item(checklists(body), "sort") == f"- [ ] `sort` -- slow fallback: `aten::slow` | {note}".replace(
        "\N{EM DASH}", "--"
    )
    assert body.count("`sort`") == 1


def test_a_retyped_item_is_ticked_when_it_is_fixed():
    body = merge(edit(merge("", CELLS), "sort", lambda _: "- [ ] `sort` retyped"), {**CELLS, "sort": YES})
    assert (item(checklists(body), "sort"), body.count("`sort`")) == ("- [x] `sort` -- fixed | retyped", 1)


def test_notes_on_one_transform_stay_there():
    body = edit(merge("", {"sort": APART}, THREE), "sort", lambda line: line + " only vmap")
    lists = merge(body, {"sort": APART[::-1]}, THREE[::-1]).split("### ")[1:]
    assert ["only vmap" in each for each in lists] == [False, False, True]


def test_notes_outside_items_keep_their_places():
    body = merge("", CELLS).replace(BEGIN, BEGIN + "\nOn top.").replace(END, "At the bottom.\n" + END)
    body = re.sub("(### .*)", r"Under the summary.\n\1 (mine)\nUnder the heading.", body)
    body = re.sub("(Open under.*)", r"\1\nUnder the list.", body).replace("means | 1 |", "means | one |")
    merged = merge(body, {**CELLS, "bincount": YES})
    parts = ["On top.", "## Function", "| one |", "Under the summary.", "--> (mine)", "Under the heading.", "`sort`"]
    places = [merged.index(part) for part in [*parts, "Open under", "Under the list.", "At the bottom.", END]]
    assert places == sorted(places)


def test_what_leaves_the_matrix_stays_only_for_its_notes():
    body = edit(merge("", CELLS, THREE), "sort", lambda line: line + " keep me")
    body = merge(body, {"cat": YES}, ("jvp",))
    assert_expected_inline(
        checklists(body),
        """\
### `jvp` (forward mode)

Open under `jvp`: 0 of 1 operator.

### `vmap` (batching, by any means)

- [ ] `sort` -- no longer tracked | keep me

`vmap` is no longer tracked, and stays for its notes.
""",
    )
    assert item(merge(body, CELLS), "sort").endswith("keep me")


def test_a_copied_line_is_a_persons_text():
    body = edit(merge("", CELLS), "sort", lambda line: f"{line}\n  {line} copy")
    assert re.search(r"\n  - \[ \] `sort` .*no rule` +copy\n", merge(body, {**CELLS, "sort": YES}))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_outside_stays_byte_for_byte(newline):
    before, after = "Caf\xe9  \r\n\ttab\u2028\n\n\n", " same line \x0c\r\n\r\nlast "
    body = merge(before + merge("", CELLS).strip().replace("\n", newline) + after, {**CELLS, "sort": YES})
    assert body.startswith(before + BEGIN + newline)
    assert body.endswith(newline + END + after)
    assert set(re.findall(r"\r\n|\r|\n", body[len(before) : -len(after)])) == {newline}


@pytest.mark.parametrize("body", ["text", "text\n", "a\r\nb", "| a |\n| - |\n| b |", "- list", "```\nnever closed"])
def test_an_appended_block_renders_after_anything(body):
    merged = merge(body, CELLS)
    assert merged.startswith(body)
    assert rendered(merged).count('type="checkbox"') == 2


def test_markers_typed_by_hand_choose_the_place():
    body = merge("a\n<!--OpMatrix:Begin-->\n<!-- opmatrix:end -->\nb", CELLS)
    assert body.startswith(f"a\n{BEGIN}\n")
    assert body.endswith(f"{END}\nb")


def test_markers_in_code_are_examples():
    examples = f"Type `{BEGIN}`:\n\n````md\n```\n{BEGIN}\n{END}\n````\n"
    assert merge(examples, CELLS).startswith(f"{examples}\n{BEGIN}")


def test_named_blocks_share_a_body():
    both = merge(merge("", CELLS, name="cpu"), {"mm": NO}, name="CUDA")
    second = both[both.index("<!-- opmatrix:begin name=cuda") :]
    updated = merge(both, {**CELLS, "sort": YES}, name="cpu")
    assert updated.endswith(second)
    assert item(updated, "sort").startswith("- [x]")


def test_another_device_in_the_same_block_warns():
    [warning] = Merger(matrix(CELLS, device="xpu")).merge(merge("", CELLS), "body").warnings
    assert "tracked cpu, and now tracks xpu" in warning


@pytest.mark.parametrize(
    ("before", "now", "warns"),
    [
        ("2.16.0", "2.9.1+cpu", True),
        ("2.9.0", "2.16.0", False),
        ("2.9.0+cu128", "2.9.0+cpu", False),
        ("2.9.0.dev20250801", "2.9.0", False),
        ("?", "2.9", False),
    ],
)
def test_going_back_to_an_older_torch_warns(before, now, warns):
    body = Merger(matrix(CELLS, version=before)).merge("", "body").body
    assert ("goes back to the older" in str(Merger(matrix(CELLS, version=now)).merge(body, "body").warnings)) == warns


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda body: body + body, "is doubled"),
        (lambda body: body.replace(END, ""), "has no `<!-- opmatrix:end"),
        (lambda body: body.replace(BEGIN, ""), "outside its block"),
        (lambda body: body + END, "is not open"),
        (lambda body: BEGIN + "\n" + body, "begins before"),
        (lambda body: f"{END}\n{BEGIN}\n", "is not open"),
        (lambda body: f"{BEGIN}{END}\n", "share this line"),
        (lambda body: body.replace(END, END.replace("default", "other")), "is not open"),
        (lambda body: body.replace(BEGIN, BEGIN[:-2]), "damaged"),
        (lambda body: body.replace(BEGIN, "text " + BEGIN), "line's start"),
        (lambda body: body.replace("opmatrix:", "opmatrix:x"), "damaged"),
        (lambda body: body + "<!-- opmatrix:begin name=other -->", "'other' has no"),
        (lambda body: re.sub("<!-- opmatrix:state.*", "", body), "lost its opmatrix:state"),
        (lambda body: re.sub("(<!-- opmatrix:state.*\n)", r"\1\1", body), "state comment is doubled"),
        (lambda body: re.sub(r"(opmatrix:state \S+)\S{8} ", r"\1 ", body), "state comment is damaged"),
        (lambda body: f"```\n{body}```\n", "code fence encloses"),
        (lambda body: body.replace("version=2", "version=3"), "Upgrade opmatrix"),
    ],
)
def test_broken_markers_are_an_error(damage, message):
    with pytest.raises(OpmatrixError, match=rf"^body:\d+: .*{re.escape(message)}.*Nothing was written"):
        merge(damage(merge("", CELLS)), CELLS)


def test_the_least_used_rows_are_folded_but_never_notes():
    body = merge("", MANY, THREE, limit=0)
    body = edit(edit(body, "operator599", lambda line: line + " @me"), "operator598", tick)
    merged = merge(body, MANY, THREE)
    assert 50_000 < len(merged.replace("\n", "\r\n").encode()) <= 65_536
    assert item(merged, "operator599").endswith("@me")
    assert item(merged, "operator598").startswith("- [x]")
    listed = [int(number) for number in re.findall(r"\] `operator(\d+)`", merged.split("### ")[2])]
    assert listed == list(range(len(listed)))
    assert f"**{600 - len(listed)} less used rows folded**" in merged.split("### ")[2]
    assert merge(crlf := merged.replace("\n", "\r\n"), MANY, THREE) == crlf


def test_a_folded_row_can_be_claimed_and_its_changes_are_reported():
    body = merge("", MANY, THREE).replace("\n\n### `jvp`", "\n- [ ] `operator590` @me\n  - soon\n\n### `jvp`")
    changed = matrix({**MANY, "operator599": (YES, *APART[1:])}, THREE)
    merged = Merger(changed).merge(body, "body")
    assert re.search(r"- \[ \] `operator590` . raises: .*--> @me\n  - soon\n", merged.body)
    assert {title: list(keys) for title, keys in merged.changes.cells.items()} == {
        "Fixed": [Key("vmap", "operator599")]
    }


def test_a_tick_that_the_evidence_confirms_no_longer_holds_a_row_open():
    body = edit(merge("", MANY, THREE, limit=0), "operator599", tick)
    assert "`operator599`" not in merge(body, {**MANY, "operator599": YES}, THREE)


def test_reasons_go_before_notes_do():
    cells = dict.fromkeys(MANY, NO)
    body = re.sub(r"(?m)^(- \[ \].*)$", r"\1 mine", merge("", cells, limit=0))
    merged = merge(body, cells, limit=38_000)
    assert (merged.count(" mine\n"), "raises" in merged, len(merged) <= 38_000) == (600, False, True)
    with pytest.raises(OpmatrixError, match="with every generated row folded"):
        merge(body, cells, limit=20_000)


def test_blocks_that_want_room_come_to_share_it():
    body = ""
    for name in "abab":
        body = merge(body, MANY, THREE, name=name)
    first, second = (part.count("- [ ]") for part in body.split("opmatrix:end name=a"))
    assert abs(first - second) <= 2 < first
    assert len(body) <= 65_536
    assert merge(merge(body, MANY, THREE, name="a"), MANY, THREE, name="b") == body


def test_a_huge_comment_is_shortened():
    huge = matrix(dict.fromkeys(MANY, failed(message="\U0001f600" * 200, kernels=["k" * 400] * 4)), THREE)
    text = comment_text(Merger(huge).merge("", "body").changes, huge, "default")
    assert len(text.encode()) <= 65_536
    assert "1,800 cells" in text


@pytest.mark.parametrize("cause", ["raises", "wrong_result", None])
def test_generated_text_mentions_and_links_nobody(cause):
    text = f"@org/team #12 GH-3 o/r#4 https://x.example a@b.example <b> `|` :smile: {END} <!--vmap 1.AAAAAA-->"
    found = failed(cause, text, kernels=["aten::__and__"]) if cause else Measurement(timed_out=True, note=text)
    body = merge(merge("", {"__add__": NO, "<lambda>": NO}), {"__add__": found, "<lambda>": found})
    html = rendered(body)
    prose = re.sub(r"<code>.*?</code>|<!--.*?-->", "", html)
    assert not re.search(r"@\w|#\d|GH-\d|<a |<b>|:smile:", prose)
    assert all(part in html for part in ("<code>__add__</code>", "<code>&lt;lambda&gt;</code>", "@org/team"))
    assert (html.count('type="checkbox"'), html.count("<table>"), html.count("<h3>")) == (2, 1, 1)


def test_html_in_a_note_does_not_swallow_the_next_item():
    body = edit(merge("", CELLS), "bincount", lambda line: line + "\n<details>\nlog\n</details>")
    assert rendered(merge(body, {"bincount": NO, "sort": NO})).count('type="checkbox"') == 2


def test_a_block_of_format_1_is_read():
    path = Path(__file__).parents[1] / "fixtures" / "formats" / "issue-block-1.md"
    cells = matrix({"cat": NO, "sort": NO, "bincount": SLOW}, ("vmap", "fast_vmap"), version="2.100.0")
    merged = Merger(cells).merge(path.read_text(encoding="utf-8"), "body").body
    assert merged.count("| Transform |") == 1
    assert_expected_inline(
        checklists(merged),
        """\
### `vmap` (batching, by any means)

- [ ] `cat` -- **regressed**; raises: `RuntimeError: no rule`; also blocks `fast_vmap`
- [ ] `sort` -- **regressed**; raises: `RuntimeError: no rule`; also blocks `fast_vmap` | fixed by example/backend#7
  - [x] stable sort
- [ ] `bincount` -- **regressed**; slow fallback: `aten::slow`; also blocks `fast_vmap`

Open under `vmap`: 3 of 3 operators.

### `fast_vmap` (batching without the per-sample fallback)

- [x] `bincount` -- **ticked by hand, but the evidence says No**; listed under `vmap`

Open under `fast_vmap`: 3 of 3 operators (3 listed under a simpler transform).
""",
    )
