import pytest

from opmatrix import OperatorSet
from opmatrix.model.ranking import Ranking, default_ranking, github_ranking
from opmatrix.system.errors import OpmatrixError
from tests.builders import catalog

# Every functional operator is used less than any other, so only the tiers can bring one into a top N.
USAGE = (
    {"load": 9999, "t": 5000}
    | {f"op{n}": 1000 - n for n in range(150)}
    | {f"nn.functional.f{n}": 100 - n for n in range(70)}
)
GITHUB = github_ranking(catalog([], USAGE), {"load"})


@pytest.mark.parametrize(("size", "split"), [(60, "35+25"), (125, "100+25"), ("160", " 107 + 53 ")])
def test_tiers(size, split):
    assert set(GITHUB.top(size)) == set(GITHUB.top(split))
    assert sum(row.startswith("nn.") for row in GITHUB.top(size)) == int(split.split("+")[1])


def test_every_size_works_and_holds_the_smaller():
    tops = [GITHUB.top(size) for size in range(1, 222)]
    assert all(len(set(top)) == size and top[:-1] == tops[-1][: size - 1] for size, top in enumerate(tops, 1))
    assert GITHUB.top(10**6) == tops[-1]
    assert "load" not in tops[-1]


def test_t_is_selected_but_weighs_nothing():
    assert GITHUB.top(1) == ["t"]
    assert (GITHUB.count("t"), GITHUB.weight("t"), GITHUB.share(["t"])) == (5000, 0, 0)
    assert GITHUB.share(GITHUB.counts) == 1
    assert GITHUB.most_used_first(["unranked", "t", "op1", "op0"]) == ["op0", "op1", "t", "unranked"]


def test_the_default_is_the_mean_of_two_shares_less_the_miscounts():
    github = github_ranking(catalog([], {"t": 900, "mode": 800, "cat": 30, "max": 10, "load": 5}), {"load"})
    models = Ranking.by_count("models", {"view": 5, "cat": 4, "t": 1, "load": 7})
    default = default_ranking(github, models, {"load"})
    assert default.top(9) == ["cat", "view", "max", "t"]
    assert [default.share([row]) for row in default.counts] == pytest.approx([0.575, 0.25, 0.125, 0.05])


def test_the_default_needs_only_one_source():
    models = Ranking.by_count("models", {"cat": 3, "abs": 1})
    assert default_ranking(github_ranking(catalog([]), ()), models, ()).counts == {"cat": 750_000, "abs": 250_000}


def test_the_top_125_is_of_today_and_github_gives_the_old_one():
    today, old = (OperatorSet.top(125, snapshot="2.13.0", usage=usage) for usage in (None, "github"))
    assert all(name in today and name not in old for name in ("sdpa", "F.gelu", "F.silu"))
    assert all(name in old and name not in today for name in ("t", "mode"))
    assert old.names == OperatorSet.top("100+25", snapshot="2.13.0", usage="github").names
    assert (old.names[2], old.matrix("vmap").by_call) == ("mode", False)


def test_a_split_may_leave_one_side_empty():
    assert GITHUB.top("0+2") == ["nn.functional.f0", "nn.functional.f1"]


def test_ties_go_by_name():
    assert Ranking.by_count("mine", {"b": 1, "c": 2.5, "a": 1}).top(3) == ["c", "a", "b"]


def test_an_empty_ranking_has_no_shares():
    assert Ranking.by_count("mine", {}).share(["cat"]) == 0


@pytest.mark.parametrize(
    "size", [0, -3, "0+0", "ten", "1.5", "1+2+3", "", "9" * 5000, True], ids=lambda size: str(size)[:9]
)
def test_bad_sizes(size):
    with pytest.raises(OpmatrixError, match="positive number"):
        GITHUB.top(size)
