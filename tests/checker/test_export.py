import pytest
import torch
from torch import nn

from opmatrix import check
from tests.checker.parts import Layer, rows, source


def exports(model, args=None):
    report = check(model, args or rows(), transforms="export")
    return {node.name: node.exports for node in report.tree.walk() if not node.name.endswith("linear")}


def by_sign(x):
    return x if x.sum() > 0 else -x


class Lambda(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args):
        return self.function(self, *args)


def test_a_module_that_exports():
    model = Lambda(lambda self, pair, y: pair[0] + y)
    assert exports(model, ([torch.ones(1, 3)], torch.ones(1, 3))) == {"": True}


def test_an_operator_without_a_meta_kernel():
    with torch.library._scoped_library("checked", "FRAGMENT") as library:
        library.define("no_meta(Tensor(a!) x, Tensor(b!) z) -> Tensor")
        library.impl("no_meta", lambda x, z: x.add_(5) + z.add_(5), "CPU")
        model = Lambda(
            lambda self, x: self.unsupported(y := x.nonzero()) + self.supported(y),
            unsupported=Lambda(lambda self, x: torch.ops.checked.no_meta(x, x.cos())),
            supported=Lambda(lambda self, x: x.sin()),
        )
        report = check(model, (torch.ones(4, 4),), transforms="export")
    assert {node.name: node.exports for node in report.tree.walk()} == {
        "": False,
        "unsupported": False,
        "supported": True,
    }
    (blocker,) = report["export"].blockers
    assert (blocker.module, blocker.operator) == ("unsupported", "ops.checked.no_meta")


def test_each_sibling_of_one_class_is_tried():
    model = nn.Sequential(Layer(), Layer(by_sign), Layer(), Layer(lambda x: torch.from_numpy(x.detach().numpy())))
    assert exports(model) == {"": False, "0": True, "1": False, "2": True, "3": False}


@pytest.mark.parametrize("modes", [(True, False), (False, True)])
def test_each_call_of_one_module_is_tried(modes):
    model = Lambda(
        lambda self, x: self.twice(self.twice(by_sign(x), modes[0]), modes[1]),
        twice=Lambda(lambda self, x, branch: by_sign(x) if branch else x),
    )
    assert exports(model) == {"": False, "twice": False}


class Box:
    def __init__(self, tensor):
        self.tensor = tensor


def test_children_are_not_blamed_for_what_fails_only_alone():
    def forward(self, x):
        boxed = self.boxes(Box(by_sign(x)), torch.sin)
        return self.counts(boxed.tensor, torch.tensor(2))

    model = Lambda(
        forward,
        boxes=Lambda(lambda self, box, function: Box(function(box.tensor))),
        counts=Lambda(lambda self, x, count: x * 2 if count > 1 else x),
    )
    assert exports(model) == {"": False, "boxes": True, "counts": True}


def test_a_parents_own_blocker_after_its_childs():
    def forward(self, x):
        y = self.child(x)
        return y * 2 if y.max() > 1 else y

    (blocker,) = check(Lambda(forward, child=Layer(by_sign)), rows(), transforms="export")["export"].blockers
    assert [(each.module, blocker.cause, each.evidence) for each in blocker.lines] == [
        ("child", "data_dependent", "observed"),
        ("", "data_dependent", "predicted"),
    ]
    assert [source(each) for each in blocker.lines] == [
        "return x if x.sum() > 0 else -x",
        "return y * 2 if y.max() > 1 else y",
    ]


def test_a_submodule_that_never_runs_is_not_judged():
    assert exports(Lambda(lambda self, x: by_sign(x), unused=Layer())) == {"": False, "unused": None}


def test_batch_norm_statistics_stay_and_nothing_is_printed(capsys):
    model = nn.Sequential(nn.BatchNorm1d(4), Layer(by_sign), nn.BatchNorm1d(4))
    assert exports(model) == {"": False, "0": True, "1": False, "2": True}
    assert not any(model[index].running_mean.any() or model[index].num_batches_tracked for index in (0, 2))
    assert capsys.readouterr() == ("", "")


def test_a_function_and_the_modules_that_it_uses():
    first, second = Layer(by_sign), Layer()
    assert exports(lambda x: second(first(x))) == {"": False, "first": False, "second": True}


def test_a_program_that_computes_something_else_is_wrong():
    report = check(lambda x: x + float(torch.compiler.is_exporting()), rows(), transforms="export")
    assert report["export"].outcome == "wrong"
