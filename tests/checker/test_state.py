"""The user's model and process are as they were, whatever happened."""

import contextlib
import random
import threading
from collections import deque
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

from opmatrix import check
from opmatrix.model.checks import ModelError
from tests.checker.parts import OldStyleSquare, rows


class Meddler(nn.Module):
    def __init__(self, error=None):
        super().__init__()
        self.norm, self.linear, self.drop = nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Dropout()
        self.register_buffer("replaced", torch.zeros(4))
        self.plain, self.calls, self.history, self.error = torch.zeros(4), 0, [], error

    def forward(self, x):
        x += random.random() + numpy.random.rand()
        self.calls += 1
        self.history.append(x)
        self.last = y = self.drop(self.norm(self.linear(x)))
        self.replaced = self.replaced + 1
        self.plain += 1
        self.linear.bias.data.add_(1)
        self.linear.weight.grad.zero_()
        self.drop.eval()
        torch.backends.mkldnn.enabled = False
        if self.error:
            raise self.error
        return y


def snapshot(model, x):
    tensors = [x, model.plain, model.linear.weight.grad, *model.parameters(), *model.buffers()]
    return (
        [(id(each), each.tolist(), each.requires_grad, each.grad is None) for each in tensors],
        [(layer.training, sorted(vars(layer)), len(layer._forward_hooks)) for layer in model.modules()],
        (model.calls, len(model.history), model.norm.track_running_stats),
        (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()),
        (torch.backends.mkldnn.enabled, torch.backends.mha.get_fastpath_enabled(), torch.is_grad_enabled()),
        vars(OldStyleSquare)["forward"],
    )


@pytest.mark.parametrize(
    ("error", "seen"), [(None, None), (ValueError(), ModelError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_nothing_changes(error, seen):
    model, (x,) = Meddler(error), rows()
    model.linear.weight.grad = torch.ones(4, 4)
    before = snapshot(model, x)
    with pytest.raises(seen) if seen else contextlib.nullcontext():
        check(model, (x,), transforms="grad,vmap,jvp,export")
    assert snapshot(model, x) == before


class WithoutLength(tuple):
    def __len__(self):
        raise NotImplementedError


class Bookkeeper(nn.Module):
    """It has Python state of many kinds, each of which changes its output."""

    MISSING = object()

    def __init__(self):
        super().__init__()
        self.linear, self.lock, self.option = nn.Linear(4, 4), threading.Lock(), self.MISSING
        self.noise, self.seen, self.recent = numpy.random.RandomState(0), set(), deque(maxlen=2)
        self.stats = SimpleNamespace(steps=0, nested={"lists": [[]]}, totals=numpy.zeros(2), layer=self.linear)
        self.mixed = {"lock": self.lock, "calls": []}
        self.raw, self.odd = bytearray(), WithoutLength([1])

    def forward(self, x):
        assert self.option is self.MISSING and self.stats.layer is self.linear
        with self.lock:
            self.seen.add(len(self.seen))
            self.recent.append(1)
            self.stats.steps += 1
            self.stats.nested["lists"][0].append(1)
            self.stats.totals += 1
            self.mixed["calls"].append(1)
            self.raw.append(1)
        return self.linear(x) * float(sum(self.sizes()) + self.noise.rand())

    def sizes(self):
        held = (self.seen, self.recent, self.stats.nested["lists"][0], self.mixed["calls"], self.raw)
        return [*map(len, held), self.stats.steps, self.stats.totals.sum()]


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: model.forward, lambda model: lambda x: model(x)])
def test_python_state_of_any_kind_is_copied(wrap):
    model = Bookkeeper()
    fields = dict(vars(model))
    report = check(wrap(model), rows(), transforms="grad,jvp")
    assert all("finite differences" in result.compared_with for result in report.results.values())  # each run is alike
    assert (model.sizes(), model.noise.rand()) == ([0] * 7, numpy.random.RandomState(0).rand())
    assert all(vars(model)[name] is value for name, value in fields.items())


def test_a_callable_object_is_copied_too():
    class Counter:
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return x * self.calls

    counter = Counter()
    assert (check(counter, rows(), transforms="vmap")["vmap"].compared_with, vars(counter)) == (("a loop",), {})


def test_a_graph_that_the_user_holds_still_works():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(3, 4, requires_grad=True)
    loss = model(x).square().sum()
    check(model, (x,), transforms="grad,vmap")
    assert x.grad is None
    loss.backward()
    assert x.grad.shape == (3, 4)


class Hidden:
    """Class attributes are out of reach of the search through closures."""

    total = torch.zeros(4)
    norm = nn.BatchNorm1d(4)


def test_state_that_only_a_run_can_find():
    def function(x):
        Hidden.total += 1
        return Hidden.norm(x)

    report = check(function, rows(), transforms="grad", fixes=False)
    assert [line.module for line in report["grad"].blockers[0].lines] == [None, "BatchNorm1d"]
    assert not Hidden.total.any() and not Hidden.norm.running_mean.any()


def test_containers_among_the_inputs_stay():
    options = {"cache": []}
    check(lambda x, options: options["cache"].append(1) or x * len(options["cache"]), (*rows(), options), None, "grad")
    assert options == {"cache": []}


def test_a_lazy_module_stays_lazy():
    model = nn.LazyLinear(2)
    assert check(model, rows(), transforms="grad")["grad"].outcome == "works"
    assert model.has_uninitialized_params()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(context):
    model = nn.Linear(4, 2)
    with context():
        assert check(model, rows(), transforms="grad")["grad"].compared_with
        assert not torch.is_grad_enabled()
