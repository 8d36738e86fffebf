import re
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from opmatrix.model.causes import Scope
from opmatrix.system.errors import OpmatrixError
from opmatrix.tracker.changes import comment_text
from opmatrix.tracker.merge import Merger
from tests.builders import failed
from tests.tracker.support import (
    BY_DESIGN,
    NO,
    SLOW,
    UNKNOWN,
    YES,
    checklists,
    edit,
    item,
    matrix,
    merge,
    rendered,
    tick,
)

CELLS = {"cat": YES, "sort": NO, "bincount": SLOW}
BEGIN, END = "<!-- opmatrix:begin name=default version=3 -->", "<!-- opmatrix:end name=default -->"
THREE = ("vmap", "jvp", "vjp")
APART = tuple(failed("raises", f"RuntimeError: no {name} rule") for name in ("vmap", "jvp", "vjp"))
MANY = {f"operator{number}": APART for number in range(200)}


def test_a_new_block():
    wrong = failed("wrong_result", "off by 3", passed=2, scope=Scope.COMMON, when="`upper` is set", fixed_in="3.1.0")
    cells = {**CELLS, "odd": UNKNOWN, "solve": (YES, wrong), "nonzero": (BY_DESIGN, YES), "bincount": (SLOW, YES)}
    body = merge("", cells, ("vmap", "jvp"))
    assert "**3 open faults**" in body and "A later release fixes 1." in body
    shown = re.sub(r" ?<!--.*?-->", "", body[body.index("### ") :]).strip().replace("\N{EM DASH}", "--")
    assert_expected_inline(
        shown,
        """\
### Wrong values

The call returns a wrong number or shape, or a derivative of zero, with no error.

- [ ] `solve` gives a wrong value in forward mode when `upper` is set -- fixed in 3.1.0
  - `torch.op(float32[3])`: off by 3
  - `opmatrix explain solve --transforms jvp --fault 2ee9a2 --repro`

<sub>1 fault</sub>

### Fails

The call works without the transform, and raises an error under it.

- [ ] `sort` raises under `vmap` and `jvp`
  - `torch.op(float32[3])`: `RuntimeError: no rule`
  - `opmatrix explain sort --transforms vmap --fault 15739c --repro`

<sub>1 fault</sub>

### Slow

The result is right, but a kernel has no batching rule, so vmap loops over the batch.

- [ ] `bincount` falls back to a loop under `vmap`
  - `torch.op(float32[3])`: fell back
  - `opmatrix explain bincount --transforms vmap --fault 84c973 --repro`

<sub>1 fault</sub>

### By design

The transform cannot or will not support the call, and says so with an error.

Some or all calls of `nonzero` under `vmap`.

### Unknown

This run could not tell whether these work.

Unknown under some transform: `odd`.""",
    )


