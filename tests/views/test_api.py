import doctest
import json
import sys
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from opmatrix import Operator, OperatorSet, OpmatrixError, Support, Verdict, explain
from opmatrix.project.settings import SELECTORS, Options, Settings
from opmatrix.views.explanation import Explained
from tests.builders import failed, issue, passed, write_snapshot

TEST_FILE = """\
from common_utils import skipOps, xfail
from torch.testing._internal.common_device_type import ops
from torch.testing._internal.common_methods_invocations import op_db

class TestOperators(TestCase):
    @ops(op_db)
    @skipOps([%s])
    def test_jvp(self, device, dtype, op):
        pass
"""


@pytest.fixture
def named(small):
    return lambda *names: OperatorSet.from_names(names, snapshot=small, usage="github")


@pytest.fixture
def matrices(monkeypatch):
    """The sizes of the matrices that get built. Each may start a probe."""
    sizes, decide = [], OperatorSet._decide

    def counting(self, transforms, **options):
        sizes.append((len(self), len(transforms)))
        return decide(self, transforms, **options)

    monkeypatch.setattr(OperatorSet, "_decide", counting)
    return sizes


def test_no_set_up_is_needed():
    assert Operator("cat").supports("vmap") is Support.YES


@pytest.mark.parametrize("public", [Operator, OperatorSet, explain, Explained, Verdict])
def test_the_examples_in_the_docstrings_hold(public):
    names = {"Operator": Operator, "OperatorSet": OperatorSet, "Support": Support, "explain": explain}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for example in doctest.DocTestFinder().find(public, module=sys.modules[public.__module__], globs=names):
        runner.run(example)
    assert (runner.failures, runner.tries > 0) == (0, True)


def test_every_option_is_a_typed_keyword():
    assert Options.__annotations__.keys() == set(Settings.__struct_fields__) - {*SELECTORS, "transforms"}


def test_operator(small):
    operator = Operator("torch.cdist", snapshot=Path(small), usage="github")
    assert (operator.name, operator.usage, repr(operator)) == ("cdist", 80, "Operator('cdist')")
    assert [each.supports_forward_ad for each in operator.opinfos] == [False]
    assert operator.supports("vmap")
    assert operator.supports("jvp") is Support.NO
    assert operator.verdict("JVP").kernels == ("aten::_cdist_forward",)
    assert operator.supports("jvpjvp") is Support.UNKNOWN


def test_only_yes_is_true(small):
    assert not Operator("cdist", snapshot=small, usage="github").supports("jvp")
    assert not Operator("smm", snapshot=small, usage="github").supports("jvp")


def test_options_are_keywords(small):
    assert Operator("nonzero", snapshot=small, usage="github").verdict("vmap").by_design
    assert not Operator("nonzero", snapshot=small, usage="github", no_exemptions=True).verdict("vmap").by_design
    assert (
        Operator("cat", snapshot=small, usage="github", evidence="declared", device="cuda").verdict("jvp").cause
        == "xfail"
    )


def test_an_edited_file_is_read_again(small):
    for word in ("no", "unknown"):
        entry = f'[[exempt]]\noperators = ["cat"]\ntransforms = ["jvp"]\nreason = "r"\nsupport = "{word}"\n'
        Path("own.toml").write_text(entry, encoding="utf-8")
        assert Operator("cat", snapshot=small, usage="github", exemptions="own.toml").supports("jvp") == word


def test_an_edited_checkout_is_read_again(small):
    (folder := Path("pytorch/test/functorch")).mkdir(parents=True)
    for entries, support in (("", "yes"), ("xfail('cat')", "no")):
        (folder / "test_ops.py").write_text(TEST_FILE % entries, encoding="utf-8")
        assert Operator("cat", snapshot=small, usage="github", pytorch_root="pytorch").supports("jvp") == support


def test_both_sets_of_names_work(small):
    cdist = Operator("cdist", snapshot=small, usage="github")
    assert [cdist.supports(name) for name in ("grad", "vmap(grad)", "jvp", "vmap(hessian)")] == [
        "yes",
        "yes",
        "no",
        "unknown",
    ]
    assert list(OperatorSet([cdist]).summary("grad, jacfwd( jacfwd )")) == ["grad", "jacfwd(jacfwd)"]


@pytest.mark.parametrize("output_format", ["markdown", "html", "csv", "json"])
def test_a_report_is_the_commands(small, view, output_format):
    report = OperatorSet.top(5, snapshot=small, usage="github").report(output_format, ["vmap", "jvp"])
    assert report == view("report", "--top", "5", "--transforms", "vmap,jvp", "--format", output_format)


def test_explanations_and_scripts_are_the_commands(small, view, releases):
    operator = Operator("index_fill", snapshot=small, usage="github")
    assert (
        operator.explain()
        == explain("torch.index_fill", snapshot=small, usage="github")
        == view("explain", "index_fill")
    )
    assert operator.explain("vmap").to_json() == view("explain", "index_fill", "--transforms=vmap", "--format=json")
    assert operator.repro() == view("explain", "index_fill", "--repro")
    assert operator.explain().bug_report() == view("explain", "index_fill", "--repro", "--format", "markdown")
    assert "print('wrong')" in operator.repro("vmap")


def test_a_caught_error_is_explained(small, releases):
    error = NotImplementedError("Trying to use forward AD with _cdist_forward that does not support it")
    explained = explain(error, snapshot=small, usage="github")
    document = json.loads(explained.to_json())
    assert document["operator"]["name"] == "cdist"
    assert explained.advice == document["advice"] != []


