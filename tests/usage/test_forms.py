"""What a trace records of each call's form."""

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import opmatrix
from opmatrix.model.forms import parse_form
from opmatrix.tracer.database import read_usage
from tests.usage.helpers import counts, query

pytestmark = pytest.mark.filterwarnings("ignore:Threads that began")


def forms(path):
    return dict(query(path, "SELECT signature, sum(count) FROM forms_view GROUP BY 1"))


def examples(path):
    return [parse_form(calls.example) for calls in read_usage([path], forms=True).forms]


def test_dtypes_ranks_layouts_and_options_tell_forms_apart_and_numbers_do_not(db):
    x, image = torch.randn(5, 3), torch.randn(2, 3, 4, 4)
    mask, last, turned, weight = x > 0, image.to(memory_format=torch.channels_last), x.T, x.clone().requires_grad_()
    with opmatrix.trace(db):
        [x[row] for row in range(5)], x[mask], x[1:, None], x[2:, None]
        image.neg(), last.neg(), turned.neg(), weight.neg()
        torch.dropout(x, 0.0, True), torch.dropout(x, 0.1, True), torch.dropout(x, 0.2, True)
        image.to("cpu", memory_format=torch.channels_last), x.sum(dim=1, keepdim=True), x.sum(keepdim=True, dim=1)
    assert forms(db) == {
        "torch.Tensor.__getitem__(float32[2d], int)": 5,
        "torch.Tensor.__getitem__(float32[2d], bool[2d])": 1,
        "torch.Tensor.__getitem__(float32[2d], (int:, None))": 2,
        "torch.Tensor.neg(float32[4d])": 1,
        "torch.Tensor.neg(float32[4d] channels_last)": 1,
        "torch.Tensor.neg(float32[2d] noncontiguous)": 1,
        "torch.Tensor.neg(float32[2d] grad)": 1,
        "torch.dropout(float32[2d], 0.0, True)": 1,
        "torch.dropout(float32[2d], float, True)": 2,
        "torch.Tensor.to(float32[4d], device, memory_format=channels_last)": 1,
        "torch.Tensor.sum(float32[2d], dim=1, keepdim=True)": 2,
    }


def test_the_example_is_the_smallest_call_that_ran_in_any_trace(db):
    table, tiny = torch.ones(50, 4), torch.ones(1, 1)
    indices = [torch.tensor(rows, dtype=torch.long) for rows in ([7, 8, 9], [30, 4], [], [5, 6, 7, 8])]
    for traced in (indices[:3], indices[3:]):
        with opmatrix.trace(db):
            for index in traced:
                table.index_select(0, index)
            with pytest.raises(IndexError):
                tiny.index_select(0, indices[1])
    (form,) = examples(db)
    assert form.describe() == "torch.Tensor.index_select(float32[50, 4], 0, int64[2])"
    assert (form.args[2].low, form.args[2].high, list(forms(db).values())) == (4, 30, [4])


def test_no_contents_are_stored(db):
    with opmatrix.trace(db):
        salary, account = torch.tensor(73519.25), torch.tensor(data=[48213977], pin_memory=False)
        salary.neg(), account.neg(), salary.new_tensor([[0.615731, 2.0]]).exp()
    stored = str(query(db, "SELECT * FROM forms"))
    assert len(examples(db)) == 6
    assert "pin_memory=False" in stored
    assert [secret for secret in ("735", "482", "615", "616") if secret in stored] == []


def test_the_example_is_taken_before_the_call_changes_it(db):
    x = torch.full((3,), 5.0)
    with opmatrix.trace(db):
        x.unsqueeze_(0).sub_(9)
    assert {(form.args[0].shape, form.args[0].low) for form in examples(db)} == {((3,), 5), ((1, 3), 5)}


def test_forms_do_not_grow_with_calls(db):
    x = torch.ones(2)
    with opmatrix.trace(db, level="api"):
        for step in range(20, 400):
            torch.stack([x] * step), x * (1 / step), x.repeat(step), torch.tensor([step] * step)
    assert len(forms(db)) == 4


def test_inner_calls_have_forms_exactly_where_they_are_counted(db):
    attention, x = torch.nn.MultiheadAttention(8, 2), torch.randn(3, 2, 8)
    with opmatrix.trace(db):
        attention(x, x, x), F.relu(x), F.layer_norm(x, (8,))
    assert dict(query(db, "SELECT func, sum(count) FROM forms_view GROUP BY 1")) == counts(db)


def test_what_is_no_plain_data_is_counted_without_a_form(db):
    x, generator = torch.ones(2), torch.Generator()
    with opmatrix.trace(db):
        x.apply_(abs), x.normal_(generator=generator), torch.as_tensor(numpy.ones(2)), x.repeat(numpy.int64(2))
    assert len(counts(db)) == 4
    assert forms(db) == {"torch.Tensor.repeat(float32[1d], int)": 1}


def test_reading_values_shows_to_no_transform_mode_or_profiler(db):
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    x = torch.tensor([[2.0, 3.0]])
    with opmatrix.trace(db, "mode", level="api"), Spy():
        x.cos()
    with opmatrix.trace(db, "profiler", level="kernels"):
        x.sin()
    with opmatrix.trace(db, "transform"):
        torch.func.vmap(torch.func.grad(lambda row: row.prod()))(x)
    assert (seen, counts(db, "aten", label="profiler")) == (["aten.cos.default"], {"aten::sin": 1})
    assert [(form.args[0].shape, form.args[0].high) for form in examples(db) if "prod" in form.api] == [((2,), 3)]


def test_forms_can_be_turned_off(db, cli, tmp_path):
    with opmatrix.trace(db, forms=False):
        torch.ones(1)
    (tmp_path / "p.py").write_text("import torch\ntorch.ones(1)\n", encoding="utf-8")
    cli("trace", "-o", db, "--no-forms", tmp_path / "p.py")
    assert (counts(db), forms(db)) == ({"torch.ones": 2}, {})
    cli("trace", "-o", db, tmp_path / "p.py")
    assert (
        "1 form\ncalls  smallest call\n    1  torch.ones(1)"
        in cli("usage", db, "--forms", "--snapshot", "2.13.0").stdout
    )
