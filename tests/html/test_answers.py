"""The page answers what a reader asks, for every row and column, whatever was selected."""

import json

import pytest

from opmatrix import OperatorSet
from opmatrix.model.faults import all_faults
from opmatrix.model.snapshot import load_shipped
from opmatrix.views.page import plain
from opmatrix.views.wording import fault_words
from tests.html.sample import CONTROL_FLOW, IMMUTABLE, NO_FORMULA
from tests.html.test_browser import PHONE, cell, chromium_only, evidence, focused, names

SDPA = "nn.functional.scaled_dot_product_attention"


def in_order(text, *parts):
    places = [text.index(part) for part in parts]
    return places == sorted(places)


def test_the_selection_leads_and_the_rest_is_there(visit, narrow):
    page = visit(path=narrow)
    assert (names(page), page.locator("button.bar").count()) == (["cat"], 1)
    page.fill("#search", "lstm")
    assert (names(page), page.inner_text("#count")) == (["nn.LSTM"], "1 of 7 operators")
    page.select_option("#columns", "all")
    cell(page, "nn.LSTM", "jvp").click()
    assert ("no usage figure" in evidence(page), "0%" in evidence(page)) == (True, False)
    page.goto(narrow.as_uri())
    page.click("#others")
    assert len(names(page)) == 7


def test_known_issues_show_from_outside_the_selection(visit, narrow):
    page = visit(path=narrow)
    assert (
        page.inner_text("#wrong")
        == "3 operators, selected or not, can silently give a wrong value: bessel, prod, cumprod."
    )
    page.click("#wrong")
    assert names(page) == ["prod", "bessel", "cumprod"]
    cell(page, "prod", "jvp(jvp)").click()
    assert in_order(evidence(page), "with an exact zero", "0 instead of 3", "cumprod", "raises with a sparse input")
    assert "\x1b" not in page.text_content("dialog")
    assert page.text_content("dialog details pre") == "edge()\n"


@chromium_only
@pytest.mark.parametrize(
    ("operator", "transform", "parts"),
    [
        ("nn.LSTM", "vmap", ["No. It raises.", "works with opmatrix.polyfill(),", "Batching rule", "What to do", "Evidence"]),
        ("excused", "vmap", ["When it runs, it raises", "no rule", "What to do", "We accept it."]),
        ("nonzero", "vmap", ["No, by design", "dynamic shape", "Shapes differ.", "What to do"]),
        ("bessel", "grad", ["zero derivative", "the derivative is 0", "What to do"]),
        ("cat", "vmap", ["Yes", "without edge inputs"]),
    ],
)  # fmt: skip
def test_a_cell_says_what_happens_and_then_what_to_do(visit, narrow, operator, transform, parts):
    text = evidence(visit(f"#op={operator}&under={transform}", narrow))
    assert in_order(text, *parts)
    assert ("polyfill" in text) == (operator == "nn.LSTM")


def test_the_kernel_of_an_exempt_cell_is_found(visit, narrow):
    assert names(visit("#q=aten::hidden_kernel", narrow)) == ["excused"]


def test_back_closes_a_cell(visit):
    page = visit("#q=o")
    cell(page, "odd", "vmap").click()
    evidence(page)
    page.evaluate("history.back()")
    page.locator("dialog").wait_for(state="hidden")
    assert page.evaluate("location.hash") == "#q=o"
    page.evaluate("history.forward()")
    assert evidence(page).startswith("odd under vmap")
    page.click("#close")
    page.wait_for_function("location.hash === '#q=o'")
    assert (page.evaluate("history.state"), focused(page)) == (None, "odd under vmap")


def words(locator):
    return " ".join(locator.inner_text().split())


