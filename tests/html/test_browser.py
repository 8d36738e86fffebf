"""The page's controls, in headless Chromium. test_answers.py runs in Firefox too."""

import pytest

from tests.html.sample import REASON, REPRO, large_page, render_html
from tests.tracker.support import NO, YES, matrix

BY_USAGE = ["concat", "nn.functional.gelu", "bincount", "cat", "solve", "odd", "bare"]
PHONE = (360, 740)
chromium_only = pytest.mark.parametrize("browser", ["chromium"], indirect=True)
pytestmark = chromium_only


def names(page):
    return page.locator("tbody tr[data-operator]").evaluate_all("rows => rows.map(row => row.dataset.operator)")


def cell(page, name, transform):
    return page.locator(f'tbody button[aria-label^="{name} under {transform}."]')


def focused(page):
    return page.evaluate("document.activeElement.ariaLabel?.split('. ')[0] ?? document.activeElement.id")


def evidence(page):
    page.locator("dialog[open]").wait_for()
    return page.locator("dialog").inner_text()


def test_every_cell_has_a_sign_and_a_word(visit):
    rows = (
        visit()
        .locator("tbody tr")
        .evaluate_all(
            """rows => rows.map(row => [0, 2, 3, 5].map(column => row.cells[column].innerText.replace(/\\s+/g, " ")).join(" | "))"""
        )
    )
    assert rows == [
        "concat | ✓ Yes | ✓ Yes | ✓ Yes",
        "F.gelu | ✓ Yes | ✓ Yes | ✕ Raises in some calls",
        "bincount | ○ Trivial | ↻ Slow | ✓ Yes",
        "cat | ✓ Yes ≠ | ✓ Yes | ✓ Yes",
        "solve | ✓ Yes | ✕ Raises | ! Wrong",
        "odd | ✓ Yes | ✕ Raises | E Exempt",
        "bare | ? Unknown | ? Unknown | ? Unknown",
    ]


def test_bars_and_plot_are_weighted_by_usage(visit):
    page = visit()
    bar = page.locator('.bar[data-transform="vmap"]')
    assert bar.inner_text().split() == ["vmap", "90.0%", "4", "1", "2", "0", "1"]
    widths = bar.locator(".track span").evaluate_all("parts => parts.map(part => part.getBoundingClientRect().width)")
    assert [width / sum(widths) for width in widths] == pytest.approx([0.9, 0.09, 0.01], abs=0.005)
    page.click("#plot-box summary")
    page.locator(".curve").first.wait_for()
    assert page.locator('.curve[data-transform="jvp"] text').all_text_contents() == ["jvp", "74.0%"]
    page.select_option("#transform", "jvp")
    page.focus("#plot")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#readout") == "The top 2, down to F.gelu: 70.0% of usage. Under jvp: 71.4%."


def test_search(visit):
    page = visit()
    for words, expected in {
        "torch.CAT": ["cat", "concat"],
        "F.gelu": ["nn.functional.gelu"],
        "aten::gelu_back": ["nn.functional.gelu"],
        "(.*": [],
        "": BY_USAGE,
    }.items():
        page.fill("#search", words)
        assert names(page) == expected
        assert page.is_visible("#empty") == (not expected)


def test_filters(visit):
    page = visit()
    for status, expected in {
        "unknown": ["bare"],
        "yes": ["concat", "bincount", "cat"],
        "slow": ["bincount"],
        "exempt": ["odd"],
        "partial": ["nn.functional.gelu"],
        "disagrees": ["cat"],
        "no": ["nn.functional.gelu", "solve", "odd"],
    }.items():
        page.select_option("#status", status)
        assert names(page) == expected
    page.select_option("#transform", "jvp")
    assert (names(page), page.inner_text("#count")) == (
        ["nn.functional.gelu", "solve"],
        "2 of 7 operators, 25.0% of all usage",
    )
    page.select_option("#cause", "wrong_result")
    assert names(page) == ["solve"]
    page.click("#reset")
    assert names(page) == BY_USAGE
    page.click('.bar[data-transform="vmap"]')
    assert names(page) == ["bincount", "solve", "odd", "bare"]


def test_sorting(visit):
    page = visit()
    page.click('th[data-sort="usage"] button')
    assert names(page) == BY_USAGE[::-1]
    page.click('th[data-sort="name"] button')
    by_name = ["bare", "bincount", "cat", "concat", "nn.functional.gelu", "odd", "solve"]
    assert names(page) == by_name
    page.click('th[data-sort="name"] button')
    assert (names(page), page.get_attribute('th[data-sort="name"]', "aria-sort")) == (
        by_name[::-1],
        "descending",
    )
    page.click('th[data-sort="jvp"] button')
    assert names(page)[:4] == ["solve", "nn.functional.gelu", "bare", "odd"]
    page.select_option("#sort", "gaps")
    assert names(page)[0] == "solve"


