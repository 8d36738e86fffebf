"""Whatever people do to a body between runs, their words survive, and a second run changes nothing."""

import re

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from opmatrix.system.errors import OpmatrixError
from opmatrix.tracker.merge import Merger
from tests.tracker.support import BY_DESIGN, NO, SLOW, UNKNOWN, WRONG, YES, matrix, with_issues

NAMES = ["cat", "sort", "__add__", "nn.functional.gelu", "add_"]
TRANSFORMS = ["vmap", "fast_vmap", "jvp", "vmap(jacfwd)"]
EDGE = with_issues(("wrong_result", "zero", "one root"), ("raises", "sparse", ""))
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80, phases=[Phase.generate])

# `{}` becomes a word that occurs once.
PHRASES = [
    "@{}",
    "o/r#5 {}",
    "`{}`",
    "`sort` {}",
    "{} \N{EM DASH} raises:",
    "{}\xe9\U0001f600",
    "{} <!-- x -->",
    "{}  |\t*",
]
LINES = [
    *("{}", "  - [ ] {}", "\t- [x] {}", "\n  {}", "\n{}\n", "### {}", "> {}", "- [ ] {}", "{}\u2028\x0cmore"),
    *("- [ ] `sort` {}", "- [x] `cat` {}\n  - sub", "  ```\n  - [ ] `cat` {}\n\n  ```", "```\n- [ ] `add_` {}\n```"),
    *("<details>\n\n{}\n\n</details>", "| {} |\n| --- |", "```\n{}"),
    *("> - [ ] `sort` {}", "~~~\n{}\n~~~", "\n    {}\n", "opmatrix:state {}", "- [ ] ~~`cat` {}~~"),
]
numbers = st.integers(0, 10_000)
edits = st.tuples(st.sampled_from(["append", "insert", "line", "tick", "move", "copy", "crlf"]), numbers, numbers)


@st.composite
def matrices(draw):
    transforms = draw(st.lists(st.sampled_from(TRANSFORMS), min_size=1, unique=True))
    cells = st.tuples(*[st.sampled_from([NO, YES, SLOW, UNKNOWN, WRONG, BY_DESIGN, EDGE])] * len(transforms))
    return matrix(draw(st.dictionaries(st.sampled_from(NAMES), cells, min_size=1)), transforms)


def apply(body, edit, word):
    """Return the edited body, and the text that was written. The block's own markers are left alone."""
    kind, where, choice = edit
    if kind == "crlf":
        return re.sub(r"\r?\n", "\r\n", body).rstrip(), ""
    lines = body.split("\n")
    if kind == "line":
        text = LINES[choice % len(LINES)].format(word)
        lines.insert(where % (len(lines) + 1), text)
        return "\n".join(lines), word
    wanted = r"^(?!.*opmatrix:)" if kind in ("append", "insert") else r"^- \[.\].*<!--issues:"
    candidates = [index for index, line in enumerate(lines) if re.match(wanted, line)]
    if not candidates:
        return body, ""
    index = candidates[where % len(candidates)]
    line, text = lines[index].removesuffix("\r"), ""
    if kind == "tick":
        lines[index] = "- [x]" + line[5:]
    elif kind in ("move", "copy"):
        moved = lines.pop(index) if kind == "move" else line
        lines.insert(candidates[choice % len(candidates)], moved)
    else:
        text = PHRASES[choice % len(PHRASES)].format(word)
        gaps = [gap.start() for gap in re.finditer(" ", line.partition("<!--")[0]) if gap.start() > 4]
        at = gaps[choice % len(gaps)] if gaps and kind == "insert" else len(line)
        lines[index] = f"{line[:at]} {text}{line[at:]}"
    return "\n".join(lines), text and word


def outside(body):
    return body[: body.index("<!-- opmatrix:begin")], body.partition("opmatrix:end name=default -->")[2]


@seeded
@given(matrices(), st.lists(st.tuples(st.lists(edits, max_size=6), matrices()), min_size=1, max_size=3), st.booleans())
def test_nothing_is_lost_and_a_second_run_changes_nothing(first, rounds, tight):
    body = Merger(first).merge("Introduction\n", "body").body + "\nThanks\n"
    written = []
    for round_number, (changes, current) in enumerate(rounds):
        for number, change in enumerate(changes):
            body, word = apply(body, change, f"w{round_number}x{number}w")
            written += filter(None, [word])
        limit = len(body.encode()) + 3000 if tight else 0
        merger = Merger(current, limit=limit)
        try:
            merged = merger.merge(body, "body").body
        except OpmatrixError as error:
            # A stray fence can turn the block's markers into code. That is refused, so nothing is lost.
            assert "```" in outside(body)[0], error
            return
        assert all(merged.count(word) == body.count(word) > 0 for word in written)
        assert outside(merged) == outside(body)
        assert not limit or len(merged.replace("\r\n", "\n")) <= limit
        for again in (merged, re.sub(r"\r?\n", "\r\n", merged).rstrip()):
            result = merger.merge(again, "body")
            assert result.body == again
            assert not result.changes.lines
        body = merged


@seeded
@given(st.text(), st.text(), st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1).map(str.strip))
def test_any_text_survives_around_the_block_and_on_an_item(before, after, note):
    first, second = (Merger(matrix({"sort": found})) for found in (NO, YES))
    body = first.merge(before, "body").body
    assert body.startswith(before)
    body = re.sub(r"(- \[ \] `sort`.*?-->)", lambda match: f"{match[1]} {note}", body) + after
    merged = second.merge(body, "body").body
    assert outside(merged) == outside(body)
    assert re.search(rf"- \[x\] `sort`.*?--> ?{re.escape(note)}[\r\n]", merged)
    assert second.merge(merged, "body").body == merged