@pytest.mark.parametrize(
    ("operator", "transform", "chip", "lead"),
    [
        ("triangular_solve", "jvp", "! Wrong in a usual call Fixed in 2.16.0", "! No. A usual call gives a wrong value when transpose is set. Fixed in 2.16.0."),
        ("F.cross_entropy", "vmap", "◐ Works raises in a corner", "◐ Usual calls work. In a corner, it raises when label_smoothing is set."),
        ("F.mse_loss", "jvp(grad)", "✕ Raises in a usual call", "✕ No. A usual call raises when target is a constant."),
        ("F.scaled_dot_product_attention", "jvp", "✕ Raises polyfill helps", "✕ No. Every call raises. It works with opmatrix.polyfill(), as measured (rule: attention)."),
        ("F.scaled_dot_product_attention", "vmap", "↻ Slow", "↻ Works, but slowly. Every call falls back to a loop."),
        ("prod", "jvp", "✓ Yes ‼ wrong in a corner", "✓ Yes, it works. In a corner, it gives a wrong value when input holds a zero."),
        ("add", "vmap", "✓ Yes △", "✓ Yes, it works."),
    ],
)  # fmt: skip
def test_a_cell_leads_with_the_usual_call(visit, scoped, operator, transform, chip, lead):
    page = visit(path=scoped)
    assert words(cell(page, operator, transform)) == chip
    cell(page, operator, transform).click()
    assert words(page.locator("dialog[open] .verdict")) == lead


def test_a_scope_that_was_not_measured_is_not_claimed(visit):
    page = visit("#op=F.gelu&under=jvp")
    assert words(page.locator("dialog[open] .verdict")) == "✕ No. It raises for some arguments."


def test_a_corner_looks_different_from_a_failure_and_from_a_yes(visit, scoped):
    page = visit(path=scoped)
    look = "chip => [getComputedStyle(chip).backgroundColor, getComputedStyle(chip).backgroundImage]"
    places = [("F.cross_entropy", "vmap"), ("F.mse_loss", "jvp(grad)"), ("F.gelu", "vmap")]
    corner, failure, yes = (cell(page, *place).evaluate(look) for place in places)
    assert (corner[0] == yes[0] != failure[0], corner[1] != yes[1]) == (True, True)


def test_each_kind_of_failure_can_be_listed_apart(visit, scoped):
    page = visit(path=scoped)
    assert (
        page.inner_text("#wrong")
        == "3 operators, selected or not, can silently give a wrong value: triangular_solve, prod, polar."
    )
    for status, expected in {
        "wrong": ["prod", "triangular_solve", "polar"],
        "dtype": ["add"],
        "corner": ["nn.functional.cross_entropy", "polar"],
        "usual": [SDPA, "nn.functional.mse_loss", "nn.functional.glu", "triangular_solve", "if tensor"],
        "fixed": ["triangular_solve"],
        "yes": ["add", "nn.functional.gelu", "one_hot(labels)"],
    }.items():
        page.select_option("#status", status)
        assert names(page) == expected


def test_the_faults_are_those_of_the_report_in_its_order(visit, scoped, scoped_snapshot):
    page = visit(path=scoped)
    page.locator("#fault-list li").first.wait_for()
    faults = all_faults(OperatorSet.top(9, snapshot=str(scoped_snapshot), usage="github").matrix())
    shown = page.locator("#fault-list li").all_text_contents()
    assert len(shown) == len(faults) == 9
    for text, fault in zip(shown, faults, strict=True):
        assert text.startswith(plain(fault_words(fault).sentence).replace("`", ""))
    assert shown[0].endswith("fixed in 2.16.0")
    page.click('#fault-list [data-kind="dtype"] button')
    assert in_order(evidence(page), "add under vmap", "another dtype when autocast is on", "differs by 1")
    assert f"--fault {faults[-1].id} --repro" in page.text_content("dialog")


def test_a_polyfill_page_says_so_in_its_heading(visit, scoped, with_polyfill):
    assert "polyfill" not in visit(path=scoped).inner_text("h1")
    page = visit(path=with_polyfill)
    assert page.inner_text("h1").endswith(", with opmatrix.polyfill()")
    assert page.title().endswith(", with opmatrix.polyfill()")
    assert words(cell(page, "F.scaled_dot_product_attention", "jvp")) == "✓ Yes by polyfill"


def test_code_patterns_are_a_group_outside_the_counts(visit, scoped):
    page = visit(path=scoped)
    assert names(page)[-3:] == ["polar", "if tensor", "one_hot(labels)"]
    assert page.inner_text("#count") == "9 of 9 operators, 100% of all usage; 2 code patterns"
    assert words(page.locator('th[data-sort="vmap"]')) == "vmap 8 Yes 1 No"
    assert "1 of 2 work; 2 with the polyfill" in page.inner_text("#patterns")
    page.click("#patterns")
    assert (names(page), page.inner_text("#count")) == (["if tensor", "one_hot(labels)"], "2 code patterns")
    cell(page, "if tensor", "vmap").click()
    assert in_order(evidence(page), "No. This code raises.", "polyfill", "if x.mean() > 0:", "control flow")


