"""What holds for the file without a browser."""

import re

from tests.html.sample import REASON, large_page, render_html
from tests.tracker.support import NO, YES, matrix


def test_all_operators_fit_in_one_and_a_half_megabytes():
    assert len(large_page().encode()) <= 1_500_000


def test_the_same_matrix_gives_the_same_bytes():
    assert render_html(matrix({"cat": YES, "sort": NO})) == render_html(matrix({"cat": YES, "sort": NO}))


def test_it_refers_to_nothing_outside_itself():
    page = render_html(matrix({"cat": YES}))
    assert re.findall(r'\b(?:src|href)="([^"]*)"', page) == ["data:,", "#matrix"]
    assert not re.search(r"url\(|@import|fetch\(", page)


def test_no_text_can_end_the_script():
    page = render_html(matrix({REASON: NO}, version=REASON, device=REASON))
    assert (page.count("</script>"), page.count("<!--"), page.count("<b id=")) == (2, 0, 0)


def test_no_control_character_reaches_the_file():
    page = render_html(matrix({"\x1b[2J\x9b": NO}, version="\x1b]0;title\x07", device="\x00"))
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", page)


def test_a_users_template_can_extend_the_page(tmp_path):
    template = tmp_path / "mine.html.j2"
    template.write_text(
        '{% extends "report.html.j2" %}{% block heading %}{{ matrix.rows[0].name }} on my backend{% endblock %}',
        encoding="utf-8",
    )
    assert "<h1>&lt;lambda&gt; on my backend</h1>" in render_html(matrix({"<lambda>": YES}), template)
