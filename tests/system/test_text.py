import csv
import html
import io
import json
import re

import cmarkgfm
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from opmatrix.system.files import unix_lines
from opmatrix.system.text import (
    code_span,
    csv_text,
    json_text,
    markdown_text,
    one_line,
    percent,
    plural,
)

PIECES = [*"ab1 _*`|\\[]()<>!~&$#@:/.=+-\n\r\t\"'é", "__", "www.", "http://", "&amp;", "GH-1", "a.com", "<b>"]
AWKWARD = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=400)


def shown(markup):
    """What a reader sees, provided that code spans are the only markup."""
    assert set(re.findall("<[^>]*>", markup)) <= {"<code>", "</code>"}
    return html.unescape(re.sub("</?code>", "", markup))


@pytest.mark.parametrize(
    ("share", "text"), [(0, "0%"), (1e-9, "0.1%"), (0.949, "94.9%"), (0.99999, "99.9%"), (1, "100%")]
)
def test_percent(share, text):
    assert percent(share) == text


def test_plural():
    assert [plural(count, "cell") for count in (0, 1, 1200)] == ["0 cells", "1 cell", "1,200 cells"]


def test_one_line_leaves_a_terminal_nothing_to_obey():
    assert one_line(" a\r\n\tb\x1b[31m\x9b ") == "a b\ufffd[31m\ufffd"


@seeded
@given(AWKWARD)
@example("_www.")
@example("Tensor.__add__ <lambda> a_b_c_")
def test_prose_renders_as_written(text):
    page = cmarkgfm.github_flavored_markdown_to_html(f"x {markdown_text(text)} y")
    assert shown(page.strip().removeprefix("<p>").removesuffix("</p>")) == f"x {one_line(text)} y"


@seeded
@given(AWKWARD)
def test_cells_render_as_written(text):
    table = f"| a | b |\n| --- | --- |\n| {code_span(text, in_table=True)} | {markdown_text(text, in_table=True)} |\n"
    cells = re.findall("<td>(.*)</td>", cmarkgfm.github_flavored_markdown_to_html(table))
    assert list(map(shown, cells)) == [one_line(text)] * 2


@pytest.mark.parametrize("word", ["@octocat", "#12", "GH-12", "o/r#12", "https://x.example/1", ":tada:", "c10acb834d"])
def test_what_github_would_link_is_code(word):
    assert markdown_text(f"see {word} now") == f"see `{word}` now"


def test_a_very_long_word_is_left_as_it_is():
    assert markdown_text("x" * 10**6) == "x" * 10**6  # a quadratic search would not end


@seeded
@given(AWKWARD)
def test_csv_round_trips_and_holds_no_formula(text):
    ((cell, number),) = csv.reader(io.StringIO(csv_text([[text, -1]]), newline=""))
    assert not cell.lstrip().startswith(tuple("=+-@"))
    assert cell in (unix_lines(text), "'" + unix_lines(text))
    assert number == "-1"


def test_json_keeps_its_order():
    assert list(json.loads(json_text({"b": 1, "a": "é"})).items()) == [("b", 1), ("a", "é")]