def test_totals_follow_the_rows_shown(visit, scoped):
    page = visit("#transform=jvp&status=no", scoped)
    assert (names(page), words(page.locator('th[data-sort="jvp"]'))) == ([SDPA, "triangular_solve"], "jvp 0 Yes 2 No")
    page.fill("#search", "gelu")
    assert words(page.locator('th[data-sort="jvp"]')) == "jvp 1 Yes 0 No"
    assert page.inner_text("#count").startswith("1 of 9 operators")


def test_no_leftover_filter_hides_a_search(visit, scoped):
    page = visit("#status=wrong&cause=wrong_result&transform=jvp&sort=-name&rows=patterns", scoped)
    page.fill("#search", "gelu")
    assert (names(page), page.input_value("#status")) == (["nn.functional.gelu"], "")
    page.select_option("#status", "no")  # A filter that is set afterwards is meant, but says what it hides.
    assert (names(page), "hide 1 row" in page.inner_text("#unfilter")) == ([], True)
    page.click("#unfilter")
    assert names(page) == ["nn.functional.gelu"]


SEARCH = """(questions) => questions.map((question) => {
  const box = document.getElementById("search");
  box.value = question;
  box.dispatchEvent(new Event("input"));
  return [[...document.querySelectorAll("tbody tr[data-operator]")].map((row) => row.dataset.operator), document.querySelector("th.chosen")?.dataset.sort];
})"""


@chromium_only
def test_the_search_finds_what_explain_finds(visit, shipped):
    questions = [
        *("sdpa", "F.sdpa", "mha", "torch.cat", "Tensor.add_", "torch.Tensor.T.__get__", "`gelu`", "F.relu()", "LSTM"),
        *("torch._C._nn.linear", "torch._C._linalg.linalg_det", "TensorBase.view", "torch._C._nn.log_sigmoid"),
        *("aten::add.Tensor", "torch.ops.aten.embedding.default", "aten.linalg_solve", "aten::convolution_backward"),
        *("aten::native_layer_norm_backward", "CdistBackward0", "_cdist_forward", "grid_sampler_2d_backward"),
        "Trying to use forward AD with _pdist_forward that does not support it",
    ]
    operators = OperatorSet.from_names("cat", snapshot="2.13.0")
    found = visit(path=shipped).evaluate(SEARCH, questions)
    expected = [operators.explanation(question, "jvp").operator.name for question in questions]
    missed = [(asked, row, rows[:3]) for asked, row, (rows, _) in zip(questions, expected, found, strict=True) if row not in rows[:3]]  # fmt: skip
    assert missed == []


def test_a_question_gets_its_row_and_its_column(visit, scoped):
    traceback = f'Traceback (most recent call last): File "a.py", line 3, in f return F.mse_loss(x, y) {IMMUTABLE}'
    expected = {
        "jvp(sdpa)": ([SDPA], "jvp"),
        "vmap(grad(F.cross_entropy))": (["nn.functional.cross_entropy"], "vmapvjp"),
        "torch.func.vmap(grad(F.cross_entropy), in_dims=(0, None))(x, y)": (["nn.functional.cross_entropy"], "vmapvjp"),
        "jvp(F.gelu)": (["nn.functional.gelu"], "jvp"),
        "jvp(lambda x: F.gelu(x), (x,), (t,))": (["nn.functional.gelu"], "jvp"),
        "attention jvp": ([SDPA], "jvp"),
        "Can I use polar with reverse mode?": (["polar"], "vjp"),
        "per-sample gradients of mse loss": (["nn.functional.mse_loss"], "vmapvjp"),
        "if tensor": (["if tensor"], None),
        "vmap(if tensor)": (["if tensor"], "vmap"),
        "if x.sum() > 0:": (["if tensor"], None),
        "one_hot(labels)": (["one_hot(labels)"], None),
        traceback: (["nn.functional.mse_loss"], None),
        "Mismatch in shape: an output of torch.add([2]) is not known": ([], None),
        "ZeroTensors are immutable": (["nn.functional.mse_loss"], None),
    }
    for error, row in {NO_FORMULA: SDPA, IMMUTABLE: "nn.functional.mse_loss", CONTROL_FLOW: "if tensor"}.items():
        expected |= dict.fromkeys([error, error.partition(": ")[2]], ([row], None))
    found = visit(path=scoped).evaluate(SEARCH, list(expected))
    assert dict(zip(expected, map(tuple, found), strict=True)) == expected


