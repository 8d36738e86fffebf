import re
import warnings

import pytest
import torch

from opmatrix.catalog.own_samples import Make, layers, model_calls, tensors
from opmatrix.engine.naming import torch_attribute
from opmatrix.model.forms import shipped_forms
from opmatrix.operators import OperatorSet

MAKE = Make("cpu", torch.float32, requires_grad=False)


@pytest.mark.torch_release("2.13.0", "2.16.0")
def test_every_own_sample_is_a_valid_call():
    tables = (tensors.SAMPLES, layers.SAMPLES, model_calls.FUNCTIONS)
    calls = [
        (path, function if callable(function := torch_attribute(path)) else function.__get__, call.args, call.kwargs)
        for table in tables
        for path, make in table.items()
        for call in make(MAKE)
    ]
    calls += [
        (row, torch_attribute(row)(*made.args, **made.kwargs), called.args, called.kwargs)
        for row, make in model_calls.MODULES.items()
        for made, called in make(MAKE)
    ]
    invalid = {}
    for row, function, args, kwargs in calls:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                function(*args, **kwargs)
        except Exception as error:
            invalid[row] = error
    assert len(calls) > 250
    assert invalid == {}


def test_a_row_for_each_table_entry(workspace):
    rows = {*model_calls.FUNCTIONS, *model_calls.MODULES, "rand", "randperm", "tensor", "numpy", "grid_sampler"}
    assert [row for row in rows if not workspace.names.opinfos(row)] == []


def test_own_samples_leave_declared_evidence_alone(workspace):
    rows = ["rand", "dropout", "native_channel_shuffle", "nn.functional.native_channel_shuffle"]
    matrix = OperatorSet.from_settings(workspace.settings).with_rows(rows).matrix(["vmap", "jvp"])
    assert {cell.unexempted.cause for row in matrix.rows for cell in row.cells.values()} == {"no_opinfo"}
    assert workspace.names.resolve("torch.native_channel_shuffle") == "native_channel_shuffle"
    assert workspace.names.resolve("Tensor.__new__") is None


@pytest.mark.torch_release("2.13.0")
def test_no_row_that_people_select_lacks_samples(workspace):
    models = {form.row for form in shipped_forms()}
    rows = {*OperatorSet.from_settings(workspace.settings).names, *workspace.ranking.top("160"), *models}
    lacking = {row for row in rows if not workspace.names.opinfos(row) and (row, "vmap") not in workspace.exempt_cells}
    assert [row for row in lacking if not re.search("indices|values", row)] == []  # those read sparse tensors
