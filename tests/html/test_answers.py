"""The page answers for every row and column, whatever was selected."""

import json

import pytest

from opmatrix import OperatorSet
from opmatrix.model.snapshot import load_shipped
from tests.html.test_browser import PHONE, cell, evidence, focused, names


def in_order(text, *parts):
    places = [text.index(part) for part in parts]
    return places == sorted(places)


def test_the_selection_leads_and_the_rest_is_there(visit, narrow):
    page = visit(path=narrow)
    assert (names(page), page.locator("button.bar").count()) == (["cat"], 1)
    page.fill("#search", "lstm")
    assert (names(page), page.inner_text("#count")) == (["nn.LSTM"], "1 of 7 operators")
    cell(page, "nn.LSTM", "jvp").click()
    assert ("no usage figure" in evidence(page), "0%" in evidence(page)) == (True, False)
    page.goto(narrow.as_uri())
    page.click("#others")
    assert len(names(page)) == 7


def test_known_issues_show_from_outside_the_selection(visit, narrow):
    page = visit(path=narrow)
    assert page.inner_text("#wrong") == "2 operators can silently give a wrong result: prod, cumprod"
    page.click("#wrong")
    assert names(page) == ["prod", "cumprod"]
    cell(page, "prod", "jvpjvp").click()
    assert in_order(evidence(page), "With an exact zero", "0 instead of 3", "cumprod", "With a sparse input")
    assert "\x1b" not in page.text_content("dialog")
    assert page.text_content("dialog details pre") == "edge()\n"


@pytest.mark.parametrize(
    ("operator", "transform", "parts"),
    [
        ("nn.LSTM", "vmap", ["What happens", "Batching rule", "What to do", "works with opmatrix.polyfill(),", "Evidence"]),
        ("excused", "vmap", ["When it runs, it raises", "no rule", "What to do", "We accept it."]),
        ("nonzero", "vmap", ["No, by design", "dynamic shape", "Shapes differ.", "What to do"]),
        ("bessel", "grad", ["derivative is silently 0", "What to do"]),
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
    page.go_back()
    page.locator("dialog").wait_for(state="hidden")
    assert page.url.endswith("#q=o")
    page.go_forward()
    assert evidence(page).startswith("odd under vmap")
    page.click("#close")
    page.wait_for_url("**#q=o")
    assert (page.evaluate("history.state"), focused(page)) == (None, "odd under vmap")


SEARCH = """(questions) => questions.map((question) => {
  const box = document.getElementById("search");
  box.value = question;
  box.dispatchEvent(new Event("input"));
  return [[...document.querySelectorAll("tbody tr")].map((row) => row.dataset.operator), document.querySelector("th.chosen")?.dataset.sort];
})"""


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


def test_phrases(visit, shipped):
    phrases = {
        "attention jvp": ("nn.functional.scaled_dot_product_attention", "jvp"),
        "Can I use nn.LSTM with vmap(grad)?": ("nn.LSTM", "vmapvjp"),
        "per-sample gradients of layer norm": ("nn.functional.layer_norm", "vmapvjp"),
        "torch.func.jacfwd cdist": ("cdist", "vmapjvp"),
    }
    page = visit(path=shipped)
    for (row, column), (rows, chosen) in zip(phrases.values(), page.evaluate(SEARCH, list(phrases)), strict=True):
        assert (row in rows[:4], chosen) == (True, column)
    page.fill("#search", "cat compile(vmap)")
    assert "no column for compile(vmap)" in page.inner_text("#no-column")


def test_every_shipped_row_is_there_and_the_file_stays_small(shipped):
    text = shipped.read_text(encoding="utf-8")
    data = json.loads(text.partition('id="data">')[2].partition("</script>")[0])
    assert {row[0] for row in data["rows"]} >= load_shipped("2.13.0").measurements.keys()
    assert shipped.stat().st_size <= 1_500_000


@pytest.mark.parametrize("options", [PHONE, {"viewport": {"width": 800, "height": 700}}, {}])
def test_all_columns_fit_and_a_bar_shows_its_operators(visit, shipped, options):
    page = visit("#rows=all", shipped, **options)
    overflowing = """[document.documentElement, ...document.querySelectorAll(".bar, .bar > *, thead button")]
        .filter((node) => node.scrollWidth > node.clientWidth + 1).map((node) => node.textContent.slice(0, 30))"""
    assert page.evaluate(overflowing) == []
    assert page.locator("tbody .chip").first.bounding_box()["width"] >= 24
    page.click('.bar[data-transform="jvp"]')
    assert 0 <= page.locator("#matrix").bounding_box()["y"] <= page.viewport_size["height"] - 160
