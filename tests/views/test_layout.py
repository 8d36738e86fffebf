from html.parser import HTMLParser

import pytest

from opmatrix.system.terminal import Terminal
from opmatrix.views.layout import page_html, page_markdown, page_text
from opmatrix.views.page import (
    Bullets,
    Code,
    Column,
    Facts,
    Listing,
    NestedBullet,
    Page,
    Paragraph,
    Section,
    Styled,
    Table,
)

PAGE = Page(
    ("Check of ", Code("net")),
    [
        Table([Column("name", "code"), Column("uses", "number")], [["cat", 12], ["add_", 3]]),
        Section("Nothing here", [Table(["name"], []), Facts([("line", "")]), None]),
        Section(
            ("vmap: ", Styled("raises", "red")),
            [Section("1. item", [Facts([("line", Code("net.py:3")), ("kernel", "")])]), Listing("x = 1")],
        ),
        Section("More", [Bullets([NestedBullet("encoder", ["norm"]), "head"])], folded=True),
    ],
)


def test_text():
    assert page_text(PAGE, Terminal()).splitlines() == [
        *("name  uses", "cat     12", "add_     3", ""),
        *("vmap: raises", "  1. item", "    line     net.py:3", "", "x = 1", ""),
        *("More", "  - encoder", "    - norm", "  - head"),
    ]


def test_markdown():
    assert page_markdown(PAGE).split("\n\n") == [
        "# Check of `net`",
        "| name | uses |\n| --- | ---: |\n| `cat` | 12 |\n| `add_` | 3 |",
        *("## vmap: raises", "### 1. item", "- Line: `net.py:3`", "```python\nx = 1\n```"),
        *("<details><summary>More</summary>", "- encoder\n  - norm\n- head", "</details>\n"),
    ]


def test_a_limit_says_what_it_left_out():
    assert "cat     12\n(1 of 2 rows; --limit 0 lists all)\n" in page_text(PAGE, Terminal(), limit=1)


def test_colour_follows_its_words_across_a_line_break():
    page = Page("", [Paragraph(("no is not the no ", Styled("no  way at all", "red"), "."))])
    assert page_text(page, Terminal(20, colour=True)) == "no is not the no \x1b[31mno\nway at all\x1b[0m.\n"


class Visible(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts += [data.strip()] if data.strip() else []


@pytest.mark.parametrize(
    "text", ["<script>x</script>", "# a", "1. a", "- a", "---", "a | b", "**a** `b`", "[a](b)", "```", "&amp;", "a\\"]
)
def test_users_text_stays_text(text):
    table = Table([text, Column("code", "code")], [[text, text]])
    page = Page("t", [Paragraph(text), Bullets([text]), table, Section(text, [Listing(text)], folded=True)])
    visible = Visible(page_html(page))
    assert visible.texts == ["t", text, text, text, "code", text, text, text, text]
    assert not visible.tags & {"script", "a", "strong", "h1", "ol", "hr"}


def test_no_layout_keeps_an_escape_character():
    text = "a\x1b[31mb"
    page = Page(text, [Section(text, [Facts([("k", Code(text))]), Listing(text), Table(["k"], [[text]])], folded=True)])
    assert "\x1b" not in page_text(page, Terminal()) + page_markdown(page) + page_html(page)
