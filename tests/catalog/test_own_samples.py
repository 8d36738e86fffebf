import warnings

import pytest
import torch

from opmatrix.catalog.own_samples import model_calls
from opmatrix.catalog.own_samples.inputs import Make
from opmatrix.catalog.own_samples.opinfos import own_opinfos
from opmatrix.engine.naming import torch_attribute
from tests.catalog.test_installed_torch import workspace  # noqa: F401

MAKE = Make("cpu", torch.float32, requires_grad=False)


@pytest.mark.torch_release("2.13.0", "2.16.0")
def test_every_own_sample_is_a_valid_call():
    calls = [
        (opinfo.name, opinfo.op, (sample.input, *sample.args), sample.kwargs)
        for opinfo in own_opinfos()
        for sample in opinfo.sample_inputs("cpu", torch.float32)
    ]
    calls += [(row, torch_attribute(row), *call) for row, make in model_calls.FUNCTIONS.items() for call in make(MAKE)]
    calls += [
        (row, torch_attribute(row)(*made.args, **made.kwargs), *called)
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


def test_a_row_for_each_table_entry(workspace):  # noqa: F811
    rows = {*model_calls.FUNCTIONS, *model_calls.MODULES, "rand", "randperm", "tensor", "numpy", "grid_sampler"}
    assert [row for row in rows if not workspace.names.opinfos(row)] == []


def test_own_samples_leave_declared_evidence_alone(workspace):  # noqa: F811
    rows = ["rand", "dropout", "native_channel_shuffle", "nn.functional.native_channel_shuffle"]
    matrix = workspace.matrix(rows, ["vmap", "jvp"])
    assert {cell.unexempted.cause for row in matrix.rows for cell in row.cells.values()} == {"no_opinfo"}
    assert workspace.names.resolve("torch.native_channel_shuffle") == "native_channel_shuffle"
    assert workspace.names.resolve("Tensor.__new__") is None
