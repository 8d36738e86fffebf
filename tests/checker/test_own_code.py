"""Code as people write it."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch import func, nn

from opmatrix import ModelError, OpmatrixError, check
from opmatrix.checker import preflight
from opmatrix.system.errors import OpmatrixWarning
from tests.cases import own_code
from tests.checker.parts import Layer, outcomes, pasted, rows


def report_on(name):
    report = check(*getattr(own_code, name)(), transforms=own_code.EXPECTED[name][0])
    (result,) = report.results.values()
    return report, result


def test_the_blocker_behind_the_first_is_the_checkpoint():
    _, result = report_on("hidden_checkpoint")
    assert [(blocker.operator, blocker.kernel, blocker.evidence) for blocker in result.blockers][1:] == [
        ("utils.checkpoint.checkpoint", None, "predicted")
    ]


def test_a_partial_fix_says_what_remains():
    def ragged(row):
        return nn.functional.dropout(row[row > 0])

    report = check(ragged, torch.ones(3, 4).tril(), transforms="vmap")
    fix = report.fixes[-1]
    assert (fix.remedies, fix.mends, fix.removes) == (("randomness_different",), (), {"vmap": 1})
    assert [blocker.operator for blocker in fix.remaining["vmap"]] == ["__getitem__"]
    assert "vmap (raises: __getitem__ at tests/checker/test_own_code.py:" in str(report)


def test_a_fix_that_changes_the_meaning_comes_last():
    report, result = report_on("reparameterised")
    assert [blocker.cause for blocker in result.blockers] == ["randomness"]
    assert [fix.changes_meaning for fix in report.fixes] == [False] * (len(report.fixes) - 1) + [True]
    assert report.fixes[-1].remedies == ("randomness_same",)
    model, _ = own_code.reparameterised()
    first, second = pasted(report.fixes[0], model, lambda vmap: vmap(model)(torch.ones(2, 4)))
    assert not torch.equal(first, second)


def test_gradients_that_are_not_finite_are_traced_to_their_line():
    (note,) = report_on("infinite_slope")[1].notes
    assert all(words in note for words in ("not finite", "sample 1", "sqrt", "own_code.py:"))


def test_a_model_that_mixes_samples():
    (note,) = report_on("mixes_the_batch")[1].notes
    assert "mixes the samples" in note
    with_dropout = nn.Sequential(nn.Dropout(), Layer(lambda x: x - x.mean(0)))
    assert any("mixes the samples" in note for note in check(with_dropout, rows(), None, "vmap")["vmap"].notes)
    assert check(nn.Sequential(nn.Dropout(), Layer()), rows(), None, "vmap")["vmap"].notes == ()


def test_a_blocker_inside_the_models_own_transform():
    def forces(x):
        return func.grad(lambda p: p.sin().sum() * p.max().item() + torch.rand(()))(x)

    blockers = check(forces, rows(), transforms="per_sample_grad", fixes=False)["per_sample_grad"].blockers
    assert [blocker.operator for blocker in blockers] == ["item", "rand"]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_tensors_that_a_finished_transform_left_behind():
    class Remembers(Layer):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    model, x = Remembers(), torch.randn(3, 4)
    func.vmap(func.grad(lambda row: model(row).sum()))(x)
    left = model.last
    assert set(outcomes(check(model, x)).values()) == {"works"}
    assert model.last is left
    assert check(*own_code.after_own_transform(), transforms="grad,export").passed()


def test_a_compiled_module_compiles_only_itself():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model = torch.compile(Layer(lambda x: x.histc(3)), backend=backend)
    result = check(model, rows(), transforms="vmap", fixes=False)["vmap"]
    assert not [node for graph in graphs for node in graph.graph.nodes if "checker" in (node.stack_trace or "")]
    assert result.blockers and len(graphs) <= 2


def test_empty_containers_among_the_arguments():
    def function(x, options, *, cache, more):
        cache.setdefault("calls", x.detach())
        return x.sin() * options.get("scale", 1)

    cache = {}
    assert set(outcomes(check(function, (*rows(), {}), {"cache": cache, "more": [{}]})).values()) == {"works"}
    assert cache == {}
    assert check(function, (*rows(), {}), {"cache": {}, "more": 1}, "vmap", in_dims={0: 0, 1: 0, "more": None}).passed()


def test_lazy_outputs():
    def lazily(x):
        return x, (row * row.sum().item() for row in [x])

    assert check(lazily, rows(), transforms="vmap")["vmap"].blockers[0].operator == "item"
    (note,) = check(lambda x: (x, lambda: x.sum().item()), rows(), transforms="vmap").notes
    assert "was not checked" in note


def test_a_loss_module_made_on_the_fly_is_no_submodule():
    report = check(Layer(lambda x: nn.MSELoss()(nn.Dropout()(x), x)), rows(), transforms="vmap", fixes=False)
    assert [node.name for node in report.tree.walk()] == ["", "linear"]
    assert report["vmap"].blockers[0].module == ""


def test_a_blocker_in_a_library_shows_both_lines(tmp_path, monkeypatch):
    library = tmp_path / "site-packages"
    library.mkdir()
    (library / "scaling.py").write_text("def scaled(x):\n    return x / x.max().item()\n")
    monkeypatch.syspath_prepend(library)
    import scaling

    def function(x):
        return scaling.scaled(x) + 1

    report = check(function, rows(), transforms="vmap")
    del sys.modules["scaling"]
    (blocker,) = report["vmap"].blockers
    assert (blocker.where, blocker.source) == ("scaling.py:2", "return x / x.max().item()")
    assert (Path(blocker.called_from).name.split(":")[0], blocker.called_from_source) == (
        "test_own_code.py",
        "return scaling.scaled(x) + 1",
    )
    assert blocker.advice and blocker.called_from_source in str(report)


@pytest.mark.parametrize("end", [sys.exit, lambda status: os._exit(status)])
def test_a_model_that_exits(end):
    with pytest.raises(ModelError, match=r"called (os\._)?exit\(0\)"):
        check(lambda x: end(0), rows())


def test_running_out_of_memory_is_no_verdict():
    def hungry(x):
        return x + torch.empty(2**50 if torch._C._are_functorch_transforms_active() else 1).sum()

    with pytest.raises(OpmatrixError, match=r"out of memory under vmap.*fewer samples"):
        check(hungry, rows(), transforms="vmap")


def test_a_check_that_will_not_fit_says_so_first(monkeypatch):
    model, x = nn.Linear(1000, 250), torch.randn(100, 1000)
    monkeypatch.setattr(preflight, "free_bytes", lambda device: 50_000_000)
    with pytest.raises(OpmatrixError, match=r"per_sample_grad will not fit: it needs at least 10\d MB, and 50 MB"):
        check(model, x, transforms="grad,per_sample_grad")
    monkeypatch.setattr(preflight, "free_bytes", lambda device: 5_000_000)
    with pytest.warns(OpmatrixWarning, match="grad may not fit"):
        check(model, x, transforms="grad")


def test_assert_prints_a_failing_report(capsys):
    assert check(Layer(), rows(), transforms="vmap")
    with pytest.raises(AssertionError):
        assert check(nn.Dropout(), rows(), transforms="vmap")
    assert capsys.readouterr().err.count("nn.functional.dropout: randomness") == 1


def test_a_notebook_gets_escaped_html():
    def fails(x):
        return x if x.sum() < 1e9 else "<b>"

    page = check(fails, rows(), transforms="vmap")._repr_html_()
    assert ("<table>" in page, "&lt;b&gt;" in page, "<b>" in page) == (True, True, False)
