import os
import sys
from pathlib import Path

import pytest

from opmatrix.system.terminal import Terminal

HEADER, ROWS = ["name", "count", "why"], [["cat", 1200, "one two three four five six seven"], ["a\nb", 3, ""]]


@pytest.mark.parametrize(
    ("attached", "variables", "expected"),
    [
        (False, {}, (120, False)),
        (True, {}, (77, True)),
        (True, {"NO_COLOR": "1", "FORCE_COLOR": "1"}, (77, False)),
        (True, {"NO_COLOR": ""}, (77, True)),
        (True, {"TERM": "dumb"}, (77, False)),
        (False, {"FORCE_COLOR": "1", "COLUMNS": "50"}, (50, True)),
        (False, {"COLUMNS": "3"}, (20, False)),
        (False, {"COLUMNS": "wide"}, (120, False)),
    ],
)
def test_width_and_colour(monkeypatch, attached, variables, expected):
    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "isatty", lambda: attached)
        patch.setattr(os, "get_terminal_size", lambda: os.terminal_size((77, 24)))
        for name, value in {"TERM": "xterm", **variables}.items():
            patch.setenv(name, value)
        assert Terminal.of_stdout() == Terminal.for_output(Path("-")) == Terminal(*expected)
        assert Terminal.for_output(Path("file")) == Terminal(120, False)


def test_wrap_hangs_under_the_first_word_and_keeps_long_words_whole():
    assert (
        Terminal(20).wrap("aaa bbb ccc ddd " + "x" * 30, 2, "key ") == "  key aaa bbb ccc\n      ddd\n      " + "x" * 30
    )


def test_wrap_moves_a_word_left_to_make_it_fit():
    assert Terminal(20).wrap("a " + "x" * 17, label="label ") == "label a\n   " + "x" * 17


def test_table_wraps_its_last_column():
    assert Terminal(40).table(HEADER, ROWS, "lr").splitlines() == [
        "name  count  why",
        "cat    1200  one two three four five six",
        "             seven",
        "a b       3",
    ]


def test_table_becomes_paragraphs_where_it_cannot_fit():
    assert Terminal(26).table(HEADER, ROWS).splitlines() == [
        "cat",
        "  count 1200, why one two",
        "  three four five six",
        "  seven",
        "a b",
        "  count 3",
    ]


def test_colour_does_not_move_columns():
    assert Terminal(80, True).table(HEADER, ROWS).replace("\x1b[1m", "").replace("\x1b[0m", "") == Terminal(80).table(
        HEADER, ROWS
    )
