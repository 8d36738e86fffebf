import json

import pytest

from opmatrix import Operator, OperatorSet, Support, explain
from opmatrix.model.matrix import PatternTally
from opmatrix.model.patterns import code_patterns, find_pattern
from opmatrix.model.snapshot import load_snapshot, merge_snapshots
from tests.builders import failed, passed, snapshot, write_snapshot

PLAIN = {
    "if tensor": {"vmap": failed(), "fast_vmap": failed(), "jvp": passed()},
    ".item()": {"vmap": failed(), "fast_vmap": failed(), "jvp": passed()},
    "custom_op": {"vmap": passed(), "fast_vmap": failed("fallback"), "jvp": failed("wrong_result")},
    "torch.distributions": {"vmap": passed(), "fast_vmap": passed(), "jvp": passed()},
}
POLYFILLED = {
    "if tensor": {"vmap": passed(rules=("read_and_split",))},
    ".item()": {"vmap": passed(rules=("last_resort",))},
}


@pytest.fixture
def path(tmp_path):
    cells, usage = {"cat": {}, "item": {}}, {"cat": 2, "item": 1}
    return write_snapshot(tmp_path / "s.json", cells, usage=usage, patterns=PLAIN, polyfilled=POLYFILLED)


def test_each_pattern_shows_a_line_that_is_run_and_is_found_by_all_its_words():
    for pattern in code_patterns().values():
        assert pattern.example in pattern.source
        assert {find_pattern(text) for text in (pattern.name, pattern.example, *pattern.words)} == {pattern}


def test_no_pattern_has_the_name_of_an_operator():
    assert OperatorSet.all(snapshot="2.13.0").lookup.rows.isdisjoint(code_patterns())


@pytest.mark.parametrize(
    ("text", "name"),
    [("`If  Tensor:`", "if tensor"), ("branch", "if tensor"), (".item()", ".item()"), ("item", "item")],
)
def test_the_api_and_explain_find_them(path, text, name):
    assert Operator(text, snapshot=path).name == name
    assert json.loads(explain(text, snapshot=path).to_json())["operator"]["name"] == name


def test_they_are_in_no_count_of_operators(path):
    matrix = OperatorSet.top(9, snapshot=path).matrix("vmap, fast_vmap, jvp")
    assert [row.name for row in matrix.patterns] == ["if tensor", ".item()", "torch.distributions", "custom_op"]
    assert [(tally.yes, tally.no) for tally in matrix.summary().values()] == [(2, 0)] * 3
    assert matrix.pattern_tally() == PatternTally(total=4, work=1, with_polyfill=3, in_a_loop=1)


def test_a_loop_is_told_from_a_batch(path):
    verdicts = [Operator(name, snapshot=path, polyfill=True).verdict("vmap") for name in ("if tensor", ".item()")]
    assert [(verdict.support, verdict.in_a_loop) for verdict in verdicts] == [(Support.YES, False), (Support.YES, True)]
    assert "in a loop" in explain(".item()", "vmap", snapshot=path)
    assert "in a loop" not in explain("if tensor", "vmap", snapshot=path)


def test_named_operators_and_declarations_come_without_them(path):
    assert OperatorSet.from_names("cat", snapshot=path).matrix().patterns == ()
    assert OperatorSet.top(9, snapshot=path, evidence="declared").matrix().pattern_tally() is None


def test_an_old_snapshot_claims_nothing_about_them(tmp_path):
    path = write_snapshot(tmp_path / "old.json", {"cat": {}})
    assert OperatorSet.all(snapshot=path).matrix().pattern_tally() is None
    verdict = Operator("if tensor", snapshot=path).verdict("vmap")
    assert (verdict.support, verdict.detail) == (Support.UNKNOWN, "The snapshot holds no measurement of it.")


def test_shards_bring_their_patterns_together(path):
    parts = [(name, snapshot({"cat": {}}, patterns={name: cells})) for name, cells in PLAIN.items()]
    assert merge_snapshots(parts).patterns == PLAIN
    assert load_snapshot(str(path)).patterns.keys() == PLAIN.keys()
