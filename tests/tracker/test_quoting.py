"""Code, quotes and emphasis in a body are a person's."""

import re
import shutil
from pathlib import Path

import pytest

from opmatrix.tracker.merge import Merger
from tests.builders import failed
from tests.tracker.support import NO, SLOW, YES, checklists, edit, item, matrix, merge, rendered

CELLS = {"sort": NO, "bincount": failed("fallback", "fell back", kernels=["aten::other"])}
OPERATORS = "triangular_solve,cat,histc,bincount,index_fill,cdist,unique_consecutive,kthvalue"


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("bodies").iterdir()), ids=lambda path: path.stem)
def test_bodies_as_people_edit_them(cli, tmp_path, path):
    body, before = Path(shutil.copy(path, tmp_path)), path.read_text(encoding="utf-8")
    flags = [
        "--body-file",
        body,
        "--write",
        "--snapshot",
        "2.13.0",
        "--transforms",
        "jvp,fast_vmap",
        "--ops",
        OPERATORS,
    ]
    assert cli("issue", *flags).exit_code == 0
    assert "is up to date" in cli("issue", *flags).stderr
    after = body.read_text(encoding="utf-8")
    fenced = re.compile(r"(?s)\n```\n.*?\n```")
    assert fenced.findall(after) == fenced.findall(before)
    assert re.findall(r"WORD\d", after) == re.findall(r"WORD\d", before)
    [histc] = re.findall(r"- \[ \] .*`histc` .*", fenced.sub("", after))
    assert ("version=3" in after, "WORD2" in histc) == (True, False)
    assert ("<del><code>histc</code>" in rendered(histc)) == (path.stem == "strike")


@pytest.mark.parametrize(
    "quote",
    [
        lambda text: f"~~~md\n{text}\n~~~",
        lambda text: f"````\n```\n{text}\n````",
        lambda text: re.sub("(?m)^", "> ", text),
        lambda text: re.sub("(?m)^", "> ", f"```\n{text}"),
        lambda text: "Last week:\n\n" + re.sub("(?m)^", "    ", text),
        lambda text: "1. Last week:\n\n" + re.sub("(?m)^", "   ", f"```\n{text}\n```"),
    ],
)
@pytest.mark.parametrize("place", ["Intro", "### ", "<sub>1 fault", "Thanks"])
def test_a_quoted_copy_of_the_block_stays_as_it_is(quote, place):
    block = merge("", CELLS).strip()
    copy = quote(block)
    body = f"Intro\n\n{block}\n\nThanks\n".replace(f"{place}", f"\n{copy}\n\n{place}", 1)
    merged = merge(body, {**CELLS, "sort": YES})
    assert copy in merged
    assert item(merged.replace(copy, ""), "sort").startswith("- [x]")


@pytest.mark.parametrize("below", ["", "\n```\nsnippet\n```\n"])
def test_a_fence_left_open_in_the_block_is_closed(below):
    body = edit(merge("", CELLS), "sort", lambda line: line + "\n```\nlog") + below
    merged = merge(body, {**CELLS, "bincount": YES})
    assert ("\n```\nlog\n```\n" in merged, merged.endswith(below)) == (True, True)
    assert rendered(merged).count('type="checkbox"') == 2


def test_a_fence_left_open_above_the_block_does_not_end_at_a_note():
    body = "```\n" + edit(merge("", CELLS), "sort", lambda line: line + "\n```\nlog\n```")
    assert item(merge(body, {**CELLS, "sort": YES}), "sort").startswith("- [x]")


def test_a_copy_in_a_fence_that_is_never_closed():
    block = merge("", CELLS)
    assert merge(f"{block}\n```\n{block}", {**CELLS, "sort": YES}).endswith(f"\n```\n{block}")


@pytest.mark.parametrize("words", ["opmatrix:state is confusing", "- opmatrix:end?", "see <!-- opmatrix:end --> below"])
def test_talk_of_markers_is_a_note(words):
    assert words in merge(edit(merge("", CELLS), "sort", lambda line: f"{line}\n{words}"), CELLS)


@pytest.mark.parametrize(
    ("pattern", "replacement", "expected"),
    [
        (r"(`sort`.*) <", r"~~\1~~ <", "~~`sort` falls back to a loop under `vmap`~~"),
        (r"(`sort`.*)", r"~~\1~~ wontfix", "~~`sort` falls back to a loop under `vmap`~~ | wontfix"),
        (r"(`sort`.*)", r"~~\1 wontfix~~", "~~`sort` falls back to a loop under `vmap`~~ | ~~wontfix~~"),
        (r"(`sort`.*) <", r"~~\1~~ wontfix <", "~~`sort` falls back to a loop under `vmap`~~ | wontfix"),
        (r"(.*) <", r"~~\1~~ <", "~~`sort` falls back to a loop under `vmap`~~"),
        (r"(`sort`)", r"**\1**", "**`sort`** falls back to a loop under `vmap`"),
        (r"(raises.*) <", r"<s>\1</s> <", "`sort` <s>falls back to a loop under `vmap`</s>"),
        (r"(`sort`)", r"\1 ~~@old~~ @new", "`sort` falls back to a loop under `vmap` | ~~@old~~ @new"),
    ],
)
def test_emphasis_stays_on_the_one_item(pattern, replacement, expected):
    body = edit(merge("", CELLS), "sort", lambda line: re.sub(pattern, replacement, line, count=1))
    merged = merge(body, {**CELLS, "sort": SLOW})
    assert [line for line in checklists(merged).splitlines() if "`sort`" in line] == [f"- [ ] {expected}"]
    assert not Merger(matrix({**CELLS, "sort": SLOW})).merge(merged, "body").changes.lines