def test_a_cell_opens_its_evidence_and_reproduction(visit):
    page = visit(permissions=["clipboard-read", "clipboard-write"])
    cell(page, "solve", "jvp").click()
    text = evidence(page)
    assert all(part in text for part in ("It gives a wrong value", "never overrides", "1 sample in float32"))
    assert page.text_content("#repro") == REPRO
    page.get_by_role("button", name="Copy").click()
    page.get_by_role("button", name="Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == REPRO


@pytest.mark.parametrize(
    ("fragment", "expected"),
    [
        ("#op=cat&under=vjp", "An old decorator"),
        ("#op=bare&under=vjp", "To get an answer"),
        ("#op=bincount&under=fast_vmap", "aten::bincount"),
    ],
)
def test_each_source_of_evidence_is_shown(visit, fragment, expected):
    assert expected in evidence(visit(fragment))


def test_a_reason_that_holds_markup_stays_text(visit):
    page = visit("#op=odd&under=jvp")
    assert REASON in evidence(page)
    assert page.get_attribute("dialog a", "href") == 'https://example.invalid/"><b>'
    assert page.locator("#planted").count() == 0


def test_a_name_that_holds_markup_stays_text(visit, tmp_path):
    (path := tmp_path / "page.html").write_text(render_html(matrix({REASON: NO, "__proto__": YES})), encoding="utf-8")
    page = visit(path=path)
    page.locator("tbody button").first.click()
    assert (names(page), REASON in evidence(page)) == ([REASON, "__proto__"], True)
    assert page.locator("#planted").count() == 0


def test_a_link_restores_the_view(visit):
    page = visit()
    page.fill("#search", "o")
    page.select_option("#transform", "vmap")
    page.select_option("#status", "no")
    page.select_option("#cause", "raises")
    page.select_option("#sort", "name")
    cell(page, "odd", "vmap").click()
    before = evidence(page), names(page)
    other = visit("#" + page.evaluate("location.hash.slice(1)"))
    assert (evidence(other), names(other)) == before
    assert names(other) == ["odd", "solve"]
    assert [other.input_value(f"#{name}") for name in ("search", "transform", "status", "sort")] == [
        "o",
        "vmap",
        "no",
        "name",
    ]
    other.evaluate("location.hash = 'q=bare'")
    other.locator("dialog").wait_for(state="hidden")
    assert names(other) == ["bare"]


def test_a_stale_link_shows_everything(visit):
    page = visit("#transform=gone&status=constructor&sort=%&op=gone&under=vmap")
    assert (names(page), page.is_visible("dialog")) == (BY_USAGE, False)


def test_the_keyboard_alone(visit):
    page = visit()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert focused(page) == "concat under grad"
    page.keyboard.press("/")
    page.keyboard.type("cat")
    for key, expected in [
        ("Enter", "cat under grad"),
        ("ArrowLeft", "cat under grad"),
        ("ArrowDown", "concat under grad"),
        ("End", "concat under jvp(grad)"),
        ("Control+Home", "cat under grad"),
        ("ArrowRight", "cat under vmap"),
    ]:
        page.keyboard.press(key)
        assert focused(page) == expected
    assert page.locator('tbody [tabindex="0"]').count() == 1
    page.keyboard.press("Enter")
    assert evidence(page).startswith("cat under vmap")
    page.keyboard.press("Escape")
    page.wait_for_function("location.hash === '#q=cat'")
    assert focused(page) == "cat under vmap"


CONTRASTS = """() => {
  const pen = document.createElement("canvas").getContext("2d");
  const luminance = (...colours) => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const card = getComputedStyle(document.querySelector(".sheet")).backgroundColor;
  const ratios = [...document.querySelectorAll("tbody .chip, tbody code, .hint, .bar > *, #faults small")].map(node => {
    const style = getComputedStyle(node);
    const pair = [luminance(style.color), luminance(card, style.backgroundColor)];
    return Math.max(...pair) / Math.min(...pair);
  });
  return { card: luminance(card), worst: Math.min(...ratios) };
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_light_and_dark_are_legible(visit, scoped, scheme):
    page = visit("#rows=all", scoped, color_scheme=scheme)
    first = page.evaluate(CONTRASTS)
    page.click("#theme")
    second = page.evaluate(CONTRASTS)
    assert (first["card"] > 0.5, second["card"] > 0.5) == (scheme == "light", scheme == "dark")
    assert min(first["worst"], second["worst"]) >= 4.5


def test_on_a_phone(visit):
    page = visit(size=PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    last = cell(page, "solve", "jvp(grad)").bounding_box()
    assert last["x"] + last["width"] <= 360
    assert min(last["width"], last["height"]) >= 24
    looks = page.locator("tbody .chip").evaluate_all("chips => chips.map(chip => [chip.className, chip.innerText[0]])")
    assert len({kind for kind, _ in looks}) == len({sign for _, sign in looks}) == 7
    cell(page, "solve", "jvp").click()
    assert "Reproduction" in evidence(page)
    assert page.locator("dialog").evaluate("dialog => dialog.scrollWidth") <= 360


def test_without_scripts_the_bars_remain(visit):
    page = visit(java_script_enabled=False)
    assert (page.locator("button.bar:visible").count(), page.is_visible("#search")) == (6, False)


def test_every_row_of_a_large_matrix_can_be_reached(visit, tmp_path):
    (path := tmp_path / "large.html").write_text(large_page(), encoding="utf-8")
    page = visit(path=path)
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    page.locator("tbody tr").nth(250).wait_for()
    page.fill("#search", "operator_1499")
    cell(page, "F.operator_1499", "vmap").click()
    assert "torch.nn.functional.operator_1499(x)" in evidence(page)
