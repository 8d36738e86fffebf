"""From a traced call to small, valid arguments of the same form."""

import json

import pytest
import torch
import torch.nn.functional as F

import opmatrix
from opmatrix.model.forms import parse_form, shipped_forms
from opmatrix.probe.forms import form_subject
from opmatrix.tracer.database import read_usage

pytestmark = pytest.mark.filterwarnings("ignore:Threads that began")


def replayed(key, requires_grad=False):
    subject = form_subject(key, "cpu")
    return [draw.build() for draw in subject.draw(requires_grad)] if subject else []


def signatures(path, run):
    with opmatrix.trace(path, level="api"):
        run()
    return {calls.signature: calls.example for calls in read_usage([path], forms=True).forms}


def floats(*shape):
    return torch.empty(shape).uniform_(-3, 3)


CALLS = {
    "linear": lambda: (F.linear, floats(8, 128, 768), floats(3072, 768), floats(3072)),
    "heads": lambda: (torch.Tensor.view, floats(8, 197, 768), 8, 197, 12, 64),
    "embedding": lambda: (F.embedding, torch.randint(30522, (8, 128)), floats(30522, 32), 0),
    "ignored targets": lambda: (F.cross_entropy, floats(4, 50257), torch.tensor([50256, -100, 3, 17])),
    "offsets": lambda: (F.embedding_bag, torch.randint(9, (30,)), floats(9, 4), torch.tensor([0, 4, 11, 25])),
    "grouped": lambda: (F.conv2d, floats(1, 64, 56, 56), floats(64, 2, 3, 3), None, 1, 1, 1, 32),
    "channels last": lambda: (F.group_norm, floats(2, 64, 32, 32).to(memory_format=torch.channels_last), 32),
    "gates": lambda: (torch.lstm_cell, floats(4, 300), [floats(4, 256)] * 2, floats(1024, 300), floats(1024, 256)),
    "probabilities": lambda: (F.binary_cross_entropy, torch.rand(999), torch.rand(999)),
    "positive definite": lambda: (torch.linalg.cholesky, torch.eye(300)),
    "masked write": lambda: (torch.Tensor.__setitem__, floats(20), torch.arange(20) < 3, floats(3)),
    "slice with gaps": lambda: (torch.Tensor.exp, floats(6, 8)[:, :4]),
    "sparse": lambda: (torch.mm, torch.eye(3).to_sparse(), floats(3, 2)),
    "factory": lambda: (torch.zeros, 2048, 2048),
    "getter": lambda: (torch.Tensor.mT.__get__, floats(2, 3)),
    "ATen": lambda: (torch.ops.aten.add.Tensor, floats(2), floats(2)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_is_small_runs_and_has_the_same_form(tmp_path, name):
    function, *args = CALLS[name]()
    traced = signatures(tmp_path / "traced.db", lambda: function(*args))
    signature = max(traced, key=lambda signature: function.__name__.strip("_") in signature)
    (call,) = replayed(traced[signature])
    again = signatures(tmp_path / "replayed.db", lambda: call.function(*call.args, **call.kwargs))
    assert parse_form(again[signature]).elements < 2000


def test_written_indices_do_not_repeat(tmp_path):
    x, index, source = torch.zeros(4), torch.tensor([3, 0, 2, 1]), floats(4)
    (key,) = signatures(tmp_path / "usage.db", lambda: x.index_copy(0, index, source)).values()
    assert all(sorted(replayed(key)[0].args[2].tolist()) == [0, 1, 2, 3] for _ in range(10))


@pytest.mark.parametrize("classes", [20, 33, 500])
def test_targets_stay_among_the_classes_where_no_kernel_checks(tmp_path, classes):
    scores, targets = floats(50, 2, classes).log_softmax(-1), torch.tensor([[1, classes - 1, 2], [3, 1, 7]])
    lengths = torch.tensor([50, 50]), torch.tensor([3, 3])
    found = signatures(tmp_path / "usage.db", lambda: torch.ctc_loss(scores, targets, *lengths))
    ((scores, targets, *_),) = (call.args for key in found.values() for call in replayed(key))
    assert 0 < targets.min() <= targets.max() < scores.size(-1)
    torch.testing.assert_close(scores.exp().sum(-1), torch.ones(scores.shape[:-1]))


def key(api, *args, **kwargs):
    return "form:" + json.dumps([api, args, kwargs])


def test_only_a_call_that_was_differentiated_is_blamed_for_autograds_refusal():
    constant, learnt = (["tensor", "float32", [4], "contiguous", grad, 1, 2] for grad in (False, True))
    assert replayed(key("torch.igamma", constant, constant))
    assert not replayed(key("torch.igamma", constant, constant), requires_grad=True)
    assert replayed(key("torch.igamma", learnt, constant), requires_grad=True)


def test_a_huge_number_does_not_drown_the_tensor():
    (call,) = replayed(key("torch.sub", ["tensor", "float32", [4]], 1e38))
    assert len(call.function(*call.args).unique()) == 4


def test_a_form_that_cannot_be_made_small_is_not_replayed():
    assert replayed(key("torch.neg", ["tensor", "float32", [4] * 6]))
    assert not replayed(key("torch.neg", ["tensor", "float32", [4] * 30]))


def test_an_edited_database_can_call_nothing_but_operators(tmp_path):
    file, x = str(tmp_path / "written"), ["tensor", "float32", [2]]
    for edited in (
        key("torch.save", x, file),
        key("torch.os.mkdir", file),
        key("torch.from_file", file, shared=True, size=1),
        key("torch.ops.aten.from_file", file, True, 1),
        key("torch.set_default_dtype", ["constant", "float64"]),
        key("torch.neg(); print", x),
        key("torch.neg", x, **{"out=print()": None}),
        key("torch.neg", ["tensor", "load", [2]]),
        key("torch.Tensor.apply_", x, ["constant", "manual_seed"]),
        "form:[",
    ):
        assert not replayed(edited), edited
    assert list(tmp_path.iterdir()) == []


@pytest.mark.torch_release("2.13.0")
def test_nearly_every_shipped_call_can_be_replayed():
    calls = [(sum(form.calls.values()), bool(replayed(form.key))) for form in shipped_forms()]
    assert sum(count for count, is_valid in calls if is_valid) > 0.99 * sum(count for count, _ in calls)
