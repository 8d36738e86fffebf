"""Each demand of PyTorch's tests, on a made-up OpInfo that misses only that one."""

from types import SimpleNamespace

import pytest
import torch

from opmatrix.model.declared import DEMANDS, OWN_SAMPLES_PASS
from opmatrix.model.records import OP_DB
from opmatrix.model.transforms import TESTED_TRANSFORMS
from opmatrix.probe.suite import unmet_demands


def sample(first, *args, **kwargs):
    return SimpleNamespace(input=first, args=args, kwargs=kwargs, broadcasts_input=False)


def pair(*unused):
    return [sample(torch.rand(3, 2), torch.rand(3, 2))]


def demands(op, **fields):
    defaults = {"reference_inputs_func": None, "error_inputs_func": None, "inplace_variant": None}
    opinfo = SimpleNamespace(
        name="op",
        variant_test_name="v",
        op=op,
        supports_forward_ad=True,
        **{"sample_inputs_func": pair} | defaults | fields,
    )
    subjects = SimpleNamespace(device="cpu", variants=lambda row: [(OP_DB, opinfo, torch.float32)])
    return unmet_demands(subjects, "op", TESTED_TRANSFORMS)


class ConstantWeight(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x, y: x * y)
    setup_context = staticmethod(lambda ctx, inputs, output: None)


def with_format(x, y, memory_format=torch.contiguous_format):
    return x.contiguous(memory_format=memory_format) + y


def add_to_copy(x, y):
    return x + y


IMAGE = torch.rand(1, 2, 2, 2)
CASES = {
    "no_randomness": (lambda x, y: x + y + torch.rand(2), {}),
    "any_strides": (lambda x, y: x + y.sum() + x.stride(0), {}),
    "error_inputs": (
        lambda x, y: (x + y).triu(),
        {
            "error_inputs_func": True,
            "error_inputs": lambda device: [SimpleNamespace(sample_input=sample(torch.rand(2, 2), torch.rand(2, 2)))],
        },
    ),
    "reference_inputs": (
        with_format,
        {"reference_inputs_func": lambda *unused: [sample(IMAGE, IMAGE, memory_format=torch.channels_last)]},
    ),
    "batched_reference_inputs": (lambda x, y: torch.histc(x.detach()) + y.sum(), {}),
    "inplace": (torch.add, {"inplace_variant": add_to_copy}),
    "all_tangents": (ConstantWeight.apply, {}),
    "finite_samples": (torch.neg, {"sample_inputs_func": lambda *unused: [sample(torch.tensor([1, torch.inf]))]}),
}


def test_an_ordinary_operator_meets_every_demand():
    assert demands(torch.add, inplace_variant=torch.Tensor.add_) == dict.fromkeys(TESTED_TRANSFORMS, ())


@pytest.mark.parametrize("code", CASES)
def test_an_unmet_demand_is_kept_for_its_columns(code):
    op, fields = CASES[code]
    assert {column: found for column, found in demands(op, **fields).items() if found} == dict.fromkeys(
        DEMANDS[code].columns, (f"{code} v",)
    )


def test_writing_to_an_input():
    assert demands(lambda x, y: x + y.mul_(2))["vmapvjp"] == ("no_writes v",)


def failing_columns(op, *tensors):
    """The columns in which PyTorch's test fails on this one sample."""

    def samples(opinfo, device, dtype, requires_grad):
        first, *args = (
            tensor.clone().requires_grad_(requires_grad and tensor.is_floating_point()) for tensor in tensors
        )
        return [SimpleNamespace(**vars(sample(first, *args)), output_process_fn_grad=lambda output: output)]

    flags = {"supports_autograd": True, "supports_forward_ad": True}
    opinfo = SimpleNamespace(name="op", variant_test_name="", op=op, sample_inputs_func=samples, **flags)
    subjects = SimpleNamespace(device="cpu", variants=lambda row: [(OP_DB, opinfo, torch.float32)])
    found = unmet_demands(subjects, "op", TESTED_TRANSFORMS, failing=TESTED_TRANSFORMS)
    return {column for column, unmet in found.items() if OWN_SAMPLES_PASS in unmet}


def test_whether_pytorchs_test_fails_on_the_opinfos_own_samples():
    x, mask = torch.rand(3), torch.tensor([True, False, True])
    assert failing_columns(torch.mul, x, x) == set()
    assert failing_columns(lambda x: x * torch.histc(x.detach(), 3), x) == {"fast_vmap", "fast_vmapvjp", "fast_vmapjvp"}
    # The test of vmap(jvp) batches no mask, so it passes where the probe fails.
    assert failing_columns(torch.masked_select, x, mask) == {"vmap", "fast_vmap", "vmapvjp", "fast_vmapvjp"}
    assert {"jvp", "jvpvjp", "vjp"} & failing_columns(lambda x: torch.cdist(x[None], x[None] + 1, 3), x) == {
        "jvp",
        "jvpvjp",
    }