def test_issues_come_from_every_measured_column(tmp_path):
    cells = {"jvp": passed(edges=True, issues=(issue("raises"),)), "jvpjvp": failed("wrong_result"), "vmap": failed()}
    found = Operator("cat", snapshot=write_snapshot(tmp_path / "s.json", {"cat": cells})).issues
    assert {column: [(one.cause, one.trigger) for one in issues] for column, issues in found.items()} == {
        "jvp": [("raises", "an exact zero in the input")],
        "jvpjvp": [("wrong_result", "an ordinary call")],
    }


def test_operators_share_their_work(small, matrices):
    for transform in ("vmap", "jvp", "vmap"):
        Operator("cat", snapshot=small, usage="github").supports(transform)
    assert [operator.supports("vjp") for operator in OperatorSet.top(3, snapshot=small, usage="github")] == [
        Support.YES
    ] * 3
    assert matrices == [(1, 9), (3, 1)]


def test_selections(small, named):
    assert OperatorSet.top(3, snapshot=small, usage="github").names == ["cat", "nn.functional.gelu", "nonzero"]
    assert OperatorSet.top("1+1", snapshot=small, usage="github").usage_share == 0.7
    assert named("c*", "F.gelu", "torch.cat").names == ["cat", "nn.functional.gelu", "cdist"]
    assert OperatorSet.from_names("cat, add_", snapshot=small, usage="github").names == ["cat", "add_"]
    assert "add" in OperatorSet.all(snapshot=small, usage="github")
    assert "add_" not in OperatorSet.all(snapshot=small, usage="github")


def test_query_and_filter(small, named):
    top = OperatorSet.top(7, snapshot=small, usage="github")
    groups = top.query("fast_vmap")
    assert {support: len(group) for support, group in groups.items()} == {"yes": 4, "no": 2, "unknown": 1}
    assert top.query("jvp", Support.NO) == {Support.NO: named("cdist")}
    assert list(top.query("jvp", ["no", "Unknown"])) == [Support.NO, Support.UNKNOWN]
    assert top.filter(lambda operator: not operator.has_opinfo) == named("smm")


def test_summary_agrees_with_the_command(small, view):
    summary = OperatorSet.top(7, snapshot=small, usage="github").summary(["vmap", "jvp"])
    printed = json.loads(view("summary", "--top", "7", "--format", "json"))["summary"]["vmap"]
    assert (summary["vmap"].yes, summary["vmap"].usage.no) == (printed["yes"], printed["usage"]["no"])
    assert_expected_inline(
        str(summary),
        """\
Transform  Yes  No  (by design)  Unknown          Yes by usage
vmap         4   2            1        1  82.0% (2.0% unknown)
jvp          5   1            0        1  90.0% (2.0% unknown)""",
    )


def test_set_operations(small, named):
    left, right = named("cat", "cdist"), named("cdist", "histc")
    assert (left | right).names == ["cat", "cdist", "histc"]
    assert (left & right, left - right, left ^ right) == (named("cdist"), named("cat"), named("cat", "histc"))
    assert named("cat") < left <= left
    assert left >= named("cat")
    assert not left <= right
    assert OperatorSet(list(left)) == OperatorSet() | left == left
    assert len({left, named("cdist", "cat")}) == 1
    assert Operator("torch.cat", snapshot=small, usage="github") in left
    assert ("torch.cat" in left, "nonsense" in left, 3 in left) == (True, False, False)
    assert (left - left).summary()["vmap"].yes == 0
    with pytest.raises(TypeError):
        left | {"cat"}


def test_different_options_do_not_mix(small, named):
    other = OperatorSet.from_names("cat", snapshot=small, usage="github", no_exemptions=True)
    assert other != named("cat")
    assert set(other).isdisjoint(named("cat"))
    with pytest.raises(OpmatrixError, match="different options"):
        other | named("cat")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda small: Operator("cdsit", snapshot=small, usage="github"), OpmatrixError, "Did you mean cdist"),
        (
            lambda small: Operator("cat", snapshot=small, usage="github").supports("vmpa"),
            OpmatrixError,
            "Did you mean vmap",
        ),
        (lambda small: Operator("cat", snapshots=small), TypeError, "Did you mean snapshot"),
        (lambda small: Operator("cat", snapshot=small, usage="github", evidence="all"), OpmatrixError, "evidence"),
        (lambda small: Operator("cat", snapshot=small, usage="github", exemptions=3), OpmatrixError, "exemptions"),
        (lambda small: Operator("cat", snapshot=small, usage="github", weight="heavy"), OpmatrixError, "calls"),
        (lambda small: Operator("cat", snapshot=small, usage="github", jobs=0), OpmatrixError, "above 0"),
        (lambda small: Operator(len, snapshot=small, usage="github"), TypeError, "is a string"),
        (lambda small: OperatorSet(["cat"]), TypeError, "from_names"),
        (
            lambda small: OperatorSet.top(1, snapshot=small, usage="github").report("pdf"),
            OpmatrixError,
            "Choose from markdown",
        ),
        (
            lambda small: Operator("cat", snapshot=small, usage="github", evidence="declared").repro(),
            OpmatrixError,
            "measurements",
        ),
        (lambda small: OperatorSet.top(0, snapshot=small, usage="github"), OpmatrixError, "positive"),
        (
            lambda small: OperatorSet.top(1, snapshot=small, usage="github").query("jvp", "maybe"),
            OpmatrixError,
            "not a support",
        ),
    ],
)
def test_bad_arguments(small, call, error, message):
    with pytest.raises(error, match=message):
        call(small)