def test_the_answer_stands_under_the_question(visit, scoped):
    page = visit(path=scoped)
    page.fill("#search", "jvp(sdpa)")
    assert in_order(words(page.locator("#answer:has(.verdict)")), "attention under jvp", "Every call raises")
    page.fill("#search", "compile(vmap(add))")
    page.locator("#answer", has_text="no column for compile(vmap)").wait_for()


def test_a_pasted_error_gets_the_advice_that_explain_gives(visit, scoped, scoped_snapshot):
    page, operators = visit(path=scoped), OperatorSet.from_names("add", snapshot=str(scoped_snapshot))
    for error in [
        NO_FORMULA,
        CONTROL_FLOW,
        "vmap: called random operation while in randomness error mode.",
        "RuntimeError: Batching rule not implemented for aten::item",
        "You are attempting to call Tensor.requires_grad_() (or perhaps using torch.autograd.functional.* APIs)",
    ]:
        page.fill("#search", error)
        page.locator(
            "#answer h2", has_text=operators.explanation(error).explanation.meaning.replace("`", "")
        ).wait_for()


def test_every_shipped_row_is_there_and_the_file_stays_small(shipped):
    text = shipped.read_text(encoding="utf-8")
    data = json.loads(text.partition('id="data">')[2].partition("</script>")[0])
    assert {row[0] for row in data["rows"]} >= load_shipped("2.13.0").measurements.keys()
    assert shipped.stat().st_size <= 1_500_000


# Anything that is wider than its box, and any word of a cell or a heading that breaks across lines.
CUT = """() => {
  const boxes = document.querySelectorAll("html, .bar, .bar > *, .counts > *, thead button, tbody th, .chip, .chip > *");
  const cut = [...boxes].filter((node) => node.scrollWidth > node.clientWidth + 1).map((node) => node.textContent.slice(0, 30));
  const texts = document.createTreeWalker(document.getElementById("matrix"), NodeFilter.SHOW_TEXT);
  for (let text; (text = texts.nextNode()); ) {
    for (const word of text.data.matchAll(/\\w+/g)) {
      const range = new Range();
      range.setStart(text, word.index);
      range.setEnd(text, word.index + word[0].length);
      if (new Set([...range.getClientRects()].filter((box) => box.width).map((box) => box.top)).size > 1) cut.push(word[0]);
    }
  }
  return [...new Set(cut)];
}"""


@pytest.mark.parametrize("size", [PHONE, (1280, 720)], ids=str)
def test_no_word_is_cut_and_a_bar_shows_its_operators(visit, shipped, scoped, size):
    assert visit(path=scoped, size=size).evaluate(CUT) == []
    page = visit("#rows=all&status=lacking", shipped, size)
    assert page.evaluate(CUT) == []
    assert page.locator("tbody .chip").first.bounding_box()["width"] >= 24
    assert page.locator("tbody .lead span").first.is_visible() == (size[0] == 1280)
    page.click('.bar[data-transform="jvp"]')
    assert 0 <= page.locator("#matrix").bounding_box()["y"] <= size[1] - 160


def test_on_a_phone_the_legend_and_close_stay_in_reach(visit, shipped):
    def on_screen(selector):
        box = page.locator(selector).bounding_box()
        return box["y"] >= 0 and box["y"] + box["height"] <= PHONE[1] + 1

    page = visit("#rows=all", shipped, PHONE)
    page.locator("tbody tr").nth(100).scroll_into_view_if_needed()
    assert on_screen("#legend-button")
    page.click("#legend-button")
    assert on_screen("#legend")
    page = visit("#op=F.layer_norm&under=hessian", shipped, PHONE)
    evidence(page)
    assert page.locator("dialog").evaluate("dialog => (dialog.scrollTop = 1e6, dialog.scrollTop)") > 100
    assert on_screen("#close")