def test_the_life_of_an_item():
    body = edit(merge("", CELLS), "sort", lambda line: line + " @me")
    lines = []
    for step in (YES, YES, NO, NO, tick, UNKNOWN, YES, UNKNOWN, failed("crash", "SIGSEGV")):
        body, now = (edit(body, "sort", tick), NO) if step is tick else (body, step)
        body = merge(body, {**CELLS, "sort": now})
        lines.append(item(checklists(body), "sort"))
    assert_expected_inline(
        "\n".join(lines),
        """\
- [x] `sort` under `vmap` | @me
- [x] `sort` under `vmap` | @me
- [ ] `sort` raises under `vmap` -- **regressed** | @me
- [ ] `sort` raises under `vmap` -- **regressed** | @me
- [x] `sort` raises under `vmap` -- **regressed**; **ticked by hand, but it is still seen** | @me
- [x] `sort` under `vmap` -- **regressed**; **ticked by hand, but no run confirms it** | @me
- [x] `sort` under `vmap` | @me
- [ ] `sort` under `vmap` -- **regressed** | @me
- [ ] `sort` crashes under `vmap` -- **regressed** | @me""",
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
### Fails

- [ ] `bincount` raises under `vmap` -- **regressed**
Lazy line.

- [ ] `new` raises under `vmap`

### Fixed

- [x] `sort` under `vmap` | @me, o/r#5
  - [x] stable
  - [ ] dim

  See *this*.
""",
    )


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda line: line.replace("`sort`", "`sort` (@me,  #5)"), "(@me,  #5)"),
        (lambda line: line.replace("] ", "] see `cat`: ", 1), "see `cat`:"),
        (lambda line: line.replace(" <!--", " mine <!--") + " too", "mine too"),
        (lambda line: line.replace("] ", "] WIP ", 1).replace(" <!--", " by me <!--"), "WIP by me"),
        (lambda line: line.replace("raises", "blows up"), "blows up under `vmap`"),
        (lambda line: line.replace("- [ ]", "  * [ ]\t") + "\tok  ", "ok"),
        (lambda line: "- [ ] `sort` retyped", "retyped"),
    ],
)
def test_words_anywhere_on_the_line_are_kept(change, note):
    body = merge(edit(merge("", {"sort": NO}), "sort", change), {"sort": SLOW})
    assert item(checklists(body), "sort") == f"- [ ] `sort` falls back to a loop under `vmap` | {note}"
    assert body.count("`sort`") == 1


def test_a_retyped_item_is_ticked_when_it_is_fixed():
    body = merge(edit(merge("", CELLS), "sort", lambda _: "- [ ] `sort` retyped"), {**CELLS, "sort": YES})
    assert (item(checklists(body), "sort"), body.count("`sort`")) == ("- [x] `sort` under `vmap` | retyped", 1)


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (lambda line: line + " see #5", "  - see #5"),
        (lambda line: line.replace(": ", ": (on arm too) ", 1), "  - (on arm too)"),
        (lambda line: line.replace("no rule", "no luck"), "  - `torch.op(float32[3])`: `RuntimeError: no luck`"),
    ],
)
def test_words_on_a_detail_become_a_note(change, kept):
    body = merge("", {"sort": NO})
    [detail] = [line for line in body.splitlines() if "no rule" in line]
    merged = merge(body.replace(detail, change(detail)), {"sort": NO})
    assert (merged.count(detail), f"-->\n{kept}\n" in merged) == (1, True)


def test_notes_outside_items_keep_their_places():
    body = merge("", {"sort": NO}).replace(BEGIN, BEGIN + "\nOn top.").replace(END, "At the bottom.\n" + END)
    body = re.sub("(### .*)", r"Under the summary.\n\1 (mine)\nUnder the heading.", body)
    body = re.sub("(<sub>1 fault.*)", r"\1\nUnder the list.", body).replace("means | 0 |", "means | nil |")
    merged = merge(body, {"sort": NO, "cat": SLOW})
    parts = ["On top.", "## Function", "| nil |", "Under the summary.", "--> (mine)", "Under the heading.", "`sort`"]
    places = [merged.index(part) for part in [*parts, "Under the list.", "### Slow", "At the bottom.", END]]
    assert places == sorted(places)
    emptied = merge(merged, {"sort": YES})
    assert "### Fails" not in emptied
    assert "On Fails: (mine)\n\nUnder the heading.\n\nOn Fails:\n\nUnder the list.\n\n### Fixed" in emptied


def test_what_leaves_the_matrix_stays_only_for_its_notes():
    body = edit(merge("", CELLS, THREE), "sort", lambda line: line + " keep me")
    body = merge(body, {"cat": YES}, ("jvp",))
    assert_expected_inline(
        checklists(body),
        """\
### No longer tracked

- [ ] `sort` under `vmap` | keep me
""",
    )
    assert item(merge(body, CELLS), "sort").endswith("keep me")


def test_a_copied_line_is_a_persons_text():
    body = edit(merge("", CELLS), "sort", lambda line: f"{line}\n  {line} copy")
    assert re.search(r"\n  - \[ \] `sort` raises under `vmap` +copy\n", merge(body, {**CELLS, "sort": YES}))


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
        (lambda body: body.replace("version=3", "version=4"), "Upgrade opmatrix"),
    ],
)
def test_broken_markers_are_an_error(damage, message):
    with pytest.raises(OpmatrixError, match=rf"^body:\d+: .*{re.escape(message)}.*Nothing was written"):
        merge(damage(merge("", CELLS)), CELLS)


def test_the_least_used_items_are_folded_but_never_notes():
    body = merge("", MANY, THREE, limit=0)
    body = edit(edit(body, "operator199", lambda line: line + " @me"), "operator198", tick)
    merged = merge(body, MANY, THREE)
    assert 50_000 < len(merged.replace("\n", "\r\n").encode()) <= 65_536
    assert item(merged, "operator199").endswith("@me")
    assert item(merged, "operator198").startswith("- [x]")
    *listed, _, _ = [int(number) for number in re.findall(r"\] `operator(\d+)`", merged)]
    assert listed == [number // 3 for number in range(len(listed))]
    assert f"**{598 - len(listed)} of 600 folded**" in merged
    assert merge(crlf := merged.replace("\n", "\r\n"), MANY, THREE) == crlf


def test_messages_go_before_items_do():
    cells = dict.fromkeys(list(MANY)[:20], failed(message="RuntimeError: " + "long " * 60))
    body = merge("", cells, limit=11_000)
    assert (body.count("- [ ]"), body.count("--repro"), 0 < body.count("RuntimeError") < 20) == (20, 20, True)


def test_a_folded_item_can_be_claimed_and_its_changes_are_reported():
    body = merge("", MANY, THREE).replace(
        "\n\n<!-- opmatrix:state", "\n- [ ] `operator190` @me\n  - soon\n\n<!-- opmatrix:state"
    )
    merged = Merger(matrix({**MANY, "operator199": (YES, *APART[1:])}, THREE)).merge(body, "body")
    assert "- [ ] `operator190` raises under `vmap` | @me\n  - soon\n" in checklists(merged.body)
    assert merged.changes.lines == {"Fixed": ["`operator199` under `vmap`"]}


def test_a_tick_that_the_evidence_confirms_no_longer_holds_a_row_open():
    body = edit(merge("", MANY, THREE, limit=0), "operator199", tick)
    assert "] `operator199`" not in merge(body, {**MANY, "operator199": YES}, THREE)


def test_calls_and_commands_go_before_notes_do():
    cells = dict.fromkeys(MANY, NO)
    body = re.sub(r"(?m)^(- \[ \].*)$", r"\1 mine", merge("", cells, limit=0))
    merged = merge(body, cells, limit=25_000)
    assert (merged.count(" mine\n"), "--repro" in merged, len(merged) <= 25_000) == (200, False, True)
    with pytest.raises(OpmatrixError, match="with every generated item folded"):
        merge(body, cells, limit=10_000)


def test_blocks_that_want_room_come_to_share_it():
    body = ""
    for name in "abab":
        body = merge(body, MANY, THREE, name=name)
    first, second = (part.count("- [ ]") for part in body.split("opmatrix:end name=a"))
    assert abs(first - second) <= 2 < first
    assert len(body) <= 65_536
    assert merge(merge(body, MANY, THREE, name="a"), MANY, THREE, name="b") == body


def test_a_huge_comment_is_shortened():
    huge = matrix(dict.fromkeys(MANY, failed(scope=Scope.CORNER, when="\U0001f600" * 900)))
    text = comment_text(Merger(huge).merge("", "body").changes, "default")
    assert (len(text.encode()) <= 65_536, "**Newly listed** (200)" in text) == (True, True)


def test_a_message_is_whole_or_left_out():
    whole, cut = "RuntimeError: " + "word " * 70 + "end.", "RuntimeError: so long that the probe cut..."
    body = merge("", {"a": failed(message=whole), "b": failed(message=cut)})
    assert (whole in body, "the probe cut" in body) == (True, False)


@pytest.mark.parametrize("cause", ["raises", "wrong_result"])
def test_generated_text_mentions_and_links_nobody(cause):
    text = f"@org/team #12 GH-3 o/r#4 https://x.example a@b.example <b> `|` :smile: {END} <!--vmap 1.AAAAAA-->"
    found = failed(cause, text, call=text, scope=Scope.COMMON, when=text)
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
    cells = matrix({"cat": NO, "sort": NO, "bincount": (YES, SLOW)}, ("vmap", "fast_vmap"), version="2.100.0")
    merged = Merger(cells).merge(path.read_text(encoding="utf-8"), "body").body
    assert merged.count("| Transform |") == 1
    assert_expected_inline(
        checklists(merged),
        """\
### Fails

- [ ] `cat` raises under `vmap` -- **regressed**
- [ ] `sort` raises under `vmap` -- **regressed** | fixed by example/backend#7
  - [x] stable sort

### Slow

- [x] `bincount` falls back to a loop under `vmap` -- **ticked by hand, but it is still seen**
""",
    )
